"""A run as it is shown to people: all that its folder says, read once."""

from pathlib import Path

from pretrain.storage.history import StoredPlan, read_metrics, read_results, stage_table
from pretrain.storage.run_folder import RunFolder


class ShownRun:
    def __init__(self, path: Path, name: str = "") -> None:
        self.folder, self.name = RunFolder(path), name
        self.plan: StoredPlan = self.folder.record()["plan"]
        self.lines = read_metrics(self.folder.metrics)
        self.results = read_results(self.folder.glue, self.plan)
        self.table = stage_table(self.lines, self.plan)
        self.tokens: int = max((line["tokens"] for line in self.lines), default=0)
