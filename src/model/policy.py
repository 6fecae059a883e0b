"""Building the policy and its reference on the base model.

Each is a `Role`: a network, and the names of the adapters that are active when it runs.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from src.devices import is_gpu
from src.errors import UserError
from src.model.adapter_files import Adapter, lora_scale, read_adapter, read_sft_adapter
from src.model.adapters import Adapters, new_lora_config
from src.model.fast_paths import fastest_network
from src.model.loading import load_model, text_weights
from src.model.precision import check_half_precision
from src.model.roles import Role
from src.model.sharding import move_to
from src.model.sources import Source
from src.options import ModelOptions, Options
from src.sequences import Tokens

FULL_FINETUNE_GAIN = 1000.0  # gives a full fine-tune about a thirtieth of a usual LoRA's highest learning rate
NEW_ROW_NORM = 3**-0.5  # the norm of a row of a new LoRA's A, which PEFT draws uniformly within ±1/sqrt(inputs)


class SideAdapter(NamedTuple):
    """The adapter of another role, such as the reward or the value, on the policy's base."""

    name: str
    adapter: Adapter
    trains: bool


class Start(NamedTuple):
    """What a run starts from."""

    base: Source
    frozen: Adapter | None  # --sft-adapter, beside which a new LoRA trains
    trained: Adapter | None  # --adapter, which trains further

    @staticmethod
    def read(options: ModelOptions) -> "Start":
        base = Source.find(options.base, "--base", options)
        if options.full_finetune and base.config.quantization_config:
            raise UserError(f"--full-finetune needs unquantized weights, and {base} is quantized.")
        frozen = read_sft_adapter(options.sft_adapter, options) if options.sft_adapter else None
        trained = read_adapter(options.adapter, "--adapter", options) if options.adapter else None
        return Start(base, frozen, trained)

    @property
    def adapter(self) -> Adapter | None:
        return self.trained or self.frozen

    def gain(self, options: ModelOptions) -> float:
        """How far a step of Adam moves a layer's output, for each unit of the learning rate: scale times rank.

        The run's highest learning rate is divided by this gain.
        """
        if options.full_finetune:
            return FULL_FINETUNE_GAIN
        if not self.trained:  # a new LoRA, whose scale is alpha / r, or alpha / sqrt(r) with --rslora
            return options.lora_alpha * (math.sqrt(options.lora_r) if options.rslora else 1)
        return lora_scale(self.trained.config) * norm_weighted_rank(self.trained)


def norm_weighted_rank(adapter: Adapter) -> float:
    """Returns the mean rank of the adapter's layers, where a row of A with twice a new row's norm counts as two rows.

    The config alone can mislead: an adapter joined from several LoRAs has scale 1, with the real scales inside A.
    """
    config = adapter.config
    highest_rank = max([config.r, *config.rank_pattern.values()])
    layer_ranks = []
    for key, lora_a in adapter.weights.items():
        if "lora_A" in key:
            rows = min(len(lora_a), highest_rank)  # the A of stacked experts holds the rows of every expert
            mean_row_norm = lora_a.float().norm(dim=-1).mean().item()
            layer_ranks.append(rows * mean_row_norm / NEW_ROW_NORM)
    return float(np.mean(layer_ranks)) if any(layer_ranks) else config.r


class RoleAdapters(NamedTuple):
    policy: tuple[str, ...]
    reference: tuple[str, ...]  # the model as it is at step 0 or, with --eval-only, what the adapter was trained from


def add_policy_adapters(adapters: Adapters, start: Start, options: Options) -> RoleAdapters:
    """Adds the policy's and the reference's adapters to the model, and returns the names that each role uses."""
    torch.manual_seed(options.training.seed)
    if start.trained:
        adapters.load("policy", start.trained, train=True)
        reference = start.frozen if options.training.eval_only else start.trained
        if not reference:
            return RoleAdapters(policy=("policy",), reference=())
        adapters.load("start", reference, train=False)
        return RoleAdapters(policy=("policy",), reference=("start",))

    if not start.frozen:
        adapters.add("policy", new_lora_config(adapters.model, options.model), train=True)
        return RoleAdapters(policy=("policy",), reference=())
    # The new LoRA skips the layers that the SFT adapter replaces whole, which are that adapter's `modules_to_save`.
    config = new_lora_config(adapters.model, options.model, saved_whole=start.frozen.config.modules_to_save or [])
    adapters.load("start", start.frozen, train=False)
    adapters.add("policy", config, train=True)
    return RoleAdapters(policy=("start", "policy"), reference=("start",))


def full_finetune_roles(
    model: Any, options: ModelOptions, text: Tokens, shard_to: torch.device | None
) -> tuple[Role, Role]:
    """Returns the policy and the reference of a full fine-tune, on separate networks.

    The reference keeps the loaded weights. `model` becomes the policy, and trains fp32 copies of the weights.
    `shard_to` is this process's device with --shard, and otherwise None.
    """
    # With this dict as its memo, deepcopy reuses the weights' storage, so the twin's weights take no new memory.
    shared_weights = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
    twin = copy.deepcopy(model, shared_weights)
    # The policy runs its linear layers in the compute type, such as bf16, and uses its other weights in fp32. The
    # reference must do the same to give the same outputs at step 0.
    for layer in twin.modules():
        if not isinstance(layer, nn.Linear):
            for weight in layer.parameters(recurse=False):
                is_sharded_expert_stack = shard_to and weight.ndim >= 3  # which FSDP gathers in the compute type
                if not is_sharded_expert_stack:
                    weight.data = weight.data.float()
    reference = fastest_network(Adapters(twin), options, text, shard_to)

    trained = set(text_weights(model).values())
    for weight in trained:
        weight.requires_grad_(True)
        # `move_to` turns a trainable weight into an fp32 copy, even on the same device. With --shard, `move_to` runs
        # later, a layer at a time.
        if not shard_to:
            move_to(weight.device, [weight])
    return Role(fastest_network(Adapters(model), options, text, shard_to)), Role(reference)


def load_policy(
    start: Start,
    options: Options,
    device: torch.device,
    text: Tokens,
    others: Sequence[SideAdapter] = (),
    trial_texts: Sequence[Tokens] = (),
) -> tuple[Role, Role]:
    """Loads the policy and the reference. Their fast forward pass is compared with the model's own on `text`.

    Raises NeedsFloat32 if the loss on `trial_texts` is much higher in half precision than in float32.
    """
    if options.model.full_finetune and others:
        raise UserError(f"{others[0].adapter.source} needs a base that stays as it is, unlike that of --full-finetune.")
    shard_to = device if options.model.shard else None
    # A model that will be sharded, or moved to a TPU, starts on the host.
    first_device = device if is_gpu(device) and not shard_to else torch.device("cpu")
    model = load_model(start.base, options.model, first_device)
    if trial_texts:
        check_half_precision(model, trial_texts)
    if options.model.full_finetune:
        return full_finetune_roles(model, options.model, text, shard_to)

    adapters = Adapters(model, options.model.lora_dropout)
    names = add_policy_adapters(adapters, start, options)
    for other in others:
        adapters.load(other.name, other.adapter, train=other.trains)
    adapters.use(names.policy)
    network = fastest_network(adapters, options.model, text, shard_to)
    return Role(network, names.policy), Role(network, names.reference)
