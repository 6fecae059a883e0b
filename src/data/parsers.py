"""One small parser for each kind of record, and the choice among them.

A layout names a record's columns. It is a PAIR (chosen, rejected), JUDGED (response_a, response_b and a winner), ROWS
(one answer a record), a list of answers, or ALONE (only a prompt, a conversation or a text). The kind of data is what a
script takes: DEMONSTRATIONS for SFT, LABELLED for KTO, prompts for RL, and else answers to compare. A thumb is a
good-or-bad label of one answer. `Unusable` drops the record.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from src.data.chat import Chat
from src.data.conversations import Parsed, holds_question, parse_prompt, parse_ranked, parse_single
from src.data.judgements import Ranking, as_answer_list
from src.data.layouts import (
    ALONE,
    CHAT_COLUMNS,
    DOUBTFUL_PROMPTS,
    JUDGED,
    PAIR,
    ROWS,
    SIDE_COLUMN,
    THUMB_COLUMNS,
    DataKind,
    Layout,
)
from src.data.messages import LITERAL, Message, Unusable, as_text, ends_in_answer, message, unpack_messages
from src.data.records import Record

BAD = "an answer that is labelled bad"
ALL_TURNS = sys.maxsize  # a value of `Parsed.earlier`, which counts a prompt's last turns that are trained on too


class Cells(NamedTuple):
    """A record, with its prompt and its answers picked out but not yet read."""

    record: Record
    layout: Layout
    prompt: Any
    ranking: Ranking  # the answers' cells as `values`, and their `ranks`, higher for better


class Parser:
    def __init__(self, chat: Chat, data_kind: DataKind, all_pairs: bool) -> None:
        self.chat = chat
        self.data_kind = data_kind
        self.all_pairs = all_pairs

    def for_layout(self, layout: Layout) -> Callable[[Cells], Parsed]:
        """Returns the method that parses records of this layout for the script's kind of data.

        Even SFT and RL, which compare nothing, parse both answers of a pair, since the prompt may have to be split off
        from the answers' common beginning.
        """
        if self.data_kind == DataKind.DEMONSTRATIONS:
            if layout == Layout(ALONE, prompt="text"):
                return self.plain_text
            if layout.name != PAIR:
                return self.best_answer
        elif self.data_kind == DataKind.LABELLED and has_thumb(layout):
            return self.best_answer
        elif self.data_kind.is_prompts:
            if layout.name == ALONE:
                return self.prompt_alone
            if layout.prompt:
                return self.prompt_with_any_pair
        return self.compared_answers  # for all preference data, and for SFT and RL on pairs that may hold their prompt

    def plain_text(self, cells: Cells) -> Parsed:
        """Takes the whole text as an answer without a prompt. The role LITERAL bypasses the chat template."""
        return Parsed(prompt=[], answers=[message(LITERAL, as_text(cells.prompt))])

    def best_answer(self, cells: Cells) -> Parsed:
        """Parses a whole conversation, or a prompt with its only or its best answer."""
        ranked = zip(cells.ranking.ranks, cells.ranking.values, strict=True)
        rank, answer_cell = max(ranked, key=lambda entry: entry[0], default=(1, None))  # a lone conversation is good
        if self.data_kind == DataKind.DEMONSTRATIONS and has_thumb(cells.layout) and not rank:
            raise Unusable(BAD)

        prompt_cell = cells.prompt
        # Without an answer's column, the prompt's column has whole conversations. If several rows were ranked,
        # `answer_cell` is the best row's conversation.
        if not cells.layout.answers:
            prompt_cell = unpack_messages(answer_cell) or prompt_cell
            answer_cell = None
        elif cells.layout.prompt in CHAT_COLUMNS and ends_in_answer(parse_prompt(prompt_cell, self.chat)):
            answer_cell = None  # the answer's column only sums up a conversation that is already whole
        single = parse_single(prompt_cell, answer_cell, self.chat)

        # `earlier` counts the turns that SFT trains on besides the answer, back from the prompt's end. Turns that the
        # record gave as its prompt are left out, and a whole conversation has no such `given_turns`. Alpaca's `history`
        # holds demonstrations, and is later put before the prompt, so only ALL_TURNS reaches it.
        earlier = ALL_TURNS
        if single.given_turns and not cells.record.get("history"):
            earlier = len(single.prompt) - single.given_turns
        return Parsed(single.prompt, answers=[single.answer], ranks=(rank,), earlier=earlier)

    def compared_answers(self, cells: Cells) -> Parsed:
        """Parses a prompt with two or more answers, from the best to the worst."""
        # Without an answer's column, what was ranked is whole conversations, which hold their prompt.
        prompt_cell = cells.prompt if cells.layout.answers else None
        return parse_ranked(prompt_cell, cells.ranking, cells.layout, self.chat, self.all_pairs)

    def prompt_alone(self, cells: Cells) -> Parsed:
        """Parses a prompt, and drops any final turns of the assistant, since the policy is to write the answer.

        In a column named `prompt`, a last turn of the assistant is kept as a prefill, as in TRL.
        """
        prompt = parse_prompt(cells.prompt, self.chat)
        prefill = ""
        if cells.layout == Layout(ALONE, prompt="prompt") and ends_in_answer(prompt):
            prefill = prompt[-1]["content"]
        while ends_in_answer(prompt):
            prompt.pop()
        return Parsed(prompt, answers=[], prefill=prefill)

    def prompt_with_any_pair(self, cells: Cells) -> Parsed:
        """Parses a prompt with its answers if the answers are usable, and else the prompt alone.

        RL doesn't train on a record's answers, but the answers' cells may begin with further turns of the prompt.
        """
        try:
            return self.compared_answers(cells)
        except Unusable:
            return self.prompt_alone(cells)


def has_thumb(layout: Layout) -> bool:
    """Whether each row has one answer with a good-or-bad label."""
    return layout.name == ROWS and not set(layout.judgement).isdisjoint(THUMB_COLUMNS)


def without_tag_as_prompt(cells: Cells) -> Cells:
    """Drops a pair's prompt if it comes from a column such as `context` and the answers already hold the question.

    Such a column is then taken for a tag, a mere label of the record.
    """
    layout = cells.layout
    if layout.name == PAIR and layout.prompt in DOUBTFUL_PROMPTS and holds_question(cells.ranking.values[0]):
        return cells._replace(prompt=None, layout=layout._replace(prompt=None))
    return cells


def as_texts(cell: Any) -> list[str]:
    """Returns the cell as a list of strings, or an empty list if the cell holds anything else."""
    parts = as_answer_list(cell) or []
    return parts if all(isinstance(part, str) for part in parts) else []


def with_arena_turns(cells: Cells) -> Cells:
    """Turns Chatbot Arena's list of questions, and each side's list of replies, into a conversation for each side.

    A side is one of the two compared models. The cells of any other record are returned unchanged.
    """
    sides = (cell for name, cell in cells.record.items() if SIDE_COLUMN.fullmatch(name))  # such as response_a
    if not any(map(as_texts, sides)):
        return cells
    questions = as_texts(cells.prompt)
    if not questions:
        return cells
    if cells.layout.name != JUDGED:  # the sides are not compared, as in RL, so the first question is the prompt
        return cells._replace(prompt=questions[0])

    def conversation(replies: Any) -> list[Message]:
        turns = []
        for question, reply in zip(questions, as_texts(replies), strict=False):
            turns += [message("user", question), message("assistant", reply)]
        return turns

    ranking = cells.ranking._replace(values=list(map(conversation, cells.ranking.values)))
    return cells._replace(prompt=None, ranking=ranking)
