"""What PPO and GRPO share around their loops."""

import functools
from collections.abc import Sequence

import numpy as np

from src.data.items import Item
from src.data.layouts import DataKind
from src.devices import gather, gather_shards, own_shard, pick_hardware, process_count
from src.errors import UserError, is_main_process, say
from src.model.memory import MemoryPlan
from src.model.network import Role
from src.model.policy import Start
from src.model.sources import context_length
from src.options import Options
from src.output.merge import stop_ids
from src.recipe.job import WEIGHTS_OF, Job, read_job
from src.recipe.probes import FEWEST_PROBED, PROBE_SHARE, distance_items
from src.rollout.classifiers import reward_notes
from src.rollout.episodes import Episode, Rollouts
from src.rollout.rewards import RewardFiles, RewardOptions, Rewards
from src.rollout.sampling import Sampler, SamplingOptions, likely_length
from src.sequences import Example, chunked, hash_arrays, mean_of_known
from src.training.evaluation import Evaluation, Gain, Watch
from src.training.run import ROLLOUT_LOG, RecipeState, Run
from src.training.step_size import Probe, nats_between

LEAST_RL_STEPS = 40  # one pass over a few hundred prompts is too short to learn from
FEWEST_PROBED_EPISODES = 4
PROBED_TOKENS = 0.4  # of those that an update computes, at most
DISTANCE_EPISODES = 16


def read_rl_job(options: Options, prompt_length: int, quantize: str | None, samples: int = 1) -> Job:
    """A response ends at the model's context, if --max-new-tokens doesn't end it sooner."""
    start, rewards = Start.read(options.model), RewardFiles.read(options[RewardOptions], options.model)
    context = context_length(start.base.config)
    room = context - options[SamplingOptions].max_new_tokens
    options = options.fill(max_prompt_length=min(prompt_length, max(room, context // 2)))
    if options.data.max_prompt_length >= context:
        raise UserError(f"--max-prompt-length leaves a response no room in the context of {context} tokens. Lower it.")
    if options.model.shard and not options.model.full_finetune:
        raise UserError("--shard is for --full-finetune. With a LoRA, each process samples from a whole model.")
    trained_on = reward_notes(rewards.adapter).get("quantize")
    options = options.fill(quantize=trained_on or quantize)
    if trained_on not in (None, options.model.quantize):
        say(f"--reward-adapter was trained with --quantize {trained_on}, and scores less well on another base.")

    has_models_only = any(rewards) and not options[RewardOptions].reward_function
    data_kind = DataKind.PROMPTS if has_models_only else DataKind.TASKS
    job = read_job(options, start, data_kind, pick_hardware(), samples=samples, least_steps=LEAST_RL_STEPS)
    if model := rewards.model:
        lora = model.adapter.fingerprint() if model.adapter else None
        head = None if model.head is None else hash_arrays([model.head.float().numpy()])
        job = job.using(model.sources, {"the reward adapter": lora})
        job = job.using([], {f"{WEIGHTS_OF} --reward-model": [model.base.fingerprint(), lora, head]})
    if adapter := rewards.adapter:
        job = job.using([adapter.source], {"the reward adapter": adapter.fingerprint()})
    return job


def read_rewards(job: Job, group: int = 1) -> Rewards:
    return Rewards(job.options, job.start.base, job.chat, job.items + job.held_out, job.columns, group)


def make_rollouts(job: Job, run: Run, roles: Sequence[Role], rewards: Rewards) -> Rollouts:
    """`roles` are all that take passes, the policy first."""
    options, policy = job.options[SamplingOptions], roles[0]
    rewards.load(policy.network, run.stops.watching)
    items = job.items + job.held_out
    longest = items[int(items.fact("prompt_tokens").argmax())].example.prompt
    memory = MemoryPlan(roles, Example(longest, (np.zeros(likely_length(options)),)), job.options.training)
    sampler = Sampler(policy, memory, options, stop_ids(job.start.base, job.chat))
    return Rollouts(sampler, memory, rewards, job.chat, job.options, job.steps)


def spread_over(episodes: Sequence[Episode], count: int) -> list[Episode]:
    """This process's part of about `count` episodes, from as many prompts as can be.

    Of neighbours, it takes the one with the least likely token: that is where the policy is undecided.
    """
    own_count = max(count // process_count(), 1)
    stretches = chunked(episodes, max(len(episodes) // own_count, 1))
    return [min(stretch, key=lambda episode: float(episode.response.log_probs.min())) for stretch in stretches]


def token_count(episodes: Sequence[Episode]) -> int:
    prompts = {episode.trajectory.prompt.tobytes(): len(episode.trajectory.prompt) for episode in episodes}
    return sum(prompts.values()) + sum(len(episode.trajectory.ids) for episode in episodes)


def episode_probe(job: Job, rollouts: Rollouts, policy: Role, episodes: Sequence[Episode]) -> Probe:
    """Also from prompts that had nothing to teach: an update may undo what the policy gets right."""
    count = max(int(PROBE_SHARE * job.options.training.batch_size), FEWEST_PROBED_EPISODES)
    probed = spread_over(episodes, count)
    # A group shares its prompt in the update, so long prompts would make the probe cost as much as that.
    affordable = PROBED_TOKENS * token_count(episodes)
    while len(probed) > FEWEST_PROBED and token_count(probed) > affordable:
        probed.pop()
    return functools.partial(rollouts.log_probs, policy, probed)


class HeldOutRewards:
    """The reward on held-out prompts, always with the same random numbers, so that a difference is the policy's."""

    def __init__(
        self, rollouts: Rollouts, items: Sequence[Item], policy: Role, reference: Role | None, state: RecipeState
    ) -> None:
        self.rollouts = rollouts
        self.items = own_shard(items)
        self.policy = policy
        self.reference = reference
        self.state = state

    def sample(self, role: Role) -> list[Episode]:
        return self.rollouts.collect(role, self.items, self.rollouts.seeded(0), show=True)

    def scores(self, episodes: Sequence[Episode]) -> list[float]:
        return gather_shards(self.rollouts.by_prompt(episode.reward for episode in episodes))

    def measure_start(self, start: Role) -> list[float]:
        """Once a run. On a resume, functions score those responses again, since people mend them on the way."""
        state, rollouts = self.state, self.rollouts
        if rollouts.rewards.functions and state.start_responses is not None:
            rollouts.seeded(0)
            state.start_scores = gather_shards(rollouts.rescore(self.items, own_shard(state.start_responses)))
        elif rollouts.rewards.functions or state.start_scores is None:
            episodes = self.sample(start)
            responses = (episode.response.ids.tolist() for episode in episodes)
            state.start_scores = self.scores(episodes)
            state.start_responses = gather_shards(list(chunked(responses, rollouts.rewards.group)))
        return state.start_scores

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, float]:
        if not self.reference:
            return self.rollouts.summarize(episodes, None)
        own = self.rollouts.log_probs(self.policy, episodes)
        theirs = self.rollouts.log_probs(self.reference, episodes)
        metrics = self.rollouts.summarize(episodes, [a - b for a, b in zip(own, theirs, strict=True)])
        gaps = [float((a - episode.response.log_probs).abs().sum()) for a, episode in zip(own, episodes, strict=True)]
        return metrics | {"sampler_gap": mean_of_known(gather(gaps)) / metrics["response_length"]}

    def evaluate(self) -> Evaluation:
        episodes = self.sample(self.policy)
        scores, start_scores = self.scores(episodes), self.state.start_scores or []
        gain = Gain.between(start_scores, scores)
        metrics = self.summarize(episodes) | {
            "reward_start": mean_of_known(start_scores),
            "reward_gain": gain.mean,
            "reward_gain_error": gain.error,
            "count": len(scores),
        }
        kl = f"KL {metrics['kl']:.2f}, " if self.reference else ""
        say(
            f"held out: reward {metrics['reward_start']:.3f} -> {metrics['reward']:.3f} (paired standard error "
            f"{gain.error:.3f}), {kl}{metrics['cut_off']:.0%} cut off, of {len(scores)} prompts"
        )
        return Evaluation(metrics, scores, start_scores)


def watch_rewards(job: Job, run: Run, rollouts: Rollouts, roles: tuple[Role, Role], *, kl: bool) -> Watch:
    """After `run.begin`. `roles` are the policy and the reference."""
    policy, reference = roles

    def distance() -> float:
        episodes = rollouts.latest
        if episodes is None:  # the run was resumed after its last step
            episodes = rollouts.collect(policy, distance_items(job), rollouts.seeded(0), show=False)
        episodes = spread_over(episodes, DISTANCE_EPISODES)
        return nats_between(rollouts.log_probs(reference, episodes), rollouts.log_probs(policy, episodes))

    if run.step == 0:
        rollouts.check_on_pairs(job.held_out + job.items)
    shown = ("reward", "kl", "response_length", "cut_off") if kl else ("reward", "response_length", "cut_off")
    if not job.held_out:
        return Watch(shown, None, distance)
    held_out = HeldOutRewards(rollouts, job.held_out, policy, reference if kl else None, run.state)
    start_scores = held_out.measure_start(reference if run.step or job.options.training.eval_only else policy)
    if not run.candidates.is_comparable_with(start_scores):  # as after an edit to a file that it imports
        run.note_changed_rewards()
    return Watch(shown, held_out.evaluate, distance)


def roll_out(
    run: Run, rollouts: Rollouts, policy: Role, items: Sequence[Item]
) -> tuple[list[Episode], np.random.Generator]:
    """This process's episodes of a step, which also go to the log, and the step's further random numbers."""
    rollouts.progress.global_step, generator = run.step, rollouts.seeded(run.step + 1)
    episodes = rollouts.collect(policy, items, generator, show=run.step % 10 == 0)
    run.stop_if_asked()  # nothing has changed yet, and a dying machine may not wait for the update
    lines = gather([rollouts.log_line(episode, run.step + 1) for episode in episodes])
    if run.folder and is_main_process():
        run.folder.append(ROLLOUT_LOG, lines, durable=True)
    if run.step == 0 and rollouts.chat.templated and (ended := np.mean(gather([e.ended for e in episodes]))) <= 0.1:
        say(
            f"Nearly all responses ({1 - ended:.0%}) are cut off. Raise --max-new-tokens or, for a thinking model, "
            """pass --template-options '{"enable_thinking": false}'."""
        )
    run.log({"episodes": (run.step + 1) * run.training.batch_size})
    return episodes, generator
