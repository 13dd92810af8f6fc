"""Labels a file of any size: its rows in order, with all their columns and then the answers."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pyarrow as pa
from pydantic import Field
from tqdm import tqdm

from data_utils.readers import labelled, tagged
from data_utils.readers.options import Decoding
from data_utils.readers.reading import DataFormat, ReadSettings, Record
from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.options import CommaList, setting, validate
from glue_eval.kinds import kind_named
from glue_eval.serving.finding import description_of, find_served
from glue_eval.serving.inputs import InputTable
from glue_eval.serving.outputs import writer_for

if TYPE_CHECKING:
    from glue_eval.serving.predictor import Predictor

log = logging.getLogger(__name__)

ENTITY = pa.struct(
    {
        "text": pa.string(),
        "type": pa.string(),
        "start": pa.int64(),
        "end": pa.int64(),
        "confidence": pa.float64(),
    }
)
# A column's type in Parquet goes by its name, or else by that of its values in Python.
TYPES: dict[object, Any] = {
    "entities": pa.list_(ENTITY),
    "embedding": pa.list_(pa.float32()),
    str: pa.string(),
    float: pa.float64(),
    list: pa.list_(pa.string()),
}


class PredictSettings(Decoding):
    text_keys: Annotated[list[str], CommaList] | None = setting(
        None,
        "The one or two columns of text; by default those that the model was trained on",
        min_length=1,
        max_length=2,
    )
    role: Literal["document", "query"] = setting(
        "document", "What the texts are, for an embedder that has a prompt for each"
    )
    data_format: DataFormat = setting("auto", "What the file is, if its name does not say")
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = setting(
        "auto", "cpu, cuda, cuda:N, mps, or a GPU if there is one"
    )
    cache_dir: str | None = setting(None, "Where hub downloads go")


def label_file(model: str | Path, source: Path, to: Path, settings: PredictSettings) -> None:
    """Write `to`. All that could be wrong with the files is found before the model is loaded."""
    writer_for(to)
    if to.is_dir() or (to.exists() and source.exists() and to.samefile(source)):
        raise UserError(f"{to} is a folder, or the input itself. Give --to a new file.")
    if to.is_symlink() or (to.exists() and not ownership.is_ours(to)):
        raise UserError(
            f"{to} was not written by this program, or has been changed since, so it is not "
            "replaced. Give --to another name."
        )
    folder = find_served(model, settings.cache_dir)
    table, keys = _open(source, description_of(folder), settings)

    from glue_eval.serving.predictor import predictor_for

    predictor = predictor_for(folder, settings.device, settings.role)
    [example] = predictor.answer([["a"] * len(keys)])
    names = {name: _unused_name(name, table.types) for name in example}
    added = {names[name]: TYPES.get(name, TYPES.get(type(example[name]))) for name in example}
    log.info("Reading %s, and adding %s", " and ".join(keys), " and ".join(added))
    # Excel needs the byte-order mark to know UTF-8, and it writes one itself.
    is_marked = table.format == "xlsx" or table.file.head_bytes.startswith(b"\xef\xbb\xbf")
    write = writer_for(to, "utf-8-sig" if is_marked else "utf-8")
    with ownership.writing_file(to) as draft:
        write(draft, table.types | added, _answered(table, keys, predictor, names))


def _open(
    source: Path, task: Mapping[str, Any] | None, settings: PredictSettings
) -> tuple[InputTable, list[str]]:
    """The file, and its columns of text. An embedder has no `task`."""
    tags = task is not None and kind_named(task["kind"]).takes_words
    choices: list[Sequence[str]]
    if task is None:
        choices = [("title", "text"), ("text",), ("sentence",), ("query",)]
    elif tags:
        choices = [task["columns"][:1] or ["text"], *tagged.WORD_KEYS]
    else:
        own = task["columns"]
        choices = [keys for keys in [own, *labelled.TEXT_KEYS] if len(own) in (0, len(keys))]
        choices = list(filter(None, choices))
    if settings.text_keys:
        if task and (tags or task["columns"]) and len(settings.text_keys) != len(choices[0]):
            raise UserError(
                f"the model reads {len(choices[0])} text(s) of each row. Give --text-keys as many."
            )
        choices = [settings.text_keys]
    is_known = settings.text_keys or (task and task["columns"])
    reading = settings.model_dump(include=set(ReadSettings.model_fields))
    reading["text_key"] = choices[0][0] if is_known else None  # It helps to find the header.
    table = InputTable(source, validate(ReadSettings, reading), takes_words=tags)
    keys = labelled.match_keys(list(table.types), choices)
    if not keys and len(table.types) == 1 and not (is_known and len(choices[0]) == 2):
        keys = None if settings.text_keys else list(table.types)
    if not keys:
        wanted = " with ".join(map(repr, choices[0])) if is_known else "of text"
        raise UserError(
            f"{source} has no column {wanted}. Its columns are: {', '.join(table.types):.300}. "
            "Name the text's with --text-keys."
        )
    table.require_text(keys)
    return table, keys


def _unused_name(name: str, taken: Mapping[str, Any]) -> str:
    """The user's own column of that name stays as it is."""
    folded = set(map(str.casefold, taken))
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(one for one in names if one not in folded)


def _answered(
    table: InputTable, keys: Sequence[str], predictor: "Predictor", names: Mapping[str, str]
) -> Iterator[list[Record]]:
    began = time.monotonic()
    without_text = 0
    with tqdm(total=table.rows, unit="row", leave=False, disable=None) as bar:
        for rows in table.chunks():
            answers = predictor.answer([[row.get(key) for key in keys] for row in rows])
            without_text += answers.count({})
            for row, answer in zip(rows, answers, strict=True):
                row.update({column: answer.get(name) for name, column in names.items()})
            yield rows
            bar.update(len(rows))
    if without_text == table.rows:
        raise UserError(
            f"{table.file.path}: '{keys[0]}' is empty in every row. Name the text's column with "
            "--text-keys."
        )
    seconds = time.monotonic() - began
    log.info(f"{table.rows:,} rows in {seconds:,.1f} s on {predictor.device.type}")
    if without_text:
        log.info(f"{without_text:,} of them have no text, and so no answer")
