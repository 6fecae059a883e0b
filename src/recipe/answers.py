"""A trained model's own answers, for samples.md and evaluation.jsonl.

An item is one tokenized example of the data. A role is a network with some of its adapters active.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from src.data.chat import Chat
from src.data.items import Item
from src.devices import gather_shards, own_shard
from src.errors import UserError, first_line, say
from src.files import write_text
from src.model.memory import MemoryPlan
from src.model.roles import Role
from src.model.sources import context_length
from src.output.merge import generation_settings, stop_ids
from src.output.report import (
    JUDGED_SAMPLES,
    LONG_ANSWER_TOKENS,
    SAMPLE_TOKENS,
    Answers,
    greedy_answers,
    sample_damage,
    samples_page,
)
from src.output.verdict import Finding
from src.recipe.job import Job
from src.rollout.sampling import Sampler, SamplingOptions
from src.sequences import Tokens
from src.training.evaluation import Details

EVALUATION_FILE = "evaluation.jsonl"
SEARCHED_ITEMS = 100  # distinct prompts are looked for in this many held-out items, and as many training items
LONGER_THAN_THE_DATA = 2  # a response may be this many times as long as the data's longest answer to its prompt
Rescore = Callable[[Sequence[Item], Sequence[Tokens]], list[float]]  # the reward of one given answer to each item


class Samples(NamedTuple):
    page: str = ""  # samples.md
    damage: Sequence[Finding] = ()


def answers_within_memory(role: Role, prompts: list[Tokens], settings: dict[str, Any], length: int) -> list[Tokens]:
    """Answers all prompts together or, if memory runs out, one at a time.

    `settings` are those of a generation config, and `length` is the most tokens of an answer.
    """
    # With FSDP, all processes must join each pass, so a single process can't start over.
    if role.network.sharded:
        return greedy_answers(role, prompts, settings, length)
    with contextlib.suppress(torch.OutOfMemoryError):
        return greedy_answers(role, prompts, settings, length)
    return [greedy_answers(role, [prompt], settings, length)[0] for prompt in prompts]


def sample_answers(job: Job, policy: Role, reference: Role, score: Rescore | None = None) -> Samples:
    """Lets the reference and the policy answer a few prompts. Returns samples.md, and the faults in the answers.

    The faults are looked for in at least JUDGED_SAMPLES answers, even where the page shows fewer.
    """
    shown = job.options.output.show_samples
    settings = generation_settings(job.start.base, job.chat)
    # One item for each question, with held-out items first. Items with the same question have the same key.
    distinct: dict[object, Item] = {}
    for item in job.held_out[:SEARCHED_ITEMS] + job.items[:SEARCHED_ITEMS]:
        distinct.setdefault(item.key, item)
    items = list(distinct.values())[: max(shown, JUDGED_SAMPLES)]
    prompts = [item.example.prompt for item in items]
    # Only a TPU has an `end_graph`. A TPU would compile decoding anew for every length, so the CPU decodes instead.
    # The model goes to fp32, since a CPU without bf16 instructions is very slow in bf16.
    if job.hardware.end_graph:
        policy.network.model.cpu().float()

    answers = {}
    for name, role in (("Reference", reference), ("Trained", policy)):
        ids = answers_within_memory(role, prompts, settings, SAMPLE_TOKENS)
        answers[name] = Answers(ids, stops=settings["eos_token_id"], rewards=score(items, ids) if score else [])
        say(f"{name} model: {answers[name]}")

    held_out_questions = len({item.key for item in job.held_out[:SEARCHED_ITEMS]})
    if held_out_questions:
        page = samples_page(prompts[: min(shown, held_out_questions)], answers, job.chat, "held-out")
    else:
        page = samples_page(prompts[:shown], answers, job.chat, "training")
    data_answers = [item.example.answers[0] for item in items if item.example.answers]
    # `sample_damage` calls this only if the answers no longer seem to end, to see whether they are merely longer.
    long_answers = functools.partial(answers_within_memory, policy, prompts, settings, LONG_ANSWER_TOKENS)
    return Samples(page, sample_damage(answers["Reference"], answers["Trained"], data_answers, long_answers))


def whole_responses(job: Job, policy: Role, memory: MemoryPlan) -> list[Details]:
    """Answers every held-out prompt greedily, through the built-in engine.

    Returns a dict for each prompt, with the keys `response` and `ended`. Where sampling fails, the dicts are empty.
    """
    context = context_length(policy.network.config)
    stops = stop_ids(job.start.base, job.chat)
    examples = [item.example for item in own_shard(job.held_out)]
    prompts = [example.prompt for example in examples]
    draws = []
    for prompt, answers in examples:
        length = max(LONGER_THAN_THE_DATA * max(map(len, answers)), LONG_ANSWER_TOKENS)
        # The number of draws (random numbers) is the sampler's token limit. Greedy decoding ignores their values.
        draws.append(torch.zeros(min(length, context - len(prompt))))
    try:
        responses = Sampler(policy, memory, SamplingOptions(temperature=0), stops).sample(policy, prompts, draws)
    except (torch.OutOfMemoryError, UserError) as error:  # the run must still write its card and reports
        say(f"Going on without those answers: {first_line(error)}")
        return gather_shards([{} for _ in prompts])
    lines: list[Details] = []
    for prompt, response in zip(prompts, responses, strict=True):
        lines.append({"response": job.chat.decode_after(prompt, response.ids), "ended": int(response.ids[-1]) in stops})
    return gather_shards(lines)


def responses_if_wanted(job: Job, policy: Role, memory: MemoryPlan) -> list[Details]:
    """Returns the policy's response to each held-out prompt, or [] if evaluation.jsonl is to have no responses."""
    output = job.options.output
    is_wanted = output.show_samples and (job.folder or output.output)  # --eval-only has no run folder, only --output
    if not is_wanted or not job.held_out:
        return []
    if job.data_kind.is_prompts:  # RL's evaluations have sampled already
        return []
    if job.held_out.fact("prompt_tokens").max() == 1:  # plain text, whose "prompt" is only its first token
        return []
    if policy.network.sharded:  # the sampler needs the whole model in each process, and the model may not fit
        return []
    if job.hardware.end_graph:  # a TPU, which would compile decoding anew for every length
        return []
    say(f"Answering {len(job.held_out)} held-out prompts for {EVALUATION_FILE}.")
    return whole_responses(job, policy, memory)


def example_lines(job: Job, details: Sequence[Details], responses: Sequence[Details]) -> list[Details]:
    """Returns a line for each held-out example: the prompt, the data's answers, any response, and the figures."""
    lines = []
    for index, (item, figures) in enumerate(zip(job.held_out, details, strict=True)):
        prompt, answers = item.example
        if item.conversation and job.data_kind.is_prompts:
            line: Details = {"prompt": Chat.plain(item.conversation.prompt)}
        else:
            line = {"prompt": job.chat.tokenizer.decode(prompt)}
            line["answers"] = [job.chat.decode_after(prompt, answer) for answer in answers]
        if responses:
            line |= responses[index]
        lines.append(line | figures)
    return lines


def write_example_lines(folder: Path, lines: Iterable[Details]) -> None:
    path = folder / EVALUATION_FILE
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    say(f"Each example's figures: {path}")
