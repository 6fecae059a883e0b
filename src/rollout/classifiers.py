"""Reward and value models: sequence classifiers, or adapters of them."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from src.data.chat import Chat
from src.data.encoding import without_padding
from src.data.items import Item
from src.data.messages import Conversation, Unusable, message
from src.errors import UserError
from src.model.adapter_files import ADAPTER_PREFIX, HEAD_KEY, Adapter, read_adapter
from src.model.adapters import Adapters
from src.model.loading import load_model
from src.model.memory import MemoryPlan
from src.model.network import Role
from src.model.sources import Source, context_length, tokenizer_source
from src.options import ModelOptions
from src.sequences import NO_ANSWER, Example, Tokens, chunked

REWARD_NOTES = "reward_config.json"  # how train_reward.py held its base, and the pad token that its scores skip


def reward_notes(adapter: Adapter | None) -> dict[str, Any]:
    path = adapter and adapter.source and adapter.source.file(REWARD_NOTES)
    return json.loads(path.read_text()) if path else {}


class Classifier:
    """Checked before any weights load."""

    def __init__(self, name: str, flag: str, options: ModelOptions) -> None:
        self.name, self.options = f"{flag} {name}", options
        is_adapter = Source(name, dict(options.commits).get(name), flag, False).file("adapter_config.json")
        saved = read_adapter(name, flag, options, own_base=True) if is_adapter else None
        self.base = Source.find(
            (saved.config.base_model_name_or_path or options.base) if saved else name, flag, options
        )
        self.sources = [self.base, *([saved.source] if saved and saved.source else [])]
        saved = saved and saved.without_language_head()
        self.adapter: Adapter | None = saved
        self.head: Tensor | None = None
        if saved and HEAD_KEY in saved.weights:
            self.adapter, self.head = saved.without_head()
        weights = saved.weights if saved else {}
        heads = [weights[key] for key in weights if key.endswith((".classifier.weight", ".classifier.out_proj.weight"))]
        heads += [] if self.head is None else [self.head]
        classes = self.base.whole_config.architectures or []
        self.has_head = bool(heads) or any("Classif" in name or "Reward" in name for name in classes)
        self.config = self.base.config
        self.labels = len(heads[0]) if heads else self.config.num_labels

    def tokenizer(self) -> Any:
        return tokenizer_source(self.base, self.sources[-1]).tokenizer()

    def label_index(self, label: str | None) -> int:
        names = [str(name) for name in self.config.id2label.values()] if self.labels == self.config.num_labels else []
        choices = names or [str(index) for index in range(self.labels)]
        if label is None and self.labels == 1:
            return 0
        if label in choices:
            return choices.index(label)
        if label and label.isdigit() and int(label) < self.labels:
            return int(label)
        raise UserError(f"{self.name} has the labels {', '.join(choices)}. Pick one with --reward-label.")

    def load(self, device: torch.device, quantize: str) -> tuple[Adapters, Tensor | None]:
        """The model and, if it is a decoder that scores a token's state, the weights that do so."""
        load = functools.partial(load_model, self.base, dataclasses.replace(self.options, quantize=quantize), device)
        if self.head is not None or not self.has_head:
            model = load(may_lack=("lm_head",))
            model.set_output_embeddings(None)
            return Adapters(model), self.head
        saved = tuple(key.removeprefix(ADAPTER_PREFIX) for key in self.adapter.weights) if self.adapter else ()
        model = load(transformers.AutoModelForSequenceClassification, may_lack=saved, num_labels=self.labels)
        score: Any = getattr(model, "score", None)
        is_plain_decoder = type(score) is nn.Linear and type(model).__module__.startswith("transformers.models.")
        return Adapters(model), score.weight.data if is_plain_decoder and score.bias is None else None


class RewardInput:
    """Conversations as a reward model saw them in its training: whole, in its own template and tokens."""

    def __init__(
        self, tokenizer: Any, config: Any, adapter: Adapter | None, items: Sequence[Item], date: str | None
    ) -> None:
        """Tries every prompt now: a refusal in mid-run would end it for good."""
        tokenizer.truncation_side = "left"  # too long a text keeps its response
        notes = reward_notes(adapter)
        self.chat, self.pad = Chat(tokenizer, raw=notes.get("raw", False), date=date), notes.get("skipped_token")
        # A tokenizer without a limit reports one too large for its own truncation.
        self.limit = min(context_length(config), tokenizer.model_max_length, 10**7)
        for conversation in filter(None, (item.conversation for item in items)):
            try:
                if Chat.MARK not in self.chat.scored_text(conversation, message("assistant", Chat.MARK)):
                    raise Unusable("its chat template leaves out the response")
            except Unusable as error:
                raise UserError(f"the reward model can't read record {conversation.number}: {error}.") from error

    def encode(self, conversation: Conversation, answer: str) -> Tokens:
        text = self.chat.scored_text(conversation, message("assistant", answer))
        (ids,) = self.chat.scored_ids(conversation, [text], truncation=True, max_length=self.limit)
        return np.array(without_padding(ids, self.pad), np.int32)


def last_token_scores(role: Role, memory: MemoryPlan, sequences: list[Tokens]) -> list[float]:
    """The last token is found by length: a search for the pad id would stop early where pad is EOS."""
    examples = [Example(ids, NO_ANSWER) for ids in sequences]
    return [score.item() for score in memory.per_token(role, examples, role.numbers)]


def padded_scores(model: Any, label: int, memory: MemoryPlan, sequences: list[Tokens]) -> list[float]:
    """For encoders and custom heads: the classifier's own forward, on batches of similar length."""
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    pad = model.config.pad_token_id
    is_ambiguous = pad is None or any(pad in ids for ids in sequences)
    scores: dict[int, float] = {}
    for group in chunked(order, 1 if is_ambiguous else max(memory.budget // max(map(len, sequences), default=1), 1)):
        rows = [torch.from_numpy(sequences[index]).long() for index in group]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad or 0)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        logits = model(input_ids=ids.to(model.device), attention_mask=mask.long().to(model.device)).logits
        scores |= zip(group, logits[:, label].tolist(), strict=True)
    return [scores[index] for index in range(len(sequences))]
