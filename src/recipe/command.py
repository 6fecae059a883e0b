"""A script from its command line to its delivered result. The script's own loop goes in between."""

import atexit
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from src.data.items import Item
from src.data.messages import Conversation, message
from src.devices import gather, leave_processes, on_main, pick_hardware
from src.errors import NothingToTrain, UserError, is_main_process, printable, say
from src.files import write_atomically, write_text
from src.libraries import set_up_libraries
from src.model.adapter_files import read_any_adapter
from src.model.checks import probe_tokens
from src.model.loading import weight_bytes
from src.model.network import Role
from src.model.policy import Start, load_policy
from src.model.precision import NeedsFloat32
from src.options import Options, Recipe
from src.output.card import loading_code, model_card
from src.output.hub import create_repository, upload
from src.output.merge import generation_settings, merge
from src.output.report import (
    JUDGED_SAMPLES,
    SAMPLE_TOKENS,
    Answers,
    draw_curves,
    greedy_answers,
    indented,
    sample_damage,
    samples_page,
)
from src.output.result import export_result, write_files
from src.output.verdict import Finding, HeldOut, Verdict
from src.recipe.job import Job, chat_source, load_chat, read_data, with_precision
from src.recipe.resuming import Prepare, find_job
from src.sequences import mean_of_known
from src.training.checkpoints import RunFolder, read_settings, write_settings
from src.training.migration import unlisted_files
from src.training.progress import public_settings
from src.training.run import Export, Run


def execute(recipe: Recipe, argv: Sequence[str] | None, prepare: Prepare, train: Callable[[Job], None]) -> None:
    """A mistake in the input ends in one message and exit status 2."""
    set_up_libraries()
    if argv is None:  # the process is ours, and collections that walk all imported objects are a tenth of its start
        gc.freeze()
        gc.set_threshold(20_000)
        atexit.register(gc.unfreeze)  # or extension modules report leaks
    try:
        options = recipe.parse(sys.argv[1:] if argv is None else argv)
        if options.training.prompt is not None:
            return answer_prompt(options, options.training.prompt)
        job = find_job(options, prepare)
        if options.output.hub_repo and job.folder:
            names: list[str] = []
            on_main(lambda: names.append(create_repository(options.output)))
            job = dataclasses.replace(job, options=job.options.replace(hub_repo=gather(names)[0]))
        try:
            train(job)
            return
        except NeedsFloat32 as reason:
            say(str(reason))
        gc.collect()  # frees the weights in half precision
        train(dataclasses.replace(job, options=job.options.replace(dtype="float32")))
    except NothingToTrain:
        pass
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2) from error
    finally:
        read_data.cache_clear()


def answer_prompt(options: Options, text: str) -> None:
    start, hardware = Start.read(options.model), pick_hardware()
    chat = load_chat(chat_source(start), start.base, options.data)
    system = [message("system", options.data.system_prompt)] if options.data.system_prompt else []
    turns = [*system, message("user", text)]
    prompt = np.array(
        chat.with_bos(chat.encode([chat.render(Conversation(1, turns, [], None, {}))])[0], turns), np.int32
    )
    options = with_precision(options, start.base, hardware)
    policy, reference = load_policy(start, options, hardware.device, probe_tokens(chat.tokenizer))
    for name, role in (("Reference", reference), ("Adapter", policy)):
        (answer,) = greedy_answers(role, [prompt], generation_settings(start.base, chat), 256)
        say(f"{name}:\n{indented(chat.decode_after(prompt, answer))}")


def announce(job: Job) -> None:
    model, training = job.options.model, job.options.training
    unit = "prompts" if job.data_kind.is_prompts else "examples"
    say(f"{len(job.items)} {unit} to train on, {len(job.held_out)} held out")
    precision = model.dtype
    if model.quantize == "nf4":
        precision += ", NF4 base"
    if model.shard:
        precision += ", sharded"
    if not training.eval_only:
        rate = f"--lr {training.lr:g}" if training.lr else "a measured learning rate"
        say(f"{job.steps} steps of {training.batch_size} at {rate} on {job.hardware.name}; {precision}")
    if job.options.data.dry_run:
        tokens = job.items.fact("prompt_tokens").sum() + job.items.fact("answer_tokens").sum()
        size = weight_bytes(job.start.base, model.dtype, model.quantize) / 1e9
        further = "; training them all takes about 9 times that" if model.full_finetune else ""
        say(f"{tokens:,} tokens of data an epoch. The weights need {size:.2f} GB of memory{further}.")


@contextlib.contextmanager
def open_run(job: Job) -> Iterator[Run]:
    """Checks the tracker and takes the folder, before weights load. Afterwards it uploads and merges."""
    announce(job)
    output, folder = job.options.output, job.folder
    if job.options.data.dry_run:
        raise NothingToTrain
    if output.report_to != "none" and not importlib.util.find_spec(output.report_to):
        raise UserError(f"--report-to {output.report_to} needs `pip install {output.report_to}`.")
    with contextlib.ExitStack() as stack:
        if folder:
            is_done = folder.is_finished and not folder.is_exceeded_by(job.steps)
            if is_done and not (output.hub_repo or (output.merge and not (folder.path / "merged").exists())):
                raise UserError(
                    f"{folder} holds this run, finished. Give it more --epochs or --max-steps, or name a new folder."
                )
            on_main(functools.partial(folder.lock, stack))
            folder.check_is_shared()
            if is_done:
                deliver(job, folder)
                raise NothingToTrain
            on_main(functools.partial(folder.start, job.settings))
        with contextlib.ExitStack() as training:
            yield Run(folder, job.settings, job.options, job.steps, training, has_held_out=bool(job.held_out))
        if folder:
            deliver(job, folder)
        else:
            leave_processes()


def deliver(job: Job, folder: RunFolder) -> None:
    """The same command repeats both on a finished run, so a failure costs no training."""
    leave_processes()
    options, merged = job.options, folder.path / "merged"
    if is_main_process() and options.output.hub_repo:
        upload(folder.path, (read_settings(folder.path) or {}).get("files") or unlisted_files(folder.path), options)
    if is_main_process() and options.output.merge and not merged.exists():
        adapter = read_any_adapter(str(folder.path), "--output", options.model)
        write_atomically(merged, lambda path: merge(adapter, path, job.start.base, job.chat, options.training.seed))
        say(f"Merged model saved to {merged}.")


def exporter(job: Job, role: Role, files: Mapping[str, Any] | None = None) -> Export:
    return functools.partial(export_result, role, job.start.base, job.chat, job.options.training.seed, files or {})


Rescore = Callable[[Sequence[Item], Sequence[Any]], list[float]]


def sample_answers(job: Job, roles: Mapping[str, Role], score: Rescore | None) -> tuple[str, list[Finding]]:
    """samples.md, and what is wrong with the trained model's answers."""
    shown, settings = job.options.output.show_samples, generation_settings(job.start.base, job.chat)
    items = list({item.key: item for item in (job.held_out + job.items[:100])[:200]}.values())[
        : max(shown, JUDGED_SAMPLES)
    ]
    prompts, sides = [item.example.prompt for item in items], {}
    for name, role in roles.items():
        if job.hardware.end_graph:  # decoding would compile for every length, and every host is fast in fp32
            role.network.model.cpu().float()
        ids = greedy_answers(role, prompts, settings)
        sides[name] = Answers(ids, settings["eos_token_id"], score(items, ids) if score else [])
        say(f"{name} answers of up to {SAMPLE_TOKENS} tokens: {sides[name]}")
    held = len({item.key for item in job.held_out})
    page = samples_page(prompts[: min(shown, held or shown)], sides, job.chat, "held-out" if held else "training")
    taught = [item.example.answers[0] for item in items if item.example.answers]
    return page, sample_damage(sides["Reference"], sides["Trained"], taught)


def held_out_figures(run: Run, metric: str) -> HeldOut | None:
    scores = run.candidates.scores
    if run.step not in scores:
        return None
    sign = -1 if metric == "loss" else 1
    start, result, last = (sign * mean_of_known(scores[step]) for step in (0, run.result_step, run.step))
    gain = run.candidates.gain(0, run.result_step or run.step)
    return HeldOut(start, result, last, gain.error, gain.examples, gain.is_clear_rise, gain.is_clear_fall)


def verdict_on(run: Run, damage: Sequence[Finding], lacks: str) -> Verdict:
    metric = run.watch.shown[0]
    return Verdict(
        metric=metric,
        history=run.judged(),
        result_step=run.result_step,
        held_out=held_out_figures(run, metric),
        distance=run.distance,
        rate=run.rate if run.folder else None,
        is_measured=not run.optimizer.step_size.is_fixed,
        damage=damage,
        lacks=lacks,
    )


def finish(
    job: Job,
    run: Run,
    roles: tuple[Role, Role] | None,
    damage: Sequence[Finding] = (),
    lacks: str = "",
    score: Rescore | None = None,
) -> None:
    """Write the result and say what it is worth. `roles` are the policy and the reference, if they can answer.

    `damage` and `lacks` are what the recipe has found. The card comes last and marks the run as finished.
    """
    folder, base, page = job.folder, job.start.base, ""
    write = run.export() if folder else None  # before the samples, for which a TPU's model leaves its device
    files: list[str] = []
    if folder and write and not folder.is_finished:  # at once, where there is no earlier result to keep until the end
        on_main(lambda: files.extend(write_files(folder.path, write)))
    if roles and job.options.output.show_samples:
        page, of_samples = sample_answers(job, {"Reference": roles[1], "Trained": roles[0]}, score)
        damage = [*of_samples, *damage]
    verdict = str(verdict_on(run, damage, lacks))
    if not folder or not write:
        return say(f"{page}\n{verdict}")

    def write_reports() -> None:
        path = folder.path
        folder.retire_result()
        if not files:
            files.extend(write_files(path, write))
        if page:
            write_text(path / "samples.md", page)
            say(f"Answers of the reference and of the trained model: {path / 'samples.md'}")
        if importlib.util.find_spec("matplotlib"):
            write_atomically(path / "curves.png", functools.partial(draw_curves, run.history, run.watch.shown))
            say(f"Curves: {path / 'curves.png'}")
        write_settings(path, job.settings | {"files": files, "steps": run.step, "result_step": run.result_step})
        line = run.until_result()[-1] if run.result_step else {}
        results = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in line.items()}
        sections = {
            f"Results at step {run.result_step}": results
            | {"nats_from_the_start": round(run.distance, 2), "verdict": verdict},
            "Settings": public_settings(job.settings | {"--lr": run.rate}),
        }
        write_text(path / "README.md", model_card(job.options, base, job.chat, path, sections))
        code = loading_code(job.options, base, job.chat, (base.name, str(path)), scores=not roles)
        say(f"Saved to {path}. To load it:\n{code}")
        last = f"The last checkpoint is {folder.checkpoints()[-1]}"
        if run.candidates.best == run.step:
            last += ", also the best"
        elif run.candidates.best:
            last += f", and the best, of step {run.candidates.best}, is {path / 'best'}"
        say(f"{last}.")
        say(verdict)

    on_main(write_reports)
