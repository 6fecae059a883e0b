"""The trained model, as the files that a user takes away.

A role is a network with some of its LoRAs active, and perhaps a head that gives a score. `seed` is for the stochastic
rounding of weights to the base's dtype.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from src.data.chat import Chat
from src.devices import whole
from src.errors import is_main_process
from src.files import put_in_place, staged, write_json
from src.model.adapter_files import Adapter
from src.model.joining import joined_adapter
from src.model.loading import text_weights
from src.model.roles import Role
from src.model.sources import Source
from src.output.merge import generation_settings, replacing, write_model
from src.output.weights import round_without_bias


def export_adapter(role: Role, base: Source, seed: int) -> Adapter:
    """Joins the role's LoRAs, and its head if it has one, into one adapter.

    Layers that are saved whole are rounded stochastically here, since a loader would round small updates away.
    """
    adapter = joined_adapter(role.network.adapters, role.adapters, base.name)
    dtype = base.config.dtype
    for key, weight in adapter.weights.items():
        if ".lora_" not in key and weight.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16):
            adapter.weights[key] = round_without_bias(weight, dtype, seed, key).float()
    if role.head:
        return adapter.with_head(role.head.weight.detach().cpu())
    return adapter


def export_result(role: Role, base: Source, chat: Chat, seed: int, files: Mapping[str, Any]) -> Callable[[Path], None]:
    """Gathers the weights, which all processes must do. Returns a function that writes them to a folder.

    `files` maps the names of further JSON files to their content. They are written beside an adapter.
    """
    if not role.adapters:  # a full fine-tune
        weights = {}
        for name, shard in text_weights(role.network.model).items():
            weight = whole(shard)  # gathered from all processes, if it is sharded
            if is_main_process():
                weights[name] = weight
        return lambda folder: write_model(replacing(weights), folder, base, chat, seed)
    adapter = export_adapter(role, base, seed)

    def write(folder: Path) -> None:
        adapter.save(folder)
        chat.tokenizer.save_pretrained(folder)
        for name, content in {"generation_config.json": generation_settings(base, chat), **files}.items():
            write_json(folder / name, content)

    return write


def write_files(folder: Path, write: Callable[[Path], None]) -> list[str]:
    """Lets `write` fill a staging folder, then moves each whole file into `folder`. Returns the files' names."""
    with staged(folder / "result") as partial:
        partial.mkdir()
        write(partial)
        names = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
        for path in list(partial.iterdir()):
            put_in_place(path, folder / path.name)
    return names
