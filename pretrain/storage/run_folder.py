"""A run's folder: its spec, config and log, and the checkpoint that a command continues from."""

import json
import logging
import os
import secrets
from pathlib import Path

from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.files import errors_naming, read_versioned, write_json, write_text
from pretrain.planning.continuation import Past
from pretrain.planning.spec import FORMAT_VERSION, RunSpec
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.checkpoint import Checkpoint, Progress
from pretrain.storage.exporting import Choice, check_destination, read_choice, read_origin
from pretrain.storage.metrics import read_metrics

log = logging.getLogger(__name__)

SPEC = "run.json"
CONFIG = "config.yaml"
# The config is written under this name if the user has edited config.yaml.
RESOLVED_CONFIG = "config-resolved.yaml"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.glue = self.path / "glue"
        self.report = self.path / "report.html"
        self.verdict = self.path / "verdict.json"

    @property
    def config(self) -> Path:
        """The file of the settings that the run last used."""
        beside = self.path / RESOLVED_CONFIG
        return beside if beside.exists() and ownership.was_written(beside) else self.path / CONFIG

    @property
    def has_started(self) -> bool:
        return (self.path / SPEC).exists()

    def spec(self) -> RunSpec:
        if not self.has_started:
            raise UserError(f"{self.path} is not a run folder: it has no {SPEC}.")
        return checkpoint.read_spec(read_versioned(self.path / SPEC, FORMAT_VERSION), self.path)

    def results_folder(self, step: int) -> Path:
        """Return the folder for the fine-tuning results of an earlier stage's model."""
        return self.glue / f"step-{step:08d}"

    def current_choice(self) -> Choice | None:
        """Return the choice behind the run's export, unless the run has trained on since."""
        choice = read_choice(self.model)
        is_current = choice and choice.last_step == checkpoint.final(self.path).progress.step
        return choice if is_current else None

    def find_past(self, load: str | None) -> Past | None:
        """Return the run to continue from: this folder's own, the one to `load`, or None.

        Raises a `UserError` if training here would overwrite something else.
        """
        own = self._spec_if_begun()
        latest = checkpoint.newest(self.checkpoints)
        exported = (read_origin(self.model) or {}).get("step", 0)
        if exported and not latest:
            raise UserError(
                f"{self.path} holds a model but no checkpoint. "
                f"To train on, give --init {self.model} and a new --save."
            )
        if latest:
            # The checkpoint's spec is used, so an appended stage can change until it has saved.
            self._refuse_to_rewind(load, latest)
            if exported > latest.spec.steps:
                raise UserError(
                    f"{self.model} was trained for longer than the newest valid checkpoint's run. "
                    f"To train on, give --init {self.model} and a new --save."
                )
            return _past_at(latest, is_parent=False)
        has_trained = own and any(line["step"] for line in read_metrics(self.metrics))
        if not load:
            return Past(own) if own and has_trained else None
        parent = checkpoint.find(load)
        if own and has_trained and parent.spec.id not in (own.id, own.parent and own.parent.id):
            raise UserError(
                f"{self.path} holds another run than {parent.path}. Give a new save folder."
            )
        return _past_at(parent, is_parent=True)

    def begin(self, spec: RunSpec, config: str, resumed: Checkpoint | None) -> None:
        """Write the spec and the config, and truncate the log to the step being resumed."""
        write_json(self.path / SPEC, spec.model_dump(mode="json"))
        ownership.write_text(self.path / CONFIG, config, if_edited=RESOLVED_CONFIG)
        if ownership.is_ours(self.path / CONFIG):
            ownership.remove(self.path / RESOLVED_CONFIG)
        kept = b""
        if resumed:
            source = resumed.path.parent.parent / self.metrics.name
            if source.exists():
                kept = source.read_bytes()[: resumed.progress.metrics_bytes]
        elif any(line["step"] for line in read_metrics(self.metrics)):
            aside = self.metrics.rename(self.path / f"metrics-dropped-{secrets.token_hex(4)}.jsonl")
            log.warning(
                f"The run has no checkpoint, so it starts again. Its log is kept as {aside}"
            )
        write_text(self.metrics, kept[: kept.rfind(b"\n") + 1].decode())

    def log_length(self, up_to: Progress | None = None) -> int:
        """Flush the log and return its length, or the length of its lines `up_to` a step."""
        with errors_naming(self.metrics), self.metrics.open("ab") as stream:
            os.fsync(stream.fileno())
            if not up_to:
                return stream.tell()
        length = 0
        for text in self.metrics.read_bytes().split(b"\n")[:-1]:
            line = json.loads(text)
            is_due_again = line["step"] == up_to.step and "set" in line and up_to.needs_validation
            if line["step"] <= up_to.step and not is_due_again:
                length += len(text) + 1
        return length

    def _spec_if_begun(self) -> RunSpec | None:
        if not self.has_started:
            outputs = (self.metrics, self.checkpoints, self.model, self.report, self.verdict)
            for path in (self.config, *outputs):
                if os.path.lexists(path):
                    raise UserError(
                        f"{self.path} is not a run folder, but holds a {path.name}. "
                        "Give a new save folder."
                    )
            return None
        spec = self.spec()
        upgrade.adopt_run(self.path)
        ownership.require_ours(self.report, self.verdict, self.path / RESOLVED_CONFIG)
        check_destination(self.model, spec.id)
        return spec

    def _refuse_to_rewind(self, load: str | None, latest: Checkpoint) -> None:
        """Reject a `load` that names an earlier checkpoint of this same run."""
        if not load or not Path(load).exists():
            return
        is_own = Path(load).resolve().parent == self.checkpoints.resolve()
        if is_own and Path(load).name < latest.path.name:
            raise UserError(
                f"{self.path} has gone past {Path(load).name}. "
                "To go back to it, give a new save folder."
            )


def _past_at(saved: Checkpoint, *, is_parent: bool) -> Past:
    if not saved.has_optimizer:
        raise UserError(
            f"{saved.path} holds only weights, since its run has been extended past it. "
            "To train on from them, give it as --init, with a new --save."
        )
    progress = saved.progress
    if progress.step < saved.spec.steps:
        upgrade.announce(saved.manifest["run"])
    return Past(
        saved.spec, saved.path, progress.step, progress.tokens, is_parent, progress.ended_early
    )
