"""`evaluate`: the held-out MLM loss of any models, on the same rows and masks."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.support.errors import UserError
from data_utils.support.options import Parser
from data_utils.support.ranks import rank
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.batching.batcher import Batcher
from pretrain.batching.corpora import check_paths, open_corpora
from pretrain.batching.data import Data
from pretrain.commands.arguments import add_flags, print_json, read_file
from pretrain.planning.plan import Mix, Stage
from pretrain.planning.request import Request, make_tasks, resolve
from pretrain.planning.settings import Settings
from pretrain.planning.sources import Source, named_sets, training_sources
from pretrain.planning.spec import DataSpec
from pretrain.reporting.losses import ModelLosses, format_losses, notes_on
from pretrain.reporting.measures import Measure
from pretrain.storage import checkpoint
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks import MLM
from pretrain.tasks.base import Context, Task
from pretrain.text.documents import Corpus
from pretrain.text.example import RowFormat, Vocabulary
from pretrain.training.start import Start

if TYPE_CHECKING:
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)

ABOUT = """\
The held-out MLM loss of models, runs and checkpoints, on the same rows and masks.

Rows are made as for the validation of --config, or else of the first run among the models, unless
flags say otherwise. Without --valid-data, its held-out text is scored."""
ROW_FORMAT = ("seq_length", "masking", "mask_rate", "max_preds_per_seq")
OF_A_STAGE = (*ROW_FORMAT, "batch_size")
OF_ROWS = (*OF_A_STAGE, "eval_rows", "micro_batch_size", "phrase_file", "cache_dir")
OF_THE_TEXT = ("train_data", "replay_data", "valid_data", "split")
OF_A_STAGES_TEXT = {"train_data", "split"}
FLAGS = ("valid_data", *OF_ROWS, "precision", "device", *ReadSettings.model_fields)


def main(words: list[str]) -> None:
    usage = "%(prog)s MODEL [MODEL ...] --valid-data X [options]"
    parser = Parser("python -m pretrain evaluate", ABOUT, usage=usage)
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a hub name, model folder, run or checkpoint")
    add("--config", metavar="FILE", help="a run's config")
    add("--json", action="store_true", help="print JSON")
    add_flags(parser, FLAGS, "Rows")
    options = parser.parse_args(words)
    flags = {name: value for name, value in vars(options).items() if name in FLAGS}
    settings, known = _settings(options.models, options.config, flags)
    if rank():
        return

    losses = {name: _score(name, settings, known) for name in dict.fromkeys(options.models)}
    if not options.json:
        print(format_losses(losses, settings))
        return
    for note in notes_on(losses):
        log.warning(note)
    models = {
        name: {held_out: {MLM: loss and loss.value} for held_out, loss in one.by_set.items()}
        for name, one in losses.items()
    }
    tokenizers = {name: one.tokenizer_key for name, one in losses.items()}
    print_json({"models": models, "tokenizers": tokenizers, "notes": notes_on(losses)})


def _settings(
    models: list[str], config: str | None, flags: dict[str, Any]
) -> tuple[Request, DataSpec | None]:
    """The settings of the rows and the text, and the corpora of the run that they come from."""
    run = _first_run(models)
    given = read_file(config or (run.config if run else None))
    stages = given.get("stages") or [{}]
    values = {name: given[name] for name in OF_ROWS if name in given}
    values |= {name: stages[0][name] for name in OF_A_STAGE if stages[0].get(name)}
    if given.get("final_mask_rate"):
        values["mask_rate"] = given["final_mask_rate"]
    if given.get("precision") == "bf16":  # fp16 would need a GPU.
        values["precision"] = "bf16"
    if config or "valid_data" not in flags:
        values |= {name: given[name] for name in ReadSettings.model_fields if name in given}
    known = None
    if "valid_data" not in flags:
        values |= {name: given[name] for name in OF_THE_TEXT if name in given}
        # The stages say which corpora the run held text out of. Their tasks do not matter.
        values["stages"] = [
            {"tasks": {}} | {key: stage[key] for key in stage.keys() & OF_A_STAGES_TEXT}
            for stage in stages
        ]
        owner = RunFolder(given.get("save") or "")
        known = owner.spec().data if given.get("save") and owner.has_begun else None
    settings = resolve(values | flags, needs_budget=False)
    if not settings.valid_data and not _has_training_text(settings):
        raise UserError("give the text to score, as in --valid-data held-out.txt.")
    return settings, known


def _first_run(models: list[str]) -> RunFolder | None:
    """The first run that is among the models, or holds one of them."""
    for path in (Path(name).expanduser().absolute() for name in models):
        for run in map(RunFolder, (path, *path.parents[:2])):
            if path.exists() and run.has_begun and run.config.is_file():
                return run
    return None


def _has_training_text(settings: Settings) -> bool:
    return all(training_sources(settings))


def _score(name: str, settings: Request, known: DataSpec | None) -> ModelLosses:
    log.info("Scoring %s", name)
    settings = settings.replace(init=_weights_of(name))
    start = Start.fetch(settings)
    tasks = {MLM: make_tasks(settings)[MLM]}
    style = RowFormat(*(getattr(settings, name) for name in ROW_FORMAT))
    data = _held_out_text(settings, start.tokenizer, tasks, style, known)

    from backbones.loading import MLM_HEAD, untrained_heads
    from pretrain.training.validation import Validator

    engine = engine_alone(start, settings, tasks)
    by_set: dict[str, Measure | None] = dict.fromkeys(data.valid)
    if MLM_HEAD in untrained_heads(engine.model.encoder.model):
        return ModelLosses(start.tokenizer.key, by_set)
    rows = scoring_stage(style, settings.batch_size, settings.micro_batch_size)
    validator = Validator(data, engine, settings.eval_rows, {MLM: rows}, {MLM: (MLM,)})
    for scores in validator.run(with_test=False):
        if MLM not in scores.metrics:
            why = (
                "its loss is not finite" if scores.losses else "nothing was masked. Give more text"
            )
            raise UserError(f"{name} cannot be scored on '{scores.name}': {why}.")
        by_set[scores.name] = Measure.model_validate(scores.metrics[MLM])
    return ModelLosses(start.tokenizer.key, by_set)


def _weights_of(name: str) -> str:
    """A run stands for the weights that it hands over."""
    run = RunFolder(name)
    if not run.has_begun:
        return str(run.path) if run.path.exists() else name
    if run.model.is_dir() and not any(run.checkpoints.glob("step-*")):
        return str(run.model)
    return str(checkpoint.final(run.path).path)


def _held_out_text(
    settings: Request,
    tokenizer: Tokenizer,
    tasks: dict[str, Task],
    style: RowFormat,
    known: DataSpec | None,
) -> Data:
    if _has_training_text(settings):
        check_paths(settings, known)
        corpora = open_corpora(settings, tokenizer, known)
        train, valid = corpora.train, corpora.valid
    else:
        sets = named_sets(settings.valid_data, "valid")
        valid = {name: whole_corpus(source, tokenizer, settings) for name, source in sets.items()}
        train = valid
    if not valid:
        raise UserError("the run holds no text out. Give some, as in --valid-data held-out.txt.")
    vocabulary = Vocabulary(tokenizer)
    stores = [corpus.store for corpus in train.values()]
    tasks[MLM].set_up(
        Context(
            vocabulary=vocabulary, stores=stores, styles=[style], phrase_file=settings.phrase_file
        )
    )
    return Data(Batcher(train, tasks, vocabulary, settings.seed), valid, {})


def scoring_stage(style: RowFormat, batch_size: int, micro_batch_size: int | None) -> Stage:
    """The shape of the rows on which a validator scores a task."""
    return Stage("", 0, 0, {}, style, batch_size, micro_batch_size, Mix((), (), ()))


def whole_corpus(source: Source, tokenizer: Tokenizer, settings: Settings) -> Corpus:
    store, _ = prepare(source, tokenizer, settings, settings.cache_dir)
    return Corpus(store)


def engine_alone(start: Start, settings: Settings, tasks: dict[str, Task]) -> "Engine":
    """The model on this process's device, whether or not there are other ranks."""
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

    world = World(settings, alone=True)
    return Engine(start.model(settings.replace(compile=False), tasks), settings, world)
