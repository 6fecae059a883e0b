"""The records of a JSON file: one a line, in an array, or in one object."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from src.data.selection import SPLITS, Selection
from src.errors import UserError

WRAPPERS = ("data", "records", "rows", "examples", "items", "samples", "pairs", "dataset", "instances")
VALUE_START = re.compile(r"[^\s,]")


def read_json(file: TextIO, wanted: Selection) -> Iterator[Any]:
    """Yields the records of a JSON or JSONL file. If the file holds splits, only the `wanted` split is read."""
    values = json_values(file)
    head = list(itertools.islice(values, 2))  # enough to tell whether the file is one value
    lone_object = head[0] if len(head) == 1 and isinstance(head[0], dict) else None
    if lone_object and holds_splits(lone_object):
        yield from lone_object[wanted.pick(lone_object)]
        return
    wanted.refuse_split()  # raises an error only if the user has asked for a split
    if lone_object:
        yield from unwrap(lone_object)
        return
    for value in itertools.chain(head, values):
        if isinstance(value, list):
            yield from value
        else:
            yield value


def json_values(file: TextIO) -> Iterator[Any]:
    """Parses one JSON value a line. From the first line that fails to parse, the rest is parsed as one text."""
    lines_before = 0
    try:
        for line in file:
            try:
                if line.strip():
                    yield json.loads(line)
            except json.JSONDecodeError:
                yield from values_in_text((line + file.read()).rstrip())
                return
            lines_before += 1
    except json.JSONDecodeError as error:
        where = f"line {lines_before + error.lineno}, column {error.colno}"
        raise UserError(f"{where}: {error.msg}. Expected JSON objects, in an array or one after another.") from error
    except RecursionError as error:
        raise UserError(f"line {lines_before + 1}: nested too deeply to be a record.") from error


def values_in_text(text: str) -> Iterator[Any]:
    """Parses JSON values that have spaces or commas between them."""
    decoder = json.JSONDecoder()
    end = 0
    while found := VALUE_START.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        yield value


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def holds_splits(value: dict[str, Any]) -> bool:
    """Whether the object is like {"train": [...], "test": [...]}."""
    return not value.keys().isdisjoint(SPLITS) and all(isinstance(part, list) for part in value.values())


def is_column(value: object) -> bool:
    """Whether the value is a list with an entry for each record, and not one record's messages."""
    return isinstance(value, list) and not (value and is_message(value[0]))


def unwrap(value: dict[str, Any]) -> list[Any]:
    """Returns the records of a file that is one object: a wrapper, one of pandas' layouts, or a single record."""
    # {"columns": ["prompt"], "data": [["Hi"]]}
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]

    # {"data": [{"prompt": "Hi"}]}
    for name, part in value.items():
        is_records = is_column(part) and all(isinstance(record, dict) for record in part)
        if is_records and (name.lower() in WRAPPERS or len(value) == 1):
            return part

    parts = list(value.values())
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        # {"prompt": {"0": "Hi"}}
        if all(key.isdigit() for key in parts[0]):
            return [{name: column[row] for name, column in value.items()} for row in parts[0]]
        # {"first": {"prompt": "Hi"}}
        if not is_message(parts[0]):
            return parts

    # {"prompt": ["Hi"]}
    if all(is_column(part) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return [value]
