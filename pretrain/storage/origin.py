"""Find the model that a run started from, and check that it has not changed since."""

from pathlib import Path

from backbones.cutting import cut_model
from backbones.model_folder import ModelFolder
from data_utils.support.errors import UserError
from data_utils.support.files import digest, file_sha256
from pretrain.planning.spec import RunSpec
from pretrain.storage import checkpoint, upgrade


def starting_model(spec: RunSpec, cache_dir: str | None) -> Path | None:
    """Return the transformers folder of the run's initial weights, or None if they were random."""
    init = spec.model.init
    if not init:
        return None
    if spec.start.checkpoint or checkpoint.is_ours(Path(init)):
        folder = checkpoint.find(spec.start.checkpoint or init).encoder
    elif spec.start.weights_digest and not _is_unchanged(Path(init), spec.start.weights_digest):
        raise UserError(
            f"{init}, from which the run began, is gone or has changed. Put it back as it was."
        )
    else:
        model = ModelFolder.open(init, cache_dir)
        if spec.start.commit not in (None, model.commit):  # The hub has a newer version by now.
            model = ModelFolder.open(str(spec.pinned_init), cache_dir)
        folder = model.path
    return cut_model(folder, spec.model.keep_layers, cache_dir)


def content_digest(path: Path, stored: str | None) -> str:
    """Return a digest of a file or of a folder's files, to recognise them after a move.

    `stored` is the digest that the run recorded, if it has begun.
    """
    files = [file for file in sorted(path.glob("*")) or [path] if file.is_file()]
    if stored and upgrade.matches_sampled_digest(files, stored):
        return stored
    return digest(list(map(file_sha256, files)))


def _is_unchanged(path: Path, stored: str) -> bool:
    if upgrade.matches_model_digest(path, stored):
        return True
    return path.exists() and ModelFolder.open(path).digest == stored
