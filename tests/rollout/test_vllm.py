"""Sampling through a server: a small one that speaks vLLM's protocol and, where one is on the PATH, a real `vllm`."""

import json
import os
import shutil
import sys
import threading
import time
import types
from pathlib import Path

import fake_vllm
import httpx2
import numpy as np
import psutil
import pytest
import tiny
import torch
from references import own_log_probs

import common
import train_distill
import train_grpo
import train_ppo

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these servers are in float32 on the CPU")
REWARD = f"{tiny.ROOT}/tests/helpers/rewards.py:noisy"


@pytest.fixture
def options(base, pairs):
    options = {"base": base, "data": pairs, "reward_function": REWARD, "max_new_tokens": 6, "max_steps": 3}
    return options | {"batch_size": 8, "lr": 1e-2, "temperature": 0.8, "eval_fraction": 0.1}


@pytest.fixture
def server(base):
    with fake_vllm.Server(base) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("script", [train_grpo, train_ppo])
def test_each_step_samples_from_that_steps_adapter(server, options, sft, script):
    lines = tiny.train(script, vllm=server.url, sft_adapter=sft, **options)
    assert all(line["sampler_gap"] < 1e-4 and line["grad_norm"] > 0 for line in lines)
    assert len(set(server.requests)) == 5  # the trial, the start, and after each step
    assert (server.most_adapters, list(server.loaded)) == (1, [options["base"]])
    assert not list(Path("out").glob(".partial*"))


def test_overlap_is_one_step_behind_and_corrected_with_truncated_weights(server, options, monkeypatch):
    gradients = tiny.spy_on_gradients(monkeypatch)
    options |= {"vllm": server.url, "overlap": True, "save_steps": 1, "keep_checkpoints": 3, "max_grad_norm": 1e9}
    tiny.train(train_grpo, eval_steps=1, **options)
    options |= {"eval_fraction": 0, "output": "again", "temperature": 1.0, "lr": 3e-3}
    episodes = tiny.scene(train_grpo, **options).rollouts.latest
    assert server.most_adapters == 2

    sampler, model = (tiny.trainable(options["base"], f"again/checkpoint-{step}") for step in (1, 2))
    rewards = np.array([episode.reward for episode in episodes])
    advantages, all_weights = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4), []
    for episode, advantage in zip(episodes, advantages, strict=True):
        old, new = (own_log_probs(side, [episode.trajectory.example]).cpu() for side in (sampler, model))
        all_weights.append((new - old).detach().exp())
        tiny.assert_close(episode.response.log_probs, old.detach())
        loss = -advantage * (all_weights[-1].clamp(max=3) * new).sum()
        (loss / sum(each.trajectory.length for each in episodes)).backward()
    assert torch.cat(all_weights).std() > 0.1
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    tiny.assert_close(gradients[-1], expected, 1e-3)


@pytest.mark.parametrize("fault", ["adapter", "one layer", "temperature"])
def test_a_server_that_samples_from_another_policy_is_refused(server, options, fault, capsys):
    load, complete = server.load_lora_adapter, server.completions

    def load_badly(lora_name, lora_path):
        load(lora_name, lora_path)
        for name, weight in server.loaded[lora_name].named_parameters():
            if "lora_B" in name and (fault == "adapter" or "down_proj" in name):
                weight.data.zero_()

    if fault == "temperature":
        server.completions = lambda **body: complete(**body | {"temperature": 1.0})
    else:
        server.load_lora_adapter = load_badly
    assert "the server is off by" in tiny.refusal(train_grpo, capsys, vllm=server.url, **options)


def test_what_cannot_be_served_is_refused(server, options, capsys, monkeypatch):
    def refusal(**more):
        return tiny.refusal(train_grpo, capsys, **(options | {"vllm": server.url} | more))

    assert "--full-finetune" in refusal(full_finetune=True)
    assert "--quantize none" in refusal(quantize="nf4")
    assert "no program ./missing" in refusal(vllm="./missing")
    assert "did not start" in refusal(vllm=shutil.which("false"))
    with pytest.raises(common.UserError, match="in float32 on a GPU"):
        common.check_vllm_options(train_grpo.RECIPE.parse(tiny.flags(vllm=True)), None, torch.device("cuda"))
    server.key, server.longest = "secret", 20
    assert "VLLM_API_KEY" in refusal()
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert "Raise its --max-model-len" in refusal()


@pytest.mark.parametrize("fault", ["error", "hang"])
def test_a_failing_server_costs_no_finished_step(server, options, fault, monkeypatch):
    options["vllm"] = server.url
    tiny.train(train_grpo, output="expected", **options)
    released = threading.Event()

    def fail(**_):
        released.wait(60 if fault == "hang" else 0)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="vLLM has failed"):
        for name in ("PROGRESS_POLL_SECONDS", "CLOSING_SECONDS"):
            patch.setattr(common, name, 0.05)

        def break_server(_):
            patch.setattr(server, "completions", fail)
            patch.setattr(common, "STALL_SECONDS", 0.5)

        tiny.during_step(patch, 3, break_server)
        tiny.train(train_grpo, **options)
    released.set()
    assert Path("out/checkpoint-2").exists()
    tiny.train(train_grpo, **options)
    tiny.assert_same_run("out", "expected")


@pytest.fixture(params=["stand-in", "real"])
def program(request):
    if request.param == "real":
        return shutil.which("vllm") or pytest.skip("no vllm on the PATH")
    Path("vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {fake_vllm.__file__} "$@"\n')
    Path("vllm").chmod(0o755)
    return "./vllm"


def listeners(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return [(child, own.laddr) for child in family for own in child.net_connections() if own.status == "LISTEN"]


def test_our_own_server_is_private_is_started_again_and_dies_with_the_run(program, options):
    options |= {"base": tiny.save_model("base", head_dim=64), "max_steps": 10**6, "lr": 1e-4, "vllm": program}
    process = tiny.launch("train_grpo.py", tiny.flags(dtype="bfloat16", **options))

    def wait_for(text):
        assert any(line.startswith(text) for line in process.stdout), Path("out/vllm.log").read_text()

    try:
        wait_for("step 2/")
        assert {address.ip for _, address in listeners(process)} == {"127.0.0.1"}
        server, address = next(each for each in listeners(process) if str(each[1].port) in each[0].cmdline())
        assert httpx2.get(f"http://127.0.0.1:{address.port}/v1/models", trust_env=False).status_code == 401
        assert server.environ()["VLLM_NO_USAGE_STATS"] == "1"
        assert server.environ()["VLLM_API_KEY"] not in " ".join(server.cmdline()) + Path("out/vllm.log").read_text()
        server.kill()
        wait_for("vLLM has failed")
        wait_for("step ")
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.wait()
    deadline = time.monotonic() + 30
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in family):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert all(line["sampler_gap"] < 0.05 for line in tiny.metrics())


def test_an_earlier_servers_error_is_not_blamed_for_a_later_ones_end():
    Path("vllm.log").write_text("ValueError: of an earlier server\n")
    server = common.ServerProcess("echo", "model", [], {}, Path("vllm.log"))
    server.start()
    server.supervisor.wait()
    assert server.last_errors() == " ".join(server.command[1:])


def test_two_machines_share_one_server(server, options):
    options |= {
        "vllm": server.url,
        "batch_size": 16,
        "overlap": True,
        "reward_function": REWARD.replace("noisy", "logged"),
    }
    tiny.train(train_grpo, output="one", **options)
    for machine in tiny.launch_machines("train_grpo.py", tiny.flags(**options)):
        tiny.finish(machine)
    lines = (Path(output, "rollouts.jsonl").read_text().splitlines() for output in ("out", "one"))
    both, one = ([json.loads(line)["response"] for line in side] for side in lines)
    assert sorted(both) == sorted(one)


@pytest.mark.parametrize(
    ("visible", "trainers", "expected"),
    [("0,1,2,3,4,5,6,7", 4, ("4,5,6,7", "0.90")), ("3,5,6,7", 1, ("5,6", "0.90")), ("2,3", 2, ("2", "0.45"))],
)
def test_the_server_gets_the_spare_gpus_or_a_share_of_ours(visible, trainers, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible, "LOCAL_WORLD_SIZE": str(trainers)})
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60, 80))
    network = types.SimpleNamespace(device=torch.device("cuda:0"), model=None, config=tiny.config())
    flags, variables = common.server_placement(network)
    assert (variables["CUDA_VISIBLE_DEVICES"], flags[-1]) == expected
    phi = types.SimpleNamespace(num_attention_heads=40, num_key_value_heads=10)
    assert [common.splits_evenly(phi, gpus) for gpus in (2, 4, 20)] == [True, False, True]


def test_episodes_of_several_turns_and_distillation_go_through_the_server(server, options, base, sft, monkeypatch):
    monkeypatch.setattr(common, "stop_ids", lambda *_: [2, *range(100, 200)])
    environment = f"{tiny.ROOT}/tests/helpers/scripted.py:Parrot"
    options |= {"vllm": server.url, "reward_function": None, "max_steps": 2}
    lines = tiny.train(train_grpo, environment=environment, max_turns=3, **options | {"max_new_tokens": 64})
    assert all(line["sampler_gap"] < 1e-4 and line["turns"] > 2 for line in lines)
    lines = tiny.train(train_distill, teacher=sft, output="student", **options)
    assert all(line["sampler_gap"] < 1e-4 < line["kl"] for line in lines)


def test_a_greedy_evaluation_equals_the_built_in_engines(server, options, sft):
    options |= {"adapter": sft, "eval_only": True, "temperature": 0, "output": None, "batch_size": None}
    served, own = (train_grpo.main(tiny.flags(vllm=vllm, **options)).examples for vllm in (server.url, None))
    assert [line["episodes"][0]["response"] for line in served] == [line["episodes"][0]["response"] for line in own]


def test_a_batch_that_fails_again_after_a_restart_ends_the_run(server, options, monkeypatch):
    def failing_slowly(**_):
        time.sleep(0.3)
        raise MemoryError

    def start_again(own):
        own.starts += 1
        assert own.starts < 5

    def break_the_server(_):
        server.completions = failing_slowly
        own = types.SimpleNamespace(stop=dict, log="vllm.log", last_errors=str)
        monkeypatch.setattr(common.VllmServer, "start", start_again)
        monkeypatch.setattr(common.VllmServer, "process", property(lambda _: own), raising=False)

    tiny.during_step(monkeypatch, 2, break_the_server)
    with pytest.raises(SystemExit, match="vLLM has failed"):
        tiny.train(train_grpo, vllm=server.url, **options)
