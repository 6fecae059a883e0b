"""Time the PPO scripts beside TRL 1.12, the last release that has PPO, on equal work.

pip install --no-deps --target trl-1.12 trl==1.12.0
python -m benchmarks.ppo --trl trl-1.12 --data prompts.jsonl
python -m benchmarks.ppo --trl trl-1.12 --base 0.5b --quantize nf4 --multiadapter    # needs no network

Both sides train a rank-16 LoRA for the policy and one for a separate value model, against a reward model of the
policy's size. The first step is left out. Random weights never write an EOS, so their responses end at lengths spread
evenly from a quarter of the limit to the limit; TRL computes every response of a batch to the longest.
"""

import argparse
import contextlib
import functools
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import peft
import torch
import transformers

import common
import train_ppo
import train_ppo_multiadapter
from benchmarks import harness

LORA: dict[str, Any] = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


def weight_gigabytes(*models: Any) -> tuple[float, float]:
    """Of the bases and of the adapters."""
    tensors = {id(weight): (name, weight) for model in models for name, weight in model.named_parameters()}.values()
    adapters = sum(weight.nbytes for name, weight in tensors if "lora_" in name)
    return (sum(weight.nbytes for _, weight in tensors) - adapters) / 1e9, adapters / 1e9


def recorded_rollouts(args: argparse.Namespace, clock: harness.Clock) -> list[list[common.Example]]:
    """Times our sampling and rewards. The list fills with each step's episodes."""
    play, batches = common.Sampler.play, []

    def recorded(sampler: Any, role: Any, rollouts: list[common.Rollout]) -> None:
        if len(rollouts[0].draws) != args.max_new_tokens:  # the check at the start
            return play(sampler, role, rollouts)
        if args.base in harness.SHAPES:
            limits = np.linspace(args.max_new_tokens / 4, args.max_new_tokens, len(rollouts)).astype(int)
            for rollout, limit in zip(rollouts, limits, strict=True):
                rollout.draws = rollout.draws[:limit]
        play(sampler, role, rollouts)
        batches.append([rollout.trajectory.example for rollout in rollouts])

    clock.stack.enter_context(mock.patch.object(common.Sampler, "play", recorded))
    clock.watch(common.Sampler, "play", "sampling")
    clock.watch(common.Rewards, "score", "reward")
    return batches


def run_ours(args: argparse.Namespace, base: str, data: Path, reward: Path) -> harness.Result:
    script, kind = (train_ppo_multiadapter, "adapter") if args.multiadapter else (train_ppo, "model")
    flags = f"--mini-batch-size {args.mini_batch_size} --ppo-epochs 2 --lr 1e-6 --max-steps {args.steps}"
    flags += f" --max-new-tokens {args.max_new_tokens} --temperature 1 --early-stop-kl 0"
    paths = ["--base", base, "--data", data, f"--reward-{kind}", reward, f"--value-{kind}", reward]
    models, load = [], common.load_model

    def recorded_load(*inputs: Any, **options: Any) -> Any:
        models.append(load(*inputs, **options))
        return models[-1]

    with contextlib.ExitStack() as stack, mock.patch.object(common, "load_model", recorded_load):
        batches = recorded_rollouts(args, clock := harness.Clock(stack))
        clock.watch(common.PolicyUpdate, "step", "update")
        harness.run_script(script, args, [*paths, *flags.split()], clock)
    bases, adapters = weight_gigabytes(*models)
    # Sampling, the reference and 2 epochs in both directions pass the head. Reward and value add 6 without it.
    needed = harness.needed_gflop(base, batches[1:], 12, 6)
    return clock.result("episodes", args.batch_size) | {"bases GB": bases, "adapters GB": adapters, "GFLOP": needed}


def run_trl(
    args: argparse.Namespace, base: str, data: Path, reward: Path, micro_batch: int, attention: str
) -> harness.Result:
    for name in [name for name in sys.modules if name.partition(".")[0] == "trl"]:
        del sys.modules[name]
    with mock.patch.object(sys, "path", [args.trl, *sys.path]):
        from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer
    import datasets

    tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    if tokenizer.pad_token in (None, tokenizer.eos_token):  # TRL finds padding by its id
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    prompts = [json.loads(line)["prompt"] for line in data.read_text().splitlines()]
    rows = [tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"] for prompt in prompts]
    dataset = datasets.Dataset.from_dict({"input_ids": rows})

    def classifier(**options: Any) -> Any:
        kind = transformers.AutoModelForSequenceClassification
        model = kind.from_pretrained(base, num_labels=1, **harness.loading_options(args, attention))
        return peft.PeftModel.from_pretrained(model, reward, **options).base_model.model

    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack:
        config = PPOConfig(
            output,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=args.mini_batch_size // micro_batch,
            local_rollout_forward_batch_size=args.batch_size,
            total_episodes=args.steps * args.batch_size,
            num_ppo_epochs=2,
            response_length=args.max_new_tokens,
            temperature=1.0,
            learning_rate=1e-6,
            stop_token="eos",
            num_sample_generations=0,
            gradient_checkpointing=False,
            bf16=args.dtype == "bfloat16",
            use_cpu=not harness.ON_GPU,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        # TRL derives its batch from the accumulation steps, and steps the optimizer after as many micro-batches.
        config.gradient_accumulation_steps = args.batch_size // micro_batch
        config.num_mini_batches = args.batch_size // args.mini_batch_size
        # Its 4-bit set-up casts the norms to fp32, after which sampling fails.
        stack.enter_context(mock.patch.object(ppo_trainer, "peft_module_casting_to_bf16"))
        trainer = PPOTrainer(
            config,
            tokenizer,
            transformers.AutoModelForCausalLM.from_pretrained(base, **harness.loading_options(args, attention)),
            None,
            classifier(),
            dataset,
            classifier(is_trainable=True),
            eval_dataset=dataset,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **LORA),
        )
        trainer.accelerator.gradient_accumulation_steps = args.mini_batch_size // micro_batch
        for module in (*trainer.model.modules(), *trainer.reward_model.modules()):
            module.support_avx512bf16_for_cpu = False  # see common.load_model
        clock = harness.Clock(stack)
        clock.watch(ppo_trainer, "batch_generation", "sampling")
        clock.watch(trainer.reward_model.model, "forward", "reward")
        for owner, name in ((trainer.model, "forward"), (trainer.accelerator, "backward"), (trainer.optimizer, "step")):
            clock.watch(owner, name, "update")
        clock.watch(trainer, "log", "step")
        with torch.autocast(harness.DEVICE.type, getattr(torch, args.dtype), args.dtype != "float32", False):
            trainer.train()
    bases, adapters = weight_gigabytes(trainer.model, trainer.reward_model)
    return clock.result("episodes", args.batch_size) | {"bases GB": bases, "adapters GB": adapters}


def save_reward_adapter(base: str, folder: Path) -> None:
    """An untrained one costs the same as any other. It is built without loading the base."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base, num_labels=1)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **LORA))
    shapes = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    weights = {key: 0.01 * torch.randn(weight.shape) for key, weight in shapes.items()}
    common.Adapter(adapted.peft_config["default"], weights).save(folder)


def build_parser() -> argparse.ArgumentParser:
    parser = harness.benchmark_parser(__doc__)
    add = parser.add_argument
    add("--trl", required=True, help="folder that holds TRL 1.12")
    add("--data", help="prompts; by default made-up ones")
    add("--multiadapter", action="store_true", help="time train_ppo_multiadapter.py")
    add("--steps", type=int, default=3, help="batches of rollouts in each run")
    add("--batch-size", type=int, default=16, help="episodes a step")
    add("--mini-batch-size", type=int, default=16, help="episodes an optimizer step")
    add("--max-new-tokens", type=int, default=96, help="longest response")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with harness.workspace(args) as folder:
        path = Path(args.data) if args.data else harness.made_up_pairs("short-turns", folder)
        base = harness.resolve_model(args.base, path.read_text().splitlines(), folder)
        data = harness.clean_sample(train_ppo, base, path, folder, slice(args.steps * args.batch_size))
        save_reward_adapter(base, folder / "reward")
        inputs = (args, base, data, folder / "reward")
        contenders: dict[str, Callable[[], harness.Result]] = {"alignkit": functools.partial(run_ours, *inputs)}
        for size, attention in itertools.product(args.trl_micro_batches, args.trl_attention):
            name = f"TRL 1.12, micro-batch {size}, {attention}"
            contenders[name] = functools.partial(run_trl, *inputs, size, attention)
        title = f"{'Multi-adapter ' * args.multiadapter}PPO, {args.base}, {args.dtype}, quantize {args.quantize}"
        harness.compare(title, contenders, args)


if __name__ == "__main__":
    main()
