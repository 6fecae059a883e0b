"""The built-in engine on many long responses, against the memory bandwidth of the device. It needs no network.

python -m benchmarks.sampling --base 4b --episodes 256 --max-new-tokens 1024

A step needs every weight once, each prompt's keys and values once, and each response's own. Random weights never write
an EOS, so every response runs to the limit unless --uneven spreads their lengths.
"""

import argparse

import numpy as np
import torch
import transformers

import common
from benchmarks import harness

GROUP = 8
COPIED_BYTES = 2**30


def copy_bandwidth() -> float:
    """Bytes a second, read and written, of a large copy at the best of some tries."""
    source = torch.ones(COPIED_BYTES, dtype=torch.uint8, device=harness.DEVICE)
    target = source.clone()
    seconds = []
    for _ in range(10):
        start = harness.now()
        target.copy_(source)
        seconds.append(harness.now() - start)
    return 2 * COPIED_BYTES / min(seconds)


def random_policy(shape: str) -> common.Role:
    """In bf16, with the default LoRA."""
    torch.manual_seed(0)
    with harness.DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(harness.shape_config(shape), dtype=torch.bfloat16)
    options = common.ModelOptions(dtype="bfloat16")
    adapters = common.Adapters(model.requires_grad_(False).eval())
    adapters.add("policy", common.new_lora_config(model, options), train=True)
    adapters.use(("policy",))
    return common.Role(common.fastest_network(adapters, options, np.arange(100)), ("policy",))


def needed_bytes(network: common.Network, prompt_tokens: int, lengths: np.ndarray) -> int:
    matrices = [weight for name, weight in network.body.named_parameters() if "layers" in name and "lora" not in name]
    weights = sum(weight.nbytes for weight in [*matrices, network.model.get_output_embeddings().weight])
    steps = lengths - 1  # the first token comes from the prefill
    prompt_slots = prompt_tokens * steps.reshape(-1, GROUP).max(1).sum()
    own_slots = (steps * (steps + 1) // 2).sum()
    return steps.max() * weights + (prompt_slots + own_slots) * common.token_bytes(network)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=harness.HelpFormatter)
    add = parser.add_argument
    add("--base", default="4b", choices=harness.SHAPES, help="the shape of the random weights")
    add("--episodes", type=int, default=256, help=f"in groups of {GROUP}")
    add("--prompt-tokens", type=int, default=256, help="of every prompt")
    add("--max-new-tokens", type=int, default=1024, help="longest response")
    add("--uneven", action="store_true", help="lengths from a quarter of the limit to the limit")
    args = parser.parse_args(argv)
    common.set_up_libraries()
    bandwidth = copy_bandwidth()

    policy = random_policy(args.base)
    network = policy.network
    memory = common.MemoryPlan([policy], network.random_example(args.prompt_tokens, 1), common.TrainingOptions())
    sampler = common.Sampler(policy, memory, common.SamplingOptions(args.max_new_tokens, 1.0), stop_ids=[])
    generator = np.random.default_rng(0)
    prompts = generator.integers(network.config.vocab_size, size=(args.episodes // GROUP, args.prompt_tokens))
    lengths = np.full(args.episodes, args.max_new_tokens)
    if args.uneven:
        lengths = generator.integers(args.max_new_tokens // 4, args.max_new_tokens + 1, args.episodes)

    start = harness.now()
    sampler.sample(policy, list(prompts.repeat(GROUP, 0)), [torch.rand(length) for length in lengths])
    seconds = harness.now() - start
    rate = needed_bytes(network, args.prompt_tokens, lengths) / seconds
    print(f"\nSampling, {args.base}, on {common.pick_hardware().name}, which copies {bandwidth / 1e9:.0f} GB/s\n")
    print("| episodes | tokens | seconds | tokens/s | needed GB/s | of the copy's |\n" + "| --- " * 6 + "|")
    figures = f"{seconds:.2f} | {lengths.sum() / seconds:.0f} | {rate / 1e9:.0f} | {rate / bandwidth:.0%}"
    print(f"| {args.episodes} | {lengths.sum()} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
