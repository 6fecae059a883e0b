"""Align a language model with PPO, against reward models or Python functions.

python train_ppo.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data prompts.jsonl --reward-model MODEL --output out
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    RL_GROUPS,
    RL_HELPS,
    RL_WITHOUT,
    SWITCH,
    Critic,
    Episode,
    Job,
    MicroBatch,
    Options,
    Outcome,
    Recipe,
    RoleFiles,
    Roles,
    RolloutLoop,
    Scores,
    StepLimit,
    Tally,
    Targets,
    TrainingSample,
    ValueOptions,
    bounded,
    execute,
    flag,
    gather,
    mean_of_known,
    open_run,
    policy_loss,
    process_count,
    read_rewards,
    read_rl_job,
)

# Without --lr, the rate is set so that an update moves log-probabilities by at most about `nats` / sqrt(updates). The
# move is measured every `interval` updates. After each measurement, the rate may rise by the factor `growth`.
STEP_LIMIT = StepLimit(nats=2.5, interval=32, growth=1.5)
RATE_OVER_BUDGET = 0.05  # what is left of the learning rate above --kl-budget
EARLY_STOP_FACTOR = 1.5  # times --early-stop-kl, as in TRL
DEVIATION_FLOOR = 1e-8
LARGEST_KL_ERROR = 0.2  # as a share of --kl-target; --adaptive-kl clips larger errors to this


@dataclass(frozen=True)
class PpoOptions:
    """PPO"""

    ppo_epochs: int = flag(2, "passes over each batch of episodes", type=COUNT)
    mini_batch_size: int = flag(8, "episodes an optimizer step, over all devices", type=COUNT)
    kl_coef: float = flag(0.05, "penalty for each nat of KL from the reference", type=NON_NEGATIVE)
    kl_budget: float = flag(0.0, "KL of an episode above which training all but stops; 0 for none", type=NON_NEGATIVE)
    adaptive_kl: bool = flag(False, "steer --kl-coef to --kl-target", action=SWITCH)
    kl_target: float = flag(6.0, "KL of an episode that --adaptive-kl aims at", type=POSITIVE, needs="adaptive_kl")
    kl_horizon: int = flag(10_000, "episodes over which --adaptive-kl reacts", type=COUNT, needs="adaptive_kl")
    early_stop_kl: float = flag(
        0.0, "end a step's epochs once the policy has moved 1.5 times this KL a token; 0 for never", type=NON_NEGATIVE
    )
    gamma: float = flag(1.0, "discount", type=bounded(float, 0, 1))
    gae_lambda: float = flag(0.95, "lambda of the advantage estimate", type=bounded(float, 0, 1))
    clip: float = flag(0.2, "how far a probability ratio may move from 1", type=POSITIVE)
    value_clip: float = flag(0.2, "how far a value may move in one step", type=POSITIVE)
    value_weight: float = flag(0.1, "weight of the value loss", type=NON_NEGATIVE)
    whiten: bool = flag(True, "whiten the advantages", action=SWITCH)
    reward_baseline: float = flag(
        None, "subtracted from every score; by default what centres each batch", type=bounded(float, -math.inf)
    )
    missing_eos_penalty: float = flag(None, "by default 1 with a chat template, else 0", type=NON_NEGATIVE)


GROUPS = (*RL_GROUPS, PpoOptions, ValueOptions)
DEFAULTS: dict[str, object] = {
    "batch_size": 16,
    "save_steps": 50,
    "sample": Path(__file__).parent / "examples/prompts.jsonl",  # used if --data is not given
}
HELPS = RL_HELPS | {
    "max_prompt_length": "tokens that a long prompt is cut to; by default 512, or what the context leaves",
    "quantize": "of the base; by default none, or what --reward-adapter was trained with",
}
RECIPE = Recipe("ppo", __doc__, GROUPS, DEFAULTS, without=RL_WITHOUT, helps=HELPS)


def prepare(options: Options, prompt_length: int = 512, quantize: str = "none") -> Job:
    """Reads the prompts and settles the options, before any weights are loaded.

    `prompt_length` and `quantize` are the defaults of --max-prompt-length and --quantize.
    """
    job = read_rl_job(options, prompt_length, quantize)
    job = RoleFiles(job.options).added_to(job)  # the files of the value model and the reference
    return job.fill(missing_eos_penalty=float(job.chat.templated))


# ---- The mathematics (Schulman et al., arXiv 1707.06347) -----------------------------------------------------------


def estimate_advantages(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalized advantage estimation (eq. 11) over one episode. The value after the last token is 0."""
    td_errors = rewards + gamma * F.pad(values[1:], (0, 1)) - values
    advantages = td_errors.tolist()
    for token in reversed(range(len(advantages) - 1)):
        advantages[token] += gamma * gae_lambda * advantages[token + 1]
    return torch.tensor(advantages)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def adapt_kl_coef(coefficient: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """Returns the KL's coefficient after a step of so many `episodes` (Ziegler et al., arXiv 1909.08593, sec. 2.2)."""
    error = min(max(kl / target - 1, -LARGEST_KL_ERROR), LARGEST_KL_ERROR)
    share_of_horizon = min(episodes / horizon, 1)  # with more, the coefficient could turn negative
    return coefficient * (1 + error * share_of_horizon)


# ---- Training ------------------------------------------------------------------------------------------------------
# An episode is a prompt with one sampled response. A role is a model with some of its adapters active, and perhaps a
# head: here the policy, the reference and the value. `gather` joins the lists of all processes.


def old_log_probs(loop: RolloutLoop, episodes: list[Episode]) -> list[Tensor]:
    """Returns the log-probabilities of the policy that sampled the episodes.

    The built-in sampler's log-probabilities will do, since they differ from a forward pass only by rounding. The first
    step still takes a forward pass, as the reference does, so that the KL between equal models is exactly 0.
    """
    if loop.rollouts.engine.is_the_policy and loop.run.step:  # the built-in sampler, and not vLLM
        return [episode.response.log_probs for episode in episodes]
    return loop.rollouts.log_probs(loop.policy, episodes)


def old_values(loop: RolloutLoop, roles: Roles, episodes: list[Episode]) -> list[Tensor]:
    """Returns the value before each sampled token."""
    # If the value is only a head on the policy, the built-in sampler has already computed the values.
    if loop.rollouts.engine.is_the_policy and roles.value_shares_policy:
        return [episode.response.values for episode in episodes]
    return loop.rollouts.per_sampled_token(roles.value, episodes, compute=roles.value.numbers)


def final_scores(episodes: list[Episode], ppo: PpoOptions) -> list[float]:
    """Returns each episode's reward, less the penalty for a missing EOS. A NaN reward counts as the batch's mean."""
    mean_reward = mean_of_known(gather([episode.reward for episode in episodes]))
    scores = []
    for episode in episodes:
        score = mean_reward if math.isnan(episode.reward) else episode.reward
        scores.append(score if episode.ended else score - ppo.missing_eos_penalty)
    return scores


def make_targets(
    episodes: list[Episode],
    log_probs: list[Tensor],
    kl: list[Tensor],
    values: list[Tensor],
    kl_coef: float,
    ppo: PpoOptions,
) -> list[Targets]:
    """Computes each episode's advantages and returns, from a KL penalty on every token and the score on the last.

    `log_probs`, `kl` and `values` have a tensor for each episode, [sampled tokens], from before the update.
    """
    scores = final_scores(episodes, ppo)
    baseline = ppo.reward_baseline
    if baseline is None:
        # An episode's surplus is its score minus its last value. GAE adds surplus * (gamma * lambda)^k to the advantage
        # k tokens before the end. So a mean surplus other than 0 would shift late advantages more than early ones.
        # Whitening can't undo such an uneven shift, and the responses' length would change.
        surpluses = [score - float(value[-1]) for score, value in zip(scores, values, strict=True)]
        baseline = mean_of_known(gather(surpluses))
    advantages = []
    for score, token_kl, value in zip(scores, kl, values, strict=True):
        rewards = -kl_coef * token_kl
        rewards[-1] += score - baseline
        advantages.append(estimate_advantages(rewards, value, ppo.gamma, ppo.gae_lambda))
    returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
    if ppo.whiten:
        advantages = whitened(advantages)
    return [
        Targets(
            sampled_log_probs=episode.response.log_probs,
            advantages=advantage,
            old_log_probs=old,
            old_values=value,
            returns=own_returns,
        )
        for episode, advantage, old, value, own_returns in zip(
            episodes, advantages, log_probs, values, returns, strict=True
        )
    ]


def whitened(advantages: list[Tensor]) -> list[Tensor]:
    """Normalizes the advantages to mean 0 and deviation 1, over all processes."""
    everything = np.concatenate(gather([own.numpy() for own in advantages]))
    mean = float(everything.mean())
    deviation = float(everything.std()) + DEVIATION_FLOOR
    return [(own - mean) / deviation for own in advantages]


def weighted_value_loss(ppo: PpoOptions, batch: MicroBatch, values: Tensor, tally: Tally) -> Tensor:
    old_values, returns = batch.targets.old_values, batch.targets.returns
    assert old_values is not None and returns is not None
    losses = value_loss(values, old_values, returns, ppo.value_clip)
    return ppo.value_weight * tally.add("value_loss", losses, batch.token_weight)


def ppo_loss(ppo: PpoOptions, roles: Roles, batch: MicroBatch, scores: Scores, tally: Tally) -> Tensor:
    """Returns a micro-batch's part of the loss, with the value loss if the value is only a head on the policy.

    `scores` has the policy's log-probabilities and hidden states. `tally.add` records a weighted sum as a metric and
    returns it, and `batch.token_weight` makes that sum a mean over the mini-batch's tokens.
    """
    log_ratios = batch.log_ratios(scores.log_probs)
    losses, clipped = policy_loss(log_ratios, batch.advantages, low=ppo.clip, high=ppo.clip)
    loss = tally.add("policy_loss", losses, batch.token_weight)
    tally.add("clip_fraction", clipped, batch.token_weight)
    tally.add("update_kl", log_ratios.expm1() - log_ratios, batch.token_weight)  # for --early-stop-kl
    if roles.value_shares_policy:
        loss = loss + weighted_value_loss(ppo, batch, roles.value.apply_head(scores.hidden), tally)
    return loss


def mini_batch_count(options: Options) -> int:
    """Returns the number of mini-batches in one pass over a batch. The number is the same for every process."""
    size = options.training.batch_size
    wanted = math.ceil(size / options[PpoOptions].mini_batch_size)
    episodes_a_process = math.ceil(size / process_count())
    return min(wanted, episodes_a_process)


def mini_batches(
    samples: list[TrainingSample], options: Options, generator: np.random.Generator
) -> list[list[TrainingSample]]:
    """Returns the mini-batches of --ppo-epochs passes over the samples. Each pass has a new order."""
    batches = []
    for _ in range(options[PpoOptions].ppo_epochs):
        for indices in np.array_split(generator.permutation(len(samples)), mini_batch_count(options)):
            batches.append([samples[index] for index in indices])
    return batches


def train(job: Job) -> Outcome:
    ppo = job.options[PpoOptions]
    rewards = read_rewards(job)
    job[RoleFiles].check(job)
    with open_run(job) as run:
        roles = job[RoleFiles].load(job, rewards)
        loop = RolloutLoop(job, run, rewards, roles.policy, roles.reference, others=[roles.value, roles.reference])
        updates_a_step = ppo.ppo_epochs * mini_batch_count(job.options)
        optimizer = job.optimizer(roles.trained_modules(), loop.memory, STEP_LIMIT, updates_a_step)
        critic = None  # only for a value model that needs a separate pass
        if not roles.value_shares_policy:
            critic = Critic(roles.value, functools.partial(weighted_value_loss, ppo))
        update = loop.make_update(optimizer, functools.partial(ppo_loss, ppo, roles), critic)
        most_kl = EARLY_STOP_FACTOR * ppo.early_stop_kl if ppo.early_stop_kl else math.inf
        run.state.kl_coef = ppo.kl_coef  # a resume overwrites this with the checkpoint's coefficient

        make_watch = functools.partial(loop.watch_rewards, kl=True)  # sets what is shown and evaluated
        # Without a critic, `roles.value` is the policy with a head, and so gives the values while it samples.
        for episodes in loop.steps(optimizer, make_watch, sampling=roles.policy if critic else roles.value):
            log_probs = old_log_probs(loop, episodes)
            reference_log_probs = loop.rollouts.log_probs(roles.reference, episodes)
            kl = [policy - reference for policy, reference in zip(log_probs, reference_log_probs, strict=True)]
            metrics = loop.rollouts.summarize(episodes, kl)
            run.log(metrics | {"kl_coef": run.state.kl_coef})
            # The budget counts from the first step's KL, which is not 0 with a --ref-adapter.
            first_step = run.history[0] if run.history else metrics
            if ppo.kl_budget and metrics["kl"] - first_step["kl"] > ppo.kl_budget:
                optimizer.rate_factor *= RATE_OVER_BUDGET  # for this step only

            targets = make_targets(episodes, log_probs, kl, old_values(loop, roles, episodes), run.state.kl_coef, ppo)
            samples = [TrainingSample(episode.trajectory, own) for episode, own in zip(episodes, targets, strict=True)]
            batches = mini_batches(samples, job.options, loop.generator())
            # The rate is measured on a probe of a few episodes, and rises only if `signal` shows something to learn.
            # The gradient's norm is no such signal, since whitening keeps the norm up whatever the rewards.
            signal = float(np.std(gather(final_scores(episodes, ppo))))
            run.log(update.step(batches, loop.probe(episodes), signal, most_kl))
            if ppo.adaptive_kl:
                size = job.options.training.batch_size
                run.state.kl_coef = adapt_kl_coef(run.state.kl_coef, metrics["kl"], ppo.kl_target, size, ppo.kl_horizon)

        roles.save_value(job)
        return loop.finish()


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    return execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
