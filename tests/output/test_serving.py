"""What a server gets: the adapter's scale, merged/ and the stop tokens."""

import json
from pathlib import Path

import families
import pytest
import safetensors.torch
import tiny
import torch
import transformers

import common
import train_dpo
import train_ppo


def read_json(*path):
    return json.loads(Path(*path).read_text())


@pytest.mark.parametrize("flag", [None, "adapter", "sft_adapter"])
def test_an_adapters_scale_is_alpha_over_r_alone(base, pairs, flag):
    patterns = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
    start = tiny.save_adapter(base, "start", target_modules=["q_proj", "up_proj"], **patterns)
    tiny.train(train_dpo, base=base, data=pairs, lr=1e-3, max_steps=2, merge=True, **({flag: start} if flag else {}))
    config, factors = read_json("out/adapter_config.json"), tiny.weights()
    assert (config["use_rslora"], config["rank_pattern"], config["alpha_pattern"]) == (False, {}, {})
    served = tiny.weights(base)
    for key in (key for key in factors if "lora_A" in key):
        assert len(factors[key]) == config["r"]
        update = config["lora_alpha"] / config["r"] * factors[key.replace("lora_A", "lora_B")] @ factors[key]
        served[key.removeprefix("base_model.model.").replace(".lora_A", "")] += update
    tiny.assert_close(tiny.weights("out/merged"), served, 1e-6)


def test_a_rescaled_adapter_trains_further_at_the_same_pace(base, pairs):
    start = tiny.save_adapter(base, "start", r=16, lora_alpha=16, use_rslora=True, target_modules=["q_proj"])
    options = {"base": base, "data": pairs, "max_steps": 3, "lr": 1e-3}
    tiny.train(train_dpo, adapter=start, output="plain", **(options | {"lr": 1e-12}))
    tiny.train(train_dpo, adapter=start, output="expected", **options)
    tiny.train(train_dpo, adapter="plain", **options)
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "expected"), abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_an_update_below_half_a_step(dtype):
    step = torch.finfo(dtype).eps
    weights = torch.tensor([1 + step / 10, -1 - 0.7 * step, 1.5]).repeat(20_000, 1)
    rounded = common.round_without_bias(weights, dtype, 0, "name")
    assert ((rounded.double() - weights).mean(0) / step).tolist() == pytest.approx([0, 0, 0], abs=0.01)
    assert (rounded - weights).abs().max() < step
    assert torch.equal(rounded, common.round_without_bias(weights, dtype, 0, "name"))
    assert not torch.equal(rounded, common.round_without_bias(weights, dtype, 1, "name"))


@pytest.mark.parametrize("whole", [False, True])
def test_a_small_update_survives_in_a_bf16_checkpoint(ppo, whole):
    base = families.save("base", "qwen2", torch.bfloat16)
    options = ppo | {"base": base, "reward_function": f"{tiny.ROOT}/tests/helpers/rewards.py:noisy", "lr": 2e-5}
    tiny.train(train_ppo, **options, **{"full_finetune" if whole else "merge": True})
    if whole:
        saved = torch.load("out/checkpoint-2/state.pt")["parameters"]
        exact = {name.removeprefix("policy."): weight for name, weight in saved.items()}
    else:
        exact = tiny.load(base, "out").merge_and_unload().cpu().state_dict()
    before, after = tiny.weights(base), tiny.weights("out" if whole else "out/merged")
    assert {weight.dtype for weight in after.values()} == {torch.bfloat16}
    wanted, nearest, written = (
        torch.cat([(side[key].float() - before[key].float()).flatten() for key in before])
        for side in (exact, {key: exact[key].bfloat16() for key in before}, after)
    )
    assert nearest @ wanted < 0.7 * wanted @ wanted
    assert float(written @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.15)


def test_merged_is_the_bases_own_checkpoint(pairs):
    base = Path(families.save("base", "qwen3_5", max_shard_size="100KB"))
    index = read_json(base, "model.safetensors.index.json")
    index["weight_map"]["mtp.fc.weight"] = "mtp.safetensors"
    safetensors.torch.save_file({"mtp.fc.weight": torch.ones(3)}, base / "mtp.safetensors")
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("tokenizer.model", "preprocessor_config.json", "LICENSE"):
        (base / name).write_text("{}")
    tiny.train(train_dpo, base=base, data=pairs, lr=1e-3, max_steps=2, merge=True)

    merged = Path("out/merged")
    assert {path.name for path in merged.iterdir()} == {path.name for path in base.iterdir()}
    assert read_json(merged, "model.safetensors.index.json")["weight_map"] == index["weight_map"]
    assert (merged / "config.json").read_bytes() == (base / "config.json").read_bytes()
    changed = set()
    for shard in base.glob("*.safetensors"):
        before, after = (safetensors.torch.load_file(folder / shard.name) for folder in (base, merged))
        changed |= {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key[17:].replace(".lora_A", "") for key in tiny.weights() if "lora_A" in key}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("llama", {"target_modules": ["v_proj"], "use_dora": True}),
        (
            "qwen3_moe",
            {"target_modules": ["v_proj"], "target_parameters": ["mlp.gate.weight", "mlp.experts.down_proj"]},
        ),
    ],
)
def test_other_kinds_of_layer_merge(pairs, kind, options):
    base = tiny.save_model("base", kind)
    if kind == "gpt2":
        torch.save(tiny.weights(base), "base/pytorch_model.bin")
        Path("base/model.safetensors").unlink()
    tiny.train(train_dpo, base=base, data=pairs, adapter=tiny.save_adapter(base, "lora", **options), merge=True)
    tiny.assert_close(tiny.logits(tiny.load("out/merged")), tiny.logits(tiny.load(base, "out")))


def test_the_trained_end_of_turn_stops_the_result(base, pairs, capsys):
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}")
    tiny.train(train_dpo, base=base, data=pairs, chat_template="t.jinja", max_steps=1, merge=True)
    names = tiny.run_loading_code(capsys)
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]
    for model in (names["model"], tiny.load("out/merged")):
        assert model.generation_config.eos_token_id == [2, 1]
    assert transformers.AutoTokenizer.from_pretrained("out/merged").eos_token == "<|im_start|>"
    assert "--max-lora-rank 32 " in Path("out/README.md").read_text()
