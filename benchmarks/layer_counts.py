"""The operators and bytes of one layer on the GPU path, counted on a CPU over the tests' stand-ins for its kernels.

python -m benchmarks.layer_counts

The model has the proportions of Llama-3.1-8B or Qwen3-4B at an eighth of the width. A layer is the difference between
a model of three and one of two.
"""

import contextlib
import importlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import common
import train_dpo
import train_grpo
from benchmarks import grpo, harness

aten = torch.ops.aten
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "vocab_size": 1024, "eos_token_id": 2}
WIDTHS = {"llama": (512, 1792), "qwen3": (320, 1216)}
PRODUCTS = (aten.mm, aten.addmm, aten.addmm_)
RESPONSE_TOKENS = 256


class LayerCounts(NamedTuple):
    operators: float
    other_bytes: float  # outside the products with weights
    attention_bytes: float


def tensor_bytes(parts: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(parts) if isinstance(leaf, torch.Tensor))


def moved_bytes(op: Any, inputs: Any, options: dict[str, Any], output: object) -> int:
    """Most operators read their inputs and write their outputs whole. A cache is touched only in part."""
    if op.overloadpacket in (aten.index_copy_, aten.index_put_):
        return 2 * tensor_bytes(inputs[1:])
    if options.get("seqused_k") is not None:
        query, keys, values, query_starts = inputs[:4]
        slots = int(options["seqused_k"][query_starts.diff() > 0].sum())
        return tensor_bytes((query, output)) + slots * tensor_bytes((keys[0], values[0]))
    if op._schema.is_mutable and "copy" in str(op):
        return tensor_bytes(inputs)
    return tensor_bytes((inputs, output))


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.totals = np.zeros(len(LayerCounts._fields))
        self.is_attending = False

    def __torch_dispatch__(self, op: Any, types: object, inputs: Any = (), options: Any = None) -> object:
        output = op(*inputs, **(options or {}))
        if not op.is_view and op is not aten._unsafe_view.default:
            moved = 0 if op.overloadpacket in PRODUCTS else moved_bytes(op, inputs, options or {}, output)
            self.totals += (1, moved, moved if self.is_attending else 0)
        return output


def save_model(kind: str, layers: int, text: str, folder: Path) -> str:
    width, mlp_width = WIDTHS[kind]
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=4096, **sizes, **HEADS)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    harness.make_tokenizer([text], config.vocab_size).save_pretrained(folder)
    return str(folder)


def count_training_pass(flags: list[str], patch: pytest.MonkeyPatch) -> np.ndarray:
    counter, accumulate = Counter(), common.Optimizer.accumulate

    def counted(*inputs: Any) -> object:
        with counter:
            return accumulate(*inputs)

    patch.setattr(common.Optimizer, "accumulate", counted)
    train_dpo.main(flags)
    return counter.totals


def count_decoding_step(flags: list[str], patch: pytest.MonkeyPatch) -> np.ndarray:
    """The last of a group's, as a graph would record it. Its attention bytes are for each needed slot."""
    counter, step, attend = Counter(), common.GroupDecoder.step, common.DecodingStep.attend

    def counted(decoder: Any, running: np.ndarray, lengths: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        if len(running) < grpo.SAMPLES or lengths[0] == 1:  # a check at the start, or the step that makes the cache
            return step(decoder, running, lengths, *rest)
        if lengths[0] < RESPONSE_TOKENS:  # what the cache holds doesn't change the count
            return np.zeros((len(running), common.DRAWN_FIELDS))
        with counter:
            step(decoder, running, lengths, *rest)
        counter.totals[-1] /= decoder.prompt_lengths.sum() + lengths.sum()
        raise common.NothingToTrain

    def attending(*inputs: Any) -> torch.Tensor:
        counter.is_attending = True
        output = attend(*inputs)
        counter.is_attending = False
        return output

    patch.setattr(common.GroupDecoder, "step", counted)
    patch.setattr(common.DecodingStep, "attend", attending)
    patch.setattr(common, "try_without_waiting", lambda work: (work(), False))
    patch.setattr(common, "stop_ids", lambda *_: [])
    sampling = f"--batch-size 8 --max-new-tokens {RESPONSE_TOKENS + 1} --reward-function {grpo.__file__}:by_place"
    train_grpo.main([*flags, *sampling.split()])
    return counter.totals


def layer_counts(kind: str, count: Any) -> LayerCounts:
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
    return LayerCounts(*(totals[1] - totals[0]))


def main() -> None:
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


if __name__ == "__main__":
    main()
