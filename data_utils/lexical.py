"""Search by words alone: BM25, and latent semantic analysis (LSA) of the same stems."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import Stemmer
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

K1, B = 1.5, 0.75  # BM25's saturation of a word's count, and its allowance for a text's length.
LSA_WIDTH = 128
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]{{2,}}")
# Lucene's list, with which the published scores of BM25 are measured.
STOP_WORDS = re.compile(
    "an|and|are|as|at|be|but|by|for|if|in|into|is|it|no|not|of|on|or|such|that|the|their|then|"
    "there|these|they|this|to|was|will|with"
)


class LexicalIndex:
    """Scores queries against documents. Stems are English; other words mostly stay whole."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._stemmer = Stemmer.Stemmer("english")
        self._counter = CountVectorizer(analyzer=self._stems, dtype=np.float32)
        self._counts = self._counter.fit_transform(documents)
        self._weights = _bm25_weights(self._counts).T.tocsr()

    def count(self, queries: Iterable[str]) -> sparse.csr_matrix:
        """Returns (queries, stems), which `bm25` and `lsa` take."""
        return self._counter.transform(queries)

    def bm25(self, queries: sparse.csr_matrix) -> np.ndarray:
        """Returns the scores, (queries, documents)."""
        return (queries @ self._weights).toarray()

    def lsa(self, queries: sparse.csr_matrix) -> np.ndarray:
        """Returns the cosines, (queries, documents)."""
        stems, documents = self._lsa_vectors
        return normalize(queries.log1p() @ stems) @ documents.T

    @cached_property
    def _lsa_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        stems = lsa_word_vectors(self._counts, LSA_WIDTH)
        return stems, normalize(self._counts.log1p() @ stems)

    def _stems(self, text: str) -> list[str]:
        words = [word for word in WORD.findall(text.lower()) if not STOP_WORDS.fullmatch(word)]
        return list(self._stemmer.stemWords(words)) or [""]  # A vocabulary may not be empty.


def inverse_document_frequency(counts: sparse.csr_matrix) -> np.ndarray:
    """Returns a weight for each word, given the counts as (documents, words)."""
    documents = np.bincount(counts.indices, minlength=counts.shape[1])
    return np.log1p((counts.shape[0] - documents + 0.5) / (documents + 0.5)).astype(np.float32)


def lsa_word_vectors(counts: sparse.csr_matrix, width: int) -> np.ndarray:
    """Returns (words, width): vectors whose sum places a text among the documents' topics."""
    idf = inverse_document_frequency(counts)
    weighted = normalize(counts.log1p() @ sparse.diags(idf))
    _, _, topics = randomized_svd(weighted, width, n_iter=3, random_state=0)
    vectors = topics.T * idf[:, None]
    return np.pad(vectors, [(0, 0), (0, width - len(topics))]).astype(np.float32)


def _bm25_weights(counts: sparse.csr_matrix) -> sparse.csr_matrix:
    lengths = np.asarray(counts.sum(1)).ravel()
    half_saturation = K1 * (1 - B + B * lengths / lengths.mean())
    weights = counts.copy()
    weights.data /= counts.data + np.repeat(half_saturation, np.diff(counts.indptr))
    weights.data *= inverse_document_frequency(counts)[counts.indices]
    return weights
