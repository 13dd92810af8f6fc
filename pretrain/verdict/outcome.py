"""What a run ends with: verdict.json, the model cards, the report, and the text that it prints."""

import shlex
from pathlib import Path

from data_utils.support import markdown, ownership
from glue_eval.scoring.outputs import MODELS
from glue_eval.scoring.tables import results_markdown
from pretrain.storage.exporting import is_export_of
from pretrain.storage.run_folder import RunFolder
from pretrain.verdict.card import write_export_card
from pretrain.verdict.judging import judge
from pretrain.verdict.retention import stage_table
from pretrain.verdict.runs import FINAL, RunView
from pretrain.verdict.verdict import PRETRAIN, Verdict


def publish(path: Path) -> None:
    """Write the verdict, the model cards and the report of the run in `path`."""
    from pretrain.verdict.report import write_report  # matplotlib is slow to import.

    run = RunView(path)
    ownership.write_json(run.folder.verdict, judge(run).model_dump(mode="json"))
    for saved in run.checkpoints:
        for export in (run.folder.model, run.folder.results_folder(saved.progress.step) / "model"):
            if is_export_of(export, saved):
                write_export_card(export, saved)
    write_report([path])


def format_outcome(path: Path, *, verbose: bool) -> str:
    """Return the verdict and the models' locations for a terminal. `verbose` adds the evidence."""
    folder = RunFolder(path)
    typed = _as_typed(folder.path)
    places = markdown.escape(
        f"The model is in {_as_typed(folder.model)}, and the report in {_as_typed(folder.report)}."
    )
    if has_labels(path):
        verdict = Verdict.read(folder.verdict)
        text = verdict.to_markdown(typed) if verbose else verdict.summary(typed)
        return "\n" + markdown.to_text(markdown.join(text, places))

    run = RunView(path)
    verdict = judge(run)
    blocks = [verdict.to_markdown(typed)]
    if verbose and not verdict.retention and (table := stage_table(run)):
        blocks += ["Each task's scores on held-out text, at each stage's end:", table]
    for stage, results in run.results.items():
        # The retention table has the scores of the earlier stages.
        if verbose and (stage == FINAL or not verdict.retention):
            blocks += [f"Fine-tuned from {markdown.escape(stage)}:", results_markdown(results)]

    blocks.append(places)
    for export in filter(None, (comparison.int8 for comparison in verdict.students)):
        blocks.append(markdown.escape(f"The int8 export is in {_as_typed(folder.path / export)}."))
    for file in map(Path, run.results[FINAL].files if FINAL in run.results else []):
        if file.parent.name == MODELS:
            model = _as_typed(folder.glue / file)
            commands = [
                f"{PRETRAIN} predict {model} NEW.csv --to labelled.csv",
                f"{PRETRAIN} export {model} --to SERVED --format onnx",
            ]
            title = (
                f"To label new rows with the model that is tuned for {file.name}, or to serve it:"
            )
            blocks += [markdown.escape(title), markdown.code("\n".join(commands))]
    extend = f"{PRETRAIN} extend {typed} --train-data NEW_TEXT"
    return "\n" + markdown.to_text(
        markdown.join(*blocks, "To add new text:", markdown.code(extend))
    )


def has_labels(path: Path) -> bool:
    """Return whether a folder holds a run with `labels`. Only a classifier's has a spec."""
    folder = RunFolder(path)
    return folder.spec().is_classifier if folder.has_started else folder.verdict.is_file()


def _as_typed(path: Path) -> str:
    """Return a path as it is typed in a shell in the current folder."""
    here = Path.cwd()
    return shlex.quote(str(path.relative_to(here) if path.is_relative_to(here) else path))
