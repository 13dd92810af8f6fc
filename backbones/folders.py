"""What a model's folder holds besides weights: where its encoder lies, and what makes it a sentence encoder.

sentence-transformers lists its modules in modules.json. The first is the encoder, which early versions kept in a
folder of its own. The others, such as the pooling, are carried through a run as they are.
"""

import json
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError

CONFIG_FILES = ("config.json", "bert_config.json")  # the second is its name in Google's releases
MODULES = "modules.json"


def model_folder(folder: Path) -> Path:
    """The folder that holds the encoder's config, weights and tokenizer."""
    modules = _modules(folder)
    return folder / modules[0]["path"] if modules else folder


def has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in CONFIG_FILES)


def sentence_files(folder: Path) -> dict[str, bytes]:
    """By relative path, the files that make the encoder in `folder` a sentence encoder; none, if it is not one."""
    root = (
        folder.parent
        if folder.name.startswith("0_") and model_folder(folder.parent) == folder
        else folder
    )
    if not (modules := _modules(root)):
        return {}
    encoder, *others = modules
    files = {
        file.name: file
        for file in [*folder.glob("sentence_*config.json"), *root.glob("config_sentence_*.json")]
    }
    for module in others:
        inside = (root / module["path"]).rglob("*") if module["path"] else ()
        files |= {file.relative_to(root).as_posix(): file for file in inside if file.is_file()}
    listed = json.dumps(
        [encoder | {"path": ""}, *others], indent=2
    )  # we write the encoder at the top
    return {name: file.read_bytes() for name, file in files.items()} | {MODULES: listed.encode()}


def _modules(folder: Path) -> list[dict[str, Any]]:
    if not (file := folder / MODULES).is_file():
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
            f"{file} names a module outside its folder. Save the model again with sentence-transformers."
        )
    return modules
