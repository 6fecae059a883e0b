"""A student's KL from its teacher, on the student's answers to the held-out prompts."""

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
    scores: list[float]  # each prompt's summed KL, negated and divided by the answers' mean length


def measure_kl(loop: RolloutLoop, teacher: Teacher, student: Role, when: str) -> Measured:
    """Samples the student's answers to the held-out prompts, and measures the KL from the teacher on those answers.

    `when`, such as "now", is part of the prompts' label in the log. HELD_OUT_STREAM gives the same random numbers every
    time, so that two measurements differ only by the student. The scores average to minus the KL a token, since in an
    `Evaluation` higher is better.
    """
    episodes = loop.rollouts.collect(
        student, own_shard(loop.job.held_out), HELD_OUT_STREAM, label=f"held-out prompt {when}"
    )
    teacher_states = teacher.states(episodes, loop.memory)  # the last hidden states, which `compare` turns into logits
    sequences = [episode.trajectory.example for episode in episodes]

    def compute() -> list[Tensor]:
        outputs = []
        for indices, examples in loop.memory.sequence_batches(student.activate(), sequences):
            batch_states = torch.cat([teacher_states[index] for index in indices])
            outputs.append((indices, teacher.compare(student, examples, batch_states).kl))
        return rows_by_example(sequences, outputs)

    all_kl = gather_shards(loop.memory.retrying(compute))
    mean_length = mean_of_known(map(len, all_kl))
    means = [float(kl.mean()) for kl in all_kl]
    return Measured(episodes, means, scores=[-float(kl.sum()) / mean_length for kl in all_kl])


def held_out_kl(loop: RolloutLoop, teacher: Teacher) -> Evaluation:
    """Evaluates the student, and prints its KL before training and now. The KL before is measured once a run."""
    state, rollouts = loop.run.state, loop.rollouts
    rollouts.engine.sync(loop.policy)  # vLLM's copy is stale if the policy went back to an earlier step
    # `is_alone` means --eval-only without --adapter, where there is no earlier model to compare with.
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
