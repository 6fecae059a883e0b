"""Tiny configurations of the model families that people train, and the forward pass that each must get."""

import tiny
import torch
import transformers
from tiny import DENSE, EXPERTS

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
WINDOWED = DENSE | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
LOCAL_EXPERTS = DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = DENSE | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {key: value for key, value in ROUTED.items() if key != "head_dim"} | {"num_key_value_heads": 4}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= DENSE | {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16}
GEMMA4 = WINDOWED | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA4 |= {"global_head_dim": 32, "vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
LLAMA4 = LOCAL_EXPERTS | {"intermediate_size_mlp": 128, "attention_chunk_size": 16, "no_rope_layers": [1, 0]}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
NO_GROUPS = {"num_attention_heads": 4, "intermediate_size": 128, "max_position_embeddings": 512}

PACKED = {
    **dict.fromkeys(["qwen2", "gemma", "phi", "olmo2", "cohere", "glm4", "smollm3", "starcoder2", "apertus"], DENSE),
    **dict.fromkeys(["ernie4_5", "seed_oss", "hunyuan_v1_dense", "ministral3"], DENSE),
    **dict.fromkeys(["gemma3_text", "olmo3", "cohere2", "exaone4"], WINDOWED),
    **dict.fromkeys(["mixtral", "granitemoe", "minimax_m2"], LOCAL_EXPERTS),
    **dict.fromkeys(["gpt_neox", "opt"], NO_GROUPS),
    "olmoe": DENSE | EXPERTS,
    "glm4_moe": ROUTED,
    "deepseek_v3": LATENT,
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma4_text": GEMMA4,
    "gpt_oss": WINDOWED | LOCAL_EXPERTS,
    "phi3": DENSE | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24},
}
UNPACKED = {
    "llama4_text": LLAMA4,
    "nemotron_h": ROUTED
    | {"layers_block_type": ["linear_attention", "full_attention", "moe"], "num_hidden_layers": 3, "n_groups": 1}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 4, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 64},
    "falcon_h1": DENSE | MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": LOCAL_EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64},
    "falcon": {"num_attention_heads": 4},
    "bloom": {"n_head": 4},
}
MULTIMODAL = {  # the text model and the vision tower
    "qwen3_5": (DELTA, QWEN_TOWER),
    "qwen3_vl": (DENSE | {"rope_parameters": MROPE}, QWEN_TOWER | {"deepstack_visual_indexes": []}),
    "gemma3": (WINDOWED, TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": (GEMMA4, TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "mistral3": (DENSE | {"model_type": "mistral"}, TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "llama4": (LLAMA4, TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}),
}
ALL = [*PACKED, *UNPACKED, *MULTIMODAL]


def auto_class(kind):
    return transformers.AutoModelForImageTextToText if kind in MULTIMODAL else transformers.AutoModelForCausalLM


def save(path, kind, dtype=torch.float32, **saving):
    if kind in MULTIMODAL:
        text, tower = MULTIMODAL[kind]
        config = transformers.AutoConfig.for_model(kind, text_config=tiny.SIZES | text, vision_config=dict(tower))
    else:
        config = transformers.AutoConfig.for_model(kind, **(tiny.SIZES | (PACKED | UNPACKED)[kind]))
    torch.manual_seed(0)
    auto_class(kind).from_config(config).to(dtype).save_pretrained(path, **saving)
    tiny.tokenizer().save_pretrained(path)
    return str(path)
