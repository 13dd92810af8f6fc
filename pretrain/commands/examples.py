"""`examples`: what the model sees for each task, with its labels."""

from data_utils.support.errors import UserError
from pretrain.batching.corpora import check_paths
from pretrain.commands.arguments import parse, print_json
from pretrain.commands.usage import command_parser
from pretrain.planning.loading import validate_settings
from pretrain.training.setup import set_up
from pretrain.workflows import examples

ANY_BUDGET = "1B"  # Examples come from a run's steps, and do not depend on how many there are.


def main(words: list[str]) -> None:
    parser = command_parser("examples", "Show examples as the model gets them.", json_flag=True)
    parser.add_argument(
        "--count", type=int, default=2, metavar="N", help="examples for each task (default: 2)"
    )
    parsed = parse(parser, words)
    if parsed.options.count < 1:
        raise UserError("--count should be 1 or more.")
    values = parsed.values
    if not (values.get("stages") or values.get("passes")):
        values.setdefault("train_tokens", ANY_BUDGET)
    settings = validate_settings(values)
    check_paths(settings)
    run = set_up(settings)
    shown = examples.by_task(run.plan, run.data.batcher, parsed.options.count)
    if parsed.options.json:
        print_json(shown)
    else:
        print(examples.format_examples(run.plan, shown))
