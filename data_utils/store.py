"""The token store: a tokenised corpus as memory-mapped arrays, which are read without locks.

`tokens` and `flags` are in file order. The per-document arrays are sorted by document hash, so the
split that a document falls in does not depend on its position in the corpus.

The files of format 2 are below. Arrays are raw and little-endian.

store.json              format_version, counts, the detected formats, and `key`, a content hash
tokenizer/              the tokenizer, for stock transformers
parts.bin               per part, in file order: a 32-byte name, then its bytes and tokens as int64
parts/NAME              the ids without CLS or SEP, as uint16 (uint32 above 65,536 entries); then
                        a uint8 of flags per token; then a compressed index, which lets another
                        store include the part
hashes.bin              uint64 per document: the first 8 bytes of the SHA-256 of its ids, ascending
starts.bin              int64 per document: its first token's position among those of all parts
offsets.bin             int64, one more than the documents: their cumulative lengths
token_counts.bin        int64 per id: its number of occurrences
document_frequency.bin  int64 per id: the number of documents that contain it
signatures.bin          64 bytes per document: its MinHash signature
groups.bin              int64 per document: the lowest index among its (near) duplicates

The flags are 1 for the start of a word, 2 for a capital in the raw text and 4 for the start of a
sentence. A word starts after white space, and each punctuation mark and CJK character is a word.
If `has_signatures` is false, the last two files are absent and are computed at each start. Format 1
has tokens.bin and flags.bin in place of the parts.
"""

import mmap
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydantic import BaseModel, ValidationError

from data_utils.near_copies import SIGNATURE_BYTES, document_groups, document_signatures
from data_utils.support.files import Damaged, read_versioned
from data_utils.support.joined import Joined
from data_utils.tokenizing.coder import CAPITAL, SENTENCE_START, WORD_START
from data_utils.tokenizing.tokenizer import Tokenizer
from data_utils.upgrade import unsharded_arrays

__all__ = ["CAPITAL", "FORMAT_VERSION", "SENTENCE_START", "WORD_START", "Store", "is_store"]

FORMAT_VERSION = 2
MANIFEST = "store.json"
PARTS = "parts"  # The folder of parts, in a store and in the cache.
PART_LIST = np.dtype([("name", "S32"), ("bytes", "<i8"), ("tokens", "<i8")])
MAX_OPEN_PARTS = 128  # Per process, over all stores. Each open part holds a file descriptor.
COUNTS = {
    "documents",
    "sentences",
    "tokens",
    "unknown_tokens",
    "empty_documents",
    "skipped_records",
}
SAMPLE_SENTENCES = 3
SAMPLE_TOKENS = 400


class ReadAs(BaseModel):
    """The format that was detected for a group of files."""

    first_file: str
    files: int
    read_as: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    key: str
    tokenizer_key: str
    vocab_size: int
    parts: int = 0
    documents: int
    sentences: int
    tokens: int
    unknown_tokens: int
    empty_documents: int
    skipped_records: int
    sources: list[ReadAs]
    warnings: list[str] = []
    has_signatures: bool = False  # Whether `signatures` and `groups` are stored.
    sample: list[tuple[int, int]]  # The token ranges of the first documents.


def is_store(path: str | Path) -> bool:
    folder = Path(path).expanduser()
    has_manifest = (folder / MANIFEST).is_file() and (folder / "tokenizer").is_dir()
    return has_manifest or (folder / "offsets.bin").is_file()


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class Store:
    """A token store on disk. Opening it reads no tokens, and it is pickled as its path."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        try:
            manifest = Manifest.model_validate(read_versioned(self.path / MANIFEST, FORMAT_VERSION))
        except ValidationError as error:
            missing = error.errors()[0]["loc"][0]
            raise Damaged(f"{self.path / MANIFEST} is damaged (it has no '{missing}').") from None
        self.manifest = manifest
        self.key = manifest.key
        self.tokenizer_key = manifest.tokenizer_key
        self._parts = np.empty(0, PART_LIST)
        arrays = unsharded_arrays(manifest.format_version, token_type(manifest.vocab_size))
        if arrays:
            self.tokens, self.flags = (self._map(*array, manifest.tokens) for array in arrays)
        else:
            self._parts = self._map("parts", PART_LIST, manifest.parts)
            self.tokens, self.flags = (
                next(joined.views()) if manifest.parts == 1 else cast(np.ndarray, joined)
                for joined in join_parts(self.path, self._parts, manifest.vocab_size)
            )
        self.hashes = self._map("hashes", "<u8", manifest.documents)
        self.starts = self._map("starts", "<i8", manifest.documents)
        self.offsets = self._map("offsets", "<i8", manifest.documents + 1)
        self.token_counts = self._map("token_counts", "<i8", manifest.vocab_size)
        self.document_frequency = self._map("document_frequency", "<i8", manifest.vocab_size)
        if manifest.has_signatures:
            signatures = self._map("signatures", "u1", manifest.documents * SIGNATURE_BYTES)
            self.signatures = signatures.reshape(-1, SIGNATURE_BYTES)
            self.groups = self._map("groups", "<i8", manifest.documents)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.path,)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.path / "tokenizer")

    @cached_property
    def signatures(self) -> np.ndarray:
        """Each document's MinHash signature, computed on first use if the store has none."""
        bounds = self.bounds_in_file_order()
        return document_signatures(self.tokens, bounds)[bounds.searchsorted(self.starts)]

    @cached_property
    def groups(self) -> np.ndarray:
        """For each document, the lowest index in its cluster of duplicates and near duplicates."""
        return document_groups(self.signatures)

    def bounds_in_file_order(self) -> np.ndarray:
        """Return the sorted start of each document in `tokens`, followed by the end of the last."""
        return np.append(np.sort(self.starts), len(self.tokens))

    def checked(self) -> "Store":
        """Check the size of every part, which opening does not do, and return the store."""
        for name, size in zip(self._parts["name"], self._parts["bytes"], strict=True):
            _check_size(self.path / PARTS / name.decode(), size)
        return self

    def summary(self) -> dict[str, Any]:
        """Return the statistics that `prepare --json` prints."""
        size = sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())
        manifest = self.manifest.model_dump(include={*COUNTS, "sources", "warnings"})
        return manifest | {"bytes": size, "path": str(self.path)}

    def describe(self) -> str:
        """Describe the detected formats, counts and a sample, so the user can spot a misread."""
        manifest = self.manifest
        lines = []
        for source in manifest.sources:
            others = f" and {source.files - 1:,} more" if source.files > 1 else ""
            lines.append(f"{source.first_file}{others}: {source.read_as}")
        lines.append(
            f"{manifest.documents:,} documents, {manifest.sentences:,} sentences, "
            f"{manifest.tokens:,} tokens"
        )
        if manifest.unknown_tokens:
            lines[-1] += (
                f" ({manifest.unknown_tokens / manifest.tokens:.2%} unknown to the tokenizer)"
            )
        if manifest.empty_documents or manifest.skipped_records:
            lines.append(
                f"Left out: {manifest.empty_documents:,} empty documents, "
                f"{manifest.skipped_records:,} bad records"
            )
        for number, (start, end) in enumerate(manifest.sample, 1):
            lines.append(f"Document {number} ({end - start:,} tokens), a sentence a line:")
            end = min(end, start + SAMPLE_TOKENS)
            bounds = [*(start + np.flatnonzero(self.flags[start:end] & SENTENCE_START)), end]
            for first, last in pairwise(bounds[: SAMPLE_SENTENCES + 1]):
                text = self.tokenizer.decode(self.tokens[first:last]).strip()
                lines.append(f"    {text[:110]}{'...' if len(text) > 110 else ''}")
        return "\n".join([*lines, f"Store: {self.path} ({self.summary()['bytes'] / 1e6:,.1f} MB)"])

    def _map(self, name: str, dtype: str | np.dtype, length: int) -> np.ndarray:
        content = _mapped(self.path / f"{name}.bin", length * np.dtype(dtype).itemsize)
        return np.frombuffer(content, dtype)


def join_parts(
    store: Path, part_list: np.ndarray, vocab_size: int, *, keep_open: bool = True
) -> tuple[Joined, Joined]:
    """Return a store's tokens and flags. With `keep_open`, parts stay mapped between reads."""
    dtype = token_type(vocab_size)

    def map_part(number: int) -> tuple[np.ndarray, np.ndarray]:
        name, size, tokens = part_list.item(number)
        content = _mapped(store / PARTS / name.decode(), size)
        ids = np.frombuffer(content, dtype, tokens)
        return ids, np.frombuffer(content, np.uint8, tokens, ids.nbytes)

    read = partial(_kept_open, map_part) if keep_open else map_part
    if keep_open:
        # Open the parts now, so that they stay readable if the cache is cleared.
        for number in range(min(len(part_list), MAX_OPEN_PARTS)):
            read(number)
    bounds = [0, *np.cumsum(part_list["tokens"]).tolist()]
    return (
        Joined(lambda number: read(number)[0], bounds, dtype),
        Joined(lambda number: read(number)[1], bounds, np.dtype(np.uint8)),
    )


@lru_cache(MAX_OPEN_PARTS)
def _kept_open(map_part: Any, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Cache mapped parts by `map_part`, so that a rebuilt store does not reuse old mappings."""
    return map_part(number)


def _mapped(path: Path, expected: int) -> mmap.mmap:
    _check_size(path, expected)
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _check_size(path: Path, expected: int) -> None:
    size = path.stat().st_size if path.is_file() else 0
    if size != expected:
        raise Damaged(
            f"{path} has {size:,} bytes and should have {expected:,}. Copy or prepare the store "
            "again."
        )
