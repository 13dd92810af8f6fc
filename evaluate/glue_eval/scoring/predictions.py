"""Prediction files, and the zip that the GLUE leaderboard takes."""

import csv
import json
import logging
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_utils.readers.tagged import DOCUMENT_START, Columns, Fields
from data_utils.support.files import write_text, written_aside
from glue_eval.config import GlueSettings
from glue_eval.reading.entities import JOINER, in_scheme
from glue_eval.reading.splits import TaggedFile
from glue_eval.scoring.results import TaskTrials
from glue_eval.tasks import STSB_RANGE, TASKS, ScoredTask

log = logging.getLogger(__name__)

SUBMISSION = "submission.zip"
TASK_OF_TEST = {part.name: task for task in TASKS.values() for part in task.test}
FORMULA = re.compile(
    r"\s*(?:=|[+@-](?![\d.]*(?:e[+-]?\d+)?\Z))"
)  # as a spreadsheet would take it; -1 is none


def write(
    save: Path, settings: GlueSettings, outcomes: Sequence[TaskTrials]
) -> tuple[list[str], list[str]]:
    """Write the files that the settings ask for. Returns their names within `save`, and notes for the results."""
    written = []
    tests: dict[str, Sequence[Any]] = {}
    for outcome in outcomes:
        trial, record = outcome.best
        classes = trial.data.task.classes
        for scored in outcome.sets:
            # The user's own test set has its predictions written whenever any are.
            if scored.role in settings.write_predictions or (
                scored.role == "test" and settings.write_predictions
            ):
                stem, split, answers = (
                    f"predictions/{scored.name}-{scored.role}",
                    scored.split,
                    scored.answers(record),
                )
                if split.tagged:
                    written.append(
                        _write_tagged(
                            save, stem, split.tagged, answers, as_given=not settings.trains
                        )
                    )
                else:
                    gold = (
                        [classes[int(label)] for label in split.labels] if classes else split.labels
                    )
                    written.append(_write_table(save, stem, prediction=answers, label=gold))
        if (task := trial.data.task.name) in TASKS:
            tests |= {name: record.test[split.digest] for name, split in trial.data.test.items()}
        elif trial.data.test and not trial.data.scored_test and settings.write_predictions:
            answers = record.test[trial.data.test[task].digest]
            written.append(_write_table(save, f"predictions/{task}-test", prediction=answers))
    if "test" in settings.write_predictions:
        written += [
            _write_table(save, f"predictions/{name}-test", prediction=one)
            for name, one in tests.items()
        ]

    if settings.submission:
        return [*written, SUBMISSION], write_submission(save / SUBMISSION, tests)
    if (save / SUBMISSION).exists():
        log.warning(
            "%s is from an earlier command. Add --submission to renew it.", save / SUBMISSION
        )
    return written, []


def _write_table(save: Path, stem: str, **columns: Sequence[Any]) -> str:
    with (
        written_aside(save / f"{stem}.tsv") as draft,
        draft.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["index", *columns])
        writer.writerows(
            [index, *map(_as_text, row)]
            for index, row in enumerate(zip(*columns.values(), strict=True))
        )
    return f"{stem}.tsv"


def _as_text(cell: object) -> object:
    """So that a spreadsheet does not run a class's name. `csv` quotes a line feed, but not a lone carriage return."""
    if not isinstance(cell, str):
        return cell
    return "'" * bool(FORMULA.match(cell)) + re.sub(r"\r\n?", "\n", cell)


def _write_tagged(
    save: Path, stem: str, source: TaggedFile, answers: Sequence[str | None], as_given: bool
) -> str:
    """The user's file again, with one more column or field. A finished tagger's tags are written `as_given`."""
    predicted = []
    for sentence, answer in zip(source.sentences, answers, strict=True):
        tags = answer.split(JOINER) if answer else ["O"] * len(sentence.words)
        predicted.append(
            tags if as_given or source.scheme == "IOB2" else in_scheme(tags, source.scheme)
        )
    if isinstance(source.layout, Columns):
        name = stem + (source.suffix or ".conll")
        write_text(save / name, "".join(_with_column(source, source.layout, predicted)))
        return name
    return _write_records(save, stem, source, source.layout, predicted)


def _with_column(
    source: TaggedFile, columns: Columns, predicted: Sequence[Sequence[str]]
) -> Iterator[str]:
    added = {columns.header_line: "prediction"}
    for sentence, tags in zip(source.sentences, predicted, strict=True):
        added |= zip(sentence.lines, tags, strict=True)
    for number, line in source.lines:
        if number in added or (line.startswith(DOCUMENT_START) and len(columns.cells(line)) > 1):
            cell = added.get(number, "O")
            if columns.separator != "\t" and columns.separator in cell:
                cell = '"' + cell.replace('"', '""') + '"'
            line = line.rstrip(columns.separator + " \t") + columns.separator + cell
        yield line + "\n"


def _write_records(
    save: Path, stem: str, source: TaggedFile, fields: Fields, predicted: Sequence[Any]
) -> str:
    records = [
        {**(sentence.record or {}), fields.tags: sentence.tags, "prediction": tags}
        for sentence, tags in zip(source.sentences, predicted, strict=True)
    ]
    if source.suffix != ".parquet":
        lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
        write_text(save / f"{stem}.jsonl", "".join(lines))
        return f"{stem}.jsonl"
    from pyarrow import Table, parquet

    with written_aside(save / f"{stem}.parquet") as draft:
        parquet.write_table(Table.from_pylist(records), draft)
    return f"{stem}.parquet"


def write_submission(target: Path, tests: Mapping[str, Sequence[Any]]) -> list[str]:
    """Write the zip. Returns a note if it is not complete: no file is ever filled with made-up answers."""
    answered = {name: values for name, values in tests.items() if None not in values}
    with (
        written_aside(target) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, values in answered.items():
            rows = (
                f"{index}\t{_as_submitted(TASK_OF_TEST[name], value)}\n"
                for index, value in enumerate(values)
            )
            archive.writestr(f"{name}.tsv", "index\tprediction\n" + "".join(rows))
    missing = [name for name in TASK_OF_TEST if name not in answered]
    return (
        [f"{target.name} lacks {', '.join(missing)}; the leaderboard needs all eleven files."]
        if missing
        else []
    )


def _as_submitted(task: ScoredTask, value: Any) -> str:
    if task.classes is None:
        low, high = STSB_RANGE
        return f"{min(high, max(low, value)):.3f}"
    return str(task.classes.index(value)) if task.numbered else value
