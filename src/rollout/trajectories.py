"""The parts of learning from a model's own samples: an engine samples turns, and an environment answers them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from src.model.network import Role
from src.sequences import Example, Tokens


class Response(NamedTuple):
    """One sampled turn. The tensors have a number for each token."""

    ids: Tokens
    log_probs: Tensor
    entropy: Tensor
    values: Tensor  # from the role's head, and zeros without one

    @staticmethod
    def empty() -> "Response":
        return Response(np.zeros(0, np.int32), torch.zeros(0), torch.zeros(0), torch.zeros(0))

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
    is_sampled: np.ndarray  # for each of `ids`. The others are the environment's
    sampled: Response  # the policy's turns, one after another

    @staticmethod
    def starting_with(prompt: Tokens) -> "Trajectory":
        return Trajectory(prompt, np.zeros(0, np.int32), np.zeros(0, bool), Response.empty())

    @property
    def example(self) -> Example:
        """The trajectory as a forward pass takes it."""
        return Example(self.prompt, (self.ids,))

    @property
    def length(self) -> int:
        """The number of sampled tokens, which are those that are trained on."""
        return len(self.sampled.ids)

    def with_turn(self, given: Tokens, response: Response) -> "Trajectory":
        """Appends the environment's tokens, and the policy's response to them."""
        is_sampled = np.repeat([False, True], [len(given), len(response.ids)])
        return Trajectory(
            prompt=self.prompt,
            ids=np.concatenate([self.ids, given, response.ids]),
            is_sampled=np.concatenate([self.is_sampled, is_sampled]),
            sampled=self.sampled.followed_by(response),
        )


class Engine(Protocol):
    """Token ids in, token ids and their log-probabilities out."""

    stop_ids: set[int]
    is_the_policy: bool  # whether its log-probabilities and values are those of the role itself, but for rounding

    def sample(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """Samples a response to each prompt.

        It ends at a stop token, at the context's end, or with its `draws`: one uniform number a token.
        """

    def start_early(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> None:
        """May begin now, with the current weights, on what `sample` will later be asked for."""

    def sync(self, policy: Role) -> None:
        """Sample from these weights from now on."""


class Environment(Protocol):
    """What answers the policy's turns in one episode."""

    def respond(self, trajectory: Trajectory) -> Tokens | None:
        """Returns the tokens that come between the policy's last turn and its next, or None to end the episode."""


class SingleTurn:
    """The environment of a plain prompt."""

    def respond(self, trajectory: Trajectory) -> Tokens | None:
        return None


def play(
    engine: Engine, role: Role, prompts: Sequence[Tokens], environments: Sequence[Environment], draws: Sequence[Tensor]
) -> list[Trajectory]:
    """Take turns until each environment ends its episode, or the policy has used up that episode's draws."""
    trajectories = [Trajectory.starting_with(prompt) for prompt in prompts]
    waiting = {index: np.zeros(0, np.int32) for index in range(len(prompts))}  # what each gets before its next turn
    while True:  # also once without prompts, since sharded processes gather their weights together
        contexts = [
            np.concatenate([prompts[index], trajectories[index].ids, given]) for index, given in waiting.items()
        ]
        unused_draws = [draws[index][trajectories[index].length :] for index in waiting]
        responses = engine.sample(role, contexts, unused_draws)

        answered, waiting = waiting, {}
        for (index, given), response in zip(answered.items(), responses, strict=True):
            if not len(response.ids):  # the context is full
                continue
            trajectory = trajectories[index] = trajectories[index].with_turn(given, response)
            can_go_on = response.ids[-1] in engine.stop_ids and trajectory.length < len(draws[index])
            reply = environments[index].respond(trajectory) if can_go_on else None
            if reply is not None:
                waiting[index] = reply
        if not waiting:
            return trajectories
