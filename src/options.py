"""The flags that all scripts share, in typed and frozen groups."""

import argparse
import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from src.errors import UserError, say
from src.flags import COUNT, POSITIVE, SHARE, SWITCH, add_flags, bounded, flag, ignored_flags
from src.sequences import T

NEW_LORA = "adapter full_finetune"  # which leave no new LoRA to describe


@dataclass(frozen=True)
class DataOptions:
    """data"""

    data: tuple[str, ...] = flag((), "files, globs, folders or a Hub data set; by default a small sample", free=True)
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
    system_prompt: str | None = flag(None, "system message for records that have none", free=True)
    chat_template: str | None = flag(None, "Jinja file that replaces the template", metavar="FILE", free=True)
    template_options: str | None = flag(None, 'for the chat template, as {"enable_thinking": false}', metavar="JSON")
    raw: bool = flag(False, "use the text as it is, without a chat template")
    max_length: int = flag(None, "tokens of a prompt and one answer; at most the model's context", type=COUNT)
    max_prompt_length: int = flag(None, "tokens that a long prompt is cut to", type=COUNT)
    dry_run: bool = flag(False, "show what would be trained on and what it takes, and stop", free=True)
    export_data: str | None = flag(None, "write the cleaned records as JSONL, and stop", metavar="FILE", free=True)
    sample: Path | None = None  # the script's data where --data is not given
    date: str | None = None  # that a template prints: the day on which the run began
    exact_prompts: bool = False  # in a run that began by 0.3.0, only equal prompts are held out together


@dataclass(frozen=True)
class ModelOptions:
    """model"""

    base: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder of the base model")
    sft_adapter: str | None = flag(None, "LoRA that stays frozen under the new one and is part of the output")
    adapter: str | None = flag(None, "LoRA that is trained further: a result or a checkpoint")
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
    stays_on_device: bool = True  # a TPU's model moves there after loading, and its compiler joins operators itself
    commits: tuple[tuple[str, str], ...] = ()  # of the Hub repositories, as the run first found them


@dataclass(frozen=True)
class TrainingOptions:
    """training"""

    batch_size: int = flag(None, "examples a step, over all devices", type=COUNT)
    lr: float = flag(None, "peak learning rate; by default from how far an update moves the model", type=POSITIVE)
    lr_schedule: str = flag("linear", "after the warm-up", choices=["cosine", "linear", "constant"])
    warmup: float = flag(0.0, "share of the steps spent warming up", type=SHARE)
    max_grad_norm: float = flag(1.0, "gradients are clipped to this norm", type=POSITIVE)
    epochs: float | None = flag(None, "passes over the data", type=POSITIVE, unless="max_steps")
    max_steps: int | None = flag(None, "number of steps, instead of --epochs", type=COUNT)
    seed: int = flag(42, "for the new LoRA, data order and sampling", type=bounded(int, 0, 2**32 - 1))
    micro_batch_tokens: int | None = flag(None, "tokens a pass; by default from free memory", type=COUNT, free=True)
    gradient_checkpointing: str = flag("auto", "auto: as memory needs", choices=["auto", "on", "off"], free=True)
    eval_steps: int | None = flag(None, "steps between evaluations; by default up to 4 a run", type=COUNT, free=True)
    eval_only: bool = flag(False, "report on --adapter against the base or --sft-adapter; train nothing", free=True)
    prompt: str | None = flag(None, "with --eval-only: only answer this text", metavar="TEXT", free=True)


@dataclass(frozen=True)
class OutputOptions:
    """output"""

    output: str | None = flag(None, "folder; by default outputs/RECIPE-HASH", free=True, unless="eval_only dry_run")
    save_steps: int = flag(200, "steps between checkpoints; there is also one every 10 minutes", type=COUNT, free=True)
    keep_checkpoints: int = flag(2, "how many of the newest checkpoints stay", type=COUNT, free=True)
    allow_other_data: bool = flag(False, "resume --output although its data has changed", free=True, needs="output")
    show_samples: int = flag(3, "prompts answered in samples.md and in RL's log", type=bounded(int, 0), free=True)
    merge: bool = flag(False, "also write merged/: the base with the adapter in it", free=True, unless="eval_only")
    hub_repo: str | None = flag(None, "upload the result to this Hub repository", free=True, unless="eval_only")
    hub_public: bool = flag(False, "make that repository public", free=True)
    report_to: str = flag("none", "where metrics also go", choices=["none", "wandb", "tensorboard"], free=True)
    run_name: str | None = flag(None, "the run's name in that tracker", free=True, needs="report_to")


@dataclass(frozen=True)
class Options:
    """The shared groups and a recipe's own. `options[Group]` gives one of the latter."""

    recipe: str
    groups: tuple[Any, ...]
    given: frozenset[str]
    command: str
    datasets: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)  # that this command has read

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
        return {name: value for group in self.groups for name, value in vars(group).items()}

    def replace(self, **values: Any) -> "Options":
        groups = []
        for group in self.groups:
            own = {name: value for name, value in values.items() if name in vars(group)}
            groups.append(dataclasses.replace(group, **own))
        return dataclasses.replace(self, groups=tuple(groups))

    def fill(self, **defaults: Any) -> "Options":
        """Returns the options with these values for the fields that are still None."""
        values = self.values()
        return self.replace(**{name: value for name, value in defaults.items() if values[name] is None})


@dataclass(frozen=True)
class Recipe:
    """A script's command line."""

    name: str
    description: str | None
    groups: tuple[type, ...]
    defaults: Mapping[str, Any]
    without: tuple[str, ...] = ()  # shared flags that mean nothing to it

    def all_groups(self) -> tuple[type, ...]:
        return (DataOptions, ModelOptions, TrainingOptions, OutputOptions, *self.groups)

    def parser(self) -> argparse.ArgumentParser:
        layout = argparse.RawDescriptionHelpFormatter
        parser = argparse.ArgumentParser(description=self.description, formatter_class=layout, allow_abbrev=False)
        for group in self.all_groups():
            add_flags(parser, group, self.defaults, self.without)
        return parser

    def parse(self, argv: Sequence[str]) -> Options:
        parser = self.parser()
        given = vars(parser.parse_args(argv))
        given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
        groups = tuple(group() for group in self.all_groups())
        command = shlex.join(["python", parser.prog, *argv])
        options = Options(self.name, groups, frozenset(given), command).replace(**{**self.defaults, **given})
        check_combinations(options)
        for sentence in ignored_flags(groups, options.values(), argv):
            say(sentence)
        return options


def check_combinations(options: Options) -> None:
    data, model, training, output = options.data, options.model, options.training, options.output
    if model.adapter and model.sft_adapter and not training.eval_only:
        raise UserError("--adapter and --sft-adapter exclude each other: an adapter from this kit includes its SFT one")
    if data.raw and (data.chat_template or data.template_options):
        raise UserError("--raw excludes --chat-template and --template-options")
    if output.hub_public and not output.hub_repo:
        raise UserError("--hub-public needs --hub-repo")
    if model.full_finetune and (model.adapter or model.sft_adapter or output.merge or model.quantize == "nf4"):
        raise UserError("--full-finetune goes with none of --adapter, --sft-adapter, --merge and --quantize nf4.")
    if training.eval_only and not model.adapter:
        raise UserError("--eval-only needs --adapter.")
    if training.prompt is not None and not training.eval_only:
        raise UserError("--prompt needs --eval-only. To train, give --data.")
