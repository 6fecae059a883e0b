"""From a record's prompt and answers to one conversation, wherever the record draws the line between them."""

import contextlib
import json
from typing import Any

from src.data.chat import Chat
from src.data.judgements import TIE, Ranking, as_number
from src.data.layouts import OPTIONS_COLUMN, Layout
from src.data.messages import (
    LITERAL,
    Message,
    Unusable,
    as_messages,
    as_text,
    message,
    parse_transcript,
    unpack,
    unpack_messages,
    without_null_fields,
)
from src.data.records import Record
from src.sequences import shared_length


def parse_prompt(value: Any, chat: Chat) -> list[Message]:
    if isinstance(value, list | dict):
        return as_messages(value)
    text = as_text(value)
    if not text.strip():
        return []
    if chat.is_rendered(text):
        return [message(LITERAL, text)]
    turns = parse_transcript(text)
    if turns and (turns[-1] == message("assistant", "") or text.startswith("\n\nHuman:")):
        if not chat.templated:
            return [message(LITERAL, text)]
        return turns[:-1] if turns[-1] == message("assistant", "") else turns
    return [message("user", text)]


def split_texts(chosen: str, rejected: str, chat: Chat) -> list[list[Message]]:
    """Two texts that hold their prompt, as two conversations."""
    transcripts = [turns for text in (chosen, rejected) if chat.templated and (turns := parse_transcript(text))]
    if len(transcripts) == 2:
        return transcripts
    shared = chosen[: shared_length(chosen, rejected)]
    header = next((header for header in (chat.header, "\nAssistant:") if header and header in shared), None)
    end = shared.rindex(header) + len(header) if header else max(shared.rfind(" "), shared.rfind("\n"), 0)
    prompt = [message(LITERAL, shared[:end])] if shared[:end].strip() else []
    return [[*prompt, message("assistant", text[end:])] for text in (chosen, rejected)]


def parse_pair(
    prompt_value: Any, chosen: Any, rejected: Any, chat: Chat, has_prompt_column: bool
) -> tuple[list[Message], list[Message]]:
    """The prompt and the two answers, wherever the record draws the line between them."""
    prompt = parse_prompt(prompt_value, chat)
    sides = [
        as_messages(value) if isinstance(value, list | dict) else [message("assistant", as_text(value))]
        for value in (chosen, rejected)
    ]
    if not all(side and (side[-1]["content"].strip() or "tool_calls" in side[-1]) for side in sides):
        raise Unusable("an empty answer")
    if sides[0] == sides[1]:
        raise Unusable("identical answers")
    if isinstance(chosen, str) and isinstance(rejected, str):
        text = prompt_value if isinstance(prompt_value, str) else ""
        is_plain = prompt == [message("user", text)]
        if not has_prompt_column:
            sides = split_texts(chosen, rejected, chat)
        elif text and chosen.startswith(text) and rejected.startswith(text) and (not is_plain or len(text) > 40):
            # Both repeat the prompt. A short plain one, such as "Hello", may well be how an answer begins.
            sides = [[message("assistant", whole[len(text) :])] for whole in (chosen, rejected)]
        elif is_plain and parse_transcript(chosen) and parse_transcript(rejected):
            sides = split_texts(chosen, rejected, chat)

    length = shared_length(sides[0][:-1], sides[1][:-1])
    shared = sides[0][:length]
    if any(len(side) != length + 1 or side[-1]["role"] != "assistant" for side in sides):
        raise Unusable("the answers are not one assistant turn after a shared beginning")
    if prompt and prompt[-1] in (side[-1] for side in sides):  # the column holds the whole chosen conversation
        prompt = prompt[:-1]
    asked = [turn["content"].strip() for turn in prompt if turn["role"] == "user"]
    opening = next((turn["role"] for turn in shared if turn["role"] != "system"), None)
    if prompt[len(prompt) - length :] == shared:  # the answers repeat the prompt's end, or nothing
        shared = []
    elif asked and opening in ("user", LITERAL) and prompt[-1]["role"] == "user":  # the answers repeat the prompt
        if not all(any(question in turn["content"] for turn in shared) for question in asked):
            raise Unusable("the prompt is not part of the answers' conversation")
        prompt = prompt[:1] if prompt[0]["role"] == "system" != shared[0]["role"] else []
    elif shared[: len(prompt)] == prompt:
        prompt = []
    return prompt + shared, [side[-1] for side in sides]


def prompt_cell(record: Record, layout: Layout) -> tuple[Any, Any]:
    """The prompt's value and the tools."""
    value, tools = unpack_messages(record.get(layout.prompt or "")), record.get("tools") or record.get("functions")
    if isinstance(value, dict) and "messages" in value:  # OpenAI
        value, tools = value["messages"], value.get("tools")
    if layout.prompt == "instruction":
        value = "\n\n".join(text for text in (as_text(value), as_text(record.get("input"))) if text.strip())
    return value, tools


def instruction_of(record: Record, layout: Layout) -> str:
    """A question that is about the record's `input`."""
    question = record.get(layout.prompt or "")
    has_input = layout.prompt != "input" and bool(record.get("input"))
    return f"{question}\n\n" if has_input and isinstance(question, str) and question.strip() else ""


def template_options_of(record: Record) -> dict[str, Any] | None:
    options = unpack(record.get(OPTIONS_COLUMN)) or {}
    if not isinstance(options, dict):
        raise Unusable(f"`{OPTIONS_COLUMN}` that are not an object")
    return without_null_fields(options) or None


def margin_of(record: Record) -> float:
    cell = record.get("margin")
    if str(cell).strip().lower() in ("", "none", "nan"):
        return 0.0
    margin = as_number(cell)
    if margin is None:
        raise Unusable("a `margin` that is not a number")
    return margin


def holds_question(answer: Any) -> bool:
    turns = unpack_messages(answer)
    turns = as_messages(turns) if isinstance(turns, list) else parse_transcript(str(turns)) or []
    return any(turn["role"] == "user" for turn in turns)


def with_context(prompt: list[Message], record: Record, layout: Layout, at_start: bool) -> list[Message]:
    """`context` goes before the question, and `input` after it, unless the prompt has them already.

    The question is the last one or, `at_start`, the first.
    """
    for column in ("context", "input"):
        cell = record.get(column)
        if cell in (None, "", [], {}) or column == layout.prompt or (column, layout.prompt) == ("input", "instruction"):
            continue
        parts = cell if isinstance(cell, list) else [cell]
        if isinstance(parts[0], dict) and parts[0].keys() & {"role", "from"}:  # earlier turns
            turns = as_messages(parts)
            prompt = prompt if turns[0] in prompt else turns + prompt[turns[-1] == prompt[0] :]
            continue
        text = "\n\n".join(
            json.dumps(part, ensure_ascii=False, default=str) if isinstance(part, dict | list) else as_text(part)
            for part in parts
        )
        known = [turn["content"] if len(text) > 40 else turn["content"].split("\n") for turn in prompt]
        if not text.strip() or any(text.strip() in part for part in known):  # a short one may be there by chance
            continue
        last = (min if at_start else max)(
            (index for index, turn in enumerate(prompt) if turn["role"] == "user"), default=None
        )
        if last is None:
            raise Unusable(f"rendered or plain text can't take a `{column}` (--columns {column}= leaves it out)")
        joined = "\n\n".join([text, prompt[last]["content"]][:: 1 if column == "context" else -1])
        prompt = [*prompt[:last], prompt[last] | {"content": joined}, *prompt[last + 1 :]]
    return prompt


def complete_prompt(
    prompt: list[Message], record: Record, layout: Layout, chat: Chat, system_prompt: str | None, *, at_start: bool
) -> list[Message]:
    """With the record's context, history and system message."""
    if not any(turn["content"].strip() for turn in prompt if turn["role"] != "system"):
        raise Unusable("no prompt")
    if prompt[-1]["role"] in ("assistant", "system"):
        raise Unusable("the prompt does not end with a user's or tool's turn")
    prompt = with_context(prompt, record, layout, at_start)
    history = unpack(record.get("history")) or []
    if not isinstance(history, list):
        raise Unusable("a history that is not a list")
    if all(isinstance(exchange, list | tuple) and len(exchange) == 2 for exchange in history):
        history = [message(*turn) for exchange in history for turn in zip(("user", "assistant"), exchange, strict=True)]
    system = as_text(record.get("system")).strip() or as_text(record.get("system_prompt")).strip() or system_prompt
    if prompt[0]["role"] == "system":
        prompt = prompt[:1] + as_messages(history) + prompt[1:]
    else:
        prompt = ([message("system", system)] if system else []) + as_messages(history) + prompt
    if (chat.templated or history) and len(prompt) > 1 and any(turn["role"] == LITERAL for turn in prompt):
        raise Unusable("rendered or plain text can't take a system message or history")
    return prompt


def parse_ranked(
    value: Any, ranking: Ranking, layout: Layout, chat: Chat, all_pairs: bool
) -> tuple[list[Message], list[Message], tuple[float, ...]]:
    """The prompt, and the best and the worst answer or all of them, with their ranks."""
    entries = [(rank, unpack_messages(cell)) for rank, cell in zip(ranking.ranks, ranking.values, strict=True)]
    if len(entries) > 2:
        entries = [(rank, cell) for rank, cell in entries if cell and str(cell).strip()]
    if len(entries) < 2:
        raise Unusable("fewer than two answers")
    entries.sort(key=lambda entry: -entry[0])
    if entries[0][0] == entries[-1][0]:
        raise Unusable(TIE)
    prompt, answers = parse_pair(value, entries[0][1], entries[-1][1], chat, bool(layout.prompt))
    ranks = [entries[0][0], entries[-1][0]]
    if not all_pairs:
        return prompt, answers, tuple(ranks)
    for rank, cell in entries[1:-1]:
        with contextlib.suppress(Unusable):
            same, (answer, _) = parse_pair(value, cell, entries[-1][1], chat, bool(layout.prompt))
            if same == prompt and answer not in answers:
                answers.insert(-1, answer)
                ranks.insert(-1, rank)
    return prompt, answers, tuple(ranks)


def parse_single(value: Any, cell: Any, chat: Chat) -> tuple[list[Message], Message, int]:
    """A conversation up to its last assistant turn, that turn, and how many turns before it came as the prompt."""
    prompt, cell = parse_prompt(value, chat), unpack_messages(cell)
    if isinstance(cell, float | dict) and not (isinstance(cell, dict) and cell.keys() & {"role", "from"}):
        cell = json.dumps(cell, ensure_ascii=False) if cell == cell else None
    answer = as_messages(cell) if isinstance(cell, list | dict) else [message("assistant", as_text(cell))]
    if cell is None or (
        prompt and prompt[-1]["role"] == "assistant" and len(prompt) > 1 and (cell == "" or prompt[-1] == answer[-1])
    ):
        turns, given = prompt, 0
    elif prompt and prompt[-1]["role"] == "assistant":
        raise Unusable("both the prompt and the answer's column end in an answer")
    else:  # the answer may repeat the prompt's end
        overlap = next(n for n in range(len(answer), -1, -1) if not n or prompt[-n:] == answer[:n])
        repeats = not overlap and answer[0]["role"] in ("system", "user")
        system = prompt[:1] if prompt and prompt[0]["role"] == "system" != answer[0]["role"] else []
        turns, given = (system + answer, 0) if repeats else (prompt + answer[overlap:], len(prompt))
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    if last is None:
        raise Unusable("no answer")
    return turns[:last], turns[last], given
