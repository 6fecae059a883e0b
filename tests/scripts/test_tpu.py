"""train_dpo_tpu.py against train_dpo.py: on plain CPU tensors, and on XLA's CPU device where torch_xla is installed."""

import importlib.util
import math
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch

import train_dpo
import train_dpo_tpu

HAS_XLA = importlib.util.find_spec("torch_xla") is not None
needs_xla = pytest.mark.skipif(not HAS_XLA, reason="torch_xla is not installed; .ci/run has an environment with it")
RECIPE = {"lora_r": 16, "lora_alpha": 32, "no_rslora": True, "lr_schedule": "linear", "warmup": 0, "batch_size": 8}
RECIPE |= {"lr": 2e-3, "eval_fraction": 0, "max_steps": 16, "lora_targets": "q_proj,k_proj,v_proj,o_proj"}
ON_CPU = {"allow_cpu": True, "quantize": None, "micro_batch_tokens": 128}


def assert_equals_train_dpo(options):
    expected = tiny.train(train_dpo, output="expected", **options)
    for name in ("loss", "margin", "eval_loss"):
        assert tiny.column(name) == pytest.approx(tiny.column(name, "expected"), abs=1e-3)
    assert expected[-1]["loss"] < expected[0]["loss"] - 0.05
    base = options["base"]
    tiny.assert_close(tiny.logits(tiny.load(base, "out")), tiny.logits(tiny.load(base, "expected")), 1e-2)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_fixed_shapes_give_the_same_run(pairs, kind):
    options = RECIPE | {"base": tiny.save_model("base", kind), "data": pairs, "eval_fraction": 0.2, "sft_weight": 0.1}
    tiny.train(train_dpo_tpu, **options, **ON_CPU)
    assert_equals_train_dpo(options)


@pytest.mark.parametrize("loss", ["simpo", "orpo", "apo_zero", "kto"])
def test_the_other_losses_run_in_fixed_shapes(base, pairs, loss):
    options = RECIPE | {"base": base, "data": pairs, "loss": loss, "max_steps": 3}
    tiny.train(train_dpo_tpu, **options, **ON_CPU)
    tiny.train(train_dpo, output="expected", **options)
    for name in ("loss", "grad_norm"):
        assert tiny.column(name) == pytest.approx(tiny.column(name, "expected"), rel=1e-3)


@needs_xla
@pytest.mark.parametrize("devices", [1, 4])
def test_nothing_compiles_after_the_second_step(base, pairs, devices, monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", str(devices))
    Path("run.py").write_text(
        "import sys, train_dpo_tpu, torch_xla.debug.metrics as metrics\n"
        "train_dpo_tpu.main(sys.argv[1:])\n"
        "print('host fallbacks:', [n for n in metrics.counter_names() if 'aten::' in n and 'local_scalar' not in n])\n"
    )
    options = RECIPE | {"base": base, "data": pairs, "save_steps": 5}
    printed = tiny.finish(tiny.launch(Path("run.py").resolve(), tiny.flags(**options, **ON_CPU)))
    assert f"CPU (torch_xla, {devices} device" in printed
    assert "host fallbacks: []" in printed
    compiles = tiny.column("compiles")
    assert 0 < compiles[1] == compiles[-1] <= 10
    assert_equals_train_dpo(options)


@needs_xla
def test_measuring_the_rate_compiles_only_in_the_first_steps(base, pairs):
    options = RECIPE | {"base": base, "data": pairs, "lr": None}
    tiny.finish(tiny.launch("train_dpo_tpu.py", tiny.flags(**options, **ON_CPU)))
    compiles = tiny.column("compiles")
    assert compiles[1] == compiles[-1]
    tiny.train(train_dpo, output="expected", **options)
    assert tiny.column("lr") == pytest.approx(tiny.column("lr", "expected"), rel=1e-2)


def test_a_resume_may_take_shorter_rows(base, pairs, capsys):
    options = ON_CPU | {"base": base, "data": pairs, "max_steps": 3, "save_steps": 1, "keep_checkpoints": 3, "lr": 1e-3}
    tiny.train(train_dpo_tpu, output="expected", **(options | {"micro_batch_tokens": 1024, "batch_size": 8}))
    tiny.copy_checkpoint("expected", 1, "out")
    with mock.patch.object(train_dpo_tpu, "ROW_TOKENS", 128):
        tiny.train(train_dpo_tpu, **(options | {"micro_batch_tokens": None, "batch_size": 8}))
    assert re.search(r"x 128 tokens a pass\nresuming from", capsys.readouterr().out)
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "expected"), abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_starts_at_ln_2_and_a_resume_changes_nothing(base, pairs, sft, dtype):
    options = ON_CPU | {"base": base, "data": pairs, "adapter": sft, "dtype": dtype, "max_steps": 4, "lr": 1e-2}
    lines = tiny.train(train_dpo_tpu, save_steps=2, show_samples=1, **options)
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6 if dtype == "float32" else 5e-3)
    assert {weight.dtype for weight in tiny.weights().values()} == {torch.float32}
    assert "### Trained" in Path("out/samples.md").read_text(encoding="utf-8")
    tiny.copy_checkpoint("out", 2, "resumed")
    tiny.train(train_dpo_tpu, output="resumed", **options)
    assert tiny.column("loss", "resumed") == pytest.approx(tiny.column("loss"), abs=1e-5)
    tiny.assert_close(tiny.weights("resumed"), tiny.weights())


def test_without_a_tpu_it_says_how_to_get_one(base, pairs, capsys):
    assert "Change runtime type" in tiny.refusal(train_dpo_tpu, capsys, base=base, data=pairs, quantize=None)
    assert not Path("out").exists()


def test_a_hybrid_model_is_refused(pairs, capsys):
    base = tiny.save_model("base", "qwen3_5_moe_text")
    assert "can't run in fixed shapes" in tiny.refusal(train_dpo_tpu, capsys, base=base, data=pairs, **ON_CPU)


def test_a_torch_xla_that_fails_to_import_shows_the_cause(base, pairs):
    Path("torch_xla").mkdir()
    Path("torch_xla/__init__.py").write_text("raise ImportError('undefined symbol: _ZN5torch')")
    code = f"import sys; sys.path.insert(1, {str(tiny.ROOT)!r}); import train_dpo_tpu; train_dpo_tpu.main()"
    command = [sys.executable, "-c", code, *tiny.flags(base=base, data=pairs, **ON_CPU)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "undefined symbol: _ZN5torch" in result.stderr
    assert "Traceback" not in result.stderr


def test_torchtpu_is_preferred_and_named(monkeypatch):
    """TorchTPU has no CPU mode, so only the choice of device can be tested, on a stand-in for its API."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: types.SimpleNamespace(type="tpu"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    tpu = types.SimpleNamespace(get_device_properties=lambda: types.SimpleNamespace(name="TPU v5e"))
    monkeypatch.setattr(torch, "tpu", tpu, raising=False)
    monkeypatch.setattr(torch, "device", str)
    assert train_dpo_tpu.find_hardware(allow_cpu=False)[:3] == ("tpu", "TPU v5e (TorchTPU, 1 of 4 chips)", 1)
