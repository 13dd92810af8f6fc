"""Opens what earlier releases stored. No other module of the harness knows an old format."""

import filecmp
from pathlib import Path
from typing import Any

from backbones.kinds import TASK_FILE, kind_named
from data_utils.support import files, ownership

VERSION_1_INPUTS = (
    "model",
    "settings",
    "task",
    "classes",
    "data",
    "lr",
    "batch_size",
    "seed",
    "after",
    "keeps_weights",
)
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def trial_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert a trial's record to today's format. Version 1 had its inputs at the top level."""
    if stored["format_version"] > 1:
        return stored
    inputs = {name: stored[name] for name in VERSION_1_INPUTS}
    # The first release stored `auto` here, and only beside it the precision that was used.
    inputs["settings"]["precision"] = stored["precision"]
    return stored | {"inputs": inputs}


def adopt_outputs(save: Path) -> None:
    """Record as ours what an earlier release wrote in `save`, and give its models a task.json."""
    if (save / ownership.RECORD).exists():
        return
    results = _results_in(save)
    if not results:
        return
    names = ["results.json", *results["files"]]
    trial_models = list(save.glob("runs/*/model"))
    for model in save.glob("models/*"):
        is_listed = f"models/{model.name}" in names
        # A model that an earlier command kept is not listed, but its trial has the same weights.
        if is_listed or any(have_same_weights(model, other) for other in trial_models):
            ownership.adopt(model, MODEL_FILES)
        if is_listed and model.is_dir() and not (model / TASK_FILE).exists():
            ownership.write_json(model / TASK_FILE, _describe(model.name, results))
    for model in trial_models:
        ownership.adopt(model, MODEL_FILES)
    for file in save.glob("predictions/*.tsv"):
        if file.is_file() and file.read_bytes().startswith(b"index\tprediction"):
            names.append(f"predictions/{file.name}")
    ownership.adopt(save, sorted(names, key=lambda name: "/" not in name))


def kept_description(model: Path) -> dict[str, Any] | None:
    """Return the missing task.json of a model that is still where an earlier release kept it."""
    folder = model.resolve()
    results = _results_in(folder.parent.parent)
    is_listed = results and f"{folder.parent.name}/{folder.name}" in results["files"]
    return _describe(folder.name, results) if is_listed else None


def _results_in(save: Path) -> dict[str, Any]:
    """Return the harness's results in a folder, or an empty dict."""
    try:
        results = files.read_versioned(save / "results.json", 1)
    except files.Damaged:
        return {}
    return results if results.keys() >= {"tasks", "extra_tasks", "files"} else {}


def have_same_weights(first: Path, second: Path) -> bool:
    same, _, _ = filecmp.cmpfiles(first, second, ["model.safetensors"], shallow=False)
    return bool(same)


def _describe(name: str, results: dict[str, Any]) -> dict[str, Any]:
    """Build the task.json of a model that was kept without one."""
    entry = (results["tasks"] | results["extra_tasks"])[name]
    kind_name = "classification" if entry["classes"] else "regression"
    kind = kind_named("tagging" if "by_type" in entry else kind_name)
    settings = results["settings"]
    columns = settings["extra_tasks"].get(name, {}).get("text_keys") or []
    task = kind.new_task(name, entry["classes"], columns)
    return kind(task).describe(settings["max_seq_length"])
