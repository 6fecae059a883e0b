"""What makes a run the same run, also after flags were added or defaults changed.

run.json holds every flag that bears on the weights, and hashes of the inputs. The entries in NOTES are not compared.

`spelled` turns a field's name into its flag, as max_steps into --max-steps. A flag is "free" if a resume may change
the flag. A flag's "neutral" value gives the behaviour from before the flag existed.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from src.flags import flags_of, spelled
from src.options import Options
from src.training.checkpoints import RESULT_NOTES, RunFolder, Settings
from src.training.migration import upgraded_settings

NOTES = ("alignkit_format", "defaults", "date", "commits", "exact_prompts", "adds_template", *RESULT_NOTES)
DATA_INPUTS = ("the data", "the records", "the labels")  # the names of the data's hashes
SCRIPT = "the edited script"  # the name of the script's hash
FOLDER_DIGITS = 8  # how many digits of a hash go into a default folder's name


def as_setting(value: Any) -> Any:
    """Turns a flag's value into its form in run.json. A repeatable flag is a list only if it has several values."""
    if not isinstance(value, tuple):
        return value
    if len(value) > 1:
        return list(value)
    return value[0] if value else None


def bearing_flags(options: Options) -> dict[str, dataclasses.Field]:
    """Returns the flags that bear on the trained weights, and that a resume therefore can't change."""
    return {name: field for name, field in flags_of(options.groups).items() if not field.metadata["free"]}


def settings_of(options: Options, inputs: Mapping[str, Any]) -> Settings:
    """Returns the content of a run.json: the flags that bear on the weights, the inputs' hashes, and the notes."""
    values = options.values()
    names = bearing_flags(options)
    flags = {spelled(name): as_setting(values[name]) for name in names}
    notes: Settings = {
        "defaults": [spelled(name) for name in names if name not in options.given],
        "date": options.data.date,
        "commits": dict(options.model.commits),
        "exact_prompts": options.data.exact_prompts,
        "adds_template": options.data.adds_template,
    }
    return {"recipe": options.recipe, **flags, **inputs, **notes}


def completed(saved: Settings, options: Options, folder: RunFolder) -> Settings:
    """Upgrades saved settings, and gives the flags that are newer than the saved run their neutral values."""
    saved = upgraded_settings(saved, options, folder.path)
    added = {
        spelled(name): as_setting(field.metadata["neutral"])
        for name, field in bearing_flags(options).items()
        if spelled(name) not in saved
    }
    return saved | added | {"defaults": [*saved["defaults"], *added]}


def with_saved_defaults(options: Options, saved: Settings) -> Options:
    """Returns the options with the saved run's value for each flag that is unset both in that run and now.

    The saved run also gives the date for chat templates, the Hub commits, and how the prompts were split and rendered.
    """
    values = options.values()
    kept = {}
    for name in bearing_flags(options):
        is_default_in_both = spelled(name) in saved["defaults"] and name not in options.given
        is_repeatable = isinstance(
            values[name], tuple
        )  # such a flag's default is always (), which run.json has as null
        if is_default_in_both and not is_repeatable:
            kept[name] = saved[spelled(name)]
    commits = tuple(saved.get("commits", {}).items())
    kept |= {name: saved[name] for name in ("exact_prompts", "adds_template")}
    return options.replace(**kept, date=saved.get("date"), commits=commits)


def could_be_same_run(options: Options, saved: Settings, ignoring: Collection[str] = ()) -> bool:
    """Whether the flags match the saved run's. A flag that is still None is filled in later, so is not compared."""
    settled = {name: value for name, value in settings_of(options, inputs={}).items() if value is not None}
    return all(saved.get(name) == value for name, value in settled.items() if name not in (*NOTES, *ignoring))


def differences(saved: Settings, settings: Settings) -> dict[str, str]:
    """Describes each saved setting that has changed. An input that an earlier release didn't record can't differ."""
    return {
        name: f"{name} was {value}, is now {settings.get(name)}"
        for name, value in saved.items()
        if name not in NOTES and settings.get(name) != value
    }


def new_default_folder(options: Options, inputs: Mapping[str, Any]) -> RunFolder:
    """Returns an unused folder, for a command that continues no saved run.

    The folder's name is a hash of what the user chose, so that neither a new flag nor a new default changes the name.
    """
    values = options.values()
    chosen = {
        name: values[name]
        for name, field in bearing_flags(options).items()
        if name in options.given and values[name] != field.metadata["neutral"]
    }
    known = {name: value for name, value in inputs.items() if value is not None}
    digest = hashlib.sha256(json.dumps([chosen, known], sort_keys=True).encode()).hexdigest()
    # If another run has taken a name, the next suffix starts one digit further into the hash.
    suffixes = (digest[start : start + FOLDER_DIGITS] for start in range(len(digest) - FOLDER_DIGITS))
    folders = (RunFolder(Path(f"outputs/{options.recipe}-{suffix}")) for suffix in suffixes)
    return next(folder for folder in folders if not folder.saved_settings())
