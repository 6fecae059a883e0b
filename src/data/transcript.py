"""A chat template for questions and answers, on a base that has none.

Without a template, an answer follows its prompt directly. If both end like a sentence, a model can't tell the end of
the prompt from the end of the answer, and learns to stop before it has answered.
"""

import contextlib
import dataclasses
import io
import re

from src.data.chat import Chat
from src.data.layouts import DataKind
from src.data.messages import Conversation
from src.data.reader import HEAD_RECORDS, Reader
from src.errors import UserError, say
from src.options import DataOptions

# It has no special token but EOS, so a base can read it without training. Servers may give content as a list of parts.
TRANSCRIPT = r"""{%- for message in messages %}
    {%- set parts = [{"text": message.content}] if message.content is string else (message.content or []) %}
    {%- if not loop.first %}{{- "\n\n" }}{%- endif %}
    {{- (message.role | capitalize) + ": " + (parts | map(attribute="text") | join) }}
    {%- if message.role == "assistant" %}{{- eos_token }}{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{- "\n\nAssistant:" }}{%- endif %}
"""
BOS = "{{- bos_token }}\n"
SENTENCE_END = re.compile(r"""[.?!。？！]["'”’]?\Z""")  # noqa: RUF001


def runs_together(conversation: Conversation) -> bool:
    """Whether the prompt ends like a sentence, and the answer follows without even a space."""
    if not conversation.prompt or conversation.prompt[-1]["role"] != "user":
        return False
    has_gap = conversation.answers[0]["content"][:1].isspace()
    return bool(SENTENCE_END.search(Chat.plain(conversation.prompt))) and not has_gap


def first_conversations(options: DataOptions, chat: Chat, data_kind: DataKind) -> list[Conversation]:
    """Reads the start of each source in silence. Any mistake in the data is reported when all of it is read."""
    limit = min(options.max_samples or HEAD_RECORDS, HEAD_RECORDS)
    flag = "--data" if options.data else "--eval-data"
    with contextlib.suppress(UserError), contextlib.redirect_stdout(io.StringIO()):
        return list(Reader(dataclasses.replace(options, max_samples=limit), flag, chat, data_kind))
    return []


def with_transcript_if_needed(chat: Chat, options: DataOptions, data_kind: DataKind) -> Chat:
    """Returns the chat, with TRANSCRIPT as its template if most answers would otherwise run into their prompts."""
    trains_on_answers = not data_kind.is_prompts and data_kind != DataKind.SCORED
    if chat.templated or chat.raw or options.bare_prompts or not trains_on_answers:
        return chat
    conversations = first_conversations(options, chat, data_kind)
    if sum(map(runs_together, conversations)) <= len(conversations) / 2:
        return chat
    say(
        "The base has no chat template, and nothing in the data marks where a prompt ends. So the turns are labelled "
        "`User:` and `Assistant:`, by a template that is saved with the result. --raw joins them as they are."
    )
    chat.tokenizer.chat_template = BOS + TRANSCRIPT if chat.bos else TRANSCRIPT
    return Chat(chat.tokenizer, date=options.date)
