"""Finding what a chat template has left out of a conversation, so that the omissions can be counted."""

import re
from collections.abc import Iterator
from typing import Any

from src.data.messages import Conversation, Message

WORD = re.compile(r"(?<![</\w])[A-Za-z0-9]+")  # not a tag's name


def is_shown(part: str, text: str) -> bool:
    """Whether the rendered `text` holds `part` or all of its words. A template may trim, escape or retag `part`."""
    return part.strip() in text or all(word in text for word in WORD.findall(part))


def strings_in(value: Any) -> Iterator[str]:
    """Yields the strings in nested lists and dicts, without the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from strings_in(part)


def omitted_from_turn(turn: Message, text: str, *, with_thoughts: bool) -> Iterator[str]:
    """Yields a name for each part of the turn that the rendered `text` lacks."""
    inline_thought, _, content = turn["content"].rpartition("</think>")
    if not is_shown(content, text):
        yield "the text beside a tool call" if "tool_calls" in turn else f"a turn of the {turn['role']}"
    if with_thoughts and not is_shown(inline_thought + " " + turn.get("reasoning_content", ""), text):
        yield "a thought"
    for call in turn.get("tool_calls", []):
        if not all(is_shown(part, text) for part in strings_in(call["function"])):
            yield "a tool call"


def omitted_from(conversation: Conversation, prompt_text: str, answer_texts: list[str]) -> set[str]:
    """Names the kinds of content that the rendered texts lack.

    SFT may train on a turn of the prompt as a separate example. The prompt's text need not show such a turn's thoughts.
    """
    omitted: set[str] = set()
    trains_prompt_turns = conversation.earlier > 0  # `earlier` counts the prompt's last turns that SFT may train on
    for turn in conversation.prompt:
        has_own_example = trains_prompt_turns and turn.get("weight") != 0  # 0 marks a turn as not trained on
        omitted.update(omitted_from_turn(turn, prompt_text, with_thoughts=not has_own_example))
    for answer, text in zip(conversation.answers, answer_texts, strict=False):
        omitted.update(omitted_from_turn(answer, text, with_thoughts=True))
    for tool in conversation.tools or []:
        if not is_shown(str(tool.get("function", tool).get("name", "")), prompt_text):
            omitted.add("a tool")
    return omitted
