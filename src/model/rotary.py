"""Rotary position embeddings in two operators a tensor, with a backward pass that keeps no states."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from src.libraries import replaced
from src.patches import Forward, forward_replaced, model_functions, wrapped_forward

ROTATION_NAME = "apply_rotary_pos_emb"


@functools.lru_cache(maxsize=2)  # all layers get the same cos and sin, or one pair for each of two kinds of layer
def rotation_matrices(cos: Tensor, sin: Tensor) -> Tensor:
    """Returns the 2 x 2 matrix of each token and frequency, [batch, tokens, 1, 2, 2, frequencies].

    `cos` and `sin` are [batch, tokens, 2 x frequencies]. The dimension of 1 is for the heads.
    """
    cos1, cos2 = cos.chunk(2, -1)
    sin1, sin2 = sin.chunk(2, -1)
    return torch.stack([cos1, sin2, -sin1, cos2], 2).unflatten(2, (1, 2, 2))


def rotate(states: Tensor, matrices: Tensor) -> Tensor:
    """Rotates queries or keys, [batch, heads, tokens, size].

    The two halves of a head, x1 and x2, become x1 * (a matrix's first row) + x2 * (its second row).
    """
    states = states.transpose(1, 2)
    rotated_size = 2 * matrices.shape[-1]
    x1, x2 = states[..., None, :rotated_size].chunk(2, -1)  # each [batch, tokens, heads, 1, frequencies]
    first_row, second_row = matrices.unbind(3)  # each [batch, tokens, 1, 2, frequencies]
    rotated = (x1 * first_row).addcmul_(x2, second_row).flatten(3)
    if rotated_size < states.shape[3]:  # the rest of each head passes through unchanged
        rotated = torch.cat([rotated, states[..., rotated_size:]], 3)
    return rotated.transpose(1, 2)


class Rotating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        matrices = rotation_matrices(cos, sin)
        ctx.save_for_backward(matrices)
        return rotate(query, matrices), rotate(key, matrices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query_gradient, key_gradient = gradients
        (matrices,) = ctx.saved_tensors
        transposed = matrices.transpose(3, 4)
        return rotate(query_gradient, transposed), rotate(key_gradient, transposed), None, None


def rotate_or(theirs: Forward, *inputs: Tensor, **options: object) -> Any:
    """Uses our rotation if the call has just a query, key, cos and sin of one dtype. Other calls go to `theirs`."""
    forms = [(part.ndim, part.dtype) if isinstance(part, Tensor) else None for part in inputs]
    # The query and the key have 4 dimensions, and cos and sin have 3.
    is_usual_call = not options and forms == [(dimensions, inputs[0].dtype) for dimensions in (4, 4, 3, 3)]
    if not is_usual_call:
        return theirs(*inputs, **options)
    return Rotating.apply(*inputs)


def rotates_alike(theirs: Forward) -> bool:
    """Whether the model's rotary function gives the same results as ours, on random inputs.

    Some models pair neighbouring dimensions instead, and some functions take other arguments.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in ((1, 4, 3, 8), (1, 2, 3, 8), (1, 3, 8), (1, 3, 8))]
    with contextlib.suppress(TypeError, ValueError, RuntimeError, IndexError):
        return torch.allclose(torch.cat(theirs(*inputs), 1), torch.cat(Rotating.apply(*inputs), 1), atol=1e-5)
    return False


@contextlib.contextmanager
def faster_rotation(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Makes these layers use our rotation inside the block, if the model's rotary function gives the same results.

    Other models in the process share the model's function, so it is replaced only while one of these layers runs.
    """
    names = model_functions(layers[0]) if layers else {}  # the globals of the layers' modeling file
    if ROTATION_NAME not in names or not rotates_alike(names[ROTATION_NAME]):
        yield
        return
    ours = {ROTATION_NAME: functools.partial(rotate_or, names[ROTATION_NAME])}

    def with_our_rotation(forward: Forward, *inputs: object, **options: object) -> Any:
        with replaced(names, **ours):
            return forward(*inputs, **options)

    with contextlib.ExitStack() as patches:
        for layer in layers:
            patches.enter_context(forward_replaced(layer, wrapped_forward(layer, with_our_rotation)))
        yield
