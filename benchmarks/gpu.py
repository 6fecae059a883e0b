"""Every test and benchmark that needs a GPU, without network. Writes the tables to a Markdown file.

python -m benchmarks.gpu --trl trl-1.12 --report gpu.md
"""

import argparse
import contextlib
import functools
import io
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import common
from benchmarks import dpo, full_size, harness, ppo

TESTS = ["packed_pass", "dpo", "moe", "ppo", "ppo_sampling", "ppo_multiadapter", "safety"]


def run_tests(meanwhile: Callable[[], None]) -> None:
    """One process a file, side by side, since tiny models leave the GPU idle."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "--disable-warnings"]
    processes = [
        subprocess.Popen([*command, f"tests/test_{name}.py"], stdout=subprocess.PIPE, text=True) for name in TESTS
    ]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):  # the timed jobs will report it
        meanwhile()
    print("\n| tests | result |\n| --- | --- |")
    for name, process in zip(TESTS, processes, strict=True):
        printed = process.communicate()[0]
        print(f"| {name} | {printed.splitlines()[-1]} |")
        if process.returncode:
            print(printed, file=sys.stderr)
    if any(process.returncode for process in processes):
        raise RuntimeError("tests failed")


def plan(args: argparse.Namespace, workspace: str) -> dict[str, Callable[[], None]]:
    """DPO comes first, since the PPO benchmark swaps TRL for its older release."""
    short, long_prompts, long_answers = args.pairs
    warm_up = functools.partial(
        dpo.main, ["--base", "tiny", "--data", short, "--trl-micro-batches", "4", "--no-recipe"]
    )
    jobs: dict[str, Callable[[], None]] = {"tests": functools.partial(run_tests, warm_up)}
    for name, data, flags in (
        ("dpo-0.5b", args.pairs, "--base 0.5b --steps 9 --trl-micro-batches 4"),
        ("dpo-0.5b-nf4", args.pairs, "--base 0.5b --steps 9 --trl-micro-batches 4 --quantize nf4"),
        ("dpo-8b-short", [short], "--base 8b --steps 6 --trl-micro-batches 4"),
        ("dpo-8b-prompts", [long_prompts], "--base 8b --steps 6 --trl-micro-batches 2"),
        ("dpo-8b-answers", [long_answers], "--base 8b --steps 6 --trl-micro-batches 2"),
        ("dpo-8b-nf4", [short, long_prompts], "--base 8b --steps 7 --trl-micro-batches 4 --quantize nf4"),
        ("dpo-moe", [long_prompts], "--base 4-layer-moe --steps 5 --trl-micro-batches 2"),
    ):
        argv = ["--workspace", workspace, "--no-recipe", "--data", *data, *flags.split()]
        jobs[name] = functools.partial(dpo.main, argv)
    for base in ("0.5b", "8b"):
        for kind, flags in (("ppo", ""), ("multiadapter", "--multiadapter --quantize nf4")):
            argv = ["--workspace", workspace, "--trl", args.trl, *(["--data", args.prompts] if args.prompts else [])]
            flags += f" --base {base} --steps 2 --max-new-tokens 48 --trl-micro-batches {16 if base == '0.5b' else 4}"
            jobs[f"{kind}-{base}"] = functools.partial(ppo.main, [*argv, *flags.split()])
    return jobs | {"full-size": functools.partial(full_size.main, [])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=common.HelpFormatter)
    add = parser.add_argument
    add("--trl", required=True, help="folder that holds TRL 1.12")
    add("--report", type=Path, default=Path("gpu.md"), help="where the tables go")
    add("--pairs", nargs=3, default=list(harness.MADE_UP), help="files of short turns, long prompts and long answers")
    add("--prompts", help="file of prompts; by default made-up ones")
    add("--only", nargs="+", default=[""], help="after the tests, run only the jobs whose names start so")
    add("--workspace", help="folder in which random weights are kept between runs")
    args = parser.parse_args()
    if not harness.ON_GPU:
        parser.error("no GPU found")
    common.set_up_libraries()
    failed, report = [], ""
    with tempfile.TemporaryDirectory() as temporary:
        for name, job in plan(args, args.workspace or temporary).items():
            if not name.startswith(("tests", *args.only)):
                continue
            start = time.monotonic()
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                try:
                    job()
                except (Exception, SystemExit):  # one failure must not cost the other measurements
                    traceback.print_exc()
                    failed.append(name)
            text = f"{printed.getvalue()}\n{name}: {time.monotonic() - start:.0f} s\n"
            print(text, flush=True)
            args.report.write_text(report := report + text)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
