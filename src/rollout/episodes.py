"""Sampled and scored responses, and what they say about a policy.

An episode's draws are the uniform random numbers from which its tokens are sampled, one per token. A stream is the
number that seeds the draws: the step's number, or 0 for the held-out prompts.

An item is one prompt of the data, and a group is the episodes that are sampled for one item. A role, such as the
policy, is a network with some of its adapters active. A `Rollout` is an episode under way, and a `Sample` is a finished
episode in the form that reward functions get.
"""

import contextlib
import functools
import itertools
import json
import math
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from src.data.chat import Chat, without_thoughts
from src.data.items import Item
from src.data.messages import Message
from src.devices import gather, own_shard, process_count, process_rank
from src.errors import say
from src.model.memory import MemoryPlan
from src.model.roles import Role
from src.model.sources import context_length
from src.options import Options
from src.rollout.dialogues import Dialogues, Failure
from src.rollout.forms import RewardLog, Sample
from src.rollout.rewards import Rewards
from src.rollout.sampling import SamplingOptions
from src.rollout.trajectories import Engine, Environment, Response, Rollout, Trajectory
from src.sequences import Example, T, Tokens, chunked, mean_of_known

CHECKED_PAIRS = 64
SEARCHED_FOR_PAIRS = 1000  # items
SHOWN_QUESTION = 200  # characters
SHOWN_RESPONSE = 1000
OWN_METRICS = {
    *("step", "seconds", "lr", "episodes", "count", "reward", "highest_reward", "equal_groups", "commonest_share"),
    *("response_length", "eos_share", "cut_off", "entropy", "turns", "tool_calls", *Failure),
    *(
        "kl",
        "kl_coef",
        "update_kl",
        "policy_loss",
        "value_loss",
        "clip_fraction",
        "sampler_gap",
        "grad_norm",
        "updates",
    ),
}


class Episode(NamedTuple):
    sample: Sample
    trajectory: Trajectory
    ended: bool  # False if the episode was cut off
    rewards: list[float]  # one from each reward function or model
    reward: float  # their weighted sum, NaN where none applies
    metrics: Mapping[str, float] = {}  # counts of turns and tool calls, and what reward functions logged for the batch
    extras: Mapping[str, Any] = {}  # what reward functions logged for this episode

    @property
    def response(self) -> Response:
        """All that the policy sampled."""
        return self.trajectory.sampled


def logged_metrics(log: RewardLog) -> dict[str, float]:
    """Averages each metric that reward functions have logged. A name that the kit uses itself gets a prefix."""
    means = {}
    for name, values in log.metrics.items():
        is_taken = name in OWN_METRICS or name.startswith(("eval_", "reward_"))
        means[f"logged_{name}" if is_taken else name] = mean_of_known(filter(math.isfinite, values))
    return means


def known(value: float) -> float | None:
    """Returns the value, or None in place of NaN."""
    return None if math.isnan(value) else value


def turn_text(turn: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return " ".join([turn["content"], *calls]).strip() if calls else turn["content"]


class Rollouts:
    """Samples episodes through an engine, scores them, and reports on them."""

    def __init__(
        self,
        engine: Engine,
        memory: MemoryPlan,
        rewards: Rewards,
        dialogues: Dialogues | None,
        chat: Chat,
        options: Options,
        steps: int,
    ) -> None:
        """Without `dialogues`, an episode has one turn. `steps` is the run's total, for reward functions."""
        self.engine = engine
        self.memory = memory
        self.rewards = rewards
        self.dialogues = dialogues
        self.chat = chat
        self.context = context_length(memory.first.config)  # `first` is the policy's network
        self.sampling = options[SamplingOptions]
        self.seed = options.training.seed
        self.shown = options.output.show_samples
        self.progress = types.SimpleNamespace(global_step=0, max_steps=steps)  # as TRL's functions know it
        self.latest: list[Episode] | None = None  # what `collect` last gave

    def seeded(self, stream: int) -> np.random.Generator:
        """Sets the global seeds, and returns a generator, from --seed, the stream and the process's rank.

        Since the stream is the step's number, a resume needs no saved random state.
        """
        generator = np.random.default_rng([self.seed, stream, process_rank()])
        transformers.set_seed(int(generator.integers(2**32)))  # for a reward function that draws numbers
        return generator

    def draws(self, item_count: int, stream: int) -> list[Tensor]:
        """Returns the draws of each episode of this process's `item_count` items.

        The draws depend on an episode's index in the whole batch, not on the process.
        """
        group = self.rewards.group
        draws = []
        # `own_shard` gives each of n processes every nth prompt of the batch, starting at its rank.
        indices_in_batch = itertools.islice(itertools.count(process_rank(), process_count()), item_count)
        for item in indices_in_batch:
            for episode in range(item * group, (item + 1) * group):
                generator = np.random.default_rng(np.random.SeedSequence([self.seed, stream], spawn_key=[episode]))
                draws.append(torch.from_numpy(generator.random(self.sampling.max_new_tokens, np.float32)))
        return draws

    def rollout(self, prompt: Tokens, draws: Tensor, environment: Environment | None = None) -> Rollout:
        """Starts a rollout, with no more draws than the model's context has room for after the prompt."""
        return Rollout(prompt, draws[: self.context - len(prompt)], environment)

    def plain_rollouts(self, items: Sequence[Item], stream: int) -> list[Rollout]:
        """Returns a group of rollouts for each item, without an environment."""
        prompts = self.in_groups(item.example.prompt for item in items)
        return list(map(self.rollout, prompts, self.draws(len(items), stream)))

    def start_early(self, role: Role, items: Sequence[Item], stream: int) -> None:
        """Starts sampling for a later `collect` of these items in the background, if the engine is able to."""
        self.engine.start_early(role, self.plain_rollouts(items, stream))

    def in_groups(self, parts: Iterable[T]) -> list[T]:
        """Repeats each part once for every response of a group."""
        return [part for part in parts for _ in range(self.rewards.group)]

    def sample_of(self, item: Item, ids: Tokens) -> Sample:
        """Decodes a response to the item's prompt into a Sample, as rewards get it."""
        assert item.conversation
        prompt = item.example.prompt
        has_ended = ids[-1] in self.engine.stop_ids
        text = self.chat.decode_after(prompt, ids[:-1] if has_ended else ids)
        prefill = item.conversation.prefill
        if not prefill:
            text = self.chat.without_answer_gap(item.conversation.prompt, text)
        # A prefill is the data's own start of the response. Without a prefill, the prompt may end in an open <think>.
        prompt_end = "" if prefill else self.chat.last_text(prompt)
        return Sample(item.conversation, prompt, ids, text, without_thoughts(prompt_end, prefill + text))

    def play(self, role: Role, rollouts: list[Rollout]) -> None:
        """Samples the rollouts to their ends, retrying if memory runs out. A non-finite log-probability is fatal."""
        self.memory.retrying(functools.partial(self.engine.play, role, rollouts))
        if not all(rollout.trajectory.sampled.log_probs.isfinite().all() for rollout in rollouts):
            raise SystemExit(
                "error: the model's probabilities are not finite. Try a wider --dtype, with a new --output."
            )

    def scored(self, rollouts: list[Rollout], samples: list[Sample]) -> list[Episode]:
        rewards, totals, log = self.rewards.score(samples, self.memory, self.progress)
        metrics = logged_metrics(log)
        return [
            Episode(
                sample=samples[index],
                trajectory=rollout.trajectory,
                ended=not rollout.is_cut_off,
                rewards=rewards[index].tolist(),
                reward=float(totals[index]),
                metrics=metrics,
                extras=log.extras[index],
            )
            for index, rollout in enumerate(rollouts)
        ]

    def of_one_turn(self, role: Role, items: Sequence[Item], stream: int) -> list[Episode]:
        rollouts = self.plain_rollouts(items, stream)
        self.play(role, rollouts)
        responses = (rollout.trajectory.ids for rollout in rollouts)
        return self.scored(rollouts, list(map(self.sample_of, self.in_groups(items), responses)))

    def of_several_turns(self, role: Role, items: Sequence[Item], stream: int, factory: Dialogues) -> list[Episode]:
        """Samples and scores episodes in which tools or an --environment reply. Each episode gets its own dialogue."""
        with factory.watching("The reset of --environment"):
            dialogues = [factory.begin(item) for item in self.in_groups(items)]
        prompts = [dialogue.prompt for dialogue in dialogues]
        rollouts = list(map(self.rollout, prompts, self.draws(len(items), stream), dialogues))
        self.play(role, rollouts)
        samples = [dialogue.sample(rollout.trajectory) for dialogue, rollout in zip(dialogues, rollouts, strict=True)]
        episodes = []
        for dialogue, episode in zip(dialogues, self.scored(rollouts, samples), strict=True):
            episodes.append(episode._replace(metrics={**episode.metrics, **dialogue.metrics()}))
            factory.toolbox.take_back(dialogue.instance)
        return episodes

    @torch.no_grad()
    def collect(self, role: Role, items: Sequence[Item], stream: int, *, label: str = "") -> list[Episode]:
        """Samples and scores a group of episodes for each item. A group stays in one process, and in order.

        With a `label`, a few episodes are printed, each after the label.
        """
        self.seeded(stream)
        if self.dialogues:
            with contextlib.chdir(Path.cwd()):  # this restores the directory, which the user's code may change
                self.latest = self.of_several_turns(role, items, stream, self.dialogues)
        else:
            self.latest = self.of_one_turn(role, items, stream)
        if label:
            self.show(self.latest, label)
        return self.latest

    def show(self, episodes: Sequence[Episode], label: str) -> None:
        """Prints the first episode of each of the first prompts."""
        first_of_each_group = episodes[:: self.rewards.group]
        for episode in first_of_each_group[: self.shown]:
            sample = episode.sample
            question = sample.conversation.prompt[-1]["content"][-SHOWN_QUESTION:]
            turns = " -> ".join(repr(turn_text(turn)[:SHOWN_RESPONSE]) for turn in sample.messages)
            reward = f", reward {episode.reward:.3f}" if self.rewards.names else ""
            say(f"{label}{reward}: {question!r} -> {turns}")

    @torch.no_grad()
    def per_sampled_token(
        self, role: Role, episodes: Sequence[Episode], compute: Callable[[list[Example]], Tensor]
    ) -> list[Tensor]:
        """Returns, for each episode, the numbers that `compute` gives for the sampled tokens.

        `compute` gives a number for every token after a prompt, including the environment's tokens.
        """
        examples = [episode.trajectory.example for episode in episodes]
        by_episode = self.memory.retrying(lambda: self.memory.per_token(role, examples, compute))
        return [values[episode.trajectory.is_sampled] for values, episode in zip(by_episode, episodes, strict=True)]

    def log_probs(self, role: Role, episodes: Sequence[Episode]) -> list[Tensor]:
        """Returns the log-probabilities of each episode's sampled tokens, from the training pass."""

        def compute(examples: list[Example]) -> Tensor:
            return role.network.score_sampled(examples, self.sampling.scoring_temperature).log_probs

        return self.per_sampled_token(role, episodes, compute)

    def episode_metrics(self, episode: Episode) -> dict[str, float]:
        metrics = {f"reward_{name}": reward for name, reward in zip(self.rewards.names, episode.rewards, strict=True)}
        if self.rewards.names:
            metrics["reward"] = episode.reward
        return metrics | {
            "response_length": episode.trajectory.length,
            "eos_share": float(episode.ended),
            "cut_off": float(not episode.ended),
            "entropy": float(episode.response.entropy.sum()),
            **episode.metrics,
        }

    def summarize(self, episodes: Sequence[Episode], kl: Sequence[Tensor] | None) -> dict[str, float]:
        """Returns the metrics' means over the episodes of all processes.

        `kl` has each episode's KL to the reference, by token. The metric "kl" is the mean of the episodes' sums.
        """
        rows = gather(list(map(self.episode_metrics, episodes)))
        names = dict.fromkeys(name for row in rows for name in row)
        metrics = {name: mean_of_known(row.get(name, math.nan) for row in rows) for name in names}
        metrics["entropy"] /= metrics["response_length"]  # this turns a sum per episode into a mean per token
        if self.rewards.names:
            known_rewards = [row["reward"] for row in rows if not math.isnan(row["reward"])]
            metrics["highest_reward"] = max(known_rewards, default=0.0)
        responses = Counter(gather([episode.response.ids.tobytes() for episode in episodes]))
        metrics["commonest_share"] = max(responses.values()) / responses.total()
        if kl is not None:
            metrics["kl"] = mean_of_known(gather([float(tokens.sum()) for tokens in kl]))
        return metrics

    def described(self, episode: Episode) -> dict[str, Any]:
        """Returns the episode's fields for a log: its response, rewards and messages."""
        sample = episode.sample
        line: dict[str, Any] = {"response": sample.text, "ended": episode.ended}
        if self.rewards.names:
            line["reward"] = known(episode.reward)
            line["rewards"] = dict(zip(self.rewards.names, map(known, episode.rewards), strict=True))
        if episode.extras:
            line["extra"] = episode.extras
        return line | {"messages": [*sample.conversation.prompt_with_prefill(), *sample.messages]}

    def log_line(self, episode: Episode, step: int) -> dict[str, Any]:
        return {"step": step, "prompt": Chat.plain(episode.sample.conversation.prompt), **self.described(episode)}

    @torch.no_grad()
    def rescore(self, items: Sequence[Item], groups: Sequence[Sequence[Tokens | list[int]]]) -> list[float]:
        """The mean reward of each item's group of responses."""
        entries = zip(self.in_groups(items), itertools.chain(*groups), strict=True)
        samples = [self.sample_of(item, np.array(ids, np.int32)) for item, ids in entries]
        return self.by_prompt(self.rewards.score(samples, self.memory, self.progress).totals.tolist())

    def score_answers(self, items: Sequence[Item], answers: Sequence[Tokens]) -> list[float]:
        """Returns the reward of one given answer for each item.

        Each answer is repeated, since reward functions get whole groups.
        """
        return self.rescore(items, [self.in_groups([ids]) for ids in answers])

    def by_prompt(self, rewards: Iterable[float]) -> list[float]:
        """Averages each group's known rewards. A group with no known reward gives NaN."""
        groups = chunked(rewards, self.rewards.group)
        return [math.nan if np.isnan(group).all() else mean_of_known(group) for group in groups]

    @torch.no_grad()
    def check_on_pairs(self, items: Sequence[Item]) -> None:
        """Prints how often each reward model prefers the data's chosen answers.

        A reward model that is used otherwise than it was trained may be no better than chance.
        """
        conversations = (item.conversation for item in items[:SEARCHED_FOR_PAIRS])
        pairs = [each for each in conversations if each and len(each.answers) > 1][:CHECKED_PAIRS]
        no_tokens = np.zeros(0, np.int32)
        samples = []
        for pair in own_shard(pairs):
            for text in (pair.answers[0]["content"], pair.answers[-1]["content"]):  # the best and the worst
                answer = without_thoughts(prompt="", response=text)
                samples.append(Sample(pair, prompt_ids=no_tokens, ids=no_tokens, text=text, answer=answer))
        # The keys of `rewards.inputs` are "model" and "adapter", for --reward-model and --reward-adapter, if given.
        for name, scores in zip(self.rewards.inputs, self.rewards.model_scores(samples, self.memory), strict=True):
            wins = gather([chosen > rejected for chosen, rejected in chunked(scores, 2)])
            if wins:
                say(f"--reward-{name} prefers the chosen answer in {sum(wins)} of {len(wins)} pairs")
