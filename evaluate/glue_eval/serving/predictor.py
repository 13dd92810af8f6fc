"""A finished model that answers rows of text: a task model or an embedder, in torch or in ONNX."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from backbones.device import choose_device, choose_precision
from backbones.embedder import Embedder
from backbones.model_folder import ModelFolder
from backbones.task_head import load_task_model
from data_utils.readers.cells import has_text
from data_utils.support.errors import UserError
from glue_eval.encoding.rows import Tokenization
from glue_eval.kinds import kind_from
from glue_eval.serving.finding import ONNX_FILE, description_of
from glue_eval.serving.runtime import Session
from glue_eval.splits import Texts

Cells = Sequence[Sequence[Any]]  # For each row, its one or two texts as the user gave them.
Columns = dict[str, list[Any]]


class Predictor:
    """Call it with a list of texts, or of pairs, to get a mapping of answers for each."""

    text_count: int | None = 1  # The texts that it reads of a row, if that is known.
    takes_words = False  # Whether a text may be given as a list of words.

    def __init__(self, folder: Path, device: str) -> None:
        self.folder = folder
        self.is_onnx = (folder / ONNX_FILE).is_file()
        if self.is_onnx and device not in ("auto", "cpu"):
            raise UserError("an ONNX export is run on the CPU here. Leave device out.")
        self.device = choose_device("cpu" if self.is_onnx else device, 0)

    def __call__(self, texts: Sequence[str | Sequence[str]]) -> list[dict[str, Any]]:
        if isinstance(texts, str):
            raise UserError("give a list of texts, even if it holds only one.")
        cells = [
            text if isinstance(text, list | tuple) and not self.takes_words else [text]
            for text in texts
        ]
        counts = set(map(len, cells))
        if len(counts | {self.text_count or max(counts, default=1)}) > 1:
            raise UserError(f"this model reads {self.text_count or 1} text(s) of each row.")
        return self.answer(cells)

    def answer(self, cells: Cells) -> list[dict[str, Any]]:
        """Each row's answer. A row that has no text gets an empty mapping."""
        cells = [[_text(cell) for cell in row] for row in cells]
        filled = [row for row, texts in enumerate(cells) if any(map(_has_text, texts))]
        answers: list[dict[str, Any]] = [{} for _ in cells]
        columns = self.columns([cells[row] for row in filled]) if filled else {}
        for name, values in columns.items():
            for row, value in zip(filled, values, strict=True):
                answers[row][name] = value
        return answers

    def texts_of(self, cells: Cells) -> Texts:
        """The rows as `outputs` takes them."""
        return [tuple(map(str, row)) for row in cells]

    def outputs(self, texts: Texts) -> np.ndarray:
        """Logits or vectors, of shape (answers, width)."""
        raise NotImplementedError

    def columns(self, cells: Cells) -> Columns:
        """The columns that `predict` adds to these rows, each of which has text."""
        raise NotImplementedError


class TaskPredictor(Predictor):
    """Answers as the harness does, with the same `encode`, loop and `decode`."""

    def __init__(self, folder: Path, description: dict[str, Any], device: str) -> None:
        super().__init__(folder, device)
        self.description = description
        self.kind = kind_from(description)
        self.takes_words = self.kind.takes_words
        self.text_count = 1 if self.takes_words else len(self.kind.task.text_keys) or None
        length = description["max_length"]
        model = ModelFolder(folder)
        self.tokenization = Tokenization.of_model(model, length or "auto")
        if self.is_onnx:
            self.model: Any = Session(folder)
        else:
            self.model = load_task_model(model, self.kind.auto_class).to(self.device)
        if description.get("windows"):
            self.tokenization = self.tokenization._replace(windows=True)
        if self.takes_words and not length:  # Another program may spell its tags in another way.
            self.kind = self.kind.for_finished_model(self.kind.labels)

    def texts_of(self, cells: Cells) -> Texts:
        return [self.kind.texts_of(row) for row in cells]

    def outputs(self, texts: Texts) -> np.ndarray:
        examples = self.kind.encode(texts, self.tokenization)
        logits = examples.predict(self.model, self.device, choose_precision("auto", self.device))
        return examples.answers(logits.numpy())

    def columns(self, cells: Cells) -> Columns:
        texts = self.texts_of(cells)
        return self.kind.columns(self.outputs(texts), texts, cells)


class VectorPredictor(Predictor):
    """`role`, "query" or "document", picks the prompt of an embedder that has them."""

    def __init__(self, folder: Path, device: str, role: str = "document") -> None:
        super().__init__(folder, device)
        self.role = role
        self.embedder = Embedder(
            folder, self.device, network=Session(folder) if self.is_onnx else None
        )

    def outputs(self, texts: Texts) -> np.ndarray:
        return self.embedder.encode([" ".join(row).strip() for row in texts], self.role)

    def columns(self, cells: Cells) -> Columns:
        # fp32 has no further digits, though Python would print them.
        return {"embedding": self.outputs(self.texts_of(cells)).astype(float).round(8).tolist()}


def predictor_for(folder: Path, device: str = "auto", role: str = "document") -> Predictor:
    """Any model that has no task is taken for an embedder."""
    description = description_of(folder)
    if description:
        return TaskPredictor(folder, description, device)
    return VectorPredictor(folder, device, role)


def _text(cell: Any) -> Any:
    """A cell as text, or as a list of words. pandas leaves NaN, which is not itself, in a gap."""
    if isinstance(cell, list | tuple):
        return [_text(word) for word in cell]
    if cell is None or cell != cell:
        return ""
    # Half of a surrogate pair is no character, and tokenizers refuse it.
    return str(cell).encode(errors="replace").decode()


def _has_text(cell: str | list[Any]) -> bool:
    return any(map(_has_text, cell)) if isinstance(cell, list) else has_text(cell)
