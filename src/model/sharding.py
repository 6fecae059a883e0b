"""A model split among the processes by FSDP2."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from src.devices import is_sharded
from src.model.loading import text_body


def shard(model: Any, layers: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    """Move the model from the host to the processes' devices, a layer at a time."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    # The embeddings stay whole, since the head may share them and runs outside the model's forward.
    rest = {parameter for parameter in model.parameters() if not is_sharded(parameter)}
    for tensor in (*rest, *model.buffers()):
        tensor.data = tensor.data.to(device)
    fully_shard(text_body(model), mesh=mesh, ignored_params=rest)
