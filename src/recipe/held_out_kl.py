"""A student's KL from its teacher, on its own answers to the held-out prompts."""

from typing import NamedTuple

import torch
from torch import Tensor

from src.devices import gather_shards, own_shard
from src.errors import say
from src.model.memory import rows_by_example
from src.model.roles import Role
from src.recipe.held_out_rewards import HELD_OUT_STREAM
from src.recipe.reinforcement import RolloutLoop
from src.recipe.teachers import Teacher
from src.rollout.episodes import Episode
from src.sequences import mean_of_known
from src.training.evaluation import Evaluation, Gain


class Measured(NamedTuple):
    episodes: list[Episode]  # of this process
    means: list[float]  # each prompt's KL, in nats a token
    scores: list[float]  # minus each prompt's summed KL, over the mean length. They average to minus the KL a token


def measure_kl(loop: RolloutLoop, teacher: Teacher, student: Role, when: str) -> Measured:
    """Samples the student on the held-out prompts, and measures its KL. `when` goes into their label in the log.

    HELD_OUT_STREAM gives the same random numbers every time, so that a difference is the student's. The scores are
    negated, since an `Evaluation` takes a higher score for better.
    """
    episodes = loop.rollouts.collect(
        student, own_shard(loop.job.held_out), HELD_OUT_STREAM, label=f"held-out prompt {when}"
    )
    states = teacher.states(episodes, loop.memory)  # its last hidden states, from which `compare` makes its logits
    sequences = [episode.trajectory.example for episode in episodes]

    def compute() -> list[Tensor]:
        outputs = []
        for indices, examples in loop.memory.sequence_batches(student.activate(), sequences):
            own_states = torch.cat([states[index] for index in indices])
            outputs.append((indices, teacher.compare(student, examples, own_states).kl))
        return rows_by_example(sequences, outputs)

    all_kl = gather_shards(loop.memory.retrying(compute))
    mean_length = mean_of_known(map(len, all_kl))
    means = [float(kl.mean()) for kl in all_kl]
    return Measured(episodes, means, scores=[-float(kl.sum()) / mean_length for kl in all_kl])


def held_out_kl(loop: RolloutLoop, teacher: Teacher) -> Evaluation:
    """Evaluates the student, and says how its KL has changed. That from before training is measured once a run."""
    state, rollouts = loop.run.state, loop.rollouts
    rollouts.engine.sync(loop.policy)  # vLLM's copy is stale if the policy went back to an earlier step
    # A job is alone if it only evaluates a model, without a start to compare it with.
    if state.start_scores is None and not loop.job.is_alone:
        state.start_scores = measure_kl(loop, teacher, loop.reference, "at the start").scores
    episodes, means, scores = measure_kl(loop, teacher, loop.policy, "now")
    start_scores = state.start_scores or scores

    metrics = rollouts.summarize(episodes, kl=None)
    metrics |= {"kl": -mean_of_known(scores), "kl_start": -mean_of_known(start_scores), "count": len(scores)}
    say(
        f"held out: KL {metrics['kl_start']:.4f} -> {metrics['kl']:.4f} nats a token (paired standard error "
        f"{Gain.between(start_scores, scores).error:.4f}), {metrics['cut_off']:.0%} cut off, of {len(scores)} prompts"
    )
    described = gather_shards(list(map(rollouts.described, episodes)))
    details = [{"kl": mean, "episodes": [episode]} for mean, episode in zip(means, described, strict=True)]
    return Evaluation(metrics, scores, start_scores, details)
