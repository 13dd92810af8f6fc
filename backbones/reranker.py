"""A cross-encoder, which reads a query and a passage together and scores how well they match."""

from collections.abc import Sequence

import numpy as np
import torch

from backbones.device import choose_precision
from backbones.inference import infer
from backbones.model_folder import ModelFolder
from backbones.rows import TokenRows
from backbones.task_head import load_task_model
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import stock_tokenizer


class Reranker:
    def __init__(self, folder: ModelFolder, device: torch.device) -> None:
        outputs = folder.read_config().num_labels
        if outputs != 1:
            raise UserError(
                f"{folder.path} is a classifier with {outputs} outputs. To teach search, give an "
                "embedder, or a cross-encoder with one score."
            )
        self.device = device
        self.precision = choose_precision("auto", device)
        self.identity = f"{folder.digest} {self.precision}"  # The key of its cached scores.
        self.max_length = folder.max_length
        self.tokenizer = stock_tokenizer(folder.path)
        with torch.random.fork_rng([]):
            self.model = load_task_model(folder, str(folder.auto_class)).to(device)

    def score(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """Return a logit for each pair of a query and a passage."""
        queries, passages = map(list, zip(*pairs, strict=True))
        inputs = self.tokenizer(
            queries,
            passages,
            truncation=True,
            max_length=self.max_length,
            return_attention_mask=False,
        )
        ids = TokenRows.from_lists(inputs, self.tokenizer.pad_token_id, self.max_length)
        return infer(self.model, ids, self.device, self.precision)[:, 0]
