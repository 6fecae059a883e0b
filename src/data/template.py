"""The chat template: the one place where messages become text, in training and in serving.

A part is a system message, tools or thoughts. Some templates refuse a part, or leave it out. An extension is Jinja that
goes before such a template, and rewrites the part into turns that the template does show.
"""

import datetime
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import transformers

from src.data.extensions import (
    CALL_ARGUMENTS_AS_TEXT,
    CALLS_IN_CONTENT,
    RESULTS_IN_USER_TURN,
    SYSTEM_IN_NEXT_TURN,
    THOUGHTS_IN_CONTENT,
    TOOLS_IN_SYSTEM_MESSAGE,
)
from src.data.messages import Message, Unusable, as_tool_call, message
from src.errors import UserError, blame, first_line
from src.options import DataOptions

# What a conversation may hold, and a template may lack a place for.
SYSTEM = "a system message"
TOOLS = "tools"
THOUGHTS = "thoughts"

SHOWN_TEMPLATE_ERROR = 100  # characters
OPTION_DEFAULTS = re.compile(r"\A(\{%- if \w+ is not defined %\}\{%- set .*? %\}\{%- endif %\})+")

# Turns with which a template is tried out.
TRIAL_FIELDS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
TRIAL_TOOL = {"type": "function", "function": {"name": "trial_tool", "description": "?", "parameters": TRIAL_FIELDS}}
TRIAL_CALL = as_tool_call({"name": "trial_tool", "arguments": {"key": "trial_value"}}) | {"id": "call00001"}
ASKING = message("user", "?")
CALLING = message("assistant", "") | {"tool_calls": [TRIAL_CALL]}
RESULT = message("tool", "trial_result") | {"tool_call_id": TRIAL_CALL["id"], "name": "trial_tool"}
THINKING = message("assistant", "!") | {"reasoning_content": "trial_thought"}


class Place(NamedTuple):
    """A test of whether a template has a place for some content, and the extensions that may add the place.

    The template passes if `expected` is in the rendered `messages` and `tools`. A template that fails gets the first
    extension that makes it pass.
    """

    needed_for: tuple[str, ...]
    messages: list[Message]
    tools: list[Any] | None
    expected: str
    extensions: tuple[str, ...]


# Each extension is prepended, and so runs before the extensions listed above it. It may leave work to them.
PLACES = (
    Place((SYSTEM, TOOLS), [message("system", "trial_system"), ASKING], None, "trial_system", (SYSTEM_IN_NEXT_TURN,)),
    Place((TOOLS,), [ASKING], [TRIAL_TOOL], "trial_tool", (TOOLS_IN_SYSTEM_MESSAGE,)),
    Place((TOOLS,), [ASKING, CALLING], [TRIAL_TOOL], "trial_value", (CALL_ARGUMENTS_AS_TEXT, CALLS_IN_CONTENT)),
    Place((TOOLS,), [ASKING, CALLING, RESULT], [TRIAL_TOOL], "trial_result", (RESULTS_IN_USER_TURN,)),
    Place((THOUGHTS,), [ASKING, THINKING], None, "trial_thought", (THOUGHTS_IN_CONTENT,)),
)


def parts_of(messages: Sequence[Message], tools: list[Any] | None) -> frozenset[str]:
    """Returns which of SYSTEM, TOOLS and THOUGHTS the messages and tools need a place for."""
    parts = {TOOLS} if tools else set()
    for turn in messages:
        if turn["role"] == "system":
            parts.add(SYSTEM)
        if turn["role"] == "tool" or "tool_calls" in turn:
            parts.add(TOOLS)
        if "reasoning_content" in turn:
            parts.add(THOUGHTS)
    return frozenset(parts)


def with_thinking_key(turn: Message) -> Message:
    """Copies a turn's `reasoning_content` to `thinking` for gpt-oss templates, as apply_chat_template does."""
    if "reasoning_content" not in turn:
        return turn
    return turn | {"thinking": turn["reasoning_content"]}


class Template:
    """A tokenizer's chat template, or its several named templates, extended for what each conversation holds."""

    def __init__(self, tokenizer: Any, now: datetime.datetime) -> None:
        """`now` is the time that a template gets from `strftime_now`."""
        self.original: str | dict[str, str] = tokenizer.chat_template
        self.text: str = tokenizer.get_chat_template()
        self.text_for_tools: str = tokenizer.get_chat_template(tools=[TRIAL_TOOL])
        self.variables = tokenizer.special_tokens_map | {"documents": None, "strftime_now": now.strftime}
        self.extended_texts: dict[tuple[str, frozenset[str]], str] = {}

    def render(
        self, messages: list[Message], tools: list[Any] | None, *, open_answer: bool, options: Mapping[str, Any]
    ) -> str:
        """Renders the messages with the template, which is extended for any part that it has no place for.

        `open_answer` is transformers' `add_generation_prompt`, and `options` are further variables for the template.
        """
        original = self.text_for_tools if tools else self.text
        text = self.extended(original, parts_of(messages, tools))
        return self.run(text, messages, tools, {**options, "add_generation_prompt": open_answer})

    def run(self, text: str, messages: list[Message], tools: list[Any] | None, options: Mapping[str, Any]) -> str:
        """Renders the template `text` directly, since apply_chat_template's checks take longer than rendering."""
        variables = {**self.variables, **options, "messages": list(map(with_thinking_key, messages)), "tools": tools}
        try:
            return transformers.utils.chat_template_utils._compile_jinja_template(text).render(variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unusable(f"the chat template fails: {first_line(error)[:SHOWN_TEMPLATE_ERROR]}") from error

    def has_place(self, text: str, place: Place) -> bool:
        """Whether the template `text` passes the place's test."""
        open_answer = place.messages[-1]["role"] != "assistant"
        try:
            return place.expected in self.run(text, place.messages, place.tools, {"add_generation_prompt": open_answer})
        except Unusable:
            return False

    def with_place(self, text: str, place: Place) -> str:
        """Returns the template `text`, with an extension if the place is missing and an extension can add it."""
        for extension in ("", *place.extensions):
            if self.has_place(extension + text, place):
                return extension + text
        return text

    def extended(self, original: str, parts: frozenset[str]) -> str:
        """Returns the template `original` with the extensions that these parts need. The result is cached."""
        if (original, parts) not in self.extended_texts:
            text = original
            for place in PLACES:
                if parts.intersection(place.needed_for):
                    text = self.with_place(text, place)
            self.extended_texts[original, parts] = text
        return self.extended_texts[original, parts]

    def to_save(self, parts: Collection[str]) -> str | dict[str, str]:
        """Returns the `chat_template` to save with a tokenizer, for data that holds these parts."""
        if isinstance(self.original, str):
            return self.extended(self.original, frozenset(parts))
        templates = dict(self.original)
        for name, text in self.original.items():
            if text in (self.text, self.text_for_tools):
                templates[name] = self.extended(text, frozenset(parts))
        return templates

    def has_option(self, name: str) -> bool:
        return names_option(self.original, name)


def names_option(template: str | dict[str, str], name: str) -> bool:
    """Whether the template's source has `name` as a whole word, and so may read it as a variable."""
    return name.isidentifier() and bool(re.search(rf"\b{name}\b", str(template)))


def with_template_options(template: str, options: Mapping[str, Any]) -> str:
    """Makes the options the template's defaults, so that a server shows the model what it was trained on."""
    lines = (
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}"
        for name, value in options.items()
    )
    return "".join(lines) + template


def without_template_options(template: str) -> str:
    """Removes the defaults that `with_template_options` has put before a template."""
    return OPTION_DEFAULTS.sub("", template)


def set_template(tokenizer: Any, options: DataOptions) -> None:
    """Applies --chat-template and --template-options to the tokenizer."""
    if options.chat_template:
        with blame(f"--chat-template {options.chat_template}"):
            tokenizer.chat_template = Path(options.chat_template).read_text(encoding="utf-8-sig")
            if not tokenizer.chat_template:
                raise ValueError("the file is empty.")
    if not options.template_options:
        return
    with blame("--template-options", """Write them as '{"enable_thinking": false}'."""):
        chosen = dict(json.loads(options.template_options).items())  # `items` fails unless the JSON is an object
    template = tokenizer.chat_template or ""
    for name in chosen:
        if not names_option(template, name):
            raise UserError(f"--template-options: the chat template has no option {name!r}.")
    if isinstance(template, str):
        tokenizer.chat_template = with_template_options(template, chosen)
    else:
        tokenizer.chat_template = {name: with_template_options(text, chosen) for name, text in template.items()}
