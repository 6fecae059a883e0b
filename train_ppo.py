"""Align a language model with PPO, against reward models or Python functions.

python train_ppo.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data prompts.jsonl --reward-model MODEL --output out
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from common import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    WEIGHTS_OF,
    Adapter,
    Classifier,
    Critic,
    Episode,
    Job,
    MicroBatch,
    Network,
    Optimizer,
    Options,
    PolicyUpdate,
    Recipe,
    RewardOptions,
    Rewards,
    Role,
    Rollouts,
    SamplingOptions,
    Scores,
    SideAdapter,
    Source,
    StepLimit,
    Tally,
    Targets,
    TrainingSample,
    UserError,
    blame,
    bounded,
    context_length,
    episode_probe,
    execute,
    export_adapter,
    exporter,
    finish,
    flag,
    gather,
    make_head,
    make_rollouts,
    mean_of_known,
    new_lora_config,
    on_main,
    open_run,
    own_shard,
    plan_batches,
    policy_loss,
    probe_tokens,
    process_count,
    read_adapter,
    read_rewards,
    read_rl_job,
    roll_out,
    rollout_damage,
    watch_rewards,
    write_atomically,
)

VALUE_HEAD_FILE = "value_head.safetensors"
STEP_LIMIT = StepLimit(nats=2.5, interval=32, growth=1.5)
RATE_OVER_BUDGET = 0.05  # what is left of the learning rate above --kl-budget
EARLY_STOP_FACTOR = 1.5  # times --early-stop-kl, as in TRL
DEVIATION_FLOOR = 1e-8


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


@dataclass(frozen=True)
class ValueOptions:
    """value"""

    value_model: str | None = flag(None, "a model or adapter with the policy's tokenizer, or an earlier run's value/")
    value_adapter: str | None = flag(None, "a LoRA on the policy's base, or an earlier run's value/")
    ref_adapter: str | None = flag(None, "a LoRA that makes the reference; by default that is the policy at step 0")


GROUPS = (SamplingOptions, RewardOptions, PpoOptions, ValueOptions)
DEFAULTS: dict[str, object] = {"batch_size": 16, "save_steps": 50}
DEFAULTS |= {"sample": Path(__file__).parent / "examples/prompts.jsonl"}
RECIPE = Recipe("ppo", __doc__, GROUPS, DEFAULTS, without=("max_length", "all_pairs", "labels"))


# ---- Roles ---------------------------------------------------------------------------------------------------------


class Roles(NamedTuple):
    policy: Role
    reference: Role
    value: Role
    value_base: Source

    @property
    def value_shares_policy(self) -> bool:
        return self.value.network is self.policy.network and self.value.adapters == self.policy.adapters


class RoleFiles:
    """The value and the reference, as far as they can be checked without weights."""

    def __init__(self, options: Options) -> None:
        own, model = options[ValueOptions], options.model
        if own.value_model and own.value_adapter:
            raise UserError("--value-model and --value-adapter exclude each other.")
        name = own.value_model or own.value_adapter
        self.flag = "--value-model" if own.value_model else "--value-adapter"
        self.reward_label = options[RewardOptions].reward_label
        self.model: Classifier | None = None
        self.adapter: Adapter | None = None
        self.head: Tensor | None = None
        if name and Path(name, VALUE_HEAD_FILE).exists():
            with blame(f"{self.flag} {name}"):
                self.head = safetensors.torch.load_file(Path(name, VALUE_HEAD_FILE))["weight"]
        elif own.value_model:
            self.model = Classifier(own.value_model, self.flag, model)
        elif own.value_adapter:
            self.adapter, self.head = read_adapter(own.value_adapter, self.flag, model).without_head()
        self.reference = read_adapter(own.ref_adapter, "--ref-adapter", model) if own.ref_adapter else None

    def check(self, job: Job) -> None:
        if not self.model:
            return
        longest_prompt = (job.items + job.held_out).fact("prompt_tokens").max()
        longest = longest_prompt + job.options[SamplingOptions].max_new_tokens
        if context_length(self.model.config) < min(longest, context_length(job.start.base.config)):
            raise UserError(f"{self.model.name} has too short a context. Lower --max-prompt-length.")
        theirs = self.model.tokenizer().get_vocab()
        if any(theirs.get(token) != index for token, index in job.chat.tokenizer.get_vocab().items()):
            raise UserError(f"{self.model.name} has other tokens than the policy, whose tokens it must value.")
        self.label(self.model)

    def label(self, model: Classifier) -> int:
        """Whose logit the value starts from."""
        return model.label_index(self.reward_label) if model.labels > 1 and model.has_head else 0

    def load(self, job: Job, rewards: Rewards) -> Roles:
        others = []
        if self.reference:
            others.append(SideAdapter("reference", self.reference, trains=False))
        if self.adapter:
            others.append(SideAdapter("critic", self.adapter, trains=True))
        policy, reference = job.load_policy(others + rewards.adapters)
        network = policy.network
        if self.reference:
            reference = Role(network, ("reference",))

        if self.model:
            return Roles(policy, reference, self.load_model(self.model, job, network.device), self.model.base)
        adapters = ("critic",) if self.adapter else policy.adapters
        value = Role(network, adapters, make_head(network, self.head, self.flag, train=True))
        return Roles(policy, reference, value, job.start.base)

    def load_model(self, source: Classifier, job: Job, device: torch.device) -> Role:
        adapters, weight = source.load(device, job.options.model.quantize)
        if source.has_head and weight is None:
            raise UserError(f"{source.name} can't value single tokens. Pass a decoder with a linear `score` head.")
        torch.manual_seed(job.options.training.seed)
        if source.adapter:
            adapters.load("critic", source.adapter, train=True)
        else:
            adapters.add("critic", new_lora_config(adapters.model, job.options.model), train=True)
        adapters.use(("critic",))
        network = Network(adapters, job.options.model, probe_tokens(job.chat.tokenizer))
        if weight is not None:
            weight = weight[self.label(source), None]
        return Role(network, ("critic",), make_head(network, weight, source.name, train=True))


def prepare(options: Options, prompt_length: int = 512, quantize: str = "none") -> Job:
    job, files = read_rl_job(options, prompt_length, quantize), RoleFiles(options)
    if files.model:
        job = job.using(files.model.sources, {f"{WEIGHTS_OF} --value-model": files.model.base.fingerprint()})
    if files.reference:
        job = job.using([files.reference.source], {"the reference adapter": files.reference.fingerprint()})
    return job.fill(missing_eos_penalty=float(job.chat.templated))


def save_value(job: Job, roles: Roles, folder: Path) -> None:
    folder.mkdir()
    if roles.value_shares_policy:
        safetensors.torch.save_file({"weight": roles.value.head.weight.detach().cpu()}, folder / VALUE_HEAD_FILE)
    else:
        export_adapter(roles.value, roles.value_base, job.options.training.seed).save(folder)


# ---- The mathematics (Schulman et al., arXiv 1707.06347) -----------------------------------------------------------


def estimate_advantages(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalized advantage estimation (eq. 11) over one episode, after whose end nothing has value."""
    errors = rewards + gamma * F.pad(values[1:], (0, 1)) - values
    backwards = itertools.accumulate(errors.flip(0).tolist(), lambda later, error: error + gamma * gae_lambda * later)
    return torch.tensor(list(backwards)).flip(0)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def adapt_kl_coef(coefficient: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """Ziegler et al., arXiv 1909.08593, section 2.2."""
    return coefficient * (1 + min(max(kl / target - 1, -0.2), 0.2) * episodes / horizon)


# ---- Training ------------------------------------------------------------------------------------------------------


def old_values(roles: Roles, rollouts: Rollouts, episodes: list[Episode]) -> list[Tensor]:
    if roles.value_shares_policy:
        return [episode.response.values for episode in episodes]
    return rollouts.per_sampled_token(roles.value, episodes, roles.value.numbers)


def final_scores(episodes: list[Episode], ppo: PpoOptions) -> list[float]:
    """With the penalty for a missing EOS. An episode that no reward applies to gets the batch's mean."""
    usual = mean_of_known(gather([episode.reward for episode in episodes]))
    scores = []
    for episode in episodes:
        score = usual if math.isnan(episode.reward) else episode.reward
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
    scores, baseline = final_scores(episodes, ppo), ppo.reward_baseline
    if baseline is None:
        # A value that is off by a constant would favour late tokens over early ones, and so change the length.
        baseline = mean_of_known(
            gather([score - float(value[-1]) for score, value in zip(scores, values, strict=True)])
        )
    targets = []
    for episode, score, old, distance, value in zip(episodes, scores, log_probs, kl, values, strict=True):
        rewards = -kl_coef * distance
        rewards[-1] += score - baseline
        advantages = estimate_advantages(rewards, value, ppo.gamma, ppo.gae_lambda)
        sampled = episode.response.log_probs
        targets.append(Targets(sampled, advantages, old_log_probs=old, old_values=value, returns=advantages + value))
    return whitened(targets) if ppo.whiten else targets


def whitened(targets: list[Targets]) -> list[Targets]:
    """With advantages of mean 0 and deviation 1, over all processes."""
    advantages = np.concatenate(gather([target.advantages.numpy() for target in targets]))
    mean = float(advantages.mean())
    deviation = float(advantages.std()) + DEVIATION_FLOOR
    return [target._replace(advantages=(target.advantages - mean) / deviation) for target in targets]


def weighted_value_loss(ppo: PpoOptions, batch: MicroBatch, values: Tensor, tally: Tally) -> Tensor:
    old_values, returns = batch.targets.old_values, batch.targets.returns
    assert old_values is not None and returns is not None
    losses = value_loss(values, old_values, returns, ppo.value_clip)
    return ppo.value_weight * tally.add("value_loss", losses, batch.token_weight)


def ppo_loss(ppo: PpoOptions, roles: Roles, batch: MicroBatch, scores: Scores, tally: Tally) -> Tensor:
    log_ratios = batch.log_ratios(scores.log_probs)
    losses, clipped = policy_loss(log_ratios, batch.targets.advantages, ppo.clip, ppo.clip)
    loss = tally.add("policy_loss", losses, batch.token_weight)
    tally.add("clip_fraction", clipped, batch.token_weight)
    tally.add("update_kl", log_ratios.expm1() - log_ratios, batch.token_weight)
    if roles.value_shares_policy:
        loss = loss + weighted_value_loss(ppo, batch, roles.value.apply_head(scores.hidden), tally)
    return loss


def make_update(options: Options, roles: Roles, optimizer: Optimizer) -> PolicyUpdate:
    ppo = options[PpoOptions]

    def has_moved_enough(metrics: dict[str, float]) -> bool:
        return bool(ppo.early_stop_kl) and metrics["update_kl"] > EARLY_STOP_FACTOR * ppo.early_stop_kl

    critic = None if roles.value_shares_policy else Critic(roles.value, functools.partial(weighted_value_loss, ppo))
    loss = functools.partial(ppo_loss, ppo, roles)
    return PolicyUpdate(optimizer, roles.policy, options[SamplingOptions].temperature, loss, critic, has_moved_enough)


def mini_batch_count(options: Options) -> int:
    size = options.training.batch_size
    return min(math.ceil(size / options[PpoOptions].mini_batch_size), math.ceil(size / process_count()))


def mini_batches(
    samples: list[TrainingSample], options: Options, generator: np.random.Generator
) -> list[list[TrainingSample]]:
    """--ppo-epochs passes over the samples, each in a new order."""
    batches = []
    for _ in range(options[PpoOptions].ppo_epochs):
        for indices in np.array_split(generator.permutation(len(samples)), mini_batch_count(options)):
            batches.append([samples[index] for index in indices])
    return batches


def train(job: Job) -> None:
    options, ppo = job.options, job.options[PpoOptions]
    rewards, files = read_rewards(job), RoleFiles(options)
    files.check(job)
    with open_run(job) as run:
        policy, reference, value, _ = roles = files.load(job, rewards)
        rollouts = make_rollouts(job, run, [policy, value, reference], rewards)
        trained = {"policy": policy.network.model, "value_head": value.head}
        if value.network is not policy.network:
            trained["value"] = value.network.model
        optimizer = job.optimizer(trained, rollouts.memory, STEP_LIMIT, ppo.ppo_epochs * mini_batch_count(options))
        update = make_update(options, roles, optimizer)
        run.state.kl_coef = ppo.kl_coef
        run.begin(optimizer, exporter(job, policy), rewards.fingerprint())

        watch = watch_rewards(job, run, rollouts, (policy, reference), kl=True)
        for batch in run.steps(plan_batches(job.items, job.steps, options.training, full=True), watch):
            episodes, generator = roll_out(
                run, rollouts, value if roles.value_shares_policy else policy, own_shard(batch)
            )
            # Later steps take the sampler's word. The first takes a pass, so that its KL is exactly 0.
            log_probs = [e.response.log_probs for e in episodes] if run.step else rollouts.log_probs(policy, episodes)
            kl = [own - theirs for own, theirs in zip(log_probs, rollouts.log_probs(reference, episodes), strict=True)]
            metrics = rollouts.summarize(episodes, kl)
            run.log(metrics | {"kl_coef": run.state.kl_coef})
            first_kl = (run.history or [metrics])[0]["kl"]  # a --ref-adapter starts at a distance
            if ppo.kl_budget and metrics["kl"] - first_kl > ppo.kl_budget:
                optimizer.rate_factor *= RATE_OVER_BUDGET

            values = old_values(roles, rollouts, episodes)
            targets = make_targets(episodes, log_probs, kl, values, run.state.kl_coef, ppo)
            samples = [TrainingSample(episode.trajectory, own) for episode, own in zip(episodes, targets, strict=True)]
            # Whitening gives the gradient its usual size even where the rewards have nothing left to say.
            signal = float(np.std(gather(final_scores(episodes, ppo))))
            probe = episode_probe(job, rollouts, policy, episodes)
            run.log(update.step(mini_batches(samples, options, generator), probe, signal))
            rollouts.engine.sync(policy)
            if ppo.adaptive_kl:
                size = options.training.batch_size
                run.state.kl_coef = adapt_kl_coef(run.state.kl_coef, metrics["kl"], ppo.kl_target, size, ppo.kl_horizon)

        if folder := job.folder:
            on_main(lambda: write_atomically(folder.path / "value", functools.partial(save_value, job, roles)))
        finish(job, run, (policy, reference), rollout_damage(run.until_result()), score=rollouts.score_answers)


def main(argv: Sequence[str] | None = None) -> None:
    execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
