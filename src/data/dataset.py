"""A run's training and held-out items: reading them once, splitting them and hashing them.

An item is one tokenized example with its labels, and a row of a SQLite table. `items.fact(name)` gives one number for
each item, without loading any. A source is one of the files, folders or data sets that --data names. A question is
a prompt without its system message.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from src.data.cache import TokenCache, cache_key
from src.data.chat import Chat
from src.data.encoding import Encoder
from src.data.exporting import export_data, show_first
from src.data.items import Items, ItemTable
from src.data.layouts import DataKind
from src.data.reader import Reader
from src.data.tokenizing import tokenize, worker_count
from src.errors import NothingToTrain, say
from src.options import DataOptions
from src.sequences import hash_arrays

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
