"""`predict`: a file's rows, with a model's answers beside them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_utils.support.options import validate
from pretrain.commands.arguments import command_parser

if TYPE_CHECKING:
    from pretrain.serving.predictor import Predictor


def main(words: list[str]) -> None:
    from pretrain.serving.labelling import PredictSettings

    parser = command_parser("predict", "Add a model's answers to the rows of a file.")
    parser.usage = "%(prog)s MODEL FILE --to OUT [options]"
    add = parser.add_argument
    add(
        "model", metavar="MODEL", help="a task model, a run with one, an embedder or an ONNX export"
    )
    add("file", metavar="FILE", help="a table, or a text file with one text on each line")
    add("--to", required=True, metavar="OUT", help="a .csv, .tsv, .xlsx, .jsonl or .parquet file")
    parser.add_settings(PredictSettings)
    print(predict(**vars(parser.parse_args(words))))


def predict(model: str | Path, file: str | Path, to: str | Path, **options: Any) -> Path:
    """Write the rows of `file` to `to`, with the model's answers. `options` are the command's."""
    from pretrain.serving.labelling import PredictSettings, label_file

    to = Path(to).expanduser()
    label_file(model, Path(file).expanduser(), to, validate(PredictSettings, options))
    return to


def load_predictor(model: str | Path, **options: Any) -> "Predictor":
    """Load a model as a function from a list of texts, or of pairs, to their answers.

    It takes the models that `predict` takes, and its options `device`, `role` and `cache_dir`.
    """
    from backbones.model_folder import ModelFolder
    from pretrain.serving.labelling import PredictSettings
    from pretrain.serving.predictor import predictor_for

    settings = validate(PredictSettings, options)
    folder = ModelFolder.open(model, settings.cache_dir, for_prediction=True).path
    return predictor_for(folder, settings.device, settings.role)
