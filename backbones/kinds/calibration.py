"""Fit the temperatures and thresholds that turn logits into probabilities and decisions."""

import math

import numpy as np


def best_temperature(logits: np.ndarray, classes: np.ndarray) -> float:
    """Return the temperature that minimises the log loss of logits shaped (rows, classes)."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    # As in Platt's scaling, a dev set with no error does not make the model certain.
    doubt = 1 / (len(classes) + 2)

    def loss(log_temperature: float) -> float:
        logs = log_softmax(logits.astype(float) / math.exp(log_temperature), axis=1)
        of_labels = logs[np.arange(len(classes)), classes]
        return -(1 - doubt) * of_labels.mean() - doubt * logs.mean()

    best = minimize_scalar(loss, bounds=(-4, 4), method="bounded", options={"xatol": 0.01})
    return math.exp(best.x)


def top_probability(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Return, for each row of logits, the probability of its likeliest class."""
    scaled = logits.astype(float) / temperature
    return 1 / np.exp(scaled - scaled.max(1, keepdims=True)).sum(1)


def match_quantiles(values: list[float], before: np.ndarray, after: np.ndarray) -> list[float]:
    """Return the values that have the same ranks among `after` as `values` have among `before`."""
    return np.interp(values, np.sort(before), np.sort(after)).tolist()


def best_threshold(probabilities: np.ndarray, true: np.ndarray) -> float:
    """Return the threshold with the best F1. It lies halfway between two of the probabilities."""
    order = np.argsort(-probabilities, kind="stable")
    ranked = probabilities[order]
    below = np.append(ranked[1:], 0)
    f1 = 2 * true[order].cumsum(dtype=float) / (true.sum() + np.arange(1, len(ranked) + 1))
    last = np.where(ranked > below, f1, -1).argmax()  # No threshold separates equal values.
    return float(ranked[last] + below[last]) / 2


def platt_scaling(logits: np.ndarray, true: np.ndarray) -> list[float]:
    """Fit Platt scaling, and return one slope and one intercept for all classes."""
    from scipy.optimize import minimize
    from scipy.special import expit

    # As in Platt's paper, a dev set with no error does not make the model certain.
    positives = float(true.sum())
    wanted = np.where(true, (positives + 1) / (positives + 2), 1 / (true.size - positives + 2))

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = line[0] * logits + line[1]
        errors = expit(scaled) - wanted
        gradient = np.array([(errors * logits).mean(), errors.mean()])
        return (np.logaddexp(0, scaled) - wanted * scaled).mean(), gradient

    return minimize(loss, [1, 0], jac=True, bounds=[(0.02, 50), (None, None)]).x.tolist()
