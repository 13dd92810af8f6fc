"""Lexical search: BM25, and latent semantic analysis (LSA) over the same stems."""

import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import regex
import Stemmer
from scipy import sparse

from data_utils.readers.cells import UNSPACED

K1, B = 1.5, 0.75  # BM25's term frequency saturation and length normalisation.
LSA_WIDTH = 128
STEM_LISTS = pa.large_list(pa.large_string())
# In the regex library, unlike in re, \w includes combining marks, such as Hindi's vowel signs.
WORD = regex.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]{{2,}}")
# Lucene's list, with which the published scores of BM25 are measured.
STOP_WORDS = regex.compile(
    "an|and|are|as|at|be|but|by|for|if|in|into|is|it|no|not|of|on|or|such|that|the|their|then|"
    "there|these|they|this|to|was|will|with"
)


class LexicalIndex:
    """Scores queries against a fixed set of documents, given as an Arrow array of their stems."""

    def __init__(self, documents: pa.LargeListArray) -> None:
        coded = documents.flatten().dictionary_encode()
        self._columns = {stem: at for at, stem in enumerate(coded.dictionary.to_pylist())}
        self._counts = self._matrix(np.array(coded.indices), np.array(documents.offsets))
        lengths = np.diff(documents.offsets)
        half_saturation = K1 * (1 - B + B * lengths / (lengths.mean() or 1))
        weights = self._counts.copy()
        weights.data /= weights.data + np.repeat(half_saturation, np.diff(weights.indptr))
        self._idf = inverse_document_frequency(self._counts)
        weights.data *= self._idf[weights.indices]
        self._postings = weights.T.tocsr()

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> Self:
        return cls(pa.array(map(stems, texts), STEM_LISTS))

    def count(self, queries: Iterable[str]) -> sparse.csr_array:
        """Return the stem counts, (queries, stems), that `bm25` and `lsa` take."""
        known = self._columns
        rows = [[known[stem] for stem in stems(query) if stem in known] for query in queries]
        columns = np.array([column for row in rows for column in row], np.int32)
        return self._matrix(columns, np.cumsum([0, *map(len, rows)]))

    def bm25(self, queries: sparse.csr_array) -> np.ndarray:
        """Return the BM25 scores, (queries, documents)."""
        used = np.unique(queries.indices)
        return queries[:, used].toarray() @ self._postings[used]

    def tfidf(self, documents: np.ndarray) -> sparse.csr_array:
        """Return the TF-IDF vectors, of length 1, of the documents with these indices."""
        rows = self._counts[documents]
        rows.data = np.log1p(rows.data) * self._idf[rows.indices]
        rows.data /= np.repeat(np.sqrt((rows * rows).sum(1)), np.diff(rows.indptr))
        return rows

    def lsa(self, queries: sparse.csr_array) -> np.ndarray:
        """Return the cosine similarities, (queries, documents)."""
        words, documents = self._lsa_vectors
        return unit_rows(queries.log1p() @ words) @ documents.T

    @cached_property
    def _lsa_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        words = lsa_word_vectors(self._counts, LSA_WIDTH)
        return words, unit_rows(self._counts.log1p() @ words)

    def _matrix(self, columns: np.ndarray, offsets: np.ndarray) -> sparse.csr_array:
        """Count the stems of each text, given all their columns and where each text starts."""
        shape = len(offsets) - 1, max(len(self._columns), 1)
        offsets = offsets.astype(np.int32 if len(columns) < 2**31 else np.int64)
        counts = sparse.csr_array((np.ones(len(columns), np.float32), columns, offsets), shape)
        counts.sum_duplicates()
        return counts


def stems(text: str) -> list[str]:
    """Return a text's English stems. Words of other languages mostly stay unchanged."""
    words = WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    # A stemmer must not be shared between threads, and a new one is cheap.
    stemmer = Stemmer.Stemmer("english", 0)
    return list(stemmer.stemWords([word for word in words if not STOP_WORDS.fullmatch(word)]))


def inverse_document_frequency(counts: sparse.csr_array) -> np.ndarray:
    """Return each word's IDF, given counts of shape (documents, words)."""
    documents, words = counts.shape
    frequencies = np.bincount(counts.indices, minlength=words)
    return np.log1p((documents - frequencies + 0.5) / (frequencies + 0.5)).astype(np.float32)


def lsa_word_vectors(counts: sparse.csr_array, width: int) -> np.ndarray:
    """Return word vectors, (words, width), whose sum over a text is its LSA embedding."""
    # scikit-learn takes a second to import, and a search does not need it.
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    idf = inverse_document_frequency(counts)
    weighted = normalize(counts.log1p() @ sparse.diags(idf))
    _, _, topics = randomized_svd(weighted, width, n_iter=3, random_state=0)
    vectors = topics.T * idf[:, None]
    return np.pad(vectors, [(0, 0), (0, width - len(topics))]).astype(np.float32)


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector to length 1. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
