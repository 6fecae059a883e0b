"""What earlier releases wrote, in today's form."""

from typing import Any


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state.pt. Up to 0.3.0 it held no measured rate, and no scores of single examples."""
    if "step_size" in state:
        return state
    recipe = dict(state["recipe"])
    recipe.pop("start", None)  # SFT's starting loss, as a mean
    lowered_rate = {"peak": recipe.pop("peak_rate")} if "peak_rate" in recipe else {}
    no_candidates: dict[str, Any] = {"scores": {}, "best": 0, "best_weights": None}
    return state | {"recipe": recipe, "step_size": lowered_rate, "candidates": no_candidates}
