"""The layout of a model's folder: its config, and any sentence-transformers files.

sentence-transformers lists its modules in modules.json. The first is the encoder, which early
versions kept in a subfolder. The others, such as the pooling, are carried through a run.
"""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError

CONFIG_FILES = ("config.json", "bert_config.json")  # Google's releases use the second name.
MODULES = "modules.json"
TASK_FILE = "task.json"  # Describes the task of a fine-tuned model.
TRAINING_ROWS = "training_rows.json"  # Digests of the rows that a model was fine-tuned on.


def encoder_folder(folder: Path) -> Path:
    """Return the folder that holds the encoder's config, weights and tokenizer."""
    modules = _modules(folder)
    if modules:
        return folder / modules[0]["path"]
    if not has_config(folder) and (advice := trainer_checkpoint_advice(folder)):
        raise UserError(f"{folder} holds no model: {advice}")
    return folder


def trainer_checkpoint_advice(folder: Path) -> str | None:
    """Return advice on which checkpoint to give, if this is an output folder of a Trainer."""
    saved = [each for each in folder.glob("checkpoint-[0-9]*") if has_config(each)]
    if not saved:
        return None
    newest = max(saved, key=lambda each: (len(each.name), each.name))
    return f"it is a Trainer's output folder. Give one of its checkpoints, such as {newest}"


def has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in CONFIG_FILES)


def read_config_values(source: Path) -> dict[str, Any]:
    """Return the content of a config file, or of the config in a model's folder."""
    if source.is_dir():
        files = [source / name for name in CONFIG_FILES]
        source = next(filter(Path.is_file, files), files[0])
    try:
        return dict(json.loads(source.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{source} should be a transformers model config: {error}") from None


def sentence_files(folder: Path) -> dict[str, bytes]:
    """Return the files that make the encoder in `folder` a sentence encoder, by relative path."""
    is_inner = folder.name.startswith("0_") and encoder_folder(folder.parent) == folder
    root = folder.parent if is_inner else folder
    modules = _modules(root)
    if not modules:
        return {}
    configs = [*folder.glob("sentence_*config.json"), *root.glob("config_sentence_*.json")]
    files = {file.name: file.read_bytes() for file in configs}
    for module in modules[1:]:
        if module["path"]:
            files |= files_in(root / module["path"], root)
    modules[0]["path"] = ""  # Our exports have the encoder at the top level.
    return files | {MODULES: json.dumps(modules, indent=2).encode()}


def files_in(folder: Path, root: Path, names: Container[str] | None = None) -> dict[str, bytes]:
    """Read all files under `folder`, or only those in `names`, by their path relative to `root`."""
    files = {file.relative_to(root).as_posix(): file for file in sorted(folder.rglob("*"))}
    wanted = [name for name in files if names is None or name in names]
    return {name: files[name].read_bytes() for name in wanted if files[name].is_file()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files under `folder`, given their content by relative path."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _modules(folder: Path) -> list[dict[str, Any]]:
    file = folder / MODULES
    if not file.is_file():
        return []
    try:
        modules = list(json.loads(file.read_bytes()))
        paths = [Path(module["path"]) for module in modules]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{file} should list sentence-transformers' modules, each with a path: {error}"
        ) from None
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        raise UserError(
            f"{file} names a module outside its folder. "
            "Save the model again with sentence-transformers."
        )
    return modules
