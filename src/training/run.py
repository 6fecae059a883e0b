"""What surrounds a recipe's loop: steps, metrics, evaluations and checkpoints.

A recipe is a training script. The start is the model before training. The result is what the run delivers: the last
step's weights, or those of an earlier step that scored better on the held-out data. A role is a network with some of
its adapters active. `on_main` runs a function in the first process, while the others wait.
"""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from src.devices import gather, leave_processes, on_main, process_rank
from src.errors import Stopped, UserError, is_main_process, say
from src.files import remove_whole, write_atomically, write_text
from src.model.roles import Role
from src.options import Options
from src.sequences import T
from src.training.checkpoints import RunFolder, Settings, read_settings
from src.training.evaluation import Candidates, Evaluation, Metrics, Watch
from src.training.identity import DATA_INPUTS, differences
from src.training.migration import upgraded_state
from src.training.optimizer import Optimizer, rate_factor
from src.training.progress import Progress
from src.training.stopping import SIGNAL_STATUS, StopRequests

SAVE_SECONDS = 600
ROLLOUT_LOG = "rollouts.jsonl"
JsonFiles = Mapping[str, object]
Write = Callable[[Path], None]  # writes a model's files to a folder
ExportResult = Callable[[Role, JsonFiles], Write]  # all processes gather the result, and the first process writes it


class Trainee(NamedTuple):
    """What a run trains: the optimizer, the role that becomes the result, and JSON files for the result."""

    optimizer: Optimizer
    role: Role
    files: JsonFiles


@dataclasses.dataclass
class RecipeState:
    """What recipes keep in a checkpoint, beside the weights and the optimizer."""

    kl_coef: float = 0.0
    rewards_hash: str | None = None  # of the reward functions' code
    judged_from: int = 0  # the step at which `rewards_hash` last changed
    # These have an entry for each example, so they are stale once the data changes.
    reference_log_probs: Tensor | None = None  # [examples, answers]
    start_scores: list[float] | None = None  # of the held-out examples
    start_responses: list[list[list[int]]] | None = None  # to each held-out prompt, a group of token ids

    def restore(self, saved: dict[str, Any], *, is_same_data: bool) -> None:
        """Takes the saved values. If the data has changed, the fields with an entry for each example are left out."""
        for name, value in saved.items():
            if is_same_data or name not in ("reference_log_probs", "start_scores", "start_responses"):
                setattr(self, name, value)


class Run:
    """The state of a run. With --eval-only there is no folder, and the only step is an evaluation."""

    def __init__(
        self,
        folder: RunFolder | None,
        settings: Settings,
        options: Options,
        steps: int,
        stack: contextlib.ExitStack,
        *,
        export_result: ExportResult,
        has_held_out: bool,
    ) -> None:
        self.has_held_out = has_held_out
        self.export_result = export_result
        self.folder = folder
        self.settings = settings
        self.total_steps = steps
        self.stack = stack
        self.training = options.training
        self.output = options.output
        self.trainee: Trainee | None = None  # from `begin` on
        self.shown: tuple[str, ...] = ()  # metrics, from `steps` on
        self.step = 0  # how many have finished
        self.history: list[Metrics] = []
        self.state = RecipeState()
        self.metrics: Metrics = {}  # of the step under way
        self.stops = StopRequests(self.save_alone)
        self.directory = Path.cwd()  # kept, since a reward function may change the working directory
        self.candidates = Candidates({})  # the held-out scores by step, and the best step's weights
        self.evaluation: Evaluation | None = None  # the latest or, after the last step, the result's
        self.distance = 0.0  # of the last step from the start, in nats

    @property
    def optimizer(self) -> Optimizer:
        assert self.trainee
        return self.trainee.optimizer

    def export(self) -> Write:
        """Gathers the weights as they are now, which all processes must do. Returns what writes them to a folder."""
        assert self.trainee
        return self.export_result(self.trainee.role, self.trainee.files)

    def begin(self, optimizer: Optimizer, role: Role, *, files: JsonFiles | None = None, rewards: str = "") -> None:
        """Sets what is trained, and resumes if there is a checkpoint. `state` must have its starting values by now.

        The result is the `role`, with further `files`. `rewards` is a hash of the reward functions' code, by which a
        resume notices an edit to that code.
        """
        self.trainee = Trainee(optimizer, role, files or {})
        if not self.folder:
            return
        if self.has_held_out:
            self.candidates = Candidates(optimizer.copy_weights())
        checkpoints = self.folder.checkpoints()
        if checkpoints:
            self.resume(self.folder, checkpoints[-1], rewards)
        self.state.rewards_hash = rewards
        if len(set(gather([self.step]))) > 1:
            raise UserError(f"{self.folder}: the machines see different checkpoints. Use a shared folder.")
        say(f"Training {optimizer.size:,} weights, with {optimizer.memory}. Writing to {self.folder.path}.")

    def resume(self, folder: RunFolder, checkpoint: Path, rewards: str) -> None:
        """Restores the run from the checkpoint, without the scores that other data or rewards have made stale."""
        state = upgraded_state(folder.load_state(checkpoint, process_rank() if self.optimizer.sharded else 0))
        self.optimizer.restore(state)
        self.optimizer.memory.restore(state["memory"])
        self.step = state["step"]
        self.history = state["history"]
        self.total_steps = max(self.total_steps, self.step)
        say(f"resuming from {checkpoint}")

        # DATA_INPUTS are the settings that hold the data's hashes.
        has_other_data = differences(read_settings(checkpoint) or {}, self.settings).keys() & DATA_INPUTS
        self.state.restore(state["recipe"], is_same_data=not has_other_data)
        if not has_other_data:
            self.candidates.restore(state["candidates"], self.optimizer.copy_weights)
        if self.state.rewards_hash not in (None, rewards):
            self.note_changed_rewards()

    def note_changed_rewards(self) -> None:
        """Tells the user, and from here on judges the run only by steps with the new reward."""
        say(
            "The reward function has changed since the checkpoint. Going on: the gain is measured with it as it is now."
        )
        self.state.judged_from = self.step
        self.candidates.forget()

    @property
    def rate(self) -> float:
        """The run's --lr. If the run chose its rates, this is the --lr that would give the same sum over the steps."""
        if self.optimizer.step_size.is_fixed:
            return self.optimizer.step_size.now.peak
        steps_done = self.step
        sum_of_rates = sum(line["lr"] for line in self.history)
        sum_of_factors = sum(rate_factor(step, steps_done, self.training) for step in range(steps_done))
        equivalent = sum_of_rates / sum_of_factors
        return float(f"{equivalent:.2g}")  # two significant digits

    @property
    def result_step(self) -> int:
        """The step whose weights become the result: the last step, or an earlier and better step."""
        return self.candidates.result(self.step) if self.folder else self.step

    def log(self, metrics: Metrics) -> None:
        """Adds metrics to the line of the step under way."""
        self.metrics |= metrics

    def steps(self, batches: Iterable[T], watch: Watch) -> Iterator[T]:
        """Yields the batches that are left. After each batch, logs the metrics, and evaluates and saves when due.

        `watch` has the recipe's evaluation. Afterwards the model has the weights of the result.
        """
        self.shown = watch.shown
        if self.folder:
            yield from self.train(self.folder, batches, watch)
        else:
            self.history.append({"step": 1})
            self.step = 1
            self.evaluate(watch)
        self.distance = watch.distance()
        if self.folder and self.result_step < self.step:
            self.optimizer.set_weights(self.candidates.best_weights)
            self.evaluation = None
        if watch.evaluate and not self.evaluation:
            with torch.no_grad():
                self.evaluation = watch.evaluate()

    def train(self, folder: RunFolder, batches: Iterable[T], watch: Watch) -> Iterator[T]:
        """Yields each batch that is left. Once the recipe has trained on the batch, logs, evaluates and saves."""
        self.stack.push(self.save_after_failure)
        with contextlib.ExitStack() as loop:
            # An error in a step is raised in the recipe and never reaches this generator, so this `with` can't close
            # `loop` then. `self.stack` does, and closing `loop` twice is harmless.
            self.stack.enter_context(loop)
            loop.enter_context(self.stops.listening())
            if self.step > 0:
                self.catch_up_after_resume(folder, watch)
            self.rewind_logs(folder)
            progress = Progress(self.history, self.total_steps, self.output, folder.path, self.settings, loop)
            saved_at = time.monotonic()
            for batch in itertools.islice(batches, self.step, None):
                started = time.monotonic()
                self.optimizer.begin_step(rate_factor(self.step, self.total_steps, self.training))
                self.metrics = {}
                yield batch
                self.end_step(progress.seconds())
                if self.evaluation_is_due():
                    self.evaluate(watch)
                if is_main_process():
                    folder.append("metrics.jsonl", self.history[-1:])
                    progress.show(self.history[-1], self.shown)

                step_seconds = time.monotonic() - started
                next_step_ends = time.monotonic() + step_seconds
                if self.checkpoint_is_due(is_late=next_step_ends - saved_at > SAVE_SECONDS):
                    self.save_checkpoint()
                    saved_at = time.monotonic()
                self.stop_if_asked()

    def catch_up_after_resume(self, folder: RunFolder, watch: Watch) -> None:
        """Brings best/ and the evaluations to where they would be right after the checkpoint's step."""
        if not self.candidates.scores:  # no evaluation had run yet, or the data or the rewards have changed
            on_main(lambda: folder.set_best_aside(self.step))
        evaluation_was_missed = self.evaluation_is_due() and self.step not in self.candidates.scores
        if evaluation_was_missed:
            self.evaluate(watch)
        else:
            # `keep_best` writes no best/ at a run's last step. If the run now goes further, best/ must be written.
            self.keep_best()

    def rewind_logs(self, folder: RunFolder) -> None:
        """Cuts the logs back to the step that the run starts from."""
        lines = "".join(json.dumps(line) + "\n" for line in self.history)
        on_main(lambda: write_text(folder.path / "metrics.jsonl", lines))
        on_main(lambda: folder.cut_log(ROLLOUT_LOG, self.step))

    def end_step(self, seconds: float) -> None:
        self.step += 1
        self.history.append({"step": self.step, "seconds": seconds, **self.metrics, "lr": self.optimizer.rate})
        self.optimizer.end_step()

    def checkpoint_is_due(self, *, is_late: bool) -> bool:
        """Whether to save now. `is_late` says that waiting a step would leave over SAVE_SECONDS unsaved."""
        return self.step % self.output.save_steps == 0 or self.step == self.total_steps or any(gather([is_late]))

    def evaluation_is_due(self) -> bool:
        return self.step == self.total_steps or self.step % (self.training.eval_steps or self.total_steps) == 0

    def judged(self) -> list[Metrics]:
        """Returns the metrics of the steps that can be compared: those since a reward last changed.

        If there has been no step since that change, returns the last step's metrics.
        """
        first = min(self.state.judged_from, len(self.history) - 1)
        return self.history[first:]

    def until_result(self) -> list[Metrics]:
        """Returns the metrics of the steps up to the result's."""
        return self.history[: self.result_step]

    def evaluate(self, watch: Watch) -> None:
        """Evaluates the model, adds the metrics to the latest step's line, and keeps the weights if they are best."""
        if not watch.evaluate:
            return
        with torch.no_grad():
            self.evaluation = evaluation = watch.evaluate()
        self.history[-1] |= {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        is_training = self.folder is not None  # --eval-only has no step to go back to, so it copies no weights
        copy_weights = self.optimizer.copy_weights if is_training else lambda: {}
        self.candidates.add(self.step, evaluation, copy_weights)
        self.keep_best()

    def keep_best(self) -> None:
        """Writes best/ if the current step is the best. If that step is also the last, removes best/ instead."""
        if not self.folder or self.candidates.best != self.step:
            return
        best = self.folder.path / "best"
        if self.step == self.total_steps:  # the result itself is the best
            on_main(lambda: remove_whole(best))
        else:
            write = self.export()
            on_main(lambda: write_atomically(best, write))

    def checkpoint(self) -> tuple[dict[str, Any], Settings, Write | None]:
        """Returns a checkpoint's state, its settings, and what writes the LoRA as PEFT loads it.

        A full fine-tune gets no such writer, since a whole model would double the checkpoint.
        """
        state = {"step": self.step, "history": self.history, "recipe": vars(self.state), **self.optimizer.state()}
        write = None if self.settings["--full-finetune"] else self.export()
        state |= {"memory": self.optimizer.memory.state(), "candidates": self.candidates.state(self.step)}
        return state, self.settings, write

    def save_checkpoint(self) -> None:
        """Writes a checkpoint and keeps only the newest --keep-checkpoints. All processes call this."""
        folder = self.folder
        assert folder
        state, settings, write = self.checkpoint()

        def save() -> None:
            folder.save(state, settings, write)
            for old in folder.checkpoints()[: -self.output.keep_checkpoints]:
                remove_whole(old)

        # The other processes write their shards first. `on_main` waits for them, and `folder.save` collects the files.
        if self.optimizer.sharded and process_rank():
            folder.save_shard(state, process_rank())
        on_main(save)

    def is_saved(self) -> bool:
        """Whether the latest finished step has a checkpoint, or there is no folder to save to."""
        return not self.folder or (self.directory / self.folder.path / f"checkpoint-{self.step}").exists()

    def save_alone(self) -> bool:
        """Saves the finished steps without the other processes, which may be waiting anywhere.

        Returns False if saving is impossible, as in a sharded run.
        """
        if not self.folder or not self.step or self.is_saved():
            return True
        with contextlib.suppress(Exception, SystemExit):  # the trouble that led here is the one to report
            # `rewind` undoes the updates of the unfinished step, and returns False if it can't.
            if not self.optimizer.sharded and self.optimizer.rewind():
                RunFolder(self.directory / self.folder.path).save(*self.checkpoint())
        return self.is_saved()

    def save_after_failure(self, error_type: Any, *_: Any) -> None:
        """An ExitStack's callback, which saves the finished steps when the run ends in an error."""
        if error_type in (None, KeyboardInterrupt):  # a second Ctrl-C asks not to wait
            return
        if self.step == 0 or self.is_saved():
            return
        has_saved = self.save_alone()
        if has_saved:
            print(f"Stopped in step {self.step + 1}. The steps before it are saved.", flush=True)

    def stop_if_asked(self) -> None:
        """Saves and exits if any process has had a signal.

        All processes call this at the same points, where the state is that of a finished step.
        """
        signal_number = max(gather([self.stops.number]))  # 0 if no signal has come
        if signal_number:
            if not all(gather([self.is_saved()])):
                self.save_checkpoint()
            say(f"Stopped after step {self.step} and saved. The same command resumes.")
            leave_processes()
            raise Stopped(SIGNAL_STATUS + signal_number)
