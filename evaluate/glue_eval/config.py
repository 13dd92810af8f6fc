"""The harness's settings: defaults, then a YAML or .conf file, then overrides."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from data_utils.readers.options import ExtraTask, Names, TaskReading
from data_utils.support.errors import suggest
from data_utils.support.options import (
    CommaList,
    Count,
    FilePath,
    Section,
    find_config,
    read_config,
    setting,
    validate,
)
from glue_eval.tasks import TASKS, task_names

log = logging.getLogger(__name__)

# Inside the package in a wheel, beside it in a checkout.
_HERE = Path(__file__).parent
PACKAGED = _HERE / "config" if (_HERE / "config").is_dir() else _HERE.parent / "config"

Distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))
Auto = Literal["auto"]
Rates = Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1), CommaList, Distinct]
LOCATIONS = {
    "model",
    "baseline",
    "save",
    "data_dir",
    "cache_dir",
    "folder",
    "train",
    "dev",
    "test",
    "split_from",
}


def without_folders(model: str) -> str:
    """Return a model's name in a form that is safe to share: a hub name, or a folder's name."""
    path = Path(model).expanduser()
    return path.resolve().name if path.exists() or path.is_absolute() else model


def expand_task_paths(tasks: object) -> object:
    """Let tasks be written as folders or files: {name: PATH}, or a list of PATH and name=PATH."""
    if isinstance(tasks, str | Path | list | tuple):
        items = list(map(str, tasks if isinstance(tasks, list | tuple) else [tasks]))
        named = [re.fullmatch(r"(?:([\w.-]+)=)?(.*)", item, re.DOTALL) for item in items]
        tasks = {item[1] or _name_of(Path(item[2]).expanduser()): item[2] for item in named if item}
        if len(tasks) < len(items):
            raise ValueError("two of the tasks have the same name. Write name=PATH")
    if not isinstance(tasks, dict):
        return tasks
    blocks = dict(tasks)
    for name, task in tasks.items():
        if isinstance(task, str | Path):
            blocks[name] = {"train" if Path(task).expanduser().is_file() else "folder": task}
    return blocks


def _name_of(path: Path) -> str:
    """Name a task after its folder or file. The result is a valid name, and not one of GLUE's."""
    name = path.name.lstrip(".").partition(".")[0] if path.is_file() else path.resolve().name
    name = re.sub(r"[^\w.-]+", "-", name).lstrip(".-").rstrip("-") or "task"
    return f"{name}-task" if task_names(name) else name


class Training(Section):
    """What a trial's outcome depends on, besides its model, data, rate, batch size and seed."""

    max_epochs: Annotated[int, Field(ge=0)] | Auto | None = setting(
        "auto",
        "Passes over the training set; auto trains until dev stops improving; 0 only scores; null "
        "leaves it to max_vals",
    )
    max_seq_length: Annotated[int, Field(ge=8)] | Auto = setting(
        "auto",
        "Longer examples are cut to this many tokens; auto reads all of them, in windows if needed",
    )
    optimizer: Literal["adamw", "bert_adam"] = setting(
        "adamw", "adamw, or bert_adam: the BERT paper's Adam, which has no bias correction"
    )
    warmup: float = setting(
        0.1, "The share of steps in which the learning rate rises; it then falls to 0", ge=0, lt=1
    )
    weight_decay: float = setting(0.01, "Weight decay, except on biases and norms", ge=0)
    clip_grad: float = setting(1.0, "The largest gradient norm; 0 turns clipping off", ge=0)
    dropout: float | None = setting(
        None, "Replaces every dropout rate in the model's config", ge=0, lt=1
    )
    group_by_length: bool = setting(
        True, "Batch examples of similar length together, which saves padding"
    )
    micro_batch_size: int | None = setting(
        None, "Examples in one forward pass, if a batch does not fit", ge=1
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "fp32, bf16, fp16, or auto to choose by device"
    )
    val_interval: Count | None = setting(
        None, "Steps between validations; by default one epoch", ge=1
    )
    max_vals: int | None = setting(None, "Stop after this many validations", ge=1)
    patience: int | None = setting(
        None,
        "Stop after more than this many validations with no new best, and keep the best weights",
        ge=0,
    )
    lr_patience: int | None = setting(
        None, "Halve the learning rate after more than this many validations with no new best", ge=0
    )
    min_lr: float = setting(0.0, "Stop when halving takes the learning rate below this", ge=0)

    def lasting(self, steps: int) -> Self:
        """Return these settings for a run of exactly so many steps."""
        length = {"max_epochs": None, "max_vals": 1, "val_interval": steps}
        return self.model_copy(update=length | {"patience": None, "lr_patience": None})


# All tasks share one model, tokenised text and device.
PER_TASK = sorted({"lr", "batch_size", *Training.model_fields} - {"max_seq_length", "precision"})


class GlueSettings(TaskReading, Training):
    model: FilePath | None = setting(
        None, "A pretraining run's folder, a transformers folder or a hub name"
    )
    baseline: Literal["start"] | FilePath | None = setting(
        None, "A second model, put through the same; adds the gain over it"
    )
    save: FilePath | None = setting(None, "The folder for results, predictions and finished trials")
    data_dir: FilePath | None = setting(
        None, "The GLUE files; without it they come from the hub's nyu-mll/glue"
    )
    tasks: Names = setting(
        list(TASKS), "GLUE tasks, such as rte,sst2; glue means all nine, and [] none"
    )
    extra_tasks: Annotated[dict[str, ExtraTask], BeforeValidator(expand_task_paths)] = setting(
        {},
        "Your own tasks: labelled files, folders of train, dev and test files, or {name: {train: "
        "FILE, dev: FILE}}",
    )
    lr: Rates | Auto = setting(
        "auto", "The peak learning rate, or several to try; auto searches for it in short trials"
    )
    batch_size: Annotated[list[Annotated[int, Field(ge=1)]], CommaList, Distinct] = setting(
        [32], "Examples in a step, or several sizes to try", min_length=1
    )
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], CommaList, Distinct] = setting(
        [1, 2, 3], "The seeds, as a list; each setting is run once with each", min_length=1
    )
    task_settings: dict[str, dict[str, Any]] = setting(
        {}, "Settings that differ for a task: {rte: {lr: [1e-5, 2e-5], max_epochs: 10}}"
    )
    score_seen_rows: bool = setting(
        False, "Score your dev and test files in full, even the rows that copy training rows"
    )
    keep_models: bool = setting(False, "Keep each task's best fine-tuned model, in models/TASK")
    transfer_from: Names = setting([], "Tasks to fine-tune on first, in order, such as mnli")
    transfer_to: Names | None = setting(
        None, "The tasks that start from that model; by default all"
    )
    write_predictions: Annotated[list[Literal["dev", "test"]], CommaList] = setting(
        ["dev"], "The splits whose predictions are written: dev, test, both or []"
    )
    submission: bool = setting(
        False, "Predict the test sets and write the leaderboard's submission.zip"
    )
    model_labels: Names | None = setting(
        None, "With max_epochs 0: the class of each of the model's outputs, in order"
    )
    file_labels: dict[str, Names] = setting(
        {},
        "What the numbers in a task's files mean, if not as on the hub: {rte: [not_entailment, "
        "entailment]}",
    )
    device: str = setting(
        "auto", "cpu, cuda, cuda:N, mps, or auto: this rank's GPU if there is one"
    )
    cache_dir: FilePath | None = setting(
        None, "Where hub downloads go; by default Hugging Face's own cache"
    )

    @property
    def trains(self) -> bool:
        return self.max_epochs != 0

    @property
    def predicts_tests(self) -> bool:
        return self.submission or "test" in self.write_predictions

    def of_task(self, name: str) -> "GlueSettings":
        if name not in self.task_settings:
            return self
        return validate(GlueSettings, dict(self) | self.task_settings[name] | {"task_settings": {}})

    def own_task(self, name: str) -> ExtraTask:
        """Return a task's own settings, with these as the defaults."""
        task = self.extra_tasks[name]
        unset = TaskReading.model_fields.keys() - task.model_fields_set
        return task.model_copy(update={key: getattr(self, key) for key in unset})

    def to_share(self) -> dict[str, Any]:
        """Return the settings as JSON, with each local path reduced to its last part."""
        values = self.model_dump(mode="json")
        for block in [values, *values["extra_tasks"].values()]:
            for key in block.keys() & LOCATIONS:
                if block[key]:
                    is_model = key in ("model", "baseline")
                    block[key] = without_folders(block[key]) if is_model else Path(block[key]).name
        return values

    @field_validator("task_settings")
    @classmethod
    def _hold_only_training(cls, blocks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for name, block in blocks.items():
            for key in block:
                if key not in PER_TASK:
                    raise ValueError(
                        f"'{key}' cannot be set for {name} alone.{suggest(key, PER_TASK)}"
                    )
        return {
            task: block for name, block in blocks.items() for task in task_names(name) or [name]
        }

    @field_validator("tasks", "transfer_from", "transfer_to")
    @classmethod
    def _spell_tasks_one_way(cls, names: list[str] | None) -> list[str] | None:
        return names and list(
            dict.fromkeys(task for name in names for task in task_names(name) or [name])
        )

    @field_validator("file_labels")
    @classmethod
    def _name_every_class(cls, orders: dict[str, list[str]]) -> dict[str, list[str]]:
        checked = {}
        for name, order in orders.items():
            task = TASKS.get("".join(task_names(name)))
            if not task or not task.classes:
                raise ValueError(f"'{name}' is not a GLUE task with classes.{suggest(name, TASKS)}")
            if {task.class_of(label) for label in order} != set(range(len(task.classes))):
                raise ValueError(
                    f"{name} should list {', '.join(task.classes)}, in the files' order."
                )
            checked[task.name] = order
        return checked

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        for name in self.extra_tasks:
            if task_names(name) or not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(
                    f"rename the extra task '{name}': use letters, digits, - and _. The names "
                    "of GLUE's tasks, 'glue' and 'all' are reserved."
                )
        known = [*TASKS, *self.extra_tasks]
        for key in ("tasks", "transfer_from", "transfer_to", "task_settings"):
            for name in getattr(self, key) or []:
                if name not in known:
                    raise ValueError(f"{key}: unknown task '{name}'.{suggest(name, known)}")
        if not self.tasks and not self.extra_tasks:
            raise ValueError("there is nothing to score. Set tasks or extra_tasks.")
        if self.max_epochs is None and self.max_vals is None:
            raise ValueError("training would never end. Set max_epochs or max_vals.")
        for key in ("transfer_from", "keep_models"):
            if getattr(self, key) and not self.trains:
                raise ValueError(f"{key} needs training, but max_epochs is 0. Drop one of them.")
        for name in self.task_settings if self.trains else []:
            if not self.of_task(name).trains:
                raise ValueError(
                    f"task_settings: max_epochs cannot be 0 for {name} alone. Score it by itself."
                )
        if self.transfer_to and not self.transfer_from:
            raise ValueError("transfer_to needs transfer_from, such as transfer_from: mnli.")
        has_own_test = any(
            task.test or task.folder or not task.dev for task in self.extra_tasks.values()
        )
        if (
            self.predicts_tests
            and not set(self.tasks) & set(TASKS)
            and (self.submission or not has_own_test)
        ):
            raise ValueError(
                "these tasks have no such test sets. Set tasks, or drop submission and test "
                "predictions."
            )
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise ValueError(
                f"device is '{self.device}', but should be auto, cpu, cuda, cuda:N or mps."
            )
        return self


def load_settings(config: str | Path | None = None, **overrides: Any) -> GlueSettings:
    """Load settings from a .yaml or .conf file, or a packaged one, and apply the overrides."""
    values: dict[str, Any] = {}
    if config is not None:
        path = find_config(config, PACKAGED)
        log.info("Reading %s", path)
        if path.suffix.lower() in (".conf", ".hocon"):
            from glue_eval.jiant import read_conf

            values = read_conf(
                path, PACKAGED, own_keys=GlueSettings.model_fields, overridden=overrides
            )
        else:
            values = read_config(path)
    values |= overrides
    settings = validate(GlueSettings, values)
    if (
        settings.extra_tasks
        and "tasks" not in overrides
        and not (settings.data_dir or settings.submission)
    ):
        if "tasks" not in values and (
            settings.baseline
            or any(task.folder or not task.dev for task in settings.extra_tasks.values())
        ):
            return validate(GlueSettings, values | {"tasks": []})
        count = len(set(settings.tasks) & set(TASKS))
        if count:
            log.info(
                "%d GLUE task(s) will be fetched and scored beside yours. To leave them out: "
                "--tasks ''",
                count,
            )
    return settings
