"""`predict`: a file's rows, with a model's answers beside them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from backbones.model_folder import ModelFolder
from data_utils.support.errors import UserError
from data_utils.support.options import validate
from pretrain.commands.usage import command_parser
from pretrain.serving.labelling import PredictSettings, label_file, load
from pretrain.serving.predictor import Predictor


def main(words: list[str]) -> None:
    parser = command_parser("predict", "Add a model's answers to the rows of a file.")
    parser.usage = "%(prog)s MODEL FILE --to OUT [options]"
    add = parser.add_argument
    add(
        "model", metavar="MODEL", help="a task model, a run with one, an embedder or an ONNX export"
    )
    add(
        "file",
        metavar="FILE",
        help="a table, a file with a text on each line, or documents for an embedder",
    )
    add("--to", required=True, metavar="OUT", help="a .csv, .tsv, .xlsx, .jsonl or .parquet file")
    parser.add_settings(PredictSettings)
    print(predict(**vars(parser.parse_args(words))))


def predict(model: str | Path, file: str | Path, to: str | Path, **options: Any) -> Path:
    """Write the rows of `file` to `to`, with the model's answers. `options` are the command's."""
    to, settings = Path(to).expanduser(), validate(PredictSettings, options)
    with _at_stage(model, settings.stage) as source:
        label_file(source, Path(file).expanduser(), to, settings)
    return to


def load_predictor(model: str | Path, **options: Any) -> Predictor:
    """Load a model as a function from a list of texts, or of pairs, to their answers.

    It takes the models that `predict` takes, and its options but for those that describe a file.
    """
    settings = validate(PredictSettings, options)
    with _at_stage(model, settings.stage) as source:
        return load(
            ModelFolder.open(source, settings.cache_dir, for_prediction=True).path, settings
        )


@contextmanager
def _at_stage(model: str | Path, stage: str | None) -> Iterator[str | Path]:
    """Yield the model itself or, given a stage of a run, a temporary export of that stage."""
    if not stage:
        yield model
        return
    from pretrain.commands.export import export

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = export(model, Path(scratch, "model"), stage=stage)
        if ModelFolder(folder).kind == "encoder":
            raise UserError(
                f"at the stage '{stage}', {model} is an encoder with no task. Leave --stage out."
            )
        yield folder
