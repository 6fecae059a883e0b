"""What a record holds around its prompt and answers: context, history, a system message, tools and options.

`layout.prompt` is the name of the record's prompt column. A message with the role LITERAL is text that reaches the
model as it is, without a chat template. `Unusable` drops the record.
"""

import json
from typing import Any

from src.data.chat import Chat
from src.data.conversations import CHANCE_CHARACTERS
from src.data.json_files import is_message
from src.data.judgements import as_number
from src.data.layouts import OPTIONS_COLUMN, Layout
from src.data.messages import (
    LITERAL,
    Message,
    Unusable,
    as_messages,
    as_text,
    leading_system,
    message,
    unpack,
    unpack_messages,
    without_null_fields,
)
from src.data.records import Record


def prompt_and_tools(record: Record, layout: Layout) -> tuple[Any, Any]:
    """Returns the record's prompt and its tools, not yet converted to messages."""
    prompt = unpack_messages(layout.prompt_in(record))
    tools = record.get("tools") or record.get("functions")
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI: {"input": {"messages": [...], "tools": [...]}}
        tools = prompt.get("tools") or tools
        prompt = prompt["messages"]
    if layout.prompt == "instruction":  # Alpaca: {"instruction": "Translate.", "input": "Hi"}
        texts = (as_text(prompt), as_text(record.get("input")))
        prompt = "\n\n".join(text for text in texts if text.strip())
    return prompt, tools


def instruction_of(record: Record, layout: Layout) -> str:
    """Returns the record's question, followed by a blank line. A record without an `input` gives "".

    In the prompt, the `input` comes right after this text. When a prompt is too long, `remove_oldest` searches for
    this text, so as to cut the context and the input first and the question last.
    """
    question = layout.prompt_in(record)
    has_input = layout.prompt != "input" and bool(record.get("input"))
    if has_input and isinstance(question, str) and question.strip():
        return f"{question}\n\n"
    return ""


def template_options_of(record: Record) -> dict[str, Any] | None:
    options = unpack(record.get(OPTIONS_COLUMN)) or {}
    if not isinstance(options, dict):
        raise Unusable(f"`{OPTIONS_COLUMN}` that are not an object")
    return without_null_fields(options) or None


def margin_of(record: Record) -> float:
    """Returns how far a reward model should score the chosen answer above the other. An empty cell gives 0."""
    cell = record.get("margin")
    if str(cell).strip().lower() in ("", "none", "nan"):
        return 0.0
    margin = as_number(cell)
    if margin is None:
        raise Unusable("a `margin` that is not a number")
    return margin


def complete_prompt(
    prompt: list[Message], record: Record, layout: Layout, chat: Chat, system_prompt: str | None, *, at_start: bool
) -> list[Message]:
    """Adds the record's context, history and system message to the prompt.

    The context goes into the user's last turn, or into the first turn if `at_start` is set. `system_prompt` is used
    only if the record has no system message.
    """
    if not any(turn["content"].strip() for turn in prompt if turn["role"] != "system"):
        raise Unusable("no prompt")
    if prompt[-1]["role"] in ("assistant", "system"):
        raise Unusable("the prompt does not end with a user's or tool's turn")
    prompt = with_context(prompt, record, layout, at_start)
    history = history_of(record)
    system_text = system_text_of(record) or system_prompt

    system = leading_system(prompt)
    turns = prompt[len(system) :]
    if system_text and not system:
        system = [message("system", system_text)]
    prompt = system + as_messages(history) + turns
    # LITERAL text bypasses the chat template, so a system message before the text would lack the template's tags.
    # Without a template, a system message does no harm, but history would make the text a line of a transcript.
    has_literal_among_turns = len(prompt) > 1 and any(turn["role"] == LITERAL for turn in prompt)
    if (chat.templated or history) and has_literal_among_turns:
        raise Unusable("rendered or plain text can't take a system message or history")
    return prompt


def system_text_of(record: Record) -> str:
    return as_text(record.get("system")).strip() or as_text(record.get("system_prompt")).strip()


def history_of(record: Record) -> list[Any]:
    """Returns the record's earlier turns, for `as_messages`. Alpaca has them as [["question", "answer"], ...]."""
    history = unpack(record.get("history")) or []
    if not isinstance(history, list):
        raise Unusable("a history that is not a list")
    if not all(isinstance(exchange, list | tuple) and len(exchange) == 2 for exchange in history):
        return history
    turns = []
    for question, answer in history:
        turns += [message("user", question), message("assistant", answer)]
    return turns


def with_context(prompt: list[Message], record: Record, layout: Layout, at_start: bool) -> list[Message]:
    """Adds the record's `context` and `input` to the prompt, unless the prompt already has them."""
    for column in ("context", "input"):
        cell = record.get(column)
        # `prompt_and_tools` has already joined an `instruction` with its `input`.
        is_read = column == layout.prompt or (column == "input" and layout.prompt == "instruction")
        if is_read or cell in (None, "", [], {}):
            continue
        parts = cell if isinstance(cell, list) else [cell]
        if is_message(parts[0]):
            prompt = with_earlier_turns(prompt, as_messages(parts))
            continue
        text = "\n\n".join(map(context_text, parts))
        if text.strip() and not holds_text(prompt, text):
            prompt = with_text_at_question(prompt, column, text, at_start)
    return prompt


def with_earlier_turns(prompt: list[Message], turns: list[Message]) -> list[Message]:
    """Inserts `turns` after the prompt's system message, unless the prompt already has them.

    The prompt's system message is not repeated. Nor is the prompt's first turn, if `turns` ends with that turn.
    """
    system = leading_system(prompt)
    later = prompt[len(system) :]
    earlier = [turn for turn in turns if turn not in system]
    if not earlier or earlier[0] in later:
        return prompt
    if earlier[-1:] == later[:1]:
        earlier = earlier[:-1]
    return system + earlier + later


def context_text(part: Any) -> str:
    if isinstance(part, dict | list):
        return json.dumps(part, ensure_ascii=False, default=str)
    return as_text(part)


def holds_text(prompt: list[Message], text: str) -> bool:
    """Whether the prompt already has the text. A short text may occur by chance, so it must match a whole line."""
    if len(text) > CHANCE_CHARACTERS:
        return any(text.strip() in turn["content"] for turn in prompt)
    return any(text.strip() in turn["content"].split("\n") for turn in prompt)


def with_text_at_question(prompt: list[Message], column: str, text: str, at_start: bool) -> list[Message]:
    """Adds `text` to the user's last turn, or to the user's first turn if `at_start` is set.

    Text from the column `context` goes before the turn's content, and text from `input` goes after.
    """
    user_indices = [index for index, turn in enumerate(prompt) if turn["role"] == "user"]
    if not user_indices:
        raise Unusable(f"rendered or plain text can't take a `{column}` (--columns {column}= leaves it out)")
    index = user_indices[0] if at_start else user_indices[-1]
    question = prompt[index]["content"]
    content = f"{text}\n\n{question}" if column == "context" else f"{question}\n\n{text}"
    return [*prompt[:index], prompt[index] | {"content": content}, *prompt[index + 1 :]]
