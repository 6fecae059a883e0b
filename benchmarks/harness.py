"""What the benchmarks share: models without a download, one isolated measurement, and the table."""

import argparse
import contextlib
import gc
import importlib.util
import io
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import tokenizers
import torch
import transformers

import common

Result = dict[str, float]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
HAS_LIGER = ON_GPU and importlib.util.find_spec("liger_kernel") is not None
FIRST_STEP = "training begins"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "tiny": ("llama", (64, 128, 2, 4, 2), {"vocab_size": 2048}),
    "0.5b": ("qwen2", (896, 4864, 24, 14, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),  # Qwen2.5-0.5B
    "4b": ("qwen3", (2560, 9728, 36, 32, 8), {"vocab_size": 151936, "tie_word_embeddings": True}),  # Qwen3-4B
    "8b": ("llama", (4096, 14336, 32, 32, 8), {"vocab_size": 128256}),  # Llama-3.1-8B
    # Qwen3.6-35B-A3B is the default configuration. The others keep its proportions or its widths.
    "35b-moe": ("qwen3_5_moe_text", (), {}),
    "4-layer-moe": ("qwen3_5_moe_text", (), {"num_hidden_layers": 4}),
    "small-moe": (
        "qwen3_5_moe_text",
        (512, 0, 8, 4, 1),
        {"vocab_size": 32768, "num_experts": 32, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    ),
}


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def benchmark_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=HelpFormatter)
    add = parser.add_argument
    add("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"a model, or random weights: {list(SHAPES)}")
    add("--dtype", default=common.default_dtype(DEVICE), help="on both sides")
    add("--quantize", choices=["nf4", "none"], default="none", help="on both sides")
    add("--repeats", type=int, default=1, help="alternating rounds, of which the median is shown")
    add("--trl-attention", nargs="+", default=["sdpa"], help="for TRL, each kind to try, as sdpa or sdpa+padding_free")
    add("--trl-micro-batches", type=int, nargs="*", default=[1, 4], help="sizes among which TRL's best is found")
    add("--flags", default="", help="further flags for our script")
    add("--workspace", help="folder in which random weights are kept between runs")
    return parser


# Median words of a prompt and of an answer.
MADE_UP = {"short-turns": (100, 50), "long-prompts": (750, 70), "long-answers": (180, 280)}


def made_up_pairs(kind: str, folder: Path) -> Path:
    generator = random.Random(0)
    words = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "lnrs"]

    def text(median: int) -> str:
        return " ".join(generator.choices(words, k=2 + int(min(generator.lognormvariate(0, 0.5), 3) * median)))

    prompt, answer = MADE_UP[kind]
    pairs = ({"prompt": text(prompt), "chosen": text(answer), "rejected": text(answer)} for _ in range(1000))
    path = folder / f"{kind}.jsonl"
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


def clean_sample(script: Any, base: str, source: Path, folder: Path, wanted: slice) -> Path:
    """Some usable records as message lists, which both sides read alike."""
    path = folder / "sample.jsonl"
    path.unlink(missing_ok=True)
    with contextlib.redirect_stdout(io.StringIO()):
        script.main(["--base", base, "--data", str(source), "--export-data", str(path)])
    path.write_text("".join(line + "\n" for line in path.read_text().split("\n")[:-1][wanted]))
    return path


@contextlib.contextmanager
def workspace(args: argparse.Namespace) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(args.workspace or name)


def make_tokenizer(texts: Iterable[str], size: int) -> Any:
    model = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    model.train_from_iterator(texts, size, min_frequency=1, special_tokens=specials, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model._tokenizer, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def shape_config(shape: str) -> Any:
    kind, sizes, options = SHAPES[shape]
    options = {name: size for name, size in zip(SIZES, sizes, strict=False) if size} | options
    return transformers.AutoConfig.for_model(kind, max_position_embeddings=8192, eos_token_id=2, **options)


def resolve_model(base: str, texts: Iterable[str], folder: Path) -> str:
    """`base` itself or, for a shape, a folder with random weights and a tokenizer learned from the texts."""
    if base not in SHAPES:
        return base
    common.set_up_libraries()
    path, config = folder / base, shape_config(base)
    if not path.exists():
        torch.manual_seed(0)
        with DEVICE:
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    make_tokenizer(texts, min(config.vocab_size, 16384)).save_pretrained(path)
    return str(path)


def loading_options(args: argparse.Namespace, attention: str) -> dict[str, Any]:
    """How TRL's side loads a model."""
    common.import_bitsandbytes()
    options: dict[str, Any] = {"dtype": getattr(torch, args.dtype), "device_map": {"": DEVICE}, "use_kernels": False}
    options["attn_implementation"] = attention
    if args.quantize == "nf4":
        options["quantization_config"] = common.nf4_config(options["dtype"])
    return options


def trl_settings(args: argparse.Namespace, output: str, micro_batch: int) -> dict[str, Any]:
    """What every TRL trainer gets. On a GPU that includes Liger, where it is installed."""
    settings = {"output_dir": output, "per_device_train_batch_size": micro_batch, "activation_checkpointing": False}
    settings |= {"gradient_accumulation_steps": args.batch_size // micro_batch, "use_cpu": not ON_GPU}
    settings |= {"bf16": args.dtype == "bfloat16", "fp16": args.dtype == "float16", "use_liger_kernel": HAS_LIGER}
    return settings | {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def answers_only() -> Any:
    """On a CPU, make TRL put only answer positions through the head, as it does on a GPU."""
    return contextlib.nullcontext() if ON_GPU else mock.patch("trl.trainer.utils._use_triton", return_value=True)


class Clock(transformers.TrainerCallback):
    """The ends of the steps, and the seconds spent in some functions from the end of the first step on."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack
        self.step_ends: list[float] = []
        self.seconds: dict[str, float] = defaultdict(float)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        print(FIRST_STEP, flush=True)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(now())

    def watch(self, owner: Any, name: str, phase: str) -> None:
        function = getattr(owner, name)

        def timed(*inputs: Any, **options: Any) -> Any:
            start, result = now(), function(*inputs, **options)
            self.seconds[phase] += now() - start if self.step_ends else 0
            if phase == "step":
                self.on_step_end()
            return result

        self.stack.enter_context(mock.patch.object(owner, name, timed))

    def result(self, unit: str, batch_size: int) -> Result:
        steps = len(self.step_ends) - 1
        whole = (self.step_ends[-1] - self.step_ends[0]) / steps
        phases = {f"{name} s": self.seconds[name] / steps for name in sorted(self.seconds) if name != "step"}
        return (
            {f"{unit}/s": batch_size / whole} | phases | ({"other s": whole - sum(phases.values())} if phases else {})
        )


def run_script(script: Any, args: argparse.Namespace, flags: list[Any], clock: Clock) -> common.Outcome:
    """One of ours, with nothing held out and no samples."""
    shared = f"--eval-fraction 0 --batch-size {args.batch_size} --dtype {args.dtype}"
    shared += f" --quantize {args.quantize}" * ("quantize" not in script.RECIPE.without)
    shared += " --show-samples 0" * ("show_samples" not in script.RECIPE.without)
    clock.watch(common.Progress, "show", "step")
    with tempfile.TemporaryDirectory() as output:
        return script.main([*map(str, flags), "--output", output, *shared.split(), *args.flags.split()])


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.monotonic()


def matrix_rate(dtype: str) -> float:
    """The GFLOP a second of large square matrix products, at the best of some tries."""
    size = 8192 if ON_GPU else 2048
    matrix, seconds = torch.randn(size, size, device=DEVICE, dtype=getattr(torch, dtype)), []
    for _ in range(20):
        start = now()
        matrix @ matrix
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds) / 1e9


def needed_gflop(base: str, batches: list[list[common.Example]], body_passes: int, head_passes: int) -> float:
    """For one example, in the base weights' matrix products. What a batch shares counts once; attention, LoRA and
    padding don't count."""
    ordered = (sorted(batch, key=lambda example: example.prompt.tolist()) for batch in batches)
    rows = [common.Row(batch, torch.device("cpu")) for batch in ordered]
    config = transformers.AutoConfig.from_pretrained(base).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    body = sum(
        weight.numel() * (config.num_experts_per_tok / len(weight) if ".experts." in name else 1)
        for name, weight in model.base_model.named_parameters()
        if weight.ndim > 1 and weight is not model.get_input_embeddings().weight
    )
    head = model.get_output_embeddings().weight.numel()
    products = sum(body_passes * body * row.ids.numel() + head_passes * head * len(row.predictors) for row in rows)
    return 2 * products / sum(map(len, batches)) / 1e9


def with_peak_memory(contender: Callable[[], Result]) -> Result:
    common.set_up_libraries()
    if ON_GPU:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with contextlib.redirect_stdout(io.StringIO()):
        result = contender()
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result | {"peak GB": peak / 1e9}


def measure(contender: Callable[[], Result]) -> Result | None:
    """None where it doesn't fit. A CPU run gets a process of its own, since only a process has a peak there."""
    if ON_GPU:
        with contextlib.suppress(torch.OutOfMemoryError):
            return with_peak_memory(contender)
        return None
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        future = pool.submit(with_peak_memory, contender)
        was_killed = type(future.exception()).__name__ == "BrokenProcessPool"
        return None if was_killed else future.result()


def compare(title: str, contenders: dict[str, Callable[[], Result]], args: argparse.Namespace) -> None:
    """Print the median of each figure. The first figure is the rate, and the first contender is ours.

    Where ours reports the GFLOP that one item needs, each rate is also given as a share of the machine's.
    """
    rounds = [{name: measure(contender) for name, contender in contenders.items()} for _ in range(args.repeats)]
    runs = {name: [result for measured in rounds if (result := measured[name])] for name in contenders}
    medians = {
        name: {key: statistics.median(result[key] for result in results) for key in results[0]} if results else {}
        for name, results in runs.items()
    }
    ours = next(iter(medians.values()))
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    hardware += ", TRL with Liger" * HAS_LIGER
    if "GFLOP" in ours:
        needed, available = ours["GFLOP"], matrix_rate(args.dtype)
        hardware += f" with matrix products at {available:.0f} GFLOP/s"
        for result in filter(None, medians.values()):
            result["% of matrix rate"] = 100 * needed * next(iter(result.values())) / available
    columns = list(dict.fromkeys(key for result in medians.values() for key in result if key != "GFLOP"))
    print(f"\n{title}, on {hardware}\n\n| | {' | '.join(columns)} | our speed | our memory | each round |")
    print("| --- " * (len(columns) + 4) + "|")
    for name, result in medians.items():
        cells = [f"{result[key]:.3g}" if key in result else "" for key in columns] if result else ["out of memory"]
        cells += [f"{ours[key] / result[key]:.2f}x" if ours else "" for key in (columns[0], "peak GB") if result]
        cells.append(", ".join(f"{run[columns[0]]:.3g}" for run in runs[name]))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
