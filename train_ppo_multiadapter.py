"""PPO whose policy, reference, reward and value are LoRA adapters on one 4-bit base, which is loaded once.

python train_ppo_multiadapter.py --base MODEL --data prompts.jsonl --reward-adapter reward --output out
"""

import functools
from collections.abc import Sequence

import train_ppo
from common import Outcome, Recipe, execute

DEFAULTS = {"max_new_tokens": 128, "temperature": 1.0, "kl_coef": 0.2, "adaptive_kl": True, "early_stop_kl": 0.1}
WITHOUT = (*train_ppo.RECIPE.without, "full_finetune", "shard", "value_model")  # flags that this script lacks
HELPS = train_ppo.HELPS | {
    "max_prompt_length": "tokens that a long prompt is cut to; by default 4096, or what the context leaves",
    "quantize": "of the base; by default nf4, or what --reward-adapter was trained with",
}
RECIPE = Recipe(
    "ppo-multiadapter", __doc__, train_ppo.GROUPS, train_ppo.DEFAULTS | DEFAULTS, without=WITHOUT, helps=HELPS
)


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    prepare = functools.partial(train_ppo.prepare, prompt_length=4096, quantize="nf4")
    return execute(RECIPE, argv, prepare, train_ppo.train)


if __name__ == "__main__":
    main()
