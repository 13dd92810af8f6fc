"""Measures several models' MLM losses on the same held-out rows and masks, for `evaluate`.

The masks also depend on the batch size. Text that the user names is scored in full, whether or not
a model was trained on it. A model with no trained MLM head gets no loss.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.support import markdown
from data_utils.support.errors import UserError
from data_utils.support.options import anchored
from data_utils.tokenizing.tokenizer import Tokenizer
from glue_eval.scoring.tables import verdict_in_words
from pretrain.batching.batcher import Batcher
from pretrain.batching.corpora import check_paths, open_corpora
from pretrain.batching.data import Data
from pretrain.planning.loading import make_tasks, validate_settings
from pretrain.planning.settings import AUTO, Settings
from pretrain.planning.sources import Source, named_sets, training_sources
from pretrain.planning.spec import DataSpec, StageSpec
from pretrain.storage import checkpoint
from pretrain.storage.config import read_file
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks import MLM
from pretrain.tasks.base import Context, Task
from pretrain.text.documents import Corpus
from pretrain.text.example import RowFormat, Vocabulary
from pretrain.training.late_scores import local_engine
from pretrain.training.start import Start
from pretrain.verdict.measures import Measure, noise

log = logging.getLogger(__name__)

ROW_FORMAT = ("seq_length", "masking", "mask_rate", "max_preds_per_seq")
STAGE_SETTINGS = (*ROW_FORMAT, "batch_size")
ROW_SETTINGS = (*STAGE_SETTINGS, "eval_rows", "micro_batch_size", "phrase_file", "cache_dir")
TEXT_SETTINGS = ("train_data", "replay_data", "valid_data", "split")
STAGE_TEXT_SETTINGS = {"train_data", "split"}


@dataclass
class ModelLosses:
    tokenizer_key: str
    by_set: dict[str, Measure | None]  # None if the model has no trained MLM head.


def evaluation_settings(
    models: list[str], config: str | None, flags: dict[str, Any]
) -> tuple[Settings, DataSpec | None]:
    """Return the settings of the rows and the text, and the corpora of the run they come from."""
    run = _first_run(models)
    given = read_file(config or (run.config if run else None))
    stages = given.get("stages") or [{}]
    values = {name: given[name] for name in ROW_SETTINGS if name in given}
    values |= {name: stages[0][name] for name in STAGE_SETTINGS if stages[0].get(name)}
    if given.get("final_mask_rate"):
        values["mask_rate"] = given["final_mask_rate"]
    if given.get("precision") == "bf16":  # fp16 would need a GPU.
        values["precision"] = "bf16"
    if config or "valid_data" not in flags:
        values |= {name: given[name] for name in ReadSettings.model_fields if name in given}
    known = None
    if "valid_data" not in flags:
        values |= {name: given[name] for name in TEXT_SETTINGS if name in given}
        # The stages say which corpora the run held text out of. Their tasks do not matter.
        values["stages"] = [
            {"tasks": {}} | {key: stage[key] for key in stage.keys() & STAGE_TEXT_SETTINGS}
            for stage in stages
        ]
        owner = RunFolder(given.get("save") or "")
        known = owner.spec().data if given.get("save") and owner.has_started else None
    # Without a run there is nothing to resolve `auto` against, so it means the default.
    values = {key: value for key, value in (values | flags).items() if value != AUTO}
    settings = validate_settings(values, needs_budget=False)
    if not settings.valid_data and not all(training_sources(settings)):
        raise UserError("give the text to score, as in --valid-data held-out.txt.")
    return settings, known


def _first_run(models: list[str]) -> RunFolder | None:
    """Return the first run that is among the models, or holds one of them."""
    for path in (Path(name).expanduser().absolute() for name in models):
        for run in map(RunFolder, (path, *path.parents[:2])):
            if path.exists() and run.has_started and run.config.is_file():
                return run
    return None


def measure_losses(name: str, settings: Settings, known: DataSpec | None) -> ModelLosses:
    """Score one model on each held-out set. The other arguments are `evaluation_settings`'s."""
    log.info("Scoring %s", name)
    run, weights = RunFolder(name), name
    if run.has_started:  # A finished run stands for its export, which may be a blend.
        has_checkpoints = any(run.checkpoints.glob("step-*"))
        uses_export = run.model.is_dir() and (not has_checkpoints or run.current_choice())
        weights = str(run.model if uses_export else checkpoint.final(run.path).path)
    settings = settings.replace(init=anchored(weights))
    start = Start.fetch(settings)
    tasks = {MLM: make_tasks(settings)[MLM]}
    style = RowFormat(*(getattr(settings, name) for name in ROW_FORMAT))
    data = _held_out_text(settings, start.tokenizer, tasks, style, known)

    from backbones.loading import MLM_HEAD, untrained_heads
    from pretrain.training.validation import Validator

    engine = local_engine(start, settings, tasks)
    by_set: dict[str, Measure | None] = dict.fromkeys(data.valid)
    if MLM_HEAD in untrained_heads(engine.model.encoder.model):
        return ModelLosses(start.tokenizer.key, by_set)
    rows = StageSpec.for_scoring(style, int(settings.batch_size), settings.micro_batch_size)
    validator = Validator(data, engine, settings.eval_rows, {MLM: rows}, {MLM: (MLM,)})
    for scores in validator.run(with_test=False):
        if MLM not in scores.metrics:
            why = (
                "its loss is not finite" if scores.losses else "nothing was masked. Give more text"
            )
            raise UserError(f"{name} cannot be scored on '{scores.name}': {why}.")
        by_set[scores.name] = Measure.model_validate(scores.metrics[MLM])
    return ModelLosses(start.tokenizer.key, by_set)


def _held_out_text(
    settings: Settings,
    tokenizer: Tokenizer,
    tasks: dict[str, Task],
    style: RowFormat,
    known: DataSpec | None,
) -> Data:
    if all(training_sources(settings)):
        check_paths(settings, known)
        corpora = open_corpora(settings, tokenizer, known)
        train, valid = corpora.train, corpora.valid
    else:
        sets = named_sets(settings.valid_data, "valid")
        valid = {name: unsplit_corpus(source, tokenizer, settings) for name, source in sets.items()}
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


def unsplit_corpus(source: Source, tokenizer: Tokenizer, settings: Settings) -> Corpus:
    store, _ = prepare(source, tokenizer, settings, settings.cache_dir)
    return Corpus(store)


def notes_on(models: dict[str, ModelLosses]) -> list[str]:
    """Say which of the models cannot be compared by their losses."""
    notes = [
        f"{name} has no trained MLM head, so it has no MLM loss. "
        "Compare it by fine-tuning, with python -m glue_eval."
        for name, model in models.items()
        if not any(model.by_set.values())
    ]
    if len({model.tokenizer_key for model in models.values()}) > 1:
        notes.append(
            "These models have different tokenizers, and losses under different tokenizers cannot "
            "be compared. To compare such models, fine-tune them: "
            "python -m glue_eval --model A --baseline B."
        )
    return notes


def format_losses(models: dict[str, ModelLosses], settings: Settings) -> str:
    """Return the table. A loss is compared with the first in its column with the same tokenizer."""
    tokenizers = list(dict.fromkeys(model.tokenizer_key for model in models.values()))
    sets = list(dict.fromkeys(name for model in models.values() for name in model.by_set))
    compares = len(models) > len(tokenizers)
    header = ["model", "tokenizer"] if len(tokenizers) > 1 else ["model"]
    for name in sets:
        header += [name, "against the first"] if compares else [name]

    firsts: dict[tuple[str, str], Measure] = {}
    rows = []
    for model_name, model in models.items():
        row = [model_name]
        if len(tokenizers) > 1:
            row.append(str(tokenizers.index(model.tokenizer_key) + 1))
        for name in sets:
            loss = model.by_set.get(name)
            row.append(f"{loss.value:.3f}" if loss else "-")
            if compares:
                first = loss and firsts.setdefault((model.tokenizer_key, name), loss)
                row.append(_against(first, loss) if first and loss and first is not loss else "")
        rows.append(row)
    method = (
        f"MLM loss on {settings.eval_rows} rows of {settings.seq_length} tokens, with "
        f"{settings.mask_rate:.0%} masked ({settings.masking} masking). Lower is better"
    )
    method += "; ± is a 95% interval." if compares else "."
    notes = map(markdown.escape, [method, *notes_on(models)])
    return markdown.to_text(markdown.join(markdown.table(header, rows), *notes))


def _against(first: Measure, loss: Measure) -> str:
    gain, change = loss.gain_over(first), f"{loss.value - first.value:+.3f}"
    if gain.reason:
        return f"{change}, too little text to tell"
    return f"{change} ± {noise(gain)}, {verdict_in_words(gain)}"
