"""A run's folder: its record, its config and its log."""

import json
import logging
import os
import secrets
from pathlib import Path
from typing import cast

from data_utils.support.errors import UserError
from data_utils.support.files import naming, read_versioned, write_json, write_text
from pretrain.planning.config import to_yaml
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.storage.checkpoint import Checkpoint, Progress, RunRecord
from pretrain.storage.history import read_metrics

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoints, self.model, self.glue = (
            self.path / "checkpoints",
            self.path / "model",
            self.path / "glue",
        )
        self.report, self._record = self.path / "report.html", self.path / "run.json"

    def record(self) -> RunRecord:
        if not self._record.exists():
            raise UserError(f"{self.path} is no run's folder: it has no run.json.")
        return cast(RunRecord, read_versioned(self._record, FORMAT_VERSION))

    def record_if_begun(self) -> RunRecord | None:
        """Refuses a folder in which a run would overwrite something else."""
        if self._record.exists():
            return self.record()
        for path in (self.config, self.metrics, self.checkpoints, self.model, self.report):
            if path.exists():
                raise UserError(
                    f"{self.path} is no run's folder, but holds a {path.name}. Give a new save folder."
                )
        return None

    def begin(
        self, record: RunRecord, settings: Settings, plan: Plan, resumed: Checkpoint | None
    ) -> None:
        """Write the record and the config, and take the log back to the step that we start from."""
        write_json(self._record, record)
        write_text(self.config, to_yaml(settings, list(plan.tasks)))
        kept = b""
        if not resumed and any(line["step"] for line in read_metrics(self.metrics)):
            aside = self.metrics.rename(self.path / f"metrics-dropped-{secrets.token_hex(4)}.jsonl")
            log.warning(
                "The run has no checkpoint, so it starts again. Its log so far is kept as %s", aside
            )
        if resumed and (source := resumed.path.parent.parent / self.metrics.name).exists():
            kept = source.read_bytes()[: resumed.progress.metrics_bytes]
        write_text(self.metrics, kept[: kept.rfind(b"\n") + 1].decode())

    def log_length(self, up_to: Progress | None = None) -> int:
        """The length of the log, which is then safely on the disk; or of the lines that a resume at `up_to` keeps."""
        with naming(self.metrics), self.metrics.open("ab") as stream:
            os.fsync(stream.fileno())
            if not up_to:
                return stream.tell()
        lines = self.metrics.read_bytes().split(b"\n")[:-1]
        end = (up_to.step, not up_to.unscored)
        return sum(
            len(text) + 1
            for text in lines
            if ((line := json.loads(text))["step"], "set" in line) <= end
        )
