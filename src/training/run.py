"""What surrounds a recipe's loop: steps, metrics, evaluations and checkpoints."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from src.devices import gather, leave_processes, on_main, process_rank
from src.errors import Stopped, UserError, is_main_process, say
from src.files import remove_whole, write_atomically, write_text
from src.options import Options, TrainingOptions
from src.sequences import T, chunked, shuffled_epochs
from src.training.checkpoints import RunFolder, Settings, read_settings
from src.training.evaluation import Candidates, Metrics, Watch
from src.training.identity import DATA_INPUTS, differences
from src.training.migration import upgraded_state
from src.training.optimizer import Optimizer, rate_factor
from src.training.progress import Progress
from src.training.stopping import StopRequests

SAVE_SECONDS = 600
ROLLOUT_LOG = "rollouts.jsonl"
Export = Callable[[], Callable[[Path], None]]  # all processes gather the result, and one then writes it to a folder


@dataclasses.dataclass
class RecipeState:
    """What recipes keep in a checkpoint, beside the weights and the optimizer."""

    kl_coef: float = 0.0
    rewards_hash: str | None = None  # of the reward functions' code
    judged_from: int = 0  # the step at which that last changed
    # These are known by example, so they end with a change of data.
    reference_log_probs: Tensor | None = None  # [examples, answers]
    start_scores: list[float] | None = None  # of the held-out examples
    start_responses: list[list[list[int]]] | None = None  # to each held-out prompt, a group of token ids

    def restore(self, saved: dict[str, Any], *, is_same_data: bool) -> None:
        for name, value in saved.items():
            if is_same_data or name not in ("reference_log_probs", "start_scores", "start_responses"):
                setattr(self, name, value)


def plan_batches(items: Sequence[T], steps: int, options: TrainingOptions, *, full: bool = False) -> Iterator[list[T]]:
    """In a new order every epoch. An epoch's last batch may be short, unless all must be `full`."""
    epochs = shuffled_epochs(len(items), options.seed)
    stretches = [itertools.chain.from_iterable(epochs)] if full else epochs
    batches = itertools.chain.from_iterable(chunked(order, options.batch_size) for order in stretches)
    return ([items[index] for index in batch] for batch in itertools.islice(batches, steps))


class Run:
    """With --eval-only there is no folder, and the only step is an evaluation."""

    def __init__(
        self,
        folder: RunFolder | None,
        settings: Settings,
        options: Options,
        steps: int,
        stack: contextlib.ExitStack,
        *,
        has_held_out: bool,
    ) -> None:
        self.has_held_out = has_held_out
        self.folder, self.settings, self.total_steps, self.stack = folder, settings, steps, stack
        self.training, self.output = options.training, options.output
        self.step = 0  # how many have finished
        self.history: list[Metrics] = []
        self.state = RecipeState()
        self.metrics: Metrics = {}  # of the step under way
        self.stops = StopRequests(self.save_alone)
        self.directory = Path.cwd()  # a reward may be in another when the run is saved
        self.candidates = Candidates({})
        self.distance = 0.0  # of the last step from the start, in nats

    def begin(self, optimizer: Optimizer, export: Export, rewards: str = "") -> None:
        """Resume, if there is a checkpoint. `state` must have its starting values by now.

        `rewards` is a hash of the reward functions' code, which people mend on the way.
        """
        self.optimizer, self.export = optimizer, export
        if not self.folder:
            return
        if self.has_held_out:
            self.candidates = Candidates(optimizer.copy_weights())
        for newest in self.folder.checkpoints()[-1:]:
            self.resume(self.folder, newest, rewards)
        self.state.rewards_hash = rewards
        if len(set(gather([self.step]))) > 1:
            raise UserError(f"{self.folder}: the machines see different checkpoints. Use a shared folder.")
        say(f"{optimizer.size:,} weights train; {optimizer.memory}; writing to {self.folder.path}")

    def resume(self, folder: RunFolder, checkpoint: Path, rewards: str) -> None:
        state = upgraded_state(folder.load_state(checkpoint, process_rank() if self.optimizer.sharded else 0))
        self.optimizer.restore(state)
        self.optimizer.memory.restore(state["memory"])
        self.step, self.history = state["step"], state["history"]
        self.total_steps = max(self.total_steps, self.step)
        say(f"resuming from {checkpoint}")

        has_other_data = differences(read_settings(checkpoint) or {}, self.settings).keys() & DATA_INPUTS
        self.state.restore(state["recipe"], is_same_data=not has_other_data)
        if not has_other_data:
            self.candidates.restore(state["candidates"], self.optimizer.copy_weights)
        if self.state.rewards_hash not in (None, rewards):
            self.note_changed_rewards()

    def note_changed_rewards(self) -> None:
        say(
            "The reward function has changed since the checkpoint. Going on: the gain is measured with it as it is now."
        )
        self.state.judged_from = self.step
        self.candidates.forget()

    @property
    def rate(self) -> float:
        """The run's --lr or, where its rate was measured, the --lr whose steps add up to the same."""
        if self.optimizer.step_size.is_fixed:
            return self.optimizer.step_size.now.peak
        factors = (rate_factor(step, self.step, self.training) for step in range(self.step))
        return float(f"{sum(line['lr'] for line in self.history) / sum(factors):.2g}")

    @property
    def result_step(self) -> int:
        return self.candidates.result(self.step) if self.folder else self.step

    def log(self, metrics: Metrics) -> None:
        self.metrics |= metrics

    def steps(self, batches: Iterable[T], watch: Watch) -> Iterator[T]:
        """The batches that are left. After each come its metrics and, when due, an evaluation and a checkpoint.

        Afterwards the model has the weights of the result.
        """
        self.watch = watch
        if self.folder:
            yield from self.train(self.folder, batches)
        else:
            self.history.append({"step": 1})
            self.step = 1
            self.evaluate()
        self.distance = watch.distance()
        if self.folder and self.result_step < self.step:
            self.optimizer.set_weights(self.candidates.best_weights)

    def train(self, folder: RunFolder, batches: Iterable[T]) -> Iterator[T]:
        self.stack.push(self.save_after_failure)
        with contextlib.ExitStack() as loop:
            self.stack.enter_context(loop)  # a failing step leaves this generator suspended
            loop.enter_context(self.stops.listening())
            if self.history and not self.candidates.scores:
                on_main(lambda: folder.set_best_aside(self.step))
            if self.history and self.evaluation_is_due() and self.step not in self.candidates.scores:
                self.evaluate()  # it failed before
            elif self.history:
                self.keep_best()  # a finished run's result is about to be replaced
            lines = "".join(json.dumps(line) + "\n" for line in self.history)
            on_main(lambda: write_text(folder.path / "metrics.jsonl", lines))
            on_main(lambda: folder.cut_log(ROLLOUT_LOG, self.step))
            progress = Progress(self.history, self.total_steps, self.output, folder.path, self.settings, loop)
            saved_at = time.monotonic()
            for batch in itertools.islice(batches, self.step, None):
                self.optimizer.begin_step(rate_factor(self.step, self.total_steps, self.training))
                self.metrics, started = {}, time.monotonic()
                yield batch
                self.step += 1
                self.history.append(
                    {"step": self.step, "seconds": progress.seconds(), **self.metrics, "lr": self.optimizer.rate}
                )
                self.optimizer.begin_step(self.optimizer.rate_factor)
                if self.evaluation_is_due():
                    self.evaluate()
                if is_main_process():
                    folder.append("metrics.jsonl", self.history[-1:])
                    progress.show(self.history[-1], self.watch.shown)
                is_late = 2 * time.monotonic() - started - saved_at > SAVE_SECONDS  # by the next step's end
                if self.step % self.output.save_steps == 0 or self.step == self.total_steps or any(gather([is_late])):
                    self.save_checkpoint()
                    saved_at = time.monotonic()
                self.stop_if_asked()

    def evaluation_is_due(self) -> bool:
        return self.step == self.total_steps or self.step % (self.training.eval_steps or self.total_steps) == 0

    def judged(self) -> list[Metrics]:
        """The steps whose figures can be compared: those since a reward last changed."""
        return self.history[min(self.state.judged_from, len(self.history) - 1) :]

    def until_result(self) -> list[Metrics]:
        return self.history[: self.result_step]

    def evaluate(self) -> None:
        if not self.watch.evaluate:
            return
        with torch.no_grad():
            evaluation = self.watch.evaluate()
        self.history[-1] |= {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        self.candidates.add(self.step, evaluation, self.optimizer.copy_weights if self.folder else dict)
        self.keep_best()

    def keep_best(self) -> None:
        if (folder := self.folder) and self.candidates.best == self.step:
            if self.step == self.total_steps:  # the result itself is the best
                on_main(lambda: remove_whole(folder.path / "best"))
            else:
                write = self.export()
                on_main(lambda: write_atomically(folder.path / "best", write))

    def checkpoint(self) -> tuple[dict[str, Any], Settings, Callable[[Path], None] | None]:
        """A LoRA is also there as PEFT loads it. A whole model would double the checkpoint."""
        state = {"step": self.step, "history": self.history, "recipe": vars(self.state), **self.optimizer.state()}
        write = None if self.settings["--full-finetune"] else self.export()
        state |= {"memory": self.optimizer.memory.state(), "candidates": self.candidates.state(self.step)}
        return state, self.settings, write

    def save_checkpoint(self) -> None:
        folder = self.folder
        assert folder
        state, settings, write = self.checkpoint()

        def save() -> None:
            folder.save(state, settings, write)
            for old in folder.checkpoints()[: -self.output.keep_checkpoints]:
                remove_whole(old)

        if self.optimizer.sharded and process_rank():
            folder.save_shard(state, process_rank())
        on_main(save)

    def is_saved(self) -> bool:
        return not self.folder or (self.directory / self.folder.path / f"checkpoint-{self.step}").exists()

    def save_alone(self) -> bool:
        """Without the other processes, which may be waiting anywhere. False where that can't be done, as in a shard."""
        if not self.folder or not self.step or self.is_saved():
            return True
        with contextlib.suppress(Exception, SystemExit):  # the trouble that led here is the one to report
            if not self.optimizer.sharded and self.optimizer.rewind():
                RunFolder(self.directory / self.folder.path).save(*self.checkpoint())
        return self.is_saved()

    def save_after_failure(self, kind: Any, *_: Any) -> None:
        if kind not in (None, KeyboardInterrupt) and self.step and not self.is_saved() and self.save_alone():
            print(f"Stopped in step {self.step + 1}. The steps before it are saved.", flush=True)

    def stop_if_asked(self) -> None:
        """All processes call this at the same points, where the state is that of a finished step."""
        if number := max(gather([self.stops.number])):
            if not all(gather([self.is_saved()])):
                self.save_checkpoint()
            say(f"Stopped after step {self.step} and saved. The same command resumes.")
            leave_processes()
            raise Stopped(128 + number)
