"""Scores a version of a classifier, and decides whether it replaces the current one."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binom

from backbones.kinds.base import Answers
from backbones.kinds.classification import Classification
from data_utils.labelled.splits import TaskData
from data_utils.support.console import PROGRESS
from pretrain.storage import checkpoint
from pretrain.storage.classifier_rows import StoredRow, read_rows
from pretrain.tasks.classify import LowerLayers, head_matrix
from pretrain.verdict.classifier_record import ClassifierRecord, Promotion
from pretrain.verdict.measurement import LABELS_ALONE, Measurement
from pretrain.workflows.classifier_data import ClassifierTexts
from pretrain.workflows.classifier_inputs import label_changes

log = logging.getLogger(PROGRESS)

# Unlabelled texts show how much surer the final model is, if there are enough of them.
MIN_CALIBRATION_TEXTS, CALIBRATION_TEXTS = 100, 1000
LIKELIHOOD_RATIO = 20  # By which chance must explain the labels better, for them to be wrong.


class VersionScoring:
    """Runs the models of a version's stages, and those of the version before, on its texts."""

    def __init__(
        self,
        run: Path,
        start: Path,
        record: ClassifierRecord,
        texts: ClassifierTexts,
        data: TaskData,
    ) -> None:
        self.run, self.start, self.record, self.texts, self.data = run, start, record, texts, data
        self.kind = kind_for(record)

    @cached_property
    def lower(self) -> LowerLayers | None:
        """The outputs of the layers that stay as this version's first stage left them, if any."""
        if not (self.record.unlabelled and self.record.frozen_layers):
            return None
        log.info("Encoding the texts")
        first = checkpoint.of_stage(self.run, self.record.stages[0].name)
        return self.texts.lower_layers(first.encoder, self.record.frozen_layers)

    def held_out(self) -> Measurement:
        """Score the last model that has not seen the held-out labels, and the other candidates."""
        record, rows = self.record, self.texts.held_out
        references = self._references(rows, holds_out=True)
        if record.stages[0].name != record.measured_stage:
            references[LABELS_ALONE] = self._answers(record, record.stages[0].name, rows)
        answers = self._answers(record, record.measured_stage, rows)
        [split] = self.data.dev.values()
        return Measurement.of(self.data, split, answers, references)

    def finish(self, previous: ClassifierRecord | None) -> None:
        """Add the calibration, the score on any test file and the promotion to the record."""
        record, texts = self.record, self.texts
        has_enough = len(texts.unlabelled) >= MIN_CALIBRATION_TEXTS
        sample = texts.unlabelled[: CALIBRATION_TEXTS if has_enough else 0]
        logits = self._logits(record.measured_stage, np.append(texts.held_out, sample))
        held_out, before = np.split(logits, [len(texts.held_out)])
        after = self._logits(record.name, sample) if len(sample) else before
        labels = texts.labels[texts.held_out].tolist()
        record.fitted = dict(self.kind.calibrate_successor(held_out, labels, before, after).fitted)

        answers = self.kind.decode(held_out, ())
        if test := self.data.scored_test:
            answers = self._answers(record, record.name, texts.test)
            references = self._references(texts.test, holds_out=False)
            record.test = Measurement.of(self.data, test, answers, references)
        if previous:
            record.promotion = self._promotion(previous, answers, held_out)

    def _promotion(
        self, previous: ClassifierRecord, answers: Answers, held_out: np.ndarray
    ) -> Promotion:
        """Compare the two final models on the test rows or, without any, the two measured ones."""
        texts = self.texts
        rows, stage = texts.held_out, previous.measured_stage
        if self.record.test:
            rows, stage = texts.test, previous.name
        gold = np.array([texts.rows[text].label for text in rows])
        was_right, is_right = gold == self._answers(previous, stage, rows), gold == answers
        broken, fixed = int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum())
        # A net loss within one standard error of the paired difference is not a loss.
        is_worse = broken - fixed > (broken + fixed) ** 0.5

        new, corrected = label_changes(texts.rows, read_rows(self.run, previous.name))
        unseen = np.union1d(new, np.intersect1d(corrected, texts.held_out))
        look_wrong = self._look_wrong(previous, unseen, held_out)
        return Promotion(
            promoted=not (is_worse or look_wrong),
            previous=was_right.mean(),
            previous_name=previous.name,
            broken=broken,
            fixed=fixed,
            labels_look_wrong=look_wrong,
            new_labels=len(new),
            corrected_labels=len(corrected),
            new_classes=[name for name in texts.classes if name not in previous.classes],
        )

    def _look_wrong(
        self, previous: ClassifierRecord, rows: np.ndarray, held_out: np.ndarray
    ) -> bool:
        """Return whether these labels contradict models that did not train on them.

        Corrupted labels also corrupt the held-out rows, on which both models then do equally badly.
        The previous model judges the labels of its own classes, and the new one those of the rest.
        """
        texts, earlier = self.texts, kind_for(previous)
        is_known = np.isin(
            texts.labels[rows], texts.names[np.isin(texts.classes, previous.classes)]
        )
        known = rows[is_known]
        others = np.isin(texts.held_out, rows[~is_known])
        judged = [(self.kind, held_out[others], texts.held_out[others])]
        if len(known):
            judged.append((earlier, self._logits(previous.measured_stage, known), known))
        return any(
            _are_contradicted(kind, previous.fitted, logits, [texts.rows[at] for at in numbers])
            for kind, logits, numbers in judged
            if len(numbers)
        )

    def _references(self, rows: np.ndarray, *, holds_out: bool) -> dict[str, Answers]:
        """Return the answers of TF-IDF and of the frozen starting model, from the same labels."""
        known = self.texts.labelled(names=self.record.uses_names, holds_out=holds_out)
        both = np.append(known, rows)
        teachers = self.texts.teachers(both, self.texts.encode(self.start, both))
        return {
            name: self.kind.decode(getattr(teachers, name)(np.arange(len(known)))[len(known) :], ())
            for name in ("frozen", "tfidf")
        }

    def _answers(self, version: ClassifierRecord, stage: str, rows: np.ndarray) -> Answers:
        return kind_for(version).decode(self._logits(stage, rows), ())

    def _logits(self, stage: str, rows: np.ndarray) -> np.ndarray:
        saved = checkpoint.of_stage(self.run, stage)
        matrix: Any = head_matrix(saved.tensors(checkpoint.TASKS))
        is_own = any(stage == own.name for own in self.record.stages)
        lower = self.lower if is_own and rows.max() < len(self.texts.trainable) else None
        return self.texts.encode(saved.encoder, rows, lower)[0] @ matrix.T


def kind_for(record: ClassifierRecord) -> Classification:
    """Return the task that a version's models answer, with the calibration of its final one."""
    task = Classification.new_task(Path(record.labels_file).stem, record.classes, [record.text_key])
    return Classification(task, fitted=record.fitted)


def _are_contradicted(
    kind: Classification, fitted: Mapping[str, Any], logits: np.ndarray, rows: list[StoredRow]
) -> bool:
    """Return whether the labels agree with a model as if by chance, and not as it is confident.

    Rows that are merely hard pass, since the model is not confident of them.
    """
    agreeing = sum(a == row.label for a, row in zip(kind.decode(logits, ()), rows, strict=True))
    confidence = np.mean(Classification(kind.task, fitted=fitted).confidence(logits, ()))
    chance = 1 / logits.shape[1]
    by_chance, as_expected = binom.logpmf(agreeing, len(rows), [chance, max(confidence, chance)])
    return bool(by_chance - as_expected > np.log(LIKELIHOOD_RATIO))
