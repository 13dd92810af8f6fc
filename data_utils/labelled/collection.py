"""Documents, queries and judgements: a folder in BEIR's layout, or plain tables."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from data_utils.labelled.splits import Split, TaskFiles
from data_utils.readers.annotations import read_table
from data_utils.readers.cells import (
    Choices,
    cell_text,
    each_of,
    is_prose,
    match_keys,
    normalize_name,
)
from data_utils.readers.columns import BOOKKEEPING, LABEL_KEYS
from data_utils.readers.formats import format_of
from data_utils.readers.options import ExtraTask
from data_utils.readers.reading import InputFile, ReadSettings, Record
from data_utils.readers.records import is_empty, read_records
from data_utils.readers.table import Table
from data_utils.readers.text_pairs import (
    GRADE_KEYS,
    Judgement,
    pair_keys,
    read_grade,
    read_judgements,
)
from data_utils.searchable import ID_KEYS, SearchDocument, read_searchable
from data_utils.support.errors import UserError

RANKING_VERSION = 2  # Increase this when the same model would rank differently.
SAMPLE_ROWS = 20
TEXT_KEYS = each_of("text contents body document query")
QRELS_KEYS = (each_of("query-id qid query"), each_of("corpus-id doc-id document"), GRADE_KEYS)
# TREC's judgements have no header: a query, an unused column, a document and a grade.
TREC_LINE = re.compile(
    r"\s*(?P<query>\S+)[ \t]+Q?\d+[ \t]+(?P<document>\S+)[ \t]+(?P<grade>-?[\d.]+)\s*"
)


@dataclass
class Collection:
    """The documents to search: a file of records with ids, or a folder of any documents."""

    file: Path | None
    reading: ReadSettings
    more: dict[str, str] = field(default_factory=dict)  # Texts that a table holds, by their id.

    @property
    def documents(self) -> list[SearchDocument]:
        """In a folder, a document with no id of its own is named by its file's relative path."""
        more = (SearchDocument("", name, text) for name, text in self.more.items())
        return [*self._from_file, *more]

    @cached_property
    def ids(self) -> list[str]:
        return list(dict.fromkeys(str(document.id) for document in self.documents))

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in self.documents:
            digest.update(json.dumps([document.id, document.text]).encode())
        return digest.hexdigest()

    @cached_property
    def _from_file(self) -> list[SearchDocument]:
        if self.file and self.file.is_dir():
            root = self.file.absolute()
            with TemporaryDirectory() as scratch:
                documents = read_searchable([str(root)], self.reading, scratch)
            return [
                found._replace(id=found.id or Path(found.file).relative_to(root).as_posix())
                for found in documents
            ]
        rows = list(_texts_by_id(self.file, self.reading)) if self.file else []
        if len(dict(rows)) < len(rows):
            raise UserError(f"{self.file} gives two documents one id. Give each its own.")
        return [SearchDocument(str(self.file), name, text) for name, text in rows]


@dataclass(frozen=True)
class Queries(Split):
    """A label has the grades of a query's relevant documents. `source` is the `Collection`."""

    # For each query, the document that is the query itself, if any. It is never retrieved.
    own_ids: Sequence[str | None] = ()

    @cached_property
    def digest(self) -> str:
        inputs = [self.texts, self.labels, self.source.digest, self.own_ids, RANKING_VERSION]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def file_named(folder: Path, *stems: str) -> Path | None:
    """Return the first file that has one of these names, with any suffix."""
    files = sorted(filter(Path.is_file, folder.glob("*")))
    by_stem = {file.name.lower().partition(".")[0]: file for file in reversed(files)}
    return next((by_stem[stem] for stem in stems if stem in by_stem), None)


def _corpus_in(folder: Path) -> Path | None:
    subfolder = folder / "corpus"
    return file_named(folder, "corpus") or (subfolder if subfolder.is_dir() else None)


def beir_files(folder: Path) -> dict[str, Path]:
    """Return the judgement files of a folder in BEIR's layout, by role, or {} for any other.

    Training judgements stand in for a missing dev set. A lone set has the role of dev.
    """
    qrels = folder / "qrels"
    if not qrels.is_dir():
        return {}
    dev = file_named(qrels, "dev", "validation", "valid", "train")
    files = list(filter(None, [dev, file_named(qrels, "test")]))
    if not (files and _corpus_in(folder) and file_named(folder, "queries")):
        raise UserError(
            f"{folder} should hold corpus.jsonl, queries.jsonl and qrels/test.tsv, and lacks one."
        )
    return dict(zip(("dev", "test"), files, strict=False))


def is_search_table(path: Path, options: ExtraTask) -> bool:
    """Return whether a file clearly holds queries with their documents, and no label to predict."""
    if options.label_key or options.regression:
        return False
    try:
        records = [record for _, record in islice(_filled(path, options.reading), SAMPLE_ROWS)]
    except UserError:
        return False  # It may be a file of tags. If it is nothing, the other kinds say so.
    filled = (key for record in records for key, cell in record.items() if cell not in ("", None))
    present = list(dict.fromkeys(filled))
    keys = pair_keys(present)
    if not keys or match_keys(present, LABEL_KEYS):
        return False
    query, passage = map(normalize_name, keys[:2])
    # An answer of a word or two, such as yes or no, is a class.
    if passage == "answer" and not any(is_prose(row.get(keys[1])) for row in records):
        return False
    # Beside a title and a text, say, any further column may be the label.
    others = {
        normalize_name(key) for key in present if key not in keys and not BOOKKEEPING.fullmatch(key)
    }
    return others <= {"grade", "relevance"} or (query, passage) == ("query", "document")


def read_beir(folder: Path, paths: Mapping[str, Path], reading: ReadSettings) -> TaskFiles:
    collection = Collection(_corpus_in(folder), reading)
    queries = dict(_texts_by_id(cast(Path, file_named(folder, "queries")), reading))
    judgements = {role: _read_qrels(path, reading, queries) for role, path in paths.items()}
    return _search_task(paths, judgements, queries, collection, [], "BEIR's layout")


def read_plain(paths: Mapping[str, Path], options: ExtraTask) -> TaskFiles:
    """Read tables that name a document by its text or, beside a corpus file, by its id."""
    corpus = _corpus_in(Path(options.folder).expanduser()) if options.folder else None
    collection = Collection(corpus, options.reading)
    tables = {role: read_table(path, options) for role, path in paths.items()}
    rows = {}
    for role, table in tables.items():
        keys, rows[role] = read_judgements(table, options.text_keys, "text_keys")
    cells = {cell for some in rows.values() for row in some for cell in (row.passage, row.negative)}
    ids: dict[str, str] = {}
    for document in collection.documents:
        spellings = (document.text, document.text.replace("\n", " ", 1), str(document.id))
        ids |= {cell: str(document.id) for cell in spellings if cell in cells}
    for cell in sorted(cells - ids.keys() - {""}):
        if corpus and corpus.is_dir():
            raise UserError(
                f"{next(iter(paths.values()))} names the document {cell!r:.80}, which {corpus} "
                "lacks. Name each by its path within that folder."
            )
        if " " not in cell and cell.isascii() and any(map(str.isdigit, cell)):
            raise UserError(
                f"{next(iter(paths.values()))} names the document {cell!r:.40}, and its text is "
                "not found. Give a folder with this table as dev.csv, beside a corpus.jsonl that "
                "has each document's _id and text."
            )
        ids[cell] = hashlib.sha256(cell.encode(errors="replace")).hexdigest()[:12]
        collection.more[ids[cell]] = cell
    notes = [note for table in tables.values() for note in table.notes]
    if not corpus:
        notes.append(f"only the table's own {len(ids):,} documents are searched.")
    by_id = {role: [row._replace(passage=ids[row.passage]) for row in rows[role]] for role in rows}
    source = "; ".join([f"columns: {', '.join(keys)}", *map(Table.describe, tables.values())])
    return _search_task(paths, by_id, {}, collection, notes, source)


def _search_task(
    paths: Mapping[str, Path],
    judgements: Mapping[str, Iterable[Judgement]],
    texts: Mapping[str, str],
    collection: Collection,
    notes: list[str],
    source: str,
) -> TaskFiles:
    """Build the sets. `texts` has the queries by id, unless the judgements hold their texts.

    Queries with no relevant document are left out, since no ranking can be wrong for them.
    """
    ids = set(collection.ids)
    namesakes = {item.id: item.text for item in collection.documents if item.id in texts}
    splits: dict[str, Split] = {}
    for role, path in paths.items():
        grades: dict[str, dict[str, float]] = {}
        for row in judgements[role]:
            grades.setdefault(row.query, {})[row.passage] = row.grade
        relevant = {
            query: {name: grade for name, grade in judged.items() if grade > 0}
            for query, judged in grades.items()
            if max(judged.values()) > 0
        }
        named = {name for judged in relevant.values() for name in judged}
        if not named & ids:
            raise UserError(
                f"{path} marks no document of {collection.file} as relevant. Check the ids."
            )
        if named - ids:
            notes.append(f"{len(named - ids):,} document(s) of {path.name} are not in the corpus.")
        if skipped := len(grades) - len(relevant):
            notes.append(f"skipped {skipped:,} queries of {path.name} with no relevant document.")
        # BEIR drops every document with the query's id, but in many collections both are simply
        # numbered from 1. So the document must also hold the query's text.
        own_ids = [
            query
            if query in namesakes and query not in judged and _holds(namesakes[query], texts[query])
            else None
            for query, judged in relevant.items()
        ]
        queries: list[tuple[str, ...]] = [(texts.get(query, query),) for query in relevant]
        labels = list(relevant.values())
        splits[role] = Queries([path], queries, labels, skipped, collection, own_ids=own_ids)
    return TaskFiles(
        "search", splits, None, (), (), notes, f"search; {len(ids):,} documents; {source}"
    )


def _holds(document: str, query: str) -> bool:
    return " ".join(query.split()) in " ".join(document.split())


def _read_qrels(
    path: Path, reading: ReadSettings, queries: Mapping[str, str]
) -> Iterator[Judgement]:
    file, rows = InputFile(path, reading), _filled(path, reading)
    if format_of(file) in ("text", "csv") and TREC_LINE.fullmatch(
        file.head.lstrip().partition("\n")[0]
    ):
        lines = ((line, TREC_LINE.fullmatch(text)) for line, text in file.lines() if text.strip())
        rows = ((line, match.groupdict() if match else {}) for line, match in lines)
    for line, row in rows:
        query, document, grade = (_cell(row, keys) for keys in QRELS_KEYS)
        if not query or not document:
            raise UserError(
                f"{path}, line {line}: there is no query-id or no corpus-id. The file should have "
                "the header query-id, corpus-id and score, or else TREC's four columns."
            )
        if query not in queries:
            raise UserError(f"{path} judges the query {query!r:.40}, which the queries file lacks.")
        yield Judgement(query, document, read_grade(grade, path, line), "")


def _texts_by_id(path: Path, reading: ReadSettings) -> Iterator[tuple[str, str]]:
    for line, record in _filled(path, reading):
        name = _cell(record, ID_KEYS)
        if not name or not match_keys(list(record), TEXT_KEYS):
            raise UserError(f"{path}, line {line}: the record should have an _id and a text.")
        text = "\n".join([_cell(record, [("title",)]), _cell(record, TEXT_KEYS)]).strip()
        yield name, text.encode(errors="replace").decode()


def _filled(path: Path, reading: ReadSettings) -> Iterator[tuple[int, Record]]:
    return (row for row in read_records(path, reading) if not is_empty(row[1]))


def _cell(record: Record, choices: Choices) -> str:
    keys = choices[0] if choices[0][0] in record else match_keys(list(record), choices)
    return cell_text(record[keys[0]]) if keys else ""
