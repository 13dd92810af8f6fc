"""`report`: one self-contained page about a run, or several overlaid."""

from pathlib import Path

from pretrain.commands.usage import command_parser
from pretrain.verdict.report import write_report


def main(words: list[str]) -> None:
    parser = command_parser("report", "Write one page about a run, or several overlaid.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument(
        "--to", type=Path, metavar="FILE", help="the page (default: report.html in the first run)"
    )
    options = parser.parse_args(words)
    print(write_report(options.runs, options.to))
