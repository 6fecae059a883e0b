"""Token sequences, and the examples that a forward pass takes."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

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
