"""Fitting a prompt and its answers into the length limits."""

import bisect
import itertools
from collections.abc import Callable

import numpy as np

from src.data.chat import Chat
from src.data.messages import Conversation, Message, Unusable, message
from src.errors import UserError
from src.options import DataOptions, Options
from src.sequences import Example


def shorten(chat: Chat, conversation: Conversation, ids: list[int], limit: int, lead: str = "") -> list[int]:
    """Cut a prompt to `limit` tokens, oldest content first, so that every turn keeps its header.

    `lead` is the start of the assistant's turn that belongs to the prompt.
    """

    def tokens(messages: list[Message]) -> list[int]:
        return chat.encode([chat.render(conversation._replace(prompt=messages)) + lead])[0]

    if not chat.is_plain(conversation.prompt):
        turns, uncut = [dict(turn) for turn in conversation.prompt], ids
        system = [turns.pop(0)] if turns[0]["role"] == "system" else []
        frame = len(tokens([*system, message("user", "")]))
        if system and frame + min(len(chat.encode([turns[-1]["content"]])[0]), limit // 4) > limit:
            system = []  # it would leave no room for the question
            frame, ids = len(tokens([message("user", "")])), tokens(turns)
        if len(turns) > 8:  # by halving, since each try renders all that is left
            starts = [index for index, turn in enumerate(turns) if not index or turn["role"] == "user"]
            fitting = bisect.bisect_left(starts, True, key=lambda start: len(tokens(system + turns[start:])) <= limit)
            turns = turns[starts[max(fitting - 1, 0)] :]
            ids = tokens(system + turns)
        while len(ids) > limit > frame and any(turn["content"] for turn in turns):
            turns = remove_oldest(chat, turns, len(ids) - limit, conversation.instruction)
            ids = tokens(system + turns)
        if len(ids) <= limit and any(turn["content"] for turn in turns):
            return ids
        ids = uncut  # the template's own text is too long: keep the end, whatever it is
    bos = ids[:1] if ids[0] == chat.tokenizer.bos_token_id else []
    if limit <= len(bos) + len(chat.encode([chat.header])[0]):
        raise UserError(f"--max-prompt-length {limit} leaves no room before the assistant's header. Raise it.")
    return bos + ids[len(bos) - limit :]


def without_first_tokens(chat: Chat, text: str, count: int) -> tuple[str, int]:
    """What is left of the text, and of the count."""
    offsets = chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    if count >= len(offsets):
        return "", count - len(offsets)
    return (text[max(offsets[count - 1][1], 1) :] if count else text), 0


def remove_oldest(chat: Chat, turns: list[Message], count: int, instruction: str) -> list[Message]:
    """Remove up to `count` tokens from the oldest content, or an exchange that has none left.

    An instruction outlasts the context before it and the input after it.
    """
    exchange = next((index for index, turn in enumerate(turns) if index and turn["role"] == "user"), len(turns))
    for turn in turns[:exchange]:
        before, kept, after = turn["content"].partition(instruction) if instruction else (turn["content"], "", "")
        before, count = without_first_tokens(chat, before, count)
        after, count = without_first_tokens(chat, after, count)
        kept, count = without_first_tokens(chat, kept, count)
        turn["content"] = before + kept + after
        if not count:
            break
    return turns if any(turn["content"] for turn in turns[:exchange]) else turns[exchange:] or turns


def fit_example(
    chat: Chat,
    cut_prompt: Callable[[int], list[int]],
    prompt: list[int],
    answers: list[list[int]],
    options: DataOptions,
) -> tuple[Example, list[str]]:
    """Cut the prompt first, then the answers' ends. Also says what was cut."""
    cuts, longest = [], max(map(len, answers), default=0)
    limit = max(options.max_length - longest, options.max_prompt_length) if answers else options.max_prompt_length
    if len(prompt) > limit:
        prompt = cut_prompt(limit)
        cuts.append("prompt cut")
    if answers and longest > (room := options.max_length - len(prompt)):
        cuts.append("answer cut")
        # A cut answer gets no EOS, even if only the line break after it was cut.
        answers = [
            ids if len(ids) <= room else list(itertools.takewhile(lambda i: i not in chat.ending_ids, ids[:room]))
            for ids in answers
        ]
    if not all(answers):
        raise Unusable("an empty answer after the cut")
    if len(answers) > 1 and answers[0] == answers[-1]:
        raise Unusable("identical answers after the cut" if cuts else "identical answers")
    return Example(np.array(prompt, np.int32), tuple(np.array(answer, np.int32) for answer in answers)), cuts


def with_lengths(options: Options, context: int, length: int, prompt_share: float) -> Options:
    """A recipe's limits shrink to fit a small model. Limits that the user gave are never changed."""
    options = options.fill(max_length=min(length, context))
    options = options.fill(max_prompt_length=max(int(prompt_share * options.data.max_length), 1))
    length, prompt_length = options.data.max_length, options.data.max_prompt_length
    if length > context:
        raise UserError(f"--max-length {length} is above the model's context of {context} tokens. Lower it.")
    if prompt_length >= length:
        raise UserError(f"--max-prompt-length {prompt_length} must be below --max-length {length}.")
    return options
