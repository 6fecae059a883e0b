"""A rented machine on which the run can't work is found out before anything downloads."""

import json
import os
import shutil
import types
from pathlib import Path

import pytest
import tiny
import torch
from references import network_of, plan

import common
import train_dpo
import train_sft
from benchmarks import harness


@pytest.mark.parametrize(
    ("driver", "hidden", "advice"),
    [("12.4", None, "whl/cu126"), ("13.0", None, "whl/cu130"), ("11.8", "0", "newer driver"), ("12.4", "", None)],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(driver, hidden, advice, monkeypatch):
    Path("nvidia-smi").write_text(f"#!/bin/sh\necho '| Driver Version: 550.54  CUDA Version: {driver} |'")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if hidden is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if advice:
        with pytest.raises(common.UserError, match=advice):
            common.pick_hardware()
    else:
        assert common.pick_hardware().name == "CPU"


@pytest.mark.parametrize(
    ("shape", "options", "gigabytes", "expected"),
    [
        ("35b-moe", {"quantize": "nf4"}, 16, "needs 20.9 GB .* a GPU with 23 GB; 2 of these in one process.$"),
        ("35b-moe", {"quantize": "none"}, 40, "needs 69.3 GB .*; --quantize nf4.$"),
        ("8b", {"quantize": "none", "full_finetune": True}, 80, "needs 128.5 GB .* 2 of these with --shard; a LoRA.$"),
        ("4b", {"quantize": "none", "full_finetune": True}, 80, None),
    ],
)
def test_a_model_that_the_gpus_cannot_hold_is_refused_with_what_would(shape, options, gigabytes, expected, monkeypatch):
    harness.shape_config(shape).save_pretrained("base")
    options = common.ModelOptions(dtype="bfloat16", **options)
    inputs = common.Source.find("base", "--base", options), options, torch.device("cuda")
    monkeypatch.setattr(common, "free_memory", lambda _: gigabytes * 1e9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    if expected:
        with pytest.raises(common.UserError, match=expected):
            common.check_gpus(*inputs)
    else:
        assert common.check_gpus(*inputs) is None


def test_only_the_shards_that_are_missing_must_fit_the_disk(monkeypatch):
    index = Path("model.safetensors.index.json")
    index.write_text(json.dumps({"metadata": {"total_size": 70e9}, "weight_map": {"a": "first", "b": "second"}}))
    source = types.SimpleNamespace(commit="abc", file=lambda _: index)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=70e9 - 100))
    with pytest.raises(common.UserError, match="has 70 GB to download"):
        common.check_disk(source)
    Path("first").write_bytes(bytes(100))
    common.check_disk(source)


def test_the_checks_come_before_the_weights(base, pairs, monkeypatch, capsys):
    def refuse(*_):
        raise common.UserError("too large")

    monkeypatch.setattr(common, "load_model", None)
    monkeypatch.setattr(common, "check_gpus", refuse)
    assert "too large" in tiny.refusal(train_dpo, capsys, base=base, data=pairs)


def test_the_margin_is_taken_from_what_the_optimizer_leaves(base, sft, monkeypatch):
    """As in a full fine-tune of 4B on 80 GB, where gradients and moments take three quarters of what is free."""
    network = network_of(base, sft)
    trained = sum(weight.nbytes for weight in network.model.parameters() if weight.requires_grad)
    monkeypatch.setattr(common, "OPTIMIZER_COPIES", 48e9 / trained)
    monkeypatch.setattr(common, "free_memory", lambda _: 63e9)
    assert plan(network).limit > 1000


def test_sft_keeps_a_full_finetunes_reference_off_the_device_while_it_trains(base, pairs, monkeypatch):
    networks, park, is_parked = [], common.Network.park, []
    monkeypatch.setattr(common.Network, "park", lambda network: networks.append(network) or park(network))
    for step in (1, 3):
        tiny.during_step(monkeypatch, step, lambda _: is_parked.append(bool(networks[0].parked_from)))
    tiny.train(train_sft, base=base, data=pairs, full_finetune=True, max_steps=3, eval_steps=1)
    assert is_parked == [True, True]


@pytest.mark.parametrize(("most_prompts", "has_samples"), [(1, True), (0, False)])
def test_a_run_finishes_when_its_samples_run_out_of_memory(base, pairs, most_prompts, has_samples, monkeypatch):
    answers = common.greedy_answers

    def hungry(role, prompts, *rest):
        if len(prompts) > most_prompts:
            raise torch.OutOfMemoryError
        return answers(role, prompts, *rest)

    monkeypatch.setattr(common, "greedy_answers", hungry)
    monkeypatch.setattr(common, "SAMPLE_TOKENS", 4)
    tiny.train(train_dpo, base=base, data=pairs, max_steps=1, show_samples=1)
    assert Path("out/README.md").exists()
    assert Path("out/samples.md").exists() == has_samples
