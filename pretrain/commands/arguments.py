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

USAGE = """\
Continual multi-task pretraining for BERT-style encoders.

  python -m pretrain --labels FILE --save RUN         train a classifier from a few labelled rows
  python -m pretrain --config FILE [settings]         pretrain; the same command again resumes
  python -m pretrain sample                           write example files for a first run
  python -m pretrain predict  MODEL FILE --to OUT     add a model's predictions to a file's rows
  python -m pretrain extend   RUN [settings]          continue a run on new data
  python -m pretrain export   RUN --to DIR            write a model for transformers or ONNX
  python -m pretrain report   RUN [RUN ...]           write a self-contained HTML report
  python -m pretrain plan     [settings]              list a run's stages, budgets and steps
  python -m pretrain check    [settings]              estimate a run's time and memory
  python -m pretrain prepare  [settings]              tokenise the corpus ahead of a run
  python -m pretrain examples [settings]              show the model's inputs for each task
  python -m pretrain evaluate MODEL [MODEL ...]       compare held-out MLM losses
  python -m pretrain compare  --config study.yaml     compare recipes over several seeds

Flags override the config file, which overrides the defaults."""

_RUN = "config train_data init modes schedule train_tokens batch_size seq_length"
# The flags that each command's --help lists. A command that is not named here lists all of its own.
COMMON_FLAGS = {
    "": "config save labels label_key train_data init score_on modes schedule train_tokens "
    "batch_size lr device verbose",
    "plan": f"{_RUN} passes json",
    "check": f"{_RUN} micro_batch_size precision device json",
    "examples": f"{_RUN} masking count json",
    "compare": f"{_RUN} save lr device",
    "prepare": "config train_data init tokenizer data_format text_layout text_key encoding "
    "skip_bad_records cache_dir json",
    "evaluate": "config valid_data seq_length masking eval_rows text_key device json",
    "extend": "labels train_data name valid_data replay passes train_tokens lr score_on device "
    "verbose",
}


class Parsed(NamedTuple):
    options: argparse.Namespace  # Every parsed argument, including those that are not settings.
    file: Values
    flags: Values

    @property
    def values(self) -> Values:
        return merged(self.file, self.flags)


def command_parser(command: str, description: str, *, json_flag: bool = False) -> Parser:
    common = COMMON_FLAGS.get(command, "").split()
    parser = Parser(f"python -m pretrain {command}".strip(), description, common)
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
