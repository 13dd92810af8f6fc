"""The token store: a corpus as flat arrays on disk, which any number of processes read at once with no lock.

`tokens` and `flags` are in the order of the files. The arrays about documents are in the order of the documents'
hashes, so that a split is a range of them and a document's side does not depend on what else the corpus holds.
"""

import hashlib
import mmap
from array import array
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from data_utils.readers.corpus_files import ReadAs
from data_utils.support.errors import UserError
from data_utils.support.files import Damaged, read_versioned
from data_utils.tokenizing.coder import CAPITAL, FLAG_BITS, FLAG_MASK, SENTENCE_START, WORD_START
from data_utils.tokenizing.tokenizer import Tokenizer

__all__ = ["CAPITAL", "FORMAT_VERSION", "SENTENCE_START", "WORD_START", "Store", "StoreWriter", "is_store"]

FORMAT_VERSION = 1
MANIFEST = "store.json"
COUNTS = {"documents", "sentences", "tokens", "unknown_tokens", "empty_documents", "skipped_records"}
SAMPLE_DOCUMENTS, SAMPLE_SENTENCES, SAMPLE_TOKENS = 2, 3, 400


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    key: str
    tokenizer_key: str
    vocab_size: int
    documents: int
    sentences: int
    tokens: int
    unknown_tokens: int
    empty_documents: int
    skipped_records: int
    sources: list[ReadAs]
    sample: list[tuple[int, int]]  # the bounds of the first documents


def is_store(path: str | Path) -> bool:
    folder = Path(path).expanduser()
    return (folder / "tokens.bin").is_file() or ((folder / MANIFEST).is_file() and (folder / "tokenizer").is_dir())


class Store:
    """Opens in the same time at any size, and is pickled as its path."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        try:
            self.manifest = facts = Manifest.model_validate(read_versioned(self.path / MANIFEST, FORMAT_VERSION))
        except ValidationError as error:
            raise Damaged(f"{self.path / MANIFEST} is damaged (it has no '{error.errors()[0]['loc'][0]}').") from None
        self.key, self.tokenizer_key = facts.key, facts.tokenizer_key
        tokens, documents, vocab_size = facts.tokens, facts.documents, facts.vocab_size
        self.tokens = self._map("tokens", _token_type(vocab_size), tokens)
        self.flags = self._map("flags", "u1", tokens)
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

    def summary(self) -> dict[str, Any]:
        """What `prepare --json` prints."""
        size = sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())
        return self.manifest.model_dump(include={*COUNTS, "sources"}) | {"bytes": size, "path": str(self.path)}

    def describe(self) -> str:
        """What the files were taken to be, with counts and a sample, so that a wrong guess is seen."""
        facts, lines = self.manifest, []
        for source in facts.sources:
            others = f" and {source.files - 1:,} more" if source.files > 1 else ""
            lines.append(f"{source.first_file}{others}: {source.read_as}")
        lines.append(f"{facts.documents:,} documents, {facts.sentences:,} sentences, {facts.tokens:,} tokens")
        if facts.unknown_tokens:
            lines[-1] += f" ({facts.unknown_tokens / facts.tokens:.2%} unknown to the tokenizer)"
        if facts.empty_documents or facts.skipped_records:
            lines.append(f"Left out: {facts.empty_documents:,} empty documents, {facts.skipped_records:,} bad records")
        for number, (start, end) in enumerate(facts.sample, 1):
            lines.append(f"Document {number} ({end - start:,} tokens), a sentence a line:")
            end = min(end, start + SAMPLE_TOKENS)
            bounds = [*(start + np.flatnonzero(self.flags[start:end] & SENTENCE_START)), end]
            for first, last in pairwise(bounds[: SAMPLE_SENTENCES + 1]):
                text = self.tokenizer.decode(self.tokens[first:last]).strip()
                lines.append(f"    {text[:110]}{'...' if len(text) > 110 else ''}")
        return "\n".join([*lines, f"Store: {self.path} ({self.summary()['bytes'] / 1e6:,.1f} MB)"])

    def _map(self, name: str, dtype: str, length: int) -> np.ndarray:
        path = self.path / f"{name}.bin"
        expected = length * np.dtype(dtype).itemsize
        if (size := path.stat().st_size if path.is_file() else 0) != expected:
            raise Damaged(f"{path} has {size:,} bytes and should have {expected:,}. Copy or prepare the store again.")
        with path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)


class StoreWriter:
    """Fills a folder from encoded batches, in which a document may run on from one to the next."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._tokens = self._sentences = self._opened = 0
        self._starts, self._hashes = array("q"), bytearray()  # of the documents that have tokens, in file order
        self._document_start, self._document_hash = 0, hashlib.sha256()
        self._content_hash = hashlib.sha256(tokenizer.key.encode())
        self._token_counts = np.zeros(tokenizer.size, np.int64)
        self._document_frequency = np.zeros(tokenizer.size, np.int64)
        self._last_seen_in = np.full(tokenizer.size, -1)

    def write(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Append batches as `Coder.encode` gives them."""
        with (self._folder / "tokens.bin").open("wb") as tokens, (self._folder / "flags.bin").open("wb") as flags:
            for codes, openings in batches:
                ids = (codes >> FLAG_BITS).astype(_token_type(self._tokenizer.size))
                bits = (codes & FLAG_MASK).astype(np.uint8)
                tokens.write(ids.data)
                flags.write(bits.data)
                self._content_hash.update(codes.data)
                self._sentences += int(np.count_nonzero(bits & SENTENCE_START))
                self._count(ids, openings)
                for part, (start, end) in enumerate(pairwise([0, *openings.tolist(), len(ids)])):
                    if part:
                        self._end_document()
                    self._document_hash.update(ids[start:end].data)
                    self._tokens += end - start
                self._opened += len(openings)
        self._end_document()

    def finish(self, sources: list[ReadAs], skipped_records: int) -> None:
        if not self._tokens:
            skipped = f" All {skipped_records:,} records were skipped as bad." if skipped_records else ""
            read = "; ".join(f"{source.first_file} was read as {source.read_as}" for source in sources)
            raise UserError(f"the corpus holds no text: {read}.{skipped}")
        bounds = np.append(self._starts, self._tokens).astype("<i8")
        hashes = np.frombuffer(self._hashes, "<u8")
        order = np.argsort(hashes, kind="stable")
        self._content_hash.update(bounds.data)
        self._save(hashes=hashes[order], starts=bounds[order], offsets=np.append(0, np.cumsum(np.diff(bounds)[order])))
        self._save(token_counts=self._token_counts, document_frequency=self._document_frequency)
        self._tokenizer.copy_to(self._folder / "tokenizer")
        unknown = self._tokenizer.unk_id
        manifest = Manifest(
            key=self._content_hash.hexdigest()[:32],
            tokenizer_key=self._tokenizer.key,
            vocab_size=self._tokenizer.size,
            documents=len(hashes),
            sentences=self._sentences,
            tokens=self._tokens,
            unknown_tokens=0 if unknown is None else int(self._token_counts[unknown]),
            empty_documents=self._opened - len(hashes),
            skipped_records=skipped_records,
            sources=sources,
            sample=list(pairwise(bounds[: SAMPLE_DOCUMENTS + 1].tolist())),
        )
        (self._folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def _end_document(self) -> None:
        if self._tokens > self._document_start:
            self._starts.append(self._document_start)
            self._hashes += self._document_hash.digest()[:8]
            self._document_start, self._document_hash = self._tokens, hashlib.sha256()

    def _count(self, ids: np.ndarray, openings: np.ndarray) -> None:
        size = self._tokenizer.size
        self._token_counts += np.bincount(ids, minlength=size)
        lengths = np.diff(openings, prepend=0, append=len(ids))
        pairs = np.sort(np.repeat(np.arange(len(lengths)), lengths) * size + ids)
        documents, tokens = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], size)
        documents += self._opened
        self._document_frequency += np.bincount(tokens[self._last_seen_in[tokens] != documents], minlength=size)
        unfinished = self._opened + len(openings)
        self._last_seen_in[tokens[documents == unfinished]] = unfinished

    def _save(self, **arrays: np.ndarray) -> None:
        for name, values in arrays.items():
            (self._folder / f"{name}.bin").write_bytes(values.astype(values.dtype.newbyteorder("<"), copy=False).data)


def _token_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"
