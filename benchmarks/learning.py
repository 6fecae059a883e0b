"""Check that default flags give a better model: each task at its default rate, at a third of it and at three times it.

python -m benchmarks.learning --politeness POLITENESS --turns SHORT_TURNS --openings REVIEW_OPENINGS --folder learning

It needs real weights. Finished runs in --folder are not repeated, so the same command goes on after a stop.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.learning_tasks import ROOT, STARTS, TASKS, Task, write_data

RL_SEEDS = (42, 1)
OTHER_RATES = (1 / 3, 3)
METRICS = {"ppo": ("eval_reward", 1), "grpo": ("eval_reward", 1), "distill": ("eval_kl", -1)}  # and their signs
WANTED_SHARE = 0.8  # of the best gain
COLUMNS = ("task", "rate", "start", "result", "gain", "at a third", "at three times", "of the best", "verdict")


class Result(NamedTuple):
    """The held-out loss or reward of one run."""

    start: float
    end: float
    gain: float
    rate: float
    verdict: str


def read_result(task: Task, output: Path) -> Result:
    metric, sign = METRICS.get(task.script, ("eval_loss", -1))
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    step = json.loads((output / "run.json").read_text())["result_step"]
    (rate,) = re.findall(r"^    --lr: (.*)", (output / "README.md").read_text(), re.MULTILINE)
    verdict = output.with_name(f"{output.name}.log").read_text().splitlines()[-1]
    start = lines[-1][f"{metric}_start"]
    end = lines[step - 1][metric] if step else start
    return Result(start, end, sign * (end - start), float(rate), verdict)


def run_task(task: Task, output: Path, flags: list[str], threads: int) -> None:
    if (output / "README.md").exists():
        return
    command = [sys.executable, str(ROOT / f"train_{task.script}.py"), *shlex.split(task.flags), *flags]
    with output.with_name(f"{output.name}.log").open("a") as log:
        subprocess.run(
            [*command, "--output", output.name],
            cwd=output.parent,
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            stdout=log,
            stderr=subprocess.STDOUT,
            check=True,
        )


def results_of(name: str, seed: int, args: argparse.Namespace) -> list[Result]:
    """At the default rate, and then at the other rates."""
    task, output = TASKS[name], args.folder / f"{name}-{seed}"
    flags = ["--seed", str(seed)]
    run_task(task, output, flags, args.threads)
    results = [read_result(task, output)]
    if args.defaults_only:
        return results
    if task.script != "reward":
        flags += ["--show-samples", "0"]
    for factor in OTHER_RATES:
        rate = f"{factor * results[0].rate:.1e}"
        other = output.with_name(f"{output.name}-{rate}")
        run_task(task, other, [*flags, "--lr", rate], args.threads)
        results.append(read_result(task, other))
    return results


def table_row(name: str, seeds: list[list[Result]]) -> list[str]:
    """A cell has a figure for each seed. The share of the best gain is that of their means."""
    defaults, *others = zip(*seeds, strict=True)
    cells = [name, ", ".join(f"{result.rate:.1e}" for result in defaults)]
    cells += [", ".join(f"{getattr(result, field):.3f}" for result in defaults) for field in ("start", "end", "gain")]
    if others:
        cells += [", ".join(f"{result.gain:.3f}" for result in results) for results in others]
        gains = [statistics.mean(result.gain for result in results) for results in (defaults, *others)]
        share = gains[0] / max(gains) if max(gains) > 0 else 1.0
        is_met = share >= WANTED_SHARE and all(result.gain >= 0 for result in defaults)
        cells.append(f"{share:.0%}" if is_met else f"{share:.0%}, missed")
    else:
        cells += ["", "", ""]
    return [*cells, "; ".join(result.verdict.partition(":")[0] for result in defaults)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--politeness", type=Path, required=True, help="a JSON array of pairs")
    add("--turns", type=Path, required=True, help="JSON lines with `prompt` and `chosen`")
    add("--openings", type=Path, required=True, help="JSON lines with the `prompt` of a film review")
    add("--folder", type=Path, default=Path("outputs/learning"), help="for the data, the runs and their logs")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--defaults-only", action="store_true", help="leave out the other rates")
    add("--jobs", type=int, default=1, help="runs side by side")
    add("--threads", type=int, default=os.cpu_count(), help="of each run")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    write_data(args.folder, args.politeness, args.turns, args.openings)
    for name, start in STARTS.items():
        if any(name in TASKS[task].needs for task in args.tasks):
            run_task(start, args.folder / name, [], args.threads)

    print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|", flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        pending = {}
        for name in args.tasks:
            seeds = RL_SEEDS if TASKS[name].is_rl else RL_SEEDS[:1]
            pending[name] = [pool.submit(results_of, name, seed, args) for seed in seeds]
        for name, futures in pending.items():
            print("| " + " | ".join(table_row(name, [future.result() for future in futures])) + " |", flush=True)


if __name__ == "__main__":
    main()
