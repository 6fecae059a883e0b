"""Everything that is settled before weights load: the options, the data, and the run that they belong to.

An item is one tokenized example. `items.fact(name)` gives one number for every item, such as its prompt's length,
without loading the items. The start is the model before training: the base with any --sft-adapter or --adapter.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from src.data.chat import Chat
from src.data.dataset import Dataset
from src.data.items import Item, Items
from src.data.layouts import DataKind
from src.data.records import is_hub_name
from src.data.template import set_template
from src.data.transcript import needs_transcript, with_transcript
from src.devices import Hardware, default_dtype, from_main, process_count
from src.errors import UserError, say
from src.model.checks import probe_tokens
from src.model.loading import default_quantize
from src.model.memory import MemoryPlan
from src.model.network import Network
from src.model.policy import SideAdapter, Start, load_policy
from src.model.roles import Role
from src.model.sources import Source, tokenizer_source
from src.options import DataOptions, Options, TrainingOptions
from src.output.merge import check_mergeable
from src.sequences import Example, T, Tokens, chunked, shuffled_epochs
from src.training.checkpoints import SHARDS, RunFolder, Settings
from src.training.identity import SCRIPT, settings_of
from src.training.optimizer import Optimizer
from src.training.step_size import StepLimit, StepSize

WEIGHTS_OF = "the weights of"  # begins a model's key in `Job.inputs`
USUAL_RATE = 1.2  # is divided by the LoRA's gain and by sqrt(width), giving 1.6e-3 for alpha 32 and width 576
TRIAL_TEXTS = 4  # on which half precision is compared with float32
TRIAL_TEXT_TOKENS = 33
EVALUATION_COST = 1 / 3  # of training on as many examples
EVALUATION_SHARE = 0.1  # of the run
OVERFITTING_SHARE = 0.35  # replaces EVALUATION_SHARE in a run of many epochs, whose best model comes early
USUAL_EVALUATIONS = 4  # in a run. A run with more epochs than this aims for one evaluation an epoch


@dataclass(frozen=True)
class Job:
    options: Options
    start: Start
    hardware: Hardware
    chat: Chat
    data_kind: DataKind
    items: Items  # to train on
    held_out: Items
    columns: Sequence[str]  # of the data's records
    steps: int
    inputs: Mapping[str, Any]  # hashes of what the flags point to
    folder: RunFolder | None = None
    files: tuple[object, ...] = ()  # objects that a recipe has attached with `holding`, such as its RewardFiles

    def __getitem__(self, kind: type[T]) -> T:
        """Returns the attached object of this class, as in `job[RewardFiles]`."""
        return next(attached for attached in self.files if isinstance(attached, kind))

    def holding(self, files: object) -> "Job":
        """Returns the job with the object `files` attached, to be looked up as `job[type(files)]`."""
        return dataclasses.replace(self, files=(*self.files, files))

    def batches(self, items: Sequence[T]) -> Iterator[list[T]]:
        """Yields the run's shuffled batches of `items`, which may be indices. An epoch's last batch may be short."""
        epochs = shuffled_epochs(len(items), self.options.training.seed)
        batches = (batch for order in epochs for batch in chunked(order, self.options.training.batch_size))
        return ([items[index] for index in batch] for batch in itertools.islice(batches, self.steps))

    def full_batches(self, size: int) -> Iterator[list[Item]]:
        """Yields the run's shuffled batches, all of one size: a batch goes on into the next epoch."""
        order = itertools.chain.from_iterable(shuffled_epochs(len(self.items), self.options.training.seed))
        return ([self.items[index] for index in batch] for batch in itertools.islice(chunked(order, size), self.steps))

    @property
    def is_alone(self) -> bool:
        """Whether a model is only evaluated, and has no start to be compared with: --eval-only without --adapter."""
        return self.options.training.eval_only and not self.start.trained

    @property
    def settings(self) -> Settings:
        return settings_of(self.options, self.inputs)

    def fill(self, **defaults: Any) -> "Job":
        """Returns the job with these values for the options that are still None."""
        return dataclasses.replace(self, options=self.options.fill(**defaults))

    def using(self, sources: Iterable[Source | None], inputs: Mapping[str, Any]) -> "Job":
        """Returns the job with further `inputs`, which a resume must find unchanged.

        Each of the `sources` that comes from the Hub is also pinned to its commit.
        """
        commits = dict(self.options.model.commits)
        commits |= {source.name: source.commit for source in sources if source and source.commit}
        options = self.options.replace(commits=tuple(commits.items()))
        return dataclasses.replace(self, options=options, inputs={**self.inputs, **inputs})

    def load_policy(self, others: Sequence[SideAdapter] = ()) -> tuple[Role, Role]:
        """Loads the policy and the reference. `others` are further LoRAs for the same base, such as a reward's."""
        text = probe_tokens(self.chat.tokenizer)  # a fixed text, on which the fast forward pass is checked
        return load_policy(self.start, self.options, self.hardware.device, text, others, self.precision_trial())

    def precision_trial(self) -> list[Tokens]:
        """Returns a few short texts to test half precision on. The list is empty if the run can't switch to float32.

        If half precision gives a much higher loss, loading raises NeedsFloat32, and the run starts over in float32.
        """
        model = self.options.model
        is_resumed = bool(self.folder and self.folder.checkpoints())
        dtype_is_fixed = "dtype" in self.options.given or is_resumed
        is_quantized = model.quantize == "nf4" or self.start.base.config.quantization_config
        device_compiles = self.hardware.end_graph is not None  # only a TPU has an `end_graph`
        if model.dtype == "float32" or dtype_is_fixed or is_quantized or model.shard or device_compiles:
            return []
        examples = (item.example for item in self.items[:TRIAL_TEXTS])
        texts = (np.concatenate([prompt, *answers[:1]]) for prompt, answers in examples)
        return [text[-TRIAL_TEXT_TOKENS:] for text in texts if len(text) > 1]

    def optimizer(
        self, trained: Mapping[str, nn.Module], memory: MemoryPlan, limit: StepLimit, updates_a_step: int = 1
    ) -> Optimizer:
        """Builds the optimizer of the `trained` modules. Without --lr, the learning rate is measured within `limit`."""
        training = self.options.training
        width = self.start.base.config.hidden_size
        # The gain is how far a step moves a layer's output for each unit of the rate: a LoRA's scale times its rank.
        usual_rate = USUAL_RATE / self.start.gain(self.options.model) / math.sqrt(width)
        step_size = StepSize(training.lr, usual_rate, limit, self.steps * updates_a_step)
        return Optimizer(trained, training, self.hardware, memory, step_size)

    def longest(self, network: Network) -> Example:
        """Returns the example that takes the most tokens in this network's pass, counting any padding."""
        items = self.items + self.held_out
        packed = items.fact("prompt_tokens") + items.fact("answer_tokens")
        padded = items.fact("answers") * (items.fact("prompt_tokens") + items.fact("longest_answer"))
        candidates = (items[int(sizes.argmax())].example for sizes in (packed, padded))
        return max(candidates, key=lambda example: network.tokens([example]))


def load_chat(source: Source, base: Source, options: DataOptions) -> Chat:
    """Loads the tokenizer of `source`, checks it against the base, and applies the template's flags."""
    tokenizer = source.tokenizer()
    if tokenizer.eos_token is None:
        raise UserError(f"{source}: its tokenizer has no EOS token, so an answer could never end.")
    if max(tokenizer.eos_token_id, tokenizer.bos_token_id or 0) >= base.config.vocab_size:
        raise UserError(f"{source}: its tokenizer has tokens that --base lacks. Merge it and pass that as --base.")
    set_template(tokenizer, options)
    return Chat(tokenizer, raw=options.raw, date=options.date)


def chat_source(start: Start) -> Source:
    """Returns where the tokenizer and its template come from: the starting adapter or the base."""
    return tokenizer_source(start.base, start.adapter.source if start.adapter else None)


def read_data(options: DataOptions, source: Source, base: Source, data_kind: DataKind) -> Dataset:
    """Reads and tokenizes --data, or else the script's sample, and checks that the base has all the token ids."""
    chat = load_chat(source, base, options)
    needs_only_eval_data = options.evaluates_all and options.eval_data  # --eval-only, which scores all of --eval-data
    if not options.data and not needs_only_eval_data:
        sample = options.sample
        if not sample or not sample.exists():
            raise UserError("--data is needed: files, a folder or a Hub data set.")
        options = dataclasses.replace(options, data=(str(sample),))
        say(f"No --data given: using the small, model-written sample examples/{sample.name}.")
    if options.data_config and not any(map(is_hub_name, options.data + options.eval_data)):
        say("--data-config has no effect on files.")
    if not chat.templated and options.adds_template is None:
        is_needed = from_main(functools.partial(needs_transcript, options, chat, data_kind))  # one process reads
        options = dataclasses.replace(options, adds_template=is_needed)
    if not chat.templated and options.adds_template:
        chat = with_transcript(chat)
    dataset = Dataset(options, chat, data_kind, getattr(base.config, "pad_token_id", None))
    largest_id = dataset.everything.fact("largest_id").max()
    size = base.config.vocab_size
    if largest_id >= size:
        raise UserError(f"--base has {size} embeddings, but the tokenizer turns the data into id {largest_id}.")
    return dataset


def with_precision(options: Options, base: Source, hardware: Hardware) -> Options:
    """Fills in --dtype and --quantize for this hardware, where they are not set."""
    options = options.fill(dtype=default_dtype(hardware.device))
    if options.model.quantize:
        return options
    return options.fill(quantize=default_quantize(base, options.model, hardware.device))


def read_data_once(options: Options, start: Start, data_kind: DataKind) -> Dataset:
    """Reads the data, or reuses what this command has read already.

    The search for a run to resume prepares one job for each candidate run, with that run's saved --eval-fraction. The
    cache's key leaves out --eval-fraction, since the data is split only after reading.
    """
    data = dataclasses.replace(options.data, eval_fraction=0.0)
    if start.adapter or options.training.eval_only:  # a trained model gets prompts as its own tokenizer renders them
        data = dataclasses.replace(data, adds_template=False)
    key = (data, chat_source(start), start.base, data_kind)
    if key not in options.loaded:
        options.loaded[key] = read_data(*key)
    return options.loaded[key]


def step_count(training: TrainingOptions, batches_an_epoch: float, least_steps: int) -> int:
    """Returns the run's steps: from --max-steps, from --epochs, or else one epoch and at least `least_steps`."""
    if training.max_steps:
        return training.max_steps
    if training.epochs:
        return math.ceil(training.epochs * batches_an_epoch)
    return max(math.ceil(batches_an_epoch), least_steps)


def evaluation_count(trained: int, held_out: int, epochs: int) -> int:
    """Returns how many evaluations a run gets: the wanted number if affordable, and at least one.

    `trained` counts the examples of all training steps together. `held_out` counts the examples of one evaluation.
    """
    if epochs > USUAL_EVALUATIONS:
        wanted, share = epochs, OVERFITTING_SHARE
    else:
        wanted, share = USUAL_EVALUATIONS, EVALUATION_SHARE
    affordable = int(share * trained / (EVALUATION_COST * held_out))
    return min(max(affordable, 1), wanted)


def read_job(
    options: Options, start: Start, data_kind: DataKind, hardware: Hardware, *, samples: int = 1, least_steps: int = 1
) -> Job:
    """Reads the data, and settles the precision, the batch size and the steps.

    `samples` is the number of responses to each prompt in RL, so a step takes --batch-size / `samples` items. Without
    --epochs or --max-steps, a run is one epoch and at least `least_steps`.
    """
    options = with_precision(options, start.base, hardware)
    if "batch_size" not in options.given:  # every process needs something to work on
        options = options.replace(batch_size=max(options.training.batch_size, samples * process_count()))
    model = options.model
    training = options.training
    if options.output.merge:
        check_mergeable(start)
    if training.batch_size // samples < process_count():
        raise UserError(
            f"--batch-size {training.batch_size} is for all {process_count()} processes together. Raise it."
        )
    if model.shard and (process_count() == 1 or model.quantize == "nf4" or model.dtype == "float16"):
        raise UserError("--shard needs several processes from torchrun, --quantize none, and bfloat16 or float32.")

    dataset = read_data_once(options, start, data_kind)
    options = options.replace(date=dataset.chat.date, adds_template=dataset.options.adds_template)
    options = options.fill(eval_fraction=dataset.default_eval_fraction())
    items, held_out = dataset.split(options.data.eval_fraction)
    if training.eval_only and not held_out:
        raise UserError("--eval-only needs held-out data: pass --eval-data, or an --eval-fraction above 0.")

    per_step = training.batch_size // samples
    # In RL a batch goes on into the next epoch, so an epoch need not be a whole number of batches.
    batches = len(items) / per_step if data_kind.is_prompts else math.ceil(len(items) / per_step)
    steps = step_count(training, batches, least_steps)
    # A run of many epochs gets more evaluations, since it may overfit. RL is evaluated like a run of one epoch.
    epochs = 1 if data_kind.is_prompts else round(steps / batches)
    evaluated = max(len(held_out), per_step)  # an evaluation is counted as at least one batch
    evaluations = evaluation_count(steps * per_step, evaluated, epochs)
    options = options.fill(eval_steps=math.ceil(steps / evaluations))

    inputs: dict[str, Any] = dict(dataset.hashes(options.data.eval_fraction))
    inputs[f"{WEIGHTS_OF} --base"] = start.base.fingerprint()
    inputs["the starting adapter"] = start.adapter.fingerprint() if start.adapter else None
    inputs[SCRIPT] = options.script  # the hash of an edited script, or None
    if model.shard:
        inputs[SHARDS] = process_count()
    job = Job(
        options=options,
        start=start,
        hardware=hardware,
        chat=dataset.chat,
        data_kind=data_kind,
        items=items,
        held_out=held_out,
        columns=dataset.columns,
        steps=steps,
        inputs=inputs,
    )
    return job.using([start.base, start.adapter.source if start.adapter else None], inputs={})
