"""Calling a user's reward function, and checking what it gives."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import re
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from src.data.chat import Chat
from src.errors import Stopped, UserError, say
from src.rollout.forms import (
    FINAL_ANSWERS,
    VERL_RESPONSE_NAMES,
    Form,
    Sample,
    Signature,
    has_message_prompts,
    openrlhf_arguments,
    plain_prompt,
    trl_arguments,
    truth_of,
    verl_arguments,
)
from src.rollout.user_code import UserCode

LARGEST_REWARD = 1e12  # its square, summed over a batch, is still finite in fp32
# The errors of a function that is given strings and takes them for messages.
WANTED_MESSAGES = "string indices must be|string index out of range|'str' object has no attribute 'get'"
SHOWN_RETURN_VALUE = 200  # characters, in a message


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop for all calls, since a function's clients and semaphores are bound to it."""
    return asyncio.new_event_loop()


class RewardFunction:
    def __init__(self, code: UserCode, name: str, columns: Collection[str], first: Sample, chat: Chat) -> None:
        """`first` is a sample of the data."""
        self.code = code
        self.name = name
        self.label = f"--reward-function {code.location}:{name}" if code.location else f"--reward-function {name}"
        self.chat = chat
        self.file = self.code.file  # for a failure while it loads
        if not self.code.exists:
            raise UserError(f"{self.label}: no such file or module. Write it as rewards.py:my_function.")
        with self.running([]):
            module = self.code.load()
            self.function: Any = getattr(module, self.name, None)
        if not callable(self.function):
            raise UserError(f"{self.label}: {code.location} defines no function {self.name}.")
        self.file = Path(module.__file__) if module.__file__ else None

        self.signature = Signature(self.function)
        self.signature.check(self.label, columns)
        self.form = self.signature.form(columns)
        self.wants_messages = False
        if truth_of(first.conversation.record) is None:
            self.check_without_truth()

    def check_without_truth(self) -> None:
        if {"ground_truth", "ground_truths"}.intersection(self.signature.names) and self.form != Form.TRL:
            raise UserError(f"{self.label} needs a ground truth. Name its column with --columns ground_truth=NAME.")
        if self.form == Form.OPENRLHF:
            say(f"{self.label} gets empty labels. If it needs some, name their column with --columns labels=NAME.")

    def source(self) -> bytes:
        return self.file.read_bytes() if self.file else b""

    @contextlib.contextmanager
    def running(self, samples: Sequence[Sample]) -> Iterator[None]:
        """Wraps the user's code, and reports a failure with its line and sample."""
        try:
            with self.code.running():
                yield
        except (torch.OutOfMemoryError, Stopped):
            raise
        except (Exception, SystemExit) as error:
            text = f"{self.label} failed with {type(error).__name__}: {error}{self.place_of(error)}"
            if samples:
                text += f"\nMend it, then run again. It was given {culprit_of(error, samples)}"
            raise UserError(text) from error

    def place_of(self, error: BaseException) -> str:
        folder = str(self.file.parent) if self.file else ""
        lines = traceback.extract_tb(error.__traceback__)
        user_lines = [line for line in lines if line.filename.startswith(folder) and line.filename != __file__]
        if not user_lines:
            return ""
        innermost = user_lines[-1]
        return f" at line {innermost.lineno} of {Path(innermost.filename).name}:\n    {innermost.line}"

    def call(self, *positional: Any, **offered: Any) -> Any:
        given = self.function(*positional, **self.signature.taken(offered))
        if inspect.iscoroutine(given):
            return event_loop().run_until_complete(given)
        return given

    def call_as_trl(self, samples: Sequence[Sample], progress: object) -> Any:
        """Calls a TRL reward with strings, or with messages if the data has them or strings make it fail."""
        as_messages = self.wants_messages or has_message_prompts(samples[0].conversation.record)
        arguments = trl_arguments(samples, progress, as_messages=as_messages)
        if FINAL_ANSWERS in self.signature.names:
            arguments[FINAL_ANSWERS] = [sample.answer for sample in samples]
        try:
            return self.call(**arguments)
        except (TypeError, IndexError, AttributeError) as error:
            if as_messages or not re.search(WANTED_MESSAGES, str(error)):
                raise
        self.wants_messages = True
        return self.call_as_trl(samples, progress)

    def call_as_verl(self, sample: Sample) -> Any:
        arguments = verl_arguments(sample)
        name = next(name for name in VERL_RESPONSE_NAMES if name in self.signature.names)
        arguments[name] = arguments.pop("solution_str")
        return self.call(**arguments)

    def call_as_verl_batch(self, samples: Sequence[Sample]) -> Any:
        rows = [verl_arguments(sample) for sample in samples]
        arguments = {}
        for name in rows[0]:
            arguments[f"{name}s"] = [row[name] for row in rows]
        return self.call(**arguments)

    def call_as_openrlhf(self, samples: Sequence[Sample]) -> Any:
        given = self.call(**openrlhf_arguments(samples, self.chat))
        if isinstance(given, dict):
            return given.get("rewards", given)
        return given

    def call_in_its_form(self, samples: Sequence[Sample], progress: object) -> Any:
        if self.form == Form.TRL:
            return self.call_as_trl(samples, progress)
        if self.form == Form.VERL:
            return [self.call_as_verl(sample) for sample in samples]
        if self.form == Form.VERL_BATCH:
            return self.call_as_verl_batch(samples)
        if self.form == Form.OPENRLHF:
            return self.call_as_openrlhf(samples)
        prompts = [plain_prompt(sample.conversation) for sample in samples]
        records = [sample.conversation.record for sample in samples]
        return self.call(prompts, [sample.text for sample in samples], records)

    def __call__(self, samples: Sequence[Sample], progress: object) -> list[float]:
        """Returns a reward for each sample, or NaN where a function in TRL's form says that it doesn't apply.

        Such a function gets `progress` as `trainer_state`.
        """
        # The function may change what it is given.
        copies = [sample._replace(conversation=copy.deepcopy(sample.conversation)) for sample in samples]
        with self.running(copies):
            given = self.call_in_its_form(copies, copy.copy(progress))
        if hasattr(given, "tolist"):
            given = given.tolist()
        if not isinstance(given, list | tuple) or len(given) != len(samples):
            raise UserError(
                f"{self.definition()} must give one number for each of {len(samples)} responses, but gave "
                f"{str(given)[:SHOWN_RETURN_VALUE]}. The first is to {samples[0]}"
            )
        return [self.as_reward(score, sample) for score, sample in zip(given, samples, strict=True)]

    def as_reward(self, score: Any, sample: Sample) -> float:
        if score is None and self.form == Form.TRL:
            return math.nan
        if isinstance(score, dict) and self.form in (Form.VERL, Form.VERL_BATCH):
            score = score.get("score", score)
        is_number = isinstance(score, int | float | np.number | np.bool_ | Tensor)
        if not (is_number and abs(score) <= LARGEST_REWARD):
            raise UserError(
                f"{self.definition()} must give finite numbers, of at most {LARGEST_REWARD:.0e} in size. "
                f"Mend it, then run again: the reward is {score!r} for {sample}"
            )
        return float(score)

    def definition(self) -> str:
        if inspect.isfunction(self.function):
            return f"{self.label} (line {self.function.__code__.co_firstlineno})"
        return self.label


def culprit_of(error: BaseException, samples: Sequence[Sample]) -> Sample:
    """The sample whose text or record the innermost frame of the user's code holds, or else the first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename != __file__]
    for frame in reversed(frames):
        for value in frame.f_locals.values():
            for sample in samples:
                if value is sample.text or value is sample.conversation.record:
                    return sample
    return samples[0]
