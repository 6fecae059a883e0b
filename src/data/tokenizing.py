"""Tokenizes records on all cores, into a table of items. An item is one tokenized example."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from src.data.encoding import EncodedChunk, Encoder
from src.data.items import Items, ItemTable
from src.data.messages import Conversation
from src.data.notes import DROPPED
from src.data.reader import REPEATED, Reader
from src.errors import UserError
from src.libraries import replaced
from src.sequences import chunked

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
