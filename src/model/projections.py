"""Linear layers that read the same input, computed together with their LoRAs.

Below a few thousand tokens a GPU waits for Python, so what counts here is the number of operators.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from src.model.adapters import Factor, active_factors, is_plain_lora
from src.patches import forward_replaced

Outputs = Callable[[Tensor], Sequence[Tensor]]  # from an input, [tokens, width], to each sibling's output


def base_layer(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def is_projection(layer: Any) -> bool:
    """A plain or an NF4 matrix, with a plain LoRA or none."""
    base = layer.base_layer if is_plain_lora(layer) else layer
    return type(base) in (nn.Linear, Conv1D) or type(base).__name__ == "Linear4bit"


def dense_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs]"""
    weight = base.weight
    if isinstance(base, Conv1D):
        weight = weight.T
    elif hasattr(weight, "quant_state"):
        import bitsandbytes

        weight = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
    return weight.to(dtype)


def find_siblings(layers: Sequence[nn.Module], run_pass: Callable[[], object]) -> list[list[nn.Module]]:
    """The layers' projections, in groups that one module gives the very same tensor during a pass."""
    inputs: dict[nn.Module, Tensor] = {}
    owners: dict[nn.Module, nn.Module] = {}

    def note_input(projection: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.setdefault(projection, arguments[0])

    def watch(owner: nn.Module) -> None:
        for child in owner.children():
            if is_projection(child):
                owners[child] = owner
                hooks.enter_context(child.register_forward_pre_hook(note_input))
            elif not hasattr(child, "base_layer"):
                watch(child)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            watch(layer)
        run_pass()

    groups = defaultdict(list)
    for projection, tensor in inputs.items():
        groups[owners[projection], id(tensor)].append(projection)
    return list(groups.values())


@contextlib.contextmanager
def computed_together(siblings: Sequence[nn.Module], compute: Outputs) -> Iterator[None]:
    """The first sibling to get an input computes the outputs of all, and the others pick theirs up."""
    waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by sibling: the input, and its output

    def forward(place: int, x: Tensor) -> Tensor:
        if place not in waiting or waiting[place][0] is not x:
            for other, output in enumerate(compute(x.flatten(0, -2))):
                waiting[other] = (x, output)
        _, output = waiting.pop(place)
        return output.view(*x.shape[:-1], output.shape[1])

    with contextlib.ExitStack() as patches:
        for place, sibling in enumerate(siblings):
            patches.enter_context(forward_replaced(sibling, functools.partial(forward, place)))
        yield


class StackedLoras:
    """Copies, in the compute type, of the LoRAs that are now active on some siblings.

    All A's are stacked, each times its scale, so that one product gives every low-rank state. A sibling's B's lie side
    by side: B1 A1 + B2 A2 = [B1 B2] [A1; A2].
    """

    def __init__(self, siblings: Sequence[nn.Module], dtype: torch.dtype) -> None:
        by_sibling = [active_factors(sibling) for sibling in siblings]
        self.factors: list[Factor] = [factor for own in by_sibling for factor in own]
        self.owners = [place for place, own in enumerate(by_sibling) for _ in own]  # of each factor
        self.adapted = sorted(set(self.owners))  # the siblings that have a LoRA
        self.ranks = [len(factor.lora_a) for factor in self.factors]
        self.joint_ranks = [sum(len(factor.lora_a) for factor in by_sibling[place]) for place in self.adapted]

        self.lora_a = torch.empty(0)  # [all ranks, inputs]
        self.scales = torch.empty(0)  # [all ranks, 1]
        self.lora_bs: list[Tensor] = []  # for each adapted sibling, [outputs, its ranks]
        self.copies_of_a: list[Tensor] = []  # for each factor, its part of those
        self.copies_of_b: list[Tensor] = []
        if self.factors:
            self.allocate(by_sibling, dtype)

    @torch.no_grad()
    def allocate(self, by_sibling: list[list[Factor]], dtype: torch.dtype) -> None:
        self.lora_a = torch.cat([factor.lora_a for factor in self.factors]).to(dtype)
        self.copies_of_a = list(self.lora_a.split(self.ranks))
        scales = [factor.scale for factor in self.factors for _ in factor.lora_a]
        self.scales = torch.tensor(scales, dtype=torch.float32, device=self.lora_a.device)[:, None]
        for own in filter(None, by_sibling):
            lora_b = torch.cat([factor.lora_b for factor in own], 1).to(dtype)
            self.lora_bs.append(lora_b)
            self.copies_of_b += lora_b.split([len(factor.lora_a) for factor in own], 1)


@torch.no_grad()
def refresh_copies(stacks: Sequence[StackedLoras]) -> None:
    """A whole model's, in three operators."""
    factors = [factor for stack in stacks for factor in stack.factors]
    if not factors:
        return
    scaled = torch._foreach_mul([factor.lora_a for factor in factors], [factor.scale for factor in factors])
    torch._foreach_copy_([copy for stack in stacks for copy in stack.copies_of_a], scaled)
    torch._foreach_copy_([copy for stack in stacks for copy in stack.copies_of_b], [each.lora_b for each in factors])


def project(x: Tensor, bases: Sequence[nn.Module], loras: StackedLoras) -> tuple[list[Tensor], Tensor | None]:
    """Each sibling's output, and the low-rank states.

    The base products stay apart: on slices of one output, what follows would take the slow, strided kernels.
    """
    outputs = [base.forward(x) for base in bases]
    if not loras.factors:
        return outputs, None
    low_rank = x @ loras.lora_a.T
    for place, states, lora_b in zip(loras.adapted, low_rank.split(loras.joint_ranks, 1), loras.lora_bs, strict=True):
        outputs[place].addmm_(states, lora_b.T)
    return outputs, low_rank


class Projecting(torch.autograd.Function):
    """`project`, whose input gradient adds up in one tensor, and whose LoRA gradients go to the fp32 weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bases: Sequence[nn.Module], loras: StackedLoras, *_: Tensor) -> tuple[Tensor, ...]:
        """The further arguments are the A's, and then the B's, of `loras`."""
        outputs, low_rank = project(x, bases, loras)
        ctx.bases = bases
        ctx.loras = loras
        ctx.save_for_backward(x, low_rank)
        return tuple(output.detach() for output in outputs)  # a view could not be changed in place later

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank = ctx.saved_tensors
        loras: StackedLoras = ctx.loras
        parts = [gradients[place] @ lora_b for place, lora_b in zip(loras.adapted, loras.lora_bs, strict=True)]
        low_rank_gradient = torch.cat(parts, 1) if len(parts) > 1 else parts[0]

        x_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = low_rank_gradient @ loras.lora_a
            for gradient, base in zip(gradients, ctx.bases, strict=True):
                x_gradient.addmm_(gradient, dense_weight(base, x.dtype))

        a_gradients = (low_rank_gradient.T @ x * loras.scales).split(loras.ranks)
        b_gradients = [
            gradients[place].T @ states if factor.lora_b.requires_grad else None
            for factor, place, states in zip(loras.factors, loras.owners, low_rank.split(loras.ranks, 1), strict=True)
        ]
        return x_gradient, None, None, *a_gradients, *b_gradients


class JoinedLoras:
    """Computes siblings that have LoRAs, with whichever adapters `select` last found active."""

    def __init__(self, siblings: Sequence[nn.Module], dtype: torch.dtype) -> None:
        self.siblings = siblings
        self.bases = [base_layer(sibling) for sibling in siblings]
        self.dtype = dtype
        self.by_adapters: dict[tuple[str, ...], StackedLoras] = {}
        self.loras = StackedLoras([], dtype)

    def select(self, adapters: tuple[str, ...]) -> StackedLoras:
        if adapters not in self.by_adapters:
            self.by_adapters[adapters] = StackedLoras(self.siblings, self.dtype)
        self.loras = self.by_adapters[adapters]
        return self.loras

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        factors = self.loras.factors
        if not factors or not torch.is_grad_enabled():
            return project(x, self.bases, self.loras)[0]
        weights = [factor.lora_a for factor in factors] + [factor.lora_b for factor in factors]
        return Projecting.apply(x, self.bases, self.loras, *weights)
