"""Reads a run's settings from a YAML file: the user's own, a packaged recipe, or a run's."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_utils.support.options import find_config, read_config
from pretrain.planning.loading import Values, merged, validate_settings
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.run_folder import CONFIG, RESOLVED_CONFIG, RunFolder

log = logging.getLogger(__name__)

# The recipes are inside the package in a wheel, and beside it in a checkout.
PACKAGE = Path(__file__).parents[1]
PACKAGED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def load_settings(config: str | Path | None = None, **overrides: Any) -> Settings:
    """Return the defaults, updated by a YAML file and then by `overrides`.

    The schedule is expanded into `stages`, and a setting that is `auto` stays so.
    """
    return validate_settings(merged(read_file(config, overrides), overrides))


def read_file(config: str | Path | None, overrides: Mapping[str, Any] = {}) -> Values:
    """Return a config's raw values. With no config, a branch uses that of its parent."""
    config = config or _config_of_branch(overrides)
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
