"""`plan`: a run's stages, budgets and steps. It needs no data, unless a budget depends on it."""

from pretrain.commands.arguments import parse, print_json
from pretrain.commands.usage import command_parser
from pretrain.planning.loading import validate_settings
from pretrain.planning.plan import format_stages
from pretrain.planning.settings import Settings
from pretrain.planning.spec import PlanSummary, summarise
from pretrain.training.setup import compile_stages


def main(words: list[str]) -> None:
    parsed = parse(command_parser("plan", "Print a run's stages.", json_flag=True), words)
    stages = compile_stages(validate_settings(parsed.values))
    if parsed.options.json:
        print_json(summarise(stages))
    else:
        print(format_stages(stages))


def plan(settings: Settings) -> PlanSummary:
    """Return a run's stages, budgets and steps, as `plan --json` prints them."""
    return summarise(compile_stages(settings))
