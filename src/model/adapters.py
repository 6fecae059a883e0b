"""The LoRAs on one model: adding them, and switching between them."""

import contextlib
import copy
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import peft
import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from src.errors import UserError
from src.model.adapter_files import ADAPTER_PREFIX, Adapter, named_for
from src.model.loading import text_body
from src.options import ModelOptions
from src.patches import adding_an_adapter, replace_forward, saved_copies, set_active_adapters

# Modules that PEFT has put inside a layer, and a mixture's experts.
INNER_PART = re.compile(r"\.(lora_\w+|base_layer|experts|modules_to_save|original_module)(\.|$)")
ROUTER_NAME = re.compile(r"(mlp|moe|mixer|feed_forward)\.(gate|router)$|\d\.router")
SHOWN_MISFIT = 300  # characters


def takes_lora(model: Any, name: str, layer: nn.Module) -> bool:
    """Whether a layer is linear and can take a LoRA.

    Two kinds can't: a router that also picks the experts, and a layer whose weight a Mamba kernel reads directly.
    """
    owner, _, last = name.rpartition(".")
    is_mamba_output = last == "out_proj" and hasattr(model.get_submodule(owner), "D")  # D is Mamba's skip weight
    return isinstance(layer, nn.Linear | Conv1D) and not is_mamba_output and "Router" not in str(type(layer))


def new_lora_config(model: Any, options: ModelOptions, saved_whole: Sequence[str] = ()) -> peft.LoraConfig:
    """Builds a new LoRA's config. Targets are resolved here, so that a target without a match is an error.

    `saved_whole` are another adapter's `modules_to_save`, which get no LoRA.
    """
    body = set(text_body(model).modules())
    layers = {}  # the modules of the text model and its head, by name, each unwrapped from any LoRA
    for name, module in model.named_modules():
        is_body_or_head = module in body or module is model.get_output_embeddings()
        if is_body_or_head and not INNER_PART.search(name):
            layers[name] = getattr(module, "base_layer", module)
    routers = [name for name, layer in layers.items() if ROUTER_NAME.search(name) and hasattr(layer, "weight")]
    linear = [name for name, layer in layers.items() if takes_lora(model, name, layer)]
    without_head = [name for name in linear if model.get_submodule(name) in body]
    shorthands = {"all-linear": [name for name in without_head if name not in routers], "router": routers}

    targets: set[str] = set()
    for wanted in map(str.strip, options.lora_targets.split(",")):
        found = shorthands.get(wanted)
        if not found:
            found = [name for name in linear if f".{name}".endswith(f".{wanted}")]
        if not found:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UserError(f"--lora-targets: this model has no {wanted!r}. Its linear layers are {choices}.")
        targets.update(name for name in found if not name.endswith(tuple(saved_whole)))
    nonlinear_routers = targets.difference(linear)  # PEFT can't wrap these as layers, but can adapt their weights
    return peft.LoraConfig(
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        use_rslora=options.rslora,
        target_modules=sorted(targets.intersection(linear)),
        target_parameters=sorted(f"{name}.weight" for name in nonlinear_routers) or None,
    )


class Factor(NamedTuple):
    """One adapter's matrices in one layer. They change the layer's weight by `scale * lora_b @ lora_a`."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]
    scale: float


def is_plain_lora(layer: Any) -> bool:
    """Whether this is PEFT's LoRA on a linear or NF4 layer, with no LoRA bias and no variant such as DoRA."""
    is_linear = isinstance(layer, LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit")
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def factor_of(layer: Any, name: str) -> Factor:
    return Factor(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])


def active_factors(layer: Any) -> list[Factor]:
    if not isinstance(layer, LoraLayer):
        return []
    return [factor_of(layer, name) for name in layer.active_adapters if name in layer.lora_A]


def lora_forward(layer: Any, dropout: float, x: Tensor) -> Tensor:
    """PEFT's LoRA layer in fewer steps: the small matrices are cast, never the activations, and the sum is fused."""
    flat = x.reshape(-1, x.shape[-1])
    result = layer.base_layer(flat)
    for lora_a, lora_b, scale in active_factors(layer):
        is_training = lora_a.requires_grad and torch.is_grad_enabled()
        inputs = F.dropout(flat, dropout) if dropout and is_training else flat
        low_rank = F.linear(inputs, lora_a.to(x.dtype)) * scale
        # An NF4 layer's result comes from a custom autograd Function. A view from there can't change in place.
        add = result.addmm if result._is_view() else result.addmm_
        result = add(low_rank, lora_b.to(x.dtype).T)
    return result.view(*x.shape[:-1], -1)


def saved_module_forward(wrapper: nn.Module, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    """Runs a layer of `modules_to_save` under autocast: the layer trains in fp32, even in a half-precision model."""
    with torch.autocast(inputs[0].device.type, dtype, enabled=dtype != torch.float32):
        return type(wrapper).forward(wrapper, *inputs).to(dtype)


class Adapters:
    """The LoRAs on one model. Switching between them never changes which are trained, unlike PEFT's set_adapter."""

    def __init__(self, model: Any, dropout: float = 0.0) -> None:
        """`dropout` is on the inputs of the LoRAs that train, in passes that take a gradient."""
        self.model = model
        self.dropout = dropout
        self.peft: Any = None  # the PeftModel around `model`, once there is an adapter
        self.layers: list[nn.Module] = []  # that hold some adapter's weights
        self.trained: set[str] = set()
        self.active: tuple[str, ...] | None = ()  # None from `add` until `use`, while PEFT's choice holds

    def add(self, name: str, config: peft.LoraConfig, *, train: bool) -> None:
        """Adds a newly initialized adapter to the model. Call `use` afterwards to say which adapters are active."""
        config = copy.deepcopy(config)
        config.task_type = None  # the model is called directly, not through PEFT's class for a task
        config.inference_mode = False  # `train` decides what is frozen
        config.lora_dropout = 0.0  # `lora_forward` applies `self.dropout` instead
        with adding_an_adapter():
            if self.peft is None:
                self.peft = peft.PeftModel(self.model, config, name)
            else:
                self.peft.add_adapter(name, config)
        if train:
            self.trained.add(name)
        self.prepare_weights(name)
        self.prepare_layers()
        if train and self.dropout:
            self.check_dropout(name)
        self.model.eval()  # new modules start in training mode
        self.active = None

    def check_dropout(self, name: str) -> None:
        """Refuses an adapter that would miss its dropout, which only `lora_forward` applies."""
        with_lora = [layer for layer in self.layers if name in getattr(layer, "lora_A", ())]
        if not all(map(is_plain_lora, with_lora)):
            raise UserError("--lora-dropout can't be applied to DoRA, LoRA biases, routers or experts. Leave it out.")

    def prepare_weights(self, added: str) -> None:
        """Freezes all but the trained adapters' weights. Casts trained weights and all LoRA weights to fp32."""
        for path, parameter in self.model.named_parameters():
            parts = path.split(".")  # one part may be an adapter's name, as in q_proj.lora_A.policy.weight
            # Merging builds the base on the meta device. The `added` adapter needs real tensors to load its file into.
            if parameter.is_meta and added in parts:
                torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros_like(parameter, device="cpu")))
            is_trained = not self.trained.isdisjoint(parts)
            parameter.requires_grad_(is_trained)
            if parameter.requires_grad or ".lora_" in path:
                parameter.data = parameter.data.float()  # half precision rounds small updates away

    def prepare_layers(self) -> None:
        """Lists the layers that hold adapter weights, and gives each the forward function that suits it."""
        self.layers = [part for part in self.model.modules() if isinstance(part, LoraLayer | AuxiliaryTrainingWrapper)]
        for layer in self.layers:
            if isinstance(layer, AuxiliaryTrainingWrapper):
                replace_forward(layer, functools.partial(saved_module_forward, layer, self.model.config.dtype))
            elif is_plain_lora(layer):
                replace_forward(layer, functools.partial(lora_forward, layer, self.dropout))
            else:  # PEFT's forward is put back, since an earlier `add` may have set `lora_forward`
                replace_forward(layer, functools.partial(type(layer).forward, layer))

    def load(self, name: str, adapter: Adapter, *, train: bool) -> None:
        """Adds a saved adapter. Every weight in its file must find its place, and every place its weight."""
        adapter = named_for(self.model, adapter)  # renames the keys, if another model class has saved the adapter
        try:
            self.add(name, adapter.config, train=train)
            expected_keys = self.weights(name).keys()
            weights = {}
            for key, weight in adapter.weights.items():
                is_copy_of_base = key not in expected_keys and self.is_own_weight(key, weight)
                if not is_copy_of_base:
                    weights[key] = weight
            misfits = sorted(weights.keys() ^ expected_keys)
            if misfits:
                key = misfits[0]
                raise ValueError(f"no place for {key}" if key in weights else f"its file lacks {key}")
            peft.set_peft_model_state_dict(self.peft, weights, name)
        except (RuntimeError, ValueError) as error:
            detail = " ".join(str(error).split())[:SHOWN_MISFIT]
            raise UserError(f"{adapter.source} does not fit the base model ({detail}). Check --base.") from error

    def is_own_weight(self, key: str, weight: Tensor) -> bool:
        """Whether a saved weight equals the base's weight. PEFT saves the base's embeddings if they have a LoRA."""
        with contextlib.suppress(AttributeError):
            own = self.model.get_parameter(key.removeprefix(ADAPTER_PREFIX))
            return torch.equal(own.cpu(), weight.to(own.dtype))
        return False

    def use_frozen(self, name: str, adapter: Adapter | None) -> tuple[str, ...]:
        """Loads the adapter, if there is one, and makes it the only active one. Returns the active names."""
        names: tuple[str, ...] = ()
        if adapter:
            names = (name,)
            self.load(name, adapter, train=False)
        self.use(names)
        return names

    def use(self, names: tuple[str, ...]) -> None:
        """Activates these adapters alone. With checkpointing, they must still be active in the backward pass."""
        if names == self.active:
            return
        for layer in self.layers:
            if isinstance(layer, AuxiliaryTrainingWrapper):
                # This wraps a layer of `modules_to_save`, of which only some adapters have a copy.
                holders = [name for name in names if name in saved_copies(layer)]
                set_active_adapters(layer, holders or ["none"])  # an unknown name selects the base's layer
            else:
                set_active_adapters(layer, names)
        self.active = names

    def weights(self, name: str) -> dict[str, Tensor]:
        return peft.get_peft_model_state_dict(self.peft, adapter_name=name, save_embedding_layers=False)
