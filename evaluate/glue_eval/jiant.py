"""jiant-style .conf files (HOCON), translated into our settings."""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from pyhocon import ConfigException, ConfigFactory, ConfigParser, ConfigTree
from pyparsing import ParseBaseException

from data_utils.support.errors import UserError
from data_utils.support.options import MAX_CONFIG_BYTES, split_commas
from glue_eval.tasks import task_names

log = logging.getLogger(__name__)

MAX_INCLUDES = 50
RENAMED = {"max_seq_len": "max_seq_length", "target_tasks": "tasks"}
SWITCHES = {"do_pretrain": False, "do_target_task_training": True, "do_full_eval": True}
FOR_TARGETS = {"target_train_val_interval": "val_interval", "target_train_max_vals": "max_vals"}
TRANSLATED = {
    *RENAMED,
    *SWITCHES,
    "pretrain_tasks",
    "write_preds",
    "write_strict_glue_format",
    *FOR_TARGETS,
}
# These may be set for one task, as rte { lr = ... } or rte_lr = ...
PER_TASK = ("lr", "batch_size", "val_interval", "max_vals", "max_epochs")


def read_conf(
    path: Path, packaged: Path, own_keys: Collection[str], overridden: Collection[str]
) -> dict[str, Any]:
    """Read a .conf file's settings, without validating them. It may also use `own_keys`."""
    conf = _parse(path, packaged)
    blocks = _take_task_blocks(conf)
    ignored = sorted(key for key in conf if key not in TRANSLATED and key not in own_keys)
    if ignored:
        log.info("%s: these keys are ignored: %s", path.name, ", ".join(ignored))
    conf = {key: value for key, value in conf.items() if key not in ignored}
    for key, value in conf.items():
        unset = re.search(r"\$\{.*?\}", str(value))
        if unset and RENAMED.get(key, key) not in overridden:
            raise UserError(
                f"{path}: {key} uses {unset[0]}, which is neither a key nor an environment "
                "variable."
            )
    values = _translate(conf, path)
    trains_targets = _switch(conf, "do_target_task_training", True, path)
    for theirs, ours in FOR_TARGETS.items():
        if theirs in conf and trains_targets:
            for name in values.get("transfer_from", []):  # those that come first keep the plain key
                blocks.setdefault(name, {}).setdefault(ours, values.get(ours))
            values[ours] = conf[theirs]
    # A flag overrides the whole file, its blocks too.
    blocks = {
        name: {key: block[key] for key in block if key not in overridden}
        for name, block in blocks.items()
    }
    return {"task_settings": {name: block for name, block in blocks.items() if block}} | values


def _take_task_blocks(conf: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Remove what is set for one GLUE task, and return it by task. Unused keys stay, dotted."""
    for name in [
        name
        for name, block in conf.items()
        if isinstance(block, dict) and len(task_names(name)) == 1
    ]:
        conf |= {f"{name}.{key}": value for key, value in conf.pop(name).items()}
    blocks: dict[str, dict[str, Any]] = {}
    for key in list(conf):
        parts = re.fullmatch(rf"(.+?)[._]({'|'.join(PER_TASK)})", key)
        tasks = task_names(parts[1]) if parts else []
        # MNLI's sets share one model, so a block for one of them is not MNLI's.
        if parts and len(tasks) == 1 and (tasks != ["mnli"] or parts[1].lower() == "mnli"):
            value = conf.pop(key)
            is_unbounded = parts[2] == "max_epochs" and str(value) == "-1"
            blocks.setdefault(tasks[0], {})[parts[2]] = None if is_unbounded else value
    return blocks


def _translate(conf: dict[str, Any], path: Path) -> dict[str, Any]:
    values = {
        RENAMED.get(key, key): value
        for key, value in conf.items()
        if key in RENAMED or key not in TRANSLATED
    }
    pretrain, train, full_eval = (
        _switch(conf, key, default, path) for key, default in SWITCHES.items()
    )
    if "tasks" in values:
        values["tasks"] = _tasks(values["tasks"])
    if str(values.get("max_epochs")) == "-1":
        values["max_epochs"] = None
    if values.get("optimizer") == "adam":  # AdamW is Adam once there is no decay
        values = {"weight_decay": 0} | values | {"optimizer": "adamw"}

    first = _tasks(conf.get("pretrain_tasks")) if pretrain else []
    if first and train and values.get("tasks") != []:
        values["transfer_from"] = first
    elif first:  # the pretraining tasks are the only ones trained, so only they can be scored
        values["tasks"] = values.get("tasks") or first
        untrained = [name for name in values["tasks"] if name not in first]
        if untrained:
            raise UserError(
                f"{path}: nothing trains {', '.join(untrained)}. Set do_target_task_training = 1, "
                "or list only pretrain_tasks in target_tasks."
            )
    elif not train:
        values["max_epochs"] = 0

    if "write_preds" in conf:
        splits = [name for name in _words(conf["write_preds"]) if name not in ("0", "false")]
        values["write_predictions"] = [
            "dev" if name in ("val", "1", "true") else name for name in splits
        ]
    if not full_eval:
        values["write_predictions"] = []
    if _switch(conf, "write_strict_glue_format", False, path) and "test" in _words(
        values.get("write_predictions")
    ):
        values["submission"] = True
    return values


def _words(value: object) -> list[str]:
    parts = split_commas(value)
    assert isinstance(parts, list)
    words = [str(part).lower() for part in parts]
    return [word for word in words if word not in ("", "none")]


def _tasks(value: object) -> list[str]:
    return [task for name in _words(value) for task in task_names(name) or [name]]


def _switch(conf: dict[str, Any], key: str, default: bool, path: Path) -> bool:
    value = str(conf.get(key, default)).lower()
    if value not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UserError(f"{path}: {key} is '{conf[key]}', but should be 0 or 1.")
    return value in ("1", "true", "yes", "on")


def _parse(path: Path, packaged: Path) -> dict[str, Any]:
    """Return the keys of a file and of those that it includes.

    pyhocon would fetch an included URL, and only warn of a missing file, so it gets our loaders.
    """
    seen: list[Path] = []

    def load(name: str | Path, resolve: bool = False, **_: Any) -> Any:
        file = Path(name)
        # Users' files often come without jiant's defaults.conf, and ours then stands in.
        if file.name == "defaults.conf" and not file.is_file():
            file = packaged / file.name
        if not file.is_file():
            raise UserError(f"{path}: the included file {file} does not exist.")
        seen.append(file)
        if len(seen) > MAX_INCLUDES:
            raise UserError(f"{path} has too many includes. Does {file.name} include itself?")
        text = _read(file)
        # jiant's files name variables that only jiant needs. An unset one stands for itself, and so
        # matters only in a key that we use.
        for variable in re.finditer(r"\$\{\s*(\w+)\s*\}", text):
            os.environ.setdefault(variable[1], variable[0])
        try:
            return ConfigFactory.parse_string(text, file.parent, resolve)
        except ParseBaseException as error:
            raise UserError(
                f"{file}, line {error.lineno}: cannot read '{error.line.strip():.60}' as HOCON."
            ) from None

    def refuse(name: str, **_: Any) -> NoReturn:
        raise UserError(f"{path}: only local files can be included, not {name}.")

    try:
        with (
            patch.dict(os.environ),
            patch.multiple(ConfigFactory, parse_file=load, parse_URL=refuse),
            patch.object(ConfigParser, "resolve_package_path", refuse),
        ):
            tree = load(path, resolve=True)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Does a file include itself?") from None
    except ConfigException as error:
        raise UserError(f"{path} cannot be read as HOCON: {error}") from None
    if not isinstance(tree, ConfigTree):
        raise UserError(f"{path} should hold 'key = value' lines.")
    return tree.as_plain_ordered_dict()


def _read(path: Path) -> str:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, too large for a config.")
    is_utf16 = path.read_bytes().startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
