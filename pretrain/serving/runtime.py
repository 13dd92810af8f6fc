"""Run an ONNX export with onnxruntime, in place of the torch model that it came from."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from data_utils.support.errors import UserError
from pretrain.serving.finding import ONNX_FILE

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
        arrays = {name: inputs[name].numpy() for name in self.input_names}
        if not self.is_int8:
            return torch.from_numpy(self.session.run(None, arrays)[0])

        # In int8, one scale is computed for all activations of a call. Each row is therefore run
        # alone and unpadded, so that its output does not depend on the rest of the batch.
        rows = [
            {name: values[row : row + 1, :length] for name, values in arrays.items()}
            for row, length in enumerate(arrays["attention_mask"].sum(1).tolist())
        ]
        threads = min(torch.get_num_threads(), len(rows))
        with ThreadPoolExecutor(threads) as pool:
            run_all = pool.map if threads > 1 else map
            outputs = list(run_all(partial(self.session.run, None), rows))
        return pad_sequence([torch.from_numpy(output[0]) for [output] in outputs], batch_first=True)
