"""Load a tokenizer with transformers, inferring what its config omits from its files."""

import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_utils.support import hub
from data_utils.support.errors import UserError

log = logging.getLogger(__name__)

SPM = "spm.model"
VOCABULARY_FILES = {
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "spiece.model",
    SPM,
}
SINGLE_FILES = {".json": "tokenizer.json", ".model": SPM}  # Any other suffix means vocab.txt.
USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
# A vocabulary with a smaller fraction of capitalised entries is uncased. SciBERT's has about 0.5%.
MAX_UNCASED_CAPITALS = 0.02
NOT_WORDPIECE = re.compile("roberta|camembert|albert|deberta|modernbert", re.IGNORECASE)


def stock_tokenizer(folder: Path, **options: Any) -> Any:
    """Load a model folder's transformers tokenizer, without checking that it suits pretraining."""
    return TokenizerFiles(folder, str(folder)).load(**options)


class TokenizerFiles:
    """The tokenizer files of a folder, or a single file. `name` is used in error messages."""

    def __init__(self, source: Path, name: str) -> None:
        self.source, self.name = source, name
        if source.is_file():
            files = {SINGLE_FILES.get(source.suffix, "vocab.txt"): source}
        else:
            files = {file: source / file for file in hub.SMALL_FILES if (source / file).is_file()}
            if not files.keys() & VOCABULARY_FILES and (source / SPM).is_file():
                files[SPM] = source / SPM
        self.contents = {file: path.read_bytes() for file, path in files.items()}

    def key(self) -> str:
        digests = {
            file: hashlib.sha256(content).hexdigest() for file, content in self.contents.items()
        }
        with self._as_user_error():
            return hashlib.sha256(json.dumps(digests | self.overrides()).encode()).hexdigest()[:32]

    def load(self, **options: Any) -> Any:
        from transformers import AutoTokenizer

        with self._as_user_error(), tempfile.TemporaryDirectory() as scratch:
            config, folder = self._full_config(), self.source
            if folder.is_file() or config != self._json("tokenizer_config.json"):
                folder = Path(scratch)
                for file, content in (
                    self.contents | {"tokenizer_config.json": json.dumps(config).encode()}
                ).items():
                    (folder / file).write_bytes(content)
            stock = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, **options
            )
        # A tokenizer class that finds none of its files loads an empty vocabulary without an error.
        if set(stock.get_vocab()) <= set(stock.get_added_vocab()):
            raise UserError(
                f"'{self.name}' holds no tokenizer that {type(stock).__name__} can read: it has "
                "only special tokens. Save the tokenizer that the model was trained with there."
            )
        return stock

    def _full_config(self) -> dict[str, Any]:
        config = self._json("tokenizer_config.json") | self.overrides()
        has_class = "tokenizer_class" in config or "model_type" in self._json("config.json")
        spec = self._json("tokenizer.json")
        if spec:
            if "lowercase" in (spec.get("normalizer") or {}):
                config.setdefault("do_lower_case", spec["normalizer"]["lowercase"])
            if not has_class:
                roles = _roles({token["content"] for token in spec["added_tokens"]})
                config = {"tokenizer_class": "PreTrainedTokenizerFast", **roles, **config}
        elif "vocab.txt" in self.contents:
            if "do_lower_case" not in config:
                config["do_lower_case"] = not self._capitalised_fraction()
                if not config["do_lower_case"]:
                    log.info("The vocabulary of %s has capitals, so text keeps its case", self.name)
            if not has_class:
                config["tokenizer_class"] = "BertTokenizer"
        elif not has_class and "merges.txt" in self.contents:
            config["tokenizer_class"] = "RobertaTokenizer"
        elif not has_class and SPM in self.contents:
            config["tokenizer_class"] = "DebertaV2Tokenizer"
        return config

    def overrides(self) -> dict[str, Any]:
        """Return config overrides for a vocab.txt with a misleading class or a few capitals."""
        if self.contents.keys() & VOCABULARY_FILES != {"vocab.txt"}:
            return {}
        config, model = self._json("tokenizer_config.json"), self._json("config.json")
        overrides = {}
        claimed = (
            config.get("tokenizer_class")
            or model.get("tokenizer_class")
            or model.get("model_type")
            or ""
        )
        if NOT_WORDPIECE.search(claimed):
            overrides = {
                "tokenizer_class": "BertTokenizer",
                **_roles(set(self.contents["vocab.txt"].decode().split())),
            }
        if (
            "do_lower_case" not in config
            and 0 < self._capitalised_fraction() < MAX_UNCASED_CAPITALS
        ):
            return overrides | {"do_lower_case": True}
        return overrides

    def _capitalised_fraction(self) -> float:
        entries = [
            entry
            for entry in self.contents["vocab.txt"].decode().split()
            if not re.fullmatch(r"\[.+\]|<.+>", entry)
        ]
        lettered = [entry for entry in entries if entry.lower() != entry.upper()]
        return sum(entry != entry.lower() for entry in lettered) / max(len(lettered), 1)

    def _json(self, file: str) -> dict[str, Any]:
        return dict(json.loads(self.contents.get(file, "{}")))

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers and tokenizers raise every kind.
            cause = str(error).strip().split("\n")[0]
            raise UserError(f"the tokenizer of '{self.name}' cannot be loaded: {cause}") from None


def _roles(tokens: set[str]) -> dict[str, str]:
    return {
        role: token for role, usual in USUAL_NAMES.items() for token in usual if token in tokens
    }
