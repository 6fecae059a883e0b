"""The few examples on which a run measures how far its model moves."""

import functools
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from src.data.items import Item
from src.devices import own_shard
from src.model.memory import MemoryPlan
from src.model.network import Role
from src.recipe.job import Job
from src.sequences import Example, sequences_of
from src.training.step_size import Predictions, Probe, nats_between

PROBE_SHARE = 0.125  # of a batch
FEWEST_PROBED = 2
DISTANCE_EXAMPLES = 6
Predict = Callable[[Role, Sequence[Item]], Predictions]


def token_predictions(memory: MemoryPlan, role: Role, items: Sequence[Item]) -> Predictions:
    """The log-probabilities of each answer's tokens or, in a demonstration, of the trained ones."""
    owners = [item for item in items for _ in item.example.answers]
    examples = [Example(prompt, (answer,)) for prompt, answer in sequences_of([item.example for item in items])]

    def log_probs(part: list[Example]) -> Tensor:
        return role.network.score(part).log_probs

    answers = memory.retrying(lambda: memory.per_token(role, examples, log_probs))
    return [
        tokens[item.loss_mask] if len(item.loss_mask) else tokens for tokens, item in zip(answers, owners, strict=True)
    ]


def drawn_items(job: Job, count: int, seed: int) -> list[Item]:
    """This process's part of some training items."""
    places = random.Random(seed).sample(range(len(job.items)), min(count, len(job.items)))
    return [job.items[place] for place in own_shard(places)]


def step_probe(job: Job, step: int, policy: Role, predict: Predict) -> Probe:
    """Not the step's own batch, which an update moves far more than it moves the rest of the data."""
    count = max(int(PROBE_SHARE * job.options.training.batch_size), FEWEST_PROBED)
    return functools.partial(predict, policy, drawn_items(job, count, step))


def distance_items(job: Job) -> list[Item]:
    return drawn_items(job, min(DISTANCE_EXAMPLES, job.options.training.batch_size), seed=0)


@torch.no_grad()
def distance_between(job: Job, policy: Role, reference: Role, predict: Predict) -> float:
    items = distance_items(job)
    return nats_between(predict(reference, items), predict(policy, items))
