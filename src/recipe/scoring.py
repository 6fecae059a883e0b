"""Summed log-probabilities of whole answers, and the comparisons between them.

An item is one tokenized example: a prompt, its answers and their ranks. A role is a network with some of its adapters
active, such as the policy or the reference.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from src.data.items import Item
from src.devices import gather_shards, own_shard
from src.model.memory import MemoryPlan
from src.model.roles import Role
from src.recipe.job import Job
from src.recipe.supervised import ItemBatch
from src.sequences import Example, sequences_of
from src.training.step_size import Predictions


class Scorer(Protocol):
    """Computes log-probabilities. All that a TPU does differently, such as fixed shapes, is behind this class."""

    memory: MemoryPlan

    def micro_batches(self, role: Role, examples: Sequence[Example]) -> Iterable[list[int]]:
        """Splits the examples into micro-batches, each a list of indices into `examples`."""

    def log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        """Returns each answer's summed log-probability in the current micro-batch, perhaps followed by padding."""

    def token_log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        """Returns each answer token's log-probability in the current micro-batch, on the host."""

    def put(self, rows: Tensor) -> Tensor:
        """Moves a table from the host to the device, perhaps padded with rows of zeros."""

    def device_metrics(self) -> dict[str, float]:
        """Returns further metrics of the device, for a step's log."""


class PackedScorer:
    """The `Scorer` of a CPU or a GPU, which needs no fixed shapes."""

    def __init__(self, job: Job, policy: Role, reference: Role) -> None:
        self.network = policy.network
        self.memory = MemoryPlan([policy, reference], job.longest(policy.network), job.options.training)

    def micro_batches(self, role: Role, examples: Sequence[Example]) -> Iterable[list[int]]:
        return self.memory.micro_batches(role.activate(), examples)

    def log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        lengths = [len(answer) for _, answer in sequences_of(examples)]
        return torch.stack([answer.sum() for answer in role.activate().score(examples).log_probs.split(lengths)])

    def token_log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        return role.activate().score(examples).log_probs.cpu()

    def put(self, rows: Tensor) -> Tensor:
        return rows.to(self.network.device, non_blocking=True)

    def device_metrics(self) -> dict[str, float]:
        return {}


@torch.no_grad()
def answer_log_probs(scorer: Scorer, role: Role, examples: Sequence[Example]) -> list[list[float]]:
    """Returns a list for each example, with the summed log-probability of each answer.

    The processes share the work, and all get the result.
    """
    own = own_shard(examples)

    def compute() -> list[list[float]]:
        outputs = []
        for group in scorer.micro_batches(role, own):
            outputs.append((group, scorer.log_probs(role, [own[index] for index in group])))
        results: dict[int, list[float]] = {}
        # `tolist` waits for the device, so it comes only after all passes have been queued.
        for group, output in outputs:
            values = iter(output.tolist())
            for index in group:
                results[index] = list(itertools.islice(values, len(own[index].answers)))
        return [results[index] for index in range(len(own))]

    return gather_shards(scorer.memory.retrying(compute))


@torch.no_grad()
def answer_predictions(scorer: Scorer, role: Role, items: Sequence[Item]) -> Predictions:
    """Returns a tensor of token log-probabilities for each answer of the items, in their order."""
    examples = [item.example for item in items]

    def compute() -> Predictions:
        results: dict[tuple[int, int], Tensor] = {}  # by the example's index and the answer's index
        for group in scorer.micro_batches(role, examples):
            keys = [(index, answer) for index in group for answer in range(len(examples[index].answers))]
            lengths = [len(examples[index].answers[answer]) for index, answer in keys]
            log_probs = scorer.token_log_probs(role, [examples[index] for index in group])
            results |= zip(keys, log_probs.split(lengths), strict=True)
        return [results[key] for key in sorted(results)]

    return scorer.memory.retrying(compute)


class Comparison(NamedTuple):
    """A chosen and a rejected answer of one item. Both fields are [chosen, rejected]."""

    sides: list[int]  # the answers' indices. A lone answer's index fills both sides
    present: list[bool]  # a lone answer is present only as chosen if it is good, and only as rejected if it is bad


def comparisons(ranks: Sequence[float]) -> list[Comparison]:
    """Returns each pair of answers whose ranks differ. `ranks` must be in falling order: higher is better.

    A lone answer's rank is 1 if it is good, and 0 if it is bad.
    """
    if len(ranks) == 1:
        is_good = bool(ranks[0])
        return [Comparison(sides=[0, 0], present=[is_good, not is_good])]
    pairs = itertools.combinations(range(len(ranks)), 2)
    return [
        Comparison(sides=[first, second], present=[True, True])
        for first, second in pairs
        if ranks[first] > ranks[second]
    ]


def mean_chosen_length(item: Item) -> float:
    """Averages the chosen answer's length over the item's comparisons. A lone bad answer gives 0."""
    compared = comparisons(item.ranks)
    return sum(len(item.example.answers[sides[0]]) for sides, present in compared if present[0]) / len(compared)


class Pairs(NamedTuple):
    """The comparisons of a micro-batch. The first four fields are [pairs, 2]: the chosen and the rejected side."""

    answer_indices: Tensor  # among the micro-batch's answers
    present: Tensor  # 1, or 0 for the side that a lone answer lacks
    lengths: Tensor
    reference: Tensor  # log-probabilities
    weights: Tensor  # in the mean over a batch's items
    margins: Tensor  # that the data asks for
    constants: dict[str, Tensor]  # the step's numbers, as tensors so that a new value costs a TPU no compilation
    owners: list[int]  # each comparison's item, by its place in the batch


def pair_table(
    batch: ItemBatch,
    batch_size: int,
    put: Callable[[Tensor], Tensor],
    reference: Tensor | None = None,
    **constants: float,
) -> Pairs:
    """Builds a micro-batch's `Pairs` on the host, and has `put` move the numbers to the device in one transfer.

    `batch` is the micro-batch, and `batch_size` counts the items of the whole batch. `reference` has the reference's
    log-probabilities, [items, answers]. A NaN marks a log-probability that was never computed, and becomes 0.
    """
    rows: list[dict[str, Sequence[float]]] = []
    owners = []
    answers_before = 0
    for index, item in enumerate(batch.items):
        compared = comparisons(item.ranks)
        for sides, present in compared:
            row: dict[str, Sequence[float]] = {
                "answer_indices": [answers_before + side for side in sides],
                "present": present,
                "lengths": [len(item.example.answers[side]) for side in sides],
                "reference": [0, 0] if reference is None else reference[index, sides].nan_to_num().tolist(),
                "weights": [1 / batch_size / len(compared)],
                "margins": [item.margin],
            }
            owners.append(batch.indices[index])
            rows.append(row | {name: [value] for name, value in constants.items()})
        answers_before += len(item.ranks)

    # The fields travel side by side in one table, which is then sliced by each field's width.
    table = put(torch.tensor([list(itertools.chain(*row.values())) for row in rows]))
    widths = [len(cells) for cells in rows[0].values()]
    ends = itertools.accumulate(widths)
    fields = {name: table[:, end - width : end] for name, width, end in zip(rows[0], widths, ends, strict=True)}
    return Pairs(
        answer_indices=fields["answer_indices"].long(),
        present=fields["present"],
        lengths=fields["lengths"].clamp(min=1),  # a row of padding has length 0
        reference=fields["reference"],
        weights=fields["weights"][:, 0],
        margins=fields["margins"][:, 0],
        constants={name: fields[name][:, 0] for name in constants},
        owners=owners,
    )
