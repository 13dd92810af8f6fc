"""`compare`: runs a config's variants over several seeds, at equal tokens, and scores all alike."""

from typing import Any

from pretrain.commands.arguments import parse
from pretrain.commands.usage import command_parser
from pretrain.workflows.study import read_study, run_study

ABOUT = "Run a study. Settings given as flags apply to all its variants; --save is its folder."


def main(words: list[str]) -> None:
    parsed = parse(command_parser("compare", ABOUT), words, _base_values)
    table = run_study(read_study(parsed.options.config), parsed.flags)
    if table:
        print(table)


def _base_values(name: str | None, _: object) -> dict[str, Any]:
    return read_study(name).base_values() if name else {}
