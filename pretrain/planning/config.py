"""Loads a run's settings, and resolves their shorthands so that the rest of the code meets one form of each."""

import glob
import logging
import os
from pathlib import Path
from typing import Any

import yaml
from pydantic import create_model

from data_utils.support.errors import UserError
from data_utils.support.options import Section, find_config, read_config, validate
from pretrain import tasks as task_rules
from pretrain.planning.schedule import SHORTHANDS, explicit_stages
from pretrain.planning.settings import ScheduleSettings, Settings
from pretrain.tasks.base import Task, check_name
from pretrain.tasks.labelled import LabelledTask

log = logging.getLogger(__name__)

_HERE = Path(__file__).parents[1]
PACKAGED = _HERE / "configs" if (_HERE / "configs").is_dir() else _HERE.parent / "configs"  # a wheel, or a checkout
PATH_KEYS = ("data", "_file", "_dir", "init", "tokenizer", "tokenizer_model_type", "load", "config", "train", "dev")


def load_settings(config: str | Path | None = None, **overrides: Any) -> Settings:
    """The defaults, then a YAML file, then `overrides`: checked, with the schedule written out as `stages`."""
    return resolve(read_file(config) | overrides)


def read_file(config: str | Path | None) -> dict[str, Any]:
    if config is None:
        return {}
    path = find_config(config, PACKAGED)
    log.info("Reading settings from %s", path)
    # A run's own config means that run, wherever it has been moved or copied to.
    is_a_runs = path.name == "config.yaml" and (path.parent / "run.json").is_file()
    return read_config(path) | ({"save": str(path.parent)} if is_a_runs else {})


def resolve(values: dict[str, Any]) -> Settings:
    load_task_modules(values)
    model = create_model("Settings", __base__=Settings, **task_option_fields())
    settings: Settings = validate(model, values)
    settings = validate(model, _anchored(settings.model_dump()))
    if settings.tokenizer and settings.tokenizer_model_type not in (None, settings.tokenizer):
        raise UserError("tokenizer and tokenizer_model_type are two names for one setting. Give one of them.")
    tokenizer, init = settings.tokenizer or settings.tokenizer_model_type, settings.init
    if settings.pretrained_bert:
        init = init or tokenizer or "google-bert/bert-base-uncased"
    if not init and (settings.new_words or settings.transfer_vocabulary):
        raise UserError("new_words and transfer_vocabulary change a pretrained model's vocabulary. Give init.")
    if settings.vocab_size and (tokenizer or (init and not settings.transfer_vocabulary)):
        raise UserError(
            f"vocab_size is for a tokenizer trained on the corpus, but this run uses {tokenizer or init}'s."
        )
    if settings.split and not settings.split[0]:
        raise UserError("split leaves nothing to train on. Its first number is the training share, as in 99,1.")
    known = make_tasks(settings)
    defaults = {name: Settings.model_fields[name].default for name in (*SHORTHANDS, "lazy_loader", "loose_json")}
    return settings.replace(
        **defaults,
        stages=explicit_stages(settings, known),
        loss_weights={task_rules.canonical(name, known): weight for name, weight in settings.loss_weights.items()},
        init=init,
        pretrained_bert=False,
        tokenizer=tokenizer,
        tokenizer_model_type=None,
        save=settings.save and _absolute(settings.save),
        cache_dir=settings.cache_dir and _absolute(settings.cache_dir),
        task_modules=[_absolute(module) if module.endswith(".py") else module for module in settings.task_modules],
    )


def load_task_modules(values: dict[str, Any]) -> None:
    for module in validate(ScheduleSettings, {"task_modules": values.get("task_modules", [])}).task_modules:
        task_rules.load_module(module)


def task_option_fields() -> dict[str, Any]:
    """Each task's options, as fields named `<task>_<option>`."""
    fields = {
        f"{name}_{option}": (field.annotation, field)
        for name, task in task_rules.registered().items()
        for option, field in task.Options.model_fields.items()
    }
    if taken := fields.keys() & Settings.model_fields.keys():
        raise UserError(f"a task's option would be called {min(taken)}, which is a setting. Rename the task or option.")
    return fields


def task_options_section() -> type[Section]:
    return create_model("TaskOptions", __base__=Section, __doc__="Task options", **task_option_fields())


def make_tasks(settings: Settings) -> dict[str, Task]:
    """One of every task that these settings could name."""
    made, values = {}, dict(settings)
    for name, task in task_rules.registered().items():
        given = {key: values[f"{name}_{key}"] for key in task.Options.model_fields if f"{name}_{key}" in values}
        made[name] = task(validate(task.Options, given))
    for name, options in settings.labelled_tasks.items():
        check_name(name)
        made[name] = LabelledTask(options)
        made[name].name = name
    return made


def to_yaml(settings: Settings, used: list[str]) -> str:
    """The settings as a config that repeats the run, without the shorthands or the options of unused tasks."""
    options = [
        f"{name}_{key}" for name, task in make_tasks(settings).items() if name in used for key, _ in task.options
    ]
    spent = {*SHORTHANDS, "pretrained_bert", "tokenizer_model_type", "lazy_loader", "loose_json", "load", "local_rank"}
    values = settings.model_dump(include={*Settings.model_fields, *options} - spent)
    values["stages"] = [stage.model_dump(exclude_defaults=True) for stage in settings.stages or []]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def _anchored(value: Any, is_path: bool = False) -> Any:
    """Make the paths that exist absolute, so that the saved config works from any folder."""
    if isinstance(value, dict):
        return {
            _anchored(key, is_path and isinstance(item, float)): _anchored(item, is_path or key.endswith(PATH_KEYS))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_anchored(item, is_path) for item in value]
    if is_path and isinstance(value, str) and value:
        path = _absolute(value)
        if os.path.lexists(path) or next(glob.iglob(path, recursive=True), None):  # noqa: PTH207
            return path
    return value


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
