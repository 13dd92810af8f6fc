"""Short excerpts of long texts, used to warm up fine-tuning.

One informative sentence among thousands of tokens barely changes a new model's output, so training
on full texts can stay at chance. Token counts reveal which tokens correlate with the labels. Short
excerpts around those tokens teach the model their meaning, and longer ones teach it to find them.
"""

import numpy as np

from backbones.encoding.rows import Encoded, Windowed

SHARES_OF_A_WINDOW = (1 / 16, 1 / 16, 1 / 8, 1 / 8, 1 / 4, 1 / 2)  # The excerpts' lengths.
STEPS = 200  # Training steps on the excerpts.
MOST_EXAMPLES = 1000  # The most texts to take excerpts from, which is more than those steps read.
PHRASE = 8  # The number of tokens over which evidence is summed.


def are_needed(examples: Windowed) -> bool:
    """Return whether most texts are long. Otherwise the short ones serve the same purpose."""
    return bool(np.mean(examples.counts > 1) >= 0.5)


def cut(examples: Windowed, targets: np.ndarray, seed: int) -> tuple[Windowed, np.ndarray]:
    """Return excerpts, and for each the index of the example whose label it takes.

    Each excerpt has two windows: one around the text's most informative phrase, and one from a
    random place in the text. The second teaches the model that most of a text is uninformative.
    """
    random = np.random.default_rng(seed)
    ids = examples.fields["input_ids"]
    texts = np.split(ids, examples.starts[1:])
    evidence = _evidence(texts, targets, examples.takes_mean)
    first, last = ids[0], ids[-1]  # Every window lies between these two tokens.

    rows, sources = [], []
    for number in random.permutation(len(texts))[:MOST_EXAMPLES]:
        text = texts[number][~np.isin(texts[number], (first, last))]
        if not len(text):
            continue
        centre = np.convolve(evidence[text], np.hanning(PHRASE), "same").argmax()
        for share in SHARES_OF_A_WINDOW:
            width = max(int(share * examples.max_length), PHRASE // 2)
            latest = max(len(text) - width, 0)
            margin = min(PHRASE, width // 2)
            informative = np.clip(centre - random.integers(margin, width - margin + 1), 0, latest)
            for start in (informative, random.integers(latest + 1)):
                rows.append([first, *text[start : start + width], last])
            sources.append(number)

    fields = {"input_ids": np.concatenate(rows)}
    short = Encoded(fields, list(map(len, rows)), examples.pad_id, examples.max_length)
    return Windowed(short, [2] * len(sources), examples.takes_mean), np.array(sources)


def _evidence(texts: list[np.ndarray], targets: np.ndarray, are_amounts: bool) -> np.ndarray:
    """Score each token id by the largest R² between its presence and a target, squared.

    Squaring lets one informative token outweigh the chance correlations of many others.
    """
    from scipy import sparse

    if targets.ndim == 1 and not are_amounts:
        targets = targets[:, None] == np.unique(targets)
    table = targets.reshape(len(texts), -1).astype(float)
    table = (table - table.mean(0)) / np.maximum(table.std(0), 1e-9)

    tokens = [np.unique(text) for text in texts]
    columns = np.concatenate(tokens)
    ends = np.cumsum([0, *map(len, tokens)])
    present = sparse.csr_array((np.ones(len(columns)), columns, ends))
    share = present.mean(0)
    covariance = present.T @ table / len(texts)
    explained = (covariance**2).max(1) / np.maximum(share * (1 - share), 1e-9)
    return explained**2
