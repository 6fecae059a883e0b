"""The parts of learning from a model's own samples: an engine samples turns, and an environment replies.

A role, such as the policy, is a network with some of its adapters active. A role may have a head that gives values.
"""

import concurrent.futures
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from src.model.roles import Role
from src.sequences import Example, Tokens

NO_TOKENS = np.zeros(0, np.int32)
REPLY_SECONDS = 0.05


class Response(NamedTuple):
    """One sampled turn. The tensors have a number for each token."""

    ids: Tokens
    log_probs: Tensor
    entropy: Tensor
    values: Tensor  # from the role's head, or zeros if the role has no head

    @staticmethod
    def empty() -> "Response":
        return Response(NO_TOKENS, torch.zeros(0), torch.zeros(0), torch.zeros(0))

    def followed_by(self, later: "Response") -> "Response":
        return Response(
            ids=np.concatenate([self.ids, later.ids]),
            log_probs=torch.cat([self.log_probs, later.log_probs]),
            entropy=torch.cat([self.entropy, later.entropy]),
            values=torch.cat([self.values, later.values]),
        )


class Trajectory(NamedTuple):
    """A prompt and all that has followed it. Tokens are only ever appended, never tokenized again."""

    prompt: Tokens
    ids: Tokens  # after the prompt
    is_sampled: np.ndarray  # for each of `ids`. False marks the environment's tokens
    sampled: Response  # the policy's turns, one after another

    @staticmethod
    def starting_with(prompt: Tokens) -> "Trajectory":
        return Trajectory(prompt, NO_TOKENS, np.zeros(0, bool), Response.empty())

    @property
    def example(self) -> Example:
        """The trajectory as a forward pass takes it."""
        return Example(self.prompt, (self.ids,))

    @property
    def length(self) -> int:
        """The number of sampled tokens. Only sampled tokens are trained on."""
        return len(self.sampled.ids)

    @property
    def last_turn(self) -> Tokens:
        """The sampled tokens since the environment's last token."""
        given = np.flatnonzero(~self.is_sampled)
        return self.ids[given[-1] + 1 :] if len(given) else self.ids

    def with_turn(self, given: Tokens, response: Response) -> "Trajectory":
        """Appends the environment's tokens, and the policy's response to them."""
        is_sampled = np.repeat([False, True], [len(given), len(response.ids)])
        return Trajectory(
            prompt=self.prompt,
            ids=np.concatenate([self.ids, given, response.ids]),
            is_sampled=np.concatenate([self.is_sampled, is_sampled]),
            sampled=self.sampled.followed_by(response),
        )


class Environment(Protocol):
    """What replies to the policy's turns in one episode."""

    def respond(self, trajectory: Trajectory) -> Future[Tokens | None]:
        """Starts computing the tokens between the policy's last turn and its next. A None result ends the episode."""

    def watching(self) -> AbstractContextManager[object]:
        """Returns the context in which to wait for a reply, so that a signal can still stop the run."""


class Rollout:
    """An episode under way. An engine adds the policy's tokens, and the rollout asks the environment for replies."""

    def __init__(self, prompt: Tokens, draws: Tensor, environment: Environment | None = None) -> None:
        """`draws` are the uniform random numbers that decide which tokens are sampled.

        There is a draw for each position after the prompt, so `len(draws)` is also the episode's token limit. The
        environment's tokens use up draws too.
        """
        self.trajectory = Trajectory.starting_with(prompt)
        self.draws = draws
        self.environment = environment
        self.reply: Future[Tokens | None] | None = None  # set from asking the environment until `take_reply`
        self.given = NO_TOKENS  # the latest reply's tokens, kept here until `add` appends them to the trajectory
        self.is_over = False
        self.is_cut_off = False

    @property
    def length(self) -> int:
        """The number of tokens after the prompt."""
        return len(self.trajectory.ids) + len(self.given)

    @property
    def context(self) -> Tokens:
        return np.concatenate([self.trajectory.prompt, self.trajectory.ids, self.given])

    @property
    def unused_draws(self) -> Tensor:
        return self.draws[self.length :]

    @property
    def wants_tokens(self) -> bool:
        return not self.is_over and not self.reply

    def add(self, response: Response, stop_ids: Collection[int]) -> None:
        """Appends sampled tokens. At the end of a turn, asks the environment for a reply."""
        self.trajectory = self.trajectory.with_turn(self.given, response)
        self.given = NO_TOKENS
        if response.ids[-1] not in stop_ids:
            is_at_token_limit = self.length == len(self.draws)
            self.is_over = self.is_cut_off = is_at_token_limit
        elif self.environment:
            self.reply = self.environment.respond(self.trajectory)
        else:
            self.is_over = True

    def take_reply(self) -> None:
        """Takes the environment's reply, if the reply is ready."""
        if not self.reply or not self.reply.done():
            return
        tokens = self.reply.result()
        self.reply = None
        if tokens is None:
            self.is_over = True
        elif len(tokens) >= len(self.unused_draws):  # the reply would leave no room for a token of the policy
            self.is_over = self.is_cut_off = True
        else:
            self.given = tokens


def wait_for_replies(rollouts: Iterable[Rollout], until: str = concurrent.futures.FIRST_COMPLETED) -> None:
    """Blocks until the first of the environments' replies has come, or all of them with `until=ALL_COMPLETED`.

    All replies first get REPLY_SECONDS to come, so that replies that come close together share a forward pass.
    """
    environment_of = {each.reply: each.environment for each in rollouts if each.reply and each.environment}
    replies = list(environment_of)
    _, pending = concurrent.futures.wait(replies, timeout=REPLY_SECONDS)
    if pending:
        # A run's environments all share one watchdog, so any environment's context covers the whole wait.
        any_busy_environment = environment_of[pending.pop()]
        with any_busy_environment.watching():
            concurrent.futures.wait(replies, return_when=until)


class Engine(Protocol):
    """Token ids in, token ids and their log-probabilities out."""

    stop_ids: set[int]
    is_the_policy: bool  # whether the engine's log-probabilities and values equal the role's, but for rounding

    def play(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Samples the policy's turns until all rollouts are over. A call after a failure continues the rollouts."""

    def start_early(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Lets the engine sample a later batch in the background, with the current weights.

        An engine may ignore this call. The `rollouts` stay as they are. A later `play` with the same prompts and draws
        gets the samples.
        """

    def sync(self, policy: Role) -> None:
        """Makes the engine sample from the policy's current weights from now on."""
