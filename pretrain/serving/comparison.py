"""Compares forms of a model, such as torch and int8, by score, speed and size.

Without labelled rows, a form's score is its agreement with the first form.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from backbones.kinds import Kind, kind_of
from backbones.kinds.base import Answers
from data_utils.labelled.splits import Split, TaskData, Texts
from data_utils.readers.messages import list_names
from data_utils.support.errors import UserError
from glue_eval.scoring.gain import Scores, chance_score, compare, margin_of_error, score_answers
from pretrain.serving.forms import Form, FormComparison
from pretrain.serving.predictor import Predictor, TaskPredictor, VectorPredictor

SAMPLE_ROWS = 512
SAMPLE_CHARACTERS = 40_000
WARM_UP_ROWS = 8
NEIGHBOURS = 10
WEIGHTS = ("*.safetensors", "*.bin", "*.onnx", "[0-9]*/*.safetensors")


def compare_forms(
    forms: Mapping[str, Predictor],
    data: TaskData | None,
    texts: Sequence[str],
    *,
    with_references: bool = False,
) -> FormComparison:
    """Score, time and weigh each form, and compare it with the first.

    Args:
        forms: The predictors by name.
        data: The task. Its test set is scored, or its dev set if it has none.
        texts: Unlabelled text, which is used if there is no task, and to time an embedder.
        with_references: Whether to score the simple methods too, such as TF-IDF.
    """
    first_name, first = next(iter(forms.items()))
    split = data and (data.scored_test or data.dev[data.task.name]).scored
    has_rows = split and isinstance(first, TaskPredictor)
    sample = _sample(split.texts if split and has_rows else as_rows(first, [*dict.fromkeys(texts)]))
    timed = {name: _timed(form, sample) for name, form in forms.items()}

    part = "test" if data and data.scored_test else "dev"
    references: dict[str, float] = {}
    if data and split:
        kind = kind_of(data.task)
        metrics = [name for name in data.task.metrics if name not in kind.uncounted]
        metric = f"the mean of {' and '.join(metrics)}" if metrics[1:] else metrics[0]
        role = part if data.train or data.scored_test else "held-out"
        measure = f"{metric} on {len(split.texts):,} {role} rows of {data.task.name}"
        if missing := answering_kind(first, data).missing_classes:
            measure += f" (the model lacks the classes {list_names(missing)}, and gets those wrong)"
        answers = {name: answers_of(form, data, split) for name, form in forms.items()}
        scores = {name: score_answers(kind, data, split, [own]) for name, own in answers.items()}
        for name, method in kind.references(data).items() if with_references else ():
            references[name] = kind.rate(split, method(split, answers[first_name]))
        guess = max(chance_score(kind, split, answers[first_name]), references.get("majority", 0))
        if not scores[first_name].flaw and kind.rate(split, answers[first_name]) <= guess + 1e-9:
            flaw = f"the {first_name} model does no better than a guess"
            scores[first_name] = replace(scores[first_name], flaw=flaw)
    else:
        what = "answers" if isinstance(first, TaskPredictor) else "nearest neighbours"
        measure = f"the agreement with the {first_name} model's {what}, on {len(sample):,} texts"
        scores = {
            name: _mean_scores(_agreement(first, sample, outputs, timed[first_name][0]))
            for name, (outputs, _) in timed.items()
        }

    rows = []
    for name, form in forms.items():
        values = np.nan_to_num(scores[name].values)  # An undefined score is shown as 0.
        score, margin = values[0, 0], margin_of_error(values)
        rows.append(
            Form(
                name=name,
                score=score,
                low=score - margin if data else max(score - margin, 0),
                high=min(score + margin, 1),
                change=compare(scores[name], scores[first_name]),
                rows_per_s=len(sample) / timed[name][1],
                device=form.device_type,
                megabytes=megabytes(form.folder),
            )
        )
    return FormComparison(
        task=data.task.name if data else None,
        measure=measure,
        part=part,
        unsound=next((row.change.reason for row in rows if row.change.reason), None),
        references=references,
        characters_per_row=round(sum(len(" ".join(row)) for row in sample) / len(sample)),
        forms=rows,
    )


def as_rows(form: Predictor, texts: Sequence[str]) -> Texts:
    """Turn texts into a model's input rows. A model of pairs gets each text with the next."""
    return form.texts_of(
        list(pairwise(texts)) if form.text_count == 2 else [[text] for text in texts]
    )


def answering_kind(form: Predictor, data: TaskData) -> Kind:
    """Return the task with this model's labels and calibration. Refuses a model of another task."""
    kind = kind_of(replace(data.task, scale=None))  # A kept model's outputs have their own scale.
    own = form.kind.name if isinstance(form, TaskPredictor) else "search"
    if own != kind.name:
        raise UserError(
            f"{data.task.name} is a {kind.name} task, but the model in {form.folder} is for {own}. "
            "Give --score-on a task that it does."
        )
    if not isinstance(form, TaskPredictor):
        return kind
    try:
        return replace(kind, fitted=form.kind.fitted).for_finished_model(form.kind.labels)
    except UserError:
        raise UserError(
            f"the model in {form.folder} has the classes {list_names(form.kind.labels)}, and "
            f"{data.task.name} has {list_names(kind.labels)}. Give --score-on rows of the "
            "model's own classes, or fine-tune it again."
        ) from None


def answers_of(form: Predictor, data: TaskData, split: Split) -> Answers:
    """Return a model's answers to one of the sets of a task."""
    kind: Any = answering_kind(form, data)
    if isinstance(form, VectorPredictor):
        return kind.answer(form.embedder, split)
    return kind.decode(form.outputs(split.texts), split.texts)


def megabytes(folder: Path) -> float:
    """Return the size of the weights. If a folder has them in two formats, only one counts."""
    sizes = [sum(file.stat().st_size for file in folder.glob(pattern)) for pattern in WEIGHTS]
    *formats, modules = sizes
    return (next(filter(None, formats), 0) + modules) / 1e6


def _sample(texts: Texts) -> Texts:
    """Sample as many rows as a model can answer in a few seconds."""
    rows = np.random.default_rng(0).permutation(len(texts))[:SAMPLE_ROWS]
    sizes = accumulate(len(" ".join(texts[row])) for row in rows)
    count = sum(size <= SAMPLE_CHARACTERS for size in sizes)
    return [texts[row] for row in rows[: max(count, WARM_UP_ROWS)]]


def _timed(form: Predictor, sample: Texts) -> tuple[np.ndarray, float]:
    """Return the outputs and the seconds that they took, including tokenisation."""
    form.outputs(sample[:WARM_UP_ROWS])
    began = time.perf_counter()
    outputs = form.outputs(sample)
    return outputs, time.perf_counter() - began


def _agreement(
    first: Predictor, texts: Texts, outputs: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Return each text's agreement, from 0 to 1. Vectors of any width agree by their neighbours."""
    if not isinstance(first, TaskPredictor):
        ours, theirs = _neighbours(outputs), _neighbours(wanted)
        return (ours[:, :, None] == theirs[:, None]).any(2).mean(1)
    if not first.kind.task.classes:  # Two numbers agree within a tenth of the deviation.
        return abs(outputs - wanted)[:, 0] <= 0.1 * wanted.std()
    answers = (first.kind.decode(side, texts) for side in (outputs, wanted))
    return np.array([ours == theirs for ours, theirs in zip(*answers, strict=True)])


def _neighbours(vectors: np.ndarray) -> np.ndarray:
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    distances = 2 * np.eye(len(units)) - units @ units.T  # No text is its own neighbour.
    return distances.argsort(1, kind="stable")[:, : np.clip(len(units) // 4, 1, NEIGHBOURS)]


def _mean_scores(values: np.ndarray) -> Scores:
    """Return the mean of a value for each row, with its jackknife."""
    left_out = (values.sum() - values) / max(len(values) - 1, 1)
    return Scores(np.append(values.mean(), left_out)[None], len(values))
