"""A model's or an adapter's files, in a folder or at one commit of a Hub repository."""

import copy
import dataclasses
import functools
import json
import sys
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import transformers

from src.errors import UserError, blame, first_line, say
from src.options import ModelOptions
from src.sequences import hash_arrays

# A fingerprint takes samples of each shard, since reading whole shards would take as long as loading the model.
FINGERPRINT_BLOCKS = 256
FINGERPRINT_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Source:
    name: str  # a path, or a name on the Hub
    commit: str | None  # None for a folder
    flag: str  # the command-line flag that gave the name, for messages
    trust_remote_code: bool

    @staticmethod
    def find(name: str, flag: str, options: ModelOptions, marker: str = "config.json") -> "Source":
        """Locates a folder or a Hub repository that holds the file `marker`."""
        # `options.commits` pins each repository to the commit that the run first saw.
        source = Source(name, dict(options.commits).get(name), flag, options.trust_remote_code)
        path = source.file(marker)
        if path and Path(name).is_dir():
            return source
        if path:  # the Hub's cache keeps the marker in a folder that is named after the commit
            return dataclasses.replace(source, commit=path.parent.name)
        if marker == "config.json" and source.file("adapter_config.json"):
            raise UserError(f"{source} is an adapter. Pass its base model here, and it as --sft-adapter.")
        raise UserError(f"{source}: no {marker} there. Check the path or the Hub name, the network and HF_TOKEN.")

    def __str__(self) -> str:
        return f"{self.flag} {self.name}"

    @property
    def loading(self) -> dict[str, Any]:
        """The keyword arguments that every `from_pretrained` of this source needs."""
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> Path | None:
        """Returns a file's local path, or None if it doesn't exist.

        Where the Hub can't be reached, a file that isn't cached counts as missing. An error from the Hub is raised.
        """
        if Path(self.name).exists() or self.name.startswith(("/", ".", "~")):
            path = Path(self.name, name)
            return path if path.is_file() else None
        return self.hub_file(name)

    def hub_file(self, name: str) -> Path | None:
        hub_errors = huggingface_hub.errors
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.commit))
        except hub_errors.GatedRepoError as error:
            raise UserError(f"{self} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            return None
        except Exception as error:
            # huggingface_hub may wrap a failed request's error in another, so the status may be on the cause.
            cause: BaseException = error
            if error.__cause__ and not hasattr(error, "response"):
                cause = error.__cause__
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == HTTPStatus.NOT_FOUND:
                return None
            # The cache also records which files a commit lacks. A cached file would have been returned above.
            is_known_missing = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.commit)
            if is_known_missing:
                return None
            is_unreachable = status is None and isinstance(error, hub_errors.LocalEntryNotFoundError)
            if is_unreachable:
                if name == "tokenizer_config.json":  # only `tokenizer_source` asks for this file, of an adapter
                    say(f"{self}: the Hub can't be reached and no tokenizer of it is cached. Taking the base's.")
                return None
            raise UserError(f"{self}: the Hub failed on {name}: {first_line(cause)} Run again later.") from error

    @functools.cached_property
    def whole_config(self) -> Any:
        with blame(str(self)):
            return transformers.AutoConfig.from_pretrained(self.name, **self.loading)

    @functools.cached_property
    def config(self) -> Any:
        """The text model's config, with the quantization and dtype from the top level of a multimodal config."""
        text = copy.deepcopy(self.whole_config.get_text_config())
        for name in ("quantization_config", "dtype"):
            at_top = getattr(self.whole_config, name, None)
            setattr(text, name, at_top or getattr(text, name, None))
        return text

    def tokenizer(self) -> Any:
        # The template is fetched first, since transformers would mistake a Hub error for a missing template.
        self.file("chat_template.jinja")
        with blame(f"the tokenizer of {self.name}"):
            return transformers.AutoTokenizer.from_pretrained(self.name, **self.loading)

    def shards(self) -> list[Path]:
        for name in ("model.safetensors", "pytorch_model.bin"):
            path = self.file(name)
            if path:
                return [path]
            index = self.file(f"{name}.index.json")
            if index:
                names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                # A missing shard keeps its expected path, so that the error on opening it names the shard.
                return [self.file(shard) or index.with_name(shard) for shard in names]
        return []

    def fingerprint(self) -> str | None:
        """Hashes samples of a folder's weights. A Hub model gives None, since its commit identifies it."""
        if self.commit:
            return None
        with blame(str(self)):
            shards = [np.memmap(shard, mode="r") for shard in self.shards()]
        blocks = []
        for data in shards:
            stride = len(data) // FINGERPRINT_BLOCKS + 1
            blocks += [data[at : at + FINGERPRINT_BLOCK_BYTES] for at in range(0, len(data), stride)]
        return hash_arrays(blocks)

    def stop_ids(self) -> list[int]:
        eos = self.generation_config().eos_token_id
        ids = eos if isinstance(eos, list) else [eos]
        return [index for index in ids if index is not None]

    def generation_config(self) -> Any:
        if self.file("generation_config.json"):
            return transformers.GenerationConfig.from_pretrained(self.name, revision=self.commit)
        return transformers.GenerationConfig.from_model_config(self.whole_config)


def tokenizer_source(base: Source, adapter: Source | None) -> Source:
    """Returns the adapter if it has a tokenizer, since SFT often adds the template, and else the base."""
    if adapter and adapter.file("tokenizer_config.json"):
        return adapter
    return base


def context_length(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or sys.maxsize
