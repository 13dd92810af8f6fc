"""A run as it is shown to people: all that its folder says, read once."""

import shlex
from contextlib import suppress
from pathlib import Path

from data_utils.support.errors import UserError
from pretrain.storage import checkpoint, history
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import read_origin
from pretrain.storage.run_folder import RunFolder


def one_line(text: str) -> str:
    """A user's name for something, without the line breaks and control codes that would break a table or a chart."""
    return "".join(character if character.isprintable() else " " for character in text)


def model_name(name: str) -> str:
    """Without the folders of the machine."""
    return Path(name).name if Path(name).is_absolute() else name


class ShownRun:
    def __init__(self, path: str | Path, name: str = "") -> None:
        self.folder, self.name = RunFolder(path), name
        self.record = self.folder.record()
        self.plan, self.parent = self.record["plan"], self.record.get("parent")
        self.lines = history.read_metrics(self.folder.metrics)
        self.results = history.read_results(self.folder.glue, self.plan)
        self.tokens: int = max((line["tokens"] for line in self.lines), default=0)
        self.exported_step: int | None = (read_origin(self.folder.model) or {}).get("step")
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
            return run if (run := cls(home)).record["id"] == saved.run["id"] else None
        return None

    @property
    def has_own_start(self) -> bool:
        """Whether step 0 measured the starting model as it was. A new vocabulary makes it another model."""
        return not self.record.get("new_vocabulary")

    @property
    def pretrained(self) -> bool:
        """Whether step 0 measured a pretrained model, from which there was something to forget."""
        return bool(self.record["init"]) and self.has_own_start

    @property
    def table(self) -> tuple[list[str], list[list[str]]]:
        header, rows = history.stage_table(self.lines, self.plan, self.pretrained, self.kept_step)
        return list(map(one_line, header)), [list(map(one_line, row)) for row in rows]

    def results_at(self, step: int) -> history.Results:
        """The fine-tuning results of the weights of that step."""
        glue = self.folder.glue
        return history.results_in(
            glue if step == self.exported_step else history.stage_end_folder(glue, step)
        )

    def typed(self, suffix: str = "") -> str:
        """Its folder, with a suffix, as one types it in a shell here."""
        path, here = Path(f"{self.folder.path}{suffix}"), Path.cwd()
        return shlex.quote(str(path.relative_to(here) if path.is_relative_to(here) else path))
