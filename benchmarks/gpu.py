"""Every test and benchmark that needs a GPU, without network. Writes each table to a Markdown file as it finishes.

python -m benchmarks.gpu --trl trl-1.12 --report gpu.md
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import distill, full_size, grpo, harness, ppo, sampling, supervised

TESTS = ["packed_pass", "ppo_sampling", "moe", "patches", "dpo", "sft", "reward", "grpo", "ppo", "ppo_multiadapter"]
TESTS += ["trajectories", "distill"]
# The most telling first. Each is a benchmark and its flags, in which the capitals stand for data.
JOBS = {
    "dpo-0.5b": (supervised, "dpo --base 0.5b --steps 7 --data SHORT LONG_PROMPTS LONG_ANSWERS"),
    "grpo-0.5b": (grpo, "--base 0.5b --steps 2 --max-new-tokens 48 --trl-micro-batches 16 --data SHORT"),
    "sft-0.5b": (supervised, "sft --base 0.5b --steps 7 --data SHORT"),
    "reward-0.5b": (supervised, "reward --base 0.5b --steps 7 --data SHORT"),
    "ppo-0.5b": (ppo, "--base 0.5b --trl-micro-batches 16"),
    "multiadapter-0.5b": (ppo, "--base 0.5b --trl-micro-batches 16 --multiadapter --quantize nf4"),
    "tpu-script": (supervised, "tpu --base tiny --steps 3 --data SHORT --trl-micro-batches"),
    "dpo-8b": (supervised, "dpo --base 8b --steps 5 --trl-micro-batches 2 --data SHORT LONG_PROMPTS"),
    "dpo-moe": (supervised, "dpo --base 4-layer-moe --steps 4 --trl-micro-batches 2 --data LONG_PROMPTS"),
    "sft-8b": (supervised, "sft --base 8b --steps 5 --batch-size 8 --trl-micro-batches 8 --data SHORT"),
    "sampling-4b": (sampling, ""),
    "full-size": (full_size, ""),
    "grpo-8b": (grpo, "--base 8b --steps 2 --max-new-tokens 48 --trl-micro-batches 4 --data LONG_PROMPTS"),
    "distill-0.5b": (distill, "--base 0.5b --teacher 4b --steps 2 --max-new-tokens 48 --data SHORT"),
    "dpo-8b-nf4": (supervised, "dpo --base 8b --steps 5 --quantize nf4 --data SHORT"),
    "ppo-8b": (ppo, "--base 8b --trl-micro-batches 4"),
}


def commands(args: argparse.Namespace, workspace: str) -> dict[str, list[str]]:
    data = dict(zip(("SHORT", "LONG_PROMPTS", "LONG_ANSWERS"), args.pairs, strict=True))
    ppo_flags = ["--trl", args.trl, "--steps", "2", "--max-new-tokens", "48"]
    if args.prompts:
        ppo_flags += ["--data", args.prompts]
    extras = {supervised: ["--trl-micro-batches", "4"], ppo: ppo_flags}
    chosen = {}
    for name, (module, flags) in JOBS.items():
        command = [sys.executable, "-m", module.__name__, *extras.get(module, [])]
        if module not in (full_size, sampling):
            command += ["--workspace", workspace]
        if name.startswith(tuple(args.only)):
            chosen[name] = command + [data.get(word, word) for word in flags.split()]
    return chosen


def outcome(name: str, process: subprocess.Popen, deadline: float) -> tuple[str, bool]:
    """What it printed until it ended or the time was up, and whether it failed."""
    try:
        printed, failed = (
            process.communicate(timeout=max(deadline - time.monotonic(), 0.1))[0],
            bool(process.returncode),
        )
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return f"{process.communicate()[0]}\n{name}: stopped at the time limit\n", False
    return f"{printed}\n{name}: {'FAILED' if failed else 'done'}\n", failed


def start(command: list[str]) -> subprocess.Popen:
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=harness.HelpFormatter)
    add = parser.add_argument
    add("--trl", required=True, help="folder that holds TRL 1.12")
    add("--report", type=Path, default=Path("gpu.md"), help="where the tables go")
    add("--pairs", nargs=3, default=list(harness.MADE_UP), help="files of short turns, long prompts and long answers")
    add("--prompts", help="file of prompts; by default made-up ones")
    add("--only", nargs="+", default=[""], help="after the tests, run only the jobs whose names start so")
    add("--workspace", help="folder in which random weights are kept between runs")
    add("--seconds", type=float, default=530, help="after which the remaining jobs are left out")
    args = parser.parse_args()
    if not harness.ON_GPU:
        parser.error("no GPU found")
    deadline, failed = time.monotonic() + args.seconds, []
    with tempfile.TemporaryDirectory() as temporary, args.report.open("w", buffering=1) as report:

        def record(name: str, process: subprocess.Popen, until: float) -> None:
            text, has_failed = outcome(name, process, until)
            print(text, flush=True)
            report.write(text)
            if has_failed:
                failed.append(name)

        # Side by side, since tiny models leave the GPU idle.
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "--disable-warnings"]
        until = min(time.monotonic() + 120, deadline)
        files = {name: next(Path("tests").rglob(f"test_{name}.py")) for name in TESTS}
        processes = {name: start([*pytest, str(file)]) for name, file in files.items()}
        for name, process in processes.items():
            record(f"tests of {name}", process, until)
        for name, command in commands(args, args.workspace or temporary).items():
            if time.monotonic() < deadline:
                record(name, start(command), deadline)
            else:
                report.write(f"\n{name}: left out for time. Run it with --only {name}\n")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
