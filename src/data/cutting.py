"""Fitting a prompt and its answers into the length limits.

A prompt is plain if it doesn't go through a chat template. A header is what the template writes to open a turn. An
exchange is a user's turn with all that follows, up to the user's next turn.
"""

import bisect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from src.data.chat import Chat
from src.data.messages import Conversation, Message, Unusable, leading_system, message
from src.errors import UserError
from src.options import DataOptions, Options
from src.sequences import Example

QUESTION_SHARE = 1 / 4  # of a prompt's limit. A system message is dropped if the question would be cut to less
MANY_TURNS = 8  # longer prompts drop their old exchanges by bisection, since each try renders all remaining turns


class Fitted(NamedTuple):
    example: Example
    cuts: list[str]  # notes for the user, such as "prompt cut"


def shorten(chat: Chat, conversation: Conversation, ids: list[int], limit: int, lead: str = "") -> list[int]:
    """Cuts a prompt's `ids` to `limit` tokens, oldest content first, so that every turn keeps its header.

    `lead` is text that follows the assistant's header and counts as prompt: a prefill, or an empty thinking block.
    """
    if not chat.is_plain(conversation.prompt):
        shortened = shorten_turns(chat, conversation, ids, limit, lead)
        if shortened is not None:
            return shortened
    # The prompt is plain, or its template alone is too long. Only the BOS and the last tokens are kept.
    bos = ids[:1] if ids[0] == chat.tokenizer.bos_token_id else []
    room = limit - len(bos)
    if room <= len(chat.encode_one(chat.header)):
        raise UserError(f"--max-prompt-length {limit} leaves no room before the assistant's header. Raise it.")
    return bos + ids[-room:]


def shorten_turns(chat: Chat, conversation: Conversation, ids: list[int], limit: int, lead: str) -> list[int] | None:
    """Cuts the oldest turns' content until the prompt fits. Returns None if the template's own text leaves no room.

    The arguments are those of `shorten`.
    """

    def tokens(messages: list[Message]) -> list[int]:
        return chat.encode_one(chat.render(conversation._replace(prompt=messages)) + lead)

    system = leading_system(conversation.prompt)
    turns = [dict(turn) for turn in conversation.prompt[len(system) :]]  # copies, since `remove_oldest` edits them
    overhead = len(tokens([*system, message("user", "")]))
    if system:
        question_tokens = len(chat.encode_one(turns[-1]["content"]))
        least_for_question = min(question_tokens, int(QUESTION_SHARE * limit))
        if overhead + least_for_question > limit:  # the system message would crowd the question out
            system = []
            overhead = len(tokens([message("user", "")]))
            ids = tokens(turns)

    if len(turns) > MANY_TURNS:
        starts = exchange_starts(turns)
        first_to_fit = bisect.bisect_left(starts, True, key=lambda start: len(tokens(system + turns[start:])) <= limit)
        start = starts[max(first_to_fit - 1, 0)]  # one exchange earlier, since a part of that exchange may fit too
        turns = turns[start:]
        ids = tokens(system + turns)
    has_room = limit > overhead
    while len(ids) > limit and has_room and has_content(turns):
        turns = remove_oldest(chat, turns, len(ids) - limit, conversation.instruction)
        ids = tokens(system + turns)
    if len(ids) <= limit and has_content(turns):
        return ids
    return None


def has_content(turns: list[Message]) -> bool:
    return any(turn["content"] for turn in turns)


def exchange_starts(turns: list[Message]) -> list[int]:
    """Returns the index at which each exchange starts."""
    return [index for index, turn in enumerate(turns) if index == 0 or turn["role"] == "user"]


def without_first_tokens(chat: Chat, text: str, count: int) -> tuple[str, int]:
    """Cuts up to `count` tokens from the text's start. Returns the rest, and how many tokens remain to be cut."""
    offsets = chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    if count >= len(offsets):
        return "", count - len(offsets)
    if not count:
        return text, 0
    _, end = offsets[count - 1]
    return text[max(end, 1) :], 0  # at least one character goes, even if the cut tokens cover none


def remove_oldest(chat: Chat, turns: list[Message], count: int, instruction: str) -> list[Message]:
    """Removes up to `count` tokens from the oldest exchange. An emptied exchange is dropped, unless it is the last.

    `instruction` is the question of a record that also has an `input`, as in Alpaca, or else "". Within a turn, the
    text before the instruction is cut first, then the text after the instruction, and the instruction itself last.
    """
    starts = exchange_starts(turns)
    end = starts[1] if len(starts) > 1 else len(turns)
    oldest, later = turns[:end], turns[end:]
    for turn in oldest:
        if instruction:
            before, question, after = turn["content"].partition(instruction)
        else:
            before, question, after = turn["content"], "", ""
        before, count = without_first_tokens(chat, before, count)
        after, count = without_first_tokens(chat, after, count)
        question, count = without_first_tokens(chat, question, count)
        turn["content"] = before + question + after
        if not count:
            break
    if later and not has_content(oldest):
        return later
    return turns


def fit_example(
    chat: Chat,
    cut_prompt: Callable[[int], list[int]],
    prompt: list[int],
    answers: list[list[int]],
    options: DataOptions,
) -> Fitted:
    """Fits an example into the length limits, by cutting the prompt first and then the answers' ends.

    `cut_prompt` returns the prompt, cut to a given number of tokens.
    """
    cuts = []
    longest = max(map(len, answers), default=0)
    limit = options.max_prompt_length
    if answers:  # the prompt may use the room that the answers leave
        limit = max(options.max_length - longest, limit)
    if len(prompt) > limit:
        prompt = cut_prompt(limit)
        cuts.append("prompt cut")
    if answers and len(prompt) + longest > options.max_length:  # prompts alone have no --max-length
        room = options.max_length - len(prompt)
        answers = [cut_answer(chat, ids, room) for ids in answers]
        cuts.append("answer cut")
    if not all(answers):
        raise Unusable("an empty answer after the cut")
    if len(answers) > 1 and answers[0] == answers[-1]:
        raise Unusable("identical answers after the cut" if cuts else "identical answers")
    example = Example(np.array(prompt, np.int32), tuple(np.array(answer, np.int32) for answer in answers))
    return Fitted(example, cuts)


def cut_answer(chat: Chat, ids: list[int], room: int) -> list[int]:
    """Cuts an answer to `room` tokens. A cut answer has no EOS or end-of-turn token.

    Such a token is removed even if it fits in `room`, as when the cut only takes a template's final line break.
    """
    if len(ids) <= room:
        return ids
    return list(itertools.takewhile(lambda token: token not in chat.ending_ids, ids[:room]))


def with_lengths(options: Options, context: int, length: int, prompt_share: float) -> Options:
    """Fills in the length limits that the user didn't give, shrunk to fit the model's `context` of tokens.

    By default, --max-length is `length`, and --max-prompt-length is `prompt_share` of --max-length.
    """
    options = options.fill(max_length=min(length, context))
    options = options.fill(max_prompt_length=max(int(prompt_share * options.data.max_length), 1))
    length = options.data.max_length
    prompt_length = options.data.max_prompt_length
    if length > context:
        raise UserError(f"--max-length {length} is above the model's context of {context} tokens. Lower it.")
    if prompt_length >= length:
        raise UserError(f"--max-prompt-length {prompt_length} must be below --max-length {length}.")
    return options
