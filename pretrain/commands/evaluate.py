"""`evaluate`: the held-out MLM loss of any models, on the same rows and masks."""

import logging

from data_utils.readers.reading import ReadSettings
from data_utils.support.ranks import rank
from pretrain.commands.arguments import add_flags, print_json
from pretrain.commands.usage import command_parser
from pretrain.tasks import MLM
from pretrain.workflows.losses import (
    ROW_SETTINGS,
    evaluation_settings,
    format_losses,
    measure_losses,
    notes_on,
)

log = logging.getLogger(__name__)

ABOUT = """\
The held-out MLM loss of models, runs and checkpoints, on the same rows and masks.

Rows are made as for the validation of --config, or else of the first run among the models, unless
flags say otherwise. Without --valid-data, its held-out text is scored."""
FLAGS = ("valid_data", *ROW_SETTINGS, "precision", "device", *ReadSettings.model_fields)


def main(words: list[str]) -> None:
    parser = command_parser("evaluate", ABOUT, json_flag=True)
    parser.usage = "%(prog)s MODEL [MODEL ...] --valid-data X [options]"
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a hub name, model folder, run or checkpoint")
    add("--config", metavar="FILE", help="a run's config")
    add_flags(parser, FLAGS, "Rows")
    options = parser.parse_args(words)
    flags = {name: value for name, value in vars(options).items() if name in FLAGS}
    settings, known = evaluation_settings(options.models, options.config, flags)
    if rank():
        return

    losses = {name: measure_losses(name, settings, known) for name in dict.fromkeys(options.models)}
    if not options.json:
        print(format_losses(losses, settings))
        return
    for note in notes_on(losses):
        log.warning(note)
    models = {
        name: {held_out: {MLM: loss and loss.value} for held_out, loss in model.by_set.items()}
        for name, model in losses.items()
    }
    tokenizers = {name: model.tokenizer_key for name, model in losses.items()}
    print_json({"models": models, "tokenizers": tokenizers, "notes": notes_on(losses)})
