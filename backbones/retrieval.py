"""Cut documents into passages, encode them, and rank them for a query.

`search`, `predict` and the score of a search task all use this one index. Its passages are cached
by their text and the model, so only new text is ever encoded, and an interrupted build resumes.
"""

import logging
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from more_itertools import split_when

from backbones.text_encoder import TextEncoder
from data_utils.building.progress import progress
from data_utils.lexical import STEM_LISTS, LexicalIndex, stems, unit_rows
from data_utils.searchable import SearchDocument
from data_utils.support.errors import UserError
from data_utils.support.files import atomic_write, cache_root, digest

log = logging.getLogger(__name__)

VERSION = 1  # Increase this when the same text would give other passages or stems.
GROUP_CHARS = 100_000  # The mean size of a group of documents that is cached as one file.

# These were chosen on Cranfield and on SciFact's training queries. See docs/results.md.
DENSE_WEIGHT = 1.5  # Relative to BM25.
CANDIDATES = 100  # The passages that feedback reorders.
FEEDBACK_TEMPERATURE = 0.05  # A hit that is 5% behind the best counts 1/e as much as it.
WORD_FEEDBACK, VECTOR_FEEDBACK = 1.5, 0.5


class SearchIndex:
    """Passages with their vectors and stems.

    Args:
        passages: The columns `text`, `stems`, and `document`, which indexes `documents`.
        vectors: (passages, width). Their dot products with a query's vector rank them.
    """

    def __init__(
        self, documents: Sequence[SearchDocument], passages: pa.Table, vectors: np.ndarray
    ) -> None:
        self.places = [(document.file, document.page, document.id) for document in documents]
        self.owners = passages["document"].to_numpy()
        self.texts = passages["text"].combine_chunks()
        self.lexical = LexicalIndex(passages["stems"].combine_chunks())
        self.vectors = vectors

    @classmethod
    def build(
        cls, embedder: TextEncoder, documents: Sequence[SearchDocument], cache_dir: str | None
    ) -> Self:
        """Index the documents. Only those that are not in the cache are encoded."""
        folder = cache_root(cache_dir) / "search" / digest([VERSION, embedder.pooling_key])
        groups = [[item.text for item in group] for group in split_when(documents, _ends_group)]
        files = [folder / key[:2] / f"{key}.arrow" for key in map(digest, groups)]
        sizes = [sum(map(len, texts)) for texts in groups]
        new = {file: size for file, size in zip(files, sizes, strict=True) if not file.exists()}
        if new:
            log.info(f"Indexing {sum(new.values()):,} characters of new text, in {folder.parent}")
        tables, vectors, first = [], [], 0
        with progress("Indexing", sum(new.values())) as bar:
            for texts, file in zip(groups, files, strict=True):
                table = _cached_passages(embedder, texts, file)
                if len(table):
                    pooled = table["pooled"].combine_chunks().flatten().to_numpy()
                    found = embedder.finish(pooled.reshape(len(table), -1))
                    vectors.append(embedder.comparable(found))
                    owners = pa.array(table["document"].to_numpy() + first)
                    tables.append(table.select(["text", "stems"]).append_column("document", owners))
                first += len(texts)
                bar.update(new.pop(file, 0))
        if not tables:
            raise UserError("the documents hold no text that this model can read.")
        return cls(documents, pa.concat_tables(tables), np.concatenate(vectors))

    def passage(self, number: int) -> dict[str, Any]:
        file, page, name = self.places[self.owners[number]]
        return {"file": file, "page": page, "id": name, "text": self.texts[number].as_py()}

    def scores(
        self, query: str, vector: np.ndarray, excluded: np.ndarray | slice = slice(0)
    ) -> np.ndarray:
        """Return each passage's score, or minus infinity if it is `excluded` or cannot match.

        BM25's and the vectors' scores are added. The best passages then gain from being similar to
        the very best, which is pseudo-relevance feedback.
        """
        [bm25] = self.lexical.bm25(self.lexical.count([query]))
        scores = _standardised(bm25) + DENSE_WEIGHT * _standardised(self.vectors @ vector)
        scores[excluded] = -np.inf
        scores /= max(scores.max(), 1e-6)
        if not vector.any():
            scores[bm25 == 0] = -np.inf
        if len(candidates := best_first(scores, CANDIDATES)):
            scores[candidates] += self._feedback(candidates, scores[candidates])
        return scores

    def _feedback(self, candidates: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return each candidate's bonus for being similar to the best ones. None is negative."""
        weights = np.exp((scores - scores[0]) / FEEDBACK_TEMPERATURE)
        weights /= weights.sum()
        words = self.lexical.tfidf(candidates)
        # Centring removes what all candidates share, which would only repeat the query.
        vectors = unit_rows(self.vectors[candidates] - self.vectors[candidates].mean(0))
        bonus = WORD_FEEDBACK * (words @ (weights @ words))
        bonus += VECTOR_FEEDBACK * (vectors @ (weights @ vectors))
        return bonus - bonus.min()


def query_vectors(embedder: TextEncoder, queries: Sequence[str]) -> np.ndarray:
    """Return the queries' vectors. One is zero if the model knows none of the query's words."""
    vectors = embedder.encode(queries, "query")
    vectors[[embedder.is_blank(vector, "query") for vector in vectors]] = 0
    return embedder.comparable(vectors)


def best_first(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest finite scores. Ties keep their order."""
    count = min(count, len(scores))
    found = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    found = found[np.argsort(-scores[found], kind="stable")[:count]]
    return found[scores[found] > -np.inf]


def _standardised(scores: np.ndarray) -> np.ndarray:
    """Return z-scores. A rare exact match stands far out, and so outweighs a vague similarity."""
    return (scores - scores.mean()) / max(scores.std(), 1e-6)


def _ends_group(document: SearchDocument, following: SearchDocument) -> bool:
    """Groups end where the content says, so that an edit changes only the group that it is in."""
    is_boundary = zlib.crc32(document.text.encode()) % GROUP_CHARS < len(document.text)
    return is_boundary or document.file != following.file


def _cached_passages(embedder: TextEncoder, texts: list[str], file: Path) -> pa.Table:
    """Return the passages of these texts from `file`, which is written if missing or damaged."""
    with suppress(OSError, pa.ArrowInvalid):
        return pa.ipc.open_file(file.read_bytes()).read_all()
    rows = [(at, passage) for at, text in enumerate(texts) for passage in embedder.passages(text)]
    passages = [passage for _, passage in rows]
    pooled: Any = []
    if passages:
        pooled = embedder.pool(embedder.rows(embedder.tokenize(passages, "document")))
    columns = {
        "document": pa.array([at for at, _ in rows], pa.int64()),
        "text": pa.array(passages, pa.large_string()),
        "stems": pa.array(map(stems, passages), STEM_LISTS),
        "pooled": pa.array(list(pooled), pa.list_(pa.float32())),
    }
    table = pa.table(columns)
    with atomic_write(file) as draft, pa.ipc.new_file(draft, table.schema) as writer:
        writer.write_table(table)
    return table
