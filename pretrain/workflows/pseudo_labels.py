"""The teachers of self-training: from a few labelled texts, a class distribution for every text.

A teacher is a linear model on an encoder's vectors or on TF-IDF. Its answers are smoothed over each
text's nearest neighbours (label propagation; Zhou et al., 2004), and moved towards classes of equal
size, as far as the classes already appear to be of equal size.
"""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from backbones.kinds.references import character_vectorizer, word_vectorizer
from pretrain.serving.selection import centred

VIEW_WEIGHT = 0.7  # Of each further vector of a text in the features, where the first has 1.
NEIGHBOURS = 8
NEIGHBOUR_WEIGHT = 0.87  # The share of a text's distribution that comes from its neighbours.
LABEL_WEIGHT = 4.0  # Of a label in that smoothing, where a prediction has 1.
BALANCED_VARIANCE = 0.04  # Class shares whose logarithms vary less than this are taken as equal.
SVM_SCALE = 8.0  # Turns an SVM's margins into logits.
MOSTLY_ON_TOPIC = 0.6  # If more of the unlabelled texts belong to a class, all are taken to.
FOLDS = 4
MAX_COMPARED_ROWS = 2000  # In cross-validation.


class Teachers:
    """The teachers for some texts, given several `views` of them, each as (texts, width).

    `labels` holds each text's class, where it is known. A teacher reads only those of the texts
    that it is fitted to, and returns (texts, classes).
    """

    def __init__(
        self, texts: Sequence[str], views: Sequence[np.ndarray], labels: np.ndarray, classes: int
    ) -> None:
        self.texts = texts
        self.labels = labels
        self.classes = classes
        self.width = views[0].shape[1]
        self.features = np.hstack([centred(view) for view in views])
        self.features[:, self.width :] *= VIEW_WEIGHT
        normalize(self.features, copy=False)

    def frozen(self, known: np.ndarray) -> np.ndarray:
        """Fit a linear model to the first view of the texts numbered `known`."""
        return self._linear(normalize(self.features[:, : self.width]), known)

    def tfidf(self, known: np.ndarray) -> np.ndarray:
        """Fit a linear model to their words, word pairs and character n-grams."""
        seen = np.unique(self._tfidf[known].indices)  # No other feature can get a weight.
        return self._linear(self._tfidf[:, seen], known)

    def neighbours(self, known: np.ndarray) -> np.ndarray:
        """Fit a linear model to all of their views, and smooth and balance its answers."""

        def propagate(source: np.ndarray) -> np.ndarray:
            source = source.copy()
            source[known] = LABEL_WEIGHT * (self.labels[known, None] == np.arange(self.classes))
            return normalize(self._spread(source), "l1")

        probabilities = self._linear(self.features, known)
        shares = propagate(probabilities).mean(0)
        strength = BALANCED_VARIANCE / max(BALANCED_VARIANCE, np.log(shares[shares > 0]).var())
        return _balanced(propagate(_balanced(probabilities, strength)), strength)

    def cross_validate(self, teacher: Any, rows: np.ndarray, always: np.ndarray) -> float:
        """Return the accuracy of one of these methods on `rows` that it was not fitted to.

        The texts in `always` join every fit.
        """
        rows = np.random.default_rng(0).permutation(rows)[:MAX_COMPARED_ROWS]
        rows = rows[np.argsort(self.labels[rows], kind="stable")]
        folds, right = np.arange(len(rows)) % FOLDS, 0
        for fold in np.unique(folds):
            asked, known = rows[folds == fold], np.append(always, rows[folds != fold])
            right += int((teacher(known)[asked].argmax(1) == self.labels[asked]).sum())
        return right / len(rows)

    def off_topic(self, known: np.ndarray, held_out: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return those of `others` that seem to belong to no class, unless most belong to one.

        A unit of mass spreads from each `known` text over the neighbours. Half of the texts that
        belong to a class get more of it than the median held-out text, which gives their number.
        """
        mass = self._spread(np.isin(np.arange(len(self.labels)), known).astype(np.float32))
        count = 2 * np.count_nonzero(mass[others] > np.median(mass[held_out]))
        is_mixed = count < MOSTLY_ON_TOPIC * len(others)
        return others[np.argsort(-mass[others], kind="stable")[count:]] if is_mixed else others[:0]

    def _spread(self, source: np.ndarray) -> np.ndarray:
        spread = source
        for _ in range(12):
            spread = NEIGHBOUR_WEIGHT * (self._graph @ spread) + (1 - NEIGHBOUR_WEIGHT) * source
        return spread

    def _linear(self, features: Any, known: np.ndarray) -> np.ndarray:
        """Return the sharpened probabilities of a linear model. A class with no text gets 0."""
        present = np.unique(self.labels[known])
        probabilities = np.zeros((len(self.labels), self.classes), np.float32)
        if len(present) == 1:
            probabilities[:, present] = 1
            return probabilities
        # An SVM is many times faster on sparse features.
        if sparse.issparse(features):
            model, scale = LinearSVC(class_weight="balanced", tol=0.01, random_state=0), SVM_SCALE
        else:
            model, scale = LogisticRegression(C=10, class_weight="balanced"), 2
        with warnings.catch_warnings(action="ignore"):  # It warns if most classes have one text.
            logits = model.fit(features[known], self.labels[known]).decision_function(features)
        if logits.ndim == 1:
            logits = np.column_stack([np.zeros_like(logits), logits])
        probabilities[:, present] = softmax(scale * logits, axis=1)
        return probabilities

    @cached_property
    def _graph(self) -> Any:
        """The symmetrically normalised adjacency matrix of the nearest neighbours."""
        features = torch.from_numpy(self.features)
        count, size = min(NEIGHBOURS, len(features) - 1), len(features)
        cosines = torch.empty(512, size)  # A new array for each block would fragment the heap.
        nearest = [
            torch.mm(block, features.T, out=cosines[: len(block)]).topk(count + 1)
            for block in features.split(len(cosines))
        ]
        weights = torch.cat([block.values[:, 1:] for block in nearest]).clamp(min=1e-3) ** 3
        targets = torch.cat([block.indices[:, 1:] for block in nearest])
        places = (np.arange(size).repeat(count), targets.flatten().numpy())
        graph = sparse.csr_array((weights.flatten().numpy(), places), shape=(size, size))
        graph = graph + graph.T
        scale = graph.sum(axis=1) ** -0.5
        return sparse.csr_array(graph * scale * scale[:, None])

    @cached_property
    def _tfidf(self) -> Any:
        vectorizer = make_union(word_vectorizer(), character_vectorizer())
        return normalize(vectorizer.fit_transform(self.texts))


def _balanced(probabilities: np.ndarray, strength: float) -> np.ndarray:
    """Move the class shares towards equality, by Sinkhorn scaling. A `strength` of 1 gets there."""
    rows, classes = probabilities.shape
    scale = np.ones(classes, np.float32)
    for _ in range(15):
        mass = probabilities.T @ (1 / (probabilities @ scale))
        scale = (rows / classes / mass.clip(min=1e-9)) ** strength
    return normalize(probabilities * scale, "l1")


def most_confident_first(probabilities: np.ndarray) -> np.ndarray:
    """Order the rows so that any prefix holds the same share of each class's surest rows."""
    predicted = probabilities.argmax(1)
    order = np.lexsort((-probabilities.max(1), predicted))
    sizes = np.bincount(predicted)
    ranks = np.arange(len(order)) - (sizes.cumsum() - sizes)[predicted[order]]
    return order[np.argsort(ranks / sizes[predicted[order]], kind="stable")]
