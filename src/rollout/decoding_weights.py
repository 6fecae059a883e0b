"""Weights as decoding wants them: what each of its steps would repeat is done once."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from src.devices import free_memory
from src.model.adapters import active_factors
from src.model.network import Network
from src.model.projections import Outputs, base_layer, computed_together, dense_weight, is_projection
from src.patches import has_bf16_instructions, prepacked_linear

COPY_SHARE = 0.25  # of free memory, that a second copy of the weights may take
USUAL_ROWS = 32


def linear_function(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    is_native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bf16_instructions())
    if weight.is_cpu and is_native and torch.backends.mkldnn.is_available():
        return prepacked_linear(weight, bias, USUAL_ROWS)
    return functools.partial(F.linear, weight=weight, bias=bias)


def one_matrix(siblings: Sequence[nn.Module], dtype: torch.dtype) -> Outputs:
    """One product gives the siblings' outputs and their LoRAs' low-rank states, and a second adds those.

    Only fp32 weights are merged. Half precision would round a young adapter away, and sample from another policy.
    """
    weights, biases, lora_as, lora_bs = [], [], [], []
    for sibling in siblings:
        base = base_layer(sibling)
        weight = dense_weight(base, dtype)
        lora_b = weight.new_zeros(len(weight), 0)
        for factor in active_factors(sibling):
            if dtype == torch.float32:
                weight = weight.addmm(factor.lora_b, factor.lora_a, alpha=factor.scale)
            else:
                lora_as.append((factor.scale * factor.lora_a).to(dtype))
                lora_b = torch.cat([lora_b, factor.lora_b.to(dtype)], 1)
        weights.append(weight)
        biases.append(base.bias)
        lora_bs.append(lora_b)

    widths = [len(weight) for weight in weights]
    all_ranks = sum(map(len, lora_as))
    bias = None
    if any(own is not None for own in biases):
        filled = [
            weight.new_zeros(len(weight)) if own is None else own for weight, own in zip(weights, biases, strict=True)
        ]
        bias = F.pad(torch.cat(filled), (0, all_ranks)).to(dtype)
    rows = weights + lora_as
    linear = linear_function(torch.cat(rows) if len(rows) > 1 else rows[0].contiguous(), bias)
    all_lora_b = torch.block_diag(*lora_bs).T if all_ranks else None

    def compute(x: Tensor) -> Sequence[Tensor]:
        outputs, low_rank = linear(x.to(dtype)).split([sum(widths), all_ranks], 1)
        if all_lora_b is not None:
            outputs = torch.addmm(outputs, low_rank, all_lora_b)
        return outputs.split(widths, 1)

    return compute


@contextlib.contextmanager
def unsharded(network: Network) -> Iterator[None]:
    """Processes decode for different numbers of steps, so each holds the layers whole for that time."""
    layers = network.layers if network.sharded else []
    for layer in layers:
        layer.set_reshard_after_forward(False)
        layer.unshard()
    yield
    for layer in layers:
        layer.set_reshard_after_forward(True)
        layer.reshard()


def weight_count(layer: nn.Module) -> int:
    base = base_layer(layer)
    return base.in_features * base.out_features if isinstance(base, nn.Linear) else base.weight.numel()


@contextlib.contextmanager
def weights_for_decoding(network: Network) -> Iterator[None]:
    """Where memory allows."""
    groups = list(network.siblings)
    head = network.model.get_output_embeddings()
    if is_projection(head):
        groups.append([head])
    copy_bytes = sum(weight_count(layer) for siblings in groups for layer in siblings) * network.dtype.itemsize
    with contextlib.ExitStack() as patches:
        if copy_bytes < COPY_SHARE * free_memory(network.device):
            for siblings in groups:
                patches.enter_context(computed_together(siblings, one_matrix(siblings, network.dtype), waiting={}))
        yield
