"""--eval-only: the figures of one model or of several, side by side."""

import gc
from collections.abc import Callable, Mapping
from pathlib import Path

from src.devices import leave_processes, on_main
from src.errors import UserError, blame, say
from src.options import Options
from src.recipe.answers import write_example_lines
from src.recipe.finishing import Outcome
from src.training.checkpoints import read_settings
from src.training.evaluation import Gain


def options_for(name: str, options: Options) -> Options:
    """A folder with a whole model, such as merged/, takes the place of the base."""
    if Path(name, "config.json").exists() and not Path(name, "adapter_config.json").exists():
        return options.replace(base=name, adapter=None, sft_adapter=None)
    return options.replace(adapter=name)


def change(before: list[float], after: list[float], sign: int) -> str:
    if len(before) != len(after):  # their templates have dropped other records
        return "other examples"
    if before == after:
        return ""
    gain = Gain.between(before, after)
    return f"{sign * gain.mean:+.4f} ± {gain.error:.4f}"


def comparison(outcomes: Mapping[str, Outcome]) -> str:
    """A table of each model's figure, and of its differences, example by example, from its start and from the first."""
    evaluations = {name: outcome.evaluation for name, outcome in outcomes.items() if outcome.evaluation}
    first_name, first = next(iter(evaluations.items()))
    metric = next(name for name in ("reward", "loss", "kl") if name in first.metrics)
    sign = 1 if metric == "reward" else -1
    rows: list[tuple[str, ...]] = [("model", metric, "against the start", f"against {first_name}")]
    for name, each in evaluations.items():
        from_start = change(each.start_scores, each.scores, sign)
        from_first = change(first.scores, each.scores, sign)
        rows.append((name, f"{each.metrics[metric]:.4f}", from_start, from_first))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def evaluate_models(options: Options, evaluate: Callable[[Options], Outcome]) -> Outcome:
    """Evaluates each --adapter, or else the base. Returns the first one's outcome, with all models' examples."""
    folder = Path(options.output.output) if options.output.output else None
    if folder:
        if read_settings(folder):
            raise UserError(f"--output {folder} holds a run, with an evaluation of its own. Name another folder.")
        with blame(f"--output {folder}"):
            folder.mkdir(parents=True, exist_ok=True)

    model = options.model
    if model.adapter:
        each = {name: options_for(name, options) for name in (model.adapter, *model.further_adapters)}
    else:
        each = {model.sft_adapter or model.base: options}
    outcomes = {}
    for name, own in each.items():
        say(f"Evaluating {name}.")
        outcomes[name] = evaluate(own)
        gc.collect()  # frees its weights for the next
    if len(outcomes) > 1:
        say(f"\n{comparison(outcomes)}")

    examples = [{"model": name, **line} for name, outcome in outcomes.items() for line in outcome.examples]
    if folder:
        on_main(lambda: write_example_lines(folder, examples))
    leave_processes()
    return next(iter(outcomes.values()))._replace(folder=folder, examples=examples)
