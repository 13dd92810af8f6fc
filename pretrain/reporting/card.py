"""The model card of an export: the verdict on its weights, and how they were trained."""

import html
import re
from pathlib import Path
from typing import Any

from backbones.folders import MODULES
from data_utils.support.options import format_count
from pretrain.planning.spec import PlanSummary, summarise, without_folders
from pretrain.reporting.runs import ShownRun, one_line
from pretrain.reporting.verdict import judge
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import Choice
from pretrain.storage.student import task_pipeline
from pretrain.tasks import MLM
from pretrain.tasks.distil import Distillation

# An underscore within a word means nothing in Markdown, so it needs no escape.
MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
ENCODER_USE = "Load it with `AutoTokenizer` and `AutoModel`, or any other of transformers' classes."
EMBEDDER_USE = (
    "Load it with sentence-transformers' `SentenceTransformer`, and call `encode_query` and "
    "`encode_document`. `AutoModel` alone lacks its pooling and any dense layer."
)


def model_card(
    saved: Checkpoint,
    model: Any,
    *,
    task: str | None = None,
    blend: float | None = None,
    choice: Choice | None = None,
) -> str:
    """With a `task` or a `blend`, the export has other weights than the run measured."""
    from backbones.loading import pipeline_tag

    altered = []
    if blend not in (None, 1):
        altered.append(f"They are a blend: {blend:g} x the run's, and the rest from its start's.")
    if task not in (None, MLM):
        altered.append(f"They hold the vector of the task {task}.")
    tag = task_pipeline(model) if Distillation.name in saved.spec.tasks else None
    config = model.config
    size = f"{config.num_hidden_layers} layers x {config.hidden_size}"
    is_embedder = MODULES in model.side_files
    library = "sentence-transformers" if is_embedder else "transformers"
    blocks = [
        f"---\nlibrary_name: {library}\npipeline_tag: {tag or pipeline_tag(model)}\n---",
        f"# A {config.model_type} encoder of {size}",
        *_verdict(saved, altered, choice),
        "## Training",
        _origin(saved) + _chosen(choice),
        _stages(summarise(saved.spec.stages), saved.progress.tokens),
        EMBEDDER_USE if is_embedder else ENCODER_USE,
    ]
    return "\n\n".join(blocks) + "\n"


def _verdict(saved: Checkpoint, altered: list[str], choice: Choice | None) -> list[str]:
    run = ShownRun.around(saved)
    scored = run.choice_at(saved.progress.step) if run and not choice else None
    if scored and scored.blend is not None:
        altered = altered or ["Their run scored a blend of them with its start."]
    if altered or not run:
        reasons = _text(" ".join(altered or ["Their run's log was not at hand."]))
        return [
            f"**Did it help?** No scores are known for these weights. {reasons} "
            "`python -m pretrain evaluate` and `python -m glue_eval` measure them."
        ]
    verdict = judge(run, saved.progress.step)
    blocks = [f"**Did it help?** {_text(verdict.answer)}"]
    for heading, findings in verdict.findings.items():
        blocks += [f"{heading}:", "\n".join(f"- {_text(finding)}" for finding in findings)]
    if verdict.retention:
        blocks.append(_table(*verdict.retention.table))
    return blocks


def _origin(saved: Checkpoint) -> str:
    spec, progress = saved.spec, saved.progress
    origin = _code(without_folders(spec.model.init)) if spec.model.init else "scratch"
    if spec.start.commit:
        origin += f" (commit {_code(spec.start.commit)})"
    sentences = [
        f"Trained from {origin} with continual-pretrain, for {progress.step:,} of {spec.steps:,} "
        f"planned steps ({progress.tokens:,} tokens)."
    ]
    sentences += [f"`{task}` joined every step." for task in summarise(spec.stages)["always"]]
    if progress.blend not in (None, 1):
        sentences.append(
            f"So that it forgets less, it is {progress.blend:g} x the trained weights, and the "
            "rest from those before the last warm-up."
        )
    if spec.parent and progress.step > spec.parent.step:
        name = _code(Path(spec.parent.name).name)
        sentences.append(f"It branched off the run {name} at step {spec.parent.step:,}.")
    return " ".join(sentences)


def _chosen(choice: Choice | None) -> str:
    if not choice:
        return ""
    if choice.blend is None:
        return " Dev queries chose this checkpoint."
    if not choice.blend:
        return " Dev queries found nothing better than the start, so it gives the start's vectors."
    return f" Dev queries chose a blend: {choice.blend:g} x these weights, the rest the start's."


def _stages(plan: PlanSummary, tokens: int) -> str:
    rows = []
    for stage in plan["stages"]:
        tasks = ", ".join(f"{entry} {format_count(n)}" for entry, n in stage["tasks"].items())
        shape = f"{stage['batch_size']} x {stage['seq_length']}"
        trained = min(tokens, stage["tokens"])
        rows.append([stage["name"], tasks, ", ".join(stage["data"]), shape, f"{trained:,}"])
        tokens -= trained
    return _table(["Stage", "Planned tasks and tokens", "Data", "Rows", "Tokens trained"], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(map(_text, row))} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def _text(text: str) -> str:
    """Markdown that shows as this text."""
    return MARKUP.sub(r"\\\g<0>", html.escape(one_line(text), quote=False))


def _code(name: str) -> str:
    return _text(name) if "`" in name else f"`{one_line(name)}`"
