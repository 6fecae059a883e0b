"""From conversations to tokens: one loop for every recipe."""

import functools
import hashlib
import itertools
import json
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from src.data.chat import EMPTY_THOUGHT, ESCAPE, Chat, without_thoughts
from src.data.cutting import fit_example, shorten
from src.data.items import Item, PackedItem
from src.data.layouts import DataKind
from src.data.messages import Conversation, Message, Unusable, message
from src.data.notes import Notes
from src.data.omissions import omitted_from
from src.data.template import TOOLS, parts_of
from src.options import DataOptions
from src.sequences import Example, shared_length

GREETING = 24  # characters
KEY_BYTES = 8


class EncodedRecord(NamedTuple):
    number: int
    items: list[PackedItem]
    task: bytes  # equal for prompts that a reward can't tell apart; empty in other data


class EncodedChunk(NamedTuple):
    records: list[EncodedRecord]
    notes: Notes
    parts: set[str]  # what its conversations hold beside text
    columns: set[str]


class Texts(NamedTuple):
    conversation: Conversation
    prompt: str
    answers: list[str]
    lead: str = ""  # the end of `prompt` that comes from the assistant's turn


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:KEY_BYTES])


def text_key(turns: Iterable[Message]) -> int:
    """The same in any case or spacing."""
    text = unicodedata.normalize("NFKC", "\0".join(turn["content"] for turn in turns))
    return key_of("".join(text.casefold().split()).encode())


def opening_of(conversation: Conversation) -> list[Message]:
    """The prompt of its first taught turn, or of a later one where the user has only said something like "Hi"."""
    turns, said = conversation.prompt, 0
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant" and index >= len(turns) - conversation.earlier and said > GREETING:
            return turns[:index]
        if turn["role"] == "user":
            said += len(turn["content"])
    return turns


def turns_of(conversation: Conversation, chat: Chat, limit: int, notes: Notes) -> Iterator[Conversation]:
    """A demonstration's taught turns, each with the turns before it. In a long one those are a window that moves in
    leaps, so that neighbours still share a pass."""
    turns = [*conversation.prompt, conversation.answers[0]]
    system = turns[:1] if turns[0]["role"] == "system" else []
    ends = [0] * (len(turns) + 1)
    if len(turns) > 3 and sum(len(turn["content"]) + 8 for turn in turns) > limit:
        frame = len(chat.encode([chat.header + chat.end_of_turn])[0]) // 2 + 2
        ends = [0, *itertools.accumulate(len(ids) + frame for ids in chat.encode([turn["content"] for turn in turns]))]
    start = len(system)
    if turns[start]["role"] == "assistant" and len(conversation.prompt) - conversation.earlier <= start:
        notes.add("an assistant's turn before the first of the user's is not trained on", conversation.number)
    for index in range(max(len(conversation.prompt) - conversation.earlier, start + 1), len(turns)):
        turn = turns[index]
        if turn["role"] != "assistant" or turn.get("weight") == 0:
            continue
        if index < len(conversation.prompt) and not (turn["content"].strip() or "tool_calls" in turn):
            continue
        room = limit - ends[len(system)]
        if ends[index + 1] - ends[start] > room and (
            later := [i for i in range(start + 1, index) if turns[i]["role"] == "user"]
        ):
            if start == len(system):
                notes.add("late turns see only the turns before them that fit", conversation.number)
            start = next((i for i in later if ends[index + 1] - ends[i] <= room // 2), later[-1])
        yield conversation._replace(prompt=system + turns[start:index], answers=[turn])


def joined_turns(examples: list[Example], limit: int) -> list[tuple[Example, np.ndarray]]:
    """A turn whose prompt goes on from the turn before it joins its sequence, with a mask over what is between."""
    joined: list[tuple[Example, np.ndarray]] = []
    for prompt, (answer,) in examples:
        if joined and len(prompt) + len(answer) <= limit:
            (first, (so_far,)), loss_mask = joined[-1]
            if np.array_equal(prompt[: len(first) + len(so_far)], np.concatenate([first, so_far])):
                between = np.zeros(len(prompt) - len(first) - len(so_far), bool)
                longer = Example(first, (np.concatenate([prompt[len(first) :], answer]),))
                joined[-1] = longer, np.concatenate([loss_mask, between, np.ones(len(answer), bool)])
                continue
        joined.append((Example(prompt, (answer,)), np.ones(len(answer), bool)))
    return joined


class Encoder:
    def __init__(self, options: DataOptions, chat: Chat, data_kind: DataKind, pad: int | None = None) -> None:
        """A reward model with the pad token `pad` scores the last token that is another."""
        self.options, self.chat, self.data_kind, self.pad = options, chat, data_kind, pad
        self.notes = Notes()  # of the chunk under way

    def texts(self, conversation: Conversation) -> Texts:
        chat = self.chat
        if not conversation.prompt:  # plain text
            text, eos = conversation.answers[0]["content"], chat.tokenizer.eos_token
            if not text.strip():
                raise Unusable("an empty text")
            return Texts(conversation, "", [text if text.rstrip().endswith(chat.endings) else text + eos])
        if chat.is_plain(conversation.prompt) and TOOLS in parts_in(conversation):
            raise Unusable("tools, which need a chat template (--chat-template FILE gives one)")
        if self.data_kind == DataKind.SCORED:
            answers = [
                message("assistant", without_thoughts("", chat.bare_content(conversation, answer)))
                | {key: answer[key] for key in answer.keys() & {"tool_calls"}}
                for answer in conversation.answers
            ]
            wholes = [chat.scored_text(conversation, answer) for answer in answers]
            self.note_omissions(conversation._replace(answers=answers), wholes[0], wholes)
            return Texts(conversation, "", wholes)
        prompt = chat.render(conversation)
        if self.data_kind.is_prompts:
            self.note_omissions(conversation, prompt, [])
            prefill = chat.prefill_text(conversation, prompt) if conversation.prefill else ""
            return Texts(conversation, prompt + prefill, [], prefill)
        texts = [chat.answer_text(conversation, prompt, answer) for answer in conversation.answers]
        self.note_omissions(conversation, prompt, texts)
        # Trained on, an empty thinking block would teach a model to stop thinking.
        leads = {found[0] if (found := EMPTY_THOUGHT.match(text)) else "" for text in texts}
        lead = leads.pop() if len(leads) == 1 else ""
        return Texts(conversation, prompt + lead, [text[len(lead) :] for text in texts], lead)

    def note_omissions(self, conversation: Conversation, prompt: str, answers: list[str]) -> None:
        prompt, *answers = (text.replace(ESCAPE, "") for text in (prompt, *answers))
        for part in sorted(omitted_from(conversation, prompt, answers)):
            self.notes.add(f"the chat template leaves out {part}", conversation.number)

    def tokenize(self, batch: list[Texts]) -> Iterator[tuple[list[int], list[list[int]]]]:
        chat = self.chat
        prompts = chat.encode([texts.prompt for texts in batch])
        leads = [texts.prompt for texts in batch for _ in texts.answers]
        answers = iter(chat.answer_ids(leads, [answer for texts in batch for answer in texts.answers]))
        for texts, prompt in zip(batch, prompts, strict=True):
            own = list(itertools.islice(answers, len(texts.answers)))
            yield chat.with_bos(prompt, texts.conversation.prompt) if prompt else prompt, own

    def scored_example(self, texts: Texts, wholes: list[list[int]]) -> tuple[Example, list[str]]:
        """Whole conversations, split where they part."""
        if self.chat.is_plain(texts.conversation.prompt):
            wholes = self.chat.scored_ids(texts.conversation, texts.answers)
        wholes = [without_padding(ids, self.pad) for ids in wholes]
        shared = min(*(shared_length(wholes[0], ids) for ids in wholes), min(map(len, wholes)) - 1)
        if shared < 1:
            raise Unusable("no prompt")
        prompt, chat, conversation = wholes[0][:shared], self.chat, texts.conversation

        def cut_prompt(limit: int) -> list[int]:
            own = chat.encode([chat.render(conversation)])[0]
            rest = prompt[shared_length(own, prompt) :]  # what the answers begin with alike
            if chat.is_plain(conversation.prompt) or len(rest) > limit // 2:
                return prompt[:1] + prompt[1 - limit :]
            cut = shorten(chat, conversation, own, limit - len(rest))
            return cut[: len(cut) - len(own) + len(prompt) - len(rest)] + rest

        return fit_example(chat, cut_prompt, prompt, [ids[shared:] for ids in wholes], self.options)

    def examples(self, texts: Texts, prompt: list[int], answers: list[list[int]]) -> list[Example]:
        chat, conversation = self.chat, texts.conversation
        if not conversation.prompt:  # in windows that overlap by the token that the first prediction needs
            ids, step = np.array(chat.with_bos(answers[0], conversation.answers), np.int32), self.options.max_length - 1
            return [Example(ids[at : at + 1], (ids[at + 1 : at + 1 + step],)) for at in range(0, len(ids) - 1, step)]
        if self.data_kind == DataKind.DEMONSTRATIONS:  # what a template writes after the end of turn is not the model's
            end = max(
                (index for index, token in enumerate(answers[0]) if token in chat.ending_ids), default=sys.maxsize
            )
            answers = [answers[0][: end + 1]]
        if self.data_kind == DataKind.SCORED:
            example, cuts = self.scored_example(texts, answers)
        else:
            cut_prompt = functools.partial(shorten, chat, conversation, prompt, lead=texts.lead)
            example, cuts = fit_example(chat, cut_prompt, prompt, answers, self.options)
        for cut in cuts:
            self.notes.add(cut, conversation.number)
        return [example]

    def keys(self, prompt: list[Message], example: Example) -> tuple[int, int]:
        """An item's `key` and `prompt_key`."""
        if not self.options.exact_prompts:
            return text_key(turn for turn in prompt if turn["role"] != "system"), text_key(prompt)
        if self.data_kind in (DataKind.SCORED, DataKind.DEMONSTRATIONS):
            key = key_of(json.dumps(prompt, default=str).encode())
        else:
            key = key_of(example.prompt.tobytes())
        return key, key

    def items(self, conversation: Conversation, examples: list[Example], keep: bool) -> list[Item]:
        kept = conversation if keep else None
        if self.data_kind != DataKind.DEMONSTRATIONS:
            key, prompt_key = self.keys(conversation.prompt, examples[0])
            return [
                Item(examples[0], kept, conversation.ranks, key=key, prompt_key=prompt_key, margin=conversation.margin)
            ]
        if not examples:
            raise Unusable("no turn to train on")
        keys = self.keys(opening_of(conversation) or conversation.answers, examples[0])
        return [
            Item(example, kept, (), loss_mask, *keys)
            for example, loss_mask in joined_turns(examples, self.options.max_length)
        ]

    def task_of(self, conversation: Conversation, examples: list[Example]) -> bytes:
        if not self.data_kind.is_prompts:
            return b""
        record = json.dumps(conversation.record, default=str) if self.data_kind == DataKind.TASKS else ""
        return hashlib.sha256(examples[0].prompt.tobytes() + record.encode()).digest()

    def encode(self, conversations: list[Conversation]) -> EncodedChunk:
        self.notes = Notes()
        chunk = EncodedChunk([], self.notes, set(), set())
        rendered: list[tuple[Conversation, list[Texts]]] = []
        for conversation in conversations:
            with self.notes.dropping(conversation.number):
                turns: Iterable[Conversation] = [conversation]
                if self.data_kind == DataKind.DEMONSTRATIONS and conversation.prompt:
                    turns = turns_of(conversation, self.chat, self.options.max_length, self.notes)
                rendered.append((conversation, list(map(self.texts, turns))))

        tokens = self.tokenize([texts for _, own in rendered for texts in own])
        for conversation, own in rendered:
            pieces = list(zip(own, itertools.islice(tokens, len(own)), strict=True))
            with self.notes.dropping(conversation.number):
                examples = [example for texts, ids in pieces for example in self.examples(texts, *ids)]
                is_needed = self.data_kind.is_prompts or not chunk.records or bool(self.options.export_data)
                items = list(map(PackedItem.of, self.items(conversation, examples, is_needed)))
                chunk.records.append(EncodedRecord(conversation.number, items, self.task_of(conversation, examples)))
                chunk.parts.update(parts_in(conversation))
                chunk.columns.update(conversation.record)
        return chunk


def parts_in(conversation: Conversation) -> frozenset[str]:
    return parts_of([*conversation.prompt, *conversation.answers], conversation.tools)


def without_padding(ids: list[int], pad: int | None) -> list[int]:
    while len(ids) > 1 and ids[-1] == pad:
        ids = ids[:-1]
    return ids
