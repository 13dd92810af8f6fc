"""Predict with a task model or an embedder, in torch or in ONNX. ONNX imports no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from backbones.encoding.rows import Tokenization
from backbones.kinds import kind_from
from backbones.kinds.classification import Classification
from backbones.model_folder import ModelFolder
from data_utils.labelled.splits import Texts
from data_utils.readers.cells import has_text, match_keys
from data_utils.readers.columns import TEXT_KEYS
from data_utils.readers.messages import list_names
from data_utils.readers.tagged import WORD_KEYS
from data_utils.support.errors import UserError
from data_utils.tokenizing.exported import ExportedTokenizer
from pretrain.serving.finding import ONNX_FILE, read_task_description
from pretrain.serving.runtime import OnnxEmbedder, Session

Cells = Sequence[Sequence[Any]]  # For each row, its one or two texts as the user gave them.
Columns = dict[str, list[Any]]


class Predictor:
    """Call it with texts, pairs or the rows of a table, to get a dict of predictions for each."""

    text_count: int | None = 1  # The number of texts in each row, or None if it is unknown.
    text_keys: Sequence[str] = ()  # The columns that the model was trained on.
    takes_words = False  # Whether a text may be given as a list of words.

    def __init__(self, folder: Path, device: str) -> None:
        self.folder = folder
        self.is_onnx = (folder / ONNX_FILE).is_file()
        if self.is_onnx and device not in ("auto", "cpu"):
            raise UserError("an ONNX export is run on the CPU here. Leave device out.")
        self.device: Any = "cpu"
        if not self.is_onnx:
            from backbones.device import choose_device

            self.device = choose_device(device, 0)
        self.device_type = str(self.device).partition(":")[0]

    def __call__(self, texts: Any) -> list[dict[str, Any]]:
        if isinstance(texts, str | Mapping):
            raise UserError("give a list of texts, even if it holds only one.")
        if hasattr(texts, "iloc"):  # Only pandas knows all its kinds of missing value.
            texts = texts.astype(object).where(texts.notna(), None)
            texts = texts.to_dict("records") if texts.ndim > 1 else texts
        texts = [self._text_of(row) if isinstance(row, Mapping) else row for row in texts]
        cells = [
            text if isinstance(text, list | tuple) and not self.takes_words else [text]
            for text in texts
        ]
        counts = set(map(len, cells))
        if len(counts | {self.text_count or max(counts, default=1)}) > 1:
            raise UserError(f"this model reads {self.text_count or 1} text(s) of each row.")
        return self.answer(cells)

    def _text_of(self, row: Mapping[Any, Any]) -> Any:
        """Return the text of a table's row, or its pair of texts."""
        usual = WORD_KEYS if self.takes_words else TEXT_KEYS
        choices = [
            keys
            for keys in (self.text_keys, *usual)
            if keys and self.text_count in (None, len(keys))
        ]
        cells = {str(key): cell for key, cell in row.items()}
        if not (keys := match_keys(list(cells), choices)):
            raise UserError(
                f"the rows have no column {list_names(self.text_keys or ['text'])}. Their columns "
                f"are {list_names(list(cells))}. Give a list of the texts."
            )
        return [cells[key] for key in keys] if keys[1:] else cells[keys[0]]

    def answer(self, cells: Cells) -> list[dict[str, Any]]:
        """Return the predictions for each row. A row with no text gets an empty dict."""
        cells = [[_text(cell) for cell in row] for row in cells]
        filled = [row for row, texts in enumerate(cells) if any(map(_has_text, texts))]
        answers: list[dict[str, Any]] = [{} for _ in cells]
        columns = self.columns([cells[row] for row in filled]) if filled else {}
        for name, values in columns.items():
            for row, value in zip(filled, values, strict=True):
                answers[row][name] = value
        return answers

    def texts_of(self, cells: Cells) -> Texts:
        """Convert rows to the form that `outputs` takes."""
        return [tuple(map(str, row)) for row in cells]

    def outputs(self, texts: Texts) -> np.ndarray:
        """Return logits or vectors, of shape (predictions, width)."""
        raise NotImplementedError

    def columns(self, cells: Cells) -> Columns:
        """Return the columns that `predict` adds to these rows, all of which have text."""
        raise NotImplementedError


class TaskPredictor(Predictor):
    """Predicts with a fine-tuned model, through the same code that the harness scores it with."""

    min_accuracy: float | None = None  # With it, the answers say whether they are `accepted`.
    top: int | None = None  # With it, they list so many `alternatives`.

    def __init__(self, folder: Path, description: dict[str, Any], device: str) -> None:
        super().__init__(folder, device)
        self.description = description
        self.kind = kind_from(description)
        self.takes_words, self.text_keys = self.kind.takes_words, self.kind.task.text_keys
        self.text_count = 1 if self.takes_words else len(self.kind.task.text_keys) or None
        length = description["max_length"]
        model = ModelFolder(folder)
        if self.is_onnx:
            self.model: Any = Session(folder)
        else:
            from backbones.task_head import load_task_model

            self.model = load_task_model(model, self.kind.auto_class).to(self.device)
        if self.is_onnx and length and ExportedTokenizer.exists(folder):
            tokenizer = ExportedTokenizer(folder, split_special_tokens=True)
            segments = "token_type_ids" in self.model.input_names
            self.tokenization = Tokenization(tokenizer, length, length, segments)
        else:
            self.tokenization = Tokenization.of_model(model, length or "auto")
        if description.get("windows"):
            self.tokenization = self.tokenization._replace(windows=True)
        if self.takes_words and not length:  # Other programs may use another tag scheme.
            self.kind = self.kind.for_finished_model(self.kind.labels)

    def texts_of(self, cells: Cells) -> Texts:
        return [self.kind.texts_of(row) for row in cells]

    def outputs(self, texts: Texts) -> np.ndarray:
        examples = self.kind.encode(texts, self.tokenization)
        if self.is_onnx:
            return examples.answers(examples.pool(self.model.infer(examples.model_rows)))

        from backbones.device import choose_precision

        logits = examples.predict(self.model, self.device, choose_precision("auto", self.device))
        return examples.answers(logits.numpy())

    def columns(self, cells: Cells) -> Columns:
        texts = self.texts_of(cells)
        outputs = self.outputs(texts)
        columns = self.kind.columns(outputs, texts, cells)
        if isinstance(self.kind, Classification) and self.min_accuracy:
            columns["accepted"] = self.kind.accepted(outputs, self.min_accuracy)
        if isinstance(self.kind, Classification) and self.top:
            columns["alternatives"] = self.kind.alternatives(outputs, self.top)
        return columns


class VectorPredictor(Predictor):
    """Encodes texts with an embedder. `role`, "query" or "document", selects the prompt."""

    def __init__(self, folder: Path, device: str, role: str = "document") -> None:
        super().__init__(folder, device)
        self.role = role
        if self.is_onnx:
            self.embedder: Any = OnnxEmbedder(folder)
        else:
            from backbones.embedder import Embedder

            self.embedder = Embedder(folder, self.device)

    def outputs(self, texts: Texts) -> np.ndarray:
        return self.embedder.encode([" ".join(row).strip() for row in texts], self.role)

    def answer(self, cells: Cells) -> list[dict[str, Any]]:
        """A row whose words are all unknown to the model gets an empty dict too."""
        return [row if row.get("embedding") else {} for row in super().answer(cells)]

    def columns(self, cells: Cells) -> Columns:
        vectors = self.embedder.embed(
            [" ".join(row).strip() for row in self.texts_of(cells)], self.role
        )
        return {"embedding": [None if row is None else as_list(row) for row in vectors]}


def as_list(vector: np.ndarray) -> list[float]:
    """Round off the digits that fp32 does not have, but Python would print."""
    return vector.astype(float).round(8).tolist()


def predictor_for(folder: Path, device: str = "auto", role: str = "document") -> Predictor:
    """Return the predictor for a model. A model with no task is treated as an embedder."""
    description = read_task_description(folder)
    if description:
        return TaskPredictor(folder, description, device)
    return VectorPredictor(folder, device, role)


def _text(cell: Any) -> Any:
    """Convert a cell to a string or a list of words. None and pandas' NaN become empty."""
    if isinstance(cell, list | tuple):
        return [_text(word) for word in cell]
    if cell is None or cell != cell:
        return ""
    # Tokenizers refuse lone surrogates.
    return str(cell).encode(errors="replace").decode()


def _has_text(cell: str | list[Any]) -> bool:
    return any(map(_has_text, cell)) if isinstance(cell, list) else has_text(cell)
