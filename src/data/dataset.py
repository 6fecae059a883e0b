"""A run's training and held-out items: reading, splitting, showing and exporting them."""

import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from src.data.chat import Chat, without_gap
from src.data.encoding import Item
from src.data.layouts import CONTEXT_COLUMNS, PAIR_COLUMNS, PROMPT_COLUMNS, Need, column_name
from src.data.messages import LITERAL, Conversation
from src.data.records import Record
from src.errors import UserError, blame, is_main_process, say
from src.files import write_text
from src.sequences import Tokens

MAX_HELD_OUT = 500  # prompts, by default
COMMON_PROMPT = 20  # records


def with_telling_keys(items: list[Item], held_out: list[Item]) -> tuple[list[Item], list[Item]]:
    """Where most of the data has one question, such as "Go on", its system messages are the real questions."""
    ((commonest, count),) = Counter(item.key for item in items).most_common(1)
    if count <= max(len(items) / 2, COMMON_PROMPT):
        return items, held_out

    def rekeyed(some: list[Item]) -> list[Item]:
        return [item._replace(key=item.prompt_key) if item.key == commonest else item for item in some]

    return rekeyed(items), rekeyed(held_out)


def default_eval_fraction(items: Sequence[Item]) -> float:
    return min(0.05, MAX_HELD_OUT / len({item.key for item in items}))


def hold_out(items: list[Item], fraction: float) -> tuple[list[Item], list[Item]]:
    """Split by prompt, so that none is on both sides. The seed is fixed, so that runs can be compared.

    A prompt that a large part of the data shares stays, or it would take that part with it.
    """
    counts = Counter(item.key for item in items)
    prompts = [
        key for key, count in counts.items() if count <= max(len(items) * max(fraction, 0.2), COMMON_PROMPT)
    ] or list(counts)
    wanted = min(math.ceil(fraction * len(counts)), len(counts) - 1, len(prompts))
    held = set(random.Random(42).sample(prompts, wanted))
    return [item for item in items if item.key not in held], [item for item in items if item.key in held]


def without_trained(held_out: list[Item], trained: list[Item]) -> list[Item]:
    known = {item.key for item in trained}
    unseen = [item for item in held_out if item.key not in known]
    if len(unseen) < len(held_out):
        say(f"left out {len(held_out) - len(unseen)} of {len(held_out)} in --eval-data: their prompts are in --data")
    return unseen


def token_arrays(items: Iterable[Item]) -> Iterator[Tokens]:
    return (ids for item in items for ids in (item.example.prompt, *item.example.answers))


def check_vocabulary(items: Iterable[Item], size: int) -> None:
    if (largest := max(ids.max() for ids in token_arrays(items))) >= size:
        raise UserError(f"--base has {size} embeddings, but the tokenizer turns the data into id {largest}.")


def show_first(items: list[Item], chat: Chat) -> None:
    """The lengths, and one item as the model sees it."""
    (prompt, answers), conversation, ranks, taught, *_ = items[0]
    lengths = {"prompt": [len(item.example.prompt) for item in items]}
    lengths["answer"] = [len(answer) for item in items for answer in item.example.answers]
    for name in filter(lengths.get, lengths):
        say(f"{name} tokens: median {int(np.median(lengths[name]))}, longest {max(lengths[name])}")
    decode = chat.tokenizer.decode
    if len(taught):
        runs = itertools.groupby(zip(taught, answers[0], strict=True), key=lambda entry: entry[0])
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


def exported(conversation: Conversation, need: Need) -> Record:
    prompt, answers, ranks = conversation.prompt, conversation.answers, conversation.ranks
    if not prompt:
        return {"text": answers[0]["content"]}
    record: Record = {"prompt": prompt}
    cells: list[Any] = [[answer | {"content": without_gap(answer["content"].strip("\n"))}] for answer in answers]
    if prompt[-1]["role"] == LITERAL:
        record, cells = {"prompt": Chat.plain(prompt)}, [answer["content"] for answer in answers]
    elif need == Need.DEMONSTRATIONS and conversation.earlier:
        cut = max(len(prompt) - conversation.earlier, 0)
        record, cells = (
            ({"prompt": prompt[:cut]}, [prompt[cut:] + cells[0]]) if cut else ({"messages": prompt + cells[0]}, [])
        )
    if need == Need.DEMONSTRATIONS:
        record |= {"completion": cells[0]} if cells else {}
    elif len(cells) == 1:
        record |= {"completion": cells[0], "label": bool(ranks[0])}
    else:
        record |= (
            {"responses": cells, "scores": ranks}
            if len(cells) > 2
            else zip(("chosen", "rejected"), cells, strict=False)
        )
    if need == Need.TASKS:
        record |= {
            name: cell
            for name, cell in conversation.record.items()
            if column_name(name) not in (*PROMPT_COLUMNS, *CONTEXT_COLUMNS, *itertools.chain(*PAIR_COLUMNS))
        }
    return record | ({"tools": conversation.tools} if conversation.tools else {})


def export_data(path: Path, items: Sequence[Item], need: Need) -> None:
    conversations = {item.conversation.number: item.conversation for item in items if item.conversation}
    lines = [
        json.dumps(exported(each, need), ensure_ascii=False, default=str) + "\n" for each in conversations.values()
    ]
    if is_main_process():
        with blame(f"--export-data {path}", "Name a new file."):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                raise FileExistsError("it exists.")
        write_text(path, "".join(lines))
        say(f"wrote {len(lines)} records to {path}")
