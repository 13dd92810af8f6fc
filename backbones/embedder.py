"""Encode texts as vectors, with the same result as sentence-transformers."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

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
from backbones.rows import TokenRows
from backbones.sentence import SentenceConfig, embedder_files
from backbones.text_encoder import TextEncoder
from data_utils.support.errors import UserError
from data_utils.support.files import digest
from data_utils.tokenizing.stock import stock_tokenizer

ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}


class Embedder(TextEncoder):
    """A sentence-transformers model, or any other encoder with mean pooling.

    `files` replaces the folder's own sentence-transformers files.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device | str = "cpu",
        precision: str = "auto",
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        model = ModelFolder.open(folder)
        files = files or embedder_files(model.path)
        super().__init__(
            SentenceConfig.from_files(files), stock_tokenizer(model.path), model.max_length
        )
        self.config.check(str(folder))
        self.device = torch.device(device)
        self.precision = choose_precision(precision, self.device)
        self.network = self._load_network(model, files)

    @torch.inference_mode()
    def pool(self, ids: TokenRows) -> np.ndarray:
        return infer(self.network.pool, ids, self.device, self.precision)

    @torch.inference_mode()
    def finish(self, pooled: np.ndarray) -> np.ndarray:
        return self.network.later(torch.tensor(pooled, device=self.device)).cpu().numpy()

    @torch.inference_mode()
    def encode_ids(self, examples: Sequence[Any]) -> np.ndarray:
        # Running both parts at once saves a round trip to the device.
        return infer(self.network, self.rows(examples), self.device, self.precision)

    def weights_key(self) -> object:
        weights = _tensors_key(self.network.encoder)
        return [weights, self.config.pooling, self.precision, self.vocabulary]

    @cached_property
    def identity(self) -> str:
        """A digest of everything that the vectors depend on."""
        later = [_tensors_key(self.network.later), self.config.later, self.config.truncate_dim]
        return digest([self.pooling_key, later])

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    def _load_network(self, model: ModelFolder, files: Mapping[str, bytes]) -> Any:
        with torch.random.fork_rng([]):
            encoder = model.load("AutoModel")
            network = SentenceNetwork(encoder, self.config.pooling, later_modules(files))
        speed_up(encoder)
        if self.device.type != "cpu":  # On a CPU the network must stay traceable, for ONNX.
            attention.install(encoder)
        return network.eval().to(self.device)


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


class Truncate(nn.Module):
    """Keeps the first dimensions, as sentence-transformers' `truncate_dim` does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[..., : self.width]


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
    modules, sentence = nn.Sequential(), SentenceConfig.from_files(files)
    for kind, path in sentence.later:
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
    return modules.append(Truncate(sentence.truncate_dim)) if sentence.truncate_dim else modules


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
