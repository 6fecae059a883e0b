"""Showing a run's steps: in a terminal, in a log and in a tracker."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import accelerate
import torch
from tqdm.auto import tqdm

from src.errors import is_main_process, say, shows_bars
from src.files import public_name
from src.options import OutputOptions


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that are flags with a value, with local paths cut to their last part."""

    def public(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(public, value))
        return public_name(value) if isinstance(value, str) else value

    flags = {name: value for name, value in settings.items() if name.startswith("--")}
    return {name: public(value) for name, value in flags.items() if value is not None}


def start_tracker(
    options: OutputOptions, folder: Path, settings: Mapping[str, Any], stack: contextlib.ExitStack
) -> Any:
    """Starts wandb or TensorBoard with the run's flags. Closing `stack` finishes the returned tracker."""
    # The trackers use accelerate's logger, which raises unless this global state has been set up.
    accelerate.PartialState(cpu=not torch.cuda.is_available())
    name = options.run_name or folder.name
    if options.report_to == "wandb":
        tracker = accelerate.tracking.WandBTracker(os.environ.get("WANDB_PROJECT", "alignkit"), name=name)
    else:
        tracker = accelerate.tracking.TensorBoardTracker(name, folder / "tensorboard")
    tracker.start()
    stack.callback(tracker.finish)
    config = public_settings(settings)
    lists_as_text = {flag: str(value) for flag, value in config.items() if isinstance(value, list)}
    tracker.store_init_configuration(config | lists_as_text)  # TensorBoard takes no lists
    return tracker


class Progress:
    def __init__(
        self,
        history: list[dict[str, float]],
        steps: int,
        options: OutputOptions,
        folder: Path,
        settings: Mapping[str, Any],
        stack: contextlib.ExitStack,
    ) -> None:
        """`history` has the metrics of the steps before a resume, and `steps` is the run's total."""
        is_tracked = options.report_to != "none" and is_main_process()
        self.tracker = start_tracker(options, folder, settings, stack) if is_tracked else None
        self.bar = stack.enter_context(tqdm(total=steps, initial=len(history), disable=not shows_bars()))
        self.steps = steps
        seconds_before = history[-1]["seconds"] if history else 0
        self.started = time.monotonic() - seconds_before

    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 3)

    def show(self, metrics: dict[str, float], names: Sequence[str]) -> None:
        """Sends a step's metrics to the tracker, and shows the named metrics on the bar or in a line of the log."""
        step = int(metrics["step"])
        if self.tracker:
            tracked = {name: value for name, value in metrics.items() if name not in ("step", "seconds")}
            self.tracker.log(tracked, step=step)
        summary = ", ".join(f"{name} {metrics[name]:.3f}" for name in names if name in metrics)
        self.bar.set_postfix_str(summary, refresh=False)
        self.bar.update()
        if self.bar.disable:
            left = tqdm.format_interval(metrics["seconds"] / step * (self.steps - step))
            say(f"step {step}/{self.steps}: {summary}; {left} left")
