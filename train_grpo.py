"""Align a language model with GRPO or RLOO: several responses to each prompt, judged against each other.

python train_grpo.py --data examples/sums.jsonl --reward-function examples/rewards.py:numeric_answer --output out
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Episode,
    Job,
    Optimizer,
    Options,
    Probe,
    Recipe,
    RewardOptions,
    Role,
    SamplingOptions,
    StepLimit,
    Tally,
    UserError,
    bounded,
    check_sampler_gap,
    episode_probe,
    execute,
    exporter,
    finish,
    flag,
    gather,
    make_rollouts,
    open_run,
    plan_batches,
    policy_loss,
    read_rewards,
    read_rl_job,
    roll_out,
    rollout_damage,
    say,
    share,
    spelled,
    watch_rewards,
)


@dataclass(frozen=True)
class GroupOptions:
    """GRPO"""

    samples_per_prompt: int = flag(8, "responses in a group", type=bounded(int, 2))
    advantage: str = flag(
        "grpo", "against the group's mean, or against the mean of the others", choices=["grpo", "rloo"]
    )
    scale_rewards: bool = flag(None, "divide by the group's deviation; by default for grpo", action=SWITCH)
    average: str = flag(
        None,
        "the loss over all tokens (grpo's default), over each sequence and then all, or its sum a sequence (rloo's)",
        choices=["tokens", "sequences", "sums"],
    )
    clip: float = flag(0.2, "how far a probability ratio may fall below 1", type=POSITIVE)
    clip_high: float = flag(None, "how far it may rise above 1; by default --clip", type=POSITIVE)
    mask_cut_off: bool = flag(False, "don't train on responses that reach --max-new-tokens")
    kl_coef: float = flag(0.0, "penalty for KL from the reference, which costs a pass", type=NON_NEGATIVE)
    ppo_epochs: int = flag(1, "updates on each batch of episodes", type=COUNT)


GROUPS = (SamplingOptions, RewardOptions, GroupOptions)
DEFAULTS = {"temperature": 1.0, "save_steps": 50}
RECIPE = Recipe("grpo", __doc__, GROUPS, DEFAULTS, without=("max_length", "all_pairs", "labels"))
STEP_LIMIT = StepLimit(nats=5, interval=8, growth=1.5)


def prepare(options: Options) -> Job:
    own = options[GroupOptions]
    options = options.fill(batch_size=own.samples_per_prompt * max(4, int(os.environ.get("WORLD_SIZE", "1"))))
    if (size := options.training.batch_size) % own.samples_per_prompt:
        raise UserError(f"--batch-size {size} counts episodes, so it must be a multiple of --samples-per-prompt.")
    job, is_grpo = read_rl_job(options, 2048, None, own.samples_per_prompt), own.advantage == "grpo"
    return job.fill(scale_rewards=is_grpo, average="tokens" if is_grpo else "sums", clip_high=own.clip)


def group_advantages(rewards: np.ndarray, own: GroupOptions) -> np.ndarray:
    """Of one group. A response that no reward applies to is NaN: it gets no advantage and stays out of the mean."""
    known = rewards[~np.isnan(rewards)]
    if len(set(known)) < 2:
        return np.zeros(len(rewards))
    advantages = np.nan_to_num(rewards - known.mean())  # Shao et al., arXiv 2402.03300
    if own.advantage == "rloo":  # Ahmadian et al., arXiv 2402.14740
        advantages *= len(known) / (len(known) - 1)
    return advantages / (known.std(ddof=1) + 1e-4) if own.scale_rewards else advantages


class Lesson(NamedTuple):
    """An episode that the update can learn from."""

    episode: Episode
    advantage: float
    weight: float  # of each of its tokens in the loss
    reference: Tensor | None


def make_lessons(
    episodes: list[Episode], reference: list[Tensor] | None, own: GroupOptions
) -> tuple[list[Lesson], float]:
    """Also the share of groups whose rewards are all equal. Without a KL in the loss, those cost no pass."""
    rewards = np.array([episode.reward for episode in episodes])
    if reference and own.advantage == "rloo":  # which has the KL in its reward
        rewards -= [
            own.kl_coef * float((e.response.log_probs - r).sum()) for e, r in zip(episodes, reference, strict=True)
        ]
        reference = None
    groups = [group_advantages(group, own) for group in rewards.reshape(-1, own.samples_per_prompt)]
    lengths = [len(episode.response.ids) * (episode.ended or not own.mask_cut_off) for episode in episodes]
    everyone, lessons = gather(lengths), []
    for index, (advantage, length) in enumerate(zip(itertools.chain(*groups), lengths, strict=True)):
        if length and (advantage or reference):
            divisor = {"tokens": sum(everyone), "sequences": len(everyone) * length, "sums": len(everyone)}[own.average]
            lessons.append(Lesson(episodes[index], advantage, 1 / divisor, reference[index] if reference else None))
    return lessons, float(np.mean(gather([not group.any() for group in groups])))


def backward(
    policy: Role, optimizer: Optimizer, options: Options, lessons: list[Lesson], old: dict[int, Tensor], tokens: int
) -> Tally:
    """This process's part of an update's gradients and metrics. The first update fills `old` for the later ones."""
    own, network, tally = options[GroupOptions], policy.activate(), Tally()
    for indices, part in optimizer.memory.sequence_batches(network, [lesson.episode.example for lesson in lessons]):
        chosen = [lessons[index] for index in indices]
        lengths = [len(lesson.episode.response.ids) for lesson in chosen]
        columns = [torch.tensor(np.repeat([lesson[1:3] for lesson in chosen], lengths, 0)).float().T]
        columns.append(torch.cat([lesson.episode.response.log_probs for lesson in chosen])[None])
        if known := [lesson.reference for lesson in chosen if lesson.reference is not None]:
            columns.append(torch.cat(known)[None])
        advantages, weights, sampled, *reference = torch.cat(columns).to(network.device, non_blocking=True)

        log_probs = network.score_sampled(part, options[SamplingOptions].temperature).log_probs
        before = [
            old.setdefault(index, now) for index, now in zip(indices, log_probs.detach().split(lengths), strict=True)
        ]
        log_ratios = log_probs - torch.cat(before)
        if own.average == "sums":  # one ratio for a whole response, whose loss its tokens share
            log_ratios = torch.cat([each.sum().expand(len(each)) for each in log_ratios.split(lengths)])
            weights = torch.cat([each / len(each) for each in weights.split(lengths)])
        losses, clipped = policy_loss(log_ratios, advantages, own.clip, own.clip_high)
        if reference:
            distance = reference[0] - log_probs
            losses = losses + own.kl_coef * (distance.expm1() - distance) * log_ratios.exp()
        optimizer.backward(tally.add("policy_loss", losses, weights))
        tally.add("clip_fraction", clipped, 1 / tokens)
        tally.add("sampler_gap", (torch.cat(before) - sampled).abs(), 1 / tokens)
    return tally


def update(
    policy: Role, optimizer: Optimizer, options: Options, lessons: list[Lesson], probe: Probe
) -> dict[str, float]:
    if not (tokens := sum(gather([len(lesson.episode.response.ids) for lesson in lessons]))):
        return {"policy_loss": 0.0, "grad_norm": 0.0, "updates": 0}
    passes, updates = functools.partial(backward, policy, optimizer, options, lessons, {}, tokens), []
    if (count := options[GroupOptions].ppo_epochs) > 1:
        optimizer.allow_rewind()
    for _ in range(count):
        metrics = optimizer.accumulate(passes)
        check_sampler_gap(metrics["sampler_gap"])
        updates.append(metrics | optimizer.update(metrics["policy_loss"], probe))
    return {name: sum(each[name] for each in updates) / count for name in updates[0]} | {"updates": count}


def idle_reason(lines: list[dict[str, float]]) -> str:
    """What is lacking, if these steps had next to nothing to learn from."""
    if lines and np.mean([line.get("equal_groups", 0) for line in lines]) > 0.9:
        return "a reward that tells a prompt's responses apart, or other prompts"
    is_masked = lines and np.mean([line.get("updates", 1) == 0 for line in lines]) > 0.9
    return "responses that end, so a higher --max-new-tokens" if is_masked else ""


def is_at_its_best(line: dict[str, float], history: list[dict[str, float]]) -> bool:
    """Whether every response of a step has the highest reward that the run has seen, and that may be a good one."""
    is_highest = all(
        line["reward"] >= other.get("highest_reward", other["reward"]) - 1e-9 for other in (*history, line)
    )
    return is_highest and (line["reward"] > 0 or any(other["reward"] < line["reward"] for other in history))


def train(job: Job) -> None:
    options, own = job.options, job.options[GroupOptions]
    rewards = read_rewards(job, own.samples_per_prompt)
    for name in sorted(options.given & {"clip", "clip_high"}) if own.ppo_epochs == 1 else ():
        say(f"{spelled(name)} has no effect with one update a batch. Raise --ppo-epochs.")
    with open_run(job) as run:
        policy, reference = job.load_policy(rewards.adapters)
        rollouts = make_rollouts(job, run, [policy], rewards)
        optimizer = job.optimizer({"policy": policy.network.model}, rollouts.memory, STEP_LIMIT, own.ppo_epochs)
        run.begin(optimizer, exporter(job, policy), rewards.fingerprint())

        watch = watch_rewards(job, run, rollouts, (policy, reference), kl=own.kl_coef > 0)
        by_prompt = dataclasses.replace(
            options.training, batch_size=options.training.batch_size // own.samples_per_prompt
        )
        for batch in run.steps(plan_batches(job.items, job.steps, by_prompt, full=True), watch):
            episodes, _ = roll_out(run, rollouts, policy, share(batch))
            theirs = rollouts.log_probs(reference, episodes) if own.kl_coef else None
            kl = None if theirs is None else [e.response.log_probs - r for e, r in zip(episodes, theirs, strict=True)]
            lessons, equal = make_lessons(episodes, theirs, own)
            run.log(rollouts.summarize(episodes, kl) | {"equal_groups": equal})
            run.log(update(policy, optimizer, options, lessons, episode_probe(job, rollouts, policy, episodes)))
            reason = idle_reason([run.metrics])
            if reason and reason != idle_reason(run.history[-1:]) and not is_at_its_best(run.metrics, run.history):
                say(f"Nothing can be learned from this step. It needs {reason}.")

        damage = rollout_damage(run.until_result())
        finish(job, run, (policy, reference), damage, idle_reason(run.judged()), rollouts.score_answers)


def main(argv: Sequence[str] | None = None) -> None:
    execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
