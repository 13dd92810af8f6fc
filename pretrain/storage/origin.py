"""Knows a run's starting model again, to compare the run with it or to blend the two."""

import hashlib
from pathlib import Path

from backbones.cutting import cut_model
from backbones.folders import model_folder
from data_utils.support import hub
from data_utils.support.errors import UserError
from pretrain.planning.spec import RunSpec
from pretrain.storage import checkpoint

WEIGHT_FILES = ("*config.json", "*.safetensors", "*.bin")
SAMPLE_BYTES = 1 << 20


def starting_model(spec: RunSpec, cache_dir: str | None) -> Path | None:
    """Its transformers folder, as it was then. A run from scratch has none."""
    folder = _uncut_start(spec, cache_dir)
    if folder and spec.model.keep_layers:
        return cut_model(model_folder(folder), spec.model.keep_layers, cache_dir)
    return folder


def _uncut_start(spec: RunSpec, cache_dir: str | None) -> Path | None:
    init = spec.model.init
    if not init:
        return None
    if checkpoint.is_ours(Path(init)):
        return checkpoint.find(spec.start.checkpoint or init).encoder
    if spec.start.weights_digest not in (None, weights_digest(init)):
        raise UserError(
            f"{init}, from which the run began, is gone or has changed. Put it back as it was."
        )
    found = hub.fetch_model(init, cache_dir)
    if spec.start.commit in (None, found.commit):
        return found.folder
    return hub.fetch(f"{init.partition('@')[0]}@{spec.start.commit}", cache_dir)


def content_digest(path: Path) -> str:
    """Of a file, or of the files in a folder, by which it is known after a move."""
    return _sampled_digest(sorted(path.iterdir()) if path.is_dir() else [path])


def weights_digest(name: str) -> str | None:
    """Of a local model's config and weights, so that an edit to its card does not change it."""
    files = [file for pattern in WEIGHT_FILES for file in Path(name).glob(pattern)]
    return _sampled_digest(sorted(files)) if files else None


def _sampled_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            for share in (0, 0.5, 0.9):
                stream.seek(int(share * file.stat().st_size))
                digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()[:12]
