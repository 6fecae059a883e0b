"""A whole model as the result: an adapter merged into its base, or fully trained weights.

A `Change` is a function from a weight of the base to the trained weight. `changes` maps each changed weight's name to
its `Change`. `seed` is for the stochastic rounding of the new weights to the base's dtype.
"""

import contextlib
import copy
import fnmatch
import functools
import json
import re
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from src.data.chat import Chat
from src.errors import UserError
from src.files import discard, write_json
from src.model.adapter_files import Adapter
from src.model.adapters import Adapters
from src.model.loading import empty_model, quantization_method
from src.model.policy import Start
from src.model.sources import Source
from src.output.weights import Change, StoredWeights, write_weights

# Other copies of the weights, and what describes the base or its training.
NOT_COPIED = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.tflite"),
    *("*.index.json", ".*", "README.md", "adapter_config.json", "run.json", "*.jsonl", "samples.md", "*.png"),
)


def check_mergeable(start: Start) -> None:
    """Refuses --merge if the run's base or starting adapter can't be merged."""
    method = quantization_method(start.base.config)
    adapter = start.adapter
    on_experts = adapter is not None and adapter.is_on_experts
    avoids_quantized_weights = method == "mxfp4" and not on_experts  # MXFP4 quantizes only the experts
    if method and not avoids_quantized_weights:
        raise UserError(f"--merge needs an unquantized --base: merging into {method} weights rounds an adapter away.")
    if adapter and adapter.config.layer_replication:
        raise UserError(
            f"{adapter.source} adds layers, which --merge has no place for. Merge it into a new --base first."
        )


def stop_ids(base: Source, chat: Chat) -> list[int]:
    """Returns the base's stop tokens, and the tokens with which the chat template ends an answer."""
    return list(dict.fromkeys([*base.stop_ids(), *sorted(chat.ending_ids)]))


def generation_settings(base: Source, chat: Chat) -> dict[str, Any]:
    """Returns the content of the result's generation_config.json: the base's, with all the stop tokens."""
    # `_from_model_config` would claim that transformers derived these settings from config.json.
    return base.generation_config().to_diff_dict() | {"eos_token_id": stop_ids(base, chat), "_from_model_config": False}


def copy_side_files(base: Source, source: Path, folder: Path) -> None:
    """Copies the base's files other than weights, such as its config and licence, from `source` to `folder`."""
    if base.commit:  # the base is from the Hub, and the local cache may lack files that training didn't need
        with contextlib.suppress(OSError):  # without the Hub, the files that the cache holds will do
            huggingface_hub.snapshot_download(base.name, revision=base.commit, ignore_patterns=[*NOT_COPIED, "*/*"])
    for path in (*source.iterdir(), *source.glob("additional_chat_templates/*")):
        if path.is_file() and not any(fnmatch.fnmatch(path.name, pattern) for pattern in NOT_COPIED):
            target = folder / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def write_model(changes: dict[str, Change], folder: Path, base: Source, chat: Chat, seed: int) -> None:
    """Writes a copy of the base's checkpoint, with the trained weights, tokenizer and stop tokens."""
    stored = StoredWeights(base)
    folder.mkdir(exist_ok=True)
    copy_side_files(base, stored.shards[0].parent, folder)
    is_untied = write_weights(stored, changes, folder, seed)
    if is_untied:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
        write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation_settings(base, chat))

    base_tokenizer = base.tokenizer()
    compared = ("chat_template", "eos_token", "vocab")
    if any(getattr(chat.tokenizer, name) != getattr(base_tokenizer, name) for name in compared):
        replace_tokenizer(folder, chat)


def replace_tokenizer(folder: Path, chat: Chat) -> None:
    """Writes the run's tokenizer and template over the tokenizer files that were copied from the base."""
    for stale in ("chat_template.json", "chat_template.jinja", "special_tokens_map.json", "additional_chat_templates"):
        discard(folder / stale)
    tokenizer = copy.deepcopy(chat.tokenizer)
    # llama.cpp takes its stop token from the tokenizer, so the end of turn becomes the EOS. A template that uses
    # `eos_token` keeps the present EOS, since a new EOS would change the rendered text.
    if chat.templated and "eos_token" not in str(tokenizer.chat_template):
        # `chat.endings` are the tokens that can end an answer. `end_of_turn` is a text such as "<|im_end|>\n".
        in_end_of_turn = [token for token in chat.endings if token in chat.end_of_turn]
        if in_end_of_turn:
            tokenizer.eos_token = min(in_end_of_turn, key=chat.end_of_turn.index)  # the earliest
    tokenizer.save_pretrained(folder)


def merged_weight(layer: Any, attribute: str, weight: Tensor) -> Tensor:
    """Returns `weight` with the layer's LoRA merged in by PEFT.

    The base layer is on the meta device. `attribute` names the parameter, such as "weight" or "bias", that holds
    `weight` during the merge. The other parameters hold zeros, since PEFT may merge into them too.
    """
    parameters = layer.get_base_layer()._parameters
    placeholders = dict(parameters)
    for name, placeholder in placeholders.items():
        if placeholder is not None:
            values = weight if name == attribute else torch.zeros(placeholder.shape)
            parameters[name] = nn.Parameter(values, requires_grad=False)
    layer.merged_adapters = []  # or PEFT would skip a layer that it has merged for another attribute
    with torch.no_grad():
        layer.merge(adapter_names=["result"])  # the name under which the function `merge` loads the adapter
    merged = parameters[attribute].data
    parameters.update(placeholders)
    return merged


def replacing(weights: dict[str, Tensor]) -> dict[str, Change]:
    """Returns the changes that put these weights in the place of the base's weights."""

    def replacement(new: Tensor) -> Change:
        return lambda _old: new.detach().cpu().float()

    return {name: replacement(new) for name, new in weights.items()}


def merge(adapter: Adapter, folder: Path, base: Source, chat: Chat, seed: int) -> None:
    """Writes the base to `folder` with the adapter merged in, without loading the whole model."""
    model = empty_model(base)  # on the meta device
    Adapters(model).load("result", adapter, train=False)
    changes: dict[str, Change] = {}
    for path, layer in model.named_modules():
        path = re.sub(r"\.(base_layer|token_adapter)", "", path)  # without the levels that PEFT has added
        if isinstance(layer, BaseTunerLayer):
            # A LoRA on one of PEFT's `target_parameters`, such as stacked experts, has that parameter's name.
            attributes = [getattr(layer, "parameter_name", "weight")]
            if getattr(layer, "lora_bias", {}).get("result"):
                attributes.append("bias")
            for attribute in attributes:
                changes[f"{path}.{attribute}"] = functools.partial(merged_weight, layer, attribute)
        elif isinstance(layer, peft.utils.ModulesToSaveWrapper):
            changes |= replacing(dict(layer.modules_to_save["result"].named_parameters(path)))
    write_model(changes, folder, base, chat, seed)
