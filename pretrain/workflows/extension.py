"""Appends a stage on new text to a run, and replays the text of the earlier stages."""

import logging
from itertools import chain, count
from pathlib import Path
from typing import Any

from data_utils.passages import known_documents, without_ranges
from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.store import Store
from data_utils.support.errors import UserError
from data_utils.support.options import Paths, Section, setting, validate
from data_utils.support.ranks import rank
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pretrain.batching.corpora import is_store_of, recorded_corpora, recorded_store
from pretrain.planning.loading import Values, validate_settings
from pretrain.planning.schedule import TASK_STAGE, default_budget
from pretrain.planning.settings import Budgets, Positive, RunSettings, Settings, StageSettings
from pretrain.planning.sharing import apportion
from pretrain.planning.sources import DEFAULT_SPLIT, named_sets
from pretrain.planning.spec import RunSpec
from pretrain.storage import checkpoint
from pretrain.storage.config import read_file
from pretrain.storage.run_folder import RunFolder
from pretrain.text.documents import Corpus
from pretrain.workflows.classify import extend_classifier
from pretrain.workflows.pipeline import train

log = logging.getLogger(__name__)

REPLAY = 0.3
STAGE_SETTINGS = (
    *("lr", "batch_size", "micro_batch_size", "seq_length", "always_mlm", "loss_weights"),
    *("masking", "mask_rate", "max_preds_per_seq"),
)
RUN_SETTINGS = (
    *ReadSettings.model_fields,
    *(name for name in RunSettings.model_fields if name not in ("save", "load", "eval_rows")),
    *("cache_dir", "num_workers", "attention", "checkpoint_activations", "compile"),
)
LABEL_SETTINGS = ("labels", "label_key", "text_keys", "unlabelled", "case_sensitive")
CLASSIFIER_SETTINGS = (*LABEL_SETTINGS, "train_data", "name")


class NewStage(Section):
    """The new stage"""

    train_data: Paths = setting([], "the new text: files, folders, globs or a prepared store")
    name: str | None = setting(None, "the stage's name (that of the text)")
    valid_data: Paths = setting([], "its held-out text (a part of the new text)")
    replay: float = setting(REPLAY, "the share of rows from the earlier stages' text", ge=0, lt=1)
    passes: float | None = setting(None, "passes over the new text (3, or more if small)", gt=0)
    train_tokens: Positive | None = setting(None, "in place of `passes`: tokens, with the replay")
    tasks: Budgets = setting({}, "in place of both: `task=tokens`")


def extend(run: str | Path, **settings: Any) -> Path:
    """Add a stage on `train_data` to a run, or resume it, and return the folder of its model.

    A classifier's run also takes `labels`, and keeps its model if the new one is worse.
    """
    folder = RunFolder(run)
    if not folder.has_started and folder.verdict.exists():
        raise UserError(
            "extend takes labels only if each row has one text and one class. For this kind of "
            "task, train a new run on all the labels."
        )
    if folder.spec().is_classifier:
        unfit = sorted(settings.keys() - {*CLASSIFIER_SETTINGS, *RUN_SETTINGS})
        if unfit:
            raise UserError(f"{unfit[0]} does not apply to a classifier's run. Leave it out.")
        return extend_classifier(folder, settings.pop("name", None), settings)
    if "labels" in settings:
        raise UserError(
            f"{run} was trained without labels. To train a classifier from it, run "
            f"`python -m pretrain --labels FILE --init {run} --save NEW_RUN`."
        )
    extended = _extended_settings(run, **settings)
    model = train(extended)
    if rank() == 0:
        checkpoint.drop_old_optimizers(folder.checkpoints, extended.keep_checkpoints)
    return model


def _extended_settings(run: str | Path, **flags: Any) -> Settings:
    """Return the run's settings with the new stage appended, unless they already have it."""
    own = {name: flags.pop(name) for name in flags.keys() - {*STAGE_SETTINGS, *RUN_SETTINGS}}
    new = validate(NewStage, own, anchor=True)
    shape = {name: flags.pop(name) for name in flags.keys() & set(STAGE_SETTINGS)}
    if not new.train_data:
        raise UserError("give the new text, as in --train-data february/.")
    if sum(map(bool, (new.passes, new.train_tokens, new.tasks))) > 1:
        raise UserError("passes, train_tokens and tasks each set the budget. Give one of them.")

    folder = RunFolder(run)
    spec = folder.spec()
    values = read_file(folder.config) | flags
    settings = validate_settings(values)
    tokenizer = load_tokenizer(checkpoint.find(folder.path).encoder, settings.cache_dir)
    store, _ = prepare(tuple(new.train_data), tokenizer, settings, settings.cache_dir)
    values = _with_stores_of_changed_text(values, spec, settings, tokenizer)

    stages = values["stages"]
    name = _stage_of(store, spec, new.name)
    if name and name != stages[-1]["name"]:
        log.info("This text is the stage '%s' already. To read it again, give a new --name.", name)
        return validate_settings(values)
    if name:
        stage = stages.pop()
    else:
        stage = _copy_of_last_stage(stages) | {
            "name": _new_name(new, stages, spec),
            "replay": new.replay,
        }
    stage |= {"train_data": new.train_data, **shape}
    if "replay" in new.model_fields_set:
        stage["replay"] = new.replay
    if new.valid_data:
        sets = named_sets(values["valid_data"], "valid") | {stage["name"]: new.valid_data}
        values["valid_data"] = {key: list(paths) for key, paths in sets.items()}
    if not name and (new.valid_data or not spec.data.split[1]):
        stage["split"] = [1] if new.valid_data else DEFAULT_SPLIT
    if not name or new.passes or new.train_tokens or new.tasks:
        earlier = [
            recorded_store(spec.data.train[corpus], settings)
            for corpus in spec.data.train.keys() - {name}
        ]
        known = known_documents(store, filter(None, earlier))
        unread = without_ranges(store, known, settings.cache_dir)
        stage["tasks"] = new.tasks or _budgets(
            new, validate(StageSettings, stage), settings, unread
        )
    return validate_settings(values | {"stages": [*stages, stage]})


def _stage_of(store: Store, spec: RunSpec, wanted_name: str | None) -> str | None:
    """Return the name of the stage whose main corpus is this text, if there is one."""
    for stage in reversed(spec.asked_stages):
        corpus = spec.data.train[next(iter(stage.rows))]
        if is_store_of(store, corpus) and wanted_name in (None, stage.name):
            return stage.name
    return None


def _copy_of_last_stage(stages: list[Values]) -> Values:
    last = next(stage for stage in reversed(stages) if stage["name"] != TASK_STAGE)
    return {key: value for key, value in last.items() if key != "split"} | {"rewarm": True}


def _new_name(new: NewStage, stages: list[Values], spec: RunSpec) -> str:
    """Return a name that no stage, corpus or validation set has, since all three will use it."""
    taken = {*(stage["name"] for stage in stages), *spec.data.train, *spec.data.valid}
    if new.name in taken:
        raise UserError(f"the run has a stage or a text '{new.name}'. Give another --name.")
    stem = new.name or Path(new.train_data[0]).name.partition(".")[0] or "new"
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _budgets(
    new: NewStage, stage: StageSettings, settings: Settings, store: Store
) -> dict[str, int]:
    """Return the tokens for each of the stage's tasks. Replay is added on top of the passes."""
    length = settings.of_stage(stage, "seq_length")
    one_pass = Corpus(store).window_count(length) * length
    own_tokens = new.passes * one_pass if new.passes else default_budget(one_pass)
    own_share = 1 - (stage.replay or 0)
    if settings.replay_data:
        own_share *= 1 - settings.replay_share
    return apportion(new.train_tokens or round(own_tokens / own_share), stage.tasks)


def _with_stores_of_changed_text(
    values: Values, spec: RunSpec, settings: Settings, tokenizer: Tokenizer
) -> Values:
    """Replace the paths of each earlier corpus whose files have changed with its token store."""
    stores: dict[tuple[str, ...], str] = {}
    for source, corpus in recorded_corpora(settings, spec.data).items():
        recorded = recorded_store(corpus, settings)
        try:
            now, _ = prepare(source, tokenizer, settings, settings.cache_dir)
        except UserError:  # Its files are gone, or need other read settings.
            now = None
        if now and is_store_of(now, corpus):
            continue
        if recorded:
            stores[source] = str(recorded.path)
        elif now and corpus.store:  # The missing store marks the corpus as lost.
            stores[source] = corpus.store

    def replaced(given: Any) -> Any:
        if isinstance(given, list):
            return [stores[tuple(given)]] if tuple(given) in stores else given
        if isinstance(given, dict):  # It holds the weights of corpora, or the paths of sets.
            return {stores.get((key,), key): replaced(value) for key, value in given.items()}
        return given

    def with_stores(section: Values) -> Values:
        keys = section.keys() & {"train_data", "replay_data", "valid_data", "test_data"}
        return section | {key: replaced(section[key]) for key in keys}

    return with_stores(values) | {"stages": list(map(with_stores, values["stages"]))}
