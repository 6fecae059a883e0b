"""The flags that all scripts share, in typed and frozen groups.

In `flag`, `free` says that a resumed run may change the value. A flag has an effect only together with one of the flags
in `needs`, and never with a flag in `unless`. A field without `flag` is set by code. A group's docstring is its title
in --help. A recipe is a training script.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from src.flags import COUNT, NON_NEGATIVE, POSITIVE, SHARE, SWITCH, bounded, flag
from src.sequences import T

NEW_LORA = "adapter full_finetune"  # with either flag no new LoRA is made, so --lora-r and the like have no effect


@dataclass(frozen=True)
class DataOptions:
    """data"""

    data: tuple[str, ...] = flag((), "files, globs, folders or a Hub data set; by default a small sample", free=True)
    data_weights: tuple[float, ...] = flag(
        (), "how often an epoch takes each source in --data: 2 is twice, and 0.5 half of it", type=POSITIVE, free=True
    )
    max_samples: int | None = flag(None, "read only the first records of each source in --data", type=COUNT, free=True)
    data_config: str | None = flag(None, "configuration of a Hub data set, for --data and --eval-data", free=True)
    split: str | None = flag(None, "split of a folder or Hub data set; by default train", free=True)
    eval_data: tuple[str, ...] = flag((), "held-out data, instead of a share of --data", free=True)
    eval_split: str | None = flag(None, "split of --eval-data; by default test", free=True, needs="eval_data")
    eval_fraction: float = flag(
        None, "share of prompts held out; by default 0.05, up to 500 prompts", type=SHARE, unless="eval_data"
    )
    columns: str | None = flag(None, "your columns' names, as prompt=text,chosen=a,rejected=b", free=True)
    labels: str | None = flag(
        None,
        "what numbers mean, where the file doesn't settle it: a winner's number, or a rank",
        choices=["from-0", "from-1", "first-won", "low-wins", "high-wins"],
        free=True,
    )
    all_pairs: bool = flag(False, "of several judged answers, compare all and not only the best and the worst")
    system_prompt: str | None = flag(None, "system message for records that have none", metavar="TEXT", free=True)
    chat_template: str | None = flag(None, "Jinja file that replaces the template", metavar="FILE", free=True)
    template_options: str | None = flag(None, 'for the chat template, as {"enable_thinking": false}', metavar="JSON")
    raw: bool = flag(False, "use the text as it is, without a chat template")
    max_length: int = flag(None, "tokens of a prompt and one answer; at most the model's context", type=COUNT)
    max_prompt_length: int = flag(None, "tokens that a long prompt is cut to", type=COUNT)
    dry_run: bool = flag(False, "show what would be trained on and what it takes, and stop", free=True)
    export_data: str | None = flag(None, "write the cleaned records as JSONL, and stop", metavar="FILE", free=True)
    sample: Path | None = None  # the script's data where --data is not given
    evaluates_all: bool = False  # --eval-only scores all of the data, since no flag says which part is held out
    tool_schemas: str | None = None  # as JSON: the tools of every prompt, which replace the records' tools
    date: str | None = None  # the day on which the run began, for a template that prints the date
    exact_prompts: bool = False  # for runs begun in version 0.3.0 or before: only equal prompts are held out together
    adds_template: bool | None = None  # to a tokenizer without a chat template. With None, the data decides


@dataclass(frozen=True)
class ModelOptions:
    """model"""

    base: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder of the base model")
    sft_adapter: str | None = flag(None, "LoRA that stays frozen under the new one and is part of the output")
    adapter: str | None = flag(
        None, "LoRA that is trained further: a result or a checkpoint. --eval-only compares several", repeats=True
    )
    allow_other_base: bool = flag(False, "accept adapters that name another base model", free=True)
    full_finetune: bool = flag(False, "train all weights, not a LoRA")
    lora_r: int = flag(16, "rank of a new LoRA", type=COUNT, unless=NEW_LORA)
    lora_alpha: int = flag(32, "alpha of a new LoRA", type=COUNT, unless=NEW_LORA)
    rslora: bool = flag(False, "scale a new LoRA by alpha / sqrt(r), not alpha / r", action=SWITCH, unless=NEW_LORA)
    lora_targets: str = flag("all-linear", "layer names, as q_proj,v_proj; also router and lm_head", unless=NEW_LORA)
    dtype: str = flag(None, "by default bfloat16 where the device has it", choices=["bfloat16", "float16", "float32"])
    quantize: str = flag(None, "of the base; by default nf4 only where a GPU is too small", choices=["nf4", "none"])
    cuda_kernels: bool = flag(True, "flash attention, fused norms and CUDA graphs", action=SWITCH, free=True)
    shard: bool = flag(False, "under torchrun, split the model over the processes with FSDP2")
    trust_remote_code: bool = flag(False, "run code that comes with the model", free=True)
    further_adapters: tuple[str, ...] = ()  # after the first --adapter
    lora_dropout: float = 0.0  # a recipe may offer --lora-dropout to set this
    stays_on_device: bool = True  # False on a TPU: the model moves after loading, and the compiler joins operators
    commits: tuple[tuple[str, str], ...] = ()  # of the Hub repositories, as the run first found them


@dataclass(frozen=True)
class TrainingOptions:
    """training"""

    batch_size: int = flag(None, "examples a step, over all devices", type=COUNT)
    lr: float = flag(None, "peak learning rate; by default from how far an update moves the model", type=POSITIVE)
    lr_schedule: str = flag("linear", "after the warm-up", choices=["cosine", "linear", "constant"])
    warmup: float = flag(0.0, "share of the steps spent warming up", type=SHARE)
    max_grad_norm: float = flag(1.0, "gradients are clipped to this norm", type=POSITIVE)
    weight_decay: float = flag(0.0, "of AdamW, on matrices", type=NON_NEGATIVE)
    adam_beta1: float = flag(0.9, "decay of Adam's mean of the gradients", type=SHARE)
    adam_beta2: float = flag(0.999, "decay of Adam's mean of their squares", type=SHARE)
    epochs: float | None = flag(None, "passes over the data", type=POSITIVE, unless="max_steps")
    max_steps: int | None = flag(None, "number of steps, instead of --epochs", type=COUNT)
    seed: int = flag(42, "for the new LoRA, data order and sampling", type=bounded(int, 0, 2**32 - 1))
    micro_batch_tokens: int | None = flag(None, "tokens a pass; by default from free memory", type=COUNT, free=True)
    gradient_checkpointing: str = flag("auto", "auto: as memory needs", choices=["auto", "on", "off"], free=True)
    eval_steps: int | None = flag(None, "steps between evaluations; by default up to 4 a run", type=COUNT, free=True)
    eval_only: bool = flag(False, "score --adapter, or else --base, on all of the data; train nothing", free=True)
    prompt: str | None = flag(None, "with --eval-only: only answer this text", metavar="TEXT", free=True)
    chat: bool = flag(False, "talk with --adapter, or else --base; train nothing", free=True)


@dataclass(frozen=True)
class OutputOptions:
    """output"""

    output: str | None = flag(None, "folder; by default outputs/RECIPE-HASH", free=True, unless="dry_run")
    config: str | None = flag(None, "YAML file of flags, such as a run's run.yaml", metavar="FILE", free=True)
    save_steps: int = flag(200, "steps between checkpoints; there is also one every 10 minutes", type=COUNT, free=True)
    keep_checkpoints: int = flag(2, "how many of the newest checkpoints stay", type=COUNT, free=True)
    allow_other_data: bool = flag(False, "resume --output although its data has changed", free=True, needs="output")
    allow_other_script: bool = flag(False, "resume --output although the script was edited", free=True, needs="output")
    show_samples: int = flag(
        3,
        "prompts answered in samples.md and in RL's log; 0 also leaves the responses out of evaluation.jsonl",
        type=bounded(int, 0),
        free=True,
    )
    merge: bool = flag(False, "also write merged/: the base with the adapter in it", free=True, unless="eval_only")
    hub_repo: str | None = flag(None, "upload the result to this Hub repository", free=True, unless="eval_only")
    hub_public: bool = flag(False, "make that repository public", free=True)
    report_to: str = flag("none", "where metrics also go", choices=["none", "wandb", "tensorboard"], free=True)
    run_name: str | None = flag(None, "the run's name in that tracker", free=True, needs="report_to")


@dataclass(frozen=True)
class Options:
    """The shared groups of flags, and a recipe's own groups. `options[Group]` gives the group of that class."""

    recipe: str  # the recipe's name, such as "dpo"
    groups: tuple[Any, ...]  # an instance of each dataclass of flags
    given: frozenset[str]  # the fields that the user has set
    command: str  # the command line, as a shell would take it
    without: tuple[str, ...] = ()  # shared flags that the recipe lacks
    script: str | None = None  # a hash, if the script is not as it was released
    loaded: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)  # a cache of data and user code

    def __getitem__(self, kind: type[T]) -> T:
        return next(group for group in self.groups if isinstance(group, kind))

    @property
    def data(self) -> DataOptions:
        return self[DataOptions]

    @property
    def model(self) -> ModelOptions:
        return self[ModelOptions]

    @property
    def training(self) -> TrainingOptions:
        return self[TrainingOptions]

    @property
    def output(self) -> OutputOptions:
        return self[OutputOptions]

    def values(self) -> dict[str, Any]:
        """Returns the fields of all groups in one dict, by name."""
        return {name: value for group in self.groups for name, value in vars(group).items()}

    def replace(self, **values: Any) -> "Options":
        """Returns the options with these values, each set in the group that has a field of that name."""
        groups = []
        for group in self.groups:
            own = {name: value for name, value in values.items() if name in vars(group)}
            groups.append(dataclasses.replace(group, **own))
        return dataclasses.replace(self, groups=tuple(groups))

    def fill(self, **defaults: Any) -> "Options":
        """Returns the options with these values for the fields that are still None."""
        values = self.values()
        return self.replace(**{name: value for name, value in defaults.items() if values[name] is None})
