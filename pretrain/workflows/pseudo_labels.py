"""The teachers of self-training: from a few labelled texts, a class distribution for every text.

A teacher is a linear model on an encoder's vectors or on TF-IDF, or the mean of both. Its answers
may be smoothed over each text's nearest neighbours (label propagation; Zhou et al., 2004), and
moved towards classes of equal size, as far as the classes already appear to be of equal size.
"""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from backbones.embedder import Embedder
from backbones.inference import infer
from backbones.kinds.references import word_vectorizer
from backbones.rows import TokenRows

LOWER_WEIGHT = 0.7  # Of a lower layer's mean output beside the last one's, in a teacher's features.
NEIGHBOURS = 6
NEIGHBOUR_WEIGHT = 0.8  # The share of a text's distribution that comes from its neighbours.
LABEL_WEIGHT = 4.0  # Of a label in that smoothing, where a prediction has 1.
BALANCED_VARIANCE = 0.04  # Class shares whose logarithms vary less than this are taken as equal.
SVM_SCALE = 8.0  # Turns an SVM's margins into logits.
MOSTLY_ON_TOPIC = 0.6  # If fewer unlabelled texts resemble the labelled ones, the rest are dropped.
FOLDS = 4
MAX_FOLD_ROWS = 500
# Each teacher, with the accuracy that it must gain over the first in order to be chosen. A few
# labels give noisy scores, and only the encoder's teachers improve as the encoder trains.
HANDICAPS = {
    "neighbours": 0.0,
    "neighbours+tfidf": 0.005,
    "linear": 0.005,
    "linear+tfidf": 0.01,
    "tfidf": 0.05,
}


def encode(folder: Path, ids: Sequence[Any], device: torch.device) -> np.ndarray:
    """Return two unit vectors for each list of ids, as (2, texts, width).

    The first is the model's pooled output. The second is the mean output at two thirds of its
    depth, which keeps more of a text's wording.
    """
    embedder = Embedder(folder, device)

    def both(input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        network: Any = embedder.network
        outputs = network.encoder(input_ids, attention_mask, output_hidden_states=True)
        layers = (outputs[0], outputs.hidden_states[2 * (len(outputs.hidden_states) - 1) // 3])
        last, lower = ((states.float() * attention_mask[..., None]).sum(1) for states in layers)
        return torch.hstack([outputs[0][:, 0] if network.pooling == "cls" else last, lower])

    rows = TokenRows.from_lists({"input_ids": ids}, embedder.tokenizer.pad_token_id, 0)
    vectors = infer(both, rows, device, embedder.precision)
    return np.stack([normalize(half) for half in np.hsplit(vectors, 2)])


class Teachers:
    """The teachers for some texts, given their `vectors` from `encode`.

    `labels` holds each text's class, where it is known. A teacher reads only those of the texts
    that it is fitted to.
    """

    def __init__(
        self, texts: Sequence[str], vectors: np.ndarray, labels: np.ndarray, classes: int
    ) -> None:
        self.texts = texts
        self.labels = labels
        self.classes = classes
        self.last, lower = (normalize(view - view.mean(0)) for view in vectors)
        self.features = normalize(np.hstack([self.last, LOWER_WEIGHT * lower]))

    def predict(self, known: np.ndarray, *teachers: str) -> dict[str, np.ndarray]:
        """Fit teachers to the texts numbered `known`, and return each one's (texts, classes).

        A teacher is a key of `HANDICAPS`, or "frozen": a linear model on the pooled output alone.
        """
        parts = {part for teacher in teachers for part in teacher.split("+")}
        found = {}
        if "frozen" in parts:
            found["frozen"] = self._linear(self.last, known)
        if parts & {"linear", "neighbours"}:
            found["linear"] = self._linear(self.features, known)
        if "neighbours" in parts:
            found["neighbours"] = self._smoothed(found["linear"], known)
        if "tfidf" in parts:
            seen = np.unique(self._tfidf[known].indices)  # No other feature can get a weight.
            found["tfidf"] = self._linear(self._tfidf[:, seen], known)
        return {name: np.mean([found[part] for part in name.split("+")], 0) for name in teachers}

    def cross_validate(
        self, groups: Sequence[np.ndarray], always: np.ndarray, *teachers: str
    ) -> dict[str, float]:
        """Return each teacher's accuracy on labelled texts that it was not fitted to.

        Each of the `groups` of texts stays in one fold. The texts in `always` join every fit.
        """
        shuffled = [groups[number] for number in np.random.default_rng(0).permutation(len(groups))]
        by_class = sorted(shuffled[: FOLDS * MAX_FOLD_ROWS], key=lambda rows: self.labels[rows[0]])
        rows = np.concatenate(by_class)
        folds = np.repeat(np.arange(len(by_class)) % FOLDS, list(map(len, by_class)))
        right = dict.fromkeys(teachers, 0)
        for fold in np.unique(folds):
            asked, known = rows[folds == fold], np.append(always, rows[folds != fold])
            for name, answers in self.predict(known, *teachers).items():
                right[name] += int((answers[asked].argmax(1) == self.labels[asked]).sum())
        return {name: count / len(rows) for name, count in right.items()}

    def on_topic(self, labelled: np.ndarray, others: np.ndarray) -> np.ndarray | None:
        """Return those of `others` that may belong to a class, or None if most of them do.

        Half of the texts that do are nearer to a labelled text than the median labelled text is to
        another. That gives their number, and so many of the nearest are returned.
        """
        known = self.last[labelled[: FOLDS * MAX_FOLD_ROWS]]
        median = np.median((known @ known.T - 2 * np.eye(len(known))).max(1))
        nearness = (self.last[others] @ known.T).max(1)
        count = 2 * np.count_nonzero(nearness > median)
        is_mixed = count < MOSTLY_ON_TOPIC * len(others)
        return np.sort(others[np.argsort(-nearness)[:count]]) if is_mixed else None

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

    def _smoothed(self, probabilities: np.ndarray, known: np.ndarray) -> np.ndarray:
        def propagate(source: np.ndarray) -> np.ndarray:
            source = source.copy()
            source[known] = LABEL_WEIGHT * (self.labels[known, None] == np.arange(self.classes))
            spread = source
            for _ in range(12):
                spread = NEIGHBOUR_WEIGHT * (self._graph @ spread) + (1 - NEIGHBOUR_WEIGHT) * source
            return normalize(spread, "l1")

        shares = propagate(probabilities).mean(0)
        strength = BALANCED_VARIANCE / max(BALANCED_VARIANCE, np.log(shares[shares > 0]).var())
        return _balanced(propagate(_balanced(probabilities, strength)), strength)

    @cached_property
    def _graph(self) -> Any:
        """The symmetrically normalised adjacency matrix of the nearest neighbours."""
        features = torch.from_numpy(self.features)
        count, size = min(NEIGHBOURS, len(features) - 1), len(features)
        nearest = [(block @ features.T).topk(count + 1) for block in features.split(512)]
        weights = torch.cat([block.values[:, 1:] for block in nearest]).clamp(min=1e-3) ** 3
        targets = torch.cat([block.indices[:, 1:] for block in nearest])
        places = (np.arange(size).repeat(count), targets.flatten().numpy())
        graph = sparse.csr_array((weights.flatten().numpy(), places), shape=(size, size))
        graph = graph + graph.T
        scale = graph.sum(axis=1) ** -0.5
        return sparse.csr_array(graph * scale * scale[:, None])

    @cached_property
    def _tfidf(self) -> Any:
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        return normalize(make_union(word_vectorizer(), characters).fit_transform(self.texts))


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
