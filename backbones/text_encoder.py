"""From texts to vectors: prompts, length limits and passages. This imports no torch."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from backbones.rows import TokenRows
from backbones.sentence import PROMPT_NAMES, SentenceConfig
from data_utils.chunking import cut_passages
from data_utils.support.files import digest

log = logging.getLogger(__name__)

PROBE = "Été, Straße:\n東京 हिन्दी  ﬁn"  # Tokenizers that normalise differently disagree on this.


class TextEncoder:
    """The base of an embedder in torch or in ONNX. A subclass implements `pool` and `weights_key`.

    A `role`, "query" or "document", selects a text's prompt and its length limit.
    """

    def __init__(self, config: SentenceConfig, tokenizer: Any, most_tokens: int) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.most_tokens = most_tokens  # No text is longer, whatever its role.

    def pool(self, ids: TokenRows) -> np.ndarray:
        """Run the slow part of the network: the encoder and its pooling."""
        raise NotImplementedError

    def finish(self, pooled: np.ndarray) -> np.ndarray:
        """Run the rest of the network, such as a dense layer."""
        return pooled

    def weights_key(self) -> object:
        """Return a JSON value that identifies what `pool` computes."""
        raise NotImplementedError

    @cached_property
    def pooling_key(self) -> str:
        """A digest of all that a text's pooled vector depends on.

        Models that differ only after the pooling, such as a `project` run and its start, share it.
        """
        reading = [[self.limit(role), self.tokenize([PROBE], role)] for role in PROMPT_NAMES]
        return digest([self.weights_key(), reading])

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
        examples = self.tokenize(texts, role)
        vectors = self.encode_ids(examples)
        full = [row for row, ids in enumerate(examples) if len(ids) == self.limit(role)]
        long = {row: cut for row in full if len(cut := self.passages(texts[row], role)) > 1}
        over = f"{len(long):,} text(s) are over {self.limit(role)} tokens, so each"
        if long and role == "query":
            log.warning(f"{over} is truncated.")
        elif long:
            log.warning(f"{over} gets its passages' mean vector. --passages writes a row for each.")
            for row, passages in long.items():
                parts = self.encode(passages, role)
                # Averaging shortens vectors, so the mean is scaled back to their length.
                vectors[row] = _scaled(parts.mean(0), np.linalg.norm(parts, axis=1).mean())
        return [None if self.is_blank(vector, role) else vector for vector in vectors]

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
        return self.finish(self.pool(self.rows(examples)))

    def rows(self, examples: Sequence[Any]) -> TokenRows:
        pad_id = self.tokenizer.pad_token_id
        return TokenRows.from_lists({"input_ids": examples}, pad_id, self.most_tokens)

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


def _scaled(vectors: np.ndarray, length: float) -> np.ndarray:
    """Scale each vector to this length. A zero vector stays zero."""
    return vectors * (length / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))
