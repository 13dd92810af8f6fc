"""Loads a run's settings, and resolves their shorthands so that the rest of the code meets one form of each."""

import json
import logging
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic import PrivateAttr, create_model

from data_utils.support.errors import UserError
from data_utils.support.options import Section, anchored, find_config, read_config, validate
from pretrain import tasks as task_rules
from pretrain.planning.schedule import BY_CORPUS, SHORTHANDS, PassTokens, explicit_stages
from pretrain.planning.settings import ScheduleSettings, Settings
from pretrain.tasks.base import Task, check_name
from pretrain.tasks.labelled import LabelledTask

log = logging.getLogger(__name__)

_HERE = Path(__file__).parents[1]
PACKAGED = (
    _HERE / "configs" if (_HERE / "configs").is_dir() else _HERE.parent / "configs"
)  # a wheel, or a checkout
RECIPES = 2  # raise it when a packaged recipe changes, and keep the file as it was in released/<the old number>/
PATH_ENDINGS = (
    "data",
    "_file",
    "_dir",
)  # of the options of users' tasks, which have no type for paths


class Resolved(Settings):
    """The base of what `load_settings` returns, whose class is made on the spot with the tasks' options."""

    _unsized: ScheduleSettings | None = PrivateAttr(
        None
    )  # the schedule as given, while it waits for `sized`

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (dict(self), self._unsized)


def _unpickle(values: dict[str, Any], unsized: ScheduleSettings | None) -> Settings:
    settings = _model(values).model_construct(**values)
    settings._unsized = unsized
    return settings


def load_settings(config: str | Path | None = None, **overrides: Any) -> Settings:
    """The defaults, then a YAML file, then `overrides`: checked, with the schedule written out as `stages`."""
    return resolve(merged(read_file(config, overrides), overrides))


def merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`overrides` on top of `values`. A budget in either unit replaces one in the other."""
    budgets = {"train_tokens", "passes"}
    replaced = budgets if any(overrides.get(key) for key in budgets) else ()
    return {key: value for key, value in values.items() if key not in replaced} | overrides


def read_file(config: str | Path | None, overrides: Mapping[str, Any] = {}) -> dict[str, Any]:
    """A config's raw settings. `overrides` tell which run is meant, since that can decide which file is."""
    save, load = (
        Path(str(overrides[key])).expanduser() if overrides.get(key) else None
        for key in ("save", "load")
    )
    parent = load and (load.absolute().parents[1] if re.fullmatch(r"step-\d+", load.name) else load)
    if (
        config is None
    ):  # a branch that names no corpus of its own takes all but its changes from its parent
        found = [
            run / "config.yaml" for run in (parent, save) if run and (run / "config.yaml").is_file()
        ]
        if not (load and found) or overrides.get("train_data") or overrides.get("stages"):
            return {}
        config = found[0]
    path = find_config(config, PACKAGED)
    if path.parent == PACKAGED:
        path = _as_begun_with(
            path, [save or Path(str(read_config(path).get("save"))), *filter(None, [parent])]
        )
    log.info("Reading settings from %s", path)
    if path.name != "config.yaml" or not (path.parent / "run.json").is_file():
        return read_config(path)
    # A run's own config means that run, wherever it has been moved or copied to. The first ones name no edition.
    return {"task_edition": 1} | read_config(path) | {"save": str(path.parent)}


def _as_begun_with(recipe: Path, folders: list[Path]) -> Path:
    """The packaged recipe as it was when the run or study in the first of these folders began."""
    for record in (
        file
        for folder in folders
        for name in ("run.json", "*/seed-*/run.json")
        for file in folder.glob(name)
    ):
        with suppress(OSError, ValueError):  # a damaged record is named when the run is opened
            since = range(json.loads(record.read_bytes()).get("recipes", 1), RECIPES)
            return next(
                filter(Path.is_file, (PACKAGED / "released" / str(n) / recipe.name for n in since)),
                recipe,
            )
    return recipe


def resolve(values: dict[str, Any]) -> Settings:
    settings = validate(_model(values), values, anchor=True)
    if settings.tokenizer and settings.tokenizer_model_type not in (None, settings.tokenizer):
        raise UserError(
            "tokenizer and tokenizer_model_type are two names for one setting. Give one of them."
        )
    tokenizer, init = settings.tokenizer or settings.tokenizer_model_type, settings.init
    if settings.pretrained_bert:
        init = init or tokenizer or "google-bert/bert-base-uncased"
    if not init and (settings.new_words or settings.transfer_vocabulary):
        raise UserError(
            "new_words and transfer_vocabulary change a pretrained model's vocabulary. Give init."
        )
    if settings.vocab_size and (tokenizer or (init and not settings.transfer_vocabulary)):
        raise UserError(
            f"vocab_size is for a tokenizer trained on the corpus, but this run uses {tokenizer or init}'s."
        )
    if settings.split and not settings.split[0]:
        raise UserError(
            "split leaves nothing to train on. Its first number is the training share, as in 99,1."
        )
    known = make_tasks(settings)
    defaults = {
        name: Settings.model_fields[name].default
        for name in (*SHORTHANDS, "lazy_loader", "loose_json")
    }
    if not is_sized(settings):
        settings._unsized = ScheduleSettings.model_construct(
            **{n: getattr(settings, n) for n in ScheduleSettings.model_fields}
        )
    options = {
        name: getattr(settings, name)
        for name in type(settings).model_fields.keys() - Settings.model_fields
    }
    return settings.replace(
        **defaults,
        **{
            name: anchored(v)
            for name, v in options.items()
            if isinstance(v, str) and name.endswith(PATH_ENDINGS)
        },
        glue=settings.glue and _anchored_block(settings.glue),
        stages=explicit_stages(settings, known, PassTokens()),
        loss_weights={
            task_rules.canonical(name, known): weight
            for name, weight in settings.loss_weights.items()
        },
        init=init,
        pretrained_bert=False,
        tokenizer=tokenizer,
        tokenizer_model_type=None,
        save=settings.save and _absolute(settings.save),
        cache_dir=settings.cache_dir and _absolute(settings.cache_dir),
        task_modules=[
            _absolute(module) if module.endswith(".py") else module
            for module in settings.task_modules
        ],
    )


def is_sized(settings: Settings) -> bool:
    """Whether the stages' budgets are final. With `passes` or `task_data` they are not, until `sized`."""
    return not (settings.passes or settings.task_data)


def sized(settings: Settings, one_pass: PassTokens) -> Settings:
    assert isinstance(settings, Resolved) and settings._unsized
    stages = explicit_stages(settings._unsized, make_tasks(settings), one_pass)
    return settings.replace(stages=stages, passes=None, task_data=[])


def _model(values: dict[str, Any]) -> type[Resolved]:
    load_task_modules(values)
    return _model_with(cast(Hashable, tuple(task_rules.registered().values())))


@lru_cache(maxsize=1)
def _model_with(tasks: Hashable) -> type[Resolved]:
    """One class for as long as the tasks stay the same, so that equal settings compare equal."""
    return create_model("Settings", __base__=Resolved, **task_option_fields())


def load_task_modules(values: dict[str, Any]) -> None:
    for module in validate(
        ScheduleSettings, {"task_modules": values.get("task_modules", [])}
    ).task_modules:
        task_rules.load_module(module)


def task_option_fields() -> dict[str, Any]:
    """Each task's options, as fields named `<task>_<option>`."""
    fields = {
        f"{name}_{option}": (field.annotation, field)
        for name, task in task_rules.registered().items()
        for option, field in task.Options.model_fields.items()
    }
    if taken := fields.keys() & Settings.model_fields.keys():
        raise UserError(
            f"a task's option would be called {min(taken)}, which is a setting. Rename the task or option."
        )
    return fields


def task_options_section() -> type[Section]:
    return create_model(
        "TaskOptions", __base__=Section, __doc__="Task options", **task_option_fields()
    )


def make_tasks(settings: Settings) -> dict[str, Task]:
    """One of every task that these settings could name."""
    made, values = {}, dict(settings)
    for name, task in task_rules.registered().items():
        given = {
            key: values[f"{name}_{key}"]
            for key in task.Options.model_fields
            if f"{name}_{key}" in values
        }
        made[name] = task(validate(task.Options, given))
    for name, options in settings.labelled_tasks.items():
        check_name(name)
        made[name] = LabelledTask(options)
        made[name].name = name
    return made


def to_yaml(settings: Settings, used: list[str]) -> str:
    """The settings as a config that repeats the run, without the shorthands or the options of unused tasks."""
    options = [
        f"{name}_{key}"
        for name, task in make_tasks(settings).items()
        if name in used
        for key, _ in task.options
    ]
    spent = {
        *SHORTHANDS,
        *BY_CORPUS,
        "pretrained_bert",
        "tokenizer_model_type",
        "lazy_loader",
        "loose_json",
    }
    spent |= {"load", "local_rank"}
    values = settings.model_dump(include={*Settings.model_fields, *options} - spent)
    values["stages"] = [stage.model_dump(exclude_defaults=True) for stage in settings.stages or []]
    return yaml.safe_dump(
        values, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120
    )


def _anchored_block(block: dict[str, Any]) -> dict[str, Any]:
    """The `glue` block with its paths anchored. Its types are the harness's, which only the commands import."""

    def with_paths(values: Any, *keys: str) -> Any:
        if not isinstance(values, dict):
            return values
        paths = {key: str(values[key]) for key in keys if isinstance(values.get(key), str | Path)}
        return values | {key: anchored(path) for key, path in paths.items() if path != "start"}

    def task(files: Any) -> Any:
        return (
            anchored(files) if isinstance(files, str) else with_paths(files, "train", "dev", "test")
        )

    if isinstance(tasks := block.get("extra_tasks"), dict):
        block = block | {"extra_tasks": {name: task(files) for name, files in tasks.items()}}
    elif tasks:
        block = block | {
            "extra_tasks": list(map(task, tasks)) if isinstance(tasks, list) else task(tasks)
        }
    return with_paths(block, "config", "data_dir", "cache_dir", "baseline")


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
