"""The end of a run: its sample answers, its verdict, and the files that it leaves."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from src.data.items import Item
from src.devices import on_main
from src.errors import say
from src.files import write_atomically, write_text
from src.model.network import Role
from src.output.card import loading_code, model_card
from src.output.merge import generation_settings
from src.output.report import (
    JUDGED_SAMPLES,
    LONG_ANSWER_TOKENS,
    SAMPLE_TOKENS,
    Answers,
    draw_curves,
    greedy_answers,
    sample_damage,
    samples_page,
)
from src.output.result import write_files
from src.output.verdict import Finding, HeldOut, Verdict
from src.recipe.job import Job
from src.sequences import Tokens, mean_of_known
from src.training.checkpoints import RunFolder, write_settings
from src.training.progress import public_settings
from src.training.run import Run, Write

SEARCHED_ITEMS = 100  # of the held-out and of the training items, among which distinct prompts are looked for
CARD_DIGITS = 6
Rescore = Callable[[Sequence[Item], Sequence[Tokens]], list[float]]


class Samples(NamedTuple):
    page: str = ""  # samples.md
    damage: Sequence[Finding] = ()


def answers_within_memory(role: Role, prompts: list[Tokens], settings: dict[str, Any], length: int) -> list[Tokens]:
    """Answers all prompts together or, where that runs out of memory, one at a time."""
    if role.network.sharded:  # other shards would be in the middle of a pass
        return greedy_answers(role, prompts, settings, length)
    with contextlib.suppress(torch.OutOfMemoryError):
        return greedy_answers(role, prompts, settings, length)
    return [greedy_answers(role, [prompt], settings, length)[0] for prompt in prompts]


def sample_answers(job: Job, policy: Role, reference: Role, score: Rescore | None) -> Samples:
    shown = job.options.output.show_samples
    settings = generation_settings(job.start.base, job.chat)
    distinct = {item.key: item for item in job.held_out[:SEARCHED_ITEMS] + job.items[:SEARCHED_ITEMS]}
    items = list(distinct.values())[: max(shown, JUDGED_SAMPLES)]
    prompts = [item.example.prompt for item in items]
    if job.hardware.end_graph:  # decoding would compile for every length, and every host is fast in fp32
        policy.network.model.cpu().float()

    sides = {}
    for name, role in (("Reference", reference), ("Trained", policy)):
        ids = answers_within_memory(role, prompts, settings, SAMPLE_TOKENS)
        sides[name] = Answers(ids, settings["eos_token_id"], score(items, ids) if score else [])
        say(f"{name} answers of up to {SAMPLE_TOKENS} tokens: {sides[name]}")

    held_out = len({item.key for item in job.held_out})
    if held_out:
        page = samples_page(prompts[: min(shown, held_out)], sides, job.chat, "held-out")
    else:
        page = samples_page(prompts[:shown], sides, job.chat, "training")
    data_answers = [item.example.answers[0] for item in items if item.example.answers]
    long_answers = functools.partial(answers_within_memory, policy, prompts, settings, LONG_ANSWER_TOKENS)
    return Samples(page, sample_damage(sides["Reference"], sides["Trained"], data_answers, long_answers))


def samples_if_possible(job: Job, policy: Role, reference: Role, score: Rescore | None) -> Samples:
    """Samples answers, or skips them if memory runs out, since the result is worth more than its samples."""
    try:
        return sample_answers(job, policy, reference, score)
    except torch.OutOfMemoryError:
        if policy.network.sharded:
            raise
        say("There is no memory for sample answers, so the verdict has not read any.")
        return Samples()


def held_out_figures(run: Run, metric: str) -> HeldOut | None:
    scores = run.candidates.scores
    if run.step not in scores:
        return None
    sign = -1 if metric == "loss" else 1
    start, result, last = (sign * mean_of_known(scores[step]) for step in (0, run.result_step, run.step))
    gain = run.candidates.gain(0, run.result_step or run.step)
    return HeldOut(
        start=start,
        result=result,
        last=last,
        error=gain.error,
        examples=gain.examples,
        has_improved=gain.is_clear_rise,
        has_worsened=gain.is_clear_fall,
    )


def verdict_on(run: Run, damage: Sequence[Finding], lacks: str) -> Verdict:
    metric = run.shown[0]
    return Verdict(
        metric=metric,
        history=run.judged(),
        result_step=run.result_step,
        held_out=held_out_figures(run, metric),
        distance=run.distance,
        rate=run.rate if run.folder else None,
        is_measured=not run.optimizer.step_size.is_fixed,
        damage=damage,
        lacks=lacks,
    )


def card_of(job: Job, run: Run, folder: RunFolder, verdict: str) -> str:
    line = run.until_result()[-1] if run.result_step else {}
    results: dict[str, object] = {}
    for name, value in line.items():
        results[name] = float(f"{value:.{CARD_DIGITS}g}") if isinstance(value, float) else value
    results |= {"nats_from_the_start": round(run.distance, 2), "verdict": verdict}
    sections = {
        f"Results at step {run.result_step}": results,
        "Settings": public_settings(job.settings | {"--lr": run.rate}),
    }
    return model_card(job.options, job.start.base, job.chat, folder.path, sections)


def write_reports(run: Run, folder: RunFolder, samples: Samples) -> None:
    if samples.page:
        path = folder.path / "samples.md"
        write_text(path, samples.page)
        say(f"Answers of the reference and of the trained model: {path}")
    if importlib.util.find_spec("matplotlib"):
        path = folder.path / "curves.png"
        write_atomically(path, functools.partial(draw_curves, run.history, run.shown))
        say(f"Curves: {path}")


def checkpoint_note(run: Run, folder: RunFolder) -> str:
    last = f"The last checkpoint is {folder.checkpoints()[-1]}"
    if run.candidates.best == run.step:
        return f"{last}, also the best."
    if run.candidates.best:
        return f"{last}, and the best, of step {run.candidates.best}, is {folder.path / 'best'}."
    return f"{last}."


def finish(
    job: Job,
    run: Run,
    roles: tuple[Role, Role] | None,
    damage: Sequence[Finding] = (),
    lacks: str = "",
    score: Rescore | None = None,
) -> None:
    """Write the result and say what it is worth. `roles` are the policy and the reference, if they can answer.

    `damage` and `lacks` are what the recipe has found. The card comes last and marks the run as finished.
    """
    folder = job.folder
    files: list[str] = []
    write: Write | None = None
    if folder:
        write = run.export()  # before the samples, for which a TPU's model leaves its device
        if not folder.is_finished:  # at once, where there is no earlier result to keep until the end
            on_main(lambda: files.extend(write_files(folder.path, write)))

    samples = Samples()
    if roles and job.options.output.show_samples:
        samples = samples_if_possible(job, *roles, score)
    verdict = str(verdict_on(run, [*samples.damage, *damage], lacks))
    if not folder or not write:
        say(f"{samples.page}\n{verdict}")
        return

    def complete_folder() -> None:
        folder.retire_result()
        if not files:
            files.extend(write_files(folder.path, write))
        write_reports(run, folder, samples)
        write_settings(folder.path, job.settings | {"files": files, "steps": run.step, "result_step": run.result_step})
        write_text(folder.path / "README.md", card_of(job, run, folder, verdict))
        base = job.start.base
        code = loading_code(job.options, base, job.chat, (base.name, str(folder.path)), scores=not roles)
        say(f"Saved to {folder.path}. To load it:\n{code}")
        say(checkpoint_note(run, folder))
        say(verdict)

    on_main(complete_folder)
