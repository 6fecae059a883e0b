"""Showing the data as the model sees it, and exporting the data as clean records.

An item is one tokenized example. The item's `ranks` order the answers, higher for better. A lone answer has rank 1 if
good and rank 0 if bad.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from src.data.chat import Chat, without_gap
from src.data.items import Item, Items
from src.data.layouts import CONTEXT_COLUMNS, OPTIONS_COLUMN, PAIR_COLUMNS, PROMPT_COLUMNS, DataKind, column_name
from src.data.messages import LITERAL, Conversation, Message
from src.data.records import Record
from src.errors import blame, is_main_process, say
from src.files import write_text
from src.sequences import Tokens

# The export rebuilds these columns from the conversation, and never copies them from the original record.
REWRITTEN_COLUMNS = {*PROMPT_COLUMNS, *CONTEXT_COLUMNS, *itertools.chain(*PAIR_COLUMNS)}


def show_first(items: Items, chat: Chat) -> None:
    """Prints the data's token lengths, and the first item as the model sees it."""
    first = items[0]
    lengths = items.fact("prompt_tokens")  # `fact` gives a number for each item
    say(f"prompt tokens: median {int(np.median(lengths))}, longest {lengths.max()}")
    if first.example.answers:
        median = int(np.median(items.fact("answer_tokens") / items.fact("answers")))
        say(f"answer tokens: median {median}, longest {items.fact('longest_answer').max()}")

    prompt = chat.tokenizer.decode(first.example.prompt)
    if len(first.loss_mask):  # only SFT's items have a loss mask
        answers = masked_text(first.example.answers[0], first.loss_mask, chat)
    else:
        answers = labelled_answers(first, chat)
    say(f"The first example. Only the text in [[ ]] is trained on.\n{prompt}{answers}")
    if first.conversation and first.conversation.why:  # the reason for the answers' order
        say(f"In record {first.conversation.number}, {first.conversation.why}.")


def masked_text(ids: Tokens, loss_mask: np.ndarray, chat: Chat) -> str:
    """Decodes the tokens, with [[ ]] around each stretch that is trained on."""
    shown = ""
    for is_trained, places in itertools.groupby(range(len(ids)), key=lambda place: loss_mask[place]):
        text = chat.tokenizer.decode(ids[list(places)])
        shown += f"[[{text}]]" if is_trained else text
    return shown


def labelled_answers(item: Item, chat: Chat) -> str:
    """Decodes each answer as in [[chosen: Hi]]. A prompt without answers gets a placeholder."""
    if len(item.ranks) > 1:
        labels = ["chosen", *["between"] * (len(item.ranks) - 2), "rejected"]
    else:
        labels = ["good" if rank else "bad" for rank in item.ranks]
    shown = ""
    for label, ids in zip(labels, item.example.answers, strict=False):
        shown += f"[[{label}: {chat.tokenizer.decode(ids)}]]"
    return shown or "[[response]]"


def exported(conversation: Conversation, data_kind: DataKind) -> Record:
    """Turns a conversation into the record that --export-data writes."""
    if not conversation.prompt:
        return {"text": conversation.answers[0]["content"]}
    is_literal = conversation.prompt[-1]["role"] == LITERAL  # text that bypasses the chat template
    prompt: str | list[Message]
    answers: list[Any]  # each a string, or a list of one message
    if is_literal:
        prompt = Chat.plain(conversation.prompt)
        answers = [answer["content"] for answer in conversation.answers]
    else:
        prompt = conversation.prompt_with_prefill()
        answers = [[trimmed_answer(answer)] for answer in conversation.answers]

    if data_kind != DataKind.DEMONSTRATIONS:
        record = {"prompt": prompt, **answer_columns(answers, conversation.ranks)}
    elif conversation.earlier and not is_literal:  # some turns of the prompt are trained on too
        record = several_trained_turns(conversation, answers[0])
    else:
        record = {"prompt": prompt, "completion": answers[0]}

    if data_kind == DataKind.TASKS:  # a reward function may read any other column
        for name, value in conversation.record.items():
            if column_name(name) not in REWRITTEN_COLUMNS:
                record[name] = value
    extras = {"tools": conversation.tools, OPTIONS_COLUMN: conversation.template_options, "margin": conversation.margin}
    return record | {name: value for name, value in extras.items() if value}


def trimmed_answer(answer: Message) -> Message:
    """Removes line breaks around the answer's text, and the single space that may have followed "Assistant:"."""
    return answer | {"content": without_gap(answer["content"].strip("\n"))}


def answer_columns(answers: list[Any], ranks: tuple[float, ...]) -> Record:
    """Returns the columns that hold these answers: a labelled completion, a pair, or a list with scores."""
    if not answers:
        return {}
    if len(answers) == 1:
        return {"completion": answers[0], "label": bool(ranks[0])}
    if len(answers) == 2:
        return {"chosen": answers[0], "rejected": answers[1]}
    return {"responses": answers, "scores": ranks}


def several_trained_turns(conversation: Conversation, answer: list[Message]) -> Record:
    """Builds the record of an SFT conversation with several trained turns. Only untrained turns stay in `prompt`."""
    turns = conversation.prompt
    untrained = len(turns) - conversation.earlier  # training begins `earlier` turns before the prompt's end
    if untrained <= 0:
        return {"messages": turns + answer}
    return {"prompt": turns[:untrained], "completion": turns[untrained:] + answer}


def export_data(path: Path, items: Sequence[Item], data_kind: DataKind) -> None:
    """Writes the items' conversations to a new JSONL file."""
    # SFT may make several items of one conversation. Keying by the record's `number` writes the conversation once.
    conversations = {item.conversation.number: item.conversation for item in items if item.conversation}
    records = (exported(conversation, data_kind) for conversation in conversations.values())
    lines = [json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records]
    if is_main_process():
        with blame(f"--export-data {path}", "Name a new file."):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                raise FileExistsError("it exists.")
        write_text(path, "".join(lines))
        say(f"wrote {len(lines)} records to {path}")
