"""A run as it is shown to people: all that its folder says, read once."""

import shlex
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from data_utils.support.errors import UserError
from pretrain.planning.spec import summarise
from pretrain.reporting.measures import stage_table
from pretrain.storage import checkpoint, upgrade
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import exported_step
from pretrain.storage.metrics import Results, read_metrics, read_results
from pretrain.storage.run_folder import RunFolder

FINAL = "the final model"


def one_line(text: str) -> str:
    """A user's name for something, without the line breaks and control codes that would break a table or a chart."""
    return "".join(character if character.isprintable() else " " for character in text)


class ShownRun:
    def __init__(self, path: str | Path, name: str = "") -> None:
        self.folder, self.name = RunFolder(path), name
        self.spec = self.folder.spec()
        self.plan = summarise(self.spec.stages)
        self.parent = self.spec.parent
        lines = read_metrics(self.folder.metrics)
        self.lines = upgrade.log_lines(lines, is_branch=self.parent is not None)
        self.results = self._results_by_stage()
        self.tokens: int = max((line["tokens"] for line in self.lines), default=0)
        self.exported_step = exported_step(self.folder.model)
        ended_early = any(
            one.progress.ended_early for one in checkpoint.whole(self.folder.checkpoints)[-1:]
        )
        self.kept_step = self.exported_step if ended_early else None
        self.state = (
            "ended early"
            if ended_early
            else "unfinished"
            if self.tokens < self.plan["tokens"]
            else "finished"
        )

    @classmethod
    def around(cls, saved: Checkpoint) -> "ShownRun | None":
        """The run in whose folder a checkpoint lies, if it still does and the run can be read."""
        home = saved.path.resolve().parent.parent
        with suppress(UserError):  # a checkpoint must export whatever has become of the rest
            return run if (run := cls(home)).spec.id == saved.spec.id else None
        return None

    @property
    def has_own_start(self) -> bool:
        """Whether step 0 measured the starting model as it was. A new vocabulary makes it another model."""
        return not self.spec.start.new_vocabulary

    @property
    def pretrained(self) -> bool:
        """Whether step 0 measured a pretrained model, from which there was something to forget."""
        return bool(self.spec.model.init) and self.has_own_start

    @property
    def table(self) -> tuple[list[str], list[list[str]]]:
        header, rows = stage_table(self.lines, self.plan, self.pretrained, self.kept_step)
        return list(map(one_line, header)), [list(map(one_line, row)) for row in rows]

    def results_at(self, step: int) -> Results:
        """The fine-tuning results of the weights of that step."""
        is_final = step == self.exported_step
        return read_results(self.folder.glue if is_final else self.folder.results_folder(step))

    def _results_by_stage(self) -> dict[str, Results]:
        """The results that there are, by the stage at whose end they were scored."""
        ends = accumulate(stage["steps"] for stage in self.plan["stages"])
        found = {
            stage["name"]: read_results(self.folder.results_folder(step))
            for stage, step in zip(self.plan["stages"], ends, strict=True)
        }
        found[FINAL] = read_results(self.folder.glue)
        return {name: results for name, results in found.items() if results}

    def typed(self, suffix: str = "") -> str:
        """Its folder, with a suffix, as one types it in a shell here."""
        path, here = Path(f"{self.folder.path}{suffix}"), Path.cwd()
        return shlex.quote(str(path.relative_to(here) if path.is_relative_to(here) else path))
