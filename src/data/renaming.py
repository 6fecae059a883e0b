"""From a record as the file has it to the column names that we know, such as `prompt`, with --columns applied.

In --columns ours=theirs, `ours` is a name that we know, and `theirs` is the file's. In data of the kind TASKS, which
is for RL, `ours` may also be any name that a reward function reads.
"""

import contextlib
from typing import Any

from src.data.layouts import CONTEXT_COLUMNS, PROMPT_COLUMNS, DataKind, column_name, is_known_column
from src.data.messages import Unusable, unpack
from src.data.records import MAX_RECORD_CHARACTERS, TOO_LARGE, Record
from src.errors import UserError


def read_renames(columns: str | None, data_kind: DataKind) -> dict[str, str]:
    """Parses --columns into a map from ours to theirs. `context=` maps to "", which leaves `context` out."""
    if not columns:
        return {}
    renames = {}
    for item in columns.split(","):
        ours, equals_sign, theirs = map(column_name, item.partition("="))
        is_for_reward = data_kind == DataKind.TASKS and ours.isidentifier()
        if not equals_sign or not (is_known_column(ours) or is_for_reward):
            raise UserError(f"--columns: can't read {item!r}. Write it as prompt=text,chosen=a,rejected=b.")
        renames[ours] = theirs
    return renames


def cell_at(value: Any, path: str) -> Any:
    """Looks up a column's name, or a dotted path such as "answers.0.text". Returns None if nothing is there."""
    if isinstance(value, str):
        with contextlib.suppress(Unusable):
            value = unpack(value)  # the text may be JSON, or Python's notation
    if isinstance(value, list):
        value = {str(index): part for index, part in enumerate(value)}
    if not isinstance(value, dict):
        return None
    cells = {column_name(str(name)): cell for name, cell in value.items()}
    outer, is_nested, inner = path.partition(".")
    if path in cells or not is_nested:
        return cells.get(path)
    return cell_at(cells.get(outer), inner)


class Renaming:
    """Applies --columns."""

    def __init__(self, columns: str | None, data_kind: DataKind) -> None:
        """`columns` is the value of --columns."""
        self.data_kind = data_kind
        self.renames = read_renames(columns, data_kind)
        self.named = frozenset(ours for ours, theirs in self.renames.items() if theirs)  # our names that get a value
        # The file's column names that `normalize` removes: `text` for prompt=text, and `context` for context=
        self.replaced = {theirs or ours for ours, theirs in self.renames.items() if is_known_column(ours)}

    def header_score(self, cells: list[str]) -> int:
        """Counts the known column names among a line's cells. The count serves to find a table's header line."""
        names = set(map(column_name, cells)) - {""}
        return sum(is_known_column(name) or name in self.renames.values() for name in names)

    def normalize(self, number: int, record: object) -> Record:
        """Checks a record, and returns it with snake_case column names and with --columns applied.

        `number` names the record in an error.
        """
        if not isinstance(record, dict):
            raise UserError(f"expected records with named columns, such as prompt, but record {number} has none.")
        if sum(len(str(value)) for value in record.values()) > MAX_RECORD_CHARACTERS:
            raise UserError(f"record {number} is {TOO_LARGE}")
        names = [name for name in record if name.strip()]
        columns = {column_name(name): record[name] for name in names}
        if len(columns) < len(names):
            raise UserError(f"record {number} has column names that differ only in case or spaces. Rename one.")
        if not self.renames:
            return columns
        kept = {name: value for name, value in columns.items() if name not in self.replaced}
        return kept | self.named_cells(columns)

    def named_cells(self, record: Record) -> Record:
        """Returns the cells that --columns names, under our names."""
        names = set(map(column_name, record))
        cells = {}
        for ours, theirs in self.renames.items():
            if not theirs:
                continue
            cell = cell_at(record, theirs)
            if cell is not None or theirs in names:
                cells[ours] = cell
        return cells

    def absent_from(self, records: list[Record]) -> set[str]:
        """Returns each `theirs` of --columns that none of the records has."""
        absent = {self.renames[ours] for ours in self.named}
        for record in records:
            absent -= {self.renames[ours] for ours in self.named_cells(record)}
        return absent

    def for_rewards(self, record: Record) -> Record:
        """Returns the record as the file has it, plus the columns that --columns adds for a reward.

        Names that only say how to build the prompt, as in prompt=text or system=rules, are not added.
        """
        if self.data_kind != DataKind.TASKS or not self.renames:
            return record
        of_the_prompt = {*PROMPT_COLUMNS, *CONTEXT_COLUMNS}
        added = {name: cell for name, cell in self.named_cells(record).items() if name not in of_the_prompt}
        return record | added
