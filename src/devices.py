"""The hardware, and the processes that share it."""

import datetime
import itertools
import os
import re
import shutil
import subprocess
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

PATIENCE = datetime.timedelta(hours=2)  # for the other processes, one of which may be saving or downloading
GLOO_SECONDS = 0.2  # the wait for Gloo's threads to end. Gloo is torch's backend for CPUs
# torch's builds, newest first, by the CUDA version that the driver needs. A CUDA 12 build runs on any CUDA 12 driver.
TORCH_WHEELS = {(13, 0): "cu130", (12, 0): "cu126"}


class Hardware(NamedTuple):
    device: torch.device
    name: str
    chips: int = 1  # how many chips `device` stands for
    end_graph: Callable[[], None] | None = None  # on a device that compiles, runs what has been traced


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def pick_hardware() -> Hardware:
    """This process's device. Under torchrun or accelerate launch, this also joins the other processes."""
    check_gpu_is_usable()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        device = accelerate.PartialState(cpu=not torch.cuda.is_available(), timeout=PATIENCE).device
    name = torch.cuda.get_device_name(device) if is_gpu(device) else "CPU"
    return Hardware(device, name if process_count() == 1 else f"{process_count()} x {name}")


def check_gpu_is_usable() -> None:
    """Refuses to run beside a GPU that torch can't use. torch would silently take the CPU, and leave the GPU idle."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not shutil.which("nvidia-smi"):
        return
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False)
    found = re.search(r"CUDA Version: *(\d+)\.(\d+)", report.stdout)
    if report.returncode or not found:
        return
    driver = (int(found[1]), int(found[2]))
    wheels = [name for needed, name in TORCH_WHEELS.items() if driver >= needed]
    advice = "Take a machine with a newer driver"
    if wheels:
        advice = f"Run `pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{wheels[0]}`"
    raise UserError(
        f"this machine has an NVIDIA GPU whose driver runs CUDA {found[1]}.{found[2]}, and torch {torch.__version__} "
        f"can't use it. {advice}, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
    )


def default_dtype(device: torch.device) -> str:
    if is_gpu(device):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device.type == "cpu" and not has_bf16_instructions():
        return "float32"
    return "bfloat16"


def free_memory(device: torch.device) -> int:
    """Returns the bytes that this process may still take, counting what torch has cached and doesn't use."""
    if is_gpu(device):
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Concatenates the arrays into one int64 tensor on the device."""
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64)).to(device, non_blocking=True)


def pad_left(prompts: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pads the prompts on the left. Returns their ids and attention mask, both [prompts, tokens]."""
    rows = [torch.from_numpy(prompt).long() for prompt in prompts]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def process_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def own_shard(items: Sequence[T]) -> list[T]:
    """Returns this process's share of the items: with n processes, every nth item from the index `process_rank()`."""
    return list(items[process_rank() :: process_count()])


def gather(values: list[T]) -> list[T]:
    """The lists of all processes, joined in the order of their ranks."""
    return accelerate.utils.gather_object(values) if dist.is_initialized() else values


def gather_shards(own: list[T]) -> list[T]:
    """Takes this process's results for its `own_shard`. Returns all processes' results, in the order of the items."""
    indices = itertools.count(process_rank(), process_count())
    by_index = dict(gather(list(zip(indices, own, strict=False))))
    return [by_index[index] for index in sorted(by_index)]


def from_main(work: Callable[[], T]) -> T:
    """Runs `work` in the main process (rank 0) only. Every process returns the result, or raises the same UserError."""
    gather([None])  # a barrier
    results: list[T] = []
    failures: list[BaseException] = []
    try:
        if process_rank() == 0:
            results.append(work())
    except (UserError, SystemExit) as error:
        failures.append(error)
    failures = gather(failures)  # every process now has the main process's failure, if any
    if failures:
        leave_processes()
        raise failures[0]
    return gather(results)[0]


def on_main(action: Callable[[], object]) -> None:
    """Runs an action as `from_main` does, but doesn't send the action's result to the other processes."""

    def act() -> None:
        action()

    from_main(act)


def leave_processes() -> None:
    """Leaves the process group, and gives Gloo's threads time to end.

    A process aborts if it exits before Gloo's threads release their tensors. torchrun then kills the other processes.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
        time.sleep(GLOO_SECONDS)  # under FSDP's device mesh, the call above doesn't wait for those threads


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module is slow to import


def whole(tensor: Any) -> Tensor:
    """Returns a whole weight. A sharded weight is gathered, so every process must make the same call."""
    return tensor.detach().full_tensor().cpu() if is_sharded(tensor) else tensor.detach()


def local_part(tensor: Any) -> Tensor:
    """This process's part of a weight, as a view and not a copy."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor
