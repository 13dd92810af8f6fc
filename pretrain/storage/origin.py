"""Finds the model that a run began from again, to compare the run with it or to blend the two."""

from pathlib import Path

from data_utils.support import hub
from data_utils.support.errors import UserError
from pretrain.storage import checkpoint, identity
from pretrain.storage.checkpoint import RunRecord


def starting_model(record: RunRecord, cache_dir: str | None) -> Path | None:
    """Its transformers folder, as it was then; None for a run from scratch."""
    if not (init := record["init"]):
        return None
    if checkpoint.is_ours(Path(init)):
        return checkpoint.find(record.get("init_checkpoint") or init).path / checkpoint.ENCODER
    if record.get("init_content") not in (None, identity.model_content(init)):
        raise UserError(
            f"{init}, from which the run began, is gone or has changed. Put it back as it was."
        )
    found, commit = hub.fetch_model(init, cache_dir), record.get("init_commit")
    return (
        found.folder
        if commit in (None, found.commit)
        else hub.fetch(f"{init.partition('@')[0]}@{commit}", cache_dir)
    )
