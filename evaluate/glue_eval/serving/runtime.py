"""Run an ONNX export with onnxruntime, in place of the torch model that it came from."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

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
        file = folder / ONNX_FILE
        self.is_int8 = b"DynamicQuantizeLinear" in file.read_bytes()
        # In int8 the threads share out the rows, and otherwise the work of each operator.
        options.intra_op_num_threads = 1 if self.is_int8 else torch.get_num_threads()
        options.log_severity_level = 3
        try:
            self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no narrower common class.
            raise UserError(f"{file} cannot be loaded ({error!s:.200}). Export it again.") from None
        self.input_names = [node.name for node in self.session.get_inputs()]

    def __call__(self, **inputs: torch.Tensor) -> torch.Tensor:
        if not self.is_int8:
            return self._run(inputs)

        # In int8, one scale is computed for all activations of a call. Each row is therefore run
        # alone and unpadded, so that its output does not depend on the rest of the batch.
        def run_row(row: int, length: int) -> torch.Tensor:
            return self._run({name: ids[row : row + 1, :length] for name, ids in inputs.items()})[0]

        lengths = inputs["attention_mask"].sum(1).tolist()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            outputs = list(pool.map(run_row, range(len(lengths)), lengths))
        return pad_sequence(outputs, batch_first=True)

    def _run(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        [output] = self.session.run(None, {name: inputs[name].numpy() for name in self.input_names})
        return torch.from_numpy(output)
