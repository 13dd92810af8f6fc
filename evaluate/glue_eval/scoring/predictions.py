"""Prediction files, and the zip that the GLUE leaderboard takes."""

import csv
import logging
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_utils.support.files import written_aside
from glue_eval.config import GlueSettings
from glue_eval.scoring.results import TaskTrials
from glue_eval.tasks import STSB_RANGE, TASKS, ScoredTask

log = logging.getLogger(__name__)

SUBMISSION = "submission.zip"
TASK_OF_TEST = {part.name: task for task in TASKS.values() for part in task.test}


def write(
    save: Path, settings: GlueSettings, outcomes: Sequence[TaskTrials], tests: Mapping[str, Sequence[Any]]
) -> tuple[list[str], list[str]]:
    """Write the files that the settings ask for. Returns their names within `save`, and notes for the results."""
    tables: dict[str, Iterable[Sequence[Any]]] = {}
    if "dev" in settings.write_predictions:
        for trial, record in (outcome.best for outcome in outcomes):
            classes = trial.data.task.classes
            for name, split in trial.data.dev.items():
                gold = [classes[int(label)] for label in split.labels] if classes else split.labels
                rows = zip(range(len(gold)), record.dev[name], gold, strict=True)
                tables[f"predictions/{name}-dev.tsv"] = [("index", "prediction", "label"), *rows]
    if "test" in settings.write_predictions:
        for name, values in tests.items():
            tables[f"predictions/{name}-test.tsv"] = [("index", "prediction"), *enumerate(values)]
    for name, lines in tables.items():
        with written_aside(save / name) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows(lines)

    if settings.submission:
        return [*tables, SUBMISSION], write_submission(save / SUBMISSION, tests)
    if (save / SUBMISSION).exists():
        log.warning("%s is from an earlier command. Add --submission to renew it.", save / SUBMISSION)
    return list(tables), []


def write_submission(target: Path, tests: Mapping[str, Sequence[Any]]) -> list[str]:
    """Write the zip. Returns a note if it is not complete: no file is ever filled with made-up answers."""
    answered = {name: values for name, values in tests.items() if None not in values}
    with written_aside(target) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, values in answered.items():
            rows = (f"{index}\t{_as_submitted(TASK_OF_TEST[name], value)}\n" for index, value in enumerate(values))
            archive.writestr(f"{name}.tsv", "index\tprediction\n" + "".join(rows))
    missing = [name for name in TASK_OF_TEST if name not in answered]
    return [f"{target.name} lacks {', '.join(missing)}; the leaderboard needs all eleven files."] if missing else []


def _as_submitted(task: ScoredTask, value: Any) -> str:
    if task.classes is None:
        low, high = STSB_RANGE
        return f"{min(high, max(low, value)):.3f}"
    return str(task.classes.index(value)) if task.numbered else value
