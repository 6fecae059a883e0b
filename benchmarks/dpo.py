"""Time train_dpo.py beside TRL's DPOTrainer on the same model, pairs, LoRA, dtype and optimizer batch.

python -m benchmarks.dpo --data pairs.jsonl
python -m benchmarks.dpo --base 0.5b --steps 33    # random weights and made-up pairs: needs no network

Both sides see the same pairs in the same order. The first step is left out of the rate.
"""

import argparse
import contextlib
import functools
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import transformers

import common
import train_dpo
from benchmarks import harness

FIRST_STEP = "training begins"


def rate(args: argparse.Namespace, step_ends: list[float]) -> harness.Result:
    return {"pairs/s": args.batch_size * (len(step_ends) - 1) / (step_ends[-1] - step_ends[0])}


def run_ours(args: argparse.Namespace, base: str, data: Path, checkpointing: str) -> harness.Result:
    step = train_dpo.Trainer.step
    batches: list[list[common.Example]] = []

    def recorded_step(trainer: train_dpo.Trainer, number: int) -> dict[str, float]:
        batches.append([trainer.pairs[index] for index in trainer.batches[number]])
        return step(trainer, number)

    with tempfile.TemporaryDirectory() as output, mock.patch.object(train_dpo.Trainer, "step", recorded_step):
        flags = f"--eval-fraction 0 --show-samples 0 --batch-size {args.batch_size}"
        flags += f" --dtype {args.dtype} --quantize {args.quantize}"
        flags += f" --gradient-checkpointing {checkpointing} {args.flags}"
        train_dpo.main(["--base", base, "--data", str(data), "--output", output, *flags.split()])
        lines = Path(output, "metrics.jsonl").read_text().splitlines()
    needed = harness.needed_gflop(base, batches[1:], 3, 3)  # the reference, the policy and its backward pass
    return rate(args, [json.loads(line)["seconds"] for line in lines]) | {"GFLOP": needed}


def run_trl(
    args: argparse.Namespace, base: str, data: Path, micro_batch: int, attention: str, best: bool
) -> harness.Result:
    import datasets
    import trl

    datasets.disable_progress_bars()
    records = [json.loads(line) for line in data.read_text().splitlines()]
    order = next(common.shuffled_epochs(len(records), seed=42))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **harness.loading_options(args, attention))
    step_ends = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            print(FIRST_STEP, flush=True)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(harness.now())

    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack:
        if best and not harness.ON_GPU:  # only answer positions through the head, as on a GPU
            stack.enter_context(mock.patch("trl.trainer.utils._use_triton", return_value=True))
        config = trl.DPOConfig(
            output,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=args.batch_size // micro_batch,
            activation_checkpointing=not best,
            num_train_epochs=1,
            max_length=3072,
            train_sampling_strategy="sequential",
            bf16=args.dtype == "bfloat16",
            fp16=args.dtype == "float16",
            use_cpu=not harness.ON_GPU,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trl.DPOTrainer(
            model,
            args=config,
            train_dataset=datasets.Dataset.from_list([records[index] for index in order]),
            processing_class=transformers.AutoTokenizer.from_pretrained(base),
            peft_config=peft.LoraConfig(r=32, lora_alpha=64, use_rslora=True, target_modules="all-linear"),
            callbacks=[Clock()],
        ).train()
    return rate(args, step_ends)


def build_parser() -> argparse.ArgumentParser:
    parser = harness.benchmark_parser(__doc__)
    add = parser.add_argument
    add("--data", nargs="+", default=list(harness.MADE_UP), help="pair files, or kinds of made-up pairs")
    add("--steps", type=int, default=5, help="optimizer steps of each run")
    add("--skip", type=int, default=0, help="usable pairs to pass over first")
    add("--batch-size", type=int, default=4, help="pairs an optimizer step")
    add("--trl-micro-batches", type=int, nargs="*", default=[1, 2, 4], help="sizes among which TRL's best is found")
    add("--no-recipe", action="store_true", help="leave out the runs with checkpointing")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with harness.workspace(args) as folder:
        for source in args.data:
            path = harness.made_up_pairs(source, folder) if source in harness.MADE_UP else Path(source)
            base = harness.resolve_model(args.base, path.read_text().splitlines(), folder)
            wanted = slice(args.skip, args.skip + args.steps * args.batch_size)
            data = harness.clean_sample(train_dpo, base, path, folder, wanted)
            ours, theirs = (functools.partial(run, args, base, data) for run in (run_ours, run_trl))
            contenders: dict[str, Any] = {"alignkit": functools.partial(ours, "auto")}
            for size, attention in itertools.product(args.trl_micro_batches, args.trl_attention):
                contenders[f"TRL, micro-batch {size}, {attention}"] = functools.partial(theirs, size, attention, True)
            if not args.no_recipe:
                contenders["TRL, recipe: checkpointing, micro-batch 1"] = functools.partial(theirs, 1, "sdpa", False)
                contenders["alignkit, checkpointing"] = functools.partial(ours, "on")
            title = f"DPO, {args.base}, {args.dtype}, quantize {args.quantize}, {Path(source).name}"
            harness.compare(title, contenders, args)


if __name__ == "__main__":
    main()
