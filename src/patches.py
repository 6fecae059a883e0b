"""Every place where the kit reaches into a library, for want of a supported hook that is as fast.

tests/test_patches.py fails when a library changes what one of them relies on. `replaced(mapping, **values)` sets those
values for the time of a `with` block.
"""

import contextlib
import functools
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import transformers_weight_conversion
from torch import Tensor, nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from src.libraries import replaced

Patch = contextlib.AbstractContextManager[Any]
Forward = Callable[..., Any]

# ---- transformers and accelerate


def forward_name(module: nn.Module) -> str:
    """Returns the attribute that holds the module's own forward. On several GPUs, accelerate has wrapped `forward`."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def replace_forward(module: nn.Module, forward: Forward) -> None:
    """Replaces a module's forward for good. A hook could change its inputs and outputs, but not spare it its work."""
    setattr(module, forward_name(module), forward)


def forward_replaced(module: nn.Module, forward: Forward) -> Patch:
    return replaced(vars(module), **{forward_name(module): forward})


def wrapped_forward(module: nn.Module, wrapper: Forward) -> Forward:
    """Returns a forward that calls `wrapper` with the module's present forward, and then its arguments."""
    return functools.partial(wrapper, getattr(module, forward_name(module)))


def model_functions(layer: nn.Module) -> dict[str, Any]:
    """Returns the globals of the file that defines a layer, in which the functions that it calls can be swapped.

    The supported way to swap them in transformers takes only kernels from the Hub.
    """
    return vars(sys.modules[type(layer).__module__])


def nf4_quantizer_replaced(quantizer: type) -> Patch:
    """Swaps in our NF4 quantizer for the time of a `with` block.

    `register_quantizer` refuses a name that is taken, and under another name PEFT would not know the layers.
    """
    return replaced(AUTO_QUANTIZER_MAPPING, bitsandbytes_4bit=quantizer)


# ---- PEFT


@contextlib.contextmanager
def loras_hidden(model: nn.Module) -> Iterator[None]:
    """Puts each LoRA layer's base layer in its place, for the time of a `with` block."""
    children = [(owner, name, child) for owner in model.modules() for name, child in owner.named_children()]
    with contextlib.ExitStack() as stack:
        for owner, name, child in children:
            if isinstance(child, BaseTunerLayer):
                setattr(owner, name, child.get_base_layer())
                stack.callback(setattr, owner, name, child)
        yield


@contextlib.contextmanager
def adding_an_adapter() -> Iterator[None]:
    """Patches PEFT for the time of a `with` block in which a model gets a further adapter."""
    convert_config = transformers_weight_conversion._convert_peft_config_moe

    def convert_for_bare_model(config: Any, model: Any) -> None:
        """Converts the config with the LoRAs hidden, or PEFT mistakes a layer with a LoRA for fused experts."""
        with loras_hidden(model):
            convert_config(config, model)

    def is_in_use() -> bool:
        """Whether bitsandbytes is imported already. If not, no layer uses it, and PEFT can skip the slow import."""
        return bool(sys.modules.get("bitsandbytes"))

    with (
        replaced(vars(peft.tuners.lora.model), is_bnb_available=is_in_use, is_bnb_4bit_available=is_in_use),
        replaced(vars(transformers_weight_conversion), _convert_peft_config_moe=convert_for_bare_model),
    ):
        yield


def set_active_adapters(layer: Any, names: Sequence[str]) -> None:
    """Activates adapters in one layer. PEFT's `set_adapter` would also unfreeze these, and freeze all others."""
    layer._active_adapter = list(names)


def saved_copies(wrapper: Any) -> set[str]:
    """Returns the names of the adapters that hold their own copy of a layer, in PEFT's `modules_to_save` wrapper."""
    return wrapper._adapters


# ---- bitsandbytes


def import_bitsandbytes() -> None:
    """Imports bitsandbytes without its request to the Hub for a kernel, which stalls a host without network."""

    def refuse(*_: object, **__: object) -> None:
        raise ImportError

    if "bitsandbytes" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # or it warns that the kernel failed to load
        with replaced(vars(importlib.import_module("kernels")), get_kernel=refuse):
            importlib.import_module("bitsandbytes")


def keep_nf4_layout(model: nn.Module) -> None:
    """Keeps a pass without gradients from repacking the weights on some CPUs, which makes later gradients wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            setattr(module, "support_avx512bf16_for_cpu", False)  # noqa: B010


# ---- torch


class Segments(NamedTuple):
    """Stretches of queries, each of which attends to one stretch of keys. The tensors are int32."""

    query_starts: Tensor  # [segments + 1]
    key_starts: Tensor  # [segments + 1]
    longest_query: int
    longest_key: int
    key_counts: Tensor | None = None  # [segments]. By default a segment's keys reach to the next one's start


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    *,
    causal: bool = True,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends over [tokens, heads, size]. Returns the output and the scores' log-sum-exp, [heads, tokens].

    This is the kernel behind `varlen_attn`, which takes neither a scale nor a window in torch 2.9. Its causal mask is
    aligned bottom right: a segment's last query sees all its keys, and each earlier query one fewer. With a `window`,
    a query sees only that many keys, its own included.
    """
    output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        segments.query_starts.to(key.device),
        segments.key_starts.to(key.device),
        segments.longest_query,
        segments.longest_key,
        dropout_p=0.0,
        is_causal=causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
        seqused_k=segments.key_counts,
    )
    return output, log_sum


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Calls the kernels behind `scaled_dot_product_attention`, to get the scores' log-sum-exp beside the output.

    The states are [batch, heads, tokens, size], and `mask` is added to the scores.
    """
    if query.is_cpu:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return attend(query, key, value, attn_mask=mask, scale=scale)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    bias = mask.expand(*query.shape[:3], -1)
    output, log_sum, *_ = attend(query, key, value, bias, compute_log_sumexp=True, scale=scale)
    return output, log_sum[:, :, : query.shape[2]]  # which the kernel pads


def has_bf16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def prepacked_linear(weight: Tensor, bias: Tensor | None, usual_rows: int) -> Callable[[Tensor], Tensor]:
    """Returns a linear function whose weight is rearranged only once.

    A CPU's product rearranges the weight in every call, which is up to half the time for a few rows. `usual_rows` is
    the number of input rows that the arrangement is tuned for.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")  # no fused activation
