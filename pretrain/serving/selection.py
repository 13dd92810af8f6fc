"""Choose the rows that are most worth a person's time: labels to check, and texts to label.

Both use kernel ridge regression on a frozen encoder's vectors, whose leave-one-out answers have a
closed form. The trained classifier cannot judge the labels, because it has memorised them.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from backbones.kinds.calibration import best_temperature
from backbones.kinds.references import character_vectorizer

SHARPNESS = 3.0  # The kernel is exp(SHARPNESS x (cosine - 1)).
TFIDF_SHARE = 0.25  # Of that cosine, when labels are checked.
MAX_KERNEL_ROWS = 4000  # More labels are checked in random blocks of at most this size.
SUSPECT_RATIO = 1 / 3  # A label is suspect if it scores less than this share of the best other's.
MIN_SCORE = 0.01
CANDIDATES_PER_ROW = 10  # The texts to label are the cluster centres of so many times as many.


class Suspect(NamedTuple):
    ratio: float  # Of its label's score to the suggestion's. The lowest is the most suspect.
    row: int
    suggestion: int
    confidence: float


def centred(vectors: np.ndarray) -> np.ndarray:
    """Return unit vectors without the direction that all texts share."""
    vectors = normalize(vectors)
    return normalize(vectors - vectors.mean(0))


def suspect_labels(
    texts: Sequence[str], vectors: np.ndarray, labels: np.ndarray, classes: int
) -> list[Suspect]:
    """Return the labels that the other rows contradict, the most suspect first.

    The first `classes` texts are the classes' names, which serve only as evidence.
    """
    tfidf = character_vectorizer().fit_transform(texts)
    found = []
    for rows in _blocks(len(labels), classes):
        wording = (tfidf[rows] @ tfidf[rows].T).toarray()
        cosines = (1 - TFIDF_SHARE) * vectors[rows] @ vectors[rows].T + TFIDF_SHARE * wording
        inverse, targets = _ridge_inverse(cosines), np.eye(classes)[labels[rows]]
        scores = (targets - inverse @ targets / inverse.diagonal()[:, None])[classes:]
        rows, targets = rows[classes:], targets[classes:] > 0
        others = np.where(targets, -np.inf, scores)
        ratios = scores[targets] / others.max(1).clip(MIN_SCORE)
        chances = softmax(scores / best_temperature(scores, labels[rows]), axis=1)
        # A class's only row is left out, since no other row can support its label.
        is_suspect = (ratios < SUSPECT_RATIO) & (targets.sum(0) > 1)[labels[rows]]
        for at in np.flatnonzero(is_suspect):
            best = int(others[at].argmax())
            found.append(Suspect(ratios[at], int(rows[at]), best, float(chances[at, best])))
    return sorted(found)


def most_informative(
    pool: np.ndarray, vectors: np.ndarray, labels: np.ndarray, classes: int, count: int
) -> np.ndarray:
    """Return varied rows of `pool`, from among those that the labelled `vectors` explain least.

    The margin between a text's two best classes is small if it lies between them, and also if it is
    far from every label, as the texts of a new class are.
    """
    rows = next(_blocks(len(labels), classes))
    weights = _ridge_inverse(vectors[rows] @ vectors[rows].T) @ np.eye(classes)[labels[rows]]
    scores = np.sort(_kernel(pool @ vectors[rows].T) @ weights.astype(np.float32), axis=1)
    candidates = np.argsort(scores[:, -1] - scores[:, -2])[: CANDIDATES_PER_ROW * count]
    return candidates[cluster_centres(pool[candidates], count)]


def cluster_centres(vectors: np.ndarray, count: int) -> np.ndarray:
    """Return the most central row of each of `count` k-means clusters, the largest one first."""
    if count >= len(vectors):
        return np.arange(len(vectors))
    with warnings.catch_warnings(action="ignore"):  # It warns if many vectors are equal.
        model = KMeans(count, n_init=1, max_iter=15, random_state=0).fit(vectors)
    by_centrality = np.argsort(-(vectors * model.cluster_centers_[model.labels_]).sum(1))
    _, firsts, sizes = np.unique(
        model.labels_[by_centrality], return_index=True, return_counts=True
    )
    return by_centrality[firsts[np.argsort(-sizes, kind="stable")]]


def _blocks(count: int, classes: int) -> Iterator[np.ndarray]:
    """Yield the rows in random blocks. Each begins with the classes' names."""
    rows = np.random.default_rng(0).permutation(np.arange(classes, count))
    for block in np.array_split(rows, math.ceil(len(rows) / MAX_KERNEL_ROWS)):
        yield np.append(np.arange(classes), block)


def _kernel(cosines: np.ndarray) -> np.ndarray:
    return np.exp(SHARPNESS * (cosines - 1))


def _ridge_inverse(cosines: np.ndarray) -> np.ndarray:
    return np.linalg.inv(_kernel(cosines) + np.eye(len(cosines)))
