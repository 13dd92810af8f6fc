"""Reads a run's settings from a YAML file: the user's own, a packaged recipe, or a run's."""

import json
import logging
import os
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

from data_utils.support import files
from data_utils.support.errors import UserError
from data_utils.support.options import find_config, read_config
from pretrain.planning.loading import Values, merged, validate_settings
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.run_folder import CONFIG, RESOLVED_CONFIG, RunFolder

log = logging.getLogger(__name__)

# The recipes are inside the package in a wheel, and beside it in a checkout.
PACKAGE = Path(__file__).parents[1]
PACKAGED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
MAX_MISSING_PATHS = 10  # A longer list of strings, none of which is a path, holds texts.


def load_settings(config: str | Path | None = None, **overrides: Any) -> Settings:
    """Return the defaults, updated by a YAML file and then by `overrides`.

    The schedule is expanded into `stages`, and a setting that is `auto` stays so. `labels` and
    `train_data` may be rows in memory, which are written to the cache.
    """
    for name in overrides.keys() & {"labels", "train_data"}:
        if _holds_rows(overrides[name]):
            file = cached_rows(overrides[name], name, overrides.get("cache_dir"))
            overrides[name] = str(file)
    return validate_settings(merged(read_file(config, overrides), overrides), trains=True)


def _holds_rows(value: Any) -> bool:
    """Tell a table or a list of rows from paths. Many strings that name no file are texts."""
    if not isinstance(value, Sized) or isinstance(value, str | Mapping):
        return False
    if isinstance(value, list | tuple) and all(isinstance(item, str | Path) for item in value):
        return len(value) > MAX_MISSING_PATHS and not any(map(os.path.exists, value))
    return True


def cached_rows(rows: Any, name: str, cache_dir: str | None) -> Path:
    """Write rows to the cache as NAME.jsonl. A row is a mapping, a text, or (text, label)."""
    if hasattr(rows, "iloc"):  # Only pandas knows all its kinds of missing value.
        rows = json.loads(rows.to_json(orient="records", date_format="iso"))
    lines = []
    for row in rows:
        if isinstance(row, list | tuple) and len(row) == 2:
            row = {"text": row[0], "label": row[1]}
        if not isinstance(row, Mapping | str | None):
            raise UserError(
                f"{name}: {row!r:.60} is not a mapping, a text or a (text, label) pair."
            )
        record = dict(row) if isinstance(row, Mapping) else {"text": row}
        lines.append(json.dumps(record, default=_plain) + "\n")
    file = files.cache_root(cache_dir) / "rows" / files.digest([name, lines]) / f"{name}.jsonl"
    text = "".join(lines)
    files.build_once(file.parent, lambda draft: (draft / file.name).write_text(text, "ascii"))
    return file


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read_file(config: str | Path | None, overrides: Mapping[str, Any] = {}) -> Values:
    """Return a config's raw values. Without one, `labels` and a branch each imply theirs."""
    config = config or (
        "classify.yaml" if overrides.get("labels") else _config_of_branch(overrides)
    )
    if config is None:
        return {}
    path = find_config(config, PACKAGED)
    log.info("Reading settings from %s", path)
    values = upgrade.settings(read_config(path))
    if path.name in (CONFIG, RESOLVED_CONFIG) and RunFolder(path.parent).has_started:
        # A run's own config means that run, wherever it has been moved or copied to.
        values["save"] = str(path.parent)
    return values


def _config_of_branch(overrides: Mapping[str, Any]) -> Path | None:
    """Return the parent's config if `overrides` describe a branch that names no corpus."""
    if not overrides.get("load") or overrides.get("train_data") or overrides.get("stages"):
        return None
    parent = Path(overrides["load"]).expanduser().absolute()
    if parent.parent.name == "checkpoints" or (parent / checkpoint.MANIFEST).exists():
        parent = parent.parents[1]
    configs = [RunFolder(run).config for run in (parent, overrides.get("save")) if run]
    return next(filter(Path.is_file, configs), None)
