"""A tokenizer as a folder of two files, which stock transformers loads too.

transformers is asked only once what a hub name or a folder means. Its answer is cached as `tokenizer.json` and
`tokenizer_config.json`, and from then on the `tokenizers` library is enough.
"""

import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.support.files import Damaged, build_once, cache_root
from data_utils.tokenizing.coder import FLAG_BITS, FLAG_MASK, Coder

log = logging.getLogger(__name__)

FILES = ("tokenizer.json", "tokenizer_config.json")
VOCABULARY_FILES = {"tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model", "spiece.model"}
USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
NEEDED = ("cls_token", "sep_token", "mask_token", "pad_token")
TEXTS_AT_ONCE = 1000


class Tokenizer:
    """Opens at once, reads its files when first asked, and is pickled as its path."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Tokenizer, (self.path,)

    @cached_property
    def key(self) -> str:
        """A hash of all that decides the ids, and not of how the files happen to be written."""
        spec = self._read("tokenizer.json")
        added = [(token["id"], token["content"], token["special"]) for token in spec["added_tokens"]]
        parts = [spec["normalizer"], spec["pre_tokenizer"], spec["model"], added, self._roles]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    @cached_property
    def size(self) -> int:
        return max(self.vocab().values()) + 1

    @cached_property
    def cls_id(self) -> int:
        return self._id("cls_token")

    @cached_property
    def sep_id(self) -> int:
        return self._id("sep_token")

    @cached_property
    def mask_id(self) -> int:
        return self._id("mask_token")

    @cached_property
    def pad_id(self) -> int:
        return self._id("pad_token")

    @cached_property
    def unk_id(self) -> int | None:
        return self._id("unk_token") if "unk_token" in self._roles else None

    @cached_property
    def special_ids(self) -> list[int]:
        """Every control id, the unknown token's included."""
        marked = {id_ for id_, token in self._backend.get_added_tokens_decoder().items() if token.special}
        return sorted(marked | set(map(self._id, self._roles)))

    @cached_property
    def pair_separators(self) -> int:
        """How many separators stand between the segments of a pair: 1 for BERT, 2 for RoBERTa."""
        return max(1, int(self._backend.encode("", "").ids.count(self.sep_id)) - 1)

    @cached_property
    def piece_lengths(self) -> np.ndarray:
        """The characters of each token, without the marks that join pieces into words."""
        prefix = getattr(self._backend.model, "continuing_subword_prefix", None) or ""
        decoder = self._backend.decoder
        lengths = np.zeros(self.size, np.int64)
        for piece, id_ in self.vocab().items():
            text = piece.removeprefix(prefix) or piece
            lengths[id_] = len((decoder.decode([text]) if decoder else text).strip(" ▁"))
        return lengths

    def vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def piece(self, id_: int) -> str:
        return str(self._backend.id_to_token(int(id_)))

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._backend.decode([int(id_) for id_ in ids], skip_special_tokens=False))

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Ids and flags, with no control tokens, as a store holds a document that is this one sentence."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encoded = []
        for at in range(0, len(texts), TEXTS_AT_ONCE):
            codes, starts = self.coder.encode([(True, text) for text in texts[at : at + TEXTS_AT_ONCE]], True)
            ids, flags = (codes >> FLAG_BITS).astype(np.int64), (codes & FLAG_MASK).astype(np.uint8)
            encoded += [(ids[start:end], flags[start:end]) for start, end in pairwise([*starts, len(codes)])]
        return encoded

    @cached_property
    def coder(self) -> Coder:
        return Coder(self._backend.to_str(), map(self.piece, self.special_ids))

    def copy_to(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """Held in memory, so that a run can still save after the cache has been cleared."""
        try:
            return {name: (self.path / name).read_bytes() for name in FILES}
        except OSError as error:
            raise Damaged(f"{error.filename} is missing or damaged ({error}).") from None

    @cached_property
    def _backend(self) -> Any:
        import tokenizers

        content = self._files["tokenizer.json"]
        try:
            backend = tokenizers.Tokenizer.from_str(content.decode())
        except Exception as error:  # the library raises nothing narrower
            raise Damaged(f"{self.path / 'tokenizer.json'} is missing or damaged ({error}).") from None
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def _roles(self) -> dict[str, str]:
        config = self._read("tokenizer_config.json")
        named = {role: config[role] for role in USUAL_NAMES if config.get(role)}
        return {role: token["content"] if isinstance(token, dict) else token for role, token in named.items()}

    def _id(self, role: str) -> int:
        return int(self._backend.token_to_id(self._roles[role]))

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._files[name]))
        except ValueError as error:
            raise Damaged(f"{self.path / name} is missing or damaged ({error}).") from None


def load_tokenizer(name_or_folder: str | Path, cache_dir: str | Path | None = None) -> Tokenizer:
    """The tokenizer of a hub name, a folder, or a lone vocab.txt or tokenizer.json."""
    name = str(name_or_folder)
    source = hub.fetch(name, cache_dir, weights=False)
    if source.is_file():
        files = {"tokenizer.json" if source.suffix == ".json" else "vocab.txt": source}
    else:
        files = {file: source / file for file in hub.SMALL_FILES if (source / file).is_file()}
    if not files.keys() & VOCABULARY_FILES:
        raise UserError(f"'{name}' holds no tokenizer (tokenizer.json or vocab.txt). Set tokenizer to one that does.")
    contents = {file: path.read_bytes() for file, path in files.items()}
    digests = {file: hashlib.sha256(content).hexdigest() for file, content in contents.items()}
    target = cache_root(cache_dir) / "tokenizers" / hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]
    build_once(target, lambda folder: _convert(name, contents, folder))
    return Tokenizer(target)


def _convert(name: str, contents: dict[str, bytes], folder: Path) -> None:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch), Path(scratch) / "saved"
        for file, content in contents.items():
            (source / file).write_bytes(content)
        try:
            (source / "tokenizer_config.json").write_text(json.dumps(_full_config(name, contents)), encoding="utf-8")
            stock = AutoTokenizer.from_pretrained(source, trust_remote_code=False, local_files_only=True)
            stock.save_pretrained(saved)
        except Exception as error:  # transformers and tokenizers raise every kind
            cause = str(error).strip().split("\n")[0]
            raise UserError(f"the tokenizer of '{name}' cannot be loaded: {cause}") from None
        if missing := [role for role in NEEDED if getattr(stock, f"{role}_id") is None]:
            raise UserError(
                f"the tokenizer of '{name}' has no {', '.join(missing)}, which masked pretraining needs. "
                "Set tokenizer to an encoder's, such as google-bert/bert-base-uncased."
            )
        if not (saved / "tokenizer.json").is_file():
            raise UserError(f"the tokenizer of '{name}' has no fast form (tokenizer.json). Choose one that has.")
        Tokenizer(saved).copy_to(folder)


def _full_config(name: str, contents: dict[str, bytes]) -> dict[str, Any]:
    """The tokenizer's config, with what it leaves out taken from the vocabulary and not from BERT's defaults."""
    config: dict[str, Any] = json.loads(contents.get("tokenizer_config.json", "{}"))
    has_class = "tokenizer_class" in config or "model_type" in json.loads(contents.get("config.json", "{}"))
    if "tokenizer.json" in contents:
        spec = json.loads(contents["tokenizer.json"])
        if "lowercase" in (spec.get("normalizer") or {}):
            config.setdefault("do_lower_case", spec["normalizer"]["lowercase"])
        if not has_class:
            added = {token["content"] for token in spec["added_tokens"]}
            roles = {role: token for role, usual in USUAL_NAMES.items() for token in usual if token in added}
            config = {"tokenizer_class": "PreTrainedTokenizerFast", **roles, **config}
    elif "vocab.txt" in contents:
        pieces = [piece for piece in contents["vocab.txt"].decode().split() if not re.fullmatch(r"\[.+\]|<.+>", piece)]
        if "do_lower_case" not in config:
            config["do_lower_case"] = all(piece == piece.lower() for piece in pieces)
            if not config["do_lower_case"]:
                log.info("The vocabulary of %s has capitals, so text keeps its case", name)
        if not has_class:
            config["tokenizer_class"] = "BertTokenizer"
    elif not has_class and "merges.txt" in contents:
        config["tokenizer_class"] = "RobertaTokenizer"
    return config
