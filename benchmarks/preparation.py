"""Time the way from a file of pairs to tokens, beside TRL's DPOTrainer.

python -m benchmarks.preparation --data pairs.jsonl --rows 10000 100000

The file's pairs are repeated, each with its own number in the prompt, until there are enough.
"""

import functools
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

import train_dpo
from benchmarks import harness


def run_ours(base: str, data: Path, rows: int) -> harness.Result:
    """With an empty cache, as TRL has."""
    with tempfile.TemporaryDirectory() as cache, mock.patch("huggingface_hub.constants.HF_ASSETS_CACHE", cache):
        start = time.monotonic()
        train_dpo.main(["--base", base, "--data", str(data), "--dry-run"])
        return {"pairs/s": rows / (time.monotonic() - start)}


def run_trl(base: str, data: Path, rows: int) -> harness.Result:
    import datasets
    import trl

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(folder, max_length=3072, bf16=False, use_cpu=True, report_to="none")
        start = time.monotonic()
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        dataset = datasets.Dataset.from_json(str(data), cache_dir=folder)
        trl.DPOTrainer._prepare_dataset(mock.Mock(_tokenizer=tokenizer), dataset, tokenizer, config, "train")
        return {"pairs/s": rows / (time.monotonic() - start)}


def main(argv: list[str] | None = None) -> None:
    parser = harness.benchmark_parser(__doc__)
    parser.add_argument("--data", help="pairs; by default made-up ones")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000], help="sizes to time")
    args = parser.parse_args(argv)
    with harness.workspace(args) as folder:
        path = Path(args.data) if args.data else harness.made_up_pairs("short-turns", folder)
        base = harness.resolve_model(args.base, path.read_text().splitlines(), folder)
        lines = harness.clean_sample(train_dpo, base, path, folder, slice(None)).read_bytes().splitlines()
        for rows in args.rows:
            with (data := folder / "repeated.jsonl").open("w") as file:
                for number, record in enumerate(map(json.loads, itertools.islice(itertools.cycle(lines), rows))):
                    record["prompt"][-1]["content"] += f" {number}"
                    file.write(json.dumps(record) + "\n")
            runs = {"alignkit": run_ours, "TRL": run_trl}
            contenders: dict[str, Any] = {name: functools.partial(run, base, data, rows) for name, run in runs.items()}
            harness.compare(f"Preparing {rows:,} pairs", contenders, args)


if __name__ == "__main__":
    main()
