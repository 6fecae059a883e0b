"""From conversations to tokens: one loop for every training script.

An example is a prompt's tokens and its answers' tokens. An item is an example with its labels. The kind of data is
DEMONSTRATIONS for SFT, SCORED for a reward model, `is_prompts` for RL, and else answers to compare, as for DPO.
TASKS are RL prompts whose rewards read the record's other columns. Notes tell the user what was cut or dropped.
Raising `Unusable` inside `notes.dropping` drops the record.
"""

import functools
import hashlib
import itertools
import json
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from src.data.chat import EMPTY_THOUGHT, ESCAPE, Chat, without_thoughts
from src.data.cutting import Fitted, fit_example, shorten
from src.data.demonstrations import joined_turns, opening_of, turns_of
from src.data.items import Item, PackedItem
from src.data.layouts import DataKind
from src.data.messages import Conversation, Message, Unusable, message
from src.data.notes import Notes
from src.data.omissions import omitted_from
from src.data.template import TOOLS, parts_of
from src.options import DataOptions
from src.sequences import Example, Tokens, shared_length

KEY_BYTES = 8  # an item's keys are stored as uint64


class EncodedRecord(NamedTuple):
    number: int  # of the record in the data, from 1
    items: list[PackedItem]
    task: bytes  # equal for prompts that a reward can't tell apart; empty in other data


class EncodedChunk(NamedTuple):
    records: list[EncodedRecord]
    notes: Notes
    parts: set[str]  # which of tools, thoughts and a system message the chunk's conversations hold
    columns: set[str]


class Texts(NamedTuple):
    """A conversation's prompt and answers, rendered but not yet tokenized."""

    conversation: Conversation
    prompt: str
    answers: list[str]
    lead: str = ""  # the end of `prompt` that comes from the assistant's turn


class TokenizedTexts(NamedTuple):
    texts: Texts
    prompt: list[int]
    answers: list[list[int]]


class ItemKeys(NamedTuple):
    """Two hashes of a prompt, by which the held-out data is split off."""

    key: int  # without the system message
    prompt_key: int  # with the system message


def key_of(content: bytes) -> int:
    """Hashes the content to an integer of KEY_BYTES bytes."""
    return int.from_bytes(hashlib.sha256(content).digest()[:KEY_BYTES])


def text_key(turns: Iterable[Message]) -> int:
    """Hashes the turns' text, ignoring case and spacing."""
    text = unicodedata.normalize("NFKC", "\0".join(turn["content"] for turn in turns))
    return key_of("".join(text.casefold().split()).encode())


def empty_thought_before(answers: list[str]) -> str:
    """Returns the empty thinking block that all the answers begin with, or "" if there is none."""
    leads = set()
    for answer in answers:
        found = EMPTY_THOUGHT.match(answer)
        leads.add(found[0] if found else "")
    return leads.pop() if len(leads) == 1 else ""


class Encoder:
    def __init__(self, options: DataOptions, chat: Chat, data_kind: DataKind, pad: int | None = None) -> None:
        """`pad` is the model's pad token. A reward model scores the last token that is not padding."""
        self.options = options
        self.chat = chat
        self.data_kind = data_kind
        self.pad = pad
        self.notes = Notes()  # of the chunk under way

    def encode(self, conversations: list[Conversation]) -> EncodedChunk:
        """Turns conversations into items. All are rendered first, so that the tokenizer gets them in one batch."""
        self.notes = Notes()
        chunk = EncodedChunk(records=[], notes=self.notes, parts=set(), columns=set())
        rendered: list[tuple[Conversation, list[Texts]]] = []
        batch: list[Texts] = []
        for conversation in conversations:
            with self.notes.dropping(conversation.number):
                texts = self.render(conversation)
                rendered.append((conversation, texts))
                batch += texts

        tokenized_batch = self.tokenize(batch)
        for conversation, texts in rendered:
            tokenized_texts = list(itertools.islice(tokenized_batch, len(texts)))  # this conversation's share
            with self.notes.dropping(conversation.number):
                examples = []
                for tokenized in tokenized_texts:
                    examples += self.examples(tokenized)
                # Rewards read the conversation, as do --export-data and the display of the first example.
                keep = self.data_kind.is_prompts or bool(self.options.export_data) or not chunk.records
                items = list(map(PackedItem.of, self.items(conversation, examples, keep)))
                repeat_hash = self.repeat_hash(conversation, examples)
                chunk.records.append(EncodedRecord(conversation.number, items, repeat_hash))
                chunk.parts.update(parts_in(conversation))
                chunk.columns.update(conversation.record)
        return chunk

    def prompt_ids(self, conversation: Conversation) -> Tokens:
        """Tokenizes and cuts one prompt that was not in the data."""
        (tokenized,) = self.tokenize([self.prompt_texts(conversation)])
        return self.examples(tokenized)[0].prompt

    def render(self, conversation: Conversation) -> list[Texts]:
        """Returns a `Texts` for each trained turn of a demonstration. Any other conversation gives one `Texts`."""
        if self.data_kind == DataKind.DEMONSTRATIONS and conversation.prompt:
            turns = turns_of(conversation, self.chat, self.options.max_length, self.notes)
            return [self.texts(turn) for turn in turns]
        return [self.texts(conversation)]

    def texts(self, conversation: Conversation) -> Texts:
        """Renders one prompt and its answers, in the way that the kind of data asks for."""
        if not conversation.prompt:
            return self.plain_texts(conversation)
        skips_template = self.chat.is_plain(conversation.prompt)
        if skips_template and TOOLS in parts_in(conversation):
            raise Unusable("tools, which need a chat template (--chat-template FILE gives one)")
        if self.data_kind == DataKind.SCORED:
            return self.scored_texts(conversation)
        if self.data_kind.is_prompts:
            return self.prompt_texts(conversation)
        return self.answered_texts(conversation)

    def plain_texts(self, conversation: Conversation) -> Texts:
        """Renders a plain text, which has no prompt, as one answer that ends in an EOS."""
        text = conversation.answers[0]["content"]
        if not text.strip():
            raise Unusable("an empty text")
        if not text.rstrip().endswith(self.chat.endings):
            text += self.chat.tokenizer.eos_token
        return Texts(conversation, prompt="", answers=[text])

    def scored_texts(self, conversation: Conversation) -> Texts:
        """Renders a whole conversation for each answer, and no prompt: `scored_example` splits that off later."""
        answers = [self.scored_answer(conversation, answer) for answer in conversation.answers]
        wholes = [self.chat.scored_text(conversation, answer) for answer in answers]
        # Every whole conversation holds the prompt, so the first can stand in for the prompt.
        self.note_omissions(conversation._replace(answers=answers), prompt=wholes[0], answers=wholes)
        return Texts(conversation, prompt="", answers=wholes)

    def scored_answer(self, conversation: Conversation, answer: Message) -> Message:
        """Returns the answer as a reward model sees it: its text and tool calls, without thoughts or an end of turn."""
        content = self.chat.bare_content(conversation, answer)
        # Only a sampled response can go on with a thought that its prompt has opened, so no prompt is passed.
        shown = message("assistant", without_thoughts(prompt="", response=content))
        if "tool_calls" in answer:
            shown["tool_calls"] = answer["tool_calls"]
        return shown

    def prompt_texts(self, conversation: Conversation) -> Texts:
        """Renders a prompt to sample from, followed by any prefill (the given start of the answer)."""
        prompt = self.chat.render(conversation)
        self.note_omissions(conversation, prompt, answers=[])
        prefill = self.chat.prefill_text(conversation, prompt) if conversation.prefill else ""
        return Texts(conversation, prompt + prefill, answers=[], lead=prefill)

    def answered_texts(self, conversation: Conversation) -> Texts:
        """Renders a prompt, and each answer as the text that follows the prompt."""
        prompt = self.chat.render(conversation)
        answers = [self.chat.answer_text(conversation, prompt, answer) for answer in conversation.answers]
        self.note_omissions(conversation, prompt, answers)
        # An empty thinking block moves from the answers to the prompt: trained on, it would teach a model not to think.
        lead = empty_thought_before(answers)
        return Texts(conversation, prompt + lead, [answer.removeprefix(lead) for answer in answers], lead)

    def note_omissions(self, conversation: Conversation, prompt: str, answers: list[str]) -> None:
        """Notes each kind of content that the conversation has and its rendered texts lack."""
        # Rendering puts ESCAPE inside special tokens that a message quotes. The messages have no ESCAPE.
        prompt = prompt.replace(ESCAPE, "")
        answers = [answer.replace(ESCAPE, "") for answer in answers]
        for part in sorted(omitted_from(conversation, prompt, answers)):
            self.notes.add(f"the chat template leaves out {part}", conversation.number)

    def tokenize(self, batch: list[Texts]) -> Iterator[TokenizedTexts]:
        """Yields the tokens of each `Texts`. All the prompts are tokenized together, and so are all the answers."""
        prompts = self.chat.encode([texts.prompt for texts in batch])
        prompt_of_each_answer = []
        all_answers = []
        for texts in batch:
            prompt_of_each_answer += [texts.prompt] * len(texts.answers)
            all_answers += texts.answers
        answer_ids = iter(self.chat.answer_ids(prompt_of_each_answer, all_answers))
        for texts, prompt in zip(batch, prompts, strict=True):
            if prompt:
                prompt = self.chat.with_bos(prompt, texts.conversation.prompt)
            yield TokenizedTexts(texts, prompt, list(itertools.islice(answer_ids, len(texts.answers))))

    def examples(self, tokenized: TokenizedTexts) -> list[Example]:
        """Fits tokenized texts into the length limits. Returns one example, or several for a long plain text."""
        texts, prompt, answers = tokenized
        conversation = texts.conversation
        if not conversation.prompt:
            return self.text_windows(self.chat.with_bos(answers[0], conversation.answers))
        # For a reward model, each of the `answers` is a whole conversation, and the prompt is split off below.
        if not prompt and self.data_kind != DataKind.SCORED:
            raise Unusable("no prompt")
        if self.data_kind == DataKind.DEMONSTRATIONS:
            answers = [self.up_to_end_of_turn(answers[0])]
        if self.data_kind == DataKind.SCORED:
            fitted = self.scored_example(texts, answers)
        else:
            cut_prompt = functools.partial(shorten, self.chat, conversation, prompt, lead=texts.lead)
            fitted = fit_example(self.chat, cut_prompt, prompt, answers, self.options)
        for cut in fitted.cuts:
            self.notes.add(cut, conversation.number)
        return [fitted.example]

    def text_windows(self, tokens: list[int]) -> list[Example]:
        """Splits a long text into windows that overlap by one token. That token is the next window's prompt."""
        ids = np.array(tokens, np.int32)
        length = self.options.max_length
        windows = (ids[at : at + length] for at in range(0, len(ids) - 1, length - 1))
        return [Example(prompt=window[:1], answers=(window[1:],)) for window in windows]

    def up_to_end_of_turn(self, ids: list[int]) -> list[int]:
        """Cuts the tokens after the last end of turn, which the template writes and the model doesn't."""
        for index in reversed(range(len(ids))):
            if ids[index] in self.chat.ending_ids:
                return ids[: index + 1]
        return ids

    def scored_example(self, texts: Texts, wholes: list[list[int]]) -> Fitted:
        """Splits whole conversations into their common prefix, which becomes the prompt, and the rest of each."""
        if self.chat.is_plain(texts.conversation.prompt):
            # No template has written special tokens such as a BOS, so tokenize again and let the tokenizer add them.
            wholes = self.chat.scored_ids(texts.conversation, texts.answers)
        wholes = [without_padding(ids, self.pad) for ids in wholes]
        shared = min(shared_length(wholes[0], ids) for ids in wholes)
        shared = min(shared, min(map(len, wholes)) - 1)  # each answer keeps a token to be scored at
        if shared < 1:
            raise Unusable("no prompt")
        prompt = wholes[0][:shared]
        answers = [ids[shared:] for ids in wholes]
        cut_prompt = functools.partial(self.shorten_shared, texts.conversation, prompt)
        return fit_example(self.chat, cut_prompt, prompt, answers, self.options)

    def shorten_shared(self, conversation: Conversation, shared: list[int], limit: int) -> list[int]:
        """Cuts `shared`, the common prefix of a record's whole conversations, to `limit` tokens.

        `shorten` keeps the turns' headers, but takes a rendered prompt, which may end differently from `shared`:

            prompt = [in both] [only in prompt]   such as a <think> that the template writes only to open an answer
            shared = [in both] [answers' start]   the tokens that all the answers begin with

        So the prompt is cut, and then [only in prompt] is replaced with [answers' start].
        """
        prompt = self.chat.encode_one(self.chat.render(conversation))
        in_both = shared_length(prompt, shared)
        answers_start = shared[in_both:]
        # Headers can't be kept if no template has written any, or if `answers_start` leaves them little room.
        if self.chat.is_plain(conversation.prompt) or len(answers_start) > limit // 2:
            return shared[:1] + shared[len(shared) - limit + 1 :]  # the first token, which may be a BOS, and the end
        cut = shorten(self.chat, conversation, prompt, limit - len(answers_start))
        only_in_prompt = len(prompt) - in_both
        return cut[: len(cut) - only_in_prompt] + answers_start

    def keys(self, prompt: list[Message], example: Example) -> ItemKeys:
        """Returns the keys that keep the same question from being both trained on and held out.

        `exact_prompts` keeps the split of a run begun with 0.3.0 or earlier. The two keys are then the same hash, which
        only identical prompts share.
        """
        if not self.options.exact_prompts:
            question = [turn for turn in prompt if turn["role"] != "system"]
            return ItemKeys(key=text_key(question), prompt_key=text_key(prompt))
        if self.data_kind in (DataKind.SCORED, DataKind.DEMONSTRATIONS):
            key = key_of(json.dumps(prompt, default=str).encode())
        else:
            key = key_of(example.prompt.tobytes())
        return ItemKeys(key, key)

    def items(self, conversation: Conversation, examples: list[Example], keep: bool) -> list[Item]:
        """Builds a conversation's items. With `keep`, each item holds the conversation too.

        A demonstration's turns are joined into sequences, and each sequence is an item. Other data gives one item.
        """
        kept = conversation if keep else None
        if self.data_kind != DataKind.DEMONSTRATIONS:
            example = examples[0]
            key, prompt_key = self.keys(conversation.prompt, example)
            return [Item(example, kept, conversation.ranks, key=key, prompt_key=prompt_key, margin=conversation.margin)]
        if not examples:
            raise Unusable("no turn to train on")
        # Every item gets the keys of the opening turns, so that a demonstration is held out whole or not at all.
        opening = opening_of(conversation) or conversation.answers  # a plain text has no prompt
        key, prompt_key = self.keys(opening, examples[0])
        return [
            Item(joined.example, kept, loss_mask=joined.loss_mask, key=key, prompt_key=prompt_key)
            for joined in joined_turns(examples, self.options.max_length)
        ]

    def repeat_hash(self, conversation: Conversation, examples: list[Example]) -> bytes:
        """Returns the hash by which repeated RL prompts are dropped. For other data, returns b""."""
        if not self.data_kind.is_prompts:
            return b""
        # In TASKS a reward may read the record's other columns, so a repeat must match in those columns too.
        record = json.dumps(conversation.record, default=str) if self.data_kind == DataKind.TASKS else ""
        return hashlib.sha256(examples[0].prompt.tobytes() + record.encode()).digest()


def parts_in(conversation: Conversation) -> frozenset[str]:
    return parts_of([*conversation.prompt, *conversation.answers], conversation.tools)


def without_padding(ids: list[int], pad: int | None) -> list[int]:
    while len(ids) > 1 and ids[-1] == pad:
        ids = ids[:-1]
    return ids
