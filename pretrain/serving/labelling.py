"""Label a file of any size. Its rows come back in order, with all their cells and the answers."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from tqdm import tqdm

from backbones.kinds import kind_from, kind_named
from backbones.kinds.classification import Classification
from backbones.model_folder import ModelFolder
from data_utils.labelled import writing
from data_utils.readers import tagged
from data_utils.readers.cells import each_of, has_text, match_keys
from data_utils.readers.columns import TEXT_KEYS
from data_utils.readers.options import Decoding
from data_utils.readers.reading import DOCUMENT_SUFFIXES, DataFormat, Record, suffix_of
from data_utils.readers.table import check_text
from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.options import CommaList, setting
from pretrain.serving.finding import read_task_description
from pretrain.serving.inputs import InputTable
from pretrain.serving.predictor import Predictor, TaskPredictor, VectorPredictor, predictor_for

log = logging.getLogger(__name__)

EMBEDDED_KEYS = [("title", "text"), ("text",), ("sentence",), ("query",)]
QUERY_KEYS = each_of("query queries question")
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


class PredictSettings(Decoding):
    min_accuracy: float | None = setting(
        None,
        "Mark as accepted the rows that together are at least this accurate, as in 0.95",
        gt=0,
        lt=1,
    )
    top: int | None = setting(None, "Add so many next likeliest labels, as alternatives", ge=1)
    stage: str | None = setting(None, "Use the run's model as it was at the end of this stage")
    text_keys: Annotated[list[str], CommaList] | None = setting(
        None,
        "The one or two columns of text; by default those that the model was trained on",
        min_length=1,
        max_length=2,
    )
    role: Literal["document", "query"] | None = setting(
        None, "What an embedder's texts are; by default documents, unless the column is `query`"
    )
    passages: bool = setting(
        False, "With an embedder, write a row for each passage of a table, as for a folder"
    )
    data_format: DataFormat = setting("auto", "What the file is, if its name does not say")
    device: Device = setting("auto", "cpu, cuda, cuda:N, mps, or a GPU if there is one")
    cache_dir: str | None = setting(None, "Where hub downloads go")


def load(folder: Path, settings: PredictSettings) -> Predictor:
    """Return the predictor for a model. Options that it cannot honour are refused first."""
    if settings.min_accuracy or settings.top:
        task = read_task_description(folder)
        kind = task and kind_from(task)
        if not isinstance(kind, Classification):
            raise UserError(
                "--min-accuracy and --top are for a model that gives each row one class. Leave "
                "them out."
            )
        if settings.min_accuracy:
            kind.acceptance.threshold(settings.min_accuracy)
    predictor = predictor_for(folder, settings.device, settings.role or "document")
    if isinstance(predictor, TaskPredictor):
        predictor.min_accuracy, predictor.top = settings.min_accuracy, settings.top
    return predictor


def check_destination(to: Path, source: Path, suffixes: Sequence[str] = writing.SUFFIXES) -> None:
    """Refuse to write rows to a file of another format, or to one that holds the user's work."""
    if to.suffix.lower() not in suffixes:
        raise UserError(f"the name of {to} should end in one of {', '.join(suffixes)}.")
    if to.is_dir() or (to.exists() and source.exists() and to.samefile(source)):
        raise UserError(f"{to} is a folder, or the input itself. Give --to a new file.")
    if to.is_symlink() or (to.exists() and not ownership.is_ours(to)):
        raise UserError(
            f"{to} was not written by this program, or has been changed since, so it is not "
            "replaced. Give --to another name."
        )


def label_file(model: str | Path, source: Path, to: Path, settings: PredictSettings) -> None:
    """Write `to`. The files are checked before the model is loaded."""
    suffix = to.suffix.lower()
    check_destination(to, source)
    folder = ModelFolder.open(model, settings.cache_dir, for_prediction=True).path
    task = read_task_description(folder)
    is_document = settings.data_format == "auto" and suffix_of(source) in DOCUMENT_SUFFIXES
    if settings.passages or (not task and (is_document or source.is_dir())):
        from pretrain.serving.search import write_passages

        write_passages(model, source, to, settings)
        return
    takes_words = task is not None and kind_named(task["kind"]).takes_words
    table, keys = _open(source, task, takes_words, settings)
    total, types = _check(table, keys, takes_words, suffix)

    predictor = load(folder, settings)
    if isinstance(predictor, VectorPredictor):
        if not settings.role and not keys[1:] and match_keys(keys, QUERY_KEYS):
            predictor.role = "query"
        table.file.notes.append(predictor.embedder.describe_prompt(predictor.role))
    example = {name: first for name, [first] in predictor.columns([["a"] * len(keys)]).items()}
    names = {name: unused_name(name, types) for name in example}
    for name, value in example.items():
        types[names[name]] = _arrow_type(name, value) if suffix == ".parquet" else None
    plan = f"Reading {' and '.join(keys)}, and adding {' and '.join(names.values())}"
    log.info("%s", "; ".join([plan, *table.file.notes]))
    header = {name: table.file.header.get(name, name) for name in types}
    # Excel needs the byte-order mark to recognise UTF-8, and it writes one itself.
    is_marked = table.format == "xlsx" or table.file.head_bytes.startswith(b"\xef\xbb\xbf")
    rows = _answered(table, total, keys, predictor, names, suffix in (".csv", ".tsv"))
    writing.write_rows(to, rows, header, types, "utf-8-sig" if is_marked else "utf-8")


def _open(
    source: Path, task: Mapping[str, Any] | None, takes_words: bool, settings: PredictSettings
) -> tuple[InputTable, list[str]]:
    """Return the file and its text columns. An embedder has no `task`."""
    trained = task["columns"] if task else []
    width = 1 if takes_words else len(trained)  # It is 0 if the model may read one text or two.
    if settings.text_keys and width not in (0, len(settings.text_keys)):
        raise UserError(f"the model reads {width} text(s) of each row. Give --text-keys as many.")
    usual = tagged.WORD_KEYS if takes_words else TEXT_KEYS if task else EMBEDDED_KEYS
    # The column numbers of a training file with no header may mean nothing in this file.
    numbers = trained if "".join(trained).isdecimal() and not settings.text_keys else []
    named = settings.text_keys or ([] if numbers else trained)
    choices = [named] if settings.text_keys else [named, *usual]
    choices = [keys for keys in choices if keys and width in (0, len(keys))]
    reading = settings.reading.model_copy(update={"text_key": named[0] if named else None})
    table = InputTable(source, reading, takes_words)  # The text's name helps to find the header.
    return table, table.find_text(choices, numbers, may_detect=width < 2 and not settings.text_keys)


def _check(
    table: InputTable, keys: Sequence[str], takes_words: bool, suffix: str
) -> tuple[int, dict[str, Any]]:
    """Refuse a bad row before the long work. Return the number of rows, and each column's type."""
    total, any_text = 0, False
    types: dict[str, Any] = {}
    for chunk in table.chunks():
        for line, row in chunk:
            total += 1
            for key in keys:
                check_text(table.file, line, key, cell := row.get(key))
                is_words = (
                    takes_words
                    and isinstance(cell, list)
                    and not any(isinstance(word, list | dict) for word in cell)
                )
                if isinstance(cell, list | dict) and not is_words:
                    raise UserError(
                        f"{table.file.path}, line {line}: '{key}' holds {cell!r:.40}, not text. "
                        "Name the text's column with --text-keys."
                    )
                any_text = any_text or (cell is not None and has_text(str(cell)))
            if suffix == ".xlsx":
                writing.check_fits_excel(total, row.values())
        rows = [row for _, row in chunk]
        if suffix == ".parquet":
            types = writing.column_types(rows, types)
        else:  # Only Parquet needs types, and so pyarrow, which is slow to import.
            types |= dict.fromkeys(key for row in rows for key in row)
    table.file.warn_of_skipped()
    if not any_text:
        raise UserError(
            f"{table.file.path}: '{keys[0]}' is empty in every row. Name the text's column with "
            "--text-keys."
        )
    return total, {field.name: field.type for field in table.file.schema or ()} or types


def _arrow_type(name: str, value: Any) -> Any:
    """Return an added column's type in Parquet, by its name or else by one of its values."""
    import pyarrow as pa

    text, number, offset = pa.string(), pa.float64(), pa.int64()
    entity = {"text": text, "type": text, "start": offset, "end": offset, "confidence": number}
    by_name = {
        "entities": pa.list_(pa.struct(entity)),
        "alternatives": pa.list_(pa.struct({"label": text, "confidence": number})),
        "embedding": pa.list_(pa.float32()),
    }
    by_value = {str: text, float: number, bool: pa.bool_(), list: pa.list_(text)}
    return by_name.get(name, by_value.get(type(value)))


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    """Number the name of an added column if the user has a column of that name."""
    folded = set(map(str.casefold, taken))
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in names if candidate not in folded)


def _answered(
    table: InputTable,
    total: int,
    keys: Sequence[str],
    predictor: Predictor,
    names: Mapping[str, str],
    escapes_formulas: bool,
) -> Iterator[Record]:
    began = time.monotonic()
    unanswered = accepted = 0
    with tqdm(total=total, unit="row", leave=False, disable=None) as bar:
        for chunk in table.chunks():
            answers = predictor.answer([[row.get(key) for key in keys] for _, row in chunk])
            unanswered += answers.count({})
            accepted += sum(answer.get("accepted", 0) for answer in answers)
            for (_, row), answer in zip(chunk, answers, strict=True):
                if escapes_formulas and writing.is_formula(row.get(keys[0])):
                    for entity in answer.get("entities", ()):  # The text gains an apostrophe.
                        entity.update(start=entity["start"] + 1, end=entity["end"] + 1)
                yield row | {column: answer.get(name) for name, column in names.items()}
            bar.update(len(chunk))
    log.info(f"{total:,} rows in {time.monotonic() - began:,.1f} s on {predictor.device_type}")
    if "accepted" in names:
        log.info(f"{accepted:,} of them are accepted ({accepted / total:.0%})")
    if unanswered:
        log.info(f"{unanswered:,} of them have no text that the model can read, and so no answer")
