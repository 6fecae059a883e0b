"""What a user may have meant by a flag that doesn't exist."""

import difflib
from collections.abc import Collection

from src.flags import spelled

LEAST_LIKENESS = 0.6
# Maps TRL's names to ours. A key may hold several TRL names, separated by spaces.
TRL_NAMES = {
    "model_name_or_path model": "base",
    "dataset_name dataset": "data",
    "dataset_config": "data_config",
    "dataset_train_split": "split",
    "dataset_test_split": "eval_split",
    "output_dir resume_from_checkpoint": "output",
    "per_device_train_batch_size gradient_accumulation_steps": "batch_size",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_schedule",
    "warmup_steps warmup_ratio": "warmup",
    "num_train_epochs": "epochs",
    "total_episodes": "max_steps",
    "bf16 fp16 torch_dtype": "dtype",
    "load_in_4bit": "quantize",
    "activation_checkpointing": "gradient_checkpointing",
    "use_rslora": "rslora",
    "lora_target_modules": "lora_targets",
    "save_total_limit": "keep_checkpoints",
    "push_to_hub hub_model_id": "hub_repo",
    "max_seq_length": "max_length",
    "chat_template_path": "chat_template",
    "chat_template_kwargs": "template_options",
    "loss_type importance_sampling_level": "loss",
    "center_rewards_coefficient": "center_weight",
    "undesirable_weight": "bad_weight",
    "simpo_gamma": "simpo_margin",
    "reward_funcs": "reward_function",
    "reward_model_name_or_path reward_model_path": "reward_model",
    "num_generations": "samples_per_prompt",
    "max_completion_length response_length": "max_new_tokens",
    "num_iterations num_ppo_epochs": "ppo_epochs",
    "num_mini_batches": "mini_batch_size",
    "beta": "kl_coef",
    "epsilon cliprange": "clip",
    "epsilon_high": "clip_high",
    "mask_truncated_completions": "mask_cut_off",
    "use_vllm vllm_server_base_url": "vllm",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "max_turns",
    "teacher_model_name_or_path": "teacher",
    "lam": "gae_lambda",
    "cliprange_value": "value_clip",
    "vf_coef": "value_weight",
}


def unknown_flag(given: str, known: Collection[str]) -> str:
    """Returns a message that suggests the `known` field whose name, ours or TRL's, is nearest to `given`."""
    name = given.lstrip("-").replace("-", "_")
    meanings: dict[str, str] = {}
    for trl_names, ours in TRL_NAMES.items():
        if ours in known:
            meanings |= dict.fromkeys(trl_names.split(), ours)
    meanings |= {ours: ours for ours in known}
    nearest = difflib.get_close_matches(name, meanings, n=1, cutoff=LEAST_LIKENESS)
    if not nearest:
        return f"this script has no flag {given}. --help lists those that it has."
    return f"this script has no flag {given}. Did you mean {spelled(meanings[nearest[0]])}?"
