"""The end of a run: its sample answers, its verdict, and the files that it leaves.

The start is the model before training, and counts as step 0. The result is the step whose weights the run delivers,
and need not be the last step. The verdict is the closing text on whether training has helped, and is
about `run.shown[0]`: the loss, the KL or the reward.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from src.devices import on_main
from src.errors import say
from src.files import write_atomically, write_text
from src.model.roles import Role
from src.output.card import Summary, loading_code, model_card
from src.output.report import draw_curves
from src.output.result import write_files
from src.output.verdict import Finding, HeldOut, Verdict
from src.recipe.answers import Samples, example_lines, responses_if_wanted, sample_answers, write_example_lines
from src.recipe.job import Job
from src.sequences import mean_of_known
from src.training.checkpoints import RunFolder, write_settings
from src.training.evaluation import Details, Evaluation, Gain, Metrics, score_sign
from src.training.progress import public_settings
from src.training.run import Run, Write

CARD_DIGITS = 6
LIKELIHOOD_ACCURACY = "likelihood_accuracy"  # DPO's one metric that needs no reference model


class Outcome(NamedTuple):
    """What a script's `main` returns."""

    folder: Path | None
    metrics: Metrics  # of the result
    verdict: str
    history: list[Metrics]  # as in metrics.jsonl
    examples: list[Details]  # as in evaluation.jsonl
    evaluation: Evaluation | None


def samples_if_possible(sample: Callable[[], Samples], policy: Role) -> Samples:
    """Samples answers, or skips them if memory runs out, since the result is worth more than its samples."""
    try:
        return sample()
    except torch.OutOfMemoryError:
        if policy.network.sharded:  # all processes take part in each pass, so no process can skip the rest alone
            raise
        say("There is no memory for sample answers, so the verdict has not read any.")
        return Samples()


def held_out_figures(run: Run, metric: str) -> HeldOut | None:
    """Returns the held-out metric at the start, at the result and at the last step, or None if not evaluated."""
    scores = run.candidates.scores
    if run.step not in scores:
        return None
    sign = score_sign(metric)  # a higher score is better, so a score is a negated loss or KL
    start, result, last = (sign * mean_of_known(scores[step]) for step in (0, run.result_step, run.step))
    compared_step = run.result_step or run.step  # where the result is the start, the last step shows what training did
    gain = run.candidates.gain(earlier=0, later=compared_step)
    return HeldOut(
        start=start,
        result=result,
        last=last,
        error=gain.error,
        examples=gain.examples,
        has_improved=gain.is_clear_rise,
        has_worsened=gain.is_clear_fall,
    )


def lone_verdict(run: Run) -> str:
    """Returns the verdict on a model that has no start to be compared with: its metric and standard error."""
    assert run.evaluation
    metrics, scores = run.evaluation.metrics, run.evaluation.scores
    mean = Gain.over_zero(scores)
    if LIKELIHOOD_ACCURACY in metrics:  # DPO's loss needs a reference model, so its accuracy is reported instead
        share = f"{metrics[LIKELIHOOD_ACCURACY]:.3f} ± {metrics[LIKELIHOOD_ACCURACY + '_error']:.3f}"
        return f"The chosen answer is the likelier one, token for token, in {share} of {mean.examples} examples."
    return f"The {run.shown[0]} is {metrics[run.shown[0]]:.3f} ± {mean.error:.3f} on {mean.examples} examples."


def result_metrics(run: Run) -> Metrics:
    """Returns the training metrics of the result's step, and the result's held-out metrics under `eval_` names."""
    metrics: Metrics = dict(run.until_result()[-1]) if run.result_step else {"step": 0}
    if run.evaluation:
        metrics |= {f"eval_{name}": value for name, value in run.evaluation.metrics.items()}
    return metrics


def verdict_on(run: Run, damage: Sequence[Finding], lacks: str) -> Verdict:
    """Gathers what the verdict is made from. `damage` and `lacks` are as in `finish`."""
    metric = run.shown[0]
    return Verdict(
        metric=metric,
        history=run.judged(),  # the steps since the reward function last changed
        result_step=run.result_step,
        held_out=held_out_figures(run, metric),
        distance=run.distance,
        rate=run.rate if run.folder else None,  # --eval-only has no folder, and trains nothing
        is_rate_measured=not run.optimizer.step_size.is_fixed,
        damage=damage,
        lacks=lacks,
    )


def card_of(job: Job, run: Run, folder: RunFolder, verdict: str) -> str:
    """Returns the model card, with the metrics of the result's step and the run's flags."""
    line = run.until_result()[-1] if run.result_step else {}
    results: dict[str, object] = {}
    for name, value in line.items():
        results[name] = float(f"{value:.{CARD_DIGITS}g}") if isinstance(value, float) else value
    results["nats_from_the_start"] = round(run.distance, 2)
    sections = {
        f"Results at step {run.result_step}": results,
        "Settings": public_settings(job.settings | {"--lr": run.rate}),
    }
    summary = Summary(len(job.items), run.result_step, verdict, result_metrics(run))
    return model_card(job.options, job.start.base, job.chat, folder.path, summary, sections)


def write_reports(run: Run, folder: RunFolder, samples: Samples) -> None:
    """Writes samples.md if there are samples, and curves.png if matplotlib is installed."""
    if samples.page:
        path = folder.path / "samples.md"
        write_text(path, samples.page)
        say(f"Answers of the reference and of the trained model: {path}")
    if importlib.util.find_spec("matplotlib"):
        path = folder.path / "curves.png"
        write_atomically(path, functools.partial(draw_curves, run.history, run.shown))
        say(f"Curves: {path}")


def checkpoint_note(run: Run, folder: RunFolder) -> str:
    """Returns a sentence that says where the last checkpoint and the best step's weights are."""
    last = f"The last checkpoint is {folder.checkpoints()[-1]}"
    if run.candidates.best == run.step:
        return f"{last}, also the best."
    if run.candidates.best:
        return f"{last}, and the best, of step {run.candidates.best}, is {folder.path / 'best'}."
    return f"{last}."


def finish(
    job: Job,
    run: Run,
    roles: tuple[Role, Role] | None,
    damage: Sequence[Finding] = (),
    lacks: str = "",
    sample: Callable[[], Samples] | None = None,
) -> Outcome:
    """Writes the result and prints the verdict. The model card is written last, and marks the run as finished.

    `roles` are the policy and the reference, or None for a model that can't answer. `damage` is the faults that the
    training script has found. `lacks` is what the steps lacked, if they had nothing to learn from. `sample` replaces
    `sample_answers` as the maker of samples.md.
    """
    folder = job.folder
    files: list[str] = []  # the names of the result's files, once the main process has written them
    write: Write | None = None
    if folder:
        write = run.export()  # before the samples, for which a TPU's model leaves its device
        # The weights are saved now, in case sampling fails. If the folder holds an earlier result, `complete_folder`
        # saves them instead, after it has removed that result's card.
        if not folder.is_finished:
            on_main(lambda: files.extend(write_files(folder.path, write)))

    responses = []
    samples = Samples()
    if roles:
        policy, reference = roles
        responses = responses_if_wanted(job, policy, run.optimizer.memory)
        if job.options.output.show_samples:
            sample = sample or functools.partial(sample_answers, job, policy, reference)
            samples = samples_if_possible(sample, policy)
    # A job is alone if it only evaluates a model, without a start to compare it with.
    verdict = lone_verdict(run) if job.is_alone else str(verdict_on(run, [*samples.damage, *damage], lacks))
    examples = example_lines(job, run.evaluation.details, responses) if run.evaluation else []
    outcome = Outcome(
        folder.path if folder else None, result_metrics(run), verdict, run.history, examples, run.evaluation
    )
    if not folder or not write:
        say(f"{samples.page}\n{verdict}")
        return outcome

    def complete_folder() -> None:
        folder.retire_result()  # removes an earlier result's card and merged/
        if not files:
            files.extend(write_files(folder.path, write))
        write_reports(run, folder, samples)
        if examples:
            write_example_lines(folder.path, examples)
        write_settings(folder.path, job.settings | {"files": files, "steps": run.step, "result_step": run.result_step})
        write_text(folder.path / "README.md", card_of(job, run, folder, verdict))
        base = job.start.base
        code = loading_code(job.options, base, job.chat, (base.name, str(folder.path)), scores=not roles)
        say(f"Saved to {folder.path}. To load it:\n{code}")
        say(checkpoint_note(run, folder))
        say(verdict)

    on_main(complete_folder)
    return outcome
