"""A script's command line: its parser, its help, and how its words become options."""

import argparse
import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from src.config_files import config_words
from src.errors import UserError, say
from src.flags import add_flag, flags_of, ignored_flags
from src.options import DataOptions, ModelOptions, Options, OutputOptions, TrainingOptions
from src.suggestions import unknown_flag

# A script's help lists these flags first, if the script has them.
USUAL_FLAGS = (
    *("base", "data", "output", "sft_adapter", "adapter", "teacher", "teacher_prompt"),
    *("reward_function", "reward_model", "reward_adapter", "tools", "environment", "max_new_tokens", "max_length"),
    *("epochs", "max_steps", "batch_size", "lr", "eval_data", "dry_run", "eval_only", "chat", "merge", "config"),
)


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raises a one-line error, where argparse would print the usage of every flag first."""
        raise UserError(message)

    @property
    def actions(self) -> dict[str, argparse.Action]:
        return {action.dest: action for action in self._actions if action.dest != "help"}

    def given(self, words: Sequence[str]) -> dict[str, Any]:
        """Returns the values of only the flags that occur in `words`. Refuses unknown flags."""
        found, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            self.error(unknown_flag(unknown[0].partition("=")[0], self.actions))
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag. Put quotes around a value that has spaces.")
        return {name: self.expanded(name, value) for name, value in vars(found).items()}

    def expanded(self, name: str, value: Any) -> Any:
        """Expands a path's leading ~, which no shell has done in a config file, a notebook or `--output=~/run`."""
        if isinstance(value, list):
            return tuple(self.expanded(name, part) for part in value)
        may_be_path = isinstance(value, str) and self.actions[name].metavar != "TEXT"
        return os.path.expanduser(value) if may_be_path else value


@dataclass(frozen=True)
class Recipe:
    """A training script's command line: its name, its flags and their defaults."""

    name: str
    description: str | None
    groups: tuple[type, ...]  # the script's own dataclasses of flags, beside the shared groups
    defaults: Mapping[str, Any]  # by field name, overriding the fields' declared defaults
    without: tuple[str, ...] = ()  # shared flags that mean nothing to the script
    helps: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the script's help texts for shared flags

    def all_groups(self) -> tuple[type, ...]:
        return (DataOptions, ModelOptions, TrainingOptions, OutputOptions, *self.groups)

    def parser(self) -> FlagParser:
        """Builds the parser. Its help lists the usual flags, then the recipe's own groups, then the shared groups."""
        parser = FlagParser(
            usage="%(prog)s [flags]",
            description=self.description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        fields = {name: field for name, field in flags_of(self.all_groups()).items() if name not in self.without}
        sections: dict[str | None, Sequence[str]] = {"usual flags": USUAL_FLAGS}
        own_groups_first = sorted(self.all_groups(), key=lambda group: group not in self.groups)
        for group in own_groups_first:
            sections[group.__doc__] = list(flags_of([group]))  # a group's docstring is its title
        for title, names in sections.items():
            section = parser.add_argument_group(title)
            for name in names:
                field = fields.pop(name, None)  # a flag goes only into the first section that lists it
                if field:
                    add_flag(section, field, self.defaults.get(name, field.default), self.helps.get(name))
        return parser

    def parse(self, argv: Sequence[str]) -> Options:
        """Turns a command line into options. Typed flags override a --config file, which overrides the defaults."""
        parser = self.parser()
        words = list(argv)
        given = parser.given(words)
        if "config" in given:
            # The file's flags as words of a command line, except the flags that the user has also typed.
            from_file = config_words(given["config"], parser.actions, overridden=given)
            try:
                given |= parser.given(from_file)
            except UserError as error:
                raise UserError(f"--config {given['config']}: {error}") from error
            words += from_file

        groups = tuple(group() for group in self.all_groups())  # with the defaults that their fields declare
        command = shlex.join(["python", parser.prog, *argv])
        options = Options(self.name, groups, frozenset(given), command, self.without)
        options = options.replace(**{**self.defaults, **given, **implied_values(given)})
        check_combinations(options)
        for sentence in ignored_flags(groups, options.values(), words):
            say(sentence)
        return options


def implied_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that follow from the given flags, as --eval-only follows from --chat."""
    values: dict[str, Any] = {}
    if "adapter" in given:
        values |= {"adapter": given["adapter"][0], "further_adapters": given["adapter"][1:]}
    if given.get("chat"):
        values["eval_only"] = True
    if given.get("eval_only"):
        # All of the data is scored, unless the flags say which part is held out.
        has_two_sources = "data" in given and "eval_data" in given
        has_share = "eval_fraction" in given and "eval_data" not in given
        values["evaluates_all"] = not has_two_sources and not has_share
    return values


def check_combinations(options: Options) -> None:
    data, model, training, output = options.data, options.model, options.training, options.output
    if model.adapter and model.sft_adapter and not training.eval_only:
        raise UserError("--adapter and --sft-adapter exclude each other: an adapter from this kit includes its SFT one")
    if data.raw and (data.chat_template or data.template_options):
        raise UserError("--raw excludes --chat-template and --template-options")
    if data.data_weights and len(data.data_weights) != len(data.data):
        raise UserError(f"--data-weights has {len(data.data_weights)} numbers, for {len(data.data)} sources in --data.")
    if output.hub_public and not output.hub_repo:
        raise UserError("--hub-public needs --hub-repo")
    if model.full_finetune and (model.adapter or model.sft_adapter or output.merge or model.quantize == "nf4"):
        raise UserError("--full-finetune goes with none of --adapter, --sft-adapter, --merge and --quantize nf4.")
    if model.further_adapters and (not training.eval_only or training.chat or training.prompt is not None):
        raise UserError("--adapter takes one adapter, unless --eval-only is to compare several on --data.")
    if training.prompt is not None and not training.eval_only:
        raise UserError("--prompt needs --eval-only. To train, give --data.")
