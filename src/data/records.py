"""From any container to dictionaries."""

import csv
import glob
import gzip
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from src.errors import UserError, say, shows_bars

Record = dict[str, Any]
MAX_RECORD_CHARACTERS = 4_000_000
TOO_LARGE = f"larger than the limit of {MAX_RECORD_CHARACTERS:,} characters a record. Shorten or remove it."
FILE_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")
WRAPPERS = ("data", "records", "rows", "examples", "items", "samples", "pairs", "dataset", "instances")


class Selection(NamedTuple):
    """Which part of a source is wanted."""

    flag: str
    split: str | None  # as given
    default_split: str
    config: str | None
    header_score: Callable[[list[str]], int]  # how many of a row's cells are known column names

    def pick(self, names: Collection[str]) -> str:
        if (split := self.split or self.default_split) not in names:
            raise UserError(f"no split {split!r}. Pick one of {', '.join(map(str, names))} with {self.flag}.")
        return split

    def refuse_split(self) -> None:
        if self.split == self.default_split:
            say(f"{self.flag} has no effect on data without splits.")
        elif self.split:
            raise UserError(f"this has no splits, so {self.flag} {self.split} can't apply. Name that split's file.")


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_hub_name(source: str) -> bool:
    path = Path(source).expanduser()
    return not (path.exists() or kind_of(path) in FILE_KINDS or re.search(r"^[./~]|[*?[]", source))


def read_records(source: str, wanted: Selection) -> Iterator[Any]:
    path = Path(source).expanduser()
    if is_hub_name(source) or (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        yield from read_dataset(source, wanted)
    elif path.is_file():
        yield from read_file(path, wanted)
    else:
        for file in find_files(path, wanted):
            try:
                yield from read_file(file, wanted._replace(split=None))
            except UserError as error:
                raise UserError(f"{file.name}: {error}") from error


def source_files(source: str, wanted: Selection) -> list[Path]:
    """All on which the source's records may depend. A Hub data set's are those that `datasets` has made of it."""
    path = Path(source).expanduser()
    if is_hub_name(source):
        return [Path(file["filename"]) for file in open_dataset(source, wanted).cache_files]
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file() and kind_of(file) in (*FILE_KINDS, ".arrow"))
    if path.is_file():
        return [path]
    return sorted(Path(name) for name in glob.glob(str(path), recursive=True) if os.path.isfile(name))


def split_named(name: str) -> str | None:
    found = re.search(rf"(?<![a-z])({'|'.join(SPLITS)})(ing)?(?![a-z])", name)
    return found[1] if found else None


def find_files(path: Path, wanted: Selection) -> list[Path]:
    """What a glob matches, or a folder's data files. Where a folder's names tell splits apart, only one is taken."""
    if not path.is_dir():
        wanted.refuse_split()
        files = [Path(name) for name in glob.glob(str(path), recursive=True) if os.path.isfile(name)]
    else:
        names = {file: file.relative_to(path).as_posix().lower() for file in path.rglob("*") if file.is_file()}
        aside = r"(^|/)(\.|__macosx|dataset_info)"
        files = [file for file, name in names.items() if kind_of(file) in FILE_KINDS and not re.search(aside, name)]
        splits = {file: split_named(names[file]) for file in files}
        split, found = wanted.split or wanted.default_split, set(splits.values()) - {None}
        pattern = rf"(?<![a-z]){re.escape(split.lower())}(ing)?(?![a-z])"
        chosen = [file for file in files if re.search(pattern, names[file])]
        chosen += [file for file in files if split == "train" and not splits[file]]
        if not chosen and (wanted.split or len(found) > 1):
            wanted.pick(sorted(map(str, found))) if found else wanted.refuse_split()
        if left := sorted(names[file] for file in set(files) - set(chosen or files)):
            say(f"left out, as not of the split {split}: {', '.join(left[:10])}")
        files = chosen or files
    if not files:
        raise UserError("no such file, and no folder of data files.")
    return sorted(files, key=lambda file: [part.zfill(20) for part in re.split(r"(\d+)", str(file))])


def read_file(path: Path, wanted: Selection) -> Iterator[Any]:
    """Text files go through the standard library, since `datasets` retypes values such as "007" and dates."""
    kind = kind_of(path)
    if kind not in FILE_KINDS:
        raise UserError(f"unknown kind of file. Use one of {', '.join(FILE_KINDS)}; the text ones also as .gz.")
    if kind == ".parquet":
        yield from read_dataset(str(path), wanted)
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield from read_table(file, wanted) if kind in (".csv", ".tsv") else read_json(file, wanted)
    except UnicodeDecodeError as error:
        raise UserError('the file is not UTF-8 text. Save it as UTF-8, which in Excel is "CSV UTF-8".') from error


def json_values(file: Any) -> Iterator[Any]:
    """A line at a time for as long as that works, and then from the rest of the file."""
    before, decoder = 0, json.JSONDecoder()
    try:
        for before, line in enumerate(file):  # noqa: B007
            try:
                yield from [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError:
                text, end = (line + file.read()).rstrip(), 0
                while found := re.compile(r"[^\s,]").search(text, end):
                    value, end = decoder.raw_decode(text, found.start())
                    yield value
    except json.JSONDecodeError as error:
        where = f"line {before + error.lineno}, column {error.colno}"
        raise UserError(f"{where}: {error.msg}. Expected JSON objects, in an array or one after another.") from error
    except RecursionError as error:
        raise UserError(f"line {before + 1}: nested too deeply to be a record.") from error


def read_json(file: Any, wanted: Selection) -> Iterator[Any]:
    values = json_values(file)
    head = list(itertools.islice(values, 2))
    whole_file = head[0] if len(head) == 1 and isinstance(head[0], dict) else {}
    if whole_file.keys() & SPLITS and all(isinstance(part, list) for part in whole_file.values()):
        head = [whole_file[wanted.pick(whole_file)]]
    else:
        wanted.refuse_split()
        head = [unwrap(whole_file)] if whole_file else head
    for value in itertools.chain(head, values):
        yield from value if isinstance(value, list) else [value]


def unwrap(value: dict[str, Any]) -> list[Any]:
    """The records of a file that is one object: a wrapper, one of pandas' layouts, or itself the only record."""

    def is_column(cells: Any) -> bool:
        is_messages = any(isinstance(cell, dict) and cell.keys() & {"role", "from"} for cell in cells[:1])
        return not is_messages

    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    for name, part in value.items():
        is_records = isinstance(part, list) and all(isinstance(record, dict) for record in part) and is_column(part)
        if is_records and (name.lower() in WRAPPERS or len(value) == 1):
            return part
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        if all(key.isdigit() for key in parts[0]):
            return [{name: column[row] for name, column in value.items()} for row in parts[0]]
        if is_column(parts):
            return parts
    if all(isinstance(part, list) and len(part) == len(parts[0]) and is_column(part) for part in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return [value]


def find_header(lines: list[str], wanted: Selection) -> tuple[int, str]:
    """The line that names the columns, below any title, and its separator."""
    candidates = [
        (wanted.header_score(cells := next(csv.reader([line], delimiter=separator))), -index, len(cells), separator)
        for index, line in enumerate(lines)
        for separator in ",;\t|"
        if line.strip(",;\t| \n") and not line.lower().startswith(("sep=", '"sep='))
    ]
    _, index, _, separator = max(candidates, key=lambda entry: entry[:3], default=(0, 0, 0, ","))
    return -index, separator


def has_bare_quotes(rows: Iterable[list[str]]) -> bool:
    """Whether text follows a cell's closing quote, which no program that quotes cells writes."""
    try:
        for _ in rows:
            pass
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def read_table(file: Any, wanted: Selection) -> Iterator[Record]:
    wanted.refuse_split()
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    head = [line[:10_000] for line in itertools.islice(file, 30)]
    skipped, separator = find_header(head, wanted)
    # A space may begin an answer. It belongs to the separator where the header has one after each.
    names = head[skipped].rstrip(f"{separator} \r\n").split(separator)[1:] if head else []
    is_spaced = bool(names) and all(name.startswith(" ") for name in names)

    def parse(**options: Any) -> Any:
        file.seek(0)
        lines = itertools.islice(file, skipped, None)
        return csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True, **options)

    # With tabs, some programs quote cells, as in CSV, and others never do.
    if is_unquoted := separator == "\t" and has_bare_quotes(parse()):
        say("This table doesn't quote its cells, so quotes in it are text.")
    reader = parse(quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header: list[str] = next(rows, [])
        if repeated := {name for name in header if name.strip() and header.count(name) > 1}:
            raise UserError(f"the header must name each column once, but repeats {', '.join(sorted(repeated))}.")
        for row in rows:
            if "".join(header[len(row) :] + row[len(header) :]).strip():
                raise UserError(
                    f"line {skipped + reader.line_num} has {len(row)} cells, but line {skipped + 1} names "
                    f"{len(header)} columns. A cell with {separator!r} or a line break in it must be in quotes."
                )
            if row != header:
                yield dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise UserError(
            f"line {skipped + reader.line_num}: {error}. Check the quotes and the size of that row."
        ) from error


def open_dataset(source: str, wanted: Selection) -> Any:
    import datasets  # slow to import, and most runs read a text file

    if not shows_bars():
        datasets.disable_progress_bars()
    path = Path(source).expanduser()
    if not path.exists():
        return datasets.load_dataset(source, wanted.config, split=wanted.split or wanted.default_split)
    dataset = datasets.Dataset.from_parquet(str(path)) if path.is_file() else datasets.load_from_disk(path)
    if isinstance(dataset, datasets.DatasetDict):
        return dataset[wanted.pick(dataset)]
    wanted.refuse_split()
    return dataset


def without_padding_fields(value: Any, feature: Any, in_tools: bool = False) -> Any:
    """In Arrow, each tool and call has the fields of all the others, as nulls. JSON text keeps its own nulls."""
    if isinstance(feature, dict) and isinstance(value, dict):
        return {
            name: without_padding_fields(part, feature[name], in_tools or name in TOOL_FIELDS)
            for name, part in value.items()
            if part is not None or not in_tools
        }
    if hasattr(feature, "feature") and isinstance(value, list):
        return [without_padding_fields(part, feature.feature, in_tools) for part in value]
    return value


def read_dataset(source: str, wanted: Selection) -> Iterator[Record]:
    dataset = open_dataset(source, wanted)
    features = dataset.features
    if not any(f"'{name}'" in str(features) for name in TOOL_FIELDS):
        yield from dataset
        return
    for record in dataset:
        yield without_padding_fields(record, features)
