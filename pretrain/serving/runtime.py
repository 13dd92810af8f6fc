"""Run an ONNX export with onnxruntime, in place of the torch model that it came from."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from backbones.encoding.rows import cut
from backbones.model_folder import ModelFolder
from backbones.rows import TokenRows
from backbones.sentence import SentenceConfig, embedder_files
from backbones.text_encoder import TextEncoder
from data_utils.support.errors import UserError
from data_utils.support.files import file_sha256
from data_utils.support.pool import usable_cores
from data_utils.tokenizing.exported import ExportedTokenizer
from data_utils.tokenizing.stock import stock_tokenizer
from pretrain.serving.finding import ONNX_FILE

BATCH_TOKENS = 1024
LIBRARIES = ("onnxruntime", "onnx", "onnxscript")
INSTALL = "pip install onnx onnxruntime onnxscript"


def has_onnx() -> bool:
    return all(map(find_spec, LIBRARIES))


class Session:
    """Runs the graph. `infer` takes the place of `backbones.inference.infer`."""

    def __init__(self, folder: Path) -> None:
        if not find_spec("onnxruntime"):
            raise UserError(f"{folder} is an ONNX export, which needs onnxruntime: {INSTALL}")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        file = folder / ONNX_FILE
        self.is_int8 = b"DynamicQuantizeLinear" in file.read_bytes()
        # In int8 the threads share out the rows, and otherwise the work of each operator.
        options.intra_op_num_threads = 1 if self.is_int8 else _thread_count()
        options.log_severity_level = 3
        try:
            self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no narrower common class.
            raise UserError(f"{file} cannot be loaded ({error!s:.200}). Export it again.") from None
        self.input_names = [node.name for node in self.session.get_inputs()]

    def infer(self, ids: TokenRows) -> np.ndarray:
        """Return (rows, outputs) or, if the graph has an output for each token, (tokens, outputs).

        A batch holds rows of one length, so nothing is padded. In int8, one scale is computed for
        all activations of a call, so each row is run alone and does not depend on the others.
        """

        def run(rows: np.ndarray) -> np.ndarray:
            batch = ids.batch(rows)
            inputs = {name: batch[name].astype(np.int64) for name in self.input_names}
            return self.session.run(None, inputs)[0]

        batches = []
        for length in set(ids.lengths.tolist()):
            size = 1 if self.is_int8 else max(BATCH_TOKENS // length, 1)
            batches += cut(np.flatnonzero(ids.lengths == length), size)
        threads = min(_thread_count(), len(batches)) if self.is_int8 else 1
        with ThreadPoolExecutor(threads) as pool:
            outputs = [
                row for batch in (pool.map if threads > 1 else map)(run, batches) for row in batch
            ]
        return np.vstack([outputs[place] for place in np.concatenate(batches).argsort()])


class OnnxEmbedder(TextEncoder):
    """An exported embedder. Its graph includes the pooling and all that follows it."""

    def __init__(self, folder: Path) -> None:
        load = ExportedTokenizer if ExportedTokenizer.exists(folder) else stock_tokenizer
        tokenizer = load(folder)
        config = SentenceConfig.from_files(embedder_files(folder))
        super().__init__(config, tokenizer, tokenizer.model_max_length)
        self.folder = folder
        self.session = Session(folder)

    def pool(self, ids: TokenRows) -> np.ndarray:
        return self.session.infer(ids)

    def weights_key(self) -> object:
        return [file_sha256(self.folder / ONNX_FILE), ModelFolder(self.folder).digest]


def _thread_count() -> int:
    """Return as many threads as torch uses, or would use."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdecimal() and int(wanted) else usable_cores()
