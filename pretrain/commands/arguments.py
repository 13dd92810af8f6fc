"""Parses a command's settings: the defaults, then a config file, then flags."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pydantic import create_model

from data_utils.support.options import Parser, Section
from pretrain.planning.loading import Values, load_task_modules, merged, task_options_section
from pretrain.planning.settings import SECTIONS, Settings
from pretrain.storage.config import read_file


class Parsed(NamedTuple):
    options: argparse.Namespace  # Every parsed argument, including those that are not settings.
    file: Values
    flags: Values

    @property
    def values(self) -> Values:
        return merged(self.file, self.flags)


def add_flags(parser: Parser, names: Iterable[str], title: str) -> None:
    """Give a command some of a run's settings as flags."""
    fields: dict[str, Any] = {
        name: (Settings.model_fields[name].annotation, Settings.model_fields[name])
        for name in names
    }
    parser.add_settings(create_model("Flags", __base__=Section, **fields), title)


def parse(
    parser: Parser, words: list[str], read: Callable[[str | None, Values], Values] = read_file
) -> Parsed:
    """Parse a command that takes every setting of a run as a flag."""
    own = {action.dest for action in parser._actions} | {"config"}
    # The file and the task modules come first, since a module's tasks bring flags of their own.
    early = Parser("", add_help=False)
    for flag in ("--config", "--save", "--load", "--labels"):
        early.add_argument(flag)
    early.add_argument("--train-data", "--train_data", nargs="+")
    early.add_argument("--stages", nargs="+")
    early.add_argument("--task-modules", "--task_modules", nargs="+", default=argparse.SUPPRESS)
    first, _ = early.parse_known_args(words)
    file = read(first.config, vars(first))
    load_task_modules(file | vars(first))

    parser.add_argument("--config", metavar="FILE", help="a YAML file, or a packaged one's name")
    for section in (*SECTIONS, task_options_section()):
        parser.add_settings(section, section.__doc__)
    options = parser.parse_args(words)
    flags = {key: value for key, value in vars(options).items() if key not in own}
    return Parsed(options, file, flags)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))
