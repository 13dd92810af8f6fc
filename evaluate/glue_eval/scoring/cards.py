"""The card of a model that does a task: its labels, its scores, and how to call it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.support import ownership
from glue_eval.kinds import kind_named
from glue_eval.scoring.choosing import Outcome, scored_sets
from glue_eval.scoring.tables import percent

CARD = "README.md"
CARD_BESIDE_YOURS = "TRAINING.md"
CALIBRATION_BINS = 15

Description = Mapping[str, Any]  # The content of a task.json.


def scores_of(outcome: Outcome) -> list[dict[str, Any]]:
    """The figures of the very model that is kept, on each of its dev and test sets."""
    trial, record = outcome.best
    scores = []
    for scored in scored_sets(trial.data):
        kind, gold, answers = scored.kind, scored.split.labels, scored.answers(record)
        metrics = kind.measure(gold, answers, scored.name)
        confidence = record.confidence.get(scored.whole.digest)
        if confidence:
            pairs = zip(gold, answers, strict=True)
            is_right = [kind.spell(label) == answer for label, answer in pairs]
            error = calibration_error(scored.whole.of_scored(confidence), is_right)
            metrics["calibration_error"] = error
        title = scored.role if scored.name == kind.task.name else scored.name
        scores.append({"set": title, "rows": len(gold), "metrics": metrics})
    return scores


def calibration_error(confidence: Sequence[float], is_right: Sequence[bool]) -> float:
    """The mean distance of the confidence from the accuracy, over bins of equal width (ECE)."""
    gaps, _ = np.histogram(
        confidence, CALIBRATION_BINS, (0, 1), weights=np.subtract(confidence, is_right)
    )
    return float(abs(gaps).sum() / len(confidence))


def free_name(folder: Path) -> str:
    """A card that the user has edited stays, and ours goes beside it."""
    is_yours = os.path.lexists(folder / CARD) and not ownership.is_ours(folder / CARD)
    return CARD_BESIDE_YOURS if is_yours else CARD


def task_card(task: Description, usage: str, library: str = "transformers") -> str:
    blocks = [
        f"---\nlibrary_name: {library}\npipeline_tag: {kind_named(task['kind']).pipeline}\n---",
        f"# {task['name']}: a {task['kind']} model",
        "## Use",
        usage,
        *_calibration(task),
        "`python -m pretrain predict THIS_FOLDER FILE --to OUT` labels a file as the model was "
        "scored: with what was chosen on dev, and with long texts read in the same way.",
    ]
    if task.get("scores"):
        blocks += [
            "## Scores",
            "Each is x 100. The model was chosen and calibrated on dev, and on no other set.",
            "\n".join(map(_score_line, task["scores"])),
        ]
    if task["labels"]:
        # JSON shows any name as it is, where Markdown would read its marks.
        labels = json.dumps(task["labels"], ensure_ascii=False, indent=0)
        blocks += ["## Labels, in the order of the outputs", f"```json\n{labels}\n```"]
    return "\n\n".join(blocks) + "\n"


def pipeline_usage(task: Description) -> str:
    """Three lines that call the model with stock transformers."""
    text = '{"text": "A text", "text_pair": "Another"}' if len(task["columns"]) == 2 else '"A text"'
    kind = kind_named(task["kind"])
    lines = [
        "```python",
        "from transformers import pipeline",
        f'model = pipeline("{kind.pipeline}", "THIS_FOLDER")',
        f"print(model({text}, {kind.pipeline_options}))",
        "```",
    ]
    return "\n".join(lines)


def _calibration(task: Description) -> list[str]:
    fitted = task["fitted"]
    if "temperature" in fitted:
        divisor = f"{fitted['temperature']:.3f}"
        return [f"For calibrated probabilities, divide the logits by {divisor} before the softmax."]
    return ["`fitted` in task.json has the thresholds that were chosen on dev."] if fitted else []


def _score_line(score: Mapping[str, Any]) -> str:
    metrics = ", ".join(f"`{name}` {percent(value)}" for name, value in score["metrics"].items())
    return f"- {score['set']}, {score['rows']:,} rows: {metrics}"
