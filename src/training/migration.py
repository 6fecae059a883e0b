"""What earlier releases wrote, in today's form."""

from typing import Any

RECIPE_STATE_NAMES = {
    "kl_coef": "kl_coef",
    "functions": "rewards_hash",
    "reference": "reference_log_probs",
    "first_scores": "start_scores",
    "first_responses": "start_responses",
}


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state.pt. Up to 0.3.0 it held no measured rate, and no scores of single examples."""
    if "step_size" in state:
        return state
    former = state["recipe"]
    recipe = {name: former[key] for key, name in RECIPE_STATE_NAMES.items() if key in former}
    recipe["judged_from"] = int(former.get("judged_from", 0))
    lowered_rate = {"peak": former["peak_rate"]} if "peak_rate" in former else {}
    no_candidates: dict[str, Any] = {"scores": {}, "best": 0, "best_weights": None}
    return state | {"recipe": recipe, "step_size": lowered_rate, "candidates": no_candidates}
