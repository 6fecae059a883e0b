"""A vLLM server that this run starts, and that never outlives it."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from src.devices import is_gpu
from src.model.adapter_files import vllm_rank_limit
from src.model.loading import devices_of, model_class
from src.model.network import Network
from src.model.sources import Source

LOOPBACK = "127.0.0.1"
LORAS_AT_ONCE = 2  # with --overlap, an evaluation meets the next step's samples
OWN_GPU_SHARE = 0.9  # of a GPU that no trainer uses
SHARED_GPU_SHARE = 0.6  # of what our weights have left free
SHOWN_LOG_LINES = 5
# With these, vLLM would join our processes, or take our allocator's settings.
TRAINER_VARIABLES = (
    "RANK",
    "LOCAL_",
    "GROUP_",
    "ROLE_",
    "WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "PYTORCH_CUDA_ALLOC",
)
# Not even SIGKILL of the run leaves the server behind: this process then has another parent, and ends its whole group.
SUPERVISOR = """
import os, signal, subprocess, sys, time
try:
    server = subprocess.Popen(sys.argv[2:])
    while server.poll() is None and os.getppid() == int(sys.argv[1]):
        time.sleep(0.2)
except OSError as error:
    print(error, flush=True)
os.killpg(0, signal.SIGKILL)
"""


class Placement(NamedTuple):
    flags: list[str]  # for `vllm serve`
    variables: dict[str, str]  # for its environment


def splits_evenly(config: Any, gpus: int) -> bool:
    """Whether vLLM can give each GPU whole query heads, and whole key heads or a copy of one."""
    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return config.num_attention_heads % gpus == 0 and (key_heads % gpus == 0 or gpus % key_heads == 0)


def server_placement(network: Network) -> Placement:
    """Places the server on the GPUs that no trainer uses, or else on this process's."""
    if not is_gpu(network.device):
        # Chunked prefill is turned off, since vLLM's CPU build crashes on a seeded request whose prompt it has split.
        return Placement(["--no-enable-chunked-prefill"], variables={})
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    names = visible if any(visible) else [str(index) for index in range(torch.cuda.device_count())]
    # Training takes the first GPUs: one for each process, or those over which a lone process has spread its model.
    training_gpus = max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), len(devices_of(network.model)))
    spare = names[training_gpus:]
    if spare:
        # vLLM splits each layer evenly over its GPUs, so it gets the largest power of two that the spare ones allow.
        count = 2 ** (len(spare).bit_length() - 1)
        while not splits_evenly(network.config, count):
            count //= 2
        share, chosen = OWN_GPU_SHARE, spare[:count]
    else:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(network.device)
        share, chosen = SHARED_GPU_SHARE * free / total, [names[network.device.index or 0]]
    flags = ["--tensor-parallel-size", str(len(chosen)), "--gpu-memory-utilization", f"{share:.2f}"]
    return Placement(flags, {"CUDA_VISIBLE_DEVICES": ",".join(chosen)})


def model_flags(base: Source, dtype: str, longest: int, rank: int) -> list[str]:
    """Returns the flags of `vllm serve` for episodes of up to `longest` tokens and a LoRA of this `rank`."""
    flags = ["--dtype", dtype, "--max-model-len", str(longest)]
    flags += ["--enable-lora", "--max-lora-rank", str(vllm_rank_limit(rank)), "--max-loras", str(LORAS_AT_ONCE)]
    # Otherwise it samples with the checkpoint's settings, and gives log-probabilities without the temperature.
    flags += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"]
    if base.commit:
        flags += ["--revision", base.commit, "--tokenizer-revision", base.commit]
    if base.trust_remote_code:
        flags.append("--trust-remote-code")
    if "ImageText" in model_class(base.whole_config).__name__:
        flags.append("--language-model-only")
    return flags


class ServerProcess:
    def __init__(self, program: str, model: str, flags: list[str], variables: dict[str, str], log: Path) -> None:
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{port}"
        self.key = secrets.token_urlsafe()
        self.log = log
        self.log_start = 0  # the bytes in it from before the latest start
        self.command = [program, "serve", model, *flags, "--host", LOOPBACK, "--port", str(port)]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(TRAINER_VARIABLES)}
        self.environment = inherited | variables
        self.environment |= {
            "VLLM_API_KEY": self.key,  # on the command line, every user of the machine could read it
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": LOOPBACK,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.directory = Path.cwd()  # for a restart, since a reward function may change the working directory
        self.supervisor: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Starts the server in a session of its own, so that Ctrl-C leaves it running until the run has saved."""
        with self.log.open("ab") as log:
            self.log_start = log.tell()
            self.supervisor = subprocess.Popen(
                [sys.executable, "-I", "-c", SUPERVISOR, str(os.getpid()), *self.command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.directory,
                env=self.environment,
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self.supervisor is not None and self.supervisor.poll() is None

    def stop(self) -> None:
        if self.supervisor:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.supervisor.pid, signal.SIGKILL)
            self.supervisor.wait()
            self.supervisor = None

    def last_errors(self) -> str:
        """Returns the latest server's last lines that name an error or, if there are none, its last lines."""
        lines = self.log.read_bytes()[self.log_start :].decode(errors="replace").splitlines()
        errors = [line for line in lines if "Error:" in line] or lines
        return "\n".join(errors[-SHOWN_LOG_LINES:])
