"""Rotary position embeddings for queries and keys together, in a third of transformers' operators."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from src.libraries import replaced
from src.patches import Forward, forward_replaced, model_functions, wrapped_forward

ROTATION_NAME = "apply_rotary_pos_emb"


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    """Applies the rotary embedding to queries and keys, [batch, heads, tokens, size].

    `cos` and `sin` are [batch, tokens, rotated size]. With x1 and x2 as the halves of a head's rotated part:

        direction  1 gives (x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)
        direction -1 gives (x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1), the transpose, for the backward pass
    """
    both = torch.cat([query.transpose(1, 2), key.transpose(1, 2)], 2)  # [batch, tokens, heads, size]
    rotated_size = cos.shape[2]
    half = rotated_size // 2
    if rotated_size < both.shape[3]:  # the rest of each head passes through unchanged
        cos = F.pad(cos, (0, both.shape[3] - rotated_size), value=1.0)
    first_sin, second_sin = sin[:, :, None].chunk(2, 3)
    if direction == -1:
        first_sin, second_sin = second_sin, first_sin

    result = both * cos[:, :, None]
    result[..., :half].addcmul_(both[..., half:rotated_size], first_sin, value=-direction)
    result[..., half:rotated_size].addcmul_(both[..., :half], second_sin, value=direction)
    query, key = result.transpose(1, 2).split([query.shape[1], key.shape[1]], 1)
    return query, key


class Rotating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return rotate(query, key, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query_gradient, key_gradient = gradients
        cos, sin = ctx.saved_tensors
        return *rotate(query_gradient, key_gradient, cos, sin, -1), None, None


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
def joint_rotation(layers: Sequence[nn.Module]) -> Iterator[None]:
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
