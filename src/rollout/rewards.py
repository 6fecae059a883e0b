"""All of a run's rewards, and their weighted sum.

Items are the data's prompts, and a sample is a response to a prompt. The rewards are the user's functions, a separate
--reward-model, a --reward-adapter on the policy's base, and the environment's `get_reward`.
"""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from src.data.chat import Chat
from src.data.items import Item
from src.errors import UserError, say
from src.flags import bounded, flag
from src.model.adapter_files import Adapter, read_adapter
from src.model.checks import probe_tokens
from src.model.fast_paths import fastest_network
from src.model.memory import MemoryPlan
from src.model.network import Network
from src.model.policy import SideAdapter
from src.model.roles import Role, make_head
from src.model.sources import Source, tokenizer_source
from src.options import ModelOptions, Options
from src.rollout.background import in_background
from src.rollout.classifiers import Classifier, RewardInput, last_token_scores, padded_scores, reward_notes
from src.rollout.forms import RewardLog, Sample
from src.rollout.functions import RewardFunction, finite_reward
from src.rollout.tools import Toolbox
from src.rollout.user_code import Definition
from src.sequences import Tokens, hash_arrays


@dataclass(frozen=True)
class RewardOptions:
    """rewards"""

    reward_function: tuple[str, ...] = flag(
        (),
        "NAME(prompts, responses, records), or in TRL's, verl's or OpenRLHF's form. FILE may be a module",
        metavar="FILE:NAME",
    )
    reward_model: str | None = flag(None, "a sequence classifier, or a PEFT adapter of one")
    reward_label: str | None = flag(
        None, "name or index of the label whose logit is the reward", needs="reward_model value_model"
    )
    reward_adapter: str | None = flag(None, "a LoRA with a `score` head, which shares the policy's base")
    reward_weights: tuple[float, ...] = flag(
        (),
        "for the functions in their order, then the model, the adapter and the environment",
        type=bounded(float, -math.inf),
    )


Watching = Callable[[str], contextlib.AbstractContextManager[object]]  # a watchdog for the named piece of user code
TRIAL_RESPONSE = "A trial response."
NO_REWARD = "--reward-adapter, --reward-model or --reward-function, or an --environment with get_reward."


class RewardFiles(NamedTuple):
    model: Classifier | None
    adapter: Adapter | None

    @staticmethod
    def read(options: RewardOptions, model: ModelOptions) -> "RewardFiles":
        return RewardFiles(
            Classifier(options.reward_model, "--reward-model", model) if options.reward_model else None,
            read_adapter(options.reward_adapter, "--reward-adapter", model) if options.reward_adapter else None,
        )


class Scored(NamedTuple):
    each: np.ndarray  # [samples, rewards]
    totals: np.ndarray  # each sample's weighted sum, or NaN if no reward applies to the sample
    log: RewardLog


def trial_sample(item: Item, chat: Chat) -> Sample:
    """Returns a made-up response to the item's prompt, on which reward functions can be tried before training."""
    assert item.conversation
    ids = np.array(chat.encode_one(TRIAL_RESPONSE), np.int32)
    return Sample(item.conversation, item.example.prompt, ids, text=TRIAL_RESPONSE, answer=TRIAL_RESPONSE)


def load_functions(options: Options, columns: Collection[str], trial: Sample, chat: Chat) -> list[RewardFunction]:
    functions = []
    for specification in options[RewardOptions].reward_function:
        definition = Definition.find("--reward-function", specification, options)
        functions.append(RewardFunction(definition, columns, trial, chat))
    return functions


class Rewards:
    """A run's reward functions and models.

    The constructor does the checks that need no model in memory. `load` then loads the models.
    """

    def __init__(
        self,
        options: Options,
        files: RewardFiles,
        base: Source,
        chat: Chat,
        items: Sequence[Item],
        columns: Collection[str],
        group: int = 1,
    ) -> None:
        """`columns` are the data's column names.

        `group` is the number of responses to a prompt. A reward function always gets whole groups.
        """
        reward_options = options[RewardOptions]
        self.group = group
        self.watching: Watching = contextlib.nullcontext
        self.model = files.model
        self.label = 0  # which of the model's logits is the reward
        self.head: Tensor | None = None  # of the adapter
        self.adapters: list[SideAdapter] = []  # to be put on the policy's base
        # These two dicts have the keys "model" and "adapter". An input tokenizes a sample for the scorer of its key.
        self.inputs: dict[str, RewardInput] = {}
        self.scorers: dict[str, Callable[[MemoryPlan, list[Tokens]], list[float]]] = {}

        trial = trial_sample(items[0], chat)
        self.toolbox = Toolbox.of(options)
        if self.toolbox and self.toolbox.environment:
            # To a function in TRL's form, the samples' environments are passed like one more column.
            columns = {*columns, "environments"}
        self.functions = load_functions(options, columns, trial, chat)
        if files.model:
            self.take_model(files.model, reward_options.reward_label, items, options.data.date)
        if files.adapter:
            self.take_adapter(files.adapter, base, items, options.data.date)

        names = [*(function.name for function in self.functions), *self.inputs]
        if self.toolbox and self.toolbox.reward_name:
            names.append(self.toolbox.reward_name)
        # A name that occurs more than once gets its position as a suffix.
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names, 1)]
        self.weights = np.array(reward_options.reward_weights or [1.0] * len(names))
        if len(self.weights) != len(names):
            raise UserError(f"--reward-weights has {len(self.weights)} numbers, for {len(names)} rewards.")

    def take_model(self, model: Classifier, label: str | None, items: Sequence[Item], date: str | None) -> None:
        """Checks --reward-model, and prepares the model's label and input, without loading the model."""
        if not model.has_head:
            raise UserError(f"{model.name}: its files hold no classifier head. Pass a trained reward model.")
        self.label = model.label_index(label)
        self.inputs["model"] = RewardInput(model.tokenizer(), model.config, model.adapter, items, date)

    def take_adapter(self, adapter: Adapter, base: Source, items: Sequence[Item], date: str | None) -> None:
        """Checks --reward-adapter, and prepares the adapter's head, its input, and its LoRA for the policy's base."""
        lora, self.head = adapter.without_head()
        if self.head is None:
            raise UserError(f"{adapter.source}: its file holds no `score` head. Train one with train_reward.py.")
        # The policy's tokenizer won't do, since --chat-template may have replaced its template.
        tokenizer = tokenizer_source(base, adapter.source).tokenizer()
        self.inputs["adapter"] = RewardInput(tokenizer, base.config, adapter, items, date)
        self.adapters.append(SideAdapter("reward", lora, trains=False))

    def show_trial(self, trial: Sample) -> None:
        """Prints what each reward function gives for a made-up response."""
        progress = types.SimpleNamespace(global_step=0, max_steps=1)
        count = max(self.group, 2)  # some functions compare responses with each other
        for function in self.functions:
            scores = function([trial] * count, progress, RewardLog(count))
            say(f"{function.label} works: it gives a trial response {scores[0]}. That response is made up.")
        if not self.names:
            say(f"The run would be refused without a reward: {NO_REWARD}")

    def load(self, policy: Network, watching: Watching) -> None:
        """Loads --reward-model, and gives --reward-adapter its head. The `policy` must already hold `self.adapters`."""
        self.watching = watching
        if self.model:
            self.load_model(self.model, policy.device)
        if self.adapters:
            role = Role(
                policy, adapters=("reward",), head=make_head(policy, self.head, "--reward-adapter", train=False)
            )
            self.scorers["adapter"] = functools.partial(last_token_scores, role)

    def load_model(self, classifier: Classifier, device: torch.device) -> None:
        """Loads --reward-model, quantized as in its training, and sets `self.scorers["model"]`."""
        quantize_as_trained = reward_notes(classifier.adapter).get("quantize", "none")
        adapters, head_weight = classifier.load(device, quantize_as_trained)  # `head_weight` is [labels, width]
        active_adapters = adapters.use_frozen("reward", classifier.adapter)
        if head_weight is None:  # an encoder, or a model with a custom head, scores through the model's own forward
            self.scorers["model"] = functools.partial(padded_scores, adapters.model, self.label)
            return
        network = fastest_network(adapters, classifier.options, probe_tokens(self.inputs["model"].chat.tokenizer))
        head = make_head(network, head_weight[self.label, None], classifier.name, train=False)
        role = Role(network, active_adapters, head)
        self.scorers["model"] = functools.partial(last_token_scores, role)

    def fingerprint(self) -> str:
        """Hashes the source code of the reward functions, the tools and the environment."""
        code = [function.code for function in self.functions]
        if self.toolbox:
            code += [definition.code for definition in self.toolbox.definitions]
        return hash_arrays(np.frombuffer(each.source(), np.uint8) for each in code)

    def model_scores(self, samples: Sequence[Sample], memory: MemoryPlan) -> list[list[float]]:
        """Returns the samples' scores: a list for --reward-model and a list for --reward-adapter, each if given."""
        scores_by_reward = []
        for name, reward_input in self.inputs.items():
            sequences = [reward_input.encode(sample.before_answer, sample.answer) for sample in samples]
            scores = memory.retrying(functools.partial(self.scorers[name], memory, sequences))
            for sample, score in zip(samples, scores, strict=True):
                if not math.isfinite(score):
                    raise UserError(f"--reward-{name} may need a wider --dtype: the reward is {score} for {sample}")
            scores_by_reward.append(scores)
        return scores_by_reward

    def environment_scores(self, samples: Sequence[Sample]) -> list[float]:
        scores = []
        for sample in samples:
            assert sample.instance
            description = f"get_reward of {sample.instance.definition.label}"
            with self.watching(description):
                score = in_background(sample.instance.call("get_reward")).result()
            scores.append(math.nan if score is None else finite_reward(score, description, sample))
        return scores

    def score(self, samples: Sequence[Sample], memory: MemoryPlan, progress: types.SimpleNamespace) -> Scored:
        """Scores the samples with every reward. A function in TRL's form gets `progress` as its `trainer_state`."""
        log = RewardLog(len(samples))
        if not samples or not self.names:
            return Scored(np.zeros((len(samples), len(self.names))), np.full(len(samples), np.nan), log)
        scores_by_reward = []
        for function in self.functions:
            with self.watching(function.label):
                scores_by_reward.append(function(samples, progress, log))
        scores_by_reward += self.model_scores(samples, memory)
        if self.toolbox and self.toolbox.reward_name:
            scores_by_reward.append(self.environment_scores(samples))
        each = np.array(scores_by_reward, float).T
        totals = np.nansum(each * self.weights, 1)
        totals[np.isnan(each).all(1)] = np.nan
        return Scored(each, totals, log)
