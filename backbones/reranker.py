"""A cross-encoder, which reads a query and a passage together and scores how well they match."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from backbones.configs import read_config
from backbones.embedder import longest_input, weights_digest
from backbones.weights import read_weights
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import stock_tokenizer

PAIRS_AT_ONCE = 16


def is_reranker(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


class Reranker:
    def __init__(self, folder: Path, device: torch.device | str = "cpu") -> None:
        config = read_config(folder)
        if config.num_labels != 1:
            raise UserError(
                f"{folder} is a classifier with {config.num_labels} outputs. To teach search, give "
                "an embedder, or a cross-encoder with one score."
            )
        self.device = device
        self.tokenizer = stock_tokenizer(folder)
        with torch.random.fork_rng([]):
            model = read_weights(AutoModelForSequenceClassification, folder, config).model
        self.model = model.eval().to(device)

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides the scores."""
        return weights_digest(self.model)

    @torch.inference_mode()
    def score(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """Returns a logit for each query with its passage."""
        order = np.argsort([len(query) + len(passage) for query, passage in pairs])
        cut = {"truncation": True, "max_length": longest_input(self.model.base_model)}
        logits = []
        for rows in np.split(order, range(PAIRS_AT_ONCE, len(order), PAIRS_AT_ONCE)):
            queries, passages = map(list, zip(*(pairs[row] for row in rows), strict=True))
            batch = self.tokenizer(queries, passages, padding=True, return_tensors="pt", **cut)
            logits.append(self.model(**batch.to(self.device)).logits[:, 0])
        return torch.cat(logits).cpu().numpy()[np.argsort(order)]
