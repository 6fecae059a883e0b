"""Whether a model will fit the disk and the GPUs, found out before its weights download."""

import json
import math
import shutil
from pathlib import Path

import huggingface_hub
import torch

from src.devices import free_memory, is_gpu, process_count
from src.errors import UserError
from src.model.loading import weight_bytes
from src.model.sources import Source
from src.options import ModelOptions

GIGABYTE = 1e9
FULL_FINETUNE_BYTES = 16  # per weight: the value, the gradient and Adam's two moments, in fp32
WORKING_BYTES = 1.5e9  # beyond the weights, for even the shortest pass through the model


def check_disk(source: Source) -> None:
    """Refuses a download that won't fit the disk. A checkpoint large enough to matter lists its size in an index."""
    is_on_hub = bool(source.commit)
    index = source.file("model.safetensors.index.json") if is_on_hub else None
    if not index:
        return
    listing = json.loads(index.read_text())
    shards = (index.with_name(name) for name in set(listing["weight_map"].values()))
    present = sum(shard.stat().st_size for shard in shards if shard.exists())
    missing = listing.get("metadata", {}).get("total_size", 0) - present
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    free = shutil.disk_usage(cache).free
    if missing > free:
        raise UserError(
            f"{source} has {missing / GIGABYTE:.0f} GB to download, and {cache} has {free / GIGABYTE:.0f} GB free. "
            "Free space, or set HF_HOME to a folder on a larger disk."
        )


def training_bytes(source: Source, options: ModelOptions) -> float:
    """Estimates the memory of the weights and the optimizer's state. A LoRA's memory is small, and is left out."""
    weights = weight_bytes(source, options.dtype, options.quantize)
    if not options.full_finetune:
        return weights
    return weights / getattr(torch, options.dtype).itemsize * FULL_FINETUNE_BYTES


def check_gpus(source: Source, options: ModelOptions, device: torch.device, taken: float = 0.0) -> None:
    """Refuses a model that won't fit the GPUs, and says what would make it fit.

    `taken` is the bytes of one GPU that another model will use.
    """
    if not is_gpu(device):
        return
    gpus = 1
    if options.shard:
        gpus = process_count()
    elif process_count() == 1:  # a lone process spreads a model over all visible GPUs
        gpus = torch.cuda.device_count()
    free = free_memory(device)
    room = free - WORKING_BYTES
    needed = training_bytes(source, options) + taken
    if needed <= gpus * room:
        return

    gigabytes_of_one_gpu = math.ceil((needed + WORKING_BYTES) / GIGABYTE)
    ways = [f"a GPU with {gigabytes_of_one_gpu} GB"]
    if room > 0:
        how = "with --shard" if options.full_finetune else "in one process"
        gpus_needed = math.ceil(needed / room)
        ways.append(f"{gpus_needed} of these {how}")
    if options.full_finetune:
        ways.append("a LoRA")
    elif weight_bytes(source, options.dtype, quantize="nf4") + taken <= gpus * room:
        is_teacher = bool(taken)  # only a teacher is checked beside another model
        ways.append("--teacher-quantize nf4" if is_teacher else "--quantize nf4")
    raise UserError(
        f"{source} needs {needed / GIGABYTE:.1f} GB before any pass, and this run has "
        f"{gpus} x {free / GIGABYTE:.1f} GB of GPU memory. It takes at least one of: {'; '.join(ways)}."
    )
