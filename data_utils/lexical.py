"""Lexical search: BM25, and latent semantic analysis (LSA) over the same stems."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import Stemmer
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

K1, B = 1.5, 0.75  # BM25's term frequency saturation and length normalisation.
LSA_WIDTH = 128
STEMMER = Stemmer.Stemmer("english")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]{{2,}}")
# Lucene's list, with which the published scores of BM25 are measured.
STOP_WORDS = re.compile(
    "an|and|are|as|at|be|but|by|for|if|in|into|is|it|no|not|of|on|or|such|that|the|their|then|"
    "there|these|they|this|to|was|will|with"
)


class LexicalIndex:
    """Score queries against a fixed set of documents."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._counter = CountVectorizer(analyzer=stems, dtype=np.float32)
        self._counts = self._counter.fit_transform(documents)
        lengths = np.asarray(self._counts.sum(1)).ravel()
        idf = inverse_document_frequency(self._counts)
        self._weights = _bm25_weights(self._counts, lengths / lengths.mean(), idf).T.tocsr()

    def count(self, queries: Iterable[str]) -> sparse.csr_matrix:
        """Return the stem counts, (queries, stems), that `bm25` and `lsa` take."""
        return self._counter.transform(queries)

    def bm25(self, queries: sparse.csr_matrix) -> np.ndarray:
        """Return the BM25 scores, (queries, documents)."""
        return (queries @ self._weights).toarray()

    def lsa(self, queries: sparse.csr_matrix) -> np.ndarray:
        """Return the cosine similarities, (queries, documents)."""
        words, documents = self._lsa_vectors
        return normalize(queries.log1p() @ words) @ documents.T

    @cached_property
    def _lsa_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        words = lsa_word_vectors(self._counts, LSA_WIDTH)
        return words, normalize(self._counts.log1p() @ words)


def stems(text: str) -> list[str]:
    """Return a text's English stems. Words of other languages mostly stay unchanged."""
    words = [word for word in WORD.findall(text.lower()) if not STOP_WORDS.fullmatch(word)]
    return list(STEMMER.stemWords(words)) or [""]  # A vocabulary may not be empty.


def bm25_in_pieces(
    queries: list[str], pieces: Callable[[], Iterable[list[str]]]
) -> Iterator[np.ndarray]:
    """Yield BM25 scores, (queries, documents), for each chunk. `pieces` is iterated twice."""
    counter = CountVectorizer(analyzer=list, dtype=np.float32)
    query_counts = counter.fit_transform(map(stems, queries))
    frequencies = np.zeros(query_counts.shape[1])
    documents = words = 0
    for texts in pieces():
        piece = list(map(stems, texts))
        frequencies += counter.transform(piece).getnnz(0)
        documents += len(piece)
        words += sum(map(len, piece))
    idf = _idf(frequencies, documents)
    for texts in pieces():
        piece = list(map(stems, texts))
        lengths = np.array(list(map(len, piece))) * documents / words
        yield (query_counts @ _bm25_weights(counter.transform(piece), lengths, idf).T).toarray()


def inverse_document_frequency(counts: sparse.csr_matrix) -> np.ndarray:
    """Return each word's IDF, given counts of shape (documents, words)."""
    return _idf(counts.getnnz(0), counts.shape[0])


def lsa_word_vectors(counts: sparse.csr_matrix, width: int) -> np.ndarray:
    """Return word vectors, (words, width), whose sum over a text is its LSA embedding."""
    idf = inverse_document_frequency(counts)
    weighted = normalize(counts.log1p() @ sparse.diags(idf))
    _, _, topics = randomized_svd(weighted, width, n_iter=3, random_state=0)
    vectors = topics.T * idf[:, None]
    return np.pad(vectors, [(0, 0), (0, width - len(topics))]).astype(np.float32)


def _idf(frequencies: np.ndarray, documents: int) -> np.ndarray:
    return np.log1p((documents - frequencies + 0.5) / (frequencies + 0.5)).astype(np.float32)


def _bm25_weights(
    counts: sparse.csr_matrix, relative_lengths: np.ndarray, idf: np.ndarray
) -> sparse.csr_matrix:
    half_saturation = K1 * (1 - B + B * relative_lengths)
    weights = counts.copy()
    weights.data /= counts.data + np.repeat(half_saturation, np.diff(counts.indptr))
    weights.data *= idf[counts.indices]
    return weights
