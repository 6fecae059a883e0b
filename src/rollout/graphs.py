"""Replaying a decoding step as a CUDA graph: launching its kernels one by one takes longer than running them."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def try_without_waiting(work: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Run `work`, and tell whether it never waited for the GPU. Only such work can become a CUDA graph."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, not any("called a synchronizing" in str(warning.message) for warning in caught)


@functools.cache
def recording_stream() -> Any:
    return torch.cuda.Stream()  # one for all graphs, since cuBLAS keeps a workspace for each stream


def record_graph(work: Callable[[], Tensor]) -> tuple[Any, Tensor]:
    """A CUDA graph of `work`, which doesn't run, and the tensor into which each replay writes its result."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.stream(torch.cuda.current_stream()),  # to which a failed recording would not return
        torch.cuda.graph(graph, stream=recording_stream(), capture_error_mode="thread_local"),
    ):
        return graph, work()


class GraphRunner:
    """Runs a step from tokens to hidden states: the first time as it is, and from then on as a graph."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.graph: Any = None
        self.tokens = torch.empty(0)  # the graph reads its input here
        self.hidden = torch.empty(0)  # and writes its output here

    @property
    def is_recorded(self) -> bool:
        return self.graph is not None

    def forget(self) -> None:
        """For when the step's shapes or tensors have changed."""
        self.graph = None

    def run(self, step: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        if self.is_recorded:
            self.tokens.copy_(tokens)
            self.graph.replay()
            return self.hidden
        if not self.enabled:
            return step(tokens)

        self.tokens = tokens.clone()
        hidden, self.enabled = try_without_waiting(lambda: step(self.tokens))
        if not self.enabled:
            return hidden
        self.graph, self.hidden = record_graph(lambda: step(self.tokens))
        return self.hidden.copy_(hidden)
