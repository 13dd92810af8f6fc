"""Where a command's settings come from: the defaults, then a config file, then flags."""

import argparse
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import create_model

from data_utils.support.options import Parser, Section, find_config, read_config
from pretrain.planning.request import (
    Request,
    load_task_modules,
    merged,
    resolve,
    task_options_section,
)
from pretrain.planning.settings import SECTIONS, Settings
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.run_folder import CONFIG, CONFIG_BESIDE_YOURS, RunFolder

log = logging.getLogger(__name__)

USAGE = """\
Continual multi-task pretraining for BERT-style encoders.

  python -m pretrain [--config FILE] [settings]      train; the same command again resumes
  python -m pretrain extend   RUN --train-data NEW   add a stage on new text, replaying the old
  python -m pretrain plan     [settings] [--json]    stages, budgets and steps; needs no data
  python -m pretrain check    [settings] [--json]    a few real steps, and the whole run's cost
  python -m pretrain prepare  [settings] [--json]    build the token stores ahead of a run
  python -m pretrain examples [settings] [--count N] what the model sees for each task
  python -m pretrain export   RUN_OR_CHECKPOINT --to DIR [--best | --stage NAME] [--blend A]
  python -m pretrain export   MODEL --to DIR --format onnx [--int8]    a model for onnxruntime
  python -m pretrain predict  MODEL FILE --to OUT    a file's rows, with the model's answers
  python -m pretrain evaluate MODEL [MODEL ...] --valid-data TEXT    held-out MLM loss
  python -m pretrain report   RUN [RUN ...]          one self-contained HTML page
  python -m pretrain compare  --config study.yaml    variants x seeds at equal tokens

Settings come from the defaults, then the file, then flags.
Try the demo: python -m pretrain --config stage.yaml"""

# The recipes lie inside the package in a wheel, and beside it in a checkout.
PACKAGE = Path(__file__).parents[1]
PACKAGED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"

Values = dict[str, Any]


class Parsed(NamedTuple):
    options: argparse.Namespace  # the command's own
    file: Values
    flags: Values

    @property
    def values(self) -> Values:
        return merged(self.file, self.flags)


def load_settings(config: str | Path | None = None, **overrides: Any) -> Request:
    """The defaults, then a YAML file, then `overrides`, with the schedule written as `stages`."""
    return resolve(merged(read_file(config, overrides), overrides))


def read_file(config: str | Path | None, overrides: Mapping[str, Any] = {}) -> Values:
    """A config's raw settings. With no config, a branch in `overrides` takes its parent's."""
    config = config or _config_of_branch(overrides)
    if config is None:
        return {}
    path = find_config(config, PACKAGED)
    log.info("Reading settings from %s", path)
    values = upgrade.settings(read_config(path))
    if path.name in (CONFIG, CONFIG_BESIDE_YOURS) and RunFolder(path.parent).has_begun:
        # A run's own config means that run, wherever it has been moved or copied to.
        values["save"] = str(path.parent)
    return values


def _config_of_branch(overrides: Mapping[str, Any]) -> Path | None:
    """A branch that names no corpus of its own takes all but its changes from its parent."""
    if not overrides.get("load") or overrides.get("train_data") or overrides.get("stages"):
        return None
    parent = Path(overrides["load"]).expanduser().absolute()
    if parent.parent.name == "checkpoints" or (parent / checkpoint.MANIFEST).exists():
        parent = parent.parents[1]
    configs = [RunFolder(run).config for run in (parent, overrides.get("save")) if run]
    return next(filter(Path.is_file, configs), None)


def command_parser(command: str, description: str, *, json_flag: bool = False) -> Parser:
    parser = Parser(f"python -m pretrain {command}".strip(), description)
    parser.usage = "%(prog)s [options]"
    if json_flag:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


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
    for flag in ("--config", "--save", "--load"):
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
