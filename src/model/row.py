"""Sequences side by side in one row, and the parts of a layer that must keep the sequences apart."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from src.devices import to_device
from src.model.attention import AttentionSpec, attend_segment, has_flash_attention
from src.model.delta_rule import DeltaInputs, SequenceTree, delta_rule_by_fla, delta_rule_in_chunks
from src.patches import Segments, flash_attention
from src.sequences import Example, sequences_of

NOTHING = -1  # the place of what comes before a sequence's first token


class Kernels(NamedTuple):
    """Which of a GPU's fused kernels may be used."""

    flash: bool = False
    fla: bool = False  # flash-linear-attention


class Heads(NamedTuple):
    number: int
    size: int


class AttentionLayer(NamedTuple):
    spec: AttentionSpec
    query: Heads
    key: Heads
    value: Heads


class DeltaLayer(NamedTuple):
    key: Heads
    value: Heads


def heads_of(states: Tensor) -> Heads:
    return Heads(*states.shape[-2:])


def shared_tokens(first: np.ndarray, second: np.ndarray) -> int:
    """Returns the length of the two sequences' common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Segmentation:
    """A row's tokens, cut into one segment for each sequence.

    A segment is the end of a sequence: the tokens that are neither in a cache nor shared with an earlier sequence.
    """

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], device: torch.device, kernels: Kernels
    ) -> None:
        self.query_lengths = query_lengths  # of the segments
        self.key_lengths = key_lengths  # of the whole sequences
        self.device = device
        self.kernels = kernels

    @functools.cached_property
    def for_flash(self) -> Segments:
        query_starts = to_device([np.cumsum([0, *self.query_lengths])], self.device).int()
        key_starts = to_device([np.cumsum([0, *self.key_lengths])], self.device).int()
        return Segments(query_starts, key_starts, max(self.query_lengths), max(self.key_lengths))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Over [tokens, heads, size]. The keys and values cover the whole sequences, one after another."""
        if self.kernels.flash and spec.is_plain and has_flash_attention(query, value):
            output, _ = flash_attention(query, key, value, self.for_flash, spec.scale, window=spec.window)
            return output
        parts = (query.split(self.query_lengths), key.split(self.key_lengths), value.split(self.key_lengths))
        return torch.cat([attend_segment(*segment, spec) for segment in zip(*parts, strict=True)])

    def convolve(self, convolution: nn.Conv1d, with_run_ups: Tensor) -> Tensor:
        """Computes a causal convolution over [tokens, channels], and returns the outputs of the segments' tokens.

        In the input, each segment comes after its run-up: the sequence's (kernel size - 1) inputs before the segment.
        """
        run_up = convolution.kernel_size[0] - 1
        outputs = depthwise_convolution(convolution, with_run_ups[None])[0]
        segment_of_token = np.repeat(np.arange(len(self.query_lengths)), self.query_lengths)
        # Without padding, the first run-up gives no outputs. Each later run-up gives `run_up` outputs to skip.
        wanted = np.arange(len(segment_of_token)) + run_up * segment_of_token
        return outputs.index_select(0, to_device([wanted], outputs.device))


class Row:
    """Sequences, each a prompt with one answer. A prefix shared with the previous sequence is not stored again.

        sequences   a b c d     a b c e     a f g
        row         a b c d           e       f g
        places      0 1 2 3     0 1 2 4     0 5 6

    So a pair's prompt is stored once, and so is a system prompt. An answer's last token predicts nothing and is left
    out. In attention, a sequence's new tokens are the queries, and all its tokens are the keys.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device, kernels: Kernels | None = None) -> None:
        self.device = device
        self.kernels = kernels or Kernels()
        self.seen: list[AttentionLayer | DeltaLayer] = []  # the layers that have run
        self.places: list[np.ndarray] = []  # for each sequence, where its tokens lie in the row
        self.segments: list[np.ndarray] = []  # the `places` of only those sequences that add tokens
        self.query_lengths: list[int] = []  # how many tokens each of those sequences adds

        ids, positions, predictors = [], [], []
        previous = places = np.zeros(0, np.int64)
        length = 0
        for prompt, answer in sequences_of(examples):
            sequence = np.concatenate([prompt, answer[:-1]])
            shared = shared_tokens(sequence, previous)
            added = len(sequence) - shared
            places = np.concatenate([places[:shared], np.arange(length, length + added)])
            self.places.append(places)
            predictors.append(places[len(prompt) - 1 :])
            if added:
                ids.append(sequence[shared:])
                positions.append(np.arange(shared, len(sequence)))
                self.segments.append(places)
                self.query_lengths.append(added)
            previous = sequence
            length += added

        self.key_lengths = [len(segment) for segment in self.segments]
        self.segmentation = Segmentation(self.query_lengths, self.key_lengths, device, self.kernels)
        self.ids = self.put(*ids)[None]
        self.positions = self.put(*positions)[None]
        self.keys = self.put(*self.segments)  # the places of each segment's keys
        self.predictors = self.put(*predictors)  # for each answer token, the place whose state predicts that token
        self.distinct_predictors = self.put(np.unique(np.concatenate(predictors)))

    def put(self, *arrays: np.ndarray) -> Tensor:
        """Concatenates the arrays into one tensor on the row's device."""
        return to_device(arrays, self.device)

    @functools.cached_property
    def tree(self) -> SequenceTree:
        return SequenceTree(self.places, self.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """In: [1, heads, tokens, size]. Out: [tokens, heads, size]."""
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        self.seen.append(AttentionLayer(spec, heads_of(query), heads_of(key), heads_of(value)))
        shares_prefixes = self.key_lengths != self.query_lengths
        if shares_prefixes:  # each sequence gets its own copy of the shared keys and values
            places = self.keys.to(key.device)
            key = key.index_select(0, places)
            value = value.index_select(0, places)
        return self.segmentation.attend(query, key, value, spec)

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """A causal convolution over [tokens, channels]. Each sequence's new tokens follow their run-up."""
        run_up = convolution.kernel_size[0] - 1
        widths = [run_up + added for added in self.query_lengths]
        with_run_ups = gather_or_zeros(inputs, self.put(*map(last_places, self.segments, widths)))
        return self.segmentation.convolve(convolution, with_run_ups)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        return self.delta_rule_and_states(inputs, keep_states=False)[0]

    def delta_rule_and_states(self, inputs: DeltaInputs, *, keep_states: bool) -> tuple[Tensor, list[Tensor]]:
        """Runs linear attention. Returns the outputs and, with `keep_states`, each sequence's last state."""
        self.seen.append(DeltaLayer(heads_of(inputs.key), heads_of(inputs.value)))
        rule = delta_rule_by_fla if self.kernels.fla else delta_rule_in_chunks
        return rule(inputs, self.tree, keep_states=keep_states)


def last_places(places: np.ndarray, count: int) -> np.ndarray:
    """Returns the last `count` places, padded on the left with NOTHING if there are fewer."""
    return np.concatenate([np.full(count, NOTHING), places])[-count:]


def gather_or_zeros(states: Tensor, places: Tensor) -> Tensor:
    """Returns the rows of `states` at these places, and a row of zeros where a place is NOTHING."""
    zeros_then_states = F.pad(states, (0, 0, 1, 0))
    return zeros_then_states.index_select(0, places.to(states.device) - NOTHING)  # NOTHING becomes row 0


def depthwise_convolution(convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
    """Over [batch, tokens, channels], without padding."""
    channels_first = inputs.mT.to(convolution.weight.dtype)
    outputs = F.conv1d(channels_first, convolution.weight, convolution.bias, groups=inputs.shape[2])
    return outputs.mT.to(inputs.dtype)
