"""The token store: a corpus as arrays on disk, which any number of processes read at once with no lock.

`tokens` and `flags` are in the order of the files. The arrays about documents are in the order of the documents'
hashes, so that a split is a range of them and a document's side does not depend on what else the corpus holds.
"""

import mmap
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydantic import BaseModel, ValidationError

from data_utils.support.files import Damaged, read_versioned
from data_utils.support.joined import Joined
from data_utils.tokenizing.coder import CAPITAL, SENTENCE_START, WORD_START
from data_utils.tokenizing.parts import FOLDER, token_type
from data_utils.tokenizing.tokenizer import Tokenizer

__all__ = ["CAPITAL", "FORMAT_VERSION", "SENTENCE_START", "WORD_START", "Store", "is_store"]

FORMAT_VERSION = 2
MANIFEST = "store.json"
PART_LIST = np.dtype([("name", "S32"), ("bytes", "<i8"), ("tokens", "<i8")])
OPEN_PARTS = 128  # in a process, of all its stores together; each holds a file descriptor
COUNTS = {
    "documents",
    "sentences",
    "tokens",
    "unknown_tokens",
    "empty_documents",
    "skipped_records",
}
SAMPLE_DOCUMENTS, SAMPLE_SENTENCES, SAMPLE_TOKENS = 2, 3, 400


class ReadAs(BaseModel):
    """What some files were taken to be."""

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
    sample: list[tuple[int, int]]  # the bounds of the first documents


def is_store(path: str | Path) -> bool:
    folder = Path(path).expanduser()
    has_arrays = (folder / "tokens.bin").is_file() or (folder / "parts.bin").is_file()
    return has_arrays or ((folder / MANIFEST).is_file() and (folder / "tokenizer").is_dir())


class Store:
    """Opens without reading its tokens, and is pickled as its path."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        try:
            self.manifest = facts = Manifest.model_validate(
                read_versioned(self.path / MANIFEST, FORMAT_VERSION)
            )
        except ValidationError as error:
            raise Damaged(
                f"{self.path / MANIFEST} is damaged (it has no '{error.errors()[0]['loc'][0]}')."
            ) from None
        self.key, self.tokenizer_key = facts.key, facts.tokenizer_key
        tokens, documents, vocab_size = facts.tokens, facts.documents, facts.vocab_size
        self._parts = (
            self._map("parts", PART_LIST, facts.parts)
            if facts.format_version > 1
            else np.empty(0, PART_LIST)
        )
        if facts.format_version == 1:
            self.tokens, self.flags = (
                self._map("tokens", token_type(vocab_size), tokens),
                self._map("flags", "u1", tokens),
            )
        else:
            joined = join_parts(self.path, self._parts, vocab_size)
            self.tokens, self.flags = (
                next(one.views()) if facts.parts == 1 else cast(np.ndarray, one) for one in joined
            )
        self.hashes = self._map("hashes", "<u8", documents)
        self.starts = self._map("starts", "<i8", documents)
        self.offsets = self._map("offsets", "<i8", documents + 1)
        self.token_counts = self._map("token_counts", "<i8", vocab_size)
        self.document_frequency = self._map("document_frequency", "<i8", vocab_size)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.path,)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.path / "tokenizer")

    def check(self) -> None:
        """That every part is whole, which opening leaves until one is read."""
        for name, size in zip(self._parts["name"], self._parts["bytes"], strict=True):
            _check_size(self.path / FOLDER / name.decode(), size)

    def summary(self) -> dict[str, Any]:
        """What `prepare --json` prints."""
        size = sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())
        return self.manifest.model_dump(include={*COUNTS, "sources", "warnings"}) | {
            "bytes": size,
            "path": str(self.path),
        }

    def describe(self) -> str:
        """What the files were taken to be, with counts and a sample, so that a wrong guess is seen."""
        facts, lines = self.manifest, []
        for source in facts.sources:
            others = f" and {source.files - 1:,} more" if source.files > 1 else ""
            lines.append(f"{source.first_file}{others}: {source.read_as}")
        lines.append(
            f"{facts.documents:,} documents, {facts.sentences:,} sentences, {facts.tokens:,} tokens"
        )
        if facts.unknown_tokens:
            lines[-1] += f" ({facts.unknown_tokens / facts.tokens:.2%} unknown to the tokenizer)"
        if facts.empty_documents or facts.skipped_records:
            lines.append(
                f"Left out: {facts.empty_documents:,} empty documents, {facts.skipped_records:,} bad records"
            )
        for number, (start, end) in enumerate(facts.sample, 1):
            lines.append(f"Document {number} ({end - start:,} tokens), a sentence a line:")
            end = min(end, start + SAMPLE_TOKENS)
            bounds = [*(start + np.flatnonzero(self.flags[start:end] & SENTENCE_START)), end]
            for first, last in pairwise(bounds[: SAMPLE_SENTENCES + 1]):
                text = self.tokenizer.decode(self.tokens[first:last]).strip()
                lines.append(f"    {text[:110]}{'...' if len(text) > 110 else ''}")
        return "\n".join([*lines, f"Store: {self.path} ({self.summary()['bytes'] / 1e6:,.1f} MB)"])

    def _map(self, name: str, dtype: str | np.dtype, length: int) -> np.ndarray:
        return np.frombuffer(
            _mapped(self.path / f"{name}.bin", length * np.dtype(dtype).itemsize), dtype
        )


def join_parts(
    store: Path, part_list: np.ndarray, vocab_size: int, *, keep_open: bool = True
) -> tuple[Joined, Joined]:
    """The tokens and the flags of a store. What is read of an open part stays resident, so one pass keeps none open."""
    parts = _Parts(store / FOLDER, part_list, token_type(vocab_size))
    bounds = [0, *np.cumsum(part_list["tokens"]).tolist()]
    read = _open_part if keep_open else _map_part
    if keep_open:
        for number in range(
            min(len(part_list), OPEN_PARTS)
        ):  # now, so that they outlast the clearing of a cache
            read(parts, number)
    return (
        Joined(lambda number: read(parts, number)[0], bounds, parts.dtype),
        Joined(lambda number: read(parts, number)[1], bounds, np.dtype(np.uint8)),
    )


@dataclass(
    eq=False
)  # so that a store that was rebuilt in its place shares no maps with the old one
class _Parts:
    folder: Path
    listed: np.ndarray
    dtype: np.dtype


def _map_part(parts: _Parts, number: int) -> tuple[np.ndarray, np.ndarray]:
    name, size, tokens = parts.listed.item(number)
    content = _mapped(parts.folder / name.decode(), size)
    ids = np.frombuffer(content, parts.dtype, tokens)
    return ids, np.frombuffer(content, np.uint8, tokens, ids.nbytes)


_open_part = lru_cache(OPEN_PARTS)(_map_part)


def _mapped(path: Path, expected: int) -> mmap.mmap:
    _check_size(path, expected)
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _check_size(path: Path, expected: int) -> None:
    if (size := path.stat().st_size if path.is_file() else 0) != expected:
        raise Damaged(
            f"{path} has {size:,} bytes and should have {expected:,}. Copy or prepare the store again."
        )
