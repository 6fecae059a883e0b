"""Detecting that a user has edited a training script, so that the edited script won't resume the original's runs."""

import functools
import hashlib
import importlib
import linecache
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

RELEASED_SCRIPTS: list[str] = []  # the scripts' hashes, which the builder of common.py fills in


def script_hash(text: str) -> str:
    """Hashes a script without its line ends and trailing spaces, which a notebook or an editor may change."""
    lines = [line.rstrip() for line in text.strip().splitlines()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def file_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return function.__code__.co_filename


def edited_scripts(files: Iterable[str]) -> str | None:
    """Returns the hashes of those files that are not as released, or None. A notebook's cell counts as a file."""
    hashes = {script_hash("".join(linecache.getlines(file))) for file in files}
    return " ".join(sorted(hashes.difference(RELEASED_SCRIPTS))) or None


def run_installed_command() -> None:
    """Runs the script that the command is named after, such as train_dpo.py for train-dpo.

    The result of `main` is dropped. Otherwise pip's wrapper would pass the result to `sys.exit`, and report a failure.
    """
    importlib.import_module(Path(sys.argv[0]).stem.replace("-", "_")).main()
