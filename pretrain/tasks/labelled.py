"""A file of labelled texts or text pairs as a task. ERNIE's relevance task, `ir`, is one of these."""

import hashlib
from pathlib import Path

import numpy as np

from data_utils.readers.labelled import LabelledColumns, read_labelled_sets
from data_utils.support.errors import UserError
from data_utils.support.options import FilePath, setting
from pretrain.tasks.base import Backbone, Context, Head, Layout, SentenceTask
from pretrain.text.documents import Document, Segment
from pretrain.text.sampler import Sampler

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

    def set_up(self, context: Context) -> None:
        if not self.options.data:
            raise UserError(
                f"the task {self.name} reads your own labelled file. Name it with {self.data_setting}."
            )
        files = [Path(file) for file in (self.options.data, self.options.valid_data) if file]
        train, *_ = parts = read_labelled_sets(files, self.options)
        if train.classes:
            if len(train.classes) == 1:
                raise UserError(
                    f"every row of {files[0]} has the label '{train.classes[0]}', so there is nothing to learn."
                )
            self.class_names, self.classes = train.classes, len(train.classes)
        self.segments = len(train.texts[0])
        self.labels = np.array([target for part in parts for target in part.targets], np.float32)
        texts = [row for part in parts for row in part.texts]
        self._tokenise(texts, context)
        # By the first text, so that a query never stands on both sides.
        self.keys = np.array(
            [int.from_bytes(hashlib.sha256(row[0].encode()).digest()[:7]) for row in texts]
        )
        if self.options.valid_data:
            held_out = np.arange(len(texts)) >= len(train.texts)
        else:
            distinct = np.unique(self.keys)
            held_out = self.keys >= distinct[-max(1, len(distinct) // HELD_OUT_ONE_IN)]
        usable = (np.diff(self.bounds).reshape(len(texts), -1) > 0).all(1)
        self.rows = {
            False: np.flatnonzero(usable & ~held_out),
            True: np.flatnonzero(usable & held_out),
        }
        if not all(map(len, self.rows.values())):
            raise UserError(
                f"{self.options.data} has too few different texts to train {self.name} and to score it."
            )

    @property
    def data_setting(self) -> str:
        return f"labelled_tasks.{self.name}.data"

    def _tokenise(self, texts: list[tuple[str, ...]], context: Context) -> None:
        encoded = context.tokenizer.encode_batch([text for row in texts for text in row])
        self.tokens, self.flags = (np.concatenate(arrays) for arrays in zip(*encoded, strict=True))
        self.bounds = np.append(0, np.cumsum([len(ids) for ids, _ in encoded]))
        self.store = context.stores[0]  # lends its statistics to the token tasks

    def lay_out(self, anchor: Segment, room: int, sampler: Sampler) -> Layout | None:
        rows = self.rows[sampler.held_out]
        row = int(rows[sampler.choose(len(rows))])
        segments = []
        for text in range(row * self.segments, (row + 1) * self.segments):
            part = slice(*self.bounds[text : text + 2])
            document = Document(self.tokens[part], self.flags[part], self.store, key=text)
            segments.append(Segment(document, 0, len(document)))
        # Trimming keeps a label true only while most of the text is left, so it is for texts longer than a row.
        excess = sum(map(len, segments)) + sampler.vocabulary.frame(self.segments) - room
        if excess > 0 and room < sampler.seq_length:
            return None
        for _ in range(excess):
            max(segments, key=len).stop -= 1
        return segments, float(self.labels[row])

    def head(self, encoder: Backbone) -> Head:
        from pretrain.tasks import heads

        if self.classes:
            return super().head(encoder)
        labels = self.labels[self.rows[False]]
        return heads.Regressor(encoder, float(labels.std()) or 1.0, centre=float(labels.mean()))

    def identity(self) -> str:
        return hashlib.sha256(
            b"".join(a.tobytes() for a in (self.tokens, self.bounds, self.labels))
        ).hexdigest()


class Relevance(LabelledTask):
    """ERNIE: is this title strongly relevant, weakly relevant or unrelated to the query?"""

    name = "ir"

    @property
    def data_setting(self) -> str:
        return "ir_data"
