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

import numpy as np
import peft
import transformers

import common
import train_grpo
from benchmarks import harness, ppo

SAMPLES = 8
MOST_TURNS = 8
TRL_LENGTH = "completions/mean_length"


def by_place(completions: list[Any], **_: Any) -> list[float]:
    return [float(index % SAMPLES) for index in range(len(completions))]


def quarters(args: argparse.Namespace, rewards: list[float]) -> harness.Result:
    parts = np.array_split(rewards, 4) if args.curve else []
    return {f"reward {number}/4": float(part.mean()) for number, part in enumerate(parts, 1)}


def in_our_order(data: Path, count: int, seed: int) -> list[Any]:
    records = [json.loads(line) for line in data.read_text().splitlines()]
    order = itertools.chain.from_iterable(common.shuffled_epochs(len(records), seed))
    return [records[index] for index in itertools.islice(order, count)]


def episode_tokens(history: list[dict[str, float]], name: str = "response_length") -> harness.Result:
    """Each side draws its own samples, so their mean length shows whether they did the same work."""
    lengths = [line[name] for line in history if name in line]
    return {"sampled tokens": float(np.mean(lengths[1:]))}


def named_function(specification: str) -> Any:
    file, _, name = specification.rpartition(":")
    return runpy.run_path(file)[name]


def run_ours(args: argparse.Namespace, base: str, data: Path) -> harness.Result:
    flags = f"--max-steps {args.steps} --max-new-tokens {args.max_new_tokens} --lr {args.lr}".split()
    flags += ["--seed", str(args.seed)]
    flags += ["--base", base, "--data", str(data), "--reward-function", args.curve or f"{__file__}:by_place"]
    if args.tools:
        flags += ["--tools", *args.tools, "--max-turns", str(MOST_TURNS)]
    with contextlib.ExitStack() as stack:
        batches = ppo.recorded_rollouts(args, clock := harness.Clock(stack))
        clock.watch(common.PolicyUpdate, "step", "update")
        history = harness.run_script(train_grpo, args, flags, clock).history
    result = clock.result("episodes", args.batch_size) | quarters(args, [line["reward"] for line in history])
    return result | episode_tokens(history) | {"GFLOP": harness.needed_gflop(base, batches[1:], 3, 3)}


def run_trl(args: argparse.Namespace, base: str, data: Path, micro_batch: int, attention: str) -> harness.Result:
    import datasets
    import trl

    records = in_our_order(data, args.steps * args.batch_size // SAMPLES, args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if args.tools:  # TRL knows no extended template, but its calls are Qwen3's
        tokenizer.response_template = trl.chat_template_utils.qwen3_template
    transformers.set_seed(args.seed)  # for the new LoRA
    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack, harness.answers_only():
        settings = harness.trl_settings(args, output, micro_batch) | {"max_steps": args.steps, "logging_steps": 1}
        settings |= {"num_generations": SAMPLES, "max_completion_length": args.max_new_tokens, "learning_rate": args.lr}
        trainer = trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(base, **harness.loading_options(args, attention)),
            named_function(args.curve or f"{__file__}:by_place"),
            tools=list(map(named_function, args.tools)) or None,
            args=trl.GRPOConfig(
                **settings, max_tool_calling_iterations=MOST_TURNS - 1, shuffle_dataset=False, seed=args.seed
            ),
            train_dataset=datasets.Dataset.from_list(records),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **ppo.LORA),
            callbacks=[clock := harness.Clock(stack)],
        )
        clock.watch(trainer, "_generate", "sampling")
        clock.watch(trainer, "_calculate_rewards", "reward")
        for owner, method in ((trainer, "compute_loss"), (trainer.accelerator, "backward")):
            clock.watch(owner, method, "update")
        trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    tokens = episode_tokens(trainer.state.log_history, TRL_LENGTH)
    return clock.result("episodes", args.batch_size) | quarters(args, rewards) | tokens


def main() -> None:
    parser = harness.benchmark_parser(__doc__)
    add = parser.add_argument
    add("--data", nargs="+", default=["short-turns"], help="prompt files, or kinds of made-up pairs")
    add("--steps", type=int, default=3, help="batches of rollouts in each run")
    add("--batch-size", type=int, default=32, help="episodes a step")
    add("--max-new-tokens", type=int, default=96, help="longest response")
    add("--tools", nargs="+", default=[], metavar="FILE:NAME", help="for a --base that writes <tool_call> JSON")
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
