"""From raw values to a request: checked settings, with one form for each thing that has several."""

import re
from collections.abc import Hashable
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, cast

import yaml
from pydantic import PrivateAttr, create_model

from data_utils.support.errors import UserError
from data_utils.support.options import Section, anchored, split_commas, validate
from pretrain import tasks as registry
from pretrain.planning.schedule import INSTEAD_OF_STAGES, SHORTHANDS, PassTokens, write_out
from pretrain.planning.settings import ScheduleSettings, Settings
from pretrain.tasks.base import Task, check_name
from pretrain.tasks.labelled import LabelledTask

AUTO = "auto"
# What stands in for each setting that may be `auto`, until the model and the corpus are known.
STAND_INS = {
    "lr": 5e-5,
    "batch_size": 64,
    "seq_length": 256,
    "train_tokens": 30_000_000,
    "blend_cost": 0.1,
}
SYNONYMS = ("pretrained_bert", "tokenizer_model_type", "lazy_loader", "loose_json")
BY_START = ("for_encoder", "for_embedder")
PATH_ENDINGS = ("data", "_file", "_dir")  # The options of users' tasks have no type for paths.
DEFAULT_MODEL = "google-bert/bert-base-uncased"


class Request(Settings):
    """What `load_settings` returns. Its class is made on the spot, with the tasks' options."""

    _schedule: ScheduleSettings = PrivateAttr()
    _automatic: tuple[str, ...] = PrivateAttr(())
    _by_start: dict[str, dict[str, Any]] = PrivateAttr({})  # raw values, by the name of a block

    @property
    def depends_on_start(self) -> bool:
        return bool(self._by_start)

    def suited_to(self, *, embedder: bool) -> "Request":
        """The request with the settings of its `for_embedder` or its `for_encoder` block."""
        values = self._by_start.get("for_embedder" if embedder else "for_encoder")
        if not values:
            return self
        # A study sets these after the values have been resolved.
        return resolve(values).replace(save=self.save, glue=self.glue, score_on=self.score_on)

    @property
    def schedule_as_given(self) -> ScheduleSettings:
        """The schedule's settings, before they were written out as `stages`."""
        return self._schedule

    @property
    def automatic(self) -> tuple[str, ...]:
        """The names of the settings that were given as `auto`."""
        return self._automatic

    @property
    def counts_passes(self) -> bool:
        """Whether any budget was given in passes over a corpus."""
        return bool(self._schedule.passes or self._schedule.task_data)

    def with_schedule(self, schedule: ScheduleSettings, one_pass: PassTokens) -> Self:
        return self.replace(stages=write_out(schedule, make_tasks(self), one_pass))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (dict(self), self.__pydantic_private__)


def _unpickle(values: dict[str, Any], private: dict[str, Any]) -> Request:
    request = _request_class(values).model_construct(**values)
    request.__pydantic_private__ = private
    return request


def merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`overrides` on top of `values`. A budget in either unit replaces one in the other."""
    budgets = {"train_tokens", "passes"}
    if any(overrides.get(key) for key in budgets):
        values = {key: value for key, value in values.items() if key not in budgets}
    elif overrides.get("stages") and values.get("train_tokens") == AUTO:
        values = values | {"train_tokens": None}
    blocks = {
        name: _not_overridden(values[name], overrides)
        for name in BY_START
        if isinstance(values.get(name), dict)
    }
    return values | blocks | overrides


def _not_overridden(block: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A `for_embedder` block or the like, less the overrides. Naming other tasks drops it whole."""
    for name in ("stages", *INSTEAD_OF_STAGES):
        if overrides.get(name) and split_commas(overrides[name]) != split_commas(block.get(name)):
            return {}
    return {key: value for key, value in merged(block, overrides).items() if key not in overrides}


def resolve(values: dict[str, Any], *, needs_budget: bool = True) -> Request:
    """Check raw settings. If they have no budget and need none, `stages` is None."""
    raw = values
    automatic = tuple(name for name in STAND_INS if values.get(name) == AUTO)
    values = values | {name: STAND_INS[name] for name in automatic}
    given = validate(_request_class(values), values, anchor=True)
    splits = [given.split, *(stage.split for stage in given.stages or [])]
    if any(shares and not shares[0] for shares in splits):
        raise UserError(
            "split leaves nothing to train on. Its first number is the training share, as in 99,1."
        )
    known = make_tasks(given)
    expanded = (*SHORTHANDS, *SYNONYMS, *BY_START)
    request = given.replace(
        **{name: Settings.model_fields[name].default for name in expanded},
        **_start_and_tokenizer(given),
        **_with_absolute_paths(given),
        loss_weights={
            registry.canonical(name, known): weight for name, weight in given.loss_weights.items()
        },
    )
    request._schedule = given.section(ScheduleSettings)
    request._automatic = automatic
    common = {key: value for key, value in raw.items() if key not in BY_START}
    request._by_start = {
        name: merged(common, getattr(given, name)) for name in BY_START if getattr(given, name)
    }
    if needs_budget or given.stages or given.train_tokens or given.passes:
        return request.with_schedule(request.schedule_as_given, PassTokens())
    return request


def _start_and_tokenizer(given: Settings) -> dict[str, str | None]:
    if given.tokenizer and given.tokenizer_model_type not in (None, given.tokenizer):
        raise UserError(
            "tokenizer and tokenizer_model_type are two names for one setting. Give one of them."
        )
    tokenizer = given.tokenizer or given.tokenizer_model_type
    teacher = given.teacher
    if teacher and Path(teacher, "run.json").is_file():
        teacher = str(Path(teacher, "model"))
    init = given.init or teacher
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


def _with_absolute_paths(given: Settings) -> dict[str, Any]:
    """The paths that no field's type marks as such, so that a stored config works from anywhere."""
    changes: dict[str, Any] = {
        "save": given.save and absolute(given.save),
        "cache_dir": given.cache_dir and absolute(given.cache_dir),
        "task_modules": [
            absolute(module) if module.endswith(".py") else module for module in given.task_modules
        ],
        "score_on": _anchored_tasks(given.score_on),
        "glue": given.glue and _anchored_glue_block(given.glue),
    }
    for name in task_option_fields():
        value = getattr(given, name)
        if isinstance(value, str) and name.endswith(PATH_ENDINGS):
            changes[name] = anchored(value)
    return changes


def _anchored_glue_block(block: dict[str, Any]) -> dict[str, Any]:
    """Its types are the harness's, which only the commands import."""
    block = _anchored_keys(block, "config", "data_dir", "cache_dir", "baseline", "split_from")
    if "extra_tasks" in block:
        block["extra_tasks"] = _anchored_tasks(block["extra_tasks"])
    return block


def _anchored_tasks(tasks: Any) -> Any:
    """Tasks in any of the forms that the harness's `extra_tasks` takes."""
    if isinstance(tasks, str | Path):
        name, path = split_task_name(str(tasks))
        return name + anchored(path)
    if isinstance(tasks, list):
        return [_anchored_tasks(task) for task in tasks]
    if isinstance(tasks, dict):
        return {
            name: _anchored_keys(task, "folder", "file", "train", "dev", "test")
            if isinstance(task, dict)
            else _anchored_tasks(task)
            for name, task in tasks.items()
        }
    return tasks


def split_task_name(task: str) -> tuple[str, str]:
    """From `name=PATH`, its `name=` and its path. A bare path has an empty name."""
    name = re.match(r"[\w.-]+=|", task)
    assert name
    return name[0], task[name.end() :]


def _anchored_keys(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    paths = {key: str(values[key]) for key in keys if isinstance(values.get(key), str | Path)}
    return values | {key: anchored(path) for key, path in paths.items() if path != "start"}


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _request_class(values: dict[str, Any]) -> type[Request]:
    load_task_modules(values)
    return _class_for(cast(Hashable, tuple(registry.registered().values())))


@lru_cache(maxsize=1)
def _class_for(tasks: Hashable) -> type[Request]:
    """One class for as long as the tasks stay the same, so that equal settings compare equal."""
    return create_model("Settings", __base__=Request, **task_option_fields())


def load_task_modules(values: dict[str, Any]) -> None:
    schedule = validate(ScheduleSettings, {"task_modules": values.get("task_modules", [])})
    for module in schedule.task_modules:
        registry.load_module(module)


def task_option_fields() -> dict[str, Any]:
    """Each task's options, as fields named `<task>_<option>`."""
    fields = {
        f"{name}_{option}": (field.annotation, field)
        for name, task in registry.registered().items()
        for option, field in task.Options.model_fields.items()
    }
    taken = fields.keys() & Settings.model_fields.keys()
    if taken:
        raise UserError(
            f"a task's option would be called {min(taken)}, which is a setting. "
            "Rename the task or option."
        )
    return fields


def task_options_section() -> type[Section]:
    fields = task_option_fields()
    return create_model("TaskOptions", __base__=Section, __doc__="Task options", **fields)


def make_tasks(settings: Settings) -> dict[str, Task]:
    """One of every task that these settings could name."""
    values = dict(settings)
    tasks = {}
    for name, task in registry.registered().items():
        keys = [key for key in task.Options.model_fields if f"{name}_{key}" in values]
        tasks[name] = task(validate(task.Options, {key: values[f"{name}_{key}"] for key in keys}))
    for name, options in settings.labelled_tasks.items():
        check_name(name)
        tasks[name] = LabelledTask(options)
        tasks[name].name = name
    return tasks


def to_yaml(settings: Settings, tasks: dict[str, Task]) -> str:
    """A config that repeats the run. It has no shorthands, and only these tasks' options."""
    options = {f"{name}_{key}" for name, task in tasks.items() for key, _ in task.options}
    expanded = {*SHORTHANDS, *SYNONYMS, "passes", "task_data", "task_passes", "load", "local_rank"}
    expanded |= {*BY_START}
    values = settings.model_dump(include={*Settings.model_fields, *options} - expanded)
    values["stages"] = [stage.model_dump(exclude_defaults=True) for stage in settings.stages or []]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)
