"""A run's folder, and the decision of where in it, if anywhere, a command resumes."""

import json
import logging
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.support.files import naming, read_versioned, write_json, write_text
from pretrain.batching.corpora import split_shares
from pretrain.planning.config import to_yaml
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint, identity
from pretrain.storage.checkpoint import Checkpoint, Progress, RunRecord
from pretrain.storage.exporting import read_origin
from pretrain.storage.history import StoredPlan, read_metrics

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass
class Resumption:
    """What there is of a run already. Rank 0 finds it out and tells the others."""

    record: RunRecord | None = None
    checkpoint: str | None = None

    def adopted_by(self, settings: Settings) -> Settings:
        """These settings, with what the run has decided for itself: its split, and a warm-up for appended stages."""
        if not self.record:
            return settings.replace(split=split_shares(settings))
        appended = self.appended_at(settings)
        stages = [
            stage.model_copy(update={"rewarm": True}) if index in appended else stage
            for index, stage in enumerate(settings.stages or [])
        ]
        edition = self.record["settings"].get("task_edition", 1)
        # The first edition knew only the dense path, and another would draw other dropout masks.
        attention = "dense" if edition == 1 and settings.attention == "auto" else settings.attention
        split = settings.split or self.record["split"]
        return settings.replace(stages=stages, split=split, task_edition=edition, attention=attention)

    def appended_at(self, settings: Settings) -> list[int]:
        if not self.record:
            return []
        known = len(self.record["plan"]["stages"])
        return self.record["appended_at"] + ([known] if len(settings.stages or []) > known else [])


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoints, self.model, self.glue = self.path / "checkpoints", self.path / "model", self.path / "glue"
        self.report, self._record = self.path / "report.html", self.path / "run.json"

    def record(self) -> RunRecord:
        if not self._record.exists():
            raise UserError(f"{self.path} is no run's folder: it has no run.json.")
        return cast(RunRecord, read_versioned(self._record, FORMAT_VERSION))

    def find_past(self, settings: Settings) -> Resumption:
        """Look for something to resume, and refuse settings that do not fit it. Writes nothing."""
        if not self._record.exists():
            for path in (self.config, self.metrics, self.checkpoints, self.model, self.report):
                if path.exists():
                    raise UserError(f"{self.path} is no run's folder, but holds a {path.name}. Give a new save folder.")
        own, latest = self.record() if self._record.exists() else None, checkpoint.newest(self.checkpoints)
        exported = (read_origin(self.model) or {}).get("step", 0)
        if exported and not latest:
            raise UserError(
                f"{self.path} holds a model but no checkpoint. To train on, give --init {self.model} and a new --save."
            )
        # The checkpoint decides, so a stage that was appended but has left nothing behind can still be changed.
        record = latest.run if latest else own if any(line["step"] for line in read_metrics(self.metrics)) else None
        if settings.load and latest:
            self._refuse_to_rewind(Path(settings.load), latest)  # otherwise the same command goes on where it got to
        elif settings.load:
            latest = checkpoint.find(settings.load)
            if record and record["id"] != latest.run["id"]:
                raise UserError(f"{self.path} holds another run than {latest.path}. Give a new save folder.")
            record = latest.run
        past = Resumption(record, str(latest.path) if latest else None)
        if record:
            plan = Plan(adopted := past.adopted_by(settings))
            identity.check(record["settings"], identity.of_settings(adopted, plan), self.path)
            if exported > plan.steps:
                raise UserError(
                    f"{self.model} was trained for longer than these stages. Give {self.config} as --config."
                )
        return past

    def _refuse_to_rewind(self, load: Path, latest: Checkpoint) -> None:
        if load.resolve().parent == self.checkpoints.resolve() and load.exists() and load.name < latest.path.name:
            raise UserError(f"{self.path} has gone past {load.name}. To go back to it, give a new save folder.")

    def describe(self, settings: Settings, plan: Plan, past: Resumption, data: identity.Identity) -> RunRecord:
        """The record of this run. Refuses data that does not fit the past."""
        if past.record:
            identity.check(past.record["data"], data, self.path)
        return {
            "format_version": FORMAT_VERSION,
            "id": past.record["id"] if past.record else secrets.token_hex(8),
            "init": settings.init,
            "init_commit": past.record.get("init_commit") if past.checkpoint and past.record else _commit(settings),
            "plan": cast(StoredPlan, plan.to_json()),
            "split": settings.split,
            "appended_at": past.appended_at(settings),
            "settings": identity.of_settings(settings, plan),
            "data": data,
        }

    def begin(self, record: RunRecord, settings: Settings, plan: Plan, resumed: Checkpoint | None) -> None:
        """Write the record and the config, and take the log back to the step that we start from."""
        write_json(self._record, record)
        write_text(self.config, to_yaml(settings, list(plan.tasks)))
        kept = b""
        if not resumed and any(line["step"] for line in read_metrics(self.metrics)):
            aside = self.metrics.rename(self.path / f"metrics-dropped-{secrets.token_hex(4)}.jsonl")
            log.warning("The run has no checkpoint, so it starts again. Its log so far is kept as %s", aside)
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
        return sum(len(text) + 1 for text in lines if ((line := json.loads(text))["step"], "set" in line) <= end)


def _commit(settings: Settings) -> str | None:
    return hub.fetch_model(settings.init, settings.cache_dir).commit if settings.init else None
