"""A run's last lines: the verdict, the tables behind it, and where its models are."""

import textwrap
from collections.abc import Callable
from pathlib import Path

from data_utils.support.console import table
from pretrain.reporting import smaller
from pretrain.reporting.advice import PRETRAIN, advise
from pretrain.reporting.runs import FINAL, ShownRun, as_typed, one_line
from pretrain.reporting.verdict import Verdict, judge
from pretrain.storage.metrics import Results

WIDTH = 120


def format_outcome(path: Path, format_results: Callable[[Results], str] | None) -> str:
    """`format_results` lays out the harness's tables, if they are wanted."""
    run = ShownRun(path)
    verdict = judge(run)
    blocks = [*_verdict(run, verdict), *smaller.last_lines(run), *_held_out_table(run, verdict)]
    for stage, results in run.results.items():
        # An earlier month's scores are in the matrix, and in full in the report.
        if format_results and (stage == FINAL or not verdict.retention):
            blocks += [f"Fine-tuned from {one_line(stage)}:", format_results(results)]
    return "\n" + "\n\n".join([*blocks, _where_things_are(run)])


def _verdict(run: ShownRun, verdict: Verdict) -> list[str]:
    blocks = [_wrapped(f"Did it help? {verdict.answer}")]
    if run.kept_step:
        step = f"{run.kept_step:,}"
        blocks.append(f"The run ended early. All this is of its best validation, at step {step}.")
    for heading, findings in verdict.findings.items():
        blocks.append("\n".join([f"{heading}:", *(_wrapped(one, "  ") for one in findings)]))
    steps = [f"{_wrapped(step.text, '  ')}\n    {step.command}" for step in advise(run, verdict)]
    if steps:
        blocks.append("\n".join(["To try next:", *steps]))
    return blocks


def _held_out_table(run: ShownRun, verdict: Verdict) -> list[str]:
    if verdict.retention:
        title = "Each held-out set and task, at the start and after each new text:"
        return [title, table(*verdict.retention.table, left=2)]
    header, rows = run.table
    title = "Each task's scores on held-out text, at each stage's end:"
    return [title, table(header, rows, left=3)] if rows else []


def _where_things_are(run: ShownRun) -> str:
    folder = run.folder
    lines = [
        f"The model is in {as_typed(folder.model)}, and the report in {as_typed(folder.report)}."
    ]
    files = [folder.glue / name for name in run.results.get(FINAL, {}).get("files", [])]
    for model in (file for file in files if file.parent.name == "models"):
        lines += [
            f"The model that is tuned for {one_line(model.name)} is in {as_typed(model)}:",
            f"  label new rows  {PRETRAIN} predict {as_typed(model)} NEW.csv --to labelled.csv",
            f"  serve it        {PRETRAIN} export {as_typed(model)} --to SERVED --format onnx",
        ]
    lines += [
        "To keep it current:",
        f"  add new text    {PRETRAIN} extend {as_typed(folder.path)} --train-data NEW_TEXT",
    ]
    return "\n".join(lines)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=2 * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
