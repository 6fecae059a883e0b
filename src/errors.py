"""What the user is told: mistakes in the input, and progress."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from tqdm.auto import tqdm

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line break


class UserError(Exception):
    """A mistake in the input. Its message names the cause and what to do."""


class NothingToTrain(Exception):
    """Ends a command early, without an error: its work is done."""


class Stopped(SystemExit):
    """A signal has ended the run."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def shows_bars() -> bool:
    return sys.stderr.isatty() and is_main_process()


def printable(text: str) -> str:
    """Spells out control characters, so that data can't steer the terminal."""
    return CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


RECORDINGS: list[list[str]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """Collects the lines that `say` is given inside the block. A process that prints nothing collects them too."""
    RECORDINGS.append([])
    try:
        yield RECORDINGS[-1]
    finally:
        RECORDINGS.pop()


def say(text: str) -> None:
    """Prints a line from the main process, without breaking a progress bar."""
    for lines in RECORDINGS:
        lines.append(text)
    if is_main_process():
        with contextlib.suppress(OSError):  # a closed terminal must not cost the checkpoint
            tqdm.write(printable(text))
            sys.stdout.flush()


def first_line(error: BaseException) -> str:
    """Returns the first line of the error's message or, for an empty message, the name of the error's type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def blame(subject: str, advice: str = "") -> Iterator[None]:
    """Turns any error inside the block into a UserError that names `subject`, such as a flag, and gives `advice`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{subject}: {first_line(error)} {advice}".strip()) from error
