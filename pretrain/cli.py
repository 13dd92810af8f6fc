"""The command line. Results go to standard output; progress and logs go to standard error."""

import importlib
import sys

from data_utils.support.console import run_command
from data_utils.support.errors import UserError, suggest
from data_utils.support.ranks import rank
from pretrain.commands.usage import USAGE
from pretrain.training.stopping import Stopped

# Each is a module of pretrain.commands. Training is the command without a name.
COMMANDS = (
    "extend",
    "plan",
    "check",
    "prepare",
    "examples",
    "export",
    "predict",
    "review",
    "search",
    "evaluate",
    "report",
    "compare",
    "sample",
)


def main(arguments: list[str] | None = None) -> int:
    return run_command(_dispatch, arguments)


def _dispatch(words: list[str]) -> int | None:
    if not words:
        raise UserError(f"say what to do.\n\n{USAGE}")
    name, *rest = ["train", *words] if words[0].startswith("-") else words
    if name not in ("train", *COMMANDS):
        raise UserError(f"unknown command '{name}'.{suggest(name, COMMANDS)}")
    try:
        importlib.import_module(f"pretrain.commands.{name}").main(rest)
    except Stopped as stopped:
        if rank() == 0:
            print(stopped, file=sys.stderr)
        return stopped.exit_status
    return None
