"""From a winner, scores, ranks or a thumb to the order of a record's answers.

A thumb is a good-or-bad label of a single answer. A side is one of the answers that a record compares. A layout names a
record's columns: `layout.answers` hold the answers, and `layout.judgement` the winner or the scores. In a JUDGED layout
each answer has a column, such as response_a. In RANKED one column lists all the answers, and in ROWS each answer is a
separate record. `Unusable` drops the record.
"""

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
from src.data.messages import Unusable, is_missing, unpack
from src.data.records import Record
from src.errors import UserError


class Ranking(NamedTuple):
    values: list[Any]  # the answers, as the record holds them
    ranks: list[float]  # higher is better
    why: str  # the reason for the ranks, as the user is told it

    @staticmethod
    def in_order(values: list[Any], why: str = "") -> "Ranking":
        """Ranks the first answer above the second, and leaves out any others."""
        pair = values[:2]
        return Ranking(pair, [1.0, 0.0][: len(pair)], why)


class RecordEntry(NamedTuple):
    """A record whose layout is known."""

    number: int  # of the record in the data, from 1
    record: Record
    layout: Layout


GOOD_THUMB = r"true|good|(thumbs?_?)?up|yes|positive|like|liked|correct|accepted|chosen|desirable|👍"
BAD_THUMB = r"false|bad|(thumbs?_?)?down|no|negative|disliked?|incorrect|wrong|rejected|undesirable|👎"
UNSCORED = "the list has no scores, so its best comes first"
TIE = "a tie"
TIE_WORDS = re.compile(r"(?<![a-z])(tied?|both|neither|equal|draw|same|none)|=")
SIDE_NOUNS = ("response", "output", "answer", "model")
NEGATIONS = {"worse", "loses", "not"}
DECIMAL_COMMA = re.compile(r"^(\s*-?\d+),(\d\d?\s*)$")  # as in 4,5. In 4,500 the comma may separate thousands
PLACE_NAMES = (list("abcdefgh"), ["left", "right"], ["first", "second"])
# In a record with one of these columns, the best answer of a list need not come first.
UNREAD_JUDGEMENTS = ("labels", "votes", "order", "preferences")

# The values of --labels, and what each means.
WINNER_MEANINGS = {
    "from-0": "0 is the first answer",
    "from-1": "1 is the first answer and 2 the second",
    "first-won": "1 or true means that the first answer won, and 0 or false the second",
}
SCORE_MEANINGS = {"low-wins": "the lowest number is the best", "high-wins": "the highest is"}

# How much of a record a message shows.
SHOWN_ANSWERS = 4
SHOWN_ANSWER_CHARACTERS = 80
SHOWN_SCORES = 8


def as_number(value: Any) -> float | None:
    """Reads a cell as a finite number, or returns None. It takes "4,5" as 4.5, and true and false as 1 and 0."""
    plain = DECIMAL_COMMA.sub(r"\1.\2", value) if isinstance(value, str) else value
    try:
        number = float(plain)
    except (ValueError, TypeError, OverflowError):
        return {"true": 1.0, "false": 0.0}.get(str(value).strip().lower())
    return number if math.isfinite(number) else None


def as_thumb(value: Any) -> float | None:
    """Returns 1 for a label that means good, 0 for one that means bad, and None for anything else."""
    number = as_number(value)
    if number is not None:
        return max(number, 0.0) if number in (-1, 0, 1) else None
    text = column_name(str(value))  # "Thumbs up" becomes "thumbs_up"
    if re.fullmatch(GOOD_THUMB, text):
        return 1.0
    if re.fullmatch(BAD_THUMB, text):
        return 0.0
    return None


def as_answer_list(value: Any) -> list[Any] | None:
    """Returns the cell, which may be a list written as text, as a list of answers. One answer's messages give None."""
    if isinstance(value, str) and value.startswith(("[", " [")):
        with contextlib.suppress(Unusable):
            value = unpack(value)
    if not (isinstance(value, list) and value):
        return None
    # Objects without a score may be the turns of one conversation, or the parts ({"type": "text"}) of one message.
    # But several objects that are all the assistant's are alternative answers.
    unscored = [part for part in value if isinstance(part, dict) and not part.keys() & SCORE_WORDS]
    are_alternatives = len(unscored) > 1 and all(part.get("role") == "assistant" for part in unscored)
    are_turns_or_content = any(part.keys() & {"role", "from", "type"} for part in unscored)
    if are_turns_or_content and not are_alternatives:
        return None
    return value


def text_of_answer(answer: dict[str, Any]) -> Any:
    """Returns the text of an answer that is an object, such as {"response": "Hi", "score": 3}."""
    for key in (*ANSWER_WORDS, "text", "content"):
        if key in answer:
            return answer[key]
    return None


def score_key(answers: list[dict[str, Any]]) -> str | None:
    """Returns the key under which these answers hold their scores, or None."""
    for key in SCORE_WORDS:
        if any(key in answer for answer in answers):
            return key
    return None


def words_for_winner(label: str) -> list[str]:
    """Returns the words of a label that are about the better answer: ["a"] for both "a>b" and "b<a"."""
    _, _, after_less_than = label.rpartition("<")
    better, _, _ = after_less_than.partition(">")
    for noun in SIDE_NOUNS:
        better = better.replace(noun, f"{noun}_")  # "responseb" is "response b"
    better = better.replace("_is_a_", "_is_")  # in "b is a better answer", "a" is no side
    return re.findall(r"[a-z0-9]+", better)


def named_side(label: Any, layout: Layout, record: Record, values: list[Any]) -> int:
    """Returns the index of the answer that a label names: by its column, model, text, letter or position.

    `values` are the record's answers.
    """
    text = column_name(str(label))  # in lower case, with underscores for spaces
    columns = list(layout.answers) if layout.name == JUDGED else []
    sides = [side_of(column) for column in columns]  # "a" for response_a
    models = [column_name(str(record.get(f"model_{side}"))) for side in sides]
    for names in (sides, columns, models):
        if names.count(text) == 1:
            return names.index(text)
    if values.count(label) == 1:
        return values.index(label)
    if TIE_WORDS.search(text):
        raise Unusable(TIE)

    words = words_for_winner(text)
    indices = set()
    for word in words:
        for names in (sides, *PLACE_NAMES):
            if word in names:
                indices.add(names.index(word))
                break
    names_one_answer = len(indices) == 1 and min(indices) < len(values)
    if not names_one_answer or NEGATIONS.intersection(words):
        raise Unusable("a label that names no answer")
    return indices.pop()


def has_winner(layout: Layout) -> bool:
    """Whether the layout's judgement is one column that names the best answer."""
    return layout.name != ROWS and len(layout.judgement) == 1 and layout.judgement[0] in WINNER_COLUMNS


def answers_in(entry: RecordEntry) -> list[Any]:
    """Returns a record's answers as they are stored: a list in one column, or one answer in each column."""
    _, record, layout = entry
    if layout.name == RANKED:
        return as_answer_list(record.get(layout.answers[0])) or []
    return [record.get(column) for column in layout.answers]


class Judge:
    """Reads the judgements of one source. It first sees them all, since one record rarely shows what a label means."""

    def __init__(self, entries: Sequence[RecordEntry], meaning: str | None) -> None:
        """`meaning` is the value of --labels."""
        self.meaning = meaning
        self.has_used_meaning = False
        with_winners = [entry for entry in entries if has_winner(entry.layout)]
        self.most_answers = max((len(answers_in(entry)) for entry in with_winners), default=0)  # in one record
        labels = (entry.record[entry.layout.judgement[0]] for entry in with_winners)
        self.numeric_labels = {label for label in map(as_number, labels) if label is not None}

    def ranking(self, entry: RecordEntry) -> Ranking:
        """Ranks the answers of one record, by its winner or its scores."""
        if entry.layout.name == RANKED:
            return self.ranking_of_list(entry)
        number, record, layout = entry
        values = answers_in(entry)
        if has_winner(layout):
            return self.by_winner(entry, values)
        scores = [record.get(column) for column in layout.judgement]
        return self.by_scores(layout.judgement[0], scores, number, values)

    def ranking_of_list(self, entry: RecordEntry) -> Ranking:
        """Ranks a record's answers, which one column lists."""
        number, record, layout = entry
        values = answers_in(entry)
        if all(isinstance(value, dict) for value in values):
            objects = values  # {"responses": [{"response": "Hi", "score": 3}, ...]}
            values = [text_of_answer(answer) for answer in objects]
            key = score_key(objects)
            if key:
                return self.by_scores(key, [answer.get(key) for answer in objects], number, values)
        if has_winner(layout):  # {"responses": ["Hi", "Go"], "winner": "a"}
            return self.by_winner(entry, values)
        if layout.judgement:  # {"responses": ["Hi", "Go"], "scores": [3, 1]}
            column = layout.judgement[0]
            scores = as_answer_list(record.get(column)) or []
            return self.by_scores(column, scores, number, values)
        # Only LLaMA-Factory's older format, {"output": [chosen, rejected]}, is ranked by its order alone.
        if layout.answers != ("output",) or record.keys() & UNREAD_JUDGEMENTS:
            raise Unusable("a list of answers without scores, ranks or a winner")
        return Ranking.in_order(values, UNSCORED)

    def by_winner(self, entry: RecordEntry, values: list[Any]) -> Ranking:
        """Gives rank 1 to the answer that the record's label names, and 0 to the other `values`."""
        number, record, layout = entry
        column = layout.judgement[0]
        label = record.get(column)
        if is_missing(label) or not str(label).strip():
            raise Unusable("no label")
        numeric_label = as_number(label)
        side: float  # the winner's index among `values`
        if numeric_label is None:
            side = named_side(label, layout, record, values)
        else:
            side = self.numbered_side(numeric_label, layout, number, values)
        if side not in range(len(values)):
            raise Unusable(TIE)
        winner = f"`{layout.answers[int(side)]}`" if layout.name == JUDGED else f"answer {side + 1:g} of the list"
        ranks = [float(index == side) for index in range(len(values))]
        return Ranking(values, ranks, f"`{column}` is {label}, which names {winner}")

    def numbered_side(self, label: float, layout: Layout, number: int, values: list[Any]) -> float:
        """Turns a numeric label into the winner's index. An index that no answer has means a tie.

        `values` are the record's answers. They and the record's `number` are shown in an error.
        """
        column = layout.judgement[0]
        count = self.most_answers
        all_labels = self.numeric_labels
        # Answers count from 0 or 1. One more label may stand for a tie, and be as low as -1 or as high as count + 1.
        are_too_many = len(all_labels) > count + 1
        are_in_range = all_labels <= set(range(-1, count + 2))
        if are_too_many or not are_in_range:
            raise UserError(
                f"`{column}` goes from {min(all_labels):g} to {max(all_labels):g}, which is a scale and not an "
                "answer's number. Add a column `winner` that says A, B or tie."
            )
        meaning = None if self.meaning else self.evident_meaning(layout, count)
        if not meaning:
            meaning = self.given_meaning(WINNER_MEANINGS, number, f"`{column}` {label:g}", values)
        return {"from-0": label, "from-1": label - 1, "first-won": 1 - label}[meaning]

    def evident_meaning(self, layout: Layout, count: int) -> str | None:
        """Returns the value of --labels that the data itself implies for `count` answers, or None if in doubt."""
        labels = self.numeric_labels
        columns_count_from_zero = layout.answers[0].endswith("0")  # as response_0 does
        labels_span_one_to_count = {1, count} <= labels <= set(range(1, count + 1))
        if labels_span_one_to_count and not columns_count_from_zero:
            return "from-1"
        # In PKU-SafeRLHF, a `better_response_id` of 0 names response_0.
        if layout.judgement[0].endswith("_id") and columns_count_from_zero:
            return "from-0"
        # With two answers, labels of 0 and 1 could just as well be "first-won".
        if count > 2 and 0 in labels and count not in labels:
            return "from-0"
        return None

    def given_meaning(self, choices: Mapping[str, str], number: int, doubt: str, values: list[Any]) -> str:
        """Returns the value of --labels if it is among the `choices`, and else raises an error that lists the choices.

        The error shows the record's `number`, the cells that are in `doubt`, and the answers in `values`.
        """
        if self.meaning not in choices:
            answers = "".join(f"\n  {str(value)[:SHOWN_ANSWER_CHARACTERS]!r}" for value in values[:SHOWN_ANSWERS])
            flags = "".join(f"\n  --labels {name}, if {meaning}" for name, meaning in choices.items())
            raise UserError(
                f"record {number} has {doubt}, for the answers{answers}\nThe file doesn't settle that. Pass{flags}"
            )
        self.has_used_meaning = True
        return str(self.meaning)

    def by_scores(self, column: str, cells: Sequence[Any], number: int, values: list[Any]) -> Ranking:
        """Ranks the answers by `cells`, their scores as `column` holds them. An unscored answer is left out.

        `values` are the answers. They and the record's `number` are shown in an error.
        """
        as_score = as_thumb if column in THUMB_COLUMNS else as_number
        if len(cells) != len(values):
            raise Unusable("more or fewer scores than answers")
        scored_values = []
        scores = []
        for value, score in zip(values, map(as_score, cells), strict=True):
            if score is not None:
                scored_values.append(value)
                scores.append(score)
        if not scores:
            raise Unusable(f"no usable `{column}`")

        shown = f"`{column}` {', '.join(map(str, cells[:SHOWN_SCORES]))}"
        # A rank may count up or down. Any other score is better when higher, unless --labels says otherwise.
        meaning = "high-wins"
        if "rank" in column or self.meaning in SCORE_MEANINGS:
            meaning = self.given_meaning(SCORE_MEANINGS, number, shown, values)
        if meaning == "low-wins":
            return Ranking(scored_values, [-score for score in scores], f"{shown}, of which the lowest wins")
        return Ranking(scored_values, scores, f"{shown}, of which the highest wins")
