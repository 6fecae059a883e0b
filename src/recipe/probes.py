"""The few examples on which a run measures how far its model moves.

A probe is a function that returns the model's predictions on such examples. Calling a probe before and after an
update shows the update's size, from which the default learning rate is set. An item is one tokenized example, and a
role is a network with some of its adapters active.
"""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from src.data.items import Item
from src.devices import own_shard
from src.model.memory import MemoryPlan
from src.model.roles import Role
from src.recipe.job import Job
from src.sequences import Example
from src.training.step_size import Predictions, Probe, nats_between

PROBE_SHARE = 0.125  # of a batch
FEWEST_PROBED = 2
DISTANCE_EXAMPLES = 6
Predict = Callable[[Role, Sequence[Item]], Predictions]


def token_predictions(memory: MemoryPlan, role: Role, items: Sequence[Item]) -> Predictions:
    """Returns the log-probabilities of each answer's tokens. In SFT, only the trained tokens are included."""
    examples, masks = [], []
    for item in items:
        for answer in item.example.answers:
            examples.append(Example(item.example.prompt, (answer,)))
            masks.append(item.loss_mask)  # empty except in SFT

    def log_probs(part: list[Example]) -> Tensor:
        return role.network.score(part).log_probs

    answers = memory.retrying(lambda: memory.per_token(role, examples, log_probs))
    return [tokens[mask] if len(mask) else tokens for tokens, mask in zip(answers, masks, strict=True)]


def drawn_items(job: Job, count: int, seed: int) -> list[Item]:
    """Draws `count` training items at random, and returns this process's shard of them."""
    indices = random.Random(seed).sample(range(len(job.items)), min(count, len(job.items)))
    return [job.items[index] for index in own_shard(indices)]


def distance_items(job: Job) -> list[Item]:
    """Returns this process's shard of the fixed items on which the policy is compared with the reference."""
    return drawn_items(job, min(DISTANCE_EXAMPLES, job.options.training.batch_size), seed=0)


@dataclass(frozen=True)
class Probes:
    job: Job
    policy: Role
    reference: Role
    predict: Predict

    def for_step(self, step: int) -> Probe:
        """Returns a probe on random items, since an update moves the predictions on its own batch far more."""
        count = max(int(PROBE_SHARE * self.job.options.training.batch_size), FEWEST_PROBED)
        return functools.partial(self.predict, self.policy, drawn_items(self.job, count, seed=step))

    @torch.no_grad()
    def distance(self) -> float:
        """Measures how far the policy's predictions are from the reference's, in nats."""
        items = distance_items(self.job)
        return nats_between(self.predict(self.reference, items), self.predict(self.policy, items))
