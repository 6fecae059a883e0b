"""Which of a record's columns hold the prompt, the answers and the judgement."""

import enum
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple


class DataKind(enum.Enum):
    """What a recipe takes from its data."""

    PROMPTS = enum.auto()
    TASKS = enum.auto()  # prompts whose other columns a reward function may read
    PAIRS = enum.auto()
    LABELLED = enum.auto()  # pairs, or single answers that are good or bad
    SCORED = enum.auto()  # pairs, as a reward model sees them
    DEMONSTRATIONS = enum.auto()

    @property
    def is_prompts(self) -> bool:
        return self in (DataKind.PROMPTS, DataKind.TASKS)


class Layout(NamedTuple):
    name: str
    prompt: str | None
    answers: tuple[str, ...] = ()  # a column for each answer, or one column with a list of them
    judgement: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        return [column for column in (self.prompt, *self.answers, *self.judgement) if column]


PAIR, JUDGED, RANKED, ROWS, ALONE = "pair", "judged answers", "list of answers", "one answer a row", "no answers"
# In each of these, the first that a record has is taken.
PROMPT_COLUMNS = (
    "prompt",
    "instruction",
    "question",
    "conversations",
    "messages",
    "query",
    "text",
    "input",
    "problem",
    "conversation",
    "context",
)
# Beside answers, `text` may as well be the whole conversation, and the last four may be tags.
BESIDE_ANSWERS = ("prompt", "conversations", "instruction", "question", "input", "messages")
DOUBTFUL_PROMPTS = ("query", "problem", "conversation", "context")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_WORDS = ("completion", "response", "solution", "answer", "output", "candidate", "generation", "summary")
PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    *(
        (form.format("chosen", word), form.format("rejected", word))
        for word in (*ANSWER_WORDS, "messages")
        for form in ("{0}_{1}", "{1}_{0}")
    ),
)
LIST_COLUMNS = ("completions", "responses", "answers", "outputs", "candidates", "generations")
SCORE_WORDS = ("score", "rating", "reward", "overall_score", "rank", "ranking")
SCORE_COLUMNS = tuple(word + ending for word in SCORE_WORDS for ending in ("", "s"))
WINNER_COLUMNS = (
    "winner",
    "preferred",
    "preference",
    "choice",
    "better",
    "best",
    "better_response_id",
    "chosen",
    "label",
)
THUMB_COLUMNS = ("label", "thumbs_up", "thumbs", "feedback")
CONTEXT_COLUMNS = ("system", "system_prompt", "history", "tools", "context", "input")
OPTIONS_COLUMN = "chat_template_kwargs"
SIDE = r"[a-h]|\d|left|right"
SIDE_COLUMN = re.compile(rf"({'|'.join(ANSWER_WORDS)}|conversation|option)_?({SIDE})")
KNOWN_COLUMNS = {
    *PROMPT_COLUMNS,
    *ANSWER_WORDS,
    *itertools.chain(*PAIR_COLUMNS),
    *LIST_COLUMNS,
    *SCORE_COLUMNS,
    *WINNER_COLUMNS,
    *THUMB_COLUMNS,
    *CONTEXT_COLUMNS,
    OPTIONS_COLUMN,
    "margin",
}


@functools.lru_cache
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_known_column(name: str) -> bool:
    return bool(
        name in KNOWN_COLUMNS
        or SIDE_COLUMN.fullmatch(name)
        or re.fullmatch(rf"({'|'.join(SCORE_WORDS)})_?({SIDE})", name)
    )


def side_of(column: str) -> str:
    return re.findall(rf"({SIDE})$", column)[0]


def judged_columns(columns: Collection[str], named: Collection[str]) -> tuple[tuple[str, ...], ...]:
    """Columns such as response_a and response_b, and those that judge between them."""
    stems = Counter(found[1] for name in sorted(columns) if (found := SIDE_COLUMN.fullmatch(name)))
    stem = max(stems, key=stems.__getitem__, default="")
    answers = tuple(sorted(name for name in columns if SIDE_COLUMN.fullmatch(name) and name.startswith(stem)))
    if len(answers) < 2:
        return (), ()
    found_kinds: list[tuple[str, ...]] = [(name,) for name in WINNER_COLUMNS[:-1] if name in columns]
    for word, form in itertools.product((*SCORE_WORDS, "winner_model", "winner"), ("{0}_{1}", "{0}{1}", "{2}_{0}")):
        found_kinds.append(tuple(form.format(word, side_of(answer), answer) for answer in answers))
    kinds = [kind for kind in (*found_kinds, ("label",)) if all(name in columns for name in kind)]
    return (answers, min(kinds, key=lambda kind: kind[0] not in named)) if kinds else ((), ())


@functools.lru_cache
def find_layout(
    columns: frozenset[str], lists: frozenset[str], named: frozenset[str], data_kind: DataKind
) -> Layout | None:
    """`lists` are the columns that hold several answers or scores, and `named` those of --columns, which come first."""

    named -= {"input", "context"}  # which are added to a prompt, and don't displace it

    def first(*names: str) -> tuple[str, ...]:
        return tuple(sorted((name for name in names if name in columns), key=lambda name: name not in named)[:1])

    def prompt_among(*names: str) -> str | None:
        """Beside a question, `input` is what that is about."""
        found = first(*names)
        return next(iter(first("query", "problem") or found if found == ("input",) else found), None)

    pairs = sorted((pair for pair in PAIR_COLUMNS if columns.issuperset(pair)), key=named.isdisjoint)
    answer, is_taught = first(*ANSWER_WORDS), data_kind == DataKind.DEMONSTRATIONS
    prompt = prompt_among(*BESIDE_ANSWERS, *DOUBTFUL_PROMPTS, *named & {"text"})
    if pairs and not (is_taught and named.intersection(answer)):
        return Layout(PAIR, prompt, pairs[0])
    is_text = "text" in columns and "role" not in columns  # and not one message of a conversation
    may_ask = "text" in named or (is_text and data_kind.is_prompts)
    prompt = prompt_among(*(name for name in PROMPT_COLUMNS if name != "text" or may_ask))
    if data_kind.is_prompts:
        return Layout(ALONE, prompt) if prompt else None
    answers, judgement = judged_columns(columns, named)
    if answers and (prompt or answers[0].startswith("conversation")):
        return Layout(JUDGED, prompt, answers, judgement)
    if (answers := first(*(name for name in ("output", *LIST_COLUMNS) if name in lists))) and prompt:
        winners = WINNER_COLUMNS[:-1] if answers == ("output",) and "label" not in named else WINNER_COLUMNS
        return Layout(RANKED, prompt, answers, first(*(name for name in SCORE_COLUMNS if name in lists), *winners))
    takes_thumbs = data_kind in (DataKind.LABELLED, DataKind.DEMONSTRATIONS)
    judgement = first(*THUMB_COLUMNS, *SCORE_COLUMNS) if takes_thumbs else first(*SCORE_COLUMNS, *THUMB_COLUMNS)
    if answer and prompt and (judgement or is_taught):
        return Layout(ROWS, prompt, answer, judgement)
    if (chat := first(*CHAT_COLUMNS)) and (judgement or is_taught):
        return Layout(ROWS if judgement else ALONE, chat[0], (), judgement)
    return Layout(ALONE, "text") if is_taught and is_text and not answer and prompt in (None, "text") else None
