"""A step's or an evaluation's metrics, summed over micro-batches and processes.

An example's share of a sum is what its weighted values add to it. An example's score is its loss, negated and scaled
so that the scores average to minus the whole loss.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from src.devices import gather
from src.training.evaluation import Details, Evaluation, Gain


class Terms(NamedTuple):
    """One micro-batch's part of a sum."""

    examples: Sequence[int]  # of each term, by its index in the batch. Any further terms are padding
    weighted: Tensor


class Tally:
    """Weighted sums that stay on the device until a step ends. With weights that add up to 1, they are means."""

    def __init__(self, *, standard_errors: bool = False) -> None:
        """With `standard_errors`, as in an evaluation, each example's share of each sum is kept too."""
        self.sums: dict[str, Any] = {}
        self.standard_errors = standard_errors
        self.examples: Sequence[int] = ()  # of the current micro-batch
        self.terms: dict[str, list[Terms]] = defaultdict(list)
        self.weights: list[Terms] = []

    def add_loss(self, losses: Tensor, weights: Tensor, examples: Sequence[int]) -> Tensor:
        """Begins a micro-batch by adding its weighted losses, and returns their sum.

        `examples` has the index in the batch of each loss's example. Later calls of `add` must give their values in the
        same order.
        """
        self.examples = examples
        if self.standard_errors:
            self.weights.append(Terms(examples, weights))
        return self.add("loss", losses, weights)

    def add(self, name: str, values: Tensor, weights: Tensor | float) -> Tensor:
        """Adds the weighted values to the sum `name`. Returns this part of it, with its gradient."""
        weighted = values * weights
        part = weighted.sum()
        entries = {name: part}
        if self.standard_errors:
            entries[f"{name} squared"] = (values * weighted).sum()  # the weighted sum of squares, for the variance
            self.terms[name].append(Terms(self.examples, weighted))
        for key, entry in entries.items():
            # A TPU compiles each distinct graph. Adding to a zero gives the first micro-batch the graph of the others.
            before = self.sums[key] if key in self.sums else torch.zeros(()).to(entry.device, non_blocking=True)
            self.sums[key] = before + entry.detach()
        return part

    def scores(self, count: int) -> list[float]:
        """Returns a score for each of `count` examples. The scores average to minus the loss."""
        return as_scores(by_example(self.terms["loss"], count))

    def evaluation(self, start_scores: list[float]) -> Evaluation:
        """Turns a tally of the held-out examples into an `Evaluation`.

        `start_scores` are their `scores` before training.
        """
        count = len(start_scores)
        start = Gain.over_zero(start_scores)
        metrics = self.totals(count) | {"loss_start": -start.mean, "loss_start_error": start.error}
        names = dict.fromkeys(gather(list(self.terms)))  # all processes must sum the same ones, in the same order
        shares = {name: by_example(self.terms[name], count) for name in names}
        shares["loss_start"] = as_shares(start_scores)
        return Evaluation(metrics, as_scores(shares["loss"]), start_scores, self.details(shares, count))

    def details(self, shares: dict[str, list[float]], count: int) -> list[Details]:
        """Returns each example's own metrics: its `shares` of the sums, divided by its weight."""
        details: list[Details] = []
        for example, weight in enumerate(by_example(self.weights, count)):
            details.append({name: metric_shares[example] / weight for name, metric_shares in shares.items()})
        return details

    def totals(self, count: int = 0) -> dict[str, float]:
        """Returns the sums over all processes, read from the device in one go.

        With `standard_errors`, each mean `x` comes with `x_error`, its standard error over `count` examples.
        """
        values = torch.stack(list(self.sums.values())).tolist() if self.sums else []
        totals: dict[str, float] = defaultdict(float)
        for name, value in gather(list(zip(self.sums, values, strict=True))):
            totals[name] += value
        names_with_squares = [name for name in totals if f"{name} squared" in totals]
        for name in names_with_squares:
            mean_square = totals.pop(f"{name} squared")
            variance = max(mean_square - totals[name] ** 2, 0)
            totals[f"{name}_error"] = math.sqrt(variance / max(count - 1, 1))
        if count:
            totals["count"] = count
        return dict(totals)


def as_scores(shares: list[float]) -> list[float]:
    """Turns the examples' shares, which add up to the loss, into scores, which average to minus the loss."""
    return [-len(shares) * share for share in shares]


def as_shares(scores: list[float]) -> list[float]:
    """The inverse of `as_scores`."""
    return [-score / len(scores) for score in scores]


def by_example(parts: Sequence[Terms], count: int) -> list[float]:
    """Sums the terms of each of `count` examples, over all processes."""
    own: list[tuple[int, float]] = []
    for examples, weighted in parts:
        own += zip(examples, weighted.tolist(), strict=False)
    sums = [0.0] * count
    for example, term in gather(own):
        sums[example] += term
    return sums
