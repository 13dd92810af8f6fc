"""`compare`: runs a config's variants over several seeds, at equal tokens, and scores all alike."""

from typing import Any

from pretrain.commands.arguments import command_parser, parse
from pretrain.commands.plan import compile_stages
from pretrain.commands.train import train_until
from pretrain.reporting.study import Study, read_study, run_study

ABOUT = "Run a study. Settings given as flags apply to all its variants; --save is its folder."


def main(words: list[str]) -> None:
    parsed = parse(command_parser("compare", ABOUT), words, _base_values)
    table = compare(read_study(parsed.options.config), parsed.flags)
    if table:
        print(table)


def compare(study: Study, flags: dict[str, Any]) -> str | None:
    return run_study(study, flags, compile_stages, train_until)


def _base_values(name: str | None, _: object) -> dict[str, Any]:
    return read_study(name).base_values() if name else {}
