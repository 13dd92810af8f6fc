"""Load every task that the settings name. GLUE's labels are matched to classes by name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from backbones.kinds import kind_of
from data_utils.labelled.scored_task import Part, ScoredTask
from data_utils.labelled.seen import leave_out_seen
from data_utils.labelled.splits import Split, TaskData
from data_utils.labelled.splitting import group_values
from data_utils.readers.columns import LABEL_KEYS, TEXT_KEYS
from data_utils.readers.labelled import read_labels
from data_utils.readers.labels import to_number, whole_number
from data_utils.readers.reading import InputFile
from data_utils.readers.records import records
from data_utils.readers.table import NO_LABEL, Row, Table
from data_utils.support.errors import UserError
from glue_eval.config import GlueSettings
from glue_eval.reading import sources
from glue_eval.reading.own import load_own
from glue_eval.tasks import DIAGNOSTIC, STSB_RANGE, TASKS

UNLABELLED = {"", "-1", "-"}  # As GLUE's files and their copies mark a row.


def load_data(settings: GlueSettings) -> dict[str, TaskData]:
    """Read all the files that the settings need, and only those."""
    data = {}
    for name in dict.fromkeys([*settings.tasks, *settings.extra_tasks, *settings.transfer_from]):
        if name in TASKS:
            data[name] = loaded = _load_glue(TASKS[name], settings)
        else:
            data[name] = loaded = load_own(name, settings)
        if loaded.train and kind_of(loaded.task).is_constant(loaded.train.labels):
            raise UserError(
                f"every row of {loaded.train.files[0]} has the same label. Training needs two."
            )
    # GLUE's sets are scored in full, as they are in published results.
    for name in settings.extra_tasks:
        loaded = data[name]
        _drop_placeholder_labels(loaded)
        _mark_groups(loaded, settings.own_task(name).group_key)
        earlier = settings.transfer_from if name in (settings.transfer_to or [name]) else []
        if name in earlier:
            earlier = earlier[: earlier.index(name)]
        if loaded.train and not settings.score_seen_rows:
            leave_out_seen(loaded, [cast(Split, data[task].train) for task in [name, *earlier]])
        if loaded.scored_test and loaded.scored_test.digest == loaded.dev[name].digest:
            loaded.note("the test file holds the dev file's rows, on which the choices are made.")
    return data


def _drop_placeholder_labels(data: TaskData) -> None:
    """Competitions hide their test labels by giving every row the same one."""
    kind, test = kind_of(data.task), data.scored_test
    if test and kind.fine_tunes and kind.is_constant(test.labels):
        data.test[data.task.name] = replace(test, labels=[])
        data.note(f"{test.files[0].name} has one label throughout, so it is only predicted.")


def _mark_groups(data: TaskData, group_key: str | None) -> None:
    """Rows of one group tend to be right or wrong together, which an interval must allow for."""
    for sets in (data.dev, data.test):
        for name, split in sets.items():
            if group_key and split.labels and split.records:
                sets[name] = replace(split, groups=group_values(split, group_key))


def _load_glue(task: ScoredTask, settings: GlueSettings) -> TaskData:
    data = TaskData(task)

    def read(part: Part, *, labels: bool = True, needed: bool = True) -> Split | None:
        if settings.data_dir:
            files = sources.in_folder(Path(settings.data_dir).expanduser(), task, part.split)
        else:
            files = sources.from_hub(task, part.split, settings.cache_dir)
        if not files and needed:
            folder = "diagnostic" if part.split == "diagnostic" else task.title
            fix = (
                f"leave {task.name} out of --tasks"
                if labels
                else "ask for no submission or test predictions"
            )
            raise UserError(
                f"{settings.data_dir} has no {folder}/{part.split}.tsv, nor that split as Parquet "
                "or JSON Lines. "
                f"Check --data-dir, or {fix}."
            )
        if not files:
            return None
        split = _read_split(data, files, settings, labels)
        if len(split.texts) != part.rows:
            data.note(
                f"{files[0].name} gives {len(split.texts):,} row(s), not the official "
                f"{part.rows:,}."
            )
        return split

    if settings.trains:
        data.train = read(Part("train", "train", task.train_rows))
    for part in task.dev:
        split = read(part, needed=part.name == task.name)
        if split:
            data.dev[part.name] = split
        elif part != DIAGNOSTIC:
            data.note(f"there is no {part.split} file, so that set is not scored.")
    if settings.predicts_tests and task.name in settings.tasks:
        data.test = {part.name: cast(Split, read(part, labels=False)) for part in task.test}
    return data


class _GlueFile(InputFile):
    """Some editions of GLUE's labelled files have short rows, which are left out and counted."""

    ragged: tuple[Row, ...] = ()

    def ragged_row(self, line: int, cause: str) -> None:
        self.ragged += (Row(line, {}),)


def _read_split(
    data: TaskData, files: list[Path], settings: GlueSettings, has_labels: bool
) -> Split:
    task = data.task
    skips = has_labels and settings.skip_bad_records
    reading = settings.reading.model_copy(update={"skip_bad_records": skips, "text_key": None})
    choices = [keys for keys in [task.text_keys, *TEXT_KEYS] if len(keys) == len(task.text_keys)]
    # Some copies give a label's name beside its number. The name cannot be misread.
    label_keys = [("label_text" if task.classes else "score",), *LABEL_KEYS]
    if task.name == "cola":  # Its labelled files have no header.
        choices, label_keys = [*choices, ("4",)], [*label_keys, ("2",)]
    rows: list[Row] = []
    labels: list[float] = []
    skipped = 0
    for path in files:
        file = _GlueFile(path, reading, verbatim=True)
        found = list(records(file))
        if file.ragged and (not has_labels or len(file.ragged) > len(found)):
            raise UserError(
                f"{path}, line {file.ragged[0].line}: {len(file.ragged):,} row(s) do not have "
                f"{len(file.header)} columns. Check the header and the separators."
            )
        table = Table(file, found)
        if file.ragged:
            table.left_out["with the wrong number of columns"] = list(file.ragged)
        table.read_texts(table.find(choices, "text", f"Name them {' and '.join(task.text_keys)}"))
        if has_labels:
            read_labels(
                table, table.find(label_keys, "labels", "Is it a test set? Give a labelled file")
            )
            for row in table.rows:
                row.label = whole_number(str(row.label))
            table.drop(lambda row: row.label in UNLABELLED, NO_LABEL)
            labels += _labels(data, table, settings.file_labels.get(task.name))
            data.notes += [f"{task.title}: {note}" for note in table.notes]
            skipped += table.skipped
        rows += table.rows
    indices = {row: str(row.cells.get("index", row.cells.get("idx"))) for row in rows}
    if not has_labels and all(map(str.isdecimal, indices.values())):
        rows.sort(key=lambda row: int(indices[row]))  # The leaderboard matches answers by index.
    return Split(files, [row.texts for row in rows], labels, skipped)


def _labels(data: TaskData, table: Table, order: Sequence[str] | None) -> list[float]:
    task, path, rows = data.task, table.path, table.rows
    if task.classes is None:
        values = [to_number(row.label, path, row.line) for row in rows]
        for row, value in zip(rows, values, strict=True):
            if not STSB_RANGE[0] <= value <= STSB_RANGE[1]:
                raise UserError(
                    f"{path}, line {row.line}: the score is {row.label}, but STS-B's are from 0 to "
                    "5."
                )
        return values

    by_number = {str(number): name for number, name in enumerate(order or task.classes)}
    classes: dict[str, int] = {}
    for row in rows:
        if row.label in classes:
            continue
        number = task.class_of(by_number.get(row.label, row.label))
        if number is None:
            raise UserError(
                f"{path}, line {row.line}: {row.label!r:.40} is not a label of {task.title}. "
                f"Use {', '.join(task.classes)}, or their numbers from 0."
            )
        classes[row.label] = number
    if classes.keys() & by_number and not (order or task.numbered):
        meaning = ", ".join(f"{number} {name}" for number, name in by_number.items())
        data.note(
            f"{path.name} gives labels as numbers, read as on the hub ({meaning}); file_labels "
            "changes that."
        )
    return [classes[row.label] for row in rows]
