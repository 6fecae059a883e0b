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

VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
ADAPTER_PREFIX = "base_model.model."
HEAD_KEY = ADAPTER_PREFIX + "score.weight"
# An extra target for a multimodal model's LoRA on lm_head. The model's text-only class has an lm_head too, and would
# silently load only the LoRA on lm_head. With this target, loading on the text-only class fails instead.
TEXT_CLASS_GUARD = "model.layers"
STARTS_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # values of PEFT's `init_lora_weights`
SCORE_HEAD_NAMES = ("score", "scores", "classifier")
# The parts that may differ between two Hub names for one model, as in Meta-Llama-3-8B and llama-3-8b-bnb-4bit.
NAME_VARIANT = re.compile(r"^meta-|(-unsloth)?-bnb-4bit$")

# A level is one dotted part of a module's path. A config may give a path as a regex, with a ^ and escaped dots.
LEVEL_START = r"(?<![^.^])"  # the path's start, or after a dot or a ^
MODEL_LEVEL = r"(base_|language_)?model\\?\."
MODEL_LEVELS = re.compile(f"{LEVEL_START}({MODEL_LEVEL})+")
# In a weight's key, the module's path ends before what PEFT has added, or else before the last part.
MODULE_END = re.compile(r"(?=\.(?:lora_|base_layer|token_adapter|\w+$))")


@dataclass(frozen=True)
class Adapter:
    config: peft.LoraConfig
    weights: dict[str, Tensor]
    source: Source | None = None  # where the adapter was read from

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        weights = {key: weight.contiguous() for key, weight in self.weights.items()}
        safetensors.torch.save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})

    @property
    def is_on_experts(self) -> bool:
        return any("experts" in name for name in self.config.target_parameters or [])

    def fingerprint(self) -> str:
        return hash_arrays(self.weights[key].float().numpy() for key in sorted(self.weights))

    def without_head(self) -> tuple["Adapter", Tensor | None]:
        """Returns the adapter without its `score` head, and that head's weight, or None.

        A head that `modules_to_save` doesn't list is returned too. PEFT would drop such a head silently.
        """
        config = copy.deepcopy(self.config)
        config.modules_to_save = saved_modules_but(config, SCORE_HEAD_NAMES)
        weights = dict(self.weights)
        head = weights.pop(HEAD_KEY, None)
        return Adapter(config, weights, self.source), head

    def without_language_head(self) -> "Adapter":
        """Drops what an SFT adapter did to lm_head, since a sequence classifier has no lm_head."""
        config = copy.deepcopy(self.config)
        if not isinstance(config.target_modules, str | None):
            config.target_modules = sorted(set(config.target_modules) - {"lm_head", TEXT_CLASS_GUARD})
        config.modules_to_save = saved_modules_but(config, ("lm_head",))
        weights = {key: weight for key, weight in self.weights.items() if ".lm_head." not in key}
        return Adapter(config, weights, self.source)

    def with_head(self, head: Tensor) -> "Adapter":
        """Returns the adapter as a sequence classifier's, with `head` as the weight of its `score` layer."""
        body = self.without_language_head()
        config = body.config
        config.task_type = "SEQ_CLS"
        config.modules_to_save = [*(config.modules_to_save or []), "score"]
        return Adapter(config, body.weights | {HEAD_KEY: head})


def saved_modules_but(config: peft.LoraConfig, names: tuple[str, ...]) -> list[str] | None:
    """Returns `modules_to_save` without these names. An empty list becomes None, as PEFT writes it."""
    kept = [name for name in config.modules_to_save or [] if name not in names]
    return kept or None


def vllm_rank_limit(rank: int) -> int:
    """Returns the lowest value of vLLM's --max-lora-rank that admits this rank, or the rank itself if none does."""
    for limit in VLLM_LORA_RANKS:
        if limit >= rank:
            return limit
    return rank


def lora_scale(config: peft.LoraConfig) -> float:
    power = 0.5 if config.use_rslora else 1
    return config.lora_alpha / config.r**power


def read_any_adapter(path: str, flag: str, options: ModelOptions) -> Adapter:
    """Reads a LoRA for any base, and refuses the kinds that would change that base's weights.

    `flag` is the command-line flag that gave the path, for messages.
    """
    name = Source.find(path, flag, options, marker="adapter_config.json")
    file = name.file("adapter_model.safetensors") or name.file("adapter_model.bin")
    if file is None:
        raise UserError(f"{name}: no adapter_model.safetensors there.")
    with blame(str(name)):
        config = peft.PeftConfig.from_pretrained(str(file.parent))
        weights = peft.load_peft_weights(str(file.parent), device="cpu")
    if config.peft_type != peft.PeftType.LORA or config.bias != "none":
        raise UserError(f"{name}: only a LoRA with bias='none' leaves the base intact. Merge it into a new --base.")
    if config.init_lora_weights not in STARTS_KEEPING_THE_BASE:
        raise UserError(f"{name}: its {config.init_lora_weights} start changes the base. Merge it into a new --base.")
    if config.alora_invocation_tokens:
        raise UserError(f"{name}: an activated LoRA applies to some tokens only, which a packed row can't honour.")
    return Adapter(config, weights, name)


def read_adapter(path: str, flag: str, options: ModelOptions, *, own_base: bool = False) -> Adapter:
    """Reads a LoRA that can be switched off, so that the policy, the reference and a reward may share one base.

    The LoRA must be made for --base, unless `own_base` says that the LoRA will be loaded on a separate model.
    """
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
    """Whether two names may be the same model.

    The answer is False only for two different folders, or two different Hub names. A folder may hold any Hub model.
    """
    if Path(recorded).is_dir() and Path(given).is_dir():
        return Path(recorded).samefile(given)
    looks_like_folder = recorded.startswith(("/", "."))  # the folder may be on another machine
    if Path(recorded).is_dir() or Path(given).is_dir() or looks_like_folder:
        return True
    return bare_model_name(recorded) == bare_model_name(given)


def bare_model_name(hub_name: str) -> str:
    """Returns a Hub name in lower case, without its owner and without the parts that NAME_VARIANT matches."""
    return NAME_VARIANT.sub("", Path(hub_name).name.lower())


def read_sft_adapter(path: str, options: ModelOptions) -> Adapter:
    """Reads --sft-adapter, which must be of a kind that can be joined with the trained LoRA into one adapter."""
    adapter = read_any_adapter(path, "--sft-adapter", options)
    check_base(adapter, options)
    if adapter.config.use_dora or adapter.config.lora_bias or adapter.is_on_experts:
        raise UserError(
            f"{adapter.source}: DoRA, LoRA biases and expert LoRAs can't be joined to a LoRA. Use --adapter."
        )
    return adapter


def class_neutral(path: str) -> str:
    """Removes the levels, such as "language_model.", by which a model's text class and multimodal class differ."""
    return MODEL_LEVELS.sub("", path)


def named_for(model: Any, adapter: Adapter) -> Adapter:
    """Returns the adapter with keys that fit `model`, in case it was saved from another class of the same model."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    # Each module is listed under its class-neutral path and under its exact path. On a clash, the exact path wins.
    in_model = {class_neutral(path): path for path in paths} | {path: path for path in paths}
    zero_loras = zero_lora_prefixes(adapter)
    weights = {}
    targets = set()
    for key, weight in adapter.weights.items():
        # `suffix` is what follows the module's path, such as ".lora_A.weight".
        saved_path, suffix = MODULE_END.split(key.removeprefix(ADAPTER_PREFIX), maxsplit=1)
        new_path = in_model.get(saved_path) or in_model.get(class_neutral(saved_path))
        if not new_path:
            if key.startswith(zero_loras):  # a LoRA whose B is zero changes nothing, so it can be dropped
                continue
            new_path = saved_path  # so that loading refuses the weight for having no place
        weights[ADAPTER_PREFIX + new_path + suffix] = weight
        if ".lora_" in suffix:
            targets.add(new_path)
    is_none_renamed = weights.keys() <= adapter.weights.keys()
    if is_none_renamed:
        return adapter
    return Adapter(retargeted_config(adapter.config, targets), weights, adapter.source)


def zero_lora_prefixes(adapter: Adapter) -> tuple[str, ...]:
    """Returns the key prefixes of LoRAs whose B is still zero, such as a vision tower's after training on text."""
    zero_keys = [key for key, weight in adapter.weights.items() if "lora_B" in key and not weight.any()]
    return tuple(key.partition("lora_B")[0] for key in zero_keys)


def retargeted_config(original: peft.LoraConfig, targets: set[str]) -> peft.LoraConfig:
    """Copies the config, with the whole paths in `targets` as its target modules. Other names become class-neutral."""

    def neutral_pattern(pattern: dict[str, float]) -> dict[str, float]:
        # PEFT matches a key with the end of a module's path. A ^ would demand the levels that were just removed.
        return {class_neutral(key).lstrip("^"): value for key, value in pattern.items()}

    config = copy.deepcopy(original)
    parameters = [class_neutral(name) for name in config.target_parameters or []]
    saved_modules = [class_neutral(name) for name in config.modules_to_save or []]
    parameter_owners = tuple(name.rpartition(".")[0] for name in parameters)
    config.target_parameters = parameters or None
    config.modules_to_save = saved_modules or None
    # A LoRA on a parameter has its keys under the parameter's module. That module is not itself a target.
    config.target_modules = {path for path in targets if not path.endswith(parameter_owners)}
    # Whole paths need none of these filters.
    config.layers_to_transform = None
    config.layers_pattern = None
    config.exclude_modules = None
    config.rank_pattern = neutral_pattern(config.rank_pattern)
    config.alpha_pattern = neutral_pattern(config.alpha_pattern)
    return config
