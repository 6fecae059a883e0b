"""The output folder: its lock, its run.json and its checkpoints.

A run's result is the trained model in the folder itself. The model card is README.md. best/ holds the step with the
best evaluation. merged/ holds the base with the adapter merged in.
"""

import contextlib
import functools
import json
import os
import re
import secrets
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from src.devices import gather, on_main
from src.errors import UserError, blame, first_line, say
from src.files import PARTIAL, discard, put_in_place, remove_whole, write_atomically, write_json, writing

CHECKPOINT_FORMAT = 1
LENGTH_FLAGS = ("--epochs", "--max-steps")  # a finished run may be extended by raising these
SHARDS = "the number of shards"  # the key in run.json; with --shard, each process saves a state file
RESULT_NOTES = ("files", "steps", "result_step")  # what run.json says of the finished result
SHARING_SECONDS = 20  # that a network file system may take to show a new file
POLL_SECONDS = 0.1
SHOWN_LOAD_ERROR = 100  # characters
LOGGED_STEP = re.compile(rb'\{"step": (\d+)')  # with which a log's line begins
Settings = dict[str, Any]  # the content of a run.json


def read_settings(folder: Path) -> Settings | None:
    """Returns the content of the folder's run.json, or None if the file is missing, cut or not this kit's."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        settings = json.loads((folder / "run.json").read_bytes())
        if settings["alignkit_format"] > CHECKPOINT_FORMAT:
            raise UserError(f"{folder} was written by a newer alignkit. Upgrade to continue it.")
        return settings
    return None


def write_settings(folder: Path, settings: Settings) -> None:
    write_json(folder / "run.json", {"alignkit_format": CHECKPOINT_FORMAT, **settings})


def state_file(rank: int) -> str:
    return f"state-{rank}.pt" if rank else "state.pt"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def damage_in(checkpoint: Path) -> str | None:
    """Says what is wrong with a checkpoint, by the checksums that torch.save writes. Returns None if it is sound."""
    settings = read_settings(checkpoint)
    if settings is None:
        return "run.json is missing or cut"
    for name in map(state_file, range(settings.get(SHARDS, 1))):
        try:
            with zipfile.ZipFile(checkpoint / name) as archive:
                if archive.testzip():
                    return f"{name} fails its checksum"
        except (FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
            return f"{name} is missing or cut"
    return None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __str__(self) -> str:
        return f"--output {self.path}"

    def checkpoints(self) -> list[Path]:
        """Lists the checkpoints' folders, oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if path.name.partition("-")[2].isdigit()]
        return sorted(found, key=step_of)

    @property
    def is_finished(self) -> bool:
        """Whether the folder has a whole result. The card shows this, because it is written last."""
        return (self.path / "README.md").exists()

    @property
    def saved_steps(self) -> int:
        return max(map(step_of, self.checkpoints()), default=0)

    @property
    def result_steps(self) -> int:
        """How many steps the finished run had, or 0 if no run has finished here."""
        if not self.is_finished:
            return 0
        settings = read_settings(self.path) or {}
        return settings.get("steps", self.saved_steps)

    @property
    def has_unfinished_steps(self) -> bool:
        """Whether the run has no result yet, or has a checkpoint beyond its result."""
        return not self.is_finished or self.saved_steps > self.result_steps

    def can_extend_to(self, steps: int) -> bool:
        """Whether the run has finished after fewer than `steps`, and has a checkpoint from which to train on."""
        return self.is_finished and bool(self.checkpoints()) and self.result_steps < steps

    def saved_settings(self) -> Settings | None:
        """Returns the settings of the run that has a checkpoint or a result here, or None.

        An unfinished run's settings come from its newest checkpoint. The top-level run.json may not describe the saved
        steps, because every start rewrites that file, even a start that goes on to save nothing.
        """
        top_level = read_settings(self.path)
        newest = self.newest_checkpoint_settings()
        if top_level and self.is_finished:
            return top_level
        if top_level and newest:  # the run may have been given another length since that checkpoint
            return newest | {name: top_level.get(name) for name in LENGTH_FLAGS}
        return newest

    def newest_checkpoint_settings(self) -> Settings | None:
        for checkpoint in reversed(self.checkpoints()):
            settings = read_settings(checkpoint)
            if settings:
                return settings
        return None

    def check_is_ours(self) -> None:
        """Refuses a folder that holds files but no run of this kit."""
        has_files = any(not path.name.startswith(".") for path in self.path.glob("*"))
        if has_files and not any(map(read_settings, [self.path, *self.checkpoints()])):
            file = self.path / "run.json"
            cut = f" ({file} is not a run's, or is cut)" if file.exists() else ""
            raise UserError(f"{self} holds other files{cut}. Name a new or empty folder.")

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Locks the folder and removes half-written files. The system frees the lock even if the process is killed."""
        with blame(str(self)):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout as error:
                raise UserError(f"{self} is in use by another run. Wait for it, or name a new folder.") from error
        # The name of a file that is still being written starts with PARTIAL.
        for partial in self.path.glob(f"{PARTIAL}*"):
            discard(partial)

    def check_is_shared(self) -> None:
        """Checks that all processes see the same folder.

        All processes call this. Only the main process writes checkpoints, but every process reads them to resume.
        """
        names = gather([f"{PARTIAL}{secrets.token_hex(8)}"])
        if len(names) == 1:
            return
        marker = self.path / names[0]
        on_main(marker.touch)
        deadline = time.monotonic() + SHARING_SECONDS
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        is_shared = all(gather([marker.exists()]))
        on_main(marker.unlink)
        if not is_shared:
            raise UserError(
                f"{self} is not one folder on all machines, so the run could never resume. Use a shared one."
            )

    def start(self, settings: Settings) -> None:
        """Writes run.json and sets damaged checkpoints aside.

        A finished run keeps its result until the new result is ready.
        """
        if self.is_finished:
            old_settings = read_settings(self.path) or {}
            # The new run.json keeps the notes on the old result. "steps" is written even if the old file lacks it,
            # since `result_steps` would otherwise go by the newest checkpoint, and this run adds checkpoints.
            old_notes = {name: old_settings[name] for name in RESULT_NOTES if name in old_settings}
            settings = settings | old_notes | {"steps": self.result_steps}
            say(f"The result of {settings['steps']} steps stays in {self.path} until this run replaces it.")
        write_settings(self.path, settings)
        self.set_damaged_aside()

    def retire_result(self) -> None:
        """Removes the card and merged/. The card goes first, so that after a kill the result is written again."""
        with writing(self.path):
            remove_whole(self.path / "README.md")
            if (self.path / "merged").exists():
                remove_whole(self.path / "merged")
                say(f"{self.path / 'merged'} was the earlier result's, and is removed. --merge writes the new one.")

    def set_best_aside(self, step: int) -> None:
        """Renames best/, so that a later evaluation can't replace it with a worse model.

        This is for a resume that has no score for best/, as after a change of data or rewards.
        """
        best = self.path / "best"
        aside = self.path / f"best-until-{step}"
        if best.exists():
            with writing(aside):
                put_in_place(best, aside)
            say(f"{best} can't be compared with later evaluations. It is kept as {aside.name}.")

    def set_damaged_aside(self) -> None:
        """Renames damaged checkpoints, newest first, and stops at a sound checkpoint for a resume to take."""
        for folder in reversed(self.checkpoints()):
            aside = folder.with_name(f"damaged-{folder.name}")
            with writing(folder):
                damage = damage_in(folder)
                if not damage:
                    return
                put_in_place(folder, aside)
            say(f"{folder} is damaged: its {damage}. It is set aside as {aside.name}.")

    def load_state(self, checkpoint: Path, rank: int) -> dict[str, Any]:
        try:
            # With weights_only, a checkpoint can't run code.
            return torch.load(checkpoint / state_file(rank), map_location="cpu", weights_only=True)
        except Exception as error:
            reason = first_line(error)[:SHOWN_LOAD_ERROR]
            raise UserError(f"{checkpoint} can't be read ({reason}). Remove it and run again.") from error

    def save_shard(self, state: dict[str, Any], rank: int) -> None:
        """Writes this process's state to a hidden file, which `save` moves into the checkpoint."""
        write_atomically(self.path / f".{state_file(rank)}", functools.partial(save_on_host, state))

    def save(self, state: dict[str, Any], settings: Settings, write_adapter: Callable[[Path], None] | None) -> None:
        """Writes a checkpoint. In a sharded run, the other processes must have called `save_shard` before.

        `write_adapter` adds the adapter's files to the checkpoint's folder.
        """

        def write(folder: Path) -> None:
            folder.mkdir()
            save_on_host(state, folder / state_file(rank=0))
            write_settings(folder, settings)
            for name in map(state_file, range(1, settings.get(SHARDS, 1))):
                (self.path / f".{name}").rename(folder / name)
            if write_adapter:
                write_adapter(folder)

        write_atomically(self.path / f"checkpoint-{state['step']}", write)

    def cut_log(self, name: str, step: int) -> None:
        """Cuts a log off after the lines of `step`. A resume will write the later steps' lines again."""
        path = self.path / name
        if not path.exists():
            return
        with writing(path), path.open("rb+") as file:
            kept_bytes = 0
            for line in file:
                found = LOGGED_STEP.match(line)
                is_later = found is not None and int(found[1]) > step
                is_cut_off = not line.endswith(b"\n")
                if is_later or is_cut_off:
                    break
                kept_bytes += len(line)
            file.truncate(kept_bytes)

    def append(self, name: str, lines: Iterable[dict[str, Any]], *, durable: bool = False) -> None:
        """Appends JSON lines to a log.

        `durable` syncs the lines to the disk. rollouts.jsonl needs the sync, since lines lost in a crash are gone for
        good. metrics.jsonl doesn't, since a resume rewrites it from the checkpoint.
        """
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
            file.flush()
            if durable:
                os.fsync(file.fileno())


def save_on_host(state: dict[str, Any], path: Path) -> None:
    """Saves the state with all of its tensors moved to the CPU."""
    torch.save(torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, state), path)
