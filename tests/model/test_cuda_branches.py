"""The code that only a GPU reaches, on the CPU over stand-ins."""

import itertools
import json
import sys
import types
from pathlib import Path

import accelerate
import families
import pytest
import stand_ins
import tiny
import torch
import transformers
from references import compare, network_of, own_log_probs, prompts_and_draws, sampler_of

import common
import train_dpo
import train_grpo
import train_ppo

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests take these branches themselves")
NOISY = f"{tiny.ROOT}/tests/helpers/rewards.py:noisy"


@pytest.fixture
def gpu(monkeypatch):
    with stand_ins.gpu(monkeypatch) as state:
        yield state


def model_with_lora(kind):
    base = tiny.save_model("base", kind)
    return base, tiny.save_adapter(base, "lora", r=4, target_modules="all-linear")


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3"])
def test_flash_attention_and_fused_norms_give_the_models_gradients(gpu, kind, capsys):
    network = network_of(*(files := model_with_lora(kind)), "float16")
    assert "Going on without" not in capsys.readouterr().out
    assert network.layers[0].input_layernorm.forward.func is common.plain_norm
    gpu.calls.clear()
    compare(network, *files, 0.02)
    assert gpu.calls["forward"] == gpu.calls["backward"] > 0


@pytest.mark.parametrize("kind", ["nemotron_h", "falcon_h1", "qwen3_next", "gemma3_text", "gemma4_text", "gpt_oss"])
def test_every_kind_of_norm_is_fused_rightly_or_left_alone(gpu, kind, capsys):
    base = families.save("base", kind)
    adapter = tiny.save_adapter(base, "lora", r=4, target_modules=["q_proj"])
    compare(network_of(base, adapter), base, adapter, 1e-3)
    assert "Going on without" not in capsys.readouterr().out


@pytest.mark.parametrize("scale", [1.5, None])
def test_a_backward_pass_that_is_wrong_or_fails_is_turned_off(gpu, base, sft, scale, capsys):
    gpu.gradient_scale = scale
    network = network_of(base, sft, "float16")
    assert capsys.readouterr().out.count("Going on without flash attention") == 1
    gpu.calls.clear()
    compare(network, base, sft, 0.02)
    assert not gpu.calls


def assert_samples_are_the_models(base, adapter, count, dtype="float32"):
    prompts, draws = prompts_and_draws(count)
    responses = sampler_of(network_of(base, adapter, dtype))(prompts, draws)
    examples = [(prompt, [response.ids]) for prompt, response in zip(prompts, responses, strict=True)]
    expected = own_log_probs(tiny.load(base, adapter, attn_implementation="eager"), examples)
    tiny.assert_close(
        torch.cat([response.log_probs for response in responses]), expected, 1e-4 if dtype == "float32" else 0.02
    )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, "float32") for kind in ("llama", "gemma2", "gpt2", "qwen3_5_moe_text")]
    + [(kind, "float16") for kind in ("llama", "mistral")],
)
def test_a_replayed_graph_samples_from_the_model(gpu, kind, dtype, monkeypatch, capsys):
    monkeypatch.setattr(common, "SMALLEST_GRAPH", 2)
    assert_samples_are_the_models(*model_with_lora(kind), 70, dtype)
    waits = kind == "gpt2"  # its forward does
    printed = capsys.readouterr().out
    assert printed.count("Going on without") == printed.count("a step waits for the GPU") == waits
    assert gpu.calls["replay"] == 0 if waits else gpu.calls["replay"] > 15


@pytest.mark.parametrize("replay", [lambda _: None, None])
def test_a_graph_that_is_wrong_or_fails_is_turned_off(gpu, base, sft, replay, monkeypatch, capsys):
    monkeypatch.setattr(stand_ins.Graph, "replay", replay)
    assert_samples_are_the_models(base, sft, 8)
    assert capsys.readouterr().out.count("Going on without CUDA graphs") == 1


@pytest.mark.parametrize("broken", [["flash"], ["flash", "masked"]])
def test_a_decoding_kernel_that_is_wrong_gives_way_to_the_next(gpu, base, sft, broken, monkeypatch, capsys):
    for name in broken:
        kernel = getattr(common, f"{name}_attention")

        def with_wrong_sums(*inputs, kernel=kernel, **options):
            output, log_sum = kernel(*inputs, **options)
            return output, 0 * log_sum

        monkeypatch.setattr(common, f"{name}_attention", with_wrong_sums)
    assert_samples_are_the_models(base, sft, 8, "float16")
    assert capsys.readouterr().out.count("in decoding: its results differ by") == len(broken)
    assert gpu.calls["replay"]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_flash_linear_attention_is_used_only_if_its_gradients_are_right(gpu, is_wrong, monkeypatch, capsys):
    base, adapter = model_with_lora("qwen3_5_moe_text")
    own_rule, calls = transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.torch_chunk_gated_delta_rule, []

    def rule(query, key, value, g, beta, initial_state, cu_seqlens, **options):
        calls.append(None)
        value = value + is_wrong * (value - value.detach())
        parts = (part.split(cu_seqlens.diff().tolist(), 1) for part in (query, key, value, g, beta))
        states = itertools.repeat(None) if initial_state is None else initial_state[:, None]
        results = [own_rule(*own, initial_state=state, **options) for *own, state in zip(*parts, states, strict=False)]
        return torch.cat([output for output, _ in results], 1), torch.cat([state for _, state in results])

    fla = types.SimpleNamespace(__spec__=True, chunk_gated_delta_rule=rule)
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, fla)
    network = network_of(base, adapter)
    assert ("Going on without flash-linear-attention" in capsys.readouterr().out) == is_wrong
    calls.clear()
    compare(network, base, adapter, 1e-4)
    assert bool(calls) != is_wrong


@pytest.mark.parametrize("script", [train_ppo, train_grpo])
def test_rl_runs_in_fp16_with_every_fast_path(gpu, ppo, script):
    options = ppo | ({"mini_batch_size": None, "samples_per_prompt": 3} if script is train_grpo else {})
    lines = tiny.train(script, reward_function=NOISY, dtype="float16", **options)
    assert lines[-1]["sampler_gap"] < 0.02
    assert min(gpu.calls[name] for name in ("forward", "backward", "replay")) > 3


def test_an_overflow_skips_its_update_and_lowers_the_scale(gpu, base, pairs, monkeypatch):
    tiny.during_step(monkeypatch, 2, lambda _: setattr(gpu, "gradient_scale", torch.inf))
    scene = tiny.scene(train_dpo, base=base, data=pairs, dtype="float16", max_steps=2, save_steps=1, eval_fraction=0)
    assert scene.optimizer.scaler.get_scale() == 2**9
    tiny.assert_close(tiny.weights(), tiny.weights("out/checkpoint-1"), 0)


def test_an_fp16_process_without_examples_still_updates(base, pairs):
    optimizer = tiny.scene(train_dpo, trained=False, base=base, data=pairs, dtype="float16").optimizer
    for parameter in optimizer.parameters.values():
        parameter.grad = torch.full_like(parameter, 2.0**10 / optimizer.size**0.5)  # from the other processes
    assert optimizer.update(0.0, list)["grad_norm"] == pytest.approx(1, rel=1e-3)


@pytest.fixture
def no_working_memory(monkeypatch):
    monkeypatch.setattr(common, "WORKING_BYTES", 0)


@pytest.mark.parametrize(("free", "quantize"), [(2**30, "none"), (300_000, "nf4")])
def test_only_a_model_that_needs_it_is_quantized(gpu, base, pairs, free, quantize):
    gpu.free = free
    job = train_dpo.prepare(train_dpo.RECIPE.parse(["--base", base, "--data", pairs]))
    assert job.settings["--quantize"] == quantize


def test_a_resume_on_a_larger_gpu_stays_quantized(gpu, no_working_memory, base, pairs):
    options, gpu.free = {"base": base, "data": pairs, "quantize": None, "max_steps": 2}, 300_000
    tiny.interrupted(train_dpo, 1, **options)
    gpu.free = 80 * 2**30
    assert tiny.scene(train_dpo, **options).job.options.model.quantize == "nf4"


@pytest.mark.parametrize("last", [1, "cpu"])
def test_a_large_model_is_spread_over_the_gpus_and_never_to_the_host(
    gpu, no_working_memory, base, pairs, last, monkeypatch, capsys
):
    load, moved = transformers.AutoModelForCausalLM.from_pretrained, []

    class Hook(accelerate.hooks.ModelHook):
        def pre_forward(self, module, *inputs, **options):
            moved.append(module)
            return inputs, options

    def spread(name, device_map, max_memory, **options):
        assert (device_map, list(max_memory)) == ("balanced", [0, 1])
        model, report = load(name, **options)
        model.hf_device_map = {"model.layers.0": 0, "model.layers.1": last}
        accelerate.hooks.add_hook_to_module(model.model.norm, Hook())
        return model, report

    gpu.free, gpu.count = 400_000, 2
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", spread)
    options = {
        "base": base,
        "data": pairs,
        "reward_function": NOISY,
        "max_steps": 1,
        "max_new_tokens": 2,
        "batch_size": 2,
    }
    if last == "cpu":
        assert "doesn't fit on the GPUs" in tiny.refusal(train_ppo, capsys, **options)
    else:
        norm = tiny.scene(train_ppo, **options).policy.network.body.norm
        assert norm._old_forward.func is common.plain_norm
        assert len(moved) > 10
        assert not gpu.calls["replay"]


def test_no_recipe_mixes_tensors_of_the_host_and_of_the_device(base, pairs, reward_adapter):
    hybrid = tiny.save_model("hybrid", "qwen3_5_moe_text")
    sampled = {"max_new_tokens": 4, "batch_size": 8}
    recipes = [
        ("train_dpo", {"base": hybrid, "quantize": "nf4", "loss": "kto"}),
        ("train_sft", {"full_finetune": True, "show_samples": 1, "dtype": "float32"}),
        ("train_reward", {"show_samples": None}),
        ("train_grpo", {"base": hybrid, "reward_function": NOISY, "kl_coef": 0.1, "top_p": 0.9} | sampled),
        ("train_ppo", {"reward_model": reward_adapter} | sampled),
        ("train_distill", {"teacher": hybrid, "teacher_quantize": "nf4"} | sampled),
        ("train_ppo_multiadapter", {"reward_adapter": reward_adapter, "quantize": "nf4"} | sampled),
    ]
    shared = {"base": base, "data": pairs, "max_steps": 1, "dtype": "float16"}
    commands = [(script, tiny.flags(**(shared | own | {"output": script}))) for script, own in recipes]
    printed = tiny.finish(tiny.launch("tests/helpers/other_device.py", [json.dumps(commands)]))
    assert "Going on without" not in printed
    assert "one sequence a row" not in printed
    assert printed.count("on another device") == len(list(Path().glob("train_*/README.md"))) == len(recipes)
