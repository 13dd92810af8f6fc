"""`extend`: adds a stage on new text to a run."""

from pretrain.commands.arguments import add_flags, command_parser
from pretrain.commands.train import print_outcome
from pretrain.workflows.extension import RUN_SETTINGS, STAGE_SETTINGS, NewStage, extend

ABOUT = """\
Add a stage on new text to a run, with its own budget, warm-up and held-out set.

The stage takes its tasks, shape and rate from the last one. The same command again resumes it."""


def main(words: list[str]) -> None:
    parser = command_parser("extend", ABOUT)
    parser.usage = "%(prog)s RUN --train-data TEXT [options]"
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_settings(NewStage, NewStage.__doc__)
    add_flags(parser, STAGE_SETTINGS, "Its shape")
    add_flags(parser, RUN_SETTINGS, "The run")
    options = parser.parse_args(words)
    extend(**vars(options))
    print_outcome(options.run)
