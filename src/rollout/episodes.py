"""Sampled and scored responses, and what they say about a policy."""

import itertools
import math
import types
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from src.data.chat import Chat, without_thoughts
from src.data.items import Item
from src.devices import gather, own_shard, process_rank
from src.errors import say
from src.model.network import Role
from src.options import Options
from src.rollout.forms import Sample
from src.rollout.rewards import Rewards
from src.rollout.sampling import Response, Sampler
from src.sequences import NO_ANSWER, Example, T, Tokens, chunked, mean_of_known

CHECKED_PAIRS, SEARCHED_FOR_PAIRS = 64, 1000
SHOWN_QUESTION, SHOWN_RESPONSE = 200, 1000  # characters


class Episode(NamedTuple):
    sample: Sample
    example: Example
    response: Response
    ended: bool
    rewards: list[float]
    reward: float  # NaN where no reward applies


class Rollouts:
    def __init__(self, sampler: Sampler, rewards: Rewards, chat: Chat, options: Options, steps: int) -> None:
        self.sampler, self.rewards, self.chat, self.memory = sampler, rewards, chat, sampler.memory
        self.seed, self.shown = options.training.seed, options.output.show_samples
        self.progress = types.SimpleNamespace(global_step=0, max_steps=steps)  # as TRL's functions know it
        self.latest: list[Episode] | None = None  # what `collect` last gave

    def seeded(self, stream: int) -> np.random.Generator:
        """All randomness follows from the seed, the step and the process, so a checkpoint's step restores it."""
        generator = np.random.default_rng([self.seed, stream, process_rank()])
        transformers.set_seed(int(generator.integers(2**32)))  # for a reward function that draws numbers
        return generator

    def in_groups(self, parts: Iterable[T]) -> list[T]:
        return [part for part in parts for _ in range(self.rewards.group)]

    def sample_of(self, item: Item, ids: Tokens) -> Sample:
        assert item.conversation
        prompt = item.example.prompt
        text = self.chat.decode_after(prompt, ids[:-1] if ids[-1] in self.sampler.stop_ids else ids)
        prefill = item.conversation.prefill
        prompt_end = "" if prefill else self.chat.tokenizer.decode(prompt[-8:])  # which may open a thought
        return Sample(item.conversation, prompt, ids, text, without_thoughts(prompt_end, prefill + text))

    @torch.no_grad()
    def collect(
        self, role: Role, items: Sequence[Item], generator: np.random.Generator, *, show: bool
    ) -> list[Episode]:
        """A group of responses to each item. It stays whole in one process, and reaches a reward in order."""
        items = self.in_groups(items)
        prompts = [item.example.prompt for item in items]
        draws = list(torch.from_numpy(generator.random((len(items), self.sampler.options.max_new_tokens), np.float32)))
        responses = self.memory.retrying(lambda: self.sampler.sample(role, prompts, draws))
        if not all(response.log_probs.isfinite().all() for response in responses):
            raise SystemExit(
                "error: the model's probabilities are not finite. Try a wider --dtype, with a new --output."
            )
        samples = [self.sample_of(item, response.ids) for item, response in zip(items, responses, strict=True)]
        each, totals = self.rewards.score(samples, self.memory, self.progress)
        if show:
            self.show(samples, totals.tolist())
        self.latest = [
            Episode(
                sample,
                Example(prompt, (response.ids,)),
                response,
                response.ids[-1] in self.sampler.stop_ids,
                own,
                total,
            )
            for sample, prompt, response, own, total in zip(
                samples, prompts, responses, each.tolist(), totals.tolist(), strict=True
            )
        ]
        return self.latest

    def show(self, samples: Sequence[Sample], rewards: Sequence[float]) -> None:
        """The first response to each of the first prompts."""
        for index in range(0, len(samples), self.rewards.group)[: self.shown]:
            question = samples[index].conversation.prompt[-1]["content"][-SHOWN_QUESTION:]
            say(f"reward {rewards[index]:.3f}: {question!r} -> {samples[index].text[:SHOWN_RESPONSE]!r}")

    @torch.no_grad()
    def log_probs(self, role: Role, episodes: Sequence[Episode]) -> list[Tensor]:
        """Of each episode's tokens, from the training pass."""

        def compute(examples: list[Example]) -> Tensor:
            return role.network.score_sampled(examples, self.sampler.options.temperature).log_probs

        examples = [episode.example for episode in episodes]
        return self.memory.retrying(lambda: self.memory.per_token(role, examples, compute))

    def summarize(self, episodes: Sequence[Episode], kl: Sequence[Tensor] | None) -> dict[str, float]:
        """Means over the episodes of all processes."""
        rows = [[e.reward, len(e.response.ids), e.ended, float(e.response.entropy.sum()), *e.rewards] for e in episodes]
        reward, length, ended, entropy, *each = map(mean_of_known, zip(*gather(rows), strict=True))
        metrics = {"reward": reward, "response_length": length, "eos_share": ended, "cut_off": 1 - ended}
        metrics |= {} if kl is None else {"kl": mean_of_known(gather([float(tokens.sum()) for tokens in kl]))}
        named = {f"reward_{name}": mean for name, mean in zip(self.rewards.names, each, strict=True)}
        rewards = gather([episode.reward for episode in episodes if not math.isnan(episode.reward)])
        metrics["highest_reward"] = max(rewards, default=0.0)
        responses = Counter(gather([episode.response.ids.tobytes() for episode in episodes]))
        metrics["commonest_share"] = max(responses.values()) / responses.total()
        return named | metrics | {"entropy": entropy / length}

    def log_lines(self, episodes: Sequence[Episode], step: int) -> list[dict[str, Any]]:
        def known(value: float) -> float | None:
            return None if math.isnan(value) else value

        return gather(
            [
                {
                    "step": step,
                    "prompt": Chat.plain(episode.sample.conversation.prompt),
                    "response": episode.sample.text,
                }
                | {
                    "reward": known(episode.reward),
                    "rewards": dict(zip(self.rewards.names, map(known, episode.rewards), strict=True)),
                }
                for episode in episodes
            ]
        )

    @torch.no_grad()
    def rescore(self, items: Sequence[Item], groups: Sequence[Sequence[Any]]) -> list[float]:
        """The mean reward of each item's group of responses."""
        entries = zip(self.in_groups(items), itertools.chain(*groups), strict=True)
        samples = [self.sample_of(item, np.array(ids, np.int32)) for item, ids in entries]
        return self.by_prompt(self.rewards.score(samples, self.memory, self.progress)[1].tolist())

    def score_answers(self, items: Sequence[Item], answers: Sequence[Tokens]) -> list[float]:
        return self.rescore(items, [self.in_groups([ids]) for ids in answers])

    def by_prompt(self, rewards: Iterable[float]) -> list[float]:
        return [
            math.nan if np.isnan(group).all() else mean_of_known(group)
            for group in chunked(rewards, self.rewards.group)
        ]

    @torch.no_grad()
    def check_on_pairs(self, items: Sequence[Item]) -> None:
        """A reward model that is used otherwise than it was trained may be no better than chance."""
        conversations = (item.conversation for item in items[:SEARCHED_FOR_PAIRS])
        pairs = [each for each in conversations if each and len(each.answers) > 1][:CHECKED_PAIRS]
        answers = [(pair, pair.answers[side]["content"]) for pair in own_shard(pairs) for side in (0, -1)]
        samples = [Sample(pair, NO_ANSWER[0], NO_ANSWER[0], text, without_thoughts("", text)) for pair, text in answers]
        for name, scores in zip(self.rewards.inputs, self.rewards.model_scores(samples, self.memory), strict=True):
            if wins := gather([chosen > rejected for chosen, rejected in chunked(scores, 2)]):
                say(f"--reward-{name} prefers the chosen answer in {sum(wins)} of {len(wins)} pairs")
