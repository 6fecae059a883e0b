"""From advantages to optimizer steps: the update that PPO, GRPO and distillation share, each with its loss.

A step's samples come in mini-batches, and each mini-batch makes one update. A mini-batch is computed in micro-batches
that fit in memory, and a `Tally` sums their metrics. A role is a network with some of its adapters active, and perhaps
a value head. The gap is how far the sampler's log-probabilities are from the training pass's.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from src.devices import gather, to_device
from src.model.network import Network, Scores
from src.model.roles import Role
from src.rollout.sampling import SamplingOptions
from src.rollout.trajectories import Engine, Trajectory
from src.sequences import Example
from src.training.evaluation import Metrics
from src.training.optimizer import Optimizer
from src.training.step_size import Probe
from src.training.tally import Tally

GAP_NOISE_FACTOR = 10  # times the rounding noise on plain text. A policy's own samples may be far less plain
LEAST_ALLOWED_GAP = 0.1  # nats a token
GAP_OF_A_STEP = 0.5  # nats a token, allowed in addition if the sampler's weights are one step old
IMPORTANCE_CAP = 3.0  # as in TRL


class Targets(NamedTuple):
    """What a loss knows of each sampled token, [tokens]. A recipe fills the fields that its loss reads."""

    sampled_log_probs: Tensor  # as the sampler gave them
    advantages: Tensor | None = None
    old_log_probs: Tensor | None = None  # of the policy before this step. If None, `first_log_probs` stand in
    reference_log_probs: Tensor | None = None
    weights: Tensor | None = None  # each token's weight in the loss
    old_values: Tensor | None = None
    returns: Tensor | None = None

    @staticmethod
    def joined(parts: Sequence["Targets"], device: torch.device) -> "Targets":
        """Concatenates the targets, and moves them to the device in one transfer."""
        names = [name for name in Targets._fields if getattr(parts[0], name) is not None]
        table = torch.stack([torch.cat([getattr(part, name) for part in parts]) for name in names])
        return Targets(**dict(zip(names, table.to(device, non_blocking=True), strict=True)))


@dataclass
class TrainingSample:
    """An episode that an update can learn from."""

    trajectory: Trajectory
    targets: Targets
    teacher_states: Tensor | None = None  # [tokens, the teacher's width]
    first_log_probs: Tensor | None = None  # from the step's first pass over this sample, on the device

    @property
    def length(self) -> int:
        return len(self.targets.sampled_log_probs)


class MicroBatch(NamedTuple):
    samples: list[TrainingSample]
    examples: list[Example]  # with each prompt once
    targets: Targets
    token_weight: float  # 1 / the number of the mini-batch's tokens in all processes

    @property
    def lengths(self) -> list[int]:
        return [sample.length for sample in self.samples]

    @property
    def advantages(self) -> Tensor:
        assert self.targets.advantages is not None
        return self.targets.advantages

    @property
    def teacher_states(self) -> Tensor:
        return torch.cat([sample.teacher_states for sample in self.samples if sample.teacher_states is not None])

    def sampled(self, numbers: Tensor) -> Tensor:
        """Keeps the sampled tokens' rows of `numbers`, which has a row for each token after a prompt."""
        is_sampled = np.concatenate([sample.trajectory.is_sampled for sample in self.samples])
        if is_sampled.all():
            return numbers
        return numbers.index_select(0, to_device([np.flatnonzero(is_sampled)], numbers.device))

    def add_sampler_gap(self, log_probs: Tensor, tally: Tally) -> None:
        """Tallies how far these log-probabilities are from the sampler's, as a mean over the tokens."""
        tally.add("sampler_gap", (log_probs.detach() - self.targets.sampled_log_probs).abs(), self.token_weight)

    def log_ratios(self, log_probs: Tensor) -> Tensor:
        """Returns each token's log-ratio of the policy now to the policy before this step, [tokens]."""
        if self.targets.old_log_probs is not None:
            return log_probs - self.targets.old_log_probs
        # The step's first pass over a sample stands in for the old policy, and is kept for the later passes.
        first = []
        for sample, own in zip(self.samples, log_probs.detach().split(self.lengths), strict=True):
            if sample.first_log_probs is None:
                sample.first_log_probs = own
            first.append(sample.first_log_probs)
        return log_probs - torch.cat(first)


class Critic(NamedTuple):
    """A value model that needs a forward pass apart from the policy's."""

    role: Role
    loss: Callable[[MicroBatch, Tensor, Tally], Tensor]  # given the tokens' values


def policy_loss(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns each token's negated clipped objective, and whether it was clipped.

    This is eq. 7 of Schulman et al., arXiv 1707.06347, with the ratio clipped to [1 - low, 1 + high].
    """
    ratios = log_ratios.exp()
    plain = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


class SamplerTrust(NamedTuple):
    """How far the sampler's log-probabilities may be from those of the training pass."""

    allowed_gap: float  # nats a token
    needs_weights: bool  # whether importance weights correct for the gap

    @staticmethod
    def of(engine: Engine, network: Network, options: SamplingOptions, *, is_behind: bool) -> "SamplerTrust":
        """Works out the allowed gap. With `is_behind`, the sampler has the weights of the step before."""
        rounding_noise = network.yardstick.noise  # nats a token, as measured when the model was loaded
        rounding_gap = LEAST_ALLOWED_GAP + GAP_NOISE_FACTOR * rounding_noise
        allowed = rounding_gap / min(options.scoring_temperature, 1)  # a low temperature magnifies the logits' errors
        if not engine.is_the_policy:  # the engine is a vLLM server
            allowed -= math.log(options.top_p)  # a server's probabilities are those within the nucleus
        if is_behind:
            allowed += GAP_OF_A_STEP
        return SamplerTrust(allowed, needs_weights=not engine.is_the_policy)

    def check(self, gap: float) -> None:
        if gap > self.allowed_gap:
            raise SystemExit(
                f"error: the sampler and the training pass differ by {gap:.2f} nats a token, where this model's "
                f"rounding allows {self.allowed_gap:.2f}, so the run would learn from another policy's samples. "
                "Try a wider --dtype or a higher --temperature."
            )


def with_importance_weights(batch: MicroBatch, log_probs: Tensor) -> MicroBatch:
    """Multiplies each token's advantage by its truncated importance weight, and so scales the token's loss."""
    old_log_probs = log_probs - batch.log_ratios(log_probs)
    weights = (old_log_probs - batch.targets.sampled_log_probs).exp().clamp(max=IMPORTANCE_CAP)
    return batch._replace(targets=batch.targets._replace(advantages=batch.advantages * weights))


# A loss gets the policy's scores. It adds `policy_loss` and any other metrics to the tally.
Loss = Callable[[MicroBatch, Scores, Tally], Tensor]


# An objective is a loss that runs the policy's pass itself. It also adds `sampler_gap` to the tally.
Objective = Callable[[MicroBatch, Tally], Tensor]


@dataclass(frozen=True)
class PolicyGradient:
    """The objective of a loss that needs only the sampled tokens' scores."""

    policy: Role
    temperature: float
    trust: SamplerTrust
    loss: Loss

    def __call__(self, batch: MicroBatch, tally: Tally) -> Tensor:
        scores = self.policy.network.score_sampled(batch.examples, self.temperature)
        scores = Scores(batch.sampled(scores.hidden), batch.sampled(scores.log_probs))
        batch.add_sampler_gap(scores.log_probs, tally)
        if self.trust.needs_weights:
            batch = with_importance_weights(batch, scores.log_probs.detach())
        return self.loss(batch, scores, tally)


@dataclass(frozen=True)
class PolicyUpdate:
    optimizer: Optimizer
    policy: Role
    trust: SamplerTrust
    objective: Objective
    critic: Critic | None = None

    def step(
        self,
        mini_batches: Sequence[list[TrainingSample]],
        probe: Probe,
        signal: float | None = None,
        most_kl: float = math.inf,
    ) -> Metrics:
        """Makes one update for each of this process's mini-batches. Returns the means of the updates' metrics.

        The step ends early once the loss reports an `update_kl` above `most_kl`.

        `probe` and `signal` set the default learning rate. `probe` predicts a few examples, to show an update's size.
        `signal` says how much there is to learn from, and is by default the gradient's norm.
        """
        updates: list[Metrics] = []
        for samples in mini_batches:
            tokens = sum(gather([sample.length for sample in samples]))
            if not tokens:
                return {"policy_loss": 0.0, "grad_norm": 0.0, "updates": 0}
            if not updates and len(mini_batches) > 1:
                # This lets a run that fails between two updates save the state from before the step.
                self.optimizer.allow_rewind()

            metrics = self.optimizer.accumulate(functools.partial(self.backward, samples, 1 / tokens))
            if not updates:  # the policy is still the one that sampled
                self.trust.check(metrics["sampler_gap"])
            elif metrics.get("update_kl", 0.0) > most_kl:
                break
            loss = metrics["policy_loss"] + metrics.get("value_loss", 0.0)
            updates.append(metrics | self.optimizer.update(loss, probe, signal))

        means = {name: sum(each[name] for each in updates) / len(updates) for name in updates[0]}
        return means | {"sampler_gap": updates[0]["sampler_gap"], "updates": len(updates)}

    def backward(self, samples: list[TrainingSample], token_weight: float) -> Tally:
        """Accumulates this process's part of a mini-batch's gradients, and returns its metrics."""
        tally = Tally()
        for batch in self.micro_batches(self.policy, samples, token_weight):
            self.optimizer.backward(self.objective(batch, tally))
        # Each backward pass ends before the adapters switch: checkpointed layers would rerun with the wrong ones.
        if self.critic:
            for batch in self.micro_batches(self.critic.role, samples, token_weight):
                values = batch.sampled(self.critic.role.numbers(batch.examples))  # the value head's outputs
                self.optimizer.backward(self.critic.loss(batch, values, tally))
        return tally

    def micro_batches(self, role: Role, samples: list[TrainingSample], token_weight: float) -> Iterator[MicroBatch]:
        """Activates the role, and yields the samples in micro-batches that fit, with their targets on the device."""
        network = role.activate()
        sequences = [sample.trajectory.example for sample in samples]
        for indices, examples in self.optimizer.memory.sequence_batches(network, sequences):
            chosen = [samples[index] for index in indices]
            targets = Targets.joined([sample.targets for sample in chosen], network.device)
            yield MicroBatch(chosen, examples, targets, token_weight)
