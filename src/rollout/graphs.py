"""Replaying a decoding step as a CUDA graph: launching its kernels one by one takes longer than running them."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from src.errors import say


def try_without_waiting(work: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Returns `work()`, and whether it ran without waiting for the GPU. Only such work can become a CUDA graph."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, not any("called a synchronizing" in str(warning.message) for warning in caught)


@functools.cache
def recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # one for all graphs, since cuBLAS keeps a workspace for each stream


def record_graph(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Captures `work` as a CUDA graph without running it. Also returns the tensor that each replay writes to."""
    graph = torch.cuda.CUDAGraph()
    # If recording fails, torch.cuda.graph doesn't restore the current stream. The outer context does.
    # With "thread_local", another thread's CUDA calls during the recording are not errors.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, stream=recording_stream(), capture_error_mode="thread_local"),
    ):
        return graph, work()


class GraphRunner:
    """Runs a step whose inputs are arrays on the host: eagerly the first time, and from then on as a graph."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.graph: torch.cuda.CUDAGraph | None = None
        self.input = torch.empty(0)  # the graph reads here
        self.output = torch.empty(0)  # and writes here

    def forget(self) -> None:
        """Drops the graph. Call this when the step's shapes or tensors have changed."""
        self.graph = None
        self.output = torch.empty(0)

    def run(self, step: Callable[..., Tensor], inputs: tuple, device: torch.device) -> Tensor:
        """Returns `step(inputs)`, with each array as a tensor on the device. The next replay may overwrite the result.

        The arrays must be int64 or float64: they are all viewed as int64, and sent to the device in one transfer.
        """
        arrays, structure = tree_flatten(inputs)
        packed = torch.from_numpy(np.concatenate([array.ravel().view(np.int64) for array in arrays]))
        if self.graph:
            self.input.copy_(packed, non_blocking=True)
            self.graph.replay()
            return self.output

        def unpack_and_step() -> Tensor:
            parts = self.input.split([array.size for array in arrays])
            tensors = [
                part.view(torch.from_numpy(array).dtype).view(array.shape)
                for part, array in zip(parts, arrays, strict=True)
            ]
            return step(tree_unflatten(tensors, structure))

        self.input = packed.to(device, non_blocking=True)
        if not self.enabled:
            return unpack_and_step()
        output, can_be_recorded = try_without_waiting(unpack_and_step)
        self.enabled = can_be_recorded
        if self.enabled:
            self.graph, self.output = record_graph(unpack_and_step)
        else:
            say("Going on without CUDA graphs, which is slower: a step waits for the GPU, as MoE layers often do.")
        return output
