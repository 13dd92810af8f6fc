"""Run the tokenizer of an ONNX export without transformers, which takes seconds to import."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer

from data_utils.support.errors import UserError


class Encodings(dict[str, Any]):
    """The part of transformers' `BatchEncoding` that we use."""

    def __init__(self, rows: list[Encoding]) -> None:
        self.rows = rows
        self["input_ids"] = [row.ids for row in rows]
        self["token_type_ids"] = [row.type_ids for row in rows]

    def sequence_ids(self, row: int) -> list[int | None]:
        return self.rows[row].sequence_ids


class ExportedTokenizer:
    """A tokenizer that transformers saved, with the part of its interface that prediction uses."""

    is_fast = True

    def __init__(self, folder: Path, *, split_special_tokens: bool = False) -> None:
        try:
            self.backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
            config = json.loads((folder / "tokenizer_config.json").read_bytes())
        except Exception as error:  # tokenizers raises a bare Exception.
            raise UserError(
                f"the tokenizer in {folder} cannot be loaded ({error!s:.200}). Export it again."
            ) from None
        saved = self.backend.truncation or {}
        self.truncation_side = config.get("truncation_side", saved.get("direction", "right"))
        self.model_max_length = config["model_max_length"]
        self.pad_token_id = self.backend.token_to_id(config.get("pad_token") or "")
        self.unk_token_id = self.backend.token_to_id(config.get("unk_token") or "")
        self.backend.encode_special_tokens = split_special_tokens
        self.backend.no_padding()

    @staticmethod
    def exists(folder: Path) -> bool:
        """Return whether the folder has one. A tokenizer that is written in Python saves none."""
        return (folder / "tokenizer.json").is_file()

    def __call__(
        self,
        texts: str | list[str],
        pairs: list[str] | None = None,
        *,
        add_special_tokens: bool = True,
        max_length: int | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        """Tokenise a text, or a list of texts or of pairs. `max_length` truncates them."""
        self.backend.no_truncation()
        if max_length:
            self.backend.enable_truncation(max_length, direction=self.truncation_side)
        if isinstance(texts, str):
            row = self.backend.encode(texts, add_special_tokens=add_special_tokens)
            return {"input_ids": row.ids, "special_tokens_mask": row.special_tokens_mask}
        inputs = list(zip(texts, pairs, strict=True)) if pairs else texts
        return Encodings(self.backend.encode_batch(inputs, add_special_tokens=add_special_tokens))
