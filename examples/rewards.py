"""A reward for questions whose answer is a plain number. It also runs in TRL as it is.

For fractions and formulas, take TRL's checker: --reward-function trl.rewards:accuracy_reward
"""

import math
import re
from typing import Any

NUMBER = r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
# What stands before or after a number that is only a part of a fraction, a power or a root.
FORMULA_BEFORE = r"(/|\^|\^\{|\}\{|frac\{|sqrt[{(]?|√)\s*$"
FORMULA_AFTER = r"\s*(\^|\\(pi|sqrt)|π|√|\}\{)"


def as_float(number: str) -> float:
    return float(number.replace(",", ""))


def expected_number(answer: Any) -> float | None:
    """GSM8K puts its number after a worked solution and ####."""
    text = str(answer).rpartition("####")[2].strip().removeprefix("$")
    return as_float(text) if re.fullmatch(NUMBER, text) else None


def given_number(response: str) -> float | None:
    """The last one after the response's thoughts."""
    text = response.rpartition("</think>")[2]
    numbers = list(re.finditer(NUMBER, text))
    if "<think>" in text or not numbers:
        return None
    last = numbers[-1]
    if re.search(FORMULA_BEFORE, text[: last.start()]) or re.match(FORMULA_AFTER, text[last.end() :]):
        return None
    return as_float(last[0])


def numeric_answer(
    completions: list[Any], answer: list[Any], final_answers: list[str] | None = None, **_: Any
) -> list[float | None]:
    """1 where a response gives the record's `answer`, and None where that is not a plain number.

    alignkit's `final_answers` are empty for a thought that the prompt opened and the response never closed.
    """
    responses = final_answers or [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    rewards: list[float | None] = []
    for given, expected in zip(map(given_number, responses), map(expected_number, answer), strict=True):
        if expected is None:
            rewards.append(None)
        else:
            rewards.append(float(given is not None and math.isclose(given, expected)))
    return rewards
