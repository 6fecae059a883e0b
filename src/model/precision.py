"""Finding the models that half precision harms."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from src.devices import free_memory, gather
from src.model.loading import devices_of
from src.sequences import Tokens

# The extra loss per token that counts as harm. Most models get up to 0.03 in bf16, and the small Pythias 0.5 to 1.6.
HARMFUL_NATS = 0.2
FLOAT32_SHARE = 0.25  # of free memory. The check is skipped if float32 would grow the weights by more


class NeedsFloat32(Exception):
    """The run must start again in float32. The message says why."""


@torch.no_grad()
def mean_loss(model: Any, texts: Sequence[Tokens]) -> float:
    """Returns the model's mean loss per token. Each text is cut from the left to the length of the shortest."""
    length = min(map(len, texts))
    endings = [torch.from_numpy(text[-length:]) for text in texts]
    ids = torch.stack(endings).long().to(model.device)
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten()).item()


def check_half_precision(model: Any, texts: Sequence[Tokens]) -> None:
    """Raises NeedsFloat32 if the model's loss on the texts is much higher in half precision than in float32.

    The check is skipped if the model spans several devices, or if float32 weights would not fit. Each tensor gets its
    dtype back afterwards.
    """
    tensors = itertools.chain(model.parameters(), model.buffers())
    narrow = [(tensor, tensor.dtype) for tensor in tensors if tensor.dtype in (torch.bfloat16, torch.float16)]
    growth = sum(tensor.nbytes for tensor, _ in narrow)  # float32 doubles their size
    fits = len(devices_of(model)) <= 1 and growth < FLOAT32_SHARE * free_memory(model.device)
    if not all(gather([fits])):  # in every process
        return

    half_loss = mean_loss(model, texts)
    for tensor, _ in narrow:
        tensor.data = tensor.data.float()
    full_loss = mean_loss(model, texts)
    for tensor, dtype in narrow:
        tensor.data = tensor.data.to(dtype)

    is_harmless = half_loss < full_loss + HARMFUL_NATS  # false for a loss that has overflowed
    if not all(gather([is_harmless])):
        raise NeedsFloat32(
            f"On your data, this model's loss is {half_loss:.2f} in half precision and {full_loss:.2f} in float32, "
            "so the run takes --dtype float32."
        )
