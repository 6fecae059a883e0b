"""A chat template for questions and answers, on a base that has none.

Without a template, an answer follows its prompt directly. If both end like a sentence, a model can't tell the end of
the prompt from the end of the answer, and learns to stop before it has answered.
"""

import contextlib
import io
import itertools
import re

from src.data.chat import Chat
from src.data.layouts import DataKind
from src.data.messages import Conversation
from src.data.reader import HEAD_RECORDS, Reader
from src.errors import UserError, say
from src.options import DataOptions

# A base can read this without training, since EOS is its only special token. A space follows a label, since after
# one line break GPT-2 all but insists on a second. Servers may give a message's content as a list of parts.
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


def needs_transcript(options: DataOptions, chat: Chat, data_kind: DataKind) -> bool:
    """Whether most of the first answers would run into their prompts, in a script that trains on given answers."""
    if chat.raw or data_kind.is_prompts or data_kind == DataKind.SCORED:
        return False
    conversations = []
    # The data is read again for training, and its notes and mistakes are reported then.
    with contextlib.suppress(UserError), contextlib.redirect_stdout(io.StringIO()):
        conversations = list(itertools.islice(Reader(options, "--data", chat, data_kind), HEAD_RECORDS))
    return sum(map(runs_together, conversations)) > len(conversations) / 2


def with_transcript(chat: Chat) -> Chat:
    """Gives the chat's tokenizer TRANSCRIPT as its template, and returns a chat that uses the template."""
    say(
        "The base has no chat template, and nothing in the data marks where a prompt ends. So the turns are labelled "
        "`User:` and `Assistant:`, by a template that is saved with the result. --raw joins them as they are."
    )
    chat.tokenizer.chat_template = BOS + TRANSCRIPT if chat.bos else TRANSCRIPT
    return Chat(chat.tokenizer)
