"""The records of a CSV or TSV file, as people and spreadsheets save it."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from src.data.selection import Selection
from src.errors import UserError, say

CELL_SEPARATORS = ",;\t|"
# The search for the header reads this many lines, and this many characters of each line.
HEADER_LINES = 30
HEADER_CHARACTERS = 10_000


class TableHeader(NamedTuple):
    lines_before: int
    separator: str
    # Whether the header has a space after every separator. Only then are a cell's leading spaces dropped, since an
    # answer may begin with a space.
    is_spaced: bool


def find_header(file: TextIO, wanted: Selection) -> TableHeader:
    """Finds the line that names the columns, which may be below a title, and the separator of its cells."""
    lines = [line[:HEADER_CHARACTERS] for line in itertools.islice(file, HEADER_LINES)]
    if not lines:
        return TableHeader(lines_before=0, separator=",", is_spaced=False)

    def fitness(candidate: tuple[int, str]) -> tuple[int, int, int]:
        """Ranks a line and a separator: the most known column names, then the earliest line, then the most cells."""
        index, separator = candidate
        cells = next(csv.reader([lines[index]], delimiter=separator))
        return wanted.header_score(cells), -index, len(cells)

    indices = [index for index, line in enumerate(lines) if may_be_header(line)]
    index, separator = max(itertools.product(indices, CELL_SEPARATORS), key=fitness, default=(0, ","))
    names = lines[index].rstrip(f"{separator} \r\n").split(separator)
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    return TableHeader(index, separator, is_spaced)


def may_be_header(line: str) -> bool:
    is_empty = not line.strip(f"{CELL_SEPARATORS} \n")
    is_hint_for_excel = line.lower().startswith(("sep=", '"sep='))
    return not (is_empty or is_hint_for_excel)


def csv_reader(file: TextIO, header: TableHeader, *, has_quoting: bool) -> Any:
    """Returns a reader that starts at the header's line."""
    file.seek(0)
    return csv.reader(
        itertools.islice(file, header.lines_before, None),
        delimiter=header.separator,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
    )


def has_bare_quotes(rows: Iterable[list[str]]) -> bool:
    """Whether a strict reader finds text after a cell's closing quote, a sign that the file's quotes are only text."""
    try:
        for _ in rows:
            pass
    except csv.Error as error:
        return "expected after" in str(error)  # csv's whole message is: ',' expected after '"'
    return False


def read_table(file: TextIO, wanted: Selection, longest_cell: int) -> Iterator[dict[str, str]]:
    """Yields each row of a CSV or TSV file as a dict from the columns' names to text.

    `longest_cell` is the most characters that a cell may have.
    """
    wanted.refuse_split()  # raises an error only if the user has asked for a split, which a table lacks
    csv.field_size_limit(longest_cell)
    header = find_header(file, wanted)
    # With tabs, some programs quote cells, as in CSV, and others never do.
    is_unquoted = header.separator == "\t" and has_bare_quotes(csv_reader(file, header, has_quoting=True))
    if is_unquoted:
        say("This table doesn't quote its cells, so quotes in it are text.")
    reader = csv_reader(file, header, has_quoting=not is_unquoted)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        names: list[str] = next(rows, [])
        repeated = {name for name in names if name.strip() and names.count(name) > 1}
        if repeated:
            raise UserError(f"the header must name each column once, but repeats {', '.join(sorted(repeated))}.")
        for row in rows:
            missing_columns = names[len(row) :]
            extra_cells = row[len(names) :]
            if "".join(missing_columns + extra_cells).strip():  # a trailing separator adds only a blank cell
                raise UserError(
                    f"line {header.lines_before + reader.line_num} has {len(row)} cells, but line "
                    f"{header.lines_before + 1} names {len(names)} columns. A cell with {header.separator!r} or a line "
                    "break in it must be in quotes."
                )
            if row != names:  # tables that were pasted together repeat their header
                yield dict(zip(names, row, strict=False))
    except csv.Error as error:
        line = header.lines_before + reader.line_num
        raise UserError(f"line {line}: {error}. Check the quotes and the size of that row.") from error
