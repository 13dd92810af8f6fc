"""A task model or an embedder as one ONNX graph, in fp32 or with its weights in int8."""

import json
import logging
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from backbones.configs import read_config
from backbones.folders import model_folder
from backbones.last_layer import first_token, skip_unread
from backbones.loading import load_weights
from backbones.sentence import embedder_files
from data_utils.support import files, ownership
from data_utils.support.errors import UserError
from glue_eval.kinds import TASK_FILE
from glue_eval.scoring import cards
from glue_eval.serving.comparison import as_rows, megabytes
from glue_eval.serving.finding import ONNX_FILE
from glue_eval.serving.predictor import Predictor, TaskPredictor, VectorPredictor, predictor_for
from glue_eval.serving.runtime import INSTALL, has_onnx

log = logging.getLogger(__name__)

MOST_MEGABYTES = 2000  # An ONNX file is one protobuf message, which holds 2 GiB.
CHECKED_TEXTS = 24
# The most that the outputs may differ from torch's, as a share of their spread.
TOLERANCE = {"fp32": 1e-3, "int8": 0.5}


def check_exportable(folder: Path, to: Path) -> None:
    """Refuse what cannot be exported, and a folder that holds anything but an earlier export."""
    if not has_onnx():
        raise UserError(f"an ONNX export needs three more libraries: {INSTALL}")
    if (folder / ONNX_FILE).is_file():
        raise UserError(f"{folder} is an ONNX export already. Give the model that it came from.")
    if megabytes(model_folder(folder)) > MOST_MEGABYTES:
        raise UserError(
            f"the model is larger than the {MOST_MEGABYTES:,} MB that an ONNX file holds. "
            "Make it smaller first, with smaller.yaml."
        )
    is_empty = to.is_dir() and not any(to.glob("[!.]*"))
    if os.path.lexists(to) and not is_empty and not ownership.was_written(to / ONNX_FILE):
        raise UserError(
            f"{to} exists and is no earlier ONNX export, so it is not replaced. Give a new folder."
        )


def write_onnx(source: Predictor, folder: Path, texts: Sequence[str]) -> Predictor:
    """Fill a new folder with the fp32 graph, and check it against `source` on some `texts`."""
    folder.mkdir(exist_ok=True)
    read_config(model_folder(source.folder)).to_json_file(folder / "config.json")
    names = ["input_ids", "attention_mask"]
    if isinstance(source, TaskPredictor):
        tokenization = source.tokenization
        names += ["token_type_ids"] if tokenization.segments and not source.takes_words else []
        task = source.description | {"max_length": tokenization.max_length}
        task |= {"windows": tokenization.windows, "labels": task["labels"] and source.kind.labels}
        task.pop("scores", None)  # They are those of the model in torch.
        files.write_json(folder / TASK_FILE, task)
        tokenization.tokenizer.save_pretrained(folder)
        _write_graph(_Logits(source), names, "logits", folder / ONNX_FILE)
    elif isinstance(source, VectorPredictor):
        embedder = source.embedder
        for name, content in embedder_files(model_folder(source.folder)).items():
            if name.endswith(".json"):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
        embedder.tokenizer.model_max_length = embedder.max_length
        embedder.tokenizer.save_pretrained(folder)
        _write_graph(embedder.network, names, "sentence_embedding", folder / ONNX_FILE)
    return _checked(source, folder, texts, "fp32")


def write_int8(source: Predictor, fp32: Path, folder: Path, texts: Sequence[str]) -> Predictor:
    """As `write_onnx`, from the folder that it filled. Activations are scaled as they come."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    shutil.copytree(fp32, folder, ignore=shutil.ignore_patterns(ONNX_FILE), dirs_exist_ok=True)
    with _quiet():
        # With all eight bits, the sums overflow on the CPUs that lack VNNI.
        options = {"weight_type": QuantType.QInt8, "per_channel": True, "reduce_range": True}
        quantize_dynamic(fp32 / ONNX_FILE, folder / ONNX_FILE, **options)
    return _checked(source, folder, texts, "int8")


def onnx_card(export: Predictor, table: str) -> str:
    """`table` compares the export with the model that it came from."""
    figures = f"## Against the model in torch\n\n```\n{table}\n```"
    if isinstance(export, TaskPredictor):
        texts = '"A text", "Another"' if export.text_count == 2 else '"A text"'
        usage = _usage(export.model.input_names, export.tokenization.max_length, texts, "logits")
        return f"{cards.task_card(export.description, usage, 'onnx')}\n{figures}\n"
    assert isinstance(export, VectorPredictor)
    embedder = export.embedder
    text = json.dumps(f"{embedder.config.prompt('document')}A text")
    text += ".lower()" if embedder.config.lowercases else ""
    blocks = [
        "---\nlibrary_name: onnx\npipeline_tag: sentence-similarity\n---",
        "# An embedder",
        _usage(["input_ids", "attention_mask"], embedder.max_length, text, "vectors"),
    ]
    if embedder.config.prompt("query"):
        blocks.append(f"A query begins with `{json.dumps(embedder.config.prompt('query'))}`.")
    return "\n\n".join([*blocks, figures]) + "\n"


class _Logits(torch.nn.Module):
    """The stock model, since our own attention takes paths that a graph cannot hold."""

    def __init__(self, source: TaskPredictor) -> None:
        super().__init__()
        auto_class = getattr(transformers, source.kind.auto_class)
        self.model, _ = load_weights(auto_class, source.folder, read_config(source.folder))
        if not source.takes_words:
            skip_unread(self.model, first_token)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: Any = None) -> torch.Tensor:
        segments = {} if types is None else {"token_type_ids": types}
        return self.model(input_ids=ids, attention_mask=mask, **segments).logits


def _write_graph(network: Any, names: list[str], output: str, file: Path) -> None:
    import onnx

    # Both sizes differ from 1 and from each other, and a row is padded, so that none is assumed.
    examples = [torch.full((3, 5), 3), torch.ones(3, 5).tril(2).long(), torch.zeros(3, 5).long()]
    log.info("Tracing the model")
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                network.eval(),
                tuple(examples[: len(names)]),
                input_names=names,
                output_names=[output],
                dynamic_shapes=[{0: "rows", 1: "tokens"}] * len(names),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.errors.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot export this model to ONNX: {cause:.300}") from None
    model = program.model_proto
    # The exporter notes where each node came from, with the paths of this machine.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]
    del model.graph.value_info[:]  # The quantiser infers the shapes itself, and would disagree.
    onnx.save(model, file)


def _checked(source: Predictor, folder: Path, texts: Sequence[str], precision: str) -> Predictor:
    export = predictor_for(folder, "cpu")
    rows = as_rows(source, texts[:CHECKED_TEXTS])
    wanted = source.outputs(rows)
    spread = max(wanted.std(), 0.01 * abs(wanted).mean())
    error = np.sqrt(np.square(export.outputs(rows) - wanted).mean()) / spread
    if not error <= TOLERANCE[precision]:
        mend = "Leave --int8 out." if precision == "int8" else "Serve it with torch."
        raise UserError(
            f"in ONNX and {precision} the model's outputs differ from torch's by {error:.1%} of "
            f"their spread, so nothing is exported. {mend}"
        )
    log.info("In %s, the outputs differ from torch's by %.2g of their spread", precision, error)
    return export


def _usage(names: Sequence[str], max_length: int, texts: str, output: str) -> str:
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = ", ".join(f'"{name}": [row.{fields[name]}]' for name in names)
    lines = [
        # Version 1 of tokenizers has another interface.
        "It needs only `pip install onnxruntime 'tokenizers<1'`:",
        "",
        "```python",
        "import onnxruntime, tokenizers",
        'tokenizer = tokenizers.Tokenizer.from_file("THIS_FOLDER/tokenizer.json")',
        f"tokenizer.enable_truncation({max_length})",
        f'session = onnxruntime.InferenceSession("THIS_FOLDER/{ONNX_FILE}")',
        f"row = tokenizer.encode({texts})",
        f"[{output}] = session.run(None, {{{inputs}}})",
        "```",
    ]
    return "\n".join(lines)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser warn of matters that no user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # Logging through the root, as the quantiser does, would give it a handler for good.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(level)
