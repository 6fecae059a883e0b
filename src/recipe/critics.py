"""The policy, reference and value of a recipe such as PPO: how they are loaded, and how the value is saved.

Each of the three is a role: a network, the names of its active adapters, and perhaps a head. A side adapter is a
further LoRA on the policy's base.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from src.devices import on_main
from src.errors import UserError, blame
from src.files import write_atomically
from src.flags import flag
from src.model.adapter_files import Adapter, read_adapter
from src.model.adapters import new_lora_config
from src.model.checks import probe_tokens
from src.model.fast_paths import fastest_network
from src.model.policy import SideAdapter
from src.model.roles import Role, make_head
from src.model.sources import Source, context_length
from src.options import Options
from src.output.result import export_adapter
from src.recipe.job import WEIGHTS_OF, Job
from src.rollout.classifiers import Classifier
from src.rollout.rewards import RewardOptions, Rewards
from src.rollout.sampling import SamplingOptions

VALUE_HEAD_FILE = "value_head.safetensors"


@dataclass(frozen=True)
class ValueOptions:
    """value"""

    value_model: str | None = flag(None, "a model or adapter with the policy's tokenizer, or an earlier run's value/")
    value_adapter: str | None = flag(None, "a LoRA on the policy's base, or an earlier run's value/")
    ref_adapter: str | None = flag(None, "a LoRA that makes the reference; by default that is the policy at step 0")


class Roles(NamedTuple):
    policy: Role
    reference: Role
    value: Role
    value_base: Source  # the model that the value's adapter belongs to

    @property
    def value_shares_policy(self) -> bool:
        """Whether the value is only a head on the policy, so that one pass gives logits and values."""
        return self.value.network is self.policy.network and self.value.adapters == self.policy.adapters

    def trained_modules(self) -> dict[str, torch.nn.Module]:
        assert self.value.head
        modules = {"policy": self.policy.network.model, "value_head": self.value.head}
        if self.value.network is not self.policy.network:
            modules["value"] = self.value.network.model
        return modules

    def save_value(self, job: Job) -> None:
        folder = job.folder
        if folder:
            on_main(lambda: write_atomically(folder.path / "value", functools.partial(self.write_value, job)))

    def write_value(self, job: Job, folder: Path) -> None:
        """Writes the value's adapter and head. If the value shares the policy, writes only the head."""
        assert self.value.head
        folder.mkdir()
        if self.value_shares_policy:
            safetensors.torch.save_file({"weight": self.value.head.weight.detach().cpu()}, folder / VALUE_HEAD_FILE)
        else:
            export_adapter(self.value, self.value_base, job.options.training.seed).save(folder)


class RoleFiles:
    """The files of the value and the reference, read and checked before any model loads."""

    def __init__(self, options: Options) -> None:
        own = options[ValueOptions]
        if own.value_model and own.value_adapter:
            raise UserError("--value-model and --value-adapter exclude each other.")
        name = own.value_model or own.value_adapter
        self.flag = "--value-model" if own.value_model else "--value-adapter"
        self.reward_label = options[RewardOptions].reward_label
        self.model: Classifier | None = None
        self.adapter: Adapter | None = None
        self.head: Tensor | None = None
        self.reference: Adapter | None = None
        if name and Path(name, VALUE_HEAD_FILE).exists():
            with blame(f"{self.flag} {name}"):
                self.head = safetensors.torch.load_file(Path(name, VALUE_HEAD_FILE))["weight"]
        elif own.value_model:
            self.model = Classifier(own.value_model, self.flag, options.model)
        elif own.value_adapter:
            self.adapter, self.head = read_adapter(own.value_adapter, self.flag, options.model).without_head()
        if own.ref_adapter:
            self.reference = read_adapter(own.ref_adapter, "--ref-adapter", options.model)

    def added_to(self, job: Job) -> Job:
        """Returns a job that holds these files, as `job[RoleFiles]`.

        The job also gets the hashes of --value-model and --ref-adapter, which a resumed run must match.
        """
        if self.model:
            job = job.using(self.model.sources, {f"{WEIGHTS_OF} --value-model": self.model.base.fingerprint()})
        if self.reference:
            job = job.using([self.reference.source], {"the reference adapter": self.reference.fingerprint()})
        return job.holding(self)

    def check(self, job: Job) -> None:
        """Refuses a --value-model whose context, tokens or labels don't fit the job."""
        if not self.model:
            return
        longest_prompt = (job.items + job.held_out).fact("prompt_tokens").max()
        longest = longest_prompt + job.options[SamplingOptions].max_new_tokens
        if context_length(self.model.config) < min(longest, context_length(job.start.base.config)):
            raise UserError(f"{self.model.name} has too short a context. Lower --max-prompt-length.")
        value_vocab = self.model.tokenizer().get_vocab()
        if any(value_vocab.get(token) != index for token, index in job.chat.tokenizer.get_vocab().items()):
            raise UserError(f"{self.model.name} has other tokens than the policy, whose tokens it must value.")
        self.label(self.model)  # refuses a --reward-label that the model lacks

    def label(self, model: Classifier) -> int:
        """Returns the index of the label whose logit the value starts from."""
        has_several = model.has_head and model.labels > 1
        return model.label_index(self.reward_label) if has_several else 0

    def load(self, job: Job, rewards: Rewards) -> Roles:
        """Loads the policy, the reference and the value. They share a network, except for a --value-model."""
        side_adapters = []
        if self.reference:
            side_adapters.append(SideAdapter("reference", self.reference, trains=False))
        if self.adapter:
            side_adapters.append(SideAdapter("critic", self.adapter, trains=True))
        policy, reference = job.load_policy(side_adapters + rewards.adapters)
        network = policy.network
        if self.reference:
            reference = Role(network, adapters=("reference",))

        if self.model:
            return Roles(policy, reference, self.load_model(self.model, job, network.device), self.model.base)
        adapters = ("critic",) if self.adapter else policy.adapters
        value = Role(network, adapters, make_head(network, self.head, self.flag, train=True))
        return Roles(policy, reference, value, job.start.base)

    def load_model(self, source: Classifier, job: Job, device: torch.device) -> Role:
        """Loads --value-model as a role with a trainable LoRA and head."""
        adapters, weight = source.load(device, job.options.model.quantize)  # `weight` is a linear head's, or None
        if source.has_head and weight is None:
            raise UserError(f"{source.name} can't value single tokens. Pass a decoder with a linear `score` head.")
        torch.manual_seed(job.options.training.seed)
        if source.adapter:
            adapters.load("critic", source.adapter, train=True)
        else:
            adapters.add("critic", new_lora_config(adapters.model, job.options.model), train=True)
        adapters.use(("critic",))
        network = fastest_network(adapters, job.options.model, probe_tokens(job.chat.tokenizer))
        if weight is not None:
            weight = weight[self.label(source), None]  # [1, width]
        return Role(network, ("critic",), make_head(network, weight, source.name, train=True))
