"""Siblings, the linear layers that read the same input (such as q, k and v), computed together with their LoRAs.

Below a few thousand tokens a GPU waits for Python, so what counts here is the number of operators. A sibling's place is
its index among the siblings.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from src.model.adapters import factor_of, is_plain_lora
from src.patches import Patch, forward_replaced

Outputs = Callable[[Tensor], Sequence[Tensor]]  # from an input, [tokens, width], to each sibling's output
Waiting = dict[int, tuple[Tensor, Tensor]]  # a sibling's place -> (the input, the output that is not yet fetched)


def base_layer(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def is_projection(layer: Any) -> bool:
    """Whether the layer is a linear one, unquantized or NF4, with a plain LoRA or none."""
    base = layer.base_layer if is_plain_lora(layer) else layer
    return type(base) in (nn.Linear, Conv1D) or type(base).__name__ == "Linear4bit"


def dense_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """Returns a layer's weight as a dense matrix, [outputs, inputs], dequantized if it is NF4."""
    weight = base.weight
    if isinstance(base, Conv1D):
        weight = weight.T
    elif hasattr(weight, "quant_state"):
        import bitsandbytes

        weight = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
    return weight.to(dtype)


def find_siblings(layers: Sequence[nn.Module], run_pass: Callable[[], object]) -> list[list[nn.Module]]:
    """Runs a pass, and returns the groups of siblings: projections of one module that get the very same tensor."""
    inputs: dict[nn.Module, Tensor] = {}
    owners: dict[nn.Module, nn.Module] = {}

    def note_input(projection: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.setdefault(projection, arguments[0])

    def watch(owner: nn.Module) -> None:
        """Hooks every projection below `owner`, except inside PEFT layers that aren't plain LoRAs, such as DoRAs."""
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
def computed_together(siblings: Sequence[nn.Module], compute: Outputs, waiting: Waiting) -> Iterator[None]:
    """The first sibling to get an input computes all outputs. The others then fetch their outputs from `waiting`."""

    def forward(place: int, x: Tensor) -> Tensor:
        is_computed = place in waiting and waiting[place][0] is x
        if not is_computed:
            for other, output in enumerate(compute(x.flatten(0, -2))):
                waiting[other] = (x, output)
        _, output = waiting.pop(place)
        return output.view(*x.shape[:-1], output.shape[1])

    with contextlib.ExitStack() as patches:
        for place, sibling in enumerate(siblings):
            patches.enter_context(forward_replaced(sibling, functools.partial(forward, place)))
        yield


class StackedLora:
    """A copy, in the compute type, of one adapter's LoRA weights in a group of siblings.

    The A's are stacked, so that one product gives every sibling's low-rank states. Each B is multiplied by its scale.
    """

    @torch.no_grad()
    def __init__(self, siblings: Sequence[Any], name: str, dtype: torch.dtype) -> None:
        # Some siblings may lack this adapter.
        self.places = [place for place, sibling in enumerate(siblings) if name in sibling.lora_A]
        self.factors = [factor_of(siblings[place], name) for place in self.places]  # each has an A, a B and a scale
        self.weights = [factor.lora_a for factor in self.factors] + [factor.lora_b for factor in self.factors]
        self.trains = self.weights[0].requires_grad
        self.ranks = [len(factor.lora_a) for factor in self.factors]
        self.lora_a = torch.cat([factor.lora_a for factor in self.factors]).to(dtype)  # [all ranks, inputs]
        self.views_of_a = self.lora_a.split(self.ranks)
        self.lora_bs = [(factor.scale * factor.lora_b).to(dtype) for factor in self.factors]
        # All weights' gradients are computed into this one tensor, so that one operator casts them to fp32.
        self.sizes = [weight.numel() for weight in self.weights]
        self.flat_gradient = self.lora_a.new_empty(sum(self.sizes) if self.trains else 0)

    def add_to(self, outputs: Sequence[Tensor], x: Tensor) -> Tensor:
        """Adds the LoRAs' outputs to the siblings' `outputs`, and returns the low-rank states, [tokens, all ranks]."""
        low_rank = F.linear(x, self.lora_a)
        for place, states, lora_b in zip(self.places, low_rank.split(self.ranks, 1), self.lora_bs, strict=True):
            outputs[place].addmm_(states, lora_b.T)
        return low_rank

    def low_rank_gradient(self, gradients: Sequence[Tensor]) -> Tensor:
        parts = [gradients[place] @ lora_b for place, lora_b in zip(self.places, self.lora_bs, strict=True)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def weight_gradients(
        self, gradients: Sequence[Tensor], x: Tensor, low_rank: Tensor, low_rank_gradient: Tensor
    ) -> list[Tensor]:
        """Returns the gradients of the A's and then of the B's, in the order of `weights`.

        `gradients` are those of the siblings' outputs, and `low_rank` is what `add_to` returned.
        """
        a_gradient, *b_gradients = self.flat_gradient.split([self.lora_a.numel(), *map(Tensor.numel, self.lora_bs)])
        a_gradient.view_as(self.lora_a).addmm_(low_rank_gradient.T, x, beta=0)  # a beta of 0 overwrites
        all_states = low_rank.split(self.ranks, 1)
        for b_gradient, place, states, factor in zip(b_gradients, self.places, all_states, self.factors, strict=True):
            b_gradient.view_as(factor.lora_b).addmm_(gradients[place].T, states, beta=0, alpha=factor.scale)
        parts = self.flat_gradient.to(torch.float32, copy=True).split(self.sizes)
        return [part.view_as(weight) for part, weight in zip(parts, self.weights, strict=True)]


@torch.no_grad()
def refresh_copies(loras: Sequence[StackedLora]) -> None:
    """Copies the LoRAs' current weights into their stacked copies. A whole model takes three operators."""
    factors = [factor for lora in loras for factor in lora.factors]
    if not factors:
        return
    scaled = torch._foreach_mul([factor.lora_b for factor in factors], [factor.scale for factor in factors])
    torch._foreach_copy_([copy for lora in loras for copy in lora.views_of_a], [factor.lora_a for factor in factors])
    torch._foreach_copy_([copy for lora in loras for copy in lora.lora_bs], scaled)


def project(x: Tensor, bases: Sequence[nn.Module], loras: Sequence[StackedLora]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each sibling's output, and each adapter's low-rank states.

    The base layers' weights are not stacked. With one joint output, the backward pass would have to join the
    gradients, and the following operators would get slices.
    """
    outputs = [base.forward(x) for base in bases]
    return outputs, [lora.add_to(outputs, x) for lora in loras]


class Projecting(torch.autograd.Function):
    """`project` with a backward pass of its own.

    The input's gradient adds up in one tensor. The LoRAs' gradients go to the fp32 weights, not to the stacked copies.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bases: Sequence[nn.Module], loras: Sequence[StackedLora], *_: Tensor
    ) -> tuple[Tensor, ...]:
        """`*_` are the trainable weights of the `loras`, passed so that autograd gives them their gradients."""
        outputs, low_ranks = project(x, bases, loras)
        ctx.bases = bases
        ctx.loras = loras
        ctx.save_for_backward(x, *low_ranks)
        # An output may be a view, as Conv1D's is, and autograd forbids in-place changes to a view that a Function
        # returns. A detached output no longer counts as a view.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *low_ranks = ctx.saved_tensors
        low_rank_gradients = [lora.low_rank_gradient(gradients) for lora in ctx.loras]
        weight_gradients = []
        for lora, low_rank, low_rank_gradient in zip(ctx.loras, low_ranks, low_rank_gradients, strict=True):
            if lora.trains:
                weight_gradients += lora.weight_gradients(gradients, x, low_rank, low_rank_gradient)
        if not ctx.needs_input_grad[0]:
            return None, None, None, *weight_gradients

        x_gradient = low_rank_gradients[0] @ ctx.loras[0].lora_a
        for lora, low_rank_gradient in zip(ctx.loras[1:], low_rank_gradients[1:], strict=True):
            x_gradient.addmm_(low_rank_gradient, lora.lora_a)
        for base, gradient in zip(ctx.bases, gradients, strict=True):
            x_gradient.addmm_(gradient, dense_weight(base, x.dtype))
        return x_gradient, None, None, *weight_gradients


class JoinedLoras:
    """Computes siblings that have LoRAs, with the adapters that were last selected."""

    def __init__(self, siblings: Sequence[Any], dtype: torch.dtype) -> None:
        self.siblings = siblings
        self.bases = [sibling.base_layer for sibling in siblings]
        names = {name for sibling in siblings for name in sibling.lora_A}
        self.loras = {name: StackedLora(siblings, name, dtype) for name in names}
        self.selected: list[StackedLora] = []
        self.waiting: Waiting = {}

    def patch(self) -> Patch:
        """Routes the siblings' calls to this object, for the time of a `with` block."""
        return computed_together(self.siblings, self, self.waiting)

    def select(self, adapters: Sequence[str]) -> list[StackedLora]:
        """Selects the `adapters`, skipping any that no sibling has. Returns the selection, for `refresh_copies`."""
        self.selected = [self.loras[name] for name in adapters if name in self.loras]
        return self.selected

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if not self.selected or not torch.is_grad_enabled():
            outputs, _ = project(x, self.bases, self.selected)
            return outputs
        weights = [weight for lora in self.selected if lora.trains for weight in lora.weights]
        return Projecting.apply(x, self.bases, self.selected, *weights)
