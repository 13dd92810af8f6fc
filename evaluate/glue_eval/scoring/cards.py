"""Model cards. Every model folder that we write gets its README.md from `write_card`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from backbones.folders import MODULES
from backbones.kinds import kind_named
from backbones.model_folder import ModelFolder
from data_utils.support import markdown, ownership
from glue_eval.scoring.choosing import Selection, scored_sets
from glue_eval.scoring.tables import percent

CALIBRATION_BINS = 15
ENCODER_USAGE = "Load it with transformers' `AutoTokenizer` and `AutoModel`, or any task's class."
EMBEDDER_USAGE = (
    "Load it with sentence-transformers' `SentenceTransformer`, and call `encode_query` and "
    "`encode_document`. `AutoModel` alone lacks its pooling and any dense layer."
)
POOLED_HEAD_USAGE = """\
import json
from sentence_transformers import SentenceTransformer
labels = json.load(open("THIS_FOLDER/task.json", encoding="utf-8"))["labels"]
logits = SentenceTransformer("THIS_FOLDER").encode(["A text"])
print([labels[best] for best in logits.argmax(1)])"""


def write_card(
    folder: Path, task: Mapping[str, Any] | None, body: str = "", onnx_usage: str = ""
) -> None:
    """Write the card of the model in `folder`. If the user has edited it, write TRAINING.md.

    Args:
        folder: A model folder that is complete except for its card.
        task: The content of its task.json, or None for an encoder or an embedder.
        body: Markdown to put first, such as a verdict.
        onnx_usage: For an ONNX export, Markdown that shows how to call it.
    """
    config = json.loads((folder / "config.json").read_bytes())
    title, library, details = f"A {config['model_type']} encoder", "transformers", ""
    if task:
        title = f"{task['name']}: a {task['kind']} model"
        tag, usage = kind_named(task["kind"]).pipeline, _pipeline_usage(task)
        details = _task_details(task)
        if ModelFolder(folder).has_pooled_head:
            library, usage = "sentence-transformers", markdown.code(POOLED_HEAD_USAGE, "python")
    elif (folder / MODULES).is_file():
        title, library = f"A {config['model_type']} embedder", "sentence-transformers"
        tag, usage = "sentence-similarity", EMBEDDER_USAGE
    else:
        tag, usage = "fill-mask" if _has_mlm_head(config) else "feature-extraction", ENCODER_USAGE
    card = markdown.join(
        f"---\nlibrary_name: {'onnx' if onnx_usage else library}\npipeline_tag: {tag}\n---",
        f"# {markdown.escape(title)}",
        body,
        "## Use",
        onnx_usage or usage,
        details,
    )
    ownership.write_text(folder / "README.md", card + "\n", if_edited="TRAINING.md")


def kept_model_scores(selection: Selection) -> list[dict[str, Any]]:
    """Return the metrics of the model that is kept, on each dev and test set, for its task.json."""
    trial, record = selection.best
    scores = []
    for scored in scored_sets(trial.data):
        kind, gold, answers = scored.kind, scored.split.labels, scored.answers(record)
        metrics = kind.measure(gold, answers, scored.name)
        confidence = record.confidence.get(scored.unfiltered.digest)
        if confidence:
            pairs = zip(gold, answers, strict=True)
            is_right = [kind.spell(label) == answer for label, answer in pairs]
            error = calibration_error(scored.unfiltered.of_scored(confidence), is_right)
            metrics["calibration_error"] = error
        title = scored.role if scored.name == kind.task.name else scored.name
        scores.append({"set": title, "rows": len(gold), "metrics": metrics})
    return scores


def calibration_error(confidence: Sequence[float], is_right: Sequence[bool]) -> float:
    """Return the expected calibration error (ECE), over bins of equal width."""
    gaps, _ = np.histogram(
        confidence, CALIBRATION_BINS, (0, 1), weights=np.subtract(confidence, is_right)
    )
    return float(abs(gaps).sum() / len(confidence))


def _has_mlm_head(config: Mapping[str, Any]) -> bool:
    [architecture] = config["architectures"]
    is_discriminator = architecture == "ElectraForPreTraining"
    return (
        architecture.endswith(("MaskedLM", "PreTraining", "LMHeadModel")) and not is_discriminator
    )


def _pipeline_usage(task: Mapping[str, Any]) -> str:
    text = '{"text": "A text", "text_pair": "Another"}' if len(task["columns"]) == 2 else '"A text"'
    kind = kind_named(task["kind"])
    lines = [
        "from transformers import pipeline",
        f'model = pipeline("{kind.pipeline}", "THIS_FOLDER")',
        f"print(model({text}, {kind.pipeline_options}))",
    ]
    return markdown.code("\n".join(lines), "python")


def _task_details(task: Mapping[str, Any]) -> str:
    """Return the calibration, the scores and the labels of a task model."""
    blocks = [
        "`python -m pretrain predict THIS_FOLDER FILE --to OUT` labels a file exactly as the model "
        "was scored, with the same calibration and the same handling of long texts."
    ]
    if "temperature" in task["fitted"]:
        divisor = f"{task['fitted']['temperature']:.3f}"
        blocks += [f"For calibrated probabilities, divide the logits by {divisor} before softmax."]
        if (unknown := task["fitted"].get("unknown_logit")) is not None:
            blocks[-1] += f' First append the logit {unknown:.3f}, which stands for "no class".'
    elif task["fitted"]:
        blocks += ["`fitted` in task.json has the thresholds that were chosen on dev."]
    if task.get("scores"):
        blocks += [
            "## Scores",
            "Each is x 100. The model was chosen and calibrated on dev, and on no other set.",
            "\n".join(map(_score_line, task["scores"])),
        ]
    if task["labels"]:
        labels = json.dumps(task["labels"], ensure_ascii=False, indent=0)
        blocks += ["## Labels, in the order of the outputs", markdown.code(labels, "json")]
    return markdown.join(*blocks)


def _score_line(score: Mapping[str, Any]) -> str:
    metrics = ", ".join(f"`{name}` {percent(value)}" for name, value in score["metrics"].items())
    return f"- {score['set']}, {score['rows']:,} rows: {metrics}"
