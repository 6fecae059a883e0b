"""From a file, a folder or a Hub data set to records: one dict a row.

`wanted` says which split and configuration of the source to read.
"""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from src.data.json_files import read_json
from src.data.selection import FILE_KINDS, Selection, find_files, glob_files, kind_of
from src.data.tables import read_table
from src.errors import UserError, shows_bars

Record = dict[str, Any]
MAX_RECORD_CHARACTERS = 4_000_000
TOO_LARGE = f"larger than the limit of {MAX_RECORD_CHARACTERS:,} characters a record. Shorten or remove it."
TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")
PATH_OR_GLOB = re.compile(r"^[./~]|[*?[]")


def is_hub_name(source: str) -> bool:
    """Whether the source counts as a Hub data set's name, since it neither exists here nor looks like a path."""
    path = Path(source)
    return not (path.exists() or kind_of(path) in FILE_KINDS or PATH_OR_GLOB.search(source))


def is_saved_dataset(path: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    is_one_split = (path / "state.json").exists() and (path / "dataset_info.json").exists()
    return is_one_split or (path / "dataset_dict.json").exists()


def read_records(source: str, wanted: Selection) -> Iterator[Any]:
    """Yields the records of a Hub data set, a saved data set, a file, a folder or a glob."""
    path = Path(source)
    if is_hub_name(source) or is_saved_dataset(path):
        yield from read_dataset(source, wanted)
    elif path.is_file():
        yield from read_file(path, wanted)
    else:
        for file in find_files(path, wanted):
            try:
                yield from read_file(file, wanted._replace(split=None))  # `find_files` has picked the split
            except UserError as error:
                raise UserError(f"{file.name}: {error}") from error


def source_files(source: str, wanted: Selection) -> list[Path]:
    """Lists every file that the source's records may depend on. A Hub data set gives its cache files."""
    path = Path(source)
    if is_hub_name(source):
        return [Path(file["filename"]) for file in open_dataset(source, wanted).cache_files]
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file() and kind_of(file) in (*FILE_KINDS, ".arrow"))
    if path.is_file():
        return [path]
    return sorted(glob_files(path))


def read_file(path: Path, wanted: Selection) -> Iterator[Any]:
    """Yields a file's records.

    The standard library reads text files, since `datasets` changes the type of strings such as "007" and dates.
    """
    kind = kind_of(path)
    if kind not in FILE_KINDS:
        raise UserError(f"unknown kind of file. Use one of {', '.join(FILE_KINDS)}; the text ones also as .gz.")
    if kind == ".parquet":
        yield from read_dataset(str(path), wanted)
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if kind in (".csv", ".tsv"):
                yield from read_table(file, wanted, MAX_RECORD_CHARACTERS)
            else:
                yield from read_json(file, wanted)
    except UnicodeDecodeError as error:
        raise UserError('the file is not UTF-8 text. Save it as UTF-8, which in Excel is "CSV UTF-8".') from error


def open_dataset(source: str, wanted: Selection) -> Any:
    """Opens a Hub data set, a Parquet file or a `save_to_disk` folder with `datasets`, at the wanted split."""
    import datasets  # slow to import, and most runs read a text file

    if not shows_bars():
        datasets.disable_progress_bars()
    path = Path(source)
    if not path.exists():
        return datasets.load_dataset(source, wanted.config, split=wanted.split_name)
    dataset = datasets.Dataset.from_parquet(str(path)) if path.is_file() else datasets.load_from_disk(path)
    if isinstance(dataset, datasets.DatasetDict):
        return dataset[wanted.pick(dataset)]
    wanted.refuse_split()  # raises an error only if the user has asked for a split
    return dataset


def without_padding_fields(value: Any, feature: Any, in_tools: bool = False) -> Any:
    """Returns the value without the null fields in its tools and tool calls.

    Arrow gives all dicts of a column the same keys, so {"a": 1} and {"b": 2} come back as {"a": 1, "b": None} and
    {"a": None, "b": 2}. A value that is stored as JSON text has no such padding, so its nulls stay.

    `feature` is the value's type in `datasets`. `in_tools` says that the value lies within one of TOOL_FIELDS.
    """
    if isinstance(feature, dict) and isinstance(value, dict):
        fields = {}
        for name, part in value.items():
            is_padding = in_tools and part is None
            if not is_padding:
                fields[name] = without_padding_fields(part, feature[name], in_tools or name in TOOL_FIELDS)
        return fields
    if hasattr(feature, "feature") and isinstance(value, list):  # a list type's `feature` is the type of its items
        return [without_padding_fields(part, feature.feature, in_tools) for part in value]
    return value


def read_dataset(source: str, wanted: Selection) -> Iterator[Record]:
    """Yields the records of a source that `datasets` opens, without the nulls that Arrow adds to tools."""
    dataset = open_dataset(source, wanted)
    features = dataset.features
    has_tool_fields = any(f"'{name}'" in str(features) for name in TOOL_FIELDS)  # at any depth
    if not has_tool_fields:
        yield from dataset
        return
    for record in dataset:
        yield without_padding_fields(record, features)
