"""Tokenized examples, held in a database so that memory doesn't grow with the data."""

import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from src.data.messages import Conversation
from src.sequences import Example, Tokens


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
