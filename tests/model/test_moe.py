"""A Qwen3.5-MoE checkpoint in its multimodal layout, with NF4 experts."""

from pathlib import Path

import bitsandbytes
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from references import gradients, network_of, own_log_probs, plan, random_examples

import common
import train_dpo
import train_ppo
import train_ppo_multiadapter

MULTIMODAL = transformers.AutoModelForImageTextToText


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "moe"
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5MoeConfig(text_config=tiny.config("qwen3_5_moe_text").to_dict(), vision_config=vision)
    torch.manual_seed(0)
    MULTIMODAL.from_config(config).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)


def test_experts_take_4_5_bits_and_give_the_dequantized_models_gradients(moe):
    adapter = tiny.save_adapter(moe, "lora", MULTIMODAL, r=4, target_modules=["q_proj", "in_proj_qkv", "out_proj"])
    network, dense = network_of(moe, adapter, quantize="nf4"), tiny.load(moe, auto=MULTIMODAL)
    for name, weight in dense.named_parameters():
        owner = network.model.get_submodule(name.rpartition(".")[0])
        owner = getattr(owner, "base_layer", owner)
        if ".experts." in name:
            stack = owner.parametrizations[name.rpartition(".")[2]]
            assert 8 * (stack.original.nbytes + stack[0].quant_state.absmax.nbytes) / weight.numel() == 4.5
            tiny.assert_close(stack(), weight, 0.2)
            weight.data = stack()
        elif isinstance(owner, bitsandbytes.nn.Linear4bit):
            weight.data = bitsandbytes.functional.dequantize_4bit(owner.weight.data, owner.weight.quant_state)
    dense = peft.PeftModel.from_pretrained(dense, adapter, is_trainable=True)
    examples = random_examples(0)
    expected = gradients(dense, own_log_probs(dense, examples))
    for checkpointing in ("off", "on"):
        plan(network, gradient_checkpointing=checkpointing)
        network.model.zero_grad()
        tiny.assert_close(gradients(network.model, network.score(examples).log_probs), expected)


@pytest.mark.parametrize("flag", ["adapter", "sft_adapter"])
@pytest.mark.parametrize("auto", [MULTIMODAL, transformers.AutoModelForCausalLM])
def test_an_adapter_of_either_class_loads_and_the_result_works_or_raises(moe, pairs, auto, flag):
    start = tiny.save_adapter(moe, "start", auto, target_modules=r".*layers.*\.(q_proj|in_proj_qkv)|lm_head")
    tiny.train(train_dpo, base=moe, data=pairs, max_steps=1, lr=1e-12, **{flag: start})
    expected = tiny.logits(tiny.load(moe, start, auto))
    assert not torch.allclose(expected, tiny.logits(tiny.load(moe)), atol=1e-2)
    tiny.assert_close(tiny.logits(tiny.load(moe, "out", MULTIMODAL)), expected)
    with pytest.raises(ValueError, match="arget"):  # the loading line of 0.2.0
        tiny.load(moe, "out")
    mapping = {r"^model\.layers\.": "model.language_model.layers."}  # and that of its docs
    multimodal = peft.PeftModel.from_pretrained(tiny.load(moe, auto=MULTIMODAL), "out", key_mapping=mapping)
    tiny.assert_close(tiny.logits(multimodal), expected)


@pytest.mark.parametrize("script", [train_dpo, train_ppo, train_ppo_multiadapter])
def test_every_gpu_script_trains_it_in_nf4(moe, ppo, script):
    reward = Path(tiny.save_adapter(moe, "reward", target_modules=["q_proj"]), "adapter_model.safetensors")
    safetensors.torch.save_file(tiny.weights("reward") | {common.HEAD_KEY: torch.randn(1, 64)}, reward)
    options = {
        train_dpo: {"data": ppo["data"], "max_steps": 2},
        train_ppo: ppo | {"reward_model": "reward", "value_model": "reward"},
        train_ppo_multiadapter: ppo | {"reward_adapter": "reward"},
    }[script]
    lines = tiny.train(script, **(options | {"base": moe, "quantize": "nf4", "dtype": "bfloat16", "lr": 1e-3}))
    assert lines[-1]["grad_norm"] > 0
    assert not torch.allclose(tiny.logits(tiny.load(moe, "out", MULTIMODAL)), tiny.logits(tiny.load(moe)), atol=1e-3)


def test_an_already_quantized_checkpoint_loads(base, pairs, capsys):
    tiny.load(base, quantization_config=common.nf4_config(torch.float32)).save_pretrained("quantized")
    tiny.tokenizer().save_pretrained("quantized")
    options = {"data": pairs, "lr": 1e-3, "quantize": "nf4"}
    tiny.train(train_dpo, base=base, output="expected", **options)
    tiny.train(train_dpo, base="quantized", **options)
    assert tiny.column("loss") == pytest.approx(tiny.column("loss", "expected"), abs=1e-4)
    assert "--merge needs an unquantized" in tiny.refusal(train_dpo, capsys, base="quantized", merge=True, **options)


def test_a_quantized_multimodal_checkpoint_is_known_as_quantized(moe, pairs, capsys):
    config = transformers.AutoConfig.from_pretrained(moe)
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained("quantized")
    assert "--merge needs an unquantized" in tiny.refusal(train_dpo, capsys, base="quantized", data=pairs, merge=True)


def test_linear_attention_computes_no_padding(moe):
    network, tokens = network_of(moe, tiny.save_adapter(moe, "lora", target_modules=["q_proj"])), []
    network.layers[0].linear_attn.in_proj_qkv.register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[:2]))
    network.score([network.random_example(70, 2, 40), network.random_example(5, 3, 2)])
    assert tokens == [(1, 70 + 1 + 39 + 5 + 2 + 1)]


def test_dequantized_experts_are_not_kept_for_the_backward_pass(moe):
    network = network_of(moe, tiny.save_adapter(moe, "lora", target_modules=["in_proj_qkv"]), quantize="nf4")
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(sorted(saved.shape)), lambda _: None):
        network.hidden_states([network.random_example(9, 2)])
    assert shapes
    assert [4, 64, 128] not in shapes


@torch.no_grad()
def test_a_few_tokens_dequantize_only_their_own_experts(moe, monkeypatch):
    network = network_of(moe, tiny.save_adapter(moe, "lora", target_modules=["q_proj"]), quantize="nf4")
    experts, stacks, dequantize = network.layers[0].mlp.experts, [], bitsandbytes.functional.dequantize_4bit
    monkeypatch.setattr(
        bitsandbytes.functional, "dequantize_4bit", lambda *x: stacks.append(x[1].shape[0]) or dequantize(*x)
    )
    inputs = torch.randn(2, 64), torch.tensor([[3, 1], [0, 2]]), torch.rand(2, 2)
    expected = experts(*(part.to(tiny.DEVICE) for part in inputs))
    tiny.assert_close(experts(*(part[:1].to(tiny.DEVICE) for part in inputs)), expected[:1])
    assert stacks == [4, 4, 2, 2]


def test_an_expert_loras_gain_is_its_scale_times_its_rank_whatever_the_number_of_experts():
    base = tiny.save_model("base", "qwen3_5_moe_text")
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    peft.get_peft_model(tiny.load(base), config).save_pretrained("lora")
    options = common.ModelOptions(base=base, adapter="lora")
    assert common.Start.read(options).gain(options) == pytest.approx(8, rel=0.1)
