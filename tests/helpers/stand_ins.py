"""A CPU that passes for a GPU: the flash attention and norm ops, CUDA graphs and the device's queries."""

import collections
import contextlib
import itertools
import types
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import common


def plain_attention(query, key, value, query_starts, key_starts, scale, window, causal=True, key_counts=None):
    """Over [tokens, heads, size], a segment at a time, with the causal mask ending at each one's last key."""
    outputs, log_sums, copies = [], [], query.shape[1] // key.shape[1]
    key_counts = key_starts.diff() if key_counts is None else key_counts
    bounds = itertools.pairwise(query_starts.tolist())
    for (start, end), first, count in zip(bounds, key_starts.tolist(), key_counts.tolist(), strict=False):
        assert count > 0
        keys, values = (part[first : first + count].float().repeat_interleave(copies, 1) for part in (key, value))
        scores = scale * torch.einsum("qhd,khd->hqk", query[start:end].float(), keys)
        if causal:
            distance = torch.arange(count)[start - end :, None] - torch.arange(count)
            scores = scores.where((distance >= 0) & (distance <= (count if window is None else window)), -1e9)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, 1)


class Waits(TorchDispatchMode):
    def __torch_dispatch__(self, op, _, inputs=(), options=None):
        if "local_scalar" in str(op):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return op(*inputs, **(options or {}))


class Graph(TorchDispatchMode):
    """As in CUDA: recording leaves no trace, and a replay repeats the ops on the same tensors, without the Python."""

    def __init__(self):
        super().__init__()
        self.ops, self.undo = [], []

    def __torch_dispatch__(self, op, _, inputs=(), options=None):
        assert "local_scalar" not in str(op), "a graph can't wait for the device"
        if op._schema.is_mutable:
            self.undo.append((inputs[0], inputs[0].clone()))
        self.ops.append((op, inputs, options or {}, output := op(*inputs, **(options or {}))))
        return output

    def replay(self):
        self.calls["replay"] += 1
        for op, inputs, options, output in self.ops:
            for old, new in zip(tree_leaves(output), tree_leaves(op(*inputs, **options)), strict=True):
                if isinstance(old, torch.Tensor) and not op.is_view and old is not new:
                    old.copy_(new)


@contextlib.contextmanager
def recording(graph, **_):
    with graph:
        yield
    for tensor, before in reversed(graph.undo):
        tensor.copy_(before)


@contextlib.contextmanager
def gpu(monkeypatch):
    state = types.SimpleNamespace(calls=collections.Counter(), free=80 * 2**30, count=1, gradient_scale=1)

    def forward(query, key, value, *options, scale=None, window_size_left=None, seqused_k=None, **_):
        query_starts, key_starts, longest_query, _longest_key, dropout, is_causal, _debugs = options
        assert not dropout and query_starts.diff().max() <= longest_query and query_starts[-1] == len(query)
        assert query_starts.dtype == key_starts.dtype == torch.int32 and len(query_starts) == len(key_starts)
        state.calls["forward"] += 1
        inputs = (query, key, value, query_starts, key_starts, scale, window_size_left, is_causal, seqused_k)
        return *plain_attention(*inputs), *(torch.zeros(1) for _ in range(3))

    def backward(
        gradient, query, key, value, _, __, query_starts, key_starts, *___, scale=None, window_size_left=None, **____
    ):
        state.calls["backward"] += 1
        # An op's kernel runs below autograd.
        with (
            torch.enable_grad(),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        ):
            leaves = [part.detach().requires_grad_() for part in (query, key, value)]
            output, _ = plain_attention(*leaves, query_starts, key_starts, scale, window_size_left)
            return torch.autograd.grad(output, leaves, gradient * state.gradient_scale)

    def norm(x, shape, weight, eps):
        scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        return (x * scale * (1 if weight is None else weight)).to(x.dtype), scale

    def norm_backward(gradient, x, shape, scale, weight, wanted):
        normed, scaled = x * scale, gradient.float() * (1 if weight is None else weight)
        of_x = scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return of_x.to(x.dtype), (gradient * normed).flatten(0, -2).sum(0).to(x.dtype) if wanted[1] else None

    def efficient_attention(query, key, value, mask, _, scale=None, **__):
        scores = scale * query.float() @ key.float().mT + mask
        return (scores.softmax(-1) @ value.float()).to(query.dtype), scores.logsumexp(-1), *torch.zeros(2)

    def fused_norm(x, shape, weight=None, eps=None):
        return torch.ops.aten._fused_rms_norm(x, shape, weight, eps)[0]

    monkeypatch.setattr(torch.nn.functional, "rms_norm", fused_norm)
    waits = contextlib.ExitStack()
    queries = {
        "get_device_capability": lambda _: (9, 0),
        "get_device_name": lambda _: "stand-in",
        "is_bf16_supported": lambda **_: True,
        "device_count": lambda: state.count,
        "mem_get_info": lambda _: (state.free, state.free),
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
        "set_sync_debug_mode": lambda mode: waits.enter_context(Waits()) if mode == "warn" else waits.close(),
        "CUDAGraph": Graph,
        "graph": recording,
        "current_stream": lambda: None,
    }
    for name, value in queries.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(Graph, "calls", state.calls, raising=False)
    monkeypatch.setattr(common, "is_gpu", lambda _: True)
    monkeypatch.setattr(common, "recording_stream", lambda: None)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention", efficient_attention, "CPU")
        library.impl("_fused_rms_norm", norm, "CPU")
        library.impl("_fused_rms_norm_backward", norm_backward, "CPU")
        yield state
