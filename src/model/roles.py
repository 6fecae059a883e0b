"""A role: a network with some of its adapters, and perhaps a head that gives numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from src.devices import to_device
from src.errors import UserError
from src.model.network import Network
from src.sequences import Example, sequences_of


class Role(NamedTuple):
    """A network with some of its adapters active, as the policy, the reference, the reward or the value.

    The `head`, if there is one, maps a token's hidden state to a number.
    """

    network: Network
    adapters: tuple[str, ...] = ()
    head: nn.Linear | None = None

    def activate(self) -> Network:
        self.network.activate(self.adapters)
        return self.network

    def make_way_for(self, other: "Role") -> None:
        """Moves this role's network to the host, unless `other` uses the same network."""
        if self.network is not other.network:
            self.network.park()

    def apply_head(self, hidden: Tensor) -> Tensor:
        assert self.head
        return self.head(hidden.float()).squeeze(-1)

    def numbers(self, examples: Sequence[Example]) -> Tensor:
        """Returns the head's output at the state before each answer token, [tokens]."""
        return self.apply_head(self.activate().hidden_states(examples))

    def last_numbers(self, examples: Sequence[Example]) -> Tensor:
        """Returns the head's output after each answer's last token, [answers].

        The last token is found by length: a search for padding would stop early where pad is EOS.
        """
        # A pass gives the state before each answer token. A dummy token is appended to get the state after the last.
        longer = [Example(prompt, tuple(np.append(answer, 0) for answer in answers)) for prompt, answers in examples]
        ends = np.cumsum([len(answer) for _, answer in sequences_of(longer)]) - 1
        hidden = self.activate().hidden_states(longer)
        return self.apply_head(hidden[to_device([ends], self.network.device)])


def make_head(network: Network, weight: Tensor | None, name: str, *, train: bool) -> nn.Linear:
    """Builds a linear head with one output. Its weight is `weight`, or else zero. `name` is for error messages."""
    width = getattr(network.config, "word_embed_proj_dim", network.config.hidden_size)  # OPT projects its output
    head = nn.Linear(width, 1, bias=False, device=network.device)
    if weight is not None and weight.shape != head.weight.shape:
        raise UserError(f"{name}: its head has the shape {list(weight.shape)}, not {list(head.weight.shape)}.")
    head.weight.data.copy_(torch.zeros(()) if weight is None else weight)
    return head.requires_grad_(train)
