"""Attention over given queries and keys, by the fastest way that a device and a layer allow."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import repeat_kv

from src.patches import masked_attention

AMPERE = (8, 0)  # the first GPUs with flash attention
FLASH_SIZE_MULTIPLE = 8  # of a head's size
FLASH_LARGEST_SIZE = 256
QUERY_BLOCK = 256  # tokens
MOST_KEPT_KEYS = 1024  # a block that sees more keys has its attention recomputed in the backward pass


class AttentionSpec(NamedTuple):
    """How a layer attends."""

    scale: float
    window: int | None = None
    cap: float | None = None  # a soft limit on the scores
    sinks: Tensor | None = None  # for each head, the score of attending to nothing

    @property
    def is_plain(self) -> bool:
        """Whether there is neither a cap nor sinks, so that the fused kernels apply."""
        return not self.cap and self.sinks is None


def has_flash_attention(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    fits = size == value.shape[-1] and size % FLASH_SIZE_MULTIPLE == 0 and size <= FLASH_LARGEST_SIZE
    return fits and query.dtype != torch.float32 and can_run_flash(query.device)


@functools.cache
def can_run_flash(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= AMPERE


def attend_segment(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Causal attention within one sequence, over [tokens, heads, size].

    There may be fewer queries than keys. The queries then have the last positions, and the earlier keys are the prefix.
    """
    count = len(query)
    prefix = len(key) - count
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    is_fused_kernel_slow = query.is_cpu and query.dtype == torch.bfloat16
    has_long_prefix = prefix > count
    exceeds_window = spec.window and prefix + count > spec.window
    if not spec.is_plain or is_fused_kernel_slow:
        output = blockwise_attention(query, key, value, spec)
    elif has_long_prefix or exceeds_window:
        output = attention(query, key, value, segment_mask(count, prefix, spec.window, key.dtype, key.device), spec)
    else:
        # Zero queries are added for the prefix, so that plain causal attention applies. With a short prefix, this
        # padding is cheaper than a mask, since a mask keeps the kernel from skipping blocks.
        output = attention(F.pad(query, (0, 0, prefix, 0)), key, value, mask=None, spec=spec)[:, :, prefix:]
    return output.squeeze(0).transpose(0, 1)


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Computes causal attention for one block of queries at a time, against the keys up to the block's end."""

    def attend(block: Tensor, end: int) -> Tensor:
        mask = segment_mask(block.shape[2], end - block.shape[2], spec.window, key.dtype, key.device)
        return explicit_attention(block, key[:, :, :end], value[:, :, :end], mask, spec, in_fp32=not spec.is_plain)

    if spec.is_plain:
        # Without a cap or sinks, the scores stay in bf16. Some models' keys share a large bias, which makes the scores
        # too large for bf16 to tell apart. Subtracting the first key removes the bias. All of a query's scores shift
        # alike, so the softmax stays the same.
        key = key - key[:, :, :1].detach()
    outputs = []
    end = key.shape[2] - query.shape[2]
    for block in query.split(QUERY_BLOCK, 2):
        end += block.shape[2]
        if end > MOST_KEPT_KEYS and torch.is_grad_enabled():
            outputs.append(checkpoint(attend, block, end, use_reentrant=False))
        else:
            outputs.append(attend(block, end))
    return torch.cat(outputs, 2)


def segment_mask(count: int, prefix: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the additive causal mask for `count` queries that follow `prefix` keys, [count, prefix + count].

    Every layer builds the mask anew, so this avoids the table of distances that `causal_mask` takes.
    """
    hidden = torch.full((count, prefix + count), -math.inf, dtype=dtype, device=device)
    if window:
        return hidden.triu(prefix + 1) + hidden.tril(prefix - window)
    return hidden.triu_(prefix + 1)


def additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(is_visible, 0.0, -math.inf).to(dtype)


def causal_mask(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """What to add to the attention scores, given how far each key lies before its query."""
    is_visible = distance >= 0
    if window:
        is_visible = is_visible & (distance < window)
    return additive_mask(is_visible, dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Computes attention over [batch, heads, tokens, size]. Without a mask it is causal.

    A soft cap and sinks need a mask.
    """
    if not spec.is_plain:
        assert mask is not None
        return explicit_attention(query, key, value, mask, spec)
    if not query.is_cpu:  # key heads are repeated, since only a GPU's slowest kernel takes grouped heads with a mask
        key, value = (repeat_kv(states, query.shape[1] // states.shape[1]) for states in (key, value))
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=grouped
    )


def masked_scores(query: Tensor, key: Tensor, mask: Tensor, spec: AttentionSpec, in_fp32: bool = True) -> Tensor:
    """Returns the scaled attention scores plus the mask, [batch, heads, queries, keys].

    By default the scores are in fp32, as in the fused kernels. Some models' scores are in the thousands, where half
    precision loses a difference of 1.
    """
    if in_fp32:
        query = query.float()
        key = key.float()
    with torch.autocast("cuda" if key.is_cuda else "cpu", enabled=False):
        # The query heads that share a key head are joined into one longer sequence.
        grouped = query.reshape(*key.shape[:2], -1, key.shape[3])  # [batch, key heads, joined queries, size]
        scores = (grouped @ key.mT).view(*query.shape[:3], -1)
    if spec.cap:
        return torch.tanh(scores * (spec.scale / spec.cap)) * spec.cap + mask
    return mask.add(scores, alpha=spec.scale)


def weighted_values(weights: Tensor, value: Tensor) -> Tensor:
    """Computes `weights @ value`, [batch, heads, queries, size], where several query heads may share a value head."""
    grouped = weights.to(value.dtype).reshape(*value.shape[:2], -1, value.shape[2])
    return (grouped @ value).view(*weights.shape[:3], -1)


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, spec: AttentionSpec, in_fp32: bool = True
) -> Tensor:
    """Computes attention as two matrix products and a softmax, without a fused kernel."""
    scores = masked_scores(query, key, mask, spec, in_fp32)
    if spec.sinks is None:
        return weighted_values(scores.softmax(-1), value)
    sinks = spec.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    return weighted_values(torch.cat([scores, sinks], -1).softmax(-1)[..., :-1], value)


def attention_with_log_sum(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, spec: AttentionSpec, *, may_fuse: bool
) -> tuple[Tensor, Tensor]:
    """Returns the attention's output, and the log-sum-exp of each query's scores. Sinks are ignored.

    With the log-sum-exp, results over different keys can be merged. `may_fuse` allows the fused kernels behind
    `scaled_dot_product_attention`, where those kernels suit the layer.
    """
    size = key.shape[3]
    if may_fuse and not spec.cap and size == value.shape[3] and size % FLASH_SIZE_MULTIPLE == 0:
        return masked_attention(query, key, value, mask, spec.scale)
    scores = masked_scores(query, key, mask, spec)
    return weighted_values(scores.softmax(-1), value), scores.logsumexp(-1)
