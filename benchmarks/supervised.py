"""Time DPO, SFT or reward training beside TRL's trainer on the same model, data, LoRA, dtype and optimizer batch.

python -m benchmarks.supervised dpo --data pairs.jsonl
python -m benchmarks.supervised sft --base 0.5b --steps 33    # random weights and made-up pairs: needs no network

Both sides see the same examples in the same order; SFT takes the chosen answers. The first step is left out.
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
import train_dpo_tpu
import train_reward
import train_sft
from benchmarks import harness

# The script, and its passes through the body and through the head: the reference, the policy and its backward pass.
RECIPES = {
    "dpo": (train_dpo, 3, 3),
    "tpu": (train_dpo_tpu, 3, 3),
    "sft": (train_sft, 2, 2),
    "reward": (train_reward, 2, 0),
}


def run_ours(args: argparse.Namespace, base: str, data: Path, checkpointing: bool = False) -> harness.Result:
    script, *passes = RECIPES[args.recipe]
    flags: list[Any] = ["--base", base, "--data", data, "--lr", 1e-6, *["--allow-cpu"] * (args.recipe == "tpu")]
    flags += ["--gradient-checkpointing", "on"] * checkpointing
    with contextlib.ExitStack() as stack, mock.patch.object(common, "announce", wraps=common.announce) as announce:
        harness.run_script(script, args, flags, clock := harness.Clock(stack))
    (job,) = announce.call_args.args
    batches = list(job.batches([item.example for item in job.items]))
    return clock.result("examples", args.batch_size) | {"GFLOP": harness.needed_gflop(base, batches[1:], *passes)}


def run_trl(
    args: argparse.Namespace, base: str, data: Path, micro_batch: int, attention: str, checkpointing: bool = False
) -> harness.Result:
    import datasets
    import trl

    datasets.disable_progress_bars()
    records = [json.loads(line) for line in data.read_text().splitlines()]
    records = [records[index] for index in next(common.shuffled_epochs(len(records), seed=42))]
    kind, lora = {"sft": "SFT", "reward": "Reward"}.get(args.recipe, "DPO"), {"r": 16, "lora_alpha": 32}
    attention, _, mode = attention.partition("+")
    loading, auto = harness.loading_options(args, attention), transformers.AutoModelForCausalLM
    own: dict[str, Any] = {mode: True} if mode else {}
    if kind == "SFT":
        records = [{"prompt": record["prompt"], "completion": record["chosen"]} for record in records]
    elif kind == "Reward":
        auto, loading["num_labels"] = transformers.AutoModelForSequenceClassification, 1
        own["center_rewards_coefficient"] = 0.01
    else:
        lora = {"r": 32, "lora_alpha": 64, "use_rslora": True}
    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack:
        if not checkpointing:
            stack.enter_context(harness.answers_only())
        settings = harness.trl_settings(args, output, micro_batch) | own | {"activation_checkpointing": checkpointing}
        settings |= {"num_train_epochs": 1, "max_length": 3072, "train_sampling_strategy": "sequential"}
        getattr(trl, f"{kind}Trainer")(
            auto.from_pretrained(base, **loading),
            args=getattr(trl, f"{kind}Config")(**settings),
            train_dataset=datasets.Dataset.from_list(records),
            processing_class=transformers.AutoTokenizer.from_pretrained(base),
            peft_config=peft.LoraConfig(
                **lora, target_modules="all-linear", task_type="SEQ_CLS" if kind == "Reward" else None
            ),
            callbacks=[clock := harness.Clock(stack)],
        ).train()
    return clock.result("examples", args.batch_size)


def build_parser() -> argparse.ArgumentParser:
    parser = harness.benchmark_parser(__doc__)
    add = parser.add_argument
    add("recipe", choices=RECIPES, help="tpu times the fixed shapes on the CPU")
    add("--data", nargs="+", default=list(harness.MADE_UP), help="pair files, or kinds of made-up pairs")
    add("--steps", type=int, default=5, help="optimizer steps of each run")
    add("--skip", type=int, default=0, help="usable pairs to pass over first")
    add("--batch-size", type=int, default=4, help="examples an optimizer step")
    add("--checkpointing", action="store_true", help="also time both sides with checkpointing")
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
            contenders: dict[str, Any] = {"alignkit": ours}
            for size, attention in itertools.product(args.trl_micro_batches, args.trl_attention):
                contenders[f"TRL, micro-batch {size}, {attention}"] = functools.partial(theirs, size, attention)
            if args.checkpointing:
                contenders["TRL, checkpointing, micro-batch 1"] = functools.partial(theirs, 1, "sdpa", True)
                contenders["alignkit, checkpointing"] = functools.partial(ours, True)
            title = f"{args.recipe}, {args.base}, {args.dtype}, quantize {args.quantize}, {Path(source).name}"
            harness.compare(title, contenders, args)


if __name__ == "__main__":
    main()
