"""Turns texts into vectors with a model's folder, as sentence-transformers would."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from backbones.configs import read_config
from backbones.device import autocast
from backbones.fast import speed_up
from backbones.folders import model_folder
from backbones.sentence import SentenceConfig, embedder_files
from backbones.weights import read_weights
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import stock_tokenizer

# The tokens of one forward pass. A CPU is fastest while the activations stay in its cache.
BATCH_TOKENS = {"cpu": 1024}
ACCELERATOR_BATCH_TOKENS = 16384
MOST_CACHED_VECTORS = 50_000
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}


class Embedder:
    """A sentence-transformers model, or any encoder with its outputs averaged.

    `network` maps `input_ids` and `attention_mask` to the vectors. Another callable that does
    the same may take its place. Any `files` stand in for the folder's own sentence files.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device | str = "cpu",
        precision: str = "fp32",
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        folder = model_folder(folder)
        files = files or embedder_files(folder)
        self.config = SentenceConfig.from_files(files)
        self.device = torch.device(device)
        self.precision = precision
        self.tokenizer = stock_tokenizer(folder)
        self.config.check(str(folder))
        with torch.random.fork_rng([]):
            encoder = read_weights(AutoModel, folder, read_config(folder)).model
            network = SentenceNetwork(encoder, self.config.pooling, later_modules(files))
        speed_up(encoder)
        self.network: Callable[[Tensor, Tensor], Tensor] = network.eval().to(self.device)
        limit = self.config.max_length or self.tokenizer.model_max_length
        self.max_length: int = min(limit, longest_input(encoder))

    def encode(self, texts: Sequence[str], role: str | None = None) -> np.ndarray:
        """Returns (texts, width) in fp32. A `role`, "query" or "document", picks the prompt."""
        return self.encode_ids(self.tokenize(texts, role))

    def tokenize(
        self, texts: Sequence[str], role: str | None = None, *, whole: bool = False
    ) -> list[list[int]]:
        """Returns each text's ids with its prompt and special tokens: `max_length`, or `whole`."""
        prompt = self.config.prompt(role)
        texts = [prompt + text for text in texts]
        if self.config.lowercases:
            texts = [text.lower() for text in texts]
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        cut = {"verbose": False} if whole else {"truncation": True, "max_length": self.max_length}
        return list(self.tokenizer(texts, **options, **cut)["input_ids"])

    def encode_ids(self, examples: Sequence[Any]) -> np.ndarray:
        """Returns the vectors of one or more lists of ids, which have their special tokens."""
        return self._run(self.network, examples)

    def comparable(self, vectors: np.ndarray) -> np.ndarray:
        """Returns vectors whose products put documents in the order of the model's similarity."""
        if self.config.similarity == "dot":
            return vectors
        return F.normalize(torch.from_numpy(vectors)).numpy()

    @torch.inference_mode()
    def _run(
        self, network: Callable[[Tensor, Tensor], Tensor], examples: Sequence[Any]
    ) -> np.ndarray:
        order, vectors = [], []
        pad_id = self.tokenizer.pad_token_id or 0
        for rows, ids, mask in padded_batches(examples, pad_id, self.device):
            with autocast(self.device, self.precision):
                vectors.append(network(ids, mask))
            order += rows
        return torch.cat(vectors).float().cpu().numpy()[np.argsort(order)]


class CachingEmbedder(Embedder):
    """Shares its pooled vectors with every other in this process that has the same encoder.

    A run that fits only a dense layer so encodes its corpus once: for its teacher, for each blend
    that it tries, and for the scores of the start and the result.
    """

    network: "SentenceNetwork"
    pooled: ClassVar[OrderedDict[bytes, np.ndarray]] = OrderedDict()

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides the vectors."""
        config = self.config
        prompts = [config.prompt("query"), config.prompt("document")]
        facts = [self._pooling_key, weights_digest(self.network.later), config.later, prompts]
        return hashlib.sha256(json.dumps([facts, self.max_length]).encode()).hexdigest()

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    @cached_property
    def _pooling_key(self) -> str:
        return f"{weights_digest(self.network.encoder)} {self.config.pooling} {self.precision}"

    @torch.inference_mode()
    def encode_ids(self, examples: Sequence[Any]) -> np.ndarray:
        contents = (
            self._pooling_key.encode() + np.array(ids, np.int32).tobytes() for ids in examples
        )
        keys = [hashlib.sha256(content).digest() for content in contents]
        new = {key: ids for key, ids in zip(keys, examples, strict=True) if key not in self.pooled}
        if new:
            vectors = self._run(self.network.pool, list(new.values()))
            self.pooled.update(zip(new, vectors, strict=True))
        pooled = np.stack([self.pooled[key] for key in keys])
        while len(self.pooled) > MOST_CACHED_VECTORS:
            self.pooled.popitem(last=False)
        return self.network.later(torch.from_numpy(pooled).to(self.device)).cpu().numpy()


class SentenceNetwork(nn.Module):
    """The encoder, the pooling and what follows it."""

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
    """sentence-transformers' module of that name, from its two files."""

    def __init__(self, config: Mapping[str, Any], weights: bytes) -> None:
        super().__init__()
        has_bias = config.get("bias", True)
        self.linear = nn.Linear(config["in_features"], config["out_features"], has_bias)
        self.activation = ACTIVATIONS[_activation(config)]()
        self.load_state_dict(safetensors.torch.load(weights))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.activation(self.linear(vectors))


def later_modules(files: Mapping[str, bytes]) -> nn.Sequential:
    """Returns the modules that follow an embedder's pooling, given its sentence files."""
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


def padded_batches(
    examples: Sequence[Any], pad_id: int, device: torch.device
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yields the examples' numbers, ids and attention mask, in batches of nearly equal lengths."""
    order = sorted(range(len(examples)), key=lambda row: -len(examples[row]))
    first = 0
    while first < len(order):
        longest = len(examples[order[first]])
        count = max(BATCH_TOKENS.get(device.type, ACCELERATOR_BATCH_TOKENS) // longest, 1)
        rows = order[first : first + count]
        mask = np.arange(longest) < np.array([len(examples[row]) for row in rows])[:, None]
        ids = np.full(mask.shape, pad_id)
        ids[mask] = np.concatenate([examples[row] for row in rows])
        yield rows, torch.from_numpy(ids).to(device), torch.from_numpy(mask).long().to(device)
        first += count


def weights_digest(model: nn.Module) -> str:
    """Returns a hash of the weights, less a pooler's, which is random where a model lacked one."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "pooler" not in name:
            digest.update(weight.detach().cpu().numpy().data)
    return digest.hexdigest()


def _activation(config: Mapping[str, Any]) -> str:
    return str(config.get("activation_function", "Tanh")).rpartition(".")[2]


def longest_input(encoder: Any) -> int:
    """Returns the most tokens that it takes. RoBERTa's positions begin after its padding id."""
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    rows = getattr(encoder.config, "max_position_embeddings", 2**31)
    return int(rows if padding is None else rows - padding - 1)
