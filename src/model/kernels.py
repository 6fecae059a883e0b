"""A GPU's fast paths. Each is compared with the plain one at the start, and stays off if it fails or differs."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from src.errors import first_line, say
from src.libraries import forward_name
from src.model.attention import AttentionSpec
from src.model.packing import Row, Seen
from src.sequences import Example


def passes_check(name: str, check: Callable[[], bool]) -> bool:
    try:
        if check():
            return True
        reason = "its results differ"
    except Exception as error:
        reason = first_line(error)[:200]
    say(f"Going on without {name}: {reason}")
    return False


@torch.enable_grad()
def same_with_gradients(fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor]) -> bool:
    results = []
    for compute in (fast, plain):
        output = compute(*(leaves := [part.detach().requires_grad_() for part in inputs]))
        weights = torch.arange(output.numel(), device=output.device).view(output.shape).sin()
        results.append([output, *torch.autograd.grad((output * weights).sum(), leaves)])
    return all((a.float() - b.float()).norm() <= 0.03 * b.float().norm() for a, b in zip(*results, strict=True))


def random_states(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def flash_agrees(layers: Sequence[Seen], probe: list[Example], dtype: torch.dtype, device: torch.device) -> bool:
    """On each kind of layer that the model has, with a window that is short enough to matter."""
    rows = [Row(probe, device, flash) for flash in (True, False)]
    for spec, shapes in {(layer.spec.window, *layer.shapes): layer for layer in layers if layer.spec.is_plain}.values():
        sizes = [(1, heads, rows[0].ids.shape[1], size) for heads, size in shapes]
        inputs = [random_states(size, dtype, device, seed) for seed, size in enumerate(sizes)]
        short = AttentionSpec(shapes[0][1] ** -0.5, spec.window and 4)
        fast, plain = (functools.partial(row.attend, spec=short) for row in rows)
        if not same_with_gradients(fast, plain, inputs):
            return False
    return True


def fused_norm(norm: Any, offset: int, x: Tensor) -> Tensor:
    """RMSNorm in one kernel, which keeps no fp32 copy for the backward pass. Some models store the weight less 1."""
    epsilon = getattr(norm, "variance_epsilon", None) or norm.eps
    if offset:  # half precision would round the sum
        return F.rms_norm(x.float(), x.shape[-1:], 1 + norm.weight.float(), epsilon).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), epsilon)


@torch.no_grad()
def fuse_norms(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace each kind of RMSNorm for which that gives the same numbers."""

    def offset_of(norm: Any) -> int | None:
        probe, shape = copy.deepcopy(norm).float(), (1, 3, len(norm.weight))
        x = random_states(shape, torch.float32, norm.weight.device) + 1
        for offset in (0, 1):
            with contextlib.suppress(AttributeError, TypeError):  # it takes other inputs, or has no epsilon
                fused = functools.partial(fused_norm, probe, offset)
                if torch.allclose(fused(x), probe(x), atol=1e-5):
                    if not same_with_gradients(fused, probe, [x.to(dtype)]):
                        raise ValueError("their gradients differ")
                    return offset
        return None

    def fuse() -> bool:
        norms: list[Any] = [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]
        norms = [norm for norm in norms if isinstance(getattr(norm, "weight", None), Tensor) and norm.weight.ndim == 1]
        offsets = {kind: offset_of(norm) for kind, norm in {type(norm): norm for norm in norms}.items()}
        for norm in norms:
            if (offset := offsets[type(norm)]) is not None:
                setattr(norm, forward_name(norm), functools.partial(fused_norm, norm, offset))
        return True

    passes_check("fused norms", fuse)
