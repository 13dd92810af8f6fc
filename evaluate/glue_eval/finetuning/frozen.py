"""The `frozen` reference: a linear model on the vectors of an encoder that is not fine-tuned."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.preprocessing import normalize

from backbones.embedder import Embedder
from backbones.encoding.rows import Tokenization
from backbones.kinds import kind_of
from backbones.kinds.base import Answers
from backbones.model_folder import ModelFolder
from data_utils.labelled.splits import Split, TaskData

MAX_VECTORS = 50_000  # Of a set that is fitted: rows or, for tagging, words.
PENALTIES = (1.0, 0.1, 0.01)  # The L2 penalties to try, beside a loss that is summed over the rows.
MAX_ITERATIONS = 100


class FrozenReference:
    """Fits a linear model with the task's own loss. The dev set chooses its L2 penalty.

    It reads an embedder's sentence vector, another encoder's mean output or, for tagging, the
    output at each word's first token.
    """

    def __init__(self, data: TaskData, folder: Path, device: torch.device) -> None:
        assert data.train
        self.kind = kind_of(data.task)
        self.embedder = Embedder(folder, device)
        self.tokenization = Tokenization.of_model(ModelFolder(folder), "auto")
        self._vectors = cache(self._encode)

        dev = data.dev[data.task.name].scored
        candidates = []
        for penalty in PENALTIES:
            linear = self._fit(data.train, penalty)
            kind = self.kind.calibrate(linear(dev), dev.labels)
            answers = kind.decode(linear(dev), dev.texts)
            candidates.append((kind.rate(dev, answers), penalty, kind, linear))
        _, self.penalty, self.kind, self.linear = max(candidates, key=lambda found: found[:2])

    def answer(self, split: Split, refit_on: Split | None = None) -> Answers:
        """Return the answers to a split. With `refit_on`, first fit the model to those labels."""
        linear = self._fit(refit_on, self.penalty) if refit_on else self.linear
        return self.kind.decode(linear(split), split.texts)

    def _fit(self, train: Split, penalty: float) -> Callable[[Split], np.ndarray]:
        """Return a function from a split to the fitted model's outputs."""
        kind, train = self.kind, self._sample(train)
        vectors = self._vectors(tuple(train.texts))
        centre = vectors.mean(0)
        inputs = torch.from_numpy(vectors - centre)
        targets = torch.from_numpy(kind.targets(train.labels))
        if kind.takes_words:  # A tagger's loss takes rows of tokens, with two targets for a word.
            inputs, targets = inputs[None], targets[None, ::2]
        weight = torch.zeros(len(centre), len(kind.labels), requires_grad=True)
        bias = torch.zeros(len(kind.labels), requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Any:
            optimizer.zero_grad()
            loss = kind.loss(inputs @ weight + bias, targets) + penalty / 2 * weight.square().sum()
            loss.backward()
            return loss.detach()

        optimizer.step(objective)
        matrix, offset = weight.detach().numpy(), bias.detach().numpy()
        return lambda split: (self._vectors(tuple(split.texts)) - centre) @ matrix + offset

    def _sample(self, split: Split) -> Split:
        count = sum(map(len, split.texts)) if self.kind.takes_words else len(split.texts)
        rows = np.random.default_rng(0).permutation(len(split.texts))
        return split.take(sorted(rows[: max(len(rows) * MAX_VECTORS // count, 1)]))

    def _encode(self, texts: tuple[tuple[str, ...], ...]) -> np.ndarray:
        if self.kind.takes_words:
            network: Any = self.embedder.network
            words = self.kind.encode(texts, self.tokenization)
            states = words.predict(
                lambda **inputs: network.encoder(**inputs)[0],
                self.embedder.device,
                self.embedder.precision,
            )
            return normalize(words.answers(states.numpy()))
        columns = [normalize(self.embedder.encode(column)) for column in zip(*texts, strict=True)]
        if len(columns) == 2:  # Most tasks over pairs turn on how alike the two texts are.
            product = columns[0] * columns[1]
            columns += [product, abs(columns[0] - columns[1]), product.sum(1, keepdims=True)]
        return np.hstack(columns)
