"""From a record's prompt and answers to one conversation, wherever the record draws the line between them.

A cell is a record's value in one column. A transcript is text like "Human: ... Assistant: ...". A message with the role
LITERAL is text that reaches the model as it is, without a chat template. Rendered text has been through the chat
template already. `Unusable` drops the record.
"""

import contextlib
import json
from typing import Any, NamedTuple

from src.data.chat import Chat
from src.data.json_files import is_message
from src.data.judgements import TIE, Ranking
from src.data.layouts import Layout
from src.data.messages import (
    LITERAL,
    Message,
    Unusable,
    as_answer_turns,
    as_messages,
    as_text,
    ends_in_answer,
    has_substance,
    is_missing,
    leading_system,
    message,
    parse_transcript,
    unpack_messages,
)
from src.sequences import shared_length

CHANCE_CHARACTERS = 40  # a text up to this long may turn up in another by chance


class Parsed(NamedTuple):
    prompt: list[Message]
    answers: list[Message]
    ranks: tuple[float, ...] = ()  # of the answers, higher for better
    earlier: int = 0  # how many of the prompt's last turns are trained on too
    prefill: str = ""  # the given start of an answer, from which sampling goes on


class RankedCell(NamedTuple):
    rank: float
    cell: Any


class SingleAnswer(NamedTuple):
    prompt: list[Message]
    answer: Message
    given_turns: int  # how many of the prompt's turns the record gave as its prompt, and not as part of the answer


def parse_prompt(value: Any, chat: Chat) -> list[Message]:
    """Turns a prompt's cell, which holds messages, rendered text, a transcript or a plain question, into messages."""
    if isinstance(value, list | dict):
        return as_messages(value)
    text = as_text(value)
    if not text.strip():
        return []
    if chat.is_rendered(text):
        return [message(LITERAL, text)]
    turns = parse_transcript(text)
    if turns:
        is_open = turns[-1] == message("assistant", "")  # the text ends in "Assistant:"
        # Any other text that looks like turns may be a user quoting a dialogue.
        if is_open or text.startswith("\n\nHuman:"):
            if not chat.templated:
                return [message(LITERAL, text)]
            return turns[:-1] if is_open else turns
    return [message("user", text)]


def holds_question(answer: Any) -> bool:
    """Whether an answer's cell is a conversation with a turn of the user in it."""
    value = unpack_messages(answer)
    turns = as_messages(value) if isinstance(value, list) else parse_transcript(str(value))
    return any(turn["role"] == "user" for turn in turns or [])


def parse_ranked(prompt_cell: Any, ranking: Ranking, layout: Layout, chat: Chat, all_pairs: bool) -> Parsed:
    """Parses the prompt with its best and its worst answer, and their ranks.

    With `all_pairs`, the answers ranked in between are kept too, if they are usable and distinct.
    """
    best, *between, worst = best_first(ranking)
    if best.rank == worst.rank:
        raise Unusable(TIE)
    has_prompt_column = bool(layout.prompt)
    pair = parse_pair(prompt_cell, best.cell, worst.cell, chat, has_prompt_column)
    answers = list(pair.answers)
    ranks = [best.rank, worst.rank]
    if all_pairs:
        for middling in between:
            with contextlib.suppress(Unusable):
                other = parse_pair(prompt_cell, middling.cell, worst.cell, chat, has_prompt_column)
                if other.prompt == pair.prompt and other.answers[0] not in answers:
                    answers.insert(-1, other.answers[0])
                    ranks.insert(-1, middling.rank)
    return Parsed(pair.prompt, answers, tuple(ranks))


def best_first(ranking: Ranking) -> list[RankedCell]:
    """Sorts the answers from best to worst. Empty answers are left out, unless there are only two answers."""
    cells = map(unpack_messages, ranking.values)
    answers = [RankedCell(rank, cell) for rank, cell in zip(ranking.ranks, cells, strict=True)]
    if len(answers) > 2:
        answers = [answer for answer in answers if answer.cell and str(answer.cell).strip()]
    if len(answers) < 2:
        raise Unusable("fewer than two answers")
    return sorted(answers, key=lambda answer: -answer.rank)


def parse_pair(prompt_cell: Any, chosen: Any, rejected: Any, chat: Chat, has_prompt_column: bool) -> Parsed:
    """Parses a prompt and its two answers. Each answer's cell may begin with some of the prompt, or with all of it."""
    prompt = parse_prompt(prompt_cell, chat)
    sides = [as_answer_turns(chosen), as_answer_turns(rejected)]  # each a list of messages, which ends in its answer
    if not all(side and has_substance(side[-1]) for side in sides):
        raise Unusable("an empty answer")
    if sides[0] == sides[1]:
        raise Unusable("identical answers")

    if isinstance(chosen, str) and isinstance(rejected, str):
        # So far each text is one assistant turn, even if the text begins with the prompt.
        prompt_text = prompt_cell if isinstance(prompt_cell, str) else ""
        is_plain = prompt == [message("user", prompt_text)]  # a bare question, not a transcript or rendered text
        if has_prompt_column and both_repeat(prompt_text, chosen, rejected, is_plain=is_plain):
            sides = [[message("assistant", whole.removeprefix(prompt_text))] for whole in (chosen, rejected)]
        elif not has_prompt_column or (is_plain and parse_transcript(chosen) and parse_transcript(rejected)):
            sides = split_texts(chosen, rejected, chat)  # each text holds the prompt too, as in HH-RLHF

    shared_count = shared_length(sides[0][:-1], sides[1][:-1])
    shared = sides[0][:shared_count]
    if not all(len(side) == len(shared) + 1 and ends_in_answer(side) for side in sides):
        raise Unusable("the answers are not one assistant turn after a shared beginning")
    answers = [side[-1] for side in sides]
    if prompt and prompt[-1] in answers:  # the prompt's column holds the whole chosen conversation
        prompt = prompt[:-1]
    return Parsed(joined_prompt(prompt, shared), answers)


def both_repeat(prompt: str, chosen: str, rejected: str, *, is_plain: bool) -> bool:
    """Whether the answers begin with their prompt, and not by chance: "Hello" may well be how an answer begins.

    `is_plain` says that the prompt is a bare question, and neither a transcript nor rendered by a chat template.
    """
    may_be_chance = is_plain and len(prompt) <= CHANCE_CHARACTERS
    return bool(prompt) and chosen.startswith(prompt) and rejected.startswith(prompt) and not may_be_chance


def split_texts(chosen: str, rejected: str, chat: Chat) -> list[list[Message]]:
    """Turns two texts that each begin with the prompt into two conversations."""
    if chat.templated:
        chosen_turns = parse_transcript(chosen)
        rejected_turns = parse_transcript(rejected)
        if chosen_turns and rejected_turns:
            return [chosen_turns, rejected_turns]
    end = end_of_prompt(chosen[: shared_length(chosen, rejected)], chat)
    prompt = [message(LITERAL, chosen[:end])] if chosen[:end].strip() else []
    return [[*prompt, message("assistant", text[end:])] for text in (chosen, rejected)]


def end_of_prompt(shared: str, chat: Chat) -> int:
    """Finds the prompt's end in two texts' common prefix: after the last assistant header, or before the last word."""
    for header in (chat.header, "\nAssistant:"):  # as the chat template opens an answer, or a transcript
        if header and header in shared:
            return shared.rindex(header) + len(header)
    return max(shared.rfind(" "), shared.rfind("\n"), 0)


def joined_prompt(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """Joins the prompt's turns and the `shared` ones that both answers begin with, so that nothing is said twice.

    With S for a system message, U for the user and A for the assistant, the cases are, in order:

        prompt      shared                  result
        U1 A1 U2    U2, or nothing          the prompt
        S U1        U1 with further text    S, and the shared turns
        S           S U1                    the shared turns
        U1          A1 U2                   both
    """
    if prompt[len(prompt) - len(shared) :] == shared:
        return list(prompt)
    if opens_with_question(shared) and prompt and prompt[-1]["role"] == "user":
        questions = [turn["content"].strip() for turn in prompt if turn["role"] == "user"]
        for question in questions:
            if not any(question in turn["content"] for turn in shared):
                raise Unusable("the prompt is not part of the answers' conversation")
        return with_system_of(prompt, shared)
    if shared[: len(prompt)] == prompt:
        return shared
    return prompt + shared


def opens_with_question(turns: list[Message]) -> bool:
    """Whether the first turn that is not a system message is the user's, or is LITERAL text."""
    for turn in turns:
        if turn["role"] != "system":
            return turn["role"] in ("user", LITERAL)
    return False


def with_system_of(prompt: list[Message], turns: list[Message]) -> list[Message]:
    """Puts the prompt's system message before `turns`, unless `turns` already begin with a system message."""
    if leading_system(turns):
        return turns
    return leading_system(prompt) + turns


def parse_single(prompt_cell: Any, answer_cell: Any, chat: Chat) -> SingleAnswer:
    """Parses a conversation, and splits it at its last assistant turn.

    The conversation may begin in the prompt's cell and end in the answer's. `given_turns` then counts the turns of the
    prompt's cell. If one cell holds the whole conversation, `given_turns` is 0.
    """
    prompt = parse_prompt(prompt_cell, chat)
    cell = with_json_as_text(unpack_messages(answer_cell))
    answer_turns = as_answer_turns(cell)
    if cell is None or cell == []:
        return split_at_last_answer(prompt, given_turns=0)
    if ends_in_answer(prompt):
        answer_adds_nothing = cell == "" or prompt[-1] == answer_turns[-1]
        if len(prompt) > 1 and answer_adds_nothing:
            return split_at_last_answer(prompt, given_turns=0)
        raise Unusable("both the prompt and the answer's column end in an answer")

    repeated = repeated_turns(prompt, answer_turns)
    if not repeated and answer_turns[0]["role"] in ("system", "user"):  # the answer's cell is a whole conversation
        return split_at_last_answer(with_system_of(prompt, answer_turns), given_turns=0)
    return split_at_last_answer(prompt + answer_turns[repeated:], given_turns=len(prompt))


def with_json_as_text(cell: Any) -> Any:
    """Turns a float, or a dict that is no message, into JSON text. A missing value becomes None."""
    if not isinstance(cell, float | dict) or is_message(cell):
        return cell
    return None if is_missing(cell) else json.dumps(cell, ensure_ascii=False)


def repeated_turns(prompt: list[Message], answer: list[Message]) -> int:
    """Counts how many of the prompt's last turns the answer begins with."""
    for count in range(len(answer), 0, -1):
        if prompt[-count:] == answer[:count]:
            return count
    return 0


def split_at_last_answer(turns: list[Message], given_turns: int) -> SingleAnswer:
    """Makes the assistant's last turn the answer, and the turns before it the prompt. Later turns are dropped."""
    for index in reversed(range(len(turns))):
        if turns[index]["role"] == "assistant":
            return SingleAnswer(turns[:index], turns[index], given_turns)
    raise Unusable("no answer")
