"""Settings of the libraries underneath."""

import contextlib
import ctypes
import io
import os
import platform
import sys
import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
import transformers

from src.errors import shows_bars

# Options of glibc's malloc, by their numbers in malloc.h, and the highest values that they take.
MALLOC_OPTIONS = {-1: 2**31 - 1, -3: 2**25}  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD


def set_up_libraries() -> None:
    """Quiets transformers and PEFT, and tunes CUDA or, on a CPU, malloc for training."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` makes a web request to count a load
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers may fetch kernels from the Hub
    transformers.logging.set_verbosity_error()  # the faults behind its loading warnings get our own errors
    # Make transformers' progress bars disappear once they are done.
    transformers.logging.set_tqdm_hook(lambda bar, inputs, options: bar(*inputs, **options | {"leave": False}))
    if not shows_bars():
        transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="peft")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples may hold any character
    if torch.cuda.is_available():
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each shape, and our shapes keep changing
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' memory, as a GPU's allocator does. Each pass would otherwise fault its pages in again.
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


@contextlib.contextmanager
def replaced(names: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    """Sets values in a mapping, or in the `vars` of an object, and restores the old values after the block."""
    before = {name: names[name] for name in values if name in names}
    names.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del names[name]
        names.update(before)
