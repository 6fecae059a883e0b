"""DPO on a TPU, through TorchTPU or torch_xla, whichever is installed. Every tensor keeps one shape, so that the
graphs compile once.

python train_dpo_tpu.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data pairs.jsonl --output out
"""

import dataclasses
import functools
import importlib.util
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
except Exception as error:  # beside another torch it installs well and fails here
    torch_xla, XLA_FAILURE = None, error if importlib.util.find_spec("torch_xla") else None
    os.environ["USE_TORCH_XLA"] = "0"  # or the imports below would run into the same failure

import common
import train_dpo
from common import Example, Hardware, Job, MemoryPlan, Options, Recipe, Role, UserError, flag, say

ROW_TOKENS = 1024  # the longest pair at the default lengths; attention over a longer row costs more than it saves


@dataclass(frozen=True)
class TpuOptions:
    """TPU"""

    allow_cpu: bool = flag(False, "without a TPU, run the same fixed shapes on the CPU", free=True)


DEFAULTS = {"base": "HuggingFaceTB/SmolLM2-360M-Instruct", "dtype": "bfloat16", "quantize": "none", "batch_size": 8}
DEFAULTS |= {"lora_targets": "q_proj,k_proj,v_proj,o_proj", "epochs": 1.0, "eval_fraction": 0.0}
DEFAULTS |= {"gradient_checkpointing": "off", "cuda_kernels": False, "sample": train_dpo.DEFAULTS["sample"]}
DEFAULTS |= {"stays_on_device": False}
WITHOUT = ("quantize", "gradient_checkpointing", "cuda_kernels", "shard", "full_finetune")
RECIPE = Recipe("dpo-tpu", __doc__, (train_dpo.DpoOptions, TpuOptions), DEFAULTS, WITHOUT)


def find_hardware(allow_cpu: bool) -> Hardware:
    """Ending graphs at the same places every time is what makes them repeat."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == "tpu" and torch.accelerator.is_available():
        name = getattr(torch, accelerator.type).get_device_properties().name
        name += f" (TorchTPU, 1 of {torch.accelerator.device_count()} chips)"
        return Hardware(torch.device("tpu"), name, 1, torch.accelerator.synchronize)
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
    return Hardware(torch_xla.device(), f"{kind} (torch_xla, {devices})", chips, torch_xla.sync)


def prepare(options: Options) -> Job:
    if options.model.dtype == "float16":
        raise UserError("--dtype float16 would need loss scaling, which a TPU lacks. Use bfloat16.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("start this script with plain python: under torch_xla, one process drives all chips.")
    only_reads = options.data.dry_run or options.data.export_data
    hardware = Hardware(torch.device("cpu"), "a TPU") if only_reads else find_hardware(options[TpuOptions].allow_cpu)
    return train_dpo.prepare(options, hardware, (512, 0.5))


def put_rows(array: np.ndarray, hardware: Hardware) -> Tensor:
    """Move a host array to the device. With several chips, each gets one row."""
    tensor = torch.from_numpy(array).to(hardware.device)
    if hardware.chips > 1:
        from torch_xla.distributed import spmd

        mesh = spmd.Mesh(np.arange(hardware.chips), (hardware.chips,), ("rows",))
        spmd.mark_sharding(tensor, mesh, ("rows", *[None] * (tensor.ndim - 1)))
    return tensor


class FixedRows:
    """One packed row for each chip, filled up to one length. Filler sees only itself and belongs to no answer."""

    def __init__(self, rows: list[list[Example]], length: int, hardware: Hardware) -> None:
        shape = (hardware.chips, length)
        ids, positions, predictors, targets = (np.zeros(shape, np.int64) for _ in range(4))
        answer_of = np.full(shape, -1, np.int32)  # which answer of the micro-batch each target belongs to
        distance = np.tile(
            np.eye(length, dtype=np.int32) - 1, (hardware.chips, 1, 1)
        )  # from query to key; -1 is unseen
        answers_before = 0
        for index, examples in enumerate(rows):
            row = common.Row(examples, torch.device("cpu"))
            answers = [answer for example in examples for answer in example.answers]
            tokens, scored = row.ids.shape[1], len(row.predictors)
            ids[index, :tokens], positions[index, :tokens] = row.ids[0].numpy(), row.positions[0].numpy()
            predictors[index, :scored], targets[index, :scored] = row.predictors.numpy(), np.concatenate(answers)
            answer_of[index, :scored] = answers_before + np.repeat(range(len(answers)), list(map(len, answers)))
            answers_before += len(answers)
            for queries, keys in zip(row.query_lengths, row.keys.split(row.key_lengths), strict=True):
                seen, seeing = keys.numpy(), keys.numpy()[-queries:, None]
                distance[index, seeing, seen] = positions[index, seeing] - positions[index, seen]
        arrays: tuple[np.ndarray, ...] = (ids, positions, predictors, targets, answer_of, distance[:, None])
        moved = (put_rows(array, hardware) for array in arrays)
        self.ids, self.positions, self.predictors, self.targets, self.answer_of, self.distance = moved
        self.masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: common.AttentionSpec) -> Tensor:
        if (window := spec.window) not in self.masks:
            self.masks[window] = common.causal_mask(self.distance, window, query.dtype)
        return common.attention(query, key, value, self.masks[window], spec).transpose(1, 2)


class FixedScorer:
    def __init__(self, job: Job, policy: Role, _: Role) -> None:
        """Until here the model was on the host, where loading and the probe compile nothing."""
        self.hardware, network, training = job.hardware, policy.network, job.options.training
        items, self.batch_size = job.items + job.held_out, training.batch_size
        kinds = {type(module).__name__ for module in network.model.modules()}
        sizes = [network.tokens([item.example]) for item in items]
        if (
            network.path != "packed"
            or any("Experts" in kind or "Delta" in kind for kind in kinds)
            or max(sizes) > network.rope_switch
        ):
            raise UserError(
                f"--base: {network.config.model_type} can't run in fixed shapes. Use train_dpo.py on a GPU."
            )
        longest = max(sizes)
        if job.data_kind == common.DataKind.LABELLED:  # KTO puts answers after other prompts
            longest = max(len(item.example.prompt) for item in items) + max(
                sum(map(len, item.example.answers)) for item in items
            )
        wanted = training.micro_batch_tokens or min(ROW_TOKENS, self.batch_size * np.mean(sizes) / self.hardware.chips)
        self.row_length = 128 * math.ceil(max(longest, wanted) / 128)
        self.memory = MemoryPlan(
            [policy], job.longest(network), dataclasses.replace(training, micro_batch_tokens=self.row_length)
        )
        most = self.batch_size * self.hardware.chips  # examples in a micro-batch
        self.answer_slots = most * max(len(item.ranks) for item in items)
        self.pair_slots = most * max(len(common.comparisons(item.ranks)) for item in items)
        network.model.to(self.hardware.device)
        say(f"fixed shapes: {self.hardware.chips} x {self.row_length} tokens a pass")

    def micro_batches(self, role: Role, examples: Sequence[Example]) -> Iterator[list[int]]:
        rows = (
            row for full in self.memory.group(role.network, examples) for row in common.chunked(full, self.batch_size)
        )
        for group in common.chunked(rows, self.hardware.chips):
            self.rows = [[examples[index] for index in row] for row in group]  # for log_probs
            yield [index for row in group for index in row]
            if self.hardware.end_graph:
                self.hardware.end_graph()

    def row_log_probs(self, role: Role, rows: FixedRows) -> Tensor:
        """[chips, tokens, 1]: each row's answer tokens, and then filler."""
        network = role.activate()
        hidden = network.run(rows.ids, rows.positions, row=rows)  # [chips, tokens, width]
        hidden = hidden.gather(1, rows.predictors[..., None].expand_as(hidden))
        return network.logits(hidden).float().log_softmax(-1).gather(2, rows.targets[..., None])

    def token_log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        rows = FixedRows(self.rows, self.row_length, self.hardware)
        log_probs = self.row_log_probs(role, rows)
        if self.hardware.end_graph:
            self.hardware.end_graph()
        return log_probs.cpu()[..., 0][rows.answer_of.cpu() >= 0]

    def log_probs(self, role: Role, examples: Sequence[Example]) -> Tensor:
        rows = FixedRows(self.rows, self.row_length, self.hardware)
        log_probs = self.row_log_probs(role, rows)
        # A sum, since a TPU's matrix product would round to bf16.
        belongs = rows.answer_of[..., None] == torch.arange(self.answer_slots, dtype=torch.int32).to(log_probs.device)
        return (log_probs * belongs).sum((0, 1))

    def put(self, rows: Tensor) -> Tensor:
        """Empty slots get zeros, and with them no weight in the loss."""
        return F.pad(rows, (0, 0, 0, self.pair_slots - len(rows))).to(self.hardware.device)

    def figures(self) -> dict[str, float]:
        if self.hardware.device.type != "xla":
            return {}
        from torch_xla.debug.metrics import metric_data

        return {"compiles": (metric_data("CompileTime") or (0,))[0]}


def main(argv: Sequence[str] | None = None) -> None:
    common.execute(RECIPE, argv, prepare, functools.partial(train_dpo.train, make_scorer=FixedScorer))


if __name__ == "__main__":
    main()
