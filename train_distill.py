"""Teach a language model from a teacher: it samples answers, and learns the teacher's distribution on its own tokens.

python train_distill.py --teacher HuggingFaceTB/SmolLM2-360M-Instruct --data prompts.jsonl --output out
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from common import (
    RL_GROUPS,
    RL_HELPS,
    RL_WITHOUT,
    Episode,
    Evaluation,
    Job,
    MicroBatch,
    Options,
    Outcome,
    PolicyUpdate,
    Recipe,
    Role,
    RolloutLoop,
    StepLimit,
    Tally,
    Targets,
    Teacher,
    TeacherFiles,
    TeacherOptions,
    TrainingSample,
    Watch,
    bounded,
    execute,
    flag,
    held_out_kl,
    kl_divergence,
    open_run,
    read_rewards,
    read_rl_job,
)


@dataclass(frozen=True)
class DistillOptions:
    """distillation"""

    beta: float = flag(
        1.0, "the divergence: 1 is the reverse KL, 0 the forward KL, and 0.5 Jensen-Shannon", type=bounded(float, 0, 1)
    )


GROUPS = (TeacherOptions, DistillOptions, *RL_GROUPS)
DEFAULTS = {
    "batch_size": 16,
    "temperature": 1.0,
    "save_steps": 50,
    "sample": Path(__file__).parent / "examples/pairs.jsonl",  # used if --data is not given
}
REWARD_FLAGS = ("reward_function", "reward_model", "reward_label", "reward_adapter", "reward_weights")
TOOL_FLAGS = ("tools", "environment", "max_turns", "tool_timeout")
RECIPE = Recipe("distill", __doc__, GROUPS, DEFAULTS, without=(*RL_WITHOUT, *REWARD_FLAGS, *TOOL_FLAGS), helps=RL_HELPS)
# Without --lr, the rate is set so that an update moves log-probabilities by at most about `nats` / sqrt(updates). The
# move is measured every `interval` updates. After each measurement, the rate may rise by the factor `growth`.
STEP_LIMIT = StepLimit(nats=6, interval=16, growth=2)
PROMPT_LENGTH = 2048  # tokens, the default of --max-prompt-length


def prepare(options: Options) -> Job:
    """Reads the prompts and checks the teacher, before any weights are loaded."""
    job = read_rl_job(options, PROMPT_LENGTH, quantize=None)  # None leaves --quantize to the GPU's size
    return TeacherFiles(job).added_to(job)


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return kl_divergence(teacher, student)


def jensen_shannon(beta: float, student: Tensor, teacher: Tensor) -> Tensor:
    """Each token's loss, from log-probabilities [tokens, vocabulary] (Agarwal et al., arXiv 2306.13649, eq. 1)."""
    mixture = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def divergence_for(beta: float) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the function from the student's and the teacher's log-probabilities to each token's loss."""
    if beta == 1:
        return kl_divergence  # KL(student || teacher), the reverse KL
    if beta == 0:
        return forward_kl
    return functools.partial(jensen_shannon, beta)


def distillation_loss(teacher: Teacher, student: Role, beta: float, batch: MicroBatch, tally: Tally) -> Tensor:
    """Runs the student on a micro-batch, and returns the micro-batch's part of the step's mean loss per token.

    `tally.add` records a weighted sum as a metric, and returns the sum with its gradient.
    """
    tokens = teacher.compare(student, batch.examples, batch.teacher_states, divergence_for(beta))
    batch.add_sampler_gap(tokens.log_probs, tally)  # for the check that sampling and training agree
    tally.add("kl", tokens.kl, batch.token_weight)
    return tally.add("policy_loss", tokens.losses, batch.token_weight)


def training_samples(episodes: list[Episode], teacher_states: list[Tensor]) -> list[TrainingSample]:
    """Pairs each episode (a sampled response) with the teacher's last hidden states for it, [tokens, width]."""
    return [
        TrainingSample(episode.trajectory, Targets(sampled_log_probs=episode.response.log_probs), states)
        for episode, states in zip(episodes, teacher_states, strict=True)
    ]


def train(job: Job) -> Outcome:
    beta = job.options[DistillOptions].beta
    with open_run(job) as run:
        student, start, teacher = job[TeacherFiles].load(job)  # `start` is the student before training
        no_rewards = read_rewards(job, needed=False)  # the loop takes rewards, for PPO and GRPO
        loop = RolloutLoop(job, run, no_rewards, student, start)
        optimizer = job.optimizer({"policy": student.network.model}, loop.memory, STEP_LIMIT)
        loss = functools.partial(distillation_loss, teacher, student, beta)
        # `loop.trust` says how far the sampler's log-probabilities may be from those of the training pass.
        update = PolicyUpdate(optimizer, student, loop.trust, loss)

        def evaluate() -> Evaluation:
            return held_out_kl(loop, teacher)

        watch = Watch(
            shown=("kl", "response_length", "cut_off"),
            evaluate=evaluate if job.held_out else None,
            distance=loop.distance,
        )
        for episodes in loop.steps(optimizer, make_watch=lambda: watch):
            run.log(loop.rollouts.summarize(episodes, kl=None))  # `distillation_loss` reports the KL
            samples = training_samples(episodes, teacher.states(episodes, loop.memory))
            probe = loop.probe(episodes)  # a few episodes, on which the rate is measured
            run.log(update.step(mini_batches=[samples], probe=probe))

        return loop.finish()


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    return execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
