"""A run's last lines: the verdict, the tables behind it, and where things are."""

import textwrap
from collections.abc import Callable
from pathlib import Path

from data_utils.support.console import table
from pretrain.reporting.advice import PRETRAIN, advise
from pretrain.reporting.runs import ShownRun, one_line
from pretrain.reporting.verdict import Kind, judge
from pretrain.storage.metrics import Results


def format_outcome(path: Path, format_results: Callable[[Results], str] | None) -> str:
    """`format_results` lays out the harness's tables, if they are wanted."""
    run = ShownRun(path)
    verdict = judge(run)
    blocks = [_wrapped(f"Did it help? {verdict.answer}")]
    if run.kept_step:
        blocks.append(
            f"The run ended early. All of this is of its best validation, at step {run.kept_step:,}."
        )
    for heading, findings in verdict.findings.items():
        blocks.append(
            "\n".join([f"{heading}:", *(_wrapped(finding, "  ") for finding in findings)])
        )
    if steps := advise(run, verdict):
        lines = [
            _wrapped(step.text, "  ") + f"\n    {step.command}" * bool(step.command)
            for step in steps
        ]
        blocks.append("\n".join(["To try next:", *lines]))
    header, rows = run.table
    if rows:
        title = "Each task's scores" if Kind.WORSE in verdict.findings else "What each task learnt"
        blocks += [f"{title}, on held-out text at each stage's end:", table(header, rows, left=3)]
    if format_results:
        for stage, results in run.results.items():
            blocks += [f"Fine-tuned from {one_line(stage)}:", format_results(results)]
    config = run.typed("/config.yaml")
    scores = run.typed(
        "/glue-quick" if run.results else "/glue"
    )  # the verdict's own results must stay
    blocks.append(
        f"The model is in {run.typed('/model')}, and the curves are in {run.typed('/report.html')}. You can also:\n"
        f"  see the examples   {PRETRAIN} examples --config {config}\n"
        f"  add a task         {PRETRAIN} --config {config} --add-tasks TASK=TOKENS\n"
        f"  score on GLUE      python -m glue_eval --model {run.typed()} --config glue-quick.yaml "
        f"--save {scores}\n"
        f"  use your own text  {PRETRAIN} --config domain.yaml --train-data MY_TEXT --save runs/mine"
    )
    return "\n" + "\n\n".join(blocks)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        120,
        initial_indent=indent,
        subsequent_indent=2 * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
