"""Encode texts as vectors, with the same result as sentence-transformers."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from more_itertools import split_into
from torch import Tensor, nn

from backbones import attention
from backbones.device import choose_precision
from backbones.fast import speed_up
from backbones.inference import infer
from backbones.model_folder import ModelFolder
from backbones.rows import TokenRows
from backbones.sentence import PROMPT_NAMES, SentenceConfig, embedder_files
from data_utils.chunking import cut_passages
from data_utils.support.errors import UserError
from data_utils.support.files import digest, file_sha256
from data_utils.tokenizing.stock import stock_tokenizer

log = logging.getLogger(__name__)

ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}
PROBE = "Été, Straße:\n東京 हिन्दी  ﬁn"  # Tokenizers that normalise differently disagree on this.


class Embedder:
    """A sentence-transformers model, or any other encoder with mean pooling.

    `files` replaces the folder's own sentence-transformers files. `network`, such as an ONNX
    session, replaces its weights: it maps `input_ids` and `attention_mask` to the vectors.
    A `role`, "query" or "document", selects a text's prompt and its length limit.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device | str = "cpu",
        precision: str = "auto",
        files: Mapping[str, bytes] | None = None,
        network: Callable[..., Tensor] | None = None,
    ) -> None:
        self.model = ModelFolder.open(folder)
        files = files or embedder_files(self.model.path)
        self.config = SentenceConfig.from_files(files)
        self.config.check(str(folder))
        self.device = torch.device(device)
        self.precision = choose_precision(precision, self.device)
        self.tokenizer = stock_tokenizer(self.model.path)
        self.most_tokens = self.model.max_length  # No text is longer, whatever its role.
        self.network: Any = network or self._load_network(files)

    @property
    def max_length(self) -> int:
        """The most tokens of a text with no role."""
        return self.limit(None)

    def limit(self, role: str | None) -> int:
        """Return the most tokens of a text, including its prompt and the special tokens."""
        usual = self.config.max_length or self.tokenizer.model_max_length
        return min(self.config.role_lengths.get(role or "", usual), self.most_tokens)

    def describe_prompt(self, role: str) -> str:
        prompt = self.config.prompt(role)
        return f"each text is a {role}, with " + (
            f"the prompt {prompt!r}" if prompt else "no prompt"
        )

    def encode(self, texts: Sequence[str], role: str | None = None) -> np.ndarray:
        """Return (texts, width) in fp32. Long texts are truncated, as in sentence-transformers."""
        return self.encode_ids(self.tokenize(texts, role))

    def embed(self, texts: Sequence[str], role: str) -> list[np.ndarray | None]:
        """Return a vector for each text, or None if the model knows none of its words.

        A long document gets the mean of its passages' vectors. A long query is truncated.
        """
        parts = [self.passages(text, role) or [text] for text in texts]
        if long := sum(len(passages) > 1 for passages in parts):
            outcome = (
                "is truncated"
                if role == "query"
                else "gets the mean of its passages' vectors. --passages writes a row per passage"
            )
            log.warning(f"{long:,} text(s) are over {self.limit(role)} tokens, so each {outcome}.")
        parts = [[text] for text in texts] if role == "query" else parts
        vectors = self.encode([passage for passages in parts for passage in passages], role)
        rows = (np.array(some) for some in split_into(vectors, map(len, parts)))
        # Averaging shortens vectors, so the mean is scaled back to their length.
        means = (_scaled(some.mean(0), np.linalg.norm(some, axis=1).mean()) for some in rows)
        return [None if self.is_blank(vector, role) else vector for vector in means]

    def is_blank(self, vector: np.ndarray, role: str) -> bool:
        """Return whether this is the vector of an empty text, as unknown words give in `words`."""
        blank = self._blank_vectors[role == "query"]
        return bool(np.linalg.norm(vector - blank) <= 1e-5 * np.linalg.norm(blank))

    def tokenize(self, texts: Sequence[str], role: str | None = None) -> list[list[int]]:
        """Return each text's ids, with its prompt and special tokens, truncated to the limit."""
        return self._ids(texts, role, truncation=True, max_length=self.limit(role))

    def passages(self, text: str, role: str = "document") -> list[str]:
        """Cut a text into passages that `encode` reads without truncation."""

        def count_tokens(part: str) -> int:
            return len(self._ids([part], role, verbose=False)[0])

        frame = count_tokens("")
        room = max(self.limit(role) - frame, 1)
        return cut_passages(text, lambda part: count_tokens(part) - frame, room)

    def encode_ids(self, examples: Sequence[Any]) -> np.ndarray:
        """Return the vectors of one or more lists of ids, which include their special tokens."""
        return self._infer(self.network, examples)

    def pool(self, examples: Sequence[Any]) -> np.ndarray:
        """Run the slow part of `encode_ids`: the encoder and its pooling, or an ONNX graph."""
        return self._infer(getattr(self.network, "pool", self.network), examples)

    @torch.inference_mode()
    def finish(self, pooled: np.ndarray) -> np.ndarray:
        """Run the rest of `encode_ids`, such as a dense layer, on the output of `pool`."""
        later = getattr(self.network, "later", nn.Identity())
        return later(torch.tensor(pooled, device=self.device)).cpu().numpy()

    @cached_property
    def pooling_key(self) -> str:
        """A digest of all that pooled vectors depend on.

        Models that differ only after the pooling, such as a `project` run and its start, share it.
        """
        if isinstance(self.network, SentenceNetwork):
            weights = [_tensors_key(self.network.encoder), self.config.pooling, self.precision]
        else:
            weights = list(map(file_sha256, sorted(self.model.path.glob("*.onnx"))))
        reading = [[self.limit(role), self.tokenize([PROBE], role)] for role in PROMPT_NAMES]
        return digest([weights, self.vocabulary, reading])

    @cached_property
    def identity(self) -> str:
        """A digest of everything that the vectors of a torch model depend on."""
        later = [_tensors_key(self.network.later), self.config.later, self.config.truncate_dim]
        return digest([self.pooling_key, later])

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    def comparable(self, vectors: np.ndarray) -> np.ndarray:
        """Return vectors whose dot products rank documents as the model's similarity does."""
        return vectors if self.config.similarity == "dot" else _scaled(vectors, 1)

    @cached_property
    def _blank_vectors(self) -> list[np.ndarray]:
        return [self.encode([""], role)[0] for role in ("document", "query")]

    def _ids(self, texts: Sequence[str], role: str | None, **options: Any) -> list[list[int]]:
        prompt = self.config.prompt(role)
        texts = [prompt + text for text in texts]
        if self.config.lowercases:
            texts = [text.lower() for text in texts]
        options |= {"return_attention_mask": False, "return_token_type_ids": False}
        return list(self.tokenizer(texts, **options)["input_ids"])

    def _load_network(self, files: Mapping[str, bytes]) -> Any:
        with torch.random.fork_rng([]):
            encoder = self.model.load("AutoModel")
            network = SentenceNetwork(encoder, self.config.pooling, later_modules(files))
        speed_up(encoder)
        if self.device.type != "cpu":  # On a CPU the network must stay traceable, for ONNX.
            attention.install(encoder)
        return network.eval().to(self.device)

    @torch.inference_mode()
    def _infer(self, network: Callable[..., Tensor], examples: Sequence[Any]) -> np.ndarray:
        pad_id = self.tokenizer.pad_token_id
        ids = TokenRows.from_lists({"input_ids": examples}, pad_id, self.most_tokens)
        return infer(network, ids, self.device, self.precision)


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


def _scaled(vectors: np.ndarray, length: float) -> np.ndarray:
    """Scale each vector to this length. A zero vector stays zero."""
    return vectors * (length / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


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
