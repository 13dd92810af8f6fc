"""Reads everything that a run's folder records about its scores."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from backbones.folders import MODULES
from data_utils.support.errors import UserError
from data_utils.support.files import read_versioned
from glue_eval.scoring.results import Results
from glue_eval.serving.forms import FormComparison
from pretrain.planning.spec import StageSummary, summarise
from pretrain.reporting.measures import stage_table
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import Choice, exported_step, read_choice
from pretrain.storage.metrics import read_metrics
from pretrain.storage.run_folder import RunFolder

FINAL = "the final model"
UNFINISHED = "unfinished"
STUDENT_RESULTS = "smaller.json"
STUDENT_RESULTS_VERSION = 2  # Version 1 also held each table as text, and opens unchanged.
TEACHER, CUT, STUDENT, INT8 = "teacher", "teacher, cut", "student", "student in int8"


def read_student_results(folder: RunFolder) -> dict[str, Any]:
    """Return the content of a run's smaller.json, or an empty dict if it has none."""
    file = folder.path / STUDENT_RESULTS
    return read_versioned(file, STUDENT_RESULTS_VERSION) if file.is_file() else {}


class RunView:
    """A read-only view of a run, which may still be training. `name` labels it in a report."""

    def __init__(self, path: str | Path, name: str = "") -> None:
        self.folder = RunFolder(path)
        self.name = name
        self.spec = self.folder.spec()
        self.plan = summarise(self.spec.stages)
        self.parent = self.spec.parent
        stages = self.plan["stages"]
        ends = accumulate(stage["steps"] for stage in stages)
        self.stage_ends = {stage["name"]: end for stage, end in zip(stages, ends, strict=True)}

        lines = upgrade.log_lines(read_metrics(self.folder.metrics), is_branch=bool(self.parent))
        # A set that joins a run late is scored on the starting model only then.
        self.lines = sorted(lines, key=lambda line: line["step"])
        self.tokens: int = max((line["tokens"] for line in self.lines), default=0)
        self.exported_step = exported_step(self.folder.model)
        self.checkpoints = checkpoint.whole(self.folder.checkpoints)
        self._ended_early = bool(self.checkpoints) and self.checkpoints[-1].progress.ended_early
        self.kept_step = self.exported_step if self._ended_early else None
        self.results = self._results_by_stage()

    @classmethod
    def around(cls, saved: Checkpoint) -> "RunView | None":
        """Return the run whose folder holds a checkpoint, or None if it is gone or unreadable."""
        try:
            run = cls(saved.path.resolve().parent.parent)
        except UserError:  # A checkpoint can be exported even if the rest of its run is damaged.
            return None
        return run if run.spec.id == saved.spec.id else None

    @property
    def state(self) -> str:
        if self._ended_early:
            return "ended early"
        return UNFINISHED if self.tokens < self.plan["tokens"] else "finished"

    @property
    def judged_step(self) -> int:
        """The step of the final model or, during training, of the latest validation."""
        if self.state != UNFINISHED and self.exported_step:
            return self.exported_step
        return max((line["step"] for line in self.lines if line["split"] == "valid"), default=0)

    @property
    def has_own_start(self) -> bool:
        """Whether step 0 measured the starting model as it was, with its own vocabulary."""
        return not self.spec.start.new_vocabulary

    @property
    def pretrained(self) -> bool:
        """Whether step 0 measured a pretrained model, from which there was something to forget."""
        return bool(self.spec.model.init) and self.has_own_start

    @property
    def is_embedder(self) -> bool:
        """Whether the model is exported in the format of sentence-transformers."""
        folders = [self.folder.model, *self.folder.checkpoints.glob(f"*/{checkpoint.ENCODER}")]
        return any((folder / MODULES).exists() for folder in folders)

    def stage_table(self) -> str:
        return stage_table(self.lines, self.plan, self.pretrained, self.kept_step)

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

    def results_at(self, step: int) -> Results:
        """Return the fine-tuning results of the weights of `step`."""
        is_final = step == self.exported_step
        return Results.read(self.folder.glue if is_final else self.folder.results_folder(step))

    def results_within(self, after: int, until: int) -> Results:
        """Return the results of the last weights that were scored between two steps.

        They are not a stage's last if `patience` or a dev set chose earlier ones.
        """
        kept = [
            int(folder.name.removeprefix("step-"))
            for folder in self.folder.glue.glob("step-" + 8 * "[0-9]")
        ]
        steps = [step for step in (*kept, self.exported_step or 0) if after < step <= until]
        return self.results_at(max(steps)) if steps else Results()

    def choice_at(self, step: int) -> Choice | None:
        """Return the checkpoint and blend that the results of `step` are of, if chosen."""
        is_final = step == self.exported_step
        return read_choice(self.folder.model if is_final else self.folder.results_folder(step))

    def _results_by_stage(self) -> dict[str, Results]:
        """Return the results by the stage at whose end they were scored."""
        folders = {name: self.folder.results_folder(end) for name, end in self.stage_ends.items()}
        found = {name: Results.read(folder) for name, folder in folders.items()}
        found[FINAL] = Results.read(self.folder.glue)
        return {name: results for name, results in found.items() if results.entries}
