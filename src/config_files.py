"""Flags in a YAML file: reading --config, and writing the run.yaml that repeats a run."""

import argparse
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from src.errors import UserError, blame
from src.flags import SWITCH, spelled
from src.options import Options
from src.suggestions import unknown_flag

RUN_CONFIG = "run.yaml"
# A repeated run gets a new folder and name, so that it replaces nothing of the first run.
NOT_REPEATED = ("config", "output", "hub_repo", "hub_public", "run_name", "allow_other_data", "allow_other_script")
RUN_LENGTHS = {"epochs", "max_steps"}  # either flag on the command line overrides both flags in a config file
CHOSEN_BY_MACHINE = ("dtype", "quantize", "teacher_quantize", "batch_size")


class TextLoader(yaml.BaseLoader):
    """Keeps every value as it is written, since YAML's own types would turn `on` into True and `010` into 8."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [spelled(key.value.lstrip("-")) for key, _ in node.value]  # max_steps and max-steps are one flag
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"{name.lstrip('-')} is there twice.")
        return super().construct_mapping(node, deep)


def words_for(action: argparse.Action, written: Any, value: Any) -> list[str]:
    """Turns one entry of a config file into words of a command line.

    `written` is the entry's text as it is in the file, and `value` is that text as YAML parses it.
    """
    flag = action.option_strings[0]
    is_switch = action.nargs == 0
    if is_switch and not isinstance(value, bool):
        raise ValueError(f"{action.dest} is true or false, not {written}.")
    value_is_optional = action.nargs == "?"  # so `true` means the flag on its own
    if isinstance(value, bool) and (is_switch or value_is_optional):
        if value:
            return [flag]
        if isinstance(action, SWITCH):  # argparse's BooleanOptionalAction
            return [action.option_strings[1]]  # the flag's negative form
        return []
    if isinstance(value, dict):
        return [f"{flag}={json.dumps(value)}"]
    if not isinstance(written, list):
        return [f"{flag}={written}"]
    if action.nargs != "+":
        raise ValueError(f"{action.dest} takes one value, not a list.")
    return [f"{flag}={part}" for part in written]


def config_words(path: str, actions: Mapping[str, argparse.Action], overridden: Collection[str]) -> list[str]:
    """Reads a config file, and returns its flags as words of a command line.

    `actions` maps each flag's `dest` to its argparse action. `overridden` names the flags that the user also typed on
    the command line, which are left out.
    """
    if RUN_LENGTHS.intersection(overridden):
        overridden = {*overridden, *RUN_LENGTHS}
    words = []
    with blame(f"--config {path}"):
        text = Path(path).read_text(encoding="utf-8-sig")
        try:
            parsed = yaml.safe_load(text)
            written = yaml.load(text, TextLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if not isinstance(parsed, dict):
            raise ValueError("expected a flag's name and its value on each line, as `max-steps: 100`.")
        # Both have the same entries in the same order. In `written`, keys and values are text, without YAML's types.
        for key, value in zip(written, parsed.values(), strict=True):
            name = key.lstrip("-").replace("-", "_")
            if name not in actions or name == "config":
                raise UserError(f"--config {path}: {unknown_flag(key, actions.keys() - {'config'})}")
            if name not in overridden and value is not None:
                words += words_for(actions[name], written[key], value)
    return words


def run_config(options: Options) -> str:
    """Returns run.yaml: the flags that were given, and those whose default may differ on another machine."""
    entries = {}
    for name, value in options.values().items():
        script_has_flag = name not in options.without
        depends_on_machine = script_has_flag and name in CHOSEN_BY_MACHINE
        if (name in options.given or depends_on_machine) and name not in NOT_REPEATED:
            entries[name.replace("_", "-")] = list(value) if isinstance(value, tuple) else value
    heading = f"# With --config {RUN_CONFIG} and a new --output, this repeats the run.\n"
    return heading + yaml.safe_dump(entries, sort_keys=False, allow_unicode=True)
