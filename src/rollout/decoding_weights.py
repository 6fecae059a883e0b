"""Weights prepared for decoding, so that work which every step would repeat is done once."""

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

COPY_SHARE = 0.25  # the share of free memory that a second copy of the weights may take
USUAL_ROWS = 32  # the batch size that a CPU's packed weights are laid out for


def linear_function(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Returns a function for this linear layer. The weight is packed once on a CPU that supports its dtype."""
    is_native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bf16_instructions())
    if weight.is_cpu and is_native and torch.backends.mkldnn.is_available():
        return prepacked_linear(weight, bias, USUAL_ROWS)
    return functools.partial(F.linear, weight=weight, bias=bias)


def one_matrix(siblings: Sequence[nn.Module], dtype: torch.dtype) -> Outputs:
    """Returns a function that computes the outputs of all siblings, the layers that share an input, from one matrix.

    In fp32 the LoRAs are merged into that matrix. In half precision, merging would round a small update away and so
    change the policy. The LoRAs' A matrices then become further rows of the matrix, and a second product applies the
    B matrices.
    """
    weights, biases, lora_as, lora_bs = [], [], [], []
    for sibling in siblings:
        base = base_layer(sibling)
        weight = dense_weight(base, dtype)
        lora_b = weight.new_zeros(len(weight), 0)  # [outputs, rank of the unmerged LoRAs]
        for factor in active_factors(sibling):
            if dtype == torch.float32:
                weight = weight.addmm(factor.lora_b, factor.lora_a, alpha=factor.scale)
            else:
                lora_as.append(factor.lora_a.to(dtype))
                lora_b = torch.cat([lora_b, (factor.scale * factor.lora_b).to(dtype)], 1)
        weights.append(weight)
        biases.append(base.bias)
        lora_bs.append(lora_b)

    widths = [len(weight) for weight in weights]
    all_ranks = sum(map(len, lora_as))
    bias = None
    if any(layer_bias is not None for layer_bias in biases):
        filled = []
        for weight, layer_bias in zip(weights, biases, strict=True):
            filled.append(weight.new_zeros(len(weight)) if layer_bias is None else layer_bias)
        bias = F.pad(torch.cat(filled), (0, all_ranks)).to(dtype)
    rows = weights + lora_as  # stacked, [sum(widths) + all_ranks, inputs]
    linear = linear_function(torch.cat(rows) if len(rows) > 1 else rows[0].contiguous(), bias)
    # Block-diagonal, [all_ranks, sum(widths)], so that each sibling's low-rank states reach only its own outputs.
    all_lora_b = torch.block_diag(*lora_bs).T if all_ranks else None

    def compute(x: Tensor) -> Sequence[Tensor]:
        outputs, low_rank = linear(x.to(dtype)).split([sum(widths), all_ranks], 1)
        if all_lora_b is not None:
            outputs = torch.addmm(outputs, low_rank, all_lora_b)
        return outputs.split(widths, 1)

    return compute


@contextlib.contextmanager
def unsharded(network: Network) -> Iterator[None]:
    """Gathers a sharded network's layers for the whole block.

    FSDP would gather the layers in each pass. All processes would have to join every pass, but the processes decode
    for different numbers of steps.
    """
    layers = network.layers if network.sharded else []
    for layer in layers:
        layer.set_reshard_after_forward(False)
        layer.unshard()
    yield
    for layer in layers:
        layer.set_reshard_after_forward(True)
        layer.reshard()


def weight_count(layer: nn.Module) -> int:
    """Counts the entries of a layer's matrix. An NF4 layer is an nn.Linear whose packed weight has a lower `numel`."""
    base = base_layer(layer)
    return base.in_features * base.out_features if isinstance(base, nn.Linear) else base.weight.numel()


@contextlib.contextmanager
def weights_for_decoding(network: Network) -> Iterator[None]:
    """Inside the block, computes each group of layers that share an input, and the head, with `one_matrix`.

    The matrices are a second copy of the weights. If memory is too short for the copy, the layers stay as they are.
    """
    groups = list(network.siblings)
    head = network.model.get_output_embeddings()
    if is_projection(head):
        groups.append([head])
    copy_bytes = sum(weight_count(layer) for siblings in groups for layer in siblings) * network.dtype.itemsize
    with contextlib.ExitStack() as patches:
        if copy_bytes < COPY_SHARE * free_memory(network.device):
            for siblings in groups:
                # The first sibling to be called computes all outputs, and leaves the other siblings' in `waiting`.
                patches.enter_context(computed_together(siblings, one_matrix(siblings, network.dtype), waiting={}))
        yield
