"""Which of a record's columns hold the prompt, the answers and the judgement.

A thumb is a good-or-bad label of a single answer. A side is the "a" or "b" of a column such as response_a. A judgement
is the columns that say which answer is better: a winner, scores or a thumb. A recipe is a training script.
"""

import enum
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from src.data.records import Record


class DataKind(enum.Enum):
    """What a recipe takes from its data."""

    PROMPTS = enum.auto()
    TASKS = enum.auto()  # prompts whose other columns a reward function may read
    PAIRS = enum.auto()
    LABELLED = enum.auto()  # pairs, or single answers that are good or bad
    SCORED = enum.auto()  # pairs, as a reward model sees them
    DEMONSTRATIONS = enum.auto()  # conversations or texts to imitate, as in SFT

    @property
    def is_prompts(self) -> bool:
        return self in (DataKind.PROMPTS, DataKind.TASKS)


class Layout(NamedTuple):
    """The columns of a record that hold its prompt, its answers and their judgement."""

    name: str  # PAIR, JUDGED, RANKED, ROWS or ALONE
    prompt: str | None
    answers: tuple[str, ...] = ()  # a column for each answer, or one column with a list of them
    judgement: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        return [column for column in (self.prompt, *self.answers, *self.judgement) if column]

    def prompt_in(self, record: Record) -> Any:
        return record.get(self.prompt) if self.prompt else None


# The layouts' names, as the user is told them.
PAIR = "pair"  # {"prompt": "?", "chosen": "Hi", "rejected": "Go"}
JUDGED = "judged answers"  # {"prompt": "?", "response_a": "Hi", "response_b": "Go", "winner": "a"}
RANKED = "list of answers"  # {"prompt": "?", "responses": ["Hi", "Go"], "scores": [3, 1]}
ROWS = "one answer a row"  # {"prompt": "?", "completion": "Hi", "score": 3}
ALONE = "no answers"  # {"prompt": "?"}, {"messages": [...]} or {"text": "Hi"}

# The tuples below list column names in order of preference.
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
# The columns for a pair's prompt. `text` is left out, since beside a pair it may be the whole conversation.
BESIDE_ANSWERS = ("prompt", "conversations", "instruction", "question", "input", "messages")
# Further columns for a pair's prompt. The parser drops such a prompt if the answers already hold the question.
DOUBTFUL_PROMPTS = ("query", "problem", "conversation", "context")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_WORDS = ("completion", "response", "solution", "answer", "output", "candidate", "generation", "summary")


def pair_names() -> Iterator[tuple[str, str]]:
    """Yields the names that a pair's chosen and rejected columns may have."""
    yield "chosen", "rejected"
    yield "preferred_output", "non_preferred_output"
    for word in (*ANSWER_WORDS, "messages"):
        yield f"chosen_{word}", f"rejected_{word}"
        yield f"{word}_chosen", f"{word}_rejected"


PAIR_COLUMNS = tuple(pair_names())
LIST_COLUMNS = ("completions", "responses", "answers", "outputs", "candidates", "generations")
SCORE_WORDS = ("score", "rating", "reward", "overall_score", "rank", "ranking")
SCORE_COLUMNS = tuple(word + ending for word, ending in itertools.product(SCORE_WORDS, ("", "s")))
SURE_WINNER_COLUMNS = ("winner", "preferred", "preference", "choice", "better", "best", "better_response_id", "chosen")
WINNER_COLUMNS = (*SURE_WINNER_COLUMNS, "label")  # a label may be about something else
THUMB_COLUMNS = ("label", "thumbs_up", "thumbs", "feedback")
CONTEXT_COLUMNS = ("system", "system_prompt", "history", "tools", "context", "input")
OPTIONS_COLUMN = "chat_template_kwargs"
SIDE = r"[a-h]|\d|left|right"
SIDE_COLUMN = re.compile(rf"(?P<stem>{'|'.join(ANSWER_WORDS)}|conversation|option)_?({SIDE})")  # as response_a
SIDE_SCORE_COLUMN = re.compile(rf"({'|'.join(SCORE_WORDS)})_?({SIDE})")  # as score_a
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
    """Normalizes a column's name: "Chosen Response" becomes "chosen_response"."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_known_column(name: str) -> bool:
    return bool(name in KNOWN_COLUMNS or SIDE_COLUMN.fullmatch(name) or SIDE_SCORE_COLUMN.fullmatch(name))


def side_of(column: str) -> str:
    """Returns the side that a column's name ends in, such as "a" for response_a."""
    return re.findall(rf"({SIDE})$", column)[0]


class Columns(NamedTuple):
    """The names of a record's columns."""

    names: frozenset[str]
    lists: frozenset[str]  # the columns that hold several answers or scores
    named: frozenset[str]  # the columns that the user has set with --columns. They are preferred to all others

    def first(self, *candidates: str) -> str | None:
        """Returns the first candidate that the record has, or None. A candidate in `named` is preferred."""
        present = [name for name in candidates if name in self.names]
        for name in present:
            if name in self.named:
                return name
        return present[0] if present else None

    def lists_among(self, *candidates: str) -> list[str]:
        return [name for name in candidates if name in self.lists]

    def prompt_among(self, *candidates: str) -> str | None:
        """Returns the candidate that holds the record's prompt, or None."""
        prompt = self.first(*candidates)
        if prompt == "input":  # beside a `query` or a `problem`, `input` is only the question's material
            return self.first("query", "problem") or prompt
        return prompt

    @property
    def has_text(self) -> bool:
        """Whether `text` is a whole text. Beside a `role`, it is one message of a conversation."""
        return "text" in self.names and "role" not in self.names


@functools.lru_cache
def find_layout(columns: Columns, data_kind: DataKind) -> Layout | None:
    """Returns the first layout that fits the columns, or None."""
    # `input` and `context` get added to a prompt, so naming them in --columns must not make them the prompt itself.
    columns = columns._replace(named=columns.named - {"input", "context"})
    pair = pair_layout(columns, data_kind)
    if pair:
        return pair
    prompt = prompt_column(columns, data_kind)
    if data_kind.is_prompts:
        return Layout(ALONE, prompt) if prompt else None
    return (
        judged_layout(columns, prompt)
        or ranked_layout(columns, prompt)
        or single_answer_layout(columns, prompt, data_kind)
    )


def prompt_column(columns: Columns, data_kind: DataKind) -> str | None:
    """Returns the prompt's column, or None. `text` counts only if the user names it or the recipe takes prompts."""
    text_may_be_prompt = "text" in columns.named or (columns.has_text and data_kind.is_prompts)
    candidates = [name for name in PROMPT_COLUMNS if name != "text" or text_may_be_prompt]
    return columns.prompt_among(*candidates)


def pair_layout(columns: Columns, data_kind: DataKind) -> Layout | None:
    """Matches columns such as chosen and rejected."""
    pairs = [pair for pair in PAIR_COLUMNS if columns.names.issuperset(pair)]
    if not pairs:
        return None
    if data_kind == DataKind.DEMONSTRATIONS and columns.first(*ANSWER_WORDS) in columns.named:
        return None  # the user has picked another answer to train on
    candidates = [*BESIDE_ANSWERS, *DOUBTFUL_PROMPTS]
    if "text" in columns.named:
        candidates.append("text")
    named_pairs = [pair for pair in pairs if columns.named.intersection(pair)]
    return Layout(PAIR, columns.prompt_among(*candidates), answers=(named_pairs or pairs)[0])


def judged_layout(columns: Columns, prompt: str | None) -> Layout | None:
    """Matches columns such as response_a and response_b, and the columns that say which answer is better."""
    answers = side_columns(columns)
    if len(answers) < 2:
        return None
    # Only whole conversations, as in conversation_a, can do without a prompt's column.
    if not prompt and not answers[0].startswith("conversation"):
        return None
    judgements = [names for names in possible_judgements(answers) if columns.names.issuperset(names)]
    if not judgements:
        return None
    named_judgements = [names for names in judgements if names[0] in columns.named]
    return Layout(JUDGED, prompt, answers, judgement=(named_judgements or judgements)[0])


def side_columns(columns: Columns) -> tuple[str, ...]:
    """Returns the columns like response_a. Only the commonest stem ("response") counts, not a stray answer_1."""
    matches = list(filter(None, map(SIDE_COLUMN.fullmatch, sorted(columns.names))))
    if not matches:
        return ()
    stem_of = {found.string: found["stem"] for found in matches}
    commonest, _ = Counter(stem_of.values()).most_common(1)[0]
    return tuple(column for column, stem in stem_of.items() if stem == commonest)


def possible_judgements(answers: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yields the answers' possible judgements, likeliest first. Each is a winner's column, or a column per answer."""
    for name in SURE_WINNER_COLUMNS:
        yield (name,)
    for word in (*SCORE_WORDS, "winner_model", "winner"):
        yield tuple(f"{word}_{side_of(answer)}" for answer in answers)
        yield tuple(f"{word}{side_of(answer)}" for answer in answers)
        yield tuple(f"{answer}_{word}" for answer in answers)
    yield ("label",)


def ranked_layout(columns: Columns, prompt: str | None) -> Layout | None:
    """Matches one column with a list of answers."""
    list_column = columns.first(*columns.lists_among("output", *LIST_COLUMNS))
    if not (list_column and prompt):
        return None
    # A list in `output` is ranked by its order already, so a `label` is taken to be about something else.
    label_may_judge = list_column != "output" or "label" in columns.named
    winners = WINNER_COLUMNS if label_may_judge else SURE_WINNER_COLUMNS
    judgement = columns.first(*columns.lists_among(*SCORE_COLUMNS), *winners)
    return Layout(RANKED, prompt, answers=(list_column,), judgement=(judgement,) if judgement else ())


def single_answer_layout(columns: Columns, prompt: str | None, data_kind: DataKind) -> Layout | None:
    """Matches one answer, a whole conversation or a text. Only a demonstration can do without a score or a thumb."""
    # These kinds take an answer by itself, and so prefer a thumb. The others compare answers, and prefer a score.
    if data_kind in (DataKind.LABELLED, DataKind.DEMONSTRATIONS):
        judge = columns.first(*THUMB_COLUMNS, *SCORE_COLUMNS)
    else:
        judge = columns.first(*SCORE_COLUMNS, *THUMB_COLUMNS)
    is_demonstration = data_kind == DataKind.DEMONSTRATIONS
    if not (judge or is_demonstration):
        return None
    judgement = (judge,) if judge else ()

    answer = columns.first(*ANSWER_WORDS)
    if answer and prompt:
        return Layout(ROWS, prompt, answers=(answer,), judgement=judgement)
    chat = columns.first(*CHAT_COLUMNS)
    if chat:  # the answer is the conversation's last turn, and so has no column of its own
        return Layout(ROWS if judge else ALONE, prompt=chat, answers=(), judgement=judgement)
    is_text_alone = columns.has_text and not answer and prompt in (None, "text")
    if is_demonstration and is_text_alone:
        return Layout(ALONE, prompt="text")
    return None
