"""`sample`: writes two small files of support tickets, for a first run."""

from pathlib import Path

from data_utils.support.errors import UserError
from pretrain.commands.usage import command_parser

SAMPLES = Path(__file__).parents[1] / "samples"
ABOUT = """\
Write tickets.csv and new-tickets.csv to the current folder.

They hold made-up support tickets in six classes, written and labelled by a language model."""


def main(words: list[str]) -> None:
    command_parser("sample", ABOUT).parse_args(words)
    contents = {Path(file.name): file.read_bytes() for file in sorted(SAMPLES.glob("*.csv"))}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} already exists. Move it, or run this in another folder.")
    for path, content in contents.items():
        path.write_bytes(content)
        print(path)
