"""Showing the data as the model sees it, and writing it out as clean records."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from src.data.chat import Chat, without_gap
from src.data.items import Item, Items
from src.data.layouts import CONTEXT_COLUMNS, OPTIONS_COLUMN, PAIR_COLUMNS, PROMPT_COLUMNS, DataKind, column_name
from src.data.messages import LITERAL, Conversation
from src.data.records import Record
from src.errors import blame, is_main_process, say
from src.files import write_text


def show_first(items: Items, chat: Chat) -> None:
    """The lengths, and one item as the model sees it."""
    (prompt, answers), conversation, ranks, loss_mask, *_ = items[0]
    lengths, counts = items.fact("prompt_tokens"), items.fact("answers")
    say(f"prompt tokens: median {int(np.median(lengths))}, longest {lengths.max()}")
    if answers:
        median = int(np.median(items.fact("answer_tokens") / counts))
        say(f"answer tokens: median {median}, longest {items.fact('longest_answer').max()}")
    decode = chat.tokenizer.decode
    if len(loss_mask):
        runs = itertools.groupby(zip(loss_mask, answers[0], strict=True), key=lambda entry: entry[0])
        shown = "".join(
            ("[[{}]]" if is_taught else "{}").format(decode([i for _, i in run])) for is_taught, run in runs
        )
    else:
        names = (
            ["chosen", *["between"] * (len(ranks) - 2), "rejected"]
            if len(ranks) > 1
            else ["good" if r else "bad" for r in ranks]
        )
        shown = (
            "".join(f"[[{name}: {decode(ids)}]]" for name, ids in zip(names, answers, strict=False)) or "[[response]]"
        )
    say(f"The first example. Only the text in [[ ]] is trained on.\n{decode(prompt)}{shown}")
    if conversation and conversation.why:
        say(f"In record {conversation.number}, {conversation.why}.")


def exported(conversation: Conversation, data_kind: DataKind) -> Record:
    prompt, answers, ranks = conversation.prompt, conversation.answers, conversation.ranks
    if not prompt:
        return {"text": answers[0]["content"]}
    record: Record = {"prompt": conversation.prompt_with_prefill()}
    cells: list[Any] = [[answer | {"content": without_gap(answer["content"].strip("\n"))}] for answer in answers]
    if prompt[-1]["role"] == LITERAL:
        record, cells = {"prompt": Chat.plain(prompt)}, [answer["content"] for answer in answers]
    elif data_kind == DataKind.DEMONSTRATIONS and conversation.earlier:
        cut = max(len(prompt) - conversation.earlier, 0)
        record, cells = (
            ({"prompt": prompt[:cut]}, [prompt[cut:] + cells[0]]) if cut else ({"messages": prompt + cells[0]}, [])
        )
    if data_kind == DataKind.DEMONSTRATIONS:
        record |= {"completion": cells[0]} if cells else {}
    elif len(cells) == 1:
        record |= {"completion": cells[0], "label": bool(ranks[0])}
    else:
        record |= (
            {"responses": cells, "scores": ranks}
            if len(cells) > 2
            else zip(("chosen", "rejected"), cells, strict=False)
        )
    if data_kind == DataKind.TASKS:
        record |= {
            name: cell
            for name, cell in conversation.record.items()
            if column_name(name) not in (*PROMPT_COLUMNS, *CONTEXT_COLUMNS, *itertools.chain(*PAIR_COLUMNS))
        }
    extras = {"tools": conversation.tools, OPTIONS_COLUMN: conversation.template_options, "margin": conversation.margin}
    return record | {name: value for name, value in extras.items() if value}


def export_data(path: Path, items: Sequence[Item], data_kind: DataKind) -> None:
    conversations = {item.conversation.number: item.conversation for item in items if item.conversation}
    lines = [
        json.dumps(exported(each, data_kind), ensure_ascii=False, default=str) + "\n" for each in conversations.values()
    ]
    if is_main_process():
        with blame(f"--export-data {path}", "Name a new file."):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                raise FileExistsError("it exists.")
        write_text(path, "".join(lines))
        say(f"wrote {len(lines)} records to {path}")
