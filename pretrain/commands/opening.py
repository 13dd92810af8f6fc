"""`open_run`: a run's results and its model, from Python."""

from functools import cached_property
from pathlib import Path
from typing import Any

from pretrain.commands.predict import load_predictor
from pretrain.serving.predictor import Predictor
from pretrain.serving.search import Searcher
from pretrain.storage.metrics import Line, read_metrics
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict.judging import judge
from pretrain.verdict.runs import RunView
from pretrain.verdict.verdict import Verdict


class OpenRun:
    """A run's folder. A model is loaded when it is first used, and then kept."""

    def __init__(self, path: str | Path) -> None:
        self._folder = RunFolder(path)
        if not self._folder.verdict.is_file():
            self._folder.spec()
        self.path, self.model = self._folder.path, self._folder.model
        self._predictors: dict[str, Predictor] = {}

    def __repr__(self) -> str:
        return f"open_run({str(self.path)!r})"

    @property
    def verdict(self) -> dict[str, Any]:
        """The fields of verdict.json. A run that is still training is judged as it stands."""
        folder = self._folder
        found = judge(RunView(self.path)) if folder.has_started else Verdict.read(folder.verdict)
        return found.model_dump(mode="json")

    @property
    def metrics(self) -> list[Line]:
        """Every line that the run has logged so far."""
        return read_metrics(self._folder.metrics)

    def predict(self, texts: Any, **options: Any) -> list[dict[str, Any]]:
        """Return the answers to texts or to a table's rows. `options` are `load_predictor`'s."""
        key = repr(sorted(options.items()))
        if key not in self._predictors:
            self._predictors = {key: load_predictor(self.path, **options)}
        return self._predictors[key](texts)

    def search(self, query: str, top: int = 10) -> list[dict[str, Any]]:
        """Return the passages of the run's documents that best match a query."""
        return self._searcher.search(query, top)

    @cached_property
    def _searcher(self) -> Searcher:
        return Searcher(self.path)


def open_run(path: str | Path) -> OpenRun:
    """Open a run's folder, for its verdict, its metrics and its model."""
    return OpenRun(path)
