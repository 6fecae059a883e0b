"""What a released alignkit wrote must open in every later release.

tests/released holds a tiny random base, its inputs, and for each run checkpoint-2, the metrics and the result, as that
release wrote them on a CPU. Those without a version are 0.1.0's. Add files for a new release, and never write these
again.
"""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from released_runs import DEFAULT_RATE, RUNS

import common


def script_of(name):
    return importlib.import_module(name.rpartition("/")[2])


@pytest.fixture(autouse=True)
def released(isolated):
    shutil.copytree(tiny.ROOT / "tests/released", ".", dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def released_draws(monkeypatch):
    """Up to 0.3.0 a step had one stream of random numbers. A resumed run needs them to repeat the recorded one."""
    generators = []

    def draws(rollouts, items, stream):
        generators.append(rollouts.seeded(stream))
        shape = (items * rollouts.rewards.group, rollouts.sampling.max_new_tokens)
        return list(torch.from_numpy(generators[-1].random(shape, np.float32)))

    monkeypatch.setattr(common.Rollouts, "draws", draws)
    monkeypatch.setattr(common.RolloutLoop, "generator", lambda _: generators[-1])


@pytest.mark.parametrize("name", ["train_sft", "train_dpo"])
def test_a_run_keeps_its_split_of_prompts_that_differ_only_in_case(name, capsys):
    """Its hash is that of the data in the order of 0.3.0's split."""
    tiny.copy_checkpoint(f"0.3.0/{name}-cases", 2, "out")
    tiny.train(script_of(name), **(DEFAULT_RATE | {"data": "cases.jsonl", "eval_fraction": 0.3}))
    assert "resuming" in capsys.readouterr().out


def test_a_run_on_a_base_without_a_template_keeps_its_tokens(capsys):
    Path("base/chat_template.jinja").unlink()
    tiny.copy_checkpoint("0.3.0/train_dpo-bare", 2, "out")
    lines = tiny.train(script_of("train_dpo"), **(DEFAULT_RATE | {"data": "questions.jsonl"}))
    assert "resuming" in capsys.readouterr().out
    assert lines[-1]["loss"] == pytest.approx(tiny.metrics("0.3.0/train_dpo-bare")[-1]["loss"], rel=1e-3)
    assert not Path("out/chat_template.jinja").exists()


def test_a_steered_ppo_run_resumes_whole_at_the_rate_that_it_began_with():
    tiny.copy_checkpoint("0.3.0/train_ppo", 2, "out")
    lines = tiny.train(script_of("0.3.0/train_ppo"), **RUNS["0.3.0/train_ppo"])
    expected = tiny.metrics("0.3.0/train_ppo")
    assert [line["lr"] for line in lines[2:]] == pytest.approx([0.0093 / 2, 0.0093 / 4])
    assert [lines[2][name] for name in ("reward", "kl")] == pytest.approx(
        [expected[2]["reward"], expected[2]["kl"]], 1e-3
    )


@pytest.mark.parametrize("name", [name for name in RUNS if name != "0.3.0/train_ppo"])
def test_a_checkpoint_resumes_to_the_same_result(name, capsys):
    tiny.copy_checkpoint(name, 2, "out")
    lines = tiny.train(script_of(name), **RUNS[name])
    assert "resuming from out/checkpoint-2" in capsys.readouterr().out
    for line, expected in zip(lines, tiny.without_time(tiny.metrics(name)), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    tiny.assert_close(tiny.weights(), tiny.weights(name), 1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_result_is_trained_further_whole(name):
    value = {"train_ppo": "value_model", "train_ppo_multiadapter": "value_adapter"}.get(name)
    options = RUNS[name] | {"adapter": name, "sft_adapter": None, "lr": 1e-12, "max_steps": 1}
    tiny.train(script_of(name), **(options | ({value: f"{name}/value"} if value else {})))
    tiny.assert_close(tiny.weights(), tiny.weights(name), 1e-6)
    if value:
        tiny.assert_close(tiny.weights("out/value"), tiny.weights(f"{name}/value"), 1e-6)
