"""Several forms of a model side by side: the score of each with its interval, its speed, its size.

With no labelled rows, a form's score is its agreement with the first.
"""

import textwrap
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.support.console import table
from data_utils.support.errors import UserError
from glue_eval.kinds import Kind, kind_of
from glue_eval.kinds.base import Answers
from glue_eval.scoring.stats import gain, scores_without_rows
from glue_eval.scoring.tables import percent
from glue_eval.scoring.verdict import FEWEST_GROUPS, FEWEST_ROWS
from glue_eval.serving.predictor import Predictor, TaskPredictor, VectorPredictor
from glue_eval.splits import Split, TaskData, Texts

SAMPLE_ROWS = 512
SAMPLE_CHARACTERS = 40_000
WARM_UP_ROWS = 8
NEIGHBOURS = 10
WEIGHTS = ("*.safetensors", "*.bin", "*.onnx", "[0-9]*/*.safetensors")

Comparison = dict[str, Any]  # It is stored as JSON.


def compare(
    forms: Mapping[str, Predictor],
    data: TaskData | None,
    texts: Sequence[str],
    *,
    with_references: bool = False,
) -> Comparison:
    """Score on the task's test set, or else its dev set. `texts` stand in for a task's rows.

    The result's `unsound` says why the forms cannot be judged against the first, if they cannot.
    """
    first = next(iter(forms.values()))
    split = data and (data.scored_test or data.dev[data.task.name]).scored
    has_rows = split and isinstance(first, TaskPredictor)
    sample = _sample(split.texts if split and has_rows else as_rows(first, texts))
    timed = {name: _timed(form, sample) for name, form in forms.items()}

    part = "test" if data and data.scored_test else "dev"
    references: dict[str, float] = {}
    if data and split:
        kind = kind_of(data.task)
        metrics = [name for name in data.task.metrics if name not in kind.uncounted]
        score = f"the mean of {' and '.join(metrics)}" if metrics[1:] else metrics[0]
        measure = f"{score} on {len(split.texts):,} {part} rows of {data.task.name}"
        answers = {name: answers_of(form, data, split) for name, form in forms.items()}
        scores = {
            name: scores_without_rows(kind, split.labels, own, groups=split.groups)
            for name, own in answers.items()
        }
        firsts, *_ = answers.values()
        for name, method in kind.references(data).items() if with_references else ():
            references[name] = kind.rate(split, method(split, firsts))
        unsound = _why_unsound(data, split, firsts, references)
    else:
        what = "answers" if isinstance(first, TaskPredictor) else "nearest neighbours"
        measure = f"the share of the first row's {what} that it gives, on {len(sample):,} texts"
        unsound = f"there are only {len(sample)} texts" if len(sample) < FEWEST_ROWS else None
        (wanted, _), *_ = timed.values()
        scores = {
            name: _means_without_rows(_agreement(first, sample, outputs, wanted))
            for name, (outputs, _) in timed.items()
        }

    first_scores = next(iter(scores.values()))[None]
    rows = []
    for name, form in forms.items():
        own = gain(scores[name][None], np.zeros_like(first_scores), 1)
        change = gain(scores[name][None], first_scores, 1)
        rows.append(
            {
                "name": name,
                "score": own.mean,
                "low": own.low,
                "high": min(own.high or 0, 1),
                "change": {"mean": change.mean, "low": change.low, "high": change.high},
                "rows_per_s": len(sample) / timed[name][1],
                "device": form.device.type,
                "megabytes": megabytes(form.folder),
            }
        )
    characters = sum(len(" ".join(row)) for row in sample) / len(sample)
    return {
        "task": data and data.task.name,
        "measure": measure,
        "part": part,
        "unsound": unsound,
        "references": references,
        "characters_per_row": round(characters),
        "forms": rows,
    }


def _why_unsound(
    data: TaskData, split: Split, answers: Answers, references: Mapping[str, float]
) -> str | None:
    """`answers` are the first form's. To keep the score of one that only guesses means nothing."""
    kind = kind_of(data.task)
    if len(split.texts) < FEWEST_ROWS or 0 < len(set(split.groups)) < FEWEST_GROUPS:
        return "too few rows, or groups of rows, are scored"
    if data.scores_training_rows:
        return "the training file is also scored"
    if None in answers or kind.is_constant(answers):
        return "the first row's model gives no answers, or always the same"
    if kind.rate(split, answers) <= references.get("majority", 0):
        return "the first row's model does no better than a guess"
    return None


def format_comparison(comparison: Comparison) -> str:
    header = ["form", "score", "95% interval", "rows/s", "MB"]
    rows = [
        [
            form["name"] if form["device"] == "cpu" else f"{form['name']}, on {form['device']}",
            percent(form["score"]),
            f"{percent(form['low'])} to {percent(form['high'])}",
            f"{form['rows_per_s']:,.0f}",
            f"{form['megabytes']:,.1f}",
        ]
        for form in comparison["forms"]
    ]
    note = (
        f"The score is {comparison['measure']}, x 100. The timed rows have "
        f"{comparison['characters_per_row']:,} characters on average."
    )
    if comparison["unsound"]:
        note += f" The comparison is unsound: {comparison['unsound']}."
    return f"{table(header, rows)}\n{textwrap.fill(note, 100)}"


def as_rows(form: Predictor, texts: Sequence[str]) -> Texts:
    """Texts as a model takes them. One that reads pairs gets each text with the next."""
    return form.texts_of(
        list(pairwise(texts)) if form.text_count == 2 else [[one] for one in texts]
    )


def answering_kind(form: Predictor, data: TaskData) -> Kind:
    """The task as this model answers it. Refuses a model that does another."""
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
            f"the model in {form.folder} has the classes {', '.join(form.kind.labels):.200}, and "
            f"{data.task.name} has {', '.join(kind.labels):.200}. Give --score-on rows of the "
            "model's own classes, or fine-tune it again."
        ) from None


def answers_of(form: Predictor, data: TaskData, split: Split) -> Answers:
    kind: Any = answering_kind(form, data)
    if isinstance(form, VectorPredictor):
        return kind.answer(form.embedder, split)
    return kind.decode(form.outputs(split.texts), split.texts)


def megabytes(folder: Path) -> float:
    """The size of the weights. A folder may hold them in two formats, and then one counts."""
    sizes = [sum(file.stat().st_size for file in folder.glob(pattern)) for pattern in WEIGHTS]
    *formats, modules = sizes
    return (next(filter(None, formats), 0) + modules) / 1e6


def _sample(texts: Texts) -> Texts:
    """Rows from all over the set, as many as take a few seconds."""
    rows = np.random.default_rng(0).permutation(len(texts))[:SAMPLE_ROWS]
    sizes = accumulate(len(" ".join(texts[row])) for row in rows)
    count = sum(size <= SAMPLE_CHARACTERS for size in sizes)
    return [texts[row] for row in rows[: max(count, WARM_UP_ROWS)]]


def _timed(form: Predictor, sample: Texts) -> tuple[np.ndarray, float]:
    """The outputs, and the seconds from the texts to them."""
    form.outputs(sample[:WARM_UP_ROWS])
    began = time.perf_counter()
    outputs = form.outputs(sample)
    return outputs, time.perf_counter() - began


def _agreement(
    first: Predictor, texts: Texts, outputs: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """For each text, from 0 to 1. Neighbours can be compared even between vectors of two widths."""
    if not isinstance(first, TaskPredictor):
        ours, theirs = _neighbours(outputs), _neighbours(wanted)
        return (ours[:, :, None] == theirs[:, None]).any(2).mean(1)
    if not first.kind.task.classes:  # Two numbers agree within a tenth of the deviation.
        return abs(outputs - wanted)[:, 0] <= 0.1 * wanted.std()
    answers = (first.kind.decode(one, texts) for one in (outputs, wanted))
    return np.array([ours == theirs for ours, theirs in zip(*answers, strict=True)])


def _neighbours(vectors: np.ndarray) -> np.ndarray:
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    distances = 2 * np.eye(len(units)) - units @ units.T  # No text is its own neighbour.
    return distances.argsort(1, kind="stable")[:, : np.clip(len(units) // 4, 1, NEIGHBOURS)]


def _means_without_rows(values: np.ndarray) -> np.ndarray:
    """As `scores_without_rows` gives them: the mean, and then the mean without each value."""
    return np.append(values.mean(), (values.sum() - values) / max(len(values) - 1, 1))
