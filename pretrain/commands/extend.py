"""`extend`: adds a stage on new text to a run."""

from pathlib import Path

from pretrain.commands.arguments import add_flags
from pretrain.commands.train import add_verbose, print_outcome, set_verbosity
from pretrain.commands.usage import command_parser
from pretrain.verdict.outcome import has_labels
from pretrain.workflows.extension import (
    LABEL_SETTINGS,
    RUN_SETTINGS,
    STAGE_SETTINGS,
    NewStage,
    extend,
)

ABOUT = """\
Continue a run on new data. The same command again resumes it.

A classifier takes new or corrected labels, new classes and new text. The new model becomes
RUN/model only if it is not worse. Any other run gets a stage on the new text, with the tasks,
shape and rate of its last stage."""


def main(words: list[str]) -> None:
    parser = command_parser("extend", ABOUT)
    parser.usage = "%(prog)s RUN [--labels FILE] [--train-data TEXT] [options]"
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_settings(NewStage, NewStage.__doc__)
    add_flags(parser, LABEL_SETTINGS, "A classifier's new labels")
    add_flags(parser, STAGE_SETTINGS, "Its shape")
    add_flags(parser, RUN_SETTINGS, "The run")
    add_verbose(parser)
    options = parser.parse_args(words)
    set_verbosity(vars(options).pop("verbose"), has_labels=has_labels(Path(options.run)))
    extend(**vars(options))
    print_outcome(options.run)
