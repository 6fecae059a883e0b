"""From a conversation to its trained turns, each with the turns before it, and from those back to few sequences.

A demonstration is a conversation for SFT. Its answer is trained on, and so are the assistant's turns among the last
`conversation.earlier` of its prompt. `limit` is always the most tokens that a sequence may have.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from src.data.chat import Chat
from src.data.messages import Conversation, Message, has_substance, leading_system
from src.data.notes import Notes
from src.sequences import Example

GREETING = 24  # characters, up to which the user has only said something like "Hi"
ONE_EXCHANGE = 3  # turns, with a system message
TURN_OVERHEAD = 8  # a rough count of the tokens that a template adds to a turn
TURN_SLACK = 2  # tokens a turn, added to the counted ones of the template's header and end of turn


class MaskedExample(NamedTuple):
    example: Example  # with one answer
    loss_mask: np.ndarray  # which of that answer's tokens are trained on


def opening_of(conversation: Conversation) -> list[Message]:
    """Returns a demonstration's opening turns. Those that open alike are held out together or not at all.

    The opening is everything before the first answer that follows more than a greeting. Otherwise all chats that begin
    with "Hi" would share one opening.
    """
    turns = conversation.prompt
    first_trained = len(turns) - conversation.earlier
    user_characters = 0
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant" and index >= first_trained and user_characters > GREETING:
            return turns[:index]
        if turn["role"] == "user":
            user_characters += len(turn["content"])
    return turns


def turn_offsets(turns: list[Message], chat: Chat, limit: int) -> list[int]:
    """Estimates how many tokens come before each turn, and before the end.

    All are 0 for a single exchange or a conversation that is short enough, so that `turns_of` drops no earlier turn.
    """
    most_tokens = sum(len(turn["content"]) + TURN_OVERHEAD for turn in turns)  # at one token a character
    if len(turns) <= ONE_EXCHANGE or most_tokens <= limit:
        return [0] * (len(turns) + 1)
    # `chat.header` is all that the template writes between the user's text and the assistant's. With the end of the
    # assistant's turn, that makes the template's tokens for two turns.
    overhead = len(chat.encode_one(chat.header + chat.end_of_turn)) // 2 + TURN_SLACK
    lengths = [len(ids) + overhead for ids in chat.encode([turn["content"] for turn in turns])]
    return [0, *itertools.accumulate(lengths)]


def next_window_start(prompt: list[Message], offsets: list[int], start: int, room: int) -> int:
    """Moves the start of a full window to the earliest user's turn that leaves half the `room` free, or to the latest.

    After so long a jump, several turns keep the same start, and `joined_turns` can put them into one sequence.
    """
    answer_end = offsets[len(prompt) + 1]
    for index in range(start + 1, len(prompt)):
        if prompt[index]["role"] == "user":
            start = index
            if answer_end - offsets[start] <= room // 2:
                break
    return start


def turns_of(conversation: Conversation, chat: Chat, limit: int, notes: Notes) -> Iterator[Conversation]:
    """Yields a conversation for each trained turn of a demonstration, with the turns before it as its prompt.

    In a long demonstration, that prompt is a sliding window, which starts at a user's turn.
    """
    turns = [*conversation.prompt, conversation.answers[0]]
    system = leading_system(turns)
    offsets = turn_offsets(turns, chat, limit)
    room = limit - offsets[len(system)]
    first_trained = len(conversation.prompt) - conversation.earlier
    start = len(system)  # of the window
    if turns[start]["role"] == "assistant" and first_trained <= start:
        notes.add("an assistant's turn before the first of the user's is not trained on", conversation.number)

    for index in range(max(first_trained, start + 1), len(turns)):
        turn = turns[index]
        if turn["role"] != "assistant" or turn.get("weight") == 0:  # a weight of 0 marks a turn as not trained on
            continue
        if index < len(conversation.prompt) and not has_substance(turn):  # neither text nor a tool call
            continue
        end = offsets[index + 1]
        if end - offsets[start] > room:
            later_start = next_window_start(turns[:index], offsets, start, room)
            if start == len(system) and later_start > start:
                notes.add("late turns see only the turns before them that fit", conversation.number)
            start = later_start
        yield conversation._replace(prompt=system + turns[start:index], answers=[turn])


def joined_turns(examples: list[Example], limit: int) -> list[MaskedExample]:
    """Joins turns into one sequence where a prompt continues the turn before, and masks the tokens between them."""
    joined: list[MaskedExample] = []
    for example in examples:
        (answer,) = example.answers
        fits = len(example.prompt) + len(answer) <= limit
        if joined and fits and goes_on_from(joined[-1].example, example):
            joined[-1] = with_next_turn(joined[-1], example)
        else:
            joined.append(MaskedExample(example, np.ones(len(answer), bool)))
    return joined


def goes_on_from(earlier: Example, later: Example) -> bool:
    """Whether the later example's prompt begins with all of the earlier one, its answer included."""
    so_far = np.concatenate([earlier.prompt, *earlier.answers])
    return np.array_equal(later.prompt[: len(so_far)], so_far)


def with_next_turn(earlier: MaskedExample, later: Example) -> MaskedExample:
    """Extends the earlier example to the end of the later one's answer. The tokens in between are not trained on."""
    prompt = earlier.example.prompt
    (answer,) = later.answers
    before_answer = later.prompt[len(prompt) :]
    between = np.zeros(len(before_answer) - len(earlier.loss_mask), bool)
    longer = Example(prompt, (np.concatenate([before_answer, answer]),))
    return MaskedExample(longer, np.concatenate([earlier.loss_mask, between, np.ones(len(answer), bool)]))
