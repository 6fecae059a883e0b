"""Time train_grpo.py beside TRL's GRPOTrainer, without vLLM, on the same model, prompts, LoRA, dtype and batch.

python -m benchmarks.grpo --data prompts.jsonl
python -m benchmarks.grpo --data examples/sums.jsonl --curve examples/rewards.py:numeric_answer --lr 5e-4 --steps 40

The reward differs within every group, so no pass is saved on equal ones. The first step is left out. With --curve, both
sides train on that function, and print their mean reward for each quarter of the steps.
"""

import argparse
import contextlib
import functools
import itertools
import json
import runpy
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import peft
import transformers

import common
import train_grpo
from benchmarks import harness, ppo

SAMPLES = 8


def by_place(completions: list[Any], **_: Any) -> list[float]:
    return [float(index % SAMPLES) for index in range(len(completions))]


def quarters(args: argparse.Namespace, rewards: list[float]) -> harness.Result:
    parts = np.array_split(rewards, 4) if args.curve else []
    return {f"reward {number}/4": float(part.mean()) for number, part in enumerate(parts, 1)}


def run_ours(args: argparse.Namespace, base: str, data: Path) -> harness.Result:
    flags = f"--max-steps {args.steps} --max-new-tokens {args.max_new_tokens} --lr {args.lr}".split()
    flags += ["--seed", str(args.seed)]
    flags += ["--base", base, "--data", str(data), "--reward-function", args.curve or f"{__file__}:by_place"]
    with contextlib.ExitStack() as stack, mock.patch.object(common, "finish", wraps=common.finish) as finish:
        batches = ppo.recorded_rollouts(args, clock := harness.Clock(stack))
        clock.watch(common.PolicyUpdate, "step", "update")
        harness.run_script(train_grpo, args, flags, clock)
    curve = quarters(args, [line["reward"] for line in finish.call_args.args[1].history])
    return clock.result("episodes", args.batch_size) | curve | {"GFLOP": harness.needed_gflop(base, batches[1:], 3, 3)}


def run_trl(args: argparse.Namespace, base: str, data: Path, micro_batch: int, attention: str) -> harness.Result:
    import datasets
    import trl

    records = [json.loads(line) for line in data.read_text().splitlines()]
    order = itertools.chain.from_iterable(common.shuffled_epochs(len(records), args.seed))
    records = [records[index] for index in itertools.islice(order, args.steps * args.batch_size // SAMPLES)]
    file, _, name = (args.curve or f"{__file__}:by_place").rpartition(":")
    transformers.set_seed(args.seed)  # for the new LoRA
    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack, harness.answers_only():
        settings = harness.trl_settings(args, output, micro_batch) | {"max_steps": args.steps, "logging_steps": 1}
        settings |= {"num_generations": SAMPLES, "max_completion_length": args.max_new_tokens, "learning_rate": args.lr}
        trainer = trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(base, **harness.loading_options(args, attention)),
            runpy.run_path(file)[name],
            args=trl.GRPOConfig(**settings, shuffle_dataset=False, seed=args.seed),
            train_dataset=datasets.Dataset.from_list(records),
            processing_class=transformers.AutoTokenizer.from_pretrained(base),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **ppo.LORA),
            callbacks=[clock := harness.Clock(stack)],
        )
        clock.watch(trainer, "_generate", "sampling")
        clock.watch(trainer, "_calculate_rewards", "reward")
        for owner, method in ((trainer, "compute_loss"), (trainer.accelerator, "backward")):
            clock.watch(owner, method, "update")
        trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    return clock.result("episodes", args.batch_size) | quarters(args, rewards)


def main() -> None:
    parser = harness.benchmark_parser(__doc__)
    add = parser.add_argument
    add("--data", nargs="+", default=["short-turns"], help="prompt files, or kinds of made-up pairs")
    add("--steps", type=int, default=3, help="batches of rollouts in each run")
    add("--batch-size", type=int, default=32, help="episodes a step")
    add("--max-new-tokens", type=int, default=96, help="longest response")
    add("--curve", metavar="FILE:NAME", help="a reward function in TRL's form to learn from")
    add("--lr", type=float, default=1e-6, help="on both sides")
    add("--seed", type=int, default=42, help="on both sides, which then see the prompts in one order")
    args = parser.parse_args()
    with harness.workspace(args) as folder:
        for source in args.data:
            path = harness.made_up_pairs(source, folder) if source in harness.MADE_UP else Path(source)
            base = harness.resolve_model(args.base, path.read_text().splitlines(), folder)
            data = harness.clean_sample(train_grpo, base, path, folder, slice(args.steps * args.batch_size // SAMPLES))
            contenders: dict[str, Any] = {"alignkit": functools.partial(run_ours, args, base, data)}
            for size, attention in itertools.product(args.trl_micro_batches, args.trl_attention):
                name = f"TRL, micro-batch {size}, {attention}"
                contenders[name] = functools.partial(run_trl, args, base, data, size, attention)
            harness.compare(f"GRPO, {args.base}, {args.dtype}, {Path(source).name}", contenders, args)


if __name__ == "__main__":
    main()
