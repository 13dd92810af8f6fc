"""`export`: a checkpoint as a folder for stock transformers, or a finished model in ONNX."""

from functools import partial
from pathlib import Path

from data_utils.support import ownership
from data_utils.support.errors import UserError, suggest
from pretrain.commands.arguments import command_parser
from pretrain.reporting.card import model_card
from pretrain.storage import checkpoint
from pretrain.storage.exporting import (
    ORIGIN,
    Choice,
    export_checkpoint,
    exported_step,
    is_export_of,
    read_choice,
    read_origin,
)
from pretrain.storage.metrics import RESULTS
from pretrain.storage.run_folder import RunFolder

FORMATS = ("transformers", "onnx")


def main(words: list[str]) -> None:
    parser = command_parser("export", "Write a model for stock transformers, or for onnxruntime.")
    add = parser.add_argument
    add("source", metavar="MODEL", help="a checkpoint or a run; for ONNX, what `predict` takes")
    add("--to", required=True, metavar="DIR", help="the folder to write")
    add("--task", help="with task embeddings: the task whose vector is folded in (default: mlm)")
    add("--best", action="store_true", help="the checkpoint with the lowest validation loss")
    add("--stage", metavar="NAME", help="the run's model at the end of that stage")
    add("--blend", type=float, metavar="A", help="A x these weights + (1 - A) x the start's")
    add("--format", choices=FORMATS, default=FORMATS[0], help="what is to load the export")
    add("--int8", action="store_true", help="in ONNX: weights of one byte, for a CPU")
    add("--score-on", "--score_on", metavar="TASK", help="in ONNX: the task that scores each form")
    options = parser.parse_args(words)
    print(export(**vars(options)))


def export(
    source: str | Path,
    to: str | Path,
    *,
    task: str | None = None,
    best: bool = False,
    stage: str | None = None,
    blend: float | None = None,
    format: str = "transformers",
    int8: bool = False,
    score_on: str | Path | None = None,
) -> Path:
    """Write a checkpoint, or a run's newest, `best` or that of a `stage`, as a stock model.

    Where dev queries have chosen a run's weights, those stand in for its newest.

    With task embeddings, the vector of `task` (MLM's by default) is folded into the model, which
    then needs no task id. With `blend`, each weight is that share of the checkpoint's, and the
    rest of the starting model's.

    With `format="onnx"`, `source` is a task model or an embedder, or a run that has one. The size,
    the speed and the score of each form are printed.
    """
    to = Path(to).expanduser()
    if format not in FORMATS:
        raise UserError(f"there is no format '{format}'.{suggest(format, FORMATS)}")
    if format == "onnx":
        if task or best or stage or blend is not None:
            raise UserError(
                "task, best, stage and blend choose among a run's checkpoints, and an ONNX export "
                "is of a finished model. Export the checkpoint first, and then that folder to ONNX."
            )
        from pretrain.commands.export_onnx import export_onnx

        print(export_onnx(source, to, int8=int8, score_on=score_on))
        return to
    if int8 or score_on:
        raise UserError("int8 and score_on are for an ONNX export. Add --format onnx.")
    if best and stage:
        raise UserError("best and stage both choose the checkpoint. Give one of them.")
    saved = checkpoint.of_stage(source, stage) if stage else checkpoint.find(source, best=best)
    choice = None
    if not (task or best or stage) and blend is None:
        choice = RunFolder(source).current_choice()
    run = RunFolder(to.resolve().parent)
    if run.has_begun and to.resolve() == run.model:
        # The run's scores and its report speak of this folder.
        is_final = checkpoint.final(run.path).path.resolve() == saved.path.resolve()
        if task or blend is not None or not is_final or choice != run.current_choice():
            raise UserError(f"{to} is for the run's own final model. Give another folder.")
        _keep_earlier_results(run, choice.step if choice else saved.progress.step)
    if choice:
        return _export_choice(RunFolder(source), choice, to)
    return export_checkpoint(saved, to, partial(model_card, task=task, blend=blend), task, blend)


def export_final(run: RunFolder, choice: Choice | None = None) -> None:
    """Bring the run's own export up to date. A choice of weights stands until the run goes on."""
    final = checkpoint.final(run.path)
    earlier = run.current_choice()
    if earlier and choice in (None, earlier):
        return
    if choice:
        _keep_earlier_results(run, choice.step)
        _export_choice(run, choice, run.model)
    elif not is_export_of(run.model, final):
        _keep_earlier_results(run, final.progress.step)
        export_checkpoint(final, run.model, model_card)


def _export_choice(run: RunFolder, choice: Choice, to: Path) -> Path:
    saved = checkpoint.whole(run.checkpoints)
    chosen = next(one for one in saved if one.progress.step == choice.step)
    card = partial(model_card, choice=choice)
    return export_checkpoint(chosen, to, card, share=choice.blend, choice=choice)


def _keep_earlier_results(run: RunFolder, new_step: int) -> None:
    """The scores of the export that is replaced become those of the stage that it ended."""
    step = exported_step(run.model)
    results = run.glue / RESULTS
    if step not in (None, new_step) and results.is_file():
        kept = run.results_folder(step or 0)
        ownership.require_ours(kept / RESULTS)
        kept.mkdir(exist_ok=True)
        results.replace(kept / RESULTS)
        ownership.adopt(kept, [RESULTS])
        if read_choice(run.model):  # The record says which blend these results are of.
            ownership.write_json(kept / ORIGIN, read_origin(run.model))
