"""An ONNX export in onnxruntime, made to stand in for the torch model that it came from."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from backbones.embedder import Embedder
from backbones.sentence import SentenceConfig, embedder_files
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import stock_tokenizer
from glue_eval.serving.finding import ONNX_FILE

LIBRARIES = ("onnxruntime", "onnx", "onnxscript")
INSTALL = "pip install onnx onnxruntime onnxscript"


def has_onnx() -> bool:
    return all(map(find_spec, LIBRARIES))


class Session:
    """Maps tensors, by the names of the graph's inputs, to its one output."""

    def __init__(self, folder: Path) -> None:
        if not find_spec("onnxruntime"):
            raise UserError(f"{folder} is an ONNX export, which needs onnxruntime: {INSTALL}")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        file = folder / ONNX_FILE
        try:
            self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower class.
            raise UserError(f"{file} cannot be loaded ({error!s:.200}). Export it again.") from None
        self.input_names = [one.name for one in self.session.get_inputs()]

    def run(self, **inputs: torch.Tensor) -> torch.Tensor:
        [output] = self.session.run(None, {name: inputs[name].numpy() for name in self.input_names})
        return torch.from_numpy(output)


class OnnxTaskModel(Session):
    """Has what the harness's loop needs of a transformers model."""

    device = torch.device("cpu")

    def eval(self) -> None:
        """The graph has no dropout to turn off."""

    def __call__(self, **inputs: torch.Tensor) -> Any:
        return SimpleNamespace(logits=self.run(**inputs))


class OnnxEmbedder(Embedder):
    def __init__(self, folder: Path) -> None:
        session = Session(folder)
        self.network = lambda ids, mask: session.run(input_ids=ids, attention_mask=mask)
        self.config = SentenceConfig.from_files(embedder_files(folder))
        self.device = torch.device("cpu")
        self.precision = "fp32"
        self.tokenizer = stock_tokenizer(folder)
        self.max_length = self.tokenizer.model_max_length
