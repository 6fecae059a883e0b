"""The LoRAs on one model: adding, switching and exporting them."""

import contextlib
import copy
import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, transformers_weight_conversion
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from src.devices import whole
from src.errors import UserError
from src.libraries import replaced
from src.model.adapter_files import ADAPTER_PREFIX, TEXT_CLASS_GUARD, Adapter, lora_scale, named_for
from src.model.loading import model_class, text_body
from src.options import ModelOptions


def new_lora_config(model: Any, options: ModelOptions, saved_whole: Sequence[str] = ()) -> Any:
    """Targets are resolved here, so that one that matches nothing is an error."""
    body = set(text_body(model).modules())
    layers = {
        name: getattr(module, "base_layer", module)
        for name, module in model.named_modules()
        if (module in body or module is model.get_output_embeddings())
        and not re.search(r"\.(lora_\w+|base_layer|experts|modules_to_save|original_module)(\.|$)", name)
    }
    routers = [name for name in layers if re.search(r"(mlp|moe|mixer|feed_forward)\.(gate|router)$|\d\.router", name)]
    routers = [name for name in routers if hasattr(layers[name], "weight")]

    def takes_lora(name: str) -> bool:
        """Not a router that also picks the experts, nor what a Mamba layer's kernels read as a bare weight."""
        owner, _, last = name.rpartition(".")
        is_bare = last == "out_proj" and hasattr(model.get_submodule(owner), "D")  # D is the state space's skip
        return isinstance(layers[name], nn.Linear | Conv1D) and not is_bare and "Router" not in str(type(layers[name]))

    linear = list(filter(takes_lora, layers))
    inner = [name for name in linear if name not in routers and model.get_submodule(name) in body]
    targets: set[str] = set()
    for wanted in (target.strip() for target in options.lora_targets.split(",")):
        found = {"all-linear": inner, "router": routers}.get(wanted)
        if not (found := found or [name for name in linear if f".{name}".endswith(f".{wanted}")]):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UserError(f"--lora-targets: this model has no {wanted!r}. Its linear layers are {choices}.")
        targets |= {name for name in found if not name.endswith(tuple(saved_whole))}
    return peft.LoraConfig(
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        use_rslora=options.rslora,
        target_modules=sorted(targets.intersection(linear)),
        target_parameters=sorted(f"{name}.weight" for name in targets.difference(linear)) or None,
    )


def is_plain_lora(layer: Any) -> bool:
    is_linear = isinstance(layer, LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit")
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def lora_forward(layer: Any, x: Tensor) -> Tensor:
    """PEFT's LoRA layer in fewer steps: the small matrices are cast, never the activations, and the sum is fused."""
    flat = x.reshape(-1, x.shape[-1])
    result = layer.base_layer(flat)
    for lora_a, lora_b, scale in layer.active_factors:
        low_rank = F.linear(flat, lora_a.weight.to(x.dtype))
        add = result.addmm if result._is_view() else result.addmm_
        result = add(low_rank if scale == 1 else low_rank * scale, lora_b.weight.to(x.dtype).T)
    return result.view(*x.shape[:-1], -1)


def without_loras(convert: Callable[[Any, Any], None], config: Any, model: Any) -> None:
    """PEFT takes a target that already has a LoRA for a stack of experts, so it is shown the bare model."""
    wrapped = [
        (owner, name, layer)
        for owner in model.modules()
        for name, layer in owner.named_children()
        if isinstance(layer, BaseTunerLayer)
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, layer in wrapped:
            setattr(owner, name, layer.get_base_layer())
            stack.callback(setattr, owner, name, layer)
        convert(config, model)


class Adapters:
    """The LoRAs on one model. Switching between them never changes which are trained, unlike PEFT's set_adapter."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.peft: Any = None
        self.layers: list[Any] = []
        self.trained: set[str] = set()
        self.active: tuple[str, ...] | None = ()

    def add(self, name: str, config: Any, *, train: bool) -> None:
        config = copy.deepcopy(config)
        config.task_type, config.inference_mode, config.lora_dropout = None, False, 0.0
        # PEFT would import bitsandbytes, which is slow, only to find that no layer is one of its.
        in_use = functools.partial(bool, sys.modules.get("bitsandbytes"))
        convert = functools.partial(without_loras, transformers_weight_conversion._convert_peft_config_moe)
        with (
            replaced(vars(peft.tuners.lora.model), is_bnb_available=in_use, is_bnb_4bit_available=in_use),
            replaced(vars(transformers_weight_conversion), _convert_peft_config_moe=convert),
        ):
            if self.peft is None:
                self.peft = peft.PeftModel(self.model, config, name)
            else:
                self.peft.add_adapter(name, config)
        self.trained |= {name} if train else set()
        for path, parameter in self.model.named_parameters():
            if parameter.is_meta and name in path.split("."):  # on an empty model, only the adapter holds numbers
                torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros_like(parameter, device="cpu")))
            parameter.requires_grad_(not self.trained.isdisjoint(path.split(".")))
            if parameter.requires_grad or ".lora_" in path:
                parameter.data = parameter.data.float()  # half precision rounds small updates away
        self.layers = [m for m in self.model.modules() if isinstance(m, LoraLayer | AuxiliaryTrainingWrapper)]
        for layer in self.layers:
            layer.__dict__.pop("forward", None)
            if isinstance(layer, AuxiliaryTrainingWrapper):
                layer.forward = functools.partial(self.saved_module_forward, layer)
            elif is_plain_lora(layer):
                layer.forward = functools.partial(lora_forward, layer)
        self.model.eval()
        self.active = None

    def saved_module_forward(self, wrapper: Any, *inputs: Tensor) -> Tensor:
        """A layer that an adapter holds whole is trained in fp32, while the model around it may be in half."""
        dtype = self.model.config.dtype
        with torch.autocast(inputs[0].device.type, dtype, enabled=dtype != torch.float32):
            return type(wrapper).forward(wrapper, *inputs).to(dtype)

    def load(self, name: str, adapter: Adapter, *, train: bool) -> None:
        """Add a saved adapter. Every weight in its file must find its place, and every place its weight."""
        adapter = named_for(self.model, adapter)
        try:
            self.add(name, adapter.config, train=train)
            expected = self.weights(name)
            weights = dict(adapter.weights)
            for key in set(weights) - set(expected):  # PEFT stores the embeddings too, when a LoRA is on them
                with contextlib.suppress(AttributeError):
                    own = self.model.get_parameter(key.removeprefix(ADAPTER_PREFIX))
                    if torch.equal(own.cpu(), weights[key].to(own.dtype)):
                        del weights[key]
            if odd := sorted(set(weights) ^ set(expected)):
                raise ValueError(f"{'no place for' if odd[0] in weights else 'its file lacks'} {odd[0]}")
            peft.set_peft_model_state_dict(self.peft, weights, name)
        except (RuntimeError, ValueError) as error:
            detail = " ".join(str(error).split())[:300]
            raise UserError(f"{adapter.source} does not fit the base model ({detail}). Check --base.") from error

    def use(self, names: tuple[str, ...]) -> None:
        """With checkpointing, the same adapters must still be active in the backward pass."""
        if names == self.active:
            return
        for layer in self.layers:
            if isinstance(layer, AuxiliaryTrainingWrapper):
                layer._active_adapter = [name for name in names if name in layer._adapters] or ["none"]
                continue
            layer._active_adapter = list(names)
            layer.active_factors = [
                (layer.lora_A[name], layer.lora_B[name], layer.scaling[name]) for name in names if name in layer.lora_A
            ]
        self.active = names

    def weights(self, name: str) -> dict[str, Tensor]:
        return peft.get_peft_model_state_dict(self.peft, adapter_name=name, save_embedding_layers=False)

    def export(self, names: tuple[str, ...], base: str) -> Adapter:
        """One adapter that does what `names` do together, exactly: B1 A1 + B2 A2 = [B1 B2] [A1; A2].

        It has one rank and one scale, lora_alpha / r, which is all that some servers read.
        """
        configs = [self.peft.peft_config[name] for name in names]
        config = copy.deepcopy(configs[0])
        # A lone adapter keeps its scale, so that it trains further at the same pace.
        scale = lora_scale(config) if len(names) == 1 else 1
        parts: dict[str, list[Tensor]] = defaultdict(list)
        ranks: dict[str, int] = defaultdict(int)
        for name in names:
            for key, weight in self.weights(name).items():
                path, _, factor = key.partition(".lora_")
                is_lora_a = factor.startswith(("A", "embedding_A"))
                layer = self.peft.get_submodule(path) if factor else None
                ranks[path] += layer.r[name] if layer and is_lora_a else 0
                own_scale = layer.scaling[name] if layer and (is_lora_a or factor == "B.bias") else scale
                parts[key].append(whole(weight).cpu() * (own_scale / scale))
        rank, weights = max(ranks.values()), {}
        for key, part in parts.items():
            path, _, factor = key.partition(".lora_")
            if factor in ("A.weight", "embedding_A"):  # a stack of experts has one A for each
                stack = torch.cat(part).unflatten(0, (-1, ranks[path]))
                weights[key] = F.pad(stack.movedim(1, -1), (0, rank - ranks[path])).movedim(-1, 1).flatten(0, 1)
            elif factor in ("B.weight", "embedding_B"):
                lora_b = torch.cat(part, 1).movedim(1, -1)
                weights[key] = F.pad(lora_b, (0, lora_b.shape[-1] // ranks[path] * (rank - ranks[path]))).movedim(-1, 1)
            else:
                (weights[key],) = part

        alpha = float(scale * rank)
        config.r, config.lora_alpha, config.use_rslora = rank, int(alpha) if alpha.is_integer() else alpha, False
        config.task_type, config.inference_mode, config.base_model_name_or_path = "CAUSAL_LM", True, base
        config.rank_pattern, config.alpha_pattern, config.init_lora_weights = {}, {}, True
        config.layers_to_transform = config.layers_pattern = config.exclude_modules = config.auto_mapping = None
        adapted = {path.removeprefix(ADAPTER_PREFIX): self.peft.get_submodule(path) for path in ranks if ranks[path]}
        config.target_parameters = (
            sorted(
                f"{path.replace('.base_layer', '')}.{layer.parameter_name}"
                for path, layer in adapted.items()
                if hasattr(layer, "parameter_name")
            )
            or None
        )
        config.target_modules = self.target_names([p for p in adapted if not hasattr(adapted[p], "parameter_name")])
        return Adapter(config, weights)

    def target_names(self, paths: list[str]) -> list[str]:
        """Names under which PEFT finds these layers in this class, and fails on a class that names them otherwise."""
        if model_class(self.model.config) is transformers.AutoModelForCausalLM:
            last = {path.rpartition(".")[2] for path in paths}
            parts = itertools.chain(self.model.named_modules(), self.model.named_parameters())  # experts are parameters
            named = {path for path, _ in parts if path.rpartition(".")[2] in last}
            return sorted(last if named == set(paths) else paths)
        if "lm_head" in paths:
            return [*sorted(paths), TEXT_CLASS_GUARD]
        return sorted(paths)
