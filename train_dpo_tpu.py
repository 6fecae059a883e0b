"""DPO on a TPU, through TorchTPU or torch_xla, whichever is installed. Every tensor keeps one shape, so that the
graphs compile once.

python train_dpo_tpu.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data pairs.jsonl --output out
"""

import dataclasses
import functools
import importlib.util
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

try:
    import torch_xla
except Exception as error:  # torch_xla installs beside the wrong version of torch, but then fails to import
    torch_xla = None
    XLA_FAILURE = error if importlib.util.find_spec("torch_xla") else None
    os.environ["USE_TORCH_XLA"] = "0"  # or the imports below would run into the same failure

import common
import train_dpo
from common import Example, Hardware, Job, MemoryPlan, Options, Outcome, Recipe, Role, UserError, flag, say

LENGTHS = common.Lengths(tokens=512, prompt_share=0.5)
ROW_TOKENS = 1024  # the longest pair at the default lengths; attention over a longer row costs more than packing saves
ROW_MULTIPLE = 128  # a TPU pads a tensor's last axis to a multiple of this
UNSEEN = -1  # as the distance from a query to a key
FILLER = -1  # as the answer that a target belongs to


@dataclass(frozen=True)
class TpuOptions:
    """TPU"""

    allow_cpu: bool = flag(False, "without a TPU, run the same fixed shapes on the CPU", free=True)


DEFAULTS = {
    "base": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "dtype": "bfloat16",
    "quantize": "none",
    "batch_size": 8,
    "lora_targets": "q_proj,k_proj,v_proj,o_proj",
    "epochs": 1.0,
    "eval_fraction": 0.0,
    "gradient_checkpointing": "off",
    "cuda_kernels": False,
    "stays_on_device": False,  # FixedScorer moves the model after it is loaded
    "sample": train_dpo.DEFAULTS["sample"],
}
WITHOUT = ("quantize", "gradient_checkpointing", "cuda_kernels", "shard", "full_finetune")
RECIPE = Recipe("dpo-tpu", __doc__, (train_dpo.DpoOptions, TpuOptions), DEFAULTS, without=WITHOUT, helps=LENGTHS.helps)


def find_hardware(allow_cpu: bool) -> Hardware:
    """Finds the TPU, and the call that ends a graph on it. Graphs repeat only if they end at the same places."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == "tpu" and torch.accelerator.is_available():
        name = getattr(torch, accelerator.type).get_device_properties().name
        name += f" (TorchTPU, 1 of {torch.accelerator.device_count()} chips)"
        return Hardware(torch.device("tpu"), name, chips=1, end_graph=torch.accelerator.synchronize)
    if torch_xla is None and XLA_FAILURE:
        raise UserError(
            f"torch_xla is installed but fails to import beside torch {torch.__version__}: "
            f"{common.first_line(XLA_FAILURE)}. Install the torch of the same version, or reset the runtime."
        )
    kind = torch_xla.runtime.device_type() if torch_xla else None
    if kind != "TPU" and not allow_cpu:
        raise UserError(
            "no TPU found. In Colab, choose Runtime > Change runtime type > v5e-1 TPU and run the cell again. "
            "To try the script without one, pass --allow-cpu."
        )
    if torch_xla is None:
        return Hardware(torch.device("cpu"), "CPU (no TPU back end)")
    chips = torch_xla.runtime.global_runtime_device_count()
    if chips > 1:
        torch_xla.runtime.use_spmd()
    devices = f"{chips} devices" if chips > 1 else "1 device"
    return Hardware(torch_xla.device(), f"{kind} (torch_xla, {devices})", chips=chips, end_graph=torch_xla.sync)


def prepare(options: Options) -> Job:
    if options.model.dtype == "float16":
        raise UserError("--dtype float16 would need loss scaling, which a TPU lacks. Use bfloat16.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("start this script with plain python: under torch_xla, one process drives all chips.")
    if options.data.dry_run or options.data.export_data:  # these only read the data, and need no TPU
        hardware = Hardware(torch.device("cpu"), name="a TPU")  # the name is printed in the plan: "steps ... on a TPU"
    else:
        hardware = find_hardware(options[TpuOptions].allow_cpu)
    return train_dpo.prepare(options, hardware, LENGTHS)


def put_rows(array: np.ndarray, hardware: Hardware) -> Tensor:
    """Moves a host array to the device. With several chips, each chip gets one row."""
    tensor = torch.from_numpy(array).to(hardware.device)
    if hardware.chips > 1:
        from torch_xla.distributed import spmd

        mesh = spmd.Mesh(np.arange(hardware.chips), (hardware.chips,), ("rows",))
        whole_axes = [None] * (tensor.ndim - 1)
        spmd.mark_sharding(tensor, mesh, ("rows", *whole_axes))
    return tensor


class FixedRows:
    """One packed row for each chip, padded to one length. Padding, or filler, sees only itself and is in no answer.

    A row holds its examples side by side, with a pair's prompt only once. A target is an answer's token.
    """

    def __init__(self, rows: list[list[Example]], length: int, hardware: Hardware) -> None:
        shape = (hardware.chips, length)
        ids = np.zeros(shape, np.int64)
        positions = np.zeros(shape, np.int64)
        predictors = np.zeros(shape, np.int64)  # the place of the token that predicts each target
        targets = np.zeros(shape, np.int64)
        answer_of = np.full(shape, FILLER, np.int32)  # which answer of the micro-batch each target belongs to
        distance = np.full((*shape, length), UNSEEN, np.int32)  # [chips, queries, keys]
        distance[:, range(length), range(length)] = 0

        answers_before = 0
        for chip, examples in enumerate(rows):
            row = common.Row(examples, torch.device("cpu"))
            tokens = row.ids.shape[1]
            ids[chip, :tokens] = row.ids[0].numpy()
            positions[chip, :tokens] = row.positions[0].numpy()
            # A segment is one prompt with one answer, given as its tokens' places in the row. All its tokens are keys.
            # The queries are the segment's last tokens, which follow the prefix shared with the previous segment.
            for query_count, segment in zip(row.query_lengths, row.keys.split(row.key_lengths), strict=True):
                keys = segment.numpy()
                queries = keys[-query_count:, None]
                distance[chip, queries, keys] = positions[chip, queries] - positions[chip, keys]

            answers = [answer for _, answer in common.sequences_of(examples)]
            lengths = [len(answer) for answer in answers]
            scored = len(row.predictors)
            predictors[chip, :scored] = row.predictors.numpy()
            targets[chip, :scored] = np.concatenate(answers)
            answer_of[chip, :scored] = answers_before + np.repeat(range(len(answers)), lengths)
            answers_before += len(answers)

        self.ids = put_rows(ids, hardware)
        self.positions = put_rows(positions, hardware)
        self.predictors = put_rows(predictors, hardware)
        self.targets = put_rows(targets, hardware)
        self.answer_of = put_rows(answer_of, hardware)
        self.distance = put_rows(distance[:, None], hardware)  # with an axis for the heads
        self.masks: dict[int | None, Tensor] = {}  # by window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: common.AttentionSpec) -> Tensor:
        """The model calls this for each layer's attention. `spec` has the layer's scale and sliding window."""
        window = spec.window
        if window not in self.masks:
            self.masks[window] = common.causal_mask(self.distance, window, query.dtype)
        return common.attention(query, key, value, self.masks[window], spec).transpose(1, 2)


def check_fixed_shapes(network: common.Network, longest_example: int) -> None:
    """Refuses a model that can't run in fixed shapes, on examples of up to `longest_example` tokens.

    Experts and linear attention have shapes that depend on the data. Some RoPEs change their frequencies past
    `rope_switch` tokens. The model must also be on the "packed" path, which puts several sequences in one row.
    """
    kinds = {type(module).__name__ for module in network.model.modules()}
    has_dynamic_layers = any("Experts" in kind or "Delta" in kind for kind in kinds)
    if network.path != "packed" or has_dynamic_layers or longest_example > network.rope_switch:
        raise UserError(f"--base: {network.config.model_type} can't run in fixed shapes. Use train_dpo.py on a GPU.")


def fixed_row_length(job: Job, sizes: list[int]) -> int:
    """Returns the length of every row, in tokens. `sizes` has each example's tokens.

    By default, a row holds a chip's part of an average batch, up to ROW_TOKENS. The longest example always fits.
    """
    training = job.options.training
    longest = max(sizes)
    if job.data_kind == common.DataKind.LABELLED:
        # KTO also scores answers after other items' prompts, so the longest prompt may meet the longest answer.
        items = job.items + job.held_out
        longest = int(items.fact("prompt_tokens").max() + items.fact("answer_tokens").max())
    chip_tokens = training.batch_size * np.mean(sizes) / job.hardware.chips
    wanted = training.micro_batch_tokens or min(ROW_TOKENS, chip_tokens)
    return ROW_MULTIPLE * math.ceil(max(longest, wanted) / ROW_MULTIPLE)


class FixedScorer:
    """Computes log-probabilities for train_dpo.py in fixed shapes. A `Role` is the model with some adapters active.

    `log_probs` and `token_log_probs` ignore their `examples`, and score the micro-batch that `micro_batches` last
    yielded.
    """

    def __init__(self, job: Job, policy: Role, _: Role) -> None:
        """Fixes the shapes and moves the model to the device. On the host, the model has compiled nothing.

        The unused argument is the reference, which train_dpo.py gives to every scorer.
        """
        network = policy.network
        items = job.items + job.held_out
        sizes = [network.tokens([item.example]) for item in items]
        check_fixed_shapes(network, max(sizes))

        self.hardware = job.hardware
        self.batch_size = job.options.training.batch_size
        self.row_length = fixed_row_length(job, sizes)
        training = dataclasses.replace(job.options.training, micro_batch_tokens=self.row_length)
        self.memory = MemoryPlan([policy], job.longest(network), training)
        most_examples = self.batch_size * self.hardware.chips  # in a micro-batch
        # Results are padded to these counts of answers and of pairs. `item.ranks` has one preference rank an answer.
        self.answer_slots = most_examples * max(len(item.ranks) for item in items)
        self.pair_slots = most_examples * max(len(common.comparisons(item.ranks)) for item in items)
        self.rows: list[list[Example]] = []  # of the micro-batch under way, one for each chip
        network.model.to(self.hardware.device)
        say(f"fixed shapes: {self.hardware.chips} x {self.row_length} tokens a pass")

    def micro_batches(self, role: Role, examples: Sequence[Example]) -> Iterator[list[int]]:
        """Yields the examples' indices for each micro-batch, and sets `self.rows` to its examples, one row a chip."""
        indices_by_row: list[list[int]] = []
        for group in self.memory.group(role.network, examples):
            indices_by_row += common.chunked(group, self.batch_size)  # a row has slots for only `batch_size` examples
        for micro_batch in common.chunked(indices_by_row, self.hardware.chips):
            self.rows = []
            for indices in micro_batch:
                self.rows.append([examples[index] for index in indices])
            yield list(itertools.chain(*micro_batch))
            if self.hardware.end_graph:
                self.hardware.end_graph()

    def row_log_probs(self, role: Role, rows: FixedRows) -> Tensor:
        """Returns the log-probabilities of each row's answer tokens, followed by filler, [chips, tokens, 1]."""
        network = role.activate()
        hidden = network.run(rows.ids, rows.positions, row=rows)  # [chips, tokens, width]
        hidden = hidden.gather(1, rows.predictors[..., None].expand_as(hidden))
        return network.logits(hidden).float().log_softmax(-1).gather(2, rows.targets[..., None])

    def token_log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        """Returns the log-probability of each answer token, on the host."""
        rows = FixedRows(self.rows, self.row_length, self.hardware)
        log_probs = self.row_log_probs(role, rows)
        if self.hardware.end_graph:
            self.hardware.end_graph()
        is_answer = rows.answer_of.cpu() != FILLER
        return log_probs.cpu()[..., 0][is_answer]

    def log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        """Returns each answer's summed log-probability, padded with zeros, [answer_slots]."""
        rows = FixedRows(self.rows, self.row_length, self.hardware)
        log_probs = self.row_log_probs(role, rows)
        slots = torch.arange(self.answer_slots, dtype=torch.int32).to(log_probs.device)
        belongs = rows.answer_of[..., None] == slots  # [chips, tokens, slots]
        # A sum, since a TPU's matrix product would round to bf16.
        return (log_probs * belongs).sum((0, 1))

    def put(self, rows: Tensor) -> Tensor:
        """Pads the table that `common.pair_table` builds to a fixed size, and moves the table to the device.

        The table has a row for each pair of answers. A row includes the pair's weight, so rows of zeros add no loss.
        """
        return F.pad(rows, (0, 0, 0, self.pair_slots - len(rows))).to(self.hardware.device)

    def device_metrics(self) -> dict[str, float]:
        """Returns further metrics for a step's log: how many graphs XLA has compiled."""
        if self.hardware.device.type != "xla":
            return {}
        from torch_xla.debug.metrics import metric_data

        compile_times = metric_data("CompileTime")  # the first entry is the number of compilations
        return {"compiles": compile_times[0] if compile_times else 0}


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    return common.execute(RECIPE, argv, prepare, functools.partial(train_dpo.train, make_scorer=FixedScorer))


if __name__ == "__main__":
    main()
