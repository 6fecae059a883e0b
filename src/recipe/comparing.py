"""--eval-only: the figures of one model or of several, side by side.

A model's start is what it was trained from. LIKELIHOOD_ACCURACY is DPO's one metric that needs no reference model:
how often the chosen answer is the likelier one.
"""

import gc
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from src.devices import leave_processes, on_main
from src.errors import UserError, blame, say
from src.options import Options
from src.recipe.answers import write_example_lines
from src.recipe.finishing import LIKELIHOOD_ACCURACY, Outcome
from src.sequences import mean_of_known
from src.training.checkpoints import read_settings
from src.training.evaluation import Evaluation, Gain, score_sign


def options_for(name: str, options: Options) -> Options:
    """Returns the options that load the model `name`: a whole model as the base, and any other as the adapter."""
    is_whole_model = Path(name, "config.json").exists() and not Path(name, "adapter_config.json").exists()
    if not is_whole_model:
        return options.replace(adapter=name)
    # Distillation's --teacher defaults to --sft-adapter or --base, so --teacher is set before both are replaced.
    has_teacher_flag = "teacher" in options.values()  # a dict of all flags, by name
    if has_teacher_flag:
        options = options.fill(teacher=options.model.sft_adapter or options.model.base)
    return options.replace(base=name, adapter=None, sft_adapter=None)


class Figures(NamedTuple):
    """One model's metric on each example, scaled so that the mean over the examples is the reported metric."""

    now: list[float]
    at_start: list[float] | None


def figures_of(evaluation: Evaluation, metric: str) -> Figures:
    if metric == LIKELIHOOD_ACCURACY:
        return Figures([example[metric] for example in evaluation.details], at_start=None)
    sign = score_sign(metric)  # a score is a reward, or the negative of a loss or a KL
    return Figures([sign * score for score in evaluation.scores], [sign * score for score in evaluation.start_scores])


def compared_metric(evaluations: Collection[Evaluation]) -> str:
    """Returns the name of the metric by which these evaluations can be compared.

    A whole model is its own reference, which makes DPO's loss meaningless. LIKELIHOOD_ACCURACY is then taken instead.
    """
    # DPO reports no margin for a model that is its own reference.
    if any(LIKELIHOOD_ACCURACY in each.metrics and "margin" not in each.metrics for each in evaluations):
        return LIKELIHOOD_ACCURACY
    return next(name for name in ("reward", "loss", "kl") if all(name in each.metrics for each in evaluations))


def change(before: list[float] | None, after: list[float]) -> str:
    """Formats the mean paired difference and its standard error as a table's cell. No change gives an empty cell."""
    if before is None or before == after:
        return ""
    if len(before) != len(after):  # the two models' templates have dropped different records
        return "other examples"
    gain = Gain.between(before, after)
    return f"{gain.mean:+.4f} ± {gain.error:.4f}"


def comparison(outcomes: Mapping[str, Outcome]) -> str:
    """Returns a table of each model's figure, with paired differences from the model's start and the first model."""
    evaluations = {name: outcome.evaluation for name, outcome in outcomes.items() if outcome.evaluation}
    metric = compared_metric(evaluations.values())
    figures = {name: figures_of(evaluation, metric) for name, evaluation in evaluations.items()}
    first = next(iter(figures))
    better = "higher" if metric in ("reward", LIKELIHOOD_ACCURACY) else "lower"
    rows = [("model", f"{metric} ({better} is better)", "against the start", f"against {first}")]
    for name, (now, at_start) in figures.items():
        rows.append((name, f"{mean_of_known(now):.4f}", change(at_start, now), change(figures[first].now, now)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def evaluate_models(options: Options, evaluate: Callable[[Options], Outcome]) -> Outcome:
    """Evaluates each --adapter, or else the base. Returns the first model's outcome, with all models' examples."""
    folder = Path(options.output.output) if options.output.output else None
    if folder:
        if read_settings(folder):
            raise UserError(f"--output {folder} holds a run, with an evaluation of its own. Name another folder.")
        with blame(f"--output {folder}"):
            folder.mkdir(parents=True, exist_ok=True)

    model = options.model
    if model.adapter:
        options_by_model = {name: options_for(name, options) for name in (model.adapter, *model.further_adapters)}
    else:
        options_by_model = {model.sft_adapter or model.base: options}
    outcomes = {}
    for name, model_options in options_by_model.items():
        say(f"Evaluating {name}.")
        outcomes[name] = evaluate(model_options)
        gc.collect()  # frees this model's weights before the next model loads
    if len(outcomes) > 1:
        say(f"\n{comparison(outcomes)}")

    examples = [{"model": name, **line} for name, outcome in outcomes.items() for line in outcome.examples]
    if folder:
        on_main(lambda: write_example_lines(folder, examples))
    leave_processes()
    return next(iter(outcomes.values()))._replace(folder=folder, examples=examples)
