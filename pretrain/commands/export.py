"""`export`: a checkpoint as a folder for stock transformers, or a finished model in ONNX."""

from pathlib import Path

from data_utils.support.errors import UserError, suggest
from pretrain.commands.usage import command_parser
from pretrain.workflows.exports import export_weights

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
    add("--format", choices=FORMATS, default=FORMATS[0], help="the library that will load it")
    add("--int8", action="store_true", help="in ONNX: quantise to int8, for a CPU")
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
    """Write a checkpoint or a run's model to the folder `to`, for stock transformers.

    A run gives the weights of its `model/`, which may be a blend. With `best` or `stage`, it gives
    the trained weights with the lowest validation loss, or those at the end of that stage.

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
        from pretrain.workflows.export_onnx import export_onnx

        print(export_onnx(source, to, int8=int8, score_on=score_on))
        return to
    if int8 or score_on:
        raise UserError("int8 and score_on are for an ONNX export. Add --format onnx.")
    if best and stage:
        raise UserError("best and stage both choose the checkpoint. Give one of them.")
    return export_weights(source, to, task=task, best=best, stage=stage, blend=blend)
