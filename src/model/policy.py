"""Building the policy and its reference on the base model."""

import copy
import importlib.util
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from src.devices import is_gpu
from src.errors import UserError, say
from src.model.adapter_files import Adapter, lora_scale, read_adapter, read_sft_adapter
from src.model.adapters import Adapters, new_lora_config
from src.model.loading import load_model, text_weights
from src.model.network import Network, Role
from src.model.precision import check_half_precision
from src.model.sources import Source
from src.options import ModelOptions, Options
from src.sequences import Tokens

FULL_FINETUNE_GAIN = 1000.0  # so that its highest rate is about a thirtieth of a usual LoRA's


class SideAdapter(NamedTuple):
    """Of another role on the policy's base."""

    name: str
    adapter: Adapter
    trains: bool


class Start(NamedTuple):
    """What a run starts from."""

    base: Source
    frozen: Adapter | None  # --sft-adapter
    trained: Adapter | None  # --adapter

    @staticmethod
    def read(options: ModelOptions) -> "Start":
        base = Source.find(options.base, "--base", options)
        if options.full_finetune and base.config.quantization_config:
            raise UserError(f"--full-finetune needs unquantized weights, and {base} is quantized.")
        frozen = read_sft_adapter(options.sft_adapter, options) if options.sft_adapter else None
        return Start(base, frozen, read_adapter(options.adapter, "--adapter", options) if options.adapter else None)

    @property
    def adapter(self) -> Adapter | None:
        return self.trained or self.frozen

    def gain(self, options: ModelOptions) -> float:
        """How far a step of Adam moves a layer's output, for each unit of the learning rate: scale times rank."""
        if options.full_finetune:
            return FULL_FINETUNE_GAIN
        if not self.trained:
            return options.lora_alpha * (math.sqrt(options.lora_r) if options.rslora else 1)
        config, weights = self.trained.config, self.trained.weights
        # A new A has rows of norm 1 / sqrt(3). A joined adapter has its scale in them.
        norms = [
            3**0.5 * weight.float().norm(dim=-1).sum().item() for key, weight in weights.items() if "lora_A" in key
        ]
        return lora_scale(config) * (float(np.mean(norms or [0])) or config.r)


def add_policy_adapters(adapters: Adapters, start: Start, options: Options) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The adapters that make the policy, and those that make the reference: the model as it is at step 0.

    With --eval-only, the reference is what the adapter was trained from.
    """
    torch.manual_seed(options.training.seed)
    if start.trained:
        adapters.load("policy", start.trained, train=True)
        reference = start.frozen if options.training.eval_only else start.trained
        if reference:
            adapters.load("start", reference, train=False)
        return ("policy",), ("start",) if reference else ()
    saved_whole = (start.frozen.config.modules_to_save or []) if start.frozen else []
    config = new_lora_config(adapters.model, options.model, saved_whole)
    if start.frozen:
        adapters.load("start", start.frozen, train=False)
    adapters.add("policy", config, train=True)
    frozen = ("start",) if start.frozen else ()
    return (*frozen, "policy"), frozen


def load_policy(
    start: Start,
    options: Options,
    device: torch.device,
    others: Sequence[SideAdapter] = (),
    trial_texts: Sequence[Tokens] = (),
) -> tuple[Role, Role]:
    """The policy and the reference.

    With `trial_texts`, a model that half precision harms raises NeedsFloat32.
    """
    shard_to = device if options.model.shard else None
    # A model that will be sharded, or moved to a TPU, starts on the host.
    model = load_model(start.base, options.model, device if is_gpu(device) and not shard_to else torch.device("cpu"))
    if trial_texts:
        check_half_precision(model, trial_texts)
    adapters, reference = Adapters(model), None
    names: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    if options.model.full_finetune:
        if others:
            raise UserError(
                f"{others[0].adapter.source} needs a base that stays as it is, unlike that of --full-finetune."
            )
        # Only matrix products run in the compute type, so a copy that keeps their weights in it equals the policy.
        twin = copy.deepcopy(model)
        for layer in twin.modules():
            if not isinstance(layer, nn.Linear):
                for weight in layer.parameters(recurse=False):
                    weight.data = weight.data.float()
        reference = Network(Adapters(twin), options.model, shard_to)
        for weight in text_weights(model).values():
            weight.data = weight.data.float()
            weight.requires_grad_(True)
    else:
        names = add_policy_adapters(adapters, start, options)
    for other in others:
        adapters.load(other.name, other.adapter, train=other.trains)
    adapters.use(names[0])
    network = Network(adapters, options.model, shard_to)
    if network.is_hybrid and is_gpu(device) and not importlib.util.find_spec("fla"):
        say("This model's linear attention is faster after `pip install flash-linear-attention tilelang`.")
    return Role(network, names[0]), Role(reference or network, names[1])
