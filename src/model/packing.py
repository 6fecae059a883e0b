"""Hooks that let a packed row, or a cache, take over a model's token-mixing operations.

A packed `Row` holds several sequences side by side. Attention, convolution and recurrence must keep them apart.
"""

from typing import Any, Protocol

from torch import Tensor, nn
from transformers.activations import ACT2FN

from src.libraries import replaced
from src.model.attention import AttentionSpec
from src.model.delta_rule import DeltaInputs
from src.model.row import Row
from src.patches import Forward, forward_replaced, model_functions, wrapped_forward


class Mixer(Protocol):
    """Computes the operations that mix tokens. The layers get their mixer as the keyword argument `row`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor: ...

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor: ...

    def delta_rule(self, inputs: DeltaInputs) -> Tensor: ...


def packed_attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface, over [batch, heads, tokens, size]."""
    if "row" not in options or mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a mask or a bias of its own")
    batch, heads, tokens, size = query.shape
    spec = AttentionSpec(
        scale=options.get("scaling") or size**-0.5,
        window=options.get("sliding_window"),
        cap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    # Queries and keys are cast to the values' type, since under autocast the rotary embedding returns them in fp32.
    output = options["row"].attend(query.to(value.dtype), key.to(value.dtype), value, spec)
    return output.reshape(batch, tokens, heads, -1), None


def packed_delta_net(
    layer: nn.Module, forward: Forward, hidden_states: Tensor, row: Mixer | None = None, **options: Any
) -> Tensor:
    """Runs a linear-attention layer, with its convolution and recurrence computed by the `row`."""
    if row is None:
        return forward(hidden_states, **options)
    batch_and_tokens = hidden_states.shape[:2]

    # These two stand in for functions of transformers. They flatten [batch, tokens] into one dimension for the `row`.
    def convolve(convolution: nn.Conv1d, channels_first: Tensor, *_: object, activation: str) -> Tensor:
        outputs = row.convolve(convolution, channels_first.mT.flatten(0, 1))
        return ACT2FN[activation](outputs).unflatten(0, batch_and_tokens).mT

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: object) -> tuple:
        inputs = DeltaInputs(*(part.flatten(0, 1) for part in (query, key, value, g, beta)))
        return row.delta_rule(inputs).unflatten(0, batch_and_tokens), None  # None for the final recurrent state

    # For this call, the two functions are swapped in the globals of the layer's modeling file.
    with replaced(model_functions(layer), causal_conv1d_forward=convolve, torch_chunk_gated_delta_rule=delta_rule):
        return forward(hidden_states)


def last_layer_forward(mlp: nn.Module, forward: Forward, *inputs: Any, **options: Any) -> Any:
    """Runs the last layer's MLP only on the predictors, the tokens whose states predict an answer's tokens.

    No later layer attends to the other tokens, so their outputs are never read.
    """
    row = options.get("row")
    if not isinstance(row, Row):  # in decoding or on an unpacked path, the MLP runs on all tokens
        return forward(*inputs, **options)

    def on_predictors(mlp_forward: Forward, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        """Returns the MLP's output at the predictors, and zeros at all other tokens."""
        if others or named:  # further arguments may have an entry for every token, so no token can be left out
            return mlp_forward(hidden_states, *others, **named)
        indices = row.distinct_predictors.to(hidden_states.device)
        output = mlp_forward(hidden_states.index_select(1, indices))
        states, *routing = output if isinstance(output, tuple) else (output,)  # an MoE may add its router's scores
        states = states.new_zeros(hidden_states.shape).index_copy(1, indices, states.view(1, len(indices), -1))
        return (states, *routing) if routing else states

    with forward_replaced(mlp, wrapped_forward(mlp, on_predictors)):
        return forward(*inputs, **options)
