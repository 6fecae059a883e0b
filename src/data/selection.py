"""Which part of a source is wanted: a split, and that split's files."""

import glob
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from src.errors import UserError, say

FILE_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
NOT_DATA = re.compile(r"(^|/)(\.|__macosx|dataset_info)")  # hidden files, and what macOS and `datasets` add
NAMED_FILES = 10  # the most files that a message lists
NUMBER_WIDTH = 20  # digits, more than any number in a file's name has


class Selection(NamedTuple):
    """Which part of a source is wanted."""

    flag: str  # --split or --eval-split, for messages
    split: str | None  # as given
    default_split: str
    config: str | None  # of a Hub data set
    header_score: Callable[[list[str]], int]  # how many of a row's cells are known column names

    @property
    def split_name(self) -> str:
        return self.split or self.default_split

    def pick(self, names: Collection[str]) -> str:
        """Returns the wanted split's name. Raises an error if that name is not among `names`."""
        split = self.split_name
        if split not in names:
            raise UserError(f"no split {split!r}. Pick one of {', '.join(map(str, names))} with {self.flag}.")
        return split

    def refuse_split(self) -> None:
        """For a source without splits: raises an error if the user gave a split, or only warns if it is the default."""
        if self.split == self.default_split:
            say(f"{self.flag} has no effect on data without splits.")
        elif self.split:
            raise UserError(f"this has no splits, so {self.flag} {self.split} can't apply. Name that split's file.")


def kind_of(path: Path) -> str:
    """Returns the file's suffix in lower case, ignoring .gz: ".jsonl" for data.jsonl.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def glob_files(pattern: Path) -> list[Path]:
    return [Path(name) for name in glob.glob(str(pattern), recursive=True) if os.path.isfile(name)]


def find_files(path: Path, wanted: Selection) -> list[Path]:
    """Returns the files that a glob matches, or a folder's data files of the wanted split, in natural order."""
    if path.is_dir():
        files = files_of_split(path, wanted)
    else:
        wanted.refuse_split()
        files = glob_files(path)
    if not files:
        raise UserError("no such file, and no folder of data files.")
    return sorted(files, key=natural_order)


def natural_order(file: Path) -> list[str]:
    """Returns a sort key that puts part-2 before part-10."""
    return [part.zfill(NUMBER_WIDTH) for part in re.split(r"(\d+)", str(file))]


def split_named(name: str, splits: Collection[str] = SPLITS) -> str | None:
    """Returns the split that is a word of a file's name: "train" for "training_set.csv", None for "restrain.csv"."""
    any_split = "|".join(map(re.escape, splits))
    found = re.search(rf"(?<![a-z])({any_split})(ing)?(?![a-z])", name)
    return found[1] if found else None


def data_files_in(folder: Path) -> dict[Path, str]:
    """Maps each data file in the folder to its relative path, in lower case."""
    names = {}
    for file in folder.rglob("*"):
        name = file.relative_to(folder).as_posix().lower()
        if file.is_file() and kind_of(file) in FILE_KINDS and not NOT_DATA.search(name):
            names[file] = name
    return names


def files_of_split(folder: Path, wanted: Selection) -> list[Path]:
    """Returns the files whose paths name the wanted split. A file whose path names no split is training data.

    If no file is of the wanted split, all files are returned. That case is an error instead if the user gave the
    split, or if the folder has several splits.
    """
    names = data_files_in(folder)
    split = wanted.split_name
    chosen = [file for file, name in names.items() if split_named(name, [split.lower()])]
    if split == "train":
        chosen += [file for file, name in names.items() if not split_named(name)]

    if not chosen:
        found_splits = set(filter(None, map(split_named, names.values())))
        if wanted.split and not found_splits:
            wanted.refuse_split()
        elif wanted.split or len(found_splits) > 1:
            wanted.pick(sorted(found_splits))  # raises an error that lists the splits
        return list(names)

    left_out = sorted(names[file] for file in names.keys() - chosen)
    if left_out:
        say(f"left out, as not of the split {split}: {', '.join(left_out[:NAMED_FILES])}")
    return chosen
