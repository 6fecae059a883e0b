"""What earlier releases wrote, in today's form."""

import datetime
from pathlib import Path
from typing import Any

from src.model.sources import Source, context_length
from src.options import Options
from src.training.checkpoints import Settings

# What 0.2.0 wrote as its result.
FORMER_FILES = (
    *("adapter_config.json", "adapter_model.safetensors", "config.json", "generation_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", "tokenizer.json"),
    *("tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
# From the names in a checkpoint of up to 0.3.0 to today's.
RECIPE_STATE_NAMES = {
    "kl_coef": "kl_coef",
    "functions": "rewards_hash",
    "reference": "reference_log_probs",
    "first_scores": "start_scores",
    "first_responses": "start_responses",
}


def unlisted_files(folder: Path) -> list[str]:
    """Lists the result's files in a folder whose run.json has no list of files."""
    names = []
    for pattern in FORMER_FILES:
        names += [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]
    return names


def upgraded_settings(saved: Settings, options: Options, folder: Path) -> Settings:
    """Returns the content of a run.json, plus the entries that earlier releases didn't write.

    Up to 0.3.0, run.json lacked:
    - `exact_prompts`. True keeps the train/held-out split of that time, where only identical prompts stayed together.
    - `adds_template`. False keeps the tokens of that time, when a base without a chat template never got one.
    - "the edited script", the hash of a training script that the user has edited. None means unedited.

    Up to 0.2.0, run.json also lacked:
    - `date`, which a chat template prints as today's date. The day on which a run.json was last written stands in.
    - `defaults`, the flags that the user left unset. A flag counts as unset if it has 0.2.0's default value.
    """
    saved = {"exact_prompts": True, "adds_template": False, "the edited script": None} | saved
    if "defaults" in saved:
        return saved
    written = max(path.stat().st_mtime for path in folder.rglob("run.json"))  # each checkpoint has a copy
    defaults = [name for name, value in former_defaults(options).items() if saved.get(name) == value]
    return saved | {"date": datetime.date.fromtimestamp(written).isoformat(), "defaults": defaults}


def former_defaults(options: Options) -> Settings:
    """Returns the defaults of 0.2.0 that have changed since."""
    if options.recipe == "dpo":
        return {"--lr": 5e-6, "--eval-fraction": 0.05, "--quantize": "nf4"}
    if options.recipe == "dpo-tpu":
        return {"--lr": 5e-5}
    # The other recipes of 0.2.0 were the two kinds of PPO.
    config = Source.find(options.model.base, "--base", options.model).config
    rate = 3e-6 if options.model.full_finetune else 0.25 / config.hidden_size
    prompt_length = context_length(config) - options.values()["max_new_tokens"]
    return {"--lr": rate, "--eval-fraction": 0.05, "--max-prompt-length": prompt_length, "--reward-baseline": 0.0}


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a checkpoint's state.pt.

    Up to 0.3.0, state.pt lacked `step_size` (the learning rate's state) and `candidates` (the held-out scores and best
    weights). The recipe's state had a `peak_rate` only where the run had lowered its rate.
    """
    if "step_size" in state:
        return state
    former = state["recipe"]
    recipe = {new: former[old] for old, new in RECIPE_STATE_NAMES.items() if old in former}
    # The step at which the reward functions last changed was stored as a float.
    recipe["judged_from"] = int(former.get("judged_from", 0))
    lowered_rate = {"peak": former["peak_rate"]} if "peak_rate" in former else {}
    no_candidates: dict[str, Any] = {"scores": {}, "best": 0, "best_weights": None}
    return state | {"recipe": recipe, "step_size": lowered_rate, "candidates": no_candidates}
