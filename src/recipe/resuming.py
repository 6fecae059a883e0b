"""Which earlier run, if any, a command continues.

A job is all that is settled before weights load, and `prepare` builds a job from the options. The job's settings are
compared by name with a run's saved settings. Settings are the flags, and the hashes of the data (DATA_INPUTS), of an
edited script (SCRIPT) and of the models (names that start with WEIGHTS_OF). A `RunFolder` prints as `--output PATH`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from src.errors import UserError, blame, say
from src.options import Options
from src.recipe.job import WEIGHTS_OF, Job
from src.training.checkpoints import LENGTH_FLAGS, RunFolder, Settings
from src.training.identity import (
    DATA_INPUTS,
    SCRIPT,
    completed,
    could_be_same_run,
    differences,
    new_default_folder,
    with_saved_defaults,
)

Prepare = Callable[[Options], Job]
DEFAULT_FOLDERS = "outputs/{recipe}-????????"


def refusal(folder: RunFolder, changes: Mapping[str, str]) -> UserError:
    """Returns the error for a folder whose run differs by `changes`. It names any flag that would allow the changes."""
    could_go_on = changes.keys() <= set(DATA_INPUTS) and folder.has_unfinished_steps
    advice = ", or go on with the data as it is now with --allow-other-data" if could_go_on else ""
    if changes.keys() == {SCRIPT}:
        return UserError(
            f"{folder} holds the run of another version of this script. Name a new folder, or go on with the script "
            "as it is now with --allow-other-script."
        )
    return UserError(f"{folder} holds another run ({'; '.join(changes.values())}). Name a new folder{advice}.")


def allowed_changes(folder: RunFolder, job: Job) -> list[str]:
    """Returns the names of the settings in which the job may differ from the folder's run."""
    allowed: list[str] = []
    if job.options.output.allow_other_data and folder.has_unfinished_steps:
        allowed += DATA_INPUTS
    if job.options.output.allow_other_script:
        allowed.append(SCRIPT)
    # --epochs and --max-steps may change after a run has finished, if the job has at least as many steps as that run.
    extends_finished_run = folder.can_extend_to(job.steps)
    if extends_finished_run or job.steps == folder.result_steps:
        allowed += LENGTH_FLAGS
    return allowed


def job_in(folder: RunFolder, options: Options, prepare: Prepare) -> Job:
    """Prepares the job for this folder. Refuses a folder that holds another run, or holds files but no run."""
    with blame(str(folder)):
        folder.check_is_ours()
        saved = folder.saved_settings()
    if not saved:
        return prepare(options)
    if saved["recipe"] != options.recipe:
        raise refusal(folder, {"recipe": f"its recipe is {saved['recipe']}"})

    saved = completed(saved, options, folder)  # adds the flags that are newer than the saved run
    job = prepare(with_saved_defaults(options, saved))
    # A finished run that was extended and then stopped has checkpoints past its result. The job must go as far.
    if folder.can_extend_to(job.steps) and job.steps < folder.saved_steps:
        raise UserError(
            f"{folder} has a result of {folder.result_steps} steps, and has gone on to step {folder.saved_steps}. "
            f"Give it at least --max-steps {folder.saved_steps}, or name a new folder."
        )
    allowed = allowed_changes(folder, job)
    changes = {name: text for name, text in differences(saved, job.settings).items() if name not in allowed}
    if changes:
        raise refusal(folder, changes)
    return job


def earlier_runs(options: Options) -> Iterator[tuple[RunFolder, Settings]]:
    """Yields the runs of this recipe and base that had no --output, with their settings. Finished runs come last."""
    folders = map(RunFolder, Path().glob(DEFAULT_FOLDERS.format(recipe=options.recipe)))
    for folder in sorted(folders, key=lambda folder: folder.is_finished):
        saved = folder.saved_settings()
        if saved and saved["--base"] == options.model.base:
            yield folder, completed(saved, options, folder)


def continued_job(folder: RunFolder, saved: Settings, options: Options, prepare: Prepare) -> Job | None:
    """Returns the job that continues the folder's run, or None if this command describes another run.

    Raises a UserError if the run is unfinished and differs from the job only in a model's weights.
    """
    adopted = with_saved_defaults(options, saved)
    if not could_be_same_run(adopted, saved):
        return None
    job = prepare(adopted)
    changes = differences(saved, job.settings)
    if not changes:
        return dataclasses.replace(job, folder=folder)
    if folder.is_finished:
        return None
    if all(name.startswith(WEIGHTS_OF) for name in changes):
        raise refusal(folder, changes)
    if changes.keys() <= set(DATA_INPUTS):
        say(
            f"{folder.path} holds an unfinished run with these flags and other data, so this is a new run. "
            f"To go on with that one, add {folder} --allow-other-data."
        )
    if changes.keys() == {SCRIPT}:
        say(
            f"{folder.path} holds an unfinished run of another version of this script, so this is a new run. "
            f"To go on with that one, add {folder} --allow-other-script."
        )
    return None


def name_shorter_runs(options: Options, job: Job) -> None:
    """Tells the user of finished runs that differ only in being shorter, and could be continued."""
    for folder, saved in earlier_runs(options):
        has_these_flags = could_be_same_run(with_saved_defaults(options, saved), saved, ignoring=LENGTH_FLAGS)
        if has_these_flags and folder.can_extend_to(job.steps) and saved.get("the data") == job.inputs["the data"]:
            say(f"This is a new run. To go on from the shorter one in {folder.path} instead, add {folder}.")


def find_job(options: Options, prepare: Prepare) -> Job:
    """Returns the command's job. If the command continues an earlier run, the job has that run's defaults."""
    if options.data.dry_run or options.data.export_data or options.training.eval_only:
        return prepare(options)
    if options.output.output:
        folder = RunFolder(Path(options.output.output))
        return dataclasses.replace(job_in(folder, options, prepare), folder=folder)

    for folder, saved in earlier_runs(options):
        continued = continued_job(folder, saved, options, prepare)
        if continued:
            return continued
    job = prepare(options)
    name_shorter_runs(options, job)
    return dataclasses.replace(job, folder=new_default_folder(job.options, job.inputs))
