"""Documents, queries and judgements: a folder in BEIR's layout, or plain tables."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from data_utils.readers.labelled import BOOKKEEPING, LABEL_KEYS, PROSE, match_keys, plain
from data_utils.readers.options import ExtraTask
from data_utils.readers.reading import ReadSettings, Record
from data_utils.readers.tables import read_records
from data_utils.readers.text_pairs import (
    GRADE_KEYS,
    first_key,
    pair_keys,
    read_grade,
    read_judgements,
)
from data_utils.support.errors import UserError
from glue_eval.splits import Split

DOCUMENTS_AT_ONCE = 2048
SAMPLE_ROWS = 20
ID_KEYS = ("_id", "id", "doc_id", "query_id")
TEXT_KEYS = ("text", "contents", "body", "document", "query")
QRELS_KEYS = (("query-id", "qid", "query"), ("corpus-id", "doc-id", "document"), GRADE_KEYS)

Grades = dict[str, dict[str, float]]  # By the query, and then by the document's id.


@dataclass
class Collection:
    """The documents to search. A file's are read again for each search, and never held."""

    file: Path | None
    reading: ReadSettings
    more: dict[str, str] = field(default_factory=dict)  # Texts that a table holds, by their id.

    def documents(self) -> Iterator[tuple[str, str]]:
        """Yields each id with its text."""
        if self.file:
            yield from _texts_by_id(self.file, self.reading)
        yield from self.more.items()

    def pieces(self) -> Iterator[list[str]]:
        """Yields the texts, some at a time, in the order of `ids`."""
        texts = (text for _, text in self.documents())
        while piece := list(islice(texts, DOCUMENTS_AT_ONCE)):
            yield piece

    @cached_property
    def ids(self) -> list[str]:
        return [name for name, _ in self.documents()]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in self.documents():
            digest.update(json.dumps(document).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Queries(Split):
    """A label has the grades of a query's relevant documents. `source` is the `Collection`."""

    @cached_property
    def digest(self) -> str:
        content = json.dumps([self.texts, self.labels, self.source.digest])
        return hashlib.sha256(content.encode()).hexdigest()


class Found(NamedTuple):
    splits: dict[str, Split]  # By role: dev, and perhaps test.
    notes: list[str]


def file_named(folder: Path, *stems: str) -> Path | None:
    """The first file that has one of these names, with any ending."""
    files = sorted(filter(Path.is_file, folder.glob("*")))
    by_stem = {file.name.lower().partition(".")[0]: file for file in reversed(files)}
    return next((by_stem[stem] for stem in stems if stem in by_stem), None)


def beir_files(folder: Path) -> dict[str, Path]:
    """The judgements in a folder of BEIR's layout, by role. It is empty for any other folder.

    Training judgements stand in for a missing dev set. A lone set has the role of dev.
    """
    qrels = folder / "qrels"
    if not qrels.is_dir():
        return {}
    dev = file_named(qrels, "dev", "validation", "valid", "train")
    files = list(filter(None, [dev, file_named(qrels, "test")]))
    if not (files and file_named(folder, "corpus") and file_named(folder, "queries")):
        raise UserError(
            f"{folder} should hold corpus.jsonl, queries.jsonl and qrels/test.tsv, and lacks one."
        )
    return dict(zip(("dev", "test"), files, strict=False))


def is_search_table(path: Path, options: ExtraTask) -> bool:
    """Whether a file plainly holds queries with their documents, and no label to predict."""
    if options.label_key or options.regression:
        return False
    try:
        records = [record for _, record in islice(read_records(path, options.reading), SAMPLE_ROWS)]
    except UserError:
        return False  # It may be a file of tags. If it is nothing, the other kinds say so.
    filled = (key for record in records for key, cell in record.items() if cell not in ("", None))
    present = list(dict.fromkeys(filled))
    keys = pair_keys(present)
    if not keys or match_keys(present, LABEL_KEYS):
        return False
    query, passage = map(plain, keys[:2])
    # An answer of a word or two, such as yes or no, is a class.
    if passage == "answer" and not any(PROSE.search(str(one.get(keys[1]))) for one in records):
        return False
    # Beside a title and a text, say, any further column may be the label.
    others = {plain(key) for key in present if key not in keys and not BOOKKEEPING.fullmatch(key)}
    return others <= {"grade", "relevance"} or (query, passage) == ("query", "document")


def read_beir(folder: Path, paths: Mapping[str, Path], reading: ReadSettings) -> Found:
    collection = Collection(file_named(folder, "corpus"), reading)
    queries_file = file_named(folder, "queries")
    assert queries_file
    queries = dict(_texts_by_id(queries_file, reading))
    found = Found({}, [])
    for role, path in paths.items():
        grades = _read_qrels(path, reading)
        for name in grades.keys() - queries.keys():
            raise UserError(f"{path} judges the query {name!r:.40}, which {queries_file} lacks.")
        texts = [queries[name] for name in grades]
        found.splits[role] = _queries(path, texts, list(grades.values()), collection, found.notes)
    return found


def read_plain(paths: Mapping[str, Path], options: ExtraTask) -> Found:
    """A row names its document by its text or, if the folder has a corpus file, by its id."""
    corpus = file_named(Path(options.folder).expanduser(), "corpus") if options.folder else None
    collection = Collection(corpus, options.reading)
    rows = {
        role: read_judgements(path, options.reading, options.text_keys, "text_keys")
        for role, path in paths.items()
    }
    cells = {cell for some in rows.values() for row in some for cell in (row.passage, row.negative)}
    ids: dict[str, str] = {}
    for name, text in collection.documents():
        ids |= {cell: name for cell in (text, name) if cell in cells}
    for cell in sorted(cells - ids.keys() - {""}):
        if " " not in cell and cell.isascii() and any(map(str.isdigit, cell)):
            raise UserError(
                f"{next(iter(paths.values()))} names the document {cell!r:.40}, and its text is "
                "not found. Give a folder with this table as dev.csv, beside a corpus.jsonl that "
                "has each document's _id and text."
            )
        ids[cell] = hashlib.sha256(cell.encode(errors="replace")).hexdigest()[:12]
        collection.more[ids[cell]] = cell
    found = Found({}, [])
    if not corpus:
        found.notes.append(f"only the table's own {len(ids):,} documents are searched.")
    for role, path in paths.items():
        grades: Grades = {}
        for row in rows[role]:
            grades.setdefault(row.query, {})[ids[row.passage]] = row.grade
        labels = list(grades.values())
        found.splits[role] = _queries(path, list(grades), labels, collection, found.notes)
    return found


def _queries(
    path: Path, texts: list[str], grades: list[dict[str, float]], of: Collection, notes: list[str]
) -> Queries:
    """Leaves out the queries that have no relevant document, since no ranking can be wrong."""
    ids = set(of.ids)
    if len(ids) < len(of.ids):
        raise UserError(f"{of.file} gives two documents one id. Give each its own.")
    relevant = [{name: grade for name, grade in one.items() if grade > 0} for one in grades]
    named = {name for one in relevant for name in one}
    if not named & ids:
        raise UserError(f"{path} marks no document of {of.file} as relevant. Check the ids.")
    if named - ids:
        notes.append(f"{len(named - ids):,} document(s) of {path.name} are not in the corpus.")
    kept: list[tuple[str, ...]] = [
        (text,) for text, one in zip(texts, relevant, strict=True) if one
    ]
    skipped = len(texts) - len(kept)
    if skipped:
        notes.append(f"skipped {skipped:,} queries of {path.name} with no relevant document.")
    return Queries([path], kept, list(filter(None, relevant)), skipped, of)


def _read_qrels(path: Path, reading: ReadSettings) -> Grades:
    grades: Grades = {}
    for line, record in read_records(path, reading):
        query, document, grade = (_cell(record, names) for names in QRELS_KEYS)
        if not query or not document:
            raise UserError(
                f"{path}, line {line}: there is no query-id or no corpus-id. The file should "
                "begin with a header: query-id, corpus-id and score."
            )
        grades.setdefault(query, {})[document] = read_grade(grade, path, line)
    return grades


def _texts_by_id(path: Path, reading: ReadSettings) -> Iterator[tuple[str, str]]:
    for line, record in read_records(path, reading):
        name = _cell(record, ID_KEYS)
        if not name or not first_key(list(record), TEXT_KEYS):
            raise UserError(f"{path}, line {line}: the record should have an _id and a text.")
        yield name, f"{_cell(record, ('title',))} {_cell(record, TEXT_KEYS)}".strip()


def _cell(record: Record, names: tuple[str, ...]) -> str:
    key = names[0] if names[0] in record else first_key(list(record), names)
    cell = record.get(key or "")
    return "" if cell is None else str(cell).strip()
