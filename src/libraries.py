"""Settings of the libraries underneath, and passing changes to them."""

import contextlib
import ctypes
import importlib.util
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
import transformers
from torch import nn

from src.errors import shows_bars

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def set_up_libraries() -> None:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    transformers.logging.set_verbosity_error()  # what its loading warnings hint at is checked here, as errors
    transformers.logging.set_tqdm_hook(lambda bar, inputs, options: bar(*inputs, **options | {"leave": False}))
    if not shows_bars():
        transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="peft")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples may hold any character
    if torch.cuda.is_available():
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and ours change all the time
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' memory, as a GPU's allocator does. Each pass would otherwise fault its pages in again.
        for option, size in ((M_TRIM_THRESHOLD, 2**31 - 1), (M_MMAP_THRESHOLD, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)


@contextlib.contextmanager
def replaced(names: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    """Other values in a table, or in the `vars` of an object, for a while."""
    before = {name: names[name] for name in values if name in names}
    names.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del names[name]
        names.update(before)


def forward_name(module: nn.Module) -> str:
    """The method to replace. On several GPUs, accelerate's `forward` moves the input and then calls the old one."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def import_bitsandbytes() -> None:
    """On import it asks the Hub for an inference kernel, which stalls a host without network. Deny it that."""

    def refuse(*_: Any, **__: Any) -> None:
        raise ImportError

    if "bitsandbytes" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
        with replaced(vars(importlib.import_module("kernels")), get_kernel=refuse):
            importlib.import_module("bitsandbytes")
