"""The texts of one version of a classifier, and their vectors under any of its models."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch
from sklearn.preprocessing import normalize

from backbones import attention
from backbones.fast import speed_up
from backbones.inference import infer
from backbones.layers import only_layers
from backbones.model_folder import ModelFolder
from backbones.rows import TokenRows
from backbones.sentence import SentenceConfig, embedder_files
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.storage.classifier_rows import StoredRow
from pretrain.tasks.classify import LowerLayers
from pretrain.text.documents import FRAME
from pretrain.workflows.classifier_inputs import MAX_CHARACTERS
from pretrain.workflows.pseudo_labels import Teachers

NO_LABEL = -1
TOKENS_AT_ONCE = 10_000  # This bounds the memory for token states in fp32.


def lower_depth(layers: int) -> int:
    """Return how many of an encoder's layers count as its lower ones."""
    return layers * 5 // 6


class ClassifierTexts:
    """The class names and the rows in one list, with an array of the numbers of each part."""

    def __init__(
        self,
        rows: list[StoredRow],
        tokenizer: Tokenizer,
        seq_length: int,
        device: torch.device,
        precision: str,
    ) -> None:
        self.tokenizer, self.device, self.precision = tokenizer, device, precision
        self.classes = sorted({str(row.label) for row in rows if row.role in ("train", "held_out")})
        names = [StoredRow(as_words(name), name, "name", {}) for name in self.classes]
        # The test rows come last, so that training can take a prefix.
        self.rows = names + sorted(rows, key=lambda row: row.role == "test")
        self.texts = [row.text[:MAX_CHARACTERS] for row in self.rows]
        numbers: dict[str | None, int] = {name: at for at, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(row.label, NO_LABEL) for row in self.rows])
        self.tokens = [
            (ids[: seq_length - FRAME], flags[: seq_length - FRAME])
            for ids, flags in tokenizer.encode_batch(self.texts)
        ]
        self.lengths = np.array([len(ids) + FRAME for ids, _ in self.tokens])

        roles = np.array([row.role for row in self.rows])
        self.names = np.flatnonzero(roles == "name")
        self.train = np.flatnonzero(roles == "train")
        self.held_out = np.flatnonzero(roles == "held_out")
        self.unlabelled = np.flatnonzero(roles == "unlabelled")
        self.test = np.flatnonzero((roles == "test") & [bool(row.label) for row in self.rows])
        self.trainable = np.flatnonzero(roles != "test")

    def labelled(self, *, names: bool, holds_out: bool) -> np.ndarray:
        """Return the numbers of the texts whose labels may be learnt."""
        parts = [self.names] * names + [self.train]
        return np.concatenate(parts if holds_out else [*parts, self.held_out])

    def lower_layers(self, folder: Path, depth: int) -> LowerLayers:
        """Run the lowest layers of the encoder in `folder` on all but the test rows."""
        model, lengths = self._load(folder), self.lengths[self.trainable]
        outputs = np.empty((lengths.sum(), model.config.hidden_size), np.float16)
        starts = np.cumsum(lengths) - lengths
        with only_layers(model, slice(depth)):
            for part in np.array_split(self.trainable, len(outputs) // TOKENS_AT_ONCE + 1):
                states = self._infer(lambda **inputs: model(**inputs)[0], part)
                outputs[starts[part[0]] :][: len(states)] = states
        return LowerLayers(depth, outputs, starts, lengths)

    def encode(
        self, folder: Path, numbers: np.ndarray, lower: LowerLayers | None = None
    ) -> list[np.ndarray]:
        """Return two unit vectors for each of these texts, as two arrays of (texts, width).

        The first is the pooled output of the encoder in `folder`. The second is the mean output of
        its lower layers, which keeps more of a text's wording. With `lower`, only the layers above
        those are run.
        """
        model = self._load(folder)
        pools_first = SentenceConfig.from_files(embedder_files(folder)).pooling == "cls"
        layers = model.config.num_hidden_layers
        above = layers - (lower.depth if lower else lower_depth(layers))
        cached = torch.from_numpy(lower.outputs).to(self.device) if lower else torch.empty(0)

        def both(places: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
            upper = lower and only_layers(model, slice(lower.depth, None), cached[places].float())
            with upper or nullcontext():
                outputs = model(**inputs, output_hidden_states=True)
            mask = inputs["attention_mask"][..., None]
            last, below = outputs[0].float(), outputs.hidden_states[-1 - above].float()
            pooled = last[:, 0] if pools_first else (last * mask).sum(1)
            return torch.hstack([pooled, (below * mask).sum(1)])

        starts = np.cumsum(self.lengths) - self.lengths
        places = [range(starts[text], starts[text] + self.lengths[text]) for text in numbers]
        vectors = self._infer(both, numbers, places=places)
        return [normalize(half) for half in np.hsplit(vectors, 2)]

    def teachers(self, numbers: np.ndarray, views: list[np.ndarray]) -> Teachers:
        texts = [self.texts[text] for text in numbers]
        return Teachers(texts, views, self.labels[numbers], len(self.classes))

    def _load(self, folder: Path) -> Any:
        gc.collect()  # A model has reference cycles, which would keep the earlier ones in memory.
        with torch.random.fork_rng([]):
            model = ModelFolder(folder).load("AutoModel")
        speed_up(model)
        attention.install(model)
        return model.to(self.device)

    def _infer(self, network: Any, numbers: Any, **fields: Sequence[Any]) -> np.ndarray:
        tokenizer = self.tokenizer
        ids = [[tokenizer.cls_id, *self.tokens[text][0], tokenizer.sep_id] for text in numbers]
        longest = self.lengths.max()
        rows = TokenRows.from_lists({"input_ids": ids, **fields}, tokenizer.pad_id, longest)
        return infer(network, rows, self.device, self.precision)


def as_words(name: str) -> str:
    """Spell a class's name, such as card_arrival or CardArrival, as words."""
    return regex.sub(r"[_/-]+|(?<=\p{Ll})(?=\p{Lu})", " ", name).strip() or name
