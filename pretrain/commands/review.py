"""`review`: a sheet of the labels to check, and of the rows to label next."""

from pathlib import Path
from typing import Any

from data_utils.support.options import validate
from pretrain.commands.usage import command_parser
from pretrain.workflows.review import ReviewSettings, write_review

ABOUT = """\
Write a sheet of the labels that are probably wrong, and of the rows most worth labelling next.

Given a file of text in place of a run, choose the first rows to label."""


def main(words: list[str]) -> None:
    parser = command_parser("review", ABOUT)
    parser.usage = "%(prog)s RUN_OR_TEXT --to FILE [options]"
    add = parser.add_argument
    add("source", metavar="RUN_OR_TEXT", help="a run with --labels, or a table or a text file")
    add("--to", required=True, metavar="FILE", help="a .xlsx, .csv or .jsonl file")
    parser.add_settings(ReviewSettings)
    print(review(**vars(parser.parse_args(words))))


def review(source: str | Path, to: str | Path, **options: Any) -> Path:
    """Write the sheet `to` for a run or a file of text. `options` are the command's."""
    to = Path(to).expanduser()
    write_review(Path(source).expanduser(), to, validate(ReviewSettings, options))
    return to
