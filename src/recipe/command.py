"""A script from its command line to its delivered result. The script's own loop goes in between.

A script gives two functions. `prepare` turns the options into a job: all that is settled before weights load, such as
the data and the output folder. `train` runs that job.
"""

import atexit
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence

from src.config_files import RUN_CONFIG, run_config
from src.devices import from_main, leave_processes, on_main
from src.errors import NothingToTrain, UserError, is_main_process, printable, say
from src.files import write_atomically, write_text
from src.libraries import set_up_libraries
from src.model.adapter_files import read_any_adapter
from src.model.fitting import GIGABYTE, check_disk, check_gpus, training_bytes
from src.model.precision import NeedsFloat32
from src.model.roles import Role
from src.options import Options
from src.output.hub import create_repository, upload
from src.output.merge import merge
from src.output.result import export_result
from src.parsing import Recipe
from src.recipe.comparing import evaluate_models, options_for
from src.recipe.finishing import Outcome
from src.recipe.job import Job
from src.recipe.resuming import Prepare, find_job
from src.recipe.scripts import edited_scripts, file_of
from src.recipe.talking import Talk
from src.training.checkpoints import RunFolder, read_settings
from src.training.migration import unlisted_files
from src.training.run import JsonFiles, Run, Write

COLLECTION_THRESHOLD = 20_000  # new objects
MISTAKE_STATUS = 2


Train = Callable[[Job], Outcome]


def collect_garbage_rarely() -> None:
    """Keeps the garbage collector from walking all imported objects, which would be a tenth of the start-up time."""
    gc.freeze()
    gc.set_threshold(COLLECTION_THRESHOLD)
    atexit.register(gc.unfreeze)  # or extension modules report leaks


def execute(recipe: Recipe, argv: Sequence[str] | None, prepare: Prepare, train: Train) -> Outcome | None:
    """Parses the command line, prepares the job and trains. A mistake in the input ends in one message and status 2.

    Returns None where the command has neither trained nor evaluated, as in a dry run.
    """
    set_up_libraries()
    if argv is None:  # the script is run as a program, not called from other code
        collect_garbage_rarely()
    # If the user has edited the script, a resume compares the script's hash along with the other settings.
    # The caller's file is hashed too, since the caller may import `prepare` and `train` from an unedited script.
    caller_file = sys._getframe(1).f_code.co_filename
    edit_hash = edited_scripts([caller_file, file_of(prepare), file_of(train)])
    try:
        options = recipe.parse(sys.argv[1:] if argv is None else argv)
        return carry_out(dataclasses.replace(options, script=edit_hash), prepare, train)
    except NothingToTrain:
        return None
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(MISTAKE_STATUS) from error


def carry_out(options: Options, prepare: Prepare, train: Train) -> Outcome | None:
    """Does what the options ask for: a chat, one answer, an evaluation or a training run."""
    training = options.training
    if training.chat or training.prompt is not None:
        if options.model.adapter:
            # If --adapter names a whole model, that model becomes the base.
            options = options_for(options.model.adapter, options)
        talk = Talk(options)
        if training.prompt is None:
            talk.converse()
        else:
            talk.answer_once(training.prompt)
        return None
    if training.eval_only:
        return evaluate_models(options, functools.partial(run_job, prepare=prepare, train=train))
    return run_job(options, prepare, train)


def run_job(options: Options, prepare: Prepare, train: Train) -> Outcome:
    """Finds or prepares the job, and calls `train`. Starts over in float32 if half precision proves too coarse."""
    job = find_job(options, prepare)
    if options.output.hub_repo and job.folder:
        name = from_main(lambda: create_repository(options.output))
        job = dataclasses.replace(job, options=job.options.replace(hub_repo=name))
    try:
        return train(job)
    except NeedsFloat32 as reason:
        say(str(reason))
    gc.collect()  # frees the weights in half precision
    in_float32 = prepare(job.options.replace(dtype="float32"))
    return train(dataclasses.replace(in_float32, folder=job.folder))


def announce(job: Job) -> None:
    """Prints the size of the data, the steps and the precision. A dry run also gets the tokens and the memory."""
    model = job.options.model
    training = job.options.training
    unit = "prompts" if job.data_kind.is_prompts else "examples"
    if job.options.data.evaluates_all:
        say(f"{len(job.held_out)} {unit} to score. To score only those that a run held out, give its --eval-fraction.")
    elif training.eval_only:
        say(f"{len(job.held_out)} held-out {unit} to score")
    else:
        say(f"{len(job.items)} {unit} to train on, {len(job.held_out)} held out")
    precision = model.dtype
    if model.quantize == "nf4":
        precision += ", NF4 base"
    if model.shard:
        precision += ", sharded"
    if not training.eval_only:
        rate = f"--lr {training.lr:g}" if training.lr else "a measured learning rate"
        batch = f"{training.batch_size} {'episodes' if job.data_kind.is_prompts else unit}"
        say(f"{job.steps} steps of {batch} at {rate} on {job.hardware.name}; {precision}")
    if job.options.data.dry_run:
        tokens = job.items.fact("prompt_tokens").sum() + job.items.fact("answer_tokens").sum()
        size = training_bytes(job.start.base, model) / GIGABYTE
        what = "The weights, their gradients and Adam's moments" if model.full_finetune else "The weights"
        say(f"{tokens:,} tokens of data an epoch. {what} need {size:.2f} GB of memory.")


@contextlib.contextmanager
def open_run(job: Job) -> Iterator[Run]:
    """Yields the run, and afterwards uploads and merges the result.

    First, before weights load, it locks the output folder and checks --report-to, the disk and the GPUs.
    """
    announce(job)
    output = job.options.output
    folder = job.folder
    if job.options.data.dry_run:
        raise NothingToTrain
    if output.report_to != "none" and not importlib.util.find_spec(output.report_to):
        raise UserError(f"--report-to {output.report_to} needs `pip install {output.report_to}`.")
    with contextlib.ExitStack() as stack:
        if folder:
            # A finished run goes on if the command asks for further steps.
            is_done = folder.is_finished and not folder.can_extend_to(job.steps)
            needs_merging = output.merge and not (folder.path / "merged").exists()
            if is_done and not output.hub_repo and not needs_merging:
                raise UserError(
                    f"{folder} holds this run, finished. Give it more --epochs or --max-steps, or name a new folder."
                )
            on_main(functools.partial(folder.lock, stack))
            folder.check_is_shared()
            if is_done:
                deliver(job, folder)
                raise NothingToTrain
        check_disk(job.start.base)
        check_gpus(job.start.base, job.options.model, job.hardware.device)
        if folder:
            on_main(functools.partial(folder.start, job.settings))
            on_main(functools.partial(write_text, folder.path / RUN_CONFIG, run_config(job.options)))
        with contextlib.ExitStack() as during_training:
            yield Run(
                folder,
                job.settings,
                job.options,
                job.steps,
                during_training,
                export_result=functools.partial(export_job_result, job),
                has_held_out=bool(job.held_out),
            )
        if folder:
            deliver(job, folder)


def deliver(job: Job, folder: RunFolder) -> None:
    """Uploads and merges the result, if asked. After a failure, the same command retries without training again."""
    leave_processes()
    if not is_main_process():
        return
    options = job.options
    if options.output.hub_repo:
        settings = read_settings(folder.path) or {}
        result_files = settings.get("files") or unlisted_files(folder.path)  # an old run.json has no list
        upload(folder.path, result_files, options)
    merged = folder.path / "merged"
    if options.output.merge and not merged.exists():
        adapter = read_any_adapter(str(folder.path), "--output", options.model)
        write_atomically(merged, lambda path: merge(adapter, path, job.start.base, job.chat, options.training.seed))
        say(f"Merged model saved to {merged}.")


def export_job_result(job: Job, role: Role, files: JsonFiles) -> Write:
    """Gathers the trained model's weights. Returns a function that writes the weights and `files` to a folder."""
    return export_result(role, job.start.base, job.chat, job.options.training.seed, files)
