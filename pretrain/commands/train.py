"""The command without a name: trains a run, or resumes it, and prints its verdict."""

import logging
import os
import shlex
import sys
from itertools import count
from pathlib import Path

from data_utils.support import console
from data_utils.support.errors import UserError
from data_utils.support.options import Parser
from data_utils.support.ranks import rank, world_size
from pretrain.commands.arguments import parse
from pretrain.commands.usage import USAGE, command_parser
from pretrain.planning.continuation import NeedsBranch
from pretrain.planning.loading import validate_settings
from pretrain.verdict.outcome import format_outcome
from pretrain.workflows.pipeline import train


def main(words: list[str]) -> None:
    parser = command_parser("", USAGE)
    add_verbose(parser)
    parsed = parse(parser, words)
    settings = validate_settings(parsed.values, trains=True)
    set_verbosity(parsed.options.verbose, has_labels=bool(settings.labels))
    try:
        train(settings)
    except NeedsBranch as refusal:
        if settings.labels:
            raise UserError(f"{refusal.cause}\nUndo that, or give a new save folder.") from None
        command = _branch_command(words, refusal.checkpoint, Path(str(settings.save)))
        raise UserError(
            f"{refusal.cause}\nUndo that to resume, or go on in a branch:\n  {command}"
        ) from None
    print_outcome(str(settings.save))


def add_verbose(parser: Parser) -> None:
    parser.add_argument("--verbose", action="store_true", help="show every log line and table")


def set_verbosity(verbose: bool, *, has_labels: bool) -> None:
    """Show only progress and warnings, unless `verbose`. A pretraining job's log file gets all."""
    if not verbose and (has_labels or sys.stderr.isatty()):
        console.quieten()


def print_outcome(run: str) -> None:
    if rank() == 0:
        verbose = logging.getLogger("pretrain").isEnabledFor(logging.INFO)
        print(format_outcome(Path(run), verbose=verbose))


def _branch_command(words: list[str], source: Path, run: Path) -> str:
    """Rewrite the user's command as a branch from `source` into a new folder beside the run."""
    replaced = Parser("", add_help=False)
    for flag in ("--save", "--load"):
        replaced.add_argument(flag)
    _, others = replaced.parse_known_args(words)
    folders = (run.with_name(f"{run.name}-{number}") for number in count(2))
    new = next(folder for folder in folders if not folder.exists())
    ranks = os.environ.get("LOCAL_WORLD_SIZE", str(world_size()))
    launcher = ["torchrun", "--nproc-per-node", ranks] if world_size() > 1 else ["python"]
    return shlex.join(
        [*launcher, "-m", "pretrain", *others, "--load", str(source), "--save", str(new)]
    )
