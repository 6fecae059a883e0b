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
from src.model.roles import Role
from src.model.sources import Source, context_length, tokenizer_source
from src.options import ModelOptions
from src.sequences import NO_ANSWER, Example, Tokens, chunked

REWARD_NOTES = "reward_config.json"  # train_reward.py's --quantize and --raw, and the pad token that scores skip
ENCODER_HEAD_KEYS = (".classifier.weight", ".classifier.out_proj.weight")  # the keys' endings
MOST_REWARD_TOKENS = 10**7  # a tokenizer without a limit reports a length that is too large for truncation


def reward_notes(adapter: Adapter | None) -> dict[str, Any]:
    """Returns what train_reward.py has noted in the adapter's REWARD_NOTES file, or {} if there is no such file."""
    if not (adapter and adapter.source):
        return {}
    path = adapter.source.file(REWARD_NOTES)
    return json.loads(path.read_text()) if path else {}


def read_if_adapter(name: str, flag: str, options: ModelOptions) -> Adapter | None:
    """Reads `name` as an adapter whose base may differ from --base. Returns None without an adapter_config.json."""
    source = Source(name, dict(options.commits).get(name), flag, trust_remote_code=False)
    if not source.file("adapter_config.json"):
        return None
    return read_adapter(name, flag, options, own_base=True).without_language_head()


class Classifier:
    """The files of a reward or value model, which are checked before any weights load."""

    def __init__(self, name: str, flag: str, options: ModelOptions) -> None:
        """`name` is a folder or a Hub name, and `flag` is the command-line flag that gave the name."""
        self.name = f"{flag} {name}"
        self.options = options
        self.adapter = read_if_adapter(name, flag, options)
        base_name = name
        if self.adapter:
            base_name = self.adapter.config.base_model_name_or_path or options.base
        self.base = Source.find(base_name, flag, options)
        self.sources = [self.base]

        self.head: Tensor | None = None  # the weight of the adapter's `score` layer, which is a decoder's head
        label_weights = []  # of any head in the adapter, an encoder's or a decoder's, each [labels, width]
        if self.adapter:
            if self.adapter.source:
                self.sources.append(self.adapter.source)
            label_weights = [weight for key, weight in self.adapter.weights.items() if key.endswith(ENCODER_HEAD_KEYS)]
            if HEAD_KEY in self.adapter.weights:
                label_weights.append(self.adapter.weights[HEAD_KEY])
                self.adapter, self.head = self.adapter.without_head()
        classes = self.base.whole_config.architectures or []
        self.has_head = bool(label_weights) or any("Classif" in each or "Reward" in each for each in classes)
        self.config = self.base.config
        self.labels = len(label_weights[0]) if label_weights else self.config.num_labels

    def tokenizer(self) -> Any:
        return tokenizer_source(self.base, self.sources[-1]).tokenizer()

    def label_index(self, label: str | None) -> int:
        """Returns the index of the label that --reward-label gives by name or number. A lone label needs no flag."""
        choices = [str(index) for index in range(self.labels)]
        if self.labels == self.config.num_labels and self.config.id2label:
            choices = [str(name) for name in self.config.id2label.values()]
        if label is None and self.labels == 1:
            return 0
        if label in choices:
            return choices.index(label)
        if label and label.isdigit() and int(label) < self.labels:
            return int(label)
        raise UserError(f"{self.name} has the labels {', '.join(choices)}. Pick one with --reward-label.")

    def load(self, device: torch.device, quantize: str) -> tuple[Adapters, Tensor | None]:
        """Loads the model, and returns it with its head's weight, [labels, width].

        The weight is returned only if the head is a decoder's bias-free linear layer. Otherwise it is None.
        """
        load = functools.partial(load_model, self.base, dataclasses.replace(self.options, quantize=quantize), device)
        needs_body_only = self.head is not None or not self.has_head  # the head is the adapter's, or there is none
        if needs_body_only:
            model = load(may_lack=("lm_head",))
            model.set_output_embeddings(None)
            return Adapters(model), self.head
        adapter_keys = self.adapter.weights if self.adapter else {}
        saved = tuple(key.removeprefix(ADAPTER_PREFIX) for key in adapter_keys)  # the base's files may lack these
        model = load(transformers.AutoModelForSequenceClassification, may_lack=saved, num_labels=self.labels)
        score: Any = getattr(model, "score", None)
        is_plain_decoder = type(score) is nn.Linear and type(model).__module__.startswith("transformers.models.")
        if is_plain_decoder and score.bias is None:
            return Adapters(model), score.weight.data
        return Adapters(model), None


class RewardInput:
    """Conversations as a reward model saw them in training: whole, and in that model's template and tokens."""

    def __init__(
        self, tokenizer: Any, config: Any, adapter: Adapter | None, items: Sequence[Item], date: str | None
    ) -> None:
        """Checks now that the template can render every prompt, since a failure in mid-run would recur on resuming.

        `items` are the run's data, and `date` is given to the template as today's date.
        """
        tokenizer.truncation_side = "left"  # truncation must keep the response, at the text's end
        notes = reward_notes(adapter)
        self.chat = Chat(tokenizer, raw=notes.get("raw", False), date=date)  # raw means without a chat template
        self.pad = notes.get("skipped_token")
        self.limit = min(context_length(config), tokenizer.model_max_length, MOST_REWARD_TOKENS)
        for conversation in filter(None, (item.conversation for item in items)):
            try:
                # MARK is a placeholder that no real text holds.
                if Chat.MARK not in self.chat.scored_text(conversation, message("assistant", Chat.MARK)):
                    raise Unusable("its chat template leaves out the response")
            except Unusable as error:
                raise UserError(f"the reward model can't read record {conversation.number}: {error}.") from error

    def encode(self, conversation: Conversation, answer: str) -> Tokens:
        answer = self.chat.without_answer_gap(conversation.prompt, answer)
        text = self.chat.scored_text(conversation, message("assistant", answer))
        (ids,) = self.chat.scored_ids(conversation, [text], truncation=True, max_length=self.limit)
        return np.array(without_padding(ids, self.pad), np.int32)


def last_token_scores(role: Role, memory: MemoryPlan, sequences: list[Tokens]) -> list[float]:
    """Scores each sequence at its last token, found by length: a search for the pad id stops early if pad is EOS."""
    examples = [Example(ids, NO_ANSWER) for ids in sequences]  # NO_ANSWER asks for the state after the last token
    return [score.item() for score in memory.per_token(role, examples, role.numbers)]


def padded_scores(model: Any, label: int, memory: MemoryPlan, sequences: list[Tokens]) -> list[float]:
    """Scores with the classifier's own forward, which encoders and custom heads need. Batches are sorted by length.

    `label` is the index of the logit that is the score. `memory.budget` is the most tokens in a batch.
    """
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    pad = model.config.pad_token_id
    if pad is None or any(pad in ids for ids in sequences):  # the model couldn't tell padding from text
        batch_size = 1
    else:
        longest = max(map(len, sequences), default=1)
        batch_size = max(memory.budget // longest, 1)
    scores: dict[int, float] = {}
    for group in chunked(order, batch_size):
        rows = [torch.from_numpy(sequences[index]).long() for index in group]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad or 0)
        lengths = torch.tensor([len(row) for row in rows])
        mask = torch.arange(ids.shape[1]) < lengths[:, None]  # [rows, tokens]
        logits = model(input_ids=ids.to(model.device), attention_mask=mask.long().to(model.device)).logits
        scores.update(zip(group, logits[:, label].tolist(), strict=True))
    return [scores[index] for index in range(len(sequences))]
