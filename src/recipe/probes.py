"""The few examples on which a run measures how far its model moves."""

import functools
import random
from collections.abc import Callable, Sequence

import torch

from src.data.items import Item
from src.devices import share
from src.model.network import Role
from src.recipe.job import Job
from src.training.step_size import Predictions, Probe, nats_between

PROBE_SHARE = 0.125  # of a batch
FEWEST_PROBED = 2
DISTANCE_EXAMPLES = 6
Predict = Callable[[Role, Sequence[Item]], Predictions]


def drawn_items(job: Job, count: int, seed: int) -> list[Item]:
    """This process's part of some training items."""
    places = random.Random(seed).sample(range(len(job.items)), min(count, len(job.items)))
    return [job.items[place] for place in share(places)]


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
