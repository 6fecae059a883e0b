"""The two passes that use the cache: a prefill writes prompts to it, and a step adds a token to each response."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor, nn

from src.model.attention import AttentionSpec
from src.model.delta_rule import DeltaInputs, delta_rule_step
from src.model.row import Row, depthwise_convolution, gather_or_zeros, last_places
from src.rollout.strips import AttentionKernel, Entry, StripReader, Strips, merged_attention

KEYS = "keys"
VALUES = "values"
RECURRENT = "recurrent"  # a convolution's last inputs, or the delta rule's state


class Prefill:
    """A row of prompts, whose layers also leave in the prompts' strips what later steps need."""

    def __init__(self, row: Row, prompts: Strips, strips: np.ndarray) -> None:
        self.row = row
        self.prompts = prompts
        self.strips = row.put(strips)
        self.places = row.put(*row.places)  # prompts that begin alike share places in the row, but no slots
        first_slots = strips * prompts.capacity
        self.slots = row.put(*(first + np.arange(len(own)) for first, own in zip(first_slots, row.places, strict=True)))
        self.calls = itertools.count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        call = next(self.calls)
        for kind, states in ((KEYS, key), (VALUES, value)):
            self.prompts.write(Entry(kind, call), self.slots, states[0].transpose(0, 1)[self.places.to(states.device)])
        return self.row.attend(query, key, value, spec)

    def keep(self, states: Tensor) -> None:
        self.prompts.tensor(Entry(RECURRENT, next(self.calls)), states)[self.strips.to(states.device)] = states

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        run_up = convolution.kernel_size[0] - 1
        places = self.row.put(*(last_places(own, run_up) for own in self.row.places))
        self.keep(gather_or_zeros(inputs, places).unflatten(0, (-1, run_up)))
        return self.row.convolve(convolution, inputs)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        outputs, states = self.row.delta_rule_and_states(inputs, keep_states=True)
        self.keep(torch.stack(states))
        return outputs


class DecodingStep:
    """Each row has one new token, which attends to its prompt and to its own response."""

    def __init__(
        self,
        prompts: Strips,
        responses: Strips,
        of_prompts: StripReader,
        of_responses: StripReader,
        kernel: AttentionKernel,
    ) -> None:
        self.prompts = prompts
        self.responses = responses
        self.of_prompts = of_prompts
        self.of_responses = of_responses
        self.kernel = kernel
        self.strips = of_responses.readers.strip
        self.slots = self.strips * responses.capacity + of_responses.readers.position
        self.calls = itertools.count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """In: [rows, heads, 1, size]."""
        call = next(self.calls)
        keys = self.responses.write(Entry(KEYS, call), self.slots, key[:, :, 0])
        values = self.responses.write(Entry(VALUES, call), self.slots, value[:, :, 0])
        query = query[:, :, 0].unflatten(1, (key.shape[1], -1)).transpose(1, 2).contiguous()

        own = self.of_responses.attend(query, keys, values, spec, self.kernel)
        stored = self.prompts.tensors
        shared = self.of_prompts.attend(
            query, stored[Entry(KEYS, call)], stored[Entry(VALUES, call)], spec, self.kernel
        )
        if spec.window:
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
        states = stored[strips]
        outputs = delta_rule_step(inputs, states)
        stored[strips] = states
        return outputs
