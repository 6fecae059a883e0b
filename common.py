"""What the training scripts share. Nothing here runs by itself.

Generated from src/ by tools/build_common.py: edit there. docs/architecture.md is the map.
"""

import gc

gc.disable()  # collections during these imports free little, and take a tenth of a run's start
import argparse
import ast
import asyncio
import atexit
import bisect
import concurrent.futures
import contextlib
import copy
import csv
import ctypes
import dataclasses
import datetime
import difflib
import enum
import fnmatch
import functools
import glob
import gzip
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import io
import itertools
import json
import linecache
import logging
import math
import os
import pickle
import platform
import queue
import random
import re
import secrets
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
import unicodedata
import warnings
import weakref
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from http import HTTPStatus
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from types import FrameType
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TextIO, TypeVar, overload
import accelerate
import filelock
import httpx2
import huggingface_hub
import jinja2
import numpy as np
import peft
import psutil
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import yaml
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, transformers_weight_conversion
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm
from transformers import conversion_mapping, core_model_loading
from transformers.activations import ACT2FN
from transformers.integrations.moe import batched_mm_experts_forward
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, Bnb4BitHfQuantizer
gc.enable()


# ---- src/errors.py ---------------------------------------------------------------------------------------------------
# What the user is told: mistakes in the input, and progress.

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line break


class UserError(Exception):
    """A mistake in the input. Its message names the cause and what to do."""


class NothingToTrain(Exception):
    """Ends a command early, without an error: its work is done."""


class Stopped(SystemExit):
    """A signal has ended the run."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def shows_bars() -> bool:
    return sys.stderr.isatty() and is_main_process()


def printable(text: str) -> str:
    """Spells out control characters, so that data can't steer the terminal."""
    return CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


RECORDINGS: list[list[str]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """Collects the lines that `say` is given inside the block. A process that prints nothing collects them too."""
    RECORDINGS.append([])
    try:
        yield RECORDINGS[-1]
    finally:
        RECORDINGS.pop()


def say(text: str) -> None:
    """Prints a line from the main process, without breaking a progress bar."""
    for lines in RECORDINGS:
        lines.append(text)
    if is_main_process():
        with contextlib.suppress(OSError):  # a closed terminal must not cost the checkpoint
            tqdm.write(printable(text))
            sys.stdout.flush()


def first_line(error: BaseException) -> str:
    """Returns the first line of the error's message or, for an empty message, the name of the error's type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def blame(subject: str, advice: str = "") -> Iterator[None]:
    """Turns any error inside the block into a UserError that names `subject`, such as a flag, and gives `advice`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{subject}: {first_line(error)} {advice}".strip()) from error


# ---- src/flags.py ----------------------------------------------------------------------------------------------------
# From the fields of frozen dataclasses to a command line.


def bounded(kind: type, low: float, high: float = math.inf, *, ends: str = "[]") -> Callable[[str], float]:
    """Returns an argparse type for a finite number in an interval. In `ends`, a round bracket excludes that end."""
    excludes_low = ends[0] == "("
    excludes_high = ends[1] == ")"
    limits = f"above {low}" if excludes_low else f"at least {low}"
    if high < math.inf:
        limits += f" and below {high}" if excludes_high else f" and at most {high}"

    def number(text: str) -> float:
        value = kind(text)
        is_within = math.isfinite(value) and low <= value <= high
        is_excluded = (excludes_low and value == low) or (excludes_high and value == high)
        if not is_within or is_excluded:
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return number


COUNT = bounded(int, 1)
POSITIVE = bounded(float, 0, ends="(]")
NON_NEGATIVE = bounded(float, 0)
SHARE = bounded(float, 0, 1, ends="[)")
SWITCH = argparse.BooleanOptionalAction


def flag(default: Any, text: str, *, free: bool = False, needs: str = "", unless: str = "", **parsing: Any) -> Any:
    """Declares a field that is set from the command line. A default of None is worked out later, or means "none".

    `text`: the flag's help.
    `free`: a resume may change the flag. For flags that don't affect the weights, or that the data's hash covers.
    `needs`: field names, with spaces between. The flag has no effect unless one of these fields is on.
    `unless`: field names, with spaces between. The flag has no effect if one of these fields is on.

    `parsing` goes to argparse's `add_argument`, except for two keywords:
    `neutral`: the value to assume for a run that was saved before the flag existed. If left out, it is `default`.
    `repeats`: the flag takes several values, even though `default` is not ().
    """
    neutral = parsing.pop("neutral", default)
    if default is False:
        parsing.setdefault("action", "store_true")
    if parsing.pop("repeats", default == ()):
        parsing |= {"action": "extend", "nargs": "+"}
    metadata = {
        "help": text,
        "free": free,
        "needs": needs.split(),
        "unless": unless.split(),
        "neutral": neutral,
        "parsing": parsing,
    }
    return dataclasses.field(default=default, metadata=metadata)


def spelled(name: str) -> str:
    """Turns a field's name into its flag: max_steps into --max-steps."""
    return f"--{name.replace('_', '-')}"


def flags_of(groups: Iterable[Any]) -> dict[str, dataclasses.Field]:
    """Returns the fields that were declared with `flag`, by name. `groups` are dataclasses or their instances."""
    flags = {}
    for group in groups:
        for field in dataclasses.fields(group):
            if field.metadata:
                flags[field.name] = field
    return flags


def add_flag(section: Any, field: dataclasses.Field, default: object, text: str | None) -> None:
    """Adds a flag to a section of a parser. `text`, if given, replaces the field's help.

    `default` is only shown in the help. argparse gets no default, so that parsing returns only the given flags.
    """
    text = text or field.metadata["help"]
    parsing = field.metadata["parsing"]
    if parsing.get("action") is SWITCH and default is not None:
        text += " (default: on)" if default else " (default: off)"
    elif default not in (None, ()) and default is not False:
        text += f" (default: {default})"
    if "type" in parsing:
        parsing = {"metavar": "N"} | parsing
    section.add_argument(spelled(field.name), default=argparse.SUPPRESS, help=text, **parsing)


def ignored_flags(groups: Sequence[object], values: Mapping[str, object], argv: Sequence[str]) -> Iterator[str]:
    """Yields a sentence for each given flag that has no effect, and for each single-valued flag that is repeated.

    `groups` are dataclasses of flags, and `values` has all their values by name. See `flag` for `needs` and `unless`.
    """

    def is_on(name: str) -> bool:
        return bool(values.get(name)) and values[name] != "none"

    without_values = [word.partition("=")[0] for word in argv]
    counts = Counter(word.replace("--no-", "--", 1) for word in without_values)  # --no-x counts as --x
    for name, field in flags_of(groups).items():
        times_given = counts[spelled(name)]
        if not times_given:
            continue
        may_repeat = field.metadata["parsing"].get("nargs") == "+"
        if times_given > 1 and not may_repeat:
            yield f"{spelled(name)} is given more than once: {values[name]} counts."
        needs = field.metadata["needs"]
        if needs and not any(map(is_on, needs)):
            yield f"{spelled(name)} has no effect without {spelled(needs[0])}."
        for other in filter(is_on, field.metadata["unless"]):
            yield f"{spelled(name)} has no effect with {spelled(other)}."


# ---- src/sequences.py ------------------------------------------------------------------------------------------------
# Token sequences, and the examples that a forward pass takes.

T = TypeVar("T")
Tokens = np.ndarray  # one sequence of ids, as int32: an eighth of a list's memory
NO_ANSWER = (np.zeros(1, np.int32),)  # a dummy answer, for getting the hidden state at the prompt's end


class Example(NamedTuple):
    """A prompt and its alternative answers: two for a preference pair, and none for an RL prompt."""

    prompt: Tokens
    answers: tuple[Tokens, ...]


def sequences_of(examples: Sequence[Example]) -> list[tuple[Tokens, Tokens]]:
    """Returns a (prompt, answer) pair for each answer of each example."""
    return [(prompt, answer) for prompt, answers in examples for answer in answers]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the two sequences' common prefix."""
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields the items in lists of `size`. The last list may be shorter."""
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def shuffled_epochs(count: int, seed: int) -> Iterator[list[int]]:
    """Yields a new permutation of `count` indices for each epoch, without end."""
    generator = np.random.default_rng(seed)
    return (generator.permutation(count).tolist() for _ in itertools.count())


def mean_of_known(values: Iterable[float]) -> float:
    """Returns the mean of the values that are not NaN, or 0 if there are none."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / max(len(known), 1)


def hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes() + b"end")
    return digest.hexdigest()[:16]


# ---- src/options.py --------------------------------------------------------------------------------------------------
# The flags that all scripts share, in typed and frozen groups.
#
# In `flag`, `free` says that a resumed run may change the value. A flag has an effect only together with one of the flags
# in `needs`, and never with a flag in `unless`. A field without `flag` is set by code. A group's docstring is its title
# in --help. A recipe is a training script.

NEW_LORA = "adapter full_finetune"  # with either flag no new LoRA is made, so --lora-r and the like have no effect


@dataclass(frozen=True)
class DataOptions:
    """data"""

    data: tuple[str, ...] = flag((), "files, globs, folders or a Hub data set; by default a small sample", free=True)
    data_weights: tuple[float, ...] = flag(
        (), "how often an epoch takes each source in --data: 2 is twice, and 0.5 half of it", type=POSITIVE, free=True
    )
    max_samples: int | None = flag(None, "read only the first records of each source in --data", type=COUNT, free=True)
    data_config: str | None = flag(None, "configuration of a Hub data set, for --data and --eval-data", free=True)
    split: str | None = flag(None, "split of a folder or Hub data set; by default train", free=True)
    eval_data: tuple[str, ...] = flag((), "held-out data, instead of a share of --data", free=True)
    eval_split: str | None = flag(None, "split of --eval-data; by default test", free=True, needs="eval_data")
    eval_fraction: float = flag(
        None, "share of prompts held out; by default 0.05, up to 500 prompts", type=SHARE, unless="eval_data"
    )
    columns: str | None = flag(None, "your columns' names, as prompt=text,chosen=a,rejected=b", free=True)
    labels: str | None = flag(
        None,
        "what numbers mean, where the file doesn't settle it: a winner's number, or a rank",
        choices=["from-0", "from-1", "first-won", "low-wins", "high-wins"],
        free=True,
    )
    all_pairs: bool = flag(False, "of several judged answers, compare all and not only the best and the worst")
    system_prompt: str | None = flag(None, "system message for records that have none", metavar="TEXT", free=True)
    chat_template: str | None = flag(None, "Jinja file that replaces the template", metavar="FILE", free=True)
    template_options: str | None = flag(None, 'for the chat template, as {"enable_thinking": false}', metavar="JSON")
    raw: bool = flag(False, "use the text as it is, without a chat template")
    max_length: int = flag(None, "tokens of a prompt and one answer; at most the model's context", type=COUNT)
    max_prompt_length: int = flag(None, "tokens that a long prompt is cut to", type=COUNT)
    dry_run: bool = flag(False, "show what would be trained on and what it takes, and stop", free=True)
    export_data: str | None = flag(None, "write the cleaned records as JSONL, and stop", metavar="FILE", free=True)
    sample: Path | None = None  # the script's data where --data is not given
    evaluates_all: bool = False  # --eval-only scores all of the data, since no flag says which part is held out
    tool_schemas: str | None = None  # as JSON: the tools of every prompt, which replace the records' tools
    date: str | None = None  # the day on which the run began, for a template that prints the date
    exact_prompts: bool = False  # for runs begun in version 0.3.0 or before: only equal prompts are held out together
    adds_template: bool | None = None  # to a tokenizer without a chat template. With None, the data decides


@dataclass(frozen=True)
class ModelOptions:
    """model"""

    base: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder of the base model")
    sft_adapter: str | None = flag(None, "LoRA that stays frozen under the new one and is part of the output")
    adapter: str | None = flag(
        None, "LoRA that is trained further: a result or a checkpoint. --eval-only compares several", repeats=True
    )
    allow_other_base: bool = flag(False, "accept adapters that name another base model", free=True)
    full_finetune: bool = flag(False, "train all weights, not a LoRA")
    lora_r: int = flag(16, "rank of a new LoRA", type=COUNT, unless=NEW_LORA)
    lora_alpha: int = flag(32, "alpha of a new LoRA", type=COUNT, unless=NEW_LORA)
    rslora: bool = flag(False, "scale a new LoRA by alpha / sqrt(r), not alpha / r", action=SWITCH, unless=NEW_LORA)
    lora_targets: str = flag("all-linear", "layer names, as q_proj,v_proj; also router and lm_head", unless=NEW_LORA)
    dtype: str = flag(None, "by default bfloat16 where the device has it", choices=["bfloat16", "float16", "float32"])
    quantize: str = flag(None, "of the base; by default nf4 only where a GPU is too small", choices=["nf4", "none"])
    cuda_kernels: bool = flag(True, "flash attention, fused norms and CUDA graphs", action=SWITCH, free=True)
    shard: bool = flag(False, "under torchrun, split the model over the processes with FSDP2")
    trust_remote_code: bool = flag(False, "run code that comes with the model", free=True)
    further_adapters: tuple[str, ...] = ()  # after the first --adapter
    lora_dropout: float = 0.0  # a recipe may offer --lora-dropout to set this
    stays_on_device: bool = True  # False on a TPU: the model moves after loading, and the compiler joins operators
    commits: tuple[tuple[str, str], ...] = ()  # of the Hub repositories, as the run first found them


@dataclass(frozen=True)
class TrainingOptions:
    """training"""

    batch_size: int = flag(None, "examples a step, over all devices", type=COUNT)
    lr: float = flag(None, "peak learning rate; by default from how far an update moves the model", type=POSITIVE)
    lr_schedule: str = flag("linear", "after the warm-up", choices=["cosine", "linear", "constant"])
    warmup: float = flag(0.0, "share of the steps spent warming up", type=SHARE)
    max_grad_norm: float = flag(1.0, "gradients are clipped to this norm", type=POSITIVE)
    weight_decay: float = flag(0.0, "of AdamW, on matrices", type=NON_NEGATIVE)
    adam_beta1: float = flag(0.9, "decay of Adam's mean of the gradients", type=SHARE)
    adam_beta2: float = flag(0.999, "decay of Adam's mean of their squares", type=SHARE)
    epochs: float | None = flag(None, "passes over the data", type=POSITIVE, unless="max_steps")
    max_steps: int | None = flag(None, "number of steps, instead of --epochs", type=COUNT)
    seed: int = flag(42, "for the new LoRA, data order and sampling", type=bounded(int, 0, 2**32 - 1))
    micro_batch_tokens: int | None = flag(None, "tokens a pass; by default from free memory", type=COUNT, free=True)
    gradient_checkpointing: str = flag("auto", "auto: as memory needs", choices=["auto", "on", "off"], free=True)
    eval_steps: int | None = flag(None, "steps between evaluations; by default up to 4 a run", type=COUNT, free=True)
    eval_only: bool = flag(False, "score --adapter, or else --base, on all of the data; train nothing", free=True)
    prompt: str | None = flag(None, "with --eval-only: only answer this text", metavar="TEXT", free=True)
    chat: bool = flag(False, "talk with --adapter, or else --base; train nothing", free=True)


@dataclass(frozen=True)
class OutputOptions:
    """output"""

    output: str | None = flag(None, "folder; by default outputs/RECIPE-HASH", free=True, unless="dry_run")
    config: str | None = flag(None, "YAML file of flags, such as a run's run.yaml", metavar="FILE", free=True)
    save_steps: int = flag(200, "steps between checkpoints; there is also one every 10 minutes", type=COUNT, free=True)
    keep_checkpoints: int = flag(2, "how many of the newest checkpoints stay", type=COUNT, free=True)
    allow_other_data: bool = flag(False, "resume --output although its data has changed", free=True, needs="output")
    allow_other_script: bool = flag(False, "resume --output although the script was edited", free=True, needs="output")
    show_samples: int = flag(
        3,
        "prompts answered in samples.md and in RL's log; 0 also leaves the responses out of evaluation.jsonl",
        type=bounded(int, 0),
        free=True,
    )
    merge: bool = flag(False, "also write merged/: the base with the adapter in it", free=True, unless="eval_only")
    hub_repo: str | None = flag(None, "upload the result to this Hub repository", free=True, unless="eval_only")
    hub_public: bool = flag(False, "make that repository public", free=True)
    report_to: str = flag("none", "where metrics also go", choices=["none", "wandb", "tensorboard"], free=True)
    run_name: str | None = flag(None, "the run's name in that tracker", free=True, needs="report_to")


@dataclass(frozen=True)
class Options:
    """The shared groups of flags, and a recipe's own groups. `options[Group]` gives the group of that class."""

    recipe: str  # the recipe's name, such as "dpo"
    groups: tuple[Any, ...]  # an instance of each dataclass of flags
    given: frozenset[str]  # the fields that the user has set
    command: str  # the command line, as a shell would take it
    without: tuple[str, ...] = ()  # shared flags that the recipe lacks
    script: str | None = None  # a hash, if the script is not as it was released
    loaded: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)  # a cache of data and user code

    def __getitem__(self, kind: type[T]) -> T:
        return next(group for group in self.groups if isinstance(group, kind))

    @property
    def data(self) -> DataOptions:
        return self[DataOptions]

    @property
    def model(self) -> ModelOptions:
        return self[ModelOptions]

    @property
    def training(self) -> TrainingOptions:
        return self[TrainingOptions]

    @property
    def output(self) -> OutputOptions:
        return self[OutputOptions]

    def values(self) -> dict[str, Any]:
        """Returns the fields of all groups in one dict, by name."""
        return {name: value for group in self.groups for name, value in vars(group).items()}

    def replace(self, **values: Any) -> "Options":
        """Returns the options with these values, each set in the group that has a field of that name."""
        groups = []
        for group in self.groups:
            own = {name: value for name, value in values.items() if name in vars(group)}
            groups.append(dataclasses.replace(group, **own))
        return dataclasses.replace(self, groups=tuple(groups))

    def fill(self, **defaults: Any) -> "Options":
        """Returns the options with these values for the fields that are still None."""
        values = self.values()
        return self.replace(**{name: value for name, value in defaults.items() if values[name] is None})


# ---- src/suggestions.py ----------------------------------------------------------------------------------------------
# What a user may have meant by a flag that doesn't exist.

LEAST_LIKENESS = 0.6
# Maps TRL's names to ours. A key may hold several TRL names, separated by spaces.
TRL_NAMES = {
    "model_name_or_path model": "base",
    "dataset_name dataset": "data",
    "dataset_config": "data_config",
    "dataset_train_split": "split",
    "dataset_test_split": "eval_split",
    "output_dir resume_from_checkpoint": "output",
    "per_device_train_batch_size gradient_accumulation_steps": "batch_size",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_schedule",
    "warmup_steps warmup_ratio": "warmup",
    "num_train_epochs": "epochs",
    "total_episodes": "max_steps",
    "bf16 fp16 torch_dtype": "dtype",
    "load_in_4bit": "quantize",
    "activation_checkpointing": "gradient_checkpointing",
    "use_rslora": "rslora",
    "lora_target_modules": "lora_targets",
    "save_total_limit": "keep_checkpoints",
    "push_to_hub hub_model_id": "hub_repo",
    "max_seq_length": "max_length",
    "chat_template_path": "chat_template",
    "chat_template_kwargs": "template_options",
    "loss_type importance_sampling_level": "loss",
    "center_rewards_coefficient": "center_weight",
    "undesirable_weight": "bad_weight",
    "simpo_gamma": "simpo_margin",
    "reward_funcs": "reward_function",
    "reward_model_name_or_path reward_model_path": "reward_model",
    "num_generations": "samples_per_prompt",
    "max_completion_length response_length": "max_new_tokens",
    "num_iterations num_ppo_epochs": "ppo_epochs",
    "num_mini_batches": "mini_batch_size",
    "beta": "kl_coef",
    "epsilon cliprange": "clip",
    "epsilon_high": "clip_high",
    "mask_truncated_completions": "mask_cut_off",
    "use_vllm vllm_server_base_url": "vllm",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "max_turns",
    "teacher_model_name_or_path": "teacher",
    "lam": "gae_lambda",
    "cliprange_value": "value_clip",
    "vf_coef": "value_weight",
}


def unknown_flag(given: str, known: Collection[str]) -> str:
    """Returns a message that suggests the `known` field whose name, ours or TRL's, is nearest to `given`."""
    name = given.lstrip("-").replace("-", "_")
    meanings: dict[str, str] = {}
    for trl_names, ours in TRL_NAMES.items():
        if ours in known:
            meanings |= dict.fromkeys(trl_names.split(), ours)
    meanings |= {ours: ours for ours in known}
    nearest = difflib.get_close_matches(name, meanings, n=1, cutoff=LEAST_LIKENESS)
    if not nearest:
        return f"this script has no flag {given}. --help lists those that it has."
    return f"this script has no flag {given}. Did you mean {spelled(meanings[nearest[0]])}?"


# ---- src/config_files.py ---------------------------------------------------------------------------------------------
# Flags in a YAML file: reading --config, and writing the run.yaml that repeats a run.

RUN_CONFIG = "run.yaml"
# A repeated run gets a new folder and name, so that it replaces nothing of the first run.
NOT_REPEATED = ("config", "output", "hub_repo", "hub_public", "run_name", "allow_other_data", "allow_other_script")
RUN_LENGTHS = {"epochs", "max_steps"}  # either flag on the command line overrides both flags in a config file
CHOSEN_BY_MACHINE = ("dtype", "quantize", "teacher_quantize", "batch_size")


class TextLoader(yaml.BaseLoader):
    """Keeps every value as it is written, since YAML's own types would turn `on` into True and `010` into 8."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [spelled(key.value.lstrip("-")) for key, _ in node.value]  # max_steps and max-steps are one flag
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"{name.lstrip('-')} is there twice.")
        return super().construct_mapping(node, deep)


def words_for(action: argparse.Action, written: Any, value: Any) -> list[str]:
    """Turns one entry of a config file into words of a command line.

    `written` is the entry's text as it is in the file, and `value` is that text as YAML parses it.
    """
    flag = action.option_strings[0]
    is_switch = action.nargs == 0
    if is_switch and not isinstance(value, bool):
        raise ValueError(f"{action.dest} is true or false, not {written}.")
    value_is_optional = action.nargs == "?"  # so `true` means the flag on its own
    if isinstance(value, bool) and (is_switch or value_is_optional):
        if value:
            return [flag]
        if isinstance(action, SWITCH):  # argparse's BooleanOptionalAction
            return [action.option_strings[1]]  # the flag's negative form
        return []
    if isinstance(value, dict):
        return [f"{flag}={json.dumps(value)}"]
    if not isinstance(written, list):
        return [f"{flag}={written}"]
    if action.nargs != "+":
        raise ValueError(f"{action.dest} takes one value, not a list.")
    return [f"{flag}={part}" for part in written]


def config_words(path: str, actions: Mapping[str, argparse.Action], overridden: Collection[str]) -> list[str]:
    """Reads a config file, and returns its flags as words of a command line.

    `actions` maps each flag's `dest` to its argparse action. `overridden` names the flags that the user also typed on
    the command line, which are left out.
    """
    if RUN_LENGTHS.intersection(overridden):
        overridden = {*overridden, *RUN_LENGTHS}
    words = []
    with blame(f"--config {path}"):
        text = Path(path).read_text(encoding="utf-8-sig")
        try:
            parsed = yaml.safe_load(text)
            written = yaml.load(text, TextLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if not isinstance(parsed, dict):
            raise ValueError("expected a flag's name and its value on each line, as `max-steps: 100`.")
        # Both have the same entries in the same order. In `written`, keys and values are text, without YAML's types.
        for key, value in zip(written, parsed.values(), strict=True):
            name = key.lstrip("-").replace("-", "_")
            if name not in actions or name == "config":
                raise UserError(f"--config {path}: {unknown_flag(key, actions.keys() - {'config'})}")
            if name not in overridden and value is not None:
                words += words_for(actions[name], written[key], value)
    return words


def run_config(options: Options) -> str:
    """Returns run.yaml: the flags that were given, and those whose default may differ on another machine."""
    entries = {}
    for name, value in options.values().items():
        script_has_flag = name not in options.without
        depends_on_machine = script_has_flag and name in CHOSEN_BY_MACHINE
        if (name in options.given or depends_on_machine) and name not in NOT_REPEATED:
            entries[name.replace("_", "-")] = list(value) if isinstance(value, tuple) else value
    heading = f"# With --config {RUN_CONFIG} and a new --output, this repeats the run.\n"
    return heading + yaml.safe_dump(entries, sort_keys=False, allow_unicode=True)


# ---- src/libraries.py ------------------------------------------------------------------------------------------------
# Settings of the libraries underneath.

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


# ---- src/patches.py --------------------------------------------------------------------------------------------------
# Every place where the kit reaches into a library, for want of a supported hook that is as fast.
#
# tests/test_patches.py fails when a library changes what one of them relies on. `replaced(mapping, **values)` sets those
# values for the time of a `with` block.

Patch = contextlib.AbstractContextManager[Any]
Forward = Callable[..., Any]

# ---- transformers and accelerate


def forward_name(module: nn.Module) -> str:
    """Returns the attribute that holds the module's own forward. On several GPUs, accelerate has wrapped `forward`."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def replace_forward(module: nn.Module, forward: Forward) -> None:
    """Replaces a module's forward for good. A hook could change its inputs and outputs, but not spare it its work."""
    setattr(module, forward_name(module), forward)


def forward_replaced(module: nn.Module, forward: Forward) -> Patch:
    return replaced(vars(module), **{forward_name(module): forward})


def wrapped_forward(module: nn.Module, wrapper: Forward) -> Forward:
    """Returns a forward that calls `wrapper` with the module's present forward, and then its arguments."""
    return functools.partial(wrapper, getattr(module, forward_name(module)))


def model_functions(layer: nn.Module) -> dict[str, Any]:
    """Returns the globals of the file that defines a layer, in which the functions that it calls can be swapped.

    The supported way to swap them in transformers takes only kernels from the Hub.
    """
    return vars(sys.modules[type(layer).__module__])


def nf4_quantizer_replaced(quantizer: type) -> Patch:
    """Swaps in our NF4 quantizer for the time of a `with` block.

    `register_quantizer` refuses a name that is taken, and under another name PEFT would not know the layers.
    """
    return replaced(AUTO_QUANTIZER_MAPPING, bitsandbytes_4bit=quantizer)


# ---- PEFT


@contextlib.contextmanager
def loras_hidden(model: nn.Module) -> Iterator[None]:
    """Puts each LoRA layer's base layer in its place, for the time of a `with` block."""
    children = [(owner, name, child) for owner in model.modules() for name, child in owner.named_children()]
    with contextlib.ExitStack() as stack:
        for owner, name, child in children:
            if isinstance(child, BaseTunerLayer):
                setattr(owner, name, child.get_base_layer())
                stack.callback(setattr, owner, name, child)
        yield


@contextlib.contextmanager
def adding_an_adapter() -> Iterator[None]:
    """Patches PEFT for the time of a `with` block in which a model gets a further adapter."""
    convert_config = transformers_weight_conversion._convert_peft_config_moe

    def convert_for_bare_model(config: Any, model: Any) -> None:
        """Converts the config with the LoRAs hidden, or PEFT mistakes a layer with a LoRA for fused experts."""
        with loras_hidden(model):
            convert_config(config, model)

    def is_in_use() -> bool:
        """Whether bitsandbytes is imported already. If not, no layer uses it, and PEFT can skip the slow import."""
        return bool(sys.modules.get("bitsandbytes"))

    with (
        replaced(vars(peft.tuners.lora.model), is_bnb_available=is_in_use, is_bnb_4bit_available=is_in_use),
        replaced(vars(transformers_weight_conversion), _convert_peft_config_moe=convert_for_bare_model),
    ):
        yield


def set_active_adapters(layer: Any, names: Sequence[str]) -> None:
    """Activates adapters in one layer. PEFT's `set_adapter` would also unfreeze these, and freeze all others."""
    layer._active_adapter = list(names)


def saved_copies(wrapper: Any) -> set[str]:
    """Returns the names of the adapters that hold their own copy of a layer, in PEFT's `modules_to_save` wrapper."""
    return wrapper._adapters


# ---- bitsandbytes


def import_bitsandbytes() -> None:
    """Imports bitsandbytes without its request to the Hub for a kernel, which stalls a host without network."""

    def refuse(*_: object, **__: object) -> None:
        raise ImportError

    if "bitsandbytes" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # or it warns that the kernel failed to load
        with replaced(vars(importlib.import_module("kernels")), get_kernel=refuse):
            importlib.import_module("bitsandbytes")


def keep_nf4_layout(model: nn.Module) -> None:
    """Keeps a pass without gradients from repacking the weights on some CPUs, which makes later gradients wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            setattr(module, "support_avx512bf16_for_cpu", False)  # noqa: B010


# ---- torch


class Segments(NamedTuple):
    """Stretches of queries, each of which attends to one stretch of keys. The tensors are int32."""

    query_starts: Tensor  # [segments + 1]
    key_starts: Tensor  # [segments + 1]
    longest_query: int
    longest_key: int
    key_counts: Tensor | None = None  # [segments]. By default a segment's keys reach to the next one's start


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    *,
    causal: bool = True,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends over [tokens, heads, size]. Returns the output and the scores' log-sum-exp, [heads, tokens].

    This is the kernel behind `varlen_attn`, which takes neither a scale nor a window in torch 2.9. Its causal mask is
    aligned bottom right: a segment's last query sees all its keys, and each earlier query one fewer. With a `window`,
    a query sees only that many keys, its own included.
    """
    output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        segments.query_starts.to(key.device),
        segments.key_starts.to(key.device),
        segments.longest_query,
        segments.longest_key,
        dropout_p=0.0,
        is_causal=causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
        seqused_k=segments.key_counts,
    )
    return output, log_sum


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Calls the kernels behind `scaled_dot_product_attention`, to get the scores' log-sum-exp beside the output.

    The states are [batch, heads, tokens, size], and `mask` is added to the scores.
    """
    if query.is_cpu:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return attend(query, key, value, attn_mask=mask, scale=scale)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    bias = mask.expand(*query.shape[:3], -1)
    output, log_sum, *_ = attend(query, key, value, bias, compute_log_sumexp=True, scale=scale)
    return output, log_sum[:, :, : query.shape[2]]  # which the kernel pads


def has_bf16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def prepacked_linear(weight: Tensor, bias: Tensor | None, usual_rows: int) -> Callable[[Tensor], Tensor]:
    """Returns a linear function whose weight is rearranged only once.

    A CPU's product rearranges the weight in every call, which is up to half the time for a few rows. `usual_rows` is
    the number of input rows that the arrangement is tuned for.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")  # no fused activation


# ---- src/devices.py --------------------------------------------------------------------------------------------------
# The hardware, and the processes that share it.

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


# ---- src/files.py ----------------------------------------------------------------------------------------------------
# Writing files atomically, so that a crash leaves no half-written file under its final name.

PARTIAL = ".partial-"  # begins the name of what is still being written or removed
DISK_FULL = re.compile("No space|quota|file write failed|unexpected pos")  # the last two are torch's wording


def discard(path: Path) -> None:
    """Removes a file or a folder, if it exists."""
    if path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into an exit with advice."""
    try:
        yield
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        advice = "Free space" if DISK_FULL.search(str(error)) else "Mend that"
        raise SystemExit(f"error: can't write {path}: {first_line(error)}. {advice}, then run again.") from error


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden temporary path beside `path`, and removes whatever is left there afterwards."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        with writing(path):
            yield partial
    finally:
        discard(partial)


def put_in_place(partial: Path, path: Path) -> None:
    """Flushes a staged file or folder to the disk, and renames it to `path`."""
    for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
        with open(file, "rb+") as handle:
            os.fsync(handle.fileno())
    if path.is_dir():
        remove_whole(path)
    partial.replace(path)


def remove_whole(path: Path) -> None:
    """Renames a file or folder and then removes it, so that a kill leaves nothing half-removed at `path`."""
    if path.exists():
        hidden = path.with_name(f"{PARTIAL}old-{path.name}")
        path.rename(hidden)
        discard(hidden)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Lets `write` make a file or folder at a temporary path, and then moves what was written to `path`."""
    with staged(path) as partial:
        write(partial)
        put_in_place(partial, path)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def public_name(name: str) -> str:
    """Cuts a local path to its last part, to keep the user's folders private. A Hub name stays whole."""
    before_colon = name.rpartition(":")[0]  # the file of a reward function, which is given as FILE:FUNCTION
    is_local = os.path.exists(name) or os.path.exists(before_colon) or name.startswith(("/", ".", "~"))
    return Path(name).name if is_local else name


# ---- src/parsing.py --------------------------------------------------------------------------------------------------
# A script's command line: its parser, its help, and how its words become options.

# A script's help lists these flags first, if the script has them.
USUAL_FLAGS = (
    *("base", "data", "output", "sft_adapter", "adapter", "teacher", "teacher_prompt"),
    *("reward_function", "reward_model", "reward_adapter", "tools", "environment", "max_new_tokens", "max_length"),
    *("epochs", "max_steps", "batch_size", "lr", "eval_data", "dry_run", "eval_only", "chat", "merge", "config"),
)


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raises a one-line error, where argparse would print the usage of every flag first."""
        raise UserError(message)

    @property
    def actions(self) -> dict[str, argparse.Action]:
        return {action.dest: action for action in self._actions if action.dest != "help"}

    def given(self, words: Sequence[str]) -> dict[str, Any]:
        """Returns the values of only the flags that occur in `words`. Refuses unknown flags."""
        found, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            self.error(unknown_flag(unknown[0].partition("=")[0], self.actions))
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag. Put quotes around a value that has spaces.")
        return {name: self.expanded(name, value) for name, value in vars(found).items()}

    def expanded(self, name: str, value: Any) -> Any:
        """Expands a path's leading ~, which no shell has done in a config file, a notebook or `--output=~/run`."""
        if isinstance(value, list):
            return tuple(self.expanded(name, part) for part in value)
        may_be_path = isinstance(value, str) and self.actions[name].metavar != "TEXT"
        return os.path.expanduser(value) if may_be_path else value


@dataclass(frozen=True)
class Recipe:
    """A training script's command line: its name, its flags and their defaults."""

    name: str
    description: str | None
    groups: tuple[type, ...]  # the script's own dataclasses of flags, beside the shared groups
    defaults: Mapping[str, Any]  # by field name, overriding the fields' declared defaults
    without: tuple[str, ...] = ()  # shared flags that mean nothing to the script
    helps: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the script's help texts for shared flags

    def all_groups(self) -> tuple[type, ...]:
        return (DataOptions, ModelOptions, TrainingOptions, OutputOptions, *self.groups)

    def parser(self) -> FlagParser:
        """Builds the parser. Its help lists the usual flags, then the recipe's own groups, then the shared groups."""
        parser = FlagParser(
            usage="%(prog)s [flags]",
            description=self.description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        fields = {name: field for name, field in flags_of(self.all_groups()).items() if name not in self.without}
        sections: dict[str | None, Sequence[str]] = {"usual flags": USUAL_FLAGS}
        own_groups_first = sorted(self.all_groups(), key=lambda group: group not in self.groups)
        for group in own_groups_first:
            sections[group.__doc__] = list(flags_of([group]))  # a group's docstring is its title
        for title, names in sections.items():
            section = parser.add_argument_group(title)
            for name in names:
                field = fields.pop(name, None)  # a flag goes only into the first section that lists it
                if field:
                    add_flag(section, field, self.defaults.get(name, field.default), self.helps.get(name))
        return parser

    def parse(self, argv: Sequence[str]) -> Options:
        """Turns a command line into options. Typed flags override a --config file, which overrides the defaults."""
        parser = self.parser()
        words = list(argv)
        given = parser.given(words)
        if "config" in given:
            # The file's flags as words of a command line, except the flags that the user has also typed.
            from_file = config_words(given["config"], parser.actions, overridden=given)
            try:
                given |= parser.given(from_file)
            except UserError as error:
                raise UserError(f"--config {given['config']}: {error}") from error
            words += from_file

        groups = tuple(group() for group in self.all_groups())  # with the defaults that their fields declare
        command = shlex.join(["python", parser.prog, *argv])
        options = Options(self.name, groups, frozenset(given), command, self.without)
        options = options.replace(**{**self.defaults, **given, **implied_values(given)})
        check_combinations(options)
        for sentence in ignored_flags(groups, options.values(), words):
            say(sentence)
        return options


def implied_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that follow from the given flags, as --eval-only follows from --chat."""
    values: dict[str, Any] = {}
    if "adapter" in given:
        values |= {"adapter": given["adapter"][0], "further_adapters": given["adapter"][1:]}
    if given.get("chat"):
        values["eval_only"] = True
    if given.get("eval_only"):
        # All of the data is scored, unless the flags say which part is held out.
        has_two_sources = "data" in given and "eval_data" in given
        has_share = "eval_fraction" in given and "eval_data" not in given
        values["evaluates_all"] = not has_two_sources and not has_share
    return values


def check_combinations(options: Options) -> None:
    data, model, training, output = options.data, options.model, options.training, options.output
    if model.adapter and model.sft_adapter and not training.eval_only:
        raise UserError("--adapter and --sft-adapter exclude each other: an adapter from this kit includes its SFT one")
    if data.raw and (data.chat_template or data.template_options):
        raise UserError("--raw excludes --chat-template and --template-options")
    if data.data_weights and len(data.data_weights) != len(data.data):
        raise UserError(f"--data-weights has {len(data.data_weights)} numbers, for {len(data.data)} sources in --data.")
    if output.hub_public and not output.hub_repo:
        raise UserError("--hub-public needs --hub-repo")
    if model.full_finetune and (model.adapter or model.sft_adapter or output.merge or model.quantize == "nf4"):
        raise UserError("--full-finetune goes with none of --adapter, --sft-adapter, --merge and --quantize nf4.")
    if model.further_adapters and (not training.eval_only or training.chat or training.prompt is not None):
        raise UserError("--adapter takes one adapter, unless --eval-only is to compare several on --data.")
    if training.prompt is not None and not training.eval_only:
        raise UserError("--prompt needs --eval-only. To train, give --data.")


# ---- src/data/selection.py -------------------------------------------------------------------------------------------
# Which part of a source is wanted: a split, and that split's files.

FILE_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
NOT_DATA = re.compile(r"(^|/)(\.|__macosx|dataset_info)")  # hidden files, and what macOS and `datasets` add
NAMED_FILES = 10  # the most files that a message lists
NUMBER_WIDTH = 20  # digits, more than any number in a file's name has


class Selection(NamedTuple):
    """Which part of a source is wanted."""

    flag: str  # --split or --eval-split, for messages
    split: str | None  # as given
    default_split: str
    config: str | None  # of a Hub data set
    header_score: Callable[[list[str]], int]  # how many of a row's cells are known column names

    @property
    def split_name(self) -> str:
        return self.split or self.default_split

    def pick(self, names: Collection[str]) -> str:
        """Returns the wanted split's name. Raises an error if that name is not among `names`."""
        split = self.split_name
        if split not in names:
            raise UserError(f"no split {split!r}. Pick one of {', '.join(map(str, names))} with {self.flag}.")
        return split

    def refuse_split(self) -> None:
        """For a source without splits: raises an error if the user gave a split, or only warns if it is the default."""
        if self.split == self.default_split:
            say(f"{self.flag} has no effect on data without splits.")
        elif self.split:
            raise UserError(f"this has no splits, so {self.flag} {self.split} can't apply. Name that split's file.")


def kind_of(path: Path) -> str:
    """Returns the file's suffix in lower case, ignoring .gz: ".jsonl" for data.jsonl.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def glob_files(pattern: Path) -> list[Path]:
    return [Path(name) for name in glob.glob(str(pattern), recursive=True) if os.path.isfile(name)]


def find_files(path: Path, wanted: Selection) -> list[Path]:
    """Returns the files that a glob matches, or a folder's data files of the wanted split, in natural order."""
    if path.is_dir():
        files = files_of_split(path, wanted)
    else:
        wanted.refuse_split()
        files = glob_files(path)
    if not files:
        raise UserError("no such file, and no folder of data files.")
    return sorted(files, key=natural_order)


def natural_order(file: Path) -> list[str]:
    """Returns a sort key that puts part-2 before part-10."""
    return [part.zfill(NUMBER_WIDTH) for part in re.split(r"(\d+)", str(file))]


def split_named(name: str, splits: Collection[str] = SPLITS) -> str | None:
    """Returns the split that is a word of a file's name: "train" for "training_set.csv", None for "restrain.csv"."""
    any_split = "|".join(map(re.escape, splits))
    found = re.search(rf"(?<![a-z])({any_split})(ing)?(?![a-z])", name)
    return found[1] if found else None


def data_files_in(folder: Path) -> dict[Path, str]:
    """Maps each data file in the folder to its relative path, in lower case."""
    names = {}
    for file in folder.rglob("*"):
        name = file.relative_to(folder).as_posix().lower()
        if file.is_file() and kind_of(file) in FILE_KINDS and not NOT_DATA.search(name):
            names[file] = name
    return names


def files_of_split(folder: Path, wanted: Selection) -> list[Path]:
    """Returns the files whose paths name the wanted split. A file whose path names no split is training data.

    If no file is of the wanted split, all files are returned. That case is an error instead if the user gave the
    split, or if the folder has several splits.
    """
    names = data_files_in(folder)
    split = wanted.split_name
    chosen = [file for file, name in names.items() if split_named(name, [split.lower()])]
    if split == "train":
        chosen += [file for file, name in names.items() if not split_named(name)]

    if not chosen:
        found_splits = set(filter(None, map(split_named, names.values())))
        if wanted.split and not found_splits:
            wanted.refuse_split()
        elif wanted.split or len(found_splits) > 1:
            wanted.pick(sorted(found_splits))  # raises an error that lists the splits
        return list(names)

    left_out = sorted(names[file] for file in names.keys() - chosen)
    if left_out:
        say(f"left out, as not of the split {split}: {', '.join(left_out[:NAMED_FILES])}")
    return chosen


# ---- src/data/json_files.py ------------------------------------------------------------------------------------------
# The records of a JSON file: one a line, in an array, or in one object.

WRAPPERS = ("data", "records", "rows", "examples", "items", "samples", "pairs", "dataset", "instances")
VALUE_START = re.compile(r"[^\s,]")


def read_json(file: TextIO, wanted: Selection) -> Iterator[Any]:
    """Yields the records of a JSON or JSONL file. If the file holds splits, only the `wanted` split is read."""
    values = json_values(file)
    head = list(itertools.islice(values, 2))  # enough to tell whether the file is one value
    lone_object = head[0] if len(head) == 1 and isinstance(head[0], dict) else None
    if lone_object and holds_splits(lone_object):
        yield from lone_object[wanted.pick(lone_object)]
        return
    wanted.refuse_split()  # raises an error only if the user has asked for a split
    if lone_object:
        yield from unwrap(lone_object)
        return
    for value in itertools.chain(head, values):
        if isinstance(value, list):
            yield from value
        else:
            yield value


def json_values(file: TextIO) -> Iterator[Any]:
    """Parses one JSON value a line. From the first line that fails to parse, the rest is parsed as one text."""
    lines_before = 0
    try:
        for line in file:
            try:
                if line.strip():
                    yield json.loads(line)
            except json.JSONDecodeError:
                yield from values_in_text((line + file.read()).rstrip())
                return
            lines_before += 1
    except json.JSONDecodeError as error:
        where = f"line {lines_before + error.lineno}, column {error.colno}"
        raise UserError(f"{where}: {error.msg}. Expected JSON objects, in an array or one after another.") from error
    except RecursionError as error:
        raise UserError(f"line {lines_before + 1}: nested too deeply to be a record.") from error


def values_in_text(text: str) -> Iterator[Any]:
    """Parses JSON values that have spaces or commas between them."""
    decoder = json.JSONDecoder()
    end = 0
    while found := VALUE_START.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        yield value


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def holds_splits(value: dict[str, Any]) -> bool:
    """Whether the object is like {"train": [...], "test": [...]}."""
    return not value.keys().isdisjoint(SPLITS) and all(isinstance(part, list) for part in value.values())


def is_column(value: object) -> bool:
    """Whether the value is a list with an entry for each record, and not one record's messages."""
    return isinstance(value, list) and not (value and is_message(value[0]))


def unwrap(value: dict[str, Any]) -> list[Any]:
    """Returns the records of a file that is one object: a wrapper, one of pandas' layouts, or a single record."""
    # {"columns": ["prompt"], "data": [["Hi"]]}
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]

    # {"data": [{"prompt": "Hi"}]}
    for name, part in value.items():
        is_records = is_column(part) and all(isinstance(record, dict) for record in part)
        if is_records and (name.lower() in WRAPPERS or len(value) == 1):
            return part

    parts = list(value.values())
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        # {"prompt": {"0": "Hi"}}
        if all(key.isdigit() for key in parts[0]):
            return [{name: column[row] for name, column in value.items()} for row in parts[0]]
        # {"first": {"prompt": "Hi"}}
        if not is_message(parts[0]):
            return parts

    # {"prompt": ["Hi"]}
    if all(is_column(part) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return [value]


# ---- src/data/tables.py ----------------------------------------------------------------------------------------------
# The records of a CSV or TSV file, as people and spreadsheets save it.

CELL_SEPARATORS = ",;\t|"
# The search for the header reads this many lines, and this many characters of each line.
HEADER_LINES = 30
HEADER_CHARACTERS = 10_000


class TableHeader(NamedTuple):
    lines_before: int
    separator: str
    # Whether the header has a space after every separator. Only then are a cell's leading spaces dropped, since an
    # answer may begin with a space.
    is_spaced: bool


def find_header(file: TextIO, wanted: Selection) -> TableHeader:
    """Finds the line that names the columns, which may be below a title, and the separator of its cells."""
    lines = [line[:HEADER_CHARACTERS] for line in itertools.islice(file, HEADER_LINES)]
    if not lines:
        return TableHeader(lines_before=0, separator=",", is_spaced=False)

    def fitness(candidate: tuple[int, str]) -> tuple[int, int, int]:
        """Ranks a line and a separator: the most known column names, then the earliest line, then the most cells."""
        index, separator = candidate
        cells = next(csv.reader([lines[index]], delimiter=separator))
        return wanted.header_score(cells), -index, len(cells)

    indices = [index for index, line in enumerate(lines) if may_be_header(line)]
    index, separator = max(itertools.product(indices, CELL_SEPARATORS), key=fitness, default=(0, ","))
    names = lines[index].rstrip(f"{separator} \r\n").split(separator)
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    return TableHeader(index, separator, is_spaced)


def may_be_header(line: str) -> bool:
    is_empty = not line.strip(f"{CELL_SEPARATORS} \n")
    is_hint_for_excel = line.lower().startswith(("sep=", '"sep='))
    return not (is_empty or is_hint_for_excel)


def csv_reader(file: TextIO, header: TableHeader, *, has_quoting: bool) -> Any:
    """Returns a reader that starts at the header's line."""
    file.seek(0)
    return csv.reader(
        itertools.islice(file, header.lines_before, None),
        delimiter=header.separator,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
    )


def has_bare_quotes(rows: Iterable[list[str]]) -> bool:
    """Whether a strict reader finds text after a cell's closing quote, a sign that the file's quotes are only text."""
    try:
        for _ in rows:
            pass
    except csv.Error as error:
        return "expected after" in str(error)  # csv's whole message is: ',' expected after '"'
    return False


def read_table(file: TextIO, wanted: Selection, longest_cell: int) -> Iterator[dict[str, str]]:
    """Yields each row of a CSV or TSV file as a dict from the columns' names to text.

    `longest_cell` is the most characters that a cell may have.
    """
    wanted.refuse_split()  # raises an error only if the user has asked for a split, which a table lacks
    csv.field_size_limit(longest_cell)
    header = find_header(file, wanted)
    # With tabs, some programs quote cells, as in CSV, and others never do.
    is_unquoted = header.separator == "\t" and has_bare_quotes(csv_reader(file, header, has_quoting=True))
    if is_unquoted:
        say("This table doesn't quote its cells, so quotes in it are text.")
    reader = csv_reader(file, header, has_quoting=not is_unquoted)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        names: list[str] = next(rows, [])
        repeated = {name for name in names if name.strip() and names.count(name) > 1}
        if repeated:
            raise UserError(f"the header must name each column once, but repeats {', '.join(sorted(repeated))}.")
        for row in rows:
            missing_columns = names[len(row) :]
            extra_cells = row[len(names) :]
            if "".join(missing_columns + extra_cells).strip():  # a trailing separator adds only a blank cell
                raise UserError(
                    f"line {header.lines_before + reader.line_num} has {len(row)} cells, but line "
                    f"{header.lines_before + 1} names {len(names)} columns. A cell with {header.separator!r} or a line "
                    "break in it must be in quotes."
                )
            if row != names:  # tables that were pasted together repeat their header
                yield dict(zip(names, row, strict=False))
    except csv.Error as error:
        line = header.lines_before + reader.line_num
        raise UserError(f"line {line}: {error}. Check the quotes and the size of that row.") from error


# ---- src/data/records.py ---------------------------------------------------------------------------------------------
# From a file, a folder or a Hub data set to records: one dict a row.
#
# `wanted` says which split and configuration of the source to read.

Record = dict[str, Any]
MAX_RECORD_CHARACTERS = 4_000_000
TOO_LARGE = f"larger than the limit of {MAX_RECORD_CHARACTERS:,} characters a record. Shorten or remove it."
TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")
PATH_OR_GLOB = re.compile(r"^[./~]|[*?[]")


def is_hub_name(source: str) -> bool:
    """Whether the source counts as a Hub data set's name, since it neither exists here nor looks like a path."""
    path = Path(source)
    return not (path.exists() or kind_of(path) in FILE_KINDS or PATH_OR_GLOB.search(source))


def is_saved_dataset(path: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    is_one_split = (path / "state.json").exists() and (path / "dataset_info.json").exists()
    return is_one_split or (path / "dataset_dict.json").exists()


def read_records(source: str, wanted: Selection) -> Iterator[Any]:
    """Yields the records of a Hub data set, a saved data set, a file, a folder or a glob."""
    path = Path(source)
    if is_hub_name(source) or is_saved_dataset(path):
        yield from read_dataset(source, wanted)
    elif path.is_file():
        yield from read_file(path, wanted)
    else:
        for file in find_files(path, wanted):
            try:
                yield from read_file(file, wanted._replace(split=None))  # `find_files` has picked the split
            except UserError as error:
                raise UserError(f"{file.name}: {error}") from error


def source_files(source: str, wanted: Selection) -> list[Path]:
    """Lists every file that the source's records may depend on. A Hub data set gives its cache files."""
    path = Path(source)
    if is_hub_name(source):
        return [Path(file["filename"]) for file in open_dataset(source, wanted).cache_files]
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file() and kind_of(file) in (*FILE_KINDS, ".arrow"))
    if path.is_file():
        return [path]
    return sorted(glob_files(path))


def read_file(path: Path, wanted: Selection) -> Iterator[Any]:
    """Yields a file's records.

    The standard library reads text files, since `datasets` changes the type of strings such as "007" and dates.
    """
    kind = kind_of(path)
    if kind not in FILE_KINDS:
        raise UserError(f"unknown kind of file. Use one of {', '.join(FILE_KINDS)}; the text ones also as .gz.")
    if kind == ".parquet":
        yield from read_dataset(str(path), wanted)
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if kind in (".csv", ".tsv"):
                yield from read_table(file, wanted, MAX_RECORD_CHARACTERS)
            else:
                yield from read_json(file, wanted)
    except UnicodeDecodeError as error:
        raise UserError('the file is not UTF-8 text. Save it as UTF-8, which in Excel is "CSV UTF-8".') from error


def open_dataset(source: str, wanted: Selection) -> Any:
    """Opens a Hub data set, a Parquet file or a `save_to_disk` folder with `datasets`, at the wanted split."""
    import datasets  # slow to import, and most runs read a text file

    if not shows_bars():
        datasets.disable_progress_bars()
    path = Path(source)
    if not path.exists():
        return datasets.load_dataset(source, wanted.config, split=wanted.split_name)
    dataset = datasets.Dataset.from_parquet(str(path)) if path.is_file() else datasets.load_from_disk(path)
    if isinstance(dataset, datasets.DatasetDict):
        return dataset[wanted.pick(dataset)]
    wanted.refuse_split()  # raises an error only if the user has asked for a split
    return dataset


def without_padding_fields(value: Any, feature: Any, in_tools: bool = False) -> Any:
    """Returns the value without the null fields in its tools and tool calls.

    Arrow gives all dicts of a column the same keys, so {"a": 1} and {"b": 2} come back as {"a": 1, "b": None} and
    {"a": None, "b": 2}. A value that is stored as JSON text has no such padding, so its nulls stay.

    `feature` is the value's type in `datasets`. `in_tools` says that the value lies within one of TOOL_FIELDS.
    """
    if isinstance(feature, dict) and isinstance(value, dict):
        fields = {}
        for name, part in value.items():
            is_padding = in_tools and part is None
            if not is_padding:
                fields[name] = without_padding_fields(part, feature[name], in_tools or name in TOOL_FIELDS)
        return fields
    if hasattr(feature, "feature") and isinstance(value, list):  # a list type's `feature` is the type of its items
        return [without_padding_fields(part, feature.feature, in_tools) for part in value]
    return value


def read_dataset(source: str, wanted: Selection) -> Iterator[Record]:
    """Yields the records of a source that `datasets` opens, without the nulls that Arrow adds to tools."""
    dataset = open_dataset(source, wanted)
    features = dataset.features
    has_tool_fields = any(f"'{name}'" in str(features) for name in TOOL_FIELDS)  # at any depth
    if not has_tool_fields:
        yield from dataset
        return
    for record in dataset:
        yield without_padding_fields(record, features)


# ---- src/data/messages.py --------------------------------------------------------------------------------------------
# From the values in a record to messages, as chat templates take them.
#
# A cell is a record's value in one column. A turn is one message, and a thought is the reasoning before an answer.

Message = dict[str, Any]
LITERAL = "literal"  # the role of text that reaches the model as it is
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function"),
}
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# A turn that has 0 or false under one of these is not trained on.
TRAINING_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
MESSAGE_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "tool_call_id", *THOUGHT_KEYS}
SPEAKER = r"(System|Human|User|Assistant):[ \t]*"
OBJECT_START = re.compile(r"""\s*\[?\s*\{\s*["']""")  # as {" or [{'
MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")  # as [{"role"
SURROGATE = re.compile("[\ud800-\udfff]")
SHOWN_ROLE = 20  # characters of an unknown role that an error shows


class Unusable(Exception):
    """A record that can't be trained on. The exception's text is the reason under which the record is counted."""


class Conversation(NamedTuple):
    """One usable record as messages, whatever its layout was."""

    number: int  # of the record, from 1
    prompt: list[Message]
    answers: list[Message]  # the best first
    tools: list[Any] | None
    record: Record  # the cells, by column
    ranks: tuple[float, ...] = ()  # of the answers, higher for better. A lone answer is good with 1 and bad with 0
    why: str = ""  # the reason for the answers' order, in words for the user
    earlier: int = 0  # SFT also trains on the assistant's turns among the prompt's last `earlier` turns
    template_options: dict[str, Any] | None = None  # the record's `chat_template_kwargs`
    prefill: str = ""  # the start of the assistant's turn, from which a sampled response goes on
    margin: float = 0.0  # by which a reward model should prefer the chosen answer
    instruction: str = ""  # the question, if an `input` follows it as in Alpaca. Cut last when its turn is too long

    def prompt_with_prefill(self) -> list[Message]:
        if not self.prefill:
            return self.prompt
        return [*self.prompt, message("assistant", self.prefill)]


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def ends_in_answer(turns: list[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == "assistant"


def leading_system(turns: list[Message]) -> list[Message]:
    """Returns the system message that the turns begin with, as a list of one or none."""
    return turns[:1] if turns and turns[0]["role"] == "system" else []


def has_substance(turn: Message) -> bool:
    """Whether the turn has any text or a tool call."""
    return bool(turn["content"].strip()) or "tool_calls" in turn


def is_missing(value: object) -> bool:
    """Whether the value is None or NaN. pandas writes a missing value as NaN, which differs from itself."""
    return value is None or value != value


def unpack(value: Any) -> Any:
    """Parses a cell that holds a structure as text: JSON or, from pandas, Python's notation."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    raise Unusable("a cell holds a list that is neither JSON nor Python")


def unpack_messages(value: Any) -> Any:
    """Parses messages that are held as text. Other JSON, which may well be an answer, stays text."""
    if not (isinstance(value, str) and OBJECT_START.match(value)):
        return value
    try:
        unpacked = unpack(value)
    except Unusable:
        if MESSAGE_LIST_START.match(value):
            raise
        return value
    first = unpacked[0] if isinstance(unpacked, list) else unpacked
    keys = set(first) if isinstance(first, dict) else set()
    holds_messages = "messages" in keys or keys >= {"role", "content"} or keys >= {"from", "value"}
    return unpacked if holds_messages else value


def as_objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Reads a cell as a list of dicts without null fields. `name` is what an error calls the dicts."""
    objects = unpack(value) or []
    if not isinstance(objects, list):
        objects = [objects]
    if not all(isinstance(item, dict) for item in objects):
        raise Unusable(f"{name} that are not a list of objects")
    return [without_null_fields(item) for item in objects]


def without_null_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def without_nulls(value: Any) -> Any:
    """Removes the null fields of dicts at every depth."""
    if isinstance(value, dict):
        return {name: without_nulls(part) for name, part in without_null_fields(value).items()}
    if isinstance(value, list):
        return [without_nulls(part) for part in value]
    return value


def has_null_property(value: Any) -> bool:
    """Whether a tool's schema has a null property, the sign of an export from a table such as Parquet.

    A table's column has one type, so each tool gets the properties of all the other tools, as nulls.
    """
    if isinstance(value, list):
        return any(map(has_null_property, value))
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(map(has_null_property, value.values()))


def without_table_padding(conversation: Conversation) -> Conversation:
    """Removes all nulls from a conversation that was exported from a table, and leaves other conversations alone.

    A table pads each tool and call with the fields of all the others, as nulls. Real nulls look the same, and go too.
    """
    if not has_null_property(conversation.tools):
        return conversation
    return conversation._replace(
        prompt=without_nulls(conversation.prompt),
        answers=without_nulls(conversation.answers),
        tools=without_nulls(conversation.tools),
    )


def as_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Puts a call in the form that templates take, with the arguments as a dict. OpenAI has them as JSON text."""
    if not isinstance(call.get("function"), dict):
        call = {"type": "function", "function": call}
    function = call["function"]
    arguments = unpack(function.get("arguments")) or {}
    return call | {"function": function | {"arguments": arguments}}


def as_text(value: Any) -> str:
    """Reads a string, an integer or a list of text parts as text. A missing value gives ""."""
    if is_missing(value):
        return ""
    if isinstance(value, list):  # content parts
        if not all(isinstance(part, dict) and str(part.get("type")).endswith("text") for part in value):
            raise Unusable("content that is not text")
        return "".join(as_text(part.get("text") or part.get("value")) for part in value)
    if type(value) not in (str, int):
        raise Unusable(f"a {type(value).__name__} where text belongs")
    text = str(value)
    if not text.isascii() and SURROGATE.search(text):
        raise Unusable("broken Unicode (half of a surrogate pair)")
    return text


class Content(NamedTuple):
    text: list[Any]  # parts, for `as_text`
    thoughts: list[str]
    calls: list[dict[str, Any]]


def split_content(value: Any) -> Content:
    """Sorts a message's typed parts, as LLaMA-Factory and Anthropic write them, into text, thoughts and tool calls."""
    if not isinstance(value, list):
        return Content(text=[{"type": "text", "text": as_text(value)}], thoughts=[], calls=[])
    content = Content(text=[], thoughts=[], calls=[])
    for part in value:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("reasoning", "thinking"):
            content.thoughts.append(as_text(part.get(kind) or part.get("value") or part.get("text")))
        elif kind in ("tool_call", "tool_use"):
            content.calls.extend(calls_in_part(without_null_fields(part)))
        else:
            content.text.append(part)
    return content


def calls_in_part(part: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the tool calls in one typed part of a message's content."""
    if "name" not in part:  # {"type": "tool_call", "value": '{"name": "f", "arguments": {}}'}
        return as_objects(part.get("value") or part.get("tool_call") or part.get("function"), "tool calls")
    # {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    function = {"name": part["name"], "arguments": part.get("input", part.get("arguments"))}
    return [without_null_fields({"type": "function", "id": part.get("id"), "function": function})]


def is_off(value: Any) -> bool:
    """Whether the value is 0 or false, also as text."""
    return value == 0 or str(value).strip().lower() in ("false", "0", "0.0")


def is_switch(value: object) -> bool:
    """Whether the value is 0, 1, false or true, also as text."""
    return is_off(value) or str(value).lower() in ("true", "1", "1.0")


def fields_of(turn: dict[str, Any]) -> dict[str, Any]:
    """Returns a turn's fields that are not null, with their keys in lower case."""
    return {key.strip().lower(): item for key, item in turn.items() if item is not None}


def speaker_of(fields: dict[str, Any]) -> str:
    return str(fields.get("role", fields.get("from"))).strip().lower()


def role_of(speaker: str) -> str:
    for role, speakers in ROLES.items():
        if speaker in speakers:
            return role
    raise Unusable(f"unknown role {speaker[:SHOWN_ROLE]!r}")


def thought_in_fields(fields: dict[str, Any]) -> str:
    """Returns the first thought that a turn has under one of THOUGHT_KEYS, or ""."""
    for key in THOUGHT_KEYS:
        if fields.get(key):
            return as_text(fields[key])
    return ""


def as_message(fields: dict[str, Any]) -> Message:
    """Turns one turn's fields into a message with a standard role, its text, and any thought and tool calls."""
    speaker = speaker_of(fields)
    role = role_of(speaker)
    content = split_content(fields.get("content", fields.get("value")))
    result = message(role, as_text(content.text))

    thought = thought_in_fields(fields) or "\n\n".join(content.thoughts)
    if thought.strip():
        result["reasoning_content"] = thought

    calls_in_fields = as_objects(fields.get("tool_calls") or fields.get("function_call"), "tool calls")
    calls = calls_in_fields or content.calls
    if speaker == "function_call":  # ShareGPT's turn whose text is the call
        calls = as_objects(result["content"], "tool calls")
        result["content"] = ""
    if calls:
        result["tool_calls"] = [as_tool_call(call) for call in calls]

    if role == "tool":
        result |= {key: fields[key] for key in ("tool_call_id", "name") if fields.get(key)}
    if role == "assistant" and any(is_off(fields[key]) for key in TRAINING_KEYS if key in fields):
        result["weight"] = 0  # OpenAI's mark of a turn that is not trained on
    return result


def split_results(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Splits a turn: yields a tool turn for each tool result, and then a turn with any other parts.

    Anthropic's format has tool results as parts of a user's turn.
    """
    parts = fields.get("content")
    if not isinstance(parts, list):
        yield fields
        return
    others = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "tool_result":
            result = part.get("content", part.get("value"))
            yield {"role": "tool", "content": result, "tool_call_id": part.get("tool_use_id")}
        else:
            others.append(part)
    had_only_results = bool(parts) and not others
    if not had_only_results:
        yield fields | {"content": others}


def as_messages(value: Any) -> list[Message]:
    """Puts OpenAI's or ShareGPT's messages, one or several, in the form that chat templates take."""
    turns = value if isinstance(value, list) else [value]
    if not all(isinstance(turn, dict) for turn in turns):
        raise Unusable("a list that does not hold messages")
    messages = []
    for turn in turns:
        for fields in split_results(fields_of(turn)):
            messages.append(as_message(fields))
    return messages


def as_answer_turns(cell: Any) -> list[Message]:
    """Returns a cell's messages, or its text as one turn of the assistant."""
    if isinstance(cell, list | dict):
        return as_messages(cell)
    return [message("assistant", as_text(cell))]


def unread_keys(cell: Any) -> set[str]:
    """Returns the ignored keys in a cell's messages, for a notice to the user.

    TRAINING_KEYS only switch a turn's training on or off, so such a key with a value like 0.5 counts as ignored.
    """
    turns = unpack_messages(cell)
    if isinstance(turns, dict):
        turns = turns.get("messages", [turns])
    if not isinstance(turns, list):
        return set()
    unread = set()
    for turn in turns:
        if not is_message(turn) or turn.keys() <= MESSAGE_KEYS:
            continue
        fields = fields_of(turn)
        for key in fields.keys() - MESSAGE_KEYS:
            is_training_switch = key in TRAINING_KEYS and is_switch(fields[key])
            is_tool_name = key == "name" and speaker_of(fields) in ROLES["tool"]
            if not (is_training_switch or is_tool_name):
                unread.add(key)
    return unread


def parse_transcript(text: str) -> list[Message] | None:
    """Parses "Human: ... Assistant: ..." into turns. Returns None for other text."""
    if not re.match(r"\s*" + SPEAKER, text) or "\nAssistant:" not in text:
        return None
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    parts = re.split(gap + SPEAKER, gap + text.lstrip())[1:]  # each speaker, and then what they said
    turns = [message(speaker, said.strip()) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]
    return as_messages(turns)


# ---- src/data/items.py -----------------------------------------------------------------------------------------------
# Tokenized examples, held in a database so that memory doesn't grow with the data.


class Item(NamedTuple):
    """One tokenized example with its labels. A batch is a list of items."""

    example: Example
    conversation: Conversation | None  # the messages. Kept only for RL, --export-data or showing the item
    ranks: tuple[float, ...] = ()  # of the answers, higher for better. A lone answer has 1 if good and 0 if bad
    loss_mask: np.ndarray = np.zeros(0, bool)  # in SFT, which of the answer's tokens are trained on
    # Two hashes of the prompt, by which the held-out data is split off.
    key: int = 0  # equal for the same question, whatever its system message, case or spacing
    prompt_key: int = 0  # equal only if the system message is the same too
    margin: float = 0.0  # by which a reward model should prefer the chosen answer

    def token_arrays(self) -> tuple[Tokens, ...]:
        return (self.example.prompt, *self.example.answers)


# What can be looked up about an item without loading the item.
FACTS = np.dtype(
    [
        ("key", np.uint64),
        ("prompt_key", np.uint64),
        ("prompt_tokens", np.int32),
        ("answers", np.int32),
        ("answer_tokens", np.int32),
        ("longest_answer", np.int32),
        ("largest_id", np.int32),
    ]
)


class PackedItem(NamedTuple):
    """The stored form of an item."""

    pickled: bytes
    facts: bytes  # one element of FACTS

    @staticmethod
    def of(item: Item) -> "PackedItem":
        lengths = [len(answer) for answer in item.example.answers]
        largest_id = max(ids.max() for ids in item.token_arrays())
        facts = (
            item.key,
            item.prompt_key,
            len(item.example.prompt),
            len(lengths),
            sum(lengths),
            max(lengths, default=0),
            largest_id,
        )
        return PackedItem(pickle.dumps(item), np.array(facts, FACTS).tobytes())


class ItemTable:
    """Stores items by row number, and a few other values by name."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.fact_bytes = bytearray()  # one element of FACTS for each item

    @staticmethod
    def create(location: str = ":memory:") -> "ItemTable":
        database = sqlite3.connect(location)
        database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE items (row INTEGER PRIMARY KEY, pickled BLOB);"
            "CREATE TABLE named (name TEXT PRIMARY KEY, pickled BLOB);"
        )
        return ItemTable(database)

    def __len__(self) -> int:
        return len(self.fact_bytes) // FACTS.itemsize

    def append(self, packed: PackedItem) -> None:
        self.database.execute("INSERT INTO items VALUES (?, ?)", (len(self), packed.pickled))
        self.fact_bytes += packed.facts

    def item(self, row: int) -> Item:
        (pickled,) = self.database.execute("SELECT pickled FROM items WHERE row = ?", (row,)).fetchone()
        return pickle.loads(pickled)

    def put(self, name: str, value: object) -> None:
        self.database.execute("INSERT INTO named VALUES (?, ?)", (name, pickle.dumps(value)))

    def get(self, name: str) -> Any:
        (pickled,) = self.database.execute("SELECT pickled FROM named WHERE name = ?", (name,)).fetchone()
        return pickle.loads(pickled)


class Items(Sequence[Item]):
    """Some rows of a table. An item is loaded when it is asked for."""

    def __init__(self, table: ItemTable, rows: np.ndarray) -> None:
        self.table = table
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Item]:
        return (self.table.item(int(row)) for row in self.rows)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "Items": ...

    def __getitem__(self, index: int | slice | np.ndarray) -> "Item | Items":
        if isinstance(index, slice | np.ndarray):
            return Items(self.table, self.rows[index])
        return self.table.item(int(self.rows[index]))

    def __add__(self, other: "Items") -> "Items":
        return Items(self.table, np.concatenate([self.rows, other.rows]))

    def fact(self, name: str) -> np.ndarray:
        """Returns one field of FACTS for every item, without loading any item."""
        return np.frombuffer(self.table.fact_bytes, FACTS)[name][self.rows]


# ---- src/data/cache.py -----------------------------------------------------------------------------------------------
# Large data is tokenized once per machine. A cache's folder is named by a hash of all that the tokens depend on.
#
# The folder holds an `ItemTable`: a SQLite database with the tokenized examples (the items) and a few named values.

UNUSED_SECONDS = 14 * 24 * 3600  # after which an unused cache is removed
TEXT_LIBRARIES = ("transformers", "tokenizers", "jinja2", "numpy", "datasets")
CACHE_KEY_DIGITS = 32


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def text_library_versions() -> list[tuple[str, str]]:
    versions = []
    for name in TEXT_LIBRARIES:
        versions += [(each.name, each.version) for each in importlib.metadata.distributions(name=name)]
    return versions


def cache_key(files: Sequence[Path], tokenizer: Any, settings: object) -> str:
    """Hashes the files' bytes, the tokenizer, the settings, this code and the libraries' versions."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = [
        [(str(path), file_hash(path)) for path in files],
        backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
        [type(tokenizer).__name__, tokenizer.chat_template, tokenizer.special_tokens_map],
        repr(settings),
        file_hash(Path(__file__)),  # the scripts run common.py, which joins all of src/ in one file
        text_library_versions(),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:CACHE_KEY_DIGITS]


class TokenCache:
    def __init__(self, make_key: Callable[[], str]) -> None:
        """Takes the cache's lock, which `table` releases.

        `make_key` is called again after a build, to notice data that changed while it was read.
        """
        self.make_key = make_key
        self.key = make_key()
        with blame("the cache of tokenized data", "Set HF_ASSETS_CACHE to a folder that can be written."):
            self.path = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "alignkit", self.key, "items.sqlite")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.lock = filelock.FileLock(self.path.with_name("lock"))
            self.lock.acquire()  # the machine's other processes wait here while one process fills the cache

    def table(self, fill: Callable[[ItemTable], None]) -> ItemTable:
        """Opens the cached table, or builds it with `fill`. A cached table repeats the messages that `fill` printed."""
        try:
            return self.open()
        except (sqlite3.Error, OSError):
            self.remove_unused()
            return self.build(fill)
        finally:
            self.lock.release()

    def open(self) -> ItemTable:
        """Opens the cached table read-only, and repeats the messages that were printed during the build."""
        table = ItemTable(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro&immutable=1", uri=True))
        table.fact_bytes = table.get("facts")  # each item's lengths and hashes, which stay in memory
        messages = table.get("said")
        with contextlib.suppress(OSError):
            os.utime(self.path.parent)  # `remove_unused` goes by this time
        for line in messages:
            say(line)
        say(f"The tokens come from {self.path.parent}, which is safe to delete.")
        return table

    def build(self, fill: Callable[[ItemTable], None]) -> ItemTable:
        """Lets `fill` write a new table to a temporary file, and moves the complete file into the cache."""
        partial = self.path.with_name(f"{PARTIAL}{self.path.name}")
        discard(partial)
        try:
            table = ItemTable.create(str(partial))
            with recording() as messages:  # collects what `say` prints
                fill(table)
            table.put("facts", table.fact_bytes)
            table.put("said", messages)
            table.database.commit()
            if self.make_key() != self.key:
                raise UserError("the data changed while it was read. Run again when it is complete.")
            put_in_place(partial, self.path)
        except (sqlite3.Error, OSError) as error:
            raise UserError(
                f"can't write the tokenized data to {self.path.parent}: {first_line(error)}. "
                "Free space there, or set HF_ASSETS_CACHE to another folder."
            ) from error
        finally:
            discard(partial)
        return table

    def remove_unused(self) -> None:
        """Removes the caches of other data that no run has opened for UNUSED_SECONDS."""
        for folder in self.path.parent.parent.iterdir():
            with contextlib.suppress(OSError):  # another run may be removing it too
                if time.time() - folder.stat().st_mtime > UNUSED_SECONDS and folder != self.path.parent:
                    discard(folder)

    def remembered(self, name: str, compute: Callable[[], dict[str, str]]) -> dict[str, str]:
        """Returns the result of `compute`, cached in a file beside the table, since `compute` reads every item."""
        path = self.path.with_name(f"{name}.json")
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        value = compute()
        # `write_json` raises SystemExit if it can't write, as when the cache's folder has been deleted meanwhile.
        with contextlib.suppress(SystemExit):
            write_json(path, value)
        return value


# ---- src/data/extensions.py ------------------------------------------------------------------------------------------
# Jinja that gives a chat template a place for what it would refuse or leave out.
#
# Each extension goes before the template and rewrites `messages` into turns that the template does show. It leaves a
# conversation that doesn't need it as it is. The Jinja keeps to what llama.cpp's engine has too. It ends with a
# whole line and no `-%}`, so that whitespace at the template's start is treated as it was.

# Some servers give a turn's content as a list of parts, and that of a bare tool call as none.
EACH_TURN = """{#- alignkit: NAME #}
{%- set rewritten = namespace(turns=[], held="", last_user=-1) %}
{%- for turn in messages %}
    {%- if turn.role == "user" %}{%- set rewritten.last_user = loop.index0 %}{%- endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set text = turn.content if turn.content is string else (turn.content or []) | map(attribute="text") | join %}
BODY
{%- endfor %}
{%- set messages = rewritten.turns %}
"""


def for_each_turn(name: str, body: str) -> str:
    """Builds an extension that runs the Jinja `body` on each turn. The body appends to `rewritten.turns`."""
    return EACH_TURN.replace("NAME", name).replace("BODY", body.strip("\n"))


SYSTEM_IN_NEXT_TURN = for_each_turn(
    "a system message opens the next turn",
    r"""
    {%- if turn.role == "system" and loop.first and not loop.last %}
        {%- set rewritten.held = text + "\n\n" %}
    {%- elif rewritten.held %}
        {%- set rewritten.turns = [{"role": turn.role, "content": rewritten.held + text}] %}
        {%- set rewritten.held = "" %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

TOOLS_IN_SYSTEM_MESSAGE = r"""{#- alignkit: tools are listed in the system message #}
{%- if tools %}
    {%- set listed = namespace(text="You can call these tools:\n<tools>\n") %}
    {%- for tool in tools %}
        {%- set listed.text = listed.text + (tool | tojson) + "\n" %}
    {%- endfor %}
    {%- set listed.text = listed.text + "</tools>" %}
    {%- if messages[0].role == "system" %}
        {%- set own = messages[0].content %}
        {%- set own = own if own is string else own | map(attribute="text") | join %}
        {%- set messages = [{"role": "system", "content": own + "\n\n" + listed.text}] + messages[1:] %}
    {%- else %}
        {%- set messages = [{"role": "system", "content": listed.text}] + messages %}
    {%- endif %}
    {%- set tools = none %}
{%- endif %}
"""

CALL_ARGUMENTS_AS_TEXT = for_each_turn(
    "a tool call's arguments are JSON text",
    r"""
    {%- if turn.tool_calls %}
        {%- set calls = namespace(all=[]) %}
        {%- for call in turn.tool_calls %}
            {%- set given = call.function.arguments %}
            {%- set arguments = given if given is string else given | tojson %}
            {%- set function = {"name": call.function.name, "arguments": arguments} %}
            {%- set calls.all = calls.all + [{"type": "function", "id": call.id or "", "function": function}] %}
        {%- endfor %}
        {%- set calling = {"role": turn.role, "content": text, "tool_calls": calls.all} %}
        {%- if turn.reasoning_content %}
            {%- set calling = {"role": turn.role, "content": text, "tool_calls": calls.all,
                "reasoning_content": turn.reasoning_content, "thinking": turn.reasoning_content} %}
        {%- endif %}
        {%- set rewritten.turns = rewritten.turns + [calling] %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

CALLS_IN_CONTENT = for_each_turn(
    "tool calls are JSON in <tool_call> tags",
    r"""
    {%- if turn.tool_calls %}
        {%- set written = namespace(text=text) %}
        {%- for call in turn.tool_calls %}
            {%- set given = call.function.arguments %}
            {%- set arguments = given if given is string else given | tojson %}
            {%- set gap = "\n" if written.text and not written.text.endswith("\n") else "" %}
            {%- set body = '{"name": ' + (call.function.name | tojson) + ', "arguments": ' + arguments + '}' %}
            {%- set written.text = written.text + gap + "<tool_call>\n" + body + "\n</tool_call>" %}
        {%- endfor %}
        {%- set calling = {"role": turn.role, "content": written.text} %}
        {%- if turn.reasoning_content %}
            {%- set calling = {"role": turn.role, "content": written.text,
                "reasoning_content": turn.reasoning_content, "thinking": turn.reasoning_content} %}
        {%- endif %}
        {%- set rewritten.turns = rewritten.turns + [calling] %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

RESULTS_IN_USER_TURN = for_each_turn(
    "tool results are a user's turn",
    r"""
    {%- if turn.role == "tool" %}
        {%- set rewritten.held = rewritten.held + "<tool_response>\n" + text + "\n</tool_response>" %}
        {%- if loop.last or messages[loop.index0 + 1].role != "tool" %}
            {%- set rewritten.turns = rewritten.turns + [{"role": "user", "content": rewritten.held}] %}
            {%- set rewritten.held = "" %}
        {%- else %}
            {%- set rewritten.held = rewritten.held + "\n" %}
        {%- endif %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

# Clients don't send the thoughts of earlier exchanges back, so those are not shown in training either.
THOUGHTS_IN_CONTENT = for_each_turn(
    "thoughts are in <think> tags",
    r"""
    {%- if turn.reasoning_content %}
        {%- set thought = "<think>\n" + (turn.reasoning_content | trim) + "\n</think>\n\n" %}
        {%- set whole = thought + text if loop.index0 > rewritten.last_user else text %}
        {%- set thinking = {"role": turn.role, "content": whole} %}
        {%- if turn.tool_calls %}
            {%- set thinking = {"role": turn.role, "content": whole, "tool_calls": turn.tool_calls} %}
        {%- endif %}
        {%- set rewritten.turns = rewritten.turns + [thinking] %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)


# ---- src/data/template.py --------------------------------------------------------------------------------------------
# The chat template: the one place where messages become text, in training and in serving.
#
# A part is a system message, tools or thoughts. Some templates refuse a part, or leave it out. An extension is Jinja that
# goes before such a template, and rewrites the part into turns that the template does show.

# What a conversation may hold, and a template may lack a place for.
SYSTEM = "a system message"
TOOLS = "tools"
THOUGHTS = "thoughts"

SHOWN_TEMPLATE_ERROR = 100  # characters
OPTION_DEFAULTS = re.compile(r"\A(\{%- if \w+ is not defined %\}\{%- set .*? %\}\{%- endif %\})+")

# Turns with which a template is tried out.
TRIAL_FIELDS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
TRIAL_TOOL = {"type": "function", "function": {"name": "trial_tool", "description": "?", "parameters": TRIAL_FIELDS}}
TRIAL_CALL = as_tool_call({"name": "trial_tool", "arguments": {"key": "trial_value"}}) | {"id": "call00001"}
ASKING = message("user", "?")
CALLING = message("assistant", "") | {"tool_calls": [TRIAL_CALL]}
RESULT = message("tool", "trial_result") | {"tool_call_id": TRIAL_CALL["id"], "name": "trial_tool"}
THINKING = message("assistant", "!") | {"reasoning_content": "trial_thought"}


class Place(NamedTuple):
    """A test of whether a template has a place for some content, and the extensions that may add the place.

    The template passes if `expected` is in the rendered `messages` and `tools`. A template that fails gets the first
    extension that makes it pass.
    """

    needed_for: tuple[str, ...]
    messages: list[Message]
    tools: list[Any] | None
    expected: str
    extensions: tuple[str, ...]


# Each extension is prepended, and so runs before the extensions listed above it. It may leave work to them.
PLACES = (
    Place((SYSTEM, TOOLS), [message("system", "trial_system"), ASKING], None, "trial_system", (SYSTEM_IN_NEXT_TURN,)),
    Place((TOOLS,), [ASKING], [TRIAL_TOOL], "trial_tool", (TOOLS_IN_SYSTEM_MESSAGE,)),
    Place((TOOLS,), [ASKING, CALLING], [TRIAL_TOOL], "trial_value", (CALL_ARGUMENTS_AS_TEXT, CALLS_IN_CONTENT)),
    Place((TOOLS,), [ASKING, CALLING, RESULT], [TRIAL_TOOL], "trial_result", (RESULTS_IN_USER_TURN,)),
    Place((THOUGHTS,), [ASKING, THINKING], None, "trial_thought", (THOUGHTS_IN_CONTENT,)),
)


def parts_of(messages: Sequence[Message], tools: list[Any] | None) -> frozenset[str]:
    """Returns which of SYSTEM, TOOLS and THOUGHTS the messages and tools need a place for."""
    parts = {TOOLS} if tools else set()
    for turn in messages:
        if turn["role"] == "system":
            parts.add(SYSTEM)
        if turn["role"] == "tool" or "tool_calls" in turn:
            parts.add(TOOLS)
        if "reasoning_content" in turn:
            parts.add(THOUGHTS)
    return frozenset(parts)


def with_thinking_key(turn: Message) -> Message:
    """Copies a turn's `reasoning_content` to `thinking` for gpt-oss templates, as apply_chat_template does."""
    if "reasoning_content" not in turn:
        return turn
    return turn | {"thinking": turn["reasoning_content"]}


class Template:
    """A tokenizer's chat template, or its several named templates, extended for what each conversation holds."""

    def __init__(self, tokenizer: Any, now: datetime.datetime) -> None:
        """`now` is the time that a template gets from `strftime_now`."""
        self.original: str | dict[str, str] = tokenizer.chat_template
        self.text: str = tokenizer.get_chat_template()
        self.text_for_tools: str = tokenizer.get_chat_template(tools=[TRIAL_TOOL])
        self.variables = tokenizer.special_tokens_map | {"documents": None, "strftime_now": now.strftime}
        self.extended_texts: dict[tuple[str, frozenset[str]], str] = {}

    def render(
        self, messages: list[Message], tools: list[Any] | None, *, open_answer: bool, options: Mapping[str, Any]
    ) -> str:
        """Renders the messages with the template, which is extended for any part that it has no place for.

        `open_answer` is transformers' `add_generation_prompt`, and `options` are further variables for the template.
        """
        original = self.text_for_tools if tools else self.text
        text = self.extended(original, parts_of(messages, tools))
        return self.run(text, messages, tools, {**options, "add_generation_prompt": open_answer})

    def run(self, text: str, messages: list[Message], tools: list[Any] | None, options: Mapping[str, Any]) -> str:
        """Renders the template `text` directly, since apply_chat_template's checks take longer than rendering."""
        variables = {**self.variables, **options, "messages": list(map(with_thinking_key, messages)), "tools": tools}
        try:
            return transformers.utils.chat_template_utils._compile_jinja_template(text).render(variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unusable(f"the chat template fails: {first_line(error)[:SHOWN_TEMPLATE_ERROR]}") from error

    def has_place(self, text: str, place: Place) -> bool:
        """Whether the template `text` passes the place's test."""
        open_answer = place.messages[-1]["role"] != "assistant"
        try:
            return place.expected in self.run(text, place.messages, place.tools, {"add_generation_prompt": open_answer})
        except Unusable:
            return False

    def with_place(self, text: str, place: Place) -> str:
        """Returns the template `text`, with an extension if the place is missing and an extension can add it."""
        for extension in ("", *place.extensions):
            if self.has_place(extension + text, place):
                return extension + text
        return text

    def extended(self, original: str, parts: frozenset[str]) -> str:
        """Returns the template `original` with the extensions that these parts need. The result is cached."""
        if (original, parts) not in self.extended_texts:
            text = original
            for place in PLACES:
                if parts.intersection(place.needed_for):
                    text = self.with_place(text, place)
            self.extended_texts[original, parts] = text
        return self.extended_texts[original, parts]

    def to_save(self, parts: Collection[str]) -> str | dict[str, str]:
        """Returns the `chat_template` to save with a tokenizer, for data that holds these parts."""
        if isinstance(self.original, str):
            return self.extended(self.original, frozenset(parts))
        templates = dict(self.original)
        for name, text in self.original.items():
            if text in (self.text, self.text_for_tools):
                templates[name] = self.extended(text, frozenset(parts))
        return templates

    def has_option(self, name: str) -> bool:
        return names_option(self.original, name)


def names_option(template: str | dict[str, str], name: str) -> bool:
    """Whether the template's source has `name` as a whole word, and so may read it as a variable."""
    return name.isidentifier() and bool(re.search(rf"\b{name}\b", str(template)))


def with_template_options(template: str, options: Mapping[str, Any]) -> str:
    """Makes the options the template's defaults, so that a server shows the model what it was trained on."""
    lines = (
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}"
        for name, value in options.items()
    )
    return "".join(lines) + template


def without_template_options(template: str) -> str:
    """Removes the defaults that `with_template_options` has put before a template."""
    return OPTION_DEFAULTS.sub("", template)


def set_template(tokenizer: Any, options: DataOptions) -> None:
    """Applies --chat-template and --template-options to the tokenizer."""
    if options.chat_template:
        with blame(f"--chat-template {options.chat_template}"):
            tokenizer.chat_template = Path(options.chat_template).read_text(encoding="utf-8-sig")
            if not tokenizer.chat_template:
                raise ValueError("the file is empty.")
    if not options.template_options:
        return
    with blame("--template-options", """Write them as '{"enable_thinking": false}'."""):
        chosen = dict(json.loads(options.template_options).items())  # `items` fails unless the JSON is an object
    template = tokenizer.chat_template or ""
    for name in chosen:
        if not names_option(template, name):
            raise UserError(f"--template-options: the chat template has no option {name!r}.")
    if isinstance(template, str):
        tokenizer.chat_template = with_template_options(template, chosen)
    else:
        tokenizer.chat_template = {name: with_template_options(text, chosen) for name, text in template.items()}


# ---- src/data/chat.py ------------------------------------------------------------------------------------------------
# From messages to the text and tokens that a model sees at inference.
#
# A control token is a token that only the template may write, such as <|im_start|>. A prompt is plain if it doesn't go
# through a template. A thought is the text of a thinking block. A message with the role LITERAL is text that must reach
# the model as it is, such as a prompt that came already rendered. ASKING, CALLING and RESULT are dummy turns for trying a
# template out: a question, a call of TRIAL_TOOL and the call's result. Raising `Unusable` drops the record at hand.

ESCAPE = "\ufdd0"  # a Unicode noncharacter. The tokenizer doesn't see a special token with ESCAPE inside
EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\n*")
CONTENT_TAGS = re.compile("think|thought|channel|tool", re.IGNORECASE)  # a model writes these itself
CALL_ENDINGS = ("<|call|>", "<|tool_response>")  # with which some templates end a tool call
MATCHES_NOTHING = "(?!)"
TEMPLATE_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")  # as <|im_start|> or [INST]
KNOWN_OPENING = re.compile(r"(<s>|<bos>)?(<\|\w+\|>|<start_of_turn>|\[INST\])")  # of text in any common template
OPENING_CHARACTERS = 100  # this much of a text's start tells whether the text is already rendered
ONE_LEADING_SPACE = re.compile(r"^ (?! )")
THOUGHT_STARTS = ("<think>", "[THINK]", "<|channel")
THOUGHT_ENDS = ("</think>", "[/THINK]", "<channel|>", "<|channel|>final<|message|>", "<|channel|>final")
THOUGHT_END = re.compile("|".join(map(re.escape, THOUGHT_ENDS)))
THOUGHT_OPENING = 8  # tokens at a prompt's end, in which a template may have opened a thought
# This much of a prompt's end decides how the following text is tokenized and decoded.
BORDER_CHARACTERS = 24
BORDER_TOKENS = 4


def escape_matches(tokens: re.Pattern[str], text: str) -> str:
    """Puts ESCAPE after the first character of each match of `tokens` in the text."""
    return tokens.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)


class Chat:
    MARK = "\ue000mark\ue000"  # private-use characters, to find where a template puts content

    def __init__(self, tokenizer: Any, *, raw: bool = False, date: str | None = None) -> None:
        """With `raw`, the chat template is not used. `date` is the day that a template prints, by default today."""
        self.tokenizer = tokenizer
        self.raw = raw
        self.templated = bool(tokenizer.chat_template) and not raw
        now = datetime.datetime.fromisoformat(date or datetime.date.today().isoformat())
        prints_date = self.templated and "strftime_now" in str(tokenizer.chat_template)
        self.date = now.date().isoformat() if prints_date else None
        self.template = Template(tokenizer, now) if self.templated else None
        first_id = tokenizer("a")["input_ids"][:1]
        self.bos: list[int] = first_id if first_id == [tokenizer.bos_token_id] else []  # if the tokenizer adds a BOS
        self.added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

        # What the template writes, as `study_template` finds it.
        self.header = ""  # from the end of the user's text to the start of the assistant's
        self.answer_gap = ""  # between the prompt and an answer
        self.end_of_turn = ""
        self.end_of_call = ""  # what ends a tool call, in a template that doesn't use `end_of_turn` there
        self.openings: tuple[str, ...] = ()  # the tags before the user's first text
        exchange = self.study_template() if self.templated else ""

        written = self.end_of_turn + self.end_of_call
        written_endings = [token.content for token in self.added.values() if token.content in written]
        self.endings = (tokenizer.eos_token, *written_endings)  # the tokens that can end an answer
        self.ending_ids = {tokenizer.convert_tokens_to_ids(token) for token in self.endings if token}
        self.controls = self.find_controls(exchange)
        self.control_pattern = re.compile("|".join(map(re.escape, self.controls.values())) or MATCHES_NOTHING)

    def study_template(self) -> str:
        """Finds what the template writes around a turn. Returns a rendered question and answer."""
        answer = message("assistant", self.MARK)
        try:
            prompt = self.apply([message("user", self.MARK)], tools=None, open_answer=True)
            before_question, _, self.header = prompt.partition(self.MARK)
            exchange = self.apply([ASKING, answer], tools=None, open_answer=False)
            if self.MARK not in prompt:
                raise Unusable("the chat template leaves out a message's `content`")
        except Unusable as error:
            raise UserError(f"{error}. Pass a working --chat-template, or --raw.") from error
        before_answer, _, self.end_of_turn = exchange.partition(self.MARK)
        gap = before_answer.removeprefix(self.apply([ASKING], tools=None, open_answer=True))
        self.answer_gap = gap if gap.isspace() else ""
        self.openings = tuple(TEMPLATE_TAG.findall(before_question))
        if not self.end_of_turn:  # as in GLM, where the token that opens a turn also ends the previous turn
            self.end_of_turn = self.token_between([ASKING, answer], ASKING)
            if self.end_of_turn:
                self.end_of_call = self.token_between([ASKING, CALLING], RESULT)
        return exchange

    def token_between(self, turns: list[Message], following: Message) -> str:
        """Returns the special token that the template writes between `turns` and `following`, or "" if none."""
        with contextlib.suppress(Unusable):
            last_line = self.apply(turns, [TRIAL_TOOL], open_answer=False).splitlines()[-1]
            # The end of `turns` is found in the longer text by its last characters: MARK, or the end of a tool call.
            tail = last_line[-len(self.MARK) :]
            _, _, rest = self.apply([*turns, following], [TRIAL_TOOL], open_answer=True).rpartition(tail)
            for token in self.added.values():
                if token.special and rest.startswith(token.content):
                    return token.content
        return ""

    def find_controls(self, exchange: str) -> dict[int, str]:
        """Returns the control tokens by id: the added tokens that give a conversation its structure.

        Other added tokens, such as a user's own <answer>, are never escaped. So in a message they keep their ids, as
        they do in a server. `exchange` is a rendered question and answer.
        """
        source_and_trials = str(self.tokenizer.chat_template) + exchange
        if self.templated:  # some templates build their role tokens from parts
            every_role = [message("system", "?"), ASKING, CALLING, RESULT]
            with contextlib.suppress(Unusable):
                source_and_trials += self.apply(every_role, [TRIAL_TOOL], open_answer=True)
        named = {self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token, self.tokenizer.unk_token}
        controls = {}
        for index, token in self.added.items():
            # A token that isn't marked as special may be ordinary content, so it must appear in `exchange` itself.
            searched_text = source_and_trials if token.special else exchange
            is_structure = token.content in named or token.content in searched_text
            can_be_escaped = len(token.content.strip()) > 1  # ESCAPE goes between two of its characters
            if is_structure and can_be_escaped and not CONTENT_TAGS.search(token.content):
                controls[index] = token.content
        return controls

    def has_option(self, name: str) -> bool:
        """Whether the template has a variable of this name, such as `enable_thinking`."""
        return bool(self.template and self.template.has_option(name))

    def extend_template(self, parts: Collection[str]) -> None:
        """Extends the tokenizer's template to have a place for these parts, such as tools or a system message.

        The tokenizer is saved with the trained model, so a server renders conversations as training did.
        """
        if not self.template:
            return
        self.tokenizer.chat_template = self.template.to_save(parts)
        lacking = [part for part in parts if self.template.to_save([part]) != self.template.original]
        if lacking:
            say(
                f"The chat template has no place for {' or '.join(lacking)}. It is extended, and saved with the result."
            )

    def has_own_opening(self, text: str) -> bool:
        """Whether the text begins with one of this chat template's tags."""
        text = text[:OPENING_CHARACTERS].lstrip()
        # `openings` come from a prompt without a system message, so they may lack the template's own system tag.
        has_system_tag = self.templated and "<|system|>" in str(self.tokenizer.chat_template)
        return text.startswith(self.openings) or (has_system_tag and text.startswith("<|system|>"))

    def is_rendered(self, text: str) -> bool:
        """Whether the text has already been through this chat template. Text from another template is refused."""
        if self.has_own_opening(text):
            return True
        if self.templated and KNOWN_OPENING.match(text[:OPENING_CHARACTERS].lstrip()):
            raise Unusable("text rendered with another model's template (--raw takes it as it is)")
        return False

    def apply(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        *,
        open_answer: bool,
        options: dict[str, Any] | None = None,
    ) -> str:
        """Renders messages through the template. `open_answer` is transformers' `add_generation_prompt`."""
        assert self.template
        return self.template.render(messages, tools, open_answer=open_answer, options=options or {})

    @staticmethod
    def plain(messages: list[Message]) -> str:
        """Renders messages without a template: one turn as it is, and several as a transcript."""
        if sum(turn["role"] != "system" for turn in messages) == 1:
            return "\n\n".join(turn["content"] for turn in messages)
        return "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in messages) + "Assistant:"

    def is_plain(self, prompt: list[Message]) -> bool:
        """Whether the prompt reaches the model without going through a chat template."""
        return not self.templated or prompt[-1]["role"] == LITERAL

    def escape(self, value: Any) -> Any:
        """Marks the control tokens in messages, tools or text, so that they are tokenized as ordinary text."""
        if isinstance(value, str):
            return escape_matches(self.control_pattern, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self.escape(part) for part in value]
        return value

    def may_hold_controls(self, messages: list[Message]) -> bool:
        """Whether the messages may need `escape`. A turn with fields beyond role and content always may."""
        return any(len(turn) > 2 or self.control_pattern.search(turn["content"]) for turn in messages)

    def render(self, conversation: Conversation, answer: Message | None = None) -> str:
        """Renders the prompt up to the assistant's header or, with an answer, the whole conversation."""
        prompt = conversation.prompt
        tools = conversation.tools
        messages = [*prompt, answer] if answer else prompt
        is_verbatim = self.raw or prompt[-1]["role"] == LITERAL
        if not is_verbatim and (tools or self.may_hold_controls(messages)):
            messages = self.escape(messages)
            tools = self.escape(tools)
        if not self.is_plain(prompt):
            options = self.escape(conversation.template_options)
            return self.apply(messages, tools, open_answer=answer is None, options=options)
        if answer:
            return self.plain(messages[:-1]) + messages[-1]["content"]
        return self.plain(messages)

    @functools.cached_property
    def unescaping_tokenizer(self) -> Any:
        """A copy of the tokenizer that looks for control tokens, then removes ESCAPE, and then splits the text."""
        tokenizer = copy.deepcopy(self.tokenizer)
        parts = json.loads(tokenizer.backend_tokenizer.to_str())
        removal = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        normalizers = [removal]
        if parts["normalizer"]:
            normalizers.append(parts["normalizer"])
        parts["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        # A `normalized` token is looked for after the normalizer has removed ESCAPE, so it would be found again.
        for token in parts["added_tokens"]:
            if token["id"] in self.controls:
                token["normalized"] = False
        tokenizer._tokenizer = type(tokenizer.backend_tokenizer).from_str(json.dumps(parts))
        return tokenizer

    def encode(self, texts: list[str], **options: Any) -> list[list[int]]:
        """Tokenizes the texts, by default without adding special tokens. Escaped control tokens become plain text."""
        backend = None if options else getattr(self.tokenizer, "backend_tokenizer", None)
        settings = {"add_special_tokens": False, "return_attention_mask": False} | options
        if backend:  # the Rust tokenizer is faster when called directly, since it then skips the offsets
            backend.no_truncation()
            backend.no_padding()
            encoded = [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        elif texts:
            encoded = self.tokenizer(texts, **settings)["input_ids"]
        else:
            encoded = []
        for index, text in enumerate(texts):
            if ESCAPE in text:
                encoded[index] = self.unescaping_tokenizer(text, **options)["input_ids"]
        return encoded

    def encode_one(self, text: str) -> list[int]:
        return self.encode([text])[0]

    def last_text(self, prompt: Tokens) -> str:
        """Decodes enough of a prompt's end to show whether the template has opened a thought there."""
        return self.tokenizer.decode(prompt[-THOUGHT_OPENING:])

    def decode_after(self, prompt: Tokens, response: Tokens) -> str:
        """Decodes a response without its control tokens.

        The response is decoded together with the prompt's end, since some tokenizers drop a text's first space.
        """

        def decode(ids: list[int]) -> str:
            kept = [token_id for token_id in ids if token_id not in self.controls]
            return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

        lead_ids = prompt[-BORDER_TOKENS:].tolist()
        lead = decode(lead_ids)
        both = decode(lead_ids + response.tolist())
        if both.startswith(lead):
            return both.removeprefix(lead)
        return decode(response.tolist())

    def without_answer_gap(self, prompt: list[Message], response: str) -> str:
        """Removes a sampled response's first space if the template writes that space, as in "Assistant: Hi"."""
        return without_gap(response) if self.answer_gap and not self.is_plain(prompt) else response

    def scored_text(self, conversation: Conversation, answer: Message) -> str:
        """Renders the whole conversation, as a reward model sees it."""
        prompt = conversation.prompt
        is_rendered = prompt[-1]["role"] == LITERAL and self.is_rendered(prompt[-1]["content"])
        # The answer is escaped here, since `render` escapes nothing with `raw` or after a LITERAL prompt.
        text = self.render(conversation, self.escape(answer))
        return text + self.end_of_turn if is_rendered else text

    def scored_ids(self, conversation: Conversation, texts: list[str], **options: Any) -> list[list[int]]:
        """Tokenizes results of `scored_text`. Plain text without a BOS gets the tokenizer's special tokens."""
        has_bos = texts[0].startswith(self.tokenizer.bos_token or "\0")  # false if the tokenizer has no BOS
        lacks_specials = self.is_plain(conversation.prompt) and not has_bos
        return self.encode(texts, add_special_tokens=lacks_specials, **options)

    def ending_of(self, text: str) -> str | None:
        """Returns the EOS or end-of-turn token with which the text ends, or None."""
        text = text.rstrip()
        for ending in self.endings:
            if text.endswith(ending):
                return ending
        return None

    def bare_content(self, conversation: Conversation, answer: Message) -> str:
        """Returns the answer's text without any end-of-turn tokens that the data has put after it."""
        content = answer["content"]
        while ending := self.ending_of(content):
            content = content.rstrip().removesuffix(ending)
        if not content.strip() and "tool_calls" not in answer:
            raise Unusable("an empty answer")
        return content if self.is_plain(conversation.prompt) else without_gap(content)

    def answer_text(self, conversation: Conversation, prompt_text: str, answer: Message) -> str:
        """Renders the text that follows `prompt_text` for this answer, with exactly one end of turn.

        After a plain prompt the answer is appended. Otherwise its text is cut from the rendered conversation or, if the
        template then changes the prompt or loses the thought, built by `generated_text`.
        """
        content = self.bare_content(conversation, answer)
        thought = answer.get("reasoning_content")
        with_thought = content
        if thought:
            with_thought = f"<think>\n{thought.strip()}\n</think>\n\n{content}"
        if self.is_plain(conversation.prompt):
            text = self.plain_answer_text(conversation, prompt_text, with_thought)
        else:
            whole = self.render(conversation, answer | {"content": content})
            text = whole[len(prompt_text) :]
            rewrites_prompt = not whole.startswith(prompt_text)
            loses_thought = self.loses_thought(self.escape(content), self.escape(thought), text)  # `text` is escaped
            if rewrites_prompt or loses_thought:
                text = self.generated_text(conversation, prompt_text, answer | {"content": with_thought})
        return text + self.missing_ending(text, answer)

    def plain_answer_text(self, conversation: Conversation, prompt_text: str, content: str) -> str:
        """Renders the answer to a plain prompt. If the prompt came already rendered, an end of turn is added."""
        text = self.render(conversation, message("assistant", content))[len(prompt_text) :]
        if prompt_text.endswith("Assistant:") and not text[0].isspace():
            text = " " + text
        return text + self.end_of_turn if self.has_own_opening(prompt_text) else text

    def generated_text(self, conversation: Conversation, prompt_text: str, answer: Message) -> str:
        """Builds the answer's text as the model would generate it after `prompt_text` at inference.

        This is for a template that rewrites finished turns, for example by dropping their thoughts.
        """
        content = answer["content"]
        rest = self.calls_text(conversation, answer) if "tool_calls" in answer else self.end_of_turn
        if prompt_text.rstrip().endswith("<think>"):  # the prompt has opened a thought, which the answer must close
            if content.lstrip().startswith("<think>") or "</think>" in content:
                content = content.lstrip().removeprefix("<think>").lstrip()
            else:
                content = "\n</think>\n\n" + content
        return self.answer_gap + self.escape(content) + rest

    def missing_ending(self, text: str, answer: Message) -> str:
        """Returns the token that must be added to end the answer's text, or "" if the text already has an ending."""
        is_call = "tool_calls" in answer
        if text.rstrip().endswith(self.endings) or (is_call and text.rstrip().endswith(CALL_ENDINGS)):
            return ""
        if is_call and self.end_of_call:
            return self.end_of_call
        is_one_ending_token = self.end_of_turn in self.endings  # rather than plain text, or a token with more text
        return self.end_of_turn if is_one_ending_token else self.tokenizer.eos_token

    def prefill_text(self, conversation: Conversation, prompt_text: str) -> str:
        """Renders the prefill: the given start of an answer, from which sampling goes on after `prompt_text`.

        This is like transformers' `continue_final_message`.
        """
        begun = message("assistant", conversation.prefill + self.MARK)
        return self.answer_text(conversation, prompt_text, begun).partition(self.MARK)[0]

    def calls_text(self, conversation: Conversation, answer: Message) -> str:
        """Returns what the template writes for an answer's tool calls, up to the end of the turn.

        Some templates write calls differently in an answer without text. So the calls are rendered in two forms, after
        text and alone, and the form that fits the answer is tried first. A form must show the first tool's name.
        """
        answer = {key: value for key, value in answer.items() if key != "reasoning_content"}
        before_answer, _, _ = self.render(conversation, message("assistant", self.MARK)).partition(self.MARK)
        whole_without_text = self.render(conversation, answer | {"content": ""})
        _, _, calls_after_text = self.render(conversation, answer | {"content": self.MARK}).partition(self.MARK)

        forms = [calls_after_text]
        if whole_without_text.startswith(before_answer):
            calls_alone = whole_without_text.removeprefix(before_answer)
            forms = [calls_after_text, calls_alone] if answer["content"] else [calls_alone, calls_after_text]
        name = str(answer["tool_calls"][0]["function"].get("name"))
        for form in forms:
            if name in form:
                return form
        raise Unusable("the chat template renders a tool call unlike its prompt")

    @staticmethod
    def loses_thought(content: str, reasoning_content: str | None, rendered: str) -> bool:
        """Whether the template has dropped or garbled the answer's thought in `rendered`.

        The thought is the answer's `reasoning_content`. Without that field, it is in <think> tags in `content`.
        """
        if reasoning_content:
            return reasoning_content.strip() not in rendered
        thought, closed, _ = content.partition("</think>")
        if not closed:  # Qwen3's template takes an unclosed thought for text, and adds an empty thought in front
            return content.lstrip().startswith("<think>")
        rendered_thought, _, _ = rendered.rpartition("</think>")
        return thought.replace("<think>", "").strip() not in rendered_thought

    def answer_ids(self, prompt_texts: list[str], answer_texts: list[str]) -> list[list[int]]:
        """Tokenizes each answer as it would be after its prompt. Only the prompt's end is needed for that.

        Each answer is tokenized behind a lead, whose tokens are then cut off. The first lead is the prompt's end. If a
        token spans both lead and answer, a line break is tried as the lead, since the prompt's tokens must stay as at
        inference. An empty lead is the last resort, since some tokenizers add a space at the start of a text.
        """
        results: dict[int, list[int]] = {}
        prompt_ends = [text[-BORDER_CHARACTERS:] for text in prompt_texts]
        for leads in (prompt_ends, ["\n"] * len(answer_texts), [""] * len(answer_texts)):
            todo = [index for index in range(len(answer_texts)) if index not in results]
            distinct_leads = list({leads[index] for index in todo})
            ids_by_lead = dict(zip(distinct_leads, self.encode(distinct_leads), strict=True))
            joined = self.encode([leads[index] + answer_texts[index] for index in todo])
            for index, ids in zip(todo, joined, strict=True):
                lead_ids = ids_by_lead[leads[index]]
                if ids[: len(lead_ids)] == lead_ids:
                    results[index] = ids[len(lead_ids) :]
        return [results[index] for index in range(len(answer_texts))]

    def with_bos(self, ids: list[int], prompt: list[Message]) -> list[int]:
        """Puts the tokenizer's BOS before a plain prompt's ids, if they lack it. A template writes the BOS itself."""
        if self.is_plain(prompt) and ids[:1] != self.bos:
            return self.bos + ids
        return ids


def without_gap(content: str) -> str:
    """Removes the single space that follows "Assistant:", but not an indentation."""
    return ONE_LEADING_SPACE.sub("", content)


def without_thoughts(prompt: str, response: str) -> str:
    """Returns the response after its thinking block, or "" if the block never ends. The prompt may open the block."""
    *thoughts, answer = THOUGHT_END.split(response)
    if thoughts:
        return answer.lstrip("\n")
    is_still_thinking = prompt.rstrip().endswith("<think>") or response.lstrip().startswith(THOUGHT_STARTS)
    return "" if is_still_thinking else response


# ---- src/data/layouts.py ---------------------------------------------------------------------------------------------
# Which of a record's columns hold the prompt, the answers and the judgement.
#
# A thumb is a good-or-bad label of a single answer. A side is the "a" or "b" of a column such as response_a. A judgement
# is the columns that say which answer is better: a winner, scores or a thumb. A recipe is a training script.


class DataKind(enum.Enum):
    """What a recipe takes from its data."""

    PROMPTS = enum.auto()
    TASKS = enum.auto()  # prompts whose other columns a reward function may read
    PAIRS = enum.auto()
    LABELLED = enum.auto()  # pairs, or single answers that are good or bad
    SCORED = enum.auto()  # pairs, as a reward model sees them
    DEMONSTRATIONS = enum.auto()  # conversations or texts to imitate, as in SFT

    @property
    def is_prompts(self) -> bool:
        return self in (DataKind.PROMPTS, DataKind.TASKS)


class Layout(NamedTuple):
    """The columns of a record that hold its prompt, its answers and their judgement."""

    name: str  # PAIR, JUDGED, RANKED, ROWS or ALONE
    prompt: str | None
    answers: tuple[str, ...] = ()  # a column for each answer, or one column with a list of them
    judgement: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        return [column for column in (self.prompt, *self.answers, *self.judgement) if column]

    def prompt_in(self, record: Record) -> Any:
        return record.get(self.prompt) if self.prompt else None


# The layouts' names, as the user is told them.
PAIR = "pair"  # {"prompt": "?", "chosen": "Hi", "rejected": "Go"}
JUDGED = "judged answers"  # {"prompt": "?", "response_a": "Hi", "response_b": "Go", "winner": "a"}
RANKED = "list of answers"  # {"prompt": "?", "responses": ["Hi", "Go"], "scores": [3, 1]}
ROWS = "one answer a row"  # {"prompt": "?", "completion": "Hi", "score": 3}
ALONE = "no answers"  # {"prompt": "?"}, {"messages": [...]} or {"text": "Hi"}

# The tuples below list column names in order of preference.
PROMPT_COLUMNS = (
    "prompt",
    "instruction",
    "question",
    "conversations",
    "messages",
    "query",
    "text",
    "input",
    "problem",
    "conversation",
    "context",
)
# The columns for a pair's prompt. `text` is left out, since beside a pair it may be the whole conversation.
BESIDE_ANSWERS = ("prompt", "conversations", "instruction", "question", "input", "messages")
# Further columns for a pair's prompt. The parser drops such a prompt if the answers already hold the question.
DOUBTFUL_PROMPTS = ("query", "problem", "conversation", "context")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_WORDS = ("completion", "response", "solution", "answer", "output", "candidate", "generation", "summary")


def pair_names() -> Iterator[tuple[str, str]]:
    """Yields the names that a pair's chosen and rejected columns may have."""
    yield "chosen", "rejected"
    yield "preferred_output", "non_preferred_output"
    for word in (*ANSWER_WORDS, "messages"):
        yield f"chosen_{word}", f"rejected_{word}"
        yield f"{word}_chosen", f"{word}_rejected"


PAIR_COLUMNS = tuple(pair_names())
LIST_COLUMNS = ("completions", "responses", "answers", "outputs", "candidates", "generations")
SCORE_WORDS = ("score", "rating", "reward", "overall_score", "rank", "ranking")
SCORE_COLUMNS = tuple(word + ending for word, ending in itertools.product(SCORE_WORDS, ("", "s")))
SURE_WINNER_COLUMNS = ("winner", "preferred", "preference", "choice", "better", "best", "better_response_id", "chosen")
WINNER_COLUMNS = (*SURE_WINNER_COLUMNS, "label")  # a label may be about something else
THUMB_COLUMNS = ("label", "thumbs_up", "thumbs", "feedback")
CONTEXT_COLUMNS = ("system", "system_prompt", "history", "tools", "context", "input")
OPTIONS_COLUMN = "chat_template_kwargs"
SIDE = r"[a-h]|\d|left|right"
SIDE_COLUMN = re.compile(rf"(?P<stem>{'|'.join(ANSWER_WORDS)}|conversation|option)_?({SIDE})")  # as response_a
SIDE_SCORE_COLUMN = re.compile(rf"({'|'.join(SCORE_WORDS)})_?({SIDE})")  # as score_a
KNOWN_COLUMNS = {
    *PROMPT_COLUMNS,
    *ANSWER_WORDS,
    *itertools.chain(*PAIR_COLUMNS),
    *LIST_COLUMNS,
    *SCORE_COLUMNS,
    *WINNER_COLUMNS,
    *THUMB_COLUMNS,
    *CONTEXT_COLUMNS,
    OPTIONS_COLUMN,
    "margin",
}


@functools.lru_cache
def column_name(name: str) -> str:
    """Normalizes a column's name: "Chosen Response" becomes "chosen_response"."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_known_column(name: str) -> bool:
    return bool(name in KNOWN_COLUMNS or SIDE_COLUMN.fullmatch(name) or SIDE_SCORE_COLUMN.fullmatch(name))


def side_of(column: str) -> str:
    """Returns the side that a column's name ends in, such as "a" for response_a."""
    return re.findall(rf"({SIDE})$", column)[0]


class Columns(NamedTuple):
    """The names of a record's columns."""

    names: frozenset[str]
    lists: frozenset[str]  # the columns that hold several answers or scores
    named: frozenset[str]  # the columns that the user has set with --columns. They are preferred to all others

    def first(self, *candidates: str) -> str | None:
        """Returns the first candidate that the record has, or None. A candidate in `named` is preferred."""
        present = [name for name in candidates if name in self.names]
        for name in present:
            if name in self.named:
                return name
        return present[0] if present else None

    def lists_among(self, *candidates: str) -> list[str]:
        return [name for name in candidates if name in self.lists]

    def prompt_among(self, *candidates: str) -> str | None:
        """Returns the candidate that holds the record's prompt, or None."""
        prompt = self.first(*candidates)
        if prompt == "input":  # beside a `query` or a `problem`, `input` is only the question's material
            return self.first("query", "problem") or prompt
        return prompt

    @property
    def has_text(self) -> bool:
        """Whether `text` is a whole text. Beside a `role`, it is one message of a conversation."""
        return "text" in self.names and "role" not in self.names


@functools.lru_cache
def find_layout(columns: Columns, data_kind: DataKind) -> Layout | None:
    """Returns the first layout that fits the columns, or None."""
    # `input` and `context` get added to a prompt, so naming them in --columns must not make them the prompt itself.
    columns = columns._replace(named=columns.named - {"input", "context"})
    pair = pair_layout(columns, data_kind)
    if pair:
        return pair
    prompt = prompt_column(columns, data_kind)
    if data_kind.is_prompts:
        return Layout(ALONE, prompt) if prompt else None
    return (
        judged_layout(columns, prompt)
        or ranked_layout(columns, prompt)
        or single_answer_layout(columns, prompt, data_kind)
    )


def prompt_column(columns: Columns, data_kind: DataKind) -> str | None:
    """Returns the prompt's column, or None. `text` counts only if the user names it or the recipe takes prompts."""
    text_may_be_prompt = "text" in columns.named or (columns.has_text and data_kind.is_prompts)
    candidates = [name for name in PROMPT_COLUMNS if name != "text" or text_may_be_prompt]
    return columns.prompt_among(*candidates)


def pair_layout(columns: Columns, data_kind: DataKind) -> Layout | None:
    """Matches columns such as chosen and rejected."""
    pairs = [pair for pair in PAIR_COLUMNS if columns.names.issuperset(pair)]
    if not pairs:
        return None
    if data_kind == DataKind.DEMONSTRATIONS and columns.first(*ANSWER_WORDS) in columns.named:
        return None  # the user has picked another answer to train on
    candidates = [*BESIDE_ANSWERS, *DOUBTFUL_PROMPTS]
    if "text" in columns.named:
        candidates.append("text")
    named_pairs = [pair for pair in pairs if columns.named.intersection(pair)]
    return Layout(PAIR, columns.prompt_among(*candidates), answers=(named_pairs or pairs)[0])


def judged_layout(columns: Columns, prompt: str | None) -> Layout | None:
    """Matches columns such as response_a and response_b, and the columns that say which answer is better."""
    answers = side_columns(columns)
    if len(answers) < 2:
        return None
    # Only whole conversations, as in conversation_a, can do without a prompt's column.
    if not prompt and not answers[0].startswith("conversation"):
        return None
    judgements = [names for names in possible_judgements(answers) if columns.names.issuperset(names)]
    if not judgements:
        return None
    named_judgements = [names for names in judgements if names[0] in columns.named]
    return Layout(JUDGED, prompt, answers, judgement=(named_judgements or judgements)[0])


def side_columns(columns: Columns) -> tuple[str, ...]:
    """Returns the columns like response_a. Only the commonest stem ("response") counts, not a stray answer_1."""
    matches = list(filter(None, map(SIDE_COLUMN.fullmatch, sorted(columns.names))))
    if not matches:
        return ()
    stem_of = {found.string: found["stem"] for found in matches}
    commonest, _ = Counter(stem_of.values()).most_common(1)[0]
    return tuple(column for column, stem in stem_of.items() if stem == commonest)


def possible_judgements(answers: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yields the answers' possible judgements, likeliest first. Each is a winner's column, or a column per answer."""
    for name in SURE_WINNER_COLUMNS:
        yield (name,)
    for word in (*SCORE_WORDS, "winner_model", "winner"):
        yield tuple(f"{word}_{side_of(answer)}" for answer in answers)
        yield tuple(f"{word}{side_of(answer)}" for answer in answers)
        yield tuple(f"{answer}_{word}" for answer in answers)
    yield ("label",)


def ranked_layout(columns: Columns, prompt: str | None) -> Layout | None:
    """Matches one column with a list of answers."""
    list_column = columns.first(*columns.lists_among("output", *LIST_COLUMNS))
    if not (list_column and prompt):
        return None
    # A list in `output` is ranked by its order already, so a `label` is taken to be about something else.
    label_may_judge = list_column != "output" or "label" in columns.named
    winners = WINNER_COLUMNS if label_may_judge else SURE_WINNER_COLUMNS
    judgement = columns.first(*columns.lists_among(*SCORE_COLUMNS), *winners)
    return Layout(RANKED, prompt, answers=(list_column,), judgement=(judgement,) if judgement else ())


def single_answer_layout(columns: Columns, prompt: str | None, data_kind: DataKind) -> Layout | None:
    """Matches one answer, a whole conversation or a text. Only a demonstration can do without a score or a thumb."""
    # These kinds take an answer by itself, and so prefer a thumb. The others compare answers, and prefer a score.
    if data_kind in (DataKind.LABELLED, DataKind.DEMONSTRATIONS):
        judge = columns.first(*THUMB_COLUMNS, *SCORE_COLUMNS)
    else:
        judge = columns.first(*SCORE_COLUMNS, *THUMB_COLUMNS)
    is_demonstration = data_kind == DataKind.DEMONSTRATIONS
    if not (judge or is_demonstration):
        return None
    judgement = (judge,) if judge else ()

    answer = columns.first(*ANSWER_WORDS)
    if answer and prompt:
        return Layout(ROWS, prompt, answers=(answer,), judgement=judgement)
    chat = columns.first(*CHAT_COLUMNS)
    if chat:  # the answer is the conversation's last turn, and so has no column of its own
        return Layout(ROWS if judge else ALONE, prompt=chat, answers=(), judgement=judgement)
    is_text_alone = columns.has_text and not answer and prompt in (None, "text")
    if is_demonstration and is_text_alone:
        return Layout(ALONE, prompt="text")
    return None


# ---- src/data/judgements.py ------------------------------------------------------------------------------------------
# From a winner, scores, ranks or a thumb to the order of a record's answers.
#
# A thumb is a good-or-bad label of a single answer. A side is one of the answers that a record compares. A layout names a
# record's columns: `layout.answers` hold the answers, and `layout.judgement` the winner or the scores. In a JUDGED layout
# each answer has a column, such as response_a. In RANKED one column lists all the answers, and in ROWS each answer is a
# separate record. `Unusable` drops the record.


class Ranking(NamedTuple):
    values: list[Any]  # the answers, as the record holds them
    ranks: list[float]  # higher is better
    why: str  # the reason for the ranks, as the user is told it

    @staticmethod
    def in_order(values: list[Any], why: str = "") -> "Ranking":
        """Ranks the first answer above the second, and leaves out any others."""
        pair = values[:2]
        return Ranking(pair, [1.0, 0.0][: len(pair)], why)


class RecordEntry(NamedTuple):
    """A record whose layout is known."""

    number: int  # of the record in the data, from 1
    record: Record
    layout: Layout


GOOD_THUMB = r"true|good|(thumbs?_?)?up|yes|positive|like|liked|correct|accepted|chosen|desirable|👍"
BAD_THUMB = r"false|bad|(thumbs?_?)?down|no|negative|disliked?|incorrect|wrong|rejected|undesirable|👎"
UNSCORED = "the list has no scores, so its best comes first"
TIE = "a tie"
TIE_WORDS = re.compile(r"(?<![a-z])(tied?|both|neither|equal|draw|same|none)|=")
SIDE_NOUNS = ("response", "output", "answer", "model")
NEGATIONS = {"worse", "loses", "not"}
DECIMAL_COMMA = re.compile(r"^(\s*-?\d+),(\d\d?\s*)$")  # as in 4,5. In 4,500 the comma may separate thousands
PLACE_NAMES = (list("abcdefgh"), ["left", "right"], ["first", "second"])
# In a record with one of these columns, the best answer of a list need not come first.
UNREAD_JUDGEMENTS = ("labels", "votes", "order", "preferences")

# The values of --labels, and what each means.
WINNER_MEANINGS = {
    "from-0": "0 is the first answer",
    "from-1": "1 is the first answer and 2 the second",
    "first-won": "1 or true means that the first answer won, and 0 or false the second",
}
SCORE_MEANINGS = {"low-wins": "the lowest number is the best", "high-wins": "the highest is"}

# How much of a record a message shows.
SHOWN_ANSWERS = 4
SHOWN_ANSWER_CHARACTERS = 80
SHOWN_SCORES = 8


def as_number(value: Any) -> float | None:
    """Reads a cell as a finite number, or returns None. It takes "4,5" as 4.5, and true and false as 1 and 0."""
    plain = DECIMAL_COMMA.sub(r"\1.\2", value) if isinstance(value, str) else value
    try:
        number = float(plain)
    except (ValueError, TypeError, OverflowError):
        return {"true": 1.0, "false": 0.0}.get(str(value).strip().lower())
    return number if math.isfinite(number) else None


def as_thumb(value: Any) -> float | None:
    """Returns 1 for a label that means good, 0 for one that means bad, and None for anything else."""
    number = as_number(value)
    if number is not None:
        return max(number, 0.0) if number in (-1, 0, 1) else None
    text = column_name(str(value))  # "Thumbs up" becomes "thumbs_up"
    if re.fullmatch(GOOD_THUMB, text):
        return 1.0
    if re.fullmatch(BAD_THUMB, text):
        return 0.0
    return None


def as_answer_list(value: Any) -> list[Any] | None:
    """Returns the cell, which may be a list written as text, as a list of answers. One answer's messages give None."""
    if isinstance(value, str) and value.startswith(("[", " [")):
        with contextlib.suppress(Unusable):
            value = unpack(value)
    if not (isinstance(value, list) and value):
        return None
    # Objects without a score may be the turns of one conversation, or the parts ({"type": "text"}) of one message.
    # But several objects that are all the assistant's are alternative answers.
    unscored = [part for part in value if isinstance(part, dict) and not part.keys() & SCORE_WORDS]
    are_alternatives = len(unscored) > 1 and all(part.get("role") == "assistant" for part in unscored)
    are_turns_or_content = any(part.keys() & {"role", "from", "type"} for part in unscored)
    if are_turns_or_content and not are_alternatives:
        return None
    return value


def text_of_answer(answer: dict[str, Any]) -> Any:
    """Returns the text of an answer that is an object, such as {"response": "Hi", "score": 3}."""
    for key in (*ANSWER_WORDS, "text", "content"):
        if key in answer:
            return answer[key]
    return None


def score_key(answers: list[dict[str, Any]]) -> str | None:
    """Returns the key under which these answers hold their scores, or None."""
    for key in SCORE_WORDS:
        if any(key in answer for answer in answers):
            return key
    return None


def words_for_winner(label: str) -> list[str]:
    """Returns the words of a label that are about the better answer: ["a"] for both "a>b" and "b<a"."""
    _, _, after_less_than = label.rpartition("<")
    better, _, _ = after_less_than.partition(">")
    for noun in SIDE_NOUNS:
        better = better.replace(noun, f"{noun}_")  # "responseb" is "response b"
    better = better.replace("_is_a_", "_is_")  # in "b is a better answer", "a" is no side
    return re.findall(r"[a-z0-9]+", better)


def named_side(label: Any, layout: Layout, record: Record, values: list[Any]) -> int:
    """Returns the index of the answer that a label names: by its column, model, text, letter or position.

    `values` are the record's answers.
    """
    text = column_name(str(label))  # in lower case, with underscores for spaces
    columns = list(layout.answers) if layout.name == JUDGED else []
    sides = [side_of(column) for column in columns]  # "a" for response_a
    models = [column_name(str(record.get(f"model_{side}"))) for side in sides]
    for names in (sides, columns, models):
        if names.count(text) == 1:
            return names.index(text)
    if values.count(label) == 1:
        return values.index(label)
    if TIE_WORDS.search(text):
        raise Unusable(TIE)

    words = words_for_winner(text)
    indices = set()
    for word in words:
        for names in (sides, *PLACE_NAMES):
            if word in names:
                indices.add(names.index(word))
                break
    names_one_answer = len(indices) == 1 and min(indices) < len(values)
    if not names_one_answer or NEGATIONS.intersection(words):
        raise Unusable("a label that names no answer")
    return indices.pop()


def has_winner(layout: Layout) -> bool:
    """Whether the layout's judgement is one column that names the best answer."""
    return layout.name != ROWS and len(layout.judgement) == 1 and layout.judgement[0] in WINNER_COLUMNS


def answers_in(entry: RecordEntry) -> list[Any]:
    """Returns a record's answers as they are stored: a list in one column, or one answer in each column."""
    _, record, layout = entry
    if layout.name == RANKED:
        return as_answer_list(record.get(layout.answers[0])) or []
    return [record.get(column) for column in layout.answers]


class Judge:
    """Reads the judgements of one source. It first sees them all, since one record rarely shows what a label means."""

    def __init__(self, entries: Sequence[RecordEntry], meaning: str | None) -> None:
        """`meaning` is the value of --labels."""
        self.meaning = meaning
        self.has_used_meaning = False
        with_winners = [entry for entry in entries if has_winner(entry.layout)]
        self.most_answers = max((len(answers_in(entry)) for entry in with_winners), default=0)  # in one record
        labels = (entry.record[entry.layout.judgement[0]] for entry in with_winners)
        self.numeric_labels = {label for label in map(as_number, labels) if label is not None}

    def ranking(self, entry: RecordEntry) -> Ranking:
        """Ranks the answers of one record, by its winner or its scores."""
        if entry.layout.name == RANKED:
            return self.ranking_of_list(entry)
        number, record, layout = entry
        values = answers_in(entry)
        if has_winner(layout):
            return self.by_winner(entry, values)
        scores = [record.get(column) for column in layout.judgement]
        return self.by_scores(layout.judgement[0], scores, number, values)

    def ranking_of_list(self, entry: RecordEntry) -> Ranking:
        """Ranks a record's answers, which one column lists."""
        number, record, layout = entry
        values = answers_in(entry)
        if all(isinstance(value, dict) for value in values):
            objects = values  # {"responses": [{"response": "Hi", "score": 3}, ...]}
            values = [text_of_answer(answer) for answer in objects]
            key = score_key(objects)
            if key:
                return self.by_scores(key, [answer.get(key) for answer in objects], number, values)
        if has_winner(layout):  # {"responses": ["Hi", "Go"], "winner": "a"}
            return self.by_winner(entry, values)
        if layout.judgement:  # {"responses": ["Hi", "Go"], "scores": [3, 1]}
            column = layout.judgement[0]
            scores = as_answer_list(record.get(column)) or []
            return self.by_scores(column, scores, number, values)
        # Only LLaMA-Factory's older format, {"output": [chosen, rejected]}, is ranked by its order alone.
        if layout.answers != ("output",) or record.keys() & UNREAD_JUDGEMENTS:
            raise Unusable("a list of answers without scores, ranks or a winner")
        return Ranking.in_order(values, UNSCORED)

    def by_winner(self, entry: RecordEntry, values: list[Any]) -> Ranking:
        """Gives rank 1 to the answer that the record's label names, and 0 to the other `values`."""
        number, record, layout = entry
        column = layout.judgement[0]
        label = record.get(column)
        if is_missing(label) or not str(label).strip():
            raise Unusable("no label")
        numeric_label = as_number(label)
        side: float  # the winner's index among `values`
        if numeric_label is None:
            side = named_side(label, layout, record, values)
        else:
            side = self.numbered_side(numeric_label, layout, number, values)
        if side not in range(len(values)):
            raise Unusable(TIE)
        winner = f"`{layout.answers[int(side)]}`" if layout.name == JUDGED else f"answer {side + 1:g} of the list"
        ranks = [float(index == side) for index in range(len(values))]
        return Ranking(values, ranks, f"`{column}` is {label}, which names {winner}")

    def numbered_side(self, label: float, layout: Layout, number: int, values: list[Any]) -> float:
        """Turns a numeric label into the winner's index. An index that no answer has means a tie.

        `values` are the record's answers. They and the record's `number` are shown in an error.
        """
        column = layout.judgement[0]
        count = self.most_answers
        all_labels = self.numeric_labels
        # Answers count from 0 or 1. One more label may stand for a tie, and be as low as -1 or as high as count + 1.
        are_too_many = len(all_labels) > count + 1
        are_in_range = all_labels <= set(range(-1, count + 2))
        if are_too_many or not are_in_range:
            raise UserError(
                f"`{column}` goes from {min(all_labels):g} to {max(all_labels):g}, which is a scale and not an "
                "answer's number. Add a column `winner` that says A, B or tie."
            )
        meaning = None if self.meaning else self.evident_meaning(layout, count)
        if not meaning:
            meaning = self.given_meaning(WINNER_MEANINGS, number, f"`{column}` {label:g}", values)
        return {"from-0": label, "from-1": label - 1, "first-won": 1 - label}[meaning]

    def evident_meaning(self, layout: Layout, count: int) -> str | None:
        """Returns the value of --labels that the data itself implies for `count` answers, or None if in doubt."""
        labels = self.numeric_labels
        columns_count_from_zero = layout.answers[0].endswith("0")  # as response_0 does
        labels_span_one_to_count = {1, count} <= labels <= set(range(1, count + 1))
        if labels_span_one_to_count and not columns_count_from_zero:
            return "from-1"
        # In PKU-SafeRLHF, a `better_response_id` of 0 names response_0.
        if layout.judgement[0].endswith("_id") and columns_count_from_zero:
            return "from-0"
        # With two answers, labels of 0 and 1 could just as well be "first-won".
        if count > 2 and 0 in labels and count not in labels:
            return "from-0"
        return None

    def given_meaning(self, choices: Mapping[str, str], number: int, doubt: str, values: list[Any]) -> str:
        """Returns the value of --labels if it is among the `choices`, and else raises an error that lists the choices.

        The error shows the record's `number`, the cells that are in `doubt`, and the answers in `values`.
        """
        if self.meaning not in choices:
            answers = "".join(f"\n  {str(value)[:SHOWN_ANSWER_CHARACTERS]!r}" for value in values[:SHOWN_ANSWERS])
            flags = "".join(f"\n  --labels {name}, if {meaning}" for name, meaning in choices.items())
            raise UserError(
                f"record {number} has {doubt}, for the answers{answers}\nThe file doesn't settle that. Pass{flags}"
            )
        self.has_used_meaning = True
        return str(self.meaning)

    def by_scores(self, column: str, cells: Sequence[Any], number: int, values: list[Any]) -> Ranking:
        """Ranks the answers by `cells`, their scores as `column` holds them. An unscored answer is left out.

        `values` are the answers. They and the record's `number` are shown in an error.
        """
        as_score = as_thumb if column in THUMB_COLUMNS else as_number
        if len(cells) != len(values):
            raise Unusable("more or fewer scores than answers")
        scored_values = []
        scores = []
        for value, score in zip(values, map(as_score, cells), strict=True):
            if score is not None:
                scored_values.append(value)
                scores.append(score)
        if not scores:
            raise Unusable(f"no usable `{column}`")

        shown = f"`{column}` {', '.join(map(str, cells[:SHOWN_SCORES]))}"
        # A rank may count up or down. Any other score is better when higher, unless --labels says otherwise.
        meaning = "high-wins"
        if "rank" in column or self.meaning in SCORE_MEANINGS:
            meaning = self.given_meaning(SCORE_MEANINGS, number, shown, values)
        if meaning == "low-wins":
            return Ranking(scored_values, [-score for score in scores], f"{shown}, of which the lowest wins")
        return Ranking(scored_values, scores, f"{shown}, of which the highest wins")


# ---- src/data/conversations.py ---------------------------------------------------------------------------------------
# From a record's prompt and answers to one conversation, wherever the record draws the line between them.
#
# A cell is a record's value in one column. A transcript is text like "Human: ... Assistant: ...". A message with the role
# LITERAL is text that reaches the model as it is, without a chat template. Rendered text has been through the chat
# template already. `Unusable` drops the record.

CHANCE_CHARACTERS = 40  # a text up to this long may turn up in another by chance


class Parsed(NamedTuple):
    prompt: list[Message]
    answers: list[Message]
    ranks: tuple[float, ...] = ()  # of the answers, higher for better
    earlier: int = 0  # how many of the prompt's last turns are trained on too
    prefill: str = ""  # the given start of an answer, from which sampling goes on


class RankedCell(NamedTuple):
    rank: float
    cell: Any


class SingleAnswer(NamedTuple):
    prompt: list[Message]
    answer: Message
    given_turns: int  # how many of the prompt's turns the record gave as its prompt, and not as part of the answer


def parse_prompt(value: Any, chat: Chat) -> list[Message]:
    """Turns a prompt's cell, which holds messages, rendered text, a transcript or a plain question, into messages."""
    if isinstance(value, list | dict):
        return as_messages(value)
    text = as_text(value)
    if not text.strip():
        return []
    if chat.is_rendered(text):
        return [message(LITERAL, text)]
    turns = parse_transcript(text)
    if turns:
        is_open = turns[-1] == message("assistant", "")  # the text ends in "Assistant:"
        # Any other text that looks like turns may be a user quoting a dialogue.
        if is_open or text.startswith("\n\nHuman:"):
            if not chat.templated:
                return [message(LITERAL, text)]
            return turns[:-1] if is_open else turns
    return [message("user", text)]


def holds_question(answer: Any) -> bool:
    """Whether an answer's cell is a conversation with a turn of the user in it."""
    value = unpack_messages(answer)
    turns = as_messages(value) if isinstance(value, list) else parse_transcript(str(value))
    return any(turn["role"] == "user" for turn in turns or [])


def parse_ranked(prompt_cell: Any, ranking: Ranking, layout: Layout, chat: Chat, all_pairs: bool) -> Parsed:
    """Parses the prompt with its best and its worst answer, and their ranks.

    With `all_pairs`, the answers ranked in between are kept too, if they are usable and distinct.
    """
    best, *between, worst = best_first(ranking)
    if best.rank == worst.rank:
        raise Unusable(TIE)
    has_prompt_column = bool(layout.prompt)
    pair = parse_pair(prompt_cell, best.cell, worst.cell, chat, has_prompt_column)
    answers = list(pair.answers)
    ranks = [best.rank, worst.rank]
    if all_pairs:
        for middling in between:
            with contextlib.suppress(Unusable):
                other = parse_pair(prompt_cell, middling.cell, worst.cell, chat, has_prompt_column)
                if other.prompt == pair.prompt and other.answers[0] not in answers:
                    answers.insert(-1, other.answers[0])
                    ranks.insert(-1, middling.rank)
    return Parsed(pair.prompt, answers, tuple(ranks))


def best_first(ranking: Ranking) -> list[RankedCell]:
    """Sorts the answers from best to worst. Empty answers are left out, unless there are only two answers."""
    cells = map(unpack_messages, ranking.values)
    answers = [RankedCell(rank, cell) for rank, cell in zip(ranking.ranks, cells, strict=True)]
    if len(answers) > 2:
        answers = [answer for answer in answers if answer.cell and str(answer.cell).strip()]
    if len(answers) < 2:
        raise Unusable("fewer than two answers")
    return sorted(answers, key=lambda answer: -answer.rank)


def parse_pair(prompt_cell: Any, chosen: Any, rejected: Any, chat: Chat, has_prompt_column: bool) -> Parsed:
    """Parses a prompt and its two answers. Each answer's cell may begin with some of the prompt, or with all of it."""
    prompt = parse_prompt(prompt_cell, chat)
    sides = [as_answer_turns(chosen), as_answer_turns(rejected)]  # each a list of messages, which ends in its answer
    if not all(side and has_substance(side[-1]) for side in sides):
        raise Unusable("an empty answer")
    if sides[0] == sides[1]:
        raise Unusable("identical answers")

    if isinstance(chosen, str) and isinstance(rejected, str):
        # So far each text is one assistant turn, even if the text begins with the prompt.
        prompt_text = prompt_cell if isinstance(prompt_cell, str) else ""
        is_plain = prompt == [message("user", prompt_text)]  # a bare question, not a transcript or rendered text
        if has_prompt_column and both_repeat(prompt_text, chosen, rejected, is_plain=is_plain):
            sides = [[message("assistant", whole.removeprefix(prompt_text))] for whole in (chosen, rejected)]
        elif not has_prompt_column or (is_plain and parse_transcript(chosen) and parse_transcript(rejected)):
            sides = split_texts(chosen, rejected, chat)  # each text holds the prompt too, as in HH-RLHF

    shared_count = shared_length(sides[0][:-1], sides[1][:-1])
    shared = sides[0][:shared_count]
    if not all(len(side) == len(shared) + 1 and ends_in_answer(side) for side in sides):
        raise Unusable("the answers are not one assistant turn after a shared beginning")
    answers = [side[-1] for side in sides]
    if prompt and prompt[-1] in answers:  # the prompt's column holds the whole chosen conversation
        prompt = prompt[:-1]
    return Parsed(joined_prompt(prompt, shared), answers)


def both_repeat(prompt: str, chosen: str, rejected: str, *, is_plain: bool) -> bool:
    """Whether the answers begin with their prompt, and not by chance: "Hello" may well be how an answer begins.

    `is_plain` says that the prompt is a bare question, and neither a transcript nor rendered by a chat template.
    """
    may_be_chance = is_plain and len(prompt) <= CHANCE_CHARACTERS
    return bool(prompt) and chosen.startswith(prompt) and rejected.startswith(prompt) and not may_be_chance


def split_texts(chosen: str, rejected: str, chat: Chat) -> list[list[Message]]:
    """Turns two texts that each begin with the prompt into two conversations."""
    if chat.templated:
        chosen_turns = parse_transcript(chosen)
        rejected_turns = parse_transcript(rejected)
        if chosen_turns and rejected_turns:
            return [chosen_turns, rejected_turns]
    end = end_of_prompt(chosen[: shared_length(chosen, rejected)], chat)
    prompt = [message(LITERAL, chosen[:end])] if chosen[:end].strip() else []
    return [[*prompt, message("assistant", text[end:])] for text in (chosen, rejected)]


def end_of_prompt(shared: str, chat: Chat) -> int:
    """Finds the prompt's end in two texts' common prefix: after the last assistant header, or before the last word."""
    for header in (chat.header, "\nAssistant:"):  # as the chat template opens an answer, or a transcript
        if header and header in shared:
            return shared.rindex(header) + len(header)
    return max(shared.rfind(" "), shared.rfind("\n"), 0)


def joined_prompt(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """Joins the prompt's turns and the `shared` ones that both answers begin with, so that nothing is said twice.

    With S for a system message, U for the user and A for the assistant, the cases are, in order:

        prompt      shared                  result
        U1 A1 U2    U2, or nothing          the prompt
        S U1        U1 with further text    S, and the shared turns
        S           S U1                    the shared turns
        U1          A1 U2                   both
    """
    if prompt[len(prompt) - len(shared) :] == shared:
        return list(prompt)
    if opens_with_question(shared) and prompt and prompt[-1]["role"] == "user":
        questions = [turn["content"].strip() for turn in prompt if turn["role"] == "user"]
        for question in questions:
            if not any(question in turn["content"] for turn in shared):
                raise Unusable("the prompt is not part of the answers' conversation")
        return with_system_of(prompt, shared)
    if shared[: len(prompt)] == prompt:
        return shared
    return prompt + shared


def opens_with_question(turns: list[Message]) -> bool:
    """Whether the first turn that is not a system message is the user's, or is LITERAL text."""
    for turn in turns:
        if turn["role"] != "system":
            return turn["role"] in ("user", LITERAL)
    return False


def with_system_of(prompt: list[Message], turns: list[Message]) -> list[Message]:
    """Puts the prompt's system message before `turns`, unless `turns` already begin with a system message."""
    if leading_system(turns):
        return turns
    return leading_system(prompt) + turns


def parse_single(prompt_cell: Any, answer_cell: Any, chat: Chat) -> SingleAnswer:
    """Parses a conversation, and splits it at its last assistant turn.

    The conversation may begin in the prompt's cell and end in the answer's. `given_turns` then counts the turns of the
    prompt's cell. If one cell holds the whole conversation, `given_turns` is 0.
    """
    prompt = parse_prompt(prompt_cell, chat)
    cell = with_json_as_text(unpack_messages(answer_cell))
    answer_turns = as_answer_turns(cell)
    if cell is None or cell == []:
        return split_at_last_answer(prompt, given_turns=0)
    if ends_in_answer(prompt):
        answer_adds_nothing = cell == "" or prompt[-1] == answer_turns[-1]
        if len(prompt) > 1 and answer_adds_nothing:
            return split_at_last_answer(prompt, given_turns=0)
        raise Unusable("both the prompt and the answer's column end in an answer")

    repeated = repeated_turns(prompt, answer_turns)
    if not repeated and answer_turns[0]["role"] in ("system", "user"):  # the answer's cell is a whole conversation
        return split_at_last_answer(with_system_of(prompt, answer_turns), given_turns=0)
    return split_at_last_answer(prompt + answer_turns[repeated:], given_turns=len(prompt))


def with_json_as_text(cell: Any) -> Any:
    """Turns a float, or a dict that is no message, into JSON text. A missing value becomes None."""
    if not isinstance(cell, float | dict) or is_message(cell):
        return cell
    return None if is_missing(cell) else json.dumps(cell, ensure_ascii=False)


def repeated_turns(prompt: list[Message], answer: list[Message]) -> int:
    """Counts how many of the prompt's last turns the answer begins with."""
    for count in range(len(answer), 0, -1):
        if prompt[-count:] == answer[:count]:
            return count
    return 0


def split_at_last_answer(turns: list[Message], given_turns: int) -> SingleAnswer:
    """Makes the assistant's last turn the answer, and the turns before it the prompt. Later turns are dropped."""
    for index in reversed(range(len(turns))):
        if turns[index]["role"] == "assistant":
            return SingleAnswer(turns[:index], turns[index], given_turns)
    raise Unusable("no answer")


# ---- src/data/cutting.py ---------------------------------------------------------------------------------------------
# Fitting a prompt and its answers into the length limits.
#
# A prompt is plain if it doesn't go through a chat template. A header is what the template writes to open a turn. An
# exchange is a user's turn with all that follows, up to the user's next turn.

QUESTION_SHARE = 1 / 4  # of a prompt's limit. A system message is dropped if the question would be cut to less
MANY_TURNS = 8  # longer prompts drop their old exchanges by bisection, since each try renders all remaining turns


class Fitted(NamedTuple):
    example: Example
    cuts: list[str]  # notes for the user, such as "prompt cut"


def shorten(chat: Chat, conversation: Conversation, ids: list[int], limit: int, lead: str = "") -> list[int]:
    """Cuts a prompt's `ids` to `limit` tokens, oldest content first, so that every turn keeps its header.

    `lead` is text that follows the assistant's header and counts as prompt: a prefill, or an empty thinking block.
    """
    if not chat.is_plain(conversation.prompt):
        shortened = shorten_turns(chat, conversation, ids, limit, lead)
        if shortened is not None:
            return shortened
    # The prompt is plain, or its template alone is too long. Only the BOS and the last tokens are kept.
    bos = ids[:1] if ids[0] == chat.tokenizer.bos_token_id else []
    room = limit - len(bos)
    if room <= len(chat.encode_one(chat.header)):
        raise UserError(f"--max-prompt-length {limit} leaves no room before the assistant's header. Raise it.")
    return bos + ids[-room:]


def shorten_turns(chat: Chat, conversation: Conversation, ids: list[int], limit: int, lead: str) -> list[int] | None:
    """Cuts the oldest turns' content until the prompt fits. Returns None if the template's own text leaves no room.

    The arguments are those of `shorten`.
    """

    def tokens(messages: list[Message]) -> list[int]:
        return chat.encode_one(chat.render(conversation._replace(prompt=messages)) + lead)

    system = leading_system(conversation.prompt)
    turns = [dict(turn) for turn in conversation.prompt[len(system) :]]  # copies, since `remove_oldest` edits them
    overhead = len(tokens([*system, message("user", "")]))
    if system:
        question_tokens = len(chat.encode_one(turns[-1]["content"]))
        least_for_question = min(question_tokens, int(QUESTION_SHARE * limit))
        if overhead + least_for_question > limit:  # the system message would crowd the question out
            system = []
            overhead = len(tokens([message("user", "")]))
            ids = tokens(turns)

    if len(turns) > MANY_TURNS:
        starts = exchange_starts(turns)
        first_to_fit = bisect.bisect_left(starts, True, key=lambda start: len(tokens(system + turns[start:])) <= limit)
        start = starts[max(first_to_fit - 1, 0)]  # one exchange earlier, since a part of that exchange may fit too
        turns = turns[start:]
        ids = tokens(system + turns)
    has_room = limit > overhead
    while len(ids) > limit and has_room and has_content(turns):
        turns = remove_oldest(chat, turns, len(ids) - limit, conversation.instruction)
        ids = tokens(system + turns)
    if len(ids) <= limit and has_content(turns):
        return ids
    return None


def has_content(turns: list[Message]) -> bool:
    return any(turn["content"] for turn in turns)


def exchange_starts(turns: list[Message]) -> list[int]:
    """Returns the index at which each exchange starts."""
    return [index for index, turn in enumerate(turns) if index == 0 or turn["role"] == "user"]


def without_first_tokens(chat: Chat, text: str, count: int) -> tuple[str, int]:
    """Cuts up to `count` tokens from the text's start. Returns the rest, and how many tokens remain to be cut."""
    offsets = chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    if count >= len(offsets):
        return "", count - len(offsets)
    if not count:
        return text, 0
    _, end = offsets[count - 1]
    return text[max(end, 1) :], 0  # at least one character goes, even if the cut tokens cover none


def remove_oldest(chat: Chat, turns: list[Message], count: int, instruction: str) -> list[Message]:
    """Removes up to `count` tokens from the oldest exchange. An emptied exchange is dropped, unless it is the last.

    `instruction` is the question of a record that also has an `input`, as in Alpaca, or else "". Within a turn, the
    text before the instruction is cut first, then the text after the instruction, and the instruction itself last.
    """
    starts = exchange_starts(turns)
    end = starts[1] if len(starts) > 1 else len(turns)
    oldest, later = turns[:end], turns[end:]
    for turn in oldest:
        if instruction:
            before, question, after = turn["content"].partition(instruction)
        else:
            before, question, after = turn["content"], "", ""
        before, count = without_first_tokens(chat, before, count)
        after, count = without_first_tokens(chat, after, count)
        question, count = without_first_tokens(chat, question, count)
        turn["content"] = before + question + after
        if not count:
            break
    if later and not has_content(oldest):
        return later
    return turns


def fit_example(
    chat: Chat,
    cut_prompt: Callable[[int], list[int]],
    prompt: list[int],
    answers: list[list[int]],
    options: DataOptions,
) -> Fitted:
    """Fits an example into the length limits, by cutting the prompt first and then the answers' ends.

    `cut_prompt` returns the prompt, cut to a given number of tokens.
    """
    cuts = []
    longest = max(map(len, answers), default=0)
    limit = options.max_prompt_length
    if answers:  # the prompt may use the room that the answers leave
        limit = max(options.max_length - longest, limit)
    if len(prompt) > limit:
        prompt = cut_prompt(limit)
        cuts.append("prompt cut")
    if answers and len(prompt) + longest > options.max_length:  # prompts alone have no --max-length
        room = options.max_length - len(prompt)
        answers = [cut_answer(chat, ids, room) for ids in answers]
        cuts.append("answer cut")
    if not all(answers):
        raise Unusable("an empty answer after the cut")
    if len(answers) > 1 and answers[0] == answers[-1]:
        raise Unusable("identical answers after the cut" if cuts else "identical answers")
    example = Example(np.array(prompt, np.int32), tuple(np.array(answer, np.int32) for answer in answers))
    return Fitted(example, cuts)


def cut_answer(chat: Chat, ids: list[int], room: int) -> list[int]:
    """Cuts an answer to `room` tokens. A cut answer has no EOS or end-of-turn token.

    Such a token is removed even if it fits in `room`, as when the cut only takes a template's final line break.
    """
    if len(ids) <= room:
        return ids
    return list(itertools.takewhile(lambda token: token not in chat.ending_ids, ids[:room]))


def with_lengths(options: Options, context: int, length: int, prompt_share: float) -> Options:
    """Fills in the length limits that the user didn't give, shrunk to fit the model's `context` of tokens.

    By default, --max-length is `length`, and --max-prompt-length is `prompt_share` of --max-length.
    """
    options = options.fill(max_length=min(length, context))
    options = options.fill(max_prompt_length=max(int(prompt_share * options.data.max_length), 1))
    length = options.data.max_length
    prompt_length = options.data.max_prompt_length
    if length > context:
        raise UserError(f"--max-length {length} is above the model's context of {context} tokens. Lower it.")
    if prompt_length >= length:
        raise UserError(f"--max-prompt-length {prompt_length} must be below --max-length {length}.")
    return options


# ---- src/data/notes.py -----------------------------------------------------------------------------------------------
# The account of what was dropped, cut or left out, by record.

DROPPED = "dropped, "
NAMED_RECORDS = 10


class Notes:
    """For each note, such as "prompt cut", the numbers of the records that have the note."""

    def __init__(self) -> None:
        self.records: dict[str, list[int]] = defaultdict(list)

    def add(self, note: str, number: int) -> None:
        """Notes the record with this `number`. The same note twice in a row on one record counts once."""
        numbers = self.records[note]
        if not numbers or numbers[-1] != number:
            numbers.append(number)

    def include(self, other: "Notes") -> None:
        for note, numbers in other.records.items():
            self.records[note] += numbers

    @contextlib.contextmanager
    def dropping(self, number: int) -> Iterator[None]:
        """Catches the failure of an unusable record, and notes why the record is dropped."""
        try:
            yield
        except Unusable as reason:
            self.add(f"{DROPPED}{reason}", number)
        except RecursionError:
            self.add(f"{DROPPED}nested too deeply", number)

    def drops(self) -> dict[str, int]:
        """Returns how many records were dropped for each reason."""
        return {
            note.removeprefix(DROPPED): len(numbers)
            for note, numbers in self.records.items()
            if note.startswith(DROPPED)
        }

    def show(self) -> None:
        for note, numbers in self.records.items():
            named = ", ".join(map(str, sorted(numbers)[:NAMED_RECORDS]))
            if len(numbers) > NAMED_RECORDS:
                named += ", ..."
            noun = "records" if len(numbers) > 1 else "record"
            say(f"  {note}: {len(numbers)} ({noun} {named})")


# ---- src/data/demonstrations.py --------------------------------------------------------------------------------------
# From a conversation to its trained turns, each with the turns before it, and from those back to few sequences.
#
# A demonstration is a conversation for SFT. Its answer is trained on, and so are the assistant's turns among the last
# `conversation.earlier` of its prompt. `limit` is always the most tokens that a sequence may have.

GREETING = 24  # characters, up to which the user has only said something like "Hi"
ONE_EXCHANGE = 3  # turns, with a system message
TURN_OVERHEAD = 8  # a rough count of the tokens that a template adds to a turn
TURN_SLACK = 2  # tokens a turn, added to the counted ones of the template's header and end of turn


class MaskedExample(NamedTuple):
    example: Example  # with one answer
    loss_mask: np.ndarray  # which of that answer's tokens are trained on


def opening_of(conversation: Conversation) -> list[Message]:
    """Returns a demonstration's opening turns. Those that open alike are held out together or not at all.

    The opening is everything before the first answer that follows more than a greeting. Otherwise all chats that begin
    with "Hi" would share one opening.
    """
    turns = conversation.prompt
    first_trained = len(turns) - conversation.earlier
    user_characters = 0
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant" and index >= first_trained and user_characters > GREETING:
            return turns[:index]
        if turn["role"] == "user":
            user_characters += len(turn["content"])
    return turns


def turn_offsets(turns: list[Message], chat: Chat, limit: int) -> list[int]:
    """Estimates how many tokens come before each turn, and before the end.

    All are 0 for a single exchange or a conversation that is short enough, so that `turns_of` drops no earlier turn.
    """
    most_tokens = sum(len(turn["content"]) + TURN_OVERHEAD for turn in turns)  # at one token a character
    if len(turns) <= ONE_EXCHANGE or most_tokens <= limit:
        return [0] * (len(turns) + 1)
    # `chat.header` is all that the template writes between the user's text and the assistant's. With the end of the
    # assistant's turn, that makes the template's tokens for two turns.
    overhead = len(chat.encode_one(chat.header + chat.end_of_turn)) // 2 + TURN_SLACK
    lengths = [len(ids) + overhead for ids in chat.encode([turn["content"] for turn in turns])]
    return [0, *itertools.accumulate(lengths)]


def next_window_start(prompt: list[Message], offsets: list[int], start: int, room: int) -> int:
    """Moves the start of a full window to the earliest user's turn that leaves half the `room` free, or to the latest.

    After so long a jump, several turns keep the same start, and `joined_turns` can put them into one sequence.
    """
    answer_end = offsets[len(prompt) + 1]
    for index in range(start + 1, len(prompt)):
        if prompt[index]["role"] == "user":
            start = index
            if answer_end - offsets[start] <= room // 2:
                break
    return start


def turns_of(conversation: Conversation, chat: Chat, limit: int, notes: Notes) -> Iterator[Conversation]:
    """Yields a conversation for each trained turn of a demonstration, with the turns before it as its prompt.

    In a long demonstration, that prompt is a sliding window, which starts at a user's turn.
    """
    turns = [*conversation.prompt, conversation.answers[0]]
    system = leading_system(turns)
    offsets = turn_offsets(turns, chat, limit)
    room = limit - offsets[len(system)]
    first_trained = len(conversation.prompt) - conversation.earlier
    start = len(system)  # of the window
    if turns[start]["role"] == "assistant" and first_trained <= start:
        notes.add("an assistant's turn before the first of the user's is not trained on", conversation.number)

    for index in range(max(first_trained, start + 1), len(turns)):
        turn = turns[index]
        if turn["role"] != "assistant" or turn.get("weight") == 0:  # a weight of 0 marks a turn as not trained on
            continue
        if index < len(conversation.prompt) and not has_substance(turn):  # neither text nor a tool call
            continue
        end = offsets[index + 1]
        if end - offsets[start] > room:
            later_start = next_window_start(turns[:index], offsets, start, room)
            if start == len(system) and later_start > start:
                notes.add("late turns see only the turns before them that fit", conversation.number)
            start = later_start
        yield conversation._replace(prompt=system + turns[start:index], answers=[turn])


def joined_turns(examples: list[Example], limit: int) -> list[MaskedExample]:
    """Joins turns into one sequence where a prompt continues the turn before, and masks the tokens between them."""
    joined: list[MaskedExample] = []
    for example in examples:
        (answer,) = example.answers
        fits = len(example.prompt) + len(answer) <= limit
        if joined and fits and goes_on_from(joined[-1].example, example):
            joined[-1] = with_next_turn(joined[-1], example)
        else:
            joined.append(MaskedExample(example, np.ones(len(answer), bool)))
    return joined


def goes_on_from(earlier: Example, later: Example) -> bool:
    """Whether the later example's prompt begins with all of the earlier one, its answer included."""
    so_far = np.concatenate([earlier.prompt, *earlier.answers])
    return np.array_equal(later.prompt[: len(so_far)], so_far)


def with_next_turn(earlier: MaskedExample, later: Example) -> MaskedExample:
    """Extends the earlier example to the end of the later one's answer. The tokens in between are not trained on."""
    prompt = earlier.example.prompt
    (answer,) = later.answers
    before_answer = later.prompt[len(prompt) :]
    between = np.zeros(len(before_answer) - len(earlier.loss_mask), bool)
    longer = Example(prompt, (np.concatenate([before_answer, answer]),))
    return MaskedExample(longer, np.concatenate([earlier.loss_mask, between, np.ones(len(answer), bool)]))


# ---- src/data/omissions.py -------------------------------------------------------------------------------------------
# Finding what a chat template has left out of a conversation, so that the omissions can be counted.

WORD = re.compile(r"(?<![</\w])[A-Za-z0-9]+")  # not a tag's name


def is_shown(part: str, text: str) -> bool:
    """Whether the rendered `text` holds `part` or all of its words. A template may trim, escape or retag `part`."""
    return part.strip() in text or all(word in text for word in WORD.findall(part))


def strings_in(value: Any) -> Iterator[str]:
    """Yields the strings in nested lists and dicts, without the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from strings_in(part)


def omitted_from_turn(turn: Message, text: str, *, with_thoughts: bool) -> Iterator[str]:
    """Yields a name for each part of the turn that the rendered `text` lacks."""
    inline_thought, _, content = turn["content"].rpartition("</think>")
    if not is_shown(content, text):
        yield "the text beside a tool call" if "tool_calls" in turn else f"a turn of the {turn['role']}"
    if with_thoughts and not is_shown(inline_thought + " " + turn.get("reasoning_content", ""), text):
        yield "a thought"
    for call in turn.get("tool_calls", []):
        if not all(is_shown(part, text) for part in strings_in(call["function"])):
            yield "a tool call"


def omitted_from(conversation: Conversation, prompt_text: str, answer_texts: list[str]) -> set[str]:
    """Names the kinds of content that the rendered texts lack.

    SFT may train on a turn of the prompt as a separate example. The prompt's text need not show such a turn's thoughts.
    """
    omitted: set[str] = set()
    trains_prompt_turns = conversation.earlier > 0  # `earlier` counts the prompt's last turns that SFT may train on
    for turn in conversation.prompt:
        has_own_example = trains_prompt_turns and turn.get("weight") != 0  # 0 marks a turn as not trained on
        omitted.update(omitted_from_turn(turn, prompt_text, with_thoughts=not has_own_example))
    for answer, text in zip(conversation.answers, answer_texts, strict=False):
        omitted.update(omitted_from_turn(answer, text, with_thoughts=True))
    for tool in conversation.tools or []:
        if not is_shown(str(tool.get("function", tool).get("name", "")), prompt_text):
            omitted.add("a tool")
    return omitted


# ---- src/data/encoding.py --------------------------------------------------------------------------------------------
# From conversations to tokens: one loop for every training script.
#
# An example is a prompt's tokens and its answers' tokens. An item is an example with its labels. The kind of data is
# DEMONSTRATIONS for SFT, SCORED for a reward model, `is_prompts` for RL, and else answers to compare, as for DPO.
# TASKS are RL prompts whose rewards read the record's other columns. Notes tell the user what was cut or dropped.
# Raising `Unusable` inside `notes.dropping` drops the record.

KEY_BYTES = 8  # an item's keys are stored as uint64


class EncodedRecord(NamedTuple):
    number: int  # of the record in the data, from 1
    items: list[PackedItem]
    task: bytes  # equal for prompts that a reward can't tell apart; empty in other data


class EncodedChunk(NamedTuple):
    records: list[EncodedRecord]
    notes: Notes
    parts: set[str]  # which of tools, thoughts and a system message the chunk's conversations hold
    columns: set[str]


class Texts(NamedTuple):
    """A conversation's prompt and answers, rendered but not yet tokenized."""

    conversation: Conversation
    prompt: str
    answers: list[str]
    lead: str = ""  # the end of `prompt` that comes from the assistant's turn


class TokenizedTexts(NamedTuple):
    texts: Texts
    prompt: list[int]
    answers: list[list[int]]


class ItemKeys(NamedTuple):
    """Two hashes of a prompt, by which the held-out data is split off."""

    key: int  # without the system message
    prompt_key: int  # with the system message


def key_of(content: bytes) -> int:
    """Hashes the content to an integer of KEY_BYTES bytes."""
    return int.from_bytes(hashlib.sha256(content).digest()[:KEY_BYTES])


def text_key(turns: Iterable[Message]) -> int:
    """Hashes the turns' text, ignoring case and spacing."""
    text = unicodedata.normalize("NFKC", "\0".join(turn["content"] for turn in turns))
    return key_of("".join(text.casefold().split()).encode())


def empty_thought_before(answers: list[str]) -> str:
    """Returns the empty thinking block that all the answers begin with, or "" if there is none."""
    leads = set()
    for answer in answers:
        found = EMPTY_THOUGHT.match(answer)
        leads.add(found[0] if found else "")
    return leads.pop() if len(leads) == 1 else ""


class Encoder:
    def __init__(self, options: DataOptions, chat: Chat, data_kind: DataKind, pad: int | None = None) -> None:
        """`pad` is the model's pad token. A reward model scores the last token that is not padding."""
        self.options = options
        self.chat = chat
        self.data_kind = data_kind
        self.pad = pad
        self.notes = Notes()  # of the chunk under way

    def encode(self, conversations: list[Conversation]) -> EncodedChunk:
        """Turns conversations into items. All are rendered first, so that the tokenizer gets them in one batch."""
        self.notes = Notes()
        chunk = EncodedChunk(records=[], notes=self.notes, parts=set(), columns=set())
        rendered: list[tuple[Conversation, list[Texts]]] = []
        batch: list[Texts] = []
        for conversation in conversations:
            with self.notes.dropping(conversation.number):
                texts = self.render(conversation)
                rendered.append((conversation, texts))
                batch += texts

        tokenized_batch = self.tokenize(batch)
        for conversation, texts in rendered:
            tokenized_texts = list(itertools.islice(tokenized_batch, len(texts)))  # this conversation's share
            with self.notes.dropping(conversation.number):
                examples = []
                for tokenized in tokenized_texts:
                    examples += self.examples(tokenized)
                # Rewards read the conversation, as do --export-data and the display of the first example.
                keep = self.data_kind.is_prompts or bool(self.options.export_data) or not chunk.records
                items = list(map(PackedItem.of, self.items(conversation, examples, keep)))
                repeat_hash = self.repeat_hash(conversation, examples)
                chunk.records.append(EncodedRecord(conversation.number, items, repeat_hash))
                chunk.parts.update(parts_in(conversation))
                chunk.columns.update(conversation.record)
        return chunk

    def prompt_ids(self, conversation: Conversation) -> Tokens:
        """Tokenizes and cuts one prompt that was not in the data."""
        (tokenized,) = self.tokenize([self.prompt_texts(conversation)])
        return self.examples(tokenized)[0].prompt

    def render(self, conversation: Conversation) -> list[Texts]:
        """Returns a `Texts` for each trained turn of a demonstration. Any other conversation gives one `Texts`."""
        if self.data_kind == DataKind.DEMONSTRATIONS and conversation.prompt:
            turns = turns_of(conversation, self.chat, self.options.max_length, self.notes)
            return [self.texts(turn) for turn in turns]
        return [self.texts(conversation)]

    def texts(self, conversation: Conversation) -> Texts:
        """Renders one prompt and its answers, in the way that the kind of data asks for."""
        if not conversation.prompt:
            return self.plain_texts(conversation)
        skips_template = self.chat.is_plain(conversation.prompt)
        if skips_template and TOOLS in parts_in(conversation):
            raise Unusable("tools, which need a chat template (--chat-template FILE gives one)")
        if self.data_kind == DataKind.SCORED:
            return self.scored_texts(conversation)
        if self.data_kind.is_prompts:
            return self.prompt_texts(conversation)
        return self.answered_texts(conversation)

    def plain_texts(self, conversation: Conversation) -> Texts:
        """Renders a plain text, which has no prompt, as one answer that ends in an EOS."""
        text = conversation.answers[0]["content"]
        if not text.strip():
            raise Unusable("an empty text")
        if not text.rstrip().endswith(self.chat.endings):
            text += self.chat.tokenizer.eos_token
        return Texts(conversation, prompt="", answers=[text])

    def scored_texts(self, conversation: Conversation) -> Texts:
        """Renders a whole conversation for each answer, and no prompt: `scored_example` splits that off later."""
        answers = [self.scored_answer(conversation, answer) for answer in conversation.answers]
        wholes = [self.chat.scored_text(conversation, answer) for answer in answers]
        # Every whole conversation holds the prompt, so the first can stand in for the prompt.
        self.note_omissions(conversation._replace(answers=answers), prompt=wholes[0], answers=wholes)
        return Texts(conversation, prompt="", answers=wholes)

    def scored_answer(self, conversation: Conversation, answer: Message) -> Message:
        """Returns the answer as a reward model sees it: its text and tool calls, without thoughts or an end of turn."""
        content = self.chat.bare_content(conversation, answer)
        # Only a sampled response can go on with a thought that its prompt has opened, so no prompt is passed.
        shown = message("assistant", without_thoughts(prompt="", response=content))
        if "tool_calls" in answer:
            shown["tool_calls"] = answer["tool_calls"]
        return shown

    def prompt_texts(self, conversation: Conversation) -> Texts:
        """Renders a prompt to sample from, followed by any prefill (the given start of the answer)."""
        prompt = self.chat.render(conversation)
        self.note_omissions(conversation, prompt, answers=[])
        prefill = self.chat.prefill_text(conversation, prompt) if conversation.prefill else ""
        return Texts(conversation, prompt + prefill, answers=[], lead=prefill)

    def answered_texts(self, conversation: Conversation) -> Texts:
        """Renders a prompt, and each answer as the text that follows the prompt."""
        prompt = self.chat.render(conversation)
        answers = [self.chat.answer_text(conversation, prompt, answer) for answer in conversation.answers]
        self.note_omissions(conversation, prompt, answers)
        # An empty thinking block moves from the answers to the prompt: trained on, it would teach a model not to think.
        lead = empty_thought_before(answers)
        return Texts(conversation, prompt + lead, [answer.removeprefix(lead) for answer in answers], lead)

    def note_omissions(self, conversation: Conversation, prompt: str, answers: list[str]) -> None:
        """Notes each kind of content that the conversation has and its rendered texts lack."""
        # Rendering puts ESCAPE inside special tokens that a message quotes. The messages have no ESCAPE.
        prompt = prompt.replace(ESCAPE, "")
        answers = [answer.replace(ESCAPE, "") for answer in answers]
        for part in sorted(omitted_from(conversation, prompt, answers)):
            self.notes.add(f"the chat template leaves out {part}", conversation.number)

    def tokenize(self, batch: list[Texts]) -> Iterator[TokenizedTexts]:
        """Yields the tokens of each `Texts`. All the prompts are tokenized together, and so are all the answers."""
        prompts = self.chat.encode([texts.prompt for texts in batch])
        prompt_of_each_answer = []
        all_answers = []
        for texts in batch:
            prompt_of_each_answer += [texts.prompt] * len(texts.answers)
            all_answers += texts.answers
        answer_ids = iter(self.chat.answer_ids(prompt_of_each_answer, all_answers))
        for texts, prompt in zip(batch, prompts, strict=True):
            if prompt:
                prompt = self.chat.with_bos(prompt, texts.conversation.prompt)
            yield TokenizedTexts(texts, prompt, list(itertools.islice(answer_ids, len(texts.answers))))

    def examples(self, tokenized: TokenizedTexts) -> list[Example]:
        """Fits tokenized texts into the length limits. Returns one example, or several for a long plain text."""
        texts, prompt, answers = tokenized
        conversation = texts.conversation
        if not conversation.prompt:
            return self.text_windows(self.chat.with_bos(answers[0], conversation.answers))
        # For a reward model, each of the `answers` is a whole conversation, and the prompt is split off below.
        if not prompt and self.data_kind != DataKind.SCORED:
            raise Unusable("no prompt")
        if self.data_kind == DataKind.DEMONSTRATIONS:
            answers = [self.up_to_end_of_turn(answers[0])]
        if self.data_kind == DataKind.SCORED:
            fitted = self.scored_example(texts, answers)
        else:
            cut_prompt = functools.partial(shorten, self.chat, conversation, prompt, lead=texts.lead)
            fitted = fit_example(self.chat, cut_prompt, prompt, answers, self.options)
        for cut in fitted.cuts:
            self.notes.add(cut, conversation.number)
        return [fitted.example]

    def text_windows(self, tokens: list[int]) -> list[Example]:
        """Splits a long text into windows that overlap by one token. That token is the next window's prompt."""
        ids = np.array(tokens, np.int32)
        length = self.options.max_length
        windows = (ids[at : at + length] for at in range(0, len(ids) - 1, length - 1))
        return [Example(prompt=window[:1], answers=(window[1:],)) for window in windows]

    def up_to_end_of_turn(self, ids: list[int]) -> list[int]:
        """Cuts the tokens after the last end of turn, which the template writes and the model doesn't."""
        for index in reversed(range(len(ids))):
            if ids[index] in self.chat.ending_ids:
                return ids[: index + 1]
        return ids

    def scored_example(self, texts: Texts, wholes: list[list[int]]) -> Fitted:
        """Splits whole conversations into their common prefix, which becomes the prompt, and the rest of each."""
        if self.chat.is_plain(texts.conversation.prompt):
            # No template has written special tokens such as a BOS, so tokenize again and let the tokenizer add them.
            wholes = self.chat.scored_ids(texts.conversation, texts.answers)
        wholes = [without_padding(ids, self.pad) for ids in wholes]
        shared = min(shared_length(wholes[0], ids) for ids in wholes)
        shared = min(shared, min(map(len, wholes)) - 1)  # each answer keeps a token to be scored at
        if shared < 1:
            raise Unusable("no prompt")
        prompt = wholes[0][:shared]
        answers = [ids[shared:] for ids in wholes]
        cut_prompt = functools.partial(self.shorten_shared, texts.conversation, prompt)
        return fit_example(self.chat, cut_prompt, prompt, answers, self.options)

    def shorten_shared(self, conversation: Conversation, shared: list[int], limit: int) -> list[int]:
        """Cuts `shared`, the common prefix of a record's whole conversations, to `limit` tokens.

        `shorten` keeps the turns' headers, but takes a rendered prompt, which may end differently from `shared`:

            prompt = [in both] [only in prompt]   such as a <think> that the template writes only to open an answer
            shared = [in both] [answers' start]   the tokens that all the answers begin with

        So the prompt is cut, and then [only in prompt] is replaced with [answers' start].
        """
        prompt = self.chat.encode_one(self.chat.render(conversation))
        in_both = shared_length(prompt, shared)
        answers_start = shared[in_both:]
        # Headers can't be kept if no template has written any, or if `answers_start` leaves them little room.
        if self.chat.is_plain(conversation.prompt) or len(answers_start) > limit // 2:
            return shared[:1] + shared[len(shared) - limit + 1 :]  # the first token, which may be a BOS, and the end
        cut = shorten(self.chat, conversation, prompt, limit - len(answers_start))
        only_in_prompt = len(prompt) - in_both
        return cut[: len(cut) - only_in_prompt] + answers_start

    def keys(self, prompt: list[Message], example: Example) -> ItemKeys:
        """Returns the keys that keep the same question from being both trained on and held out.

        `exact_prompts` keeps the split of a run begun with 0.3.0 or earlier. The two keys are then the same hash, which
        only identical prompts share.
        """
        if not self.options.exact_prompts:
            question = [turn for turn in prompt if turn["role"] != "system"]
            return ItemKeys(key=text_key(question), prompt_key=text_key(prompt))
        if self.data_kind in (DataKind.SCORED, DataKind.DEMONSTRATIONS):
            key = key_of(json.dumps(prompt, default=str).encode())
        else:
            key = key_of(example.prompt.tobytes())
        return ItemKeys(key, key)

    def items(self, conversation: Conversation, examples: list[Example], keep: bool) -> list[Item]:
        """Builds a conversation's items. With `keep`, each item holds the conversation too.

        A demonstration's turns are joined into sequences, and each sequence is an item. Other data gives one item.
        """
        kept = conversation if keep else None
        if self.data_kind != DataKind.DEMONSTRATIONS:
            example = examples[0]
            key, prompt_key = self.keys(conversation.prompt, example)
            return [Item(example, kept, conversation.ranks, key=key, prompt_key=prompt_key, margin=conversation.margin)]
        if not examples:
            raise Unusable("no turn to train on")
        # Every item gets the keys of the opening turns, so that a demonstration is held out whole or not at all.
        opening = opening_of(conversation) or conversation.answers  # a plain text has no prompt
        key, prompt_key = self.keys(opening, examples[0])
        return [
            Item(joined.example, kept, loss_mask=joined.loss_mask, key=key, prompt_key=prompt_key)
            for joined in joined_turns(examples, self.options.max_length)
        ]

    def repeat_hash(self, conversation: Conversation, examples: list[Example]) -> bytes:
        """Returns the hash by which repeated RL prompts are dropped. For other data, returns b""."""
        if not self.data_kind.is_prompts:
            return b""
        # In TASKS a reward may read the record's other columns, so a repeat must match in those columns too.
        record = json.dumps(conversation.record, default=str) if self.data_kind == DataKind.TASKS else ""
        return hashlib.sha256(examples[0].prompt.tobytes() + record.encode()).digest()


def parts_in(conversation: Conversation) -> frozenset[str]:
    return parts_of([*conversation.prompt, *conversation.answers], conversation.tools)


def without_padding(ids: list[int], pad: int | None) -> list[int]:
    while len(ids) > 1 and ids[-1] == pad:
        ids = ids[:-1]
    return ids


# ---- src/data/exporting.py -------------------------------------------------------------------------------------------
# Showing the data as the model sees it, and exporting the data as clean records.
#
# An item is one tokenized example. The item's `ranks` order the answers, higher for better. A lone answer has rank 1 if
# good and rank 0 if bad.

# The export rebuilds these columns from the conversation, and never copies them from the original record.
REWRITTEN_COLUMNS = {*PROMPT_COLUMNS, *CONTEXT_COLUMNS, *itertools.chain(*PAIR_COLUMNS)}


def show_first(items: Items, chat: Chat) -> None:
    """Prints the data's token lengths, and the first item as the model sees it."""
    first = items[0]
    lengths = items.fact("prompt_tokens")  # `fact` gives a number for each item
    say(f"prompt tokens: median {int(np.median(lengths))}, longest {lengths.max()}")
    if first.example.answers:
        median = int(np.median(items.fact("answer_tokens") / items.fact("answers")))
        say(f"answer tokens: median {median}, longest {items.fact('longest_answer').max()}")

    prompt = chat.tokenizer.decode(first.example.prompt)
    if len(first.loss_mask):  # only SFT's items have a loss mask
        answers = masked_text(first.example.answers[0], first.loss_mask, chat)
    else:
        answers = labelled_answers(first, chat)
    say(f"The first example. Only the text in [[ ]] is trained on.\n{prompt}{answers}")
    if first.conversation and first.conversation.why:  # the reason for the answers' order
        say(f"In record {first.conversation.number}, {first.conversation.why}.")


def masked_text(ids: Tokens, loss_mask: np.ndarray, chat: Chat) -> str:
    """Decodes the tokens, with [[ ]] around each stretch that is trained on."""
    shown = ""
    for is_trained, places in itertools.groupby(range(len(ids)), key=lambda place: loss_mask[place]):
        text = chat.tokenizer.decode(ids[list(places)])
        shown += f"[[{text}]]" if is_trained else text
    return shown


def labelled_answers(item: Item, chat: Chat) -> str:
    """Decodes each answer as in [[chosen: Hi]]. A prompt without answers gets a placeholder."""
    if len(item.ranks) > 1:
        labels = ["chosen", *["between"] * (len(item.ranks) - 2), "rejected"]
    else:
        labels = ["good" if rank else "bad" for rank in item.ranks]
    shown = ""
    for label, ids in zip(labels, item.example.answers, strict=False):
        shown += f"[[{label}: {chat.tokenizer.decode(ids)}]]"
    return shown or "[[response]]"


def exported(conversation: Conversation, data_kind: DataKind) -> Record:
    """Turns a conversation into the record that --export-data writes."""
    if not conversation.prompt:
        return {"text": conversation.answers[0]["content"]}
    is_literal = conversation.prompt[-1]["role"] == LITERAL  # text that bypasses the chat template
    prompt: str | list[Message]
    answers: list[Any]  # each a string, or a list of one message
    if is_literal:
        prompt = Chat.plain(conversation.prompt)
        answers = [answer["content"] for answer in conversation.answers]
    else:
        prompt = conversation.prompt_with_prefill()
        answers = [[trimmed_answer(answer)] for answer in conversation.answers]

    if data_kind != DataKind.DEMONSTRATIONS:
        record = {"prompt": prompt, **answer_columns(answers, conversation.ranks)}
    elif conversation.earlier and not is_literal:  # some turns of the prompt are trained on too
        record = several_trained_turns(conversation, answers[0])
    else:
        record = {"prompt": prompt, "completion": answers[0]}

    if data_kind == DataKind.TASKS:  # a reward function may read any other column
        for name, value in conversation.record.items():
            if column_name(name) not in REWRITTEN_COLUMNS:
                record[name] = value
    extras = {"tools": conversation.tools, OPTIONS_COLUMN: conversation.template_options, "margin": conversation.margin}
    return record | {name: value for name, value in extras.items() if value}


def trimmed_answer(answer: Message) -> Message:
    """Removes line breaks around the answer's text, and the single space that may have followed "Assistant:"."""
    return answer | {"content": without_gap(answer["content"].strip("\n"))}


def answer_columns(answers: list[Any], ranks: tuple[float, ...]) -> Record:
    """Returns the columns that hold these answers: a labelled completion, a pair, or a list with scores."""
    if not answers:
        return {}
    if len(answers) == 1:
        return {"completion": answers[0], "label": bool(ranks[0])}
    if len(answers) == 2:
        return {"chosen": answers[0], "rejected": answers[1]}
    return {"responses": answers, "scores": ranks}


def several_trained_turns(conversation: Conversation, answer: list[Message]) -> Record:
    """Builds the record of an SFT conversation with several trained turns. Only untrained turns stay in `prompt`."""
    turns = conversation.prompt
    untrained = len(turns) - conversation.earlier  # training begins `earlier` turns before the prompt's end
    if untrained <= 0:
        return {"messages": turns + answer}
    return {"prompt": turns[:untrained], "completion": turns[untrained:] + answer}


def export_data(path: Path, items: Sequence[Item], data_kind: DataKind) -> None:
    """Writes the items' conversations to a new JSONL file."""
    # SFT may make several items of one conversation. Keying by the record's `number` writes the conversation once.
    conversations = {item.conversation.number: item.conversation for item in items if item.conversation}
    records = (exported(conversation, data_kind) for conversation in conversations.values())
    lines = [json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records]
    if is_main_process():
        with blame(f"--export-data {path}", "Name a new file."):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                raise FileExistsError("it exists.")
        write_text(path, "".join(lines))
        say(f"wrote {len(lines)} records to {path}")


# ---- src/data/parsers.py ---------------------------------------------------------------------------------------------
# One small parser for each kind of record, and the choice among them.
#
# A layout names a record's columns. It is a PAIR (chosen, rejected), JUDGED (response_a, response_b and a winner), ROWS
# (one answer a record), a list of answers, or ALONE (only a prompt, a conversation or a text). The kind of data is what a
# script takes: DEMONSTRATIONS for SFT, LABELLED for KTO, prompts for RL, and else answers to compare. A thumb is a
# good-or-bad label of one answer. `Unusable` drops the record.

BAD = "an answer that is labelled bad"
ALL_TURNS = sys.maxsize  # a value of `Parsed.earlier`, which counts a prompt's last turns that are trained on too


class Cells(NamedTuple):
    """A record, with its prompt and its answers picked out but not yet read."""

    record: Record
    layout: Layout
    prompt: Any
    ranking: Ranking  # the answers' cells as `values`, and their `ranks`, higher for better


class Parser:
    def __init__(self, chat: Chat, data_kind: DataKind, all_pairs: bool) -> None:
        self.chat = chat
        self.data_kind = data_kind
        self.all_pairs = all_pairs

    def for_layout(self, layout: Layout) -> Callable[[Cells], Parsed]:
        """Returns the method that parses records of this layout for the script's kind of data.

        Even SFT and RL, which compare nothing, parse both answers of a pair, since the prompt may have to be split off
        from the answers' common beginning.
        """
        if self.data_kind == DataKind.DEMONSTRATIONS:
            if layout == Layout(ALONE, prompt="text"):
                return self.plain_text
            if layout.name != PAIR:
                return self.best_answer
        elif self.data_kind == DataKind.LABELLED and has_thumb(layout):
            return self.best_answer
        elif self.data_kind.is_prompts:
            if layout.name == ALONE:
                return self.prompt_alone
            if layout.prompt:
                return self.prompt_with_any_pair
        return self.compared_answers  # for all preference data, and for SFT and RL on pairs that may hold their prompt

    def plain_text(self, cells: Cells) -> Parsed:
        """Takes the whole text as an answer without a prompt. The role LITERAL bypasses the chat template."""
        return Parsed(prompt=[], answers=[message(LITERAL, as_text(cells.prompt))])

    def best_answer(self, cells: Cells) -> Parsed:
        """Parses a whole conversation, or a prompt with its only or its best answer."""
        ranked = zip(cells.ranking.ranks, cells.ranking.values, strict=True)
        rank, answer_cell = max(ranked, key=lambda entry: entry[0], default=(1, None))  # a lone conversation is good
        if self.data_kind == DataKind.DEMONSTRATIONS and has_thumb(cells.layout) and not rank:
            raise Unusable(BAD)

        prompt_cell = cells.prompt
        # Without an answer's column, the prompt's column has whole conversations. If several rows were ranked,
        # `answer_cell` is the best row's conversation.
        if not cells.layout.answers:
            prompt_cell = unpack_messages(answer_cell) or prompt_cell
            answer_cell = None
        elif cells.layout.prompt in CHAT_COLUMNS and ends_in_answer(parse_prompt(prompt_cell, self.chat)):
            answer_cell = None  # the answer's column only sums up a conversation that is already whole
        single = parse_single(prompt_cell, answer_cell, self.chat)

        # `earlier` counts the turns that SFT trains on besides the answer, back from the prompt's end. Turns that the
        # record gave as its prompt are left out, and a whole conversation has no such `given_turns`. Alpaca's `history`
        # holds demonstrations, and is later put before the prompt, so only ALL_TURNS reaches it.
        earlier = ALL_TURNS
        if single.given_turns and not cells.record.get("history"):
            earlier = len(single.prompt) - single.given_turns
        return Parsed(single.prompt, answers=[single.answer], ranks=(rank,), earlier=earlier)

    def compared_answers(self, cells: Cells) -> Parsed:
        """Parses a prompt with two or more answers, from the best to the worst."""
        # Without an answer's column, what was ranked is whole conversations, which hold their prompt.
        prompt_cell = cells.prompt if cells.layout.answers else None
        return parse_ranked(prompt_cell, cells.ranking, cells.layout, self.chat, self.all_pairs)

    def prompt_alone(self, cells: Cells) -> Parsed:
        """Parses a prompt, and drops any final turns of the assistant, since the policy is to write the answer.

        In a column named `prompt`, a last turn of the assistant is kept as a prefill, as in TRL.
        """
        prompt = parse_prompt(cells.prompt, self.chat)
        prefill = ""
        if cells.layout == Layout(ALONE, prompt="prompt") and ends_in_answer(prompt):
            prefill = prompt[-1]["content"]
        while ends_in_answer(prompt):
            prompt.pop()
        return Parsed(prompt, answers=[], prefill=prefill)

    def prompt_with_any_pair(self, cells: Cells) -> Parsed:
        """Parses a prompt with its answers if the answers are usable, and else the prompt alone.

        RL doesn't train on a record's answers, but the answers' cells may begin with further turns of the prompt.
        """
        try:
            return self.compared_answers(cells)
        except Unusable:
            return self.prompt_alone(cells)


def has_thumb(layout: Layout) -> bool:
    """Whether each row has one answer with a good-or-bad label."""
    return layout.name == ROWS and not set(layout.judgement).isdisjoint(THUMB_COLUMNS)


def without_tag_as_prompt(cells: Cells) -> Cells:
    """Drops a pair's prompt if it comes from a column such as `context` and the answers already hold the question.

    Such a column is then taken for a tag, a mere label of the record.
    """
    layout = cells.layout
    if layout.name == PAIR and layout.prompt in DOUBTFUL_PROMPTS and holds_question(cells.ranking.values[0]):
        return cells._replace(prompt=None, layout=layout._replace(prompt=None))
    return cells


def as_texts(cell: Any) -> list[str]:
    """Returns the cell as a list of strings, or an empty list if the cell holds anything else."""
    parts = as_answer_list(cell) or []
    return parts if all(isinstance(part, str) for part in parts) else []


def with_arena_turns(cells: Cells) -> Cells:
    """Turns Chatbot Arena's list of questions, and each side's list of replies, into a conversation for each side.

    A side is one of the two compared models. The cells of any other record are returned unchanged.
    """
    sides = (cell for name, cell in cells.record.items() if SIDE_COLUMN.fullmatch(name))  # such as response_a
    if not any(map(as_texts, sides)):
        return cells
    questions = as_texts(cells.prompt)
    if not questions:
        return cells
    if cells.layout.name != JUDGED:  # the sides are not compared, as in RL, so the first question is the prompt
        return cells._replace(prompt=questions[0])

    def conversation(replies: Any) -> list[Message]:
        turns = []
        for question, reply in zip(questions, as_texts(replies), strict=False):
            turns += [message("user", question), message("assistant", reply)]
        return turns

    ranking = cells.ranking._replace(values=list(map(conversation, cells.ranking.values)))
    return cells._replace(prompt=None, ranking=ranking)


# ---- src/data/renaming.py --------------------------------------------------------------------------------------------
# From a record as the file has it to the column names that we know, such as `prompt`, with --columns applied.
#
# In --columns ours=theirs, `ours` is a name that we know, and `theirs` is the file's. In data of the kind TASKS, which
# is for RL, `ours` may also be any name that a reward function reads.


def read_renames(columns: str | None, data_kind: DataKind) -> dict[str, str]:
    """Parses --columns into a map from ours to theirs. `context=` maps to "", which leaves `context` out."""
    if not columns:
        return {}
    renames = {}
    for item in columns.split(","):
        ours, equals_sign, theirs = map(column_name, item.partition("="))
        is_for_reward = data_kind == DataKind.TASKS and ours.isidentifier()
        if not equals_sign or not (is_known_column(ours) or is_for_reward):
            raise UserError(f"--columns: can't read {item!r}. Write it as prompt=text,chosen=a,rejected=b.")
        renames[ours] = theirs
    return renames


def cell_at(value: Any, path: str) -> Any:
    """Looks up a column's name, or a dotted path such as "answers.0.text". Returns None if nothing is there."""
    if isinstance(value, str):
        with contextlib.suppress(Unusable):
            value = unpack(value)  # the text may be JSON, or Python's notation
    if isinstance(value, list):
        value = {str(index): part for index, part in enumerate(value)}
    if not isinstance(value, dict):
        return None
    cells = {column_name(str(name)): cell for name, cell in value.items()}
    outer, is_nested, inner = path.partition(".")
    if path in cells or not is_nested:
        return cells.get(path)
    return cell_at(cells.get(outer), inner)


class Renaming:
    """Applies --columns."""

    def __init__(self, columns: str | None, data_kind: DataKind) -> None:
        """`columns` is the value of --columns."""
        self.data_kind = data_kind
        self.renames = read_renames(columns, data_kind)
        self.named = frozenset(ours for ours, theirs in self.renames.items() if theirs)  # our names that get a value
        # The file's column names that `normalize` removes: `text` for prompt=text, and `context` for context=
        self.replaced = {theirs or ours for ours, theirs in self.renames.items() if is_known_column(ours)}

    def header_score(self, cells: list[str]) -> int:
        """Counts the known column names among a line's cells. The count serves to find a table's header line."""
        names = set(map(column_name, cells)) - {""}
        return sum(is_known_column(name) or name in self.renames.values() for name in names)

    def normalize(self, number: int, record: object) -> Record:
        """Checks a record, and returns it with snake_case column names and with --columns applied.

        `number` names the record in an error.
        """
        if not isinstance(record, dict):
            raise UserError(f"expected records with named columns, such as prompt, but record {number} has none.")
        if sum(len(str(value)) for value in record.values()) > MAX_RECORD_CHARACTERS:
            raise UserError(f"record {number} is {TOO_LARGE}")
        names = [name for name in record if name.strip()]
        columns = {column_name(name): record[name] for name in names}
        if len(columns) < len(names):
            raise UserError(f"record {number} has column names that differ only in case or spaces. Rename one.")
        if not self.renames:
            return columns
        kept = {name: value for name, value in columns.items() if name not in self.replaced}
        return kept | self.named_cells(columns)

    def named_cells(self, record: Record) -> Record:
        """Returns the cells that --columns names, under our names."""
        names = set(map(column_name, record))
        cells = {}
        for ours, theirs in self.renames.items():
            if not theirs:
                continue
            cell = cell_at(record, theirs)
            if cell is not None or theirs in names:
                cells[ours] = cell
        return cells

    def absent_from(self, records: list[Record]) -> set[str]:
        """Returns each `theirs` of --columns that none of the records has."""
        absent = {self.renames[ours] for ours in self.named}
        for record in records:
            absent -= {self.renames[ours] for ours in self.named_cells(record)}
        return absent

    def for_rewards(self, record: Record) -> Record:
        """Returns the record as the file has it, plus the columns that --columns adds for a reward.

        Names that only say how to build the prompt, as in prompt=text or system=rules, are not added.
        """
        if self.data_kind != DataKind.TASKS or not self.renames:
            return record
        of_the_prompt = {*PROMPT_COLUMNS, *CONTEXT_COLUMNS}
        added = {name: cell for name, cell in self.named_cells(record).items() if name not in of_the_prompt}
        return record | added


# ---- src/data/surroundings.py ----------------------------------------------------------------------------------------
# What a record holds around its prompt and answers: context, history, a system message, tools and options.
#
# `layout.prompt` is the name of the record's prompt column. A message with the role LITERAL is text that reaches the
# model as it is, without a chat template. `Unusable` drops the record.


def prompt_and_tools(record: Record, layout: Layout) -> tuple[Any, Any]:
    """Returns the record's prompt and its tools, not yet converted to messages."""
    prompt = unpack_messages(layout.prompt_in(record))
    tools = record.get("tools") or record.get("functions")
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI: {"input": {"messages": [...], "tools": [...]}}
        tools = prompt.get("tools") or tools
        prompt = prompt["messages"]
    if layout.prompt == "instruction":  # Alpaca: {"instruction": "Translate.", "input": "Hi"}
        texts = (as_text(prompt), as_text(record.get("input")))
        prompt = "\n\n".join(text for text in texts if text.strip())
    return prompt, tools


def instruction_of(record: Record, layout: Layout) -> str:
    """Returns the record's question, followed by a blank line. A record without an `input` gives "".

    In the prompt, the `input` comes right after this text. When a prompt is too long, `remove_oldest` searches for
    this text, so as to cut the context and the input first and the question last.
    """
    question = layout.prompt_in(record)
    has_input = layout.prompt != "input" and bool(record.get("input"))
    if has_input and isinstance(question, str) and question.strip():
        return f"{question}\n\n"
    return ""


def template_options_of(record: Record) -> dict[str, Any] | None:
    options = unpack(record.get(OPTIONS_COLUMN)) or {}
    if not isinstance(options, dict):
        raise Unusable(f"`{OPTIONS_COLUMN}` that are not an object")
    return without_null_fields(options) or None


def margin_of(record: Record) -> float:
    """Returns how far a reward model should score the chosen answer above the other. An empty cell gives 0."""
    cell = record.get("margin")
    if str(cell).strip().lower() in ("", "none", "nan"):
        return 0.0
    margin = as_number(cell)
    if margin is None:
        raise Unusable("a `margin` that is not a number")
    return margin


def complete_prompt(
    prompt: list[Message], record: Record, layout: Layout, chat: Chat, system_prompt: str | None, *, at_start: bool
) -> list[Message]:
    """Adds the record's context, history and system message to the prompt.

    The context goes into the user's last turn, or into the first turn if `at_start` is set. `system_prompt` is used
    only if the record has no system message.
    """
    if not any(turn["content"].strip() for turn in prompt if turn["role"] != "system"):
        raise Unusable("no prompt")
    if prompt[-1]["role"] in ("assistant", "system"):
        raise Unusable("the prompt does not end with a user's or tool's turn")
    prompt = with_context(prompt, record, layout, at_start)
    history = history_of(record)
    system_text = system_text_of(record) or system_prompt

    system = leading_system(prompt)
    turns = prompt[len(system) :]
    if system_text and not system:
        system = [message("system", system_text)]
    prompt = system + as_messages(history) + turns
    # LITERAL text bypasses the chat template, so a system message before the text would lack the template's tags.
    # Without a template, a system message does no harm, but history would make the text a line of a transcript.
    has_literal_among_turns = len(prompt) > 1 and any(turn["role"] == LITERAL for turn in prompt)
    if (chat.templated or history) and has_literal_among_turns:
        raise Unusable("rendered or plain text can't take a system message or history")
    return prompt


def system_text_of(record: Record) -> str:
    return as_text(record.get("system")).strip() or as_text(record.get("system_prompt")).strip()


def history_of(record: Record) -> list[Any]:
    """Returns the record's earlier turns, for `as_messages`. Alpaca has them as [["question", "answer"], ...]."""
    history = unpack(record.get("history")) or []
    if not isinstance(history, list):
        raise Unusable("a history that is not a list")
    if not all(isinstance(exchange, list | tuple) and len(exchange) == 2 for exchange in history):
        return history
    turns = []
    for question, answer in history:
        turns += [message("user", question), message("assistant", answer)]
    return turns


def with_context(prompt: list[Message], record: Record, layout: Layout, at_start: bool) -> list[Message]:
    """Adds the record's `context` and `input` to the prompt, unless the prompt already has them."""
    for column in ("context", "input"):
        cell = record.get(column)
        # `prompt_and_tools` has already joined an `instruction` with its `input`.
        is_read = column == layout.prompt or (column == "input" and layout.prompt == "instruction")
        if is_read or cell in (None, "", [], {}):
            continue
        parts = cell if isinstance(cell, list) else [cell]
        if is_message(parts[0]):
            prompt = with_earlier_turns(prompt, as_messages(parts))
            continue
        text = "\n\n".join(map(context_text, parts))
        if text.strip() and not holds_text(prompt, text):
            prompt = with_text_at_question(prompt, column, text, at_start)
    return prompt


def with_earlier_turns(prompt: list[Message], turns: list[Message]) -> list[Message]:
    """Inserts `turns` after the prompt's system message, unless the prompt already has them.

    The prompt's system message is not repeated. Nor is the prompt's first turn, if `turns` ends with that turn.
    """
    system = leading_system(prompt)
    later = prompt[len(system) :]
    earlier = [turn for turn in turns if turn not in system]
    if not earlier or earlier[0] in later:
        return prompt
    if earlier[-1:] == later[:1]:
        earlier = earlier[:-1]
    return system + earlier + later


def context_text(part: Any) -> str:
    if isinstance(part, dict | list):
        return json.dumps(part, ensure_ascii=False, default=str)
    return as_text(part)


def holds_text(prompt: list[Message], text: str) -> bool:
    """Whether the prompt already has the text. A short text may occur by chance, so it must match a whole line."""
    if len(text) > CHANCE_CHARACTERS:
        return any(text.strip() in turn["content"] for turn in prompt)
    return any(text.strip() in turn["content"].split("\n") for turn in prompt)


def with_text_at_question(prompt: list[Message], column: str, text: str, at_start: bool) -> list[Message]:
    """Adds `text` to the user's last turn, or to the user's first turn if `at_start` is set.

    Text from the column `context` goes before the turn's content, and text from `input` goes after.
    """
    user_indices = [index for index, turn in enumerate(prompt) if turn["role"] == "user"]
    if not user_indices:
        raise Unusable(f"rendered or plain text can't take a `{column}` (--columns {column}= leaves it out)")
    index = user_indices[0] if at_start else user_indices[-1]
    question = prompt[index]["content"]
    content = f"{text}\n\n{question}" if column == "context" else f"{question}\n\n{text}"
    return [*prompt[:index], prompt[index] | {"content": content}, *prompt[index + 1 :]]


# ---- src/data/reader.py ----------------------------------------------------------------------------------------------
# The conversations of a data source, and the account of what was dropped or cut.
#
# A layout names the columns that hold a record's prompt, answers and judgement. A judgement is a winner, scores, or a
# thumb (a good-or-bad label). The layouts are PAIR (chosen, rejected), JUDGED (response_a, response_b), RANKED (a list of
# answers), ROWS (one answer per record) and ALONE (only a prompt, a conversation or a text).
#
# The kind of data is what a script takes: DEMONSTRATIONS for SFT, LABELLED for KTO, SCORED for a reward model, and TASKS
# for RL whose rewards read a record's other columns. `Unusable` inside `notes.dropping` drops that record.

JOINED = "joined to an earlier record with the same prompt"
REPEATED = "a repeated prompt"
PROGRESS_SECONDS = 10  # between lines in a log
BAR_DELAY_SECONDS = 2  # small data gets no bar
HEAD_RECORDS = 100  # the first records, which are checked together before any is parsed
LIST_HOLDERS = frozenset({*LIST_COLUMNS, *SCORE_COLUMNS, "output"})
# If more than this share of the records lack a prompt, the prompt's column was not found.
PROMPTLESS_SHARE = 1 / 5
# The data counts as misread if the faulty records exceed both this share and this number.
FAULTY_SHARE = 1 / 2
FAULTY_RECORDS = 10
# How many characters a message shows.
SHOWN_COLUMNS = 300
SHOWN_KEY = 40


def with_progress(records: Iterator[T]) -> Iterator[T]:
    """Yields the records, with a progress bar in a terminal, or now and then a line in a log."""
    if shows_bars():
        yield from tqdm(records, "tokenizing", unit=" records", delay=BAR_DELAY_SECONDS, leave=False)
        return
    shown_at = time.monotonic()
    for count, record in enumerate(records):
        if time.monotonic() - shown_at > PROGRESS_SECONDS:
            print(f"tokenizing: {count:,} records so far", flush=True)
            shown_at = time.monotonic()
        yield record


class Reader:
    """Iterates over the conversations of --data or of --eval-data, and notes what it drops."""

    def __init__(self, options: DataOptions, flag: str, chat: Chat, data_kind: DataKind) -> None:
        """`flag` is --data or --eval-data."""
        self.options = options
        self.chat = chat
        self.data_kind = data_kind
        self.parser = Parser(chat, data_kind, options.all_pairs)
        self.renaming = Renaming(options.columns, data_kind)  # applies --columns
        header_score = self.renaming.header_score
        if flag == "--data":
            self.sources = options.data
            self.selection = Selection(
                "--split", options.split, default_split="train", config=options.data_config, header_score=header_score
            )
        else:
            self.sources = options.eval_data
            self.selection = Selection(
                "--eval-split",
                options.eval_split,
                default_split="test",
                config=options.data_config,
                header_score=header_score,
            )
        is_main_source = flag == "--data" or not options.data  # --eval-only may have --eval-data alone
        self.limit = options.max_samples if is_main_source else None  # of each source's records
        self.source_ends: list[int] = []  # the number of each source's last record
        self.name = f"{flag} {' '.join(self.sources)}"
        self.total = 0  # records so far
        self.notes = Notes()
        self.announced_layouts: set[Layout] = set()
        self.has_prompt_column = False

    def files(self) -> list[Path]:
        """Lists every file that the records may depend on."""
        files = []
        try:
            for source in self.sources:
                files += source_files(source, self.selection)
        except (UserError, OSError, ValueError) as error:
            raise UserError(f"{self.name}: {first_line(error)}") from error
        return files

    def records(self) -> Iterator[Any]:
        """Yields the raw records of each source in turn, and notes in `source_ends` where each source ends."""
        count = 0
        for source in self.sources:
            try:
                for record in itertools.islice(read_records(source, self.selection), self.limit):
                    count += 1
                    yield record
                self.source_ends.append(count)
            except (UserError, OSError, ValueError, EOFError, zlib.error) as error:
                place = f"{source}: " if len(self.sources) > 1 else ""
                raise UserError(place + first_line(error)) from error

    def layout_of(self, record: Record) -> Layout | None:
        """Returns a record's layout, or None. A layout is announced to the user the first time that it is found.

        The filled columns are tried first, since several layouts may share a table.
        """
        list_columns = frozenset(name for name in record.keys() & LIST_HOLDERS if self.holds_answers(record, name))
        filled = frozenset(name for name, cell in record.items() if cell != "" and not is_missing(cell))

        def layout_by(names: frozenset[str]) -> Layout | None:
            return find_layout(Columns(names, list_columns, self.renaming.named), self.data_kind)

        layout = layout_by(filled)
        if not (layout and layout.prompt):  # an empty prompt or answer may have hidden the record's real layout
            layout = layout_by(frozenset(record))
        if layout is None:
            return None
        # Sometimes `chosen` holds no answer, but the winner's side, such as "a". The layout is then sought
        # again with `rejected` hidden, so that `chosen` can be read as the judgement of two other columns.
        if layout.answers == ("chosen", "rejected") and re.fullmatch(SIDE, str(record["chosen"]).lower()):
            judged = layout_by(filled - {"rejected"})
            if judged and judged.name == JUDGED:
                layout = judged
        if layout not in self.announced_layouts:
            self.announce_layout(layout, record)
        return layout

    def announce_layout(self, layout: Layout, record: Record) -> None:
        """Tells the user which columns are read in this layout, and which are not."""
        self.announced_layouts.add(layout)
        is_for_reward = self.data_kind == DataKind.TASKS
        readable = {*layout.columns, *CONTEXT_COLUMNS, OPTIONS_COLUMN}
        if self.reads_margin(layout):
            readable.add("margin")
        read = record.keys() & readable
        unread = record.keys() - readable

        text = f"Reading {self.content_of(layout)} from {column_list(read)}."
        if unread:
            fate = "Rewards get" if is_for_reward else "Not reading"
            text += f" {fate} {column_list(unread)}."
        say(text)
        unused = self.renaming.named - read  # `named` are the columns that --columns sets
        if unused and not is_for_reward:
            say(f"--columns has no effect on {', '.join(sorted(unused))} in this layout.")

    def content_of(self, layout: Layout) -> str:
        """Returns the words by which the user is told what this layout holds."""
        if self.data_kind.is_prompts:
            return "prompts"
        if layout.name == ALONE:
            return "plain texts" if layout.prompt == "text" else "conversations"
        if layout.name == ROWS:
            return "answers with their ratings" if layout.judgement else "prompts with their answers"
        return {PAIR: "pairs of answers", JUDGED: "judged answers", RANKED: "lists of answers"}[layout.name]

    def reads_margin(self, layout: Layout) -> bool:
        """Whether a `margin` column applies: how far a reward model should score the chosen answer above the other."""
        return self.data_kind == DataKind.SCORED and layout.name in (PAIR, JUDGED)

    def holds_answers(self, record: Record, name: str) -> bool:
        """Whether the column holds a list of answers or scores.

        In SFT data without a score column, an `output` that is text is one answer, even if it reads like "[1, 2]".
        """
        is_text_output = name == "output" and isinstance(record[name], str)
        if is_text_output and self.data_kind == DataKind.DEMONSTRATIONS and record.keys().isdisjoint(SCORE_COLUMNS):
            return False
        return bool(as_answer_list(record[name]))

    def check_head(self, head: list[Any]) -> None:
        """Checks that the first records have a known layout and contain every column that --columns names."""
        if not head:
            raise UserError("expected records with named columns, such as prompt, chosen and rejected.")
        records = [self.renaming.normalize(number, record) for number, record in enumerate(head, 1)]
        columns = dict.fromkeys(map(column_name, itertools.chain(*head)))
        found = f"Columns found: {', '.join(columns)[:SHOWN_COLUMNS]}."
        absent = self.renaming.absent_from(head)
        if absent:
            raise UserError(f"--columns names {', '.join(sorted(absent))}, which the data lacks. {found}")
        layouts = set(filter(None, map(self.layout_of, records)))
        if not layouts:
            raise UserError(f"unknown layout. {found} Name yours with --columns {columns_example(self.data_kind)}.")
        self.has_prompt_column = any(layout.prompt for layout in layouts)
        if len(layouts) == 1:
            check_prompt_is_the_question(layouts.pop(), records)

    def __iter__(self) -> Iterator[Conversation]:
        say(self.name)
        try:
            yield from self.conversations()
            promptless = self.notes.drops().get("no prompt", 0)
            if not self.has_prompt_column and promptless > PROMPTLESS_SHARE * self.total:
                raise UserError(
                    "no prompt found. Name its column with --columns prompt=NAME or, if the answers are plain texts "
                    "that begin with it, pass --raw."
                )
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from error

    def conversations(self) -> Iterator[Conversation]:
        """Yields the usable records. Judged records come last, since a label's meaning depends on the other labels."""
        records = self.records()
        head = list(itertools.islice(records, HEAD_RECORDS))
        self.check_head(head)
        judged = []
        for number, original in enumerate(with_progress(itertools.chain(head, records)), 1):
            self.total = number
            with self.notes.dropping(number):
                record = self.renaming.normalize(number, original)
                layout = self.layout_of(record)
                if layout is None:
                    raise Unusable("columns of no known layout")
                entry = RecordEntry(number, record, layout)
                if layout.judgement or layout.name == RANKED:
                    judged.append(entry)
                    continue
                ranking = Ranking.in_order([record[name] for name in layout.answers])  # a pair's chosen is first
                conversation = self.conversation(entry, ranking)
                yield conversation._replace(record=self.renaming.for_rewards(original))
        yield from self.judged_conversations(judged)

    def judged_conversations(self, entries: list[RecordEntry]) -> Iterator[Conversation]:
        """Yields the conversations of the records that have a winner, scores, a thumb or a list of answers."""
        judge = Judge(entries, self.options.labels)
        for group in with_progress(self.grouped_by_prompt(entries)):
            first = group[0]
            with self.notes.dropping(first.number):
                ranking = self.ranking_of_rows(group, judge) if first.layout.name == ROWS else judge.ranking(first)
                yield self.conversation(first, ranking)
        if self.options.labels and not judge.has_used_meaning:
            say(f"--labels has no effect on {self.name}.")

    def grouped_by_prompt(self, entries: list[RecordEntry]) -> Iterator[list[RecordEntry]]:
        """Groups the rows that give one scored answer each to the same prompt. Any other record stands alone."""
        takes_thumbs = self.data_kind in (DataKind.LABELLED, DataKind.DEMONSTRATIONS)
        groups: dict[int | str, list[RecordEntry]] = defaultdict(list)  # by the record's number, or by the prompt
        for entry in entries:
            number, record, layout = entry
            with self.notes.dropping(number):
                prompt = layout.prompt_in(record)
                if not layout.answers:  # the answer is the conversation's last turn
                    prompt = as_messages(unpack_messages(prompt))[:-1]
                # A thumb needs no other answer, but a score must be compared with the prompt's other scores.
                stands_alone = layout.name != ROWS or (takes_thumbs and has_thumb(layout))
                if stands_alone:
                    groups[number].append(entry)
                else:
                    context = [record.get(name) for name in CONTEXT_COLUMNS]
                    groups[str([prompt, *context])].append(entry)
        return iter(groups.values())

    def ranking_of_rows(self, rows: list[RecordEntry], judge: Judge) -> Ranking:
        """Ranks the answers of rows that have the same prompt and one answer each."""
        for joined in rows[1:]:
            self.notes.add(JOINED, joined.number)
        number, _, layout = rows[0]
        if layout.answers:
            answers = [row.record.get(layout.answers[0]) for row in rows]
        else:  # the prompt's column holds the whole conversation, whose last turn is the answer
            answers = [layout.prompt_in(row.record) for row in rows]
        column = layout.judgement[0]
        scores = [row.record.get(column) for row in rows]
        is_thumbs_down = as_thumb(scores[0]) == 0
        if self.data_kind == DataKind.DEMONSTRATIONS and len(rows) == 1 and not is_thumbs_down:
            # A lone demonstration is good unless its label says otherwise, so it gets the rank of a thumbs-up.
            return Ranking(answers, ranks=[1], why="")
        return judge.by_scores(column, scores, number, answers)

    def conversation(self, entry: RecordEntry, ranking: Ranking) -> Conversation:
        """Parses a record whose answers are ranked, and adds its context, history, system message and tools."""
        number, record, layout = entry
        prompt, tools = prompt_and_tools(record, layout)
        cells = Cells(record, layout, prompt, ranking)
        # If a pair's answers already contain the question, a column such as `context` is only a tag, not the prompt.
        # The next line then removes the prompt column from `cells.layout`, but not from `layout`.
        cells = without_tag_as_prompt(cells)
        cells = with_arena_turns(cells)  # Chatbot Arena has a list of questions, and a list of replies for each side
        parse = self.parser.for_layout(cells.layout)
        parsed = parse(cells)
        if parse == self.parser.plain_text:
            return Conversation(number=number, prompt=[], answers=parsed.answers, tools=None, record=record)
        if parse == self.parser.best_answer and ranking.why == UNSCORED:  # only their order ranks the answers
            self.notes.add("of a list of answers, the first is taken", number)
        if not cells.layout.prompt:
            self.check_shared_beginning(parsed.prompt, cells)

        system = self.options.system_prompt
        tools = self.options.tool_schemas or tools  # --tools or --environment replaces the record's tools
        # The record's `context` is added to the last question. If SFT trains on earlier answers too, the context is
        # added to the first question, so that every trained answer follows the context.
        trains_earlier_turns = parsed.earlier > 0
        conversation = Conversation(
            number=number,
            prompt=complete_prompt(
                parsed.prompt, record, cells.layout, self.chat, system, at_start=trains_earlier_turns
            ),
            answers=parsed.answers,
            tools=as_objects(tools, "tools") or None,
            record=record,
            ranks=parsed.ranks,
            why=ranking.why,
            earlier=parsed.earlier,
            template_options=template_options_of(record),
            prefill=parsed.prefill,
            margin=margin_of(record) if self.reads_margin(layout) else 0.0,
            instruction=instruction_of(record, cells.layout),
        )
        self.note_unread(conversation, layout)
        return without_table_padding(conversation)

    def check_shared_beginning(self, prompt: list[Message], cells: Cells) -> None:
        """Refuses a prompt that is only the answers' common prefix, if another column may hold the real prompt.

        Answers often begin alike, so their prefix is no proof of a prompt.
        """
        # The parser gives the role LITERAL to a prefix that it has cut from the answers.
        is_common_prefix = bool(prompt) and prompt[-1]["role"] == LITERAL
        if not is_common_prefix or not self.chat.templated:  # without a template, any prefix is a valid prompt
            return
        if self.chat.is_rendered(prompt[-1]["content"]):  # the template's tokens show that the prefix is a real prompt
            return
        others = (cell for name, cell in cells.record.items() if name not in cells.layout.answers)
        has_other_text = any(cell for cell in others if isinstance(cell, str | list | dict))
        if has_other_text or self.has_prompt_column:
            raise Unusable("no prompt")

    def note_unread(self, conversation: Conversation, layout: Layout) -> None:
        """Notes each message key that is not read, and each template option that the chat template lacks."""
        cells = (conversation.record.get(column) for column in (*layout.columns, "history"))
        for key in sorted(set().union(*map(unread_keys, cells))):
            self.notes.add(f"a message's `{key[:SHOWN_KEY]}` is not read", conversation.number)
        for name in conversation.template_options or {}:
            if not self.chat.has_option(str(name)):
                self.notes.add(f"the chat template has no option `{str(name)[:SHOWN_KEY]}`", conversation.number)

    def report(self, kept: int) -> None:
        """Prints how many records were kept, and the notes. Refuses data of which all or most is unusable."""
        say(f"kept {kept} of {self.total} records")
        self.notes.show()
        if not kept:
            notes = "; ".join(self.notes.records)
            raise UserError(f"{self.name}: no usable record ({notes}). Check the data and --columns.")
        # Ties, repeated prompts and answers that are labelled bad are dropped from sound data too.
        faults = {reason: count for reason, count in self.notes.drops().items() if reason not in (TIE, REPEATED, BAD)}
        if sum(faults.values()) > max(FAULTY_SHARE * self.total, FAULTY_RECORDS) and not self.options.export_data:
            commonest = max(faults, key=faults.__getitem__)
            raise UserError(
                f"{self.name}: most records are unusable (dropped, {commonest}). Check the "
                "data and --columns. To train on the rest, write it to a file with --export-data."
            )


def column_list(names: Collection[str]) -> str:
    noun = "column" if len(names) == 1 else "columns"
    return f"the {noun} " + ", ".join(f"`{name}`" for name in sorted(names))


def columns_example(data_kind: DataKind) -> str:
    if data_kind.is_prompts:
        return "prompt=NAME"
    if data_kind == DataKind.DEMONSTRATIONS:
        return "prompt=NAME,completion=NAME"
    return "prompt=NAME,chosen=NAME,rejected=NAME"


def check_prompt_is_the_question(layout: Layout, records: list[Record]) -> None:
    """Refuses a constant prompt if a column such as `question` varies. Such a prompt is only an instruction."""

    def varies(name: str) -> bool:
        return len({str(record.get(name)) for record in records}) > 1

    if not layout.prompt or varies(layout.prompt):
        return
    for name in ("question", "query", "problem"):
        if varies(name):
            raise UserError(
                f"`{layout.prompt}` is the same in the first {len(records)} records, and `{name}` is not. Add that to "
                f"the prompt with --columns input={name}, or leave it out with --columns {name}=."
            )


# ---- src/data/tokenizing.py ------------------------------------------------------------------------------------------
# Tokenizes records on all cores, into a table of items. An item is one tokenized example.

CHUNK_RECORDS = 512  # how many records a worker is given at a time
MOST_WORKERS = 16  # more workers would wait for the one process that reads


class Tokenized(NamedTuple):
    items: Items
    parts: set[str]  # which of tools, thoughts and a system message the conversations hold
    columns: set[str]  # of the records
    sources: np.ndarray  # for each item, the index of its source: a file, a folder or a data set


class ChunkEncoder(torch.utils.data.Dataset):
    """Makes a DataLoader our process pool: it keeps the order, bounds the work under way, and ends with its parent."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def __getitem__(self, chunk: list[Conversation]) -> EncodedChunk | UserError:
        try:
            return self.encoder.encode(chunk)
        except UserError as error:  # DataLoader would put a traceback into the error's message
            return error


def encoded_chunks(encoder: Encoder, chunks: Iterable[list[Conversation]], workers: int) -> Iterator[EncodedChunk]:
    """Encodes the chunks in order, in `workers` forked processes or, with 0, in this process."""
    if not workers:
        yield from map(encoder.encode, chunks)
        return
    # With `batch_size=None`, a DataLoader passes whatever its sampler yields to `__getitem__`: here a whole chunk.
    pool = torch.utils.data.DataLoader(
        ChunkEncoder(encoder),
        sampler=chunks,
        batch_size=None,
        collate_fn=lambda encoded: encoded,
        num_workers=workers,
        multiprocessing_context="fork",
    )
    with replaced(os.environ, TOKENIZERS_PARALLELISM="false"):  # the workers are parallel already
        for encoded in pool:
            if isinstance(encoded, UserError):
                raise encoded
            yield encoded


def worker_count() -> int:
    if not hasattr(os, "sched_getaffinity"):  # forking is safe only on Linux
        return 0
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def tokenize(reader: Reader, encoder: Encoder, table: ItemTable, workers: int = 0) -> Tokenized:
    """Appends the reader's items to the table, without repeated RL prompts, and says what was kept."""
    first_row = len(table)
    kept = 0
    parts: set[str] = set()
    columns: set[str] = set()
    tasks: set[bytes] = set()  # the hashes of the RL prompts so far. In other data, a record's `task` is empty
    record_numbers = []  # one for each item
    for chunk in encoded_chunks(encoder, chunked(reader, CHUNK_RECORDS), workers):
        reader.notes.include(chunk.notes)
        parts |= chunk.parts
        columns |= chunk.columns
        for record in chunk.records:
            if record.task in tasks:
                reader.notes.add(f"{DROPPED}{REPEATED}", record.number)
                continue
            if record.task:
                tasks.add(record.task)
            for packed in record.items:
                table.append(packed)
                record_numbers.append(record.number)
            kept += 1
    reader.report(kept)
    # `source_ends` has the number of each source's last record.
    sources = np.searchsorted(reader.source_ends, record_numbers).astype(np.int32)
    return Tokenized(Items(table, np.arange(first_row, len(table))), parts, columns, sources)


# ---- src/data/dataset.py ---------------------------------------------------------------------------------------------
# A run's training and held-out items: reading them once, splitting them and hashing them.
#
# An item is one tokenized example with its labels, and a row of a SQLite table. `items.fact(name)` gives one number for
# each item, without loading any. A source is one of the files, folders or data sets that --data names. A question is
# a prompt without its system message.

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 500  # questions, by default
COMMON_PROMPT = 20  # a question with at most this many items never counts as common
COMMON_SHARE = 0.2  # a question with more than this share of the items is too common to hold out
SPLIT_SEED = 42  # fixed, so that runs can be compared
LARGE_DATA_BYTES = 2**21  # smaller data is tokenized in a few seconds, and leaves no copy on the disk


class Contents(NamedTuple):
    """What is stored beside a table's items, so that a cached table can be used without reading the data."""

    data_rows: int  # how many rows came from --data. The rows after them are from --eval-data
    parts: list[str]  # what the conversations hold beside text, such as tools
    columns: list[str]  # of the records
    sources: np.ndarray  # for each row from --data, the index of its source


class Dataset:
    def __init__(self, options: DataOptions, chat: Chat, data_kind: DataKind, pad: int | None) -> None:
        """Reads and tokenizes the data, or takes it from the cache.

        `pad` is the model's pad token. A reward model scores the last token that is not padding.
        """
        self.options = options
        self.chat = chat
        self.data_kind = data_kind
        self.encoder = Encoder(options, chat, data_kind, pad)
        given = {"--data": options.data, "--eval-data": options.eval_data}
        self.readers = [Reader(options, flag, chat, data_kind) for flag, sources in given.items() if sources]

        files = []
        for reader in self.readers:
            files += reader.files()
        self.is_large = sum(path.stat().st_size for path in files) > LARGE_DATA_BYTES
        self.cache: TokenCache | None = None
        if self.is_large and not options.export_data:
            # Options that don't change the tokens are reset, so that runs which differ in them share a cache.
            # `chat.date` is None unless the template prints the date.
            relevant = dataclasses.replace(options, eval_fraction=0.0, data_weights=(), dry_run=False, date=chat.date)
            relevant = dataclasses.replace(relevant, adds_template=None)  # the tokenizer has any added template by now
            # The cache's key covers the files, the tokenizer and these settings.
            self.cache = TokenCache(functools.partial(cache_key, files, chat.tokenizer, (relevant, data_kind, pad)))
            table = self.cache.table(self.fill)
        else:
            table = ItemTable.create()
            self.fill(table)

        contents: Contents = table.get("contents")
        self.columns = contents.columns
        self.sources = contents.sources
        self.everything = Items(table, np.arange(len(table)))  # of --data, and then of --eval-data
        self.items = self.everything[: contents.data_rows]
        self.keys = question_keys(self.everything, contents.data_rows)
        self.given_held_out = self.unseen_rows() if len(self.readers) > 1 else None
        chat.extend_template(contents.parts)

    def fill(self, table: ItemTable) -> None:
        """Tokenizes --data and then --eval-data into the table. --export-data ends the command after the export."""
        workers = worker_count() if self.is_large else 0
        data = tokenize(self.readers[0], self.encoder, table, workers)
        if self.options.export_data:
            export_data(Path(self.options.export_data), data.items, self.data_kind)
            raise NothingToTrain
        if self.options.all_pairs and data.items.fact("answers").max() <= 2:  # each item's count of answers
            say("--all-pairs has no effect: no prompt has more than two answers.")
        show_first(data.items, self.chat)
        parts = set(data.parts)
        columns = set(data.columns)
        for reader in self.readers[1:]:
            held_out = tokenize(reader, self.encoder, table, workers)
            parts |= held_out.parts
            columns |= held_out.columns
        table.put("contents", Contents(len(data.items), sorted(parts), sorted(columns), data.sources))

    def unseen_rows(self) -> Items:
        """Returns the items of --eval-data whose questions are not also in --data."""
        count = len(self.items)
        is_seen = np.isin(self.keys[count:], self.keys[:count])
        if is_seen.any():
            say(f"left out {is_seen.sum()} of {len(is_seen)} in --eval-data: their prompts are in --data")
        return self.everything[count:][~is_seen]

    def default_eval_fraction(self) -> float:
        questions = len(np.unique(self.keys[: len(self.items)]))
        return min(HELD_OUT_SHARE, MAX_HELD_OUT / questions)

    def split(self, fraction: float) -> tuple[Items, Items]:
        """Returns the items to train on, and the held-out ones. `fraction` counts only without --eval-data."""
        if self.options.evaluates_all:  # --eval-only, where no flag says which part is held out
            return self.items, self.items
        if self.given_held_out is not None:
            return self.weighted(self.items), self.given_held_out
        is_held = choose_held_out(self.keys, fraction)
        return self.weighted(self.items[~is_held]), self.items[is_held]

    def weighted(self, items: Items) -> Items:
        """Repeats each source's items by the source's weight: with 2.3, all come twice and a random 30% once more."""
        counts = np.ones(len(items), np.int64)
        generator = np.random.default_rng(SPLIT_SEED)
        for source, weight in enumerate(self.options.data_weights):
            indices = np.flatnonzero(self.sources[items.rows] == source)
            counts[indices] = int(weight)
            # In floating point 1.1 % 1 is slightly above 0.1, so without `round`, `ceil` could take one item too many.
            extra_count = math.ceil(round(weight % 1 * len(indices), 6))
            counts[generator.choice(indices, extra_count, replace=False)] += 1
        return items[np.repeat(np.arange(len(items)), counts)]

    def hashes(self, fraction: float) -> dict[str, str]:
        """Returns the hashes by which a resume checks that its data is unchanged. `fraction` is as in `split`."""
        items, held_out = self.split(fraction)
        compute = functools.partial(data_hashes, items + held_out, self.data_kind)
        if self.cache:
            return self.cache.remembered(f"hashes-{fraction}-{hash(self.options.data_weights)}", compute)
        return compute()


def question_keys(items: Items, data_rows: int) -> np.ndarray:
    """Returns a hash of each item's question, by which the data is split. The first `data_rows` items are from --data.

    Where many of those items share a question, such as "Sum it up", the real question is in the system message. The
    hash then covers the system message too.
    """
    keys = items.fact("key")  # a hash of the prompt without its system message
    distinct, counts = np.unique(keys[:data_rows], return_counts=True)
    usual_held_out = HELD_OUT_SHARE * data_rows  # items
    common = distinct[counts > max(usual_held_out, COMMON_PROMPT)]
    keys_with_system = items.fact("prompt_key")
    return np.where(np.isin(keys, common), keys_with_system, keys)


def choose_held_out(keys: np.ndarray, fraction: float) -> np.ndarray:
    """Returns a mask of the items to hold out. The items of one question are all held out, or all trained on.

    A very common question stays in training, since holding it out would remove too much of the data. `keys` has a hash
    of each item's question, and `fraction` is the share of the questions to hold out.
    """
    distinct, first_places, counts = np.unique(keys, return_index=True, return_counts=True)
    order = first_places.argsort()  # the data's order, so that the choice doesn't depend on the hashes' values
    most_items = max(len(keys) * max(fraction, COMMON_SHARE), COMMON_PROMPT)
    is_rare = counts[order] <= most_items
    candidates = distinct[order]
    if is_rare.any():
        candidates = candidates[is_rare]
    wanted = min(math.ceil(fraction * len(distinct)), len(distinct) - 1, len(candidates))
    chosen = random.Random(SPLIT_SEED).sample(range(len(candidates)), wanted)
    return np.isin(keys, candidates[chosen])


def data_hashes(items: Items, data_kind: DataKind) -> dict[str, str]:
    """Hashes the items' tokens, and their labels or records. A refused resume shows the changed hash's name."""
    token_arrays = itertools.chain.from_iterable(item.token_arrays() for item in items)
    hashes = {"the data": hash_arrays(token_arrays)}
    if data_kind.is_prompts:
        return hashes | {"the records": records_hash(items)}  # a reward may read the records
    return hashes | {"the labels": hash_arrays(label_arrays(items))}


def label_arrays(items: Items) -> Iterator[np.ndarray]:
    """Yields the loss masks, the answers' ranks, and the margins by which a chosen answer should win.

    A pair needs no ranks, since the better answer comes first. Not every item has a margin, so each margin is yielded
    with its item's prompt tokens.
    """
    for item in items:
        if len(item.ranks) != 2:
            yield np.append(item.loss_mask, item.ranks)
        if item.margin:
            yield np.append(item.example.prompt, item.margin)


def records_hash(items: Items) -> str:
    """Hashes the records one at a time, with the result that `hash_arrays` gives for one JSON array of them all."""
    digest = hashlib.sha256(b"[")
    for index, item in enumerate(items):
        assert item.conversation
        separator = ", " if index else ""
        digest.update((separator + json.dumps(item.conversation.record, default=str)).encode())
    digest.update(b"]end")  # `hash_arrays` appends "end" to each array
    return digest.hexdigest()[:16]  # as many digits as `hash_arrays` gives


# ---- src/data/transcript.py ------------------------------------------------------------------------------------------
# A chat template for questions and answers, on a base that has none.
#
# Without a template, an answer follows its prompt directly. If both end like a sentence, a model can't tell the end of
# the prompt from the end of the answer, and learns to stop before it has answered.

# A base can read this without training, since EOS is its only special token. A space follows a label, since after
# one line break GPT-2 all but insists on a second. Servers may give a message's content as a list of parts.
TRANSCRIPT = r"""{%- for message in messages %}
    {%- set parts = [{"text": message.content}] if message.content is string else (message.content or []) %}
    {%- if not loop.first %}{{- "\n\n" }}{%- endif %}
    {{- (message.role | capitalize) + ": " + (parts | map(attribute="text") | join) }}
    {%- if message.role == "assistant" %}{{- eos_token }}{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{- "\n\nAssistant:" }}{%- endif %}
"""
BOS = "{{- bos_token }}\n"
SENTENCE_END = re.compile(r"""[.?!。？！]["'”’]?\Z""")  # noqa: RUF001


def runs_together(conversation: Conversation) -> bool:
    """Whether the prompt ends like a sentence, and the answer follows without even a space."""
    if not conversation.prompt or conversation.prompt[-1]["role"] != "user":
        return False
    has_gap = conversation.answers[0]["content"][:1].isspace()
    return bool(SENTENCE_END.search(Chat.plain(conversation.prompt))) and not has_gap


def needs_transcript(options: DataOptions, chat: Chat, data_kind: DataKind) -> bool:
    """Whether most of the first answers would run into their prompts, in a script that trains on given answers."""
    if chat.raw or data_kind.is_prompts or data_kind == DataKind.SCORED:
        return False
    conversations = []
    # The data is read again for training, and its notes and mistakes are reported then.
    with contextlib.suppress(UserError), contextlib.redirect_stdout(io.StringIO()):
        conversations = list(itertools.islice(Reader(options, "--data", chat, data_kind), HEAD_RECORDS))
    return sum(map(runs_together, conversations)) > len(conversations) / 2


def with_transcript(chat: Chat) -> Chat:
    """Gives the chat's tokenizer TRANSCRIPT as its template, and returns a chat that uses the template."""
    say(
        "The base has no chat template, and nothing in the data marks where a prompt ends. So the turns are labelled "
        "`User:` and `Assistant:`, by a template that is saved with the result. --raw joins them as they are."
    )
    chat.tokenizer.chat_template = BOS + TRANSCRIPT if chat.bos else TRANSCRIPT
    return Chat(chat.tokenizer)


# ---- src/model/sources.py --------------------------------------------------------------------------------------------
# A model's or an adapter's files, in a folder or at one commit of a Hub repository.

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


# ---- src/model/adapter_files.py --------------------------------------------------------------------------------------
# A LoRA as its files hold it, checked before any model loads.

VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
ADAPTER_PREFIX = "base_model.model."
HEAD_KEY = ADAPTER_PREFIX + "score.weight"
# An extra target for a multimodal model's LoRA on lm_head. The model's text-only class has an lm_head too, and would
# silently load only the LoRA on lm_head. With this target, loading on the text-only class fails instead.
TEXT_CLASS_GUARD = "model.layers"
STARTS_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # values of PEFT's `init_lora_weights`
SCORE_HEAD_NAMES = ("score", "scores", "classifier")
# The parts that may differ between two Hub names for one model, as in Meta-Llama-3-8B and llama-3-8b-bnb-4bit.
NAME_VARIANT = re.compile(r"^meta-|(-unsloth)?-bnb-4bit$")

# A level is one dotted part of a module's path. A config may give a path as a regex, with a ^ and escaped dots.
LEVEL_START = r"(?<![^.^])"  # the path's start, or after a dot or a ^
MODEL_LEVEL = r"(base_|language_)?model\\?\."
MODEL_LEVELS = re.compile(f"{LEVEL_START}({MODEL_LEVEL})+")
# In a weight's key, the module's path ends before what PEFT has added, or else before the last part.
MODULE_END = re.compile(r"(?=\.(?:lora_|base_layer|token_adapter|\w+$))")


@dataclass(frozen=True)
class Adapter:
    config: peft.LoraConfig
    weights: dict[str, Tensor]
    source: Source | None = None  # where the adapter was read from

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        weights = {key: weight.contiguous() for key, weight in self.weights.items()}
        safetensors.torch.save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})

    @property
    def is_on_experts(self) -> bool:
        return any("experts" in name for name in self.config.target_parameters or [])

    def fingerprint(self) -> str:
        return hash_arrays(self.weights[key].float().numpy() for key in sorted(self.weights))

    def without_head(self) -> tuple["Adapter", Tensor | None]:
        """Returns the adapter without its `score` head, and that head's weight, or None.

        A head that `modules_to_save` doesn't list is returned too. PEFT would drop such a head silently.
        """
        config = copy.deepcopy(self.config)
        config.modules_to_save = saved_modules_but(config, SCORE_HEAD_NAMES)
        weights = dict(self.weights)
        head = weights.pop(HEAD_KEY, None)
        return Adapter(config, weights, self.source), head

    def without_language_head(self) -> "Adapter":
        """Drops what an SFT adapter did to lm_head, since a sequence classifier has no lm_head."""
        config = copy.deepcopy(self.config)
        if not isinstance(config.target_modules, str | None):
            config.target_modules = sorted(set(config.target_modules) - {"lm_head", TEXT_CLASS_GUARD})
        config.modules_to_save = saved_modules_but(config, ("lm_head",))
        weights = {key: weight for key, weight in self.weights.items() if ".lm_head." not in key}
        return Adapter(config, weights, self.source)

    def with_head(self, head: Tensor) -> "Adapter":
        """Returns the adapter as a sequence classifier's, with `head` as the weight of its `score` layer."""
        body = self.without_language_head()
        config = body.config
        config.task_type = "SEQ_CLS"
        config.modules_to_save = [*(config.modules_to_save or []), "score"]
        return Adapter(config, body.weights | {HEAD_KEY: head})


def saved_modules_but(config: peft.LoraConfig, names: tuple[str, ...]) -> list[str] | None:
    """Returns `modules_to_save` without these names. An empty list becomes None, as PEFT writes it."""
    kept = [name for name in config.modules_to_save or [] if name not in names]
    return kept or None


def vllm_rank_limit(rank: int) -> int:
    """Returns the lowest value of vLLM's --max-lora-rank that admits this rank, or the rank itself if none does."""
    for limit in VLLM_LORA_RANKS:
        if limit >= rank:
            return limit
    return rank


def lora_scale(config: peft.LoraConfig) -> float:
    power = 0.5 if config.use_rslora else 1
    return config.lora_alpha / config.r**power


def read_any_adapter(path: str, flag: str, options: ModelOptions) -> Adapter:
    """Reads a LoRA for any base, and refuses the kinds that would change that base's weights.

    `flag` is the command-line flag that gave the path, for messages.
    """
    name = Source.find(path, flag, options, marker="adapter_config.json")
    file = name.file("adapter_model.safetensors") or name.file("adapter_model.bin")
    if file is None:
        raise UserError(f"{name}: no adapter_model.safetensors there.")
    with blame(str(name)):
        config = peft.PeftConfig.from_pretrained(str(file.parent))
        weights = peft.load_peft_weights(str(file.parent), device="cpu")
    if config.peft_type != peft.PeftType.LORA or config.bias != "none":
        raise UserError(f"{name}: only a LoRA with bias='none' leaves the base intact. Merge it into a new --base.")
    if config.init_lora_weights not in STARTS_KEEPING_THE_BASE:
        raise UserError(f"{name}: its {config.init_lora_weights} start changes the base. Merge it into a new --base.")
    if config.alora_invocation_tokens:
        raise UserError(f"{name}: an activated LoRA applies to some tokens only, which a packed row can't honour.")
    return Adapter(config, weights, name)


def read_adapter(path: str, flag: str, options: ModelOptions, *, own_base: bool = False) -> Adapter:
    """Reads a LoRA that can be switched off, so that the policy, the reference and a reward may share one base.

    The LoRA must be made for --base, unless `own_base` says that the LoRA will be loaded on a separate model.
    """
    adapter = read_any_adapter(path, flag, options)
    config = adapter.config
    if config.layer_replication or config.trainable_token_indices or config.ensure_weight_tying:
        raise UserError(
            f"{adapter.source} replicates layers, or ties or trains embeddings. It works only as --sft-adapter."
        )
    if not own_base:
        check_base(adapter, options)
    return adapter


def check_base(adapter: Adapter, options: ModelOptions) -> None:
    made_for = adapter.config.base_model_name_or_path
    if made_for and not options.allow_other_base and not is_same_base(made_for, options.base):
        raise UserError(
            f"{adapter.source} was made for {made_for}, not {options.base}. Change --base, or pass --allow-other-base."
        )


def is_same_base(recorded: str, given: str) -> bool:
    """Whether two names may be the same model.

    The answer is False only for two different folders, or two different Hub names. A folder may hold any Hub model.
    """
    if Path(recorded).is_dir() and Path(given).is_dir():
        return Path(recorded).samefile(given)
    looks_like_folder = recorded.startswith(("/", "."))  # the folder may be on another machine
    if Path(recorded).is_dir() or Path(given).is_dir() or looks_like_folder:
        return True
    return bare_model_name(recorded) == bare_model_name(given)


def bare_model_name(hub_name: str) -> str:
    """Returns a Hub name in lower case, without its owner and without the parts that NAME_VARIANT matches."""
    return NAME_VARIANT.sub("", Path(hub_name).name.lower())


def read_sft_adapter(path: str, options: ModelOptions) -> Adapter:
    """Reads --sft-adapter, which must be of a kind that can be joined with the trained LoRA into one adapter."""
    adapter = read_any_adapter(path, "--sft-adapter", options)
    check_base(adapter, options)
    if adapter.config.use_dora or adapter.config.lora_bias or adapter.is_on_experts:
        raise UserError(
            f"{adapter.source}: DoRA, LoRA biases and expert LoRAs can't be joined to a LoRA. Use --adapter."
        )
    return adapter


def class_neutral(path: str) -> str:
    """Removes the levels, such as "language_model.", by which a model's text class and multimodal class differ."""
    return MODEL_LEVELS.sub("", path)


def named_for(model: Any, adapter: Adapter) -> Adapter:
    """Returns the adapter with keys that fit `model`, in case it was saved from another class of the same model."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    # Each module is listed under its class-neutral path and under its exact path. On a clash, the exact path wins.
    in_model = {class_neutral(path): path for path in paths} | {path: path for path in paths}
    zero_loras = zero_lora_prefixes(adapter)
    weights = {}
    targets = set()
    for key, weight in adapter.weights.items():
        # `suffix` is what follows the module's path, such as ".lora_A.weight".
        saved_path, suffix = MODULE_END.split(key.removeprefix(ADAPTER_PREFIX), maxsplit=1)
        new_path = in_model.get(saved_path) or in_model.get(class_neutral(saved_path))
        if not new_path:
            if key.startswith(zero_loras):  # a LoRA whose B is zero changes nothing, so it can be dropped
                continue
            new_path = saved_path  # so that loading refuses the weight for having no place
        weights[ADAPTER_PREFIX + new_path + suffix] = weight
        if ".lora_" in suffix:
            targets.add(new_path)
    is_none_renamed = weights.keys() <= adapter.weights.keys()
    if is_none_renamed:
        return adapter
    return Adapter(retargeted_config(adapter.config, targets), weights, adapter.source)


def zero_lora_prefixes(adapter: Adapter) -> tuple[str, ...]:
    """Returns the key prefixes of LoRAs whose B is still zero, such as a vision tower's after training on text."""
    zero_keys = [key for key, weight in adapter.weights.items() if "lora_B" in key and not weight.any()]
    return tuple(key.partition("lora_B")[0] for key in zero_keys)


def retargeted_config(original: peft.LoraConfig, targets: set[str]) -> peft.LoraConfig:
    """Copies the config, with the whole paths in `targets` as its target modules. Other names become class-neutral."""

    def neutral_pattern(pattern: dict[str, float]) -> dict[str, float]:
        # PEFT matches a key with the end of a module's path. A ^ would demand the levels that were just removed.
        return {class_neutral(key).lstrip("^"): value for key, value in pattern.items()}

    config = copy.deepcopy(original)
    parameters = [class_neutral(name) for name in config.target_parameters or []]
    saved_modules = [class_neutral(name) for name in config.modules_to_save or []]
    parameter_owners = tuple(name.rpartition(".")[0] for name in parameters)
    config.target_parameters = parameters or None
    config.modules_to_save = saved_modules or None
    # A LoRA on a parameter has its keys under the parameter's module. That module is not itself a target.
    config.target_modules = {path for path in targets if not path.endswith(parameter_owners)}
    # Whole paths need none of these filters.
    config.layers_to_transform = None
    config.layers_pattern = None
    config.exclude_modules = None
    config.rank_pattern = neutral_pattern(config.rank_pattern)
    config.alpha_pattern = neutral_pattern(config.alpha_pattern)
    return config


# ---- src/model/experts.py --------------------------------------------------------------------------------------------
# A mixture's experts in NF4: quantized as they load, and dequantized only for as long as they are needed.
#
# A stack is one projection's weights for all of a layer's experts, as a 3D parameter. bitsandbytes dequantizes a stack
# through a torch parametrization.

# A choice is one token's pick of one expert. With more choices than this share of the number of experts, dequantizing
# whole stacks moves fewer bytes.
ROUTED_SHARE = 0.5


def is_expert_stack(name: str) -> bool:
    return bool(re.search(r"\.experts\.\w+_proj$", name))


class ExpertQuantizer(Bnb4BitHfQuantizer):
    """Also quantizes the experts, one stack at a time. transformers itself skips stacks, as they are 3D."""

    def __init__(self, *inputs: Any, **options: Any) -> None:
        super().__init__(*inputs, **options)
        self.expert_states: dict[str, Any] = {}

    def takes_stack(self, name: str) -> bool:
        """Whether this weight is a stack of experts that has yet to be quantized."""
        return not self.pre_quantized and is_expert_stack(name)

    def param_needs_quantization(self, model: Any, name: str, **options: Any) -> bool:
        return self.takes_stack(name) or super().param_needs_quantization(model, name, **options)

    def get_quantize_ops(self) -> Any:
        """Returns transformers' operation that quantizes each weight as it loads, extended to stacks."""
        from bitsandbytes.functional import quantize_4bit

        operation = super().get_quantize_ops()
        convert_linear = operation.convert

        def convert(weights: dict[str, Any], model: Any, **options: Any) -> dict[str, Tensor]:
            """Quantizes one weight. A stack's scales wait in `expert_states` until all weights have loaded."""
            ((name, stack),) = weights.items()
            if not self.takes_stack(name):
                return convert_linear(weights, model=model, **options)
            if isinstance(stack, list):
                (stack,) = stack
            packed, self.expert_states[name] = quantize_4bit(stack, quant_type="nf4")
            # Without this mark, transformers would initialize the module after loading. Its NF4 layers have the mark.
            model.get_submodule(name.rpartition(".")[0])._is_hf_initialized = True
            return {name: nn.Parameter(packed, requires_grad=False)}

        operation.convert = convert
        return operation

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        from bitsandbytes.nn.parametrize import replace_parameter_4bit_prequantized

        owners = set()
        for name, state in self.expert_states.items():
            owner, _, attribute = name.rpartition(".")
            experts = model.get_submodule(owner)
            replace_parameter_4bit_prequantized(experts, attribute, state.as_dict(packed=True), state.absmax.device)
            owners.add(experts)
        for experts in owners:
            replace_forward(experts, wrapped_forward(experts, functools.partial(quantized_experts_forward, experts)))
        self.expert_states.clear()
        return super()._process_model_after_weight_loading(model, **options)


class QuantizedStack:
    """Stands for a stack, [experts, rows, columns]. Indexing dequantizes only the indexed experts' matrices."""

    def __init__(self, parametrization: Any) -> None:
        self.packed = parametrization.original
        self.state = parametrization[0].quant_state

    def __getitem__(self, experts: Tensor) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        count, *matrix = self.state.shape
        state = QuantState(
            absmax=self.state.absmax.view(count, -1)[experts].flatten(),
            shape=torch.Size([len(experts), *matrix]),
            blocksize=self.state.blocksize,
            quant_type=self.state.quant_type,
            dtype=self.state.dtype,
        )
        return dequantize_4bit(self.packed.data.view(count, -1)[experts].view(-1, 1), state)


class RoutedExperts:
    """Stands for the experts' module, with stacks that dequantize on demand."""

    def __init__(self, experts: Any) -> None:
        self.experts = experts

    def __getattr__(self, name: str) -> Any:
        if name in self.experts.parametrizations:
            return QuantizedStack(self.experts.parametrizations[name])
        return getattr(self.experts, name)


def can_pick_experts(experts: Any) -> bool:
    """Whether single experts can be dequantized.

    All of these must hold:
    - The module has `has_gate`, a sign of the layout that transformers' `batched_mm_experts_forward` reads.
    - No stack has a LoRA, which would be a second parametrization.
    - Each expert's matrix fills whole NF4 blocks, since a block's values share one scale.
    """
    stacks = list(experts.parametrizations.values())
    if not hasattr(experts, "has_gate") or any(len(stack) > 1 for stack in stacks):
        return False
    states = [stack[0].quant_state for stack in stacks]
    return all(math.prod(state.shape[1:]) % state.blocksize == 0 for state in states)


def quantized_experts_forward(experts: Any, forward: Forward, *inputs: Tensor, **options: object) -> Tensor:
    """Runs NF4 experts, dequantizing only the chosen experts where there are few choices.

    The usual inputs are the hidden states, each token's chosen experts, and the routing weights.
    """

    def with_whole_stacks(*inputs: Tensor) -> Tensor:
        with parametrize.cached():
            return forward(*inputs, **options)

    # PEFT adds a LoRA as a stack's second parametrization, and removes the LoRA after this call. A checkpoint's rerun
    # in the backward pass would therefore lack the LoRA.
    has_lora = any(len(stack) > 1 for stack in experts.parametrizations.values())
    if torch.is_grad_enabled() and not has_lora:  # the backward pass dequantizes again, so that no stack is kept
        return checkpoint(with_whole_stacks, *inputs, use_reentrant=False, preserve_rng_state=False)
    if len(inputs) == 3 and can_pick_experts(experts):
        _, chosen_experts, _ = inputs  # [tokens, experts per token]
        # `batched_mm_experts_forward` takes a matrix for each choice, even where tokens choose the same expert.
        if chosen_experts.numel() <= ROUTED_SHARE * experts.num_experts:
            return batched_mm_experts_forward(RoutedExperts(experts), *inputs)
    return with_whole_stacks(*inputs)


# ---- src/model/loading.py --------------------------------------------------------------------------------------------
# From a checkpoint to a frozen model, quantized or spread over devices.

# Formats that have no backward pass, unless in kernels from the Hub.
DEQUANTIZED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
LAYER_NUMBER = re.compile(r"\.\d+\.")  # in a weight's name
SHOWN_MISSING = 3
NF4_BYTES = 0.56  # per weight, with its share of the scales
UNQUANTIZED_SHARE = 0.6  # of a GPU's free memory, above which the weights leave too little room to work in
ONE_GPU_SHARE = 0.8  # of a GPU's free memory, above which the weights are spread over several GPUs


def model_class(config: Any) -> Any:
    """Returns the Auto class that loads the checkpoint's whole architecture, including any vision tower.

    Servers load the whole architecture, so the trained weights' names must match it.
    """
    is_text_only = config.get_text_config() is config
    is_causal = is_text_only or "CausalLM" in str(config.architectures)
    if is_causal or type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def empty_model(source: Source) -> Any:
    config = copy.deepcopy(source.whole_config)
    with torch.device("meta"), blame(str(source)):
        return model_class(config).from_config(config, trust_remote_code=source.trust_remote_code)


def text_body(model: Any) -> Any:
    """Returns the part that turns tokens into hidden states: no head, and no vision or audio tower."""
    embeddings = model.get_input_embeddings()
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    # `modules` lists a parent before its children, so this is the innermost part that holds the embeddings.
    return [part for part in parts if embeddings in part.modules()][-1]


def text_weights(model: Any) -> dict[str, nn.Parameter]:
    """Returns the weights of the text body and the head, by name. A tied weight is there under both names."""
    own = set(text_body(model).parameters())
    head = model.get_output_embeddings()
    if head is not None:
        own.update(head.parameters())
    return {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight in own}


def quantization_method(config: Any) -> str | None:
    """Returns the quantization in which the checkpoint is stored, or None."""
    if not config.quantization_config:
        return None
    # Old bitsandbytes checkpoints name no method.
    return config.quantization_config.get("quant_method", "bitsandbytes")


def weight_bytes(source: Source, dtype: str, quantize: str) -> float:
    """Estimates the memory that the loaded weights take. Embeddings are never quantized."""
    stored = quantization_method(source.config)
    # --quantize doesn't apply to a quantized checkpoint, which stays quantized unless its format is in DEQUANTIZED.
    is_quantized = (stored not in DEQUANTIZED) if stored else (quantize == "nf4")
    total = 0.0
    for name, weight in empty_model(source).named_parameters():
        if is_quantized and LAYER_NUMBER.search(name):
            total += weight.numel() * NF4_BYTES
        else:
            total += weight.numel() * getattr(torch, dtype).itemsize
    return total


def default_quantize(source: Source, options: ModelOptions, device: torch.device, taken: float = 0.0) -> str:
    """Returns "nf4" if the unquantized model would leave a GPU too little room to work in, or else "none".

    NF4 is a last resort, since it is slower and less exact. `taken` is the bytes that another model will use.
    """
    if not is_gpu(device) or options.shard or options.full_finetune:
        return "none"
    # The process with the least free memory decides, so that all processes load the same model.
    room = UNQUANTIZED_SHARE * min(gather([free_memory(device)])) - taken
    return "nf4" if weight_bytes(source, options.dtype, quantize="none") > room else "none"


def nf4_config(dtype: torch.dtype) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def placement(source: Source, options: ModelOptions, device: torch.device) -> dict[str, Any]:
    """Returns the `device_map` arguments for loading.

    If the model is too large for one GPU, a lone process spreads it over all visible GPUs, but never to the host.
    """
    may_spread = is_gpu(device) and process_count() == 1 and torch.cuda.device_count() > 1
    if may_spread:
        with contextlib.suppress(UserError):  # from `weight_bytes`, if the model can't be built as a language model
            if weight_bytes(source, options.dtype, options.quantize) > ONE_GPU_SHARE * free_memory(device):
                room = {index: free_memory(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
                return {"device_map": "balanced", "max_memory": room}
    return {"device_map": {"": device}}


def devices_of(model: Any) -> set[int | str]:
    """Returns the devices in the model's `hf_device_map`, or an empty set if it has no such map."""
    return set(getattr(model, "hf_device_map", {}).values())


def load_model(
    source: Source,
    options: ModelOptions,
    device: torch.device,
    kind: Any = None,
    *,
    may_lack: tuple[str, ...] = (),
    **extra: Any,
) -> Any:
    """Loads a model, frozen and in evaluation mode. Training leaves the mode alone, so dropout stays off.

    `kind` is a transformers Auto class, by default the checkpoint's. `extra` goes to `from_pretrained`.
    A weight that the files lack is an error, unless the weight's name contains one of `may_lack`.
    """
    dtype = getattr(torch, options.dtype)
    stored = quantization_method(source.config)
    if options.quantize == "nf4" or stored:
        import_bitsandbytes()  # before transformers does: a plain import asks the Hub for a kernel
    if stored in DEQUANTIZED:
        say(f"{source} is stored in {stored}, which can't be trained: holding it in {options.dtype}.")
        extra["quantization_config"] = getattr(transformers, DEQUANTIZED[stored])(dequantize=True)
    elif options.quantize == "nf4" and not stored:
        extra["quantization_config"] = nf4_config(dtype)
    kind = kind or model_class(source.whole_config)
    extra |= source.loading | placement(source, options, device)
    with blame(str(source)), nf4_quantizer_replaced(ExpertQuantizer):
        model, report = kind.from_pretrained(source.name, dtype=dtype, output_loading_info=True, **extra)
    is_offloaded = devices_of(model) & {"cpu", "disk"} and extra["device_map"] == "balanced"
    if is_offloaded:
        raise UserError(f"{source} doesn't fit on the GPUs. Use --quantize nf4, or take more or larger ones.")
    missing = sorted(name for name in report["missing_keys"] if not any(part in name for part in may_lack))
    if kind is transformers.AutoModelForImageTextToText:  # a tower may lack weights, since text never reaches it
        missing = sorted(text_weights(model).keys() & missing)
    if missing:
        raise UserError(
            f"{source}: its files lack {', '.join(missing[:SHOWN_MISSING])}, which would be random. "
            f"Pass a trained {type(model).__name__}."
        )
    keep_nf4_layout(model)
    return model.requires_grad_(False).eval()


# ---- src/model/adapters.py -------------------------------------------------------------------------------------------
# The LoRAs on one model: adding them, and switching between them.

# Modules that PEFT has put inside a layer, and a mixture's experts.
INNER_PART = re.compile(r"\.(lora_\w+|base_layer|experts|modules_to_save|original_module)(\.|$)")
ROUTER_NAME = re.compile(r"(mlp|moe|mixer|feed_forward)\.(gate|router)$|\d\.router")
SHOWN_MISFIT = 300  # characters


def takes_lora(model: Any, name: str, layer: nn.Module) -> bool:
    """Whether a layer is linear and can take a LoRA.

    Two kinds can't: a router that also picks the experts, and a layer whose weight a Mamba kernel reads directly.
    """
    owner, _, last = name.rpartition(".")
    is_mamba_output = last == "out_proj" and hasattr(model.get_submodule(owner), "D")  # D is Mamba's skip weight
    return isinstance(layer, nn.Linear | Conv1D) and not is_mamba_output and "Router" not in str(type(layer))


def new_lora_config(model: Any, options: ModelOptions, saved_whole: Sequence[str] = ()) -> peft.LoraConfig:
    """Builds a new LoRA's config. Targets are resolved here, so that a target without a match is an error.

    `saved_whole` are another adapter's `modules_to_save`, which get no LoRA.
    """
    body = set(text_body(model).modules())
    layers = {}  # the modules of the text model and its head, by name, each unwrapped from any LoRA
    for name, module in model.named_modules():
        is_body_or_head = module in body or module is model.get_output_embeddings()
        if is_body_or_head and not INNER_PART.search(name):
            layers[name] = getattr(module, "base_layer", module)
    routers = [name for name, layer in layers.items() if ROUTER_NAME.search(name) and hasattr(layer, "weight")]
    linear = [name for name, layer in layers.items() if takes_lora(model, name, layer)]
    without_head = [name for name in linear if model.get_submodule(name) in body]
    shorthands = {"all-linear": [name for name in without_head if name not in routers], "router": routers}

    targets: set[str] = set()
    for wanted in map(str.strip, options.lora_targets.split(",")):
        found = shorthands.get(wanted)
        if not found:
            found = [name for name in linear if f".{name}".endswith(f".{wanted}")]
        if not found:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UserError(f"--lora-targets: this model has no {wanted!r}. Its linear layers are {choices}.")
        targets.update(name for name in found if not name.endswith(tuple(saved_whole)))
    nonlinear_routers = targets.difference(linear)  # PEFT can't wrap these as layers, but can adapt their weights
    return peft.LoraConfig(
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        use_rslora=options.rslora,
        target_modules=sorted(targets.intersection(linear)),
        target_parameters=sorted(f"{name}.weight" for name in nonlinear_routers) or None,
    )


class Factor(NamedTuple):
    """One adapter's matrices in one layer. They change the layer's weight by `scale * lora_b @ lora_a`."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]
    scale: float


def is_plain_lora(layer: Any) -> bool:
    """Whether this is PEFT's LoRA on a linear or NF4 layer, with no LoRA bias and no variant such as DoRA."""
    is_linear = isinstance(layer, LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit")
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def factor_of(layer: Any, name: str) -> Factor:
    return Factor(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])


def active_factors(layer: Any) -> list[Factor]:
    if not isinstance(layer, LoraLayer):
        return []
    return [factor_of(layer, name) for name in layer.active_adapters if name in layer.lora_A]


def lora_forward(layer: Any, dropout: float, x: Tensor) -> Tensor:
    """PEFT's LoRA layer in fewer steps: the small matrices are cast, never the activations, and the sum is fused."""
    flat = x.reshape(-1, x.shape[-1])
    result = layer.base_layer(flat)
    for lora_a, lora_b, scale in active_factors(layer):
        is_training = lora_a.requires_grad and torch.is_grad_enabled()
        inputs = F.dropout(flat, dropout) if dropout and is_training else flat
        low_rank = F.linear(inputs, lora_a.to(x.dtype)) * scale
        # An NF4 layer's result comes from a custom autograd Function. A view from there can't change in place.
        add = result.addmm if result._is_view() else result.addmm_
        result = add(low_rank, lora_b.to(x.dtype).T)
    return result.view(*x.shape[:-1], -1)


def saved_module_forward(wrapper: nn.Module, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    """Runs a layer of `modules_to_save` under autocast: the layer trains in fp32, even in a half-precision model."""
    with torch.autocast(inputs[0].device.type, dtype, enabled=dtype != torch.float32):
        return type(wrapper).forward(wrapper, *inputs).to(dtype)


class Adapters:
    """The LoRAs on one model. Switching between them never changes which are trained, unlike PEFT's set_adapter."""

    def __init__(self, model: Any, dropout: float = 0.0) -> None:
        """`dropout` is on the inputs of the LoRAs that train, in passes that take a gradient."""
        self.model = model
        self.dropout = dropout
        self.peft: Any = None  # the PeftModel around `model`, once there is an adapter
        self.layers: list[nn.Module] = []  # that hold some adapter's weights
        self.trained: set[str] = set()
        self.active: tuple[str, ...] | None = ()  # None from `add` until `use`, while PEFT's choice holds

    def add(self, name: str, config: peft.LoraConfig, *, train: bool) -> None:
        """Adds a newly initialized adapter to the model. Call `use` afterwards to say which adapters are active."""
        config = copy.deepcopy(config)
        config.task_type = None  # the model is called directly, not through PEFT's class for a task
        config.inference_mode = False  # `train` decides what is frozen
        config.lora_dropout = 0.0  # `lora_forward` applies `self.dropout` instead
        with adding_an_adapter():
            if self.peft is None:
                self.peft = peft.PeftModel(self.model, config, name)
            else:
                self.peft.add_adapter(name, config)
        if train:
            self.trained.add(name)
        self.prepare_weights(name)
        self.prepare_layers()
        if train and self.dropout:
            self.check_dropout(name)
        self.model.eval()  # new modules start in training mode
        self.active = None

    def check_dropout(self, name: str) -> None:
        """Refuses an adapter that would miss its dropout, which only `lora_forward` applies."""
        with_lora = [layer for layer in self.layers if name in getattr(layer, "lora_A", ())]
        if not all(map(is_plain_lora, with_lora)):
            raise UserError("--lora-dropout can't be applied to DoRA, LoRA biases, routers or experts. Leave it out.")

    def prepare_weights(self, added: str) -> None:
        """Freezes all but the trained adapters' weights. Casts trained weights and all LoRA weights to fp32."""
        for path, parameter in self.model.named_parameters():
            parts = path.split(".")  # one part may be an adapter's name, as in q_proj.lora_A.policy.weight
            # Merging builds the base on the meta device. The `added` adapter needs real tensors to load its file into.
            if parameter.is_meta and added in parts:
                torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros_like(parameter, device="cpu")))
            is_trained = not self.trained.isdisjoint(parts)
            parameter.requires_grad_(is_trained)
            if parameter.requires_grad or ".lora_" in path:
                parameter.data = parameter.data.float()  # half precision rounds small updates away

    def prepare_layers(self) -> None:
        """Lists the layers that hold adapter weights, and gives each the forward function that suits it."""
        self.layers = [part for part in self.model.modules() if isinstance(part, LoraLayer | AuxiliaryTrainingWrapper)]
        for layer in self.layers:
            if isinstance(layer, AuxiliaryTrainingWrapper):
                replace_forward(layer, functools.partial(saved_module_forward, layer, self.model.config.dtype))
            elif is_plain_lora(layer):
                replace_forward(layer, functools.partial(lora_forward, layer, self.dropout))
            else:  # PEFT's forward is put back, since an earlier `add` may have set `lora_forward`
                replace_forward(layer, functools.partial(type(layer).forward, layer))

    def load(self, name: str, adapter: Adapter, *, train: bool) -> None:
        """Adds a saved adapter. Every weight in its file must find its place, and every place its weight."""
        adapter = named_for(self.model, adapter)  # renames the keys, if another model class has saved the adapter
        try:
            self.add(name, adapter.config, train=train)
            expected_keys = self.weights(name).keys()
            weights = {}
            for key, weight in adapter.weights.items():
                is_copy_of_base = key not in expected_keys and self.is_own_weight(key, weight)
                if not is_copy_of_base:
                    weights[key] = weight
            misfits = sorted(weights.keys() ^ expected_keys)
            if misfits:
                key = misfits[0]
                raise ValueError(f"no place for {key}" if key in weights else f"its file lacks {key}")
            peft.set_peft_model_state_dict(self.peft, weights, name)
        except (RuntimeError, ValueError) as error:
            detail = " ".join(str(error).split())[:SHOWN_MISFIT]
            raise UserError(f"{adapter.source} does not fit the base model ({detail}). Check --base.") from error

    def is_own_weight(self, key: str, weight: Tensor) -> bool:
        """Whether a saved weight equals the base's weight. PEFT saves the base's embeddings if they have a LoRA."""
        with contextlib.suppress(AttributeError):
            own = self.model.get_parameter(key.removeprefix(ADAPTER_PREFIX))
            return torch.equal(own.cpu(), weight.to(own.dtype))
        return False

    def use_frozen(self, name: str, adapter: Adapter | None) -> tuple[str, ...]:
        """Loads the adapter, if there is one, and makes it the only active one. Returns the active names."""
        names: tuple[str, ...] = ()
        if adapter:
            names = (name,)
            self.load(name, adapter, train=False)
        self.use(names)
        return names

    def use(self, names: tuple[str, ...]) -> None:
        """Activates these adapters alone. With checkpointing, they must still be active in the backward pass."""
        if names == self.active:
            return
        for layer in self.layers:
            if isinstance(layer, AuxiliaryTrainingWrapper):
                # This wraps a layer of `modules_to_save`, of which only some adapters have a copy.
                holders = [name for name in names if name in saved_copies(layer)]
                set_active_adapters(layer, holders or ["none"])  # an unknown name selects the base's layer
            else:
                set_active_adapters(layer, names)
        self.active = names

    def weights(self, name: str) -> dict[str, Tensor]:
        return peft.get_peft_model_state_dict(self.peft, adapter_name=name, save_embedding_layers=False)


# ---- src/model/attention.py ------------------------------------------------------------------------------------------
# Attention over given queries and keys, by the fastest way that a device and a layer allow.

AMPERE = (8, 0)  # the first GPUs with flash attention
FLASH_SIZE_MULTIPLE = 8  # of a head's size
FLASH_LARGEST_SIZE = 256
QUERY_BLOCK = 256  # tokens
MOST_KEPT_KEYS = 1024  # a block that sees more keys has its attention recomputed in the backward pass


class AttentionSpec(NamedTuple):
    """How a layer attends."""

    scale: float
    window: int | None = None
    cap: float | None = None  # a soft limit on the scores
    sinks: Tensor | None = None  # for each head, the score of attending to nothing

    @property
    def is_plain(self) -> bool:
        """Whether there is neither a cap nor sinks, so that the fused kernels apply."""
        return not self.cap and self.sinks is None


def has_flash_attention(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    fits = size == value.shape[-1] and size % FLASH_SIZE_MULTIPLE == 0 and size <= FLASH_LARGEST_SIZE
    return fits and query.dtype != torch.float32 and can_run_flash(query.device)


@functools.cache
def can_run_flash(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= AMPERE


def attend_segment(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Causal attention within one sequence, over [tokens, heads, size].

    There may be fewer queries than keys. The queries then have the last positions, and the earlier keys are the prefix.
    """
    count = len(query)
    prefix = len(key) - count
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    is_fused_kernel_slow = query.is_cpu and query.dtype == torch.bfloat16
    has_long_prefix = prefix > count
    exceeds_window = spec.window and prefix + count > spec.window
    if not spec.is_plain or is_fused_kernel_slow:
        output = blockwise_attention(query, key, value, spec)
    elif has_long_prefix or exceeds_window:
        output = attention(query, key, value, segment_mask(count, prefix, spec.window, key.dtype, key.device), spec)
    else:
        # Zero queries are added for the prefix, so that plain causal attention applies. With a short prefix, this
        # padding is cheaper than a mask, since a mask keeps the kernel from skipping blocks.
        output = attention(F.pad(query, (0, 0, prefix, 0)), key, value, mask=None, spec=spec)[:, :, prefix:]
    return output.squeeze(0).transpose(0, 1)


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Computes causal attention for one block of queries at a time, against the keys up to the block's end."""

    def attend(block: Tensor, end: int) -> Tensor:
        mask = segment_mask(block.shape[2], end - block.shape[2], spec.window, key.dtype, key.device)
        return explicit_attention(block, key[:, :, :end], value[:, :, :end], mask, spec, in_fp32=not spec.is_plain)

    if spec.is_plain:
        # Without a cap or sinks, the scores stay in bf16. Some models' keys share a large bias, which makes the scores
        # too large for bf16 to tell apart. Subtracting the first key removes the bias. All of a query's scores shift
        # alike, so the softmax stays the same.
        key = key - key[:, :, :1].detach()
    outputs = []
    end = key.shape[2] - query.shape[2]
    for block in query.split(QUERY_BLOCK, 2):
        end += block.shape[2]
        if end > MOST_KEPT_KEYS and torch.is_grad_enabled():
            outputs.append(checkpoint(attend, block, end, use_reentrant=False))
        else:
            outputs.append(attend(block, end))
    return torch.cat(outputs, 2)


def segment_mask(count: int, prefix: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the additive causal mask for `count` queries that follow `prefix` keys, [count, prefix + count].

    Every layer builds the mask anew, so this avoids the table of distances that `causal_mask` takes.
    """
    hidden = torch.full((count, prefix + count), -math.inf, dtype=dtype, device=device)
    if window:
        return hidden.triu(prefix + 1) + hidden.tril(prefix - window)
    return hidden.triu_(prefix + 1)


def additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(is_visible, 0.0, -math.inf).to(dtype)


def causal_mask(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """What to add to the attention scores, given how far each key lies before its query."""
    is_visible = distance >= 0
    if window:
        is_visible = is_visible & (distance < window)
    return additive_mask(is_visible, dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Computes attention over [batch, heads, tokens, size]. Without a mask it is causal.

    A soft cap and sinks need a mask.
    """
    if not spec.is_plain:
        assert mask is not None
        return explicit_attention(query, key, value, mask, spec)
    if not query.is_cpu:  # key heads are repeated, since only a GPU's slowest kernel takes grouped heads with a mask
        key, value = (repeat_kv(states, query.shape[1] // states.shape[1]) for states in (key, value))
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=grouped
    )


def masked_scores(query: Tensor, key: Tensor, mask: Tensor, spec: AttentionSpec, in_fp32: bool = True) -> Tensor:
    """Returns the scaled attention scores plus the mask, [batch, heads, queries, keys].

    By default the scores are in fp32, as in the fused kernels. Some models' scores are in the thousands, where half
    precision loses a difference of 1.
    """
    if in_fp32:
        query = query.float()
        key = key.float()
    with torch.autocast("cuda" if key.is_cuda else "cpu", enabled=False):
        # The query heads that share a key head are joined into one longer sequence.
        grouped = query.reshape(*key.shape[:2], -1, key.shape[3])  # [batch, key heads, joined queries, size]
        scores = (grouped @ key.mT).view(*query.shape[:3], -1)
    if spec.cap:
        return torch.tanh(scores * (spec.scale / spec.cap)) * spec.cap + mask
    return mask.add(scores, alpha=spec.scale)


def weighted_values(weights: Tensor, value: Tensor) -> Tensor:
    """Computes `weights @ value`, [batch, heads, queries, size], where several query heads may share a value head."""
    grouped = weights.to(value.dtype).reshape(*value.shape[:2], -1, value.shape[2])
    return (grouped @ value).view(*weights.shape[:3], -1)


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, spec: AttentionSpec, in_fp32: bool = True
) -> Tensor:
    """Computes attention as two matrix products and a softmax, without a fused kernel."""
    scores = masked_scores(query, key, mask, spec, in_fp32)
    if spec.sinks is None:
        return weighted_values(scores.softmax(-1), value)
    sinks = spec.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    return weighted_values(torch.cat([scores, sinks], -1).softmax(-1)[..., :-1], value)


def attention_with_log_sum(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, spec: AttentionSpec, *, may_fuse: bool
) -> tuple[Tensor, Tensor]:
    """Returns the attention's output, and the log-sum-exp of each query's scores. Sinks are ignored.

    With the log-sum-exp, results over different keys can be merged. `may_fuse` allows the fused kernels behind
    `scaled_dot_product_attention`, where those kernels suit the layer.
    """
    size = key.shape[3]
    if may_fuse and not spec.cap and size == value.shape[3] and size % FLASH_SIZE_MULTIPLE == 0:
        return masked_attention(query, key, value, mask, spec.scale)
    scores = masked_scores(query, key, mask, spec)
    return weighted_values(scores.softmax(-1), value), scores.logsumexp(-1)


# ---- src/model/checks.py ---------------------------------------------------------------------------------------------
# Every faster path is compared with the model's own forward at the start, and stays off if it fails or differs.
#
# The probe is a few short examples cut from PROBE_TEXT, on which those comparisons run.

# On random tokens a model is so unsure that rounding alone changes its results as much as a faulty path would.
PROBE_TEXT = (
    "The old lighthouse stands on a rock at the end of the bay. Every evening its keeper climbed the stairs, lit the "
    "lamp and wrote the weather into a book. To make bread, mix flour, water, salt and yeast, and let the dough rise "
    "for two hours. Then bake it in a hot oven until the crust is brown. A train leaves the station at nine and "
    "travels sixty miles in an hour, so by noon it has gone one hundred and eighty miles."
)
PROBE_TOKENS = 72
NOISE_FACTOR = 3  # a gap of more than this many times the rounding noise is a real difference
LEAST_TOLERANCE = 1e-3  # in fp32, a sum in another order differs by more than the noise
TF32_EPSILON = 2.0**-10
KERNEL_TOLERANCE = 0.03  # of a result's norm, for one kernel on random inputs
SHOWN_REASON = 200  # characters


class Mismatch(Exception):
    """A faster path gives other results."""


def failure_of(check: Callable[[], None]) -> str | None:
    """Runs a check, and returns why it failed, or None.

    An out-of-memory error is raised again, since it doesn't show that the faster path is wrong.
    """
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Mismatch as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)[:SHOWN_REASON]}"
    return None


def passes_check(name: str, check: Callable[[], None]) -> bool:
    """Runs a check, and returns whether it passed. On a failure, tells the user that the run goes without `name`."""
    failure = failure_of(check)
    if failure:
        say(f"Going on without {name}: {failure}")
    return not failure


def probe_tokens(tokenizer: Any) -> Tokens:
    return np.array(tokenizer(PROBE_TEXT, add_special_tokens=False)["input_ids"], np.int32)


def probe_examples(text: Tokens) -> list[Example]:
    """Cuts the probe from PROBE_TEXT's tokens: two prompts with two answers each.

    The first answer continues its prompt, and the second is later text. The second is one token shorter, so that the
    probe also exercises a path's padding.
    """
    halves = np.split(np.resize(text, PROBE_TOKENS), 2)
    thirds = (np.split(half, 3) for half in halves)
    return [Example(prompt, (continuation, later[1:])) for prompt, continuation, later in thirds]


class Yardstick:
    """A model's own results on the probe, and how much rounding alone changes those results."""

    def __init__(self, own_results: Callable[[], Tensor], embeddings: nn.Module, dtype: torch.dtype) -> None:
        """`own_results` runs the probe through the model's own forward. `embeddings` is that model's input layer."""
        self.expected = own_results()
        uses_tf32 = dtype == torch.float32 and is_gpu(self.expected.device)
        epsilon = TF32_EPSILON if uses_tf32 else torch.finfo(dtype).eps

        def change_last_bits(_: nn.Module, __: object, states: Tensor) -> Tensor:
            """Perturbs the embeddings by about one rounding error, which changes every later rounding too."""
            return states * (1 + epsilon * random_states(states.shape, torch.float32, states.device)).to(states.dtype)

        with embeddings.register_forward_hook(change_last_bits):
            self.noise = mean_gap(own_results(), self.expected)

    def check(self, results: Tensor) -> None:
        self.check_gap(mean_gap(results, self.expected))

    def check_gap(self, gap: float) -> None:
        """Raises Mismatch if the gap is larger than rounding explains, or is NaN."""
        is_close = gap <= NOISE_FACTOR * self.noise + LEAST_TOLERANCE
        if not is_close:
            raise Mismatch(f"its results differ by {gap:.2g} a token, where rounding explains {self.noise:.2g}.")


def mean_gap(first: Tensor, second: Tensor) -> float:
    return (first.float() - second.float()).abs().mean().item()


def random_states(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


@torch.enable_grad()
def check_with_gradients(fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
    """Raises Mismatch if `fast` and `plain` differ on these inputs, in their outputs or in their gradients."""

    def output_and_gradients(compute: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [part.detach().requires_grad_() for part in inputs]
        output = compute(*leaves)
        weights = random_states(output.shape, output.dtype, output.device)
        return [output, *torch.autograd.grad(output, leaves, weights)]

    for actual, expected in zip(output_and_gradients(fast), output_and_gradients(plain), strict=True):
        gap = (actual.float() - expected.float()).norm().item()
        size = expected.float().norm().item()
        if math.isnan(gap) or gap > KERNEL_TOLERANCE * size:
            raise Mismatch(f"its results or gradients are off by {gap:.2g} in {size:.2g}.")


# ---- src/model/delta_rule.py -----------------------------------------------------------------------------------------
# The gated delta rule of Qwen3.5's linear attention (Yang et al., arXiv 2412.06464), over a packed row.
#
# A packed row holds several sequences side by side. A beginning that sequences share is stored only once. A place is a
# token's index in the row.

CHUNK = 64  # tokens
UNIT_EPSILON = 1e-6  # as in transformers and flash-linear-attention


class DeltaInputs(NamedTuple):
    query: Tensor  # [tokens, key heads, key size]
    key: Tensor
    value: Tensor  # [tokens, value heads, value size]
    decay: Tensor  # [tokens, value heads], in logarithms
    beta: Tensor  # [tokens, value heads]


class Stretch(NamedTuple):
    """A range of places in a row. A sequence holds either all of the range, in order, or none of it."""

    start: int
    end: int
    parent: int  # the preceding stretch, by its index in the level above


class Levels:
    """A row's stretches, in a level for each depth. A stretch starts from the state in which its parent ended."""

    def __init__(self, levels: list[list[Stretch]], last_places: Sequence[int], device: torch.device) -> None:
        """`last_places` has the place of each sequence's last token."""
        self.levels = levels
        self.device = device
        self.stretches = list(itertools.chain(*levels))
        self.counts = [len(level) for level in levels]
        # For each level, its stretches' parents. None if the parents are the whole level above, in the same order.
        self.parents: list[Tensor | None] = [None]
        for above, level in itertools.pairwise(levels):
            parents = [stretch.parent for stretch in level]
            is_straight = parents == list(range(len(above)))
            self.parents.append(None if is_straight else to_device([np.array(parents)], device))

        ending_at: dict[int, tuple[int, int]] = {}
        for depth, level in enumerate(levels):
            ending_at |= {stretch.end - 1: (depth, index) for index, stretch in enumerate(level)}
        self.last_stretches = [ending_at[place] for place in last_places]  # (depth, index) for each sequence

    def starting_states(self, depth: int, above: Tensor) -> Tensor:
        """Returns the state from which each stretch at this depth starts, given the last states of the level above."""
        parents = self.parents[depth]
        return above if parents is None else above.index_select(0, parents.to(above.device))

    def last_states(self, by_level: Sequence[Tensor]) -> list[Tensor]:
        """Picks each sequence's final state from the states in which each level's stretches ended."""
        return [by_level[depth][index] for depth, index in self.last_stretches]


class ChunkLayout(NamedTuple):
    levels: Levels
    places: Tensor  # [chunks x CHUNK]: in the row. A short chunk is filled up with its last token
    is_token: Tensor  # [chunks, 1, CHUNK, 1]
    order: Tensor  # [tokens]: where each of the row's tokens lies in `places`


class SequenceTree:
    """Sequences that share their beginnings form a tree, along which a recurrent state flows."""

    def __init__(self, places: Sequence[np.ndarray], device: torch.device) -> None:
        """`places` has an array for each sequence: where its tokens lie in the row."""
        self.device = device
        self.last_places = [int(own[-1]) for own in places]
        self.previous = np.full(max(self.last_places) + 1, -1)  # for each place, the preceding token's place, or -1
        for own in places:
            self.previous[own[1:]] = own[:-1]

    def levels(self, longest: int) -> Levels:
        """Cuts the row into stretches of at most `longest` tokens, and groups them by their depth in the tree."""
        # A branch starts at a place whose `previous` is not its left neighbour in the row. The row is cut before each
        # branch's start, after that start's `previous`, and after each sequence's end.
        left_neighbours = np.arange(len(self.previous)) - 1
        branch_starts = np.flatnonzero(self.previous != left_neighbours)
        cuts = {0, *branch_starts.tolist(), *(self.previous[branch_starts] + 1).tolist()}
        cuts.update(place + 1 for place in self.last_places)

        levels: list[list[Stretch]] = []
        # By a stretch's last place: its depth, and its index in that level. `previous` is -1 at a sequence's first
        # token, so the entry for -1 puts a stretch that begins there at depth 0.
        ending_at = {-1: (-1, 0)}
        for cut, next_cut in itertools.pairwise(sorted(cuts)):
            for start in range(cut, next_cut, longest):
                parent_depth, parent = ending_at[int(self.previous[start])]
                depth = parent_depth + 1
                if depth == len(levels):
                    levels.append([])
                stretch = Stretch(start, min(start + longest, next_cut), parent)
                ending_at[stretch.end - 1] = (depth, len(levels[depth]))
                levels[depth].append(stretch)
        return Levels(levels, self.last_places, self.device)

    @functools.cached_property
    def chunks(self) -> ChunkLayout:
        """The row cut into chunks of CHUNK places, in the order of their levels."""
        levels = self.levels(CHUNK)
        starts = np.array([[stretch.start] for stretch in levels.stretches])
        ends = np.array([[stretch.end] for stretch in levels.stretches])
        places = starts + np.arange(CHUNK)  # [chunks, CHUNK]
        is_token = places < ends
        token_slots = np.flatnonzero(is_token)  # the indices in the flattened `places` that are not filler
        order = token_slots[places[is_token].argsort()]
        return ChunkLayout(
            levels=levels,
            places=to_device([np.minimum(places, ends - 1).flatten()], self.device),
            is_token=to_device([is_token], self.device)[:, None, :, None],
            order=to_device([order], self.device),
        )

    @functools.cached_property
    def branches(self) -> tuple[Levels, Tensor, list[Tensor]]:
        """The row as flash-linear-attention takes it, in stretches of any length.

        Returns the levels, the row's places ordered level by level, and each level's `cu_seqlens`.
        """
        levels = self.levels(sys.maxsize)
        places = to_device([np.arange(stretch.start, stretch.end) for stretch in levels.stretches], self.device)
        lengths = ([stretch.end - stretch.start for stretch in level] for level in levels.levels)
        return levels, places, [to_device([np.cumsum([0, *own])], self.device) for own in lengths]


def unit_length(vectors: Tensor, scale: float = 1.0) -> Tensor:
    """Scales each vector along the last dimension to an L2 norm of `scale`."""
    size = vectors.shape[-1]
    # rms_norm takes the mean of the squares where L2 takes their sum, so `size` corrects the epsilon and the result.
    return F.rms_norm(vectors, (size,), eps=UNIT_EPSILON / size) * (scale * size**-0.5)


def delta_rule_in_chunks(
    inputs: DeltaInputs, tree: SequenceTree, *, keep_states: bool, start: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Returns the outputs, [tokens, value heads, size], and with `keep_states` each sequence's last state.

    The states begin at `start`, or else at zero. Only the state is computed in a loop over chunks. transformers'
    version does all its work in such a loop, on slices whose backward pass takes time quadratic in the length.
    """
    levels, *indices = tree.chunks
    places, is_token, order = (index.to(inputs.value.device) for index in indices)
    heads = inputs.value.shape[1]

    def in_chunks(vectors: Tensor) -> Tensor:
        """Turns [tokens, heads, size] into [chunks, heads, CHUNK, size], in float32."""
        chunks = vectors.index_select(0, places).unflatten(0, (-1, CHUNK)).transpose(1, 2)
        # `to` casts and reorders in one copy, but ignores `memory_format` if `chunks` is float32 already.
        return chunks.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

    def for_value_heads(chunks: Tensor) -> Tensor:
        """Repeats each key head for the value heads that share it."""
        return chunks[:, :, None].expand(-1, -1, heads // chunks.shape[1], -1, -1).flatten(1, 2)

    with torch.autocast(inputs.value.device.type, enabled=False):
        key = unit_length(in_chunks(inputs.key))
        query = unit_length(in_chunks(inputs.query), scale=key.shape[3] ** -0.5)
        value = in_chunks(inputs.value)
        # Filler neither writes to the state nor decays it.
        beta = in_chunks(inputs.beta[..., None]) * is_token
        decay = (in_chunks(inputs.decay[..., None]) * is_token).cumsum(2)  # from the chunk's start

        # Within each chunk, [chunks, heads, CHUNK, CHUNK].
        causal = segment_mask(CHUNK, prefix=0, window=None, dtype=decay.dtype, device=decay.device)  # 0 or -inf
        between = (decay - decay.mT + causal).exp()  # the share of a token's write that is left at a later token
        overlaps = for_value_heads(key @ key.mT) * between * beta
        scores = for_value_heads(query @ key.mT) * between
        # A token's update to the state depends on the chunk's earlier updates, through `overlaps` below the diagonal.
        # `solved` is the inverse of (identity + that triangle), and gives all of a chunk's updates at once.
        identity = torch.eye(CHUNK, device=decay.device)
        solved = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)

        key = for_value_heads(key)
        last_decay = decay[:, :, -1:]
        # A chunk that begins in `state` has the updates `writes - reads @ state`.
        writes = (solved * beta.mT) @ value
        reads = (solved * (beta * decay.exp()).mT) @ key
        keys_at_end = (key * (last_decay - decay).exp()).mT  # each decayed from its token to the chunk's end

        # From chunk to chunk. A state is [chunks of a level, heads, key size, value size].
        state = value.new_zeros(levels.counts[0], heads, key.shape[3], value.shape[3]) if start is None else start
        first_states, last_states, updates = [], [], []
        by_level = (part.split(levels.counts) for part in (writes, reads, keys_at_end, last_decay.exp()))
        for depth, (write, read, keys, kept_share) in enumerate(zip(*by_level, strict=True)):
            state = levels.starting_states(depth, state)
            first_states.append(state)
            updates.append(add_product(write, read, state, sign=-1))
            state = add_product(state * kept_share, keys, updates[-1], sign=1)
            last_states.append(state)

        # A token's query reads the chunk's first state, and the chunk's updates up to and including that token.
        from_states = (for_value_heads(query) * decay.exp()) @ torch.cat(first_states)
        outputs = add_product(from_states, scores, torch.cat(updates), sign=1)
    outputs = outputs.transpose(1, 2).to(inputs.value.dtype, memory_format=torch.contiguous_format)
    return outputs.flatten(0, 1).index_select(0, order), levels.last_states(last_states) if keep_states else []


def add_product(total: Tensor, left: Tensor, right: Tensor, sign: int) -> Tensor:
    """`total + sign * left @ right` in one operator."""
    return torch.baddbmm(total.flatten(0, 1), left.flatten(0, 1), right.flatten(0, 1), alpha=sign).view(total.shape)


def delta_rule_by_fla(inputs: DeltaInputs, tree: SequenceTree, *, keep_states: bool) -> tuple[Tensor, list[Tensor]]:
    """Computes what `delta_rule_in_chunks` does, with one call of flash-linear-attention for each level."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    levels, places, cu_seqlens = tree.branches
    places = places.to(inputs.value.device)
    level_tokens = [sum(stretch.end - stretch.start for stretch in level) for level in levels.levels]
    by_level = (part.index_select(0, places)[None].split(level_tokens, 1) for part in inputs)
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    for depth, (query, key, value, decay, beta) in enumerate(zip(*by_level, strict=True)):
        output, state = chunk_gated_delta_rule(
            query,
            key,
            value,
            g=decay,
            beta=beta,
            initial_state=levels.starting_states(depth, states[-1]) if depth else None,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=cu_seqlens[depth].to(places.device),
        )
        outputs.append(output[0])
        states.append(state)
    return torch.cat(outputs).index_select(0, places.argsort()), levels.last_states(states) if keep_states else []


def delta_rule_step(inputs: DeltaInputs, state: Tensor) -> Tensor:
    """Advances each sequence by one token, and returns the outputs, [sequences, value heads, value size].

    `state`, [sequences, value heads, key size, value size], is changed in place.
    """
    copies = inputs.value.shape[1] // inputs.key.shape[1]
    with torch.autocast(state.device.type, enabled=False):
        key = unit_length(inputs.key.float()).repeat_interleave(copies, 1)[:, :, None]
        query = unit_length(inputs.query.float(), scale=key.shape[3] ** -0.5).repeat_interleave(copies, 1)[:, :, None]
        state.mul_(inputs.decay.float().exp()[..., None, None])
        update = (inputs.value[:, :, None] - key @ state) * inputs.beta[..., None, None]
        state.addcmul_(key.mT, update)
        return (query @ state)[:, :, 0].to(inputs.value.dtype)


# ---- src/model/row.py ------------------------------------------------------------------------------------------------
# Sequences side by side in one row, and the parts of a layer that must keep the sequences apart.

NOTHING = -1  # the place of what comes before a sequence's first token


class Kernels(NamedTuple):
    """Which of a GPU's fused kernels may be used."""

    flash: bool = False
    fla: bool = False  # flash-linear-attention


class Heads(NamedTuple):
    number: int
    size: int


class AttentionLayer(NamedTuple):
    spec: AttentionSpec
    query: Heads
    key: Heads
    value: Heads


class DeltaLayer(NamedTuple):
    key: Heads
    value: Heads


def heads_of(states: Tensor) -> Heads:
    return Heads(*states.shape[-2:])


def shared_tokens(first: np.ndarray, second: np.ndarray) -> int:
    """Returns the length of the two sequences' common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Segmentation:
    """A row's tokens, cut into one segment for each sequence.

    A segment is the end of a sequence: the tokens that are neither in a cache nor shared with an earlier sequence.
    """

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], device: torch.device, kernels: Kernels
    ) -> None:
        self.query_lengths = query_lengths  # of the segments
        self.key_lengths = key_lengths  # of the whole sequences
        self.device = device
        self.kernels = kernels

    @functools.cached_property
    def for_flash(self) -> Segments:
        query_starts = to_device([np.cumsum([0, *self.query_lengths])], self.device).int()
        key_starts = to_device([np.cumsum([0, *self.key_lengths])], self.device).int()
        return Segments(query_starts, key_starts, max(self.query_lengths), max(self.key_lengths))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Over [tokens, heads, size]. The keys and values cover the whole sequences, one after another."""
        if self.kernels.flash and spec.is_plain and has_flash_attention(query, value):
            output, _ = flash_attention(query, key, value, self.for_flash, spec.scale, window=spec.window)
            return output
        parts = (query.split(self.query_lengths), key.split(self.key_lengths), value.split(self.key_lengths))
        return torch.cat([attend_segment(*segment, spec) for segment in zip(*parts, strict=True)])

    def convolve(self, convolution: nn.Conv1d, with_run_ups: Tensor) -> Tensor:
        """Computes a causal convolution over [tokens, channels], and returns the outputs of the segments' tokens.

        In the input, each segment comes after its run-up: the sequence's (kernel size - 1) inputs before the segment.
        """
        run_up = convolution.kernel_size[0] - 1
        outputs = depthwise_convolution(convolution, with_run_ups[None])[0]
        segment_of_token = np.repeat(np.arange(len(self.query_lengths)), self.query_lengths)
        # Without padding, the first run-up gives no outputs. Each later run-up gives `run_up` outputs to skip.
        wanted = np.arange(len(segment_of_token)) + run_up * segment_of_token
        return outputs.index_select(0, to_device([wanted], outputs.device))


class Row:
    """Sequences, each a prompt with one answer. A prefix shared with the previous sequence is not stored again.

        sequences   a b c d     a b c e     a f g
        row         a b c d           e       f g
        places      0 1 2 3     0 1 2 4     0 5 6

    So a pair's prompt is stored once, and so is a system prompt. An answer's last token predicts nothing and is left
    out. In attention, a sequence's new tokens are the queries, and all its tokens are the keys.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device, kernels: Kernels | None = None) -> None:
        self.device = device
        self.kernels = kernels or Kernels()
        self.seen: list[AttentionLayer | DeltaLayer] = []  # the layers that have run
        self.places: list[np.ndarray] = []  # for each sequence, where its tokens lie in the row
        self.segments: list[np.ndarray] = []  # the `places` of only those sequences that add tokens
        self.query_lengths: list[int] = []  # how many tokens each of those sequences adds

        ids, positions, predictors = [], [], []
        previous = places = np.zeros(0, np.int64)
        length = 0
        for prompt, answer in sequences_of(examples):
            sequence = np.concatenate([prompt, answer[:-1]])
            shared = shared_tokens(sequence, previous)
            added = len(sequence) - shared
            places = np.concatenate([places[:shared], np.arange(length, length + added)])
            self.places.append(places)
            predictors.append(places[len(prompt) - 1 :])
            if added:
                ids.append(sequence[shared:])
                positions.append(np.arange(shared, len(sequence)))
                self.segments.append(places)
                self.query_lengths.append(added)
            previous = sequence
            length += added

        self.key_lengths = [len(segment) for segment in self.segments]
        self.segmentation = Segmentation(self.query_lengths, self.key_lengths, device, self.kernels)
        self.ids = self.put(*ids)[None]
        self.positions = self.put(*positions)[None]
        self.keys = self.put(*self.segments)  # the places of each segment's keys
        self.predictors = self.put(*predictors)  # for each answer token, the place whose state predicts that token
        self.distinct_predictors = self.put(np.unique(np.concatenate(predictors)))

    def put(self, *arrays: np.ndarray) -> Tensor:
        """Concatenates the arrays into one tensor on the row's device."""
        return to_device(arrays, self.device)

    @functools.cached_property
    def tree(self) -> SequenceTree:
        return SequenceTree(self.places, self.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """In: [1, heads, tokens, size]. Out: [tokens, heads, size]."""
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        self.seen.append(AttentionLayer(spec, heads_of(query), heads_of(key), heads_of(value)))
        shares_prefixes = self.key_lengths != self.query_lengths
        if shares_prefixes:  # each sequence gets its own copy of the shared keys and values
            places = self.keys.to(key.device)
            key = key.index_select(0, places)
            value = value.index_select(0, places)
        return self.segmentation.attend(query, key, value, spec)

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """A causal convolution over [tokens, channels]. Each sequence's new tokens follow their run-up."""
        run_up = convolution.kernel_size[0] - 1
        widths = [run_up + added for added in self.query_lengths]
        with_run_ups = gather_or_zeros(inputs, self.put(*map(last_places, self.segments, widths)))
        return self.segmentation.convolve(convolution, with_run_ups)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        return self.delta_rule_and_states(inputs, keep_states=False)[0]

    def delta_rule_and_states(self, inputs: DeltaInputs, *, keep_states: bool) -> tuple[Tensor, list[Tensor]]:
        """Runs linear attention. Returns the outputs and, with `keep_states`, each sequence's last state."""
        self.seen.append(DeltaLayer(heads_of(inputs.key), heads_of(inputs.value)))
        rule = delta_rule_by_fla if self.kernels.fla else delta_rule_in_chunks
        return rule(inputs, self.tree, keep_states=keep_states)


def last_places(places: np.ndarray, count: int) -> np.ndarray:
    """Returns the last `count` places, padded on the left with NOTHING if there are fewer."""
    return np.concatenate([np.full(count, NOTHING), places])[-count:]


def gather_or_zeros(states: Tensor, places: Tensor) -> Tensor:
    """Returns the rows of `states` at these places, and a row of zeros where a place is NOTHING."""
    zeros_then_states = F.pad(states, (0, 0, 1, 0))
    return zeros_then_states.index_select(0, places.to(states.device) - NOTHING)  # NOTHING becomes row 0


def depthwise_convolution(convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
    """Over [batch, tokens, channels], without padding."""
    channels_first = inputs.mT.to(convolution.weight.dtype)
    outputs = F.conv1d(channels_first, convolution.weight, convolution.bias, groups=inputs.shape[2])
    return outputs.mT.to(inputs.dtype)


# ---- src/model/kernels.py --------------------------------------------------------------------------------------------
# A GPU's fused kernels, and their checks.
#
# The probe is a few short examples. A `Row` packs the examples side by side, and computes attention and the delta rule
# over them. A row that is given no `Kernels` uses plain PyTorch.

SHORT_WINDOW = 4  # tokens, few enough that the window hides some of the probe's keys
NORM_TOLERANCE = 1e-5  # in fp32


def check_flash(
    layers: Sequence[AttentionLayer], probe: list[Example], dtype: torch.dtype, device: torch.device
) -> None:
    """Compares flash attention with the plain path, on each kind of attention layer that the model has."""
    fast, plain = Row(probe, device, Kernels(flash=True)), Row(probe, device)
    tokens = plain.ids.shape[1]
    kinds = {(layer.spec.window, layer.query, layer.key, layer.value) for layer in layers if layer.spec.is_plain}
    for window, query, key, value in kinds:
        shapes = [(1, heads.number, tokens, heads.size) for heads in (query, key, value)]
        inputs = [random_states(shape, dtype, device, seed) for seed, shape in enumerate(shapes)]
        spec = AttentionSpec(scale=query.size**-0.5, window=SHORT_WINDOW if window else None)
        check_with_gradients(
            functools.partial(fast.attend, spec=spec), functools.partial(plain.attend, spec=spec), inputs
        )


def check_fla(layer: DeltaLayer, probe: list[Example], dtype: torch.dtype, device: torch.device) -> None:
    """Compares flash-linear-attention with our own delta rule.

    The library's backward pass fails, or is wrong, with some versions of Triton.
    """
    fast, plain = Row(probe, device, Kernels(fla=True)), Row(probe, device)
    tokens = plain.ids.shape[1]
    # `layer.key` and `layer.value` are (heads, size). The query is shaped like the key.
    one_per_head = (layer.value.number,)
    shapes = [layer.key, layer.key, layer.value, one_per_head, one_per_head]
    query, key, value, decay, beta = (
        random_states((tokens, *shape), dtype, device, seed) for seed, shape in enumerate(shapes)
    )
    check_with_gradients(
        lambda *inputs: fast.delta_rule(DeltaInputs(*inputs)),
        lambda *inputs: plain.delta_rule(DeltaInputs(*inputs)),
        [query, key, value, F.logsigmoid(decay.float()), beta.sigmoid()],
    )


def epsilon_of(norm: Any) -> float:
    return getattr(norm, "variance_epsilon", None) or norm.eps


def plain_norm(norm: Any, x: Tensor) -> Tensor:
    """RMSNorm in one kernel, which keeps no fp32 copy for the backward pass."""
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), epsilon_of(norm))


def offset_norm(norm: Any, x: Tensor) -> Tensor:
    """RMSNorm that multiplies by 1 + weight. The sum 1 + weight is never formed: half precision would round it."""
    normed = F.rms_norm(x, x.shape[-1:], eps=epsilon_of(norm))
    return torch.addcmul(normed, normed, norm.weight.to(x.dtype))


def gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    return plain_norm(norm, x) * F.silu(gate)


def fused_form(norm: Any, dtype: torch.dtype) -> Forward | None:
    """Returns whichever of `plain_norm`, `offset_norm` and `gated_norm` gives this norm's results, or None.

    Each form is compared with an fp32 copy of the norm that has random weights. The matching form is then checked on
    inputs in `dtype`. Raises Mismatch if that check finds other outputs or gradients.
    """
    twin = copy.deepcopy(norm).float()
    shape = (3, len(norm.weight))
    twin.weight.copy_(random_states(shape[1:], torch.float32, norm.weight.device))
    # With a mean of 1, a norm that also subtracts the mean gives clearly other results.
    x, gate = (random_states(shape, torch.float32, norm.weight.device, seed) + 1 for seed in (1, 2))
    inputs = [x]
    forms: list[Forward] = [plain_norm, offset_norm]
    takes_gate = len(inspect.signature(twin.forward).parameters) > 1  # an optional gate counts too
    if takes_gate:
        inputs = [x, gate]
        forms = [gated_norm]
    for form in forms:
        try:
            is_same = torch.allclose(form(twin, *inputs), twin(*inputs), atol=NORM_TOLERANCE)
        except (AttributeError, TypeError, ValueError):  # the norm takes other inputs, or has no epsilon
            continue
        if is_same:
            check_with_gradients(functools.partial(form, twin), twin, [part.to(dtype) for part in inputs])
            return form
    return None


def is_rms_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None) if "RMSNorm" in type(module).__name__ else None
    return isinstance(weight, Tensor) and weight.ndim == 1


@torch.no_grad()
def fuse_norms(model: nn.Module, dtype: torch.dtype) -> None:
    """Replaces the forward of each RMSNorm for which `fused_form` finds an equivalent."""
    norms = list(filter(is_rms_norm, model.modules()))
    one_of_each_kind = {type(norm): norm for norm in norms}
    forms = {kind: fused_form(norm, dtype) for kind, norm in one_of_each_kind.items()}
    for norm in norms:
        form = forms[type(norm)]
        if form:
            replace_forward(norm, functools.partial(form, norm))


# ---- src/model/head.py -----------------------------------------------------------------------------------------------
# From hidden states to log-probabilities, without ever holding all tokens' logits.

Logits = Callable[[Tensor], Tensor]  # from [tokens, width] to [tokens, vocabulary]
Chunkwise = Callable[..., Tensor]  # takes the hidden states first. Each input and the output have a row per token

CPU_CHUNK_LOGITS = 2**23  # few enough to stay in the processor's cache
GPU_CHUNK_LOGITS = 2**26
CHUNK_MULTIPLE = 32  # tokens, a size that suits matrix kernels
SMALLEST_CHUNK = 64


def picked_log_probs(logits_of: Logits, hidden: Tensor, targets: Tensor) -> Tensor:
    log_probs = F.log_softmax(logits_of(hidden), -1, dtype=torch.float32)
    return log_probs.gather(1, targets[:, None]).squeeze(1)


def picked_log_probs_with_gradient(logits_of: Logits, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns the targets' log-probabilities under a frozen head, and keeps no logits for the backward pass.

    The gradient with respect to the hidden states is computed now, while the logits are at hand.
    """
    detached = hidden.detach().requires_grad_()
    logits = logits_of(detached)
    all_log_probs = F.log_softmax(logits.detach(), -1, dtype=torch.float32)
    log_probs = all_log_probs.gather(1, targets[:, None])
    # The gradient of -log p with respect to the logits is the probabilities, with p - 1 at the target.
    logits_gradient = all_log_probs.exp_().scatter_(1, targets[:, None], log_probs.expm1())
    (hidden_gradient,) = torch.autograd.grad(logits, detached, logits_gradient.to(logits.dtype))

    # Subtracting zeros leaves the log-probabilities unchanged, but makes their gradient `-hidden_gradient`.
    zeros_with_gradient = hidden - hidden.detach()
    return log_probs.squeeze(1) - (zeros_with_gradient.float() * hidden_gradient).sum(-1)


def chunk_tokens(hidden: Tensor, vocabulary: int) -> int:
    """Returns the number of tokens whose logits are computed at a time."""
    tokens = (CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // vocabulary
    return max(tokens - tokens % CHUNK_MULTIPLE, SMALLEST_CHUNK)


def in_chunks(
    plain: Chunkwise, with_gradient: Chunkwise, hidden: Tensor, *others: Tensor, vocabulary: int, trains: bool
) -> Tensor:
    """Computes `plain` for a chunk of tokens at a time, and keeps no chunk's logits for the backward pass.

    If the head `trains`, the backward pass recomputes the logits. For a frozen head, `with_gradient` replaces `plain`:
    it gives the same values, and computes their gradient already in the forward pass.
    """
    compute = plain
    if trains and torch.is_grad_enabled():
        compute = functools.partial(checkpoint, plain, use_reentrant=False)
    elif hidden.requires_grad:
        compute = with_gradient

    size = chunk_tokens(hidden, vocabulary)
    chunks = zip(*(part.split(size) for part in (hidden, *others)), strict=True)
    return torch.cat([compute(*chunk) for chunk in chunks])


def chunked_log_probs(logits_of: Logits, hidden: Tensor, targets: Tensor, vocabulary: int, *, trains: bool) -> Tensor:
    """Returns the targets' log-probabilities.

    `vocabulary` is the number of logits for each token. `trains` says whether the head's weights are trained.
    """
    plain = functools.partial(picked_log_probs, logits_of)
    with_gradient = functools.partial(picked_log_probs_with_gradient, logits_of)
    return in_chunks(plain, with_gradient, hidden, targets, vocabulary=vocabulary, trains=trains)


def figures_with_gradient(figures_of: Chunkwise, hidden: Tensor, *others: Tensor) -> Tensor:
    """Returns the result of `figures_of`, [tokens, figures]. Only column 0, the loss, has a gradient.

    The gradient is computed now, so that the logits need not be kept.
    """
    detached = hidden.detach().requires_grad_()
    figures = figures_of(detached, *others)
    (hidden_gradient,) = torch.autograd.grad(figures[:, 0].sum(), detached)
    zeros_with_gradient = ((hidden - hidden.detach()).float() * hidden_gradient).sum(-1, keepdim=True)
    return figures.detach() + F.pad(zeros_with_gradient, (0, figures.shape[1] - 1))


def chunked_figures(figures_of: Chunkwise, hidden: Tensor, *others: Tensor, vocabulary: int, trains: bool) -> Tensor:
    """Computes any loss over the whole vocabulary.

    `figures_of` gives several numbers for each token, [tokens, figures]. Column 0 is the loss.
    """
    with_gradient = functools.partial(figures_with_gradient, figures_of)
    return in_chunks(figures_of, with_gradient, hidden, *others, vocabulary=vocabulary, trains=trains)


# ---- src/model/packing.py --------------------------------------------------------------------------------------------
# Hooks that let a packed row, or a cache, take over a model's token-mixing operations.
#
# A packed `Row` holds several sequences side by side. Attention, convolution and recurrence must keep them apart.


class Mixer(Protocol):
    """Computes the operations that mix tokens. The layers get their mixer as the keyword argument `row`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor: ...

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor: ...

    def delta_rule(self, inputs: DeltaInputs) -> Tensor: ...


def packed_attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface, over [batch, heads, tokens, size]."""
    if "row" not in options or mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a mask or a bias of its own")
    batch, heads, tokens, size = query.shape
    spec = AttentionSpec(
        scale=options.get("scaling") or size**-0.5,
        window=options.get("sliding_window"),
        cap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    # Queries and keys are cast to the values' type, since under autocast the rotary embedding returns them in fp32.
    output = options["row"].attend(query.to(value.dtype), key.to(value.dtype), value, spec)
    return output.reshape(batch, tokens, heads, -1), None


def packed_delta_net(
    layer: nn.Module, forward: Forward, hidden_states: Tensor, row: Mixer | None = None, **options: Any
) -> Tensor:
    """Runs a linear-attention layer, with its convolution and recurrence computed by the `row`."""
    if row is None:
        return forward(hidden_states, **options)
    batch_and_tokens = hidden_states.shape[:2]

    # These two stand in for functions of transformers. They flatten [batch, tokens] into one dimension for the `row`.
    def convolve(convolution: nn.Conv1d, channels_first: Tensor, *_: object, activation: str) -> Tensor:
        outputs = row.convolve(convolution, channels_first.mT.flatten(0, 1))
        return ACT2FN[activation](outputs).unflatten(0, batch_and_tokens).mT

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: object) -> tuple:
        inputs = DeltaInputs(*(part.flatten(0, 1) for part in (query, key, value, g, beta)))
        return row.delta_rule(inputs).unflatten(0, batch_and_tokens), None  # None for the final recurrent state

    # For this call, the two functions are swapped in the globals of the layer's modeling file.
    with replaced(model_functions(layer), causal_conv1d_forward=convolve, torch_chunk_gated_delta_rule=delta_rule):
        return forward(hidden_states)


def last_layer_forward(mlp: nn.Module, forward: Forward, *inputs: Any, **options: Any) -> Any:
    """Runs the last layer's MLP only on the predictors, the tokens whose states predict an answer's tokens.

    No later layer attends to the other tokens, so their outputs are never read.
    """
    row = options.get("row")
    if not isinstance(row, Row):  # in decoding or on an unpacked path, the MLP runs on all tokens
        return forward(*inputs, **options)

    def on_predictors(mlp_forward: Forward, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        """Returns the MLP's output at the predictors, and zeros at all other tokens."""
        if others or named:  # further arguments may have an entry for every token, so no token can be left out
            return mlp_forward(hidden_states, *others, **named)
        indices = row.distinct_predictors.to(hidden_states.device)
        output = mlp_forward(hidden_states.index_select(1, indices))
        states, *routing = output if isinstance(output, tuple) else (output,)  # an MoE may add its router's scores
        states = states.new_zeros(hidden_states.shape).index_copy(1, indices, states.view(1, len(indices), -1))
        return (states, *routing) if routing else states

    with forward_replaced(mlp, wrapped_forward(mlp, on_predictors)):
        return forward(*inputs, **options)


# ---- src/model/projections.py ----------------------------------------------------------------------------------------
# Siblings, the linear layers that read the same input (such as q, k and v), computed together with their LoRAs.
#
# Below a few thousand tokens a GPU waits for Python, so what counts here is the number of operators. A sibling's place is
# its index among the siblings.

Outputs = Callable[[Tensor], Sequence[Tensor]]  # from an input, [tokens, width], to each sibling's output
Waiting = dict[int, tuple[Tensor, Tensor]]  # a sibling's place -> (the input, the output that is not yet fetched)


def base_layer(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def is_projection(layer: Any) -> bool:
    """Whether the layer is a linear one, unquantized or NF4, with a plain LoRA or none."""
    base = layer.base_layer if is_plain_lora(layer) else layer
    return type(base) in (nn.Linear, Conv1D) or type(base).__name__ == "Linear4bit"


def dense_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """Returns a layer's weight as a dense matrix, [outputs, inputs], dequantized if it is NF4."""
    weight = base.weight
    if isinstance(base, Conv1D):
        weight = weight.T
    elif hasattr(weight, "quant_state"):
        import bitsandbytes

        weight = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
    return weight.to(dtype)


def find_siblings(layers: Sequence[nn.Module], run_pass: Callable[[], object]) -> list[list[nn.Module]]:
    """Runs a pass, and returns the groups of siblings: projections of one module that get the very same tensor."""
    inputs: dict[nn.Module, Tensor] = {}
    owners: dict[nn.Module, nn.Module] = {}

    def note_input(projection: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.setdefault(projection, arguments[0])

    def watch(owner: nn.Module) -> None:
        """Hooks every projection below `owner`, except inside PEFT layers that aren't plain LoRAs, such as DoRAs."""
        for child in owner.children():
            if is_projection(child):
                owners[child] = owner
                hooks.enter_context(child.register_forward_pre_hook(note_input))
            elif not hasattr(child, "base_layer"):
                watch(child)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            watch(layer)
        run_pass()

    groups = defaultdict(list)
    for projection, tensor in inputs.items():
        groups[owners[projection], id(tensor)].append(projection)
    return list(groups.values())


@contextlib.contextmanager
def computed_together(siblings: Sequence[nn.Module], compute: Outputs, waiting: Waiting) -> Iterator[None]:
    """The first sibling to get an input computes all outputs. The others then fetch their outputs from `waiting`."""

    def forward(place: int, x: Tensor) -> Tensor:
        is_computed = place in waiting and waiting[place][0] is x
        if not is_computed:
            for other, output in enumerate(compute(x.flatten(0, -2))):
                waiting[other] = (x, output)
        _, output = waiting.pop(place)
        return output.view(*x.shape[:-1], output.shape[1])

    with contextlib.ExitStack() as patches:
        for place, sibling in enumerate(siblings):
            patches.enter_context(forward_replaced(sibling, functools.partial(forward, place)))
        yield


class StackedLora:
    """A copy, in the compute type, of one adapter's LoRA weights in a group of siblings.

    The A's are stacked, so that one product gives every sibling's low-rank states. Each B is multiplied by its scale.
    """

    @torch.no_grad()
    def __init__(self, siblings: Sequence[Any], name: str, dtype: torch.dtype) -> None:
        # Some siblings may lack this adapter.
        self.places = [place for place, sibling in enumerate(siblings) if name in sibling.lora_A]
        self.factors = [factor_of(siblings[place], name) for place in self.places]  # each has an A, a B and a scale
        self.weights = [factor.lora_a for factor in self.factors] + [factor.lora_b for factor in self.factors]
        self.trains = self.weights[0].requires_grad
        self.ranks = [len(factor.lora_a) for factor in self.factors]
        self.lora_a = torch.cat([factor.lora_a for factor in self.factors]).to(dtype)  # [all ranks, inputs]
        self.views_of_a = self.lora_a.split(self.ranks)
        self.lora_bs = [(factor.scale * factor.lora_b).to(dtype) for factor in self.factors]
        # All weights' gradients are computed into this one tensor, so that one operator casts them to fp32.
        self.sizes = [weight.numel() for weight in self.weights]
        self.flat_gradient = self.lora_a.new_empty(sum(self.sizes) if self.trains else 0)

    def add_to(self, outputs: Sequence[Tensor], x: Tensor) -> Tensor:
        """Adds the LoRAs' outputs to the siblings' `outputs`, and returns the low-rank states, [tokens, all ranks]."""
        low_rank = F.linear(x, self.lora_a)
        for place, states, lora_b in zip(self.places, low_rank.split(self.ranks, 1), self.lora_bs, strict=True):
            outputs[place].addmm_(states, lora_b.T)
        return low_rank

    def low_rank_gradient(self, gradients: Sequence[Tensor]) -> Tensor:
        parts = [gradients[place] @ lora_b for place, lora_b in zip(self.places, self.lora_bs, strict=True)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def weight_gradients(
        self, gradients: Sequence[Tensor], x: Tensor, low_rank: Tensor, low_rank_gradient: Tensor
    ) -> list[Tensor]:
        """Returns the gradients of the A's and then of the B's, in the order of `weights`.

        `gradients` are those of the siblings' outputs, and `low_rank` is what `add_to` returned.
        """
        a_gradient, *b_gradients = self.flat_gradient.split([self.lora_a.numel(), *map(Tensor.numel, self.lora_bs)])
        a_gradient.view_as(self.lora_a).addmm_(low_rank_gradient.T, x, beta=0)  # a beta of 0 overwrites
        all_states = low_rank.split(self.ranks, 1)
        for b_gradient, place, states, factor in zip(b_gradients, self.places, all_states, self.factors, strict=True):
            b_gradient.view_as(factor.lora_b).addmm_(gradients[place].T, states, beta=0, alpha=factor.scale)
        parts = self.flat_gradient.to(torch.float32, copy=True).split(self.sizes)
        return [part.view_as(weight) for part, weight in zip(parts, self.weights, strict=True)]


@torch.no_grad()
def refresh_copies(loras: Sequence[StackedLora]) -> None:
    """Copies the LoRAs' current weights into their stacked copies. A whole model takes three operators."""
    factors = [factor for lora in loras for factor in lora.factors]
    if not factors:
        return
    scaled = torch._foreach_mul([factor.lora_b for factor in factors], [factor.scale for factor in factors])
    torch._foreach_copy_([copy for lora in loras for copy in lora.views_of_a], [factor.lora_a for factor in factors])
    torch._foreach_copy_([copy for lora in loras for copy in lora.lora_bs], scaled)


def project(x: Tensor, bases: Sequence[nn.Module], loras: Sequence[StackedLora]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each sibling's output, and each adapter's low-rank states.

    The base layers' weights are not stacked. With one joint output, the backward pass would have to join the
    gradients, and the following operators would get slices.
    """
    outputs = [base.forward(x) for base in bases]
    return outputs, [lora.add_to(outputs, x) for lora in loras]


class Projecting(torch.autograd.Function):
    """`project` with a backward pass of its own.

    The input's gradient adds up in one tensor. The LoRAs' gradients go to the fp32 weights, not to the stacked copies.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bases: Sequence[nn.Module], loras: Sequence[StackedLora], *_: Tensor
    ) -> tuple[Tensor, ...]:
        """`*_` are the trainable weights of the `loras`, passed so that autograd gives them their gradients."""
        outputs, low_ranks = project(x, bases, loras)
        ctx.bases = bases
        ctx.loras = loras
        ctx.save_for_backward(x, *low_ranks)
        # An output may be a view, as Conv1D's is, and autograd forbids in-place changes to a view that a Function
        # returns. A detached output no longer counts as a view.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *low_ranks = ctx.saved_tensors
        low_rank_gradients = [lora.low_rank_gradient(gradients) for lora in ctx.loras]
        weight_gradients = []
        for lora, low_rank, low_rank_gradient in zip(ctx.loras, low_ranks, low_rank_gradients, strict=True):
            if lora.trains:
                weight_gradients += lora.weight_gradients(gradients, x, low_rank, low_rank_gradient)
        if not ctx.needs_input_grad[0]:
            return None, None, None, *weight_gradients

        x_gradient = low_rank_gradients[0] @ ctx.loras[0].lora_a
        for lora, low_rank_gradient in zip(ctx.loras[1:], low_rank_gradients[1:], strict=True):
            x_gradient.addmm_(low_rank_gradient, lora.lora_a)
        for base, gradient in zip(ctx.bases, gradients, strict=True):
            x_gradient.addmm_(gradient, dense_weight(base, x.dtype))
        return x_gradient, None, None, *weight_gradients


class JoinedLoras:
    """Computes siblings that have LoRAs, with the adapters that were last selected."""

    def __init__(self, siblings: Sequence[Any], dtype: torch.dtype) -> None:
        self.siblings = siblings
        self.bases = [sibling.base_layer for sibling in siblings]
        names = {name for sibling in siblings for name in sibling.lora_A}
        self.loras = {name: StackedLora(siblings, name, dtype) for name in names}
        self.selected: list[StackedLora] = []
        self.waiting: Waiting = {}

    def patch(self) -> Patch:
        """Routes the siblings' calls to this object, for the time of a `with` block."""
        return computed_together(self.siblings, self, self.waiting)

    def select(self, adapters: Sequence[str]) -> list[StackedLora]:
        """Selects the `adapters`, skipping any that no sibling has. Returns the selection, for `refresh_copies`."""
        self.selected = [self.loras[name] for name in adapters if name in self.loras]
        return self.selected

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if not self.selected or not torch.is_grad_enabled():
            outputs, _ = project(x, self.bases, self.selected)
            return outputs
        weights = [weight for lora in self.selected if lora.trains for weight in lora.weights]
        return Projecting.apply(x, self.bases, self.selected, *weights)


# ---- src/model/sharding.py -------------------------------------------------------------------------------------------
# A model split among the processes by FSDP2.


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


# ---- src/model/network.py --------------------------------------------------------------------------------------------
# The one forward pass: from examples to hidden states and log-probabilities.
#
# The probe is a few short examples, on which each faster path is compared with the model's own forward. The rope's switch
# is the length past which longrope changes its frequencies. An example is a prompt with one or more answers.


class Scores(NamedTuple):
    """One entry for each answer token, in the order of the examples and their answers."""

    hidden: Tensor  # [tokens, width]: the state that predicts the token
    log_probs: Tensor  # [tokens]


class ForwardPath(enum.StrEnum):
    PACKED = "packed"  # all sequences side by side in one `Row`, without padding
    ROWS = "rows"  # one padded sequence per row
    OWN = "own"  # one sequence at a time, and the model computes its logits too


def rope_switch_of(config: Any) -> int:
    """The length past which longrope changes the frequencies for every token of a pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else sys.maxsize


class Network:
    """A language model with its adapters and its forward pass.

    `fastest_network` builds a Network, and sets `path` to a forward path that gives the model's own results.
    """

    def __init__(
        self, adapters: Adapters, options: ModelOptions, text: Tokens, shard_to: torch.device | None = None
    ) -> None:
        """The probe is cut from `text`. With `shard_to`, this process's device, the model is sharded by FSDP."""
        self.adapters = adapters
        self.model = adapters.model
        self.config = self.model.config.get_text_config()
        self.body = text_body(self.model)
        self.layers: list[Any] = [part for part in self.body.modules() if isinstance(part, GradientCheckpointingLayer)]
        self.own_attention: str = self.config._attn_implementation
        self.rope_switch = rope_switch_of(self.config)
        self.dtype: torch.dtype = getattr(torch, options.dtype)
        self.cuda_kernels = options.cuda_kernels and is_gpu(shard_to or self.device)
        self.sharded = shard_to is not None
        self.probe = probe_examples(text)

        self.path = ForwardPath.ROWS
        self.seen: list[AttentionLayer | DeltaLayer] = []  # the layers that a packed pass of the probe has run through
        self.kernels = Kernels()
        self.siblings: list[list[nn.Module]] = []  # groups of linear layers that read the same input
        self.joined: list[JoinedLoras] = []  # each computes a group of `siblings` together with their LoRAs
        self.patches = contextlib.ExitStack()  # these patches hold for as long as the network exists
        self.parked_from: torch.device | None = None  # the device from which `park` moved the model to the host

        self.prepare_layers()
        if shard_to is not None:
            shard(self.model, self.layers, shard_to, self.dtype)
        # Only in a full fine-tune are weights wider than `self.dtype`, the compute type.
        self.is_wide = next(self.model.get_input_embeddings().parameters()).dtype != self.dtype
        with self.checking(), torch.no_grad():
            # The model's own results on the probe, and how far rounding alone moves them.
            self.yardstick = Yardstick(self.own_results, self.model.get_input_embeddings(), self.dtype)

    # ---- Setting up

    def prepare_layers(self) -> None:
        """Patches the linear-attention layers and the last layer for packed rows, and fuses the norms on a GPU.

        Nothing attends to the last layer's output, so its MLP runs only on the tokens that predict an answer.
        """
        for module in self.model.modules():
            if type(module).__name__.endswith("GatedDeltaNet"):
                replace_forward(module, wrapped_forward(module, functools.partial(packed_delta_net, module)))
        runs_once = len(self.layers) == getattr(self.config, "num_hidden_layers", None)  # some models repeat layers
        if runs_once and hasattr(self.layers[-1], "mlp"):
            last = self.layers[-1]
            replace_forward(last, wrapped_forward(last, functools.partial(last_layer_forward, last.mlp)))
        if self.cuda_kernels:
            passes_check("fused norms", lambda: fuse_norms(self.model, self.dtype))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Wraps a probe before training, and blames the model for any failure but running out of memory."""
        with blame(f"this kit can't train {self.config.model_type} models"):
            try:
                yield
            except torch.OutOfMemoryError as error:
                advice = "Use --quantize nf4, or take a larger GPU."
                raise UserError(f"the weights leave no room for a pass. {advice} {first_line(error)}") from error

    @property
    def has_head(self) -> bool:
        return self.model.get_output_embeddings() is not None

    @property
    def head_trains(self) -> bool:
        return any(weight.requires_grad for weight in self.model.get_output_embeddings().parameters())

    def own_results(self) -> Tensor:
        """Returns what faster paths must match on the probe: log-probabilities or, without a head, hidden states."""
        return self.own_scores(self.probe).log_probs if self.has_head else self.hidden_states(self.probe)

    # ---- What it is

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def is_on_one_device(self) -> bool:
        return not self.sharded and len(devices_of(self.model)) <= 1

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return [layer for layer in self.seen if isinstance(layer, AttentionLayer)]

    @property
    def delta_layers(self) -> list[DeltaLayer]:
        return [layer for layer in self.seen if isinstance(layer, DeltaLayer)]

    def random_example(self, prompt_length: int, *answer_lengths: int) -> Example:
        """Returns random tokens: a prompt, and an answer for each of `answer_lengths`."""
        generator = np.random.default_rng(prompt_length)
        prompt = generator.integers(self.config.vocab_size, size=prompt_length)
        return Example(prompt, tuple(generator.integers(self.config.vocab_size, size=n) for n in answer_lengths))

    def tokens(self, examples: Sequence[Example]) -> int:
        """At most how many positions a layer computes in a pass over these examples."""
        if self.path == ForwardPath.PACKED:
            return sum(len(prompt) + sum(map(len, answers)) for prompt, answers in examples)
        lengths = [len(prompt) + len(answer) for prompt, answer in sequences_of(examples)]
        return len(lengths) * max(lengths)

    # ---- Passes

    def park(self) -> None:
        """Moves the model to the host, until the next call of `activate`."""
        if self.is_on_one_device and not self.parked_from:
            self.parked_from = self.device
            self.model.cpu()

    def activate(self, adapters: tuple[str, ...]) -> None:
        if self.parked_from:
            self.model.to(self.parked_from)
            self.parked_from = None
        self.adapters.use(adapters)

    def cast_loras(self) -> None:
        """Selects the active LoRAs in `self.joined`, and refreshes the copies of their weights in the compute type.

        A pass reads the copies, so call this before any pass that must see the current weights.
        """
        active = self.adapters.active or ()
        refresh_copies([lora for joined in self.joined for lora in joined.select(active)])

    def forget_failed_pass(self) -> None:
        """Drops the siblings' outputs that a failed pass left unused. They would keep that pass's activations alive."""
        for joined in self.joined:
            joined.waiting.clear()

    def autocast(self) -> Patch:
        """Returns autocast to the compute type if the weights have a wider type, and else an empty context."""
        if not self.is_wide:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)  # the cache would hold every weight

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Any]:
        """Yields the model with its original attention, which transformers' methods such as `generate` need."""
        self.cast_loras()
        self.model.set_attn_implementation(self.own_attention)
        try:
            with self.autocast():
                yield self.model
        finally:
            if self.path == ForwardPath.PACKED:
                self.model.set_attn_implementation("packed")

    def run(self, ids: Tensor, positions: Tensor | None = None, **options: object) -> Tensor:
        """The last hidden states, [rows, tokens, width]."""
        if positions is not None:
            options["position_ids"] = positions
        with self.autocast():
            return self.body(input_ids=ids, use_cache=False, **options).last_hidden_state.to(self.device)

    def packed_states(self, row: Row) -> Tensor:
        """Computes `hidden_states` over a packed row. The layers get the row, to keep its sequences apart."""
        return self.run(row.ids, row.positions, row=row).squeeze(0).index_select(0, row.predictors)

    def padded_states(self, examples: Sequence[Example]) -> Tensor:
        """Computes `hidden_states` with one sequence per row. Right padding needs no mask: no token sees it."""
        sequences = sequences_of(examples)
        length = max(len(prompt) + len(answer) - 1 for prompt, answer in sequences)
        rows, predictors = [], []
        for index, (prompt, answer) in enumerate(sequences):
            ids = np.concatenate([prompt, answer[:-1]])
            rows.append(np.pad(ids, (0, length - len(ids))))
            predictors.append(index * length + np.arange(len(prompt) - 1, len(ids)))
        hidden = self.run(to_device(rows, self.device).view(-1, length))
        return hidden.flatten(0, 1).index_select(0, to_device(predictors, self.device))

    def states_around_switch(self, examples: Sequence[Example], is_long: np.ndarray) -> Tensor:
        """Computes `hidden_states` in two passes, one for the sequences on each side of the rope's switch."""
        alone = [Example(prompt, (answer,)) for prompt, answer in sequences_of(examples)]
        sides = [self.hidden_states(list(itertools.compress(alone, side))) for side in (~is_long, is_long)]
        token_is_long = np.repeat(is_long, [len(example.answers[0]) for example in alone])
        short_first = token_is_long.argsort(kind="stable")  # the order of the tokens in `sides`
        original_order = short_first.argsort()  # the inverse permutation
        return torch.cat(sides).index_select(0, to_device([original_order], self.device))

    def hidden_states(self, examples: Sequence[Example]) -> Tensor:
        """The state that predicts each answer token, [tokens, width]."""
        lengths = np.array([len(prompt) + len(answer) - 1 for prompt, answer in sequences_of(examples)])
        is_long = lengths > self.rope_switch
        if is_long.any() and not is_long.all():
            return self.states_around_switch(examples, is_long)
        self.cast_loras()
        if self.path == ForwardPath.PACKED:
            return self.packed_states(Row(examples, self.device, self.kernels))
        return self.padded_states(examples)

    def targets(self, examples: Sequence[Example]) -> Tensor:
        return to_device([answer for _, answer in sequences_of(examples)], self.device)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Applies the head, then any scale or cap that the model's own forward applies, and then the temperature."""
        with self.autocast():
            logits = self.model.get_output_embeddings()(hidden).to(hidden.device)
        multiplier = getattr(self.config, "logit_scale", None) or 1  # as in Cohere
        divisor = getattr(self.config, "logits_scaling", None) or 1  # as in Granite
        cap = getattr(self.config, "final_logit_softcapping", None)  # as in Gemma 2
        scale = multiplier / divisor
        if cap:
            return torch.tanh(logits.float() * (scale / cap)) * (cap / temperature)
        if scale == temperature:  # they cancel
            return logits
        return logits.float() * (scale / temperature)

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        logits_of = functools.partial(self.logits, temperature=temperature)
        return chunked_log_probs(logits_of, hidden, targets, self.config.vocab_size, trains=self.head_trains)

    def own_scores(self, examples: Sequence[Example], temperature: float = 1.0) -> Scores:
        """Scores through the model's own forward, a sequence at a time. The faster paths must equal this."""
        hidden, log_probs = [], []
        for prompt, answer in sequences_of(examples):
            ids = to_device([prompt, answer], self.device)
            with self.autocast(), head_inputs(self.model) as states:
                logits = self.model(input_ids=ids[None, :-1], use_cache=False).logits[0, -len(answer) :]
            hidden.append(states[-1][0, -len(answer) :].to(self.device))
            log_probs.append(-F.cross_entropy(logits.float() / temperature, ids[len(prompt) :], reduction="none"))
        return Scores(torch.cat(hidden), torch.cat(log_probs))

    def score(self, examples: Sequence[Example], temperature: float = 1.0, picked: np.ndarray | None = None) -> Scores:
        """Returns the states and log-probabilities of all answer tokens, or of those where `picked` is true."""
        kept = slice(None) if picked is None else to_device([np.flatnonzero(picked)], self.device)
        if self.path == ForwardPath.OWN:
            scores = self.own_scores(examples, temperature)
            return Scores(scores.hidden[kept], scores.log_probs[kept])
        hidden = self.hidden_states(examples)[kept]
        return Scores(hidden, self.log_probs(hidden, self.targets(examples)[kept], temperature))

    def score_sampled(self, examples: Sequence[Example], temperature: float) -> Scores:
        """Scores answers that this model has sampled, with the rotary frequencies that they were sampled with."""
        return self.score(self.as_sampled(examples), temperature)

    def as_sampled(self, examples: Sequence[Example]) -> list[Example]:
        """Cuts answers at the rope's switch, since earlier tokens were sampled with the short-context frequencies."""
        pieces = []
        for prompt, answers in examples:
            cut = self.rope_switch + 1 - len(prompt)  # the answer tokens whose context is at most `rope_switch` long
            crosses_switch = 0 < cut < max(map(len, answers))
            if not crosses_switch:
                pieces.append(Example(prompt, answers))
                continue
            for answer in answers:
                pieces.append(Example(prompt, (answer[:cut],)))
                if len(answer) > cut:
                    pieces.append(Example(np.concatenate([prompt, answer[:cut]]), (answer[cut:],)))
        return pieces


@contextlib.contextmanager
def head_inputs(model: Any) -> Iterator[list[Tensor]]:
    """Collects the states that reach the language head inside the block."""
    states: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
        yield states


# ---- src/model/rotary.py ---------------------------------------------------------------------------------------------
# Rotary position embeddings in two operators a tensor, with a backward pass that keeps no states.

ROTATION_NAME = "apply_rotary_pos_emb"


@functools.lru_cache(maxsize=2)  # all layers get the same cos and sin, or one pair for each of two kinds of layer
def rotation_matrices(cos: Tensor, sin: Tensor) -> Tensor:
    """Returns the 2 x 2 matrix of each token and frequency, [batch, tokens, 1, 2, 2, frequencies].

    `cos` and `sin` are [batch, tokens, 2 x frequencies]. The dimension of 1 is for the heads.
    """
    cos1, cos2 = cos.chunk(2, -1)
    sin1, sin2 = sin.chunk(2, -1)
    return torch.stack([cos1, sin2, -sin1, cos2], 2).unflatten(2, (1, 2, 2))


def rotate(states: Tensor, matrices: Tensor) -> Tensor:
    """Rotates queries or keys, [batch, heads, tokens, size].

    The two halves of a head, x1 and x2, become x1 * (a matrix's first row) + x2 * (its second row).
    """
    states = states.transpose(1, 2)
    rotated_size = 2 * matrices.shape[-1]
    x1, x2 = states[..., None, :rotated_size].chunk(2, -1)  # each [batch, tokens, heads, 1, frequencies]
    first_row, second_row = matrices.unbind(3)  # each [batch, tokens, 1, 2, frequencies]
    rotated = (x1 * first_row).addcmul_(x2, second_row).flatten(3)
    if rotated_size < states.shape[3]:  # the rest of each head passes through unchanged
        rotated = torch.cat([rotated, states[..., rotated_size:]], 3)
    return rotated.transpose(1, 2)


class Rotating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        matrices = rotation_matrices(cos, sin)
        ctx.save_for_backward(matrices)
        return rotate(query, matrices), rotate(key, matrices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query_gradient, key_gradient = gradients
        (matrices,) = ctx.saved_tensors
        transposed = matrices.transpose(3, 4)
        return rotate(query_gradient, transposed), rotate(key_gradient, transposed), None, None


def rotate_or(theirs: Forward, *inputs: Tensor, **options: object) -> Any:
    """Uses our rotation if the call has just a query, key, cos and sin of one dtype. Other calls go to `theirs`."""
    forms = [(part.ndim, part.dtype) if isinstance(part, Tensor) else None for part in inputs]
    # The query and the key have 4 dimensions, and cos and sin have 3.
    is_usual_call = not options and forms == [(dimensions, inputs[0].dtype) for dimensions in (4, 4, 3, 3)]
    if not is_usual_call:
        return theirs(*inputs, **options)
    return Rotating.apply(*inputs)


def rotates_alike(theirs: Forward) -> bool:
    """Whether the model's rotary function gives the same results as ours, on random inputs.

    Some models pair neighbouring dimensions instead, and some functions take other arguments.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in ((1, 4, 3, 8), (1, 2, 3, 8), (1, 3, 8), (1, 3, 8))]
    with contextlib.suppress(TypeError, ValueError, RuntimeError, IndexError):
        return torch.allclose(torch.cat(theirs(*inputs), 1), torch.cat(Rotating.apply(*inputs), 1), atol=1e-5)
    return False


@contextlib.contextmanager
def faster_rotation(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Makes these layers use our rotation inside the block, if the model's rotary function gives the same results.

    Other models in the process share the model's function, so it is replaced only while one of these layers runs.
    """
    names = model_functions(layers[0]) if layers else {}  # the globals of the layers' modeling file
    if ROTATION_NAME not in names or not rotates_alike(names[ROTATION_NAME]):
        yield
        return
    ours = {ROTATION_NAME: functools.partial(rotate_or, names[ROTATION_NAME])}

    def with_our_rotation(forward: Forward, *inputs: object, **options: object) -> Any:
        with replaced(names, **ours):
            return forward(*inputs, **options)

    with contextlib.ExitStack() as patches:
        for layer in layers:
            patches.enter_context(forward_replaced(layer, wrapped_forward(layer, with_our_rotation)))
        yield


# ---- src/model/fast_paths.py -----------------------------------------------------------------------------------------
# Finding a network's fastest pass: each faster path is taken only if it gives the model's own results on the probe.
#
# The probe is a few short examples, and `network.yardstick` holds the model's own results on them. A packed row holds
# several sequences side by side, without padding.

LOOKAHEAD_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05, torch.float16: 0.05}  # of a state's norm


def fastest_network(
    adapters: Adapters, options: ModelOptions, text: Tokens, shard_to: torch.device | None = None
) -> Network:
    """Builds a network and picks its fastest correct pass. Add all adapters first: later they can only be switched.

    The probe is cut from `text`. With `shard_to`, this process's device, the model is sharded by FSDP.
    """
    network = Network(adapters, options, text, shard_to)
    with network.checking(), torch.no_grad():
        choose_path(network)
        choose_kernels(network)
        # `stays_on_device` is False only on a TPU, whose compiler joins operators by itself.
        if options.stays_on_device and network.path != ForwardPath.OWN:
            join_operators(network)
    return network


def expected_windows(config: Any) -> list[int | str | None]:
    """For each layer, its attention window (None for full attention), or the layer's kind if it has no attention."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window or None] * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": window}
    return [windows.get(kind, kind) for kind in kinds]


def check_states(network: Network, hidden: Tensor) -> None:
    """Raises Mismatch unless these hidden states of the probe give the model's own results."""
    results = network.log_probs(hidden, network.targets(network.probe)) if network.has_head else hidden
    network.yardstick.check(results)


def check_pass(network: Network) -> None:
    check_states(network, network.hidden_states(network.probe))


def check_packing(network: Network) -> None:
    """Switches to packed attention, and raises unless a packed row gives the model's own results."""
    transformers.AttentionInterface.register("packed", packed_attention)
    network.model.set_attn_implementation("packed")
    row = Row(network.probe, network.device)
    hidden = network.packed_states(row)
    # `row.seen` lists the layers whose attention `row` has computed. Any other layer may mix the row's sequences.
    # The short probe's results may not reveal such a layer, or a wrong window, so the list must also match the config.
    windows = [layer.spec.window if isinstance(layer, AttentionLayer) else "linear_attention" for layer in row.seen]
    if windows != expected_windows(network.config):
        raise Mismatch("some of its layers mix tokens in a way of their own.")
    check_states(network, hidden)
    network.seen = row.seen


def choose_path(network: Network) -> None:
    """Sets `network.path` to the first correct path among a packed row, padded rows and the model's own forward."""
    packing_failure = failure_of(lambda: check_packing(network))
    if not packing_failure:
        network.path = ForwardPath.PACKED
        return
    kind = network.config.model_type
    network.model.set_attn_implementation(network.own_attention)
    if network.has_head and sees_ahead(network):
        # `network.checking` puts "this kit can't train ... models" before this message.
        raise ValueError("their tokens see the ones that follow. Pass a causal language model.")
    network.path = ForwardPath.ROWS
    if failure_of(lambda: check_pass(network)):
        network.path = ForwardPath.OWN
        if network.sharded:
            raise UserError(f"--shard needs equal passes in all processes, which {kind} prevents.")
    say(f"Running one sequence a row, which is slower, since {kind} can't be packed: {packing_failure}")


def sees_ahead(network: Network) -> bool:
    """Whether the state before an answer depends on that answer, as it does in a model that is not causal."""
    prompt, answers = network.random_example(2, 6, 6)  # a prompt of 2 tokens, and two answers of 6
    first, second = (network.own_scores([Example(prompt, (answer,))]).hidden[0].float() for answer in answers)
    return bool((first - second).norm() > LOOKAHEAD_TOLERANCES[network.dtype] * first.norm())


def choose_kernels(network: Network) -> None:
    """Turns on those GPU kernels that pass their checks."""
    if not network.cuda_kernels:
        return
    on_probe = (network.probe, network.dtype, network.device)
    flash = passes_check("flash attention", lambda: check_flash(network.attention_layers, *on_probe))
    fla = False
    if network.delta_layers and importlib.util.find_spec("fla"):
        fla = passes_check("flash-linear-attention", lambda: check_fla(network.delta_layers[0], *on_probe))
    elif network.delta_layers:
        say("This model's linear attention may be faster after `pip install flash-linear-attention tilelang`.")
    network.kernels = Kernels(flash, fla)


def join_operators(network: Network) -> None:
    """Joins the LoRAs of siblings (linear layers that share an input), and swaps in our rotary embedding.

    Both changes save operators. They are undone if the probe's results change. `network.siblings` is kept for
    decoding, which joins the siblings' base weights too.
    """
    network.siblings = find_siblings(network.layers, lambda: network.hidden_states(network.probe[:1]))
    patches: list[Patch] = [faster_rotation(network.layers)]
    # Two things keep LoRAs from being joined. FSDP gathers a LoRA's weights only while its layer runs, and dropout
    # gives each LoRA a different input.
    if not network.sharded and not network.adapters.dropout:
        with_loras = (list(filter(is_plain_lora, siblings)) for siblings in network.siblings)
        network.joined = [JoinedLoras(siblings, network.dtype) for siblings in with_loras if siblings]
        patches += [joined.patch() for joined in network.joined]
    if not try_patches(network, "joined projections and rotations", patches):
        network.siblings = []
        network.joined = []


def try_patches(network: Network, name: str, patches: Sequence[Patch]) -> bool:
    """Applies the patches, and keeps them only if the probe's results stay the same.

    Returns whether the patches were kept.
    """
    with contextlib.ExitStack() as trial:
        for patch in patches:
            trial.enter_context(patch)
        has_passed = passes_check(name, lambda: check_pass(network))
        if has_passed:
            network.patches.enter_context(trial.pop_all())
    return has_passed


# ---- src/model/fitting.py --------------------------------------------------------------------------------------------
# Whether a model will fit the disk and the GPUs, found out before its weights download.

GIGABYTE = 1e9
FULL_FINETUNE_BYTES = 16  # per weight: the value, the gradient and Adam's two moments, in fp32
WORKING_BYTES = 1.5e9  # beyond the weights, for even the shortest pass through the model


def check_disk(source: Source) -> None:
    """Refuses a download that won't fit the disk. A checkpoint large enough to matter lists its size in an index."""
    is_on_hub = bool(source.commit)
    index = source.file("model.safetensors.index.json") if is_on_hub else None
    if not index:
        return
    listing = json.loads(index.read_text())
    shards = (index.with_name(name) for name in set(listing["weight_map"].values()))
    present = sum(shard.stat().st_size for shard in shards if shard.exists())
    missing = listing.get("metadata", {}).get("total_size", 0) - present
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    free = shutil.disk_usage(cache).free
    if missing > free:
        raise UserError(
            f"{source} has {missing / GIGABYTE:.0f} GB to download, and {cache} has {free / GIGABYTE:.0f} GB free. "
            "Free space, or set HF_HOME to a folder on a larger disk."
        )


def training_bytes(source: Source, options: ModelOptions) -> float:
    """Estimates the memory of the weights and the optimizer's state. A LoRA's memory is small, and is left out."""
    weights = weight_bytes(source, options.dtype, options.quantize)
    if not options.full_finetune:
        return weights
    return weights / getattr(torch, options.dtype).itemsize * FULL_FINETUNE_BYTES


def check_gpus(source: Source, options: ModelOptions, device: torch.device, taken: float = 0.0) -> None:
    """Refuses a model that won't fit the GPUs, and says what would make it fit.

    `taken` is the bytes of one GPU that another model will use.
    """
    if not is_gpu(device):
        return
    gpus = 1
    if options.shard:
        gpus = process_count()
    elif process_count() == 1:  # a lone process spreads a model over all visible GPUs
        gpus = torch.cuda.device_count()
    free = free_memory(device)
    room = free - WORKING_BYTES
    needed = training_bytes(source, options) + taken
    if needed <= gpus * room:
        return

    gigabytes_of_one_gpu = math.ceil((needed + WORKING_BYTES) / GIGABYTE)
    ways = [f"a GPU with {gigabytes_of_one_gpu} GB"]
    if room > 0:
        how = "with --shard" if options.full_finetune else "in one process"
        gpus_needed = math.ceil(needed / room)
        ways.append(f"{gpus_needed} of these {how}")
    if options.full_finetune:
        ways.append("a LoRA")
    elif weight_bytes(source, options.dtype, quantize="nf4") + taken <= gpus * room:
        is_teacher = bool(taken)  # only a teacher is checked beside another model
        ways.append("--teacher-quantize nf4" if is_teacher else "--quantize nf4")
    raise UserError(
        f"{source} needs {needed / GIGABYTE:.1f} GB before any pass, and this run has "
        f"{gpus} x {free / GIGABYTE:.1f} GB of GPU memory. It takes at least one of: {'; '.join(ways)}."
    )


# ---- src/model/joining.py --------------------------------------------------------------------------------------------
# Several of a model's LoRAs as one adapter that does the same, exactly: B1 A1 + B2 A2 = [B1 B2] [A1; A2].

A_FACTORS = ("A.weight", "embedding_A")  # what follows ".lora_" in a weight's name
B_FACTORS = ("B.weight", "embedding_B")


def joined_adapter(adapters: Adapters, names: tuple[str, ...], base: str) -> Adapter:
    """Joins the named LoRAs into one adapter. `base` is the base model's name, for the config.

    All layers get the same rank and the same scale, since some servers read only `r` and `lora_alpha`.
    """
    config = copy.deepcopy(adapters.peft.peft_config[names[0]])
    # A lone adapter keeps its scale, so that it trains further at the same pace.
    scale = lora_scale(config) if len(names) == 1 else 1
    parts_by_key: dict[str, list[Tensor]] = defaultdict(list)  # a weight's parts are one from each adapter that has it
    ranks: Counter[str] = Counter()  # each adapted layer's rank, summed over the adapters
    for name in names:
        for key, weight in adapters.weights(name).items():
            path, _, factor = key.partition(".lora_")
            # PEFT multiplies a LoRA's output by its scale, B's bias included. So A and that bias are rescaled from
            # the adapter's scale to the joined one, and every other weight stays as it is.
            old_scale = scale
            if factor in (*A_FACTORS, "B.bias"):
                old_scale = adapters.peft.get_submodule(path).scaling[name]
            if factor in A_FACTORS:
                ranks[path] += adapters.peft.get_submodule(path).r[name]
            parts_by_key[key].append(whole(weight).cpu() * (old_scale / scale))

    joined_rank = max(ranks.values())
    weights = {}
    for key, parts in parts_by_key.items():
        path, _, factor = key.partition(".lora_")
        if factor in A_FACTORS:
            weights[key] = padded_lora_a(torch.cat(parts), ranks[path], joined_rank)
        elif factor in B_FACTORS:
            weights[key] = padded_lora_b(torch.cat(parts, 1), ranks[path], joined_rank)
        else:  # a bias of B, or a layer that is saved whole. Only one adapter may have such a weight
            (weights[key],) = parts

    describe_plain_lora(config, joined_rank, scale, base)
    layers = {path.removeprefix(ADAPTER_PREFIX): adapters.peft.get_submodule(path) for path in ranks}
    name_targets(config, adapters.model, layers)
    return Adapter(config, weights)


def padded_lora_a(lora_a: Tensor, own_rank: int, rank: int) -> Tensor:
    """Pads A, [experts * own_rank, inputs], with zeros to `rank` rows per expert. A plain layer is one expert."""
    by_expert = lora_a.unflatten(0, (-1, own_rank)).movedim(1, -1)  # [experts, inputs, own_rank], for F.pad
    return F.pad(by_expert, (0, rank - own_rank)).movedim(-1, 1).flatten(0, 1)


def padded_lora_b(lora_b: Tensor, own_rank: int, rank: int) -> Tensor:
    """Pads B, [outputs, own_rank * experts], with columns of zeros to match `padded_lora_a`.

    PEFT reads B as [outputs, rank, experts], unlike A, so the added ranks of all experts come at the end.
    """
    experts = lora_b.shape[1] // own_rank
    return F.pad(lora_b.movedim(1, -1), (0, experts * (rank - own_rank))).movedim(-1, 1)


def describe_plain_lora(config: Any, rank: int, scale: float, base: str) -> None:
    """Changes the config in place to that of a causal model's LoRA, with one rank and scale for all layers."""
    alpha = float(scale * rank)
    config.r = rank
    config.lora_alpha = int(alpha) if alpha.is_integer() else alpha
    config.use_rslora = False
    config.rank_pattern = {}
    config.alpha_pattern = {}
    config.init_lora_weights = True
    config.task_type = "CAUSAL_LM"
    config.inference_mode = True
    config.base_model_name_or_path = base
    config.auto_mapping = None


def name_targets(config: Any, model: Any, layers: dict[str, nn.Module]) -> None:
    """Sets the config's target modules and parameters to exactly these LoRA layers."""
    modules, parameters = [], []
    for path, layer in layers.items():
        if hasattr(layer, "parameter_name"):  # a LoRA on a bare parameter, such as the experts' weights
            # PEFT nests one wrapper for each parameter of a module, so an inner wrapper's path ends in .base_layer.
            parameters.append(f"{path.replace('.base_layer', '')}.{layer.parameter_name}")
        else:
            modules.append(path)
    config.target_modules = target_names(model, modules)
    config.target_parameters = sorted(parameters) or None
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None


def target_names(model: Any, paths: list[str]) -> list[str]:
    """Returns `target_modules` for the layers at these paths: short names such as q_proj, if they match no other layer.

    A multimodal model always gets whole paths. Loading the adapter onto that model's text-only class then fails,
    instead of silently loading only some of the LoRAs.
    """
    if model_class(model.config) is transformers.AutoModelForCausalLM:
        short_names = {path.rpartition(".")[2] for path in paths}
        members = itertools.chain(model.named_modules(), model.named_parameters())  # experts are parameters
        matched = {path for path, _ in members if path.rpartition(".")[2] in short_names}
        return sorted(short_names if matched == set(paths) else paths)
    if "lm_head" in paths:  # the text-only class has an lm_head too, so the guard is needed to make loading fail
        return [*sorted(paths), TEXT_CLASS_GUARD]
    return sorted(paths)


# ---- src/model/roles.py ----------------------------------------------------------------------------------------------
# A role: a network with some of its adapters, and perhaps a head that gives numbers.


class Role(NamedTuple):
    """A network with some of its adapters active, as the policy, the reference, the reward or the value.

    The `head`, if there is one, maps a token's hidden state to a number.
    """

    network: Network
    adapters: tuple[str, ...] = ()
    head: nn.Linear | None = None

    def activate(self) -> Network:
        self.network.activate(self.adapters)
        return self.network

    def make_way_for(self, other: "Role") -> None:
        """Moves this role's network to the host, unless `other` uses the same network."""
        if self.network is not other.network:
            self.network.park()

    def apply_head(self, hidden: Tensor) -> Tensor:
        assert self.head
        return self.head(hidden.float()).squeeze(-1)

    def numbers(self, examples: Sequence[Example]) -> Tensor:
        """Returns the head's output at the state before each answer token, [tokens]."""
        return self.apply_head(self.activate().hidden_states(examples))

    def last_numbers(self, examples: Sequence[Example]) -> Tensor:
        """Returns the head's output after each answer's last token, [answers].

        The last token is found by length: a search for padding would stop early where pad is EOS.
        """
        # A pass gives the state before each answer token. A dummy token is appended to get the state after the last.
        longer = [Example(prompt, tuple(np.append(answer, 0) for answer in answers)) for prompt, answers in examples]
        ends = np.cumsum([len(answer) for _, answer in sequences_of(longer)]) - 1
        hidden = self.activate().hidden_states(longer)
        return self.apply_head(hidden[to_device([ends], self.network.device)])


def make_head(network: Network, weight: Tensor | None, name: str, *, train: bool) -> nn.Linear:
    """Builds a linear head with one output. Its weight is `weight`, or else zero. `name` is for error messages."""
    width = getattr(network.config, "word_embed_proj_dim", network.config.hidden_size)  # OPT projects its output
    head = nn.Linear(width, 1, bias=False, device=network.device)
    if weight is not None and weight.shape != head.weight.shape:
        raise UserError(f"{name}: its head has the shape {list(weight.shape)}, not {list(head.weight.shape)}.")
    head.weight.data.copy_(torch.zeros(()) if weight is None else weight)
    return head.requires_grad_(train)


# ---- src/model/memory.py ---------------------------------------------------------------------------------------------
# Decides how many tokens a forward pass takes, and how many layers are checkpointed.
#
# An example is a prompt with its answers. A role, such as the policy or the reward, is a network with some of its
# adapters active, and roles may share a network. To checkpoint a layer is to recompute it in the backward pass.

PASS_SHARE = 0.75  # of the memory that the weights and the optimizer leave; the rest is lost to fragments
OPTIMIZER_COPIES = 3  # of each trained weight: its gradient and Adam's two moments
HEAD_BYTES = 2**30  # for a chunk of logits
BACKWARD_LAYERS = 2  # the backward pass also holds a recomputed layer, and that layer's gradients
PROBE_LENGTH = 32  # tokens, of the shorter of the two passes that measure memory
RECURRENT_PROBE_LENGTH = 64  # recurrent layers pad to chunks of this many tokens, so a shorter pass shows no growth
GPU_SATURATING_TOKENS = 16384  # longer rows cost memory and gain no speed
CPU_SATURATING_TOKENS = 1024
OVERHEAD_FACTOR = 2  # in a worthwhile pass, the tokens take this many times the memory of the fixed cost
SMALLEST_BUDGET = 256  # tokens. At or below this budget, running out of memory checkpoints all layers
OPEN_GROUPS = 8  # how many of the newest micro-batches are searched for room for an example


def saved_bytes(network: Network, tokens: int) -> int:
    """Measures the bytes that a forward pass over `tokens` tokens keeps for the backward pass, weights aside."""
    kept = {}

    def keep(tensor: Tensor) -> None:
        """Notes the size of a saved tensor's storage, once for all tensors that share the storage."""
        origin = tensor if tensor._base is None else tensor._base  # a view's `_base` is the tensor that it views
        if not isinstance(origin, nn.Parameter):
            kept[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        network.hidden_states([network.random_example(tokens, 1)])  # a prompt of `tokens`, and an answer of one token
    return sum(kept.values())


class PassCost:
    """The memory that a training pass takes, extrapolated from two short passes."""

    def __init__(self, network: Network) -> None:
        has_only_attention = network.path == ForwardPath.PACKED and not network.delta_layers
        length = PROBE_LENGTH if has_only_attention else RECURRENT_PROBE_LENGTH
        length = min(length, context_length(network.config) // 2)
        trained = sum(local_part(weight).nbytes for weight in network.model.parameters() if weight.requires_grad)
        self.room = PASS_SHARE * (free_memory(network.device) - OPTIMIZER_COPIES * trained) - HEAD_BYTES
        self.layers = max(len(network.layers), 1)
        self.input_bytes = network.config.hidden_size * network.dtype.itemsize  # a token, in a checkpointed layer

        # The bytes are taken to be linear in the tokens. These two points give the slope, and the value at 0 tokens.
        short = saved_bytes(network, length)
        long = saved_bytes(network, 2 * length)
        self.token_bytes = max(long - short, 1) / length / self.layers  # in each layer
        self.fixed_bytes = max(2 * short - long, 0) / self.layers  # at any length, such as a cast of the weights

    @property
    def overhead_tokens(self) -> int:
        """How many tokens take as much memory as a pass's fixed cost."""
        return int(self.fixed_bytes / self.token_bytes)

    def fitting_tokens(self, checkpointed: int) -> int:
        """Returns how many tokens fit in a pass. `checkpointed` is the number of checkpointed layers."""
        live = self.layers - checkpointed + BACKWARD_LAYERS
        bytes_a_token = live * self.token_bytes + checkpointed * self.input_bytes
        return max(int((self.room - live * self.fixed_bytes) / bytes_a_token), 1)

    def fewest_checkpoints(self, tokens: int) -> int:
        """Returns the fewest layers to checkpoint for `tokens` to fit, or all layers if no fewer will do."""
        for count in range(self.layers):
            if self.fitting_tokens(count) >= tokens:
                return count
        return self.layers


def recomputed(forward: Forward, *inputs: object, **options: object) -> object:
    """Runs `forward` with gradient checkpointing, if gradients are on."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(functools.partial(forward, **options), *inputs, use_reentrant=False)


def rows_by_example(examples: Sequence[Example], outputs: Sequence[tuple[list[int], Tensor]]) -> list[Tensor]:
    """Splits the micro-batches' outputs into a tensor for each example, on the host. Each example has one answer.

    Each of `outputs` is a pair: the indices of a micro-batch's examples, and a tensor with a row for each answer token.
    """
    results: dict[int, Tensor] = {}
    for indices, rows in outputs:
        lengths = [len(examples[index].answers[0]) for index in indices]
        results |= zip(indices, rows.cpu().split(lengths), strict=True)
    return [results[index] for index in range(len(examples))]


class MemoryPlan:
    """Checkpoints only as many layers as a worthwhile pass needs, then fills the memory that is left."""

    def __init__(self, roles: Sequence[Role], longest: Example, options: TrainingOptions) -> None:
        """`longest` is the longest example that a pass must fit."""
        self.options = options
        self.checkpointed: dict[Network, int] = {}  # how many of each network's first layers are checkpointed
        self.first = roles[0].network
        saturating = GPU_SATURATING_TOKENS if is_gpu(self.first.device) else CPU_SATURATING_TOKENS
        fitting = []
        for role in roles:
            if role.network not in self.checkpointed:
                fitting.append(self.plan_for(role.activate(), longest, saturating))
        roles[0].activate()
        self.limit = options.micro_batch_tokens or min(fitting)  # the most tokens that fit in a pass
        self.budget = options.micro_batch_tokens or min(self.limit, saturating)  # the tokens to fill a pass to

    def plan_for(self, network: Network, longest: Example, saturating: int) -> int:
        """Checkpoints as many layers as the network needs, and returns how many tokens then fit in a pass.

        `saturating` is the number of tokens beyond which a longer pass is no faster.
        """
        # Past `rope_switch` tokens longrope changes its frequencies, so long and short sequences need separate passes.
        # Sharded processes can't have those, since each must make the same number of passes.
        if network.sharded and network.tokens([longest]) > network.rope_switch:
            raise UserError(
                f"--shard needs equal passes, which this model has only up to {network.rope_switch} tokens."
            )
        cost = PassCost(network)
        # A pass should hold enough tokens to outweigh its fixed cost, such as dequantizing experts.
        worthwhile = self.options.micro_batch_tokens or min(OVERHEAD_FACTOR * cost.overhead_tokens, saturating)
        needed = cost.fewest_checkpoints(max(network.tokens([longest]), worthwhile))
        count = {"on": cost.layers, "off": 0, "auto": needed}[self.options.gradient_checkpointing]
        self.checkpoint_layers(network, min(count, len(network.layers)))
        return cost.fitting_tokens(self.checkpointed[network])

    def checkpoint_layers(self, network: Network, count: int) -> None:
        """Has the first `count` layers recomputed in the backward pass.

        transformers' own switch needs training mode, and torch's `checkpoint_wrapper` renames the weights.
        """
        done = self.checkpointed.get(network, 0)
        for layer in network.layers[done:count]:
            replace_forward(layer, wrapped_forward(layer, recomputed))
        self.checkpointed[network] = max(count, done)

    def state(self) -> list[tuple[int, int]]:
        """Returns the token budget and the number of checkpointed layers, for each network."""
        return [(self.budget, count) for count in self.checkpointed.values()]

    def restore(self, state: list[tuple[int, int]]) -> None:
        """Restores the `state` of a resumed run, so that its passes, and hence its rounding, stay the same."""
        budgets, counts = zip(*state, strict=True)
        saved_budget = self.options.micro_batch_tokens or budgets[0]
        if saved_budget < self.budget:  # memory was short then, so the budget was also the limit
            self.limit = saved_budget
        self.budget = saved_budget
        if self.options.gradient_checkpointing == "auto":
            for network, count in zip(list(self.checkpointed), counts, strict=True):
                self.checkpoint_layers(network, count)

    def group(self, network: Network, examples: Sequence[Example]) -> list[list[int]]:
        """Packs the examples' indices into groups within the token budget. An example over budget goes alone."""
        groups: list[list[int]] = []
        longest_first = sorted(range(len(examples)), key=lambda index: -network.tokens([examples[index]]))
        for index in longest_first:
            for group in groups[-OPEN_GROUPS:]:
                if network.tokens([examples[member] for member in (*group, index)]) <= self.budget:
                    group.append(index)
                    break
            else:
                groups.append([index])
        # Prompts that begin alike become neighbours, so that a packed pass computes a shared prefix only once.
        return [sorted(group, key=lambda index: examples[index].prompt.tobytes()) for group in groups]

    def micro_batches(self, network: Network, examples: Sequence[Example]) -> Iterator[list[int]]:
        """Yields the examples' indices for each micro-batch.

        Sharded processes must make equally many passes, so a process with fewer micro-batches adds idle passes.
        """
        groups = self.group(network, examples)
        passes = max(gather([len(groups)])) if network.sharded else len(groups)
        yield from groups
        idle_passes = passes - len(groups)
        for _ in range(idle_passes):
            hidden = network.hidden_states([network.random_example(2, 1)])  # a 2-token prompt and a 1-token answer
            if hidden.requires_grad:
                (0 * hidden.sum()).backward()

    def sequence_batches(
        self, network: Network, examples: Sequence[Example]
    ) -> Iterator[tuple[list[int], list[Example]]]:
        """Splits one-answer examples into micro-batches, and yields each as (indices in `examples`, joined examples).

        Neighbours with the same prompt are joined into one example with several answers, as far as memory allows.
        """
        joined: list[Example] = []
        members: list[list[int]] = []  # for each joined example, the indices of its parts in `examples`
        for index, example in enumerate(examples):
            if joined and np.array_equal(example.prompt, joined[-1].prompt):
                longer = Example(example.prompt, joined[-1].answers + example.answers)
                if network.tokens([longer]) <= self.limit:
                    joined[-1] = longer
                    members[-1].append(index)
                    continue
            joined.append(example)
            members.append([index])
        for group in self.micro_batches(network, joined):
            indices = [index for place in group for index in members[place]]
            yield indices, [joined[place] for place in group]

    def per_token(
        self, role: Role, examples: Sequence[Example], compute: Callable[[list[Example]], Tensor]
    ) -> list[Tensor]:
        """Runs `compute` in micro-batches, and returns each example's rows. `compute` gives a row an answer token."""
        outputs = [(indices, compute(part)) for indices, part in self.sequence_batches(role.activate(), examples)]
        return rows_by_example(examples, outputs)

    def retrying(self, work: Callable[[], T]) -> T:
        """Runs `work`. Each time memory runs out, shortens the passes or checkpoints all layers, and tries again.

        `work` must not wait for other processes.
        """
        before = self.limit, self.budget
        while True:
            with contextlib.suppress(torch.OutOfMemoryError):
                return work()
            for network in self.checkpointed:
                network.forget_failed_pass()
            with_layers_left = [network for network, count in self.checkpointed.items() if count < len(network.layers)]
            cannot_shrink = self.budget <= SMALLEST_BUDGET and not with_layers_left
            if cannot_shrink or self.first.sharded:  # other shards are in the middle of a pass
                raise UserError(
                    f"out of memory with {self}. Lower --micro-batch-tokens or the length limits, use --quantize nf4, "
                    "or take a larger GPU. Other lengths or weights need a new --output."
                )
            if self.budget > SMALLEST_BUDGET:
                self.limit = self.budget = self.budget // 2
            else:
                for network in with_layers_left:
                    self.checkpoint_layers(network, len(network.layers))
                self.limit, self.budget = before  # one long sequence may have been all that didn't fit
            torch.cuda.empty_cache()
            print(f"Out of memory: trying again with {self}.", flush=True)

    def __str__(self) -> str:
        count = self.checkpointed[self.first]
        return f"{self.budget} tokens a pass, {count} of {len(self.first.layers)} layers recomputed to save memory"


# ---- src/model/precision.py ------------------------------------------------------------------------------------------
# Finding the models that half precision harms.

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


# ---- src/model/policy.py ---------------------------------------------------------------------------------------------
# Building the policy and its reference on the base model.
#
# Each is a `Role`: a network, and the names of the adapters that are active when it runs.

FULL_FINETUNE_GAIN = 1000.0  # gives a full fine-tune about a thirtieth of a usual LoRA's highest learning rate
NEW_ROW_NORM = 3**-0.5  # the norm of a row of a new LoRA's A, which PEFT draws uniformly within ±1/sqrt(inputs)


class SideAdapter(NamedTuple):
    """The adapter of another role, such as the reward or the value, on the policy's base."""

    name: str
    adapter: Adapter
    trains: bool


class Start(NamedTuple):
    """What a run starts from."""

    base: Source
    frozen: Adapter | None  # --sft-adapter, beside which a new LoRA trains
    trained: Adapter | None  # --adapter, which trains further

    @staticmethod
    def read(options: ModelOptions) -> "Start":
        base = Source.find(options.base, "--base", options)
        if options.full_finetune and base.config.quantization_config:
            raise UserError(f"--full-finetune needs unquantized weights, and {base} is quantized.")
        frozen = read_sft_adapter(options.sft_adapter, options) if options.sft_adapter else None
        trained = read_adapter(options.adapter, "--adapter", options) if options.adapter else None
        return Start(base, frozen, trained)

    @property
    def adapter(self) -> Adapter | None:
        return self.trained or self.frozen

    def gain(self, options: ModelOptions) -> float:
        """How far a step of Adam moves a layer's output, for each unit of the learning rate: scale times rank.

        The run's highest learning rate is divided by this gain.
        """
        if options.full_finetune:
            return FULL_FINETUNE_GAIN
        if not self.trained:  # a new LoRA, whose scale is alpha / r, or alpha / sqrt(r) with --rslora
            return options.lora_alpha * (math.sqrt(options.lora_r) if options.rslora else 1)
        return lora_scale(self.trained.config) * norm_weighted_rank(self.trained)


def norm_weighted_rank(adapter: Adapter) -> float:
    """Returns the mean rank of the adapter's layers, where a row of A with twice a new row's norm counts as two rows.

    The config alone can mislead: an adapter joined from several LoRAs has scale 1, with the real scales inside A.
    """
    config = adapter.config
    highest_rank = max([config.r, *config.rank_pattern.values()])
    layer_ranks = []
    for key, lora_a in adapter.weights.items():
        if "lora_A" in key:
            rows = min(len(lora_a), highest_rank)  # the A of stacked experts holds the rows of every expert
            mean_row_norm = lora_a.float().norm(dim=-1).mean().item()
            layer_ranks.append(rows * mean_row_norm / NEW_ROW_NORM)
    return float(np.mean(layer_ranks)) if any(layer_ranks) else config.r


class RoleAdapters(NamedTuple):
    policy: tuple[str, ...]
    reference: tuple[str, ...]  # the model as it is at step 0 or, with --eval-only, what the adapter was trained from


def add_policy_adapters(adapters: Adapters, start: Start, options: Options) -> RoleAdapters:
    """Adds the policy's and the reference's adapters to the model, and returns the names that each role uses."""
    torch.manual_seed(options.training.seed)
    if start.trained:
        adapters.load("policy", start.trained, train=True)
        reference = start.frozen if options.training.eval_only else start.trained
        if not reference:
            return RoleAdapters(policy=("policy",), reference=())
        adapters.load("start", reference, train=False)
        return RoleAdapters(policy=("policy",), reference=("start",))

    if not start.frozen:
        adapters.add("policy", new_lora_config(adapters.model, options.model), train=True)
        return RoleAdapters(policy=("policy",), reference=())
    # The new LoRA skips the layers that the SFT adapter replaces whole, which are that adapter's `modules_to_save`.
    config = new_lora_config(adapters.model, options.model, saved_whole=start.frozen.config.modules_to_save or [])
    adapters.load("start", start.frozen, train=False)
    adapters.add("policy", config, train=True)
    return RoleAdapters(policy=("start", "policy"), reference=("start",))


def full_finetune_roles(
    model: Any, options: ModelOptions, text: Tokens, shard_to: torch.device | None
) -> tuple[Role, Role]:
    """Returns the policy and the reference of a full fine-tune, on separate networks.

    The reference keeps the loaded weights. `model` becomes the policy, and trains fp32 copies of the weights.
    `shard_to` is this process's device with --shard, and otherwise None.
    """
    # With this dict as its memo, deepcopy reuses the weights' storage, so the twin's weights take no new memory.
    shared_weights = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
    twin = copy.deepcopy(model, shared_weights)
    # The policy runs its linear layers in the compute type, such as bf16, and uses its other weights in fp32. The
    # reference must do the same to give the same outputs at step 0.
    for layer in twin.modules():
        if not isinstance(layer, nn.Linear):
            for weight in layer.parameters(recurse=False):
                is_sharded_expert_stack = shard_to and weight.ndim >= 3  # which FSDP gathers in the compute type
                if not is_sharded_expert_stack:
                    weight.data = weight.data.float()
    reference = fastest_network(Adapters(twin), options, text, shard_to)

    trained = set(text_weights(model).values())
    for weight in trained:
        weight.requires_grad_(True)
        # `move_to` turns a trainable weight into an fp32 copy, even on the same device. With --shard, `move_to` runs
        # later, a layer at a time.
        if not shard_to:
            move_to(weight.device, [weight])
    return Role(fastest_network(Adapters(model), options, text, shard_to)), Role(reference)


def load_policy(
    start: Start,
    options: Options,
    device: torch.device,
    text: Tokens,
    others: Sequence[SideAdapter] = (),
    trial_texts: Sequence[Tokens] = (),
) -> tuple[Role, Role]:
    """Loads the policy and the reference. Their fast forward pass is compared with the model's own on `text`.

    Raises NeedsFloat32 if the loss on `trial_texts` is much higher in half precision than in float32.
    """
    if options.model.full_finetune and others:
        raise UserError(f"{others[0].adapter.source} needs a base that stays as it is, unlike that of --full-finetune.")
    shard_to = device if options.model.shard else None
    # A model that will be sharded, or moved to a TPU, starts on the host.
    first_device = device if is_gpu(device) and not shard_to else torch.device("cpu")
    model = load_model(start.base, options.model, first_device)
    if trial_texts:
        check_half_precision(model, trial_texts)
    if options.model.full_finetune:
        return full_finetune_roles(model, options.model, text, shard_to)

    adapters = Adapters(model, options.model.lora_dropout)
    names = add_policy_adapters(adapters, start, options)
    for other in others:
        adapters.load(other.name, other.adapter, train=other.trains)
    adapters.use(names.policy)
    network = fastest_network(adapters, options.model, text, shard_to)
    return Role(network, names.policy), Role(network, names.reference)


# ---- src/output/verdict.py -------------------------------------------------------------------------------------------
# What a run was worth, and what to change.
#
# The start is the model before training. The result is the step whose weights are kept: the last step, an earlier and
# better step, or step 0. The rate is the learning rate.
#
# The distance between two models is measured on a few answers. Each answer gives the largest change of any token's
# log-probability, and the distance is the root mean square of these changes.

History = Sequence[Mapping[str, float]]  # each step's metrics

# The distance from the start at which a model has moved. Rounding in bf16 gives up to 0.7. RL changes fewer tokens,
# so its threshold is lower.
MOVED_NATS = {"loss": 2.0, "kl": 1.0, "reward": 1.0}
LARGE_FALL_SHARE = 0.2  # a held-out loss that falls by more than this share shows a move, at any distance
ENOUGH_HELD_OUT = 10  # examples
OVERFITTED_SHARE = 0.7  # a training loss below this share of the held-out loss comes from learning by heart
LEAST_FALL_SHARE = 0.1  # of the training loss, where nothing is held out
CLEAR_ERRORS = 2  # a change of more standard errors than this is unlikely to be chance
AGREEING_SHARE = 0.5  # a held-out gain agrees with training if it may be this share of the training reward's rise
RATE_CHANGE = 4  # what the advice multiplies or divides the rate by
HARM_RATE_CHANGE = 10  # where no evaluation beat the start
LOWER_RATE = "a lower rate"  # a placeholder in advice, which the verdict replaces with --lr and a number


class Finding(NamedTuple):
    """Something that is wrong with the result, and what to train again with."""

    text: str
    advice: str = LOWER_RATE


class Trend(NamedTuple):
    """A training metric's mean over the first and the last quarter of the steps, and the error of their difference."""

    first: float
    last: float
    error: float

    @staticmethod
    def of(history: History, name: str) -> "Trend":
        values = [line[name] for line in history if name in line] or [0.0]
        quarter = math.ceil(len(values) / 4)
        first, last = values[:quarter], values[-quarter:]
        error = math.inf  # one value has no variance to estimate the error from
        if quarter > 1:  # the two means' squared standard errors add up. The - 1 is Bessel's correction
            error = math.sqrt((np.var(first) + np.var(last)) / (quarter - 1))
        return Trend(float(np.mean(first)), float(np.mean(last)), error)


class HeldOut(NamedTuple):
    """The held-out loss or reward."""

    start: float
    result: float
    last: float  # at the last step
    error: float  # the standard error of the result's difference from the start
    examples: int
    has_improved: bool  # from the start to the result, clearly
    has_worsened: bool


class Verdict(NamedTuple):
    """A run's figures. As a string, it is the sentences that say what the run gained and what to try next."""

    metric: str  # "loss", "kl" or "reward"
    history: History
    result_step: int
    held_out: HeldOut | None
    distance: float  # of the last step from the start, in nats
    rate: float | None  # None where nothing was trained
    is_rate_measured: bool = False  # whether the run found the highest safe rate by trying updates
    damage: Sequence[Finding] = ()  # faults in the model's answers
    lacks: str = ""  # what the steps lacked, if they had nothing to learn from

    def __str__(self) -> str:
        return " ".join([self.headline(), *self.remarks()])

    def headline(self) -> str:
        """Returns the first judgement that applies, with its evidence and any advice."""
        evidence = self.evidence()
        if self.has_done_harm:
            return f"The run did harm: {evidence}. Train again with {self.advice_after_a_fall()}."
        if self.damage:
            findings = ", and ".join(finding.text for finding in self.damage)
            advice = self.damage[0].advice.replace(LOWER_RATE, self.lower_rate())
            return f"Damaged: {findings}; {evidence}. Train again with {advice}."
        if not self.has_moved:
            text = f"Barely moved: the model is {self.distance:.1f} nats from its start, and {evidence}."
            if self.rate is None:  # the model was only evaluated
                return text
            return f"{text} Train again with {self.lacks or self.higher_rate()}."
        if self.is_the_start:
            advice = self.lacks or f"more or cleaner data, or with {self.lower_rate()}"
            return f"The run did harm, or at best gained nothing: {evidence}. Train again with {advice}."
        if self.has_learned:
            return f"Learned: {evidence}."
        if self.held_out and self.held_out.examples < ENOUGH_HELD_OUT:
            return f"Moved, to unknown effect: {evidence}."
        advice = self.lacks or f"{self.lower_rate()}, or with more or cleaner data"
        return f"Moved and gained nothing: {evidence}. Train again with {advice}."

    def remarks(self) -> list[str]:
        """Returns further sentences: on overfitting, on which step is the result, and on too few held-out examples."""
        held_out = self.held_out
        if not held_out:
            return []
        remarks = []
        if self.has_overfitted:
            remarks.append(f"It overfitted: the training loss fell to {self.trend.last:.3f}.")
        if self.is_the_start:
            remarks.append("The result is the model as it started.")
        elif self.result_step < self.last_step:
            remarks.append(
                f"The result is step {self.result_step}, since the held-out {self.metric} was {held_out.last:.3f} by "
                f"step {self.last_step}. To avoid that, train with {self.advice_after_a_fall()}."
            )
        if held_out.examples < ENOUGH_HELD_OUT:
            remarks.append(
                f"Too few examples are held out to be sure: get {ENOUGH_HELD_OUT} or more with --eval-fraction or "
                "--eval-data."
            )
        return remarks

    def evidence(self) -> str:
        """Returns a clause that says how the held-out metric changed, or else how the training metric did."""
        trend = self.trend
        held_out = self.held_out
        training = f"the training {self.metric} went from {trend.first:.3f} to {trend.last:.3f}"
        if not held_out:
            return f"{training}, with nothing held out"
        end = held_out.last if self.is_the_start else held_out.result
        examples = "1 example" if held_out.examples == 1 else f"{held_out.examples} examples"
        change = f"{end - held_out.start:+.3f} ± {held_out.error:.3f}"
        text = f"the held-out {self.metric} went from {held_out.start:.3f} to {end:.3f} ({change})"
        if self.metric == "reward" and self.rate:  # without a rate, nothing was trained
            return f"{text} on {examples}, and {training}"
        return f"{text} on {examples}"

    @property
    def last_step(self) -> int:
        return int(self.history[-1]["step"])

    @property
    def is_the_start(self) -> bool:
        """Whether the run has trained, and its result is still the model that it began with."""
        return self.result_step == 0 and self.last_step > 0

    @property
    def has_done_harm(self) -> bool:
        return bool(self.held_out and self.held_out.has_worsened)

    @property
    def trend(self) -> Trend:
        return Trend.of(self.history, self.metric)

    @property
    def has_moved(self) -> bool:
        """Whether the model differs enough from its start, by its distance or by what it has gained."""
        held_out = self.held_out
        if held_out and self.metric != "reward" and held_out.result < (1 - LARGE_FALL_SHARE) * held_out.start:
            return True
        if self.metric == "reward" and self.has_learned:  # changing a few decisive tokens may be enough
            return True
        return self.distance > MOVED_NATS[self.metric]

    @property
    def has_learned(self) -> bool:
        """Whether the held-out metric has clearly improved. Failing that, the training metric may show learning."""
        trend = self.trend
        held_out = self.held_out
        if held_out and held_out.has_improved:
            return True
        if self.metric != "reward":
            return not held_out and trend.last < (1 - LEAST_FALL_SHARE) * trend.first
        # A few held-out prompts prove little alone, so a clear rise in training counts if the held-out gain agrees.
        rise = trend.last - trend.first
        is_clear = rise > CLEAR_ERRORS * trend.error
        if not held_out:
            return is_clear
        gain = held_out.result - held_out.start
        highest_plausible_gain = gain + CLEAR_ERRORS * held_out.error
        agrees = gain > 0 and highest_plausible_gain >= AGREEING_SHARE * rise
        return is_clear and agrees

    @property
    def has_overfitted(self) -> bool:
        """Whether the held-out loss has stopped improving, and the training loss is far below it."""
        held_out = self.held_out
        if not held_out or self.metric != "loss" or not self.rate:
            return False
        has_peaked = self.result_step < self.last_step or not held_out.has_improved
        return has_peaked and self.trend.last < OVERFITTED_SHARE * min(held_out.start, held_out.last)

    def advice_after_a_fall(self) -> str:
        """Returns what to train with next, after the held-out metric has got worse."""
        if self.has_overfitted:
            return "fewer --epochs or more data"
        if not self.has_moved:  # even a small change did harm, so the data is at fault and not the rate
            return "data that agrees with the held-out data"
        return self.lower_rate(HARM_RATE_CHANGE if self.has_done_harm else RATE_CHANGE)

    def lower_rate(self, change: float = RATE_CHANGE) -> str:
        return f"--lr {self.rate / change:.2g}" if self.rate else "a lower --lr"

    def higher_rate(self) -> str:
        """Returns the flags that would move the model further: more steps or, unless it was measured, a higher --lr."""
        assert self.rate
        more_steps = f"--max-steps {RATE_CHANGE * self.last_step}"
        if self.is_rate_measured:
            return f"{more_steps}, unless the start is as good as this data asks"
        return f"--lr {self.rate * RATE_CHANGE:.2g} or {more_steps}"


LOST_VARIETY_SHARE = 0.05  # of the entropy
SHORT_RESPONSE = 16  # tokens. Low entropy is normal in a response this short
ONE_RESPONSE_SHARE = 0.9  # of the episodes
COLLAPSE_FACTOR = 1.5  # an early share within this factor of ONE_RESPONSE_SHARE was high before any training
MORE_CUT_OFF_SHARE = 0.4  # of the episodes


def rollout_damage(history: History) -> list[Finding]:
    """Finds faults in the training episodes, whatever their reward: lost variety, or responses that don't end."""
    entropy = Trend.of(history, "entropy")
    length = Trend.of(history, "response_length")
    commonest = Trend.of(history, "commonest_share")  # the share of episodes with a step's commonest response
    cut_off = Trend.of(history, "cut_off")  # the share of responses that reach the token limit
    findings = []
    # If one response was already very common at first, training is not to blame.
    began_varied = COLLAPSE_FACTOR * commonest.first < ONE_RESPONSE_SHARE
    if began_varied and commonest.last > ONE_RESPONSE_SHARE:
        findings.append(Finding(f"{commonest.last:.0%} of the late episodes are one response, whatever the prompt"))
    elif entropy.last < LOST_VARIETY_SHARE * entropy.first and length.last > SHORT_RESPONSE:
        findings.append(
            Finding(f"the responses lost their variety (entropy {entropy.first:.2f} to {entropy.last:.2f})")
        )
    if cut_off.last - cut_off.first > MORE_CUT_OFF_SHARE:
        text = f"{cut_off.last:.0%} of the late responses no longer end, against {cut_off.first:.0%} at first"
        findings.append(Finding(text, "a higher --max-new-tokens, or a reward for ending"))
    return findings


# ---- src/output/report.py --------------------------------------------------------------------------------------------
# What a run did: sample answers, curves and a verdict.
#
# The trained model is compared with a reference model. A `Finding` is a fault for the run's closing verdict, with advice
# that is by default a lower learning rate. `targets` are the data's answers to the prompts.

SAMPLE_TOKENS = 48
JUDGED_SAMPLES = 8  # at least so many answers are looked at, however few are shown
FEWEST_TO_JUDGE = 4  # fewer answers may be the same, or all long, by chance
CLEAR_RISE_SHARE = 0.25  # a fault's count must rise by at least this share of all the answers,
CLEAR_RISE_COUNT = 2  # and by at least this number
SHORT_TARGET_TOKENS = SAMPLE_TOKENS // 2  # an answer of this length ends well within SAMPLE_TOKENS
EXPECTED_ENDING_SHARE = 0.5  # endings are judged only where this share of the answers should end
STILL_ENDING_SHARE = 0.25  # endings are lost if at most this share of the expected endings remain
LONG_ANSWER_TOKENS = 256  # an answer that ends within this many tokens has grown, but not lost its ending
NGRAM_TOKENS = 4
FEWEST_NGRAMS = 8
DISTINCT_NGRAM_SHARE = 2 / 3  # an answer repeats itself if at most this share of its n-grams are distinct
PANEL_INCHES = (4, 3.2)
CURVES_DPI = 110


@torch.no_grad()
def greedy_answers(
    role: Role, prompts: list[Tokens], settings: dict[str, Any], length: int = SAMPLE_TOKENS
) -> list[Tokens]:
    """Answers with transformers' own `generate` and the saved stop tokens, as a user of the result would.

    `role` is a model with some of its adapters active, and `settings` is the content of its generation_config.json.
    """
    network = role.activate()
    stops = settings["eos_token_id"]
    ids, mask = pad_left(prompts, network.device)
    config = transformers.GenerationConfig.from_dict(settings)
    room = context_length(network.config) - ids.shape[1]
    config.update(max_new_tokens=max(min(length, room), 1), do_sample=False, pad_token_id=stops[0])
    with network.unpacked() as model:  # with transformers' own attention in place of our packed one
        output = model.generate(ids, config, attention_mask=mask)
    return [up_to_first_stop(row, stops) for row in output[:, ids.shape[1] :].cpu().numpy()]


def up_to_first_stop(ids: Tokens, stops: list[int]) -> Tokens:
    places = np.flatnonzero(np.isin(ids, stops))
    return ids[: places[0] + 1] if len(places) else ids


def repeats_itself(ids: Tokens) -> bool:
    """Whether too few of the answer's n-grams are distinct."""
    ngrams = [tuple(ids[at : at + NGRAM_TOKENS]) for at in range(len(ids) - NGRAM_TOKENS + 1)]
    return len(ngrams) >= FEWEST_NGRAMS and len(set(ngrams)) <= DISTINCT_NGRAM_SHARE * len(ngrams)


class Answers(NamedTuple):
    """One model's answers to the sample prompts."""

    ids: list[Tokens]
    stops: list[int]  # the ids that end an answer
    rewards: list[float]  # empty where the run has no reward

    def counts(self) -> dict[str, int]:
        """Counts the answers that end, that repeat themselves and that are empty. Messages quote the keys."""
        return {
            "end": sum(ids[-1] in self.stops for ids in self.ids),
            "repeat themselves": sum(map(repeats_itself, self.ids)),
            "are empty": sum(len(ids) == 1 and ids[0] in self.stops for ids in self.ids),
        }

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.counts().items())
        length = np.mean(list(map(len, self.ids)))
        answers = f"{len(self.ids)} greedy answers of up to {SAMPLE_TOKENS} tokens"
        return f"of {answers}, {counts}. They average {length:.0f} tokens."


def sample_damage(
    reference: Answers, trained: Answers, targets: Sequence[Tokens], long_answers: Callable[[], list[Tokens]]
) -> list[Finding]:
    """Finds the faults that training has brought into the sample answers.

    `targets` are empty in RL. `long_answers` samples the trained model again, with room for LONG_ANSWER_TOKENS.
    """
    findings = risen_faults(reference, trained)
    if len(trained.ids) >= FEWEST_TO_JUDGE:
        findings += collapse(reference, trained, targets)
        findings += lost_endings(reference, trained, targets, long_answers)
    return findings


def risen_faults(reference: Answers, trained: Answers) -> list[Finding]:
    """Returns a finding for each fault that training has made clearly commoner: repetition, and empty answers."""
    before = reference.counts()
    after = trained.counts()
    count = len(trained.ids)
    clear_rise = max(CLEAR_RISE_COUNT, CLEAR_RISE_SHARE * count)
    return [
        Finding(f"{after[name]} of {count} sampled answers {name}, against {before[name]} before")
        for name in ("repeat themselves", "are empty")
        if after[name] - before[name] >= clear_rise
    ]


def collapse(reference: Answers, trained: Answers, targets: Sequence[Tokens]) -> list[Finding]:
    """Returns a finding if the model gives one answer to every prompt, unless the reference or the data does too."""
    if not are_alike(trained.ids) or are_alike(reference.ids) or are_alike(targets):
        return []
    advice = f"more answers that follow from their prompts, or {LOWER_RATE}" if targets else LOWER_RATE
    return [Finding(f"it gives one answer to all {len(trained.ids)} sampled prompts", advice)]


def lost_endings(
    reference: Answers, trained: Answers, targets: Sequence[Tokens], long_answers: Callable[[], list[Tokens]]
) -> list[Finding]:
    """Returns a finding if answers that used to end no longer do, even within LONG_ANSWER_TOKENS.

    Endings are expected only for short `targets`: a model that has learned long answers may well exceed SAMPLE_TOKENS.
    `long_answers` samples the trained model again, with room for LONG_ANSWER_TOKENS.
    """
    count = len(trained.ids)
    ended_before = reference.counts()["end"]
    short_targets = sum(len(target) <= SHORT_TARGET_TOKENS for target in targets)
    expected_endings = min(ended_before, short_targets)
    too_few = STILL_ENDING_SHARE * expected_endings
    if expected_endings < EXPECTED_ENDING_SHARE * count or trained.counts()["end"] > too_few:
        return []
    endings = trained._replace(ids=long_answers()).counts()["end"]
    if endings > too_few:
        return []
    return [Finding(f"its answers no longer end: {endings} of {count} do, against {ended_before} before")]


def are_alike(answers: Sequence[Tokens]) -> bool:
    return len({tuple(ids) for ids in answers}) == 1


def indented(text: str) -> str:
    """Indents text as a Markdown code block, so that none of it can turn into markup."""
    return "".join(f"    {printable(line)}\n" for line in text.splitlines())


def samples_page(prompts: list[Tokens], sides: Mapping[str, Answers], chat: Chat, source: str) -> str:
    """Returns samples.md: each prompt with each model's answer.

    `sides` maps a model's name to its answers. `source` is "held-out" or "training".
    """
    text = f"# Greedy answers of up to {SAMPLE_TOKENS} tokens to {source} prompts\n"
    for index, prompt in enumerate(prompts):
        text += f"\n## Prompt {index + 1}\n\n{indented(chat.tokenizer.decode(prompt))}"
        for name, answers in sides.items():
            reward = f", reward {answers.rewards[index]:.3f}" if answers.rewards else ""
            text += f"\n### {name}{reward}\n\n{indented(chat.decode_after(prompt, answers.ids[index]))}"
    return text


def episodes_page(sides: Mapping[str, Sequence[tuple[Tokens, float]]], chat: Chat, source: str) -> str:
    """Returns samples.md for episodes of several turns.

    `sides` maps a model's name to its episodes, one for each prompt. An episode is (all tokens, reward).
    """
    text = f"# Episodes of {source} prompts\n"
    for number, episodes in enumerate(zip(*sides.values(), strict=True), 1):
        text += f"\n## Prompt {number}\n"
        for name, (ids, reward) in zip(sides, episodes, strict=True):
            text += f"\n### {name}, reward {reward:.3f}\n\n{indented(chat.tokenizer.decode(ids))}"
    return text


def draw_curves(history: list[dict[str, float]], names: Sequence[str], path: Path) -> None:
    """Draws a panel for each of the metrics in `names`, with its training and its held-out curve, as a PNG.

    `history` has each step's metrics.
    """
    from matplotlib.figure import Figure

    width, height = PANEL_INCHES
    figure = Figure((width * len(names), height), layout="constrained")
    (panels,) = figure.subplots(1, len(names), squeeze=False)
    for name, axes in zip(names, panels, strict=True):
        for key, label, style in ((name, "training", "-"), (f"eval_{name}", "held out", "o-")):
            points = [(line["step"], line[key]) for line in history if key in line]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=name.replace("_", " "), xlabel="step")
        axes.locator_params("x", integer=True)
        axes.legend()
    figure.savefig(path, format="png", dpi=CURVES_DPI)


# ---- src/output/card.py ----------------------------------------------------------------------------------------------
# The model card, with the code that loads the result and the commands that serve it.
#
# `base` is the base model. Its `commit` is None for a local folder. Its `whole_config` is what transformers loads, and
# `config` is the language model's part of that.

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # as configs name it

UNSERVED_SETTINGS = ("modules_to_save", "target_parameters", "trainable_token_indices", "use_dora")  # of an adapter
SERVING_HEADING = "\n## Serving\n\n"

PURPOSES = {
    "sft": "to answer as its demonstrations do (SFT)",
    "reward": "to give the better of two answers the higher score (a reward model)",
    "dpo": "to prefer the chosen answers to the rejected ones (DPO)",
    "ppo": "to earn a higher reward (PPO)",
    "grpo": "to earn a higher reward (GRPO)",
    "distill": "to answer as a teacher does (on-policy distillation)",
}
HEADLINE_METRICS = {
    "loss": "loss",
    "kl": "KL, in nats",
    "reward": "reward",
    "accuracy": "share of pairs in the right order",
    "response_length": "tokens a response",
}


class Summary(NamedTuple):
    examples: int  # that were trained on
    steps: int
    verdict: str  # a few sentences on what the run gained
    metrics: Mapping[str, float]  # of the result


def summary_text(options: Options, base_name: str, summary: Summary) -> str:
    """Returns the card's opening: what the model was trained for, the verdict, and a table of held-out figures."""
    is_plain_name = re.fullmatch(r"[\w./-]+", base_name)  # any other could be taken for markup
    base = f"`{base_name}`" if is_plain_name else "its base model"
    what = "A full fine-tune of" if options.model.full_finetune else "A LoRA adapter for"
    purpose = PURPOSES.get(options.recipe.partition("-")[0], "by a recipe of its own")  # "dpo" for "dpo-tpu"
    text = f"{what} {base}, trained {purpose}, in {summary.steps:,} steps on {summary.examples:,} examples.\n\n"
    text += f"{summary.verdict}\n"
    metrics = summary.metrics
    if "eval_count" not in metrics:
        return text
    text += f"\n| on {metrics['eval_count']:,} held-out examples | at the start | trained |\n| --- | --- | --- |\n"
    for name, title in HEADLINE_METRICS.items():
        if f"eval_{name}" in metrics:
            start = metrics.get(f"eval_{name}_start")
            start_cell = "" if start is None else f"{start:.3f}"
            trained = metrics[f"eval_{name}"]
            text += f"| {title} | {start_cell} | {trained:.3f} |\n"
    return text


def loading_code(options: Options, base: Source, chat: Chat, names: tuple[str, str], *, scores: bool) -> str:
    """Returns code that loads the result and prints an answer or, with `scores`, a reward model's score.

    `names` are what `from_pretrained` gets for the base and for the result.
    """
    base_name, result = names
    classifies = scores and type(base.whole_config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    kind = "AutoModelForSequenceClassification" if classifies else model_class(base.whole_config).__name__
    quantization = quantization_code(options.model, base)
    arguments = f'dtype="{options.model.dtype}", device_map="auto"'
    if classifies:
        arguments += ", num_labels=1"
    if options.model.trust_remote_code:
        arguments += ", trust_remote_code=True"
    if quantization.config:
        arguments += f", quantization_config={quantization.config}"

    lines = ["import peft, torch, transformers", *quantization.lines]
    if options.model.full_finetune:
        lines.append(f"model = transformers.{kind}.from_pretrained({result!r}, {arguments})")
    else:
        revision = f", revision={base.commit!r}" if base.commit else ""
        lines.append(f"base = transformers.{kind}.from_pretrained({base_name!r}{revision}, {arguments})")
        if not scores:  # PEFT loads no generation config, and the result's has the stop tokens that were trained
            lines.append(f"base.generation_config = transformers.GenerationConfig.from_pretrained({result!r})")
        elif not classifies:  # transformers has no classifier for this family
            head = f"torch.nn.Linear({base.config.hidden_size}, 1, bias=False, device=base.device, dtype=base.dtype)"
            lines.append(f"base.score = {head}")
        lines.append(f"model = peft.PeftModel.from_pretrained(base, {result!r})")
    lines.append(f"tokenizer = transformers.AutoTokenizer.from_pretrained({result!r})")
    lines += usage_lines(chat, scores=scores, classifies=classifies)
    return indented("\n".join(lines))


class QuantizationCode(NamedTuple):
    lines: list[str]  # that come before the model is loaded
    config: str  # the expression for its `quantization_config`, if it needs one


def quantization_code(model: ModelOptions, base: Source) -> QuantizationCode:
    """Returns the code that quantizes or dequantizes the base as training did."""
    stored = quantization_method(base.config)
    if stored in DEQUANTIZED:  # FP8 and MXFP4, each with the name of its config class
        return QuantizationCode(lines=[], config=f"transformers.{DEQUANTIZED[stored]}(dequantize=True)")
    if stored or model.quantize != "nf4":
        return QuantizationCode(lines=[], config="")
    lines = []
    if any(getattr(base.config, name, None) for name in EXPERT_COUNTS):
        lines.append("# The experts were in NF4 too. transformers holds them unquantized, which takes far more memory.")
    lines.append(
        'nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
        f'bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="{model.dtype}")'
    )
    return QuantizationCode(lines, config="nf4")


def usage_lines(chat: Chat, *, scores: bool, classifies: bool) -> list[str]:
    """Returns the lines of code that run the loaded model on a greeting.

    With `scores` it is a reward model, and with `classifies` one that was loaded as a sequence classifier.
    """
    turns = [message("user", "Hello!")]
    if scores:
        turns.append(message("assistant", "Hi!"))
    if chat.templated:
        call = f'tokenizer.apply_chat_template({turns}, add_generation_prompt={not scores}, return_tensors="pt")'
    else:
        call = 'tokenizer("Hello!", return_tensors="pt")'
    lines = [f"inputs = {call}.to(model.device)"]
    if classifies:
        lines.append("print(model(**inputs).logits.item())")
    elif scores:
        lines.append("print(base.score(base(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]).item())")
    else:
        lines.append("output = model.generate(**inputs, max_new_tokens=64)")
        lines.append('print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))')
    return lines


class ParserFlags(NamedTuple):
    """The flags with which each server parses the tool calls and thoughts that an extended template has taught."""

    vllm: str = ""
    sglang: str = ""
    llama_cpp: str = ""


def parser_flags(chat: Chat) -> ParserFlags:
    """Picks the flags by which of our Jinja extensions, for tool calls and for thoughts, the saved template holds."""
    template = chat.tokenizer.get_chat_template(tools=[TRIAL_TOOL]) if chat.templated else ""
    vllm = sglang = ""
    if CALLS_IN_CONTENT in template:
        vllm += " --enable-auto-tool-choice --tool-call-parser hermes"
        sglang += " --tool-call-parser hermes"
    if THOUGHTS_IN_CONTENT in template:
        # vLLM's olmo3 parser is preferred, since its qwen3 parser returns an answer without a thought as reasoning.
        # But olmo3 looks up these pieces of "</think>" in the vocabulary. U+0120 is a space in byte-level BPE.
        has_tokens = {"\u0120</", "</", "think", ">"} <= chat.tokenizer.get_vocab().keys()
        vllm += " --reasoning-parser olmo3" if has_tokens else " --reasoning-parser qwen3"
        sglang += " --reasoning-parser qwen3"
    return ParserFlags(vllm, sglang, llama_cpp=" --jinja" if vllm else "")


def whole_model_commands(folder: str, parsers: ParserFlags) -> list[str]:
    return [
        f"vllm serve {folder}{parsers.vllm}",
        f"python -m sglang.launch_server --model-path {folder}{parsers.sglang}",
        f"python convert_hf_to_gguf.py {folder} --outtype bf16 --outfile model.gguf",
        f"llama-server -m model.gguf{parsers.llama_cpp}",
    ]


def adapter_commands(
    output: Path, folder: str, base: str, commit: str | None, rank: int, parsers: ParserFlags
) -> list[str]:
    """Returns the commands that serve an adapter. `folder` is the user's copy of `output`.

    `commit` is the base's revision on the Hub, and `rank` is the LoRA's.
    """
    max_rank = vllm_rank_limit(rank)
    template = template_file = ""
    if (output / "chat_template.jinja").exists():
        template = f" --chat-template {folder}/chat_template.jinja"
        template_file = f" --chat-template-file {folder}/chat_template.jinja"
    pinned = base
    base_folder = base
    download = []
    if commit:  # the repository may get other weights, which the adapter doesn't fit
        pinned = f"{base} --revision {commit}"
        base_folder = "base"
        download.append(f"hf download {pinned} --local-dir {base_folder}")
    return [
        f"vllm serve {pinned} --enable-lora --lora-modules trained={folder} --max-lora-rank {max_rank} "
        f"--generation-config {folder}{template}{parsers.vllm}",
        f"python -m sglang.launch_server --model-path {pinned} --lora-paths trained={folder}{template}{parsers.sglang}",
        *download,
        f"python convert_hf_to_gguf.py {base_folder} --outtype bf16 --outfile base.gguf",
        f"python convert_lora_to_gguf.py {folder} --base {base_folder} --outtype f32 --outfile lora.gguf",
        f"llama-server -m base.gguf --lora lora.gguf{parsers.llama_cpp}{template_file}",
    ]


def download_command(repository: str, folder: str) -> str:
    return shlex.join(["hf", "download", repository, "--local-dir", folder])


def serving_section(output: Path, base: str, commit: str | None, repository: str | None, parsers: ParserFlags) -> str:
    """Returns the card's section with the commands for vLLM, SGLang and llama.cpp.

    `commit` is the base's revision, and `repository` is where on the Hub the result goes, if anywhere.
    """
    name = Path(repository or output.resolve()).name
    folder = shlex.quote(name)
    download = [download_command(repository, name)] if repository else []
    if not (output / "adapter_config.json").exists():
        return serving_text(download + whole_model_commands(folder, parsers))

    config = json.loads((output / "adapter_config.json").read_text())
    if "lm_head" in config["target_modules"] or any(config[key] for key in UNSERVED_SETTINGS):
        note = "\nServers apply only part of such an adapter. Serve the folder that --merge writes.\n"
        return serving_text(whole_model_commands(f"{folder}/merged", parsers)) + note
    stops = json.loads((output / "generation_config.json").read_text())["eos_token_id"]
    note = (
        "\nAsk vLLM for the model `trained`, and SGLang for the base's name followed by `:trained`, with "
        f"`stop_token_ids` {stops}. Any other name gives the base.\n"
    )
    commands = adapter_commands(output, folder, shlex.quote(base), commit, config["r"], parsers)
    return serving_text(download + commands) + note


def serving_text(commands: list[str]) -> str:
    """Returns the heading, and the commands as an indented code block."""
    lines = "\n".join(commands).splitlines()  # a line break inside a quoted name must be indented too
    return SERVING_HEADING + "".join(f"    {line}\n" for line in lines)


def model_card(
    options: Options,
    base: Source,
    chat: Chat,
    output: Path,
    summary: Summary,
    sections: Mapping[str, Mapping[str, Any]],
) -> str:
    """Returns the text of the result's README.md. Each of the `sections` becomes a heading and its values."""
    name = public_name(base.name)  # a local path without its folders
    repository = options.output.hub_repo
    scores = options.recipe == "reward"
    header = huggingface_hub.ModelCardData(
        base_model=name if base.commit else None,
        datasets=list(filter(is_hub_name, options.data.data)) or None,
        library_name="transformers" if options.model.full_finetune else "peft",
        tags=["alignkit", options.recipe],
    )
    text = f"---\n{header.to_yaml()}\n---\n\n# Trained with alignkit ({options.recipe})\n\n"
    text += summary_text(options, name, summary) + "\n## Loading\n\n"
    text += loading_code(options, base, chat, (name, repository or output.resolve().name), scores=scores)
    if not scores:
        text += serving_section(output, name, base.commit, repository, parser_flags(chat))
    data = {"data": [source if is_hub_name(source) else Path(source).name for source in options.data.data]}
    versions = {library: importlib.metadata.version(library) for library in ("torch", "transformers", "peft")}
    for title, values in {"Data": data, **sections, "Versions": versions}.items():
        lines = [f"{key}: {json.dumps(value)}" for key, value in values.items()]
        text += f"\n## {title}\n\n" + indented("\n".join(lines))
    return text


def card_for_repository(card: str, folder: str, repository: str) -> str:
    """Points a card to the Hub, if its run finished without --hub-repo and so it loads and serves the local `folder`.

    The text is changed in place, since the user may have edited the card.
    """
    call = r"from_pretrained\((?:base, )?"  # as in from_pretrained('out') and from_pretrained(base, 'out')
    card, local_loads = re.subn(f"({call}){re.escape(repr(folder))}", rf"\1{repository!r}", card)
    if not local_loads:
        return card
    return card.replace(SERVING_HEADING, serving_text([download_command(repository, folder)]))


# ---- src/output/hub.py -----------------------------------------------------------------------------------------------
# Uploading the result.

# A whole model's folder also gets the base's other files, which may be private. So only these files are uploaded.
CONFIG_FILES = r"(adapter_|generation_|reward_|\w*processor_)?config\.json"
WEIGHT_FILES = r".*\.(safetensors|index\.json)"
TOKENIZER_FILES = r"(tokenizer|vocab|merges|added_tokens|special_tokens|tekken).*|.*\.(model|tiktoken)"
TEMPLATE_FILES = r"chat_template.*|.*\.jinja"
LICENCE_FILES = r"(LICENSE|NOTICE).*"
CODE_FILES = r"(modeling|configuration|tokenization|processing)_\w+\.py"
MODEL_FILES = "|".join([CONFIG_FILES, WEIGHT_FILES, TOKENIZER_FILES, TEMPLATE_FILES, LICENCE_FILES, CODE_FILES])


def create_repository(options: OutputOptions) -> str:
    """Creates the repository and returns its full name. Call this before training, so that a bad token fails early."""
    api = huggingface_hub.HfApi()
    try:
        name = api.create_repo(str(options.hub_repo), private=not options.hub_public, exist_ok=True).repo_id
        api.auth_check(name, write=True)
        is_private = api.model_info(name).private
    except Exception as error:
        raise UserError(
            f"--hub-repo {options.hub_repo}: {first_line(error)} Set HF_TOKEN to a token that may write there."
        ) from error
    if not is_private and not options.hub_public:
        raise UserError(f"--hub-repo {name} exists and is public. Pass --hub-public, or name another.")
    return name


def content_to_upload(path: Path, output: Path, options: Options) -> Path | bytes:
    """Returns `path` for a file that is uploaded unchanged.

    For the adapter's config and the card, returns the content, with local folders replaced by their names on the Hub.
    """
    if path.name == "adapter_config.json":
        config = json.loads(path.read_text()) | {"base_model_name_or_path": public_name(options.model.base)}
        return json.dumps(config, indent=2).encode()
    if path.name == "README.md":
        card = card_for_repository(path.read_text("utf-8"), output.resolve().name, str(options.output.hub_repo))
        return card.encode()
    return path


def upload(output: Path, names: Sequence[str], options: Options) -> None:
    """Uploads the model, tokenizer and card in one commit. Checkpoints, metrics, rollouts and samples stay here.

    `names` are the result's files, relative to `output`.
    """
    paths = [output / name for name in names if re.fullmatch(MODEL_FILES, name)]
    operations = []
    try:
        for path in (*paths, output / "README.md"):
            content = content_to_upload(path, output, options)
            operations.append(huggingface_hub.CommitOperationAdd(path.relative_to(output).as_posix(), content))
        huggingface_hub.HfApi().create_commit(
            str(options.output.hub_repo), operations, commit_message="Add the trained model"
        )
    except Exception as error:
        raise SystemExit(
            f"error: the upload failed: {first_line(error)}\nThe result is safe in {output}. "
            f"This retries the upload without training again:\n    {options.command}"
        ) from error
    say(f"Uploaded to {options.output.hub_repo}.")


# ---- src/output/weights.py -------------------------------------------------------------------------------------------
# The base's own checkpoint with some weights changed, written one shard at a time.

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


# ---- src/output/merge.py ---------------------------------------------------------------------------------------------
# A whole model as the result: an adapter merged into its base, or fully trained weights.
#
# A `Change` is a function from a weight of the base to the trained weight. `changes` maps each changed weight's name to
# its `Change`. `seed` is for the stochastic rounding of the new weights to the base's dtype.

# Other copies of the weights, and what describes the base or its training.
NOT_COPIED = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.tflite"),
    *("*.index.json", ".*", "README.md", "adapter_config.json", "run.json", "*.jsonl", "samples.md", "*.png"),
)


def check_mergeable(start: Start) -> None:
    """Refuses --merge if the run's base or starting adapter can't be merged."""
    method = quantization_method(start.base.config)
    adapter = start.adapter
    on_experts = adapter is not None and adapter.is_on_experts
    avoids_quantized_weights = method == "mxfp4" and not on_experts  # MXFP4 quantizes only the experts
    if method and not avoids_quantized_weights:
        raise UserError(f"--merge needs an unquantized --base: merging into {method} weights rounds an adapter away.")
    if adapter and adapter.config.layer_replication:
        raise UserError(
            f"{adapter.source} adds layers, which --merge has no place for. Merge it into a new --base first."
        )


def stop_ids(base: Source, chat: Chat) -> list[int]:
    """Returns the base's stop tokens, and the tokens with which the chat template ends an answer."""
    return list(dict.fromkeys([*base.stop_ids(), *sorted(chat.ending_ids)]))


def generation_settings(base: Source, chat: Chat) -> dict[str, Any]:
    """Returns the content of the result's generation_config.json: the base's, with all the stop tokens."""
    # `_from_model_config` would claim that transformers derived these settings from config.json.
    return base.generation_config().to_diff_dict() | {"eos_token_id": stop_ids(base, chat), "_from_model_config": False}


def copy_side_files(base: Source, source: Path, folder: Path) -> None:
    """Copies the base's files other than weights, such as its config and licence, from `source` to `folder`."""
    if base.commit:  # the base is from the Hub, and the local cache may lack files that training didn't need
        with contextlib.suppress(OSError):  # without the Hub, the files that the cache holds will do
            huggingface_hub.snapshot_download(base.name, revision=base.commit, ignore_patterns=[*NOT_COPIED, "*/*"])
    for path in (*source.iterdir(), *source.glob("additional_chat_templates/*")):
        if path.is_file() and not any(fnmatch.fnmatch(path.name, pattern) for pattern in NOT_COPIED):
            target = folder / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def write_model(changes: dict[str, Change], folder: Path, base: Source, chat: Chat, seed: int) -> None:
    """Writes a copy of the base's checkpoint, with the trained weights, tokenizer and stop tokens."""
    stored = StoredWeights(base)
    folder.mkdir(exist_ok=True)
    copy_side_files(base, stored.shards[0].parent, folder)
    is_untied = write_weights(stored, changes, folder, seed)
    if is_untied:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
        write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation_settings(base, chat))

    base_tokenizer = base.tokenizer()
    compared = ("chat_template", "eos_token", "vocab")
    if any(getattr(chat.tokenizer, name) != getattr(base_tokenizer, name) for name in compared):
        replace_tokenizer(folder, chat)


def replace_tokenizer(folder: Path, chat: Chat) -> None:
    """Writes the run's tokenizer and template over the tokenizer files that were copied from the base."""
    for stale in ("chat_template.json", "chat_template.jinja", "special_tokens_map.json", "additional_chat_templates"):
        discard(folder / stale)
    tokenizer = copy.deepcopy(chat.tokenizer)
    # llama.cpp takes its stop token from the tokenizer, so the end of turn becomes the EOS. A template that uses
    # `eos_token` keeps the present EOS, since a new EOS would change the rendered text.
    if chat.templated and "eos_token" not in str(tokenizer.chat_template):
        # `chat.endings` are the tokens that can end an answer. `end_of_turn` is a text such as "<|im_end|>\n".
        in_end_of_turn = [token for token in chat.endings if token in chat.end_of_turn]
        if in_end_of_turn:
            tokenizer.eos_token = min(in_end_of_turn, key=chat.end_of_turn.index)  # the earliest
    tokenizer.save_pretrained(folder)


def merged_weight(layer: Any, attribute: str, weight: Tensor) -> Tensor:
    """Returns `weight` with the layer's LoRA merged in by PEFT.

    The base layer is on the meta device. `attribute` names the parameter, such as "weight" or "bias", that holds
    `weight` during the merge. The other parameters hold zeros, since PEFT may merge into them too.
    """
    parameters = layer.get_base_layer()._parameters
    placeholders = dict(parameters)
    for name, placeholder in placeholders.items():
        if placeholder is not None:
            values = weight if name == attribute else torch.zeros(placeholder.shape)
            parameters[name] = nn.Parameter(values, requires_grad=False)
    layer.merged_adapters = []  # or PEFT would skip a layer that it has merged for another attribute
    with torch.no_grad():
        layer.merge(adapter_names=["result"])  # the name under which the function `merge` loads the adapter
    merged = parameters[attribute].data
    parameters.update(placeholders)
    return merged


def replacing(weights: dict[str, Tensor]) -> dict[str, Change]:
    """Returns the changes that put these weights in the place of the base's weights."""

    def replacement(new: Tensor) -> Change:
        return lambda _old: new.detach().cpu().float()

    return {name: replacement(new) for name, new in weights.items()}


def merge(adapter: Adapter, folder: Path, base: Source, chat: Chat, seed: int) -> None:
    """Writes the base to `folder` with the adapter merged in, without loading the whole model."""
    model = empty_model(base)  # on the meta device
    Adapters(model).load("result", adapter, train=False)
    changes: dict[str, Change] = {}
    for path, layer in model.named_modules():
        path = re.sub(r"\.(base_layer|token_adapter)", "", path)  # without the levels that PEFT has added
        if isinstance(layer, BaseTunerLayer):
            # A LoRA on one of PEFT's `target_parameters`, such as stacked experts, has that parameter's name.
            attributes = [getattr(layer, "parameter_name", "weight")]
            if getattr(layer, "lora_bias", {}).get("result"):
                attributes.append("bias")
            for attribute in attributes:
                changes[f"{path}.{attribute}"] = functools.partial(merged_weight, layer, attribute)
        elif isinstance(layer, peft.utils.ModulesToSaveWrapper):
            changes |= replacing(dict(layer.modules_to_save["result"].named_parameters(path)))
    write_model(changes, folder, base, chat, seed)


# ---- src/output/result.py --------------------------------------------------------------------------------------------
# The trained model, as the files that a user takes away.
#
# A role is a network with some of its LoRAs active, and perhaps a head that gives a score. `seed` is for the stochastic
# rounding of weights to the base's dtype.


def export_adapter(role: Role, base: Source, seed: int) -> Adapter:
    """Joins the role's LoRAs, and its head if it has one, into one adapter.

    Layers that are saved whole are rounded stochastically here, since a loader would round small updates away.
    """
    adapter = joined_adapter(role.network.adapters, role.adapters, base.name)
    dtype = base.config.dtype
    for key, weight in adapter.weights.items():
        if ".lora_" not in key and weight.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16):
            adapter.weights[key] = round_without_bias(weight, dtype, seed, key).float()
    if role.head:
        return adapter.with_head(role.head.weight.detach().cpu())
    return adapter


def export_result(role: Role, base: Source, chat: Chat, seed: int, files: Mapping[str, Any]) -> Callable[[Path], None]:
    """Gathers the weights, which all processes must do. Returns a function that writes them to a folder.

    `files` maps the names of further JSON files to their content. They are written beside an adapter.
    """
    if not role.adapters:  # a full fine-tune
        weights = {}
        for name, shard in text_weights(role.network.model).items():
            weight = whole(shard)  # gathered from all processes, if it is sharded
            if is_main_process():
                weights[name] = weight
        return lambda folder: write_model(replacing(weights), folder, base, chat, seed)
    adapter = export_adapter(role, base, seed)

    def write(folder: Path) -> None:
        adapter.save(folder)
        chat.tokenizer.save_pretrained(folder)
        for name, content in {"generation_config.json": generation_settings(base, chat), **files}.items():
            write_json(folder / name, content)

    return write


def write_files(folder: Path, write: Callable[[Path], None]) -> list[str]:
    """Lets `write` fill a staging folder, then moves each whole file into `folder`. Returns the files' names."""
    with staged(folder / "result") as partial:
        partial.mkdir()
        write(partial)
        names = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
        for path in list(partial.iterdir()):
            put_in_place(path, folder / path.name)
    return names


# ---- src/training/checkpoints.py -------------------------------------------------------------------------------------
# The output folder: its lock, its run.json and its checkpoints.
#
# A run's result is the trained model in the folder itself. The model card is README.md. best/ holds the step with the
# best evaluation. merged/ holds the base with the adapter merged in.

CHECKPOINT_FORMAT = 1
LENGTH_FLAGS = ("--epochs", "--max-steps")  # a finished run may be extended by raising these
SHARDS = "the number of shards"  # the key in run.json; with --shard, each process saves a state file
RESULT_NOTES = ("files", "steps", "result_step")  # what run.json says of the finished result
SHARING_SECONDS = 20  # that a network file system may take to show a new file
POLL_SECONDS = 0.1
SHOWN_LOAD_ERROR = 100  # characters
LOGGED_STEP = re.compile(rb'\{"step": (\d+)')  # with which a log's line begins
Settings = dict[str, Any]  # the content of a run.json


def read_settings(folder: Path) -> Settings | None:
    """Returns the content of the folder's run.json, or None if the file is missing, cut or not this kit's."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        settings = json.loads((folder / "run.json").read_bytes())
        if settings["alignkit_format"] > CHECKPOINT_FORMAT:
            raise UserError(f"{folder} was written by a newer alignkit. Upgrade to continue it.")
        return settings
    return None


def write_settings(folder: Path, settings: Settings) -> None:
    write_json(folder / "run.json", {"alignkit_format": CHECKPOINT_FORMAT, **settings})


def state_file(rank: int) -> str:
    return f"state-{rank}.pt" if rank else "state.pt"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def damage_in(checkpoint: Path) -> str | None:
    """Says what is wrong with a checkpoint, by the checksums that torch.save writes. Returns None if it is sound."""
    settings = read_settings(checkpoint)
    if settings is None:
        return "run.json is missing or cut"
    for name in map(state_file, range(settings.get(SHARDS, 1))):
        try:
            with zipfile.ZipFile(checkpoint / name) as archive:
                if archive.testzip():
                    return f"{name} fails its checksum"
        except (FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
            return f"{name} is missing or cut"
    return None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __str__(self) -> str:
        return f"--output {self.path}"

    def checkpoints(self) -> list[Path]:
        """Lists the checkpoints' folders, oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if path.name.partition("-")[2].isdigit()]
        return sorted(found, key=step_of)

    @property
    def is_finished(self) -> bool:
        """Whether the folder has a whole result. The card shows this, because it is written last."""
        return (self.path / "README.md").exists()

    @property
    def saved_steps(self) -> int:
        return max(map(step_of, self.checkpoints()), default=0)

    @property
    def result_steps(self) -> int:
        """How many steps the finished run had, or 0 if no run has finished here."""
        if not self.is_finished:
            return 0
        settings = read_settings(self.path) or {}
        return settings.get("steps", self.saved_steps)

    @property
    def has_unfinished_steps(self) -> bool:
        """Whether the run has no result yet, or has a checkpoint beyond its result."""
        return not self.is_finished or self.saved_steps > self.result_steps

    def can_extend_to(self, steps: int) -> bool:
        """Whether the run has finished after fewer than `steps`, and has a checkpoint from which to train on."""
        return self.is_finished and bool(self.checkpoints()) and self.result_steps < steps

    def saved_settings(self) -> Settings | None:
        """Returns the settings of the run that has a checkpoint or a result here, or None.

        An unfinished run's settings come from its newest checkpoint. The top-level run.json may not describe the saved
        steps, because every start rewrites that file, even a start that goes on to save nothing.
        """
        top_level = read_settings(self.path)
        newest = self.newest_checkpoint_settings()
        if top_level and self.is_finished:
            return top_level
        if top_level and newest:  # the run may have been given another length since that checkpoint
            return newest | {name: top_level.get(name) for name in LENGTH_FLAGS}
        return newest

    def newest_checkpoint_settings(self) -> Settings | None:
        for checkpoint in reversed(self.checkpoints()):
            settings = read_settings(checkpoint)
            if settings:
                return settings
        return None

    def check_is_ours(self) -> None:
        """Refuses a folder that holds files but no run of this kit."""
        has_files = any(not path.name.startswith(".") for path in self.path.glob("*"))
        if has_files and not any(map(read_settings, [self.path, *self.checkpoints()])):
            file = self.path / "run.json"
            cut = f" ({file} is not a run's, or is cut)" if file.exists() else ""
            raise UserError(f"{self} holds other files{cut}. Name a new or empty folder.")

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Locks the folder and removes half-written files. The system frees the lock even if the process is killed."""
        with blame(str(self)):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout as error:
                raise UserError(f"{self} is in use by another run. Wait for it, or name a new folder.") from error
        # The name of a file that is still being written starts with PARTIAL.
        for partial in self.path.glob(f"{PARTIAL}*"):
            discard(partial)

    def check_is_shared(self) -> None:
        """Checks that all processes see the same folder.

        All processes call this. Only the main process writes checkpoints, but every process reads them to resume.
        """
        names = gather([f"{PARTIAL}{secrets.token_hex(8)}"])
        if len(names) == 1:
            return
        marker = self.path / names[0]
        on_main(marker.touch)
        deadline = time.monotonic() + SHARING_SECONDS
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        is_shared = all(gather([marker.exists()]))
        on_main(marker.unlink)
        if not is_shared:
            raise UserError(
                f"{self} is not one folder on all machines, so the run could never resume. Use a shared one."
            )

    def start(self, settings: Settings) -> None:
        """Writes run.json and sets damaged checkpoints aside.

        A finished run keeps its result until the new result is ready.
        """
        if self.is_finished:
            old_settings = read_settings(self.path) or {}
            # The new run.json keeps the notes on the old result. "steps" is written even if the old file lacks it,
            # since `result_steps` would otherwise go by the newest checkpoint, and this run adds checkpoints.
            old_notes = {name: old_settings[name] for name in RESULT_NOTES if name in old_settings}
            settings = settings | old_notes | {"steps": self.result_steps}
            say(f"The result of {settings['steps']} steps stays in {self.path} until this run replaces it.")
        write_settings(self.path, settings)
        self.set_damaged_aside()

    def retire_result(self) -> None:
        """Removes the card and merged/. The card goes first, so that after a kill the result is written again."""
        with writing(self.path):
            remove_whole(self.path / "README.md")
            if (self.path / "merged").exists():
                remove_whole(self.path / "merged")
                say(f"{self.path / 'merged'} was the earlier result's, and is removed. --merge writes the new one.")

    def set_best_aside(self, step: int) -> None:
        """Renames best/, so that a later evaluation can't replace it with a worse model.

        This is for a resume that has no score for best/, as after a change of data or rewards.
        """
        best = self.path / "best"
        aside = self.path / f"best-until-{step}"
        if best.exists():
            with writing(aside):
                put_in_place(best, aside)
            say(f"{best} can't be compared with later evaluations. It is kept as {aside.name}.")

    def set_damaged_aside(self) -> None:
        """Renames damaged checkpoints, newest first, and stops at a sound checkpoint for a resume to take."""
        for folder in reversed(self.checkpoints()):
            aside = folder.with_name(f"damaged-{folder.name}")
            with writing(folder):
                damage = damage_in(folder)
                if not damage:
                    return
                put_in_place(folder, aside)
            say(f"{folder} is damaged: its {damage}. It is set aside as {aside.name}.")

    def load_state(self, checkpoint: Path, rank: int) -> dict[str, Any]:
        try:
            # With weights_only, a checkpoint can't run code.
            return torch.load(checkpoint / state_file(rank), map_location="cpu", weights_only=True)
        except Exception as error:
            reason = first_line(error)[:SHOWN_LOAD_ERROR]
            raise UserError(f"{checkpoint} can't be read ({reason}). Remove it and run again.") from error

    def save_shard(self, state: dict[str, Any], rank: int) -> None:
        """Writes this process's state to a hidden file, which `save` moves into the checkpoint."""
        write_atomically(self.path / f".{state_file(rank)}", functools.partial(save_on_host, state))

    def save(self, state: dict[str, Any], settings: Settings, write_adapter: Callable[[Path], None] | None) -> None:
        """Writes a checkpoint. In a sharded run, the other processes must have called `save_shard` before.

        `write_adapter` adds the adapter's files to the checkpoint's folder.
        """

        def write(folder: Path) -> None:
            folder.mkdir()
            save_on_host(state, folder / state_file(rank=0))
            write_settings(folder, settings)
            for name in map(state_file, range(1, settings.get(SHARDS, 1))):
                (self.path / f".{name}").rename(folder / name)
            if write_adapter:
                write_adapter(folder)

        write_atomically(self.path / f"checkpoint-{state['step']}", write)

    def cut_log(self, name: str, step: int) -> None:
        """Cuts a log off after the lines of `step`. A resume will write the later steps' lines again."""
        path = self.path / name
        if not path.exists():
            return
        with writing(path), path.open("rb+") as file:
            kept_bytes = 0
            for line in file:
                found = LOGGED_STEP.match(line)
                is_later = found is not None and int(found[1]) > step
                is_cut_off = not line.endswith(b"\n")
                if is_later or is_cut_off:
                    break
                kept_bytes += len(line)
            file.truncate(kept_bytes)

    def append(self, name: str, lines: Iterable[dict[str, Any]], *, durable: bool = False) -> None:
        """Appends JSON lines to a log.

        `durable` syncs the lines to the disk. rollouts.jsonl needs the sync, since lines lost in a crash are gone for
        good. metrics.jsonl doesn't, since a resume rewrites it from the checkpoint.
        """
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
            file.flush()
            if durable:
                os.fsync(file.fileno())


def save_on_host(state: dict[str, Any], path: Path) -> None:
    """Saves the state with all of its tensors moved to the CPU."""
    torch.save(torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, state), path)


# ---- src/training/migration.py ---------------------------------------------------------------------------------------
# What earlier releases wrote, in today's form.

# What 0.2.0 wrote as its result.
FORMER_FILES = (
    *("adapter_config.json", "adapter_model.safetensors", "config.json", "generation_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", "tokenizer.json"),
    *("tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
# From the names in a checkpoint of up to 0.3.0 to today's.
RECIPE_STATE_NAMES = {
    "kl_coef": "kl_coef",
    "functions": "rewards_hash",
    "reference": "reference_log_probs",
    "first_scores": "start_scores",
    "first_responses": "start_responses",
}


def unlisted_files(folder: Path) -> list[str]:
    """Lists the result's files in a folder whose run.json has no list of files."""
    names = []
    for pattern in FORMER_FILES:
        names += [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]
    return names


def upgraded_settings(saved: Settings, options: Options, folder: Path) -> Settings:
    """Returns the content of a run.json, plus the entries that earlier releases didn't write.

    Up to 0.3.0, run.json lacked:
    - `exact_prompts`. True keeps the train/held-out split of that time, where only identical prompts stayed together.
    - `adds_template`. False keeps the tokens of that time, when a base without a chat template never got one.
    - "the edited script", the hash of a training script that the user has edited. None means unedited.

    Up to 0.2.0, run.json also lacked:
    - `date`, which a chat template prints as today's date. The day on which a run.json was last written stands in.
    - `defaults`, the flags that the user left unset. A flag counts as unset if it has 0.2.0's default value.
    """
    saved = {"exact_prompts": True, "adds_template": False, "the edited script": None} | saved
    if "defaults" in saved:
        return saved
    written = max(path.stat().st_mtime for path in folder.rglob("run.json"))  # each checkpoint has a copy
    defaults = [name for name, value in former_defaults(options).items() if saved.get(name) == value]
    return saved | {"date": datetime.date.fromtimestamp(written).isoformat(), "defaults": defaults}


def former_defaults(options: Options) -> Settings:
    """Returns the defaults of 0.2.0 that have changed since."""
    if options.recipe == "dpo":
        return {"--lr": 5e-6, "--eval-fraction": 0.05, "--quantize": "nf4"}
    if options.recipe == "dpo-tpu":
        return {"--lr": 5e-5}
    # The other recipes of 0.2.0 were the two kinds of PPO.
    config = Source.find(options.model.base, "--base", options.model).config
    rate = 3e-6 if options.model.full_finetune else 0.25 / config.hidden_size
    prompt_length = context_length(config) - options.values()["max_new_tokens"]
    return {"--lr": rate, "--eval-fraction": 0.05, "--max-prompt-length": prompt_length, "--reward-baseline": 0.0}


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a checkpoint's state.pt.

    Up to 0.3.0, state.pt lacked `step_size` (the learning rate's state) and `candidates` (the held-out scores and best
    weights). The recipe's state had a `peak_rate` only where the run had lowered its rate.
    """
    if "step_size" in state:
        return state
    former = state["recipe"]
    recipe = {new: former[old] for old, new in RECIPE_STATE_NAMES.items() if old in former}
    # The step at which the reward functions last changed was stored as a float.
    recipe["judged_from"] = int(former.get("judged_from", 0))
    lowered_rate = {"peak": former["peak_rate"]} if "peak_rate" in former else {}
    no_candidates: dict[str, Any] = {"scores": {}, "best": 0, "best_weights": None}
    return state | {"recipe": recipe, "step_size": lowered_rate, "candidates": no_candidates}


# ---- src/training/identity.py ----------------------------------------------------------------------------------------
# What makes a run the same run, also after flags were added or defaults changed.
#
# run.json holds every flag that bears on the weights, and hashes of the inputs. The entries in NOTES are not compared.
#
# `spelled` turns a field's name into its flag, as max_steps into --max-steps. A flag is "free" if a resume may change
# the flag. A flag's "neutral" value gives the behaviour from before the flag existed.

NOTES = ("alignkit_format", "defaults", "date", "commits", "exact_prompts", "adds_template", *RESULT_NOTES)
DATA_INPUTS = ("the data", "the records", "the labels")  # the names of the data's hashes
SCRIPT = "the edited script"  # the name of the script's hash
FOLDER_DIGITS = 8  # how many digits of a hash go into a default folder's name


def as_setting(value: Any) -> Any:
    """Turns a flag's value into its form in run.json. A repeatable flag is a list only if it has several values."""
    if not isinstance(value, tuple):
        return value
    if len(value) > 1:
        return list(value)
    return value[0] if value else None


def bearing_flags(options: Options) -> dict[str, dataclasses.Field]:
    """Returns the flags that bear on the trained weights, and that a resume therefore can't change."""
    return {name: field for name, field in flags_of(options.groups).items() if not field.metadata["free"]}


def settings_of(options: Options, inputs: Mapping[str, Any]) -> Settings:
    """Returns the content of a run.json: the flags that bear on the weights, the inputs' hashes, and the notes."""
    values = options.values()
    names = bearing_flags(options)
    flags = {spelled(name): as_setting(values[name]) for name in names}
    notes: Settings = {
        "defaults": [spelled(name) for name in names if name not in options.given],
        "date": options.data.date,
        "commits": dict(options.model.commits),
        "exact_prompts": options.data.exact_prompts,
        "adds_template": options.data.adds_template,
    }
    return {"recipe": options.recipe, **flags, **inputs, **notes}


def completed(saved: Settings, options: Options, folder: RunFolder) -> Settings:
    """Upgrades saved settings, and gives the flags that are newer than the saved run their neutral values."""
    saved = upgraded_settings(saved, options, folder.path)
    added = {
        spelled(name): as_setting(field.metadata["neutral"])
        for name, field in bearing_flags(options).items()
        if spelled(name) not in saved
    }
    return saved | added | {"defaults": [*saved["defaults"], *added]}


def with_saved_defaults(options: Options, saved: Settings) -> Options:
    """Returns the options with the saved run's value for each flag that is unset both in that run and now.

    The saved run also gives the date for chat templates, the Hub commits, and how the prompts were split and rendered.
    """
    values = options.values()
    kept = {}
    for name in bearing_flags(options):
        is_default_in_both = spelled(name) in saved["defaults"] and name not in options.given
        is_repeatable = isinstance(
            values[name], tuple
        )  # such a flag's default is always (), which run.json has as null
        if is_default_in_both and not is_repeatable:
            kept[name] = saved[spelled(name)]
    commits = tuple(saved.get("commits", {}).items())
    kept |= {name: saved[name] for name in ("exact_prompts", "adds_template")}
    return options.replace(**kept, date=saved.get("date"), commits=commits)


def could_be_same_run(options: Options, saved: Settings, ignoring: Collection[str] = ()) -> bool:
    """Whether the flags match the saved run's. A flag that is still None is filled in later, so is not compared."""
    settled = {name: value for name, value in settings_of(options, inputs={}).items() if value is not None}
    return all(saved.get(name) == value for name, value in settled.items() if name not in (*NOTES, *ignoring))


def differences(saved: Settings, settings: Settings) -> dict[str, str]:
    """Describes each saved setting that has changed. An input that an earlier release didn't record can't differ."""
    return {
        name: f"{name} was {value}, is now {settings.get(name)}"
        for name, value in saved.items()
        if name not in NOTES and settings.get(name) != value
    }


def new_default_folder(options: Options, inputs: Mapping[str, Any]) -> RunFolder:
    """Returns an unused folder, for a command that continues no saved run.

    The folder's name is a hash of what the user chose, so that neither a new flag nor a new default changes the name.
    """
    values = options.values()
    chosen = {
        name: values[name]
        for name, field in bearing_flags(options).items()
        if name in options.given and values[name] != field.metadata["neutral"]
    }
    known = {name: value for name, value in inputs.items() if value is not None}
    digest = hashlib.sha256(json.dumps([chosen, known], sort_keys=True).encode()).hexdigest()
    # If another run has taken a name, the next suffix starts one digit further into the hash.
    suffixes = (digest[start : start + FOLDER_DIGITS] for start in range(len(digest) - FOLDER_DIGITS))
    folders = (RunFolder(Path(f"outputs/{options.recipe}-{suffix}")) for suffix in suffixes)
    return next(folder for folder in folders if not folder.saved_settings())


# ---- src/training/evaluation.py --------------------------------------------------------------------------------------
# A run's evaluations, compared example by example, and the step that they make the result.
#
# The start is the model before training. A recipe is a training script, and the verdict is its closing judgement.

Metrics = dict[str, float]
Weights = dict[str, Tensor]
Details = dict[str, Any]  # of one example, for its line in evaluation.jsonl
FEWEST_TO_COMPARE = 3  # two examples agree by chance too often
TRUSTED_EXAMPLES = 50  # on so many, a gain that is worth having would show
CLEAR_GAIN_ERRORS = 2  # standard errors, which chance exceeds about one time in twenty


class Evaluation(NamedTuple):
    """One evaluation's results. There is a score for each held-out example: higher is better, and NaN is unknown."""

    metrics: Metrics
    scores: list[float]
    start_scores: list[float]  # the same examples' scores before training
    details: Sequence[Details] = ()


def score_sign(metric: str) -> int:
    """Returns the factor from a score to this metric. A reward is its own score, and a loss or a KL is its negative."""
    return 1 if metric == "reward" else -1


class Watch(NamedTuple):
    """What a recipe gives its run to follow progress by: the metrics to show, an evaluation and a distance."""

    shown: tuple[str, ...]  # metrics. The first, `loss`, `kl` or `reward`, is the one that the verdict is about
    evaluate: Callable[[], Evaluation] | None
    distance: Callable[[], float]  # the nats between the model's predictions and those of the start


class Gain(NamedTuple):
    """The mean of differences between paired scores, and its standard error."""

    mean: float
    error: float
    examples: int

    @staticmethod
    def between(before: Iterable[float], after: Iterable[float]) -> "Gain":
        """Compares the scores example by example. A pair with a NaN is left out."""
        differences = np.array([new - old for old, new in zip(before, after, strict=True)])
        known = differences[~np.isnan(differences)]
        if len(known) < 2:  # too few for a standard error
            mean = float(known[0]) if len(known) else 0.0
            return Gain(mean, 0.0, len(known))
        error = float(known.std(ddof=1)) / math.sqrt(len(known))
        return Gain(float(known.mean()), error, len(known))

    @staticmethod
    def over_zero(values: Sequence[float]) -> "Gain":
        """Returns the values' own mean and standard error."""
        return Gain.between([0.0] * len(values), values)

    @property
    def is_clear(self) -> bool:
        """Whether the mean is far enough from 0: three standard errors for three examples, falling to two for many."""
        if self.examples < FEWEST_TO_COMPARE:
            return False
        threshold = CLEAR_GAIN_ERRORS + CLEAR_GAIN_ERRORS / (self.examples - 1)  # close to Student's t
        return abs(self.mean) > threshold * self.error

    @property
    def is_clear_rise(self) -> bool:
        return self.is_clear and self.mean > 0

    @property
    def is_clear_fall(self) -> bool:
        return self.is_clear and self.mean < 0


class Candidates:
    """The start, the best evaluation and the latest, each known by its step. The start is step 0."""

    def __init__(self, start_weights: Weights) -> None:
        self.scores: dict[int, list[float]] = {}
        self.best = 0
        self.best_weights = start_weights
        self.start_weights = start_weights  # for `forget`, until the first evaluation

    def forget(self) -> None:
        """Drops the scores and the best step, when later scores can't be compared with them."""
        self.scores = {}
        self.best = 0
        self.best_weights = self.start_weights

    def is_comparable_with(self, start_scores: list[float]) -> bool:
        """Whether the start, scored again on a resume, scores as before. If not, the scoring itself has changed."""
        if 0 not in self.scores:
            return True
        return not Gain.between(self.scores[0], start_scores).is_clear

    def add(self, step: int, evaluation: Evaluation, copy_weights: Callable[[], Weights]) -> None:
        """Records an evaluation, which becomes the best if it is no worse. Other steps' scores are dropped.

        `copy_weights` returns the model's current weights, and is called only for a new best.
        """
        # Only `forget` needs `start_weights`, and it is never called after an evaluation. Without this reference, the
        # start's copy is freed as soon as `best_weights` is replaced.
        self.start_weights = {}
        self.scores |= {0: evaluation.start_scores, step: evaluation.scores}
        has_scores = not np.isnan(evaluation.scores).all()  # a reward function may decline every response
        if has_scores and self.gain(self.best, step).mean >= 0:
            self.best = step
            self.best_weights = copy_weights()
        self.scores = {kept: self.scores[kept] for kept in (0, self.best, step)}

    def gain(self, earlier: int, later: int) -> Gain:
        return Gain.between(self.scores[earlier], self.scores[later])

    def result(self, last: int) -> int:
        """Returns the step that becomes the result: the last, unless the best is clearly better.

        If every evaluation was below the start, on enough examples, it is the start even if the gap is small.
        """
        if last not in self.scores:
            return last
        gain = self.gain(self.best, last)
        never_reached_start = self.best == 0
        has_enough_examples = gain.examples >= TRUSTED_EXAMPLES
        if gain.is_clear_fall or (never_reached_start and has_enough_examples):
            return self.best
        return last

    def state(self, step: int) -> dict[str, Any]:
        """Returns what the checkpoint of `step` keeps.

        The best weights are left out if the best is the start, which a resume loads anyway, or `step` itself.
        """
        best_weights = None if self.best in (0, step) else self.best_weights
        return {"scores": self.scores, "best": self.best, "best_weights": best_weights}

    def restore(self, state: dict[str, Any], copy_weights: Callable[[], Weights]) -> None:
        """Takes back what `state` gave. The model must already have the checkpoint's weights, for `copy_weights`."""
        self.scores = state["scores"]
        self.best = state["best"]
        if not self.best:
            return
        if state["best_weights"]:
            self.best_weights = state["best_weights"]
        else:  # the best is the checkpoint's own step
            self.best_weights = copy_weights()


# ---- src/training/step_size.py ---------------------------------------------------------------------------------------
# The default learning rate: as high as keeps an update's effect on the model's predictions under a ceiling.
#
# Now and then an update is tried on a few examples, the probe. Its effect is the largest change of a log-probability in
# each of their answers, since one token may decide an answer and a mean over tokens would hide it.

Predictions = Sequence[Tensor]  # for each of this process's answers: its tokens' log-probabilities, or its score
Probe = Callable[[], Predictions]
Trial = Callable[[float], float]  # from a learning rate to the nats by which the update would move the probe

# Updates' noise adds up like a random walk, so a run of n updates gets a ceiling of 1 / sqrt(n) for each.
# Beyond the upper end, the schedule's decay and the loss itself keep the noise from adding up.
FEWEST_UPDATES = 8
MOST_UPDATES = 512
# A usual update moves the predictions no more than rounding in bf16 does, so a trial magnifies it to at least this.
TRIAL_NATS = 1.5
TRIAL_OVER_NOISE = 3
NOISE_TRIAL = 1e-3  # a trial this much smaller than the real one shows nothing but rounding
MOST_NOISE = 5.0  # nats. More is an overshoot even of the smaller trial
SATURATED = 3  # a trial this many times above its aim no longer grows with the rate, and is repeated smaller
MOST_SHRINKING = SATURATED**2  # of the rate, from one trial to its repeat
MOST_TRIALS = 3
LEAST_EFFECT_SHARE = 0.5  # of a trial's reading: at least this much counts as effect, and not as noise
OVERFLOW_NATS = 100.0  # what a prediction that is no longer finite counts as
FIRST_GUESS_SHARE = 0.1  # of the model's usual rate
START_SHARE = 0.5  # of the rate that the first trial allows
LAST_TRIAL_SHARE = 0.9  # of the updates: a later one would have too few left to act on
QUIET_SHARE = 0.25  # an update with less than this share of the run's mean signal never raises the rate


class StepLimit(NamedTuple):
    """A recipe's part in the default rate."""

    nats: float  # the ceiling of an update, times the root of the run's updates
    interval: int  # updates between trials, after those at 1, 2, 4 and so on. It keeps their cost under 5%
    growth: float  # of the rate, at most, from one trial to the next
    headroom: float = 1.0  # the highest rate, as a multiple of the model's usual rate


def nats_between(before: Predictions, after: Predictions) -> float:
    """The root mean square, over the answers of all processes, of each one's largest change."""
    changes = []
    for old, new in zip(before, after, strict=True):
        largest = (new - old).abs().max()
        changes.append(largest.nan_to_num(nan=OVERFLOW_NATS, posinf=OVERFLOW_NATS).item())
    changes = gather(changes)
    return math.hypot(*changes) / math.sqrt(max(len(changes), 1))


@dataclass
class RateState:
    peak: float  # the rate before the schedule
    noise: float = 0.0  # the nats by which rounding alone moves the probe
    updates: int = 0
    signal_sum: float = 0.0


class StepSize:
    """The peak learning rate. With a `fixed` one, nothing is measured."""

    def __init__(self, fixed: float | None, usual: float, limit: StepLimit, updates: int) -> None:
        """`fixed` is --lr, `usual` is a high rate for this model's shape, and `updates` counts the run's updates."""
        self.is_fixed = fixed is not None
        self.highest = limit.headroom * usual
        self.limit = limit
        self.planned_updates = updates
        counted_updates = min(max(updates, FEWEST_UPDATES), MOST_UPDATES)
        self.ceiling = limit.nats / math.sqrt(counted_updates)
        self.now = RateState(peak=fixed or FIRST_GUESS_SHARE * usual)

    def after_update(self, signal: float, start_trials: Callable[[], Trial]) -> None:
        """Adjusts the peak rate if a trial is due.

        `signal` says how much the update had to learn from, in any unit: its gradient norm, say, or the rewards'
        spread. `start_trials` runs the probe on the weights from before the update, and returns the function that
        tries the update at any rate. That costs a forward pass, so it is called only if a trial is due.
        """
        if self.is_fixed or not signal:
            return
        now = self.now
        now.updates += 1
        now.signal_sum += signal
        if not self.is_trial_due():
            return

        with torch.no_grad():
            allowed = self.allowed_rate(start_trials())
        if now.updates == 1:
            now.peak = START_SHARE * allowed
        elif signal < QUIET_SHARE * now.signal_sum / now.updates:
            now.peak = min(allowed, now.peak)
        else:
            now.peak = min(allowed, self.limit.growth * now.peak)

    def is_trial_due(self) -> bool:
        updates = self.now.updates
        interval = self.limit.interval
        is_power_of_two = updates.bit_count() == 1
        is_early = updates < interval and is_power_of_two
        is_on_schedule = is_early or updates % interval == 0
        return updates == 1 or (is_on_schedule and updates <= LAST_TRIAL_SHARE * self.planned_updates)

    def allowed_rate(self, trial: Trial) -> float:
        """The rate at which the update under trial would reach the ceiling."""
        now = self.now
        aim = max(TRIAL_NATS, TRIAL_OVER_NOISE * now.noise, self.ceiling)
        # The effect is taken to be proportional to the rate, and to be about the ceiling at the present peak.
        # So this rate should move the probe by `aim` nats, clear of the noise. The reading is scaled back at the end.
        rate = now.peak * aim / self.ceiling
        nats = trial(rate)
        # The noise is measured at the first update, and again after a high reading, which may be only rounding.
        if nats > aim or now.updates == 1:
            now.noise = min(trial(NOISE_TRIAL * rate), MOST_NOISE)
        # A reading far above the aim is no longer proportional to the rate, so the trial is repeated at a lower one.
        for _ in range(MOST_TRIALS - 1):
            aim = max(aim, TRIAL_OVER_NOISE * now.noise)
            if nats <= SATURATED * aim:
                break
            rate /= min(nats / aim, MOST_SHRINKING)
            nats = trial(rate)

        # Noise and effect are independent, so their squares add up.
        without_noise = math.sqrt(max(nats**2 - now.noise**2, 0))
        # If noise explains nearly all of the reading, the small remainder would allow a huge rate.
        effect = max(without_noise, LEAST_EFFECT_SHARE * nats)
        if not effect:
            return self.highest
        return min(rate * self.ceiling / effect, self.highest)

    def state(self) -> dict[str, Any]:
        return dataclasses.asdict(self.now)

    def restore(self, state: dict[str, Any]) -> None:
        self.now = dataclasses.replace(self.now, **state)


# ---- src/training/tally.py -------------------------------------------------------------------------------------------
# A step's or an evaluation's metrics, summed over micro-batches and processes.
#
# An example's share of a sum is what its weighted values add to it. An example's score is its loss, negated and scaled
# so that the scores average to minus the whole loss.


class Terms(NamedTuple):
    """One micro-batch's part of a sum."""

    examples: Sequence[int]  # of each term, by its index in the batch. Any further terms are padding
    weighted: Tensor


class Tally:
    """Weighted sums that stay on the device until a step ends. With weights that add up to 1, they are means."""

    def __init__(self, *, standard_errors: bool = False) -> None:
        """With `standard_errors`, as in an evaluation, each example's share of each sum is kept too."""
        self.sums: dict[str, Any] = {}
        self.standard_errors = standard_errors
        self.examples: Sequence[int] = ()  # of the current micro-batch
        self.terms: dict[str, list[Terms]] = defaultdict(list)
        self.weights: list[Terms] = []

    def add_loss(self, losses: Tensor, weights: Tensor, examples: Sequence[int]) -> Tensor:
        """Begins a micro-batch by adding its weighted losses, and returns their sum.

        `examples` has the index in the batch of each loss's example. Later calls of `add` must give their values in the
        same order.
        """
        self.examples = examples
        if self.standard_errors:
            self.weights.append(Terms(examples, weights))
        return self.add("loss", losses, weights)

    def add(self, name: str, values: Tensor, weights: Tensor | float) -> Tensor:
        """Adds the weighted values to the sum `name`. Returns this part of it, with its gradient."""
        weighted = values * weights
        part = weighted.sum()
        entries = {name: part}
        if self.standard_errors:
            entries[f"{name} squared"] = (values * weighted).sum()  # the weighted sum of squares, for the variance
            self.terms[name].append(Terms(self.examples, weighted))
        for key, entry in entries.items():
            # A TPU compiles each distinct graph. Adding to a zero gives the first micro-batch the graph of the others.
            before = self.sums[key] if key in self.sums else torch.zeros(()).to(entry.device, non_blocking=True)
            self.sums[key] = before + entry.detach()
        return part

    def scores(self, count: int) -> list[float]:
        """Returns a score for each of `count` examples. The scores average to minus the loss."""
        return as_scores(by_example(self.terms["loss"], count))

    def evaluation(self, start_scores: list[float]) -> Evaluation:
        """Turns a tally of the held-out examples into an `Evaluation`.

        `start_scores` are their `scores` before training.
        """
        count = len(start_scores)
        start = Gain.over_zero(start_scores)
        metrics = self.totals(count) | {"loss_start": -start.mean, "loss_start_error": start.error}
        names = dict.fromkeys(gather(list(self.terms)))  # all processes must sum the same ones, in the same order
        shares = {name: by_example(self.terms[name], count) for name in names}
        shares["loss_start"] = as_shares(start_scores)
        return Evaluation(metrics, as_scores(shares["loss"]), start_scores, self.details(shares, count))

    def details(self, shares: dict[str, list[float]], count: int) -> list[Details]:
        """Returns each example's own metrics: its `shares` of the sums, divided by its weight."""
        details: list[Details] = []
        for example, weight in enumerate(by_example(self.weights, count)):
            details.append({name: metric_shares[example] / weight for name, metric_shares in shares.items()})
        return details

    def totals(self, count: int = 0) -> dict[str, float]:
        """Returns the sums over all processes, read from the device in one go.

        With `standard_errors`, each mean `x` comes with `x_error`, its standard error over `count` examples.
        """
        values = torch.stack(list(self.sums.values())).tolist() if self.sums else []
        totals: dict[str, float] = defaultdict(float)
        for name, value in gather(list(zip(self.sums, values, strict=True))):
            totals[name] += value
        names_with_squares = [name for name in totals if f"{name} squared" in totals]
        for name in names_with_squares:
            mean_square = totals.pop(f"{name} squared")
            variance = max(mean_square - totals[name] ** 2, 0)
            totals[f"{name}_error"] = math.sqrt(variance / max(count - 1, 1))
        if count:
            totals["count"] = count
        return dict(totals)


def as_scores(shares: list[float]) -> list[float]:
    """Turns the examples' shares, which add up to the loss, into scores, which average to minus the loss."""
    return [-len(shares) * share for share in shares]


def as_shares(scores: list[float]) -> list[float]:
    """The inverse of `as_scores`."""
    return [-score / len(scores) for score in scores]


def by_example(parts: Sequence[Terms], count: int) -> list[float]:
    """Sums the terms of each of `count` examples, over all processes."""
    own: list[tuple[int, float]] = []
    for examples, weighted in parts:
        own += zip(examples, weighted.tolist(), strict=False)
    sums = [0.0] * count
    for example, term in gather(own):
        sums[example] += term
    return sums


# ---- src/training/optimizer.py ---------------------------------------------------------------------------------------
# From losses to updated weights: summing over processes, clipping and the learning rate.
#
# A step is one batch, and may take several updates. Without --lr, `StepSize` sets the rate by trials: a trial
# measures how far an update moves the predictions on a few examples. A `Probe` computes those predictions.

FIRST_LOSS_SCALE = 2.0**10  # in fp16
MOST_COPIED_WEIGHTS = 2**28
BUCKET_TENSORS = 64  # how many gradients one all-reduce sums
FIRST_WARMUP_STEP = 0.5  # what step 0 counts as


def rate_factor(step: int, steps: int, options: TrainingOptions) -> float:
    """Returns the schedule's factor for `step`, counted from 0. The factor is never 0, so that every step trains."""
    warmup = min(math.ceil(options.warmup * steps), steps - 1)
    if step < warmup:
        return max(step, FIRST_WARMUP_STEP) / warmup
    done = (step - warmup) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[options.lr_schedule]


class Optimizer:
    """AdamW over the modules' trainable weights.

    With several processes, each process works on a share of the batch. The gradients are summed once, after an
    update's last pass, so that uneven packing can neither hang the run nor change the loss.
    """

    def __init__(
        self,
        trained: Mapping[str, nn.Module],
        options: TrainingOptions,
        hardware: Hardware,
        memory: MemoryPlan,
        step_size: StepSize,
    ) -> None:
        """`trained` maps a prefix to each module. In a checkpoint, a weight's name starts with its module's prefix."""
        self.step_size = step_size
        self.options = options
        self.end_graph = hardware.end_graph  # on a TPU, runs the operations traced so far; else None
        self.memory = memory
        weights: dict[str, Tensor] = {}
        for owner, module in trained.items():
            weights |= {f"{owner}.{name}": weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.size = sum(weight.numel() for weight in weights.values())
        # The optimizer and the checkpoints see only this process's part of a sharded weight.
        self.parameters = {name: local_part(weight) for name, weight in weights.items()}
        self.sharded = {name: weight for name, weight in weights.items() if is_sharded(weight)}
        is_cpu_or_cuda = hardware.device.type in ("cpu", "cuda")
        betas = (options.adam_beta1, options.adam_beta2)
        self.adam = torch.optim.AdamW(self.parameters.values(), betas=betas, weight_decay=0.0, fused=is_cpu_or_cuda)
        scaled = memory.first.dtype == torch.float16 and is_cpu_or_cuda  # `memory.first` is the policy's network
        scaler_device = hardware.device if scaled else torch.device("cpu")
        self.scaler = torch.amp.GradScaler(scaler_device.type, FIRST_LOSS_SCALE, enabled=scaled)
        # GradScaler refuses to unscale or step before its first `scale`, and a process with an empty share has no loss.
        self.scaler.scale(torch.zeros((), device=scaler_device))
        self.rate_factor = 1.0  # of the step under way, from its schedule
        self.updates = 0  # in the step under way
        self.before: dict[str, Any] | None = None  # the state before that step's first update, for `rewind`

    @property
    def rate(self) -> float:
        """The learning rate of the step under way."""
        return self.step_size.now.peak * self.rate_factor

    def begin_step(self, rate_factor: float) -> None:
        self.rate_factor = rate_factor
        self.updates = 0
        self.before = None

    def end_step(self) -> None:
        """Frees the gradients, so that evaluations and sampling can use the memory."""
        self.begin_step(self.rate_factor)  # so that `rewind` can't undo the finished step
        self.adam.zero_grad()

    def allow_rewind(self) -> None:
        """Copies the state before a step of several updates, for `rewind`. Only a LoRA is small enough to copy."""
        if self.size < MOST_COPIED_WEIGHTS and not self.sharded:
            self.before = copy.deepcopy(self.state())

    def rewind(self) -> bool:
        """Goes back to the start of the current step. Returns False if the state from then was not copied."""
        if not self.updates:
            return True
        if self.before is None:
            return False
        self.restore(self.before)
        return True

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def accumulate(self, passes: Callable[[], Tally]) -> dict[str, float]:
        """Runs an update's forward and backward `passes`, again if memory runs out, and returns their metrics.

        Gradients and metrics are summed over the processes.
        """

        def attempt() -> Tally:
            self.adam.zero_grad()
            if self.end_graph:
                # Setting a gradient that is None and adding to a gradient are two graphs for a TPU to compile.
                # Starting from zeros, every micro-batch adds, so one graph is enough.
                for parameter in self.parameters.values():
                    parameter.grad = torch.zeros_like(parameter)
                self.end_graph()
            return passes()

        metrics = self.memory.retrying(attempt).totals()
        if process_count() > 1:
            self.sum_gradients()
        return metrics

    def sum_gradients(self) -> None:
        """Replaces each gradient with its sum over the processes. A missing gradient counts as zeros."""
        for name, weight in self.sharded.items():  # FSDP has averaged the sharded weights' gradients
            mean = torch.zeros_like(weight) if weight.grad is None else weight.grad
            self.parameters[name].grad = local_part(mean) * process_count()
            weight.grad = None
        whole = [parameter for name, parameter in self.parameters.items() if name not in self.sharded]
        for bucket in chunked(whole, BUCKET_TENSORS):
            parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in bucket]
            flat = torch.cat([part.flatten() for part in parts])
            dist.all_reduce(flat)
            for weight, part in zip(bucket, flat.split([weight.numel() for weight in bucket]), strict=True):
                weight.grad = part.view_as(weight)

    def gradient_norm(self) -> float:
        """Returns the norm over all processes, without fp16's loss scale."""
        gradients = {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}
        whole = [gradient for name, gradient in gradients.items() if name not in self.sharded]
        norms = [nn.utils.get_total_norm(whole).item()]
        if self.sharded:
            norms += gather([nn.utils.get_total_norm([gradients[name] for name in self.sharded]).item()])
        return math.hypot(*norms) / self.scaler.get_scale()

    def update(self, loss: float, probe: Probe, signal: float | None = None) -> dict[str, float]:
        """Clips and applies the gradients. Nothing that isn't finite reaches the weights.

        Without --lr, the rate is measured on the `probe`. `signal` says how much there was to learn from, such as the
        rewards' spread, and is by default the clipped gradient's norm. A weak signal keeps the rate from rising.
        """
        norm = self.gradient_norm()
        self.scaler.unscale_(self.adam)
        total = torch.tensor(norm).to(self.memory.first.device, non_blocking=True)
        nn.utils.clip_grads_with_norm_(self.parameters.values(), self.options.max_grad_norm, total)
        # In fp16, the loss scale may overflow the gradients. The scaler then skips the update and lowers the scale.
        # A scale of 1, as in every other dtype, cannot be the cause.
        may_be_overflow = self.scaler.get_scale() > 1
        has_bad_gradients = not math.isfinite(norm) and not may_be_overflow
        if not math.isfinite(loss) or has_bad_gradients:
            raise SystemExit(
                f"error: an update has a loss of {loss} and a gradient norm of {norm}. The checkpoints are sound. "
                "Try a lower --lr or a wider --dtype, with a new --output."
            )
        self.adam.param_groups[0]["lr"] = self.rate
        self.updates += 1
        if self.options.weight_decay and math.isfinite(norm):
            self.decay_weights()
        self.scaler.step(self.adam)
        self.scaler.update()
        if self.end_graph:
            self.end_graph()
        if not math.isfinite(norm):
            return {"grad_norm": 0.0}
        if signal is None:
            signal = min(norm, self.options.max_grad_norm)
        self.limit_update(probe, signal)
        return {"grad_norm": norm}

    @torch.no_grad()
    def decay_weights(self) -> None:
        """Applies AdamW's weight decay. As in TRL, norms and biases don't decay.

        The decay is applied apart from Adam's update, since `redo_update` rescales Adam's update.
        """
        matrices = [weight for weight in self.parameters.values() if weight.ndim > 1 and weight.grad is not None]
        torch._foreach_mul_(matrices, 1 - self.rate * self.options.weight_decay)

    def limit_update(self, probe: Probe, signal: float) -> None:
        """Lets `step_size` adjust the rate if a trial is due, and then redoes the latest update at the new rate."""

        def start_trials() -> Trial:
            """Probes the weights from before the update. Returns a function from a rate to how far the probe moves."""
            self.redo_update(0.0)
            old_predictions = probe()

            def trial(rate: float) -> float:
                self.redo_update(rate)
                return nats_between(old_predictions, probe())

            return trial

        try:
            self.step_size.after_update(signal, start_trials)
        finally:
            self.redo_update(self.rate)

    @torch.no_grad()
    def redo_update(self, rate: float) -> None:
        """Changes the weights as if the latest update had been made at `rate`. A rate of 0 undoes the update.

        Adam's moments give the update's direction, so no copy of the weights is needed.
        """
        (group,) = self.adam.param_groups
        change = group["lr"] - rate
        if not change:
            return
        beta1, beta2 = group["betas"]
        for parameter in self.parameters.values():
            if parameter.grad is None:
                continue
            moments = self.adam.state[parameter]
            deviation = (moments["exp_avg_sq"] / (1 - beta2 ** moments["step"])).sqrt_().add_(group["eps"])
            mean = moments["exp_avg"] * (change / (1 - beta1 ** moments["step"]))
            parameter.add_(mean.div_(deviation))
        group["lr"] = rate
        if self.end_graph:
            self.end_graph()

    def copy_weights(self) -> Weights:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def set_weights(self, weights: Weights) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def state(self) -> dict[str, Any]:
        return {
            "parameters": {name: parameter.detach() for name, parameter in self.parameters.items()},
            "optimizer": self.adam.state_dict(),
            "scaler": self.scaler.state_dict(),
            "step_size": self.step_size.state(),
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        """Restores the weights and the optimizer's state.

        Weights are matched by name, without levels such as "language_model.", since the run may have begun on another
        class of a multimodal model. Saved weights without a match, such as a vision tower's unused LoRA, are skipped.
        """
        saved_indices = {class_neutral(name): saved_index for saved_index, name in enumerate(state["parameters"])}
        weights = list(state["parameters"].values())
        saved = state["optimizer"]
        moments = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            saved_index = saved_indices[class_neutral(name)]
            parameter.copy_(weights[saved_index])
            if saved_index in saved["state"]:
                moments[index] = saved["state"][saved_index]
        groups = [saved["param_groups"][0] | {"params": list(range(len(self.parameters)))}]
        self.adam.load_state_dict({"state": moments, "param_groups": groups})
        self.scaler.load_state_dict(state["scaler"])
        self.step_size.restore(state["step_size"])


# ---- src/recipe/job.py -----------------------------------------------------------------------------------------------
# Everything that is settled before weights load: the options, the data, and the run that they belong to.
#
# An item is one tokenized example. `items.fact(name)` gives one number for every item, such as its prompt's length,
# without loading the items. The start is the model before training: the base with any --sft-adapter or --adapter.

WEIGHTS_OF = "the weights of"  # begins a model's key in `Job.inputs`
USUAL_RATE = 1.2  # is divided by the LoRA's gain and by sqrt(width), giving 1.6e-3 for alpha 32 and width 576
TRIAL_TEXTS = 4  # on which half precision is compared with float32
TRIAL_TEXT_TOKENS = 33
EVALUATION_COST = 1 / 3  # of training on as many examples
EVALUATION_SHARE = 0.1  # of the run
OVERFITTING_SHARE = 0.35  # replaces EVALUATION_SHARE in a run of many epochs, whose best model comes early
USUAL_EVALUATIONS = 4  # in a run. A run with more epochs than this aims for one evaluation an epoch


@dataclass(frozen=True)
class Job:
    options: Options
    start: Start
    hardware: Hardware
    chat: Chat
    data_kind: DataKind
    items: Items  # to train on
    held_out: Items
    columns: Sequence[str]  # of the data's records
    steps: int
    inputs: Mapping[str, Any]  # hashes of what the flags point to
    folder: RunFolder | None = None
    files: tuple[object, ...] = ()  # objects that a recipe has attached with `holding`, such as its RewardFiles

    def __getitem__(self, kind: type[T]) -> T:
        """Returns the attached object of this class, as in `job[RewardFiles]`."""
        return next(attached for attached in self.files if isinstance(attached, kind))

    def holding(self, files: object) -> "Job":
        """Returns the job with the object `files` attached, to be looked up as `job[type(files)]`."""
        return dataclasses.replace(self, files=(*self.files, files))

    def batches(self, items: Sequence[T]) -> Iterator[list[T]]:
        """Yields the run's shuffled batches of `items`, which may be indices. An epoch's last batch may be short."""
        epochs = shuffled_epochs(len(items), self.options.training.seed)
        batches = (batch for order in epochs for batch in chunked(order, self.options.training.batch_size))
        return ([items[index] for index in batch] for batch in itertools.islice(batches, self.steps))

    def full_batches(self, size: int) -> Iterator[list[Item]]:
        """Yields the run's shuffled batches, all of one size: a batch goes on into the next epoch."""
        order = itertools.chain.from_iterable(shuffled_epochs(len(self.items), self.options.training.seed))
        return ([self.items[index] for index in batch] for batch in itertools.islice(chunked(order, size), self.steps))

    @property
    def is_alone(self) -> bool:
        """Whether a model is only evaluated, and has no start to be compared with: --eval-only without --adapter."""
        return self.options.training.eval_only and not self.start.trained

    @property
    def settings(self) -> Settings:
        return settings_of(self.options, self.inputs)

    def fill(self, **defaults: Any) -> "Job":
        """Returns the job with these values for the options that are still None."""
        return dataclasses.replace(self, options=self.options.fill(**defaults))

    def using(self, sources: Iterable[Source | None], inputs: Mapping[str, Any]) -> "Job":
        """Returns the job with further `inputs`, which a resume must find unchanged.

        Each of the `sources` that comes from the Hub is also pinned to its commit.
        """
        commits = dict(self.options.model.commits)
        commits |= {source.name: source.commit for source in sources if source and source.commit}
        options = self.options.replace(commits=tuple(commits.items()))
        return dataclasses.replace(self, options=options, inputs={**self.inputs, **inputs})

    def load_policy(self, others: Sequence[SideAdapter] = ()) -> tuple[Role, Role]:
        """Loads the policy and the reference. `others` are further LoRAs for the same base, such as a reward's."""
        text = probe_tokens(self.chat.tokenizer)  # a fixed text, on which the fast forward pass is checked
        return load_policy(self.start, self.options, self.hardware.device, text, others, self.precision_trial())

    def precision_trial(self) -> list[Tokens]:
        """Returns a few short texts to test half precision on. The list is empty if the run can't switch to float32.

        If half precision gives a much higher loss, loading raises NeedsFloat32, and the run starts over in float32.
        """
        model = self.options.model
        is_resumed = bool(self.folder and self.folder.checkpoints())
        dtype_is_fixed = "dtype" in self.options.given or is_resumed
        is_quantized = model.quantize == "nf4" or self.start.base.config.quantization_config
        device_compiles = self.hardware.end_graph is not None  # only a TPU has an `end_graph`
        if model.dtype == "float32" or dtype_is_fixed or is_quantized or model.shard or device_compiles:
            return []
        examples = (item.example for item in self.items[:TRIAL_TEXTS])
        texts = (np.concatenate([prompt, *answers[:1]]) for prompt, answers in examples)
        return [text[-TRIAL_TEXT_TOKENS:] for text in texts if len(text) > 1]

    def optimizer(
        self, trained: Mapping[str, nn.Module], memory: MemoryPlan, limit: StepLimit, updates_a_step: int = 1
    ) -> Optimizer:
        """Builds the optimizer of the `trained` modules. Without --lr, the learning rate is measured within `limit`."""
        training = self.options.training
        width = self.start.base.config.hidden_size
        # The gain is how far a step moves a layer's output for each unit of the rate: a LoRA's scale times its rank.
        usual_rate = USUAL_RATE / self.start.gain(self.options.model) / math.sqrt(width)
        step_size = StepSize(training.lr, usual_rate, limit, self.steps * updates_a_step)
        return Optimizer(trained, training, self.hardware, memory, step_size)

    def longest(self, network: Network) -> Example:
        """Returns the example that takes the most tokens in this network's pass, counting any padding."""
        items = self.items + self.held_out
        packed = items.fact("prompt_tokens") + items.fact("answer_tokens")
        padded = items.fact("answers") * (items.fact("prompt_tokens") + items.fact("longest_answer"))
        candidates = (items[int(sizes.argmax())].example for sizes in (packed, padded))
        return max(candidates, key=lambda example: network.tokens([example]))


def load_chat(source: Source, base: Source, options: DataOptions) -> Chat:
    """Loads the tokenizer of `source`, checks it against the base, and applies the template's flags."""
    tokenizer = source.tokenizer()
    if tokenizer.eos_token is None:
        raise UserError(f"{source}: its tokenizer has no EOS token, so an answer could never end.")
    if max(tokenizer.eos_token_id, tokenizer.bos_token_id or 0) >= base.config.vocab_size:
        raise UserError(f"{source}: its tokenizer has tokens that --base lacks. Merge it and pass that as --base.")
    set_template(tokenizer, options)
    return Chat(tokenizer, raw=options.raw, date=options.date)


def chat_source(start: Start) -> Source:
    """Returns where the tokenizer and its template come from: the starting adapter or the base."""
    return tokenizer_source(start.base, start.adapter.source if start.adapter else None)


def read_data(options: DataOptions, source: Source, base: Source, data_kind: DataKind) -> Dataset:
    """Reads and tokenizes --data, or else the script's sample, and checks that the base has all the token ids."""
    chat = load_chat(source, base, options)
    needs_only_eval_data = options.evaluates_all and options.eval_data  # --eval-only, which scores all of --eval-data
    if not options.data and not needs_only_eval_data:
        sample = options.sample
        if not sample or not sample.exists():
            raise UserError("--data is needed: files, a folder or a Hub data set.")
        options = dataclasses.replace(options, data=(str(sample),))
        say(f"No --data given: using the small, model-written sample examples/{sample.name}.")
    if options.data_config and not any(map(is_hub_name, options.data + options.eval_data)):
        say("--data-config has no effect on files.")
    if not chat.templated and options.adds_template is None:
        is_needed = from_main(functools.partial(needs_transcript, options, chat, data_kind))  # one process reads
        options = dataclasses.replace(options, adds_template=is_needed)
    if not chat.templated and options.adds_template:
        chat = with_transcript(chat)
    dataset = Dataset(options, chat, data_kind, getattr(base.config, "pad_token_id", None))
    largest_id = dataset.everything.fact("largest_id").max()
    size = base.config.vocab_size
    if largest_id >= size:
        raise UserError(f"--base has {size} embeddings, but the tokenizer turns the data into id {largest_id}.")
    return dataset


def with_precision(options: Options, base: Source, hardware: Hardware) -> Options:
    """Fills in --dtype and --quantize for this hardware, where they are not set."""
    options = options.fill(dtype=default_dtype(hardware.device))
    if options.model.quantize:
        return options
    return options.fill(quantize=default_quantize(base, options.model, hardware.device))


def read_data_once(options: Options, start: Start, data_kind: DataKind) -> Dataset:
    """Reads the data, or reuses what this command has read already.

    The search for a run to resume prepares one job for each candidate run, with that run's saved --eval-fraction. The
    cache's key leaves out --eval-fraction, since the data is split only after reading.
    """
    data = dataclasses.replace(options.data, eval_fraction=0.0)
    if start.adapter or options.training.eval_only:  # a trained model gets prompts as its own tokenizer renders them
        data = dataclasses.replace(data, adds_template=False)
    key = (data, chat_source(start), start.base, data_kind)
    if key not in options.loaded:
        options.loaded[key] = read_data(*key)
    return options.loaded[key]


def step_count(training: TrainingOptions, batches_an_epoch: float, least_steps: int) -> int:
    """Returns the run's steps: from --max-steps, from --epochs, or else one epoch and at least `least_steps`."""
    if training.max_steps:
        return training.max_steps
    if training.epochs:
        return math.ceil(training.epochs * batches_an_epoch)
    return max(math.ceil(batches_an_epoch), least_steps)


def evaluation_count(trained: int, held_out: int, epochs: int) -> int:
    """Returns how many evaluations a run gets: the wanted number if affordable, and at least one.

    `trained` counts the examples of all training steps together. `held_out` counts the examples of one evaluation.
    """
    if epochs > USUAL_EVALUATIONS:
        wanted, share = epochs, OVERFITTING_SHARE
    else:
        wanted, share = USUAL_EVALUATIONS, EVALUATION_SHARE
    affordable = int(share * trained / (EVALUATION_COST * held_out))
    return min(max(affordable, 1), wanted)


def read_job(
    options: Options, start: Start, data_kind: DataKind, hardware: Hardware, *, samples: int = 1, least_steps: int = 1
) -> Job:
    """Reads the data, and settles the precision, the batch size and the steps.

    `samples` is the number of responses to each prompt in RL, so a step takes --batch-size / `samples` items. Without
    --epochs or --max-steps, a run is one epoch and at least `least_steps`.
    """
    options = with_precision(options, start.base, hardware)
    if "batch_size" not in options.given:  # every process needs something to work on
        options = options.replace(batch_size=max(options.training.batch_size, samples * process_count()))
    model = options.model
    training = options.training
    if options.output.merge:
        check_mergeable(start)
    if training.batch_size // samples < process_count():
        raise UserError(
            f"--batch-size {training.batch_size} is for all {process_count()} processes together. Raise it."
        )
    if model.shard and (process_count() == 1 or model.quantize == "nf4" or model.dtype == "float16"):
        raise UserError("--shard needs several processes from torchrun, --quantize none, and bfloat16 or float32.")

    dataset = read_data_once(options, start, data_kind)
    options = options.replace(date=dataset.chat.date, adds_template=dataset.options.adds_template)
    options = options.fill(eval_fraction=dataset.default_eval_fraction())
    items, held_out = dataset.split(options.data.eval_fraction)
    if training.eval_only and not held_out:
        raise UserError("--eval-only needs held-out data: pass --eval-data, or an --eval-fraction above 0.")

    per_step = training.batch_size // samples
    # In RL a batch goes on into the next epoch, so an epoch need not be a whole number of batches.
    batches = len(items) / per_step if data_kind.is_prompts else math.ceil(len(items) / per_step)
    steps = step_count(training, batches, least_steps)
    # A run of many epochs gets more evaluations, since it may overfit. RL is evaluated like a run of one epoch.
    epochs = 1 if data_kind.is_prompts else round(steps / batches)
    evaluated = max(len(held_out), per_step)  # an evaluation is counted as at least one batch
    evaluations = evaluation_count(steps * per_step, evaluated, epochs)
    options = options.fill(eval_steps=math.ceil(steps / evaluations))

    inputs: dict[str, Any] = dict(dataset.hashes(options.data.eval_fraction))
    inputs[f"{WEIGHTS_OF} --base"] = start.base.fingerprint()
    inputs["the starting adapter"] = start.adapter.fingerprint() if start.adapter else None
    inputs[SCRIPT] = options.script  # the hash of an edited script, or None
    if model.shard:
        inputs[SHARDS] = process_count()
    job = Job(
        options=options,
        start=start,
        hardware=hardware,
        chat=dataset.chat,
        data_kind=data_kind,
        items=items,
        held_out=held_out,
        columns=dataset.columns,
        steps=steps,
        inputs=inputs,
    )
    return job.using([start.base, start.adapter.source if start.adapter else None], inputs={})


# ---- src/rollout/strips.py -------------------------------------------------------------------------------------------
# The decoder's cache: a strip of slots for each prompt and for each response, and attention over strips.
#
# A slot holds one token's key and value. A row is one sequence of a decoding step's batch. Idle rows pad the batch to a
# CUDA graph's fixed size, and the other rows are live.
#
# Several rows may read one prompt's strip. Each of these rows has a seat, its place among that strip's readers, so that
# attention can run with the strips as its batch.

Array = TypeVar("Array", np.ndarray, Tensor)
SLOT_MULTIPLE = 16  # attention kernels want a mask's width to be a multiple of this


def whole_slots(count: int) -> int:
    """Rounds up to a multiple of SLOT_MULTIPLE."""
    return count + -count % SLOT_MULTIPLE


class Entry(NamedTuple):
    """Names one of a layer's cached tensors."""

    kind: str  # keys, values or a recurrent state
    call: int  # the layer's place in a pass, since some models run one module several times


class Readers(NamedTuple, Generic[Array]):
    """Which strip each row of a step reads. Rows that read one strip are neighbours, and form a run."""

    strip: Array  # [rows]
    length: Array  # [rows]: the strip's filled slots
    position: Array  # [rows]: the position of the row's token, counted from the strip's first slot
    run_starts: Array  # [rows + 1]: each run's first row, padded with the number of rows
    seating: Array  # [strips, seats]: each strip's rows, padded with row 0
    seat: Array  # [rows]: the row's place in the flattened seating


class Strips:
    """Equally long strips, each lent to one holder (a prompt or a response) at a time.

    Each of `tensors` has the strips as its first dimension.

    strip 0:  k k k k k . . .      k is a token's key and value, and . is free
    strip 1:  k k . . . . . .
    spare:    k . . . . . . .      for the idle rows that fill a graph's batch
    """

    def __init__(self, count: int, capacity: int, holders: int, *, has_spare: bool = False) -> None:
        """Makes `count` strips of at least `capacity` slots, for prompts or responses numbered below `holders`."""
        self.count = count + 1 if has_spare else count
        self.capacity = whole_slots(capacity)
        self.free = list(reversed(range(count)))
        self.strip_of = np.full(holders, -1)
        self.tensors: dict[Entry, Tensor] = {}

    def lend(self, holders: np.ndarray) -> None:
        self.strip_of[holders] = [self.free.pop() for _ in holders]

    def take_back(self, holders: np.ndarray) -> None:
        self.free += self.strip_of[holders].tolist()
        self.strip_of[holders] = -1

    def drop_free(self) -> None:
        """Shrinks every tensor to the strips that are in use, and renumbers the strips."""
        holders = np.flatnonzero(self.strip_of >= 0)
        for name, tensor in self.tensors.items():
            self.tensors[name] = tensor.index_select(0, to_device([self.strip_of[holders]], tensor.device))
        self.strip_of[holders] = np.arange(len(holders))
        self.count = len(holders)
        self.free = []

    def tensor(self, name: Entry, like: Tensor, *, has_slots: bool = False) -> Tensor:
        """Returns the tensor of that name, [strips, ...] or [strips, slots, ...]. The tensor starts as zeros.

        `like` gives the dtype, the device, and all dimensions after its first.
        """
        if name not in self.tensors:
            leading = (self.count, self.capacity) if has_slots else (self.count,)
            self.tensors[name] = like.new_zeros(*leading, *like.shape[1:])
        return self.tensors[name]

    def write(self, name: Entry, slots: Tensor, states: Tensor) -> Tensor:
        """Stores the states at `slots`, which are numbered through all strips. Returns that name's whole tensor."""
        stored = self.tensor(name, states, has_slots=True)
        stored.flatten(0, 1).index_copy_(0, slots.to(states.device), states)
        return stored

    def readers(
        self, holders: np.ndarray, *, lengths: np.ndarray, positions: np.ndarray, rows: int, seats: int
    ) -> Readers[np.ndarray]:
        """Returns which strip each of a step's `rows` reads. `seats` is the most rows that read one strip.

        The live rows come first, and `holders`, `lengths` and `positions` have a value for each live row. A live row
        reads its holder's strip. An idle row reads one slot of the last strip.
        """
        strips = self.strip_of[holders]
        live = np.arange(len(strips))
        starts_run = np.diff(strips, prepend=-1) != 0
        live_starts = live[starts_run]
        run_of_row = starts_run.cumsum() - 1
        place_in_run = live - live_starts[run_of_row]
        seat = strips * seats + place_in_run
        seating = np.zeros(self.count * seats, np.int64)
        seating[seat] = live
        idle_starts = np.arange(len(live), rows)  # each idle row is a run of its own

        def filled_up(values: np.ndarray, filler: int, length: int = rows) -> np.ndarray:
            return np.concatenate([values, np.full(length - len(values), filler)])

        return Readers(
            strip=filled_up(strips, self.count - 1),
            length=filled_up(lengths, 1),
            position=filled_up(positions, 0),
            run_starts=filled_up(np.concatenate([live_starts, idle_starts]), filler=rows, length=rows + 1),
            seating=seating.reshape(self.count, seats),
            seat=filled_up(seat, 0),
        )


class AttentionKernel(enum.StrEnum):
    """For decoding, the fastest first. A layer that doesn't suit a kernel takes the next kernel."""

    FLASH = "flash attention"  # reads only the filled slots
    MASKED = "fused attention"
    EXPLICIT = "matrix products"


class PartialAttention(NamedTuple):
    """Attention over some of the keys.

    Query heads that share a key head are laid out like tokens, so that the key head's keys are read only once.
    """

    output: Tensor  # [rows, query heads of a key head, key heads, size]
    log_sum: Tensor  # [rows, query heads of a key head, key heads], of the exponentials of the scores


class StripReader:
    """Attention over the prompts' or the responses' strips during one step. Layers share the masks and segments."""

    def __init__(self, readers: Readers[Tensor], capacity: int, span: int) -> None:
        """Without flash attention, the first `span` slots of every strip are read."""
        self.readers = readers
        self.capacity = capacity
        self.span = span
        self.known_segments: dict[tuple, Segments] = {}
        self.known_masks: dict[tuple, Tensor] = {}

    def segments(self, window: int | None, group: int, device: torch.device) -> Segments:
        key = (window, group, device)
        if key not in self.known_segments:
            self.known_segments[key] = self.make_segments(*key)
        return self.known_segments[key]

    def mask(self, window: int | None, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        key = (window, group, dtype, device)
        if key not in self.known_masks:
            self.known_masks[key] = self.make_mask(*key)
        return self.known_masks[key]

    def first_visible(self, window: int | None) -> Tensor:
        """Returns the first slot that each row attends to, counted within the row's strip, [rows].

        Each row sees at least its strip's last token, since no kernel copes with a row that sees nothing.
        """
        if not window:
            return torch.zeros_like(self.readers.length)
        return torch.minimum(self.readers.position + 1 - window, self.readers.length - 1).clamp(min=0)

    def is_out_of_sight(self, window: int) -> Tensor:
        """Whether each row's whole strip lies before the row's window, [rows]."""
        return self.readers.position + 1 - window >= self.readers.length

    def make_segments(self, window: int | None, group: int, device: torch.device) -> Segments:
        """Tells flash attention which slots each run of rows reads. `group` is the query heads per key head."""
        readers = self.readers
        rows, seats = len(readers.strip), readers.seating.shape[1]
        run_starts = readers.run_starts
        if window:  # each row is a run of its own, since each sees other slots
            run_starts = torch.arange(rows + 1, device=run_starts.device)
        # The padding of `run_starts` makes empty runs. Its value, `rows`, is no valid index.
        first_row_of_run = run_starts.clamp(max=rows - 1)
        first_slot = self.first_visible(window)
        return Segments(
            query_starts=(run_starts * group).to(device, torch.int32),
            key_starts=(readers.strip * self.capacity + first_slot)[first_row_of_run].to(device, torch.int32),
            longest_query=group if window else group * seats,
            longest_key=self.capacity,
            key_counts=(readers.length - first_slot)[first_row_of_run[:-1]].to(device, torch.int32),
        )

    def make_mask(self, window: int | None, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns the additive mask of the slots that each row sees, [strips, 1, seats x group, span].

        `group` is the query heads per key head.
        """
        seating = self.readers.seating[:, :, None]
        slots = torch.arange(self.span, device=seating.device)
        is_visible = (slots >= self.first_visible(window)[seating]) & (slots < self.readers.length[seating])
        return additive_mask(is_visible, dtype).repeat_interleave(group, 1)[:, None].to(device)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec, kernel: AttentionKernel
    ) -> PartialAttention:
        """Returns each row's attention over its strip.

        The query is [rows, query heads of a key head, key heads, size]. Keys and values are [strips, slots, key heads,
        size].
        """
        rows, group = query.shape[:2]
        if kernel == AttentionKernel.FLASH and not spec.cap and has_flash_attention(query, values):
            segments = self.segments(spec.window, group, query.device)
            query, keys, values = (part.flatten(0, 1) for part in (query, keys, values))
            output, log_sum = flash_attention(query, keys, values, segments, spec.scale, causal=False)
            return PartialAttention(output.unflatten(0, (rows, group)), log_sum.T.unflatten(0, (rows, group)))

        # The queries are grouped by the strip that they read, and the results are put back in the order of the rows.
        seating = self.readers.seating.to(query.device)
        seated = query.index_select(0, seating.flatten())
        seated = seated.view(len(seating), -1, *query.shape[2:])  # [strips, seats x group, key heads, size]
        results = attention_with_log_sum(
            seated.transpose(1, 2),
            keys[:, : self.span].transpose(1, 2),
            values[:, : self.span].transpose(1, 2),
            self.mask(spec.window, group, query.dtype, query.device),
            spec,
            may_fuse=kernel != AttentionKernel.EXPLICIT,
        )
        seat = self.readers.seat.to(query.device)
        by_seat = (part.transpose(1, 2).unflatten(1, (-1, group)).flatten(0, 1) for part in results)
        return PartialAttention(*(part.index_select(0, seat) for part in by_seat))


def merged_attention(first: PartialAttention, second: PartialAttention, sinks: Tensor | None) -> Tensor:
    """Attention over both parts' keys, [rows, key heads, query heads of a key head, size].

    `sinks` has each head's score of attending to nothing, in a model with attention sinks.
    """
    # Of one softmax over all keys, the second part gets exp(second) / (exp(first) + exp(second)).
    second_share = torch.sigmoid(second.log_sum - first.log_sum)
    output = torch.lerp(first.output, second.output, second_share[..., None].to(first.output.dtype))
    if sinks is not None:
        log_sum = torch.logaddexp(first.log_sum, second.log_sum)
        _, group, key_heads = log_sum.shape
        sinks = sinks.view(key_heads, group).T  # laid out like a row of `log_sum`
        keys_share = F.sigmoid(log_sum - sinks)  # of the softmax. The sink gets the rest, and adds no output
        output = output * keys_share[..., None].to(output.dtype)
    return output.transpose(1, 2)


# ---- src/rollout/cached_passes.py ------------------------------------------------------------------------------------
# The passes that use the cache.
#
# A prefill caches prompts, a step adds a token to each response, and an extension adds an environment's tokens.
#
# The cache is made of strips: one for each prompt and one for each response, with a slot for each token. The model's
# layers call a pass's `attend`, `convolve` and `delta_rule` in place of their own operations. A pass numbers these
# calls with its counter `calls`, and the number tells which layer's `Entry` of the cache is meant.

KEYS = "keys"
VALUES = "values"
RECURRENT = "recurrent"  # a convolution's last inputs, or the delta rule's state


class Prefill:
    """A pass over a packed row of prompts. Each layer also writes to the prompts' strips what later steps need."""

    def __init__(self, row: Row, prompts: Strips, strips: np.ndarray) -> None:
        """`prompts` is the cache of all prompts, and `strips` has the strip's number for each prompt of the row."""
        self.row = row
        self.prompts = prompts
        self.strips = row.put(strips)
        # Each token of each prompt is copied from a place in the row to a slot. Slots are numbered through all strips.
        # Prompts that begin alike share places, but no slots. `put` concatenates arrays on the row's device.
        self.places = row.put(*row.places)
        first_slots = strips * prompts.capacity
        slots = [first + np.arange(len(places)) for first, places in zip(first_slots, row.places, strict=True)]
        self.slots = row.put(*slots)
        self.calls = itertools.count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Caches the prompts' keys and values, and attends within the row. In: [1, heads, tokens, size]."""
        call = next(self.calls)
        for kind, states in ((KEYS, key), (VALUES, value)):
            by_place = states[0].transpose(0, 1)  # [tokens, heads, size]
            self.prompts.write(Entry(kind, call), self.slots, by_place[self.places.to(states.device)])
        return self.row.attend(query, key, value, spec)

    def keep(self, states: Tensor) -> None:
        """Stores each prompt's recurrent state of the current layer in that prompt's strip."""
        self.prompts.tensor(Entry(RECURRENT, next(self.calls)), states)[self.strips.to(states.device)] = states

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Convolves the row, and keeps each prompt's last inputs, which the next token's convolution will need."""
        run_up = convolution.kernel_size[0] - 1
        places = self.row.put(*(last_places(prompt_places, run_up) for prompt_places in self.row.places))
        self.keep(gather_or_zeros(inputs, places).unflatten(0, (-1, run_up)))
        return self.row.convolve(convolution, inputs)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        outputs, states = self.row.delta_rule_and_states(inputs, keep_states=True)
        self.keep(torch.stack(states))
        return outputs


class DecodingStep:
    """A pass over a batch with one new token a row. The token attends to the row's prompt and response."""

    def __init__(
        self,
        prompts: Strips,
        responses: Strips,
        of_prompts: StripReader,
        of_responses: StripReader,
        kernel: AttentionKernel,
    ) -> None:
        """A `StripReader` attends to strips. Its `readers` has each row's strip and the new token's position."""
        self.prompts = prompts
        self.responses = responses
        self.of_prompts = of_prompts
        self.of_responses = of_responses
        self.kernel = kernel
        self.strips = of_responses.readers.strip
        self.slots = self.strips * responses.capacity + of_responses.readers.position
        self.calls = itertools.count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Caches the new keys and values, attends separately to response and prompt, and merges the results.

        The inputs are [rows, heads, 1, size].
        """
        call = next(self.calls)
        keys = self.responses.write(Entry(KEYS, call), self.slots, key[:, :, 0])
        values = self.responses.write(Entry(VALUES, call), self.slots, value[:, :, 0])
        # The query becomes [rows, query heads of a key head, key heads, size].
        query = query[:, :, 0].unflatten(1, (key.shape[1], -1)).transpose(1, 2).contiguous()

        own = self.of_responses.attend(query, keys, values, spec, self.kernel)
        stored = self.prompts.tensors
        shared = self.of_prompts.attend(
            query, stored[Entry(KEYS, call)], stored[Entry(VALUES, call)], spec, self.kernel
        )
        if spec.window:
            # A kernel needs a key for every row, so a prompt's last token is read even from before the window.
            # Such a prompt must get no weight in the merge.
            is_out_of_sight = self.of_prompts.is_out_of_sight(spec.window).to(query.device)
            shared = shared._replace(log_sum=shared.log_sum.masked_fill(is_out_of_sight[:, None, None], -math.inf))
        return merged_attention(own, shared, spec.sinks)

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(inputs.device)
        recent = torch.cat([stored[strips], inputs[:, None]], 1)
        stored[strips] = recent[:, 1:]
        return depthwise_convolution(convolution, recent)[:, 0]

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(stored.device)
        states = stored[strips]  # a copy
        outputs = delta_rule_step(inputs, states)  # updates `states` in place
        stored[strips] = states
        return outputs


class Addition(NamedTuple):
    """Tokens to append to a response's strip."""

    tokens: Tokens
    strip: int
    filled: int  # how many slots of that strip are already in use
    prompt_strip: int
    prompt_length: int


class Extension:
    """A row of additions, each of which attends to its prompt and to its response so far."""

    def __init__(
        self, additions: list[Addition], prompts: Strips, responses: Strips, device: torch.device, kernels: Kernels
    ) -> None:
        self.additions = additions
        self.prompts = prompts
        self.responses = responses
        self.calls = itertools.count()
        self.lengths = [len(each.tokens) for each in additions]

        slots, positions, key_lengths = [], [], []
        for each in additions:
            in_strip = each.filled + np.arange(len(each.tokens))
            slots.append(each.strip * responses.capacity + in_strip)
            positions.append(each.prompt_length + in_strip)
            key_lengths.append(each.prompt_length + each.filled + len(each.tokens))
        self.ids = to_device([each.tokens for each in additions], device)[None]
        self.positions = to_device(positions, device)[None]
        self.slots = to_device(slots, device)
        self.strips = to_device([np.array([each.strip for each in additions])], device)
        # For attention and convolutions: the added tokens are the queries, and their whole sequences are the keys.
        self.segmentation = Segmentation(self.lengths, key_lengths, device, kernels)
        # For the delta rule: each addition's places in the row. No place is shared, so the tree has no branches.
        places = np.split(np.arange(sum(self.lengths)), np.cumsum(self.lengths[:-1]))
        self.tree = SequenceTree(places, device)

    def whole_sequences(self, name: Entry, added: Tensor) -> Tensor:
        """Caches the added keys or values. Returns the whole sequences' keys or values, [tokens, heads, size]."""
        response_cache = self.responses.write(name, self.slots, added)
        prompt_cache = self.prompts.tensors[name]
        parts = []
        for each in self.additions:
            parts.append(prompt_cache[each.prompt_strip, : each.prompt_length])
            parts.append(response_cache[each.strip, : each.filled + len(each.tokens)])
        return torch.cat(parts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Caches the added keys and values, and attends to the whole sequences. In: [1, heads, tokens, size]."""
        call = next(self.calls)
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        keys = self.whole_sequences(Entry(KEYS, call), key)
        values = self.whole_sequences(Entry(VALUES, call), value)
        return self.segmentation.attend(query, keys, values, spec)

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Convolves each addition after its run-up, the last inputs stored in its strip. Stores the next run-up."""
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(stored.device)
        with_run_ups = [torch.cat(parts) for parts in zip(stored[strips], inputs.split(self.lengths), strict=True)]
        stored[strips] = torch.stack([own[-stored.shape[1] :] for own in with_run_ups])
        return self.segmentation.convolve(convolution, torch.cat(with_run_ups))

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        stored = self.responses.tensors[Entry(RECURRENT, next(self.calls))]
        strips = self.strips.to(stored.device)
        outputs, states = delta_rule_in_chunks(inputs, self.tree, keep_states=True, start=stored[strips])
        stored[strips] = torch.stack(states)
        return outputs


# ---- src/rollout/graphs.py -------------------------------------------------------------------------------------------
# Replaying a decoding step as a CUDA graph: launching its kernels one by one takes longer than running them.


def try_without_waiting(work: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Returns `work()`, and whether it ran without waiting for the GPU. Only such work can become a CUDA graph."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, not any("called a synchronizing" in str(warning.message) for warning in caught)


@functools.cache
def recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # one for all graphs, since cuBLAS keeps a workspace for each stream


def record_graph(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Captures `work` as a CUDA graph without running it. Also returns the tensor that each replay writes to."""
    graph = torch.cuda.CUDAGraph()
    # If recording fails, torch.cuda.graph doesn't restore the current stream. The outer context does.
    # With "thread_local", another thread's CUDA calls during the recording are not errors.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, stream=recording_stream(), capture_error_mode="thread_local"),
    ):
        return graph, work()


class GraphRunner:
    """Runs a step whose inputs are arrays on the host: eagerly the first time, and from then on as a graph."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.graph: torch.cuda.CUDAGraph | None = None
        self.input = torch.empty(0)  # the graph reads here
        self.output = torch.empty(0)  # and writes here

    def forget(self) -> None:
        """Drops the graph. Call this when the step's shapes or tensors have changed."""
        self.graph = None
        self.output = torch.empty(0)

    def run(self, step: Callable[..., Tensor], inputs: tuple, device: torch.device) -> Tensor:
        """Returns `step(inputs)`, with each array as a tensor on the device. The next replay may overwrite the result.

        The arrays must be int64 or float64: they are all viewed as int64, and sent to the device in one transfer.
        """
        arrays, structure = tree_flatten(inputs)
        packed = torch.from_numpy(np.concatenate([array.ravel().view(np.int64) for array in arrays]))
        if self.graph:
            self.input.copy_(packed, non_blocking=True)
            self.graph.replay()
            return self.output

        def unpack_and_step() -> Tensor:
            parts = self.input.split([array.size for array in arrays])
            tensors = [
                part.view(torch.from_numpy(array).dtype).view(array.shape)
                for part, array in zip(parts, arrays, strict=True)
            ]
            return step(tree_unflatten(tensors, structure))

        self.input = packed.to(device, non_blocking=True)
        if not self.enabled:
            return unpack_and_step()
        output, can_be_recorded = try_without_waiting(unpack_and_step)
        self.enabled = can_be_recorded
        if self.enabled:
            self.graph, self.output = record_graph(unpack_and_step)
        else:
            say("Going on without CUDA graphs, which is slower: a step waits for the GPU, as MoE layers often do.")
        return output


# ---- src/rollout/decoders.py -----------------------------------------------------------------------------------------
# Decoding the next token, for episodes that start and end at different times.
#
# A strip is the key-value cache of one prompt or of one response. `uniform` holds the random number that decides
# each episode's next token. A graph is a CUDA graph, and needs the same batch size and tensors at every step.

Episodes = np.ndarray  # their numbers, in rising order
# From states, logits and uniform numbers to a row for each sequence: a token's id, log-probability, entropy and value.
Draw = Callable[[Tensor, Tensor, Tensor], Tensor]

# Only flash attention skips free strips. Without it, they are dropped once the share in use falls to this.
USED_SHARE = 0.7
SMALLEST_GRAPH = 32  # rows. A GPU is no faster on fewer
GRAPH_SHRINKING = 4  # recording takes several steps' time, so a graph is replaced only to shrink by this factor


class Decoder(Protocol):
    can_extend: bool  # if not, an episode leaves the decoder after each turn

    def start(self, waiting: Episodes, uniform: np.ndarray) -> np.ndarray:
        """Starts the first waiting episodes, as many as have room. Returns a row of `Draw` for each, or no rows."""

    def step(self, running: Episodes, lengths: np.ndarray, tokens: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Returns a row of `Draw` for each episode, given its count of generated tokens and its latest token."""

    def extend(self, episodes: Episodes, lengths: np.ndarray, tokens: list[Tokens]) -> None:
        """Caches `tokens` for each episode, without drawing any.

        An episode's `tokens` begin with its latest generated token, which `lengths` already counts.
        """

    def release(self, ended: Episodes) -> None: ...


class CacheSize(NamedTuple):
    prompts: int  # at a time
    responses: int  # at a time
    new_tokens: int  # of a response


class StepInputs(NamedTuple, Generic[Array]):
    tokens: Array
    uniform: Array
    of_prompts: Readers[Array]
    of_responses: Readers[Array]


class GroupDecoder:
    """For models whose sequences can be packed into one row.

    Consecutive episodes with the same prompt share that prompt's prefill and strip.
    """

    can_extend = True

    def __init__(
        self,
        network: Network,
        memory: MemoryPlan,
        prompts: list[Tokens],
        size: CacheSize,
        draw: Draw,
        graph: GraphRunner,
        kernel: AttentionKernel,
    ) -> None:
        """`prompts` has each episode's prompt. `memory` splits a prefill into passes that fit."""
        self.network = network
        self.memory = memory
        self.draw = draw
        self.graph = graph
        self.kernel = kernel
        self.distinct_prompts, self.prompt_of = distinct_neighbours(prompts)
        self.prompt_lengths = np.array([len(prompt) for prompt in self.distinct_prompts])
        self.unended_per_prompt = np.bincount(self.prompt_of)  # counts of episodes
        self.largest_group = int(self.unended_per_prompt.max())
        self.prefilled = 0  # how many of the distinct prompts
        self.waiting_count = len(prompts)  # of episodes
        self.graph_rows = size.responses

        self.prompt_strips = Strips(
            size.prompts, capacity=int(self.prompt_lengths.max()), holders=len(self.distinct_prompts)
        )
        # The idle rows of a graph's batch write to a spare strip.
        self.response_strips = Strips(
            size.responses, capacity=size.new_tokens, holders=len(prompts), has_spare=graph.enabled
        )
        self.last_states: dict[int, Tensor] = {}  # of each prefilled prompt

    def prefill(self) -> None:
        """Caches further prompts in all free strips, since a pass costs much the same for many prompts as for one."""
        first = self.prefilled
        self.prefilled = min(first + len(self.prompt_strips.free), len(self.distinct_prompts))
        self.prompt_strips.lend(np.arange(first, self.prefilled))
        # `row.predictors` has the place before each answer token. With one dummy token, that is each prompt's end.
        examples = [Example(prompt, NO_ANSWER) for prompt in self.distinct_prompts[first : self.prefilled]]
        for group in self.memory.group(self.network, examples):
            prompt_indices = first + np.array(group)
            row = Row([examples[index] for index in group], self.network.device, self.network.kernels)
            prefill = Prefill(row, self.prompt_strips, self.prompt_strips.strip_of[prompt_indices])
            hidden = self.network.run(row.ids, row.positions, row=prefill)[0, row.predictors]
            self.last_states |= zip(prompt_indices.tolist(), hidden, strict=True)

    def start(self, waiting: Episodes, uniform: np.ndarray) -> np.ndarray:
        episodes = waiting[: len(self.response_strips.free)]
        needs_prefill = len(episodes) > 0 and self.prompt_of[episodes[-1]] >= self.prefilled
        if needs_prefill:
            self.prefill()
        episodes = episodes[self.prompt_of[episodes] < self.prefilled]
        if not len(episodes):
            return np.zeros(0)
        self.response_strips.lend(episodes)
        self.waiting_count -= len(episodes)
        self.copy_recurrent_states(episodes)

        hidden = torch.stack([self.last_states[prompt] for prompt in self.prompt_of[episodes]])
        own_uniform = torch.from_numpy(uniform[: len(episodes)]).to(hidden.device)
        return self.draw(hidden, self.network.logits(hidden), own_uniform).cpu().numpy()

    def copy_recurrent_states(self, episodes: Episodes) -> None:
        """Copies each episode's linear-attention states from the prompt's strip to the response's strip."""
        sources = to_device([self.prompt_strips.strip_of[self.prompt_of[episodes]]], self.network.device)
        targets = to_device([self.response_strips.strip_of[episodes]], self.network.device)
        for name, states in self.prompt_strips.tensors.items():
            if name.kind == RECURRENT:
                self.response_strips.tensor(name, states)[targets.to(states.device)] = states[sources.to(states.device)]

    def extend(self, episodes: Episodes, lengths: np.ndarray, tokens: list[Tokens]) -> None:
        network = self.network
        additions = []
        for episode, length, added in zip(episodes, lengths, tokens, strict=True):
            prompt = self.prompt_of[episode]
            addition = Addition(
                tokens=added,
                strip=int(self.response_strips.strip_of[episode]),
                filled=int(length) - 1,  # the latest token is not yet cached
                prompt_strip=int(self.prompt_strips.strip_of[prompt]),
                prompt_length=int(self.prompt_lengths[prompt]),
            )
            additions.append(addition)
        as_prompts = [Example(added, NO_ANSWER) for added in tokens]  # only for `memory.group` to read the lengths
        for group in self.memory.group(network, as_prompts):
            chosen = [additions[index] for index in group]
            row = Extension(chosen, self.prompt_strips, self.response_strips, network.device, network.kernels)
            network.run(row.ids, row.positions, row=row)

    def release(self, ended: Episodes) -> None:
        """Frees the strips of ended episodes and of prompts with no episode left, and may shrink the cache."""
        self.response_strips.take_back(ended)
        np.subtract.at(self.unended_per_prompt, self.prompt_of[ended], 1)
        prompt_indices = np.unique(self.prompt_of[ended])
        self.prompt_strips.take_back(prompt_indices[self.unended_per_prompt[prompt_indices] == 0])
        # Free strips stay if waiting episodes will take them, flash attention skips them, or a graph needs its tensors.
        if self.waiting_count or self.kernel == AttentionKernel.FLASH or self.graph.enabled:
            return
        for strips in (self.prompt_strips, self.response_strips):
            in_use = strips.count - len(strips.free)
            if in_use <= USED_SHARE * strips.count:
                strips.drop_free()

    def batch_rows(self, live: int) -> int:
        """Returns the next step's batch size: `live`, or a CUDA graph's fixed size, which idle rows fill up.

        Drops the graph once few enough episodes are left, so that a smaller graph is recorded.
        """
        if not self.graph.enabled:
            return live
        smaller = self.graph_rows // GRAPH_SHRINKING
        unended = int(self.unended_per_prompt.sum())  # includes episodes that wait for their environments
        if not self.waiting_count and max(unended, SMALLEST_GRAPH) <= smaller:
            self.graph_rows = smaller
            self.graph.forget()
        return self.graph_rows

    def step(self, running: Episodes, lengths: np.ndarray, tokens: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        rows = self.batch_rows(len(running))
        prompt_indices = self.prompt_of[running]
        prompt_lengths = self.prompt_lengths[prompt_indices]
        # Attention reads the first `span` slots of each strip. A slot holds one token.
        if self.graph.enabled:  # a graph has one shape for all steps
            rows_per_prompt = self.largest_group
            prompt_span, response_span = self.prompt_strips.capacity, self.response_strips.capacity
        else:
            rows_per_prompt = int(np.bincount(prompt_indices).max())
            prompt_span, response_span = whole_slots(prompt_lengths.max()), whole_slots(lengths.max())

        def forward(inputs: StepInputs[Tensor]) -> Tensor:
            of_prompts = StripReader(inputs.of_prompts, self.prompt_strips.capacity, prompt_span)
            of_responses = StripReader(inputs.of_responses, self.response_strips.capacity, response_span)
            step = DecodingStep(self.prompt_strips, self.response_strips, of_prompts, of_responses, self.kernel)
            positions = inputs.of_prompts.position  # counted from the prompt's start, so in the whole sequence
            hidden = self.network.run(inputs.tokens[:, None], positions[:, None], row=step)[:, 0]
            return self.draw(hidden, self.network.logits(hidden), inputs.uniform.float())

        idle = np.zeros(rows - len(running), np.int64)
        # `readers` tells each row which strip to read. `seats` is the most rows that read one strip.
        inputs = StepInputs(
            tokens=np.concatenate([tokens, idle]),
            uniform=np.concatenate([uniform, idle], dtype=np.float64),
            of_prompts=self.prompt_strips.readers(
                prompt_indices,
                lengths=prompt_lengths,
                positions=prompt_lengths + lengths - 1,
                rows=rows,
                seats=rows_per_prompt,
            ),
            of_responses=self.response_strips.readers(
                running, lengths=lengths, positions=lengths - 1, rows=rows, seats=1
            ),
        )
        drawn = self.graph.run(forward, inputs, self.network.device)
        return drawn.cpu().numpy()[: len(running)]  # the step's one wait for the device


def distinct_neighbours(prompts: list[Tokens]) -> tuple[list[Tokens], np.ndarray]:
    """Returns the prompts without consecutive repeats, and each given prompt's index in that shorter list."""
    distinct: list[Tokens] = []
    places = []
    for prompt in prompts:
        if not distinct or not np.array_equal(prompt, distinct[-1]):
            distinct.append(prompt)
        places.append(len(distinct) - 1)
    return distinct, np.array(places)


class LibraryDecoder:
    """For every other model, through the model's forward and cache: one batch after another, padded on the left."""

    can_extend = False

    def __init__(self, network: Network, prompts: list[Tokens], batch_size: int, draw: Draw) -> None:
        self.network = network
        self.prompts = prompts
        self.batch_size = batch_size
        self.draw = draw
        self.running = np.zeros(0, np.int64)
        self.cache: Any = None
        self.mask = torch.empty(0)  # [running, tokens so far]

    def start(self, waiting: Episodes, uniform: np.ndarray) -> np.ndarray:
        if len(self.running):  # the next batch starts only when the current batch has ended
            return np.zeros(0)
        self.running = waiting[: self.batch_size]
        self.cache = None
        ids, self.mask = pad_left([self.prompts[episode] for episode in self.running], self.network.device)
        return self.forward(ids, uniform[: self.batch_size])

    def step(self, running: Episodes, lengths: np.ndarray, tokens: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self.forward(to_device([tokens], self.network.device)[:, None], uniform)

    def extend(self, episodes: Episodes, lengths: np.ndarray, tokens: list[Tokens]) -> None:
        raise NotImplementedError("transformers' caches take equally many tokens for every sequence")

    def release(self, ended: Episodes) -> None:
        kept = np.flatnonzero(~np.isin(self.running, ended))
        self.running = self.running[kept]
        self.mask = self.mask[kept]
        if len(kept):
            self.cache.reorder_cache(torch.from_numpy(kept))

    def forward(self, ids: Tensor, uniform: np.ndarray) -> np.ndarray:
        """Runs the model on the new `ids`, [running, new tokens], and returns a row of `Draw` for each episode."""
        model, new = self.network.model, ids.shape[1]
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        # A purely recurrent model takes a mask of the new tokens alone.
        has_attention = hasattr(self.network.config, "num_attention_heads")
        mask = self.mask if has_attention else self.mask[:, -new:]
        with head_inputs(model) as states:  # the hidden states that reach lm_head
            output = model(
                ids, attention_mask=mask, position_ids=positions, cache=self.cache, use_cache=True, logits_to_keep=1
            )
        self.cache = output.cache  # transformers' newer name for `past_key_values`
        hidden = states[-1][:, -1].to(ids.device)
        return self.draw(hidden, output.logits[:, -1], torch.from_numpy(uniform).to(ids.device)).cpu().numpy()


# ---- src/rollout/decoding_weights.py ---------------------------------------------------------------------------------
# Weights prepared for decoding, so that work which every step would repeat is done once.

COPY_SHARE = 0.25  # the share of free memory that a second copy of the weights may take
USUAL_ROWS = 32  # the batch size that a CPU's packed weights are laid out for


def linear_function(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Returns a function for this linear layer. The weight is packed once on a CPU that supports its dtype."""
    is_native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bf16_instructions())
    if weight.is_cpu and is_native and torch.backends.mkldnn.is_available():
        return prepacked_linear(weight, bias, USUAL_ROWS)
    return functools.partial(F.linear, weight=weight, bias=bias)


def one_matrix(siblings: Sequence[nn.Module], dtype: torch.dtype) -> Outputs:
    """Returns a function that computes the outputs of all siblings, the layers that share an input, from one matrix.

    In fp32 the LoRAs are merged into that matrix. In half precision, merging would round a small update away and so
    change the policy. The LoRAs' A matrices then become further rows of the matrix, and a second product applies the
    B matrices.
    """
    weights, biases, lora_as, lora_bs = [], [], [], []
    for sibling in siblings:
        base = base_layer(sibling)
        weight = dense_weight(base, dtype)
        lora_b = weight.new_zeros(len(weight), 0)  # [outputs, rank of the unmerged LoRAs]
        for factor in active_factors(sibling):
            if dtype == torch.float32:
                weight = weight.addmm(factor.lora_b, factor.lora_a, alpha=factor.scale)
            else:
                lora_as.append(factor.lora_a.to(dtype))
                lora_b = torch.cat([lora_b, (factor.scale * factor.lora_b).to(dtype)], 1)
        weights.append(weight)
        biases.append(base.bias)
        lora_bs.append(lora_b)

    widths = [len(weight) for weight in weights]
    all_ranks = sum(map(len, lora_as))
    bias = None
    if any(layer_bias is not None for layer_bias in biases):
        filled = []
        for weight, layer_bias in zip(weights, biases, strict=True):
            filled.append(weight.new_zeros(len(weight)) if layer_bias is None else layer_bias)
        bias = F.pad(torch.cat(filled), (0, all_ranks)).to(dtype)
    rows = weights + lora_as  # stacked, [sum(widths) + all_ranks, inputs]
    linear = linear_function(torch.cat(rows) if len(rows) > 1 else rows[0].contiguous(), bias)
    # Block-diagonal, [all_ranks, sum(widths)], so that each sibling's low-rank states reach only its own outputs.
    all_lora_b = torch.block_diag(*lora_bs).T if all_ranks else None

    def compute(x: Tensor) -> Sequence[Tensor]:
        outputs, low_rank = linear(x.to(dtype)).split([sum(widths), all_ranks], 1)
        if all_lora_b is not None:
            outputs = torch.addmm(outputs, low_rank, all_lora_b)
        return outputs.split(widths, 1)

    return compute


@contextlib.contextmanager
def unsharded(network: Network) -> Iterator[None]:
    """Gathers a sharded network's layers for the whole block.

    FSDP would gather the layers in each pass. All processes would have to join every pass, but the processes decode
    for different numbers of steps.
    """
    layers = network.layers if network.sharded else []
    for layer in layers:
        layer.set_reshard_after_forward(False)
        layer.unshard()
    yield
    for layer in layers:
        layer.set_reshard_after_forward(True)
        layer.reshard()


def weight_count(layer: nn.Module) -> int:
    """Counts the entries of a layer's matrix. An NF4 layer is an nn.Linear whose packed weight has a lower `numel`."""
    base = base_layer(layer)
    return base.in_features * base.out_features if isinstance(base, nn.Linear) else base.weight.numel()


@contextlib.contextmanager
def weights_for_decoding(network: Network) -> Iterator[None]:
    """Inside the block, computes each group of layers that share an input, and the head, with `one_matrix`.

    The matrices are a second copy of the weights. If memory is too short for the copy, the layers stay as they are.
    """
    groups = list(network.siblings)
    head = network.model.get_output_embeddings()
    if is_projection(head):
        groups.append([head])
    copy_bytes = sum(weight_count(layer) for siblings in groups for layer in siblings) * network.dtype.itemsize
    with contextlib.ExitStack() as patches:
        if copy_bytes < COPY_SHARE * free_memory(network.device):
            for siblings in groups:
                # The first sibling to be called computes all outputs, and leaves the other siblings' in `waiting`.
                patches.enter_context(computed_together(siblings, one_matrix(siblings, network.dtype), waiting={}))
        yield


# ---- src/rollout/drawing.py ------------------------------------------------------------------------------------------
# From logits and uniform numbers to tokens.

LONGEST_BLOCK = 256  # entries of the vocabulary


def crossing(masses: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts each row's CDF. `masses` is [rows, entries] and need not sum to 1, and `quantiles` is [rows, 1].

    Returns the index of the entry in which each quantile falls, and how far into that entry it falls, from 0 to 1.
    """
    running_sums = masses.cumsum(1)
    target = quantiles * running_sums[:, -1:]
    index = torch.searchsorted(running_sums, target).clamp(max=masses.shape[1] - 1)
    overshoot = running_sums.gather(1, index) - target
    share = 1 - overshoot / masses.gather(1, index)
    # The share is the next search's quantile. At 0, that search could stop at an entry without mass.
    return index, share.nan_to_num(1.0).clamp(torch.finfo(share.dtype).eps, 1)


def quantile_places(probs: Tensor, quantiles: Tensor) -> Tensor:
    """Returns the index at each row's quantile, [rows, 1].

    A running sum over a whole vocabulary is slow. So one search finds a block of entries, and a second searches inside.
    """
    block_size = math.gcd(probs.shape[1], LONGEST_BLOCK)  # a divisor of the vocabulary's size needs no padding
    blocks = probs.unflatten(1, (-1, block_size))  # [rows, blocks, block size]
    block, share = crossing(blocks.sum(2), quantiles)
    within = blocks.gather(1, block[:, :, None].expand(-1, -1, block_size))[:, 0]  # [rows, block size]
    index, _ = crossing(within, share)
    return block * block_size + index


def draw_tokens(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Samples a token for each row. Also returns its log-probability over the whole vocabulary, and the entropy.

    `uniform` has a random number in [0, 1) for each row. That number decides the row's token.
    """
    if temperature not in (0, 1):
        logits = logits.float() / temperature
    log_probs = F.log_softmax(logits, -1, dtype=torch.float32)
    probs = log_probs.exp()
    entropy = -torch.linalg.vecdot(probs, log_probs)
    quantiles = 1 - uniform[:, None]  # above 0, so that a token without probability is never drawn
    is_greedy = temperature == 0
    if is_greedy:
        tokens = log_probs.argmax(-1, keepdim=True)
    elif top_p < 1:
        probs, order = probs.sort(-1, descending=True)
        nucleus = probs * (probs.cumsum(-1) - probs < top_p)
        tokens = order.gather(1, quantile_places(nucleus, quantiles))
    else:
        tokens = quantile_places(probs, quantiles)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0], entropy


# ---- src/rollout/trajectories.py -------------------------------------------------------------------------------------
# The parts of learning from a model's own samples: an engine samples turns, and an environment replies.
#
# A role, such as the policy, is a network with some of its adapters active. A role may have a head that gives values.

NO_TOKENS = np.zeros(0, np.int32)
REPLY_SECONDS = 0.05


class Response(NamedTuple):
    """One sampled turn. The tensors have a number for each token."""

    ids: Tokens
    log_probs: Tensor
    entropy: Tensor
    values: Tensor  # from the role's head, or zeros if the role has no head

    @staticmethod
    def empty() -> "Response":
        return Response(NO_TOKENS, torch.zeros(0), torch.zeros(0), torch.zeros(0))

    def followed_by(self, later: "Response") -> "Response":
        return Response(
            ids=np.concatenate([self.ids, later.ids]),
            log_probs=torch.cat([self.log_probs, later.log_probs]),
            entropy=torch.cat([self.entropy, later.entropy]),
            values=torch.cat([self.values, later.values]),
        )


class Trajectory(NamedTuple):
    """A prompt and all that has followed it. Tokens are only ever appended, never tokenized again."""

    prompt: Tokens
    ids: Tokens  # after the prompt
    is_sampled: np.ndarray  # for each of `ids`. False marks the environment's tokens
    sampled: Response  # the policy's turns, one after another

    @staticmethod
    def starting_with(prompt: Tokens) -> "Trajectory":
        return Trajectory(prompt, NO_TOKENS, np.zeros(0, bool), Response.empty())

    @property
    def example(self) -> Example:
        """The trajectory as a forward pass takes it."""
        return Example(self.prompt, (self.ids,))

    @property
    def length(self) -> int:
        """The number of sampled tokens. Only sampled tokens are trained on."""
        return len(self.sampled.ids)

    @property
    def last_turn(self) -> Tokens:
        """The sampled tokens since the environment's last token."""
        given = np.flatnonzero(~self.is_sampled)
        return self.ids[given[-1] + 1 :] if len(given) else self.ids

    def with_turn(self, given: Tokens, response: Response) -> "Trajectory":
        """Appends the environment's tokens, and the policy's response to them."""
        is_sampled = np.repeat([False, True], [len(given), len(response.ids)])
        return Trajectory(
            prompt=self.prompt,
            ids=np.concatenate([self.ids, given, response.ids]),
            is_sampled=np.concatenate([self.is_sampled, is_sampled]),
            sampled=self.sampled.followed_by(response),
        )


class Environment(Protocol):
    """What replies to the policy's turns in one episode."""

    def respond(self, trajectory: Trajectory) -> Future[Tokens | None]:
        """Starts computing the tokens between the policy's last turn and its next. A None result ends the episode."""

    def watching(self) -> AbstractContextManager[object]:
        """Returns the context in which to wait for a reply, so that a signal can still stop the run."""


class Rollout:
    """An episode under way. An engine adds the policy's tokens, and the rollout asks the environment for replies."""

    def __init__(self, prompt: Tokens, draws: Tensor, environment: Environment | None = None) -> None:
        """`draws` are the uniform random numbers that decide which tokens are sampled.

        There is a draw for each position after the prompt, so `len(draws)` is also the episode's token limit. The
        environment's tokens use up draws too.
        """
        self.trajectory = Trajectory.starting_with(prompt)
        self.draws = draws
        self.environment = environment
        self.reply: Future[Tokens | None] | None = None  # set from asking the environment until `take_reply`
        self.given = NO_TOKENS  # the latest reply's tokens, kept here until `add` appends them to the trajectory
        self.is_over = False
        self.is_cut_off = False

    @property
    def length(self) -> int:
        """The number of tokens after the prompt."""
        return len(self.trajectory.ids) + len(self.given)

    @property
    def context(self) -> Tokens:
        return np.concatenate([self.trajectory.prompt, self.trajectory.ids, self.given])

    @property
    def unused_draws(self) -> Tensor:
        return self.draws[self.length :]

    @property
    def wants_tokens(self) -> bool:
        return not self.is_over and not self.reply

    def add(self, response: Response, stop_ids: Collection[int]) -> None:
        """Appends sampled tokens. At the end of a turn, asks the environment for a reply."""
        self.trajectory = self.trajectory.with_turn(self.given, response)
        self.given = NO_TOKENS
        if response.ids[-1] not in stop_ids:
            is_at_token_limit = self.length == len(self.draws)
            self.is_over = self.is_cut_off = is_at_token_limit
        elif self.environment:
            self.reply = self.environment.respond(self.trajectory)
        else:
            self.is_over = True

    def take_reply(self) -> None:
        """Takes the environment's reply, if the reply is ready."""
        if not self.reply or not self.reply.done():
            return
        tokens = self.reply.result()
        self.reply = None
        if tokens is None:
            self.is_over = True
        elif len(tokens) >= len(self.unused_draws):  # the reply would leave no room for a token of the policy
            self.is_over = self.is_cut_off = True
        else:
            self.given = tokens


def wait_for_replies(rollouts: Iterable[Rollout], until: str = concurrent.futures.FIRST_COMPLETED) -> None:
    """Blocks until the first of the environments' replies has come, or all of them with `until=ALL_COMPLETED`.

    All replies first get REPLY_SECONDS to come, so that replies that come close together share a forward pass.
    """
    environment_of = {each.reply: each.environment for each in rollouts if each.reply and each.environment}
    replies = list(environment_of)
    _, pending = concurrent.futures.wait(replies, timeout=REPLY_SECONDS)
    if pending:
        # A run's environments all share one watchdog, so any environment's context covers the whole wait.
        any_busy_environment = environment_of[pending.pop()]
        with any_busy_environment.watching():
            concurrent.futures.wait(replies, return_when=until)


class Engine(Protocol):
    """Token ids in, token ids and their log-probabilities out."""

    stop_ids: set[int]
    is_the_policy: bool  # whether the engine's log-probabilities and values equal the role's, but for rounding

    def play(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Samples the policy's turns until all rollouts are over. A call after a failure continues the rollouts."""

    def start_early(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Lets the engine sample a later batch in the background, with the current weights.

        An engine may ignore this call. The `rollouts` stay as they are. A later `play` with the same prompts and draws
        gets the samples.
        """

    def sync(self, policy: Role) -> None:
        """Makes the engine sample from the policy's current weights from now on."""


# ---- src/rollout/scheduling.py ---------------------------------------------------------------------------------------
# Which episodes a decoder works on next: they wait for room, run, and pause while an environment answers.
#
# An episode is known by its index in `rollouts`. Its draws are uniform random numbers, one to sample each token. A
# rollout's `reply` is the environment's pending answer, and `take_reply` moves the finished answer's tokens to `given`.

DRAWN_FIELDS = 4  # a token's id, log-probability, entropy and value
REPLY_INTERVAL = 8  # steps. Replies that have come meanwhile share one pass


class Scheduler:
    """Runs one round: decodes each rollout until it is over or has used its `draws`.

    The sampler continues an unfinished rollout in the next round, with the rollout's tokens so far as the prompt.
    """

    def __init__(
        self, decoder: Decoder, rollouts: Sequence[Rollout], draws: list[Tensor], stop_ids: Collection[int]
    ) -> None:
        self.decoder = decoder
        self.rollouts = rollouts
        self.stop_ids = list(stop_ids)
        self.uniform = nn.utils.rnn.pad_sequence(draws, batch_first=True).numpy()  # [episodes, tokens]
        self.limits = np.array([len(own) for own in draws])
        self.drawn = np.zeros((*self.uniform.shape, DRAWN_FIELDS), np.float32)  # [episodes, tokens, fields]
        self.lengths = np.zeros(len(draws), np.int64)  # with the environment's tokens
        self.turn_starts = np.zeros(len(draws), np.int64)
        self.waiting: Episodes = np.arange(len(draws))
        self.running: Episodes = self.waiting[:0]
        self.paused: list[int] = []

    def run(self) -> None:
        for step in itertools.count():
            if len(self.waiting):
                self.start()
            if self.paused and not len(self.running):
                wait_for_replies(self.rollouts[episode] for episode in self.paused)
                self.resume()
            elif self.paused and step % REPLY_INTERVAL == 0:
                self.resume()
            if len(self.running):
                self.step()
            elif not len(self.waiting) and not self.paused:
                return

    def start(self) -> None:
        """Starts as many waiting episodes as the decoder has room for, and records their first tokens."""
        first_rows = self.decoder.start(self.waiting, self.uniform[self.waiting, 0])
        started, self.waiting = np.split(self.waiting, [len(first_rows)])
        if len(started):
            self.running = np.concatenate([self.running, self.record(started, first_rows)])

    def step(self) -> None:
        running = self.running
        lengths = self.lengths[running]
        last_tokens = self.drawn[running, lengths - 1, 0].astype(np.int64)
        rows = self.decoder.step(running, lengths, last_tokens, self.uniform[running, lengths])
        self.running = self.record(running, rows)

    def record(self, episodes: Episodes, rows: np.ndarray) -> Episodes:
        """Stores each episode's new token, a row of DRAWN_FIELDS. Returns the episodes whose turn goes on."""
        self.drawn[episodes, self.lengths[episodes]] = rows
        self.lengths[episodes] += 1
        has_stopped = np.isin(rows[:, 0], self.stop_ids) | (self.lengths[episodes] == self.limits[episodes])
        leaving = []
        for episode in episodes[has_stopped]:
            rollout = self.rollouts[episode]
            rollout.add(self.turn_of(episode), self.stop_ids)
            if rollout.reply and self.decoder.can_extend:  # the episode keeps its cache, for the reply to extend
                self.paused.append(episode)
            else:
                leaving.append(episode)
        if leaving:
            self.decoder.release(np.array(leaving))
        return episodes[~has_stopped]

    def turn_of(self, episode: int) -> Response:
        """Returns the tokens that an episode has drawn in its current turn of this round."""
        rows = self.drawn[episode, self.turn_starts[episode] : self.lengths[episode]]
        ids, log_probs, entropy, values = torch.from_numpy(rows.T.copy())
        return Response(ids.int().numpy(), log_probs, entropy, values)

    def resume(self) -> None:
        """Resumes each paused episode whose reply has come, in the cache that the episode has kept.

        If the reply leaves no room for a further token in this round, the episode is released until the next round.
        """
        unanswered, resuming, leaving = [], [], []
        for episode in sorted(self.paused):
            rollout = self.rollouts[episode]
            rollout.take_reply()  # this doesn't wait, so `reply` stays set if the environment is still busy
            if rollout.reply:
                unanswered.append(episode)
            elif rollout.is_over or self.lengths[episode] + len(rollout.given) >= self.limits[episode]:
                leaving.append(episode)
            else:
                resuming.append(episode)
        self.paused = unanswered
        if leaving:
            self.decoder.release(np.array(leaving))
        if resuming:
            self.append_replies(np.array(resuming))
            self.running = np.union1d(self.running, resuming)

    def append_replies(self, episodes: Episodes) -> None:
        """Appends the environment's tokens to each episode, and extends the cache by as many tokens.

        The cache always lacks an episode's latest token, which the next step feeds in. So the cache gets the token
        before the reply, and then all but the last of the reply's tokens.
        """
        lengths_before = self.lengths[episodes]
        uncached = []
        for episode, start in zip(episodes, lengths_before, strict=True):
            given = self.rollouts[episode].given
            end = start + len(given)
            self.drawn[episode, start:end, 0] = given
            self.lengths[episode] = self.turn_starts[episode] = end
            uncached.append(self.drawn[episode, start - 1 : end - 1, 0].astype(np.int32))
        self.decoder.extend(episodes, lengths_before, uncached)


# ---- src/rollout/sampling.py -----------------------------------------------------------------------------------------
# The built-in engine: drawing responses from a policy, as many at a time as memory allows.
#
# An episode's draws are the uniform random numbers from which its tokens are sampled, one a token. A rollout is an
# episode under way. A role is a network with some of its adapters active, and perhaps a value head. A network's probe
# is a few short examples for checks.

CACHE_SHARE = 0.8  # of free memory; the rest is for the prefill
LOGIT_BYTES = 32  # for each entry of the vocabulary, in the fp32 tensors that drawing a token makes
LIKELY_LENGTH = 1024  # tokens. Longer responses are rare, and go on in a further round
PROMPT_SURPLUS = 2  # a margin on the room for prompts, since a prompt stays cached until its last response has ended
CHECKED_TOKENS = 12  # of each response in the check at the start


@dataclass(frozen=True)
class SamplingOptions:
    """sampling"""

    max_new_tokens: int = flag(256, "tokens after a prompt, at most, over all of an episode's turns", type=COUNT)
    temperature: float = flag(0.7, "for sampling and scoring alike. With --eval-only, 0 is greedy", type=NON_NEGATIVE)
    top_p: float = flag(1.0, "probability mass that is sampled", type=bounded(float, 0, 1, ends="(]"))

    @property
    def scoring_temperature(self) -> float:
        """The temperature for log-probabilities. It is 1 in greedy decoding, and else that of sampling."""
        return self.temperature or 1.0


def likely_length(options: SamplingOptions) -> int:
    """Returns the response length that memory is planned for. A pass that runs out of memory is tried again."""
    return min(options.max_new_tokens, LIKELY_LENGTH)


def token_bytes(network: Network) -> int:
    """Returns the size of one token's keys and values, over all layers."""
    if network.path != ForwardPath.PACKED:
        # Only a packed pass records the layers' shapes, so a key and a value are each taken to be `hidden_size` wide.
        return 2 * len(network.layers) * network.config.hidden_size * network.dtype.itemsize
    # A layer's `key` and `value` are each (heads, size).
    numbers = sum(math.prod(layer.key) + math.prod(layer.value) for layer in network.attention_layers)
    return numbers * network.dtype.itemsize


def recurrent_bytes(network: Network) -> int:
    """Returns the size of one sequence's linear-attention states."""
    return sum(layer.key.size * math.prod(layer.value) for layer in network.delta_layers) * torch.float32.itemsize


def plan_cache(network: Network, prompts: list[Tokens], new_tokens: int, most_responses: int) -> CacheSize:
    """Decides how many prompts and responses the cache holds at a time, from the free memory.

    `prompts` has one entry for each response. On the packed path, equal neighbours are cached only once.
    """
    distinct = len(distinct_neighbours(prompts)[0]) if network.path == ForwardPath.PACKED else len(prompts)
    prompt_bytes = max(map(len, prompts)) * token_bytes(network) + recurrent_bytes(network)
    response_bytes = new_tokens * token_bytes(network) + recurrent_bytes(network)
    response_bytes += LOGIT_BYTES * network.config.vocab_size
    room = CACHE_SHARE * free_memory(network.device)
    all_fit = distinct * prompt_bytes + len(prompts) * response_bytes <= room
    if all_fit and len(prompts) <= most_responses:
        return CacheSize(distinct, len(prompts), new_tokens)

    # The responses take turns in the cache. Each cached response also needs its share of a cached prompt.
    prompts_per_response = min(PROMPT_SURPLUS * distinct / len(prompts), 1)
    fitting = int(room / (response_bytes + prompts_per_response * prompt_bytes))
    responses = max(min(fitting, most_responses, len(prompts)), 1)
    cached_prompts = min(math.ceil(prompts_per_response * responses), distinct)
    return CacheSize(cached_prompts, responses, new_tokens)


def probe_episodes(network: Network) -> tuple[list[Tokens], list[Tensor]]:
    """Returns the probe's prompts, each repeated once per answer, and fixed draws for each entry."""
    prompts = [prompt for prompt, answers in network.probe for _ in answers]
    return prompts, list(torch.rand(len(prompts), CHECKED_TOKENS, generator=torch.Generator().manual_seed(0)))


class Sampler:
    is_the_policy = True  # its log-probabilities are the policy's own, but for rounding

    def __init__(self, policy: Role, memory: MemoryPlan, options: SamplingOptions, stop_ids: Collection[int]) -> None:
        self.memory = memory
        self.options = options
        self.stop_ids = set(stop_ids)
        self.most_responses = sys.maxsize  # that are decoded at a time; lowered when memory runs out
        self.kernel = AttentionKernel.MASKED
        self.graph = GraphRunner(enabled=False)
        network = policy.activate()
        with network.checking(), torch.no_grad():
            if is_gpu(network.device) and network.path == ForwardPath.PACKED:
                self.choose_kernels(policy)
            else:
                # Two tokens are decoded, so that a model that can't decode is refused now. These lines are `play`
                # without `weights_for_decoding`, which copies weights only for speed.
                with unsharded(network), network.autocast():
                    network.cast_loras()
                    self.decode_in_rounds(policy, [Rollout(network.probe[0].prompt, draws=torch.zeros(2))])

    def choose_kernels(self, policy: Role) -> None:
        """Picks the fastest attention kernel that passes `check`, and turns on CUDA graphs if they also pass."""
        network = policy.network
        check = functools.partial(self.check, policy)
        candidates = [AttentionKernel.MASKED]
        if network.kernels.flash:
            candidates.insert(0, AttentionKernel.FLASH)
        for kernel in candidates:
            self.kernel = kernel
            if passes_check(f"{kernel} in decoding", check):
                break
        else:
            self.kernel = AttentionKernel.EXPLICIT

        if network.cuda_kernels and network.is_on_one_device:
            self.graph.enabled = True
            if not passes_check("CUDA graphs", check):
                self.graph.enabled = False

    def check(self, policy: Role) -> None:
        """Samples from the probe's prompts, and raises if the log-probabilities differ from the training pass's."""
        network, temperature = policy.network, self.options.scoring_temperature
        prompts, draws = probe_episodes(network)
        responses = self.sample(policy, prompts, draws)
        examples = [Example(prompt, (response.ids,)) for prompt, response in zip(prompts, responses, strict=True)]
        expected = network.score_sampled(examples, temperature).log_probs.cpu()
        gap = mean_gap(torch.cat([response.log_probs for response in responses]), expected)
        # A temperature below 1 magnifies rounding errors, so the gap is scaled back.
        network.yardstick.check_gap(gap * min(temperature, 1))  # raises if rounding can't explain the gap

    def start_early(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Does nothing: this engine shares its device with the training pass, so nothing would be gained."""

    def sync(self, policy: Role) -> None:
        """Does nothing: this engine samples from the policy's own weights."""

    def draw(self, role: Role, hidden: Tensor, logits: Tensor, uniform: Tensor) -> Tensor:
        """Samples a token for each row. Returns the tokens' ids, log-probabilities, entropies and values, [rows, 4].

        The four share a tensor, so that one transfer brings them to the host. fp32 holds an id exactly.
        """
        tokens, log_probs, entropy = draw_tokens(logits, uniform, self.options.temperature, self.options.top_p)
        values = role.apply_head(hidden).float() if role.head else torch.zeros_like(entropy)
        return torch.stack([tokens, log_probs, entropy, values], 1)

    def decoder(self, role: Role, prompts: list[Tokens], size: CacheSize) -> Decoder:
        draw = functools.partial(self.draw, role)
        if role.network.path != ForwardPath.PACKED:
            return LibraryDecoder(role.network, prompts, size.responses, draw)
        return GroupDecoder(role.network, self.memory, prompts, size, draw, self.graph, self.kernel)

    def decode_round(self, role: Role, rollouts: list[Rollout], limit: int) -> None:
        """Decodes each rollout until it ends, fills its room in the cache, or has `limit` tokens including its prompt.

        If memory runs out, the round stops, and later rounds decode half as many responses at a time.
        """
        contexts = [rollout.context for rollout in rollouts]
        draws = []
        for rollout, context in zip(rollouts, contexts, strict=True):
            # In a round, a rollout may add LIKELY_LENGTH tokens, or double its length if that adds more.
            room = min(limit - len(context), max(rollout.length, LIKELY_LENGTH))
            draws.append(rollout.unused_draws[:room])
        size = plan_cache(role.network, contexts, max(map(len, draws)), self.most_responses)
        try:
            Scheduler(self.decoder(role, contexts, size), rollouts, draws, self.stop_ids).run()
        except torch.OutOfMemoryError:
            if size.responses == 1:
                raise
            self.most_responses = size.responses // 2
        finally:
            self.graph.forget()

    def decode_in_rounds(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Decodes in rounds until all rollouts are over. Each round starts a new cache, with the contexts as prompts.

        Past `rope_switch` tokens, longrope changes the frequencies of all tokens in a pass, which makes the cached keys
        wrong. So all rollouts are first decoded up to that length, and only then beyond it.
        """
        short_limit = role.network.rope_switch + 1  # a context of `rope_switch` tokens still predicts one more
        for limit in (short_limit, sys.maxsize):
            while True:
                wait_for_replies(rollouts, until=concurrent.futures.ALL_COMPLETED)
                for rollout in rollouts:
                    rollout.take_reply()
                going_on = [rollout for rollout in rollouts if rollout.wants_tokens and len(rollout.context) < limit]
                if not going_on:
                    break
                self.decode_round(role, going_on, limit)

    @torch.no_grad()
    def play(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Samples until all rollouts are over. Equal prompts that are neighbours share their cache."""
        network = role.activate()
        self.most_responses = sys.maxsize
        with unsharded(network), weights_for_decoding(network), network.autocast():
            network.cast_loras()
            self.decode_in_rounds(role, rollouts)

    def sample(self, role: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """Samples one turn after each prompt."""
        rollouts = [Rollout(prompt, uniform) for prompt, uniform in zip(prompts, draws, strict=True)]
        self.play(role, rollouts)
        return [rollout.trajectory.sampled for rollout in rollouts]


# ---- src/recipe/answers.py -------------------------------------------------------------------------------------------
# A trained model's own answers, for samples.md and evaluation.jsonl.
#
# An item is one tokenized example of the data. A role is a network with some of its adapters active.

EVALUATION_FILE = "evaluation.jsonl"
SEARCHED_ITEMS = 100  # distinct prompts are looked for in this many held-out items, and as many training items
LONGER_THAN_THE_DATA = 2  # a response may be this many times as long as the data's longest answer to its prompt
Rescore = Callable[[Sequence[Item], Sequence[Tokens]], list[float]]  # the reward of one given answer to each item


class Samples(NamedTuple):
    page: str = ""  # samples.md
    damage: Sequence[Finding] = ()


def answers_within_memory(role: Role, prompts: list[Tokens], settings: dict[str, Any], length: int) -> list[Tokens]:
    """Answers all prompts together or, if memory runs out, one at a time.

    `settings` are those of a generation config, and `length` is the most tokens of an answer.
    """
    # With FSDP, all processes must join each pass, so a single process can't start over.
    if role.network.sharded:
        return greedy_answers(role, prompts, settings, length)
    with contextlib.suppress(torch.OutOfMemoryError):
        return greedy_answers(role, prompts, settings, length)
    return [greedy_answers(role, [prompt], settings, length)[0] for prompt in prompts]


def sample_answers(job: Job, policy: Role, reference: Role, score: Rescore | None = None) -> Samples:
    """Lets the reference and the policy answer a few prompts. Returns samples.md, and the faults in the answers.

    The faults are looked for in at least JUDGED_SAMPLES answers, even where the page shows fewer.
    """
    shown = job.options.output.show_samples
    settings = generation_settings(job.start.base, job.chat)
    # One item for each question, with held-out items first. Items with the same question have the same key.
    distinct: dict[object, Item] = {}
    for item in job.held_out[:SEARCHED_ITEMS] + job.items[:SEARCHED_ITEMS]:
        distinct.setdefault(item.key, item)
    items = list(distinct.values())[: max(shown, JUDGED_SAMPLES)]
    prompts = [item.example.prompt for item in items]
    # Only a TPU has an `end_graph`. A TPU would compile decoding anew for every length, so the CPU decodes instead.
    # The model goes to fp32, since a CPU without bf16 instructions is very slow in bf16.
    if job.hardware.end_graph:
        policy.network.model.cpu().float()

    answers = {}
    for name, role in (("Reference", reference), ("Trained", policy)):
        ids = answers_within_memory(role, prompts, settings, SAMPLE_TOKENS)
        answers[name] = Answers(ids, stops=settings["eos_token_id"], rewards=score(items, ids) if score else [])
        say(f"{name} model: {answers[name]}")

    held_out_questions = len({item.key for item in job.held_out[:SEARCHED_ITEMS]})
    if held_out_questions:
        page = samples_page(prompts[: min(shown, held_out_questions)], answers, job.chat, "held-out")
    else:
        page = samples_page(prompts[:shown], answers, job.chat, "training")
    data_answers = [item.example.answers[0] for item in items if item.example.answers]
    # `sample_damage` calls this only if the answers no longer seem to end, to see whether they are merely longer.
    long_answers = functools.partial(answers_within_memory, policy, prompts, settings, LONG_ANSWER_TOKENS)
    return Samples(page, sample_damage(answers["Reference"], answers["Trained"], data_answers, long_answers))


def whole_responses(job: Job, policy: Role, memory: MemoryPlan) -> list[Details]:
    """Answers every held-out prompt greedily, through the built-in engine.

    Returns a dict for each prompt, with the keys `response` and `ended`. Where sampling fails, the dicts are empty.
    """
    context = context_length(policy.network.config)
    stops = stop_ids(job.start.base, job.chat)
    examples = [item.example for item in own_shard(job.held_out)]
    prompts = [example.prompt for example in examples]
    draws = []
    for prompt, answers in examples:
        length = max(LONGER_THAN_THE_DATA * max(map(len, answers)), LONG_ANSWER_TOKENS)
        # The number of draws (random numbers) is the sampler's token limit. Greedy decoding ignores their values.
        draws.append(torch.zeros(min(length, context - len(prompt))))
    try:
        responses = Sampler(policy, memory, SamplingOptions(temperature=0), stops).sample(policy, prompts, draws)
    except (torch.OutOfMemoryError, UserError) as error:  # the run must still write its card and reports
        say(f"Going on without those answers: {first_line(error)}")
        return gather_shards([{} for _ in prompts])
    lines: list[Details] = []
    for prompt, response in zip(prompts, responses, strict=True):
        lines.append({"response": job.chat.decode_after(prompt, response.ids), "ended": int(response.ids[-1]) in stops})
    return gather_shards(lines)


def responses_if_wanted(job: Job, policy: Role, memory: MemoryPlan) -> list[Details]:
    """Returns the policy's response to each held-out prompt, or [] if evaluation.jsonl is to have no responses."""
    output = job.options.output
    is_wanted = output.show_samples and (job.folder or output.output)  # --eval-only has no run folder, only --output
    if not is_wanted or not job.held_out:
        return []
    if job.data_kind.is_prompts:  # RL's evaluations have sampled already
        return []
    if job.held_out.fact("prompt_tokens").max() == 1:  # plain text, whose "prompt" is only its first token
        return []
    if policy.network.sharded:  # the sampler needs the whole model in each process, and the model may not fit
        return []
    if job.hardware.end_graph:  # a TPU, which would compile decoding anew for every length
        return []
    say(f"Answering {len(job.held_out)} held-out prompts for {EVALUATION_FILE}.")
    return whole_responses(job, policy, memory)


def example_lines(job: Job, details: Sequence[Details], responses: Sequence[Details]) -> list[Details]:
    """Returns a line for each held-out example: the prompt, the data's answers, any response, and the figures."""
    lines = []
    for index, (item, figures) in enumerate(zip(job.held_out, details, strict=True)):
        prompt, answers = item.example
        if item.conversation and job.data_kind.is_prompts:
            line: Details = {"prompt": Chat.plain(item.conversation.prompt)}
        else:
            line = {"prompt": job.chat.tokenizer.decode(prompt)}
            line["answers"] = [job.chat.decode_after(prompt, answer) for answer in answers]
        if responses:
            line |= responses[index]
        lines.append(line | figures)
    return lines


def write_example_lines(folder: Path, lines: Iterable[Details]) -> None:
    path = folder / EVALUATION_FILE
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    say(f"Each example's figures: {path}")


# ---- src/training/progress.py ----------------------------------------------------------------------------------------
# Showing a run's steps: in a terminal, in a log and in a tracker.


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that are flags with a value, with local paths cut to their last part."""

    def public(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(public, value))
        return public_name(value) if isinstance(value, str) else value

    flags = {name: value for name, value in settings.items() if name.startswith("--")}
    return {name: public(value) for name, value in flags.items() if value is not None}


def start_tracker(
    options: OutputOptions, folder: Path, settings: Mapping[str, Any], stack: contextlib.ExitStack
) -> Any:
    """Starts wandb or TensorBoard with the run's flags. Closing `stack` finishes the returned tracker."""
    # The trackers use accelerate's logger, which raises unless this global state has been set up.
    accelerate.PartialState(cpu=not torch.cuda.is_available())
    name = options.run_name or folder.name
    if options.report_to == "wandb":
        tracker = accelerate.tracking.WandBTracker(os.environ.get("WANDB_PROJECT", "alignkit"), name=name)
    else:
        tracker = accelerate.tracking.TensorBoardTracker(name, folder / "tensorboard")
    tracker.start()
    stack.callback(tracker.finish)
    config = public_settings(settings)
    lists_as_text = {flag: str(value) for flag, value in config.items() if isinstance(value, list)}
    tracker.store_init_configuration(config | lists_as_text)  # TensorBoard takes no lists
    return tracker


class Progress:
    def __init__(
        self,
        history: list[dict[str, float]],
        steps: int,
        options: OutputOptions,
        folder: Path,
        settings: Mapping[str, Any],
        stack: contextlib.ExitStack,
    ) -> None:
        """`history` has the metrics of the steps before a resume, and `steps` is the run's total."""
        is_tracked = options.report_to != "none" and is_main_process()
        self.tracker = start_tracker(options, folder, settings, stack) if is_tracked else None
        self.bar = stack.enter_context(tqdm(total=steps, initial=len(history), disable=not shows_bars()))
        self.steps = steps
        seconds_before = history[-1]["seconds"] if history else 0
        self.started = time.monotonic() - seconds_before

    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 3)

    def show(self, metrics: dict[str, float], names: Sequence[str]) -> None:
        """Sends a step's metrics to the tracker, and shows the named metrics on the bar or in a line of the log."""
        step = int(metrics["step"])
        if self.tracker:
            tracked = {name: value for name, value in metrics.items() if name not in ("step", "seconds")}
            self.tracker.log(tracked, step=step)
        summary = ", ".join(f"{name} {metrics[name]:.3f}" for name in names if name in metrics)
        self.bar.set_postfix_str(summary, refresh=False)
        self.bar.update()
        if self.bar.disable:
            left = tqdm.format_interval(metrics["seconds"] / step * (self.steps - step))
            say(f"step {step}/{self.steps}: {summary}; {left} left")


# ---- src/training/stopping.py ----------------------------------------------------------------------------------------
# Signals that ask a run to stop, and a user's code that doesn't come back.

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGHUP")]
GRACE_SECONDS = 5  # how long a call of the user's code may run before a signal interrupts the call
SIGNAL_STATUS = 128  # the exit status is this plus the signal's number, as in a shell
LONG_SECONDS = 60  # a call of the user's code that runs longer may be hanging
LONG_FACTOR = 5  # a call is very long only if it also takes this many times as long as any earlier call


@functools.cache
def give_children_default_handlers() -> None:
    """Makes a forked child, as in a reward's multiprocessing.Pool, die of SIGTERM as usual.

    Python drops a signal that reaches a child during the fork, so signals are blocked until the fork is over.
    """

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def in_child() -> None:
        for number in STOP_SIGNALS:
            handler_owner = getattr(signal.getsignal(number), "__self__", None)
            if isinstance(handler_owner, StopRequests):
                signal.signal(number, signal.SIG_DFL)
        unblock()

    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


class StopRequests:
    """Notes a signal, for the run to act on at a step's end. A long call of the user's code is stopped at once."""

    def __init__(self, save: Callable[[], bool]) -> None:
        """`save` saves the finished steps without the other processes, and returns whether it succeeded."""
        self.save = save
        self.saving = threading.Lock()
        self.number = 0  # of the signal that has come, or 0
        self.is_reminder = False  # whether the next signal is a repeat sent by `watch`, and so no second Ctrl-C
        self.call_started: float | None = None  # None unless the user's code is running
        self.longest_call = 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the stop signals inside the block, and then restores the earlier handlers."""
        give_children_default_handlers()
        with contextlib.ExitStack() as handlers:
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    previous = signal.signal(number, self.handle)
                    handlers.callback(signal.signal, number, previous)
            yield

    def handle(self, number: int, _: FrameType | None) -> None:
        """Notes the signal. Saves and exits at once if a call of the user's code has run for over GRACE_SECONDS.

        A second Ctrl-C always exits at once, and tries to save first only if the user's code is running.
        """
        is_repeated = number == self.number and not self.is_reminder
        is_second_interrupt = is_repeated and number == signal.SIGINT
        self.is_reminder = False
        self.number = number
        started = self.call_started
        if started and (is_second_interrupt or time.monotonic() - started > GRACE_SECONDS):
            self.call_started = None  # so that a further signal doesn't start a save inside this one
            is_saved = self.save_once()
            self.call_started = started
            if is_saved:
                print("Stopped inside a reward function or tool. The steps before are saved. The same command resumes.")
                raise Stopped(SIGNAL_STATUS + number)
        if is_second_interrupt:
            raise KeyboardInterrupt

    def save_once(self) -> bool:
        """Saves under a lock, since the signal handler and the watchdog's thread may save at the same time."""
        with self.saving:
            return self.save()

    @contextlib.contextmanager
    def watching(self, label: str) -> Iterator[None]:
        """Runs a watchdog beside a call of the user's code.

        The call stays in the main thread, since answer checkers time out with `signal.alarm`, and Python lets only
        that thread set a signal's handler.
        """
        started = time.monotonic()
        has_returned = threading.Event()
        watchdog = threading.Thread(target=self.watch, args=(label, started, has_returned), daemon=True)
        self.call_started = started
        watchdog.start()
        try:
            yield
        finally:
            self.call_started = None
            has_returned.set()
            watchdog.join()  # the watchdog may be saving, and the weights must not change meanwhile
            self.longest_call = max(self.longest_call, time.monotonic() - started)

    def watch(self, label: str, started: float, has_returned: threading.Event) -> None:
        """The watchdog's thread, which saves and warns if the call takes very long.

        `handle` only notes a signal that comes early in the call. The watchdog sends that signal again once
        GRACE_SECONDS have passed, so that `handle` then saves and exits.
        """
        patience = max(LONG_SECONDS, LONG_FACTOR * self.longest_call)
        while not has_returned.wait(GRACE_SECONDS):
            seconds = time.monotonic() - started
            if self.number and self.call_started:
                self.is_reminder = True
                signal.pthread_kill(threading.main_thread().ident or 0, self.number)
            elif seconds > patience:
                patience *= LONG_FACTOR
                saved = " The steps before are saved." if self.save_once() else ""
                print(f"{label} has been running for {seconds:.0f} seconds, and may hang.{saved}", flush=True)


# ---- src/training/run.py ---------------------------------------------------------------------------------------------
# What surrounds a recipe's loop: steps, metrics, evaluations and checkpoints.
#
# A recipe is a training script. The start is the model before training. The result is what the run delivers: the last
# step's weights, or those of an earlier step that scored better on the held-out data. A role is a network with some of
# its adapters active. `on_main` runs a function in the first process, while the others wait.

SAVE_SECONDS = 600
ROLLOUT_LOG = "rollouts.jsonl"
JsonFiles = Mapping[str, object]
Write = Callable[[Path], None]  # writes a model's files to a folder
ExportResult = Callable[[Role, JsonFiles], Write]  # all processes gather the result, and the first process writes it


class Trainee(NamedTuple):
    """What a run trains: the optimizer, the role that becomes the result, and JSON files for the result."""

    optimizer: Optimizer
    role: Role
    files: JsonFiles


@dataclasses.dataclass
class RecipeState:
    """What recipes keep in a checkpoint, beside the weights and the optimizer."""

    kl_coef: float = 0.0
    rewards_hash: str | None = None  # of the reward functions' code
    judged_from: int = 0  # the step at which `rewards_hash` last changed
    # These have an entry for each example, so they are stale once the data changes.
    reference_log_probs: Tensor | None = None  # [examples, answers]
    start_scores: list[float] | None = None  # of the held-out examples
    start_responses: list[list[list[int]]] | None = None  # to each held-out prompt, a group of token ids

    def restore(self, saved: dict[str, Any], *, is_same_data: bool) -> None:
        """Takes the saved values. If the data has changed, the fields with an entry for each example are left out."""
        for name, value in saved.items():
            if is_same_data or name not in ("reference_log_probs", "start_scores", "start_responses"):
                setattr(self, name, value)


class Run:
    """The state of a run. With --eval-only there is no folder, and the only step is an evaluation."""

    def __init__(
        self,
        folder: RunFolder | None,
        settings: Settings,
        options: Options,
        steps: int,
        stack: contextlib.ExitStack,
        *,
        export_result: ExportResult,
        has_held_out: bool,
    ) -> None:
        self.has_held_out = has_held_out
        self.export_result = export_result
        self.folder = folder
        self.settings = settings
        self.total_steps = steps
        self.stack = stack
        self.training = options.training
        self.output = options.output
        self.trainee: Trainee | None = None  # from `begin` on
        self.shown: tuple[str, ...] = ()  # metrics, from `steps` on
        self.step = 0  # how many have finished
        self.history: list[Metrics] = []
        self.state = RecipeState()
        self.metrics: Metrics = {}  # of the step under way
        self.stops = StopRequests(self.save_alone)
        self.directory = Path.cwd()  # kept, since a reward function may change the working directory
        self.candidates = Candidates({})  # the held-out scores by step, and the best step's weights
        self.evaluation: Evaluation | None = None  # the latest or, after the last step, the result's
        self.distance = 0.0  # of the last step from the start, in nats

    @property
    def optimizer(self) -> Optimizer:
        assert self.trainee
        return self.trainee.optimizer

    def export(self) -> Write:
        """Gathers the weights as they are now, which all processes must do. Returns what writes them to a folder."""
        assert self.trainee
        return self.export_result(self.trainee.role, self.trainee.files)

    def begin(self, optimizer: Optimizer, role: Role, *, files: JsonFiles | None = None, rewards: str = "") -> None:
        """Sets what is trained, and resumes if there is a checkpoint. `state` must have its starting values by now.

        The result is the `role`, with further `files`. `rewards` is a hash of the reward functions' code, by which a
        resume notices an edit to that code.
        """
        self.trainee = Trainee(optimizer, role, files or {})
        if not self.folder:
            return
        if self.has_held_out:
            self.candidates = Candidates(optimizer.copy_weights())
        checkpoints = self.folder.checkpoints()
        if checkpoints:
            self.resume(self.folder, checkpoints[-1], rewards)
        self.state.rewards_hash = rewards
        if len(set(gather([self.step]))) > 1:
            raise UserError(f"{self.folder}: the machines see different checkpoints. Use a shared folder.")
        say(f"Training {optimizer.size:,} weights, with {optimizer.memory}. Writing to {self.folder.path}.")

    def resume(self, folder: RunFolder, checkpoint: Path, rewards: str) -> None:
        """Restores the run from the checkpoint, without the scores that other data or rewards have made stale."""
        state = upgraded_state(folder.load_state(checkpoint, process_rank() if self.optimizer.sharded else 0))
        self.optimizer.restore(state)
        self.optimizer.memory.restore(state["memory"])
        self.step = state["step"]
        self.history = state["history"]
        self.total_steps = max(self.total_steps, self.step)
        say(f"resuming from {checkpoint}")

        # DATA_INPUTS are the settings that hold the data's hashes.
        has_other_data = differences(read_settings(checkpoint) or {}, self.settings).keys() & DATA_INPUTS
        self.state.restore(state["recipe"], is_same_data=not has_other_data)
        if not has_other_data:
            self.candidates.restore(state["candidates"], self.optimizer.copy_weights)
        if self.state.rewards_hash not in (None, rewards):
            self.note_changed_rewards()

    def note_changed_rewards(self) -> None:
        """Tells the user, and from here on judges the run only by steps with the new reward."""
        say(
            "The reward function has changed since the checkpoint. Going on: the gain is measured with it as it is now."
        )
        self.state.judged_from = self.step
        self.candidates.forget()

    @property
    def rate(self) -> float:
        """The run's --lr. If the run chose its rates, this is the --lr that would give the same sum over the steps."""
        if self.optimizer.step_size.is_fixed:
            return self.optimizer.step_size.now.peak
        steps_done = self.step
        sum_of_rates = sum(line["lr"] for line in self.history)
        sum_of_factors = sum(rate_factor(step, steps_done, self.training) for step in range(steps_done))
        equivalent = sum_of_rates / sum_of_factors
        return float(f"{equivalent:.2g}")  # two significant digits

    @property
    def result_step(self) -> int:
        """The step whose weights become the result: the last step, or an earlier and better step."""
        return self.candidates.result(self.step) if self.folder else self.step

    def log(self, metrics: Metrics) -> None:
        """Adds metrics to the line of the step under way."""
        self.metrics |= metrics

    def steps(self, batches: Iterable[T], watch: Watch) -> Iterator[T]:
        """Yields the batches that are left. After each batch, logs the metrics, and evaluates and saves when due.

        `watch` has the recipe's evaluation. Afterwards the model has the weights of the result.
        """
        self.shown = watch.shown
        if self.folder:
            yield from self.train(self.folder, batches, watch)
        else:
            self.history.append({"step": 1})
            self.step = 1
            self.evaluate(watch)
        self.distance = watch.distance()
        if self.folder and self.result_step < self.step:
            self.optimizer.set_weights(self.candidates.best_weights)
            self.evaluation = None
        if watch.evaluate and not self.evaluation:
            with torch.no_grad():
                self.evaluation = watch.evaluate()

    def train(self, folder: RunFolder, batches: Iterable[T], watch: Watch) -> Iterator[T]:
        """Yields each batch that is left. Once the recipe has trained on the batch, logs, evaluates and saves."""
        self.stack.push(self.save_after_failure)
        with contextlib.ExitStack() as loop:
            # An error in a step is raised in the recipe and never reaches this generator, so this `with` can't close
            # `loop` then. `self.stack` does, and closing `loop` twice is harmless.
            self.stack.enter_context(loop)
            loop.enter_context(self.stops.listening())
            if self.step > 0:
                self.catch_up_after_resume(folder, watch)
            self.rewind_logs(folder)
            progress = Progress(self.history, self.total_steps, self.output, folder.path, self.settings, loop)
            saved_at = time.monotonic()
            for batch in itertools.islice(batches, self.step, None):
                started = time.monotonic()
                self.optimizer.begin_step(rate_factor(self.step, self.total_steps, self.training))
                self.metrics = {}
                yield batch
                self.end_step(progress.seconds())
                if self.evaluation_is_due():
                    self.evaluate(watch)
                if is_main_process():
                    folder.append("metrics.jsonl", self.history[-1:])
                    progress.show(self.history[-1], self.shown)

                step_seconds = time.monotonic() - started
                next_step_ends = time.monotonic() + step_seconds
                if self.checkpoint_is_due(is_late=next_step_ends - saved_at > SAVE_SECONDS):
                    self.save_checkpoint()
                    saved_at = time.monotonic()
                self.stop_if_asked()

    def catch_up_after_resume(self, folder: RunFolder, watch: Watch) -> None:
        """Brings best/ and the evaluations to where they would be right after the checkpoint's step."""
        if not self.candidates.scores:  # no evaluation had run yet, or the data or the rewards have changed
            on_main(lambda: folder.set_best_aside(self.step))
        evaluation_was_missed = self.evaluation_is_due() and self.step not in self.candidates.scores
        if evaluation_was_missed:
            self.evaluate(watch)
        else:
            # `keep_best` writes no best/ at a run's last step. If the run now goes further, best/ must be written.
            self.keep_best()

    def rewind_logs(self, folder: RunFolder) -> None:
        """Cuts the logs back to the step that the run starts from."""
        lines = "".join(json.dumps(line) + "\n" for line in self.history)
        on_main(lambda: write_text(folder.path / "metrics.jsonl", lines))
        on_main(lambda: folder.cut_log(ROLLOUT_LOG, self.step))

    def end_step(self, seconds: float) -> None:
        self.step += 1
        self.history.append({"step": self.step, "seconds": seconds, **self.metrics, "lr": self.optimizer.rate})
        self.optimizer.end_step()

    def checkpoint_is_due(self, *, is_late: bool) -> bool:
        """Whether to save now. `is_late` says that waiting a step would leave over SAVE_SECONDS unsaved."""
        return self.step % self.output.save_steps == 0 or self.step == self.total_steps or any(gather([is_late]))

    def evaluation_is_due(self) -> bool:
        return self.step == self.total_steps or self.step % (self.training.eval_steps or self.total_steps) == 0

    def judged(self) -> list[Metrics]:
        """Returns the metrics of the steps that can be compared: those since a reward last changed.

        If there has been no step since that change, returns the last step's metrics.
        """
        first = min(self.state.judged_from, len(self.history) - 1)
        return self.history[first:]

    def until_result(self) -> list[Metrics]:
        """Returns the metrics of the steps up to the result's."""
        return self.history[: self.result_step]

    def evaluate(self, watch: Watch) -> None:
        """Evaluates the model, adds the metrics to the latest step's line, and keeps the weights if they are best."""
        if not watch.evaluate:
            return
        with torch.no_grad():
            self.evaluation = evaluation = watch.evaluate()
        self.history[-1] |= {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        is_training = self.folder is not None  # --eval-only has no step to go back to, so it copies no weights
        copy_weights = self.optimizer.copy_weights if is_training else lambda: {}
        self.candidates.add(self.step, evaluation, copy_weights)
        self.keep_best()

    def keep_best(self) -> None:
        """Writes best/ if the current step is the best. If that step is also the last, removes best/ instead."""
        if not self.folder or self.candidates.best != self.step:
            return
        best = self.folder.path / "best"
        if self.step == self.total_steps:  # the result itself is the best
            on_main(lambda: remove_whole(best))
        else:
            write = self.export()
            on_main(lambda: write_atomically(best, write))

    def checkpoint(self) -> tuple[dict[str, Any], Settings, Write | None]:
        """Returns a checkpoint's state, its settings, and what writes the LoRA as PEFT loads it.

        A full fine-tune gets no such writer, since a whole model would double the checkpoint.
        """
        state = {"step": self.step, "history": self.history, "recipe": vars(self.state), **self.optimizer.state()}
        write = None if self.settings["--full-finetune"] else self.export()
        state |= {"memory": self.optimizer.memory.state(), "candidates": self.candidates.state(self.step)}
        return state, self.settings, write

    def save_checkpoint(self) -> None:
        """Writes a checkpoint and keeps only the newest --keep-checkpoints. All processes call this."""
        folder = self.folder
        assert folder
        state, settings, write = self.checkpoint()

        def save() -> None:
            folder.save(state, settings, write)
            for old in folder.checkpoints()[: -self.output.keep_checkpoints]:
                remove_whole(old)

        # The other processes write their shards first. `on_main` waits for them, and `folder.save` collects the files.
        if self.optimizer.sharded and process_rank():
            folder.save_shard(state, process_rank())
        on_main(save)

    def is_saved(self) -> bool:
        """Whether the latest finished step has a checkpoint, or there is no folder to save to."""
        return not self.folder or (self.directory / self.folder.path / f"checkpoint-{self.step}").exists()

    def save_alone(self) -> bool:
        """Saves the finished steps without the other processes, which may be waiting anywhere.

        Returns False if saving is impossible, as in a sharded run.
        """
        if not self.folder or not self.step or self.is_saved():
            return True
        with contextlib.suppress(Exception, SystemExit):  # the trouble that led here is the one to report
            # `rewind` undoes the updates of the unfinished step, and returns False if it can't.
            if not self.optimizer.sharded and self.optimizer.rewind():
                RunFolder(self.directory / self.folder.path).save(*self.checkpoint())
        return self.is_saved()

    def save_after_failure(self, error_type: Any, *_: Any) -> None:
        """An ExitStack's callback, which saves the finished steps when the run ends in an error."""
        if error_type in (None, KeyboardInterrupt):  # a second Ctrl-C asks not to wait
            return
        if self.step == 0 or self.is_saved():
            return
        has_saved = self.save_alone()
        if has_saved:
            print(f"Stopped in step {self.step + 1}. The steps before it are saved.", flush=True)

    def stop_if_asked(self) -> None:
        """Saves and exits if any process has had a signal.

        All processes call this at the same points, where the state is that of a finished step.
        """
        signal_number = max(gather([self.stops.number]))  # 0 if no signal has come
        if signal_number:
            if not all(gather([self.is_saved()])):
                self.save_checkpoint()
            say(f"Stopped after step {self.step} and saved. The same command resumes.")
            leave_processes()
            raise Stopped(SIGNAL_STATUS + signal_number)


# ---- src/recipe/finishing.py -----------------------------------------------------------------------------------------
# The end of a run: its sample answers, its verdict, and the files that it leaves.
#
# The start is the model before training, and counts as step 0. The result is the step whose weights the run delivers,
# and need not be the last step. The verdict is the closing text on whether training has helped, and is
# about `run.shown[0]`: the loss, the KL or the reward.

CARD_DIGITS = 6
LIKELIHOOD_ACCURACY = "likelihood_accuracy"  # DPO's one metric that needs no reference model


class Outcome(NamedTuple):
    """What a script's `main` returns."""

    folder: Path | None
    metrics: Metrics  # of the result
    verdict: str
    history: list[Metrics]  # as in metrics.jsonl
    examples: list[Details]  # as in evaluation.jsonl
    evaluation: Evaluation | None


def samples_if_possible(sample: Callable[[], Samples], policy: Role) -> Samples:
    """Samples answers, or skips them if memory runs out, since the result is worth more than its samples."""
    try:
        return sample()
    except torch.OutOfMemoryError:
        if policy.network.sharded:  # all processes take part in each pass, so no process can skip the rest alone
            raise
        say("There is no memory for sample answers, so the verdict has not read any.")
        return Samples()


def held_out_figures(run: Run, metric: str) -> HeldOut | None:
    """Returns the held-out metric at the start, at the result and at the last step, or None if not evaluated."""
    scores = run.candidates.scores
    if run.step not in scores:
        return None
    sign = score_sign(metric)  # a higher score is better, so a score is a negated loss or KL
    start, result, last = (sign * mean_of_known(scores[step]) for step in (0, run.result_step, run.step))
    compared_step = run.result_step or run.step  # where the result is the start, the last step shows what training did
    gain = run.candidates.gain(earlier=0, later=compared_step)
    return HeldOut(
        start=start,
        result=result,
        last=last,
        error=gain.error,
        examples=gain.examples,
        has_improved=gain.is_clear_rise,
        has_worsened=gain.is_clear_fall,
    )


def lone_verdict(run: Run) -> str:
    """Returns the verdict on a model that has no start to be compared with: its metric and standard error."""
    assert run.evaluation
    metrics, scores = run.evaluation.metrics, run.evaluation.scores
    mean = Gain.over_zero(scores)
    if LIKELIHOOD_ACCURACY in metrics:  # DPO's loss needs a reference model, so its accuracy is reported instead
        share = f"{metrics[LIKELIHOOD_ACCURACY]:.3f} ± {metrics[LIKELIHOOD_ACCURACY + '_error']:.3f}"
        return f"The chosen answer is the likelier one, token for token, in {share} of {mean.examples} examples."
    return f"The {run.shown[0]} is {metrics[run.shown[0]]:.3f} ± {mean.error:.3f} on {mean.examples} examples."


def result_metrics(run: Run) -> Metrics:
    """Returns the training metrics of the result's step, and the result's held-out metrics under `eval_` names."""
    metrics: Metrics = dict(run.until_result()[-1]) if run.result_step else {"step": 0}
    if run.evaluation:
        metrics |= {f"eval_{name}": value for name, value in run.evaluation.metrics.items()}
    return metrics


def verdict_on(run: Run, damage: Sequence[Finding], lacks: str) -> Verdict:
    """Gathers what the verdict is made from. `damage` and `lacks` are as in `finish`."""
    metric = run.shown[0]
    return Verdict(
        metric=metric,
        history=run.judged(),  # the steps since the reward function last changed
        result_step=run.result_step,
        held_out=held_out_figures(run, metric),
        distance=run.distance,
        rate=run.rate if run.folder else None,  # --eval-only has no folder, and trains nothing
        is_rate_measured=not run.optimizer.step_size.is_fixed,
        damage=damage,
        lacks=lacks,
    )


def card_of(job: Job, run: Run, folder: RunFolder, verdict: str) -> str:
    """Returns the model card, with the metrics of the result's step and the run's flags."""
    line = run.until_result()[-1] if run.result_step else {}
    results: dict[str, object] = {}
    for name, value in line.items():
        results[name] = float(f"{value:.{CARD_DIGITS}g}") if isinstance(value, float) else value
    results["nats_from_the_start"] = round(run.distance, 2)
    sections = {
        f"Results at step {run.result_step}": results,
        "Settings": public_settings(job.settings | {"--lr": run.rate}),
    }
    summary = Summary(len(job.items), run.result_step, verdict, result_metrics(run))
    return model_card(job.options, job.start.base, job.chat, folder.path, summary, sections)


def write_reports(run: Run, folder: RunFolder, samples: Samples) -> None:
    """Writes samples.md if there are samples, and curves.png if matplotlib is installed."""
    if samples.page:
        path = folder.path / "samples.md"
        write_text(path, samples.page)
        say(f"Answers of the reference and of the trained model: {path}")
    if importlib.util.find_spec("matplotlib"):
        path = folder.path / "curves.png"
        write_atomically(path, functools.partial(draw_curves, run.history, run.shown))
        say(f"Curves: {path}")


def checkpoint_note(run: Run, folder: RunFolder) -> str:
    """Returns a sentence that says where the last checkpoint and the best step's weights are."""
    last = f"The last checkpoint is {folder.checkpoints()[-1]}"
    if run.candidates.best == run.step:
        return f"{last}, also the best."
    if run.candidates.best:
        return f"{last}, and the best, of step {run.candidates.best}, is {folder.path / 'best'}."
    return f"{last}."


def finish(
    job: Job,
    run: Run,
    roles: tuple[Role, Role] | None,
    damage: Sequence[Finding] = (),
    lacks: str = "",
    sample: Callable[[], Samples] | None = None,
) -> Outcome:
    """Writes the result and prints the verdict. The model card is written last, and marks the run as finished.

    `roles` are the policy and the reference, or None for a model that can't answer. `damage` is the faults that the
    training script has found. `lacks` is what the steps lacked, if they had nothing to learn from. `sample` replaces
    `sample_answers` as the maker of samples.md.
    """
    folder = job.folder
    files: list[str] = []  # the names of the result's files, once the main process has written them
    write: Write | None = None
    if folder:
        write = run.export()  # before the samples, for which a TPU's model leaves its device
        # The weights are saved now, in case sampling fails. If the folder holds an earlier result, `complete_folder`
        # saves them instead, after it has removed that result's card.
        if not folder.is_finished:
            on_main(lambda: files.extend(write_files(folder.path, write)))

    responses = []
    samples = Samples()
    if roles:
        policy, reference = roles
        responses = responses_if_wanted(job, policy, run.optimizer.memory)
        if job.options.output.show_samples:
            sample = sample or functools.partial(sample_answers, job, policy, reference)
            samples = samples_if_possible(sample, policy)
    # A job is alone if it only evaluates a model, without a start to compare it with.
    verdict = lone_verdict(run) if job.is_alone else str(verdict_on(run, [*samples.damage, *damage], lacks))
    examples = example_lines(job, run.evaluation.details, responses) if run.evaluation else []
    outcome = Outcome(
        folder.path if folder else None, result_metrics(run), verdict, run.history, examples, run.evaluation
    )
    if not folder or not write:
        say(f"{samples.page}\n{verdict}")
        return outcome

    def complete_folder() -> None:
        folder.retire_result()  # removes an earlier result's card and merged/
        if not files:
            files.extend(write_files(folder.path, write))
        write_reports(run, folder, samples)
        if examples:
            write_example_lines(folder.path, examples)
        write_settings(folder.path, job.settings | {"files": files, "steps": run.step, "result_step": run.result_step})
        write_text(folder.path / "README.md", card_of(job, run, folder, verdict))
        base = job.start.base
        code = loading_code(job.options, base, job.chat, (base.name, str(folder.path)), scores=not roles)
        say(f"Saved to {folder.path}. To load it:\n{code}")
        say(checkpoint_note(run, folder))
        say(verdict)

    on_main(complete_folder)
    return outcome


# ---- src/recipe/comparing.py -----------------------------------------------------------------------------------------
# --eval-only: the figures of one model or of several, side by side.
#
# A model's start is what it was trained from. LIKELIHOOD_ACCURACY is DPO's one metric that needs no reference model:
# how often the chosen answer is the likelier one.


def options_for(name: str, options: Options) -> Options:
    """Returns the options that load the model `name`: a whole model as the base, and any other as the adapter."""
    is_whole_model = Path(name, "config.json").exists() and not Path(name, "adapter_config.json").exists()
    if not is_whole_model:
        return options.replace(adapter=name)
    # Distillation's --teacher defaults to --sft-adapter or --base, so --teacher is set before both are replaced.
    has_teacher_flag = "teacher" in options.values()  # a dict of all flags, by name
    if has_teacher_flag:
        options = options.fill(teacher=options.model.sft_adapter or options.model.base)
    return options.replace(base=name, adapter=None, sft_adapter=None)


class Figures(NamedTuple):
    """One model's metric on each example, scaled so that the mean over the examples is the reported metric."""

    now: list[float]
    at_start: list[float] | None


def figures_of(evaluation: Evaluation, metric: str) -> Figures:
    if metric == LIKELIHOOD_ACCURACY:
        return Figures([example[metric] for example in evaluation.details], at_start=None)
    sign = score_sign(metric)  # a score is a reward, or the negative of a loss or a KL
    return Figures([sign * score for score in evaluation.scores], [sign * score for score in evaluation.start_scores])


def compared_metric(evaluations: Collection[Evaluation]) -> str:
    """Returns the name of the metric by which these evaluations can be compared.

    A whole model is its own reference, which makes DPO's loss meaningless. LIKELIHOOD_ACCURACY is then taken instead.
    """
    # DPO reports no margin for a model that is its own reference.
    if any(LIKELIHOOD_ACCURACY in each.metrics and "margin" not in each.metrics for each in evaluations):
        return LIKELIHOOD_ACCURACY
    return next(name for name in ("reward", "loss", "kl") if all(name in each.metrics for each in evaluations))


def change(before: list[float] | None, after: list[float]) -> str:
    """Formats the mean paired difference and its standard error as a table's cell. No change gives an empty cell."""
    if before is None or before == after:
        return ""
    if len(before) != len(after):  # the two models' templates have dropped different records
        return "other examples"
    gain = Gain.between(before, after)
    return f"{gain.mean:+.4f} ± {gain.error:.4f}"


def comparison(outcomes: Mapping[str, Outcome]) -> str:
    """Returns a table of each model's figure, with paired differences from the model's start and the first model."""
    evaluations = {name: outcome.evaluation for name, outcome in outcomes.items() if outcome.evaluation}
    metric = compared_metric(evaluations.values())
    figures = {name: figures_of(evaluation, metric) for name, evaluation in evaluations.items()}
    first = next(iter(figures))
    better = "higher" if metric in ("reward", LIKELIHOOD_ACCURACY) else "lower"
    rows = [("model", f"{metric} ({better} is better)", "against the start", f"against {first}")]
    for name, (now, at_start) in figures.items():
        rows.append((name, f"{mean_of_known(now):.4f}", change(at_start, now), change(figures[first].now, now)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def evaluate_models(options: Options, evaluate: Callable[[Options], Outcome]) -> Outcome:
    """Evaluates each --adapter, or else the base. Returns the first model's outcome, with all models' examples."""
    folder = Path(options.output.output) if options.output.output else None
    if folder:
        if read_settings(folder):
            raise UserError(f"--output {folder} holds a run, with an evaluation of its own. Name another folder.")
        with blame(f"--output {folder}"):
            folder.mkdir(parents=True, exist_ok=True)

    model = options.model
    if model.adapter:
        options_by_model = {name: options_for(name, options) for name in (model.adapter, *model.further_adapters)}
    else:
        options_by_model = {model.sft_adapter or model.base: options}
    outcomes = {}
    for name, model_options in options_by_model.items():
        say(f"Evaluating {name}.")
        outcomes[name] = evaluate(model_options)
        gc.collect()  # frees this model's weights before the next model loads
    if len(outcomes) > 1:
        say(f"\n{comparison(outcomes)}")

    examples = [{"model": name, **line} for name, outcome in outcomes.items() for line in outcome.examples]
    if folder:
        on_main(lambda: write_example_lines(folder, examples))
    leave_processes()
    return next(iter(outcomes.values()))._replace(folder=folder, examples=examples)


# ---- src/recipe/resuming.py ------------------------------------------------------------------------------------------
# Which earlier run, if any, a command continues.
#
# A job is all that is settled before weights load, and `prepare` builds a job from the options. The job's settings are
# compared by name with a run's saved settings. Settings are the flags, and the hashes of the data (DATA_INPUTS), of an
# edited script (SCRIPT) and of the models (names that start with WEIGHTS_OF). A `RunFolder` prints as `--output PATH`.

Prepare = Callable[[Options], Job]
DEFAULT_FOLDERS = "outputs/{recipe}-????????"


def refusal(folder: RunFolder, changes: Mapping[str, str]) -> UserError:
    """Returns the error for a folder whose run differs by `changes`. It names any flag that would allow the changes."""
    could_go_on = changes.keys() <= set(DATA_INPUTS) and folder.has_unfinished_steps
    advice = ", or go on with the data as it is now with --allow-other-data" if could_go_on else ""
    if changes.keys() == {SCRIPT}:
        return UserError(
            f"{folder} holds the run of another version of this script. Name a new folder, or go on with the script "
            "as it is now with --allow-other-script."
        )
    return UserError(f"{folder} holds another run ({'; '.join(changes.values())}). Name a new folder{advice}.")


def allowed_changes(folder: RunFolder, job: Job) -> list[str]:
    """Returns the names of the settings in which the job may differ from the folder's run."""
    allowed: list[str] = []
    if job.options.output.allow_other_data and folder.has_unfinished_steps:
        allowed += DATA_INPUTS
    if job.options.output.allow_other_script:
        allowed.append(SCRIPT)
    # --epochs and --max-steps may change after a run has finished, if the job has at least as many steps as that run.
    extends_finished_run = folder.can_extend_to(job.steps)
    if extends_finished_run or job.steps == folder.result_steps:
        allowed += LENGTH_FLAGS
    return allowed


def job_in(folder: RunFolder, options: Options, prepare: Prepare) -> Job:
    """Prepares the job for this folder. Refuses a folder that holds another run, or holds files but no run."""
    with blame(str(folder)):
        folder.check_is_ours()
        saved = folder.saved_settings()
    if not saved:
        return prepare(options)
    if saved["recipe"] != options.recipe:
        raise refusal(folder, {"recipe": f"its recipe is {saved['recipe']}"})

    saved = completed(saved, options, folder)  # adds the flags that are newer than the saved run
    job = prepare(with_saved_defaults(options, saved))
    # A finished run that was extended and then stopped has checkpoints past its result. The job must go as far.
    if folder.can_extend_to(job.steps) and job.steps < folder.saved_steps:
        raise UserError(
            f"{folder} has a result of {folder.result_steps} steps, and has gone on to step {folder.saved_steps}. "
            f"Give it at least --max-steps {folder.saved_steps}, or name a new folder."
        )
    allowed = allowed_changes(folder, job)
    changes = {name: text for name, text in differences(saved, job.settings).items() if name not in allowed}
    if changes:
        raise refusal(folder, changes)
    return job


def earlier_runs(options: Options) -> Iterator[tuple[RunFolder, Settings]]:
    """Yields the runs of this recipe and base that had no --output, with their settings. Finished runs come last."""
    folders = map(RunFolder, Path().glob(DEFAULT_FOLDERS.format(recipe=options.recipe)))
    for folder in sorted(folders, key=lambda folder: folder.is_finished):
        saved = folder.saved_settings()
        if saved and saved["--base"] == options.model.base:
            yield folder, completed(saved, options, folder)


def continued_job(folder: RunFolder, saved: Settings, options: Options, prepare: Prepare) -> Job | None:
    """Returns the job that continues the folder's run, or None if this command describes another run.

    Raises a UserError if the run is unfinished and differs from the job only in a model's weights.
    """
    adopted = with_saved_defaults(options, saved)
    if not could_be_same_run(adopted, saved):
        return None
    job = prepare(adopted)
    changes = differences(saved, job.settings)
    if not changes:
        return dataclasses.replace(job, folder=folder)
    if folder.is_finished:
        return None
    if all(name.startswith(WEIGHTS_OF) for name in changes):
        raise refusal(folder, changes)
    if changes.keys() <= set(DATA_INPUTS):
        say(
            f"{folder.path} holds an unfinished run with these flags and other data, so this is a new run. "
            f"To go on with that one, add {folder} --allow-other-data."
        )
    if changes.keys() == {SCRIPT}:
        say(
            f"{folder.path} holds an unfinished run of another version of this script, so this is a new run. "
            f"To go on with that one, add {folder} --allow-other-script."
        )
    return None


def name_shorter_runs(options: Options, job: Job) -> None:
    """Tells the user of finished runs that differ only in being shorter, and could be continued."""
    for folder, saved in earlier_runs(options):
        has_these_flags = could_be_same_run(with_saved_defaults(options, saved), saved, ignoring=LENGTH_FLAGS)
        if has_these_flags and folder.can_extend_to(job.steps) and saved.get("the data") == job.inputs["the data"]:
            say(f"This is a new run. To go on from the shorter one in {folder.path} instead, add {folder}.")


def find_job(options: Options, prepare: Prepare) -> Job:
    """Returns the command's job. If the command continues an earlier run, the job has that run's defaults."""
    if options.data.dry_run or options.data.export_data or options.training.eval_only:
        return prepare(options)
    if options.output.output:
        folder = RunFolder(Path(options.output.output))
        return dataclasses.replace(job_in(folder, options, prepare), folder=folder)

    for folder, saved in earlier_runs(options):
        continued = continued_job(folder, saved, options, prepare)
        if continued:
            return continued
    job = prepare(options)
    name_shorter_runs(options, job)
    return dataclasses.replace(job, folder=new_default_folder(job.options, job.inputs))


# ---- src/recipe/scripts.py -------------------------------------------------------------------------------------------
# Detecting that a user has edited a training script, so that the edited script won't resume the original's runs.

RELEASED_SCRIPTS: list[str] = ['7b4e180dece9b0b1', '242d85fc990d4fb8', 'e4298d34555904f0', '80cb539de6d2418a', '28dd8c5e6f099f67', 'bf5c91f6897fec66', 'b6f161a9aca6139f', '99d2a455ff98b6a6']  # the scripts' hashes, which the builder of common.py fills in


def script_hash(text: str) -> str:
    """Hashes a script without its line ends and trailing spaces, which a notebook or an editor may change."""
    lines = [line.rstrip() for line in text.strip().splitlines()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def file_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return function.__code__.co_filename


def edited_scripts(files: Iterable[str]) -> str | None:
    """Returns the hashes of those files that are not as released, or None. A notebook's cell counts as a file."""
    hashes = {script_hash("".join(linecache.getlines(file))) for file in files}
    return " ".join(sorted(hashes.difference(RELEASED_SCRIPTS))) or None


def run_installed_command() -> None:
    """Runs the script that the command is named after, such as train_dpo.py for train-dpo.

    The result of `main` is dropped. Otherwise pip's wrapper would pass the result to `sys.exit`, and report a failure.
    """
    importlib.import_module(Path(sys.argv[0]).stem.replace("-", "_")).main()


# ---- src/recipe/talking.py -------------------------------------------------------------------------------------------
# --chat and --prompt: a model's answers to what the user types.

CHAT_ANSWER_TOKENS = 1024
NEW_CHAT = "/new"


class Talk:
    def __init__(self, options: Options) -> None:
        start = Start.read(options.model)
        hardware = pick_hardware()
        self.chat = load_chat(chat_source(start), start.base, options.data)
        self.settings = generation_settings(start.base, self.chat)
        self.context = context_length(start.base.config)
        self.opening = [message("system", options.data.system_prompt)] if options.data.system_prompt else []
        self.has_adapter = bool(start.trained)  # only --adapter counts: the reference has --sft-adapter too
        options = with_precision(options, start.base, hardware)
        # SFT sets --lora-targets only after reading the data. Any targets will do, since a new LoRA changes no answer.
        options = options.fill(lora_targets="all-linear")
        self.policy, self.reference = load_policy(start, options, hardware.device, probe_tokens(self.chat.tokenizer))

    def prompt_ids(self, turns: list[Message]) -> Tokens:
        turns = self.opening + turns
        rendered = self.chat.render(Conversation(number=1, prompt=turns, answers=[], tools=None, record={}))
        return np.array(self.chat.with_bos(self.chat.encode_one(rendered), turns), np.int32)

    def answer(self, role: Role, turns: list[Message], length: int) -> str:
        """Returns a greedy answer of at most `length` tokens. `role` is the policy or the reference."""
        prompt = self.prompt_ids(turns)
        (ids,) = greedy_answers(role, [prompt], self.settings, length)
        return self.chat.without_answer_gap(turns, self.chat.decode_after(prompt, ids))

    def answer_once(self, text: str) -> None:
        """Prints the model's answer to the text. With an adapter, the reference's answer comes first."""
        roles = {"Reference": self.reference, "Adapter": self.policy} if self.has_adapter else {"Model": self.policy}
        for name, role in roles.items():
            say(f"{name}:\n{indented(self.answer(role, [message('user', text)], LONG_ANSWER_TOKENS))}")

    def converse(self) -> None:
        """Chats with the user in the terminal, until Ctrl-D or Ctrl-C."""
        say(f"Type a message. {NEW_CHAT} begins again, and Ctrl-D ends the chat.")
        turns: list[Message] = []
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                text = input("> ").strip()
                question = message("user", text)
                if text == NEW_CHAT:
                    turns = []
                elif len(self.prompt_ids([*turns, question])) >= self.context:
                    say(f"That doesn't fit the model's context of {self.context} tokens. {NEW_CHAT} begins again.")
                elif text:
                    answer = self.answer(self.policy, [*turns, question], CHAT_ANSWER_TOKENS)
                    turns += [question, message("assistant", answer)]
                    say(answer)


# ---- src/recipe/command.py -------------------------------------------------------------------------------------------
# A script from its command line to its delivered result. The script's own loop goes in between.
#
# A script gives two functions. `prepare` turns the options into a job: all that is settled before weights load, such as
# the data and the output folder. `train` runs that job.

COLLECTION_THRESHOLD = 20_000  # new objects
MISTAKE_STATUS = 2


Train = Callable[[Job], Outcome]


def collect_garbage_rarely() -> None:
    """Keeps the garbage collector from walking all imported objects, which would be a tenth of the start-up time."""
    gc.freeze()
    gc.set_threshold(COLLECTION_THRESHOLD)
    atexit.register(gc.unfreeze)  # or extension modules report leaks


def execute(recipe: Recipe, argv: Sequence[str] | None, prepare: Prepare, train: Train) -> Outcome | None:
    """Parses the command line, prepares the job and trains. A mistake in the input ends in one message and status 2.

    Returns None where the command has neither trained nor evaluated, as in a dry run.
    """
    set_up_libraries()
    if argv is None:  # the script is run as a program, not called from other code
        collect_garbage_rarely()
    # If the user has edited the script, a resume compares the script's hash along with the other settings.
    # The caller's file is hashed too, since the caller may import `prepare` and `train` from an unedited script.
    caller_file = sys._getframe(1).f_code.co_filename
    edit_hash = edited_scripts([caller_file, file_of(prepare), file_of(train)])
    try:
        options = recipe.parse(sys.argv[1:] if argv is None else argv)
        return carry_out(dataclasses.replace(options, script=edit_hash), prepare, train)
    except NothingToTrain:
        return None
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(MISTAKE_STATUS) from error


def carry_out(options: Options, prepare: Prepare, train: Train) -> Outcome | None:
    """Does what the options ask for: a chat, one answer, an evaluation or a training run."""
    training = options.training
    if training.chat or training.prompt is not None:
        if options.model.adapter:
            # If --adapter names a whole model, that model becomes the base.
            options = options_for(options.model.adapter, options)
        talk = Talk(options)
        if training.prompt is None:
            talk.converse()
        else:
            talk.answer_once(training.prompt)
        return None
    if training.eval_only:
        return evaluate_models(options, functools.partial(run_job, prepare=prepare, train=train))
    return run_job(options, prepare, train)


def run_job(options: Options, prepare: Prepare, train: Train) -> Outcome:
    """Finds or prepares the job, and calls `train`. Starts over in float32 if half precision proves too coarse."""
    job = find_job(options, prepare)
    if options.output.hub_repo and job.folder:
        name = from_main(lambda: create_repository(options.output))
        job = dataclasses.replace(job, options=job.options.replace(hub_repo=name))
    try:
        return train(job)
    except NeedsFloat32 as reason:
        say(str(reason))
    gc.collect()  # frees the weights in half precision
    in_float32 = prepare(job.options.replace(dtype="float32"))
    return train(dataclasses.replace(in_float32, folder=job.folder))


def announce(job: Job) -> None:
    """Prints the size of the data, the steps and the precision. A dry run also gets the tokens and the memory."""
    model = job.options.model
    training = job.options.training
    unit = "prompts" if job.data_kind.is_prompts else "examples"
    if job.options.data.evaluates_all:
        say(f"{len(job.held_out)} {unit} to score. To score only those that a run held out, give its --eval-fraction.")
    elif training.eval_only:
        say(f"{len(job.held_out)} held-out {unit} to score")
    else:
        say(f"{len(job.items)} {unit} to train on, {len(job.held_out)} held out")
    precision = model.dtype
    if model.quantize == "nf4":
        precision += ", NF4 base"
    if model.shard:
        precision += ", sharded"
    if not training.eval_only:
        rate = f"--lr {training.lr:g}" if training.lr else "a measured learning rate"
        batch = f"{training.batch_size} {'episodes' if job.data_kind.is_prompts else unit}"
        say(f"{job.steps} steps of {batch} at {rate} on {job.hardware.name}; {precision}")
    if job.options.data.dry_run:
        tokens = job.items.fact("prompt_tokens").sum() + job.items.fact("answer_tokens").sum()
        size = training_bytes(job.start.base, model) / GIGABYTE
        what = "The weights, their gradients and Adam's moments" if model.full_finetune else "The weights"
        say(f"{tokens:,} tokens of data an epoch. {what} need {size:.2f} GB of memory.")


@contextlib.contextmanager
def open_run(job: Job) -> Iterator[Run]:
    """Yields the run, and afterwards uploads and merges the result.

    First, before weights load, it locks the output folder and checks --report-to, the disk and the GPUs.
    """
    announce(job)
    output = job.options.output
    folder = job.folder
    if job.options.data.dry_run:
        raise NothingToTrain
    if output.report_to != "none" and not importlib.util.find_spec(output.report_to):
        raise UserError(f"--report-to {output.report_to} needs `pip install {output.report_to}`.")
    with contextlib.ExitStack() as stack:
        if folder:
            # A finished run goes on if the command asks for further steps.
            is_done = folder.is_finished and not folder.can_extend_to(job.steps)
            needs_merging = output.merge and not (folder.path / "merged").exists()
            if is_done and not output.hub_repo and not needs_merging:
                raise UserError(
                    f"{folder} holds this run, finished. Give it more --epochs or --max-steps, or name a new folder."
                )
            on_main(functools.partial(folder.lock, stack))
            folder.check_is_shared()
            if is_done:
                deliver(job, folder)
                raise NothingToTrain
        check_disk(job.start.base)
        check_gpus(job.start.base, job.options.model, job.hardware.device)
        if folder:
            on_main(functools.partial(folder.start, job.settings))
            on_main(functools.partial(write_text, folder.path / RUN_CONFIG, run_config(job.options)))
        with contextlib.ExitStack() as during_training:
            yield Run(
                folder,
                job.settings,
                job.options,
                job.steps,
                during_training,
                export_result=functools.partial(export_job_result, job),
                has_held_out=bool(job.held_out),
            )
        if folder:
            deliver(job, folder)


def deliver(job: Job, folder: RunFolder) -> None:
    """Uploads and merges the result, if asked. After a failure, the same command retries without training again."""
    leave_processes()
    if not is_main_process():
        return
    options = job.options
    if options.output.hub_repo:
        settings = read_settings(folder.path) or {}
        result_files = settings.get("files") or unlisted_files(folder.path)  # an old run.json has no list
        upload(folder.path, result_files, options)
    merged = folder.path / "merged"
    if options.output.merge and not merged.exists():
        adapter = read_any_adapter(str(folder.path), "--output", options.model)
        write_atomically(merged, lambda path: merge(adapter, path, job.start.base, job.chat, options.training.seed))
        say(f"Merged model saved to {merged}.")


def export_job_result(job: Job, role: Role, files: JsonFiles) -> Write:
    """Gathers the trained model's weights. Returns a function that writes the weights and `files` to a folder."""
    return export_result(role, job.start.base, job.chat, job.options.training.seed, files)


# ---- src/rollout/classifiers.py --------------------------------------------------------------------------------------
# Reward and value models: sequence classifiers, or adapters of them.

REWARD_NOTES = "reward_config.json"  # train_reward.py's --quantize and --raw, and the pad token that scores skip
ENCODER_HEAD_KEYS = (".classifier.weight", ".classifier.out_proj.weight")  # the keys' endings
MOST_REWARD_TOKENS = 10**7  # a tokenizer without a limit reports a length that is too large for truncation


def reward_notes(adapter: Adapter | None) -> dict[str, Any]:
    """Returns what train_reward.py has noted in the adapter's REWARD_NOTES file, or {} if there is no such file."""
    if not (adapter and adapter.source):
        return {}
    path = adapter.source.file(REWARD_NOTES)
    return json.loads(path.read_text()) if path else {}


def read_if_adapter(name: str, flag: str, options: ModelOptions) -> Adapter | None:
    """Reads `name` as an adapter whose base may differ from --base. Returns None without an adapter_config.json."""
    source = Source(name, dict(options.commits).get(name), flag, trust_remote_code=False)
    if not source.file("adapter_config.json"):
        return None
    return read_adapter(name, flag, options, own_base=True).without_language_head()


class Classifier:
    """The files of a reward or value model, which are checked before any weights load."""

    def __init__(self, name: str, flag: str, options: ModelOptions) -> None:
        """`name` is a folder or a Hub name, and `flag` is the command-line flag that gave the name."""
        self.name = f"{flag} {name}"
        self.options = options
        self.adapter = read_if_adapter(name, flag, options)
        base_name = name
        if self.adapter:
            base_name = self.adapter.config.base_model_name_or_path or options.base
        self.base = Source.find(base_name, flag, options)
        self.sources = [self.base]

        self.head: Tensor | None = None  # the weight of the adapter's `score` layer, which is a decoder's head
        label_weights = []  # of any head in the adapter, an encoder's or a decoder's, each [labels, width]
        if self.adapter:
            if self.adapter.source:
                self.sources.append(self.adapter.source)
            label_weights = [weight for key, weight in self.adapter.weights.items() if key.endswith(ENCODER_HEAD_KEYS)]
            if HEAD_KEY in self.adapter.weights:
                label_weights.append(self.adapter.weights[HEAD_KEY])
                self.adapter, self.head = self.adapter.without_head()
        classes = self.base.whole_config.architectures or []
        self.has_head = bool(label_weights) or any("Classif" in each or "Reward" in each for each in classes)
        self.config = self.base.config
        self.labels = len(label_weights[0]) if label_weights else self.config.num_labels

    def tokenizer(self) -> Any:
        return tokenizer_source(self.base, self.sources[-1]).tokenizer()

    def label_index(self, label: str | None) -> int:
        """Returns the index of the label that --reward-label gives by name or number. A lone label needs no flag."""
        choices = [str(index) for index in range(self.labels)]
        if self.labels == self.config.num_labels and self.config.id2label:
            choices = [str(name) for name in self.config.id2label.values()]
        if label is None and self.labels == 1:
            return 0
        if label in choices:
            return choices.index(label)
        if label and label.isdigit() and int(label) < self.labels:
            return int(label)
        raise UserError(f"{self.name} has the labels {', '.join(choices)}. Pick one with --reward-label.")

    def load(self, device: torch.device, quantize: str) -> tuple[Adapters, Tensor | None]:
        """Loads the model, and returns it with its head's weight, [labels, width].

        The weight is returned only if the head is a decoder's bias-free linear layer. Otherwise it is None.
        """
        load = functools.partial(load_model, self.base, dataclasses.replace(self.options, quantize=quantize), device)
        needs_body_only = self.head is not None or not self.has_head  # the head is the adapter's, or there is none
        if needs_body_only:
            model = load(may_lack=("lm_head",))
            model.set_output_embeddings(None)
            return Adapters(model), self.head
        adapter_keys = self.adapter.weights if self.adapter else {}
        saved = tuple(key.removeprefix(ADAPTER_PREFIX) for key in adapter_keys)  # the base's files may lack these
        model = load(transformers.AutoModelForSequenceClassification, may_lack=saved, num_labels=self.labels)
        score: Any = getattr(model, "score", None)
        is_plain_decoder = type(score) is nn.Linear and type(model).__module__.startswith("transformers.models.")
        if is_plain_decoder and score.bias is None:
            return Adapters(model), score.weight.data
        return Adapters(model), None


class RewardInput:
    """Conversations as a reward model saw them in training: whole, and in that model's template and tokens."""

    def __init__(
        self, tokenizer: Any, config: Any, adapter: Adapter | None, items: Sequence[Item], date: str | None
    ) -> None:
        """Checks now that the template can render every prompt, since a failure in mid-run would recur on resuming.

        `items` are the run's data, and `date` is given to the template as today's date.
        """
        tokenizer.truncation_side = "left"  # truncation must keep the response, at the text's end
        notes = reward_notes(adapter)
        self.chat = Chat(tokenizer, raw=notes.get("raw", False), date=date)  # raw means without a chat template
        self.pad = notes.get("skipped_token")
        self.limit = min(context_length(config), tokenizer.model_max_length, MOST_REWARD_TOKENS)
        for conversation in filter(None, (item.conversation for item in items)):
            try:
                # MARK is a placeholder that no real text holds.
                if Chat.MARK not in self.chat.scored_text(conversation, message("assistant", Chat.MARK)):
                    raise Unusable("its chat template leaves out the response")
            except Unusable as error:
                raise UserError(f"the reward model can't read record {conversation.number}: {error}.") from error

    def encode(self, conversation: Conversation, answer: str) -> Tokens:
        answer = self.chat.without_answer_gap(conversation.prompt, answer)
        text = self.chat.scored_text(conversation, message("assistant", answer))
        (ids,) = self.chat.scored_ids(conversation, [text], truncation=True, max_length=self.limit)
        return np.array(without_padding(ids, self.pad), np.int32)


def last_token_scores(role: Role, memory: MemoryPlan, sequences: list[Tokens]) -> list[float]:
    """Scores each sequence at its last token, found by length: a search for the pad id stops early if pad is EOS."""
    examples = [Example(ids, NO_ANSWER) for ids in sequences]  # NO_ANSWER asks for the state after the last token
    return [score.item() for score in memory.per_token(role, examples, role.numbers)]


def padded_scores(model: Any, label: int, memory: MemoryPlan, sequences: list[Tokens]) -> list[float]:
    """Scores with the classifier's own forward, which encoders and custom heads need. Batches are sorted by length.

    `label` is the index of the logit that is the score. `memory.budget` is the most tokens in a batch.
    """
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    pad = model.config.pad_token_id
    if pad is None or any(pad in ids for ids in sequences):  # the model couldn't tell padding from text
        batch_size = 1
    else:
        longest = max(map(len, sequences), default=1)
        batch_size = max(memory.budget // longest, 1)
    scores: dict[int, float] = {}
    for group in chunked(order, batch_size):
        rows = [torch.from_numpy(sequences[index]).long() for index in group]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad or 0)
        lengths = torch.tensor([len(row) for row in rows])
        mask = torch.arange(ids.shape[1]) < lengths[:, None]  # [rows, tokens]
        logits = model(input_ids=ids.to(model.device), attention_mask=mask.long().to(model.device)).logits
        scores.update(zip(group, logits[:, label].tolist(), strict=True))
    return [scores[index] for index in range(len(sequences))]


# ---- src/rollout/background.py ---------------------------------------------------------------------------------------
# Where users' code runs while the main thread decodes: one event loop, and threads for plain functions.

Call = tuple[Callable[[], Any], Future]


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop for all calls, since a user's clients and semaphores are bound to one loop."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # A task that raises either of these errors stops the loop. Once the loop runs again, the task's future
            # passes the error to the caller.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())


def run_call(function: Callable[[], Any], future: Future) -> None:
    """Calls the function unless the future was cancelled, and puts the result or the error in the future."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except StopIteration as error:  # asyncio can't pass this error on, and would leave the caller waiting
        future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
    except BaseException as error:
        future.set_exception(error)


def serve_calls(calls: queue.SimpleQueue[Call | None]) -> None:
    """Runs the queue's calls in their order, until the queue gives None."""
    for call in iter(calls.get, None):
        run_call(*call)
        del call  # while we wait for the next call, this reference could keep the Worker from being collected


class Worker:
    """A thread that runs calls in order. Unlike an executor, a Worker lets the process end while a call hangs."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        threading.Thread(target=serve_calls, args=(self.calls,), daemon=True).start()
        weakref.finalize(self, self.calls.put, None)

    async def call(self, function: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
        """Calls the function in the worker's thread. An async function's coroutine then runs in the event loop."""
        future: Future = Future()
        self.calls.put((functools.partial(function, *inputs, **named), future))
        result = await asyncio.wrap_future(future)
        if inspect.isawaitable(result):
            return await result
        return result


# ---- src/rollout/user_code.py ----------------------------------------------------------------------------------------
# Loading and running a user's Python. Whatever that code does, it must not disturb the run.

OWN_MODULE = __name__  # `common`, once generated. Users' code often has a module of that name too
LOADED = contextlib.ExitStack()  # undoes what loading the latest run's code did to sys.modules and sys.path


class UserCode:
    """A user's file or importable module. It runs with a separate working directory and a separate module `common`."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.file = Path(location).resolve() if Path(location).is_file() else None
        self.directory = os.getcwd()
        self.their_common: types.ModuleType | None = None
        self.module: types.ModuleType | None = None

    @property
    def exists(self) -> bool:
        if self.file:
            return True
        names = self.location.split(".")
        is_module_name = all(name.isidentifier() for name in names) and names[-1] != "py"
        if not is_module_name:
            return False
        return bool(importlib.util.find_spec(names[0]) or beside(Path(), names[0]))

    @functools.cached_property
    def has_own_common(self) -> bool:
        """Whether another module with our module's name, `common`, lies beside the user's file."""
        theirs = beside(self.file.parent, OWN_MODULE) if self.file else []
        return any(not path.samefile(__file__) for path in theirs)

    def load(self) -> types.ModuleType:
        """Loads the code as a real module, so that other processes can find its functions. Call this in `running`."""
        if self.module:
            return self.module
        folder = str(self.file.parent) if self.file else os.getcwd()
        sys.path.append(folder)  # the code may import other files of this folder
        LOADED.callback(leave_search_path, folder)
        importlib.invalidate_caches()
        if not self.file:
            self.module = importlib.import_module(self.location)
            return self.module

        name = module_name(self.file)
        self.module = types.ModuleType(name)
        self.module.__file__ = str(self.file)
        sys.modules[name] = self.module
        LOADED.callback(sys.modules.pop, name, None)
        # The file is compiled from its source, since cached bytecode misses an edit within the same second.
        exec(compile(self.file.read_bytes(), self.file, "exec", dont_inherit=True), vars(self.module))
        return self.module

    def find(self, name: str, label: str) -> Any:
        """Returns a function or a class of the code. `label` names the function or class in messages."""
        if not self.exists:
            raise UserError(f"{label}: no such file or module. Write it as FILE:NAME, such as mine.py:{name}.")
        with self.blamed(label), self.running():
            found = getattr(self.load(), name, None)
        if not callable(found):
            raise UserError(f"{label}: {self.location} defines no function or class {name}.")
        return found

    @property
    def source_file(self) -> Path | None:
        if self.module and self.module.__file__:
            return Path(self.module.__file__)
        return self.file

    def source(self) -> bytes:
        return self.source_file.read_bytes() if self.source_file else b""

    @contextlib.contextmanager
    def blamed(self, label: str, remark: Callable[[BaseException], str] = lambda _: "") -> Iterator[None]:
        """Reports a failure inside the block as the user's, with the failing line. `remark(error)` is appended."""
        try:
            yield
        except (torch.OutOfMemoryError, Stopped):
            raise
        except (Exception, SystemExit) as error:
            raise UserError(f"{label} failed with {self.describe(error)}{remark(error)}") from error

    def is_users(self, filename: str) -> bool:
        """Whether the file is in the folder of the user's code, and is neither ours nor in a .venv there."""
        if filename == __file__:
            return False
        if not self.source_file:
            return True
        file, folder = Path(filename), self.source_file.parent
        return file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts

    def describe(self, error: BaseException) -> str:
        """Returns the error's type and message, with the innermost line of the user's code in the traceback."""
        text = f"{type(error).__name__}: {error}"
        user_lines = [line for line in traceback.extract_tb(error.__traceback__) if self.is_users(line.filename)]
        if not user_lines:
            return text
        innermost = user_lines[-1]
        return f"{text} at line {innermost.lineno} of {Path(innermost.filename).name}:\n    {innermost.line}"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Runs the block with the user's working directory and the user's `common`, and then restores ours."""
        with contextlib.chdir(self.directory), self.with_their_common():
            try:
                yield
            finally:
                # The code's next call starts in the directory where this call ended, if that directory still exists.
                with contextlib.suppress(FileNotFoundError):
                    self.directory = os.getcwd()

    @contextlib.contextmanager
    def with_their_common(self) -> Iterator[None]:
        """Makes `import common` give the user's module of that name inside the block, if there is such a module."""
        if not self.file or not self.has_own_common:
            yield
            return
        folder = str(self.file.parent)
        ours = sys.modules.pop(OWN_MODULE)
        if self.their_common:
            sys.modules[OWN_MODULE] = self.their_common
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            self.their_common = sys.modules.get(OWN_MODULE)
            sys.modules[OWN_MODULE] = ours
            sys.path.remove(folder)


def user_code_at(location: str, options: Options) -> UserCode:
    """Returns the code at a location. A command loads each location once, so that its functions share their state."""
    if UserCode not in options.loaded:  # `options.loaded` is a cache that lasts for one command
        LOADED.close()  # unloads the code of an earlier command in this process, as in a notebook
        options.loaded[UserCode] = {}
    return options.loaded[UserCode].setdefault(location, UserCode(location))


class Definition(NamedTuple):
    """A function or a class of the user's."""

    label: str
    name: str
    code: UserCode
    callable: Callable[..., Any]

    @staticmethod
    def find(flag: str, specification: str, options: Options) -> "Definition":
        """Loads what a flag's FILE:NAME names."""
        location, _, name = specification.rpartition(":")
        code = user_code_at(location, options)
        label = f"{flag} {specification}"
        return Definition(label, name, code, code.find(name, label))


def leave_search_path(folder: str) -> None:
    """Removes the folder's last entry from sys.path. An earlier entry is not ours."""
    indices = [index for index, entry in enumerate(sys.path) if entry == folder]
    if indices:
        del sys.path[indices[-1]]


def beside(folder: Path, name: str) -> list[Path]:
    """The module or package of that name in the folder."""
    return [path for path in (folder / f"{name}.py", folder / name) if path.exists()]


def module_name(file: Path) -> str:
    """Returns the file's name for sys.modules, chosen so that a user's json.py, say, doesn't hide the real module.

    The name is the file's stem if importing the stem gives this file. Otherwise it is made from the file's whole path.
    """
    name = file.stem
    origin = None
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    elif name.isidentifier():
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    if origin and Path(origin).resolve() == file:
        return name
    return "reward" + re.sub(r"\W", "_", str(file))


# ---- src/rollout/tools.py --------------------------------------------------------------------------------------------
# The user's tools and environment. The environment is a class like those that TRL's `environment_factory` takes.

NOT_TOOLS = ("reset", "respond", "get_reward")  # of an environment's public methods
TURNS_NEED = "tools environment"  # --max-turns and --tool-timeout need one of these flags


@dataclass(frozen=True)
class ToolOptions:
    """tools and environments"""

    tools: tuple[str, ...] = flag(
        (), "typed and documented functions that the model may call", metavar="FILE:NAME", unless="chat"
    )
    environment: str | None = flag(
        None, "a class with reset(**record), whose other public methods are tools", metavar="FILE:CLASS", unless="chat"
    )
    max_turns: int = flag(8, "turns of the model in an episode, at most", type=COUNT, needs=TURNS_NEED)
    tool_timeout: float = flag(
        60.0, "seconds after which a call's result is an error", type=POSITIVE, free=True, needs=TURNS_NEED
    )


class Instance:
    """An object of the environment class. All its calls are in one thread, as a database connection needs."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.worker = Worker()
        self.has_hung = False
        # `blamed` reports an error as the user's. `chdir` restores the directory, which the user's code may change.
        with definition.code.blamed(definition.label), contextlib.chdir(Path.cwd()):
            self.object = in_background(self.worker.call(definition.callable)).result()

    def has(self, method: str) -> bool:
        return callable(getattr(type(self.object), method, None))

    def tools(self) -> dict[str, Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(type(self.object), inspect.isfunction))
        return {name: getattr(self.object, name) for name in names if name not in NOT_TOOLS and name[0] != "_"}

    async def call(self, method: str, /, *inputs: Any, **named: Any) -> Any:
        """Calls a method in NOT_TOOLS, and returns its result. A failure isn't the model's fault, so it ends the run.

        But once an earlier call has hung, the object may be in any state, so a failure only returns None.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.definition.code.blamed(f"{method} of {self.definition.label}"))
            if self.has_hung:
                stack.enter_context(contextlib.suppress(Exception))
            return await self.worker.call(getattr(self.object, method), *inputs, **named)

    def leave_hung_call(self) -> None:
        """Abandons a call that hangs, and gives later calls a new thread, since a thread can't be stopped."""
        self.worker = Worker()
        self.has_hung = True


class Toolbox:
    """The user's tool functions and their schemas, and a pool of the environment's instances."""

    def __init__(self, options: Options) -> None:
        self.options = options[ToolOptions]
        self.functions: dict[str, Definition] = {}
        self.schemas: list[dict[str, Any]] = []
        for specification in self.options.tools:
            function = Definition.find("--tools", specification, options)
            name = self.add_schema(function.callable, function.label)
            self.functions[name] = function

        self.environment: Definition | None = None
        self.idle: list[Instance] = []  # as in TRL, an instance is made once and reset often
        self.reward_name: str | None = None  # the environment's class name, if it has a get_reward
        if self.options.environment:
            self.environment = Definition.find("--environment", self.options.environment, options)
            self.study(Instance(self.environment))

    @staticmethod
    def of(options: Options) -> "Toolbox | None":
        """Returns the run's toolbox, which is built once, or None without --tools and --environment."""
        if not options[ToolOptions].tools and not options[ToolOptions].environment:
            return None
        if Toolbox not in options.loaded:
            options.loaded[Toolbox] = Toolbox(options)
        return options.loaded[Toolbox]

    def add_schema(self, tool: Callable[..., Any], label: str) -> str:
        """Adds the tool's schema to `schemas`, and returns the tool's name."""
        with blame(label, "A tool needs type hints, and a docstring with an `Args:` section."):
            schema = transformers.utils.get_json_schema(tool)
        name = schema["function"]["name"]
        if name in self.names:
            raise UserError(f"{label}: another tool is called {name} too. Rename one.")
        self.schemas.append(schema)
        return name

    def study(self, instance: Instance) -> None:
        """Checks the environment's first instance, registers its tools and reward, and adds the instance to `idle`."""
        label = instance.definition.label
        if not instance.has("reset"):
            raise UserError(f"{label} needs a method reset(self, **record), which begins an episode.")
        for method in instance.tools().values():
            self.add_schema(method, label)
        if instance.has("get_reward"):
            self.reward_name = type(instance.object).__name__
        self.idle.append(instance)

    @property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    @property
    def schemas_as_json(self) -> str | None:
        return json.dumps(self.schemas) if self.schemas else None

    @property
    def definitions(self) -> list[Definition]:
        return list(filter(None, [*self.functions.values(), self.environment]))

    def lend(self) -> Instance | None:
        """Returns an idle instance of the environment, or else a new instance. Returns None without an environment."""
        if not self.environment:
            return None
        return self.idle.pop() if self.idle else Instance(self.environment)

    def take_back(self, instance: Instance | None) -> None:
        if instance and not instance.has_hung:
            self.idle.append(instance)


# ---- src/rollout/forms.py --------------------------------------------------------------------------------------------
# The forms in which people write reward functions, told apart by the names of their parameters.

Arguments = dict[str, Any]
SHOWN_PROMPT_END = 1000  # characters, in a message


class Sample(NamedTuple):
    """A response, in the form that reward functions get."""

    conversation: Conversation
    prompt_ids: Tokens
    ids: Tokens
    text: str
    answer: str  # the prefill (the data's own start of the response) plus `text`, without thoughts
    # With tools or an environment: all messages after the prompt. `text` and `answer` are then the last turn's.
    turns: Sequence[Message] = ()
    instance: Instance | None = None  # the object of the --environment class that ran this episode

    @property
    def messages(self) -> list[Message]:
        """All that came after the prompt."""
        return list(self.turns) or [message("assistant", self.text)]

    @property
    def before_answer(self) -> Conversation:
        """The conversation up to the last turn, which is left out."""
        return self.conversation._replace(prompt=[*self.conversation.prompt, *self.turns[:-1]])

    def __str__(self) -> str:
        prompt = Chat.plain(self.conversation.prompt)
        return f"record {self.conversation.number}.\nPrompt: {prompt[-SHOWN_PROMPT_END:]!r}\nResponse: {self.text!r}"


class RewardLog:
    """What functions give to TRL's `log_metric` and `log_extra` while they score one batch."""

    def __init__(self, samples: int) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: list[dict[str, Any]] = [{} for _ in range(samples)]

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.extras):
            raise ValueError(f"log_extra needs a value for each of {len(self.extras)} responses, not {len(values)}")
        # The trip through JSON leaves only plain values. `parse_constant` turns NaN and the infinities into None.
        as_json = json.loads(json.dumps(list(values), default=plain_value), parse_constant=lambda _: None)
        for extras, value in zip(self.extras, as_json, strict=True):
            extras[str(column)] = value


def plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Form(enum.Enum):
    OURS = "NAME(prompts, responses, records)"
    TRL = "TRL's NAME(completions, **kwargs)"
    OPENRLHF = "OpenRLHF's NAME(queries, prompts, labels)"
    VERL = "verl's NAME(data_source, solution_str, ground_truth, extra_info)"
    VERL_BATCH = "verl's NAME(data_sources, solution_strs, ground_truths, extra_infos)"


TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
FINAL_ANSWERS = "final_answers"  # our addition to TRL's keywords, given to a function with a parameter of this name
VERL_RESPONSE_NAMES = ("solution_str", "predict_str", "model_output")
# OpenRLHF's and verl's forms get the right answer from the first of these columns that a record has.
TRUTH_COLUMNS = ("ground_truth", "reward_model.ground_truth", "labels", "label", "answer", "solution")
PROMPT_NAMES = {"prompt", "prompts", "questions"}
RESPONSE_NAMES = {"response", "responses", "completion", "completions", "outputs", "predictions", "generations"}
TRUTH_NAMES = {"labels", "answer", "solution", "solutions", "references", "targets", "ground_truth", "ground_truths"}
# Our form passes its arguments by position. For each position, these parameter names show that a function expects
# something else there.
MISPLACED = {
    "prompts": RESPONSE_NAMES | TRUTH_NAMES | {"answers", "samples"},
    "responses": PROMPT_NAMES | TRUTH_NAMES,
    "records": PROMPT_NAMES | RESPONSE_NAMES | TRUTH_NAMES | {"answers"},
}
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
KEYWORDS = {
    Form.TRL: (*TRL_KEYWORDS, FINAL_ANSWERS),
    Form.OPENRLHF: ("queries", "prompts", "labels"),
    Form.VERL: VERL_NAMES,
    Form.VERL_BATCH: tuple(f"{name}s" for name in VERL_NAMES),
}


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.whole = inspect.signature(function)
        parameters = self.whole.parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        self.names = list(self.whole.parameters)
        self.positional = [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        self.takes_any_position = inspect.Parameter.VAR_POSITIONAL in kinds
        self.takes_any_name = inspect.Parameter.VAR_KEYWORD in kinds

    def form(self, columns: Collection[str]) -> Form:
        """Tells the function's form from the names of its parameters. `columns` are those of the data."""
        names = set(self.names)
        if "solution_strs" in names:
            return Form.VERL_BATCH
        if names.intersection(VERL_RESPONSE_NAMES):
            return Form.VERL
        if "queries" in names and names & {"prompts", "labels"}:
            return Form.OPENRLHF
        # A first parameter `completions` or `completion_ids` means TRL's form. With **kwargs, that parameter may be in
        # any position, unless the function also has our form's `records`.
        may_be_anywhere = self.takes_any_name and "records" not in names
        deciding_names = self.names if may_be_anywhere else self.names[:1]
        if {"completions", "completion_ids"}.intersection(deciding_names):
            return Form.TRL
        # Our form passes three arguments by position. TRL's form passes its keywords and the data's columns by name.
        first_three = self.positional[:3]
        are_all_trl_names = {*TRL_KEYWORDS, FINAL_ANSWERS, *columns}.issuperset(first_three)
        if self.takes_any_position or (len(first_three) == 3 and not are_all_trl_names):
            return Form.OURS
        return Form.TRL

    def taken(self, offered: Arguments) -> Arguments:
        """Keeps the keyword arguments that the function accepts."""
        return {name: value for name, value in offered.items() if self.takes_any_name or name in self.names}

    def check(self, label: str, columns: Collection[str]) -> None:
        """Refuses a function whose parameters would not get what their names say, or would get no response."""
        try:
            self.try_binding(self.form(columns), columns)
        except TypeError as error:
            forms = "".join(f"\n  {each.value}" for each in Form)
            raise UserError(
                f"{label}: its parameters ({', '.join(self.names)}) fit no form: {error}. To give a column the name of "
                f"a parameter, pass --columns NAME=COLUMN. The forms are:{forms}"
            ) from error

    def try_binding(self, form: Form, columns: Collection[str]) -> None:
        """Raises a TypeError that says why, if the function can't be called in this form."""
        if form == Form.OURS:
            self.whole.bind("prompts", "responses", "records")
            for name, misplaced in zip(self.positional, MISPLACED.values(), strict=False):
                if name in misplaced:
                    raise TypeError(f"it would get something else as {name!r}")
            return
        # TRL's form also passes the data's columns. verl's form passes the response under any of VERL_RESPONSE_NAMES.
        further = columns if form == Form.TRL else set(self.names).intersection(VERL_RESPONSE_NAMES)
        taken = self.taken(dict.fromkeys([*KEYWORDS[form], *further]))
        self.whole.bind(**taken)
        if form == Form.TRL and taken.keys().isdisjoint(("completions", "completion_ids", FINAL_ANSWERS)):
            raise TypeError("none of them takes the responses")


def truth_of(record: Record) -> Any:
    """Returns the record's ground truth, from the first of TRUTH_COLUMNS that has a value, or None."""
    for name in TRUTH_COLUMNS:
        cell = cell_at(record, name)
        if cell is not None:
            return cell
    return None


def has_message_prompts(record: Record) -> bool:
    """Whether the record's prompt column holds chat messages, as opposed to a string."""
    cells = {column_name(name): cell for name, cell in record.items() if cell is not None}
    for name in PROMPT_COLUMNS:
        if name in cells:
            return isinstance(unpack_messages(cells[name]), list)
    return False


def plain_prompt(conversation: Conversation) -> str:
    """Returns the prompt as text without a chat template, joined to the prefill (the given start of the response)."""
    return Chat.plain(conversation.prompt) + conversation.prefill


def trl_arguments(samples: Sequence[Sample], trainer_state: object, log: RewardLog, *, as_messages: bool) -> Arguments:
    """Builds the arguments that TRL's GRPOTrainer gives a reward: TRL's keywords, and a list for each data column."""
    conversations = [sample.conversation for sample in samples]
    records = [conversation.record for conversation in conversations]
    arguments: Arguments = {}
    for column in set().union(*records) - {"prompt"}:
        arguments[column] = [record.get(column) for record in records]
    if as_messages:
        arguments["prompts"] = [conversation.prompt_with_prefill() for conversation in conversations]
        arguments["completions"] = [copy.deepcopy(sample.messages) for sample in samples]
    else:
        arguments["prompts"] = list(map(plain_prompt, conversations))
        arguments["completions"] = [sample.text for sample in samples]
    if samples[0].instance:
        arguments["environments"] = [sample.instance.object for sample in samples if sample.instance]
    return arguments | {
        "completion_ids": [sample.ids.tolist() for sample in samples],
        "trainer_state": trainer_state,
        "log_extra": log.log_extra,
        "log_metric": log.log_metric,
    }


def openrlhf_arguments(samples: Sequence[Sample], chat: Chat) -> Arguments:
    """Builds OpenRLHF's arguments. A query is a rendered prompt plus its response. Special tokens are kept."""
    decode = chat.tokenizer.decode
    truths = [truth_of(sample.conversation.record) for sample in samples]
    return {
        "queries": [decode([*sample.prompt_ids, *sample.ids]) for sample in samples],
        "prompts": [decode(sample.prompt_ids) for sample in samples],
        "labels": ["" if truth is None else truth for truth in truths],
    }


def verl_arguments(sample: Sample) -> Arguments:
    record = sample.conversation.record
    return {
        "data_source": cell_at(record, "data_source"),
        "solution_str": sample.text,
        "ground_truth": truth_of(record),
        "extra_info": cell_at(record, "extra_info") or {},
    }


# ---- src/rollout/functions.py ----------------------------------------------------------------------------------------
# Calling a user's reward function, and checking what it gives.
#
# A function's form is the signature that it follows: TRL's, verl's, OpenRLHF's, or our (prompts, responses, records). A
# sample is one response, with its prompt and its record of the data.

LARGEST_REWARD = 1e12  # its square, summed over a batch, is still finite in fp32
# The errors of a function that is given strings and takes them for messages.
WANTED_MESSAGES = "string indices must be|string index out of range|'str' object has no attribute 'get'"
SHOWN_RETURN_VALUE = 200  # characters, in a message


class RewardFunction:
    def __init__(self, definition: Definition, columns: Collection[str], first: Sample, chat: Chat) -> None:
        """`columns` are the data's column names, and `first` is a sample that shows whether it has a ground truth."""
        self.code = definition.code
        self.name = definition.name
        self.label = definition.label
        self.function = definition.callable
        self.chat = chat
        self.signature = Signature(self.function)
        self.signature.check(self.label, columns)
        self.form = self.signature.form(columns)
        self.wants_messages = False
        if truth_of(first.conversation.record) is None:
            self.check_without_truth()

    def check_without_truth(self) -> None:
        """For data without a ground truth: refuses a function that needs one, and warns of OpenRLHF's empty labels."""
        if {"ground_truth", "ground_truths"}.intersection(self.signature.names) and self.form != Form.TRL:
            raise UserError(f"{self.label} needs a ground truth. Name its column with --columns ground_truth=NAME.")
        if self.form == Form.OPENRLHF:
            say(f"{self.label} gets empty labels. If it needs some, name their column with --columns labels=NAME.")

    @contextlib.contextmanager
    def running(self, samples: Sequence[Sample]) -> Iterator[None]:
        """Wraps the user's code, and reports a failure with its line and sample."""

        def remark(error: BaseException) -> str:
            return f"\nMend it, then run again. It was given {culprit_of(error, samples)}"

        with self.code.blamed(self.label, remark), self.code.running():
            yield

    def call(self, *positional: Any, **offered: Any) -> Any:
        """Calls the function with those of the `offered` keywords that it accepts, and waits for an async one."""
        given = self.function(*positional, **self.signature.taken(offered))
        if inspect.iscoroutine(given):
            return in_background(given).result()
        return given

    def call_as_trl(self, samples: Sequence[Sample], progress: object, log: RewardLog) -> Any:
        """Calls a TRL reward with strings, or with messages if the data has them or strings make it fail."""
        first = samples[0]
        as_messages = self.wants_messages or bool(first.turns) or has_message_prompts(first.conversation.record)
        arguments = trl_arguments(samples, progress, log, as_messages=as_messages)
        # Beyond TRL's keywords, a function may ask for the responses without their thoughts.
        if FINAL_ANSWERS in self.signature.names:
            arguments[FINAL_ANSWERS] = [sample.answer for sample in samples]
        try:
            return self.call(**arguments)
        except (TypeError, IndexError, AttributeError) as error:
            if as_messages or not re.search(WANTED_MESSAGES, str(error)):
                raise
        self.wants_messages = True
        return self.call_as_trl(samples, progress, log)

    def call_as_verl(self, sample: Sample) -> Any:
        arguments = verl_arguments(sample)
        # verl's functions call the response by one of several names.
        name = next(name for name in VERL_RESPONSE_NAMES if name in self.signature.names)
        arguments[name] = arguments.pop("solution_str")
        return self.call(**arguments)

    def call_as_verl_batch(self, samples: Sequence[Sample]) -> Any:
        rows = [verl_arguments(sample) for sample in samples]
        arguments = {}
        for name in rows[0]:
            arguments[f"{name}s"] = [row[name] for row in rows]
        return self.call(**arguments)

    def call_as_openrlhf(self, samples: Sequence[Sample]) -> Any:
        given = self.call(**openrlhf_arguments(samples, self.chat))
        if isinstance(given, dict):
            return given.get("rewards", given)
        return given

    def call_in_its_form(self, samples: Sequence[Sample], progress: object, log: RewardLog) -> Any:
        if self.form == Form.TRL:
            return self.call_as_trl(samples, progress, log)
        if self.form == Form.VERL:
            return [self.call_as_verl(sample) for sample in samples]
        if self.form == Form.VERL_BATCH:
            return self.call_as_verl_batch(samples)
        if self.form == Form.OPENRLHF:
            return self.call_as_openrlhf(samples)
        prompts = [plain_prompt(sample.conversation) for sample in samples]
        records = [sample.conversation.record for sample in samples]
        return self.call(prompts, [sample.text for sample in samples], records)

    def __call__(self, samples: Sequence[Sample], progress: object, log: RewardLog) -> list[float]:
        """Returns a reward for each sample, or NaN where a function in TRL's form says that it doesn't apply.

        Such a function gets `progress` as `trainer_state`.
        """
        # The function may change what it is given.
        copies = [sample._replace(conversation=copy.deepcopy(sample.conversation)) for sample in samples]
        with self.running(copies):
            given = self.call_in_its_form(copies, copy.copy(progress), log)
        if hasattr(given, "tolist"):
            given = given.tolist()
        if not isinstance(given, list | tuple) or len(given) != len(samples):
            raise UserError(
                f"{self.definition()} must give one number for each of {len(samples)} responses, but gave "
                f"{str(given)[:SHOWN_RETURN_VALUE]}. The first is to {samples[0]}"
            )
        return [self.as_reward(score, sample) for score, sample in zip(given, samples, strict=True)]

    def as_reward(self, score: Any, sample: Sample) -> float:
        if score is None and self.form == Form.TRL:
            return math.nan
        if isinstance(score, dict) and self.form in (Form.VERL, Form.VERL_BATCH):
            score = score.get("score", score)
        return finite_reward(score, self.definition(), sample)

    def definition(self) -> str:
        """Returns the function's label for a message, with the line of its definition where that is known."""
        if inspect.isfunction(self.function):
            return f"{self.label} (line {self.function.__code__.co_firstlineno})"
        return self.label


def finite_reward(score: Any, giver: str, sample: Sample) -> float:
    """Returns the score as a float, or refuses it. `giver` names the function in the message."""
    is_one_entry = isinstance(score, Tensor) and score.numel() == 1
    is_number = is_one_entry or isinstance(score, int | float | np.number | np.bool_)
    if not (is_number and abs(score) <= LARGEST_REWARD):
        raise UserError(
            f"{giver} must give finite numbers, of at most {LARGEST_REWARD:.0e} in size. "
            f"Mend it, then run again: the reward is {score!r} for {sample}"
        )
    return float(score)


def culprit_of(error: BaseException, samples: Sequence[Sample]) -> Sample:
    """The sample whose text or record the innermost frame of the user's code holds, or else the first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename != __file__]
    for frame in reversed(frames):
        for value in frame.f_locals.values():
            for sample in samples:
                if value is sample.text or value is sample.conversation.record:
                    return sample
    return samples[0]


# ---- src/rollout/rewards.py ------------------------------------------------------------------------------------------
# All of a run's rewards, and their weighted sum.
#
# Items are the data's prompts, and a sample is a response to a prompt. The rewards are the user's functions, a separate
# --reward-model, a --reward-adapter on the policy's base, and the environment's `get_reward`.


@dataclass(frozen=True)
class RewardOptions:
    """rewards"""

    reward_function: tuple[str, ...] = flag(
        (),
        "NAME(prompts, responses, records), or in TRL's, verl's or OpenRLHF's form. FILE may be a module",
        metavar="FILE:NAME",
    )
    reward_model: str | None = flag(None, "a sequence classifier, or a PEFT adapter of one")
    reward_label: str | None = flag(
        None, "name or index of the label whose logit is the reward", needs="reward_model value_model"
    )
    reward_adapter: str | None = flag(None, "a LoRA with a `score` head, which shares the policy's base")
    reward_weights: tuple[float, ...] = flag(
        (),
        "for the functions in their order, then the model, the adapter and the environment",
        type=bounded(float, -math.inf),
    )


Watching = Callable[[str], contextlib.AbstractContextManager[object]]  # a watchdog for the named piece of user code
TRIAL_RESPONSE = "A trial response."
NO_REWARD = "--reward-adapter, --reward-model or --reward-function, or an --environment with get_reward."


class RewardFiles(NamedTuple):
    model: Classifier | None
    adapter: Adapter | None

    @staticmethod
    def read(options: RewardOptions, model: ModelOptions) -> "RewardFiles":
        return RewardFiles(
            Classifier(options.reward_model, "--reward-model", model) if options.reward_model else None,
            read_adapter(options.reward_adapter, "--reward-adapter", model) if options.reward_adapter else None,
        )


class Scored(NamedTuple):
    each: np.ndarray  # [samples, rewards]
    totals: np.ndarray  # each sample's weighted sum, or NaN if no reward applies to the sample
    log: RewardLog


def trial_sample(item: Item, chat: Chat) -> Sample:
    """Returns a made-up response to the item's prompt, on which reward functions can be tried before training."""
    assert item.conversation
    ids = np.array(chat.encode_one(TRIAL_RESPONSE), np.int32)
    return Sample(item.conversation, item.example.prompt, ids, text=TRIAL_RESPONSE, answer=TRIAL_RESPONSE)


def load_functions(options: Options, columns: Collection[str], trial: Sample, chat: Chat) -> list[RewardFunction]:
    functions = []
    for specification in options[RewardOptions].reward_function:
        definition = Definition.find("--reward-function", specification, options)
        functions.append(RewardFunction(definition, columns, trial, chat))
    return functions


class Rewards:
    """A run's reward functions and models.

    The constructor does the checks that need no model in memory. `load` then loads the models.
    """

    def __init__(
        self,
        options: Options,
        files: RewardFiles,
        base: Source,
        chat: Chat,
        items: Sequence[Item],
        columns: Collection[str],
        group: int = 1,
    ) -> None:
        """`columns` are the data's column names.

        `group` is the number of responses to a prompt. A reward function always gets whole groups.
        """
        reward_options = options[RewardOptions]
        self.group = group
        self.watching: Watching = contextlib.nullcontext
        self.model = files.model
        self.label = 0  # which of the model's logits is the reward
        self.head: Tensor | None = None  # of the adapter
        self.adapters: list[SideAdapter] = []  # to be put on the policy's base
        # These two dicts have the keys "model" and "adapter". An input tokenizes a sample for the scorer of its key.
        self.inputs: dict[str, RewardInput] = {}
        self.scorers: dict[str, Callable[[MemoryPlan, list[Tokens]], list[float]]] = {}

        trial = trial_sample(items[0], chat)
        self.toolbox = Toolbox.of(options)
        if self.toolbox and self.toolbox.environment:
            # To a function in TRL's form, the samples' environments are passed like one more column.
            columns = {*columns, "environments"}
        self.functions = load_functions(options, columns, trial, chat)
        if files.model:
            self.take_model(files.model, reward_options.reward_label, items, options.data.date)
        if files.adapter:
            self.take_adapter(files.adapter, base, items, options.data.date)

        names = [*(function.name for function in self.functions), *self.inputs]
        if self.toolbox and self.toolbox.reward_name:
            names.append(self.toolbox.reward_name)
        # A name that occurs more than once gets its position as a suffix.
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names, 1)]
        self.weights = np.array(reward_options.reward_weights or [1.0] * len(names))
        if len(self.weights) != len(names):
            raise UserError(f"--reward-weights has {len(self.weights)} numbers, for {len(names)} rewards.")

    def take_model(self, model: Classifier, label: str | None, items: Sequence[Item], date: str | None) -> None:
        """Checks --reward-model, and prepares the model's label and input, without loading the model."""
        if not model.has_head:
            raise UserError(f"{model.name}: its files hold no classifier head. Pass a trained reward model.")
        self.label = model.label_index(label)
        self.inputs["model"] = RewardInput(model.tokenizer(), model.config, model.adapter, items, date)

    def take_adapter(self, adapter: Adapter, base: Source, items: Sequence[Item], date: str | None) -> None:
        """Checks --reward-adapter, and prepares the adapter's head, its input, and its LoRA for the policy's base."""
        lora, self.head = adapter.without_head()
        if self.head is None:
            raise UserError(f"{adapter.source}: its file holds no `score` head. Train one with train_reward.py.")
        # The policy's tokenizer won't do, since --chat-template may have replaced its template.
        tokenizer = tokenizer_source(base, adapter.source).tokenizer()
        self.inputs["adapter"] = RewardInput(tokenizer, base.config, adapter, items, date)
        self.adapters.append(SideAdapter("reward", lora, trains=False))

    def show_trial(self, trial: Sample) -> None:
        """Prints what each reward function gives for a made-up response."""
        progress = types.SimpleNamespace(global_step=0, max_steps=1)
        count = max(self.group, 2)  # some functions compare responses with each other
        for function in self.functions:
            scores = function([trial] * count, progress, RewardLog(count))
            say(f"{function.label} works: it gives a trial response {scores[0]}. That response is made up.")
        if not self.names:
            say(f"The run would be refused without a reward: {NO_REWARD}")

    def load(self, policy: Network, watching: Watching) -> None:
        """Loads --reward-model, and gives --reward-adapter its head. The `policy` must already hold `self.adapters`."""
        self.watching = watching
        if self.model:
            self.load_model(self.model, policy.device)
        if self.adapters:
            role = Role(
                policy, adapters=("reward",), head=make_head(policy, self.head, "--reward-adapter", train=False)
            )
            self.scorers["adapter"] = functools.partial(last_token_scores, role)

    def load_model(self, classifier: Classifier, device: torch.device) -> None:
        """Loads --reward-model, quantized as in its training, and sets `self.scorers["model"]`."""
        quantize_as_trained = reward_notes(classifier.adapter).get("quantize", "none")
        adapters, head_weight = classifier.load(device, quantize_as_trained)  # `head_weight` is [labels, width]
        active_adapters = adapters.use_frozen("reward", classifier.adapter)
        if head_weight is None:  # an encoder, or a model with a custom head, scores through the model's own forward
            self.scorers["model"] = functools.partial(padded_scores, adapters.model, self.label)
            return
        network = fastest_network(adapters, classifier.options, probe_tokens(self.inputs["model"].chat.tokenizer))
        head = make_head(network, head_weight[self.label, None], classifier.name, train=False)
        role = Role(network, active_adapters, head)
        self.scorers["model"] = functools.partial(last_token_scores, role)

    def fingerprint(self) -> str:
        """Hashes the source code of the reward functions, the tools and the environment."""
        code = [function.code for function in self.functions]
        if self.toolbox:
            code += [definition.code for definition in self.toolbox.definitions]
        return hash_arrays(np.frombuffer(each.source(), np.uint8) for each in code)

    def model_scores(self, samples: Sequence[Sample], memory: MemoryPlan) -> list[list[float]]:
        """Returns the samples' scores: a list for --reward-model and a list for --reward-adapter, each if given."""
        scores_by_reward = []
        for name, reward_input in self.inputs.items():
            sequences = [reward_input.encode(sample.before_answer, sample.answer) for sample in samples]
            scores = memory.retrying(functools.partial(self.scorers[name], memory, sequences))
            for sample, score in zip(samples, scores, strict=True):
                if not math.isfinite(score):
                    raise UserError(f"--reward-{name} may need a wider --dtype: the reward is {score} for {sample}")
            scores_by_reward.append(scores)
        return scores_by_reward

    def environment_scores(self, samples: Sequence[Sample]) -> list[float]:
        scores = []
        for sample in samples:
            assert sample.instance
            description = f"get_reward of {sample.instance.definition.label}"
            with self.watching(description):
                score = in_background(sample.instance.call("get_reward")).result()
            scores.append(math.nan if score is None else finite_reward(score, description, sample))
        return scores

    def score(self, samples: Sequence[Sample], memory: MemoryPlan, progress: types.SimpleNamespace) -> Scored:
        """Scores the samples with every reward. A function in TRL's form gets `progress` as its `trainer_state`."""
        log = RewardLog(len(samples))
        if not samples or not self.names:
            return Scored(np.zeros((len(samples), len(self.names))), np.full(len(samples), np.nan), log)
        scores_by_reward = []
        for function in self.functions:
            with self.watching(function.label):
                scores_by_reward.append(function(samples, progress, log))
        scores_by_reward += self.model_scores(samples, memory)
        if self.toolbox and self.toolbox.reward_name:
            scores_by_reward.append(self.environment_scores(samples))
        each = np.array(scores_by_reward, float).T
        totals = np.nansum(each * self.weights, 1)
        totals[np.isnan(each).all(1)] = np.nan
        return Scored(each, totals, log)


# ---- src/recipe/critics.py -------------------------------------------------------------------------------------------
# The policy, reference and value of a recipe such as PPO: how they are loaded, and how the value is saved.
#
# Each of the three is a role: a network, the names of its active adapters, and perhaps a head. A side adapter is a
# further LoRA on the policy's base.

VALUE_HEAD_FILE = "value_head.safetensors"


@dataclass(frozen=True)
class ValueOptions:
    """value"""

    value_model: str | None = flag(None, "a model or adapter with the policy's tokenizer, or an earlier run's value/")
    value_adapter: str | None = flag(None, "a LoRA on the policy's base, or an earlier run's value/")
    ref_adapter: str | None = flag(None, "a LoRA that makes the reference; by default that is the policy at step 0")


class Roles(NamedTuple):
    policy: Role
    reference: Role
    value: Role
    value_base: Source  # the model that the value's adapter belongs to

    @property
    def value_shares_policy(self) -> bool:
        """Whether the value is only a head on the policy, so that one pass gives logits and values."""
        return self.value.network is self.policy.network and self.value.adapters == self.policy.adapters

    def trained_modules(self) -> dict[str, torch.nn.Module]:
        assert self.value.head
        modules = {"policy": self.policy.network.model, "value_head": self.value.head}
        if self.value.network is not self.policy.network:
            modules["value"] = self.value.network.model
        return modules

    def save_value(self, job: Job) -> None:
        folder = job.folder
        if folder:
            on_main(lambda: write_atomically(folder.path / "value", functools.partial(self.write_value, job)))

    def write_value(self, job: Job, folder: Path) -> None:
        """Writes the value's adapter and head. If the value shares the policy, writes only the head."""
        assert self.value.head
        folder.mkdir()
        if self.value_shares_policy:
            safetensors.torch.save_file({"weight": self.value.head.weight.detach().cpu()}, folder / VALUE_HEAD_FILE)
        else:
            export_adapter(self.value, self.value_base, job.options.training.seed).save(folder)


class RoleFiles:
    """The files of the value and the reference, read and checked before any model loads."""

    def __init__(self, options: Options) -> None:
        own = options[ValueOptions]
        if own.value_model and own.value_adapter:
            raise UserError("--value-model and --value-adapter exclude each other.")
        name = own.value_model or own.value_adapter
        self.flag = "--value-model" if own.value_model else "--value-adapter"
        self.reward_label = options[RewardOptions].reward_label
        self.model: Classifier | None = None
        self.adapter: Adapter | None = None
        self.head: Tensor | None = None
        self.reference: Adapter | None = None
        if name and Path(name, VALUE_HEAD_FILE).exists():
            with blame(f"{self.flag} {name}"):
                self.head = safetensors.torch.load_file(Path(name, VALUE_HEAD_FILE))["weight"]
        elif own.value_model:
            self.model = Classifier(own.value_model, self.flag, options.model)
        elif own.value_adapter:
            self.adapter, self.head = read_adapter(own.value_adapter, self.flag, options.model).without_head()
        if own.ref_adapter:
            self.reference = read_adapter(own.ref_adapter, "--ref-adapter", options.model)

    def added_to(self, job: Job) -> Job:
        """Returns a job that holds these files, as `job[RoleFiles]`.

        The job also gets the hashes of --value-model and --ref-adapter, which a resumed run must match.
        """
        if self.model:
            job = job.using(self.model.sources, {f"{WEIGHTS_OF} --value-model": self.model.base.fingerprint()})
        if self.reference:
            job = job.using([self.reference.source], {"the reference adapter": self.reference.fingerprint()})
        return job.holding(self)

    def check(self, job: Job) -> None:
        """Refuses a --value-model whose context, tokens or labels don't fit the job."""
        if not self.model:
            return
        longest_prompt = (job.items + job.held_out).fact("prompt_tokens").max()
        longest = longest_prompt + job.options[SamplingOptions].max_new_tokens
        if context_length(self.model.config) < min(longest, context_length(job.start.base.config)):
            raise UserError(f"{self.model.name} has too short a context. Lower --max-prompt-length.")
        value_vocab = self.model.tokenizer().get_vocab()
        if any(value_vocab.get(token) != index for token, index in job.chat.tokenizer.get_vocab().items()):
            raise UserError(f"{self.model.name} has other tokens than the policy, whose tokens it must value.")
        self.label(self.model)  # refuses a --reward-label that the model lacks

    def label(self, model: Classifier) -> int:
        """Returns the index of the label whose logit the value starts from."""
        has_several = model.has_head and model.labels > 1
        return model.label_index(self.reward_label) if has_several else 0

    def load(self, job: Job, rewards: Rewards) -> Roles:
        """Loads the policy, the reference and the value. They share a network, except for a --value-model."""
        side_adapters = []
        if self.reference:
            side_adapters.append(SideAdapter("reference", self.reference, trains=False))
        if self.adapter:
            side_adapters.append(SideAdapter("critic", self.adapter, trains=True))
        policy, reference = job.load_policy(side_adapters + rewards.adapters)
        network = policy.network
        if self.reference:
            reference = Role(network, adapters=("reference",))

        if self.model:
            return Roles(policy, reference, self.load_model(self.model, job, network.device), self.model.base)
        adapters = ("critic",) if self.adapter else policy.adapters
        value = Role(network, adapters, make_head(network, self.head, self.flag, train=True))
        return Roles(policy, reference, value, job.start.base)

    def load_model(self, source: Classifier, job: Job, device: torch.device) -> Role:
        """Loads --value-model as a role with a trainable LoRA and head."""
        adapters, weight = source.load(device, job.options.model.quantize)  # `weight` is a linear head's, or None
        if source.has_head and weight is None:
            raise UserError(f"{source.name} can't value single tokens. Pass a decoder with a linear `score` head.")
        torch.manual_seed(job.options.training.seed)
        if source.adapter:
            adapters.load("critic", source.adapter, train=True)
        else:
            adapters.add("critic", new_lora_config(adapters.model, job.options.model), train=True)
        adapters.use(("critic",))
        network = fastest_network(adapters, job.options.model, probe_tokens(job.chat.tokenizer))
        if weight is not None:
            weight = weight[self.label(source), None]  # [1, width]
        return Role(network, ("critic",), make_head(network, weight, source.name, train=True))


# ---- src/rollout/turns.py --------------------------------------------------------------------------------------------
# A chat template in an episode of several turns: reading the policy's calls, and writing what lies between turns.
#
# A chat template turns messages into text. A response template does the reverse, for the policy's turn.
#
# Both are tried on a made-up exchange: ASKING is a user's turn, CALLING is an assistant's turn that makes
# TRIAL_CALL to TRIAL_TOOL, and RESULT is that tool's reply.

ResponseTemplate = dict[str, Any]  # as transformers' `parse_response` takes it
LAST_WORDS = "trial_value"  # marks the end of a stand-in for the policy's turn, in the rendered text
TRIAL_CONVERSATION = Conversation(number=1, prompt=[ASKING], answers=[], tools=[TRIAL_TOOL], record={})
JSON_IN_TAGS: ResponseTemplate = {
    "defaults": {"role": "assistant"},
    "start_anchor_pattern": r"\A(?s:.*?)(?=(?:<think>\s*)?\Z)",  # of the prompt, only an opened thought counts
    "fields": {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close_pattern": r"</tool_call>\s*",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


class MalformedCall(Exception):
    """The policy has begun a tool call that can't be read."""


def response_templates(chat: Chat) -> Iterator[ResponseTemplate]:
    """Yields the response templates that may be able to parse this chat's tool calls, the likeliest first."""
    tokenizer = chat.tokenizer
    if getattr(tokenizer, "response_template", None):
        yield tokenizer.response_template
    chat_template = tokenizer.get_chat_template(tools=[TRIAL_TOOL])
    is_extended = CALLS_IN_CONTENT in chat_template  # we have added tool calls to a chat template that had none
    if not is_extended:  # TRL can't know an extended chat template, and takes seconds to import
        from trl.chat_template_utils import add_response_schema

        twin = copy.copy(tokenizer)  # `add_response_schema` changes the tokenizer that it gets
        twin.chat_template = without_template_options(chat_template)  # TRL knows a chat template by its exact text
        with contextlib.suppress(ValueError):  # raised for a chat template that TRL doesn't know
            yield add_response_schema(twin).response_template
    yield JSON_IN_TAGS


def is_well_formed(call: object) -> bool:
    """Whether a parsed call has a name, and its arguments, if any, are a dict."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("arguments", {}), dict)


def call_id(place: int) -> str:
    return f"call{place:05}"  # some chat templates insist on nine characters


class TurnFormat:
    def __init__(self, chat: Chat, stop_ids: Collection[int], *, has_tools: bool) -> None:
        """Refuses a chat template with which an episode could not go on."""
        self.chat = chat
        endings = [chat.tokenizer.decode([index]) for index in stop_ids]
        self.ending = re.compile("|".join(map(re.escape, filter(None, endings))))  # matches any stop token
        tags = [token.content for token in chat.added.values() if CONTENT_TAGS.search(token.content)]
        self.content_tag = re.compile("|".join(map(re.escape, tags)) or MATCHES_NOTHING)
        self.response_template: ResponseTemplate | None = None
        try:
            self.between(TRIAL_CONVERSATION, [ASKING])
            if has_tools:
                self.between(TRIAL_CONVERSATION, [RESULT])
                self.find_response_template()
        except Unusable as error:
            raise UserError(f"episodes of several turns need another --chat-template: {error}.") from error

    def find_response_template(self) -> None:
        """Sets `response_template` to the first candidate that can parse a tool call written by the chat template."""
        prompt = self.chat.render(TRIAL_CONVERSATION)
        whole = self.chat.answer_text(TRIAL_CONVERSATION, prompt, CALLING)
        ending = self.ending.search(whole)
        turn = whole[: ending.end()] if ending else whole
        for candidate in response_templates(self.chat):
            self.response_template = candidate
            with contextlib.suppress(MalformedCall):
                calls = self.parse_text(prompt, turn, [TRIAL_TOOL]).get("tool_calls", [])
                if [call["function"] for call in calls] == [TRIAL_CALL["function"]]:
                    return
        raise Unusable("neither transformers nor TRL can read this one's tool calls, and they are no <tool_call> JSON")

    def parse(self, context: Tokens, turn: Tokens, tools: list[Any] | None) -> Message:
        """Returns the policy's `turn` as a message. `context` is all the tokens before it. Raises MalformedCall."""
        if not self.response_template:
            return self.as_text(context, turn)
        before, text = (self.chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (context, turn))
        return self.parse_text(before, text, tools)

    def as_text(self, context: Tokens, turn: Tokens) -> Message:
        """Returns the policy's `turn` as a message of plain text, without looking for tool calls."""
        return message("assistant", self.ending.sub("", self.chat.decode_after(context, turn)))

    def parse_text(self, before: str, text: str, tools: list[Any] | None) -> Message:
        """Parses a turn's text into a message, in which each call has arguments and an id. Raises MalformedCall."""
        if self.response_template is JSON_IN_TAGS:  # unlike a model's response template, it knows no stop token
            text = self.ending.sub("", text)
        try:
            turn = self.chat.tokenizer.parse_response(text, self.response_template, prefix=before, tools=tools)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise MalformedCall(first_line(error)) from error
        turn["content"] = self.ending.sub("", turn.get("content") or "")
        for place, call in enumerate(turn.get("tool_calls", []), 1):
            if not is_well_formed(call):
                raise MalformedCall("a call needs a name, and its arguments as an object")
            call["function"].setdefault("arguments", {})
            call.setdefault("id", call_id(place))
        return turn

    def between(self, conversation: Conversation, replies: Sequence[Message]) -> Tokens:
        """Returns the tokens between the policy's stop token and the policy's next turn, which include the `replies`.

        A chat template may rewrite earlier turns, so the replies are rendered after a stand-in for the policy's turn.
        The rendered text is then cut after the stand-in's stop token, which is found by way of LAST_WORDS.
        """
        stand_in = self.stand_in_before(replies)
        replies = [reply | {"content": self.as_plain_text(reply["content"])} for reply in replies]
        whole = self.chat.render(conversation._replace(prompt=[ASKING, stand_in, *replies]))

        _, _, rest = whole.partition(LAST_WORDS)
        # Some chat templates close an earlier turn with a token other than the model's stop token. So a control token
        # right after the stand-in's text also counts as the turn's ending.
        is_text_turn = bool(stand_in["content"])
        ending = self.chat.control_pattern.match(rest) if is_text_turn else None
        ending = ending or self.ending.search(rest)
        if not ending:
            raise Unusable("this one ends no turn of the assistant with a stop token")
        # The stop token is tokenized too and then dropped, since at the start of a text some tokenizers add a space.
        return np.array(self.chat.encode_one(rest[ending.start() :])[1:], np.int32)

    def stand_in_before(self, replies: Sequence[Message]) -> Message:
        """Returns a made-up assistant's turn that contains LAST_WORDS, and that the `replies` can follow.

        Before tools' replies, the turn has no text but a call for each reply. LAST_WORDS is the first call's argument.
        """
        if replies[0]["role"] != "tool":
            return message("assistant", LAST_WORDS)
        calls: list[Message] = []
        for reply in replies:
            function = {"name": self.chat.escape(reply["name"]), "arguments": {"key": "?"}}
            calls.append({"type": "function", "id": reply["tool_call_id"], "function": function})
        calls[0]["function"]["arguments"] = {"key": LAST_WORDS}
        return message("assistant", "") | {"tool_calls": calls}

    def as_plain_text(self, text: str) -> str:
        """Escapes the tags that only the model may write, such as <tool_call>. `render` escapes control tokens."""
        text = text.encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
        return escape_matches(self.content_tag, text)


# ---- src/rollout/dialogues.py ----------------------------------------------------------------------------------------
# An episode of several turns, in messages. Tools answer the policy's calls, and an environment its other turns.
#
# An `Instance` is an object of the user's --environment class. The toolbox holds instances and --tools functions.

UNKNOWN_TOOL = "unknown"  # the name in the result of a call that can't be read


class Failure(enum.StrEnum):
    """The ways in which a tool call can fail. Each value is a metric's name."""

    ERROR = "tool_errors"
    MALFORMED = "malformed_calls"
    UNKNOWN = "unknown_tools"
    TIMEOUT = "tool_timeouts"


class Dialogues:
    """What a run's episodes share."""

    def __init__(self, toolbox: Toolbox, chat: Chat, data: DataOptions, stop_ids: Collection[int]) -> None:
        self.toolbox = toolbox
        self.format = TurnFormat(chat, stop_ids, has_tools=bool(toolbox.schemas))
        self.encoder = Encoder(data, chat, DataKind.TASKS)
        self.failed_tools: set[str] = set()
        self.watching: Watching = contextlib.nullcontext  # a run sets its watchdog for user code that hangs

    def begin(self, item: Item) -> "Dialogue":
        """Starts an episode on one of the data's prompts, and resets the environment, if any.

        As in TRL, what `reset` returns is added to the prompt's last message.
        """
        conversation, prompt = item.conversation, item.example.prompt
        assert conversation
        if self.format.chat.is_plain(conversation.prompt):
            raise UserError(f"record {conversation.number} is rendered text. Several turns need a prompt in messages.")
        instance = self.toolbox.lend()
        if not instance:
            return Dialogue(self, conversation, prompt, instance=None)

        record = copy.deepcopy({"prompt": conversation.prompt} | conversation.record)
        observation = checked_text(in_background(instance.call("reset", **record)).result(), "reset", instance)
        if observation:
            *earlier, last = conversation.prompt
            conversation = conversation._replace(prompt=[*earlier, last | {"content": last["content"] + observation}])
            try:
                prompt = self.encoder.prompt_ids(conversation)
            except Unusable as error:
                raise UserError(f"with what reset returns, record {conversation.number} has {error}.") from error
        return Dialogue(self, conversation, prompt, instance)

    def trial_sample(self, item: Item) -> Sample:
        """Prints how an episode begins, and returns a sample of that episode with a made-up response."""
        chat = self.format.chat
        dialogue = self.begin(item)
        tools = f"the tools {', '.join(self.toolbox.names)}" if self.toolbox.names else "no tools"
        say(f"An episode has {tools}, and begins:\n{chat.tokenizer.decode(dialogue.prompt)}")
        sample = trial_sample(item, chat)._replace(conversation=dialogue.conversation, prompt_ids=dialogue.prompt)
        # With `turns` set, a TRL reward gets messages in place of strings, as in real episodes.
        return sample._replace(turns=sample.messages, instance=dialogue.instance)

    def note_error(self, name: str, error: BaseException) -> None:
        """Shows each tool's first error, since a tool that always fails would otherwise go unseen."""
        if name in self.failed_tools:
            return
        self.failed_tools.add(name)
        definition = self.toolbox.functions.get(name) or self.toolbox.environment
        assert definition
        say(
            f"The tool {name} failed with {definition.code.describe(error)}\n"
            "The model sees such errors as results. That is as it should be if it gave wrong arguments."
        )


def checked_text(given: object, method: str, instance: Instance) -> str | None:
    """Returns what an environment's method gave, and refuses anything but text or None."""
    if not isinstance(given, str | None):
        raise UserError(
            f"{method} of {instance.definition.label} must return text or None, not {type(given).__name__}."
        )
    return given


class Dialogue:
    """The policy's counterpart in one episode. Reads the policy's turns, and gives tool results or a user's turn."""

    def __init__(
        self, shared: Dialogues, conversation: Conversation, prompt: Tokens, instance: Instance | None
    ) -> None:
        self.shared = shared
        self.toolbox = shared.toolbox
        self.conversation = conversation
        self.prompt = prompt
        self.instance = instance
        self.messages: list[Message] = []  # after the prompt
        self.read_tokens = 0  # how many of the trajectory's tokens `messages` covers
        # The text just before the latest turn, which may open a thinking block. Empty if the turn was parsed with a
        # response template, since parsing already splits off the thoughts.
        self.text_before_turn = ""
        self.counts: Counter[str] = Counter()

    def respond(self, trajectory: Trajectory) -> Future[Tokens | None]:
        return in_background(self.next_tokens(trajectory))

    def watching(self) -> contextlib.AbstractContextManager[object]:
        return self.shared.watching("A tool or the --environment")

    async def next_tokens(self, trajectory: Trajectory) -> Tokens | None:
        """Returns the tokens of the replies to the policy's latest turn, or None if the episode ends."""
        replies = await self.replies_to(trajectory)
        if not replies or self.is_last_turn:
            return None
        self.messages += replies
        try:
            return self.shared.format.between(self.conversation, replies)
        except Unusable as error:
            raise UserError(f"in an episode of record {self.conversation.number}, {error}.") from error

    @property
    def is_last_turn(self) -> bool:
        return self.counts["turns"] >= self.toolbox.options.max_turns

    def read_turn(self, trajectory: Trajectory) -> MalformedCall | None:
        """Adds the policy's latest turn to the messages.

        A turn with a malformed call is added as plain text, and its MalformedCall is returned. Otherwise returns None.
        """
        self.read_tokens = len(trajectory.ids)
        self.counts["turns"] += 1
        turn = trajectory.last_turn
        context = np.concatenate([trajectory.prompt, trajectory.ids[: -len(turn)]])
        fault = None
        try:
            self.messages.append(self.shared.format.parse(context, turn, self.conversation.tools))
        except MalformedCall as error:
            self.messages.append(self.shared.format.as_text(context, turn))
            fault = error
        is_plain_text = fault or not self.shared.format.response_template
        self.text_before_turn = self.shared.format.chat.last_text(context) if is_plain_text else ""
        return fault

    async def replies_to(self, trajectory: Trajectory) -> list[Message]:
        """Reads the policy's latest turn, and returns the tools' results or the environment's response, if any."""
        fault = self.read_turn(trajectory)
        calls = self.messages[-1].get("tool_calls", [])
        if fault:
            self.counts["tool_calls"] += 1
            result = self.failure(Failure.MALFORMED, f"The tool call can't be read: {fault}")
            return [tool_result(UNKNOWN_TOOL, call_id(place=1), result)]
        if calls:
            return [] if self.is_last_turn else await self.run_calls(calls)
        if self.instance and self.instance.has("respond"):  # also in the last turn, which may be the winning move
            given = await self.instance.call("respond", self.messages[-1]["content"])
            text = checked_text(given, "respond", self.instance)
            return [] if text is None else [message("user", text)]
        return []

    async def run_calls(self, calls: list[Message]) -> list[Message]:
        """Runs a turn's calls concurrently. With an environment, which has a state, the calls run in order."""
        self.counts["tool_calls"] += len(calls)
        if self.instance:
            results = [await self.result_of(call["function"]) for call in calls]
        else:
            results = await asyncio.gather(*(self.result_of(call["function"]) for call in calls))
        return [
            tool_result(call["function"]["name"], call["id"], result)
            for call, result in zip(calls, results, strict=True)
        ]

    async def result_of(self, function: Message) -> str:
        """Runs one tool call, and returns its result as text. An unknown tool, error or timeout gives an error text."""
        name = function["name"]
        if name not in self.toolbox.names:
            return self.failure(Failure.UNKNOWN, f"Tool {name} not found.")
        owner = None if name in self.toolbox.functions else self.instance  # a tool is a function, or a method
        worker = owner.worker if owner else Worker()  # a thread
        tool = owner.tools()[name] if owner else self.toolbox.functions[name].callable
        seconds = self.toolbox.options.tool_timeout
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                return str(await worker.call(tool, **copy.deepcopy(function["arguments"])))
        except (Exception, SystemExit) as error:
            if not limit.expired():
                self.shared.note_error(name, error)
                return self.failure(Failure.ERROR, str(error))
        # The call has timed out. An async tool has been cancelled, but a plain tool still blocks its thread, which
        # can't be stopped. So the instance gets a new thread for its later calls.
        if owner and not inspect.iscoroutinefunction(tool):
            owner.leave_hung_call()
        return self.failure(Failure.TIMEOUT, f"Tool {name} gave no result in {seconds:g} seconds.")

    def failure(self, kind: Failure, text: str) -> str:
        """Counts a failed call, and returns the result that the model sees."""
        self.counts[kind] += 1
        return str({"error": text})  # as in TRL

    def close(self, trajectory: Trajectory) -> None:
        """Makes `messages` match the finished trajectory, which ends in a turn of the policy."""
        has_unread_turn = self.read_tokens < len(trajectory.ids)  # a turn that was cut off has not been read
        if has_unread_turn:
            self.read_turn(trajectory)
        while self.messages[-1]["role"] != "assistant":  # replies that did not fit the token limit are dropped
            self.messages.pop()

    def metrics(self) -> dict[str, float]:
        names = ["turns", "tool_calls", *map(str, Failure)] if self.toolbox.schemas else ["turns"]
        return {name: self.counts[name] for name in names}

    def sample(self, trajectory: Trajectory) -> Sample:
        """Returns the finished episode in the form that rewards take."""
        self.close(trajectory)
        text = self.messages[-1]["content"]
        answer = without_thoughts(self.text_before_turn, text)
        return Sample(self.conversation, self.prompt, trajectory.ids, text, answer, self.messages, self.instance)


def tool_result(name: str, call: str, content: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": call, "content": content}


# ---- src/rollout/episodes.py -----------------------------------------------------------------------------------------
# Sampled and scored responses, and what they say about a policy.
#
# An episode's draws are the uniform random numbers from which its tokens are sampled, one per token. A stream is the
# number that seeds the draws: the step's number, or 0 for the held-out prompts.
#
# An item is one prompt of the data, and a group is the episodes that are sampled for one item. A role, such as the
# policy, is a network with some of its adapters active. A `Rollout` is an episode under way, and a `Sample` is a finished
# episode in the form that reward functions get.

CHECKED_PAIRS = 64
SEARCHED_FOR_PAIRS = 1000  # items
SHOWN_QUESTION = 200  # characters
SHOWN_RESPONSE = 1000
OWN_METRICS = {
    *("step", "seconds", "lr", "episodes", "count", "reward", "highest_reward", "equal_groups", "commonest_share"),
    *("response_length", "eos_share", "cut_off", "entropy", "turns", "tool_calls", *Failure),
    *(
        "kl",
        "kl_coef",
        "update_kl",
        "policy_loss",
        "value_loss",
        "clip_fraction",
        "sampler_gap",
        "grad_norm",
        "updates",
    ),
}


class Episode(NamedTuple):
    sample: Sample
    trajectory: Trajectory
    ended: bool  # False if the episode was cut off
    rewards: list[float]  # one from each reward function or model
    reward: float  # their weighted sum, NaN where none applies
    metrics: Mapping[str, float] = {}  # counts of turns and tool calls, and what reward functions logged for the batch
    extras: Mapping[str, Any] = {}  # what reward functions logged for this episode

    @property
    def response(self) -> Response:
        """All that the policy sampled."""
        return self.trajectory.sampled


def logged_metrics(log: RewardLog) -> dict[str, float]:
    """Averages each metric that reward functions have logged. A name that the kit uses itself gets a prefix."""
    means = {}
    for name, values in log.metrics.items():
        is_taken = name in OWN_METRICS or name.startswith(("eval_", "reward_"))
        means[f"logged_{name}" if is_taken else name] = mean_of_known(filter(math.isfinite, values))
    return means


def known(value: float) -> float | None:
    """Returns the value, or None in place of NaN."""
    return None if math.isnan(value) else value


def turn_text(turn: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return " ".join([turn["content"], *calls]).strip() if calls else turn["content"]


class Rollouts:
    """Samples episodes through an engine, scores them, and reports on them."""

    def __init__(
        self,
        engine: Engine,
        memory: MemoryPlan,
        rewards: Rewards,
        dialogues: Dialogues | None,
        chat: Chat,
        options: Options,
        steps: int,
    ) -> None:
        """Without `dialogues`, an episode has one turn. `steps` is the run's total, for reward functions."""
        self.engine = engine
        self.memory = memory
        self.rewards = rewards
        self.dialogues = dialogues
        self.chat = chat
        self.context = context_length(memory.first.config)  # `first` is the policy's network
        self.sampling = options[SamplingOptions]
        self.seed = options.training.seed
        self.shown = options.output.show_samples
        self.progress = types.SimpleNamespace(global_step=0, max_steps=steps)  # as TRL's functions know it
        self.latest: list[Episode] | None = None  # what `collect` last gave

    def seeded(self, stream: int) -> np.random.Generator:
        """Sets the global seeds, and returns a generator, from --seed, the stream and the process's rank.

        Since the stream is the step's number, a resume needs no saved random state.
        """
        generator = np.random.default_rng([self.seed, stream, process_rank()])
        transformers.set_seed(int(generator.integers(2**32)))  # for a reward function that draws numbers
        return generator

    def draws(self, item_count: int, stream: int) -> list[Tensor]:
        """Returns the draws of each episode of this process's `item_count` items.

        The draws depend on an episode's index in the whole batch, not on the process.
        """
        group = self.rewards.group
        draws = []
        # `own_shard` gives each of n processes every nth prompt of the batch, starting at its rank.
        indices_in_batch = itertools.islice(itertools.count(process_rank(), process_count()), item_count)
        for item in indices_in_batch:
            for episode in range(item * group, (item + 1) * group):
                generator = np.random.default_rng(np.random.SeedSequence([self.seed, stream], spawn_key=[episode]))
                draws.append(torch.from_numpy(generator.random(self.sampling.max_new_tokens, np.float32)))
        return draws

    def rollout(self, prompt: Tokens, draws: Tensor, environment: Environment | None = None) -> Rollout:
        """Starts a rollout, with no more draws than the model's context has room for after the prompt."""
        return Rollout(prompt, draws[: self.context - len(prompt)], environment)

    def plain_rollouts(self, items: Sequence[Item], stream: int) -> list[Rollout]:
        """Returns a group of rollouts for each item, without an environment."""
        prompts = self.in_groups(item.example.prompt for item in items)
        return list(map(self.rollout, prompts, self.draws(len(items), stream)))

    def start_early(self, role: Role, items: Sequence[Item], stream: int) -> None:
        """Starts sampling for a later `collect` of these items in the background, if the engine is able to."""
        self.engine.start_early(role, self.plain_rollouts(items, stream))

    def in_groups(self, parts: Iterable[T]) -> list[T]:
        """Repeats each part once for every response of a group."""
        return [part for part in parts for _ in range(self.rewards.group)]

    def sample_of(self, item: Item, ids: Tokens) -> Sample:
        """Decodes a response to the item's prompt into a Sample, as rewards get it."""
        assert item.conversation
        prompt = item.example.prompt
        has_ended = ids[-1] in self.engine.stop_ids
        text = self.chat.decode_after(prompt, ids[:-1] if has_ended else ids)
        prefill = item.conversation.prefill
        if not prefill:
            text = self.chat.without_answer_gap(item.conversation.prompt, text)
        # A prefill is the data's own start of the response. Without a prefill, the prompt may end in an open <think>.
        prompt_end = "" if prefill else self.chat.last_text(prompt)
        return Sample(item.conversation, prompt, ids, text, without_thoughts(prompt_end, prefill + text))

    def play(self, role: Role, rollouts: list[Rollout]) -> None:
        """Samples the rollouts to their ends, retrying if memory runs out. A non-finite log-probability is fatal."""
        self.memory.retrying(functools.partial(self.engine.play, role, rollouts))
        if not all(rollout.trajectory.sampled.log_probs.isfinite().all() for rollout in rollouts):
            raise SystemExit(
                "error: the model's probabilities are not finite. Try a wider --dtype, with a new --output."
            )

    def scored(self, rollouts: list[Rollout], samples: list[Sample]) -> list[Episode]:
        rewards, totals, log = self.rewards.score(samples, self.memory, self.progress)
        metrics = logged_metrics(log)
        return [
            Episode(
                sample=samples[index],
                trajectory=rollout.trajectory,
                ended=not rollout.is_cut_off,
                rewards=rewards[index].tolist(),
                reward=float(totals[index]),
                metrics=metrics,
                extras=log.extras[index],
            )
            for index, rollout in enumerate(rollouts)
        ]

    def of_one_turn(self, role: Role, items: Sequence[Item], stream: int) -> list[Episode]:
        rollouts = self.plain_rollouts(items, stream)
        self.play(role, rollouts)
        responses = (rollout.trajectory.ids for rollout in rollouts)
        return self.scored(rollouts, list(map(self.sample_of, self.in_groups(items), responses)))

    def of_several_turns(self, role: Role, items: Sequence[Item], stream: int, factory: Dialogues) -> list[Episode]:
        """Samples and scores episodes in which tools or an --environment reply. Each episode gets its own dialogue."""
        with factory.watching("The reset of --environment"):
            dialogues = [factory.begin(item) for item in self.in_groups(items)]
        prompts = [dialogue.prompt for dialogue in dialogues]
        rollouts = list(map(self.rollout, prompts, self.draws(len(items), stream), dialogues))
        self.play(role, rollouts)
        samples = [dialogue.sample(rollout.trajectory) for dialogue, rollout in zip(dialogues, rollouts, strict=True)]
        episodes = []
        for dialogue, episode in zip(dialogues, self.scored(rollouts, samples), strict=True):
            episodes.append(episode._replace(metrics={**episode.metrics, **dialogue.metrics()}))
            factory.toolbox.take_back(dialogue.instance)
        return episodes

    @torch.no_grad()
    def collect(self, role: Role, items: Sequence[Item], stream: int, *, label: str = "") -> list[Episode]:
        """Samples and scores a group of episodes for each item. A group stays in one process, and in order.

        With a `label`, a few episodes are printed, each after the label.
        """
        self.seeded(stream)
        if self.dialogues:
            with contextlib.chdir(Path.cwd()):  # this restores the directory, which the user's code may change
                self.latest = self.of_several_turns(role, items, stream, self.dialogues)
        else:
            self.latest = self.of_one_turn(role, items, stream)
        if label:
            self.show(self.latest, label)
        return self.latest

    def show(self, episodes: Sequence[Episode], label: str) -> None:
        """Prints the first episode of each of the first prompts."""
        first_of_each_group = episodes[:: self.rewards.group]
        for episode in first_of_each_group[: self.shown]:
            sample = episode.sample
            question = sample.conversation.prompt[-1]["content"][-SHOWN_QUESTION:]
            turns = " -> ".join(repr(turn_text(turn)[:SHOWN_RESPONSE]) for turn in sample.messages)
            reward = f", reward {episode.reward:.3f}" if self.rewards.names else ""
            say(f"{label}{reward}: {question!r} -> {turns}")

    @torch.no_grad()
    def per_sampled_token(
        self, role: Role, episodes: Sequence[Episode], compute: Callable[[list[Example]], Tensor]
    ) -> list[Tensor]:
        """Returns, for each episode, the numbers that `compute` gives for the sampled tokens.

        `compute` gives a number for every token after a prompt, including the environment's tokens.
        """
        examples = [episode.trajectory.example for episode in episodes]
        by_episode = self.memory.retrying(lambda: self.memory.per_token(role, examples, compute))
        return [values[episode.trajectory.is_sampled] for values, episode in zip(by_episode, episodes, strict=True)]

    def log_probs(self, role: Role, episodes: Sequence[Episode]) -> list[Tensor]:
        """Returns the log-probabilities of each episode's sampled tokens, from the training pass."""

        def compute(examples: list[Example]) -> Tensor:
            return role.network.score_sampled(examples, self.sampling.scoring_temperature).log_probs

        return self.per_sampled_token(role, episodes, compute)

    def episode_metrics(self, episode: Episode) -> dict[str, float]:
        metrics = {f"reward_{name}": reward for name, reward in zip(self.rewards.names, episode.rewards, strict=True)}
        if self.rewards.names:
            metrics["reward"] = episode.reward
        return metrics | {
            "response_length": episode.trajectory.length,
            "eos_share": float(episode.ended),
            "cut_off": float(not episode.ended),
            "entropy": float(episode.response.entropy.sum()),
            **episode.metrics,
        }

    def summarize(self, episodes: Sequence[Episode], kl: Sequence[Tensor] | None) -> dict[str, float]:
        """Returns the metrics' means over the episodes of all processes.

        `kl` has each episode's KL to the reference, by token. The metric "kl" is the mean of the episodes' sums.
        """
        rows = gather(list(map(self.episode_metrics, episodes)))
        names = dict.fromkeys(name for row in rows for name in row)
        metrics = {name: mean_of_known(row.get(name, math.nan) for row in rows) for name in names}
        metrics["entropy"] /= metrics["response_length"]  # this turns a sum per episode into a mean per token
        if self.rewards.names:
            known_rewards = [row["reward"] for row in rows if not math.isnan(row["reward"])]
            metrics["highest_reward"] = max(known_rewards, default=0.0)
        responses = Counter(gather([episode.response.ids.tobytes() for episode in episodes]))
        metrics["commonest_share"] = max(responses.values()) / responses.total()
        if kl is not None:
            metrics["kl"] = mean_of_known(gather([float(tokens.sum()) for tokens in kl]))
        return metrics

    def described(self, episode: Episode) -> dict[str, Any]:
        """Returns the episode's fields for a log: its response, rewards and messages."""
        sample = episode.sample
        line: dict[str, Any] = {"response": sample.text, "ended": episode.ended}
        if self.rewards.names:
            line["reward"] = known(episode.reward)
            line["rewards"] = dict(zip(self.rewards.names, map(known, episode.rewards), strict=True))
        if episode.extras:
            line["extra"] = episode.extras
        return line | {"messages": [*sample.conversation.prompt_with_prefill(), *sample.messages]}

    def log_line(self, episode: Episode, step: int) -> dict[str, Any]:
        return {"step": step, "prompt": Chat.plain(episode.sample.conversation.prompt), **self.described(episode)}

    @torch.no_grad()
    def rescore(self, items: Sequence[Item], groups: Sequence[Sequence[Tokens | list[int]]]) -> list[float]:
        """The mean reward of each item's group of responses."""
        entries = zip(self.in_groups(items), itertools.chain(*groups), strict=True)
        samples = [self.sample_of(item, np.array(ids, np.int32)) for item, ids in entries]
        return self.by_prompt(self.rewards.score(samples, self.memory, self.progress).totals.tolist())

    def score_answers(self, items: Sequence[Item], answers: Sequence[Tokens]) -> list[float]:
        """Returns the reward of one given answer for each item.

        Each answer is repeated, since reward functions get whole groups.
        """
        return self.rescore(items, [self.in_groups([ids]) for ids in answers])

    def by_prompt(self, rewards: Iterable[float]) -> list[float]:
        """Averages each group's known rewards. A group with no known reward gives NaN."""
        groups = chunked(rewards, self.rewards.group)
        return [math.nan if np.isnan(group).all() else mean_of_known(group) for group in groups]

    @torch.no_grad()
    def check_on_pairs(self, items: Sequence[Item]) -> None:
        """Prints how often each reward model prefers the data's chosen answers.

        A reward model that is used otherwise than it was trained may be no better than chance.
        """
        conversations = (item.conversation for item in items[:SEARCHED_FOR_PAIRS])
        pairs = [each for each in conversations if each and len(each.answers) > 1][:CHECKED_PAIRS]
        no_tokens = np.zeros(0, np.int32)
        samples = []
        for pair in own_shard(pairs):
            for text in (pair.answers[0]["content"], pair.answers[-1]["content"]):  # the best and the worst
                answer = without_thoughts(prompt="", response=text)
                samples.append(Sample(pair, prompt_ids=no_tokens, ids=no_tokens, text=text, answer=answer))
        # The keys of `rewards.inputs` are "model" and "adapter", for --reward-model and --reward-adapter, if given.
        for name, scores in zip(self.rewards.inputs, self.rewards.model_scores(samples, self.memory), strict=True):
            wins = gather([chosen > rejected for chosen, rejected in chunked(scores, 2)])
            if wins:
                say(f"--reward-{name} prefers the chosen answer in {sum(wins)} of {len(wins)} pairs")


# ---- src/recipe/held_out_rewards.py ----------------------------------------------------------------------------------
# The reward on held-out prompts, always with the same random numbers, so that only the policy makes a difference.
#
# The start is the model before training. The start's scores and responses are in `state`, which checkpoints keep. A role
# is a network with some of its adapters active.

HELD_OUT_STREAM = 0  # of random numbers. Training step n uses stream n


class HeldOutRewards:
    """Evaluates a policy on the held-out prompts. With a `reference`, the KL from the reference is measured too."""

    def __init__(
        self, rollouts: Rollouts, items: Sequence[Item], policy: Role, reference: Role | None, state: RecipeState
    ) -> None:
        self.rollouts = rollouts
        self.items = own_shard(items)
        self.policy = policy
        self.reference = reference
        self.state = state

    def sample(self, role: Role, when: str) -> list[Episode]:
        """Plays this process's held-out prompts. `when`, such as "now", goes into the label in the log."""
        return self.rollouts.collect(role, self.items, HELD_OUT_STREAM, label=f"held-out prompt {when}")

    def scores(self, episodes: Sequence[Episode]) -> list[float]:
        """Returns each held-out prompt's mean reward, over all processes."""
        return gather_shards(self.rollouts.by_prompt(episode.reward for episode in episodes))

    def measure_start(self, start: Role) -> list[float]:
        """Returns each held-out prompt's reward at the start. The start's responses are sampled once a run.

        On a resume, reward functions score the saved responses again, since the functions may have been edited. A run
        without reward functions keeps its saved scores. Episodes of several turns are played again, since their
        environments are gone.
        """
        state, rollouts = self.state, self.rollouts
        if rollouts.dialogues:  # episodes of several turns
            state.start_scores = self.scores(self.sample(start, "at the start"))
        elif rollouts.rewards.functions and state.start_responses is not None:  # a resume
            rollouts.seeded(HELD_OUT_STREAM)  # sets the global seeds, for a reward function that draws random numbers
            state.start_scores = gather_shards(rollouts.rescore(self.items, own_shard(state.start_responses)))
        elif rollouts.rewards.functions or state.start_scores is None:  # nothing usable was saved
            episodes = self.sample(start, "at the start")
            responses = (episode.response.ids.tolist() for episode in episodes)
            state.start_scores = self.scores(episodes)
            state.start_responses = gather_shards(list(chunked(responses, rollouts.rewards.group)))
        return state.start_scores

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Returns the episodes' metrics. With a reference, the metrics include the KL and `sampler_gap`.

        `sampler_gap` is how far the sampler's log-probabilities are from the training pass's, in nats a token.
        """
        if not self.reference:
            return self.rollouts.summarize(episodes, kl=None)
        policy_log_probs = self.rollouts.log_probs(self.policy, episodes)
        reference_log_probs = self.rollouts.log_probs(self.reference, episodes)
        kl, gaps = [], []
        for episode, of_policy, of_reference in zip(episodes, policy_log_probs, reference_log_probs, strict=True):
            kl.append(of_policy - of_reference)
            gaps.append(float((of_policy - episode.response.log_probs).abs().sum()))
        metrics = self.rollouts.summarize(episodes, kl)
        return metrics | {"sampler_gap": mean_of_known(gather(gaps)) / metrics["response_length"]}

    def details(self, episodes: Sequence[Episode], scores: list[float], start_scores: list[float]) -> list[Details]:
        """Returns each prompt's figures for evaluation.jsonl: its reward now and at the start, and its episodes.

        A reward that is NaN becomes None, for JSON.
        """
        described = map(self.rollouts.described, episodes)
        groups = gather_shards(list(chunked(described, self.rollouts.rewards.group)))
        return [
            {"reward": known(score), "reward_start": known(start), "episodes": group}
            for score, start, group in zip(scores, start_scores, groups, strict=True)
        ]

    def evaluate(self) -> Evaluation:
        self.rollouts.engine.sync(self.policy)  # vLLM's copy is stale if the policy went back to an earlier step
        episodes = self.sample(self.policy, "now")
        scores = self.scores(episodes)
        start_scores = self.state.start_scores or scores
        gain = Gain.between(start_scores, scores)
        metrics = self.summarize(episodes) | {
            "reward_start": mean_of_known(start_scores),
            "reward_gain": gain.mean,
            "reward_gain_error": gain.error,
            "count": len(scores),
        }
        kl = f"KL {metrics['kl']:.2f}, " if self.reference else ""
        say(
            f"held out: reward {metrics['reward_start']:.3f} -> {metrics['reward']:.3f} (paired standard error "
            f"{gain.error:.3f}), {kl}{metrics['cut_off']:.0%} cut off, of {len(scores)} prompts"
        )
        return Evaluation(metrics, scores, start_scores, self.details(episodes, scores, start_scores))


# ---- src/recipe/probes.py --------------------------------------------------------------------------------------------
# The few examples on which a run measures how far its model moves.
#
# A probe is a function that returns the model's predictions on such examples. Calling a probe before and after an
# update shows the update's size, from which the default learning rate is set. An item is one tokenized example, and a
# role is a network with some of its adapters active.

PROBE_SHARE = 0.125  # of a batch
FEWEST_PROBED = 2
DISTANCE_EXAMPLES = 6
Predict = Callable[[Role, Sequence[Item]], Predictions]


def token_predictions(memory: MemoryPlan, role: Role, items: Sequence[Item]) -> Predictions:
    """Returns the log-probabilities of each answer's tokens. In SFT, only the trained tokens are included."""
    examples, masks = [], []
    for item in items:
        for answer in item.example.answers:
            examples.append(Example(item.example.prompt, (answer,)))
            masks.append(item.loss_mask)  # empty except in SFT

    def log_probs(part: list[Example]) -> Tensor:
        return role.network.score(part).log_probs

    answers = memory.retrying(lambda: memory.per_token(role, examples, log_probs))
    return [tokens[mask] if len(mask) else tokens for tokens, mask in zip(answers, masks, strict=True)]


def drawn_items(job: Job, count: int, seed: int) -> list[Item]:
    """Draws `count` training items at random, and returns this process's shard of them."""
    indices = random.Random(seed).sample(range(len(job.items)), min(count, len(job.items)))
    return [job.items[index] for index in own_shard(indices)]


def distance_items(job: Job) -> list[Item]:
    """Returns this process's shard of the fixed items on which the policy is compared with the reference."""
    return drawn_items(job, min(DISTANCE_EXAMPLES, job.options.training.batch_size), seed=0)


@dataclass(frozen=True)
class Probes:
    job: Job
    policy: Role
    reference: Role
    predict: Predict

    def for_step(self, step: int) -> Probe:
        """Returns a probe on random items, since an update moves the predictions on its own batch far more."""
        count = max(int(PROBE_SHARE * self.job.options.training.batch_size), FEWEST_PROBED)
        return functools.partial(self.predict, self.policy, drawn_items(self.job, count, seed=step))

    @torch.no_grad()
    def distance(self) -> float:
        """Measures how far the policy's predictions are from the reference's, in nats."""
        items = distance_items(self.job)
        return nats_between(self.predict(self.reference, items), self.predict(self.policy, items))


# ---- src/recipe/update.py --------------------------------------------------------------------------------------------
# From advantages to optimizer steps: the update that PPO, GRPO and distillation share, each with its loss.
#
# A step's samples come in mini-batches, and each mini-batch makes one update. A mini-batch is computed in micro-batches
# that fit in memory, and a `Tally` sums their metrics. A role is a network with some of its adapters active, and perhaps
# a value head. The gap is how far the sampler's log-probabilities are from the training pass's.

GAP_NOISE_FACTOR = 10  # times the rounding noise on plain text. A policy's own samples may be far less plain
LEAST_ALLOWED_GAP = 0.1  # nats a token
GAP_OF_A_STEP = 0.5  # nats a token, allowed in addition if the sampler's weights are one step old
IMPORTANCE_CAP = 3.0  # as in TRL


class Targets(NamedTuple):
    """What a loss knows of each sampled token, [tokens]. A recipe fills the fields that its loss reads."""

    sampled_log_probs: Tensor  # as the sampler gave them
    advantages: Tensor | None = None
    old_log_probs: Tensor | None = None  # of the policy before this step. If None, `first_log_probs` stand in
    reference_log_probs: Tensor | None = None
    weights: Tensor | None = None  # each token's weight in the loss
    old_values: Tensor | None = None
    returns: Tensor | None = None

    @staticmethod
    def joined(parts: Sequence["Targets"], device: torch.device) -> "Targets":
        """Concatenates the targets, and moves them to the device in one transfer."""
        names = [name for name in Targets._fields if getattr(parts[0], name) is not None]
        table = torch.stack([torch.cat([getattr(part, name) for part in parts]) for name in names])
        return Targets(**dict(zip(names, table.to(device, non_blocking=True), strict=True)))


@dataclass
class TrainingSample:
    """An episode that an update can learn from."""

    trajectory: Trajectory
    targets: Targets
    teacher_states: Tensor | None = None  # [tokens, the teacher's width]
    first_log_probs: Tensor | None = None  # from the step's first pass over this sample, on the device

    @property
    def length(self) -> int:
        return len(self.targets.sampled_log_probs)


class MicroBatch(NamedTuple):
    samples: list[TrainingSample]
    examples: list[Example]  # with each prompt once
    targets: Targets
    token_weight: float  # 1 / the number of the mini-batch's tokens in all processes

    @property
    def lengths(self) -> list[int]:
        return [sample.length for sample in self.samples]

    @property
    def advantages(self) -> Tensor:
        assert self.targets.advantages is not None
        return self.targets.advantages

    @property
    def teacher_states(self) -> Tensor:
        return torch.cat([sample.teacher_states for sample in self.samples if sample.teacher_states is not None])

    def sampled(self, numbers: Tensor) -> Tensor:
        """Keeps the sampled tokens' rows of `numbers`, which has a row for each token after a prompt."""
        is_sampled = np.concatenate([sample.trajectory.is_sampled for sample in self.samples])
        if is_sampled.all():
            return numbers
        return numbers.index_select(0, to_device([np.flatnonzero(is_sampled)], numbers.device))

    def add_sampler_gap(self, log_probs: Tensor, tally: Tally) -> None:
        """Tallies how far these log-probabilities are from the sampler's, as a mean over the tokens."""
        tally.add("sampler_gap", (log_probs.detach() - self.targets.sampled_log_probs).abs(), self.token_weight)

    def log_ratios(self, log_probs: Tensor) -> Tensor:
        """Returns each token's log-ratio of the policy now to the policy before this step, [tokens]."""
        if self.targets.old_log_probs is not None:
            return log_probs - self.targets.old_log_probs
        # The step's first pass over a sample stands in for the old policy, and is kept for the later passes.
        first = []
        for sample, own in zip(self.samples, log_probs.detach().split(self.lengths), strict=True):
            if sample.first_log_probs is None:
                sample.first_log_probs = own
            first.append(sample.first_log_probs)
        return log_probs - torch.cat(first)


class Critic(NamedTuple):
    """A value model that needs a forward pass apart from the policy's."""

    role: Role
    loss: Callable[[MicroBatch, Tensor, Tally], Tensor]  # given the tokens' values


def policy_loss(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns each token's negated clipped objective, and whether it was clipped.

    This is eq. 7 of Schulman et al., arXiv 1707.06347, with the ratio clipped to [1 - low, 1 + high].
    """
    ratios = log_ratios.exp()
    plain = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


class SamplerTrust(NamedTuple):
    """How far the sampler's log-probabilities may be from those of the training pass."""

    allowed_gap: float  # nats a token
    needs_weights: bool  # whether importance weights correct for the gap

    @staticmethod
    def of(engine: Engine, network: Network, options: SamplingOptions, *, is_behind: bool) -> "SamplerTrust":
        """Works out the allowed gap. With `is_behind`, the sampler has the weights of the step before."""
        rounding_noise = network.yardstick.noise  # nats a token, as measured when the model was loaded
        rounding_gap = LEAST_ALLOWED_GAP + GAP_NOISE_FACTOR * rounding_noise
        allowed = rounding_gap / min(options.scoring_temperature, 1)  # a low temperature magnifies the logits' errors
        if not engine.is_the_policy:  # the engine is a vLLM server
            allowed -= math.log(options.top_p)  # a server's probabilities are those within the nucleus
        if is_behind:
            allowed += GAP_OF_A_STEP
        return SamplerTrust(allowed, needs_weights=not engine.is_the_policy)

    def check(self, gap: float) -> None:
        if gap > self.allowed_gap:
            raise SystemExit(
                f"error: the sampler and the training pass differ by {gap:.2f} nats a token, where this model's "
                f"rounding allows {self.allowed_gap:.2f}, so the run would learn from another policy's samples. "
                "Try a wider --dtype or a higher --temperature."
            )


def with_importance_weights(batch: MicroBatch, log_probs: Tensor) -> MicroBatch:
    """Multiplies each token's advantage by its truncated importance weight, and so scales the token's loss."""
    old_log_probs = log_probs - batch.log_ratios(log_probs)
    weights = (old_log_probs - batch.targets.sampled_log_probs).exp().clamp(max=IMPORTANCE_CAP)
    return batch._replace(targets=batch.targets._replace(advantages=batch.advantages * weights))


# A loss gets the policy's scores. It adds `policy_loss` and any other metrics to the tally.
Loss = Callable[[MicroBatch, Scores, Tally], Tensor]


# An objective is a loss that runs the policy's pass itself. It also adds `sampler_gap` to the tally.
Objective = Callable[[MicroBatch, Tally], Tensor]


@dataclass(frozen=True)
class PolicyGradient:
    """The objective of a loss that needs only the sampled tokens' scores."""

    policy: Role
    temperature: float
    trust: SamplerTrust
    loss: Loss

    def __call__(self, batch: MicroBatch, tally: Tally) -> Tensor:
        scores = self.policy.network.score_sampled(batch.examples, self.temperature)
        scores = Scores(batch.sampled(scores.hidden), batch.sampled(scores.log_probs))
        batch.add_sampler_gap(scores.log_probs, tally)
        if self.trust.needs_weights:
            batch = with_importance_weights(batch, scores.log_probs.detach())
        return self.loss(batch, scores, tally)


@dataclass(frozen=True)
class PolicyUpdate:
    optimizer: Optimizer
    policy: Role
    trust: SamplerTrust
    objective: Objective
    critic: Critic | None = None

    def step(
        self,
        mini_batches: Sequence[list[TrainingSample]],
        probe: Probe,
        signal: float | None = None,
        most_kl: float = math.inf,
    ) -> Metrics:
        """Makes one update for each of this process's mini-batches. Returns the means of the updates' metrics.

        The step ends early once the loss reports an `update_kl` above `most_kl`.

        `probe` and `signal` set the default learning rate. `probe` predicts a few examples, to show an update's size.
        `signal` says how much there is to learn from, and is by default the gradient's norm.
        """
        updates: list[Metrics] = []
        for samples in mini_batches:
            tokens = sum(gather([sample.length for sample in samples]))
            if not tokens:
                return {"policy_loss": 0.0, "grad_norm": 0.0, "updates": 0}
            if not updates and len(mini_batches) > 1:
                # This lets a run that fails between two updates save the state from before the step.
                self.optimizer.allow_rewind()

            metrics = self.optimizer.accumulate(functools.partial(self.backward, samples, 1 / tokens))
            if not updates:  # the policy is still the one that sampled
                self.trust.check(metrics["sampler_gap"])
            elif metrics.get("update_kl", 0.0) > most_kl:
                break
            loss = metrics["policy_loss"] + metrics.get("value_loss", 0.0)
            updates.append(metrics | self.optimizer.update(loss, probe, signal))

        means = {name: sum(each[name] for each in updates) / len(updates) for name in updates[0]}
        return means | {"sampler_gap": updates[0]["sampler_gap"], "updates": len(updates)}

    def backward(self, samples: list[TrainingSample], token_weight: float) -> Tally:
        """Accumulates this process's part of a mini-batch's gradients, and returns its metrics."""
        tally = Tally()
        for batch in self.micro_batches(self.policy, samples, token_weight):
            self.optimizer.backward(self.objective(batch, tally))
        # Each backward pass ends before the adapters switch: checkpointed layers would rerun with the wrong ones.
        if self.critic:
            for batch in self.micro_batches(self.critic.role, samples, token_weight):
                values = batch.sampled(self.critic.role.numbers(batch.examples))  # the value head's outputs
                self.optimizer.backward(self.critic.loss(batch, values, tally))
        return tally

    def micro_batches(self, role: Role, samples: list[TrainingSample], token_weight: float) -> Iterator[MicroBatch]:
        """Activates the role, and yields the samples in micro-batches that fit, with their targets on the device."""
        network = role.activate()
        sequences = [sample.trajectory.example for sample in samples]
        for indices, examples in self.optimizer.memory.sequence_batches(network, sequences):
            chosen = [samples[index] for index in indices]
            targets = Targets.joined([sample.targets for sample in chosen], network.device)
            yield MicroBatch(chosen, examples, targets, token_weight)


# ---- src/rollout/vllm_client.py --------------------------------------------------------------------------------------
# Speaking to a vLLM server over HTTP: its adapters, and completions in token ids.

Json = dict[str, Any]

OPEN_REQUESTS = 256
ANSWER_SECONDS = 120  # for anything but a completion
CLOSING_SECONDS = 5.0  # for unloading, which may come after the server has hung
MOMENT_SECONDS = 0.05  # the longest wait in `finished`, whose caller also has RL environments to poll
PROGRESS_POLL_SECONDS = 2.0
STALL_SECONDS = 300.0  # without a new token, after which the server counts as hung
STALL_SECONDS_WHEN_STOPPING = 5.0
SHOWN_REFUSAL = 300  # characters


class ServerFailure(Exception):
    """The server has died, hangs, or has answered with an error."""


class VllmClient:
    def __init__(self, url: str, key: str | None) -> None:
        self.http = httpx2.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # Each request gets a new connection, and never waits for a free one.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy must not get the prompts
        )
        # A ThreadPool has daemon threads. A ThreadPoolExecutor would hold up the exit until each request is answered.
        self.threads = ThreadPool(OPEN_REQUESTS)

    def close(self) -> None:
        self.threads.terminate()
        self.http.close()

    def request(self, path: str, body: Json | None = None, seconds: float | None = ANSWER_SECONDS) -> httpx2.Response:
        """POSTs the body, or GETs if the body is None. `seconds` is the timeout, and None means no limit."""
        try:
            answer = self.http.request("GET" if body is None else "POST", path, json=body, timeout=seconds)
        except httpx2.TransportError as error:
            raise ServerFailure(f"{path} got no answer ({first_line(error)})") from error
        if not answer.is_success:
            raise ServerFailure(f"{path} got the status {answer.status_code}: {answer.text[:SHOWN_REFUSAL]}")
        return answer

    def base_model(self) -> Json:
        """Returns the server's description of its base model, as opposed to its adapters."""
        return next(model for model in self.request("/v1/models").json()["data"] if not model.get("parent"))

    def load_adapter(self, folder: Path) -> None:
        """Has the server load the adapter in the folder, under the folder's name."""
        self.request("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    def unload_adapter(self, folder: Path) -> None:
        self.request("/v1/unload_lora_adapter", {"lora_name": folder.name}, seconds=CLOSING_SECONDS)

    def generated_tokens(self) -> float:
        """Returns the server's count of generated tokens, or 0 if the server reports no count."""
        try:
            metrics = self.request("/metrics", seconds=PROGRESS_POLL_SECONDS).text
        except ServerFailure:
            return 0.0
        return sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)$", metrics, re.MULTILINE)))


class Completions:
    """Requests that the server works on, each known by a ticket."""

    def __init__(self, client: VllmClient) -> None:
        self.client = client
        self.pending: dict[Any, AsyncResult] = {}
        self.generated = 0.0  # tokens, by the server's count
        self.progress_at: float | None = None  # when the count last rose or the wait began. None outside a wait
        self.counted_at = 0.0  # when the server was last asked for its count

    def submit(self, ticket: Any, body: Json) -> None:
        """Sends a request in the background, without a timeout: `check_progress` notices a server that hangs."""
        self.pending[ticket] = self.client.threads.apply_async(self.client.request, ("/v1/completions", body, None))

    def finished(self, is_stopping: Callable[[], bool]) -> dict[Any, Json]:
        """Waits a moment, and returns the answers that have come.

        `is_stopping` says whether the run has been asked to stop, in which case a stalled server gets less time.
        """
        if self.pending:
            oldest = next(iter(self.pending.values()))
            oldest.wait(MOMENT_SECONDS)
        answers = {ticket: request.get().json() for ticket, request in self.pending.items() if request.ready()}
        self.pending = {ticket: request for ticket, request in self.pending.items() if ticket not in answers}
        if answers or not self.pending:
            self.progress_at = None
        else:
            self.check_progress(STALL_SECONDS_WHEN_STOPPING if is_stopping() else STALL_SECONDS)
        return answers

    def check_progress(self, patience: float) -> None:
        """Raises ServerFailure if the server has made no token for `patience` seconds.

        Only the time without progress is limited, since a long response may take any time.
        """
        now = time.monotonic()
        if self.progress_at is None:
            self.progress_at = self.counted_at = now
        if now - self.counted_at < PROGRESS_POLL_SECONDS:
            return
        self.counted_at = now
        count = self.client.generated_tokens()
        if count > self.generated:
            self.generated = count
            self.progress_at = now
        if now - self.progress_at > patience:
            raise ServerFailure(f"it has made no token for {patience:.0f} seconds")


# ---- src/rollout/vllm_process.py -------------------------------------------------------------------------------------
# A vLLM server that this run starts, and that never outlives it.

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


# ---- src/rollout/vllm_server.py --------------------------------------------------------------------------------------
# A vLLM server that holds some of our adapters. Only one of our processes speaks to the server.

START_SECONDS = 1800  # a large model's weights and kernels take minutes
START_POLL_SECONDS = 0.2


class VllmServer:
    """A server and the adapters that we have loaded. `process` is None if somebody else has started the server."""

    def __init__(self, client: VllmClient, process: ServerProcess | None, adapters_folder: Path) -> None:
        self.client = client
        self.process = process
        self.adapters_folder = adapters_folder
        self.loaded: list[Path] = []
        self.base_name = ""
        self.starts = 0

    def connect(self, longest: int) -> None:
        """Starts or reaches the server, reads the model's name, and checks that `longest` tokens fit."""
        try:
            self.start()
            model = self.client.base_model()
        except ServerFailure as error:
            advice = "" if self.process else " Check the URL, and VLLM_API_KEY if the server has a key."
            raise UserError(f"--vllm: {self.described(error)}{advice}") from error
        self.base_name = model["id"]
        if model["max_model_len"] < longest:
            raise UserError(
                f"--vllm: the server takes {model['max_model_len']} tokens, and an episode may have {longest}. "
                "Raise its --max-model-len, or lower --max-new-tokens."
            )

    def start(self) -> None:
        """Starts or restarts a server of our own, and loads our adapters again once the server answers."""
        if not self.process:
            return
        self.process.stop()
        self.process.start()
        self.starts += 1
        self.wait_until_ready(self.process)
        for folder in self.loaded:
            self.client.load_adapter(folder)

    def wait_until_ready(self, process: ServerProcess) -> None:
        """Polls until the server answers. Raises ServerFailure if the process ends or START_SECONDS pass first."""
        deadline = time.monotonic() + START_SECONDS
        while process.is_running and time.monotonic() < deadline:
            with contextlib.suppress(ServerFailure):
                self.client.base_model()
                return
            time.sleep(START_POLL_SECONDS)
        raise ServerFailure("the server did not start")

    def described(self, error: ServerFailure) -> str:
        """Returns the error as text, with the last errors from the log if the server is our own."""
        if not self.process:
            return f"{error}."
        return f"{error}. From {self.process.log}:\n{self.process.last_errors()}\n"

    def surviving(self, work: Callable[[], T], may_restart: Callable[[], bool]) -> T:
        """Returns the result of `work`. A server failure ends the run, except in one case.

        If the server is our own and `may_restart()` is true, the server is restarted and `work` gets one more try.
        """
        try:
            try:
                return work()
            except ServerFailure as error:
                if not self.process or not may_restart():
                    raise
                say(f"vLLM has failed: {error}. Starting it again.")
            self.start()
            return work()
        except ServerFailure as error:
            raise SystemExit(f"error: vLLM has failed: {self.described(error)} The same command resumes.") from error

    def load(self, adapter: Adapter) -> Path:
        """Saves an adapter, loads it on the server, and returns its folder.

        Every load uses a new name. Under a reused name, the server could use its cache from the old weights.
        """
        folder = self.adapters_folder / f"alignkit-{secrets.token_hex(8)}"
        with writing(folder):
            adapter.save(folder)
        self.client.load_adapter(folder)
        self.loaded.append(folder)
        return folder

    def unload(self, folder: Path) -> None:
        self.loaded.remove(folder)
        with contextlib.suppress(ServerFailure):  # if the server has failed, the next request will fail too
            self.client.unload_adapter(folder)
        discard(folder)

    def close(self) -> None:
        if self.process:
            self.process.stop()
        else:
            for folder in list(self.loaded):
                self.unload(folder)
        self.client.close()


# ---- src/rollout/vllm_engine.py --------------------------------------------------------------------------------------
# The engine that samples through a vLLM server. The main process sends the requests of all processes.
#
# A rollout is an episode under way. A rollout's draws are uniform random numbers, one for each token after the prompt.
# A role is a network with some of its adapters active. A network's probe is a few short examples for checks. `on_main`
# runs a function in the main process while the others wait. `from_main` also gives every process the function's result.

VLLM_LOG = "vllm.log"
SEEDS = 2**24  # as many as an fp32 draw tells apart
TRIAL_NATS_A_TOKEN = 0.5  # by which the trial adapter moves the model, at least
TRIAL_SCALES = [1e-3 * 2**doublings for doublings in range(12)]  # of the noise in the trial adapter's lora_B
MISSED_SHARE = 0.1  # the server may be off by this share of the trial adapter's effect
TRIAL_TOKENS = 64  # of a trial episode, with its prompt


@dataclass(frozen=True)
class VllmOptions:
    """vLLM"""

    vllm: str | None = flag(
        None,
        "sample through vLLM: start this program, or use the server at this URL. Alone, the `vllm` on the PATH",
        free=True,
        nargs="?",
        const="vllm",
        metavar="PROGRAM_OR_URL",
    )
    overlap: bool = flag(False, "sample the next batch while this one trains, one step behind", free=True, needs="vllm")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def check_vllm_options(options: Options, base: Source, device: torch.device) -> None:
    location = options[VllmOptions].vllm
    if not location:
        return
    if options[VllmOptions].overlap and Toolbox.of(options):
        raise UserError("--overlap is for episodes of one turn. Leave it out with --tools or --environment.")
    if options.model.full_finetune:
        raise UserError("--vllm gives the server a LoRA after each step, so it can't go with --full-finetune.")
    if options.model.quantize == "nf4" and not base.config.quantization_config:
        raise UserError("--vllm samples from the base as its files have it. Pass --quantize none, or leave --vllm out.")
    if options.model.dtype == "float32" and is_gpu(device):
        raise UserError("--vllm can't apply a LoRA in float32 on a GPU. Pass --dtype bfloat16, or leave --vllm out.")
    if not is_url(location):
        on_main(functools.partial(check_program, location))


def check_program(program: str) -> None:
    if not shutil.which(program):
        raise UserError(
            f"--vllm: there is no program {program}. Install vLLM in an environment of its own, and pass "
            "--vllm ENVIRONMENT/bin/vllm, or the http:// address of a running server."
        )


def connect_vllm(
    options: Options, base: Source, policy: Role, longest_prompt: int, folder: Path | None, stack: contextlib.ExitStack
) -> VllmServer | None:
    """Starts or reaches the server. Only the main process gets the server back. The `stack` closes the server.

    `folder` takes the server's log and the adapters' temporary files. If `folder` is None, a temporary folder does.
    """
    location = options[VllmOptions].vllm
    assert location
    longest = max(longest_prompt + options[SamplingOptions].max_new_tokens, TRIAL_TOKENS)
    longest = min(longest, context_length(base.config))
    servers: list[VllmServer] = []

    def connect() -> None:
        adapters_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder))).resolve()
        if is_url(location):
            client = VllmClient(location, os.environ.get("VLLM_API_KEY"))
            server = VllmServer(client, process=None, adapters_folder=adapters_folder)
        else:
            rank = joined_adapter(policy.network.adapters, policy.adapters, base.name).config.r
            placement = server_placement(policy.network)
            flags = model_flags(base, options.model.dtype, longest, rank) + placement.flags
            log = (folder or adapters_folder).resolve() / VLLM_LOG
            process = ServerProcess(location, base.name, flags, placement.variables, log)
            server = VllmServer(VllmClient(process.url, process.key), process, adapters_folder)
            say(f"Starting vLLM, which may take minutes. Its log is {log}.")
        stack.callback(server.close)
        server.connect(longest)
        servers.append(server)

    on_main(connect)
    return servers[0] if servers else None


class Request(NamedTuple):
    """A request for a group of responses to one prompt."""

    prompt: tuple[int, ...]
    responses: int
    max_tokens: int
    seed: int


class Ticket(NamedTuple):
    """Identifies a request by the process that made it, and by the index of the group's first rollout."""

    process: int
    first_rollout: int


@dataclass
class Batch:
    """The unanswered requests of all processes."""

    requests: dict[Ticket, Request]
    sampling: SamplingOptions
    completions: Completions
    server_start: int  # the server's count of starts when the requests were sent. A restart loses the requests
    adapter: Path | None = None
    has_restarted: bool = False  # a batch that fails twice would fail for ever


def requests_for(rollouts: Mapping[int, Rollout], *, in_groups: bool = True) -> dict[Ticket, Request]:
    """Makes one request for each group of `rollouts`, which are given by index.

    With `in_groups`, neighbouring rollouts form a group if they have the same prompt and no tokens yet. Any other
    rollout is a group of one, so that a later turn doesn't depend on which replies happened to come together.
    A request's seed is the next draw of the group's first rollout.
    """
    groups: list[list[int]] = []
    for index, rollout in rollouts.items():
        previous = rollouts.get(index - 1) if in_groups else None
        if previous and previous.length == rollout.length == 0 and np.array_equal(previous.context, rollout.context):
            groups[-1].append(index)
        else:
            groups.append([index])

    requests = {}
    for group in groups:
        first = rollouts[group[0]]
        draws = first.unused_draws
        request = Request(tuple(first.context.tolist()), len(group), max_tokens=len(draws), seed=int(draws[0] * SEEDS))
        requests[Ticket(process_rank(), group[0])] = request
    return requests


def responses_from(answer: Json) -> list[Response]:
    """Converts the server's choices. The server gives no entropy, so -log p stands in as an unbiased estimate."""
    responses = []
    for choice in sorted(answer["choices"], key=lambda choice: choice["index"]):
        ids = np.array(choice["token_ids"], np.int32)
        log_probs = torch.tensor(choice["logprobs"]["token_logprobs"], dtype=torch.float32)
        responses.append(Response(ids, log_probs, entropy=-log_probs, values=torch.zeros_like(log_probs)))
    return responses


class VllmEngine:
    is_the_policy = False  # the server's log-probabilities are only close to the policy's, and there are no values

    def __init__(
        self,
        server: VllmServer | None,
        policy: Role,
        options: SamplingOptions,
        stop_ids: Collection[int],
        is_stopping: Callable[[], bool],
    ) -> None:
        """Only the main process has the `server`. `is_stopping` says whether a signal has asked the run to stop."""
        self.server = server
        self.options = options
        self.stop_ids = set(stop_ids)
        self.is_stopping = is_stopping
        self.served: dict[tuple[str, ...], Path] = {}  # for a role's adapters, the copy that the server has
        self.early: Batch | None = None  # sent by `start_early`, and not yet taken over by `play`
        self.batch: Batch | None = None  # the batch that `play` is working on
        on_main(functools.partial(self.check, policy))

    @property
    def own_server(self) -> VllmServer:
        assert self.server
        return self.server

    def adapter_of(self, role: Role) -> Path | None:
        """Returns the folder of the role's adapter, or None for the bare base.

        If the server lacks the adapter, the adapter is loaded first.
        """
        if role.adapters and role.adapters not in self.served:
            adapter = joined_adapter(role.network.adapters, role.adapters, self.own_server.base_name)
            self.served[role.adapters] = self.own_server.load(adapter)
        return self.served.get(role.adapters)

    def sync(self, policy: Role) -> None:
        """Unloads the outdated adapters. The server gets the new weights with the next request."""
        if self.server:
            self.served = {}
            for folder in list(self.server.loaded):
                is_used_by_early_batch = self.early and folder == self.early.adapter
                if not is_used_by_early_batch:
                    self.server.unload(folder)

    def body_of(self, request: Request, adapter: Path | None, sampling: SamplingOptions) -> Json:
        return {
            "model": adapter.name if adapter else self.own_server.base_name,
            "prompt": request.prompt,
            "n": request.responses,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "stop_token_ids": sorted(self.stop_ids),
            "logprobs": 0,  # the sampled token's log-probability, and 0 alternatives
            "return_token_ids": True,
            # So that the server's own defaults change nothing.
            "ignore_eos": True,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }

    def new_batch(self, requests: dict[Ticket, Request]) -> Batch:
        return Batch(requests, self.options, Completions(self.own_server.client), self.own_server.starts)

    def submit(self, role: Role, batch: Batch) -> None:
        """Sends those of the batch's requests that the server doesn't have."""
        server_has_restarted = batch.server_start != self.own_server.starts
        if server_has_restarted:
            batch.server_start = self.own_server.starts
            batch.has_restarted = True
            batch.completions = Completions(self.own_server.client)
        for ticket, request in batch.requests.items():
            if ticket not in batch.completions.pending:
                batch.adapter = self.adapter_of(role)
                batch.completions.submit(ticket, self.body_of(request, batch.adapter, batch.sampling))

    def advance(self, role: Role, batch: Batch) -> dict[Ticket, list[Response]]:
        """Sends the batch's unsent requests, waits a moment, and returns the responses that have come."""
        self.submit(role, batch)
        answers = batch.completions.finished(self.is_stopping)
        for ticket in answers:
            del batch.requests[ticket]
        return {ticket: responses_from(answer) for ticket, answer in answers.items()}

    def exchange(self, role: Role, requests: dict[Ticket, Request]) -> dict[Ticket, list[Response]]:
        """Adds the requests to the current batch, and returns the responses that have come. Main process only.

        The first call of a `play` has no batch yet. That call takes over the early batch if the requests are the same,
        and otherwise starts a new batch.
        """
        if self.batch:
            self.batch.requests |= requests
        elif self.early and self.early.requests == requests:
            self.batch, self.early = self.early, None
        else:
            self.batch = self.new_batch(requests)
        batch = self.batch
        return self.surviving(batch, lambda: self.advance(role, batch))

    def surviving(self, batch: Batch, work: Callable[[], T]) -> T:
        """Runs `work`. A failed server may be restarted once for each batch, unless the run is stopping."""
        return self.own_server.surviving(work, may_restart=lambda: not batch.has_restarted and not self.is_stopping())

    def play(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Samples until the rollouts of all processes are over. Every process must call `play`."""
        self.batch = None
        asked: set[int] = set()  # the rollouts that the server works on
        while not all(gather([rollout.is_over for rollout in rollouts])):
            if not asked and not any(rollout.wants_tokens for rollout in rollouts):
                wait_for_replies(rollouts)
            for rollout in rollouts:
                rollout.take_reply()
            wanting = {index: each for index, each in enumerate(rollouts) if each.wants_tokens and index not in asked}
            asked.update(wanting)
            own_requests = requests_for(wanting, in_groups=self.options.temperature > 0)  # vLLM refuses a greedy group
            requests = dict(gather(list(own_requests.items())))

            for ticket, responses in from_main(functools.partial(self.exchange, role, requests)).items():
                if ticket.process == process_rank():
                    for index, response in enumerate(responses, ticket.first_rollout):
                        rollouts[index].add(response, self.stop_ids)
                        asked.remove(index)

    def start_early(self, role: Role, rollouts: Sequence[Rollout]) -> None:
        """Sends a later batch's requests now. A `play` that makes the same requests takes the batch over."""
        own_requests = requests_for(dict(enumerate(rollouts)))
        requests = dict(gather(list(own_requests.items())))

        def submit() -> None:
            batch = self.early = self.new_batch(requests)
            self.surviving(batch, lambda: self.submit(role, batch))

        on_main(submit)

    def trial_responses(self, policy: Role, prompts: list[Tokens], draws: list[Tensor]) -> list[Response]:
        """Samples one response to each prompt. Leaves out top-p, since `check` scores with the whole distribution."""
        rollouts = dict(enumerate(map(Rollout, prompts, draws)))
        batch = self.new_batch(requests_for(rollouts))
        batch.sampling = SamplingOptions(temperature=self.options.scoring_temperature, top_p=1.0)
        answered: dict[Ticket, list[Response]] = {}
        while batch.requests:
            answered |= self.advance(policy, batch)
        return [response for ticket in sorted(answered) for response in answered[ticket]]

    @torch.no_grad()
    def check(self, policy: Role) -> None:
        """Checks that the server applies a trial adapter as we do.

        The usual fault is a server that samples from other weights than ours, and reports no error.
        """
        network, temperature = policy.activate(), self.options.scoring_temperature
        prompts, draws = probe_episodes(network)
        with trial_weights(policy):
            try:
                responses = self.trial_responses(policy, prompts, draws)
            except ServerFailure as error:
                raise UserError(
                    f"--vllm: the server can't take this adapter: {self.own_server.described(error)} "
                    "One that you start needs --enable-lora, a --max-lora-rank of at least the adapter's, "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and sight of --output."
                ) from error
            examples = [Example(prompt, (response.ids,)) for prompt, response in zip(prompts, responses, strict=True)]
            expected = network.score_sampled(examples, temperature).log_probs.cpu()
        self.sync(policy)  # unloads the trial adapter

        without_trial = network.score_sampled(examples, temperature).log_probs.cpu()
        effect = mean_gap(expected, without_trial)
        gap = mean_gap(expected, torch.cat([response.log_probs for response in responses]))
        # `yardstick.noise` is how far rounding alone moves the results. A temperature below 1 magnifies the noise.
        rounding = NOISE_FACTOR * network.yardstick.noise / min(temperature, 1)
        is_close = gap <= MISSED_SHARE * effect + rounding  # false for NaN
        if not is_close:
            raise UserError(
                f"--vllm: a trial adapter moves this model by {effect:.2f} nats a token, and the server is off by "
                f"{gap:.2f}. It has another base, skips some of --lora-targets, or lacks --logprobs-mode "
                "processed_logprobs."
            )
        say(f"vLLM applies a trial adapter: it is off by {gap:.3f} of {effect:.2f} nats a token.")


@contextlib.contextmanager
def trial_weights(policy: Role) -> Iterator[None]:
    """Adds noise to the policy's LoRA inside the block, enough to tell the policy from the base."""
    network = policy.network
    named = network.model.named_parameters()
    # The policy's last adapter is the one that trains.
    lora_bs = [weight for name, weight in named if "lora_B" in name and policy.adapters[-1] in name.split(".")]
    originals = [weight.clone() for weight in lora_bs]
    before = network.score(network.probe).log_probs
    try:
        for scale in TRIAL_SCALES:
            for seed, (weight, original) in enumerate(zip(lora_bs, originals, strict=True)):
                weight.copy_(original + scale * random_states(weight.shape, weight.dtype, weight.device, seed))
            if mean_gap(network.score(network.probe).log_probs, before) > TRIAL_NATS_A_TOKEN:
                break
        yield
    finally:
        for weight, original in zip(lora_bs, originals, strict=True):
            weight.copy_(original)


# ---- src/recipe/reinforcement.py -------------------------------------------------------------------------------------
# What PPO, GRPO and distillation share around their loops.
#
# A job is all that is settled before weights load, and its items are the data's prompts. A role is a network with some
# of its adapters active. The start is the model before training. A stream seeds a batch's sampling. It is the step's
# number, counted from 1, or HELD_OUT_STREAM. Dialogues are episodes of several turns.

RL_WITHOUT = ("max_length", "all_pairs", "labels")  # shared flags that are about answers
RL_HELPS = {
    "batch_size": "episodes a step, over all devices",
    "epochs": "passes over the prompts; by default 1, but at least 40 steps",
    "max_prompt_length": "tokens that a long prompt is cut to; by default 2048, or what the context leaves",
}
RL_GROUPS = (RewardOptions, SamplingOptions, ToolOptions, VllmOptions)  # of flags
LEAST_RL_STEPS = 40  # one pass over a few hundred prompts is too short to learn from
FEWEST_PROBED_EPISODES = 4  # before `probe` drops episodes for their cost, which may leave only FEWEST_PROBED
PROBED_TOKEN_SHARE = 0.4  # the most tokens that a probe may compute, as a share of a step's tokens
DISTANCE_EPISODES = 16
SHOWING_INTERVAL = 10  # steps between samples in the log
HARDLY_ANY_SHARE = 0.1  # of the responses


def with_prompt_length(options: Options, context: int, prompt_length: int) -> Options:
    """Fills in --max-prompt-length: the recipe's `prompt_length`, or less where the model's `context` is short.

    A prompt may always take half the context. A response may then reach the context's end before --max-new-tokens.
    """
    beside_full_response = context - options[SamplingOptions].max_new_tokens
    room = max(beside_full_response, context // 2)
    options = options.fill(max_prompt_length=min(prompt_length, room))
    if options.data.max_prompt_length >= context:
        raise UserError(f"--max-prompt-length leaves a response no room in the context of {context} tokens. Lower it.")
    return options


def read_rl_job(options: Options, prompt_length: int, quantize: str | None, group: int = 1) -> Job:
    """Reads the job and its rewards' files. A step has `group` responses to each of its prompts.

    `prompt_length` and `quantize` are the recipe's defaults for --max-prompt-length and --quantize.
    """
    start = Start.read(options.model)
    rewards = RewardFiles.read(options[RewardOptions], options.model)
    options = with_prompt_length(options, context_length(start.base.config), prompt_length)
    if options.model.shard and not options.model.full_finetune:
        raise UserError("--shard is for --full-finetune. With a LoRA, each process samples from a whole model.")
    trained_on = reward_notes(rewards.adapter).get("quantize")  # as train_reward.py recorded it
    options = options.fill(quantize=trained_on or quantize)
    if trained_on not in (None, options.model.quantize):
        say(f"--reward-adapter was trained with --quantize {trained_on}, and scores less well on another base.")

    if not options[SamplingOptions].temperature and not options.training.eval_only:
        raise UserError("--temperature 0 is for --eval-only. Training needs responses that differ.")
    toolbox = Toolbox.of(options)
    if toolbox:
        if not options.data.data and not options.data.eval_data:
            raise UserError("--tools and --environment need --data: records with a prompt, and what `reset` takes.")
        options = options.replace(tool_schemas=toolbox.schemas_as_json)

    takes_reward_functions = "reward_function" not in options.without  # `without` has the flags that this script lacks
    # --export-data may run without any reward. The export must keep the columns for a later run's reward function.
    may_get_reward_function = takes_reward_functions and not (rewards.model or rewards.adapter)
    needs_columns = toolbox or options[RewardOptions].reward_function or may_get_reward_function
    data_kind = DataKind.TASKS if needs_columns else DataKind.PROMPTS  # tasks keep the records' other columns
    job = read_job(options, start, data_kind, pick_hardware(), samples=group, least_steps=LEAST_RL_STEPS)
    check_vllm_options(job.options, start.base, job.hardware.device)
    if toolbox:
        job = job.holding(Dialogues(toolbox, job.chat, job.options.data, stop_ids(start.base, job.chat)))
    return with_reward_files(job, rewards)


def with_reward_files(job: Job, rewards: RewardFiles) -> Job:
    """Returns the job with the reward's files, and with the hashes that a resume must find unchanged."""
    model, adapter = rewards  # --reward-model and --reward-adapter
    if model:  # a classifier, which may be a LoRA and a head on a base of its own
        lora = model.adapter.fingerprint() if model.adapter else None
        head = None if model.head is None else hash_arrays([model.head.float().numpy()])
        # Earlier releases saved the LoRA's hash as "the reward adapter", so resuming their runs needs that entry too.
        inputs = {"the reward adapter": lora, f"{WEIGHTS_OF} --reward-model": [model.base.fingerprint(), lora, head]}
        job = job.using(model.sources, inputs)
    if adapter:
        job = job.using([adapter.source], {"the reward adapter": adapter.fingerprint()})
    return job.holding(rewards)


def dialogues_of(job: Job) -> Dialogues | None:
    return job[Dialogues] if Toolbox.of(job.options) else None


def read_rewards(job: Job, group: int = 1, *, needed: bool = True) -> Rewards:
    """Loads the reward functions. A dry run also tries out the functions and the environment's `reset`.

    `group` is the number of responses to each prompt. With `needed`, a run without a reward is refused.
    """
    items = job.items + job.held_out
    rewards = Rewards(job.options, job[RewardFiles], job.start.base, job.chat, items, job.columns, group)
    if job.options.data.dry_run and needed:
        dialogues = dialogues_of(job)
        rewards.show_trial(dialogues.trial_sample(items[0]) if dialogues else trial_sample(items[0], job.chat))
    elif needed and not rewards.names:
        raise UserError(f"give a reward: {NO_REWARD}")
    return rewards


def spread_over(episodes: Sequence[Episode], count: int) -> list[Episode]:
    """Picks about `count` episodes in all processes together, and returns this process's picks.

    To cover many prompts, the episodes are split into chunks, and each chunk gives one episode. The pick is the episode
    with the least likely token, since the policy is undecided there.
    """
    own_count = max(count // process_count(), 1)
    chunks = chunked(episodes, max(len(episodes) // own_count, 1))
    return [min(chunk, key=lambda episode: float(episode.response.log_probs.min())) for chunk in chunks]


def token_count(episodes: Sequence[Episode]) -> int:
    """Counts the episodes' tokens, with each distinct prompt once."""
    prompts = {episode.trajectory.prompt.tobytes(): len(episode.trajectory.prompt) for episode in episodes}
    return sum(prompts.values()) + sum(len(episode.trajectory.ids) for episode in episodes)


class RolloutLoop:
    """Hands a script each step's scored episodes, and keeps the sampling engine's weights up to date."""

    def __init__(
        self, job: Job, run: Run, rewards: Rewards, policy: Role, reference: Role, others: Sequence[Role] = ()
    ) -> None:
        """Loads the rewards, plans memory and starts the engine. `others` are further roles to plan memory for."""
        self.job = job
        self.run = run
        self.policy = policy
        self.reference = reference
        self.options = job.options[SamplingOptions]
        rewards.load(policy.network, run.stops.watching)  # a watchdog for user code that hangs
        dialogues = dialogues_of(job)
        if dialogues:
            dialogues.watching = run.stops.watching

        items = job.items + job.held_out
        longest = items[int(items.fact("prompt_tokens").argmax())].example.prompt
        vllm = job.options[VllmOptions]
        server = None
        if vllm.vllm:  # the server may take a part of our GPU, so it starts before memory is planned
            folder = run.folder.path if run.folder else None
            # What an environment adds to a prompt is not known yet.
            prompt_length = job.options.data.max_prompt_length if dialogues else len(longest)
            server = connect_vllm(job.options, job.start.base, policy, prompt_length, folder, run.stack)
        # Memory is planned for the longest prompt with a response of a likely length.
        likely = Example(longest, (np.zeros(likely_length(self.options)),))
        self.memory = MemoryPlan([policy, *others], likely, job.options.training)

        stops = stop_ids(job.start.base, job.chat)
        engine: Engine
        if vllm.vllm:
            # `run.stops.number` is the number of a stop signal, such as SIGTERM, or 0 until a signal comes.
            engine = VllmEngine(server, policy, self.options, stops, is_stopping=lambda: bool(run.stops.number))
        else:
            engine = Sampler(policy, self.memory, self.options, stops)
        self.overlaps = vllm.overlap and not engine.is_the_policy  # only a server can sample during an update
        self.rollouts = Rollouts(engine, self.memory, rewards, dialogues, job.chat, job.options, job.steps)
        self.trust = SamplerTrust.of(engine, policy.network, self.options, is_behind=self.overlaps)

    def make_update(self, optimizer: Optimizer, loss: Loss, critic: Critic | None = None) -> PolicyUpdate:
        objective = PolicyGradient(self.policy, self.options.scoring_temperature, self.trust, loss)
        return PolicyUpdate(optimizer, self.policy, self.trust, objective, critic)

    def steps(
        self, optimizer: Optimizer, make_watch: Callable[[], Watch], sampling: Role | None = None
    ) -> Iterator[list[Episode]]:
        """Yields this process's episodes for each step. `sampling` is the policy, perhaps with a value head.

        `make_watch` is called after the run has resumed. The `Watch` says which metrics to show and how to evaluate.
        """
        run, rollouts = self.run, self.rollouts
        run.begin(optimizer, self.policy, rewards=rollouts.rewards.fingerprint())
        rollouts.engine.sync(self.policy)
        prompts_a_step = run.training.batch_size // rollouts.rewards.group
        # vLLM may sample the `following` batch during the update. At the last step, `following` is empty.
        batches = itertools.chain(self.job.full_batches(prompts_a_step), [[]])
        for batch, following in run.steps(itertools.pairwise(batches), make_watch()):
            episodes = self.roll_out(sampling or self.policy, own_shard(batch))
            if following and self.overlaps:
                # `run.step` counts finished steps, so `batch` is for run.step + 1, and `following` for run.step + 2.
                rollouts.start_early(self.policy, own_shard(following), stream=run.step + 2)
            yield episodes
            rollouts.engine.sync(self.policy)

    def generator(self) -> np.random.Generator:
        """Returns the current step's random generator, for a recipe's own draws, such as PPO's mini-batches."""
        return self.rollouts.seeded(self.run.step + 1)

    def roll_out(self, role: Role, items: Sequence[Item]) -> list[Episode]:
        """Samples and scores this process's episodes for the next step, and appends them to rollouts.jsonl."""
        run, rollouts = self.run, self.rollouts
        step = run.step + 1
        rollouts.progress.global_step = run.step  # reward functions get `progress` as TRL's `trainer_state`
        is_shown = run.step % SHOWING_INTERVAL == 0
        episodes = rollouts.collect(role, items, stream=step, label="training" if is_shown else "")
        # A stop signal may leave no time for the update. Stopping here is safe: the state is still the previous step's.
        run.stop_if_asked()
        lines = gather([rollouts.log_line(episode, step) for episode in episodes])
        if run.folder and is_main_process():
            run.folder.append(ROLLOUT_LOG, lines, durable=True)
        if step == 1 and rollouts.chat.templated:
            warn_if_cut_off(episodes)
        run.log({"episodes": step * run.training.batch_size})
        return episodes

    def watch_rewards(self, *, kl: bool) -> Watch:
        """Returns the `Watch` of a run that is judged by its reward, after measuring the start's held-out reward.

        With `kl`, the KL from the reference is shown and evaluated too.
        """
        job, run = self.job, self.run
        if run.step == 0:
            self.rollouts.check_on_pairs(job.held_out + job.items)  # prints a reward model's accuracy on the data
        shown = ("reward", "kl", "response_length", "cut_off") if kl else ("reward", "response_length", "cut_off")
        if not job.held_out:
            return Watch(shown, evaluate=None, distance=self.distance)

        held_out = HeldOutRewards(self.rollouts, job.held_out, self.policy, self.reference if kl else None, run.state)
        if job.is_alone:  # --eval-only without --adapter, so there is no start to compare with
            return Watch(shown, held_out.evaluate, self.distance)
        start_scores = held_out.measure_start(self.start)
        # A resume hashes only a reward's own file. An edit to an imported module shows in the start's scores.
        if not run.candidates.is_comparable_with(start_scores):
            run.note_changed_rewards()
        return Watch(shown, held_out.evaluate, self.distance)

    @property
    def start(self) -> Role:
        """The model that evaluations are compared with: the untrained policy, or later the reference.

        With --eval-only, the policy counts as trained even at step 0.
        """
        policy_has_moved = self.run.step > 0 or self.job.options.training.eval_only
        return self.reference if policy_has_moved else self.policy

    def distance(self) -> float:
        """Measures how far the policy is from the reference on some of the latest episodes, in nats."""
        rollouts = self.rollouts
        episodes = rollouts.latest
        if episodes is None:  # the run was resumed after its last step
            episodes = rollouts.collect(self.policy, distance_items(self.job), HELD_OUT_STREAM)
        episodes = spread_over(episodes, DISTANCE_EPISODES)
        return nats_between(rollouts.log_probs(self.reference, episodes), rollouts.log_probs(self.policy, episodes))

    def probe(self, episodes: Sequence[Episode]) -> Probe:
        """Returns a function that gives a few episodes' log-probabilities. Their change measures an update's size.

        Groups with equal rewards teach nothing, but are probed too: an update may undo what the policy gets right.
        """
        count = max(int(PROBE_SHARE * self.run.training.batch_size), FEWEST_PROBED_EPISODES)
        probed = spread_over(episodes, count)
        # The update computes a prompt once for its whole group, but each probed episode may bring a prompt of its own.
        # With long prompts, a few episodes would cost as much as the update.
        affordable = PROBED_TOKEN_SHARE * token_count(episodes)
        while len(probed) > FEWEST_PROBED and token_count(probed) > affordable:
            probed.pop()
        return functools.partial(self.rollouts.log_probs, self.policy, probed)

    def sample_episodes(self) -> Samples:
        """Makes samples.md from whole dialogues, since a greedy answer would show only the first turn."""
        job, rollouts = self.job, self.rollouts
        items = (job.held_out or job.items)[: job.options.output.show_samples]
        rollouts.engine.sync(self.policy)
        sides = {}
        for name, role in (("Reference", self.reference), ("Trained", self.policy)):
            all_episodes = rollouts.collect(role, own_shard(items), HELD_OUT_STREAM)
            episodes = all_episodes[:: rollouts.rewards.group]  # the first for each prompt
            texts = [np.concatenate([each.trajectory.prompt, each.trajectory.ids]) for each in episodes]
            sides[name] = gather_shards([(ids, each.reward) for ids, each in zip(texts, episodes, strict=True)])
        return Samples(episodes_page(sides, job.chat, "held-out" if job.held_out else "training"))

    def finish(self, lacks: str = "") -> Outcome:
        """Writes the result and the verdict. If the steps had nothing to learn from, `lacks` says what was missing."""
        rollouts = self.rollouts
        roles = (self.policy, self.reference)
        sample: Callable[[], Samples]
        if rollouts.dialogues:
            sample = self.sample_episodes
        else:
            score = rollouts.score_answers if rollouts.rewards.names else None
            sample = functools.partial(sample_answers, self.job, *roles, score)
        history = self.run.until_result()  # each step's metrics, up to the step whose weights are the result
        faults = rollout_damage(history)  # such as lost variety, or responses that don't end
        return finish(self.job, self.run, roles, faults, lacks, sample)


def warn_if_cut_off(episodes: Sequence[Episode]) -> None:
    ended = np.mean(gather([episode.ended for episode in episodes]))
    if ended <= HARDLY_ANY_SHARE:
        say(
            f"Nearly all responses ({1 - ended:.0%}) are cut off. Raise --max-new-tokens or, for a thinking model, "
            """pass --template-options '{"enable_thinking": false}'."""
        )


# ---- src/recipe/teachers.py ------------------------------------------------------------------------------------------
# A teacher: its files, the prompts that it sees, and its distribution over the student's tokens.
#
# The student's start is the student before training. A role is a network with some of its adapters active, and a chat
# is a tokenizer with its template. A job is all that is settled before weights load.

TEMPLATE_TOKENS = 256  # the teacher's template may lengthen a prompt by this much before the prompt is cut
# Takes the student's and the teacher's log-probabilities, each [tokens, vocabulary], and returns [tokens].
Divergence = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TeacherOptions:
    """teacher"""

    teacher: str | None = flag(
        None, "a model or an adapter with the student's vocabulary; by default the student's start"
    )
    teacher_prompt: str | None = flag(None, "a system message that only the teacher gets", metavar="TEXT")
    teacher_quantize: str = flag(None, "by default nf4 only where a GPU is too small", choices=["nf4", "none"])


def end_of_turn_id(chat: Chat) -> int:
    """The token with which a model of this template ends its answers."""
    written = [index for index in chat.encode_one(chat.end_of_turn) if index in chat.ending_ids]
    return written[0] if written else chat.tokenizer.eos_token_id


def student_bytes(job: Job) -> float:
    """Estimates the memory that the student's weights and optimizer take on one GPU."""
    size = training_bytes(job.start.base, job.options.model)
    return size / process_count() if job.options.model.shard else size


class TeacherFiles:
    """The teacher's base, adapter and tokenizer, read and checked before any model loads."""

    def __init__(self, job: Job) -> None:
        options = job.options[TeacherOptions]
        if not options.teacher and not options.teacher_prompt:
            raise UserError("give a --teacher, or a --teacher-prompt with which the starting model is the teacher.")
        self.system_prompt = options.teacher_prompt
        self.adapter: Adapter | None = None
        self.base: Source | None = None  # None where the teacher runs on the student's base
        self.chat = job.chat
        # The size of the smaller vocabulary, or None if the student's and the teacher's vocabularies are equal.
        self.shared_tokens: int | None = None
        if options.teacher:
            self.find(options.teacher, job)
            self.chat = self.load_chat(job)
            self.compare_vocabularies(options.teacher, job.chat)

        self.context = context_length((self.base or job.start.base).config)
        has_same_template = self.chat.tokenizer.chat_template == job.chat.tokenizer.chat_template
        # The student's prompt ids serve the teacher only if the template, the messages and the vocabulary are equal.
        self.is_prompted_alike = has_same_template and not self.system_prompt and not self.shared_tokens
        system_tokens = len(self.chat.encode_one(self.system_prompt or ""))
        longest_prompt = job.options.data.max_prompt_length + system_tokens + TEMPLATE_TOKENS
        data = dataclasses.replace(job.options.data, max_prompt_length=longest_prompt)
        self.encoder = Encoder(data, self.chat, job.data_kind)
        self.check_prompts(job)

    def find(self, name: str, job: Job) -> None:
        """Sets `adapter` if --teacher is an adapter. Sets `base` unless the teacher can run on the student's base."""
        model = job.options.model
        commit = dict(model.commits).get(name)
        if not Source(name, commit, "--teacher", trust_remote_code=False).file("adapter_config.json"):
            self.base = Source.find(name, "--teacher", model)
            return
        self.adapter = read_adapter(name, "--teacher", model, own_base=True)
        made_for = self.adapter.config.base_model_name_or_path or model.base
        if not is_same_base(made_for, model.base) and not model.allow_other_base:
            self.base = Source.find(made_for, "--teacher", model)
        elif model.full_finetune:  # training changes the student's base, so the teacher needs a copy
            self.base = job.start.base

    def load_chat(self, job: Job) -> Chat:
        """Returns the teacher's chat. Prompts go into the teacher's own template, or stay plain text if it has none."""
        base = self.base or job.start.base
        tokenizer = tokenizer_source(base, self.adapter.source if self.adapter else None).tokenizer()
        data = job.options.data
        given = json.loads(data.template_options or "{}")
        # The teacher gets only those --template-options that its own template mentions.
        known = {name: value for name, value in given.items() if names_option(tokenizer.chat_template or "", name)}
        if known:
            set_template(tokenizer, dataclasses.replace(data, chat_template=None, template_options=json.dumps(known)))
        return Chat(tokenizer, raw=data.raw, date=data.date)

    def compare_vocabularies(self, name: str, student: Chat) -> None:
        """Raises an error unless the teacher's vocabulary matches the student's, and sets `shared_tokens`.

        Either vocabulary may have further added tokens at its end, such as a pad token.
        """
        smaller, larger = sorted((self.chat, student), key=lambda chat: len(chat.tokenizer))
        shared = smaller.tokenizer.get_vocab()
        everything = larger.tokenizer.get_vocab()
        further_ids = set(everything.values()) - set(shared.values())
        are_only_added = further_ids <= larger.added.keys() and end_of_turn_id(larger) not in further_ids
        if not shared.items() <= everything.items() or not are_only_added:
            raise UserError(
                f"--teacher {name} has another vocabulary than --base, so their probabilities can't be compared. "
                "Take a teacher of the student's family."
            )
        self.shared_tokens = min(further_ids, default=None)

    def options_of(self, job: Job) -> ModelOptions:
        """Returns the options with which the teacher loads. Each process holds the whole teacher, frozen."""
        quantize = job.options[TeacherOptions].teacher_quantize
        return dataclasses.replace(job.options.model, quantize=quantize, full_finetune=False, shard=False)

    def added_to(self, job: Job) -> Job:
        """Returns the job with these files as `job[TeacherFiles]`, and with the default of --teacher-quantize.

        The job also gets the teacher's Hub commits and weight hashes. A resume must find the hashes unchanged.
        """
        quantize = "none"
        if self.base:
            quantize = default_quantize(self.base, self.options_of(job), job.hardware.device, taken=student_bytes(job))
        hashes = [part.fingerprint() if part else None for part in (self.base, self.adapter)]
        sources = [self.base, self.adapter.source if self.adapter else None]
        job = job.using(sources, {f"{WEIGHTS_OF} --teacher": hashes})
        return job.fill(teacher_quantize=quantize).holding(self)

    def prompt_ids(self, conversation: Conversation, student_ids: Tokens) -> Tokens:
        """Returns the prompt as the teacher sees it: in its own template, and with any --teacher-prompt."""
        if self.is_prompted_alike:
            return student_ids
        if self.system_prompt:
            if conversation.prompt[-1]["role"] == LITERAL:  # text that reaches the model without a template
                raise Unusable("rendered text, which can't take a --teacher-prompt")
            system_turns = leading_system(conversation.prompt)
            system = message("system", "\n\n".join([self.system_prompt, *(turn["content"] for turn in system_turns)]))
            conversation = conversation._replace(prompt=[system, *conversation.prompt[len(system_turns) :]])
        return self.encoder.prompt_ids(conversation)

    def check_prompts(self, job: Job) -> None:
        """Renders every prompt once now, since a refusal in mid-run would end the run for good."""
        student_context = context_length(job.start.base.config)
        new_tokens = job.options[SamplingOptions].max_new_tokens
        for item in job.items + job.held_out:
            assert item.conversation
            try:
                length = len(self.prompt_ids(item.conversation, item.example.prompt))
            except Unusable as error:
                raise UserError(f"the teacher can't read record {item.conversation.number}: {error}.") from error
            longest_response = min(new_tokens, student_context - len(item.example.prompt))
            if length + longest_response > self.context:
                raise UserError(
                    f"record {item.conversation.number} has {length} tokens for the teacher, and a response must "
                    f"fit its context of {self.context} too. Lower --max-new-tokens, or shorten the prompts."
                )

    def load(self, job: Job) -> tuple[Role, Role, "Teacher"]:
        """Loads the student, the student's start, and the teacher."""
        if self.base:
            check_disk(self.base)
            check_gpus(self.base, self.options_of(job), job.hardware.device, taken=student_bytes(job))
        others = []
        if self.adapter and not self.base:
            others.append(SideAdapter("teacher", self.adapter, trains=False))
        student, start = job.load_policy(others)
        if self.base:
            role = self.load_model(self.base, job, student.network.device)
        elif self.adapter:
            role = Role(student.network, adapters=("teacher",))
        else:
            role = start
        for network in (student.network, role.network):
            if network.path == ForwardPath.OWN:  # the network's logits can't be computed from hidden states alone
                raise UserError(f"this kit can't distil {network.config.model_type} models, whose head is their own.")
        return student, start, Teacher(self, role, student, job)

    def load_model(self, base: Source, job: Job, device: torch.device) -> Role:
        options = self.options_of(job)
        if options.quantize == "nf4":
            say("The teacher is held in NF4.")
        adapters = Adapters(load_model(base, options, device))
        names = adapters.use_frozen("teacher", self.adapter)
        return Role(fastest_network(adapters, options, probe_tokens(self.chat.tokenizer)), names)


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return torch.linalg.vecdot(log_p.exp(), log_p - log_q)


class TokenFigures(NamedTuple):
    """For each of the student's tokens, [tokens]."""

    losses: Tensor
    kl: Tensor  # of the student's distribution from the teacher's
    log_probs: Tensor  # of the token, under the student


class Teacher:
    def __init__(self, files: TeacherFiles, role: Role, student: Role, job: Job) -> None:
        self.files = files
        self.role = role
        self.temperature = job.options[SamplingOptions].scoring_temperature
        # Heads of one family are padded to different sizes.
        sizes = (role.network.config.vocab_size, student.network.config.vocab_size, files.shared_tokens)
        self.vocabulary = min(filter(None, sizes))
        # Teacher and student may end their turns with different tokens. `order` then swaps the two tokens in the
        # teacher's distribution, so that the student learns to stop with its own token.
        self.order: Tensor | None = None
        endings = [end_of_turn_id(chat) for chat in (files.chat, job.chat)]
        if endings[0] != endings[1]:
            order = np.arange(self.vocabulary)
            order[endings] = endings[::-1]
            self.order = to_device([order], student.network.device)

    @torch.no_grad()
    def states(self, episodes: Sequence[Episode], memory: MemoryPlan) -> list[Tensor]:
        """Returns the teacher's hidden state before each episode token, on the host. Logits would be far larger."""
        examples = []
        for episode in episodes:
            prompt = self.files.prompt_ids(episode.sample.conversation, episode.trajectory.prompt)
            # The student may sample an id that the teacher lacks. The last shared id replaces such an id.
            response = np.minimum(episode.trajectory.ids, self.vocabulary - 1)
            examples.append(Example(prompt, (response,)))
        return memory.retrying(lambda: memory.per_token(self.role, examples, self.role.network.hidden_states))

    def log_probs_of(self, role: Role, hidden: Tensor) -> Tensor:
        network = role.activate()  # the head may have a LoRA
        logits = network.logits(hidden.to(network.device), self.temperature)
        return F.log_softmax(logits[:, : self.vocabulary], -1, dtype=torch.float32)

    def compare(
        self, student: Role, examples: Sequence[Example], states: Tensor, loss: Divergence = kl_divergence
    ) -> TokenFigures:
        """Runs the student on the examples, and compares its distributions with the teacher's, in chunks of tokens.

        `states` are the teacher's hidden states for the same tokens.
        """

        def figures_of(hidden: Tensor, teacher_hidden: Tensor, tokens: Tensor) -> Tensor:
            with torch.no_grad():
                of_teacher = self.log_probs_of(self.role, teacher_hidden).to(hidden.device)
                if self.order is not None:
                    of_teacher = of_teacher[:, self.order]
            of_student = self.log_probs_of(student, hidden)
            losses = loss(of_student, of_teacher)
            with torch.no_grad():
                kl = losses.detach() if loss is kl_divergence else kl_divergence(of_student, of_teacher)
                log_probs = of_student.gather(1, tokens[:, None])[:, 0]
            return torch.stack([losses, kl, log_probs], 1)

        network = student.activate()
        # With longrope, `as_sampled` splits answers so that each token gets the frequencies it was sampled with.
        hidden = network.hidden_states(network.as_sampled(examples))
        tokens = network.targets(examples).clamp(max=self.vocabulary - 1)
        states = states.to(network.device, non_blocking=True)
        figures = chunked_figures(
            figures_of, hidden, states, tokens, vocabulary=self.vocabulary, trains=network.head_trains
        )
        return TokenFigures(*figures.unbind(1))


# ---- src/recipe/held_out_kl.py ---------------------------------------------------------------------------------------
# A student's KL from its teacher, on the student's answers to the held-out prompts.


class Measured(NamedTuple):
    episodes: list[Episode]  # of this process
    means: list[float]  # each prompt's KL, in nats a token
    scores: list[float]  # each prompt's summed KL, negated and divided by the answers' mean length


def measure_kl(loop: RolloutLoop, teacher: Teacher, student: Role, when: str) -> Measured:
    """Samples the student's answers to the held-out prompts, and measures the KL from the teacher on those answers.

    `when`, such as "now", is part of the prompts' label in the log. HELD_OUT_STREAM gives the same random numbers every
    time, so that two measurements differ only by the student. The scores average to minus the KL a token, since in an
    `Evaluation` higher is better.
    """
    episodes = loop.rollouts.collect(
        student, own_shard(loop.job.held_out), HELD_OUT_STREAM, label=f"held-out prompt {when}"
    )
    teacher_states = teacher.states(episodes, loop.memory)  # the last hidden states, which `compare` turns into logits
    sequences = [episode.trajectory.example for episode in episodes]

    def compute() -> list[Tensor]:
        outputs = []
        for indices, examples in loop.memory.sequence_batches(student.activate(), sequences):
            batch_states = torch.cat([teacher_states[index] for index in indices])
            outputs.append((indices, teacher.compare(student, examples, batch_states).kl))
        return rows_by_example(sequences, outputs)

    all_kl = gather_shards(loop.memory.retrying(compute))
    mean_length = mean_of_known(map(len, all_kl))
    means = [float(kl.mean()) for kl in all_kl]
    return Measured(episodes, means, scores=[-float(kl.sum()) / mean_length for kl in all_kl])


def held_out_kl(loop: RolloutLoop, teacher: Teacher) -> Evaluation:
    """Evaluates the student, and prints its KL before training and now. The KL before is measured once a run."""
    state, rollouts = loop.run.state, loop.rollouts
    rollouts.engine.sync(loop.policy)  # vLLM's copy is stale if the policy went back to an earlier step
    # `is_alone` means --eval-only without --adapter, where there is no earlier model to compare with.
    if state.start_scores is None and not loop.job.is_alone:
        state.start_scores = measure_kl(loop, teacher, loop.reference, "at the start").scores
    episodes, means, scores = measure_kl(loop, teacher, loop.policy, "now")
    start_scores = state.start_scores or scores

    metrics = rollouts.summarize(episodes, kl=None)
    metrics |= {"kl": -mean_of_known(scores), "kl_start": -mean_of_known(start_scores), "count": len(scores)}
    say(
        f"held out: KL {metrics['kl_start']:.4f} -> {metrics['kl']:.4f} nats a token (paired standard error "
        f"{Gain.between(start_scores, scores).error:.4f}), {metrics['cut_off']:.0%} cut off, of {len(scores)} prompts"
    )
    described = gather_shards(list(map(rollouts.described, episodes)))
    details = [{"kl": mean, "episodes": [episode]} for mean, episode in zip(means, described, strict=True)]
    return Evaluation(metrics, scores, start_scores, details)


# ---- src/recipe/supervised.py ----------------------------------------------------------------------------------------
# Reading, micro-batching and evaluation for the recipes that learn from fixed data.

# For each metric: how it is printed, with {} for "mean ± standard error", and the number of decimals.
HELD_OUT_FIGURES = {
    "loss": ("{}", 4),
    "margin": ("margin {}", 3),
    "accuracy": ("accuracy {} (chance is 0.5)", 3),
    "drift": ("the chosen answers' log-probability changed by {} nats", 1),
}


class Lengths(NamedTuple):
    """A recipe's default limits."""

    tokens: int  # of a prompt and one answer
    prompt_share: float  # of `tokens`, which a prompt keeps if prompt and answer don't both fit

    @property
    def helps(self) -> dict[str, str]:
        return {
            "max_length": f"tokens of a prompt and one answer; by default {self.tokens}, or the model's context",
            "max_prompt_length": f"tokens that a prompt keeps where the two don't fit; by default "
            f"{self.prompt_share:g} of --max-length",
        }


def read_supervised_job(
    options: Options, data_kind: DataKind, lengths: Lengths, hardware: Hardware | None = None
) -> Job:
    """Settles the length limits, and reads the data as `data_kind`, such as pairs. No weights are loaded."""
    start = Start.read(options.model)
    hardware = hardware or pick_hardware()
    options = with_lengths(options, context_length(start.base.config), *lengths)
    return read_job(options, start, data_kind, hardware)


class ItemBatch(NamedTuple):
    """The items of one micro-batch. An item is a tokenized example with its labels."""

    indices: list[int]  # in the whole batch
    items: list[Item]

    @property
    def examples(self) -> list[Example]:
        return [item.example for item in self.items]


def own_micro_batches(
    batch: Sequence[Item], group: Callable[[list[Example]], Iterable[list[int]]]
) -> Iterator[ItemBatch]:
    """Yields this process's shard of a batch, in micro-batches.

    `group` takes a list of examples, and returns each micro-batch as places in that list.
    """
    own_indices = own_shard(range(len(batch)))
    items = [batch[index] for index in own_indices]
    for places in group([item.example for item in items]):
        yield ItemBatch([own_indices[place] for place in places], [items[place] for place in places])


def evaluate_loss(memory: MemoryPlan, measure: Callable[[], Tally], start_scores: list[float]) -> Evaluation:
    """Runs `measure`, which tallies the loss of the held-out items, and prints the result.

    `measure` runs again if memory runs out. `start_scores` are the items' losses before training, negated, since a
    higher score is better.
    """
    evaluation = memory.retrying(measure).evaluation(start_scores)
    metrics = evaluation.metrics
    figures = []
    for name, (form, digits) in HELD_OUT_FIGURES.items():
        if name in metrics:  # each recipe measures only some of the metrics
            mean, error = metrics[name], metrics[f"{name}_error"]
            figures.append(form.format(f"{mean:.{digits}f} ± {error:.{digits}f}"))
    say(f"held out: loss {metrics['loss_start']:.4f} -> {', '.join(figures)}, of {len(start_scores)} examples")
    return evaluation


# ---- src/recipe/scoring.py -------------------------------------------------------------------------------------------
# Summed log-probabilities of whole answers, and the comparisons between them.
#
# An item is one tokenized example: a prompt, its answers and their ranks. A role is a network with some of its adapters
# active, such as the policy or the reference.


class Scorer(Protocol):
    """Computes log-probabilities. All that a TPU does differently, such as fixed shapes, is behind this class."""

    memory: MemoryPlan

    def micro_batches(self, role: Role, examples: Sequence[Example]) -> Iterable[list[int]]:
        """Splits the examples into micro-batches, each a list of indices into `examples`."""

    def log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        """Returns each answer's summed log-probability in the current micro-batch, perhaps followed by padding."""

    def token_log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        """Returns each answer token's log-probability in the current micro-batch, on the host."""

    def put(self, rows: Tensor) -> Tensor:
        """Moves a table from the host to the device, perhaps padded with rows of zeros."""

    def device_metrics(self) -> dict[str, float]:
        """Returns further metrics of the device, for a step's log."""


class PackedScorer:
    """The `Scorer` of a CPU or a GPU, which needs no fixed shapes."""

    def __init__(self, job: Job, policy: Role, reference: Role) -> None:
        self.network = policy.network
        self.memory = MemoryPlan([policy, reference], job.longest(policy.network), job.options.training)

    def micro_batches(self, role: Role, examples: Sequence[Example]) -> Iterable[list[int]]:
        return self.memory.micro_batches(role.activate(), examples)

    def log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        lengths = [len(answer) for _, answer in sequences_of(examples)]
        return torch.stack([answer.sum() for answer in role.activate().score(examples).log_probs.split(lengths)])

    def token_log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        return role.activate().score(examples).log_probs.cpu()

    def put(self, rows: Tensor) -> Tensor:
        return rows.to(self.network.device, non_blocking=True)

    def device_metrics(self) -> dict[str, float]:
        return {}


@torch.no_grad()
def answer_log_probs(scorer: Scorer, role: Role, examples: Sequence[Example]) -> list[list[float]]:
    """Returns a list for each example, with the summed log-probability of each answer.

    The processes share the work, and all get the result.
    """
    own = own_shard(examples)

    def compute() -> list[list[float]]:
        outputs = []
        for group in scorer.micro_batches(role, own):
            outputs.append((group, scorer.log_probs(role, [own[index] for index in group])))
        results: dict[int, list[float]] = {}
        # `tolist` waits for the device, so it comes only after all passes have been queued.
        for group, output in outputs:
            values = iter(output.tolist())
            for index in group:
                results[index] = list(itertools.islice(values, len(own[index].answers)))
        return [results[index] for index in range(len(own))]

    return gather_shards(scorer.memory.retrying(compute))


@torch.no_grad()
def answer_predictions(scorer: Scorer, role: Role, items: Sequence[Item]) -> Predictions:
    """Returns a tensor of token log-probabilities for each answer of the items, in their order."""
    examples = [item.example for item in items]

    def compute() -> Predictions:
        results: dict[tuple[int, int], Tensor] = {}  # by the example's index and the answer's index
        for group in scorer.micro_batches(role, examples):
            keys = [(index, answer) for index in group for answer in range(len(examples[index].answers))]
            lengths = [len(examples[index].answers[answer]) for index, answer in keys]
            log_probs = scorer.token_log_probs(role, [examples[index] for index in group])
            results |= zip(keys, log_probs.split(lengths), strict=True)
        return [results[key] for key in sorted(results)]

    return scorer.memory.retrying(compute)


class Comparison(NamedTuple):
    """A chosen and a rejected answer of one item. Both fields are [chosen, rejected]."""

    sides: list[int]  # the answers' indices. A lone answer's index fills both sides
    present: list[bool]  # a lone answer is present only as chosen if it is good, and only as rejected if it is bad


def comparisons(ranks: Sequence[float]) -> list[Comparison]:
    """Returns each pair of answers whose ranks differ. `ranks` must be in falling order: higher is better.

    A lone answer's rank is 1 if it is good, and 0 if it is bad.
    """
    if len(ranks) == 1:
        is_good = bool(ranks[0])
        return [Comparison(sides=[0, 0], present=[is_good, not is_good])]
    pairs = itertools.combinations(range(len(ranks)), 2)
    return [
        Comparison(sides=[first, second], present=[True, True])
        for first, second in pairs
        if ranks[first] > ranks[second]
    ]


def mean_chosen_length(item: Item) -> float:
    """Averages the chosen answer's length over the item's comparisons. A lone bad answer gives 0."""
    compared = comparisons(item.ranks)
    return sum(len(item.example.answers[sides[0]]) for sides, present in compared if present[0]) / len(compared)


class Pairs(NamedTuple):
    """The comparisons of a micro-batch. The first four fields are [pairs, 2]: the chosen and the rejected side."""

    answer_indices: Tensor  # among the micro-batch's answers
    present: Tensor  # 1, or 0 for the side that a lone answer lacks
    lengths: Tensor
    reference: Tensor  # log-probabilities
    weights: Tensor  # in the mean over a batch's items
    margins: Tensor  # that the data asks for
    constants: dict[str, Tensor]  # the step's numbers, as tensors so that a new value costs a TPU no compilation
    owners: list[int]  # each comparison's item, by its place in the batch


def pair_table(
    batch: ItemBatch,
    batch_size: int,
    put: Callable[[Tensor], Tensor],
    reference: Tensor | None = None,
    **constants: float,
) -> Pairs:
    """Builds a micro-batch's `Pairs` on the host, and has `put` move the numbers to the device in one transfer.

    `batch` is the micro-batch, and `batch_size` counts the items of the whole batch. `reference` has the reference's
    log-probabilities, [items, answers]. A NaN marks a log-probability that was never computed, and becomes 0.
    """
    rows: list[dict[str, Sequence[float]]] = []
    owners = []
    answers_before = 0
    for index, item in enumerate(batch.items):
        compared = comparisons(item.ranks)
        for sides, present in compared:
            row: dict[str, Sequence[float]] = {
                "answer_indices": [answers_before + side for side in sides],
                "present": present,
                "lengths": [len(item.example.answers[side]) for side in sides],
                "reference": [0, 0] if reference is None else reference[index, sides].nan_to_num().tolist(),
                "weights": [1 / batch_size / len(compared)],
                "margins": [item.margin],
            }
            owners.append(batch.indices[index])
            rows.append(row | {name: [value] for name, value in constants.items()})
        answers_before += len(item.ranks)

    # The fields travel side by side in one table, which is then sliced by each field's width.
    table = put(torch.tensor([list(itertools.chain(*row.values())) for row in rows]))
    widths = [len(cells) for cells in rows[0].values()]
    ends = itertools.accumulate(widths)
    fields = {name: table[:, end - width : end] for name, width, end in zip(rows[0], widths, ends, strict=True)}
    return Pairs(
        answer_indices=fields["answer_indices"].long(),
        present=fields["present"],
        lengths=fields["lengths"].clamp(min=1),  # a row of padding has length 0
        reference=fields["reference"],
        weights=fields["weights"][:, 0],
        margins=fields["margins"][:, 0],
        constants={name: fields[name][:, 0] for name in constants},
        owners=owners,
    )


# ---- src/public.py ---------------------------------------------------------------------------------------------------
# What a script may import. docs/recipes.md says what each name is for.

__all__ = [
    "COUNT",
    "NON_NEGATIVE",
    "POSITIVE",
    "REWARD_NOTES",
    "RL_GROUPS",
    "RL_HELPS",
    "RL_WITHOUT",
    "SHARE",
    "SWITCH",
    "Critic",
    "DataKind",
    "Episode",
    "Evaluation",
    "Example",
    "Finding",
    "Hardware",
    "Item",
    "ItemBatch",
    "Job",
    "Lengths",
    "MemoryPlan",
    "MicroBatch",
    "Optimizer",
    "Options",
    "Outcome",
    "PackedScorer",
    "Pairs",
    "PolicyUpdate",
    "Probes",
    "Recipe",
    "Role",
    "RoleFiles",
    "Roles",
    "RolloutLoop",
    "Run",
    "SamplingOptions",
    "Scorer",
    "Scores",
    "StepLimit",
    "Tally",
    "Targets",
    "Teacher",
    "TeacherFiles",
    "TeacherOptions",
    "TrainingSample",
    "UserError",
    "ValueOptions",
    "Watch",
    "answer_log_probs",
    "answer_predictions",
    "bounded",
    "evaluate_loss",
    "execute",
    "finish",
    "flag",
    "gather",
    "held_out_kl",
    "kl_divergence",
    "make_head",
    "mean_chosen_length",
    "mean_of_known",
    "open_run",
    "own_micro_batches",
    "pair_table",
    "policy_loss",
    "process_count",
    "read_rewards",
    "read_rl_job",
    "read_supervised_job",
    "say",
    "spelled",
    "token_predictions",
]
