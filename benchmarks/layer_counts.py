"""The operators and bytes of one layer on the GPU path, counted on a CPU over the tests' stand-ins for its kernels.

python -m benchmarks.counts

The model has the proportions of Llama-3.1-8B or Qwen3-4B at an eighth of the width. A layer is the difference between
a model of three and one of two.
"""

import contextlib
import importlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import transformers

import common
import train_dpo
import train_grpo
from benchmarks import grpo, harness
from benchmarks.counts import Counts, Totals

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "vocab_size": 1024, "eos_token_id": 2}
WIDTHS = {"llama": (512, 1792), "qwen3": (320, 1216)}
RESPONSE_TOKENS = 256


def save_model(kind: str, layers: int, text: str, folder: Path) -> str:
    width, mlp_width = WIDTHS[kind]
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=4096, **sizes, **HEADS)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    harness.make_tokenizer([text], config.vocab_size).save_pretrained(folder)
    return str(folder)


def count_training_pass(flags: list[str], patch: pytest.MonkeyPatch) -> np.ndarray:
    counter, accumulate = Counts(), common.Optimizer.accumulate

    def counted(*inputs: Any) -> object:
        with counter:
            return accumulate(*inputs)

    patch.setattr(common.Optimizer, "accumulate", counted)
    train_dpo.main(flags)
    return counter.totals


def count_decoding_step(flags: list[str], patch: pytest.MonkeyPatch) -> np.ndarray:
    """The last of a group's, as a graph would record it. Its attention bytes are for each needed slot."""
    counter, step, attend = Counts(), common.GroupDecoder.step, common.DecodingStep.attend
    needed_slots: list[int] = []

    def counted(decoder: Any, running: np.ndarray, lengths: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        if len(running) < grpo.SAMPLES or lengths[0] == 1:  # a check at the start, or the step that makes the cache
            return step(decoder, running, lengths, *rest)
        if lengths[0] < RESPONSE_TOKENS:  # what the cache holds doesn't change the count
            return np.zeros((len(running), common.DRAWN_FIELDS))
        needed_slots.append(decoder.prompt_lengths.sum() + lengths.sum())
        with counter:
            step(decoder, running, lengths, *rest)
        raise common.NothingToTrain

    def attending(*inputs: Any) -> torch.Tensor:
        counter.attention_weight = 1 / needed_slots[0] if needed_slots else 0
        output = attend(*inputs)
        counter.attention_weight = 0
        return output

    patch.setattr(common.GroupDecoder, "step", counted)
    patch.setattr(common.DecodingStep, "attend", attending)
    patch.setattr(common, "try_without_waiting", lambda work: (work(), False))
    patch.setattr(common, "stop_ids", lambda *_: [])
    sampling = f"--batch-size 8 --max-new-tokens {RESPONSE_TOKENS + 1} --reward-function {grpo.__file__}:by_place"
    train_grpo.main([*flags, *sampling.split()])
    return counter.totals


def layer_counts(kind: str, count: Any) -> Totals:
    sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
    totals = []
    for layers in (2, 3):
        with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
            folder = Path(name)
            data = harness.made_up_pairs("short-turns", folder)
            data.write_text("".join(data.read_text().splitlines(keepends=True)[:2]))
            flags = ["--base", save_model(kind, layers, data.read_text(), folder / "base"), "--data", str(data)]
            flags += f"--output {folder}/out --max-steps 1 --lr 1e-6 --eval-fraction 0 --show-samples 0".split()
            with importlib.import_module("stand_ins").gpu(patch), contextlib.redirect_stdout(io.StringIO()):
                totals.append(count(flags, patch))
    return Totals(*(totals[1] - totals[0]))


def show_layers() -> None:
    common.set_up_libraries()
    needed = 2 * HEADS["head_dim"] * torch.bfloat16.itemsize
    for kind in WIDTHS:
        training = layer_counts(kind, count_training_pass)
        megabytes = training.other_bytes / 1e6
        print(f"{kind}, a DPO pass: {training.operators:.0f} operators, {megabytes:.1f} MB beside products")
        decoding = layer_counts(kind, count_decoding_step)
        print(
            f"{kind}, a decoding step: {decoding.operators:.0f} operators, and in attention "
            f"{decoding.attention_bytes:.0f} bytes for each needed slot and key head, against {needed}"
        )
