"""The model card of an export: the verdict on its weights, and how they were trained."""

import html
import re
from pathlib import Path
from typing import Any

from data_utils.support.options import format_count
from pretrain.planning.spec import summarise, without_folders
from pretrain.reporting.advice import advise
from pretrain.reporting.runs import ShownRun, one_line
from pretrain.reporting.verdict import judge
from pretrain.storage.checkpoint import Checkpoint
from pretrain.tasks import MLM


def model_card(
    saved: Checkpoint, model: Any, *, task: str | None = None, blend: float | None = None
) -> str:
    """`task` and `blend` are the export's, which then has other weights than those that the run measured."""
    from backbones.loading import pipeline_tag

    config, altered = model.config, []
    if blend not in (None, 1):
        altered.append(
            f"They are a blend: {blend:g} x the run's, and the rest from those that it started from."
        )
    if task not in (None, MLM):
        altered.append(f"They hold the vector of the task {task}.")
    blocks = [
        f"---\nlibrary_name: transformers\npipeline_tag: {pipeline_tag(model)}\n---",
        f"# A {config.model_type} encoder of {config.num_hidden_layers} layers x {config.hidden_size}",
        *_verdict(saved, altered),
        "## Training",
        *_training(saved),
        "Load it with `AutoTokenizer` and `AutoModel`, or any other of transformers' classes.",
    ]
    return "\n\n".join(blocks) + "\n"


def _verdict(saved: Checkpoint, altered: list[str]) -> list[str]:
    run = ShownRun.around(saved)
    if altered or not run:
        reasons = altered or ["Their run's log was not at hand."]
        unknown = _text(" ".join(["No scores are known for these weights.", *reasons]))
        return [
            f"**Did it help?** {unknown} `python -m pretrain evaluate` and `python -m glue_eval` measure them."
        ]
    verdict = judge(run, saved.progress.step)
    # Without the commands, which name folders of the machine.
    lists = verdict.findings | {"To try next": [step.text for step in advise(run, verdict)]}
    blocks = [f"**Did it help?** {_text(verdict.answer)}"]
    for heading, items in lists.items():
        blocks += [f"{heading}:", "\n".join(f"- {_text(item)}" for item in items)] if items else []
    return blocks


def _training(saved: Checkpoint) -> list[str]:
    spec, progress = saved.spec, saved.progress
    plan, left = summarise(spec.stages), progress.tokens
    origin = (
        f"from {_name(without_folders(spec.model.init))}" if spec.model.init else "from scratch"
    )
    if commit := spec.start.commit:
        origin += f" (commit {_name(commit)})"
    sentences = [
        f"Trained {origin} with continual-pretrain, for {progress.step:,} of {plan['steps']:,} planned steps "
        f"({progress.tokens:,} tokens)."
    ]
    if plan["always"]:
        sentences.append(f"`{MLM}` joined every step.")
    if (parent := spec.parent) and progress.step > parent.step:
        sentences.append(
            f"It branched off the run {_name(Path(parent.name).name)} at step {parent.step:,}."
        )
    rows = [
        "| Stage | Planned tasks and tokens | Data | Rows | Tokens trained |",
        "|---|---|---|---|---|",
    ]
    for stage in plan["stages"]:
        tasks = ", ".join(f"{key} {format_count(tokens)}" for key, tokens in stage["tasks"].items())
        shape, done = f"{stage['batch_size']} x {stage['seq_length']}", min(left, stage["tokens"])
        cells = [stage["name"], tasks, ", ".join(stage["data"]), shape, f"{done:,}"]
        rows.append(f"| {' | '.join(map(_text, cells))} |")
        left -= done
    return [" ".join(sentences), "\n".join(rows)]


def _text(text: str) -> str:
    """Markdown that shows as this text. An underscore within a word means nothing there."""
    return re.sub(
        r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])",
        r"\\\g<0>",
        html.escape(one_line(text), quote=False),
    )


def _name(name: str) -> str:
    return _text(name) if "`" in name else f"`{one_line(name)}`"
