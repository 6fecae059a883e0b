"""Several processes, on the CPU."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import scripted
import tiny
import torch

import common
import train_distill
import train_dpo
import train_grpo
import train_ppo
import train_reward
import train_sft

REWARDS = f"{tiny.ROOT}/tests/helpers/rewards.py"
SHARDED_FULL_FINETUNE = {"shard": True, "full_finetune": True, "lr": 1e-3}
# Runs a script, then writes down what each process holds.
WITNESS = """
import importlib, os, sys, torch, common
deliver, begin, seen = common.deliver, common.Run.begin, []
def witness(*inputs):
    (optimizer,) = seen
    weights = {name: common.whole(weight) for name, weight in (optimizer.parameters | optimizer.sharded).items()}
    kinds = {type(weight).__name__ for weight in optimizer.memory.first.layers[0].parameters()}
    local = sum(weight.numel() for weight in optimizer.parameters.values())
    network, gathered = optimizer.memory.first, []
    network.layers[0].mlp.register_forward_pre_hook(lambda mlp, _: gathered.append(next(mlp.parameters()).dtype))
    with torch.no_grad():
        network.hidden_states(network.probe)
    facts = {"weights": weights, "kinds": sorted(kinds), "local": local, "gathered": gathered[0]}
    torch.save(facts, f"rank-{common.process_rank()}.pt")
    deliver(*inputs)
common.deliver = witness
common.Run.begin = lambda *inputs, **named: (seen.append(inputs[1]), begin(*inputs, **named))
importlib.import_module(sys.argv[1]).main(sys.argv[2:])
assert not torch.distributed.is_initialized()
"""


def in_two_processes(script, preamble="", **options):
    Path("witness.py").write_text(preamble + WITNESS)
    tiny.finish(tiny.launch(Path("witness.py").resolve(), [script, *tiny.flags(**options)], processes=2))
    first, second = (torch.load(f"rank-{rank}.pt") for rank in (0, 1))
    tiny.assert_close(first["weights"], second["weights"], 0)
    assert (first["kinds"] == ["DTensor"]) == bool(options.get("shard"))
    assert (first["local"] < sum(weight.numel() for weight in first["weights"].values())) == (
        "DTensor" in first["kinds"]
    )


@pytest.mark.parametrize("shard", [None, True])
def test_dpo_gives_one_processs_curve(base, pairs, sft, shard):
    # 21 pairs in fives: the last batch leaves a process without any.
    options = {"base": base, "data": pairs, "sft_adapter": sft, "batch_size": 5, "eval_fraction": 0.01, "lr": 1e-3}
    options |= {"epochs": 2, "micro_batch_tokens": 70, "sft_weight": 0.1, "gradient_checkpointing": "on"}
    tiny.train(train_dpo, output="one", **options)
    in_two_processes("train_dpo", shard=shard, save_steps=6, **options)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert tiny.column(name) == pytest.approx(tiny.column(name, "one"), rel=1e-4, abs=1e-4)
    tiny.assert_close(tiny.logits(tiny.load(base, "out")), tiny.logits(tiny.load(base, "one")), 1e-3)
    if shard:
        tiny.assert_close(tiny.weights("out/checkpoint-10"), tiny.weights(), 0)
        tiny.copy_checkpoint("out", 6, "resumed")
        in_two_processes("train_dpo", shard=shard, output="resumed", **options)
        tiny.assert_same_run("resumed", "out")


@pytest.mark.parametrize("script", [train_sft, train_reward])
def test_sft_and_reward_training_give_one_processs_result(base, pairs, script):
    options = {"base": base, "data": pairs, "batch_size": 5, "eval_fraction": 0.01, "show_samples": None}
    tiny.train(script, output="one", **options)
    in_two_processes(script.__name__, **options)
    for name in ("loss", "grad_norm", "eval_loss", "lr"):
        assert tiny.column(name) == pytest.approx(tiny.column(name, "one"), rel=1e-4, abs=1e-4)
    tiny.assert_close(tiny.weights(), tiny.weights("one"), 1e-2)


@pytest.mark.parametrize("script", [train_sft, train_dpo])
def test_two_machines_give_one_processs_result(base, pairs, script):
    options = {"base": base, "data": pairs, "max_steps": 3}
    tiny.train(script, output="one", **options)
    for machine in tiny.launch_machines(f"{script.__name__}.py", tiny.flags(**options)):
        tiny.finish(machine)
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "one"), rel=1e-4)
    tiny.assert_close(tiny.weights(), tiny.weights("one"), 1e-2)


@pytest.mark.parametrize(("script", "size"), [(train_dpo, 8), (train_sft, 8), (train_grpo, 64), (train_ppo, 16)])
def test_the_default_batch_grows_with_the_processes(base, pairs, script, size, monkeypatch):
    monkeypatch.setattr(common, "process_count", lambda: 8)
    job = script.prepare(script.RECIPE.parse(tiny.flags(base=base, data=pairs)))
    assert job.options.training.batch_size == size


def test_grpo_keeps_a_group_in_one_process_and_samples_as_one_process_does(ppo):
    options = ppo | {"mini_batch_size": None, "samples_per_prompt": 3, "batch_size": 9, "eval_fraction": 0}
    in_two_processes("train_grpo", reward_function=f"{REWARDS}:logged", **options)
    first, second = (json.loads(Path(f"calls-{rank}.jsonl").read_text().splitlines()[0])[0] for rank in (0, 1))
    assert first + second == [prompt for prompt in (first[0], first[3], second[0]) for _ in range(3)]
    tiny.train(train_grpo, reward_function=f"{REWARDS}:logged", output="one", **options)
    both, one = (sorted(Path(output, "rollouts.jsonl").read_text().splitlines()) for output in ("out", "one"))
    assert len(both) == 18
    assert both == one


def test_distillation_gives_one_processs_result(base, pairs):
    options = {"base": base, "data": pairs, "teacher": tiny.save_model("teacher", seed=3), "max_new_tokens": 8}
    options |= {"batch_size": 5, "max_steps": 3, "lr": 1e-3, "eval_fraction": 0.01}  # a process has nothing held out
    tiny.train(train_distill, output="one", **options)
    in_two_processes("train_distill", **options)
    for name in ("kl", "grad_norm", "eval_kl", "eval_kl_start"):
        assert tiny.column(name) == pytest.approx(tiny.column(name, "one"), rel=1e-3)
    tiny.assert_close(tiny.weights(), tiny.weights("one"), 1e-2)


def test_episodes_of_several_turns_give_one_processs_result(base, pairs):
    options = {"base": base, "data": pairs, "environment": f"{scripted.__file__}:Parrot", "max_new_tokens": 200}
    options |= {"samples_per_prompt": 3, "batch_size": 9, "max_steps": 2, "lr": 1e-3, "eval_fraction": 0.01}
    tiny.train(train_grpo, output="one", **options)
    in_two_processes("train_grpo", **options)
    assert tiny.column("turns")[0] > 1
    for name in ("turns", "reward", "grad_norm", "eval_reward"):
        assert tiny.column(name) == pytest.approx(tiny.column(name, "one"), rel=1e-3)
    tiny.assert_close(tiny.weights(), tiny.weights("one"), 1e-2)


def test_ppo_samples_differ_and_statistics_span_the_processes(ppo):
    options = ppo | {"data": tiny.write_jsonl("one.jsonl", [{"prompt": "the cat"}]), "batch_size": 5, "lr": 1e-3}
    in_two_processes(
        "train_ppo", reward_function=f"{REWARDS}:logged", **(options | {"mini_batch_size": 5, "ppo_epochs": 1})
    )
    first, second = (json.loads(Path(f"calls-{rank}.jsonl").read_text().splitlines()[0])[1] for rank in (0, 1))
    assert len(set(first + second)) == 5
    line = tiny.metrics()[0]
    assert line["reward"] == pytest.approx(sum(map(len, first + second)) / 5)
    assert line["policy_loss"] == pytest.approx(0, abs=1e-5)  # the mean of advantages whitened over both


def test_sharded_ppo_equals_unsharded_ppo(ppo):
    options = ppo | {"reward_function": f"{REWARDS}:noisy", "full_finetune": True, "batch_size": 5}
    options["eval_fraction"] = 0.01  # one prompt, so that a process has none
    in_two_processes("train_ppo", output="whole", **options)
    in_two_processes("train_ppo", shard=True, micro_batch_tokens=40, show_samples=1, **options)
    for name in ("reward", "kl", "value_loss", "grad_norm", "eval_reward"):
        assert tiny.column(name) == pytest.approx(tiny.column(name, "whole"), rel=1e-3, abs=1e-4)
    tiny.assert_close(tiny.logits(tiny.load("out")), tiny.logits(tiny.load("whole")), 1e-3)


def test_a_sharded_full_finetune_in_bf16_gathers_in_bf16_and_keeps_fp32_weights(base, pairs):
    options = {"base": base, "data": pairs, "full_finetune": True, "dtype": "bfloat16", "max_steps": 3, "lr": 1e-3}
    tiny.train(train_dpo, output="one", **options)
    in_two_processes("train_dpo", shard=True, **options)
    assert tiny.column("margin")[0] == 0
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "one"), abs=0.02)
    seen = torch.load("rank-0.pt")
    assert {weight.dtype for weight in seen["weights"].values()} == {torch.float32}
    assert seen["gathered"] == torch.bfloat16


def test_a_sharded_weight_without_a_gradient_stays_as_it_is(base, pairs):
    with_unused_weight = """
import common
load_model = common.load_model
def load_with_unused(*inputs):
    model = load_model(*inputs)
    model.model.layers[0].input_layernorm.forward = lambda x: x
    return model
common.load_model = load_with_unused
"""
    in_two_processes("train_dpo", with_unused_weight, base=base, data=pairs, max_steps=1, **SHARDED_FULL_FINETUNE)
    assert torch.load("rank-0.pt")["weights"]["model.model.layers.0.input_layernorm.weight"].tolist() == [1] * 64


def test_a_sharded_full_finetune_copies_one_layer_at_a_time_out_of_the_mapped_checkpoint(pairs):
    count_copied_layers = """
import os, psutil, torch.distributed.fsdp as fsdp, common
fully_shard = fsdp.fully_shard
def is_copied(weight, maps):
    return not common.is_sharded(weight) and not any(start <= weight.data_ptr() < end for start, end in maps)
def shard(model, layers, *rest, shard=common.shard):
    def counting(module, **options):
        files = [each for each in psutil.Process().memory_maps(grouped=False) if each.path.endswith(".safetensors")]
        maps = [[int(bound, 16) for bound in each.addr.split("-")] for each in files]
        with open(f"copied-{os.environ['RANK']}", "a") as log:
            print(sum(is_copied(layer.mlp.up_proj.weight, maps) for layer in layers), file=log)
        fully_shard(module, **options)
    fsdp.fully_shard = counting
    shard(model, layers, *rest)
common.shard = shard
"""
    base = tiny.save_model("base", num_hidden_layers=3)
    tiny.load(base).bfloat16().save_pretrained("half")
    tiny.tokenizer().save_pretrained("half")
    options = {"base": "half", "data": pairs, "dtype": "bfloat16", "max_steps": 1}
    in_two_processes("train_dpo", count_copied_layers, **options, **SHARDED_FULL_FINETUNE)
    assert max(map(int, Path("copied-1").read_text().split())) == 1


def test_a_signal_to_one_process_saves_and_the_same_command_resumes(ppo, reward_adapter):
    options = ppo | {"reward_adapter": reward_adapter, "value_adapter": reward_adapter, "quantize": "nf4"}
    options |= {"max_steps": 12, "lr": 1e-3}
    in_two_processes("train_ppo_multiadapter", output="expected", **options)
    launcher = tiny.launch("train_ppo_multiadapter.py", tiny.flags(**options), processes=2)
    next(line for line in launcher.stdout if line.startswith("step 1/"))
    (second,) = (child for child in psutil.Process(launcher.pid).children() if child.environ().get("RANK") == "1")
    os.kill(second.pid, signal.SIGTERM)
    assert "The same command resumes" in tiny.finish(launcher, status=1)
    assert len(list(Path("out").glob("checkpoint-*"))) == 1
    assert not Path("out/README.md").exists()
    in_two_processes("train_ppo_multiadapter", **options)
    tiny.assert_same_run("out", "expected")


def test_sharding_that_cannot_work_is_refused(ppo, capsys):
    assert "needs several processes" in tiny.refusal(train_dpo, capsys, base=ppo["base"], data=ppo["data"], shard=True)
    printed = tiny.refusal(train_ppo, capsys, reward_function=f"{REWARDS}:noisy", shard=True, **ppo)
    assert "--shard is for --full-finetune" in printed


def test_machines_that_share_no_folder_are_refused_at_the_start(base, pairs):
    Path("run.py").write_text(
        "import os, common, train_sft\n"
        "os.mkdir(os.environ['RANK']), os.chdir(os.environ['RANK'])\n"
        "common.SHARING_SECONDS, common.load_model = 0.2, None\n"
        "train_sft.main()"
    )
    process = tiny.launch(Path("run.py").resolve(), tiny.flags(base=base, data=pairs), processes=2)
    assert "--output out is not one folder on all machines" in tiny.finish(process, status=1)
