"""The account of what was dropped, cut or left out, by record."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from src.data.messages import Unusable
from src.errors import say

DROPPED = "dropped, "
NAMED_RECORDS = 10


class Notes:
    """For each note, such as "prompt cut", the numbers of the records that have the note."""

    def __init__(self) -> None:
        self.records: dict[str, list[int]] = defaultdict(list)

    def add(self, note: str, number: int) -> None:
        """Notes the record with this `number`. The same note twice in a row on one record counts once."""
        numbers = self.records[note]
        if not numbers or numbers[-1] != number:
            numbers.append(number)

    def include(self, other: "Notes") -> None:
        for note, numbers in other.records.items():
            self.records[note] += numbers

    @contextlib.contextmanager
    def dropping(self, number: int) -> Iterator[None]:
        """Catches the failure of an unusable record, and notes why the record is dropped."""
        try:
            yield
        except Unusable as reason:
            self.add(f"{DROPPED}{reason}", number)
        except RecursionError:
            self.add(f"{DROPPED}nested too deeply", number)

    def drops(self) -> dict[str, int]:
        """Returns how many records were dropped for each reason."""
        return {
            note.removeprefix(DROPPED): len(numbers)
            for note, numbers in self.records.items()
            if note.startswith(DROPPED)
        }

    def show(self) -> None:
        for note, numbers in self.records.items():
            named = ", ".join(map(str, sorted(numbers)[:NAMED_RECORDS]))
            if len(numbers) > NAMED_RECORDS:
                named += ", ..."
            noun = "records" if len(numbers) > 1 else "record"
            say(f"  {note}: {len(numbers)} ({noun} {named})")
