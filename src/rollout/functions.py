"""Calling a user's reward function, and checking what it gives.

A function's form is the signature that it follows: TRL's, verl's, OpenRLHF's, or our (prompts, responses, records). A
sample is one response, with its prompt and its record of the data.
"""

import contextlib
import copy
import inspect
import math
import re
import traceback
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from src.data.chat import Chat
from src.errors import UserError, say
from src.rollout.background import in_background
from src.rollout.forms import (
    FINAL_ANSWERS,
    VERL_RESPONSE_NAMES,
    Form,
    RewardLog,
    Sample,
    Signature,
    has_message_prompts,
    openrlhf_arguments,
    plain_prompt,
    trl_arguments,
    truth_of,
    verl_arguments,
)
from src.rollout.user_code import Definition

LARGEST_REWARD = 1e12  # its square, summed over a batch, is still finite in fp32
# The errors of a function that is given strings and takes them for messages.
WANTED_MESSAGES = "string indices must be|string index out of range|'str' object has no attribute 'get'"
SHOWN_RETURN_VALUE = 200  # characters, in a message


class RewardFunction:
    def __init__(self, definition: Definition, columns: Collection[str], first: Sample, chat: Chat) -> None:
        """`columns` are the data's column names, and `first` is a sample that shows whether it has a ground truth."""
        self.code = definition.code
        self.name = definition.name
        self.label = definition.label
        self.function = definition.callable
        self.chat = chat
        self.signature = Signature(self.function)
        self.signature.check(self.label, columns)
        self.form = self.signature.form(columns)
        self.wants_messages = False
        if truth_of(first.conversation.record) is None:
            self.check_without_truth()

    def check_without_truth(self) -> None:
        """For data without a ground truth: refuses a function that needs one, and warns of OpenRLHF's empty labels."""
        if {"ground_truth", "ground_truths"}.intersection(self.signature.names) and self.form != Form.TRL:
            raise UserError(f"{self.label} needs a ground truth. Name its column with --columns ground_truth=NAME.")
        if self.form == Form.OPENRLHF:
            say(f"{self.label} gets empty labels. If it needs some, name their column with --columns labels=NAME.")

    @contextlib.contextmanager
    def running(self, samples: Sequence[Sample]) -> Iterator[None]:
        """Wraps the user's code, and reports a failure with its line and sample."""

        def remark(error: BaseException) -> str:
            return f"\nMend it, then run again. It was given {culprit_of(error, samples)}"

        with self.code.blamed(self.label, remark), self.code.running():
            yield

    def call(self, *positional: Any, **offered: Any) -> Any:
        """Calls the function with those of the `offered` keywords that it accepts, and waits for an async one."""
        given = self.function(*positional, **self.signature.taken(offered))
        if inspect.iscoroutine(given):
            return in_background(given).result()
        return given

    def call_as_trl(self, samples: Sequence[Sample], progress: object, log: RewardLog) -> Any:
        """Calls a TRL reward with strings, or with messages if the data has them or strings make it fail."""
        first = samples[0]
        as_messages = self.wants_messages or bool(first.turns) or has_message_prompts(first.conversation.record)
        arguments = trl_arguments(samples, progress, log, as_messages=as_messages)
        # Beyond TRL's keywords, a function may ask for the responses without their thoughts.
        if FINAL_ANSWERS in self.signature.names:
            arguments[FINAL_ANSWERS] = [sample.answer for sample in samples]
        try:
            return self.call(**arguments)
        except (TypeError, IndexError, AttributeError) as error:
            if as_messages or not re.search(WANTED_MESSAGES, str(error)):
                raise
        self.wants_messages = True
        return self.call_as_trl(samples, progress, log)

    def call_as_verl(self, sample: Sample) -> Any:
        arguments = verl_arguments(sample)
        # verl's functions call the response by one of several names.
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

    def call_in_its_form(self, samples: Sequence[Sample], progress: object, log: RewardLog) -> Any:
        if self.form == Form.TRL:
            return self.call_as_trl(samples, progress, log)
        if self.form == Form.VERL:
            return [self.call_as_verl(sample) for sample in samples]
        if self.form == Form.VERL_BATCH:
            return self.call_as_verl_batch(samples)
        if self.form == Form.OPENRLHF:
            return self.call_as_openrlhf(samples)
        prompts = [plain_prompt(sample.conversation) for sample in samples]
        records = [sample.conversation.record for sample in samples]
        return self.call(prompts, [sample.text for sample in samples], records)

    def __call__(self, samples: Sequence[Sample], progress: object, log: RewardLog) -> list[float]:
        """Returns a reward for each sample, or NaN where a function in TRL's form says that it doesn't apply.

        Such a function gets `progress` as `trainer_state`.
        """
        # The function may change what it is given.
        copies = [sample._replace(conversation=copy.deepcopy(sample.conversation)) for sample in samples]
        with self.running(copies):
            given = self.call_in_its_form(copies, copy.copy(progress), log)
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
        return finite_reward(score, self.definition(), sample)

    def definition(self) -> str:
        """Returns the function's label for a message, with the line of its definition where that is known."""
        if inspect.isfunction(self.function):
            return f"{self.label} (line {self.function.__code__.co_firstlineno})"
        return self.label


def finite_reward(score: Any, giver: str, sample: Sample) -> float:
    """Returns the score as a float, or refuses it. `giver` names the function in the message."""
    is_one_entry = isinstance(score, Tensor) and score.numel() == 1
    is_number = is_one_entry or isinstance(score, int | float | np.number | np.bool_)
    if not (is_number and abs(score) <= LARGEST_REWARD):
        raise UserError(
            f"{giver} must give finite numbers, of at most {LARGEST_REWARD:.0e} in size. "
            f"Mend it, then run again: the reward is {score!r} for {sample}"
        )
    return float(score)


def culprit_of(error: BaseException, samples: Sequence[Sample]) -> Sample:
    """The sample whose text or record the innermost frame of the user's code holds, or else the first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename != __file__]
    for frame in reversed(frames):
        for value in frame.f_locals.values():
            for sample in samples:
                if value is sample.text or value is sample.conversation.record:
                    return sample
    return samples[0]
