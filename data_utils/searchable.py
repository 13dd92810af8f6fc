"""Read files as documents to search, each with its file, its id and its pages.

What was read from a file is cached by the file's content, so nothing is written beside it.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import split_before

from data_utils.building.corpus_files import READERS_VERSION
from data_utils.building.hashing import Stamp, cached_hash, check_unchanged
from data_utils.building.progress import progress
from data_utils.readers.cells import cell_text, each_of, match_keys
from data_utils.readers.documents import guess_layout, read_paragraphs, unit_of
from data_utils.readers.extraction import extracted_texts
from data_utils.readers.paths import find_files
from data_utils.readers.reading import InputFile, ReadSettings, TextLayout, suffix_of
from data_utils.readers.records import is_empty, records
from data_utils.support.errors import UserError
from data_utils.support.files import cache_root, digest, file_sha256, write_text

log = logging.getLogger(__name__)

ID_KEYS = each_of("_id id doc_id query_id")
MAX_LISTED_FILES = 20
# A blank line in plain text ends a paragraph here, or every heading would be a document.
LAYOUTS: dict[TextLayout, TextLayout] = {"blocks": "file", "wrapped": "book"}


class SearchDocument(NamedTuple):
    file: str
    id: str | None  # A record's own.
    text: str
    page: int | None = None  # Each page of a PDF is a document. They are counted from 1.


def read_searchable(
    paths: Sequence[str], reading: ReadSettings, cache_dir: str | None = None
) -> list[SearchDocument]:
    """Return the documents in these files, folders and globs.

    What cannot be read is refused or, with `skip_bad_records`, named in a warning.
    """
    files = list(map(Stamp.of, find_files(paths)))
    cache, documents, problems = cache_root(cache_dir), [], []
    with progress("Reading", sum(file.size for file in files)) as bar:
        for file in files:
            name = file._replace(path=file.path.absolute()).name
            try:
                content = _cached_content(file, reading, cache)
            except UserError as error:
                content = {"documents": [], "problem": str(error).removeprefix(str(file.path))}
            documents += [SearchDocument(name, *row) for row in content["documents"]]
            problems += [file.name + content["problem"]] if content["problem"] else []
            bar.update(file.size)
    listed = "".join(f"\n  {problem}" for problem in problems[:MAX_LISTED_FILES])
    if not any(document.text for document in documents):
        raise UserError(f"there is no text to search in {', '.join(paths)}.{listed}")
    if problems and not reading.skip_bad_records:
        raise UserError(
            f"{len(problems):,} file(s) cannot be read in full. Fix them, or set skip_bad_records "
            f"to leave out what cannot be read.{listed}"
        )
    if problems:
        log.warning(f"All or part of {len(problems):,} file(s) is left out:{listed}")
    return documents


def _cached_content(stamp: Stamp, reading: ReadSettings, cache: Path) -> dict[str, Any]:
    """Return a file's documents, and its first bad record as the text that follows its name."""
    reading = reading.model_copy(update={"skip_bad_records": True})
    try:
        content_hash = cached_hash(cache, [stamp], partial(file_sha256, stamp.path))
    except OSError as error:
        raise UserError(f"{stamp.path} cannot be opened: {error.strerror}.") from None
    key = digest([READERS_VERSION, content_hash, suffix_of(stamp.path), reading.model_dump()])
    target = cache / "search" / "text" / key[:2] / f"{key}.json"
    with suppress(OSError, ValueError):
        return dict(json.loads(target.read_bytes()))
    file = InputFile(stamp.path, reading)
    documents = [(name, text.strip(), page) for name, text, page in _read(file)]
    more = f" It has {file.skipped:,} bad records." if file.skipped > 1 else ""
    content = {"documents": documents, "problem": file.skipped and f", {file.first_skipped}{more}"}
    check_unchanged([stamp])
    write_text(target, json.dumps(content))
    return content


def _read(file: InputFile) -> Iterator[tuple[str | None, str, int | None]]:
    """Yield the id, the text and the page of each document."""
    layout = guess_layout(file)
    if layout.kind == "pdf":
        for page, text in enumerate(extracted_texts(file, "pdf", by_page=True), 1):
            yield None, text, page
    elif layout.fields:
        for number, record in records(file, layout.kind):
            keys = match_keys(list(record), ID_KEYS)
            name = cell_text(record[keys[0]]) if keys else ""
            rows = [] if is_empty(record) else [(number, record)]
            for text in layout.fields.texts(file, rows, unit_of(layout.kind)):
                yield name or None, text, None
    else:
        if file.reading.text_layout == "auto":
            layout = replace(
                layout, text_layout=LAYOUTS.get(layout.text_layout, layout.text_layout)
            )
        for paragraphs in split_before(read_paragraphs(file, layout), lambda pair: pair[0]):
            yield None, "\n".join(text for _, text in paragraphs), None
