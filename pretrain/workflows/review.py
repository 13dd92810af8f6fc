"""Writes a sheet for a person: the labels to check, and the rows to label next."""

import logging
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np

from backbones.model_folder import ModelFolder
from data_utils.labelled.writing import write_rows
from data_utils.readers.cells import cell_text, match_keys
from data_utils.readers.columns import CHECK, LABEL, REVIEW_KEYS, TEXT_KEYS, review_columns
from data_utils.readers.options import Decoding
from data_utils.support.errors import UserError
from data_utils.support.options import CommaList, read_config, setting
from pretrain.serving.inputs import InputTable
from pretrain.serving.labelling import Device, check_destination, unused_name
from pretrain.serving.predictor import predictor_for
from pretrain.storage.classifier_rows import StoredRow, read_rows
from pretrain.storage.origin import starting_model
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict.classifier_record import ClassifierRecord
from pretrain.verdict.verdict import PRETRAIN
from pretrain.workflows.classifier_inputs import review_reason, sample_unlabelled
from pretrain.workflows.classify import starting_model_for

log = logging.getLogger(__name__)

SUFFIXES = (".xlsx", ".csv", ".jsonl")
# Rows to label are chosen from a sample of about this size, by the beginning of each text.
POOL_TOKENS, READ_CHARACTERS = 200_000, 1000


class ReviewSettings(Decoding):
    rows: int = setting(200, "The most rows in the sheet", ge=1, le=5000)
    text_keys: Annotated[list[str], CommaList] | None = setting(
        None, "For TEXT: its column of text; detected if unambiguous", min_length=1, max_length=1
    )
    init: str | None = setting(None, "The embedder; by default the one that a run starts from")
    device: Device = setting("auto", "cpu, cuda, cuda:N, mps, or a GPU if there is one")
    cache_dir: str | None = setting(None, "Where hub downloads go")


class Entry(NamedTuple):
    """A row of the sheet. The last three fields are the columns `REVIEW_KEYS`."""

    row: StoredRow
    reason: str
    suggestion: str = ""
    confidence: float | None = None


def write_review(source: Path, to: Path, settings: ReviewSettings) -> None:
    """Write the sheet `to` for a classifier's run, or for a file of text that has no labels yet."""
    check_destination(to, source, SUFFIXES)
    if source.is_dir():
        _review_run(RunFolder(source), to, settings)
        words = shlex.join(["extend", str(source), "--labels", str(to)])
        log.info(f"Then add it with: {PRETRAIN} {words}")
    else:
        _review_text(source, to, settings)


def _review_text(source: Path, to: Path, settings: ReviewSettings) -> None:
    named = settings.text_keys
    table = InputTable(source, settings.reading.model_copy(update={"text_key": named and named[0]}))
    single = [keys for keys in TEXT_KEYS if len(keys) == 1]
    [text_key] = table.find_text([named] if named else single, [], may_detect=not named)

    def label_key(cells: Iterable[str]) -> str:
        return next(iter(match_keys(list(cells), [(LABEL,)])), LABEL)

    records = (cells for chunk in table.chunks() for _, cells in chunk)
    rows = (
        StoredRow(cell_text(cells.get(text_key)), None, "unlabelled", cells)
        for cells in records
        if not cell_text(cells.get(label_key(cells)))
    )
    pool = sample_unlabelled(rows, POOL_TOKENS)
    table.file.warn_of_skipped()
    if not pool:
        raise UserError(
            f"{source} has no row with a text in '{text_key}' and no label. Train on it with "
            "--labels, and then review the run."
        )
    texts = [row.text for row in pool]
    init = settings.init or starting_model_for([(text,) for text in texts])
    vectors = _encode(ModelFolder.open(init, settings.cache_dir).path, texts, settings)

    from pretrain.serving.selection import cluster_centres

    entries = [Entry(pool[row], LABEL) for row in cluster_centres(vectors, settings.rows)]
    _write(to, entries, text_key, label_key(pool[0].cells))
    words = shlex.join(["--labels", str(to), "--train-data", str(source), "--save", "RUN"])
    log.info(f"Then train with: {PRETRAIN} {words}")


def _review_run(run: RunFolder, to: Path, settings: ReviewSettings) -> None:
    record = ClassifierRecord.current(run.path)
    if not record:
        raise UserError(
            f"{run.path} is not a finished run with --labels that gives each text one class. Give "
            "such a run, or a file of text."
        )
    stored = read_rows(run.path, record.name)
    labelled = [row for row in stored if row.role in ("train", "held_out")]
    # Copies of a row would vouch for each other.
    labelled = list({(row.text, row.label): row for row in labelled}.values())
    pool = sample_unlabelled((row for row in stored if row.role == "unlabelled"), POOL_TOKENS)

    from pretrain.serving.selection import most_informative, suspect_labels
    from pretrain.workflows.classifier_data import as_words

    classes = record.classes
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([*numbers.values(), *(numbers[str(row.label)] for row in labelled)])
    known = [*map(as_words, classes), *(row.text[:READ_CHARACTERS] for row in labelled)]

    cache_dir = settings.cache_dir or read_config(run.config).get("cache_dir")
    start = settings.init or starting_model(run.spec(), cache_dir)
    folder = ModelFolder.open(str(start), cache_dir).path
    encoded = _encode(folder, [*known, *(row.text for row in pool)], settings)
    vectors, unlabelled = encoded[: len(known)], encoded[len(known) :]

    suspects = [
        Entry(labelled[row - len(classes)], CHECK, classes[suggestion], confidence)
        for _, row, suggestion, confidence in suspect_labels(known, vectors, labels, len(classes))
    ]
    suspects.sort(key=lambda entry: review_reason(entry.row) == CHECK)
    entries = suspects[: max(settings.rows - len(pool), (settings.rows + 1) // 2)]
    if left_out := len(suspects) - len(entries):
        log.info(f"{left_out:,} more labels are doubtful. A larger --rows lists them.")
    if pool and (count := settings.rows - len(entries)):
        chosen = [
            pool[row] for row in most_informative(unlabelled, vectors, labels, len(classes), count)
        ]
        answers = predictor_for(run.model, settings.device)([row.text for row in chosen])
        for row, answer in zip(chosen, answers, strict=True):
            entries.append(Entry(row, LABEL, answer["prediction"], answer["confidence"]))
    _write(to, entries, record.text_key, record.label_key)


def _encode(folder: Path, texts: Sequence[str], settings: ReviewSettings) -> np.ndarray:
    from backbones.device import choose_device
    from backbones.embedder import Embedder
    from pretrain.serving.selection import centred

    log.info(f"Reading {len(texts):,} texts")
    embedder = Embedder(folder, choose_device(settings.device, 0))
    # Tokenizers refuse lone surrogates.
    beginnings = [text[:READ_CHARACTERS].encode(errors="replace").decode() for text in texts]
    return centred(embedder.encode(beginnings))


def _write(to: Path, entries: list[Entry], text_key: str, label_key: str) -> None:
    """Write the user's columns and ours. A suggestion never enters the label column."""
    # The columns of a file with no header are numbers, which cannot serve as a header.
    renamed = {
        key: name for key, name in ((text_key, "text"), (label_key, LABEL)) if key.isdecimal()
    }
    rows: list[dict[str, Any]] = []
    for row, *_ in entries:
        stale = review_columns(row.cells).values()
        cells = {key: cell for key, cell in row.cells.items() if key not in stale}
        # A row from another file may have its text under another name.
        if text_key not in cells:
            cells = {key: cell for key, cell in cells.items() if cell != row.text}
        cells |= {text_key: row.text, label_key: row.label or ""}
        rows.append({renamed.get(key, key): cell for key, cell in cells.items()})
    keys = dict.fromkeys(key for row in rows for key in row)
    keys |= dict.fromkeys(renamed.get(key, key) for key in (text_key, label_key))
    ours = [unused_name(name, keys) for name in REVIEW_KEYS]
    header = {key: key for key in (*keys, *ours)}
    for cells, (_, reason, suggestion, confidence) in zip(rows, entries, strict=True):
        cells.update(
            zip(ours, (reason, suggestion, confidence and round(confidence, 3)), strict=True)
        )
    write_rows(to, rows, header, encoding="utf-8-sig")  # With the mark, Excel reads it as UTF-8.
    checks = sum(entry.reason == CHECK for entry in entries)
    log.info(
        f"The sheet has {checks:,} labels to check and {len(entries) - checks:,} rows to label. "
        f"Correct or fill in its column '{renamed.get(label_key, label_key)}', starting at the top."
    )
