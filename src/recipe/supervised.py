"""Reading, micro-batching and evaluation for the recipes that learn from fixed data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from src.data.cutting import with_lengths
from src.data.items import Item
from src.data.layouts import DataKind
from src.devices import Hardware, own_shard, pick_hardware
from src.errors import say
from src.model.memory import MemoryPlan
from src.model.policy import Start
from src.model.sources import context_length
from src.options import Options
from src.recipe.job import Job, read_job
from src.sequences import Example
from src.training.evaluation import Evaluation
from src.training.tally import Tally

# For each metric: how it is printed, with {} for "mean ± standard error", and the number of decimals.
HELD_OUT_FIGURES = {
    "loss": ("{}", 4),
    "margin": ("margin {}", 3),
    "accuracy": ("accuracy {} (chance is 0.5)", 3),
    "drift": ("the chosen answers' log-probability changed by {} nats", 1),
}


class Lengths(NamedTuple):
    """A recipe's default limits."""

    tokens: int  # of a prompt and one answer
    prompt_share: float  # of `tokens`, which a prompt keeps if prompt and answer don't both fit

    @property
    def helps(self) -> dict[str, str]:
        return {
            "max_length": f"tokens of a prompt and one answer; by default {self.tokens}, or the model's context",
            "max_prompt_length": f"tokens that a prompt keeps where the two don't fit; by default "
            f"{self.prompt_share:g} of --max-length",
        }


def read_supervised_job(
    options: Options, data_kind: DataKind, lengths: Lengths, hardware: Hardware | None = None
) -> Job:
    """Settles the length limits, and reads the data as `data_kind`, such as pairs. No weights are loaded."""
    start = Start.read(options.model)
    hardware = hardware or pick_hardware()
    options = with_lengths(options, context_length(start.base.config), *lengths)
    return read_job(options, start, data_kind, hardware)


class ItemBatch(NamedTuple):
    """The items of one micro-batch. An item is a tokenized example with its labels."""

    indices: list[int]  # in the whole batch
    items: list[Item]

    @property
    def examples(self) -> list[Example]:
        return [item.example for item in self.items]


def own_micro_batches(
    batch: Sequence[Item], group: Callable[[list[Example]], Iterable[list[int]]]
) -> Iterator[ItemBatch]:
    """Yields this process's shard of a batch, in micro-batches.

    `group` takes a list of examples, and returns each micro-batch as places in that list.
    """
    own_indices = own_shard(range(len(batch)))
    items = [batch[index] for index in own_indices]
    for places in group([item.example for item in items]):
        yield ItemBatch([own_indices[place] for place in places], [items[place] for place in places])


def evaluate_loss(memory: MemoryPlan, measure: Callable[[], Tally], start_scores: list[float]) -> Evaluation:
    """Runs `measure`, which tallies the loss of the held-out items, and prints the result.

    `measure` runs again if memory runs out. `start_scores` are the items' losses before training, negated, since a
    higher score is better.
    """
    evaluation = memory.retrying(measure).evaluation(start_scores)
    metrics = evaluation.metrics
    figures = []
    for name, (form, digits) in HELD_OUT_FIGURES.items():
        if name in metrics:  # each recipe measures only some of the metrics
            mean, error = metrics[name], metrics[f"{name}_error"]
            figures.append(form.format(f"{mean:.{digits}f} ± {error:.{digits}f}"))
    say(f"held out: loss {metrics['loss_start']:.4f} -> {', '.join(figures)}, of {len(start_scores)} examples")
    return evaluation
