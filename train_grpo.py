"""Align a language model with GRPO or RLOO: several responses to each prompt, judged against each other.

python train_grpo.py --data examples/sums.jsonl --reward-function examples/rewards.py:numeric_answer --output out
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    RL_GROUPS,
    RL_HELPS,
    RL_WITHOUT,
    SWITCH,
    Episode,
    Job,
    MicroBatch,
    Options,
    Outcome,
    Recipe,
    RolloutLoop,
    SamplingOptions,
    Scores,
    StepLimit,
    Tally,
    Targets,
    TrainingSample,
    UserError,
    bounded,
    execute,
    flag,
    gather,
    open_run,
    policy_loss,
    read_rewards,
    read_rl_job,
    say,
    spelled,
)


@dataclass(frozen=True)
class GroupOptions:
    """GRPO"""

    samples_per_prompt: int = flag(8, "responses in a group", type=bounded(int, 2))
    advantage: str = flag(
        "grpo", "against the group's mean, or against the mean of the others", choices=["grpo", "rloo"]
    )
    loss: str = flag(
        "grpo",
        "clips each token's ratio, a response's mean ratio, or a token's weight",
        choices=["grpo", "gspo", "cispo"],
    )
    scale_rewards: bool = flag(None, "divide by the group's deviation; by default for grpo", action=SWITCH)
    average: str = flag(
        None,
        "the loss over all tokens (the default), over each sequence and then all (gspo's), or its sums (rloo's)",
        choices=["tokens", "sequences", "sums"],
    )
    clip: float = flag(None, "how far a probability ratio may fall below 1: 0.2, or 3e-4 for gspo", type=POSITIVE)
    clip_high: float = flag(
        None, "how far it may rise above 1: --clip, or 4e-4 for gspo. For cispo, the highest ratio: 5", type=POSITIVE
    )
    mask_cut_off: bool = flag(False, "don't train on responses that reach --max-new-tokens")
    kl_coef: float = flag(0.0, "penalty for KL from the reference, which costs a pass", type=NON_NEGATIVE)
    ppo_epochs: int = flag(1, "updates on each batch of episodes", type=COUNT)


GROUPS = (*RL_GROUPS, GroupOptions)
DEFAULTS = {"temperature": 1.0, "save_steps": 50, "sample": Path(__file__).parent / "examples/prompts.jsonl"}
HELPS = RL_HELPS | {"batch_size": "episodes a step, over all devices; by default 4 times --samples-per-prompt"}
RECIPE = Recipe("grpo", __doc__, GROUPS, DEFAULTS, without=RL_WITHOUT, helps=HELPS)
# Without --lr, the rate is set so that an update moves log-probabilities by at most about `nats` / sqrt(updates). The
# move is measured every `interval` updates, after which the rate may rise by the factor `growth`.
STEP_LIMIT = StepLimit(nats=5, interval=8, growth=1.5)
PROMPTS_A_STEP = 4
PROMPT_LENGTH = 2048  # tokens, the default of --max-prompt-length
CLIP = 0.2
IDLE_SHARE = 0.9  # a run is idle if more than this share of its groups or steps have nothing to learn from
DEVIATION_FLOOR = 1e-4  # as in TRL


def prepare(options: Options) -> Job:
    """Reads the prompts and settles the options, before any weights are loaded.

    An episode is a prompt with one sampled response, and a group is the episodes of one prompt.
    """
    if not options[SamplingOptions].temperature:  # only with --eval-only; greedy responses would all be the same
        options = options.replace(samples_per_prompt=1)
    own = options[GroupOptions]
    options = options.fill(batch_size=PROMPTS_A_STEP * own.samples_per_prompt)
    size = options.training.batch_size
    if own.loss != "grpo" and own.average == "sums":
        raise UserError(f"--average sums has one ratio for a whole response, which --loss {own.loss} doesn't.")
    if size % own.samples_per_prompt:
        raise UserError(f"--batch-size {size} counts episodes, so it must be a multiple of --samples-per-prompt.")
    # With `quantize=None`, the default of --quantize is nf4 only where a GPU is too small.
    job = read_rl_job(options, PROMPT_LENGTH, quantize=None, group=own.samples_per_prompt)
    return with_method_defaults(job, own)


def with_method_defaults(job: Job, own: GroupOptions) -> Job:
    """Fills the flags that are still unset, so the first value wins: the user's, the loss's, RLOO's, then GRPO's."""
    if own.loss == "cispo":  # the value of Khatri et al., arXiv 2510.13786
        job = job.fill(average="tokens", clip_high=5.0)
    job = job.fill(clip_high=own.clip)  # a --clip that is given alone sets both limits
    if own.loss == "gspo":  # the values of Zheng et al., arXiv 2507.18071
        job = job.fill(average="sequences", clip=3e-4, clip_high=4e-4)
    if own.advantage == "rloo":
        job = job.fill(scale_rewards=False, average="sums")
    return job.fill(scale_rewards=True, average="tokens", clip=CLIP, clip_high=CLIP)


def group_advantages(rewards: np.ndarray, own: GroupOptions) -> np.ndarray:
    """Returns one group's advantages.

    A response that no reward applies to has a reward of NaN. It gets an advantage of 0, and stays out of the mean.
    """
    known = rewards[~np.isnan(rewards)]
    if len(set(known)) < 2:
        return np.zeros(len(rewards))
    advantages = np.nan_to_num(rewards - known.mean())  # Shao et al., arXiv 2402.03300
    if own.advantage == "rloo":  # Ahmadian et al., arXiv 2402.14740
        advantages *= len(known) / (len(known) - 1)
    if own.scale_rewards:
        advantages /= known.std(ddof=1) + DEVIATION_FLOOR
    return advantages


def sampled_kl(episodes: list[Episode], reference: list[Tensor]) -> list[Tensor]:
    """Returns each episode's log-ratios of the sampler to the `reference` log-probabilities, [tokens]."""
    return [
        episode.response.log_probs - of_reference for episode, of_reference in zip(episodes, reference, strict=True)
    ]


def episode_advantages(episodes: list[Episode], reference: list[Tensor] | None, own: GroupOptions) -> np.ndarray:
    """Returns the advantages, [groups, responses]. RLOO has the KL in its reward, where GRPO has it in its loss.

    The episodes come group by group. `reference` has each episode's reference log-probabilities, if there is a KL.
    """
    rewards = np.array([episode.reward for episode in episodes])
    if reference and own.advantage == "rloo":
        kl = [float(tokens.sum()) for tokens in sampled_kl(episodes, reference)]
        rewards -= own.kl_coef * np.array(kl)
    return np.array([group_advantages(group, own) for group in rewards.reshape(-1, own.samples_per_prompt)])


def training_samples(
    episodes: list[Episode], advantages: np.ndarray, reference: list[Tensor] | None, own: GroupOptions
) -> list[TrainingSample]:
    """Pairs episodes with their targets. An episode with no advantage is left out, unless the loss has a KL.

    `advantages` and `reference` are as in `episode_advantages`. The tokens' `weights` implement --average.
    """
    has_kl_loss = reference is not None and own.advantage != "rloo"
    lengths = [episode.trajectory.length for episode in episodes]  # in sampled tokens
    if own.mask_cut_off:
        lengths = [length if episode.ended else 0 for length, episode in zip(lengths, episodes, strict=True)]
    all_lengths = gather(lengths)  # of all processes
    all_tokens = sum(all_lengths)

    samples = []
    for index, (episode, advantage, length) in enumerate(zip(episodes, advantages.flat, lengths, strict=True)):
        has_something_to_learn = advantage != 0 or has_kl_loss
        if length == 0 or not has_something_to_learn:
            continue
        # "sums" divides by the length too, since `grpo_loss` repeats the whole response's loss on each token.
        divisor = all_tokens if own.average == "tokens" else len(all_lengths) * length
        targets = Targets(
            sampled_log_probs=episode.response.log_probs,
            advantages=torch.full((length,), float(advantage)),
            reference_log_probs=reference[index] if reference and has_kl_loss else None,
            weights=torch.full((length,), 1 / divisor),
        )
        samples.append(TrainingSample(episode.trajectory, targets))
    return samples


def cispo_loss(log_ratios: Tensor, log_probs: Tensor, advantages: Tensor, highest: float) -> tuple[Tensor, Tensor]:
    """Caps a token's weight but keeps its gradient (MiniMax, arXiv 2506.13585, eq. 4). Also returns where it capped."""
    ratios = log_ratios.detach().exp()
    return -ratios.clamp(max=highest) * advantages * log_probs, (ratios > highest) & (advantages > 0)


def grpo_loss(own: GroupOptions, batch: MicroBatch, scores: Scores, tally: Tally) -> Tensor:
    """Returns a micro-batch's part of the loss. Its tensors are [tokens], with the responses one after another.

    `scores` is from the policy's pass. `tally.add` records a weighted sum as a metric, and returns it with its
    gradient.
    """
    targets = batch.targets
    assert targets.weights is not None
    log_ratios = batch.log_ratios(scores.log_probs)  # of the policy now to the policy before this step
    if own.average == "sums":  # one ratio for a whole response, whose loss its tokens share
        log_ratios = torch.cat([response.sum().expand(len(response)) for response in log_ratios.split(batch.lengths)])
    if own.loss == "gspo":
        means = torch.cat([response.mean().expand(len(response)) for response in log_ratios.split(batch.lengths)])
        losses, clipped = policy_loss(means, batch.advantages, own.clip, own.clip_high)
    elif own.loss == "cispo":
        losses, clipped = cispo_loss(log_ratios, scores.log_probs, batch.advantages, own.clip_high)
    else:
        losses, clipped = policy_loss(log_ratios, batch.advantages, own.clip, own.clip_high)
    if targets.reference_log_probs is not None:
        distance = targets.reference_log_probs - scores.log_probs
        kl = distance.expm1() - distance  # Schulman's estimator k3
        # The KL also depends on which tokens the policy samples. Multiplying by the ratio adds that dependence to
        # the gradient, even at a ratio of 1. With a ratio for each token, this is TRL's `use_bias_correction_kl`.
        losses = losses + own.kl_coef * kl * log_ratios.exp()
    tally.add("clip_fraction", clipped, batch.token_weight)
    return tally.add("policy_loss", losses, targets.weights)


def idle_reason(lines: list[dict[str, float]]) -> str:
    """Says what these steps lacked if they had next to nothing to learn from. Otherwise returns "".

    `lines` has each step's metrics. `equal_groups` is the share of groups whose advantages are all 0. A step whose
    groups do have advantages can still have no `updates`, if --mask-cut-off has left out its responses.
    """
    if not lines:
        return ""
    if np.mean([line.get("equal_groups", 0) for line in lines]) > IDLE_SHARE:
        return "a reward that tells a prompt's responses apart, or other prompts"
    if np.mean([line.get("updates") == 0 for line in lines]) > IDLE_SHARE:
        return "responses that end, so a higher --max-new-tokens"
    return ""


def is_at_its_best(line: dict[str, float], history: list[dict[str, float]]) -> bool:
    """Whether every response of a step has the highest reward that the run has seen, and that reward may be good.

    The best possible reward is not known. A reward of 0 or less may mean that every response fails, so such a reward
    counts as good only if an earlier step did worse.

    `line` has this step's metrics, and `history` has the earlier steps' metrics. The metric `reward` is a step's mean.
    """
    highest = max(other.get("highest_reward", other["reward"]) for other in (*history, line))
    is_highest = math.isclose(line["reward"], highest)
    may_be_good = line["reward"] > 0 or any(other["reward"] < line["reward"] for other in history)
    return is_highest and may_be_good


def warn_if_idle(line: dict[str, float], history: list[dict[str, float]]) -> None:
    """Warns if a step has nothing to learn from, unless the previous step had the same reason or all is learned."""
    reason = idle_reason([line])
    is_new = reason and reason != idle_reason(history[-1:])
    if is_new and not is_at_its_best(line, history):
        say(f"Nothing can be learned from this step. It needs {reason}.")


def train(job: Job) -> Outcome:
    own = job.options[GroupOptions]
    rewards = read_rewards(job, own.samples_per_prompt)
    if own.ppo_epochs == 1:
        for name in sorted(job.options.given & {"clip", "clip_high"}):
            say(f"{spelled(name)} has no effect with one update a batch. Raise --ppo-epochs.")
    with open_run(job) as run:
        policy, reference = job.load_policy(rewards.adapters)  # a --reward-adapter shares the policy's base
        loop = RolloutLoop(job, run, rewards, policy, reference)
        optimizer = job.optimizer(
            {"policy": policy.network.model}, loop.memory, STEP_LIMIT, updates_a_step=own.ppo_epochs
        )
        update = loop.make_update(optimizer, functools.partial(grpo_loss, own))

        make_watch = functools.partial(loop.watch_rewards, kl=own.kl_coef > 0)  # sets what is shown and evaluated
        for episodes in loop.steps(optimizer, make_watch):
            reference_log_probs = None
            kl = None
            if own.kl_coef:
                reference_log_probs = loop.rollouts.log_probs(reference, episodes)
                kl = sampled_kl(episodes, reference_log_probs)
            advantages = episode_advantages(episodes, reference_log_probs, own)
            is_equal = gather([not group.any() for group in advantages])
            run.log(loop.rollouts.summarize(episodes, kl) | {"equal_groups": float(np.mean(is_equal))})

            samples = training_samples(episodes, advantages, reference_log_probs, own)
            probe = loop.probe(episodes)  # a few episodes, on which the rate is measured
            run.log(update.step(mini_batches=[samples] * own.ppo_epochs, probe=probe))
            warn_if_idle(run.metrics, run.history)

        return loop.finish(lacks=idle_reason(run.judged()))  # over the steps since the reward last changed


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    return execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
