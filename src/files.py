"""Writing files atomically, so that a crash leaves no half-written file under its final name."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch

from src.errors import first_line

PARTIAL = ".partial-"  # begins the name of what is still being written or removed
DISK_FULL = re.compile("No space|quota|file write failed|unexpected pos")  # the last two are torch's wording


def discard(path: Path) -> None:
    """Removes a file or a folder, if it exists."""
    if path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into an exit with advice."""
    try:
        yield
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        advice = "Free space" if DISK_FULL.search(str(error)) else "Mend that"
        raise SystemExit(f"error: can't write {path}: {first_line(error)}. {advice}, then run again.") from error


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden temporary path beside `path`, and removes whatever is left there afterwards."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        with writing(path):
            yield partial
    finally:
        discard(partial)


def put_in_place(partial: Path, path: Path) -> None:
    """Flushes a staged file or folder to the disk, and renames it to `path`."""
    for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
        with open(file, "rb+") as handle:
            os.fsync(handle.fileno())
    if path.is_dir():
        remove_whole(path)
    partial.replace(path)


def remove_whole(path: Path) -> None:
    """Renames a file or folder and then removes it, so that a kill leaves nothing half-removed at `path`."""
    if path.exists():
        hidden = path.with_name(f"{PARTIAL}old-{path.name}")
        path.rename(hidden)
        discard(hidden)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Lets `write` make a file or folder at a temporary path, and then moves what was written to `path`."""
    with staged(path) as partial:
        write(partial)
        put_in_place(partial, path)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def public_name(name: str) -> str:
    """Cuts a local path to its last part, to keep the user's folders private. A Hub name stays whole."""
    before_colon = name.rpartition(":")[0]  # the file of a reward function, which is given as FILE:FUNCTION
    is_local = os.path.exists(name) or os.path.exists(before_colon) or name.startswith(("/", ".", "~"))
    return Path(name).name if is_local else name
