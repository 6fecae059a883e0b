"""The base's own checkpoint with some weights changed, written one shard at a time."""

import copy
import functools
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from src.errors import UserError
from src.files import write_json
from src.model.loading import empty_model
from src.model.sources import Source

Change = Callable[[Tensor], Tensor]  # from a weight of the base to the trained weight, in fp32
ROUNDING_CHUNK = 2**22  # numbers at a time, which bounds the temporary tensors
OPEN_SHARDS = 2  # a group's tensors may lie on both sides of a shard's end


def round_without_bias(weight: Tensor, dtype: torch.dtype, seed: int, name: str) -> Tensor:
    """Rounds stochastically to `dtype`, since rounding to the nearest value would erase small updates.

    `seed` and the weight's `name` together decide the random numbers.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    exact = weight.detach().cpu().contiguous()
    rounded = exact.to(dtype, copy=True)
    for part, near in zip(exact.view(-1).split(ROUNDING_CHUNK), rounded.view(-1).split(ROUNDING_CHUNK), strict=True):
        error = part - near
        far = torch.nextafter(near, torch.where(error > 0, math.inf, -math.inf).to(dtype))
        gap = (far.float() - near).abs()
        # The farther neighbour is taken with probability |error| / gap, so the mean is the exact value.
        take_far = torch.rand(part.shape, generator=generator) * gap < error.abs()
        near.copy_(torch.where(take_far, far, near))
    return rounded


class StoredWeights:
    """The base's tensors as its files hold them. On loading, transformers may rename, join and split these tensors.

    A tensor has a "key" in the files, and a weight has a "name" in the loaded model. A group is the keys that are
    converted together, and is known by the name of the resulting weight.
    """

    def __init__(self, base: Source) -> None:
        self.model = empty_model(base)  # on the meta device
        self.shards = base.shards()
        self.read = functools.lru_cache(OPEN_SHARDS)(transformers.modeling_utils.load_state_dict)
        self.shard_of: dict[str, Path] = {}
        self.empty: dict[str, Tensor] = {}  # every tensor, on the meta device
        for shard in self.shards:
            tensors = transformers.modeling_utils.load_state_dict(shard, map_location="meta")
            self.empty |= tensors
            self.shard_of |= dict.fromkeys(tensors, shard)

        transforms = conversion_mapping.get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
        self.converters: dict[str, core_model_loading.WeightConverter] = {}  # by pattern
        for converter in converters:
            self.converters |= dict.fromkeys(converter.source_patterns, converter)

        # For each group, a map from each key to its converter's pattern. A key that needs no converter has None.
        self.groups: dict[str, dict[str, str | None]] = defaultdict(dict)
        model_weights = self.model.state_dict()
        prefix = self.model.base_model_prefix
        for key in sorted(self.empty, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(key, renamings, converters, prefix, model_weights)
            # A key that the model has no weight for joins no group.
            if name in model_weights:
                self.groups[name][key] = pattern
            elif key in model_weights:  # the model uses the stored key as the name, without the renaming
                self.groups[key][key] = None

    @property
    def tied(self) -> dict[str, str]:
        """A map from each tied output head's name to the name of the embeddings that the head shares."""
        return self.model.all_tied_weights_keys

    def rounding_name(self, group: str, key: str) -> str:
        """Returns the key that seeds a tensor's rounding. Tied weights get the same key, and so stay equal."""
        embeddings = self.tied.get(group)
        if embeddings in self.groups:  # the group is a tied head, so it takes the embeddings' key
            return next(iter(self.groups[embeddings]))
        return key

    def convert(self, group: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Converts a group's stored tensors, and returns them by name as the model holds them."""
        key, pattern = next(iter(self.groups[group].items()))
        if pattern is None:
            return {group: tensors[key]}
        converter = copy.deepcopy(self.converters[pattern])  # groups share a converter, and `add_tensor` changes it
        for key, pattern in self.groups[group].items():
            converter.add_tensor(group, key, pattern, tensors[key])
        converted = converter.convert(group, model=self.model, config=self.model.config)
        # A result may be a tensor in a list, which transformers' own loading unwraps in the same way.
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def changed(self, group: str, changes: dict[str, Change]) -> dict[str, Tensor]:
        """Returns a group's tensors after the changes, in fp32, under their keys in the files."""
        stored = {key: self.read(self.shard_of[key])[key].to(torch.float32, copy=True) for key in self.groups[group]}
        needs_conversion = any(self.groups[group].values())
        if not needs_conversion:
            return {key: changes[group](tensor) for key, tensor in stored.items()}
        # A change applies to a weight as the model holds it. Conversion only rearranges numbers, so the numbers'
        # indices are converted in their place. The converted indices say where in `joined` each weight's numbers lie.
        joined = torch.cat([tensor.flatten() for tensor in stored.values()])
        sizes = [tensor.numel() for tensor in stored.values()]

        def as_stored(flat: Tensor) -> dict[str, Tensor]:
            return {key: part.view(stored[key].shape) for key, part in zip(stored, flat.split(sizes), strict=True)}

        stored_indices = as_stored(torch.arange(len(joined)))
        for name, indices in self.convert(group, stored_indices).items():
            if name in changes:
                joined[indices] = changes[name](joined[indices])
        return as_stored(joined)


def write_weights(stored: StoredWeights, changes: dict[str, Change], folder: Path, seed: int) -> bool:
    """Writes the base's shards with the changes. Returns whether the head had to be untied from the embeddings.

    `changes` is by the weights' names in the model. `seed` is for the stochastic rounding.
    """
    # For each group, the names of the weights that the group is converted to.
    names_in = {group: stored.convert(group, stored.empty).keys() for group in stored.groups}
    writable = {*stored.tied, *stored.tied.values(), *itertools.chain(*names_in.values())}
    unmatched = changes.keys() - writable
    if unmatched:
        raise UserError(f"--base: its files have no place for the trained {min(unmatched)}.")

    index: dict[str, str] = {}
    size = 0
    is_untied = False
    for shard in stored.shards:
        tensors = dict(stored.read(shard))
        for group, keys in stored.groups.items():
            if tensors.keys().isdisjoint(keys):
                continue
            is_trained = bool(names_in[group] & changes.keys())
            trained = stored.changed(group, changes) if is_trained else {}
            for head, weight in untied_heads(stored, group, changes, tensors, trained):
                is_untied = True
                # A head that the files hold is a group too, and is written when the outer loops reach that group.
                # Any other head is added to this shard, beside the embeddings.
                if head not in stored.groups:
                    (key,) = keys  # the embeddings' key
                    tensors[head] = round_without_bias(weight, tensors[key].dtype, seed, key)
            for key in trained.keys() & tensors.keys():  # the group's other keys are in another shard
                name = stored.rounding_name(group, key)
                tensors[key] = round_without_bias(trained[key], tensors[key].dtype, seed, name)
        file_name = write_shard(tensors, shard, folder)
        index |= dict.fromkeys(tensors, file_name)
        size += sum(tensor.nbytes for tensor in tensors.values())
        stored.read.cache_clear()
    if set(index.values()) != {"model.safetensors"}:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": index})
    return is_untied


def untied_heads(
    stored: StoredWeights,
    group: str,
    changes: dict[str, Change],
    tensors: dict[str, Tensor],
    trained: dict[str, Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and fp32 weight of each head that was tied to the embeddings `group`, and now differs from them.

    `tensors` has the base's embeddings. `trained` has the trained embeddings, or is empty if they are unchanged.
    """
    for head, embeddings in stored.tied.items():
        if embeddings != group or changes.keys().isdisjoint((head, embeddings)):
            continue
        (key,) = stored.groups[group]
        head_weight = tensors[key].to(torch.float32, copy=True)  # a tied head starts as the base's embeddings
        if head in changes:
            head_weight = changes[head](head_weight)
        if not torch.equal(head_weight, trained.get(key, tensors[key].float())):
            yield head, head_weight


def write_shard(tensors: dict[str, Tensor], original: Path, folder: Path) -> str:
    """Writes a shard as safetensors, whatever the format of the `original` file. Returns the new file's name."""
    name = original.name.replace("pytorch_model", "model").replace(".bin", ".safetensors")
    if original.suffix == ".bin":  # a .bin file may hold one tensor under two keys
        tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / name, {"format": "pt"})
    return name
