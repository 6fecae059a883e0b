"""Each model family from its checkpoint to the saved result, against the model's own forward."""

from pathlib import Path

import families
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from references import own_margin

import train_dpo
import train_ppo

REWARD = f"{tiny.ROOT}/tests/helpers/rewards.py:noisy"


@pytest.mark.parametrize("kind", families.ALL)
def test_a_family_trains_and_its_saved_result_is_the_trained_model(kind, capsys):
    from chats import encode

    base, auto = families.save("base", kind), families.auto_class(kind)
    records = tiny.random_pairs(8)
    data, held_out = tiny.write_jsonl("pairs.jsonl", records[:4]), tiny.write_jsonl("held.jsonl", records[4:])
    options = {"base": base, "data": data, "max_steps": 1, "lr": 1e-3, "lora_r": 4, "gradient_checkpointing": "on"}
    (line,) = tiny.train(train_dpo, eval_data=held_out, merge=True, **options)
    assert ("one sequence a row" in capsys.readouterr().out) == (kind in (*families.UNPACKED, "llama4"))
    plain, adapted, merged = (
        tiny.load(*source, auto=auto, attn_implementation="eager") for source in ([base], [base, "out"], ["out/merged"])
    )
    assert abs(line["eval_margin"]) > 1e-3
    assert line["eval_margin"] == pytest.approx(own_margin(adapted, plain, encode(held_out)), rel=1e-3, abs=1e-5)
    tiny.assert_close(tiny.logits(merged), tiny.logits(adapted))
    shapes = [{key: value.shape for key, value in tiny.weights(side).items()} for side in (base, "out/merged")]
    assert shapes[0] == shapes[1]
    assert [key for key in tiny.weights() if "vis" in key] == []

    options |= {"reward_function": REWARD, "max_new_tokens": 12, "batch_size": 4, "ppo_epochs": 1, "lr": 1e-12}
    for flag in ("adapter", "sft_adapter"):
        (line,) = tiny.train(train_ppo, output=flag, eval_fraction=0, **options, **{flag: "out"})
        assert line["sampler_gap"] < 1e-4
        assert line["grad_norm"] > 0
        tiny.assert_close(tiny.logits(tiny.load(base, flag, auto)), tiny.logits(adapted))


def test_gradients_pass_through_sinks_shared_keys_and_both_ropes():
    from references import compare, network_of, plan

    for kind in ("gpt_oss", "gemma4_text", "phi3"):
        base = families.save(kind, kind)
        adapter = tiny.save_adapter(base, f"{kind}-lora", r=4, target_modules=["o_proj", "k_proj", "qkv_proj"])
        network = network_of(base, adapter)
        plan(network, gradient_checkpointing="on")
        compare(network, base, adapter, 1e-4)


@pytest.mark.parametrize("kind", ["bert", "t5", "xlnet"])
def test_a_model_that_cannot_work_gets_one_message(pairs, kind, capsys):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    sizes = {"d_model": 32, "n_layer": 1, "n_head": 2} if kind == "xlnet" else sizes
    config = transformers.AutoConfig.for_model(kind, vocab_size=tiny.VOCABULARY, **sizes)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    assert tiny.refusal(train_dpo, capsys, base="base", data=pairs).count("error: ") == 1
    assert not Path("out/metrics.jsonl").exists()


def quantize_files(base, method, convert):
    weights = {}
    for key, weight in tiny.weights(base).items():
        weights |= convert(key, weight) or {key: weight}
    safetensors.torch.save_file(weights, f"{base}/model.safetensors", {"format": "pt"})
    config = transformers.AutoConfig.from_pretrained(base)
    config.quantization_config = method
    config.save_pretrained(base)


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_formats_without_a_backward_pass_are_dequantized(pairs, method, capsys):
    def fp8(key, weight):
        scales = torch.full([size // 32 for size in weight.shape], 1 / 64)
        return "_proj" in key and {key: (64 * weight).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}

    def mxfp4(key, weight):
        if key.endswith("_proj"):
            blocks = torch.randint(256, (len(weight), weight.shape[2], weight.shape[1] // 32, 16), dtype=torch.uint8)
            return {f"{key}_blocks": blocks, f"{key}_scales": torch.full(blocks.shape[:3], 122, dtype=torch.uint8)}

    base = families.save("base", "qwen2" if method == "fp8" else "gpt_oss", torch.bfloat16)
    settings = {"quant_method": method} | ({"weight_block_size": [32, 32]} if method == "fp8" else {})
    quantize_files(base, settings, fp8 if method == "fp8" else mxfp4)
    options = {"quantize": "nf4", "dtype": "bfloat16", "merge": method == "mxfp4" or None}
    lines = tiny.train(train_dpo, base=base, data=pairs, lr=1e-3, **options)
    names = tiny.run_loading_code(capsys)
    assert f"is stored in {method}" in names["printed"]
    assert {weight.dtype for name, weight in names["base"].named_parameters() if "lora_" not in name} == {
        torch.bfloat16
    }
    assert lines[-1]["eval_loss"] < 0.68
    if method == "mxfp4":
        before, after = tiny.weights(base), tiny.weights("out/merged")
        assert {key.split(".")[3] for key in before if not torch.equal(before[key], after[key])} == {"self_attn"}
