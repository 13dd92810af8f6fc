"""A run as it is shown to people: all that its folder says, read once."""

import shlex
from itertools import accumulate
from pathlib import Path

from backbones.folders import MODULES
from data_utils.support.errors import UserError
from pretrain.planning.spec import StageSummary, summarise
from pretrain.reporting.measures import stage_table
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import Choice, exported_step, read_choice
from pretrain.storage.metrics import Results, read_metrics, read_results
from pretrain.storage.run_folder import RunFolder

FINAL = "the final model"
UNFINISHED = "unfinished"


def one_line(text: str) -> str:
    """A user's name, without the line breaks and control codes that would break a table."""
    return "".join(character if character.isprintable() else " " for character in text)


def as_typed(path: Path) -> str:
    """A path as one types it in a shell here."""
    here = Path.cwd()
    return shlex.quote(str(path.relative_to(here) if path.is_relative_to(here) else path))


class ShownRun:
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
        saved = checkpoint.whole(self.folder.checkpoints)
        self._ended_early = bool(saved) and saved[-1].progress.ended_early
        self.kept_step = self.exported_step if self._ended_early else None
        self.results = self._results_by_stage()

    @classmethod
    def around(cls, saved: Checkpoint) -> "ShownRun | None":
        """The run in whose folder a checkpoint lies, if it still does and the run can be read."""
        try:
            run = cls(saved.path.resolve().parent.parent)
        except UserError:  # A checkpoint must export whatever has become of the rest.
            return None
        return run if run.spec.id == saved.spec.id else None

    @property
    def state(self) -> str:
        if self._ended_early:
            return "ended early"
        return UNFINISHED if self.tokens < self.plan["tokens"] else "finished"

    @property
    def judged_step(self) -> int:
        """That of the final model or, while the run is going, of its latest validation."""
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
        """Whether its model is exported for its vectors, as sentence-transformers loads them."""
        folders = [self.folder.model, *self.folder.checkpoints.glob(f"*/{checkpoint.ENCODER}")]
        return any((folder / MODULES).exists() for folder in folders)

    @property
    def table(self) -> tuple[list[str], list[list[str]]]:
        header, rows = stage_table(self.lines, self.plan, self.pretrained, self.kept_step)
        return list(map(one_line, header)), [list(map(one_line, row)) for row in rows]

    def stages_until(self, step: int) -> list[StageSummary]:
        """The stages that had begun by that step."""
        return [
            stage
            for stage in self.plan["stages"]
            if self.stage_ends[stage["name"]] - stage["steps"] < step
        ]

    def results_at(self, step: int) -> Results:
        """The fine-tuning results of the weights of that step."""
        is_final = step == self.exported_step
        return read_results(self.folder.glue if is_final else self.folder.results_folder(step))

    def results_within(self, after: int, until: int) -> Results:
        """The results of the last weights that were scored between two steps.

        They are not a stage's last if `patience` or dev queries chose earlier ones.
        """
        kept = [
            int(one.name.removeprefix("step-"))
            for one in self.folder.glue.glob("step-" + 8 * "[0-9]")
        ]
        steps = [step for step in (*kept, self.exported_step or 0) if after < step <= until]
        return self.results_at(max(steps)) if steps else {}

    def choice_at(self, step: int) -> Choice | None:
        """What dev queries chose, if the results of that step are of their choice."""
        is_final = step == self.exported_step
        return read_choice(self.folder.model if is_final else self.folder.results_folder(step))

    def _results_by_stage(self) -> dict[str, Results]:
        """The results that there are, by the stage at whose end they were scored."""
        folders = {name: self.folder.results_folder(end) for name, end in self.stage_ends.items()}
        found = {name: read_results(folder) for name, folder in folders.items()}
        found[FINAL] = read_results(self.folder.glue)
        return {name: results for name, results in found.items() if results}
