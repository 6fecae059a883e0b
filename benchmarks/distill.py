"""Time train_distill.py beside TRL's DistillationTrainer, on the same student, teacher, prompts, LoRA, dtype and batch.

python -m benchmarks.distill --data prompts.jsonl

Neither side has vLLM. The first step is left out.
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import transformers

import common
import train_distill
from benchmarks import grpo, harness, ppo


def run_ours(args: argparse.Namespace, base: str, teacher: str, data: Path) -> harness.Result:
    flags = f"--max-steps {args.steps} --max-new-tokens {args.max_new_tokens} --lr 1e-6".split()
    with contextlib.ExitStack() as stack:
        ppo.recorded_rollouts(args, clock := harness.Clock(stack))
        clock.watch(common.Teacher, "states", "update")
        clock.watch(common.PolicyUpdate, "step", "update")
        outcome = harness.run_script(
            train_distill, args, [*flags, "--base", base, "--teacher", teacher, "--data", data], clock
        )
    return clock.result("episodes", args.batch_size) | grpo.episode_tokens(outcome.history)


def run_trl(
    args: argparse.Namespace, base: str, teacher: str, data: Path, micro_batch: int, attention: str
) -> harness.Result:
    import datasets
    import trl

    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, **harness.loading_options(args, attention)
    )
    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack:
        # As on a GPU, only answer positions go through the heads.
        stack.enter_context(mock.patch("trl.trainer.distillation_trainer._use_triton", return_value=True))
        settings = harness.trl_settings(args, output, micro_batch) | {"max_steps": args.steps, "logging_steps": 1}
        trainer = trl.DistillationTrainer(
            model=load(base),
            teacher_model=load(teacher),
            args=trl.DistillationConfig(**settings, max_completion_length=args.max_new_tokens, shuffle_dataset=False),
            train_dataset=datasets.Dataset.from_list(grpo.in_our_order(data, args.steps * args.batch_size, seed=42)),
            processing_class=transformers.AutoTokenizer.from_pretrained(base),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **ppo.LORA),
            callbacks=[clock := harness.Clock(stack)],
        )
        clock.watch(trainer, "_generate", "sampling")
        for owner, method in ((trainer, "compute_loss"), (trainer.accelerator, "backward")):
            clock.watch(owner, method, "update")
        trainer.train()
    return clock.result("episodes", args.batch_size) | grpo.episode_tokens(trainer.state.log_history, grpo.TRL_LENGTH)


def main() -> None:
    parser = harness.benchmark_parser(__doc__)
    add = parser.add_argument
    add("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a model, or a shape as for --base")
    add("--data", default="short-turns", help="a file of prompts, or a kind of made-up pairs")
    add("--steps", type=int, default=3, help="batches of rollouts in each run")
    add("--batch-size", type=int, default=16, help="episodes a step")
    add("--max-new-tokens", type=int, default=96, help="longest response")
    args = parser.parse_args()
    with harness.workspace(args) as folder:
        path = harness.made_up_pairs(args.data, folder) if args.data in harness.MADE_UP else Path(args.data)
        base, teacher = (
            harness.resolve_model(name, path.read_text().splitlines(), folder) for name in (args.base, args.teacher)
        )
        data = harness.clean_sample(train_distill, base, path, folder, slice(args.steps * args.batch_size))
        contenders: dict[str, Any] = {"alignkit": functools.partial(run_ours, args, base, teacher, data)}
        for size, attention in itertools.product(args.trl_micro_batches, args.trl_attention):
            name = f"TRL, micro-batch {size}, {attention}"
            contenders[name] = functools.partial(run_trl, args, base, teacher, data, size, attention)
        harness.compare(f"Distillation, {args.teacher} into {args.base}, {args.dtype}, {path.name}", contenders, args)


if __name__ == "__main__":
    main()
