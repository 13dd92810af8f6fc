"""Reads everything that a run's folder records about its scores."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from backbones.folders import MODULES, TASK_FILE
from data_utils.support.errors import UserError
from data_utils.support.files import read_versioned
from glue_eval.scoring.results import Results
from pretrain.planning.spec import StageSummary, summarise
from pretrain.serving.forms import FormComparison
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import exported_step
from pretrain.storage.metrics import read_metrics
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict.classifier_record import ClassifierRecord

FINAL = "the final model"
UNFINISHED = "unfinished"
STUDENT_RESULTS = "smaller.json"
STUDENT_RESULTS_VERSION = 2  # Version 1 also held each table as text, and opens unchanged.
TEACHER, CUT, STUDENT, INT8 = "teacher", "teacher, cut", "student", "student in int8"


def read_student_results(folder: RunFolder) -> dict[str, Any]:
    """Return the content of a run's smaller.json, or an empty dict if it has none."""
    file = folder.path / STUDENT_RESULTS
    return read_versioned(file, STUDENT_RESULTS_VERSION) if file.is_file() else {}


def tasks_in(stage: StageSummary) -> set[str]:
    return {*stage["always"], *"+".join(stage["tasks"]).split("+")}


class RunView:
    """A read-only view of a run, which may still be training. `name` labels it in a report."""

    def __init__(self, path: str | Path, name: str = "") -> None:
        self.folder = RunFolder(path)
        self.name = name
        self.spec = self.folder.spec()
        self.plan = summarise(self.spec.stages)
        self.parent = self.spec.parent
        # Whether step 0 measured the starting model as it was, with its own vocabulary.
        self.has_own_start = not self.spec.start.new_vocabulary
        encoders = [self.folder.model, *self.folder.checkpoints.glob(f"*/{checkpoint.ENCODER}")]
        self.is_embedder = any((folder / MODULES).exists() for folder in encoders)
        self.is_embedder &= not (self.folder.model / TASK_FILE).exists()
        stages = self.plan["stages"]
        ends = accumulate(stage["steps"] for stage in stages)
        self.stage_ends = {stage["name"]: end for stage, end in zip(stages, ends, strict=True)}

        lines = upgrade.log_lines(read_metrics(self.folder.metrics), is_branch=bool(self.parent))
        # A set that joins a run late is scored on the starting model only then.
        self.lines = sorted(lines, key=lambda line: line["step"])
        self.tokens: int = max((line["tokens"] for line in self.lines), default=0)
        self.exported_step = exported_step(self.folder.model)
        self.checkpoints = checkpoint.list_valid_checkpoints(self.folder.checkpoints)
        self.state = UNFINISHED if self.tokens < self.plan["tokens"] else "finished"
        self.kept_step = None  # If the run ended early, the step of its best validation.
        if self.checkpoints and self.checkpoints[-1].progress.ended_early:
            self.state, self.kept_step = "ended early", self.exported_step

        # The fine-tuning results, by the step of the weights that were scored.
        earlier = sorted(self.folder.glue.glob("step-" + 8 * "[0-9]"))
        folders = {int(folder.name.removeprefix("step-")): folder for folder in earlier}
        folders[self.exported_step or 0] = self.folder.glue
        results = {step: Results.read(folder) for step, folder in folders.items()}
        self.results_at = {step: found for step, found in results.items() if found.entries}

    @classmethod
    def around(cls, saved: Checkpoint) -> "RunView | None":
        """Return the run whose folder holds a checkpoint, or None if it is gone or unreadable."""
        try:
            run = cls(saved.path.resolve().parent.parent)
        except UserError:  # A checkpoint can be exported even if the rest of its run is damaged.
            return None
        return run if run.spec.id == saved.spec.id else None

    @property
    def judged_step(self) -> int:
        """The step of the final model or, during training, of the latest validation.

        For a classifier it is that of the latest finished version, even if it was not promoted.
        """
        versions = ClassifierRecord.read_all(self.folder.path)
        if finished := [version.step for version in versions if version.step]:
            return finished[-1]
        if self.state != UNFINISHED and self.exported_step:
            return self.exported_step
        return max((line["step"] for line in self.lines if line["split"] == "valid"), default=0)

    @property
    def results(self) -> dict[str, Results]:
        """The fine-tuning results, by the name of the stage that the scored weights are from."""
        return {
            self.stages_until(step)[-1]["name"]
            if step not in (0, self.exported_step)
            else FINAL: found
            for step, found in self.results_at.items()
        }

    def student_comparisons(self, step: int | None) -> list[FormComparison]:
        """Return each task's comparison of a student with its teacher, if they are of `step`."""
        stored = read_student_results(self.folder)
        comparisons = stored["comparisons"] if stored and stored["step"] == step else []
        return list(map(FormComparison.model_validate, comparisons))

    def stages_until(self, step: int) -> list[StageSummary]:
        """Return the stages that had started by `step`."""
        return [
            stage
            for stage in self.plan["stages"]
            if self.stage_ends[stage["name"]] - stage["steps"] < step
        ]
