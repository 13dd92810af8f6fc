"""Exports a task model or an embedder as one ONNX graph, in fp32 or with int8 weights."""

import json
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backbones.folders import TRAINING_ROWS, files_in, write_files
from backbones.kinds import TASK_FILE
from backbones.last_layer import first_token, skip_unread
from backbones.loading import write_earlier_keys
from backbones.model_folder import ModelFolder
from backbones.sentence import PROMPT_NAMES, embedder_files
from data_utils.labelled.splits import TaskData
from data_utils.readers.builtin import python_docs
from data_utils.support import files, markdown, ownership
from data_utils.support.errors import UserError
from glue_eval.scoring.cards import write_card
from glue_eval.scoring.tables import interval, percent
from pretrain.serving.comparison import SAMPLE_ROWS, as_rows, compare_forms, megabytes
from pretrain.serving.finding import ONNX_FILE, read_task_description
from pretrain.serving.forms import FormComparison
from pretrain.serving.predictor import Predictor, TaskPredictor, VectorPredictor, predictor_for
from pretrain.serving.runtime import INSTALL, has_onnx

log = logging.getLogger(__name__)

MAX_MEGABYTES = 2000  # An ONNX file is one protobuf message, which holds 2 GiB.
CHECKED_TEXTS = 24
# The most that the outputs may differ from torch's, as a share of their spread.
TOLERANCE = {"fp32": 1e-3, "int8": 0.5}


def check_exportable(folder: Path, to: Path) -> None:
    """Refuse a model that cannot be exported, and a `to` that is not empty or an earlier export."""
    if not has_onnx():
        raise UserError(f"an ONNX export needs three more libraries: {INSTALL}")
    if (folder / ONNX_FILE).is_file():
        raise UserError(f"{folder} is an ONNX export already. Give the model that it came from.")
    config = ModelFolder.open(folder).config_values
    is_half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
    if megabytes(ModelFolder.open(folder).path) * (2 if is_half else 1) > MAX_MEGABYTES:
        raise UserError(
            f"in fp32 the model is larger than the {MAX_MEGABYTES:,} MB that an ONNX file holds. "
            "Make it smaller first, with smaller.yaml."
        )
    is_empty = to.is_dir() and not any(to.glob("[!.]*"))
    if os.path.lexists(to) and not is_empty and not ownership.was_written(to / ONNX_FILE):
        raise UserError(
            f"{to} is not an earlier ONNX export, so it is not replaced. Give a new folder."
        )


def export_onnx(
    source: Predictor, to: Path, data: TaskData | None, texts: Sequence[str] = (), *, int8: bool
) -> FormComparison:
    """Export `source` to the folder `to`, and compare the export with it.

    Nothing is written if its outputs are wrong, or if int8 loses score beyond the noise.

    Args:
        source: The model, on the CPU. Call `check_exportable` first.
        data: The task to score. Without one, the score is the agreement with `source`.
        texts: Unlabelled text to check the export on. By default it is built-in text.
    """
    texts = texts or [text for _, text in islice(python_docs(), SAMPLE_ROWS)]
    with (
        tempfile.TemporaryDirectory() as scratch,
        ownership.writing_folder(to, last=ONNX_FILE) as draft,
    ):
        fp32 = Path(scratch) if int8 else draft
        export = _write_fp32(source, fp32, texts)
        forms = {"torch": source, "ONNX": export}
        if int8:
            forms["ONNX in int8"] = _write_int8(source, fp32, draft, texts)
        log.info("Scoring and timing each form")
        comparison = compare_forms(forms, data, texts)
        change = comparison.forms[-1].change
        if int8 and data and change.verdict == "worse":
            raise UserError(
                f"in int8 the score on {data.task.name} falls from {percent(change.baseline)} to "
                f"{percent(change.model)} (95% interval {interval(change)}), so nothing is "
                "exported. Leave --int8 out."
            )
    body = markdown.join("## Compared with the model in torch", comparison.to_markdown())
    write_card(to, read_task_description(to), body, _usage(export))
    return comparison


def _write_fp32(source: Predictor, folder: Path, texts: Sequence[str]) -> Predictor:
    """Fill a new folder with the fp32 graph, and check it against `source` on some `texts`."""
    model = ModelFolder.open(source.folder)
    model.read_config().to_json_file(folder / "config.json")
    names = ["input_ids", "attention_mask"]
    if isinstance(source, TaskPredictor):
        tokenization = source.tokenization
        has_segments = tokenization.segments and not (source.takes_words or model.has_pooled_head)
        names += ["token_type_ids"] if has_segments else []
        task = source.description | {"max_length": tokenization.max_length}
        task |= {"windows": tokenization.windows, "labels": task["labels"] and source.kind.labels}
        task.pop("scores", None)  # They are those of the model in torch.
        files.write_json(folder / TASK_FILE, task)
        write_files(folder, files_in(model.path, model.path, [TRAINING_ROWS]))
        tokenization.tokenizer.save_pretrained(folder)
        network = source.model.network if model.has_pooled_head else _Logits(source)
        _write_graph(network, names, "logits", folder / ONNX_FILE)
    elif isinstance(source, VectorPredictor):
        embedder = source.embedder
        write_files(folder, embedder_files(model.path))
        embedder.tokenizer.model_max_length = max(map(embedder.limit, PROMPT_NAMES))
        embedder.tokenizer.save_pretrained(folder)
        _write_graph(embedder.network, names, "sentence_embedding", folder / ONNX_FILE)
        write_earlier_keys(folder)
    return _checked(source, folder, texts, "fp32")


def _write_int8(source: Predictor, fp32: Path, folder: Path, texts: Sequence[str]) -> Predictor:
    """Fill `folder` with the export in `fp32`, dynamically quantised, and check it."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    shutil.copytree(fp32, folder, ignore=shutil.ignore_patterns(ONNX_FILE), dirs_exist_ok=True)
    with _quiet():
        # With all eight bits, the sums overflow on the CPUs that lack VNNI.
        options = {"weight_type": QuantType.QInt8, "per_channel": True, "reduce_range": True}
        quantize_dynamic(fp32 / ONNX_FILE, folder / ONNX_FILE, **options)
    return _checked(source, folder, texts, "int8")


class _Logits(torch.nn.Module):
    """The stock model's logits. Our own attention has branches that cannot be traced."""

    def __init__(self, source: TaskPredictor) -> None:
        super().__init__()
        self.model = ModelFolder(source.folder).load(source.kind.auto_class)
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
    """Load the export in `folder`. Refuses it if its outputs differ too much from the source's."""
    export = predictor_for(folder, "cpu")
    rows = as_rows(source, texts[:CHECKED_TEXTS])
    wanted = source.outputs(rows)
    spread = max(wanted.std(), 0.01 * abs(wanted).mean())
    error = np.sqrt(np.square(export.outputs(rows) - wanted).mean()) / spread
    if not error <= TOLERANCE[precision]:
        fix = "Leave --int8 out." if precision == "int8" else "Serve it with torch."
        raise UserError(
            f"in ONNX and {precision} the model's outputs differ from torch's by {error:.1%} of "
            f"their spread, so nothing is exported. {fix}"
        )
    log.info("In %s, the outputs differ from torch's by %.2g of their spread", precision, error)
    return export


def _usage(export: Predictor) -> str:
    """Return Markdown with the lines that call an export without any code of ours."""
    names, note = ["input_ids", "attention_mask"], ""
    if isinstance(export, TaskPredictor):
        names, length, output = export.model.input_names, export.tokenization.max_length, "logits"
        texts = '"A text", "Another"' if export.text_count == 2 else '"A text"'
    else:
        assert isinstance(export, VectorPredictor)
        config, length, output = export.embedder.config, export.embedder.max_length, "vectors"
        texts = json.dumps(f"{config.prompt('document')}A text") + ".lower()" * config.lowercases
        if config.prompt("query"):
            note = f"A query begins with `{json.dumps(config.prompt('query'))}`."
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = ", ".join(f'"{name}": [row.{fields[name]}]' for name in names)
    lines = [
        "import onnxruntime, tokenizers",
        'tokenizer = tokenizers.Tokenizer.from_file("THIS_FOLDER/tokenizer.json")',
        f"tokenizer.enable_truncation({length})",
        f'session = onnxruntime.InferenceSession("THIS_FOLDER/{ONNX_FILE}")',
        f"row = tokenizer.encode({texts})",
        f"[{output}] = session.run(None, {{{inputs}}})",
    ]
    # Version 1 of tokenizers has another interface.
    needs = "It needs only `pip install onnxruntime 'tokenizers<1'`:"
    return markdown.join(needs, markdown.code("\n".join(lines), "python"), note)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's and the quantiser's warnings, which users cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # Logging through the root, as the quantiser does, would add a permanent handler.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(level)
