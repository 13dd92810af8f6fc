"""Encode texts as vectors, with the same result as sentence-transformers."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones import attention
from backbones.device import choose_precision
from backbones.fast import speed_up
from backbones.inference import infer
from backbones.model_folder import ModelFolder
from backbones.rows import TokenRows, passage_starts
from backbones.sentence import SentenceConfig, embedder_files
from data_utils.support.errors import UserError
from data_utils.support.files import digest
from data_utils.tokenizing.stock import stock_tokenizer

MAX_CACHED_VECTORS = 50_000
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}


class Embedder:
    """A sentence-transformers model, or any other encoder with mean pooling.

    `files` replaces the folder's own sentence-transformers files. `network`, such as an ONNX
    session, replaces its weights: it maps `input_ids` and `attention_mask` to the vectors.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device | str = "cpu",
        precision: str = "auto",
        files: Mapping[str, bytes] | None = None,
        network: Callable[..., Tensor] | None = None,
    ) -> None:
        model = ModelFolder.open(folder)
        files = files or embedder_files(model.path)
        self.config = SentenceConfig.from_files(files)
        self.config.check(str(folder))
        self.device = torch.device(device)
        self.precision = choose_precision(precision, self.device)
        self.tokenizer = stock_tokenizer(model.path)
        limit = self.config.max_length or self.tokenizer.model_max_length
        self.max_length: int = min(limit, model.max_length)
        self.network = network or self._load_network(model, files)

    def encode(self, texts: Sequence[str], role: str | None = None) -> np.ndarray:
        """Return (texts, width) in fp32. The `role`, "query" or "document", selects the prompt."""
        return self.encode_ids(self.tokenize(texts, role))

    def tokenize(
        self, texts: Sequence[str], role: str | None = None, *, full_text: bool = False
    ) -> list[list[int]]:
        """Return each text's ids, with its prompt and special tokens, truncated to `max_length`."""
        prompt = self.config.prompt(role)
        texts = [prompt + text for text in texts]
        if self.config.lowercases:
            texts = [text.lower() for text in texts]
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        limit = (
            {"verbose": False} if full_text else {"truncation": True, "max_length": self.max_length}
        )
        return list(self.tokenizer(texts, **options, **limit)["input_ids"])

    def passages(self, documents: Sequence[str]) -> list[list[list[int]]]:
        """Return the ids of each document's passages. `encode` reads only the first of them."""
        prefix = len(self.tokenize([""], "document")[0]) - 1
        width = self.max_length - prefix - 1
        passages = []
        for ids in self.tokenize(documents, "document", full_text=True):
            text = ids[prefix:-1]
            starts = passage_starts(len(text), width)
            passages.append([[*ids[:prefix], *text[at : at + width], ids[-1]] for at in starts])
        return passages

    def encode_ids(self, examples: Sequence[Any]) -> np.ndarray:
        """Return the vectors of one or more lists of ids, which include their special tokens."""
        return self._infer(self.network, examples)

    def comparable(self, vectors: np.ndarray) -> np.ndarray:
        """Return vectors whose dot products rank documents as the model's similarity does."""
        if self.config.similarity == "dot":
            return vectors
        return F.normalize(torch.from_numpy(vectors)).numpy()

    def _load_network(self, model: ModelFolder, files: Mapping[str, bytes]) -> Any:
        with torch.random.fork_rng([]):
            encoder = model.load("AutoModel")
            network = SentenceNetwork(encoder, self.config.pooling, later_modules(files))
        speed_up(encoder)
        if self.device.type != "cpu":  # On a CPU the network must stay traceable, for ONNX.
            attention.install(encoder)
        return network.eval().to(self.device)

    @torch.inference_mode()
    def _infer(self, network: Callable[..., Tensor], examples: Sequence[Any]) -> np.ndarray:
        pad_id = self.tokenizer.pad_token_id
        ids = TokenRows.from_lists({"input_ids": examples}, pad_id, self.max_length)
        return infer(network, ids, self.device, self.precision)


class CachingEmbedder(Embedder):
    """An embedder that shares its pooled vectors with all others that have the same encoder.

    A run that fits only a dense layer therefore encodes its corpus once, and reuses the vectors for
    its teacher, for each blend, and to score both the starting and the final model.
    """

    network: "SentenceNetwork"
    pooled: ClassVar[OrderedDict[bytes, np.ndarray]] = OrderedDict()

    @cached_property
    def identity(self) -> str:
        """A digest of everything that the vectors depend on."""
        config = self.config
        prompts = [config.prompt("query"), config.prompt("document")]
        facts = [self._pooling_key, _tensors_key(self.network.later), config.later, prompts]
        return digest([facts, self.max_length])

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    @cached_property
    def _pooling_key(self) -> str:
        return f"{_tensors_key(self.network.encoder)} {self.config.pooling} {self.precision}"

    @torch.no_grad()
    def encode_ids(self, examples: Sequence[Any]) -> np.ndarray:
        contents = (
            self._pooling_key.encode() + np.array(ids, np.int32).tobytes() for ids in examples
        )
        keys = [hashlib.sha256(content).digest() for content in contents]
        new = {key: ids for key, ids in zip(keys, examples, strict=True) if key not in self.pooled}
        if new:
            vectors = self._infer(self.network.pool, list(new.values()))
            self.pooled.update(zip(new, vectors, strict=True))
        pooled = np.stack([self.pooled[key] for key in keys])
        while len(self.pooled) > MAX_CACHED_VECTORS:
            self.pooled.popitem(last=False)
        # The cache is on the host, so the small modules that follow the pooling run there too.
        return self.network.later.cpu()(torch.from_numpy(pooled)).numpy()


class SentenceNetwork(nn.Module):
    """The encoder, its pooling, and the modules that follow the pooling."""

    def __init__(self, encoder: Any, pooling: str, later: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.pooling = pooling
        self.later = later

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.later(self.pool(input_ids, attention_mask))

    def pool(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0].float()
        if self.pooling == "cls":
            return states[:, 0]
        weights = attention_mask[..., None].to(states.dtype)
        return (states * weights).sum(1) / weights.sum(1)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


class Dense(nn.Module):
    """sentence-transformers' Dense module, built from its config and weights."""

    def __init__(self, config: Mapping[str, Any], weights: bytes) -> None:
        super().__init__()
        has_bias = config.get("bias", True)
        self.linear = nn.Linear(config["in_features"], config["out_features"], has_bias)
        self.activation = ACTIVATIONS[_activation(config)]()
        self.load_state_dict(safetensors.torch.load(weights))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.activation(self.linear(vectors))


def later_modules(files: Mapping[str, bytes]) -> nn.Sequential:
    """Return the modules that follow an embedder's pooling, given its sentence files."""
    modules = nn.Sequential()
    for kind, path in SentenceConfig.from_files(files).later:
        config = json.loads(files.get(f"{path}/config.json", "{}"))
        weights = files.get(f"{path}/model.safetensors")
        is_plain = _activation(config) in ACTIVATIONS and not config.get("use_residual")
        if kind == "Normalize":
            modules.append(Normalize())
        elif kind == "Dense" and weights and is_plain:
            modules.append(Dense(config, weights))
        else:
            raise UserError(
                f"the embedder's module {path} ({kind}) cannot be run here: only Normalize and "
                "plain Dense layers in safetensors can. Give another model."
            )
    return modules


def _tensors_key(module: nn.Module) -> str:
    """Hash a module's weights, so that folders with equal tensors share their cached vectors.

    A pooler is left out, because it is random if the folder had none.
    """
    key = hashlib.sha256()
    for name, weight in module.named_parameters():
        if "pooler" not in name:
            key.update(weight.detach().cpu().numpy().data)
    return key.hexdigest()


def _activation(config: Mapping[str, Any]) -> str:
    return str(config.get("activation_function", "Tanh")).rpartition(".")[2]
