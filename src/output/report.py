"""What a run did: sample answers, curves and a verdict.

The trained model is compared with a reference model. A `Finding` is a fault for the run's closing verdict, with advice
that is by default a lower learning rate. `targets` are the data's answers to the prompts.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from src.data.chat import Chat
from src.devices import pad_left
from src.errors import printable
from src.model.roles import Role
from src.model.sources import context_length
from src.output.verdict import LOWER_RATE, Finding
from src.sequences import Tokens

SAMPLE_TOKENS = 48
JUDGED_SAMPLES = 8  # at least so many answers are looked at, however few are shown
FEWEST_TO_JUDGE = 4  # fewer answers may be the same, or all long, by chance
CLEAR_RISE_SHARE = 0.25  # a fault's count must rise by at least this share of all the answers,
CLEAR_RISE_COUNT = 2  # and by at least this number
SHORT_TARGET_TOKENS = SAMPLE_TOKENS // 2  # an answer of this length ends well within SAMPLE_TOKENS
EXPECTED_ENDING_SHARE = 0.5  # endings are judged only where this share of the answers should end
STILL_ENDING_SHARE = 0.25  # endings are lost if at most this share of the expected endings remain
LONG_ANSWER_TOKENS = 256  # an answer that ends within this many tokens has grown, but not lost its ending
NGRAM_TOKENS = 4
FEWEST_NGRAMS = 8
DISTINCT_NGRAM_SHARE = 2 / 3  # an answer repeats itself if at most this share of its n-grams are distinct
PANEL_INCHES = (4, 3.2)
CURVES_DPI = 110


@torch.no_grad()
def greedy_answers(
    role: Role, prompts: list[Tokens], settings: dict[str, Any], length: int = SAMPLE_TOKENS
) -> list[Tokens]:
    """Answers with transformers' own `generate` and the saved stop tokens, as a user of the result would.

    `role` is a model with some of its adapters active, and `settings` is the content of its generation_config.json.
    """
    network = role.activate()
    stops = settings["eos_token_id"]
    ids, mask = pad_left(prompts, network.device)
    config = transformers.GenerationConfig.from_dict(settings)
    room = context_length(network.config) - ids.shape[1]
    config.update(max_new_tokens=max(min(length, room), 1), do_sample=False, pad_token_id=stops[0])
    with network.unpacked() as model:  # with transformers' own attention in place of our packed one
        output = model.generate(ids, config, attention_mask=mask)
    return [up_to_first_stop(row, stops) for row in output[:, ids.shape[1] :].cpu().numpy()]


def up_to_first_stop(ids: Tokens, stops: list[int]) -> Tokens:
    places = np.flatnonzero(np.isin(ids, stops))
    return ids[: places[0] + 1] if len(places) else ids


def repeats_itself(ids: Tokens) -> bool:
    """Whether too few of the answer's n-grams are distinct."""
    ngrams = [tuple(ids[at : at + NGRAM_TOKENS]) for at in range(len(ids) - NGRAM_TOKENS + 1)]
    return len(ngrams) >= FEWEST_NGRAMS and len(set(ngrams)) <= DISTINCT_NGRAM_SHARE * len(ngrams)


class Answers(NamedTuple):
    """One model's answers to the sample prompts."""

    ids: list[Tokens]
    stops: list[int]  # the ids that end an answer
    rewards: list[float]  # empty where the run has no reward

    def counts(self) -> dict[str, int]:
        """Counts the answers that end, that repeat themselves and that are empty. Messages quote the keys."""
        return {
            "end": sum(ids[-1] in self.stops for ids in self.ids),
            "repeat themselves": sum(map(repeats_itself, self.ids)),
            "are empty": sum(len(ids) == 1 and ids[0] in self.stops for ids in self.ids),
        }

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.counts().items())
        length = np.mean(list(map(len, self.ids)))
        answers = f"{len(self.ids)} greedy answers of up to {SAMPLE_TOKENS} tokens"
        return f"of {answers}, {counts}. They average {length:.0f} tokens."


def sample_damage(
    reference: Answers, trained: Answers, targets: Sequence[Tokens], long_answers: Callable[[], list[Tokens]]
) -> list[Finding]:
    """Finds the faults that training has brought into the sample answers.

    `targets` are empty in RL. `long_answers` samples the trained model again, with room for LONG_ANSWER_TOKENS.
    """
    findings = risen_faults(reference, trained)
    if len(trained.ids) >= FEWEST_TO_JUDGE:
        findings += collapse(reference, trained, targets)
        findings += lost_endings(reference, trained, targets, long_answers)
    return findings


def risen_faults(reference: Answers, trained: Answers) -> list[Finding]:
    """Returns a finding for each fault that training has made clearly commoner: repetition, and empty answers."""
    before = reference.counts()
    after = trained.counts()
    count = len(trained.ids)
    clear_rise = max(CLEAR_RISE_COUNT, CLEAR_RISE_SHARE * count)
    return [
        Finding(f"{after[name]} of {count} sampled answers {name}, against {before[name]} before")
        for name in ("repeat themselves", "are empty")
        if after[name] - before[name] >= clear_rise
    ]


def collapse(reference: Answers, trained: Answers, targets: Sequence[Tokens]) -> list[Finding]:
    """Returns a finding if the model gives one answer to every prompt, unless the reference or the data does too."""
    if not are_alike(trained.ids) or are_alike(reference.ids) or are_alike(targets):
        return []
    advice = f"more answers that follow from their prompts, or {LOWER_RATE}" if targets else LOWER_RATE
    return [Finding(f"it gives one answer to all {len(trained.ids)} sampled prompts", advice)]


def lost_endings(
    reference: Answers, trained: Answers, targets: Sequence[Tokens], long_answers: Callable[[], list[Tokens]]
) -> list[Finding]:
    """Returns a finding if answers that used to end no longer do, even within LONG_ANSWER_TOKENS.

    Endings are expected only for short `targets`: a model that has learned long answers may well exceed SAMPLE_TOKENS.
    `long_answers` samples the trained model again, with room for LONG_ANSWER_TOKENS.
    """
    count = len(trained.ids)
    ended_before = reference.counts()["end"]
    short_targets = sum(len(target) <= SHORT_TARGET_TOKENS for target in targets)
    expected_endings = min(ended_before, short_targets)
    too_few = STILL_ENDING_SHARE * expected_endings
    if expected_endings < EXPECTED_ENDING_SHARE * count or trained.counts()["end"] > too_few:
        return []
    endings = trained._replace(ids=long_answers()).counts()["end"]
    if endings > too_few:
        return []
    return [Finding(f"its answers no longer end: {endings} of {count} do, against {ended_before} before")]


def are_alike(answers: Sequence[Tokens]) -> bool:
    return len({tuple(ids) for ids in answers}) == 1


def indented(text: str) -> str:
    """Indents text as a Markdown code block, so that none of it can turn into markup."""
    return "".join(f"    {printable(line)}\n" for line in text.splitlines())


def samples_page(prompts: list[Tokens], sides: Mapping[str, Answers], chat: Chat, source: str) -> str:
    """Returns samples.md: each prompt with each model's answer.

    `sides` maps a model's name to its answers. `source` is "held-out" or "training".
    """
    text = f"# Greedy answers of up to {SAMPLE_TOKENS} tokens to {source} prompts\n"
    for index, prompt in enumerate(prompts):
        text += f"\n## Prompt {index + 1}\n\n{indented(chat.tokenizer.decode(prompt))}"
        for name, answers in sides.items():
            reward = f", reward {answers.rewards[index]:.3f}" if answers.rewards else ""
            text += f"\n### {name}{reward}\n\n{indented(chat.decode_after(prompt, answers.ids[index]))}"
    return text


def episodes_page(sides: Mapping[str, Sequence[tuple[Tokens, float]]], chat: Chat, source: str) -> str:
    """Returns samples.md for episodes of several turns.

    `sides` maps a model's name to its episodes, one for each prompt. An episode is (all tokens, reward).
    """
    text = f"# Episodes of {source} prompts\n"
    for number, episodes in enumerate(zip(*sides.values(), strict=True), 1):
        text += f"\n## Prompt {number}\n"
        for name, (ids, reward) in zip(sides, episodes, strict=True):
            text += f"\n### {name}, reward {reward:.3f}\n\n{indented(chat.tokenizer.decode(ids))}"
    return text


def draw_curves(history: list[dict[str, float]], names: Sequence[str], path: Path) -> None:
    """Draws a panel for each of the metrics in `names`, with its training and its held-out curve, as a PNG.

    `history` has each step's metrics.
    """
    from matplotlib.figure import Figure

    width, height = PANEL_INCHES
    figure = Figure((width * len(names), height), layout="constrained")
    (panels,) = figure.subplots(1, len(names), squeeze=False)
    for name, axes in zip(names, panels, strict=True):
        for key, label, style in ((name, "training", "-"), (f"eval_{name}", "held out", "o-")):
            points = [(line["step"], line[key]) for line in history if key in line]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=name.replace("_", " "), xlabel="step")
        axes.locator_params("x", integer=True)
        axes.legend()
    figure.savefig(path, format="png", dpi=CURVES_DPI)
