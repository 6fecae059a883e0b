"""Count the work in one step of a script, which needs no GPU: operators, bytes moved, FLOPs and waits for the device.

python -m benchmarks.counts train_dpo --base MODEL --data pairs.jsonl

The flags go to the script. A step is the difference between a run of two steps and a run of one, at a fixed rate.
"""

import contextlib
import importlib
import io
import os
import sys
import tempfile
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

READS = {"item", "tolist", "cpu", "nonzero", "unique", "equal", "__bool__", "__float__", "__int__", "__index__"}


class Counts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.totals = np.zeros(3)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **(kwargs or {}))
        if not op.is_view:
            moved = sum(leaf.nbytes for leaf in tree_leaves((args, output)) if isinstance(leaf, torch.Tensor))
            formula = flop_registry.get(op.overloadpacket)
            self.totals += (1, moved, formula(*args, **(kwargs or {}), out_val=output) if formula else 0)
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
    script, *flags = sys.argv[1:]
    totals, lines = [], []
    quiet = ["--eval-fraction", "0", "--lr", "1e-6", *["--show-samples", "0"] * (script != "train_reward")]
    for steps in (1, 2):
        with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
            module = importlib.import_module(script)
            with Counts() as counts, Waits() as waits:
                module.main([*flags, *quiet, "--max-steps", str(steps), "--output", output])
        totals.append(counts.totals)
        lines.append(waits.lines)
    (launches, moved, flops), waiting = totals[1] - totals[0], lines[1] - lines[0]
    print(f"{launches:,.0f} operators, {moved / 1e9:.2f} GB moved, {flops / 1e9:.2f} GFLOP, {waiting.total()} waits")
    for line, count in waiting.most_common():
        print(f"{count:6} {line}")


if __name__ == "__main__":
    main()
