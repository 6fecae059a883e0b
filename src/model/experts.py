"""A mixture's experts in NF4: quantized as they load, and dequantized only for as long as they are needed.

A stack is one projection's weights for all of a layer's experts, as a 3D parameter. bitsandbytes dequantizes a stack
through a torch parametrization.
"""

import functools
import math
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import batched_mm_experts_forward
from transformers.quantizers.auto import Bnb4BitHfQuantizer

from src.patches import Forward, replace_forward, wrapped_forward

# A choice is one token's pick of one expert. With more choices than this share of the number of experts, dequantizing
# whole stacks moves fewer bytes.
ROUTED_SHARE = 0.5


def is_expert_stack(name: str) -> bool:
    return bool(re.search(r"\.experts\.\w+_proj$", name))


class ExpertQuantizer(Bnb4BitHfQuantizer):
    """Also quantizes the experts, one stack at a time. transformers itself skips stacks, as they are 3D."""

    def __init__(self, *inputs: Any, **options: Any) -> None:
        super().__init__(*inputs, **options)
        self.expert_states: dict[str, Any] = {}

    def takes_stack(self, name: str) -> bool:
        """Whether this weight is a stack of experts that has yet to be quantized."""
        return not self.pre_quantized and is_expert_stack(name)

    def param_needs_quantization(self, model: Any, name: str, **options: Any) -> bool:
        return self.takes_stack(name) or super().param_needs_quantization(model, name, **options)

    def get_quantize_ops(self) -> Any:
        """Returns transformers' operation that quantizes each weight as it loads, extended to stacks."""
        from bitsandbytes.functional import quantize_4bit

        operation = super().get_quantize_ops()
        convert_linear = operation.convert

        def convert(weights: dict[str, Any], model: Any, **options: Any) -> dict[str, Tensor]:
            """Quantizes one weight. A stack's scales wait in `expert_states` until all weights have loaded."""
            ((name, stack),) = weights.items()
            if not self.takes_stack(name):
                return convert_linear(weights, model=model, **options)
            if isinstance(stack, list):
                (stack,) = stack
            packed, self.expert_states[name] = quantize_4bit(stack, quant_type="nf4")
            # Without this mark, transformers would initialize the module after loading. Its NF4 layers have the mark.
            model.get_submodule(name.rpartition(".")[0])._is_hf_initialized = True
            return {name: nn.Parameter(packed, requires_grad=False)}

        operation.convert = convert
        return operation

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        from bitsandbytes.nn.parametrize import replace_parameter_4bit_prequantized

        owners = set()
        for name, state in self.expert_states.items():
            owner, _, attribute = name.rpartition(".")
            experts = model.get_submodule(owner)
            replace_parameter_4bit_prequantized(experts, attribute, state.as_dict(packed=True), state.absmax.device)
            owners.add(experts)
        for experts in owners:
            replace_forward(experts, wrapped_forward(experts, functools.partial(quantized_experts_forward, experts)))
        self.expert_states.clear()
        return super()._process_model_after_weight_loading(model, **options)


class QuantizedStack:
    """Stands for a stack, [experts, rows, columns]. Indexing dequantizes only the indexed experts' matrices."""

    def __init__(self, parametrization: Any) -> None:
        self.packed = parametrization.original
        self.state = parametrization[0].quant_state

    def __getitem__(self, experts: Tensor) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        count, *matrix = self.state.shape
        state = QuantState(
            absmax=self.state.absmax.view(count, -1)[experts].flatten(),
            shape=torch.Size([len(experts), *matrix]),
            blocksize=self.state.blocksize,
            quant_type=self.state.quant_type,
            dtype=self.state.dtype,
        )
        return dequantize_4bit(self.packed.data.view(count, -1)[experts].view(-1, 1), state)


class RoutedExperts:
    """Stands for the experts' module, with stacks that dequantize on demand."""

    def __init__(self, experts: Any) -> None:
        self.experts = experts

    def __getattr__(self, name: str) -> Any:
        if name in self.experts.parametrizations:
            return QuantizedStack(self.experts.parametrizations[name])
        return getattr(self.experts, name)


def can_pick_experts(experts: Any) -> bool:
    """Whether single experts can be dequantized.

    All of these must hold:
    - The module has `has_gate`, a sign of the layout that transformers' `batched_mm_experts_forward` reads.
    - No stack has a LoRA, which would be a second parametrization.
    - Each expert's matrix fills whole NF4 blocks, since a block's values share one scale.
    """
    stacks = list(experts.parametrizations.values())
    if not hasattr(experts, "has_gate") or any(len(stack) > 1 for stack in stacks):
        return False
    states = [stack[0].quant_state for stack in stacks]
    return all(math.prod(state.shape[1:]) % state.blocksize == 0 for state in states)


def quantized_experts_forward(experts: Any, forward: Forward, *inputs: Tensor, **options: object) -> Tensor:
    """Runs NF4 experts, dequantizing only the chosen experts where there are few choices.

    The usual inputs are the hidden states, each token's chosen experts, and the routing weights.
    """

    def with_whole_stacks(*inputs: Tensor) -> Tensor:
        with parametrize.cached():
            return forward(*inputs, **options)

    # PEFT adds a LoRA as a stack's second parametrization, and removes the LoRA after this call. A checkpoint's rerun
    # in the backward pass would therefore lack the LoRA.
    has_lora = any(len(stack) > 1 for stack in experts.parametrizations.values())
    if torch.is_grad_enabled() and not has_lora:  # the backward pass dequantizes again, so that no stack is kept
        return checkpoint(with_whole_stacks, *inputs, use_reentrant=False, preserve_rng_state=False)
    if len(inputs) == 3 and can_pick_experts(experts):
        _, chosen_experts, _ = inputs  # [tokens, experts per token]
        # `batched_mm_experts_forward` takes a matrix for each choice, even where tokens choose the same expert.
        if chosen_experts.numel() <= ROUTED_SHARE * experts.num_experts:
            return batched_mm_experts_forward(RoutedExperts(experts), *inputs)
    return with_whole_stacks(*inputs)
