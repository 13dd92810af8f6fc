"""Turns raw values into validated `Settings`, with the options of every registered task."""

import copyreg
from collections.abc import Hashable
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic import create_model

from data_utils.support.errors import UserError
from data_utils.support.options import Section, anchored, split_commas, validate
from pretrain import tasks as registry
from pretrain.planning.schedule import INSTEAD_OF_STAGES, SHORTHANDS, PassTokens, expand_schedule
from pretrain.planning.settings import AUTO, ScheduleSettings, Settings, VocabularySettings
from pretrain.planning.spec import RunSpec
from pretrain.tasks.base import Task, check_name
from pretrain.tasks.classify import LABELS, Classify
from pretrain.tasks.labelled import LabelledTask

Values = dict[str, Any]  # Settings as they stand in a file or in flags, before validation.

SYNONYMS = ("pretrained_bert", "tokenizer_model_type", "lazy_loader", "loose_json")
START_BLOCKS = ("for_encoder", "for_embedder")
NO_TRAINING = {
    "modes": "untrained",
    "train_tokens": 1,
    "batch_size": 8,
    "seq_length": 32,
    "split": "1",
}
PATH_SUFFIXES = ("data", "_file", "_dir")  # Users' tasks declare their paths as plain strings.
NOT_WITH_LABELS = (
    *(name for name in ScheduleSettings.model_fields if name not in ("always_mlm", "loss_weights")),
    *VocabularySettings.model_fields,
    *("pooling", "prompts", "task_embeddings", "blend_cost", "load", "patience"),
    *("replay_data", "valid_data", "test_data", "split", "score_on"),
)
LABELS_NEED_TRAINING = (
    "a run with labels plans its stages from its data as it starts, so only the training command "
    "takes labels."
)
DEFAULT_MODEL = "google-bert/bert-base-uncased"


def validate_settings(
    values: Values, *, needs_budget: bool = True, trains: bool = False
) -> Settings:
    """Validate raw values, and expand the schedule into `stages`.

    `auto` is kept as it is. If the values have no budget and need none, `stages` is None. That is
    also so with `labels`, which only a command that `trains` accepts.
    """
    given = validate(_settings_class(values), values, anchor=True)
    splits = [given.split, *(stage.split for stage in given.stages or [])]
    if any(shares and not shares[0] for shares in splits):
        raise UserError(
            "split leaves nothing to train on. Its first number is the training share, as in 99,1."
        )
    tasks = make_tasks(given)
    settings = given.replace(
        **_init_and_tokenizer(given),
        **_absolute_paths(given),
        loss_weights={
            registry.canonical(name, tasks): weight for name, weight in given.loss_weights.items()
        },
    )
    settings._given_stages = given.stages
    if given.labels and not trains:
        raise UserError(LABELS_NEED_TRAINING)
    if given.labels:
        _refuse_with_labels(given)
        return settings
    has_budget = given.stages or given.train_tokens or given.passes
    if needs_budget and "labels" in values and not has_budget:
        raise UserError("the run needs your labelled rows. Give them, as in --labels tickets.xlsx.")
    if needs_budget or has_budget:
        return settings.replace(stages=expand_schedule(settings, tasks, PassTokens()))
    return settings


def _refuse_with_labels(given: Settings) -> None:
    """Refuse the settings that a classifier's run would otherwise ignore."""
    for name in NOT_WITH_LABELS:
        if getattr(given, name) not in (Settings.model_fields[name].default, []):
            raise UserError(
                f"{name} does not go with labels, whose run plans and scores itself. Leave it "
                "out, and use --config classify.yaml."
            )


def merged(values: Values, overrides: Values) -> Values:
    """Return `values` updated with `overrides`. A budget in one unit replaces one in the other."""
    budgets = {"train_tokens", "passes"}
    if any(overrides.get(key) for key in budgets):
        values = {key: value for key, value in values.items() if key not in budgets}
    elif overrides.get("stages") and values.get("train_tokens") == AUTO:
        values = values | {"train_tokens": None}
    blocks = {
        name: _without_overridden(values[name], overrides)
        for name in START_BLOCKS
        if isinstance(values.get(name), dict)
    }
    return values | blocks | overrides


def _without_overridden(block: Values, overrides: Values) -> Values:
    """Remove the overridden keys from a block. Overrides that name other tasks remove them all."""
    for name in ("stages", *INSTEAD_OF_STAGES):
        if overrides.get(name) and split_commas(overrides[name]) != split_commas(block.get(name)):
            return {}
    if overrides.get("modes") and block.get("train_tokens") == 0:
        block = _without_budget(block)
    return {key: value for key, value in merged(block, overrides).items() if key not in overrides}


def _without_budget(block: Values) -> Values:
    return {key: value for key, value in block.items() if key != "train_tokens"}


def apply_start_block(
    settings: Settings, *, is_embedder: bool, has_trained: bool = False
) -> Settings:
    """Return the settings with their `for_embedder` or `for_encoder` block applied.

    A block with a budget of 0 trains nothing, unless the run has a teacher or `has_trained` before.
    """
    block = settings.for_embedder if is_embedder else settings.for_encoder
    if not block:
        return settings
    if block.get("train_tokens") == 0:
        block = _without_budget(block) if settings.teacher or has_trained else block | NO_TRAINING
    names = settings.model_fields_set - {*START_BLOCKS}
    values = {name: getattr(settings, name) for name in names}
    return validate_settings(merged(values | {"stages": settings.given_stages}, block))


def _init_and_tokenizer(given: Settings) -> dict[str, str | None]:
    """Settle `init`, `teacher` and `tokenizer`, which have synonyms and default to each other."""
    if given.tokenizer and given.tokenizer_model_type not in (None, given.tokenizer):
        raise UserError(
            "tokenizer and tokenizer_model_type are two names for one setting. Give one of them."
        )
    tokenizer = given.tokenizer or given.tokenizer_model_type
    teacher = given.teacher
    if teacher and Path(teacher, "run.json").is_file():
        teacher = str(Path(teacher, "model"))
    init = given.init or (None if given.labels else teacher)
    if given.pretrained_bert:
        init = init or tokenizer or DEFAULT_MODEL
    if given.keep_layers and not init:
        raise UserError("keep_layers cuts a pretrained model. Give teacher or init.")
    if not init and (given.new_words or given.transfer_vocabulary):
        raise UserError(
            "new_words and transfer_vocabulary change a pretrained model's vocabulary. Give init."
        )
    if given.vocab_size and (tokenizer or (init and not given.transfer_vocabulary)):
        raise UserError(
            "vocab_size is for a tokenizer trained on the corpus, but this run uses "
            f"{tokenizer or init}'s."
        )
    return {"init": init, "teacher": teacher, "tokenizer": tokenizer}


def _absolute_paths(given: Settings) -> Values:
    """Return the paths that `FilePath` leaves relative, so that a stored config works anywhere."""
    changes: Values = {
        "save": given.save and absolute(given.save),
        "cache_dir": given.cache_dir and absolute(given.cache_dir),
        "task_modules": [
            absolute(module) if module.endswith(".py") else module for module in given.task_modules
        ],
    }
    for name in _task_option_fields():
        value = getattr(given, name)
        if isinstance(value, str) and name.endswith(PATH_SUFFIXES):
            changes[name] = anchored(value)
    return changes


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _settings_class(values: Values) -> type[Settings]:
    load_task_modules(values)
    return _class_for_tasks(cast(Hashable, tuple(registry.registered().values())))


@lru_cache(maxsize=1)
def _class_for_tasks(tasks: Hashable) -> type[Settings]:
    """Create the subclass with the tasks' options. It is cached so that settings compare equal."""
    cls = create_model("Settings", __base__=Settings, **_task_option_fields())
    copyreg.pickle(cls, lambda settings: (_unpickle, (settings.__getstate__(),)))
    return cls


def _unpickle(state: dict[str, Any]) -> Settings:
    settings = _settings_class(state["__dict__"]).model_construct()
    settings.__setstate__(state)
    return settings


def load_task_modules(values: Values) -> None:
    """Import the modules in `task_modules`, which registers the tasks that they define."""
    schedule = validate(ScheduleSettings, {"task_modules": values.get("task_modules", [])})
    for module in schedule.task_modules:
        registry.load_module(module)


def _task_option_fields() -> dict[str, Any]:
    """Return each task's options as pydantic fields named `<task>_<option>`."""
    fields = {
        f"{name}_{option}": (field.annotation, field)
        for name, task in registry.registered().items()
        for option, field in task.Options.model_fields.items()
    }
    clashes = fields.keys() & Settings.model_fields.keys()
    if clashes:
        raise UserError(
            f"a task's option would be called {min(clashes)}, which is a setting. "
            "Rename the task or option."
        )
    return fields


def task_options_section() -> type[Section]:
    fields = _task_option_fields()
    return create_model("TaskOptions", __base__=Section, __doc__="Task options", **fields)


def make_tasks(settings: Settings) -> dict[str, Task]:
    """Return an instance of every task that these settings could name."""
    values = dict(settings)
    tasks = {}
    for name, task in registry.registered().items():
        keys = [key for key in task.Options.model_fields if f"{name}_{key}" in values]
        tasks[name] = task(validate(task.Options, {key: values[f"{name}_{key}"] for key in keys}))
    for name, options in settings.labelled_tasks.items():
        check_name(name)
        tasks[name] = LabelledTask(options)
        tasks[name].name = name
    if settings.labels:
        tasks[LABELS] = Classify(Classify.Options())
        tasks[LABELS].name = LABELS
    return tasks


def to_yaml(settings: Settings, tasks: dict[str, Task], spec: RunSpec | None = None) -> str:
    """Return a config that repeats the run, with no shorthands and only these tasks' options.

    With the run's `spec`, a starting model from the hub is pinned to its commit.
    """
    options = {f"{name}_{key}" for name, task in tasks.items() for key, _ in task.options}
    omitted = {*SHORTHANDS, *SYNONYMS, *START_BLOCKS, "load", "local_rank"}
    values = settings.model_dump(include={*Settings.model_fields, *options} - omitted)
    values["stages"] = [stage.model_dump(exclude_defaults=True) for stage in settings.stages or []]
    values["glue"] = settings.glue and settings.glue.model_dump(exclude_unset=True)
    if spec and spec.start.commit:
        values["init"] = spec.pinned_init
        if settings.teacher == spec.model.init:
            values["teacher"] = spec.pinned_init
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)
