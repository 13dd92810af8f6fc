"""A file of labelled texts or text pairs as a task. ERNIE's relevance task, `ir`, is one.

Rows are drawn at random with replacement, and each rank holds the file in memory.
"""

import hashlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_utils.readers.annotations import read_table
from data_utils.readers.labelled import Reading, read_labelled
from data_utils.readers.options import LabelledColumns, TaskReading
from data_utils.readers.table import Table, describe_reading
from data_utils.support.errors import UserError
from data_utils.support.options import FilePath, setting
from pretrain.tasks.base import Context, SentenceTask
from pretrain.text.documents import Document, Segment
from pretrain.text.example import Example
from pretrain.text.sampler import TextSource

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

log = logging.getLogger(__name__)

HELD_OUT_ONE_IN = 20


class LabelledTask(SentenceTask):
    """Predict the class or number that the user's file gives."""

    own_data = True
    needs = "labelled rows that fit in seq_length"

    class Options(LabelledColumns, SentenceTask.Options):
        data: FilePath | None = setting(None, "the file of labelled texts or text pairs")
        valid_data: FilePath | None = setting(
            None, "held-out rows; by default, a twentieth of the file"
        )

    options: Options

    @property
    def data_setting(self) -> str:
        return f"labelled_tasks.{self.name}.data"

    def set_up(self, context: Context) -> None:
        if not self.options.data:
            raise UserError(
                f"the task {self.name} reads your own labelled file. "
                f"Name it with {self.data_setting}."
            )
        files = [Path(file) for file in (self.options.data, self.options.valid_data) if file]
        train, tables = self._read(files)
        log.info("%s: %s", self.name, describe_reading(*train, tables))
        for note in (note for table in tables for note in table.notes):
            log.warning("%s: %s", self.name, note)
        if train.classes and len(train.classes) == 1:
            raise UserError(
                f"every row of {files[0]} has the label '{train.classes[0]}', "
                "so there is nothing to learn."
            )
        self.class_names = train.classes or ()
        self.classes = len(self.class_names) or None
        self.segments = len(train.text_keys)
        self.labels = np.array([row.label for table in tables for row in table.rows], np.float32)

        texts = [row.texts for table in tables for row in table.rows]
        encoded = context.tokenizer.encode_batch([text for row in texts for text in row])
        self.tokens = np.concatenate([ids for ids, _ in encoded])
        self.flags = np.concatenate([flags for _, flags in encoded])
        self.bounds = np.append(0, np.cumsum([len(ids) for ids, _ in encoded]))
        self.store = context.stores[0]  # it lends its statistics to the token tasks

        held_out = self._held_out(texts, len(tables[0].rows))
        has_text = (np.diff(self.bounds).reshape(len(texts), -1) > 0).all(1)
        self.train_rows = np.flatnonzero(has_text & ~held_out)
        self.held_out_rows = np.flatnonzero(has_text & held_out)
        if not len(self.train_rows) or not len(self.held_out_rows):
            raise UserError(
                f"{self.options.data} has too few different texts to train {self.name} "
                "and to score it."
            )

    def _read(self, files: list[Path]) -> tuple[Reading, list[Table]]:
        options = TaskReading(**self.options.model_dump(include=set(LabelledColumns.model_fields)))
        tables = [read_table(file, options, options.label_key) for file in files]
        return read_labelled(tables, options, single_label=True), tables

    def _held_out(self, texts: list[tuple[str, ...]], train_count: int) -> np.ndarray:
        """Return whether each row is held out, by its first text, which may be a shared query."""
        if self.options.valid_data:
            return np.arange(len(texts)) >= train_count
        return held_out_by_text([row[0] for row in texts])

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        sampler = source.sampler
        rows = self.held_out_rows if sampler.held_out else self.train_rows
        row = int(rows[sampler.choose(len(rows))])
        segments = []
        for text in range(row * self.segments, (row + 1) * self.segments):
            part = slice(*self.bounds[text : text + 2])
            document = Document(self.tokens[part], self.flags[part], self.store, key=text)
            segments.append(Segment(document, 0, len(document)))
        (room,) = source.rooms
        excess = sum(map(len, segments)) + sampler.vocabulary.frame(self.segments) - room
        # Trimming may make a label untrue, so it is only for texts longer than a whole row.
        if excess > 0 and room < sampler.style.seq_length:
            return []
        for _ in range(excess):
            max(segments, key=len).stop -= 1
        return self.labelled_example(source, segments, float(self.labels[row]))

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import heads

        if self.classes:
            return heads.Classifier(encoder, self.classes)
        labels = self.labels[self.train_rows]
        return heads.Regressor(encoder, float(labels.std()) or 1.0, centre=float(labels.mean()))

    def training_texts(self) -> list[tuple[str, ...]]:
        _, [table] = self._read([Path(str(self.options.data))])
        return [row.texts for row in table.rows]

    def identity(self) -> str:
        arrays = (self.tokens, self.bounds, self.labels)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def held_out_by_text(texts: list[str]) -> np.ndarray:
    """Return whether each row is held out. Rows with the same text are on the same side."""
    digests = [hashlib.sha256(text.encode()).digest() for text in texts]
    keys = np.array([int.from_bytes(digest[:7]) for digest in digests])
    distinct = np.unique(keys)
    return keys >= distinct[-max(1, len(distinct) // HELD_OUT_ONE_IN)]


class Relevance(LabelledTask):
    """ERNIE: is this title strongly relevant, weakly relevant or unrelated to the query?"""

    name = "ir"
    data_setting = "ir_data"
