"""Large data is tokenized once per machine. A cache's folder is named by a hash of all that the tokens depend on.

The folder holds an `ItemTable`: a SQLite database with the tokenized examples (the items) and a few named values.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub

from src.data.items import ItemTable
from src.errors import UserError, blame, first_line, recording, say
from src.files import PARTIAL, discard, put_in_place, write_json

UNUSED_SECONDS = 14 * 24 * 3600  # after which an unused cache is removed
TEXT_LIBRARIES = ("transformers", "tokenizers", "jinja2", "numpy", "datasets")
CACHE_KEY_DIGITS = 32


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def text_library_versions() -> list[tuple[str, str]]:
    versions = []
    for name in TEXT_LIBRARIES:
        versions += [(each.name, each.version) for each in importlib.metadata.distributions(name=name)]
    return versions


def cache_key(files: Sequence[Path], tokenizer: Any, settings: object) -> str:
    """Hashes the files' bytes, the tokenizer, the settings, this code and the libraries' versions."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = [
        [(str(path), file_hash(path)) for path in files],
        backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
        [type(tokenizer).__name__, tokenizer.chat_template, tokenizer.special_tokens_map],
        repr(settings),
        file_hash(Path(__file__)),  # the scripts run common.py, which joins all of src/ in one file
        text_library_versions(),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:CACHE_KEY_DIGITS]


class TokenCache:
    def __init__(self, make_key: Callable[[], str]) -> None:
        """Takes the cache's lock, which `table` releases.

        `make_key` is called again after a build, to notice data that changed while it was read.
        """
        self.make_key = make_key
        self.key = make_key()
        with blame("the cache of tokenized data", "Set HF_ASSETS_CACHE to a folder that can be written."):
            self.path = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "alignkit", self.key, "items.sqlite")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.lock = filelock.FileLock(self.path.with_name("lock"))
            self.lock.acquire()  # the machine's other processes wait here while one process fills the cache

    def table(self, fill: Callable[[ItemTable], None]) -> ItemTable:
        """Opens the cached table, or builds it with `fill`. A cached table repeats the messages that `fill` printed."""
        try:
            return self.open()
        except (sqlite3.Error, OSError):
            self.remove_unused()
            return self.build(fill)
        finally:
            self.lock.release()

    def open(self) -> ItemTable:
        """Opens the cached table read-only, and repeats the messages that were printed during the build."""
        table = ItemTable(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro&immutable=1", uri=True))
        table.fact_bytes = table.get("facts")  # each item's lengths and hashes, which stay in memory
        messages = table.get("said")
        with contextlib.suppress(OSError):
            os.utime(self.path.parent)  # `remove_unused` goes by this time
        for line in messages:
            say(line)
        say(f"The tokens come from {self.path.parent}, which is safe to delete.")
        return table

    def build(self, fill: Callable[[ItemTable], None]) -> ItemTable:
        """Lets `fill` write a new table to a temporary file, and moves the complete file into the cache."""
        partial = self.path.with_name(f"{PARTIAL}{self.path.name}")
        discard(partial)
        try:
            table = ItemTable.create(str(partial))
            with recording() as messages:  # collects what `say` prints
                fill(table)
            table.put("facts", table.fact_bytes)
            table.put("said", messages)
            table.database.commit()
            if self.make_key() != self.key:
                raise UserError("the data changed while it was read. Run again when it is complete.")
            put_in_place(partial, self.path)
        except (sqlite3.Error, OSError) as error:
            raise UserError(
                f"can't write the tokenized data to {self.path.parent}: {first_line(error)}. "
                "Free space there, or set HF_ASSETS_CACHE to another folder."
            ) from error
        finally:
            discard(partial)
        return table

    def remove_unused(self) -> None:
        """Removes the caches of other data that no run has opened for UNUSED_SECONDS."""
        for folder in self.path.parent.parent.iterdir():
            with contextlib.suppress(OSError):  # another run may be removing it too
                if time.time() - folder.stat().st_mtime > UNUSED_SECONDS and folder != self.path.parent:
                    discard(folder)

    def remembered(self, name: str, compute: Callable[[], dict[str, str]]) -> dict[str, str]:
        """Returns the result of `compute`, cached in a file beside the table, since `compute` reads every item."""
        path = self.path.with_name(f"{name}.json")
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        value = compute()
        # `write_json` raises SystemExit if it can't write, as when the cache's folder has been deleted meanwhile.
        with contextlib.suppress(SystemExit):
            write_json(path, value)
        return value
