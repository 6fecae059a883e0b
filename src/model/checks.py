"""Every faster path is compared with the model's own forward at the start, and stays off if it fails or differs.

The probe is a few short examples cut from PROBE_TEXT, on which those comparisons run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from src.devices import is_gpu
from src.errors import first_line, say
from src.sequences import Example, Tokens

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
