"""The flags of the runs in tests/released."""

SHARED = {"base": "base", "data": "pairs.jsonl", "max_steps": 4, "save_steps": 2, "lr": 1e-2, "lora_r": 2}
SHARED |= {"lora_targets": "q_proj,down_proj", "batch_size": 4}
PPO = {"max_new_tokens": 6, "mini_batch_size": 2}
RUNS = {
    "train_dpo": SHARED | {"sft_adapter": "sft"},
    "train_ppo": SHARED | PPO | {"reward_model": "reward", "value_model": "reward"},
    "train_ppo_multiadapter": SHARED | PPO | {"reward_adapter": "reward"},
}
DEFAULT_RATE = SHARED | {"lr": None}
FUNCTION = {"max_new_tokens": 6, "reward_function": "rewards.py:letter_a"}
RUNS |= {
    "0.3.0/train_sft": DEFAULT_RATE,
    "0.3.0/train_reward": DEFAULT_RATE | {"sft_adapter": "sft", "show_samples": None},
    "0.3.0/train_dpo": DEFAULT_RATE,
    "0.3.0/train_grpo": DEFAULT_RATE | FUNCTION | {"samples_per_prompt": 2},
    "0.3.0/train_ppo": DEFAULT_RATE | FUNCTION | {"mini_batch_size": 2},
}
