"""jiant-style .conf files (HOCON), translated into our settings.

pyhocon would fetch an included URL and only warn about a missing file, so includes are expanded here, before it parses.
"""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pyhocon import ConfigException, ConfigFactory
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
PER_TASK = (
    "lr",
    "batch_size",
    "val_interval",
    "max_vals",
    "max_epochs",
)  # as rte { lr = ... } or rte_lr = ...

# Strings and comments are matched too, so that what stands inside them is passed over.
STRING = r'(?P<string> """.*?""" | "(?:\\.|[^"\\\n])*" )'
LOCAL_FILE = r'\s* (?:required\s*\(\s*)? (?:file\s*\(\s*)? "(?P<file>[^"\n]*)" (?:[ \t]*\))*'
INCLUDE = rf"(?<![\w$]) include (?: {LOCAL_FILE} | (?![\w./-] | \s*[=:{{]) )"  # in any form, unless it is a key
TOKENS = re.compile(
    rf"{STRING} | (?P<comment> (?:\#|//)[^\n]* ) | {INCLUDE}",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
VARIABLES = re.compile(rf"{STRING} | \$\{{ \s* (?P<name>\w+) \s* \}}", re.VERBOSE | re.DOTALL)


def read_conf(
    path: Path, packaged: Path, own_keys: Collection[str], overridden: Collection[str]
) -> dict[str, Any]:
    """The settings in a .conf file, not yet validated. It may use `own_keys` beside jiant's."""
    text = _expand(path, packaged, seen=[])
    # jiant's files name environment variables that only jiant needs. Quoted, they matter only in a key that we use.
    known = {None, *_parse(text, path, resolve=False), *os.environ}
    text = VARIABLES.sub(
        lambda match: match[0] if match["name"] in known else f'"{match[0]}"', text
    )
    conf = _parse(text, path, resolve=True).as_plain_ordered_dict()
    blocks = _take_task_blocks(conf)
    if ignored := sorted(key for key in conf if key not in TRANSLATED and key not in own_keys):
        log.info("%s: these keys are ignored: %s", path.name, ", ".join(ignored))
    conf = {key: value for key, value in conf.items() if key not in ignored}
    for key, value in conf.items():
        if RENAMED.get(key, key) not in overridden and (
            unset := re.search(r"\$\{.*?\}", str(value))
        ):
            raise UserError(
                f"{path}: {key} uses {unset[0]}, which is neither a key nor an environment variable."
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
        name: {key: one[key] for key in one if key not in overridden}
        for name, one in blocks.items()
    }
    return {"task_settings": {name: block for name, block in blocks.items() if block}} | values


def _take_task_blocks(conf: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Remove what is set for one GLUE task, and return it by task. What we do not use stays, under a dotted key."""
    for name in [
        name
        for name, block in conf.items()
        if isinstance(block, dict) and len(task_names(name)) == 1
    ]:
        conf |= {f"{name}.{key}": value for key, value in conf.pop(name).items()}
    blocks: dict[str, dict[str, Any]] = {}
    for key in list(conf):
        parts = re.fullmatch(rf"(.+?)[._]({'|'.join(PER_TASK)})", key)
        # MNLI's sets share one model, so a block for one of them is not MNLI's.
        if (
            parts
            and len(tasks := task_names(parts[1])) == 1
            and (tasks != ["mnli"] or parts[1].lower() == "mnli")
        ):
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
        if untrained := [name for name in values["tasks"] if name not in first]:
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
    return [word for part in parts if (word := str(part).lower()) not in ("", "none")]


def _tasks(value: object) -> list[str]:
    return [task for name in _words(value) for task in task_names(name) or [name]]


def _switch(conf: dict[str, Any], key: str, default: bool, path: Path) -> bool:
    value = str(conf.get(key, default)).lower()
    if value not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UserError(f"{path}: {key} is '{conf[key]}', but should be 0 or 1.")
    return value in ("1", "true", "yes", "on")


def _expand(path: Path, packaged: Path, seen: list[Path]) -> str:
    """A file's text, with each include replaced by what it names."""
    seen.append(path)
    if len(seen) > MAX_INCLUDES:
        raise UserError(
            f"{seen[0]} has more than {MAX_INCLUDES} includes. Does {path.name} include itself?"
        )
    text = _read(path)

    def replace(match: re.Match[str]) -> str:
        if match["string"] or match["comment"]:
            return match["string"] or ""
        line = text.count("\n", 0, match.start()) + 1
        name = match["file"]
        if name is None or "://" in name:
            raise UserError(
                f'{path}, line {line}: only local files can be included. Write include "file.conf".'
            )
        # Users' files often come without jiant's defaults.conf; ours then stands in.
        for candidate in [
            path.parent / name,
            *([packaged / name] if name == "defaults.conf" else []),
        ]:
            if candidate.is_file():
                return f"\n{_expand(candidate, packaged, seen)}\n"
        raise UserError(
            f"{path}, line {line}: the included file {path.parent / name} does not exist."
        )

    expanded = TOKENS.sub(replace, text)
    _parse(
        TOKENS.sub(lambda match: match["string"] or "", text), path, resolve=False
    )  # alone, for true line numbers
    return expanded


def _read(path: Path) -> str:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(
            f"{path} is larger than {MAX_CONFIG_BYTES:,} bytes, so it is not read as a config."
        )
    utf16 = path.read_bytes().startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        return path.read_text(encoding="utf-16" if utf16 else "utf-8-sig")
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def _parse(text: str, path: Path, resolve: bool) -> Any:
    try:
        tree = ConfigFactory.parse_string(text, resolve=resolve)
    except ParseBaseException as error:
        raise UserError(
            f"{path}, line {error.lineno}: cannot read '{error.line.strip():.60}' as HOCON."
        ) from None
    except (ConfigException, RecursionError) as error:
        raise UserError(f"{path} cannot be read as HOCON: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold 'key = value' lines.")
    return tree
