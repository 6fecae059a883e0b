"""Count the work in one step of a script, which needs no GPU: operators, bytes moved, FLOPs and waits for the device.

python -m benchmarks.counts train_dpo --base MODEL --data pairs.jsonl

The flags go to the script. A step is the difference between a run of two steps and a run of one, at a fixed rate.
Without a script, it counts one layer on the GPU path instead.
"""

import contextlib
import importlib
import io
import os
import sys
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.addmm_)
READS = {"item", "tolist", "cpu", "nonzero", "unique", "equal", "__bool__", "__float__", "__int__", "__index__"}


class Totals(NamedTuple):
    operators: float
    bytes: float
    other_bytes: float  # outside the products with weights
    attention_bytes: float
    flops: float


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


class Counts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.totals = np.zeros(len(Totals._fields))
        self.attention_weight = 0.0  # with which the current operators count as attention

    def __torch_dispatch__(self, op: Any, types: object, inputs: Any = (), options: Any = None) -> object:
        options = options or {}
        output = op(*inputs, **options)
        if not op.is_view and op is not aten._unsafe_view.default:
            moved = moved_bytes(op, inputs, options, output)
            other = 0 if op.overloadpacket in PRODUCTS else moved
            formula = flop_registry.get(aten.addmm if op.overloadpacket is aten.addmm_ else op.overloadpacket)
            flops = formula(*inputs, **options, out_val=output) if formula else 0
            self.totals += Totals(1, moved, other, other * self.attention_weight, flops)
        return output


class Waits(TorchFunctionMode):
    """The lines at which a GPU run would wait. It follows which tensors would be on the device: the weights, what is
    made or moved there, and all that is computed from those."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: Counter[str] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        output, inputs = function(*args, **kwargs), tree_leaves((args, kwargs))
        there = [part for part in inputs if isinstance(part, torch.nn.Parameter) or hasattr(part, "on_device")]
        arrives = not there and any(isinstance(part, torch.device) for part in inputs)
        blocks = arrives and name in ("to", "tensor", "as_tensor") and not kwargs.get("non_blocking")
        masks = name == "__getitem__" and any(part.dtype == torch.bool for part in there[1:])
        if blocks or masks or (there and name in READS):
            caller = sys._getframe(1)
            self.lines[f"{name} in {os.path.basename(caller.f_code.co_filename)}, {caller.f_code.co_name}"] += 1
        if name == "cpu":
            return output.view_as(output)  # another object, without the mark
        if arrives:
            output = output.view_as(output) if name == "to" else output
        for part in tree_leaves(output) if there or arrives else ():
            if isinstance(part, torch.Tensor):
                part.on_device = True  # type: ignore[attr-defined]
        return output


def main() -> None:
    if len(sys.argv) == 1:
        return importlib.import_module("benchmarks.layer_counts").show_layers()  # it imports this module
    script, *flags = sys.argv[1:]
    totals, lines = [], []
    quiet = ["--eval-fraction", "0", "--lr", "1e-6"]
    if script != "train_reward":
        quiet += ["--show-samples", "0"]
    for steps in (1, 2):
        with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
            module = importlib.import_module(script)
            with Counts() as counts, Waits() as waits:
                module.main([*flags, *quiet, "--max-steps", str(steps), "--output", output])
        totals.append(counts.totals)
        lines.append(waits.lines)
    step = Totals(*(totals[1] - totals[0]))
    waiting = lines[1] - lines[0]
    work = f"{step.operators:,.0f} operators, {step.bytes / 1e9:.2f} GB moved, {step.flops / 1e9:.2f} GFLOP"
    print(f"{work}, {waiting.total()} waits")
    for line, count in waiting.most_common():
        print(f"{count:6} {line}")


if __name__ == "__main__":
    main()
