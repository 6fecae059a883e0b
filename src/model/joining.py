"""Several of a model's LoRAs as one adapter that does the same, exactly: B1 A1 + B2 A2 = [B1 B2] [A1; A2]."""

import copy
import itertools
from collections import Counter, defaultdict
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from src.devices import whole
from src.model.adapter_files import ADAPTER_PREFIX, TEXT_CLASS_GUARD, Adapter, lora_scale
from src.model.adapters import Adapters
from src.model.loading import model_class

A_FACTORS = ("A.weight", "embedding_A")  # what follows ".lora_" in a weight's name
B_FACTORS = ("B.weight", "embedding_B")


def joined_adapter(adapters: Adapters, names: tuple[str, ...], base: str) -> Adapter:
    """Joins the named LoRAs into one adapter. `base` is the base model's name, for the config.

    All layers get the same rank and the same scale, since some servers read only `r` and `lora_alpha`.
    """
    config = copy.deepcopy(adapters.peft.peft_config[names[0]])
    # A lone adapter keeps its scale, so that it trains further at the same pace.
    scale = lora_scale(config) if len(names) == 1 else 1
    parts_by_key: dict[str, list[Tensor]] = defaultdict(list)  # a weight's parts are one from each adapter that has it
    ranks: Counter[str] = Counter()  # each adapted layer's rank, summed over the adapters
    for name in names:
        for key, weight in adapters.weights(name).items():
            path, _, factor = key.partition(".lora_")
            # PEFT multiplies a LoRA's output by its scale, B's bias included. So A and that bias are rescaled from
            # the adapter's scale to the joined one, and every other weight stays as it is.
            old_scale = scale
            if factor in (*A_FACTORS, "B.bias"):
                old_scale = adapters.peft.get_submodule(path).scaling[name]
            if factor in A_FACTORS:
                ranks[path] += adapters.peft.get_submodule(path).r[name]
            parts_by_key[key].append(whole(weight).cpu() * (old_scale / scale))

    joined_rank = max(ranks.values())
    weights = {}
    for key, parts in parts_by_key.items():
        path, _, factor = key.partition(".lora_")
        if factor in A_FACTORS:
            weights[key] = padded_lora_a(torch.cat(parts), ranks[path], joined_rank)
        elif factor in B_FACTORS:
            weights[key] = padded_lora_b(torch.cat(parts, 1), ranks[path], joined_rank)
        else:  # a bias of B, or a layer that is saved whole. Only one adapter may have such a weight
            (weights[key],) = parts

    describe_plain_lora(config, joined_rank, scale, base)
    layers = {path.removeprefix(ADAPTER_PREFIX): adapters.peft.get_submodule(path) for path in ranks}
    name_targets(config, adapters.model, layers)
    return Adapter(config, weights)


def padded_lora_a(lora_a: Tensor, own_rank: int, rank: int) -> Tensor:
    """Pads A, [experts * own_rank, inputs], with zeros to `rank` rows per expert. A plain layer is one expert."""
    by_expert = lora_a.unflatten(0, (-1, own_rank)).movedim(1, -1)  # [experts, inputs, own_rank], for F.pad
    return F.pad(by_expert, (0, rank - own_rank)).movedim(-1, 1).flatten(0, 1)


def padded_lora_b(lora_b: Tensor, own_rank: int, rank: int) -> Tensor:
    """Pads B, [outputs, own_rank * experts], with columns of zeros to match `padded_lora_a`.

    PEFT reads B as [outputs, rank, experts], unlike A, so the added ranks of all experts come at the end.
    """
    experts = lora_b.shape[1] // own_rank
    return F.pad(lora_b.movedim(1, -1), (0, experts * (rank - own_rank))).movedim(-1, 1)


def describe_plain_lora(config: Any, rank: int, scale: float, base: str) -> None:
    """Changes the config in place to that of a causal model's LoRA, with one rank and scale for all layers."""
    alpha = float(scale * rank)
    config.r = rank
    config.lora_alpha = int(alpha) if alpha.is_integer() else alpha
    config.use_rslora = False
    config.rank_pattern = {}
    config.alpha_pattern = {}
    config.init_lora_weights = True
    config.task_type = "CAUSAL_LM"
    config.inference_mode = True
    config.base_model_name_or_path = base
    config.auto_mapping = None


def name_targets(config: Any, model: Any, layers: dict[str, nn.Module]) -> None:
    """Sets the config's target modules and parameters to exactly these LoRA layers."""
    modules, parameters = [], []
    for path, layer in layers.items():
        if hasattr(layer, "parameter_name"):  # a LoRA on a bare parameter, such as the experts' weights
            # PEFT nests one wrapper for each parameter of a module, so an inner wrapper's path ends in .base_layer.
            parameters.append(f"{path.replace('.base_layer', '')}.{layer.parameter_name}")
        else:
            modules.append(path)
    config.target_modules = target_names(model, modules)
    config.target_parameters = sorted(parameters) or None
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None


def target_names(model: Any, paths: list[str]) -> list[str]:
    """Returns `target_modules` for the layers at these paths: short names such as q_proj, if they match no other layer.

    A multimodal model always gets whole paths. Loading the adapter onto that model's text-only class then fails,
    instead of silently loading only some of the LoRAs.
    """
    if model_class(model.config) is transformers.AutoModelForCausalLM:
        short_names = {path.rpartition(".")[2] for path in paths}
        members = itertools.chain(model.named_modules(), model.named_parameters())  # experts are parameters
        matched = {path for path, _ in members if path.rpartition(".")[2] in short_names}
        return sorted(short_names if matched == set(paths) else paths)
    if "lm_head" in paths:  # the text-only class has an lm_head too, so the guard is needed to make loading fail
        return [*sorted(paths), TEXT_CLASS_GUARD]
    return sorted(paths)
