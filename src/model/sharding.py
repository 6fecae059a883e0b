"""A model split among the processes by FSDP2."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from src.devices import is_sharded
from src.model.loading import text_body


def move_to(device: torch.device, weights: Iterable[Tensor]) -> None:
    """Moves weights to the device in place. Trainable weights become fp32 copies on the way."""
    for weight in weights:
        dtype = torch.float32 if weight.requires_grad else weight.dtype
        weight.data = weight.data.to(device, dtype, copy=weight.requires_grad)


def shard(model: Any, layers: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    """Moves the model from the host into FSDP shards, a layer at a time. Layers are gathered in the compute type.

    On the host the weights are still the checkpoint's files, mapped into memory once for all processes.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for layer in layers:
        move_to(device, layer.parameters())
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    # The embeddings stay whole, since the head may be tied to them, and the head runs outside the model's forward.
    rest = {parameter for parameter in model.parameters() if not is_sharded(parameter)}
    move_to(device, [*rest, *model.buffers()])
    # This shards nothing more. It makes the body FSDP's root, through which the layers share streams and prefetch.
    fully_shard(text_body(model), mesh=mesh, ignored_params=rest)
