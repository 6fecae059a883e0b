"""What src/patches.py relies on. A failure here means that a library has changed, and a patch must follow or go."""

import inspect

import accelerate
import bitsandbytes
import peft
import pytest
import tiny
import torch
import transformers
from peft.utils import transformers_weight_conversion
from references import network_of
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

import common


def test_accelerate_still_calls_the_replaced_forward_after_its_hook():
    layer = accelerate.hooks.add_hook_to_module(torch.nn.Identity(), accelerate.hooks.ModelHook())
    hooked = layer.forward
    common.replace_forward(layer, lambda x: x + 1)
    assert (layer.forward, layer(1)) == (hooked, 2)


def test_layers_still_look_their_functions_up_by_name():
    assert "apply_rotary_pos_emb(" in inspect.getsource(modeling_llama.LlamaAttention)
    source = inspect.getsource(modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet)
    assert "causal_conv1d_forward(" in source
    assert "torch_chunk_gated_delta_rule(" in source


def test_other_models_of_the_process_keep_their_own_functions(base, sft, monkeypatch):
    network, calls, rotate = network_of(base, sft), [], common.rotate
    monkeypatch.setattr(common, "rotate", lambda *inputs: calls.append(None) or rotate(*inputs))
    tiny.logits(tiny.load(base))
    assert not calls
    network.score(network.probe)
    assert len(calls) == 2 * len(network.layers)  # for the queries, and for the keys


def test_the_nf4_quantizer_still_cannot_be_registered_again():
    with pytest.raises(ValueError, match="already registered"):
        transformers.quantizers.register_quantizer("bitsandbytes_4bit")(common.ExpertQuantizer)


def test_peft_still_has_the_functions_that_are_replaced():
    assert "_convert_peft_config_moe(" in inspect.getsource(
        transformers_weight_conversion.convert_peft_config_for_transformers
    )
    source = inspect.getsource(peft.tuners.lora.model.LoraModel)
    assert "is_bnb_available()" in source
    assert "is_bnb_4bit_available()" in source


def test_pefts_own_switch_still_changes_what_trains_and_ours_does_not(base):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny.load(base), config)
    model.add_adapter("frozen", config)
    layer = model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")
    common.set_active_adapters(layer, ["frozen"])
    assert layer.active_adapters == ["frozen"]
    assert layer.lora_A["default"].weight.requires_grad
    assert common.saved_copies(model.get_output_embeddings()) == {"default", "frozen"}
    model.set_adapter("frozen")
    assert not layer.lora_A["default"].weight.requires_grad


def test_bitsandbytes_still_repacks_weights_and_asks_the_hub_for_a_kernel():
    assert "support_avx512bf16_for_cpu" in inspect.getsource(bitsandbytes.nn.Linear4bit.forward)
    assert "get_kernel(" in inspect.getsource(bitsandbytes.backends.cpu.ops)


def test_torchs_flash_op_still_takes_these_arguments():
    names = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    assert names[:7] == ["query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    assert {"scale", "window_size_left", "window_size_right", "seqused_k"} <= set(names)


def test_masked_attention_gives_the_log_sum_of_its_scores():
    query, key, value = torch.randn(3, 2, 2, 16, 8, generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)
    mask = common.segment_mask(16, 0, None, query.dtype, query.device)[None, None]
    scores = 0.5 * query @ key.mT + mask
    output, log_sum = common.masked_attention(query, key, value, mask, 0.5)
    tiny.assert_close(output, scores.softmax(-1) @ value)
    tiny.assert_close(log_sum, scores.logsumexp(-1))


def test_a_prepacked_weight_gives_the_plain_product():
    weight, x = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
    tiny.assert_close(common.prepacked_linear(weight, x[0], 32)(x), x @ weight.T + x[0])
