"""From a winner, scores, ranks or a thumb to the order of a record's answers."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from src.data.layouts import (
    ANSWER_WORDS,
    JUDGED,
    RANKED,
    ROWS,
    SCORE_WORDS,
    THUMB_COLUMNS,
    WINNER_COLUMNS,
    Layout,
    column_name,
    side_of,
)
from src.data.messages import Unusable, unpack
from src.data.records import Record
from src.errors import UserError


class Ranking(NamedTuple):
    values: list[Any]  # the answers, as the record holds them
    ranks: list[float]  # higher is better
    why: str


GOOD = r"true|good|(thumbs?_?)?up|yes|positive|like|liked|correct|accepted|chosen|desirable|👍"
BAD_THUMB = r"false|bad|(thumbs?_?)?down|no|negative|disliked?|incorrect|wrong|rejected|undesirable|👎"
UNSCORED = "the list has no scores, so its best comes first"
TIE = "a tie"
TIE_WORDS = re.compile(r"(?<![a-z])(tied?|both|neither|equal|draw|same|none)|=")
SIDE_NOUNS = ("response", "output", "answer", "model")
NEGATIONS = {"worse", "loses", "not"}
DECIMAL_COMMA = re.compile(r"^(\s*-?\d+),(\d\d?\s*)$")  # as in 4,5. With three digits it may separate thousands


def as_number(value: Any) -> float | None:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        number = float(DECIMAL_COMMA.sub(r"\1.\2", value) if isinstance(value, str) else value)
        return number if math.isfinite(number) else None
    return {"true": 1.0, "false": 0.0}.get(str(value).strip().lower())


def as_thumb(value: Any) -> float | None:
    if (number := as_number(value)) is not None:
        return max(number, 0.0) if number in (-1, 0, 1) else None
    text = column_name(str(value))
    return 1.0 if re.fullmatch(GOOD, text) else 0.0 if re.fullmatch(BAD_THUMB, text) else None


def as_answer_list(value: Any) -> list[Any] | None:
    """A list of several answers, which a table holds as text. The messages of one answer are none."""
    if isinstance(value, str) and value.startswith(("[", " [")):
        with contextlib.suppress(Unusable):
            value = unpack(value)
    if not (isinstance(value, list) and value):
        return None
    parts = [part for part in value if isinstance(part, dict) and not part.keys() & SCORE_WORDS]
    is_rivals = len(parts) > 1 and all(part.get("role") == "assistant" for part in parts)
    return None if not is_rivals and any(part.keys() & {"role", "from", "type"} for part in parts) else value


def words_for_winner(label: str) -> list[str]:
    """Those of a label that are about the better answer: of "a>b" and of "b<a" alike, "a"."""
    better = label.rpartition("<")[2].partition(">")[0]
    for noun in SIDE_NOUNS:
        better = better.replace(noun, f"{noun}_")  # "responseb" is "response b"
    better = better.replace("_is_a_", "_is_")  # in "b is a better answer", "a" is no side
    return re.findall(r"[a-z0-9]+", better)


def named_side(label: Any, layout: Layout, record: Record, values: list[Any]) -> int:
    """The answer that a label names: by its column, its model, its text, its letter or its place."""
    text = column_name(str(label))
    sides = list(map(side_of, layout.answers)) if layout.name == JUDGED else []
    models = [column_name(str(record.get(f"model_{side}"))) for side in sides]
    for names, name in ((sides, text), (layout.answers if sides else (), text), (models, text), (values, label)):
        if list(names).count(name) == 1:
            return list(names).index(name)
    if TIE_WORDS.search(text):
        raise Unusable(TIE)
    words = words_for_winner(text)
    places = (sides, list("abcdefgh"), ["left", "right"], ["first", "second"])
    found = set()
    for word in words:
        naming = next((names for names in places if word in names), None)
        if naming:
            found.add(naming.index(word))
    if len(found) != 1 or min(found) >= len(values) or NEGATIONS.intersection(words):
        raise Unusable("a label that names no answer")
    return found.pop()


class Judge:
    """Reads the judgements of one source. It first sees them all, since one record rarely shows how numbers count."""

    def __init__(self, entries: Sequence[tuple[int, Record, Layout]], meaning: str | None) -> None:
        self.meaning, self.was_needed = meaning, False
        labels = (record[layout.judgement[0]] for _, record, layout in entries if self.has_winner(layout))
        self.numbers = {number for number in map(as_number, labels) if number is not None}

    @staticmethod
    def has_winner(layout: Layout) -> bool:
        return layout.name != ROWS and len(layout.judgement) == 1 and layout.judgement[0] in WINNER_COLUMNS

    def given(self, choices: Mapping[str, str], number: int, doubt: str, values: list[Any]) -> str:
        if self.meaning not in choices:
            answers = "".join(f"\n  {str(value)[:80]!r}" for value in values[:4])
            flags = "".join(f"\n  --labels {name}, if {meaning}" for name, meaning in choices.items())
            raise UserError(
                f"record {number} has {doubt}, for the answers{answers}\nThe file doesn't settle that. Pass{flags}"
            )
        self.was_needed = True
        return str(self.meaning)

    def numbered_side(self, label: float, layout: Layout, number: int, values: list[Any]) -> float:
        column, count = layout.judgement[0], len(values)
        starts_at_zero = layout.answers[0].endswith("0")
        if len(self.numbers) > count + 1 or not self.numbers <= set(range(-1, count + 2)):
            raise UserError(
                f"`{column}` goes from {min(self.numbers):g} to {max(self.numbers):g}, which is a scale and not an "
                "answer's number. Add a column `winner` that says A, B or tie."
            )
        if not self.meaning and {1, count} <= self.numbers <= set(range(1, count + 1)) and not starts_at_zero:
            return label - 1
        is_index = column.endswith("_id") and starts_at_zero
        if not self.meaning and (is_index or (count > 2 and 0 in self.numbers and count not in self.numbers)):
            return label
        choices = {"from-0": "0 is the first answer", "from-1": "1 is the first answer and 2 the second"}
        choices["first-won"] = "1 or true means that the first answer won, and 0 or false the second"
        meaning = self.given(choices, number, f"`{column}` {label:g}", values)
        return {"from-0": label, "from-1": label - 1, "first-won": 1 - label}[meaning]

    def scores(self, column: str, cells: Sequence[Any], number: int, values: list[Any]) -> Ranking:
        numbers = [as_thumb(cell) if column in THUMB_COLUMNS else as_number(cell) for cell in cells]
        if len(numbers) != len(values):
            raise Unusable("more or fewer scores than answers")
        scored = [(value, score) for value, score in zip(values, numbers, strict=True) if score is not None]
        if not scored:
            raise Unusable(f"no usable `{column}`")
        sign, shown = 1, f"`{column}` {', '.join(str(cell) for cell in cells[:8])}"
        if "rank" in column or self.meaning in ("low-wins", "high-wins"):
            choices = {"low-wins": "the lowest number is the best", "high-wins": "the highest is"}
            sign = -1 if self.given(choices, number, shown, values) == "low-wins" else 1
        why = f"{shown}, of which the {'lowest' if sign < 0 else 'highest'} wins"
        return Ranking([value for value, _ in scored], [sign * score for _, score in scored], why)

    def ranking(self, number: int, record: Record, layout: Layout) -> Ranking:
        cells = [record.get(column) for column in layout.judgement]
        values: list[Any] = [record.get(column) for column in layout.answers]
        if layout.name == RANKED:
            values = as_answer_list(values[0]) or []
            if all(isinstance(value, dict) for value in values):
                objects = values
                texts = (*ANSWER_WORDS, "text", "content")
                values = [next((item[key] for key in texts if key in item), None) for item in objects]
                if column := next((key for key in SCORE_WORDS if any(key in item for item in objects)), None):
                    return self.scores(column, [item.get(column) for item in objects], number, values)
            if not cells:
                if layout.answers != ("output",) or record.keys() & {"labels", "votes", "order", "preferences"}:
                    raise Unusable("a list of answers without scores, ranks or a winner")
                return Ranking(values[:2], [1.0, 0.0][: len(values)], UNSCORED)
        if not self.has_winner(layout):
            cells = cells if layout.name == JUDGED else as_answer_list(cells[0]) or []
            return self.scores(layout.judgement[0], cells, number, values)
        if cells[0] is None or cells[0] != cells[0] or not str(cells[0]).strip():
            raise Unusable("no label")
        label = as_number(cells[0])
        side = (
            named_side(cells[0], layout, record, values)
            if label is None
            else self.numbered_side(label, layout, number, values)
        )
        if side not in range(len(values)):
            raise Unusable(TIE)
        winner = f"`{layout.answers[int(side)]}`" if layout.name == JUDGED else f"answer {side + 1:g} of the list"
        why = f"`{layout.judgement[0]}` is {cells[0]}, which names {winner}"
        return Ranking(values, [float(index == side) for index in range(len(values))], why)
