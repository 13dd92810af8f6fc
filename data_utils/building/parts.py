"""Parts: the tokenised shards of a store, each named by a hash of its input.

A part holds several small files, one file, or a piece of a large file. It is "loose" (in the
cache's `parts` folder) until a store includes it. Later stores hard-link to it, so it is on disk
only once.
"""

import hashlib
import io
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from data_utils.building.pieces import Read
from data_utils.near_copies import document_signatures
from data_utils.readers.reading import Paragraph
from data_utils.readers.reports import Report
from data_utils.store import PARTS, token_type
from data_utils.support.files import Damaged
from data_utils.tokenizing.coder import FLAG_BITS, FLAG_MASK, SENTENCE_START
from data_utils.tokenizing.tokenizer import Tokenizer

BATCH_CHARS = 1 << 18
FLAGS_IN_MEMORY = 1 << 22
# File size, index offset, token count and sentence count.
FOOTER = struct.Struct("<4Q")
REPORTS = TypeAdapter(list[Report])

# Token ids, their flags, and the positions at which documents start.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


class PartIndex(NamedTuple):
    """A part's statistics. Tokens before its first document continue the previous part's last."""

    size: int
    tokens: int
    sentences: int
    starts: np.ndarray  # Of the documents that start in this part, including empty ones.
    hashes: np.ndarray
    token_counts: np.ndarray
    document_frequency: np.ndarray
    signatures: np.ndarray
    reports: list[Report]


def write_part(path: Path, read: Read, tokenizer: Tokenizer, presplit: bool) -> None:
    """Tokenise the paragraphs that `read` yields, and write them as a part."""
    reports: list[Report] = []

    def batches() -> Iterator[Batch]:
        for paragraphs in _batched(read(reports)):
            codes, openings = tokenizer.coder.encode(paragraphs, presplit)
            ids = (codes >> FLAG_BITS).astype(token_type(tokenizer.size))
            yield ids, (codes & FLAG_MASK).astype(np.uint8), openings

    write_tokens(path, batches(), tokenizer.size, reports)


def write_tokens(
    path: Path, batches: Iterable[Batch], vocab_size: int, reports: list[Report]
) -> None:
    """Write the ids, then their flags, then the compressed index and the footer.

    `reports` is read after the last batch.
    """
    statistics = _PartStatistics(vocab_size)
    with (
        path.open("wb") as file,
        tempfile.SpooledTemporaryFile(FLAGS_IN_MEMORY, dir=str(path.parent)) as all_flags,
    ):
        for ids, flags, openings in batches:
            file.write(ids.data)
            all_flags.write(flags.data)
            statistics.add(ids, flags, openings)
        all_flags.seek(0)
        shutil.copyfileobj(all_flags, file)
        file.flush()
        index_start = file.tell()
        arrays = statistics.arrays(_mapped_ids(path, token_type(vocab_size), statistics.tokens))
        file.write(zlib.compress(arrays + REPORTS.dump_json(reports), 1))
        size = file.tell() + FOOTER.size
        file.write(FOOTER.pack(size, index_start, statistics.tokens, statistics.sentences))


def _mapped_ids(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    return np.memmap(path, dtype, "r", shape=count) if count else np.empty(0, dtype)


def read_index(path: Path) -> PartIndex:
    try:
        with path.open("rb") as file:
            file.seek(-FOOTER.size, os.SEEK_END)
            size, index_start, tokens, sentences = FOOTER.unpack(file.read())
            file.seek(index_start)
            packed = io.BytesIO(zlib.decompress(file.read()[: -FOOTER.size]))
        starts, hashes, counts, frequency, signatures = (np.load(packed) for _ in range(5))
        reports = REPORTS.validate_json(packed.read())
    except (zlib.error, ValueError) as error:
        raise Damaged(f"{path} is damaged ({error}). Delete it, and it is rebuilt.") from None
    return PartIndex(
        size, tokens, sentences, starts, hashes, counts, frequency, signatures, reports
    )


class PartCache:
    """Find finished parts in a cache, either loose or inside a store."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._last: list[Path] = []  # The store that had the last part probably has the next.

    def loose(self, key: str) -> Path:
        return self._cache / PARTS / key[:2] / key

    def find(self, key: str) -> Path | None:
        for folder in self._folders(key):
            with suppress(OSError, struct.error), (folder / key).open("rb") as file:
                size = file.seek(-FOOTER.size, os.SEEK_END) + FOOTER.size
                if FOOTER.unpack(file.read())[0] == size:
                    self._last = [folder]
                    return folder / key
        return None

    def link(self, key: str, target: Path) -> None:
        """Hard-link a part to `target`, or copy it if the file system has no hard links."""
        try:
            os.link(self.find(key) or self.loose(key), target)
        except OSError:
            # Search again, since another process may have just moved it into a store.
            shutil.copyfile(self.find(key) or self.loose(key), target)

    def drop_loose(self, keys: Iterable[str]) -> None:
        for path in map(self.loose, keys):
            with suppress(OSError):
                path.unlink(missing_ok=True)
                path.with_name(f".{path.name}.lock").unlink()

    def _folders(self, key: str) -> Iterator[Path]:
        """Yield the folders to search. A part joins a store before its loose copy is deleted."""
        yield from [*self._last, self.loose(key).parent]
        yield from (store / PARTS for store in (self._cache / "stores").glob("[!.]*"))


class _PartStatistics:
    """Accumulate a part's statistics. A document may continue from one batch to the next."""

    def __init__(self, vocab_size: int) -> None:
        self.tokens = self.sentences = 0
        self._starts: list[int] = []
        self._hashes = bytearray()
        self._hash = hashlib.sha256()
        self._counts, self._frequency = np.zeros((2, vocab_size), np.int64)
        self._last_seen_in = np.full(vocab_size, -1)

    def add(self, ids: np.ndarray, flags: np.ndarray, openings: np.ndarray) -> None:
        self._counts += np.bincount(ids, minlength=len(self._counts))
        self._count_documents(ids, openings)
        for number, (start, end) in enumerate(pairwise([0, *openings.tolist(), len(ids)])):
            if number:
                self._hashes += self._hash.digest()[:8]
                self._hash = hashlib.sha256()
                self._starts.append(self.tokens + start)
            self._hash.update(ids[start:end].data)
        self.tokens += len(ids)
        self.sentences += int(np.count_nonzero(flags & SENTENCE_START))

    def _count_documents(self, ids: np.ndarray, openings: np.ndarray) -> None:
        """Update document frequencies, by sorting (document, token) pairs encoded as integers."""
        size, opened = len(self._counts), len(self._starts)
        lengths = np.diff(openings, prepend=0, append=len(ids))
        dtype = np.int32 if len(lengths) * size < 2**31 else np.int64
        pairs = np.sort(np.repeat(np.arange(len(lengths), dtype=dtype) * size, lengths) + ids)
        documents, tokens = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0].astype(np.int64), size)
        is_new = self._last_seen_in[tokens] != opened + documents
        self._frequency += np.bincount(tokens[is_new], minlength=size)
        self._last_seen_in[tokens[documents == len(openings)]] = opened + len(openings)

    def arrays(self, tokens: np.ndarray) -> bytes:
        """Serialise the arrays of a `PartIndex`, given all the part's tokens."""
        starts = np.array(self._starts, np.int64)
        signatures = document_signatures(tokens, np.append(starts, self.tokens))
        hashes = np.frombuffer(self._hashes + self._hash.digest()[:8], "<u8")[1:]
        saved = io.BytesIO()
        for array in (starts, hashes, self._counts, self._frequency, signatures):
            np.save(saved, array)
        return saved.getvalue()


def _batched(paragraphs: Iterable[Paragraph]) -> Iterator[list[Paragraph]]:
    batch, size = [], 0
    for paragraph in paragraphs:
        batch.append(paragraph)
        size += len(paragraph[1]) + 1
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch
