"""Sequences side by side in one row, and how a model's layers are made to keep them apart."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from src.devices import is_gpu, to_device
from src.libraries import replaced
from src.model.attention import AttentionSpec, attend_segment, has_flash_attention
from src.model.delta_rule import gated_delta_rule
from src.sequences import Example, sequences_of, shared_length


class RecurrentState:
    """The cache of one linear-attention layer. Unlike transformers' own it never writes in place, which keeps
    gradients exact."""

    def __init__(self, inputs: Any = None, memory: Any = None) -> None:
        self.inputs, self.memory = inputs, memory  # the convolution's last inputs, and the delta rule's matrix

    def select(self, rows: Tensor) -> "RecurrentState":
        return RecurrentState(self.inputs.index_select(0, rows), self.memory.index_select(0, rows))

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        inputs = inputs if self.inputs is None else torch.cat([self.inputs, inputs], -1)
        self.inputs = F.pad(inputs[..., -conv_kernel_size:], (conv_kernel_size, 0))[..., 1 - conv_kernel_size :]
        return inputs

    def update_recurrent_state(self, memory: Tensor, *_: Any, **__: Any) -> None:
        self.memory = memory

    def get_recurrent_state(self, *_: Any, **__: Any) -> Any:
        return self.memory

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Given one, the layer would update it in place."""

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0


class Seen(NamedTuple):
    spec: AttentionSpec
    shapes: list[tuple[int, int]]  # the heads and their size, of the queries, keys and values


class Row:
    """Sequences side by side, each a prompt with one answer, without the beginning that it shares with the one before.

    So a pair's prompt is there once, and so is a system prompt. An answer's last token predicts nothing and is left
    out. Each sequence is one segment of attention: its new tokens are the queries, and all its tokens are the keys.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device, flash: bool = False) -> None:
        ids, positions, predictors, keys = [], [], [], []
        self.places: list[np.ndarray] = []  # for each sequence, where its tokens lie in the row
        self.query_lengths: list[int] = []
        previous = places = np.zeros(0, np.int64)
        end = 0
        for prompt, answer in sequences_of(examples):
            sequence = np.concatenate([prompt, answer[:-1]])
            shared = shared_length(sequence.tolist(), previous.tolist())
            places = np.concatenate([places[:shared], np.arange(end, end := end + len(sequence) - shared)])
            previous = sequence
            self.places.append(places)
            predictors.append(places[len(prompt) - 1 :])
            if shared < len(sequence):
                ids.append(sequence[shared:])
                positions.append(np.arange(shared, len(sequence)))
                keys.append(places)
                self.query_lengths.append(len(sequence) - shared)
        self.key_lengths = list(map(len, keys))
        self.ids, self.positions = to_device(ids, device)[None], to_device(positions, device)[None]
        self.predictors, self.keys = to_device(predictors, device), to_device(keys, device)
        self.read = to_device([np.unique(np.concatenate(predictors))], device)  # whose last states are of use
        self.query_starts, self.key_starts = (
            to_device([np.cumsum([0, *lengths])], device).int() for lengths in (self.query_lengths, self.key_lengths)
        )
        self.examples, self.flash = examples, flash
        self.seen: list[Seen | None] = []  # for each layer that ran; None for linear attention

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """In: [1, heads, tokens, size]. Out: [tokens, heads, size]."""
        self.seen.append(Seen(spec, [(states.shape[1], states.shape[3]) for states in (query, key, value)]))
        window = spec.window
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        if self.key_lengths != self.query_lengths:
            key, value = (states.index_select(0, self.keys.to(states.device)) for states in (key, value))
        if self.flash and has_flash_attention(query, value) and spec.is_plain:
            # The kernel behind torch.nn.attention.varlen. Its causal mask ends at each segment's last key.
            return torch.ops.aten._flash_attention_forward(
                *(query, key, value, self.query_starts.to(key.device), self.key_starts.to(key.device)),
                *(max(self.query_lengths), max(self.key_lengths), 0.0, True, False),
                scale=spec.scale,
                window_size_left=window - 1 if window else None,
                window_size_right=0 if window else None,
            )[0]
        segments = zip(
            query.split(self.query_lengths), key.split(self.key_lengths), value.split(self.key_lengths), strict=True
        )
        return torch.cat([attend_segment(*segment, spec) for segment in segments])

    @functools.cached_property
    def rectangles(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The places of the prompts padded on the left, and of the answers padded on the right, with -1 for padding;
        each answer's prompt; and where each token of the row lies in the two."""
        prompts, answers, owners, sequences = [], [], [], iter(self.places)
        for index, example in enumerate(self.examples):
            own = list(itertools.islice(sequences, len(example.answers)))
            prompts.append(own[0][: len(example.prompt)])
            answers += [places[len(example.prompt) :] for places in own]
            owners += [index] * len(own)
        # A width of 1 would select the decoding kernel, which has no backward pass.
        left, right = max(map(len, prompts)), max(2, *map(len, answers))
        prompts = [np.pad(places, (left - len(places), 0), constant_values=-1) for places in prompts]
        answers = [np.pad(places, (0, right - len(places)), constant_values=-1) for places in answers]
        order = np.unique(np.concatenate(prompts + answers), return_index=True)[1][-self.ids.shape[1] :]
        put = functools.partial(to_device, device=self.ids.device)
        return put(prompts).view(-1, left), put(answers).view(-1, right), put([np.array(owners)]), put([order])

    def mix(self, forward: Callable[..., Tensor], hidden: Tensor, state: RecurrentState | None = None) -> Tensor:
        """A linear-attention layer: the prompts once, then each answer from its prompt's state.

        Zeros before a prompt leave the state at zero. `state` receives the prompts' states.
        """
        self.seen.append(None)
        prompts, answers, owners, order = (index.to(hidden.device) for index in self.rectangles)
        padded, state = F.pad(hidden.squeeze(0), (0, 0, 1, 0)), state or RecurrentState()
        outputs = [forward(F.embedding(prompts + 1, padded), cache=state)]
        if any(len(answer) > 1 for example in self.examples for answer in example.answers):
            outputs.append(forward(F.embedding(answers + 1, padded), cache=state.select(owners)))
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, order)[None]


def packed_attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface. `row` comes through the model's keyword arguments and does the work."""
    if "row" not in options or mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("this attention can't be packed")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    spec = AttentionSpec(scale, *map(options.get, ("sliding_window", "softcap", "s_aux")))
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave fp32
    output = options["row"].attend(query, key, value, spec)
    return output.reshape(len(query), query.shape[2], query.shape[1], -1), None


def packed_mixer(
    layer: nn.Module, forward: Callable[..., Tensor], hidden_states: Tensor, row: Any = None, **options: Any
) -> Tensor:
    if row is None:
        return forward(hidden_states, **options)
    own = (
        {}
        if is_gpu(hidden_states.device) and "fla" in sys.modules
        else {"torch_chunk_gated_delta_rule": gated_delta_rule}
    )
    with replaced(vars(sys.modules[type(layer).__module__]), **own):
        return row.mix(forward, hidden_states)


def last_layer_forward(mlp: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Nothing attends to the last layer's output, so its MLP can skip the tokens that predict no answer."""
    row, whole_mlp = options.get("row"), mlp.forward
    if not isinstance(row, Row):
        return forward(*inputs, **options)

    def on_read_tokens(hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        if others or named:
            return whole_mlp(hidden_states, *others, **named)
        read = row.read.to(hidden_states.device)
        output = whole_mlp(hidden_states.index_select(1, read))
        states, *routing = output if isinstance(output, tuple) else (output,)
        states = states.new_zeros(hidden_states.shape).index_copy(1, read, states.view(1, len(read), -1))
        return (states, *routing) if routing else states

    with replaced(vars(mlp), forward=on_read_tokens):
        return forward(*inputs, **options)
