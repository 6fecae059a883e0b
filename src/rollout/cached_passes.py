"""The passes that use the cache.

A prefill caches prompts, a step adds a token to each response, and an extension adds an environment's tokens.

The cache is made of strips: one for each prompt and one for each response, with a slot for each token. The model's
layers call a pass's `attend`, `convolve` and `delta_rule` in place of their own operations. A pass numbers these
calls with its counter `calls`, and the number tells which layer's `Entry` of the cache is meant.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from src.devices import to_device
from src.model.attention import AttentionSpec
from src.model.delta_rule import DeltaInputs, SequenceTree, delta_rule_in_chunks, delta_rule_step
from src.model.row import Kernels, Row, Segmentation, depthwise_convolution, gather_or_zeros, last_places
from src.rollout.strips import AttentionKernel, Entry, StripReader, Strips, merged_attention
from src.sequences import Tokens

KEYS = "keys"
VALUES = "values"
RECURRENT = "recurrent"  # a convolution's last inputs, or the delta rule's state


class Prefill:
    """A pass over a packed row of prompts. Each layer also writes to the prompts' strips what later steps need."""

    def __init__(self, row: Row, prompts: Strips, strips: np.ndarray) -> None:
        """`prompts` is the cache of all prompts, and `strips` has the strip's number for each prompt of the row."""
        self.row = row
        self.prompts = prompts
        self.strips = row.put(strips)
        # Each token of each prompt is copied from a place in the row to a slot. Slots are numbered through all strips.
        # Prompts that begin alike share places, but no slots. `put` concatenates arrays on the row's device.
        self.places = row.put(*row.places)
        first_slots = strips * prompts.capacity
        slots = [first + np.arange(len(places)) for first, places in zip(first_slots, row.places, strict=True)]
        self.slots = row.put(*slots)
        self.calls = itertools.count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Caches the prompts' keys and values, and attends within the row. In: [1, heads, tokens, size]."""
        call = next(self.calls)
        for kind, states in ((KEYS, key), (VALUES, value)):
            by_place = states[0].transpose(0, 1)  # [tokens, heads, size]
            self.prompts.write(Entry(kind, call), self.slots, by_place[self.places.to(states.device)])
        return self.row.attend(query, key, value, spec)

    def keep(self, states: Tensor) -> None:
        """Stores each prompt's recurrent state of the current layer in that prompt's strip."""
        self.prompts.tensor(Entry(RECURRENT, next(self.calls)), states)[self.strips.to(states.device)] = states

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Convolves the row, and keeps each prompt's last inputs, which the next token's convolution will need."""
        run_up = convolution.kernel_size[0] - 1
        places = self.row.put(*(last_places(prompt_places, run_up) for prompt_places in self.row.places))
        self.keep(gather_or_zeros(inputs, places).unflatten(0, (-1, run_up)))
        return self.row.convolve(convolution, inputs)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        outputs, states = self.row.delta_rule_and_states(inputs, keep_states=True)
        self.keep(torch.stack(states))
        return outputs


class DecodingStep:
    """A pass over a batch with one new token a row. The token attends to the row's prompt and response."""

    def __init__(
        self,
        prompts: Strips,
        responses: Strips,
        of_prompts: StripReader,
        of_responses: StripReader,
        kernel: AttentionKernel,
    ) -> None:
        """A `StripReader` attends to strips. Its `readers` has each row's strip and the new token's position."""
        self.prompts = prompts
        self.responses = responses
        self.of_prompts = of_prompts
        self.of_responses = of_responses
        self.kernel = kernel
        self.strips = of_responses.readers.strip
        self.slots = self.strips * responses.capacity + of_responses.readers.position
        self.calls = itertools.count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Caches the new keys and values, attends separately to response and prompt, and merges the results.

        The inputs are [rows, heads, 1, size].
        """
        call = next(self.calls)
        keys = self.responses.write(Entry(KEYS, call), self.slots, key[:, :, 0])
        values = self.responses.write(Entry(VALUES, call), self.slots, value[:, :, 0])
        # The query becomes [rows, query heads of a key head, key heads, size].
        query = query[:, :, 0].unflatten(1, (key.shape[1], -1)).transpose(1, 2).contiguous()

        own = self.of_responses.attend(query, keys, values, spec, self.kernel)
        stored = self.prompts.tensors
        shared = self.of_prompts.attend(
            query, stored[Entry(KEYS, call)], stored[Entry(VALUES, call)], spec, self.kernel
        )
        if spec.window:
            # A kernel needs a key for every row, so a prompt's last token is read even from before the window.
            # Such a prompt must get no weight in the merge.
            is_out_of_sight = self.of_prompts.is_out_of_sight(spec.window).to(query.device)
            shared = shared._replace(log_sum=shared.log_sum.masked_fill(is_out_of_sight[:, None, None], -math.inf))
        return merged_attention(own, shared, spec.sinks)

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(inputs.device)
        recent = torch.cat([stored[strips], inputs[:, None]], 1)
        stored[strips] = recent[:, 1:]
        return depthwise_convolution(convolution, recent)[:, 0]

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(stored.device)
        states = stored[strips]  # a copy
        outputs = delta_rule_step(inputs, states)  # updates `states` in place
        stored[strips] = states
        return outputs


class Addition(NamedTuple):
    """Tokens to append to a response's strip."""

    tokens: Tokens
    strip: int
    filled: int  # how many slots of that strip are already in use
    prompt_strip: int
    prompt_length: int


class Extension:
    """A row of additions, each of which attends to its prompt and to its response so far."""

    def __init__(
        self, additions: list[Addition], prompts: Strips, responses: Strips, device: torch.device, kernels: Kernels
    ) -> None:
        self.additions = additions
        self.prompts = prompts
        self.responses = responses
        self.calls = itertools.count()
        self.lengths = [len(each.tokens) for each in additions]

        slots, positions, key_lengths = [], [], []
        for each in additions:
            in_strip = each.filled + np.arange(len(each.tokens))
            slots.append(each.strip * responses.capacity + in_strip)
            positions.append(each.prompt_length + in_strip)
            key_lengths.append(each.prompt_length + each.filled + len(each.tokens))
        self.ids = to_device([each.tokens for each in additions], device)[None]
        self.positions = to_device(positions, device)[None]
        self.slots = to_device(slots, device)
        self.strips = to_device([np.array([each.strip for each in additions])], device)
        # For attention and convolutions: the added tokens are the queries, and their whole sequences are the keys.
        self.segmentation = Segmentation(self.lengths, key_lengths, device, kernels)
        # For the delta rule: each addition's places in the row. No place is shared, so the tree has no branches.
        places = np.split(np.arange(sum(self.lengths)), np.cumsum(self.lengths[:-1]))
        self.tree = SequenceTree(places, device)

    def whole_sequences(self, name: Entry, added: Tensor) -> Tensor:
        """Caches the added keys or values. Returns the whole sequences' keys or values, [tokens, heads, size]."""
        response_cache = self.responses.write(name, self.slots, added)
        prompt_cache = self.prompts.tensors[name]
        parts = []
        for each in self.additions:
            parts.append(prompt_cache[each.prompt_strip, : each.prompt_length])
            parts.append(response_cache[each.strip, : each.filled + len(each.tokens)])
        return torch.cat(parts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Caches the added keys and values, and attends to the whole sequences. In: [1, heads, tokens, size]."""
        call = next(self.calls)
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        keys = self.whole_sequences(Entry(KEYS, call), key)
        values = self.whole_sequences(Entry(VALUES, call), value)
        return self.segmentation.attend(query, keys, values, spec)

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Convolves each addition after its run-up, the last inputs stored in its strip. Stores the next run-up."""
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(stored.device)
        with_run_ups = [torch.cat(parts) for parts in zip(stored[strips], inputs.split(self.lengths), strict=True)]
        stored[strips] = torch.stack([own[-stored.shape[1] :] for own in with_run_ups])
        return self.segmentation.convolve(convolution, torch.cat(with_run_ups))

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(stored.device)
        outputs, states = delta_rule_in_chunks(inputs, self.tree, keep_states=True, start=stored[strips])
        stored[strips] = torch.stack(states)
        return outputs
