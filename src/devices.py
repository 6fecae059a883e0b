"""The hardware, and the processes that share it."""

import datetime
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import accelerate
import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from src.errors import UserError
from src.patches import has_bf16_instructions
from src.sequences import T, Tokens


class Hardware(NamedTuple):
    device: torch.device
    name: str
    chips: int = 1  # behind the one device
    end_graph: Callable[[], None] | None = None  # on a device that compiles, runs what has been traced


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def pick_hardware() -> Hardware:
    """This process's device. Under torchrun or accelerate launch, this also joins the other processes."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        patience = datetime.timedelta(hours=2)  # one process may be saving or downloading a large model
        device = accelerate.PartialState(cpu=not torch.cuda.is_available(), timeout=patience).device
    name = torch.cuda.get_device_name(device) if is_gpu(device) else "CPU"
    return Hardware(device, name if process_count() == 1 else f"{process_count()} x {name}")


def default_dtype(device: torch.device) -> str:
    if is_gpu(device):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "float32" if device.type == "cpu" and not has_bf16_instructions() else "bfloat16"


def free_memory(device: torch.device) -> int:
    if is_gpu(device):
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64)).to(device, non_blocking=True)


def pad_left(prompts: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, [prompts, tokens]."""
    ids = nn.utils.rnn.pad_sequence([torch.from_numpy(prompt).long() for prompt in prompts], True, -1, "left")
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def process_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def own_shard(items: Sequence[T]) -> list[T]:
    """This process's part."""
    return list(items[process_rank() :: process_count()])


def gather(values: list[T]) -> list[T]:
    """The lists of all processes, joined in the order of their ranks."""
    return accelerate.utils.gather_object(values) if dist.is_initialized() else values


def gather_shards(own: list[T]) -> list[T]:
    """What all processes made of their `own_shard`, in the order of the items."""
    places = itertools.count(process_rank(), process_count())
    return [item for _, item in sorted(gather(list(zip(places, own, strict=False))), key=lambda entry: entry[0])]


def on_main(action: Callable[[], Any]) -> None:
    """Do something once. The other processes wait for it, and fail with it."""
    gather([None])
    failure: BaseException | None = None
    try:
        if process_rank() == 0:
            action()
    except (UserError, SystemExit) as error:
        failure = error
    if failure := gather([failure])[0]:
        leave_processes()
        raise failure


def leave_processes() -> None:
    """A process aborts if it exits before Gloo's threads let go of their tensors, and torchrun then kills the rest."""
    if dist.is_initialized():
        dist.destroy_process_group()
        time.sleep(0.2)  # FSDP's mesh keeps those threads from being joined


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module is slow to import


def whole(tensor: Any) -> Tensor:
    """A weight, gathered if it is sharded. Every process must then make the same call."""
    return tensor.detach().full_tensor().cpu() if is_sharded(tensor) else tensor.detach()


def local_part(tensor: Any) -> Tensor:
    """This process's part of a weight, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor
