"""A run's evaluations, compared example by example, and the step that they make the result.

The start is the model before training. A recipe is a training script, and the verdict is its closing judgement.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

Metrics = dict[str, float]
Weights = dict[str, Tensor]
Details = dict[str, Any]  # of one example, for its line in evaluation.jsonl
FEWEST_TO_COMPARE = 3  # two examples agree by chance too often
TRUSTED_EXAMPLES = 50  # on so many, a gain that is worth having would show
CLEAR_GAIN_ERRORS = 2  # standard errors, which chance exceeds about one time in twenty


class Evaluation(NamedTuple):
    """One evaluation's results. There is a score for each held-out example: higher is better, and NaN is unknown."""

    metrics: Metrics
    scores: list[float]
    start_scores: list[float]  # the same examples' scores before training
    details: Sequence[Details] = ()


def score_sign(metric: str) -> int:
    """Returns the factor from a score to this metric. A reward is its own score, and a loss or a KL is its negative."""
    return 1 if metric == "reward" else -1


class Watch(NamedTuple):
    """What a recipe gives its run to follow progress by: the metrics to show, an evaluation and a distance."""

    shown: tuple[str, ...]  # metrics. The first, `loss`, `kl` or `reward`, is the one that the verdict is about
    evaluate: Callable[[], Evaluation] | None
    distance: Callable[[], float]  # the nats between the model's predictions and those of the start


class Gain(NamedTuple):
    """The mean of differences between paired scores, and its standard error."""

    mean: float
    error: float
    examples: int

    @staticmethod
    def between(before: Iterable[float], after: Iterable[float]) -> "Gain":
        """Compares the scores example by example. A pair with a NaN is left out."""
        differences = np.array([new - old for old, new in zip(before, after, strict=True)])
        known = differences[~np.isnan(differences)]
        if len(known) < 2:  # too few for a standard error
            mean = float(known[0]) if len(known) else 0.0
            return Gain(mean, 0.0, len(known))
        error = float(known.std(ddof=1)) / math.sqrt(len(known))
        return Gain(float(known.mean()), error, len(known))

    @staticmethod
    def over_zero(values: Sequence[float]) -> "Gain":
        """Returns the values' own mean and standard error."""
        return Gain.between([0.0] * len(values), values)

    @property
    def is_clear(self) -> bool:
        """Whether the mean is far enough from 0: three standard errors for three examples, falling to two for many."""
        if self.examples < FEWEST_TO_COMPARE:
            return False
        threshold = CLEAR_GAIN_ERRORS + CLEAR_GAIN_ERRORS / (self.examples - 1)  # close to Student's t
        return abs(self.mean) > threshold * self.error

    @property
    def is_clear_rise(self) -> bool:
        return self.is_clear and self.mean > 0

    @property
    def is_clear_fall(self) -> bool:
        return self.is_clear and self.mean < 0


class Candidates:
    """The start, the best evaluation and the latest, each known by its step. The start is step 0."""

    def __init__(self, start_weights: Weights) -> None:
        self.scores: dict[int, list[float]] = {}
        self.best = 0
        self.best_weights = start_weights
        self.start_weights = start_weights  # for `forget`, until the first evaluation

    def forget(self) -> None:
        """Drops the scores and the best step, when later scores can't be compared with them."""
        self.scores = {}
        self.best = 0
        self.best_weights = self.start_weights

    def is_comparable_with(self, start_scores: list[float]) -> bool:
        """Whether the start, scored again on a resume, scores as before. If not, the scoring itself has changed."""
        if 0 not in self.scores:
            return True
        return not Gain.between(self.scores[0], start_scores).is_clear

    def add(self, step: int, evaluation: Evaluation, copy_weights: Callable[[], Weights]) -> None:
        """Records an evaluation, which becomes the best if it is no worse. Other steps' scores are dropped.

        `copy_weights` returns the model's current weights, and is called only for a new best.
        """
        # Only `forget` needs `start_weights`, and it is never called after an evaluation. Without this reference, the
        # start's copy is freed as soon as `best_weights` is replaced.
        self.start_weights = {}
        self.scores |= {0: evaluation.start_scores, step: evaluation.scores}
        has_scores = not np.isnan(evaluation.scores).all()  # a reward function may decline every response
        if has_scores and self.gain(self.best, step).mean >= 0:
            self.best = step
            self.best_weights = copy_weights()
        self.scores = {kept: self.scores[kept] for kept in (0, self.best, step)}

    def gain(self, earlier: int, later: int) -> Gain:
        return Gain.between(self.scores[earlier], self.scores[later])

    def result(self, last: int) -> int:
        """Returns the step that becomes the result: the last, unless the best is clearly better.

        If every evaluation was below the start, on enough examples, it is the start even if the gap is small.
        """
        if last not in self.scores:
            return last
        gain = self.gain(self.best, last)
        never_reached_start = self.best == 0
        has_enough_examples = gain.examples >= TRUSTED_EXAMPLES
        if gain.is_clear_fall or (never_reached_start and has_enough_examples):
            return self.best
        return last

    def state(self, step: int) -> dict[str, Any]:
        """Returns what the checkpoint of `step` keeps.

        The best weights are left out if the best is the start, which a resume loads anyway, or `step` itself.
        """
        best_weights = None if self.best in (0, step) else self.best_weights
        return {"scores": self.scores, "best": self.best, "best_weights": best_weights}

    def restore(self, state: dict[str, Any], copy_weights: Callable[[], Weights]) -> None:
        """Takes back what `state` gave. The model must already have the checkpoint's weights, for `copy_weights`."""
        self.scores = state["scores"]
        self.best = state["best"]
        if not self.best:
            return
        if state["best_weights"]:
            self.best_weights = state["best_weights"]
        else:  # the best is the checkpoint's own step
            self.best_weights = copy_weights()
