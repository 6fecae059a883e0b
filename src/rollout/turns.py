"""A chat template in an episode of several turns: reading the policy's calls, and writing what lies between turns.

A chat template turns messages into text. A response template does the reverse, for the policy's turn.

Both are tried on a made-up exchange: ASKING is a user's turn, CALLING is an assistant's turn that makes
TRIAL_CALL to TRIAL_TOOL, and RESULT is that tool's reply.
"""

import contextlib
import copy
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from src.data.chat import CONTENT_TAGS, MATCHES_NOTHING, Chat, escape_matches
from src.data.extensions import CALLS_IN_CONTENT
from src.data.messages import Conversation, Message, Unusable, message
from src.data.template import ASKING, CALLING, RESULT, TRIAL_CALL, TRIAL_TOOL, without_template_options
from src.errors import UserError, first_line
from src.sequences import Tokens

ResponseTemplate = dict[str, Any]  # as transformers' `parse_response` takes it
LAST_WORDS = "trial_value"  # marks the end of a stand-in for the policy's turn, in the rendered text
TRIAL_CONVERSATION = Conversation(number=1, prompt=[ASKING], answers=[], tools=[TRIAL_TOOL], record={})
JSON_IN_TAGS: ResponseTemplate = {
    "defaults": {"role": "assistant"},
    "start_anchor_pattern": r"\A(?s:.*?)(?=(?:<think>\s*)?\Z)",  # of the prompt, only an opened thought counts
    "fields": {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close_pattern": r"</tool_call>\s*",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


class MalformedCall(Exception):
    """The policy has begun a tool call that can't be read."""


def response_templates(chat: Chat) -> Iterator[ResponseTemplate]:
    """Yields the response templates that may be able to parse this chat's tool calls, the likeliest first."""
    tokenizer = chat.tokenizer
    if getattr(tokenizer, "response_template", None):
        yield tokenizer.response_template
    chat_template = tokenizer.get_chat_template(tools=[TRIAL_TOOL])
    is_extended = CALLS_IN_CONTENT in chat_template  # we have added tool calls to a chat template that had none
    if not is_extended:  # TRL can't know an extended chat template, and takes seconds to import
        from trl.chat_template_utils import add_response_schema

        twin = copy.copy(tokenizer)  # `add_response_schema` changes the tokenizer that it gets
        twin.chat_template = without_template_options(chat_template)  # TRL knows a chat template by its exact text
        with contextlib.suppress(ValueError):  # raised for a chat template that TRL doesn't know
            yield add_response_schema(twin).response_template
    yield JSON_IN_TAGS


def is_well_formed(call: object) -> bool:
    """Whether a parsed call has a name, and its arguments, if any, are a dict."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("arguments", {}), dict)


def call_id(place: int) -> str:
    return f"call{place:05}"  # some chat templates insist on nine characters


class TurnFormat:
    def __init__(self, chat: Chat, stop_ids: Collection[int], *, has_tools: bool) -> None:
        """Refuses a chat template with which an episode could not go on."""
        self.chat = chat
        endings = [chat.tokenizer.decode([index]) for index in stop_ids]
        self.ending = re.compile("|".join(map(re.escape, filter(None, endings))))  # matches any stop token
        tags = [token.content for token in chat.added.values() if CONTENT_TAGS.search(token.content)]
        self.content_tag = re.compile("|".join(map(re.escape, tags)) or MATCHES_NOTHING)
        self.response_template: ResponseTemplate | None = None
        try:
            self.between(TRIAL_CONVERSATION, [ASKING])
            if has_tools:
                self.between(TRIAL_CONVERSATION, [RESULT])
                self.find_response_template()
        except Unusable as error:
            raise UserError(f"episodes of several turns need another --chat-template: {error}.") from error

    def find_response_template(self) -> None:
        """Sets `response_template` to the first candidate that can parse a tool call written by the chat template."""
        prompt = self.chat.render(TRIAL_CONVERSATION)
        whole = self.chat.answer_text(TRIAL_CONVERSATION, prompt, CALLING)
        ending = self.ending.search(whole)
        turn = whole[: ending.end()] if ending else whole
        for candidate in response_templates(self.chat):
            self.response_template = candidate
            with contextlib.suppress(MalformedCall):
                calls = self.parse_text(prompt, turn, [TRIAL_TOOL]).get("tool_calls", [])
                if [call["function"] for call in calls] == [TRIAL_CALL["function"]]:
                    return
        raise Unusable("neither transformers nor TRL can read this one's tool calls, and they are no <tool_call> JSON")

    def parse(self, context: Tokens, turn: Tokens, tools: list[Any] | None) -> Message:
        """Returns the policy's `turn` as a message. `context` is all the tokens before it. Raises MalformedCall."""
        if not self.response_template:
            return self.as_text(context, turn)
        before, text = (self.chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (context, turn))
        return self.parse_text(before, text, tools)

    def as_text(self, context: Tokens, turn: Tokens) -> Message:
        """Returns the policy's `turn` as a message of plain text, without looking for tool calls."""
        return message("assistant", self.ending.sub("", self.chat.decode_after(context, turn)))

    def parse_text(self, before: str, text: str, tools: list[Any] | None) -> Message:
        """Parses a turn's text into a message, in which each call has arguments and an id. Raises MalformedCall."""
        if self.response_template is JSON_IN_TAGS:  # unlike a model's response template, it knows no stop token
            text = self.ending.sub("", text)
        try:
            turn = self.chat.tokenizer.parse_response(text, self.response_template, prefix=before, tools=tools)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise MalformedCall(first_line(error)) from error
        turn["content"] = self.ending.sub("", turn.get("content") or "")
        for place, call in enumerate(turn.get("tool_calls", []), 1):
            if not is_well_formed(call):
                raise MalformedCall("a call needs a name, and its arguments as an object")
            call["function"].setdefault("arguments", {})
            call.setdefault("id", call_id(place))
        return turn

    def between(self, conversation: Conversation, replies: Sequence[Message]) -> Tokens:
        """Returns the tokens between the policy's stop token and the policy's next turn, which include the `replies`.

        A chat template may rewrite earlier turns, so the replies are rendered after a stand-in for the policy's turn.
        The rendered text is then cut after the stand-in's stop token, which is found by way of LAST_WORDS.
        """
        stand_in = self.stand_in_before(replies)
        replies = [reply | {"content": self.as_plain_text(reply["content"])} for reply in replies]
        whole = self.chat.render(conversation._replace(prompt=[ASKING, stand_in, *replies]))

        _, _, rest = whole.partition(LAST_WORDS)
        # Some chat templates close an earlier turn with a token other than the model's stop token. So a control token
        # right after the stand-in's text also counts as the turn's ending.
        is_text_turn = bool(stand_in["content"])
        ending = self.chat.control_pattern.match(rest) if is_text_turn else None
        ending = ending or self.ending.search(rest)
        if not ending:
            raise Unusable("this one ends no turn of the assistant with a stop token")
        # The stop token is tokenized too and then dropped, since at the start of a text some tokenizers add a space.
        return np.array(self.chat.encode_one(rest[ending.start() :])[1:], np.int32)

    def stand_in_before(self, replies: Sequence[Message]) -> Message:
        """Returns a made-up assistant's turn that contains LAST_WORDS, and that the `replies` can follow.

        Before tools' replies, the turn has no text but a call for each reply. LAST_WORDS is the first call's argument.
        """
        if replies[0]["role"] != "tool":
            return message("assistant", LAST_WORDS)
        calls: list[Message] = []
        for reply in replies:
            function = {"name": self.chat.escape(reply["name"]), "arguments": {"key": "?"}}
            calls.append({"type": "function", "id": reply["tool_call_id"], "function": function})
        calls[0]["function"]["arguments"] = {"key": LAST_WORDS}
        return message("assistant", "") | {"tool_calls": calls}

    def as_plain_text(self, text: str) -> str:
        """Escapes the tags that only the model may write, such as <tool_call>. `render` escapes control tokens."""
        text = text.encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
        return escape_matches(self.content_tag, text)
