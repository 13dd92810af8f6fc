"""Read the task that a fine-tuned model does, and how that task was split. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from backbones.kinds import TASK_FILE, kind_named
from backbones.kinds.base import FORMAT_VERSION
from backbones.model_folder import ModelFolder
from data_utils.labelled.splitting import SPLITS
from data_utils.readers.options import ExtraTask, TaskReading
from data_utils.support.files import read_versioned
from data_utils.support.options import validate
from glue_eval import upgrade
from glue_eval.config import GlueSettings
from glue_eval.scoring.outputs import MODELS, RESULTS

ONNX_FILE = "model.onnx"


def read_task_description(folder: Path) -> dict[str, Any] | None:
    """Return a model's task.json, or the equivalent from its config. None for other models."""
    if (folder / TASK_FILE).is_file():
        return read_versioned(folder / TASK_FILE, FORMAT_VERSION)
    model = ModelFolder.open(folder)
    return (upgrade.kept_description(folder) or _from_config(model)) if model.auto_class else None


def reuse_training_split(model: Path, settings: GlueSettings) -> GlueSettings:
    """Return settings that read and split a task's file as when this model was fine-tuned.

    A new split of a file that has changed since would put training rows in the test set, where they
    cannot be scored.
    """
    model = model.resolve()
    save, name = model.parent.parent, model.name
    tasks = dict(settings.extra_tasks)
    given = name if name in tasks or len(tasks) != 1 else next(iter(tasks))
    if model.parent.name != MODELS or given not in tasks or not (save / RESULTS).is_file():
        return settings
    earlier = json.loads((save / RESULTS).read_bytes())["settings"]
    asked = settings.model_fields_set | tasks[given].model_fields_set
    values = tasks.pop(given).model_dump(exclude_unset=True)
    for key in TaskReading.model_fields.keys() - asked - {"split_from"}:
        default = TaskReading.model_fields[key].default
        for block in (earlier, earlier["extra_tasks"].get(name, {})):
            if block.get(key, default) != default:
                values[key] = block[key]
    if (save / SPLITS / name).is_dir() and "split_from" not in asked:
        values["split_from"] = str(save)
    return settings.model_copy(update={"extra_tasks": tasks | {name: validate(ExtraTask, values)}})


def _from_config(model: ModelFolder) -> dict[str, Any]:
    """Describe the task of a model that was fine-tuned by another program."""
    config = model.config_values
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    labels = [str(names[number]) for number in sorted(names, key=int)]
    if model.kind == "tagger":
        kind = kind_named("tagging")
    elif config.get("problem_type") == "multi_label_classification":
        kind = kind_named("multilabel")
    elif len(labels) == 1:
        kind, labels = kind_named("regression"), []
    else:
        kind = kind_named("classification")
    return kind(kind.new_task(kind.name, labels)).describe(0) | {"max_length": None}
