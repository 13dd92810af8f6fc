"""A tokenizer stored as `tokenizer.json` and `tokenizer_config.json`, which transformers loads too.

transformers is used once, to convert a hub name or a folder into these two files. They are cached,
and from then on only the `tokenizers` library is needed.
"""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.support.files import Damaged, build_once, cache_root, digest
from data_utils.tokenizing.coder import FLAG_BITS, FLAG_MASK, Coder
from data_utils.tokenizing.stock import USUAL_NAMES, VOCABULARY_FILES, TokenizerFiles

FILES = ("tokenizer.json", "tokenizer_config.json")
WORDPIECE, BYTE_BPE, SENTENCEPIECE = "WordPiece", "byte BPE", "SentencePiece"
REQUIRED_TOKENS = ("cls_token", "sep_token", "mask_token", "pad_token")
CHUNK_TEXTS = 1000


class Tokenizer:
    """A tokenizer folder. Its files are read lazily, and it is pickled as its path."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Tokenizer, (self.path,)

    @cached_property
    def key(self) -> str:
        """A hash of everything that determines the ids, independent of the files' formatting."""
        spec = self._read("tokenizer.json")
        added = [
            (token["id"], token["content"], token["special"]) for token in spec["added_tokens"]
        ]
        return digest([spec["normalizer"], spec["pre_tokenizer"], spec["model"], added, self.roles])

    @cached_property
    def size(self) -> int:
        return max(self.vocab().values()) + 1

    @cached_property
    def cls_id(self) -> int:
        return self.role_id("cls_token")

    @cached_property
    def sep_id(self) -> int:
        return self.role_id("sep_token")

    @cached_property
    def mask_id(self) -> int:
        return self.role_id("mask_token")

    @cached_property
    def pad_id(self) -> int:
        return self.role_id("pad_token")

    @cached_property
    def unk_id(self) -> int | None:
        return self.role_id("unk_token") if "unk_token" in self.roles else None

    @cached_property
    def special_ids(self) -> list[int]:
        """The ids of all special tokens, including the unknown token."""
        marked = {
            id_ for id_, token in self.backend.get_added_tokens_decoder().items() if token.special
        }
        return sorted(marked | set(map(self.role_id, self.roles)))

    @cached_property
    def pair_separators(self) -> int:
        """The number of separators between a pair's segments: 1 for BERT, 2 for RoBERTa."""
        return max(1, int(self.backend.encode("", "").ids.count(self.sep_id)) - 1)

    @cached_property
    def piece_lengths(self) -> np.ndarray:
        """Each token's length in characters, without markers such as `##` and `▁`."""
        prefix = getattr(self.backend.model, "continuing_subword_prefix", None) or ""
        decoder = self.backend.decoder
        lengths = np.zeros(self.size, np.int64)
        for piece, id_ in self.vocab().items():
            text = piece.removeprefix(prefix) or piece
            lengths[id_] = len((decoder.decode([text]) if decoder else text).strip(" ▁"))
        return lengths

    @cached_property
    def kind(self) -> str | None:
        """The tokenisation algorithm, or None if its vocabulary cannot be changed."""
        model, splitter = type(self.backend.model).__name__, str(self.backend.pre_tokenizer)
        if model == "BPE" and "ByteLevel" in splitter:
            return BYTE_BPE
        if model == "Unigram" and "Metaspace" in splitter:
            return SENTENCEPIECE
        return WORDPIECE if model == "WordPiece" else None

    @cached_property
    def added_words(self) -> list[str]:
        """Words from transformers' `add_tokens`, which match inside other words too."""
        tokens = (token for _, token in sorted(self.backend.get_added_tokens_decoder().items()))
        return [
            token.content
            for token in tokens
            if token.content[:1].isalnum() and not (token.special or token.single_word)
        ]

    def config(self) -> dict[str, Any]:
        return self._read("tokenizer_config.json")

    def spec(self) -> dict[str, Any]:
        """Return an editable copy of tokenizer.json, in the installed library's format."""
        return dict(json.loads(self.backend.to_str()))

    def vocab(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def piece(self, id_: int) -> str:
        return str(self.backend.id_to_token(int(id_)))

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.backend.decode([int(id_) for id_ in ids], skip_special_tokens=False))

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and flags of a text, as one sentence and without special tokens."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encoded = []
        for at in range(0, len(texts), CHUNK_TEXTS):
            codes, starts = self.coder.encode(
                [(True, text) for text in texts[at : at + CHUNK_TEXTS]], True
            )
            ids, flags = (codes >> FLAG_BITS).astype(np.int64), (codes & FLAG_MASK).astype(np.uint8)
            encoded += [
                (ids[start:end], flags[start:end]) for start, end in pairwise([*starts, len(codes)])
            ]
        return encoded

    @cached_property
    def coder(self) -> Coder:
        return Coder(self.spec(), map(self.piece, self.special_ids))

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
    def backend(self) -> Any:
        import tokenizers

        content = self._files["tokenizer.json"]
        try:
            backend = tokenizers.Tokenizer.from_str(content.decode())
        except Exception as error:  # The library raises nothing narrower.
            raise Damaged(
                f"{self.path / 'tokenizer.json'} is missing or damaged ({error})."
            ) from None
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def roles(self) -> dict[str, str]:
        config = self.config()
        named = {role: config[role] for role in USUAL_NAMES if config.get(role)}
        return {
            role: token["content"] if isinstance(token, dict) else token
            for role, token in named.items()
        }

    def role_id(self, role: str) -> int:
        return int(self.backend.token_to_id(self.roles[role]))

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._files[name]))
        except ValueError as error:
            raise Damaged(f"{self.path / name} is missing or damaged ({error}).") from None


def write_tokenizer(tokenizer_json: str, config: dict[str, Any], folder: Path) -> None:
    (folder / "tokenizer.json").write_bytes(tokenizer_json.encode())
    (folder / "tokenizer_config.json").write_bytes(json.dumps(config, indent=2).encode())


def write_renumbered(
    spec: dict[str, Any], config: dict[str, Any], ids: Mapping[str, int], folder: Path
) -> None:
    """Write a tokenizer whose vocabulary has changed. `ids` maps added tokens to their new ids."""
    kept = (token for token in spec["added_tokens"] if token["content"] in ids)
    spec["added_tokens"] = [token | {"id": ids[token["content"]]} for token in kept]
    _renumber(spec["post_processor"] or {}, ids)
    config.pop("added_tokens_decoder", None)  # It repeats tokenizer.json, with the old ids.
    write_tokenizer(json.dumps(spec), config, folder)


def _renumber(processor: dict[str, Any], ids: Mapping[str, int]) -> None:
    """Update the ids of the special tokens that a post-processor puts around a text."""
    for role in processor.keys() & {"cls", "sep"}:
        processor[role][1] = ids[processor[role][0]]
    for named in processor.get("special_tokens", {}).values():
        named["ids"] = [ids[token] for token in named["tokens"]]
    for inner in processor.get("processors", ()):
        _renumber(inner, ids)


def load_tokenizer(name_or_folder: str | Path, cache_dir: str | Path | None = None) -> Tokenizer:
    """Load a tokenizer from a hub name, a folder, or a vocab.txt, tokenizer.json or spm.model."""
    name = str(name_or_folder)
    files = TokenizerFiles(hub.fetch(name, cache_dir, weights=False), name)
    if not files.contents.keys() & VOCABULARY_FILES:
        raise UserError(
            f"'{name}' holds no tokenizer (tokenizer.json, vocab.txt or spm.model). Set tokenizer "
            "to one that does."
        )
    target = cache_root(cache_dir) / "tokenizers" / files.key()
    build_once(target, lambda folder: _convert(name, files.load(), folder))
    tokenizer = Tokenizer(target)
    return _lowercasing(tokenizer) if _embeds_in_lower_case(files.source) else tokenizer


def _embeds_in_lower_case(folder: Path) -> bool:
    """Whether sentence-transformers lowercases this model's text, whatever its tokenizer does."""
    for file in folder.glob("sentence_*config.json"):
        try:
            return bool(dict(json.loads(file.read_bytes())).get("do_lower_case"))
        except (ValueError, TypeError) as error:
            raise UserError(f"{file} should be a sentence-transformers config: {error}") from None
    return False


def _lowercasing(tokenizer: Tokenizer) -> Tokenizer:
    """Return a version of the tokenizer that lowercases its input."""
    normalizer = tokenizer.backend.normalizer
    if normalizer and normalizer.normalize_str("A").endswith("a"):
        return tokenizer
    spec = tokenizer.spec()
    steps = [{"type": "Lowercase"}, *filter(None, [spec["normalizer"]])]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    target = tokenizer.path.with_name(f"{tokenizer.path.name}-lower")
    build_once(target, partial(write_tokenizer, json.dumps(spec), tokenizer.config()))
    return Tokenizer(target)


def _convert(name: str, stock: Any, folder: Path) -> None:
    frame = stock.convert_ids_to_tokens(stock("")["input_ids"])
    if stock.cls_token is None and stock.sep_token is None and len(frame) == 2:
        # EuroBERT's tokenizer puts two tokens around a text, and gives them no such roles.
        stock.add_special_tokens({"cls_token": frame[0], "sep_token": frame[1]})
    missing = [role for role in REQUIRED_TOKENS if getattr(stock, f"{role}_id") is None]
    if missing:
        raise UserError(
            f"the tokenizer of '{name}' has no {', '.join(missing)}, which masked pretraining "
            "needs. Set tokenizer to an encoder's, such as google-bert/bert-base-uncased."
        )
    with tempfile.TemporaryDirectory() as saved:
        stock.save_pretrained(saved)
        if not Path(saved, "tokenizer.json").is_file():
            raise UserError(
                f"the tokenizer of '{name}' has no fast form (tokenizer.json). Choose one that has."
            )
        Tokenizer(saved).copy_to(folder)
