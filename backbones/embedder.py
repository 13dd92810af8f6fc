"""Turns texts into vectors with a model's folder, as sentence-transformers would."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}


class Embedder:
    """A sentence-transformers model, or any encoder with its outputs averaged.

    `network` maps `input_ids` and `attention_mask` to the vectors. Another callable that does
    the same may take its place.
    """

    def __init__(
        self, folder: Path, device: torch.device | str = "cpu", precision: str = "fp32"
    ) -> None:
        folder = model_folder(folder)
        files = embedder_files(folder)
        self.config = SentenceConfig.from_files(files)
        self.device = torch.device(device)
        self.precision = precision
        self.tokenizer = stock_tokenizer(folder)
        check_pooling(self.config, str(folder))
        with torch.random.fork_rng([]):
            encoder = read_weights(AutoModel, folder, read_config(folder)).model
            network = SentenceNetwork(encoder, self.config.pooling, later_modules(files))
        speed_up(encoder)
        self.network: Callable[[Tensor, Tensor], Tensor] = network.eval().to(self.device)
        longest = min(_positions(encoder), self.tokenizer.model_max_length)
        self.max_length: int = min(self.config.max_length or longest, _positions(encoder))

    def encode(self, texts: Sequence[str], role: str | None = None) -> np.ndarray:
        """Returns (texts, width) in fp32. A `role`, "query" or "document", picks the prompt."""
        return self.encode_ids(self.tokenize(texts, role))

    def tokenize(self, texts: Sequence[str], role: str | None = None) -> list[list[int]]:
        """Returns each text's ids, with its prompt and special tokens, cut to `max_length`."""
        prompt = self.config.prompt(role)
        texts = [prompt + text for text in texts]
        if self.config.lowercases:
            texts = [text.lower() for text in texts]
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length, **options)
        return list(encoded["input_ids"])

    @torch.inference_mode()
    def encode_ids(self, examples: Sequence[Any]) -> np.ndarray:
        """Returns the vectors of one or more lists of ids, which have their special tokens."""
        order, vectors = [], []
        pad_id = self.tokenizer.pad_token_id or 0
        for rows, ids, mask in padded_batches(examples, pad_id, self.device):
            with autocast(self.device, self.precision):
                vectors.append(self.network(ids, mask))
            order += rows
        return torch.cat(vectors).float().cpu().numpy()[np.argsort(order)]


class SentenceNetwork(nn.Module):
    """The encoder, the pooling and what follows it."""

    def __init__(self, encoder: Any, pooling: str, later: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.pooling = pooling
        self.later = later

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0].float()
        if self.pooling == "cls":
            return self.later(states[:, 0])
        weights = attention_mask[..., None].to(states.dtype)
        return self.later((states * weights).sum(1) / weights.sum(1))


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


def check_pooling(config: SentenceConfig, name: str) -> None:
    if config.pooling not in ("mean", "cls"):
        raise UserError(
            f"{name} pools by {config.pooling}, and only mean and cls can be run here. "
            "Give another model."
        )
    if config.pooling == "mean" and not config.pools_prompt and any(config.prompts.values()):
        raise UserError(
            f"{name} leaves its prompt out of the mean, which cannot be done here. "
            "Give another model."
        )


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


def _activation(config: Mapping[str, Any]) -> str:
    return str(config.get("activation_function", "Tanh")).rpartition(".")[2]


def _positions(encoder: Any) -> int:
    """The most tokens that the encoder takes. RoBERTa's positions begin after its padding id."""
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    rows = getattr(encoder.config, "max_position_embeddings", 2**31)
    return int(rows if padding is None else rows - padding - 1)
