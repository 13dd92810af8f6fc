"""Where a command takes up: at the start, at a checkpoint of its own run, or at another run's, as a branch."""

import json
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from data_utils.support.errors import UserError
from pretrain.batching.corpora import split_shares
from pretrain.planning import config
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.planning.sharing import Piece, first_steps
from pretrain.storage import checkpoint, identity
from pretrain.storage.checkpoint import Checkpoint, RunRecord, StartRecord
from pretrain.storage.exporting import read_origin
from pretrain.storage.history import StoredPlan, read_metrics
from pretrain.storage.run_folder import FORMAT_VERSION, RunFolder


@dataclass
class Resumption:
    """What there is of a run already. Rank 0 finds it out and tells the others."""

    record: RunRecord | None = None
    checkpoint: str | None = None
    step: int = 0
    tokens: int = 0
    branches: bool = False  # the record and the checkpoint are those of a parent

    @classmethod
    def find(cls, folder: RunFolder, settings: Settings) -> "Resumption":
        """Look for something to resume, and refuse settings that do not fit it. Writes nothing."""
        own, latest = folder.record_if_begun(), checkpoint.newest(folder.checkpoints)
        exported = (read_origin(folder.model) or {}).get("step", 0)
        if exported and not latest:
            raise UserError(
                f"{folder.path} holds a model but no checkpoint. To train on, give --init {folder.model} and a new "
                "--save."
            )
        # The checkpoint decides, so a stage that was appended but has left nothing behind can still be changed.
        record = (
            latest.run
            if latest
            else own
            if any(line["step"] for line in read_metrics(folder.metrics))
            else None
        )
        branches = bool(settings.load and not latest)
        if settings.load and latest:
            _refuse_to_rewind(
                folder, Path(settings.load), latest
            )  # otherwise the command goes on where it got to
        elif settings.load:
            latest = checkpoint.find(settings.load)
            if record and latest.run["id"] not in (
                record["id"],
                record.get("parent", {}).get("id"),
            ):
                raise UserError(
                    f"{folder.path} holds another run than {latest.path}. Give a new save folder."
                )
        past = cls(record)
        if latest:
            past = cls(
                latest.run, str(latest.path), latest.progress.step, latest.progress.tokens, branches
            )
        if past.record and config.is_sized(settings):
            plan = past.plan(past.adopted_by(settings))
            if exported > plan.steps:
                raise UserError(
                    f"{folder.model} was trained for longer than these stages. Give {folder.config} as --config."
                )
        return past

    def adopted_by(self, settings: Settings) -> Settings:
        """These settings, with what the run has decided for itself: its split, and a warm-up for appended stages."""
        if not self.record:
            return settings.replace(split=split_shares(settings))
        appended = self._appended_at(settings)
        stages = [
            stage.model_copy(update={"rewarm": True}) if index in appended else stage
            for index, stage in enumerate(settings.stages or [])
        ]
        edition = self.record["settings"].get("task_edition", 1)
        # The first edition knew only the dense path, and another would draw other dropout masks.
        attention = "dense" if edition == 1 and settings.attention == "auto" else settings.attention
        split = settings.split or self.record["split"]
        return settings.replace(
            stages=stages, split=split, task_edition=edition, attention=attention
        )

    def plan(self, settings: Settings) -> Plan:
        """The plan that goes on from here. Refuses settings that cannot."""
        plan = Plan(settings)
        if not self.record:
            return plan
        self._changes(self.record["settings"], identity.of_settings(settings, plan), settings)
        if not self.branches:
            return Plan(settings, self.record["done"]) if self.record.get("done") else plan
        # If the parent's steps are those that these settings give, they go on in just the same order.
        pieces = _pieces(self.record)
        done = first_steps(pieces, self.step)
        if self.record.get("done") and self.tokens <= plan.tokens:
            plan = Plan(settings, self.record["done"])
        same = json.dumps([stage.piece() for stage in plan.stages[: len(done)]]) == json.dumps(
            pieces[: len(done)]
        )
        return plan if same else Plan(settings, done)

    def next_record(
        self, settings: Settings, plan: Plan, data: identity.Identity, start: StartRecord
    ) -> RunRecord:
        """The record of the run from here on. Refuses data that does not fit the past."""
        past, values = self.record, identity.of_settings(settings, plan)
        record: RunRecord = {
            "format_version": FORMAT_VERSION,
            "id": past["id"] if past and not self.branches else secrets.token_hex(8),
            "init": settings.init,
            **start,
            "recipes": past.get("recipes", 1) if past else config.RECIPES,
            "plan": cast(StoredPlan, plan.to_json()),
            "pieces": [stage.piece() for stage in plan.stages],
            "done": list(plan.done),
            "split": settings.split,
            "appended_at": self._appended_at(settings),
            "settings": values,
            "data": data,
        }
        if not past:
            return record
        changes = self._changes(past["settings"] | past["data"], values | data, settings)
        if self.branches:
            name = Path(str(self.checkpoint)).parents[1].name
            record["parent"] = {
                "id": past["id"],
                "name": name,
                "step": self.step,
                "tokens": self.tokens,
                "changes": changes,
            }
        elif "parent" in past:
            record["parent"] = past["parent"]
        return record

    def _changes(
        self, before: identity.Identity, now: identity.Identity, settings: Settings
    ) -> list[str]:
        assert self.record
        begun = len({piece["name"] for piece in first_steps(_pieces(self.record), self.step)})
        changes = identity.changes(before, now, begun)
        if fixed := [change for change in changes if not change.in_a_branch]:
            where = (
                f"{self.checkpoint} cannot go on with this"
                if self.branches
                else f"{settings.save} holds a different run"
            )
            raise UserError(
                f"{where}: {identity.listed(fixed)}.\n"
                "Undo that, or begin a new run in another save folder; --init can name this one for its weights."
            )
        if changes and not self.branches:
            raise Changed(
                f"{settings.save} holds a different run: {identity.listed(changes)}.",
                self.checkpoint,
            )
        return [change.text for change in changes]

    def _appended_at(self, settings: Settings) -> list[int]:
        if not self.record:
            return []
        known = sum(key.startswith("name in stage ") for key in self.record["settings"])
        return self.record["appended_at"] + ([known] if len(settings.stages or []) > known else [])


class Changed(UserError):
    """Settings that a branch could take, given for the run itself. The command line adds that branch's command."""

    def __init__(self, message: str, checkpoint: str | None) -> None:
        mend = f"branch from it, with load set to {checkpoint} and" if checkpoint else "give"
        super().__init__(
            f"{message}\nUndo that to resume, append stages to train on, or {mend} a new save folder."
        )
        self.cause, self.checkpoint = message, checkpoint


def _pieces(record: RunRecord) -> list[Piece]:
    if "pieces" in record:
        return record["pieces"]
    return [  # the first records hold the same facts apart
        {
            "name": stage["name"],
            "steps": {
                key: n // (stage["batch_size"] * stage["seq_length"])
                for key, n in stage["tasks"].items()
            },
            "batch_size": stage["batch_size"],
            "rows": record["data"][f"the rows from each corpus in stage {number}"],
        }
        for number, stage in enumerate(record["plan"]["stages"], 1)
    ]


def _refuse_to_rewind(folder: RunFolder, load: Path, latest: Checkpoint) -> None:
    if (
        load.resolve().parent == folder.checkpoints.resolve()
        and load.exists()
        and load.name < latest.path.name
    ):
        raise UserError(
            f"{folder.path} has gone past {load.name}. To go back to it, give a new save folder."
        )
