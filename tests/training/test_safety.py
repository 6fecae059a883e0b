"""A machine that vanishes, fills up or runs out of memory, and folders that must not be overwritten."""

import errno
import importlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from tiny import during_step

import common
import train_dpo

KILLS = int(os.environ.get("KILLS", "2"))  # for each kind of run


@pytest.fixture
def dpo(base, pairs):
    return {"base": base, "data": pairs, "max_steps": 6, "save_steps": 2, "lr": 1e-3}


def run_slowly(script, argv, folder, step, reached):
    """With saves that take long enough for many kills to land in one. The run waits for its kill before it ends."""
    os.chdir(folder)
    save = torch.save

    def slow_save(state, path):
        if state["step"] == step:
            reached.set()
        Path(path).write_bytes(b"half a file")
        time.sleep(0.03)
        save(state, path)

    common.model_card, torch.save = lambda *_: time.sleep(120), slow_save
    importlib.import_module(script).main(argv)


@pytest.mark.skipif(tiny.DEVICE.type == "cuda", reason="needs runs that repeat bit for bit")
@pytest.mark.parametrize(
    ("script", "start"),
    [
        *itertools.product(["train_dpo", "train_ppo"], ["adapter", "sft_adapter"]),
        *itertools.product(["train_sft", "train_reward", "train_grpo"], ["sft_adapter"]),
    ],
)
def test_a_run_killed_at_any_moment_ends_in_the_same_weights(dpo, ppo, sft, script, start, monkeypatch):
    module, noisy = importlib.import_module(script), {"reward_function": f"{tiny.ROOT}/tests/helpers/rewards.py:noisy"}
    groups = {"max_new_tokens": 6, "batch_size": 8, "samples_per_prompt": 4}
    options = {"train_ppo": ppo | noisy, "train_grpo": groups | noisy}.get(script, {})
    options |= dpo | {start: sft, "max_steps": 8, "save_steps": 1}
    options["show_samples"] = None if script == "train_reward" else 0
    tiny.train(module, output="expected", **options)
    context, generator = multiprocessing.get_context("forkserver"), random.Random(script + start)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # or the server can't preload, and each child imports
    context.set_forkserver_preload([__name__])
    for kill in range(KILLS):
        output, reached = f"killed-{kill}", context.Event()
        inputs = (script, tiny.flags(output=output, **options), os.getcwd(), generator.randint(1, 8), reached)
        process = context.Process(target=run_slowly, args=inputs)
        process.start()
        assert reached.wait(120)
        time.sleep(0.08 * generator.random())
        process.kill()
        process.join()
        assert not Path(output, "README.md").exists()
        tiny.train(module, output=output, **options)
        tiny.assert_same_run(output, "expected")
        if hasattr(module, "RolloutLoop"):
            assert Path(output, "rollouts.jsonl").read_text() == Path("expected/rollouts.jsonl").read_text()


def stopped(**options):
    with pytest.raises(SystemExit) as stop:
        tiny.train(train_dpo, **options)
    return stop.value.code


def checkpoints():
    return sorted(path.name for path in Path("out").glob("*checkpoint*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_and_exits(dpo, number, monkeypatch):
    tiny.train(train_dpo, output="expected", **dpo)
    with monkeypatch.context() as patch:
        during_step(patch, 3, lambda _: signal.raise_signal(number))
        assert stopped(**dpo) == 128 + number
    assert checkpoints() == ["checkpoint-2", "checkpoint-3"]
    tiny.train(train_dpo, **dpo)
    assert checkpoints() == ["checkpoint-4", "checkpoint-6"]
    tiny.assert_same_run("out", "expected")


def test_a_full_disk_leaves_the_previous_checkpoint(dpo, monkeypatch):
    def full(state, path):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny.train(train_dpo, output="expected", **dpo)
    with monkeypatch.context() as patch:
        during_step(patch, 3, lambda _: patch.setattr(torch, "save", full))
        assert "No space left" in stopped(keep_checkpoints=1, **dpo)
    assert checkpoints() == ["checkpoint-2"]
    tiny.train(train_dpo, **dpo)
    tiny.assert_same_run("out", "expected")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_at_the_metrics_costs_no_step(dpo, monkeypatch):
    def fill(_):
        Path("out/metrics.jsonl").unlink()
        Path("out/metrics.jsonl").symlink_to("/dev/full")

    tiny.train(train_dpo, output="expected", **dpo)
    with monkeypatch.context() as patch:
        during_step(patch, 3, fill)
        assert "metrics.jsonl: [Errno 28] No space left on device. Free space" in stopped(**dpo)
    assert checkpoints() == ["checkpoint-2", "checkpoint-3"]
    Path("out/metrics.jsonl").unlink()
    tiny.train(train_dpo, **dpo)
    tiny.assert_same_run("out", "expected")


def test_a_read_only_folder_is_refused_before_the_weights_load(dpo, monkeypatch, capsys):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", read_only)
    monkeypatch.setattr(common, "load_model", None)
    assert "--output out: [Errno 30] Read-only file system" in tiny.refusal(train_dpo, capsys, **dpo)


def test_a_half_written_file_does_not_stay_on_a_full_disk():
    def full(path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(SystemExit, match="No space left"):
        common.write_atomically(Path("state.pt"), full)
    assert os.listdir() == []


def test_a_failure_to_write_the_result_costs_no_training(dpo, monkeypatch):
    options = dpo | {"save_steps": 100}
    with monkeypatch.context() as patch:
        patch.setattr(common, "draw_curves", lambda *_: open("missing/file").close())
        assert "No such file or directory: 'missing/file'. Mend that, then run again" in stopped(**options)
    monkeypatch.setattr(common.Optimizer, "update", None)
    assert len(tiny.train(train_dpo, **options)) == 6
    assert tiny.weights()


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(dpo, monkeypatch):
    during_step(
        monkeypatch, 4, lambda run: next(iter(run.optimizer.parameters.values())).register_hook(lambda g: g * torch.nan)
    )
    assert "gradient norm of nan" in stopped(**dpo)
    assert checkpoints() == ["checkpoint-2", "checkpoint-3"]
    assert all(weight.isfinite().all() for weight in tiny.weights("out/checkpoint-3").values())


def test_running_out_of_memory_retries_with_less_and_changes_nothing(dpo, monkeypatch, capsys):
    tiny.train(train_dpo, output="expected", **dpo)
    backward = common.Optimizer.backward

    def hungry(optimizer, loss):
        backward(optimizer, loss)  # leaves gradients that the retry must not add to
        if optimizer.adam.state and optimizer.memory.state()[0][1] < needed:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(common.Optimizer, "backward", hungry)
    needed = 2
    tiny.train(train_dpo, **dpo)
    printed = capsys.readouterr().out
    assert printed.index("256 tokens a pass, 0 of 2") < printed.index("1024 tokens a pass, 2 of 2")
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "expected"), abs=1e-4)
    needed = 3
    assert "out of memory" in tiny.refusal(train_dpo, capsys, output="hopeless", **dpo)


def test_other_runs_and_other_files_are_never_overwritten(dpo, sft, capsys):
    def refusal(**options):
        return tiny.refusal(train_dpo, capsys, **(dpo | options))

    tiny.train(train_dpo, **dpo)
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    assert "finished" in refusal()
    tiny.copy_checkpoint("out", 4, "unfinished")
    for output in ("out", "unfinished"):
        assert "--lr was 0.001, is now 0.002" in refusal(output=output, lr=2e-3)
        assert "the data was" in refusal(output=output, data=tiny.write_jsonl("other.jsonl", tiny.random_pairs(22, 1)))
    assert "holds other files" in refusal(output=sft)
    Path("mine").mkdir()
    Path("mine/run.json").write_text("{}")
    assert "holds other files" in refusal(output="mine")
    assert "--output other.jsonl" in refusal(output="other.jsonl")
    assert {path: path.read_bytes() for path in Path("out").rglob("*.*")} == before


def test_the_default_output_is_one_folder_for_each_run(dpo):
    for lr in (1e-3, 2e-3):
        train_dpo.main(tiny.flags(**(dpo | {"output": None, "lr": lr, "max_steps": 1})))
    assert len(list(Path("outputs").glob("dpo-*/adapter_model.safetensors"))) == 2


def test_loading_a_checkpoint_runs_no_code(dpo, capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    tiny.train(train_dpo, **dpo)
    tiny.copy_checkpoint("out", 4, "resumed")
    torch.save({"step": Payload()}, "resumed/checkpoint-4/state.pt")
    assert "can't be read" in tiny.refusal(train_dpo, capsys, output="resumed", **dpo)
    assert not Path("ran").exists()


def test_remote_code_needs_the_flag(dpo, capsys):
    config = Path(tiny.save_model("custom"), "config.json")
    mapping = '"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}'
    config.write_text(config.read_text().replace('"model_type": "llama"', mapping))
    Path("custom/code.py").write_text("open('ran', 'w')")
    assert "custom code" in tiny.refusal(train_dpo, capsys, **(dpo | {"base": "custom"}))
    assert not Path("ran").exists()
