"""Token sequences, and the examples that a forward pass takes."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
Tokens = np.ndarray  # one sequence of ids, as int32: an eighth of a list's memory
NO_ANSWER = (np.zeros(1, np.int32),)  # as an example's answers, asks for the state after the prompt's last token


class Example(NamedTuple):
    prompt: Tokens
    answers: tuple[Tokens, ...]


def sequences_of(examples: Sequence[Example]) -> list[tuple[Tokens, Tokens]]:
    return [(prompt, answer) for prompt, answers in examples for answer in answers]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    different = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(different, min(len(first), len(second)))


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def shuffled_epochs(count: int, seed: int) -> Iterator[list[int]]:
    generator = np.random.default_rng(seed)
    return (generator.permutation(count).tolist() for _ in itertools.count())


def mean_of_known(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / max(len(known), 1)


def hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes() + b"end")
    return digest.hexdigest()[:16]
