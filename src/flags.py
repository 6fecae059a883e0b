"""From the fields of frozen dataclasses to a command line."""

import argparse
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any


def bounded(kind: type, low: float, high: float = math.inf, *, ends: str = "[]") -> Callable[[str], float]:
    """Returns an argparse type for a finite number in an interval. In `ends`, a round bracket excludes that end."""
    excludes_low = ends[0] == "("
    excludes_high = ends[1] == ")"
    limits = f"above {low}" if excludes_low else f"at least {low}"
    if high < math.inf:
        limits += f" and below {high}" if excludes_high else f" and at most {high}"

    def number(text: str) -> float:
        value = kind(text)
        is_within = math.isfinite(value) and low <= value <= high
        is_excluded = (excludes_low and value == low) or (excludes_high and value == high)
        if not is_within or is_excluded:
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return number


COUNT = bounded(int, 1)
POSITIVE = bounded(float, 0, ends="(]")
NON_NEGATIVE = bounded(float, 0)
SHARE = bounded(float, 0, 1, ends="[)")
SWITCH = argparse.BooleanOptionalAction


def flag(default: Any, text: str, *, free: bool = False, needs: str = "", unless: str = "", **parsing: Any) -> Any:
    """Declares a field that is set from the command line. A default of None is worked out later, or means "none".

    `text`: the flag's help.
    `free`: a resume may change the flag. For flags that don't affect the weights, or that the data's hash covers.
    `needs`: field names, with spaces between. The flag has no effect unless one of these fields is on.
    `unless`: field names, with spaces between. The flag has no effect if one of these fields is on.

    `parsing` goes to argparse's `add_argument`, except for two keywords:
    `neutral`: the value to assume for a run that was saved before the flag existed. If left out, it is `default`.
    `repeats`: the flag takes several values, even though `default` is not ().
    """
    neutral = parsing.pop("neutral", default)
    if default is False:
        parsing.setdefault("action", "store_true")
    if parsing.pop("repeats", default == ()):
        parsing |= {"action": "extend", "nargs": "+"}
    metadata = {
        "help": text,
        "free": free,
        "needs": needs.split(),
        "unless": unless.split(),
        "neutral": neutral,
        "parsing": parsing,
    }
    return dataclasses.field(default=default, metadata=metadata)


def spelled(name: str) -> str:
    """Turns a field's name into its flag: max_steps into --max-steps."""
    return f"--{name.replace('_', '-')}"


def flags_of(groups: Iterable[Any]) -> dict[str, dataclasses.Field]:
    """Returns the fields that were declared with `flag`, by name. `groups` are dataclasses or their instances."""
    flags = {}
    for group in groups:
        for field in dataclasses.fields(group):
            if field.metadata:
                flags[field.name] = field
    return flags


def add_flag(section: Any, field: dataclasses.Field, default: object, text: str | None) -> None:
    """Adds a flag to a section of a parser. `text`, if given, replaces the field's help.

    `default` is only shown in the help. argparse gets no default, so that parsing returns only the given flags.
    """
    text = text or field.metadata["help"]
    parsing = field.metadata["parsing"]
    if parsing.get("action") is SWITCH and default is not None:
        text += " (default: on)" if default else " (default: off)"
    elif default not in (None, ()) and default is not False:
        text += f" (default: {default})"
    if "type" in parsing:
        parsing = {"metavar": "N"} | parsing
    section.add_argument(spelled(field.name), default=argparse.SUPPRESS, help=text, **parsing)


def ignored_flags(groups: Sequence[object], values: Mapping[str, object], argv: Sequence[str]) -> Iterator[str]:
    """Yields a sentence for each given flag that has no effect, and for each single-valued flag that is repeated.

    `groups` are dataclasses of flags, and `values` has all their values by name. See `flag` for `needs` and `unless`.
    """

    def is_on(name: str) -> bool:
        return bool(values.get(name)) and values[name] != "none"

    without_values = [word.partition("=")[0] for word in argv]
    counts = Counter(word.replace("--no-", "--", 1) for word in without_values)  # --no-x counts as --x
    for name, field in flags_of(groups).items():
        times_given = counts[spelled(name)]
        if not times_given:
            continue
        may_repeat = field.metadata["parsing"].get("nargs") == "+"
        if times_given > 1 and not may_repeat:
            yield f"{spelled(name)} is given more than once: {values[name]} counts."
        needs = field.metadata["needs"]
        if needs and not any(map(is_on, needs)):
            yield f"{spelled(name)} has no effect without {spelled(needs[0])}."
        for other in filter(is_on, field.metadata["unless"]):
            yield f"{spelled(name)} has no effect with {spelled(other)}."
