"""What a run was worth, and what to change.

The start is the model before training. The result is the step whose weights are kept: the last step, an earlier and
better step, or step 0. The rate is the learning rate.

The distance between two models is measured on a few answers. Each answer gives the largest change of any token's
log-probability, and the distance is the root mean square of these changes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

History = Sequence[Mapping[str, float]]  # each step's metrics

# The distance from the start at which a model has moved. Rounding in bf16 gives up to 0.7. RL changes fewer tokens,
# so its threshold is lower.
MOVED_NATS = {"loss": 2.0, "kl": 1.0, "reward": 1.0}
LARGE_FALL_SHARE = 0.2  # a held-out loss that falls by more than this share shows a move, at any distance
ENOUGH_HELD_OUT = 10  # examples
OVERFITTED_SHARE = 0.7  # a training loss below this share of the held-out loss comes from learning by heart
LEAST_FALL_SHARE = 0.1  # of the training loss, where nothing is held out
CLEAR_ERRORS = 2  # a change of more standard errors than this is unlikely to be chance
AGREEING_SHARE = 0.5  # a held-out gain agrees with training if it may be this share of the training reward's rise
RATE_CHANGE = 4  # what the advice multiplies or divides the rate by
HARM_RATE_CHANGE = 10  # where no evaluation beat the start
LOWER_RATE = "a lower rate"  # a placeholder in advice, which the verdict replaces with --lr and a number


class Finding(NamedTuple):
    """Something that is wrong with the result, and what to train again with."""

    text: str
    advice: str = LOWER_RATE


class Trend(NamedTuple):
    """A training metric's mean over the first and the last quarter of the steps, and the error of their difference."""

    first: float
    last: float
    error: float

    @staticmethod
    def of(history: History, name: str) -> "Trend":
        values = [line[name] for line in history if name in line] or [0.0]
        quarter = math.ceil(len(values) / 4)
        first, last = values[:quarter], values[-quarter:]
        error = math.inf  # one value has no variance to estimate the error from
        if quarter > 1:  # the two means' squared standard errors add up. The - 1 is Bessel's correction
            error = math.sqrt((np.var(first) + np.var(last)) / (quarter - 1))
        return Trend(float(np.mean(first)), float(np.mean(last)), error)


class HeldOut(NamedTuple):
    """The held-out loss or reward."""

    start: float
    result: float
    last: float  # at the last step
    error: float  # the standard error of the result's difference from the start
    examples: int
    has_improved: bool  # from the start to the result, clearly
    has_worsened: bool


class Verdict(NamedTuple):
    """A run's figures. As a string, it is the sentences that say what the run gained and what to try next."""

    metric: str  # "loss", "kl" or "reward"
    history: History
    result_step: int
    held_out: HeldOut | None
    distance: float  # of the last step from the start, in nats
    rate: float | None  # None where nothing was trained
    is_rate_measured: bool = False  # whether the run found the highest safe rate by trying updates
    damage: Sequence[Finding] = ()  # faults in the model's answers
    lacks: str = ""  # what the steps lacked, if they had nothing to learn from

    def __str__(self) -> str:
        return " ".join([self.headline(), *self.remarks()])

    def headline(self) -> str:
        """Returns the first judgement that applies, with its evidence and any advice."""
        evidence = self.evidence()
        if self.has_done_harm:
            return f"The run did harm: {evidence}. Train again with {self.advice_after_a_fall()}."
        if self.damage:
            findings = ", and ".join(finding.text for finding in self.damage)
            advice = self.damage[0].advice.replace(LOWER_RATE, self.lower_rate())
            return f"Damaged: {findings}; {evidence}. Train again with {advice}."
        if not self.has_moved:
            text = f"Barely moved: the model is {self.distance:.1f} nats from its start, and {evidence}."
            if self.rate is None:  # the model was only evaluated
                return text
            return f"{text} Train again with {self.lacks or self.higher_rate()}."
        if self.is_the_start:
            advice = self.lacks or f"more or cleaner data, or with {self.lower_rate()}"
            return f"The run did harm, or at best gained nothing: {evidence}. Train again with {advice}."
        if self.has_learned:
            return f"Learned: {evidence}."
        if self.held_out and self.held_out.examples < ENOUGH_HELD_OUT:
            return f"Moved, to unknown effect: {evidence}."
        advice = self.lacks or f"{self.lower_rate()}, or with more or cleaner data"
        return f"Moved and gained nothing: {evidence}. Train again with {advice}."

    def remarks(self) -> list[str]:
        """Returns further sentences: on overfitting, on which step is the result, and on too few held-out examples."""
        held_out = self.held_out
        if not held_out:
            return []
        remarks = []
        if self.has_overfitted:
            remarks.append(f"It overfitted: the training loss fell to {self.trend.last:.3f}.")
        if self.is_the_start:
            remarks.append("The result is the model as it started.")
        elif self.result_step < self.last_step:
            remarks.append(
                f"The result is step {self.result_step}, since the held-out {self.metric} was {held_out.last:.3f} by "
                f"step {self.last_step}. To avoid that, train with {self.advice_after_a_fall()}."
            )
        if held_out.examples < ENOUGH_HELD_OUT:
            remarks.append(
                f"Too few examples are held out to be sure: get {ENOUGH_HELD_OUT} or more with --eval-fraction or "
                "--eval-data."
            )
        return remarks

    def evidence(self) -> str:
        """Returns a clause that says how the held-out metric changed, or else how the training metric did."""
        trend = self.trend
        held_out = self.held_out
        training = f"the training {self.metric} went from {trend.first:.3f} to {trend.last:.3f}"
        if not held_out:
            return f"{training}, with nothing held out"
        end = held_out.last if self.is_the_start else held_out.result
        examples = "1 example" if held_out.examples == 1 else f"{held_out.examples} examples"
        change = f"{end - held_out.start:+.3f} ± {held_out.error:.3f}"
        text = f"the held-out {self.metric} went from {held_out.start:.3f} to {end:.3f} ({change})"
        if self.metric == "reward" and self.rate:  # without a rate, nothing was trained
            return f"{text} on {examples}, and {training}"
        return f"{text} on {examples}"

    @property
    def last_step(self) -> int:
        return int(self.history[-1]["step"])

    @property
    def is_the_start(self) -> bool:
        """Whether the run has trained, and its result is still the model that it began with."""
        return self.result_step == 0 and self.last_step > 0

    @property
    def has_done_harm(self) -> bool:
        return bool(self.held_out and self.held_out.has_worsened)

    @property
    def trend(self) -> Trend:
        return Trend.of(self.history, self.metric)

    @property
    def has_moved(self) -> bool:
        """Whether the model differs enough from its start, by its distance or by what it has gained."""
        held_out = self.held_out
        if held_out and self.metric != "reward" and held_out.result < (1 - LARGE_FALL_SHARE) * held_out.start:
            return True
        if self.metric == "reward" and self.has_learned:  # changing a few decisive tokens may be enough
            return True
        return self.distance > MOVED_NATS[self.metric]

    @property
    def has_learned(self) -> bool:
        """Whether the held-out metric has clearly improved. Failing that, the training metric may show learning."""
        trend = self.trend
        held_out = self.held_out
        if held_out and held_out.has_improved:
            return True
        if self.metric != "reward":
            return not held_out and trend.last < (1 - LEAST_FALL_SHARE) * trend.first
        # A few held-out prompts prove little alone, so a clear rise in training counts if the held-out gain agrees.
        rise = trend.last - trend.first
        is_clear = rise > CLEAR_ERRORS * trend.error
        if not held_out:
            return is_clear
        gain = held_out.result - held_out.start
        highest_plausible_gain = gain + CLEAR_ERRORS * held_out.error
        agrees = gain > 0 and highest_plausible_gain >= AGREEING_SHARE * rise
        return is_clear and agrees

    @property
    def has_overfitted(self) -> bool:
        """Whether the held-out loss has stopped improving, and the training loss is far below it."""
        held_out = self.held_out
        if not held_out or self.metric != "loss" or not self.rate:
            return False
        has_peaked = self.result_step < self.last_step or not held_out.has_improved
        return has_peaked and self.trend.last < OVERFITTED_SHARE * min(held_out.start, held_out.last)

    def advice_after_a_fall(self) -> str:
        """Returns what to train with next, after the held-out metric has got worse."""
        if self.has_overfitted:
            return "fewer --epochs or more data"
        if not self.has_moved:  # even a small change did harm, so the data is at fault and not the rate
            return "data that agrees with the held-out data"
        return self.lower_rate(HARM_RATE_CHANGE if self.has_done_harm else RATE_CHANGE)

    def lower_rate(self, change: float = RATE_CHANGE) -> str:
        return f"--lr {self.rate / change:.2g}" if self.rate else "a lower --lr"

    def higher_rate(self) -> str:
        """Returns the flags that would move the model further: more steps or, unless it was measured, a higher --lr."""
        assert self.rate
        more_steps = f"--max-steps {RATE_CHANGE * self.last_step}"
        if self.is_rate_measured:
            return f"{more_steps}, unless the start is as good as this data asks"
        return f"--lr {self.rate * RATE_CHANGE:.2g} or {more_steps}"


LOST_VARIETY_SHARE = 0.05  # of the entropy
SHORT_RESPONSE = 16  # tokens. Low entropy is normal in a response this short
ONE_RESPONSE_SHARE = 0.9  # of the episodes
COLLAPSE_FACTOR = 1.5  # an early share within this factor of ONE_RESPONSE_SHARE was high before any training
MORE_CUT_OFF_SHARE = 0.4  # of the episodes


def rollout_damage(history: History) -> list[Finding]:
    """Finds faults in the training episodes, whatever their reward: lost variety, or responses that don't end."""
    entropy = Trend.of(history, "entropy")
    length = Trend.of(history, "response_length")
    commonest = Trend.of(history, "commonest_share")  # the share of episodes with a step's commonest response
    cut_off = Trend.of(history, "cut_off")  # the share of responses that reach the token limit
    findings = []
    # If one response was already very common at first, training is not to blame.
    began_varied = COLLAPSE_FACTOR * commonest.first < ONE_RESPONSE_SHARE
    if began_varied and commonest.last > ONE_RESPONSE_SHARE:
        findings.append(Finding(f"{commonest.last:.0%} of the late episodes are one response, whatever the prompt"))
    elif entropy.last < LOST_VARIETY_SHARE * entropy.first and length.last > SHORT_RESPONSE:
        findings.append(
            Finding(f"the responses lost their variety (entropy {entropy.first:.2f} to {entropy.last:.2f})")
        )
    if cut_off.last - cut_off.first > MORE_CUT_OFF_SHARE:
        text = f"{cut_off.last:.0%} of the late responses no longer end, against {cut_off.first:.0%} at first"
        findings.append(Finding(text, "a higher --max-new-tokens, or a reward for ending"))
    return findings
