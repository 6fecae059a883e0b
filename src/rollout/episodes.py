"""Sampled and scored responses, and what they say about a policy.

An episode's draws are the uniform random numbers from which its tokens are sampled, one a token. A stream is the number
that seeds them: the step's, or 0 for the held-out prompts.
"""

import itertools
import math
import types
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from src.data.chat import Chat, without_thoughts
from src.data.items import Item
from src.devices import gather, own_shard, process_count, process_rank
from src.errors import say
from src.model.memory import MemoryPlan
from src.model.network import Role
from src.options import Options
from src.rollout.forms import Sample
from src.rollout.rewards import Rewards
from src.rollout.sampling import SamplingOptions
from src.rollout.trajectories import Engine, Environment, Response, SingleTurn, Trajectory, play
from src.sequences import Example, T, Tokens, chunked, mean_of_known

CHECKED_PAIRS = 64
SEARCHED_FOR_PAIRS = 1000  # items
SHOWN_QUESTION = 200  # characters
SHOWN_RESPONSE = 1000
THOUGHT_OPENING = 8  # tokens at a prompt's end, in which a template may have opened a thought


class Episode(NamedTuple):
    sample: Sample
    trajectory: Trajectory
    ended: bool  # at a stop token
    rewards: list[float]
    reward: float  # their weighted sum, NaN where none applies

    @property
    def response(self) -> Response:
        """All that the policy sampled."""
        return self.trajectory.sampled


class Rollouts:
    def __init__(
        self, engine: Engine, memory: MemoryPlan, rewards: Rewards, chat: Chat, options: Options, steps: int
    ) -> None:
        self.engine = engine
        self.memory = memory
        self.rewards = rewards
        self.chat = chat
        self.make_environment: Callable[[Item], Environment] = lambda _: SingleTurn()
        self.sampling = options[SamplingOptions]
        self.seed = options.training.seed
        self.shown = options.output.show_samples
        self.progress = types.SimpleNamespace(global_step=0, max_steps=steps)  # as TRL's functions know it
        self.latest: list[Episode] | None = None  # what `collect` last gave

    def seeded(self, stream: int) -> np.random.Generator:
        """Seeds all randomness from the seed, the stream and the process, so that a checkpoint's step restores it."""
        generator = np.random.default_rng([self.seed, stream, process_rank()])
        transformers.set_seed(int(generator.integers(2**32)))  # for a reward function that draws numbers
        return generator

    def draws(self, items: int, stream: int) -> list[Tensor]:
        """Returns the draws of this process's episodes.

        They depend on an episode's index in the batch, not the process.
        """
        group = self.rewards.group
        draws = []
        for item in itertools.islice(itertools.count(process_rank(), process_count()), items):
            for episode in range(item * group, (item + 1) * group):
                generator = np.random.default_rng(np.random.SeedSequence([self.seed, stream], spawn_key=[episode]))
                draws.append(torch.from_numpy(generator.random(self.sampling.max_new_tokens, np.float32)))
        return draws

    def start_early(self, role: Role, items: Sequence[Item], stream: int) -> None:
        prompts = self.in_groups(item.example.prompt for item in items)
        self.engine.start_early(role, prompts, self.draws(len(items), stream))

    def in_groups(self, parts: Iterable[T]) -> list[T]:
        """Repeats each part once for every response of a group."""
        return [part for part in parts for _ in range(self.rewards.group)]

    def sample_of(self, item: Item, ids: Tokens) -> Sample:
        assert item.conversation
        prompt = item.example.prompt
        has_ended = ids[-1] in self.engine.stop_ids
        text = self.chat.decode_after(prompt, ids[:-1] if has_ended else ids)
        prefill = item.conversation.prefill
        prompt_end = "" if prefill else self.chat.tokenizer.decode(prompt[-THOUGHT_OPENING:])
        return Sample(item.conversation, prompt, ids, text, without_thoughts(prompt_end, prefill + text))

    @torch.no_grad()
    def collect(self, role: Role, items: Sequence[Item], stream: int, *, show: bool) -> list[Episode]:
        """Samples and scores a group of responses to each item. A group stays in one process, and in order."""
        self.seeded(stream)
        draws = self.draws(len(items), stream)
        items = self.in_groups(items)
        prompts = [item.example.prompt for item in items]

        def play_all() -> list[Trajectory]:
            return play(self.engine, role, prompts, list(map(self.make_environment, items)), draws)

        trajectories = self.memory.retrying(play_all)
        if not all(trajectory.sampled.log_probs.isfinite().all() for trajectory in trajectories):
            raise SystemExit(
                "error: the model's probabilities are not finite. Try a wider --dtype, with a new --output."
            )
        samples = [self.sample_of(item, each.sampled.ids) for item, each in zip(items, trajectories, strict=True)]
        rewards, totals = self.rewards.score(samples, self.memory, self.progress)
        if show:
            self.show(samples, totals.tolist())

        self.latest = []
        for index, trajectory in enumerate(trajectories):
            ended = trajectory.ids[-1] in self.engine.stop_ids
            self.latest.append(
                Episode(samples[index], trajectory, ended, rewards[index].tolist(), float(totals[index]))
            )
        return self.latest

    def show(self, samples: Sequence[Sample], rewards: Sequence[float]) -> None:
        """Prints the first response to each of the first prompts."""
        for index in range(0, len(samples), self.rewards.group)[: self.shown]:
            question = samples[index].conversation.prompt[-1]["content"][-SHOWN_QUESTION:]
            say(f"reward {rewards[index]:.3f}: {question!r} -> {samples[index].text[:SHOWN_RESPONSE]!r}")

    @torch.no_grad()
    def per_sampled_token(
        self, role: Role, episodes: Sequence[Episode], compute: Callable[[list[Example]], Tensor]
    ) -> list[Tensor]:
        """`compute` gives a number for each token after a prompt. Each episode gets those of its sampled tokens."""
        examples = [episode.trajectory.example for episode in episodes]
        numbers = self.memory.retrying(lambda: self.memory.per_token(role, examples, compute))
        return [own[episode.trajectory.is_sampled] for own, episode in zip(numbers, episodes, strict=True)]

    def log_probs(self, role: Role, episodes: Sequence[Episode]) -> list[Tensor]:
        """Returns the log-probabilities of each episode's sampled tokens, from the training pass."""

        def compute(examples: list[Example]) -> Tensor:
            return role.network.score_sampled(examples, self.sampling.temperature).log_probs

        return self.per_sampled_token(role, episodes, compute)

    def episode_metrics(self, episode: Episode) -> dict[str, float]:
        metrics = {f"reward_{name}": reward for name, reward in zip(self.rewards.names, episode.rewards, strict=True)}
        return metrics | {
            "reward": episode.reward,
            "response_length": episode.trajectory.length,
            "eos_share": float(episode.ended),
            "cut_off": float(not episode.ended),
            "entropy": float(episode.response.entropy.sum()),
        }

    def summarize(self, episodes: Sequence[Episode], kl: Sequence[Tensor] | None) -> dict[str, float]:
        """Returns the metrics' means over the episodes of all processes."""
        rows = gather(list(map(self.episode_metrics, episodes)))
        metrics = {name: mean_of_known(row[name] for row in rows) for name in rows[0]}
        metrics["entropy"] /= metrics["response_length"]
        known_rewards = [row["reward"] for row in rows if not math.isnan(row["reward"])]
        metrics["highest_reward"] = max(known_rewards, default=0.0)
        responses = Counter(gather([episode.response.ids.tobytes() for episode in episodes]))
        metrics["commonest_share"] = max(responses.values()) / responses.total()
        if kl is not None:
            metrics["kl"] = mean_of_known(gather([float(tokens.sum()) for tokens in kl]))
        return metrics

    def log_line(self, episode: Episode, step: int) -> dict[str, Any]:
        def known(value: float) -> float | None:
            return None if math.isnan(value) else value

        return {
            "step": step,
            "prompt": Chat.plain(episode.sample.conversation.prompt),
            "response": episode.sample.text,
            "reward": known(episode.reward),
            "rewards": dict(zip(self.rewards.names, map(known, episode.rewards), strict=True)),
        }

    @torch.no_grad()
    def rescore(self, items: Sequence[Item], groups: Sequence[Sequence[Tokens | list[int]]]) -> list[float]:
        """The mean reward of each item's group of responses."""
        entries = zip(self.in_groups(items), itertools.chain(*groups), strict=True)
        samples = [self.sample_of(item, np.array(ids, np.int32)) for item, ids in entries]
        _, totals = self.rewards.score(samples, self.memory, self.progress)
        return self.by_prompt(totals.tolist())

    def score_answers(self, items: Sequence[Item], answers: Sequence[Tokens]) -> list[float]:
        return self.rescore(items, [self.in_groups([ids]) for ids in answers])

    def by_prompt(self, rewards: Iterable[float]) -> list[float]:
        """Averages each group's known rewards. A group without any gives NaN."""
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
                answer = without_thoughts("", text)
                samples.append(Sample(pair, prompt_ids=no_tokens, ids=no_tokens, text=text, answer=answer))
        for name, scores in zip(self.rewards.inputs, self.rewards.model_scores(samples, self.memory), strict=True):
            wins = gather([chosen > rejected for chosen, rejected in chunked(scores, 2)])
            if wins:
                say(f"--reward-{name} prefers the chosen answer in {sum(wins)} of {len(wins)} pairs")
