"""Run an ONNX export with onnxruntime, in place of the torch model that it came from."""

from importlib.util import find_spec
from pathlib import Path

import torch

from data_utils.support.errors import UserError
from glue_eval.serving.finding import ONNX_FILE

LIBRARIES = ("onnxruntime", "onnx", "onnxscript")
INSTALL = "pip install onnx onnxruntime onnxscript"


def has_onnx() -> bool:
    return all(map(find_spec, LIBRARIES))


class Session:
    """Runs the graph. Call it with tensors named as the graph's inputs, to get its one output."""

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
        except Exception as error:  # onnxruntime's errors have no narrower common class.
            raise UserError(f"{file} cannot be loaded ({error!s:.200}). Export it again.") from None
        self.input_names = [node.name for node in self.session.get_inputs()]

    def __call__(self, **inputs: torch.Tensor) -> torch.Tensor:
        [output] = self.session.run(None, {name: inputs[name].numpy() for name in self.input_names})
        return torch.from_numpy(output)
