"""What PPO, GRPO and distillation share around their loops.

A job is all that is settled before weights load, and its items are the data's prompts. A role is a network with some
of its adapters active. The start is the model before training. A stream seeds a batch's sampling. It is the step's
number, counted from 1, or HELD_OUT_STREAM. Dialogues are episodes of several turns.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from src.data.items import Item
from src.data.layouts import DataKind
from src.devices import gather, gather_shards, own_shard, pick_hardware, process_count
from src.errors import UserError, is_main_process, say
from src.model.memory import MemoryPlan
from src.model.policy import Start
from src.model.roles import Role
from src.model.sources import context_length
from src.options import Options
from src.output.merge import stop_ids
from src.output.report import episodes_page
from src.output.verdict import rollout_damage
from src.recipe.answers import Samples, sample_answers
from src.recipe.finishing import Outcome, finish
from src.recipe.held_out_rewards import HELD_OUT_STREAM, HeldOutRewards
from src.recipe.job import WEIGHTS_OF, Job, read_job
from src.recipe.probes import FEWEST_PROBED, PROBE_SHARE, distance_items
from src.recipe.update import Critic, Loss, PolicyGradient, PolicyUpdate, SamplerTrust
from src.rollout.classifiers import reward_notes
from src.rollout.dialogues import Dialogues
from src.rollout.episodes import Episode, Rollouts
from src.rollout.rewards import NO_REWARD, RewardFiles, RewardOptions, Rewards, trial_sample
from src.rollout.sampling import Sampler, SamplingOptions, likely_length
from src.rollout.tools import Toolbox, ToolOptions
from src.rollout.trajectories import Engine
from src.rollout.vllm_engine import VllmEngine, VllmOptions, check_vllm_options, connect_vllm
from src.sequences import Example, chunked, hash_arrays
from src.training.evaluation import Watch
from src.training.optimizer import Optimizer
from src.training.run import ROLLOUT_LOG, Run
from src.training.step_size import Probe, nats_between

RL_WITHOUT = ("max_length", "all_pairs", "labels")  # shared flags that are about answers
RL_HELPS = {
    "batch_size": "episodes a step, over all devices",
    "epochs": "passes over the prompts; by default 1, but at least 40 steps",
    "max_prompt_length": "tokens that a long prompt is cut to; by default 2048, or what the context leaves",
}
RL_GROUPS = (RewardOptions, SamplingOptions, ToolOptions, VllmOptions)  # of flags
LEAST_RL_STEPS = 40  # one pass over a few hundred prompts is too short to learn from
FEWEST_PROBED_EPISODES = 4  # before `probe` drops episodes for their cost, which may leave only FEWEST_PROBED
PROBED_TOKEN_SHARE = 0.4  # the most tokens that a probe may compute, as a share of a step's tokens
DISTANCE_EPISODES = 16
SHOWING_INTERVAL = 10  # steps between samples in the log
HARDLY_ANY_SHARE = 0.1  # of the responses


def with_prompt_length(options: Options, context: int, prompt_length: int) -> Options:
    """Fills in --max-prompt-length: the recipe's `prompt_length`, or less where the model's `context` is short.

    A prompt may always take half the context. A response may then reach the context's end before --max-new-tokens.
    """
    beside_full_response = context - options[SamplingOptions].max_new_tokens
    room = max(beside_full_response, context // 2)
    options = options.fill(max_prompt_length=min(prompt_length, room))
    if options.data.max_prompt_length >= context:
        raise UserError(f"--max-prompt-length leaves a response no room in the context of {context} tokens. Lower it.")
    return options


def read_rl_job(options: Options, prompt_length: int, quantize: str | None, group: int = 1) -> Job:
    """Reads the job and its rewards' files. A step has `group` responses to each of its prompts.

    `prompt_length` and `quantize` are the recipe's defaults for --max-prompt-length and --quantize.
    """
    start = Start.read(options.model)
    rewards = RewardFiles.read(options[RewardOptions], options.model)
    options = with_prompt_length(options, context_length(start.base.config), prompt_length)
    if options.model.shard and not options.model.full_finetune:
        raise UserError("--shard is for --full-finetune. With a LoRA, each process samples from a whole model.")
    trained_on = reward_notes(rewards.adapter).get("quantize")  # as train_reward.py recorded it
    options = options.fill(quantize=trained_on or quantize)
    if trained_on not in (None, options.model.quantize):
        say(f"--reward-adapter was trained with --quantize {trained_on}, and scores less well on another base.")

    if not options[SamplingOptions].temperature and not options.training.eval_only:
        raise UserError("--temperature 0 is for --eval-only. Training needs responses that differ.")
    toolbox = Toolbox.of(options)
    if toolbox:
        if not options.data.data and not options.data.eval_data:
            raise UserError("--tools and --environment need --data: records with a prompt, and what `reset` takes.")
        options = options.replace(tool_schemas=toolbox.schemas_as_json)

    takes_reward_functions = "reward_function" not in options.without  # `without` has the flags that this script lacks
    # --export-data may run without any reward. The export must keep the columns for a later run's reward function.
    may_get_reward_function = takes_reward_functions and not (rewards.model or rewards.adapter)
    needs_columns = toolbox or options[RewardOptions].reward_function or may_get_reward_function
    data_kind = DataKind.TASKS if needs_columns else DataKind.PROMPTS  # tasks keep the records' other columns
    job = read_job(options, start, data_kind, pick_hardware(), samples=group, least_steps=LEAST_RL_STEPS)
    check_vllm_options(job.options, start.base, job.hardware.device)
    if toolbox:
        job = job.holding(Dialogues(toolbox, job.chat, job.options.data, stop_ids(start.base, job.chat)))
    return with_reward_files(job, rewards)


def with_reward_files(job: Job, rewards: RewardFiles) -> Job:
    """Returns the job with the reward's files, and with the hashes that a resume must find unchanged."""
    model, adapter = rewards  # --reward-model and --reward-adapter
    if model:  # a classifier, which may be a LoRA and a head on a base of its own
        lora = model.adapter.fingerprint() if model.adapter else None
        head = None if model.head is None else hash_arrays([model.head.float().numpy()])
        # Earlier releases saved the LoRA's hash as "the reward adapter", so resuming their runs needs that entry too.
        inputs = {"the reward adapter": lora, f"{WEIGHTS_OF} --reward-model": [model.base.fingerprint(), lora, head]}
        job = job.using(model.sources, inputs)
    if adapter:
        job = job.using([adapter.source], {"the reward adapter": adapter.fingerprint()})
    return job.holding(rewards)


def dialogues_of(job: Job) -> Dialogues | None:
    return job[Dialogues] if Toolbox.of(job.options) else None


def read_rewards(job: Job, group: int = 1, *, needed: bool = True) -> Rewards:
    """Loads the reward functions. A dry run also tries out the functions and the environment's `reset`.

    `group` is the number of responses to each prompt. With `needed`, a run without a reward is refused.
    """
    items = job.items + job.held_out
    rewards = Rewards(job.options, job[RewardFiles], job.start.base, job.chat, items, job.columns, group)
    if job.options.data.dry_run and needed:
        dialogues = dialogues_of(job)
        rewards.show_trial(dialogues.trial_sample(items[0]) if dialogues else trial_sample(items[0], job.chat))
    elif needed and not rewards.names:
        raise UserError(f"give a reward: {NO_REWARD}")
    return rewards


def spread_over(episodes: Sequence[Episode], count: int) -> list[Episode]:
    """Picks about `count` episodes in all processes together, and returns this process's picks.

    To cover many prompts, the episodes are split into chunks, and each chunk gives one episode. The pick is the episode
    with the least likely token, since the policy is undecided there.
    """
    own_count = max(count // process_count(), 1)
    chunks = chunked(episodes, max(len(episodes) // own_count, 1))
    return [min(chunk, key=lambda episode: float(episode.response.log_probs.min())) for chunk in chunks]


def token_count(episodes: Sequence[Episode]) -> int:
    """Counts the episodes' tokens, with each distinct prompt once."""
    prompts = {episode.trajectory.prompt.tobytes(): len(episode.trajectory.prompt) for episode in episodes}
    return sum(prompts.values()) + sum(len(episode.trajectory.ids) for episode in episodes)


class RolloutLoop:
    """Hands a script each step's scored episodes, and keeps the sampling engine's weights up to date."""

    def __init__(
        self, job: Job, run: Run, rewards: Rewards, policy: Role, reference: Role, others: Sequence[Role] = ()
    ) -> None:
        """Loads the rewards, plans memory and starts the engine. `others` are further roles to plan memory for."""
        self.job = job
        self.run = run
        self.policy = policy
        self.reference = reference
        self.options = job.options[SamplingOptions]
        rewards.load(policy.network, run.stops.watching)  # a watchdog for user code that hangs
        dialogues = dialogues_of(job)
        if dialogues:
            dialogues.watching = run.stops.watching

        items = job.items + job.held_out
        longest = items[int(items.fact("prompt_tokens").argmax())].example.prompt
        vllm = job.options[VllmOptions]
        server = None
        if vllm.vllm:  # the server may take a part of our GPU, so it starts before memory is planned
            folder = run.folder.path if run.folder else None
            # What an environment adds to a prompt is not known yet.
            prompt_length = job.options.data.max_prompt_length if dialogues else len(longest)
            server = connect_vllm(job.options, job.start.base, policy, prompt_length, folder, run.stack)
        # Memory is planned for the longest prompt with a response of a likely length.
        likely = Example(longest, (np.zeros(likely_length(self.options)),))
        self.memory = MemoryPlan([policy, *others], likely, job.options.training)

        stops = stop_ids(job.start.base, job.chat)
        engine: Engine
        if vllm.vllm:
            # `run.stops.number` is the number of a stop signal, such as SIGTERM, or 0 until a signal comes.
            engine = VllmEngine(server, policy, self.options, stops, is_stopping=lambda: bool(run.stops.number))
        else:
            engine = Sampler(policy, self.memory, self.options, stops)
        self.overlaps = vllm.overlap and not engine.is_the_policy  # only a server can sample during an update
        self.rollouts = Rollouts(engine, self.memory, rewards, dialogues, job.chat, job.options, job.steps)
        self.trust = SamplerTrust.of(engine, policy.network, self.options, is_behind=self.overlaps)

    def make_update(self, optimizer: Optimizer, loss: Loss, critic: Critic | None = None) -> PolicyUpdate:
        objective = PolicyGradient(self.policy, self.options.scoring_temperature, self.trust, loss)
        return PolicyUpdate(optimizer, self.policy, self.trust, objective, critic)

    def steps(
        self, optimizer: Optimizer, make_watch: Callable[[], Watch], sampling: Role | None = None
    ) -> Iterator[list[Episode]]:
        """Yields this process's episodes for each step. `sampling` is the policy, perhaps with a value head.

        `make_watch` is called after the run has resumed. The `Watch` says which metrics to show and how to evaluate.
        """
        run, rollouts = self.run, self.rollouts
        run.begin(optimizer, self.policy, rewards=rollouts.rewards.fingerprint())
        rollouts.engine.sync(self.policy)
        prompts_a_step = run.training.batch_size // rollouts.rewards.group
        # vLLM may sample the `following` batch during the update. At the last step, `following` is empty.
        batches = itertools.chain(self.job.full_batches(prompts_a_step), [[]])
        for batch, following in run.steps(itertools.pairwise(batches), make_watch()):
            episodes = self.roll_out(sampling or self.policy, own_shard(batch))
            if following and self.overlaps:
                # `run.step` counts finished steps, so `batch` is for run.step + 1, and `following` for run.step + 2.
                rollouts.start_early(self.policy, own_shard(following), stream=run.step + 2)
            yield episodes
            rollouts.engine.sync(self.policy)

    def generator(self) -> np.random.Generator:
        """Returns the current step's random generator, for a recipe's own draws, such as PPO's mini-batches."""
        return self.rollouts.seeded(self.run.step + 1)

    def roll_out(self, role: Role, items: Sequence[Item]) -> list[Episode]:
        """Samples and scores this process's episodes for the next step, and appends them to rollouts.jsonl."""
        run, rollouts = self.run, self.rollouts
        step = run.step + 1
        rollouts.progress.global_step = run.step  # reward functions get `progress` as TRL's `trainer_state`
        is_shown = run.step % SHOWING_INTERVAL == 0
        episodes = rollouts.collect(role, items, stream=step, label="training" if is_shown else "")
        # A stop signal may leave no time for the update. Stopping here is safe: the state is still the previous step's.
        run.stop_if_asked()
        lines = gather([rollouts.log_line(episode, step) for episode in episodes])
        if run.folder and is_main_process():
            run.folder.append(ROLLOUT_LOG, lines, durable=True)
        if step == 1 and rollouts.chat.templated:
            warn_if_cut_off(episodes)
        run.log({"episodes": step * run.training.batch_size})
        return episodes

    def watch_rewards(self, *, kl: bool) -> Watch:
        """Returns the `Watch` of a run that is judged by its reward, after measuring the start's held-out reward.

        With `kl`, the KL from the reference is shown and evaluated too.
        """
        job, run = self.job, self.run
        if run.step == 0:
            self.rollouts.check_on_pairs(job.held_out + job.items)  # prints a reward model's accuracy on the data
        shown = ("reward", "kl", "response_length", "cut_off") if kl else ("reward", "response_length", "cut_off")
        if not job.held_out:
            return Watch(shown, evaluate=None, distance=self.distance)

        held_out = HeldOutRewards(self.rollouts, job.held_out, self.policy, self.reference if kl else None, run.state)
        if job.is_alone:  # --eval-only without --adapter, so there is no start to compare with
            return Watch(shown, held_out.evaluate, self.distance)
        start_scores = held_out.measure_start(self.start)
        # A resume hashes only a reward's own file. An edit to an imported module shows in the start's scores.
        if not run.candidates.is_comparable_with(start_scores):
            run.note_changed_rewards()
        return Watch(shown, held_out.evaluate, self.distance)

    @property
    def start(self) -> Role:
        """The model that evaluations are compared with: the untrained policy, or later the reference.

        With --eval-only, the policy counts as trained even at step 0.
        """
        policy_has_moved = self.run.step > 0 or self.job.options.training.eval_only
        return self.reference if policy_has_moved else self.policy

    def distance(self) -> float:
        """Measures how far the policy is from the reference on some of the latest episodes, in nats."""
        rollouts = self.rollouts
        episodes = rollouts.latest
        if episodes is None:  # the run was resumed after its last step
            episodes = rollouts.collect(self.policy, distance_items(self.job), HELD_OUT_STREAM)
        episodes = spread_over(episodes, DISTANCE_EPISODES)
        return nats_between(rollouts.log_probs(self.reference, episodes), rollouts.log_probs(self.policy, episodes))

    def probe(self, episodes: Sequence[Episode]) -> Probe:
        """Returns a function that gives a few episodes' log-probabilities. Their change measures an update's size.

        Groups with equal rewards teach nothing, but are probed too: an update may undo what the policy gets right.
        """
        count = max(int(PROBE_SHARE * self.run.training.batch_size), FEWEST_PROBED_EPISODES)
        probed = spread_over(episodes, count)
        # The update computes a prompt once for its whole group, but each probed episode may bring a prompt of its own.
        # With long prompts, a few episodes would cost as much as the update.
        affordable = PROBED_TOKEN_SHARE * token_count(episodes)
        while len(probed) > FEWEST_PROBED and token_count(probed) > affordable:
            probed.pop()
        return functools.partial(self.rollouts.log_probs, self.policy, probed)

    def sample_episodes(self) -> Samples:
        """Makes samples.md from whole dialogues, since a greedy answer would show only the first turn."""
        job, rollouts = self.job, self.rollouts
        items = (job.held_out or job.items)[: job.options.output.show_samples]
        rollouts.engine.sync(self.policy)
        sides = {}
        for name, role in (("Reference", self.reference), ("Trained", self.policy)):
            all_episodes = rollouts.collect(role, own_shard(items), HELD_OUT_STREAM)
            episodes = all_episodes[:: rollouts.rewards.group]  # the first for each prompt
            texts = [np.concatenate([each.trajectory.prompt, each.trajectory.ids]) for each in episodes]
            sides[name] = gather_shards([(ids, each.reward) for ids, each in zip(texts, episodes, strict=True)])
        return Samples(episodes_page(sides, job.chat, "held-out" if job.held_out else "training"))

    def finish(self, lacks: str = "") -> Outcome:
        """Writes the result and the verdict. If the steps had nothing to learn from, `lacks` says what was missing."""
        rollouts = self.rollouts
        roles = (self.policy, self.reference)
        sample: Callable[[], Samples]
        if rollouts.dialogues:
            sample = self.sample_episodes
        else:
            score = rollouts.score_answers if rollouts.rewards.names else None
            sample = functools.partial(sample_answers, self.job, *roles, score)
        history = self.run.until_result()  # each step's metrics, up to the step whose weights are the result
        faults = rollout_damage(history)  # such as lost variety, or responses that don't end
        return finish(self.job, self.run, roles, faults, lacks, sample)


def warn_if_cut_off(episodes: Sequence[Episode]) -> None:
    ended = np.mean(gather([episode.ended for episode in episodes]))
    if ended <= HARDLY_ANY_SHARE:
        say(
            f"Nearly all responses ({1 - ended:.0%}) are cut off. Raise --max-new-tokens or, for a thinking model, "
            """pass --template-options '{"enable_thinking": false}'."""
        )
