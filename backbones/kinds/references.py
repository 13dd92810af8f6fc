"""The TF-IDF model whose score stands beside a fine-tuned model's."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import regex

from data_utils.labelled.splits import Split, TaskData, Texts
from data_utils.readers.cells import UNSPACED

MAX_ROWS = 50_000  # A larger training set is sampled, so that this takes seconds.
# One character of a script that has no spaces, a word with its combining marks, or punctuation.
TOKEN = rf"[{UNSPACED}]|[\w\p{{M}}]+|[^\w\s]"


def word_vectorizer() -> Any:
    """Return a scikit-learn TF-IDF vectorizer of words and word pairs, in any script."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(
        tokenizer=regex.compile(TOKEN).findall,
        token_pattern=None,
        ngram_range=(1, 2),
        sublinear_tf=True,
    )


def character_vectorizer() -> Any:
    """Return a scikit-learn TF-IDF vectorizer of the character n-grams within words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)


def tuned_tfidf(
    data: TaskData,
    targets_of: Callable[[list[Any]], np.ndarray],
    estimators: Iterable[Any],
    score: Callable[[Split, Any], float],
    refit_on: Split | None = None,
) -> Callable[[Texts], np.ndarray]:
    """Return the `predict` of the scikit-learn estimator that does best on the dev set.

    Each is fitted to the words and word pairs of the training texts, and to the targets of their
    labels. `score` rates an estimator's predictions for a split. The best estimator is then fitted
    to `refit_on`, if that is given.
    """
    from scipy import sparse

    assert data.train
    vectorizer = word_vectorizer()

    def features(texts: Texts) -> Any:
        columns = [vectorizer.transform(column) for column in zip(*texts, strict=True)]
        if len(columns) == 2:
            # Most tasks over pairs turn on what the two texts share.
            shared = columns[0].multiply(columns[1])
            columns += [shared, abs(columns[0] - columns[1]), sparse.csr_matrix(shared.sum(1))]
        return sparse.hstack(columns, format="csr")

    def training_set(split: Split) -> tuple[Any, np.ndarray]:
        """Fit the vocabulary to a split, and return its features and targets."""
        rows = np.random.default_rng(0).permutation(len(split.texts))[:MAX_ROWS]
        sample = split.take(rows.tolist())
        vectorizer.fit(text for texts in sample.texts for text in texts)
        return features(sample.texts), targets_of(sample.labels)

    dev = data.dev[data.task.name].scored
    train, dev_features = training_set(data.train), features(dev.texts)
    # An estimator that stops short of convergence is still judged by its score.
    with warnings.catch_warnings(action="ignore"):
        fitted = (estimator.fit(*train) for estimator in estimators)
        best = max(fitted, key=lambda estimator: score(dev, estimator.predict(dev_features)))
        if refit_on:
            best.fit(*training_set(refit_on))
    return lambda texts: best.predict(features(texts))
