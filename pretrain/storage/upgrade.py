"""Opens what earlier releases stored. No other module of the trainer knows their formats.

Each function takes something as it was stored, and gives it as this release would have stored it.
"""

import hashlib
import logging
import zlib
from pathlib import Path
from typing import Any

from backbones.model_folder import ModelFolder
from data_utils.support import ownership
from data_utils.support.files import file_sha256
from data_utils.support.options import read_config
from pretrain.planning.settings import ModelSettings, OptimiserSettings, VocabularySettings
from pretrain.planning.sources import unused_name
from pretrain.planning.spec import FORMAT_VERSION, RunSpec

log = logging.getLogger(__name__)

Stored = dict[str, Any]

RETIRED_SETTINGS = ("task_edition",)
RENAMED_TENSORS = {"fs.head.summary.": "fs.head.projection."}
RENAMED_PROGRESS = {"unscored": "needs_validation", "watched": "early_stopping_set"}
SAMPLED_DIGITS = 12
SAMPLE_BYTES = 1 << 20
FIRST_YARDSTICK = "first release"
WITH_CONTENT = " with content "
STAGE_FIELDS = ("name", "seq_length", "batch_size", "lr", "rewarm")
MASK_FIELDS = ("masking", "mask_rate", "max_preds_per_seq")


def settings(stored: Stored) -> Stored:
    """A config file's values."""
    if stored.get("task_edition") == 1:
        log.info("task_edition is retired: this run has today's tasks")
    return {key: value for key, value in stored.items() if key not in RETIRED_SETTINGS}


def run_record(stored: Stored, run: Path) -> Stored:
    """The content of run.json, which each checkpoint repeats. `run` is the run's folder."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    # Format 1 kept flat records, with keys such as "lr in stage 2" and "the data of ir".
    values = dict(stored["settings"])
    digests = {}
    for name in ("init", "tokenizer", "bert_config_file"):
        if values[name]:
            values[name], _, digests[name] = values[name].partition(WITH_CONTENT)
    config = read_config(run / "config.yaml") if (run / "config.yaml").is_file() else {}
    corpora, asked = _corpora_and_stages(stored)
    stages = _trained_stages(stored, asked)
    main = [stage for stage in asked if stage["name"].startswith("stage-")] or asked
    return {
        "id": stored["id"],
        "parent": stored.get("parent"),
        "start": {
            "commit": stored.get("init_commit"),
            "weights_digest": stored.get("init_content"),
            "checkpoint": stored.get("init_checkpoint"),
            "new_vocabulary": bool(stored.get("new_vocabulary")),
            "digests": digests,
        },
        "model": _section(values, ModelSettings),
        "vocabulary": _section(values, VocabularySettings),
        "optimizer": _section(values, OptimiserSettings),
        "data": {
            "split": stored["split"],
            "groups_near_copies": False,
            "train": corpora,
            "valid": _held_out_sets(stored, "valid", corpora, config),
            "test": _held_out_sets(stored, "test", corpora, config),
        },
        "tasks": _tasks(stored),
        "eval_rows": values["eval_rows"],
        "no_aux": values["no_aux"],
        "final_mask_rate": values.get("final_mask_rate"),
        # A packaged recipe that says `auto` today gave these numbers when the run began.
        "automatic": {
            **{name: asked[0][name] for name in ("lr", "batch_size", "seq_length")},
            "train_tokens": sum(map(_tokens, main)),
            "blend_cost": 0.0,
        },
        "stages": stages,
        "asked": None if stages == asked else asked,
    }


def announce(stored: Stored) -> None:
    """Say so if a run that goes on from this record will not have the tasks that it began with."""
    if stored["format_version"] == 1 and stored["settings"].get("task_edition", 1) == 1:
        log.warning(
            "This run began under the first release's tasks. It goes on from its weights, "
            "optimiser and step under today's tasks."
        )


def progress(stored: Stored) -> Stored:
    """Upgrade the progress in a checkpoint's manifest."""
    return {RENAMED_PROGRESS.get(key, key): value for key, value in stored.items()}


def tensors(stored: Stored) -> Stored:
    """The tensors of a checkpoint's heads, or of its optimiser."""
    for old, new in RENAMED_TENSORS.items():
        stored = {name.replace(old, new): tensor for name, tensor in stored.items()}
    # Release 0.2.0 kept the starting weights with the optimiser, to blend during training.
    return {name: tensor for name, tensor in stored.items() if not name.endswith("/first")}


def log_lines(stored: list[Stored], *, is_branch: bool) -> list[Stored]:
    """The lines of metrics.jsonl, each score with a yardstick, and at step 0 with `new_head`.

    The first release's scores have none. Its MLM is today's, unless a branch masked in another
    way, but its other tasks are not, and their scores must not be compared with today's.
    """
    mlm_yardsticks: dict[str, str] = {}
    for line in reversed(stored):
        for task, score in line.get("metrics", {}).items():
            if task == "mlm" and not is_branch:
                later = mlm_yardsticks.get(line["set"], FIRST_YARDSTICK)
                mlm_yardsticks[line["set"]] = score.setdefault("yardstick", later)
            score.setdefault("yardstick", FIRST_YARDSTICK)
            if not line["step"]:
                score.setdefault("new_head", task != "mlm")
    return stored


def adopt_run(run: Path) -> None:
    """Record as ours what an earlier release wrote in a run's or a study's folder."""
    if (run / ownership.RECORD).exists():
        return
    marks = {
        "config.yaml": b"\nkeep_checkpoints: ",
        "comparison.json": b'"samples": {',
        "report.html": b"<h1>Pretraining report</h1>",
    }
    for name, mark in marks.items():
        content = (run / name).read_bytes() if (run / name).is_file() else b""
        has_comments = name == "config.yaml" and b"# " in content  # We write none.
        if mark in content and not has_comments:
            ownership.adopt(run, [name])


def adopt_export(export: Path, origin: Stored) -> None:
    """The same for an export, whose pretraining.json is `origin`.

    Its tokenizer's files may have been edited, and never change, so they stay the user's.
    """
    if (export / ownership.RECORD).exists():
        return
    names = ["pretraining.json", "config.json", "model.safetensors", "TRAINING.md"]
    card = export / "README.md"
    if card.is_file() and zlib.crc32(card.read_bytes()) == origin.get("card_crc"):
        names.append(card.name)
    ownership.adopt(export, names)


def _section(values: Stored, section: Any) -> Stored:
    return {name: values[name] for name in section.model_fields if name in values}


def _tokens(stage: Stored) -> int:
    return sum(stage["steps"].values()) * stage["batch_size"] * stage["seq_length"]


def _tasks(stored: Stored) -> Stored:
    values = stored["settings"]
    weighted = [key for key in values if key.startswith("loss_weights of ")]
    return {
        task: {
            "options": {
                key.removeprefix(f"{task}_"): value
                for key, value in values.items()
                if key.startswith(f"{task}_")
            },
            "digest": stored["data"].get(f"the data of {task}"),
        }
        for task in (key.removeprefix("loss_weights of ") for key in weighted)
    }


def _corpora_and_stages(stored: Stored) -> tuple[Stored, list[Stored]]:
    """The training corpora by name, and the stages as the settings had them."""
    values, data = stored["settings"], stored["data"]
    shown = {stage["name"]: stage["data"] for stage in stored["plan"]["stages"]}
    names: dict[str, str] = {}  # by the store's key
    stages: list[Stored] = []
    count = sum(key.startswith("name in stage ") for key in values)
    for number in range(1, count + 1):
        stage = {key: values[f"{key} in stage {number}"] for key in (*STAGE_FIELDS, *MASK_FIELDS)}
        keys = [text.partition(WITH_CONTENT)[2] for text in data[f"train_data in stage {number}"]]
        for key, name in zip(keys, shown.get(stage["name"], keys), strict=True):
            if key not in names:
                names[key] = unused_name(name, names.values())
        rows = data[f"the rows from each corpus in stage {number}"]
        budgets = dict(text.split(": ") for text in values[f"tasks in stage {number}"])
        always = ["mlm"] if values["always_mlm"] else []
        tasks = {*always, *"+".join(budgets).split("+")}
        weights = {task: values.get(f"loss_weights of {task}", 1) for task in tasks}
        step_tokens = stage["batch_size"] * stage["seq_length"]
        stages.append(
            stage
            | {
                "steps": {entry: int(tokens) // step_tokens for entry, tokens in budgets.items()},
                "rows": {names[key]: count for key, count in zip(keys, rows, strict=True)},
                "always": always,
                "loss_weights": {task: weight for task, weight in weights.items() if weight != 1},
                "appended": number - 1 in stored["appended_at"],
            }
        )
    return {name: {"key": key} for key, name in names.items()}, stages


def _trained_stages(stored: Stored, asked: list[Stored]) -> list[Stored]:
    """A branch's steps were stored apart, as pieces of the stages."""
    if not stored.get("done"):
        return asked
    by_name = {stage["name"]: stage for stage in asked}
    stages: list[Stored] = []
    for piece in stored["pieces"]:
        whole = by_name[piece["name"]]
        is_first = not stages or stages[-1]["name"] != piece["name"]
        rows = dict(zip(whole["rows"], piece["rows"], strict=True))
        stages.append(whole | piece | {"rows": rows, "rewarm": whole["rewarm"] and is_first})
    return stages


def _held_out_sets(stored: Stored, kind: str, corpora: Stored, config: Stored) -> Stored:
    """Only their content was recorded, in the order in which the run's config names them."""
    prefix = f"the {kind}_data{WITH_CONTENT}"
    keys = [key.removeprefix(prefix) for key in stored["data"] if key.startswith(prefix)]
    keys = [key for key in keys if {"key": key} not in corpora.values()]
    given = config.get(f"{kind}_data")
    names = [*given, *keys] if isinstance(given, dict) else [kind, *keys]
    return {name: {"key": key} for name, key in zip(names, keys, strict=False)}


def matches_sampled_digest(files: list[Path], stored: str) -> bool:
    """Return whether `stored` is an earlier release's digest of samples of these files."""
    if len(stored) != SAMPLED_DIGITS:
        return False
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            for share in (0, 0.5, 0.9):
                stream.seek(int(share * file.stat().st_size))
                digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest().startswith(stored)


def matches_model_digest(folder: Path, stored: str) -> bool:
    """Return whether `stored` is an earlier release's digest of this starting model."""
    patterns = ("*config.json", "*.safetensors", "*.bin")
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    return matches_sampled_digest(files, stored)


def teacher_digests(spec: RunSpec, teacher: ModelFolder) -> RunSpec:
    """Return the spec with the teacher's current digest in place of that of its weights alone."""
    weights = [file for file in teacher.weight_files if file.suffix != ".json"]
    earlier = hashlib.sha256(bytes.fromhex("".join(map(file_sha256, weights)))).hexdigest()
    upgraded = {
        name: task.replace(digest=task.digest.replace(earlier, teacher.digest))
        for name, task in spec.tasks.items()
        if task.digest and earlier in task.digest
    }
    return spec.replace(tasks=spec.tasks | upgraded)
