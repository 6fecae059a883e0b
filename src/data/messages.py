"""From the values in a record to messages, as chat templates take them.

A cell is a record's value in one column. A turn is one message, and a thought is the reasoning before an answer.
"""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from src.data.json_files import is_message
from src.data.records import Record

Message = dict[str, Any]
LITERAL = "literal"  # the role of text that reaches the model as it is
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function"),
}
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# A turn that has 0 or false under one of these is not trained on.
TRAINING_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
MESSAGE_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "tool_call_id", *THOUGHT_KEYS}
SPEAKER = r"(System|Human|User|Assistant):[ \t]*"
OBJECT_START = re.compile(r"""\s*\[?\s*\{\s*["']""")  # as {" or [{'
MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")  # as [{"role"
SURROGATE = re.compile("[\ud800-\udfff]")
SHOWN_ROLE = 20  # characters of an unknown role that an error shows


class Unusable(Exception):
    """A record that can't be trained on. The exception's text is the reason under which the record is counted."""


class Conversation(NamedTuple):
    """One usable record as messages, whatever its layout was."""

    number: int  # of the record, from 1
    prompt: list[Message]
    answers: list[Message]  # the best first
    tools: list[Any] | None
    record: Record  # the cells, by column
    ranks: tuple[float, ...] = ()  # of the answers, higher for better. A lone answer is good with 1 and bad with 0
    why: str = ""  # the reason for the answers' order, in words for the user
    earlier: int = 0  # SFT also trains on the assistant's turns among the prompt's last `earlier` turns
    template_options: dict[str, Any] | None = None  # the record's `chat_template_kwargs`
    prefill: str = ""  # the start of the assistant's turn, from which a sampled response goes on
    margin: float = 0.0  # by which a reward model should prefer the chosen answer
    instruction: str = ""  # the question, if an `input` follows it as in Alpaca. Cut last when its turn is too long

    def prompt_with_prefill(self) -> list[Message]:
        if not self.prefill:
            return self.prompt
        return [*self.prompt, message("assistant", self.prefill)]


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def ends_in_answer(turns: list[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == "assistant"


def leading_system(turns: list[Message]) -> list[Message]:
    """Returns the system message that the turns begin with, as a list of one or none."""
    return turns[:1] if turns and turns[0]["role"] == "system" else []


def has_substance(turn: Message) -> bool:
    """Whether the turn has any text or a tool call."""
    return bool(turn["content"].strip()) or "tool_calls" in turn


def is_missing(value: object) -> bool:
    """Whether the value is None or NaN. pandas writes a missing value as NaN, which differs from itself."""
    return value is None or value != value


def unpack(value: Any) -> Any:
    """Parses a cell that holds a structure as text: JSON or, from pandas, Python's notation."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    raise Unusable("a cell holds a list that is neither JSON nor Python")


def unpack_messages(value: Any) -> Any:
    """Parses messages that are held as text. Other JSON, which may well be an answer, stays text."""
    if not (isinstance(value, str) and OBJECT_START.match(value)):
        return value
    try:
        unpacked = unpack(value)
    except Unusable:
        if MESSAGE_LIST_START.match(value):
            raise
        return value
    first = unpacked[0] if isinstance(unpacked, list) else unpacked
    keys = set(first) if isinstance(first, dict) else set()
    holds_messages = "messages" in keys or keys >= {"role", "content"} or keys >= {"from", "value"}
    return unpacked if holds_messages else value


def as_objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Reads a cell as a list of dicts without null fields. `name` is what an error calls the dicts."""
    objects = unpack(value) or []
    if not isinstance(objects, list):
        objects = [objects]
    if not all(isinstance(item, dict) for item in objects):
        raise Unusable(f"{name} that are not a list of objects")
    return [without_null_fields(item) for item in objects]


def without_null_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def without_nulls(value: Any) -> Any:
    """Removes the null fields of dicts at every depth."""
    if isinstance(value, dict):
        return {name: without_nulls(part) for name, part in without_null_fields(value).items()}
    if isinstance(value, list):
        return [without_nulls(part) for part in value]
    return value


def has_null_property(value: Any) -> bool:
    """Whether a tool's schema has a null property, the sign of an export from a table such as Parquet.

    A table's column has one type, so each tool gets the properties of all the other tools, as nulls.
    """
    if isinstance(value, list):
        return any(map(has_null_property, value))
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(map(has_null_property, value.values()))


def without_table_padding(conversation: Conversation) -> Conversation:
    """Removes all nulls from a conversation that was exported from a table, and leaves other conversations alone.

    A table pads each tool and call with the fields of all the others, as nulls. Real nulls look the same, and go too.
    """
    if not has_null_property(conversation.tools):
        return conversation
    return conversation._replace(
        prompt=without_nulls(conversation.prompt),
        answers=without_nulls(conversation.answers),
        tools=without_nulls(conversation.tools),
    )


def as_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Puts a call in the form that templates take, with the arguments as a dict. OpenAI has them as JSON text."""
    if not isinstance(call.get("function"), dict):
        call = {"type": "function", "function": call}
    function = call["function"]
    arguments = unpack(function.get("arguments")) or {}
    return call | {"function": function | {"arguments": arguments}}


def as_text(value: Any) -> str:
    """Reads a string, an integer or a list of text parts as text. A missing value gives ""."""
    if is_missing(value):
        return ""
    if isinstance(value, list):  # content parts
        if not all(isinstance(part, dict) and str(part.get("type")).endswith("text") for part in value):
            raise Unusable("content that is not text")
        return "".join(as_text(part.get("text") or part.get("value")) for part in value)
    if type(value) not in (str, int):
        raise Unusable(f"a {type(value).__name__} where text belongs")
    text = str(value)
    if not text.isascii() and SURROGATE.search(text):
        raise Unusable("broken Unicode (half of a surrogate pair)")
    return text


class Content(NamedTuple):
    text: list[Any]  # parts, for `as_text`
    thoughts: list[str]
    calls: list[dict[str, Any]]


def split_content(value: Any) -> Content:
    """Sorts a message's typed parts, as LLaMA-Factory and Anthropic write them, into text, thoughts and tool calls."""
    if not isinstance(value, list):
        return Content(text=[{"type": "text", "text": as_text(value)}], thoughts=[], calls=[])
    content = Content(text=[], thoughts=[], calls=[])
    for part in value:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("reasoning", "thinking"):
            content.thoughts.append(as_text(part.get(kind) or part.get("value") or part.get("text")))
        elif kind in ("tool_call", "tool_use"):
            content.calls.extend(calls_in_part(without_null_fields(part)))
        else:
            content.text.append(part)
    return content


def calls_in_part(part: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the tool calls in one typed part of a message's content."""
    if "name" not in part:  # {"type": "tool_call", "value": '{"name": "f", "arguments": {}}'}
        return as_objects(part.get("value") or part.get("tool_call") or part.get("function"), "tool calls")
    # {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    function = {"name": part["name"], "arguments": part.get("input", part.get("arguments"))}
    return [without_null_fields({"type": "function", "id": part.get("id"), "function": function})]


def is_off(value: Any) -> bool:
    """Whether the value is 0 or false, also as text."""
    return value == 0 or str(value).strip().lower() in ("false", "0", "0.0")


def is_switch(value: object) -> bool:
    """Whether the value is 0, 1, false or true, also as text."""
    return is_off(value) or str(value).lower() in ("true", "1", "1.0")


def fields_of(turn: dict[str, Any]) -> dict[str, Any]:
    """Returns a turn's fields that are not null, with their keys in lower case."""
    return {key.strip().lower(): item for key, item in turn.items() if item is not None}


def speaker_of(fields: dict[str, Any]) -> str:
    return str(fields.get("role", fields.get("from"))).strip().lower()


def role_of(speaker: str) -> str:
    for role, speakers in ROLES.items():
        if speaker in speakers:
            return role
    raise Unusable(f"unknown role {speaker[:SHOWN_ROLE]!r}")


def thought_in_fields(fields: dict[str, Any]) -> str:
    """Returns the first thought that a turn has under one of THOUGHT_KEYS, or ""."""
    for key in THOUGHT_KEYS:
        if fields.get(key):
            return as_text(fields[key])
    return ""


def as_message(fields: dict[str, Any]) -> Message:
    """Turns one turn's fields into a message with a standard role, its text, and any thought and tool calls."""
    speaker = speaker_of(fields)
    role = role_of(speaker)
    content = split_content(fields.get("content", fields.get("value")))
    result = message(role, as_text(content.text))

    thought = thought_in_fields(fields) or "\n\n".join(content.thoughts)
    if thought.strip():
        result["reasoning_content"] = thought

    calls_in_fields = as_objects(fields.get("tool_calls") or fields.get("function_call"), "tool calls")
    calls = calls_in_fields or content.calls
    if speaker == "function_call":  # ShareGPT's turn whose text is the call
        calls = as_objects(result["content"], "tool calls")
        result["content"] = ""
    if calls:
        result["tool_calls"] = [as_tool_call(call) for call in calls]

    if role == "tool":
        result |= {key: fields[key] for key in ("tool_call_id", "name") if fields.get(key)}
    if role == "assistant" and any(is_off(fields[key]) for key in TRAINING_KEYS if key in fields):
        result["weight"] = 0  # OpenAI's mark of a turn that is not trained on
    return result


def split_results(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Splits a turn: yields a tool turn for each tool result, and then a turn with any other parts.

    Anthropic's format has tool results as parts of a user's turn.
    """
    parts = fields.get("content")
    if not isinstance(parts, list):
        yield fields
        return
    others = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "tool_result":
            result = part.get("content", part.get("value"))
            yield {"role": "tool", "content": result, "tool_call_id": part.get("tool_use_id")}
        else:
            others.append(part)
    had_only_results = bool(parts) and not others
    if not had_only_results:
        yield fields | {"content": others}


def as_messages(value: Any) -> list[Message]:
    """Puts OpenAI's or ShareGPT's messages, one or several, in the form that chat templates take."""
    turns = value if isinstance(value, list) else [value]
    if not all(isinstance(turn, dict) for turn in turns):
        raise Unusable("a list that does not hold messages")
    messages = []
    for turn in turns:
        for fields in split_results(fields_of(turn)):
            messages.append(as_message(fields))
    return messages


def as_answer_turns(cell: Any) -> list[Message]:
    """Returns a cell's messages, or its text as one turn of the assistant."""
    if isinstance(cell, list | dict):
        return as_messages(cell)
    return [message("assistant", as_text(cell))]


def unread_keys(cell: Any) -> set[str]:
    """Returns the ignored keys in a cell's messages, for a notice to the user.

    TRAINING_KEYS only switch a turn's training on or off, so such a key with a value like 0.5 counts as ignored.
    """
    turns = unpack_messages(cell)
    if isinstance(turns, dict):
        turns = turns.get("messages", [turns])
    if not isinstance(turns, list):
        return set()
    unread = set()
    for turn in turns:
        if not is_message(turn) or turn.keys() <= MESSAGE_KEYS:
            continue
        fields = fields_of(turn)
        for key in fields.keys() - MESSAGE_KEYS:
            is_training_switch = key in TRAINING_KEYS and is_switch(fields[key])
            is_tool_name = key == "name" and speaker_of(fields) in ROLES["tool"]
            if not (is_training_switch or is_tool_name):
                unread.add(key)
    return unread


def parse_transcript(text: str) -> list[Message] | None:
    """Parses "Human: ... Assistant: ..." into turns. Returns None for other text."""
    if not re.match(r"\s*" + SPEAKER, text) or "\nAssistant:" not in text:
        return None
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    parts = re.split(gap + SPEAKER, gap + text.lstrip())[1:]  # each speaker, and then what they said
    turns = [message(speaker, said.strip()) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]
    return as_messages(turns)
