"""A GPU's fused kernels, and their checks.

The probe is a few short examples. A `Row` packs the examples side by side, and computes attention and the delta rule
over them. A row that is given no `Kernels` uses plain PyTorch.
"""

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from src.model.attention import AttentionSpec
from src.model.checks import check_with_gradients, random_states
from src.model.delta_rule import DeltaInputs
from src.model.row import AttentionLayer, DeltaLayer, Kernels, Row
from src.patches import Forward, replace_forward
from src.sequences import Example

SHORT_WINDOW = 4  # tokens, few enough that the window hides some of the probe's keys
NORM_TOLERANCE = 1e-5  # in fp32


def check_flash(
    layers: Sequence[AttentionLayer], probe: list[Example], dtype: torch.dtype, device: torch.device
) -> None:
    """Compares flash attention with the plain path, on each kind of attention layer that the model has."""
    fast, plain = Row(probe, device, Kernels(flash=True)), Row(probe, device)
    tokens = plain.ids.shape[1]
    kinds = {(layer.spec.window, layer.query, layer.key, layer.value) for layer in layers if layer.spec.is_plain}
    for window, query, key, value in kinds:
        shapes = [(1, heads.number, tokens, heads.size) for heads in (query, key, value)]
        inputs = [random_states(shape, dtype, device, seed) for seed, shape in enumerate(shapes)]
        spec = AttentionSpec(scale=query.size**-0.5, window=SHORT_WINDOW if window else None)
        check_with_gradients(
            functools.partial(fast.attend, spec=spec), functools.partial(plain.attend, spec=spec), inputs
        )


def check_fla(layer: DeltaLayer, probe: list[Example], dtype: torch.dtype, device: torch.device) -> None:
    """Compares flash-linear-attention with our own delta rule.

    The library's backward pass fails, or is wrong, with some versions of Triton.
    """
    fast, plain = Row(probe, device, Kernels(fla=True)), Row(probe, device)
    tokens = plain.ids.shape[1]
    # `layer.key` and `layer.value` are (heads, size). The query is shaped like the key.
    one_per_head = (layer.value.number,)
    shapes = [layer.key, layer.key, layer.value, one_per_head, one_per_head]
    query, key, value, decay, beta = (
        random_states((tokens, *shape), dtype, device, seed) for seed, shape in enumerate(shapes)
    )
    check_with_gradients(
        lambda *inputs: fast.delta_rule(DeltaInputs(*inputs)),
        lambda *inputs: plain.delta_rule(DeltaInputs(*inputs)),
        [query, key, value, F.logsigmoid(decay.float()), beta.sigmoid()],
    )


def epsilon_of(norm: Any) -> float:
    return getattr(norm, "variance_epsilon", None) or norm.eps


def plain_norm(norm: Any, x: Tensor) -> Tensor:
    """RMSNorm in one kernel, which keeps no fp32 copy for the backward pass."""
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), epsilon_of(norm))


def offset_norm(norm: Any, x: Tensor) -> Tensor:
    """RMSNorm that multiplies by 1 + weight. The sum 1 + weight is never formed: half precision would round it."""
    normed = F.rms_norm(x, x.shape[-1:], eps=epsilon_of(norm))
    return torch.addcmul(normed, normed, norm.weight.to(x.dtype))


def gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    return plain_norm(norm, x) * F.silu(gate)


def fused_form(norm: Any, dtype: torch.dtype) -> Forward | None:
    """Returns whichever of `plain_norm`, `offset_norm` and `gated_norm` gives this norm's results, or None.

    Each form is compared with an fp32 copy of the norm that has random weights. The matching form is then checked on
    inputs in `dtype`. Raises Mismatch if that check finds other outputs or gradients.
    """
    twin = copy.deepcopy(norm).float()
    shape = (3, len(norm.weight))
    twin.weight.copy_(random_states(shape[1:], torch.float32, norm.weight.device))
    # With a mean of 1, a norm that also subtracts the mean gives clearly other results.
    x, gate = (random_states(shape, torch.float32, norm.weight.device, seed) + 1 for seed in (1, 2))
    inputs = [x]
    forms: list[Forward] = [plain_norm, offset_norm]
    takes_gate = len(inspect.signature(twin.forward).parameters) > 1  # an optional gate counts too
    if takes_gate:
        inputs = [x, gate]
        forms = [gated_norm]
    for form in forms:
        try:
            is_same = torch.allclose(form(twin, *inputs), twin(*inputs), atol=NORM_TOLERANCE)
        except (AttributeError, TypeError, ValueError):  # the norm takes other inputs, or has no epsilon
            continue
        if is_same:
            check_with_gradients(functools.partial(form, twin), twin, [part.to(dtype) for part in inputs])
            return form
    return None


def is_rms_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None) if "RMSNorm" in type(module).__name__ else None
    return isinstance(weight, Tensor) and weight.ndim == 1


@torch.no_grad()
def fuse_norms(model: nn.Module, dtype: torch.dtype) -> None:
    """Replaces the forward of each RMSNorm for which `fused_form` finds an equivalent."""
    norms = list(filter(is_rms_norm, model.modules()))
    one_of_each_kind = {type(norm): norm for norm in norms}
    forms = {kind: fused_form(norm, dtype) for kind, norm in one_of_each_kind.items()}
    for norm in norms:
        form = forms[type(norm)]
        if form:
            replace_forward(norm, functools.partial(form, norm))
