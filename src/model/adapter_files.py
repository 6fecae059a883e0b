"""A LoRA as its files hold it, checked before any model loads."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
from torch import Tensor

from src.errors import UserError, blame
from src.model.sources import Source
from src.options import ModelOptions
from src.sequences import hash_arrays

ADAPTER_PREFIX = "base_model.model."
HEAD_KEY = ADAPTER_PREFIX + "score.weight"
# The text class of a multimodal model has an lm_head too, and would load that part alone. It fails on this target.
TEXT_CLASS_GUARD = "model.layers"


@dataclass(frozen=True)
class Adapter:
    config: Any
    weights: dict[str, Tensor]
    source: Source | None = None  # where it was read from

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        weights = {key: weight.contiguous() for key, weight in self.weights.items()}
        safetensors.torch.save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})

    def fingerprint(self) -> str:
        return hash_arrays(self.weights[key].float().numpy() for key in sorted(self.weights))

    def without_head(self) -> tuple["Adapter", Tensor | None]:
        """The LoRA and its `score` head, whatever the configuration says: PEFT would drop the head silently."""
        config, weights = copy.deepcopy(self.config), dict(self.weights)
        saved = [name for name in config.modules_to_save or [] if name not in ("score", "scores", "classifier")]
        config.modules_to_save = saved or None
        return Adapter(config, weights, self.source), weights.pop(HEAD_KEY, None)

    def without_language_head(self) -> "Adapter":
        """For a model that scores, and has no place for what an SFT adapter did to lm_head."""
        config = copy.deepcopy(self.config)
        if not isinstance(config.target_modules, str | None):
            config.target_modules = sorted(set(config.target_modules) - {"lm_head", TEXT_CLASS_GUARD})
        config.modules_to_save = [name for name in config.modules_to_save or [] if name != "lm_head"] or None
        return Adapter(config, {key: w for key, w in self.weights.items() if ".lm_head." not in key}, self.source)

    def with_head(self, head: Tensor) -> "Adapter":
        config = (body := self.without_language_head()).config
        config.task_type, config.modules_to_save = "SEQ_CLS", [*(config.modules_to_save or []), "score"]
        return Adapter(config, body.weights | {HEAD_KEY: head})


def lora_scale(config: Any) -> float:
    return config.lora_alpha / config.r ** (0.5 if config.use_rslora else 1)


def read_any_adapter(path: str, flag: str, options: ModelOptions) -> Adapter:
    """One that leaves its base intact, whichever base that is."""
    name = Source.find(path, flag, options, "adapter_config.json")
    file = name.file("adapter_model.safetensors") or name.file("adapter_model.bin")
    if file is None:
        raise UserError(f"{name}: no adapter_model.safetensors there.")
    with blame(str(name)):
        config = peft.PeftConfig.from_pretrained(str(file.parent))
        weights = peft.load_peft_weights(str(file.parent), device="cpu")
    if config.peft_type != peft.PeftType.LORA or config.bias != "none":
        raise UserError(f"{name}: only a LoRA with bias='none' leaves the base intact. Merge it into a new --base.")
    if not isinstance(config.init_lora_weights, bool) and config.init_lora_weights not in ("gaussian", "eva"):
        raise UserError(f"{name}: its {config.init_lora_weights} start changes the base. Merge it into a new --base.")
    if config.alora_invocation_tokens:
        raise UserError(f"{name}: an activated LoRA applies to some tokens only, which a packed row can't honour.")
    return Adapter(config, weights, name)


def read_adapter(path: str, flag: str, options: ModelOptions, *, own_base: bool = False) -> Adapter:
    """One that only some of a model's roles use. It must have been made for --base, unless it has its `own_base`."""
    adapter = read_any_adapter(path, flag, options)
    config = adapter.config
    if config.layer_replication or config.trainable_token_indices or config.ensure_weight_tying:
        raise UserError(
            f"{adapter.source} replicates layers, or ties or trains embeddings. It works only as --sft-adapter."
        )
    if not own_base:
        check_base(adapter, options)
    return adapter


def check_base(adapter: Adapter, options: ModelOptions) -> None:
    made_for = adapter.config.base_model_name_or_path
    if made_for and not options.allow_other_base and not is_same_base(made_for, options.base):
        raise UserError(
            f"{adapter.source} was made for {made_for}, not {options.base}. Change --base, or pass --allow-other-base."
        )


def is_same_base(recorded: str, given: str) -> bool:
    """False only where the names prove a difference: a folder may hold any Hub model."""
    if Path(recorded).is_dir() and Path(given).is_dir():
        return Path(recorded).samefile(given)
    if Path(recorded).is_dir() or Path(given).is_dir() or recorded.startswith(("/", ".")):
        return True
    names = {re.sub(r"^meta-|(-unsloth)?-bnb-4bit$", "", Path(name).name.lower()) for name in (recorded, given)}
    return len(names) == 1


def read_sft_adapter(path: str, options: ModelOptions) -> Adapter:
    adapter = read_any_adapter(path, "--sft-adapter", options)
    check_base(adapter, options)
    config = adapter.config
    if config.use_dora or config.lora_bias or any("experts" in name for name in config.target_parameters or []):
        raise UserError(
            f"{adapter.source}: DoRA, LoRA biases and expert LoRAs can't be joined to a LoRA. Use --adapter."
        )
    return adapter


def class_neutral(path: str) -> str:
    """A name without the levels by which a model's text class and its multimodal class differ."""
    return re.sub(r"(?<![^.^])((base_|language_)?model\\?\.)+", "", path)


def named_for(model: Any, adapter: Adapter) -> Adapter:
    """An adapter that was saved from another class of this model, under this class's names."""
    own = [path for path, _ in model.named_modules(remove_duplicate=False)]
    places = {class_neutral(path): path for path in own} | {path: path for path in own}
    # A LoRA on a vision tower that training on text left at zero does nothing, so it needs no place.
    idle = tuple(key.partition("lora_B")[0] for key, w in adapter.weights.items() if "lora_B" in key and not w.any())
    weights, targets = {}, set()
    for key, weight in adapter.weights.items():
        name = key.removeprefix(ADAPTER_PREFIX)
        path, rest = re.split(r"(?=\.(?:lora_|base_layer|token_adapter|\w+$))", name, maxsplit=1)
        place = places.get(path) or places.get(class_neutral(path))
        if place or not key.startswith(idle):
            weights[ADAPTER_PREFIX + (place or path) + rest] = weight
            targets |= {place or path} if ".lora_" in rest else set()
    if weights.keys() <= adapter.weights.keys():
        return adapter
    config = copy.deepcopy(adapter.config)
    config.target_parameters = [class_neutral(name) for name in config.target_parameters or []] or None
    config.modules_to_save = [class_neutral(name) for name in config.modules_to_save or []] or None
    owners = tuple(name.rpartition(".")[0] for name in config.target_parameters or [])
    config.target_modules = {path for path in targets if not path.endswith(owners)}
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.rank_pattern, config.alpha_pattern = (
        {class_neutral(key).lstrip("^"): value for key, value in pattern.items()}
        for pattern in (config.rank_pattern, config.alpha_pattern)
    )
    return Adapter(config, weights, adapter.source)
