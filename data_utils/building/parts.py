"""A part: the tokens of some small files, of one file or of a piece of one, named by its input.

It lies loose in the cache until a store takes it in. Later stores link to it there, so it is on the
disk only once.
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
# The file's size, where its index begins, and its numbers of tokens and of sentences.
FOOTER = struct.Struct("<4Q")
REPORTS = TypeAdapter(list[Report])

# Token ids, their flags, and where among them documents open.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


class Index(NamedTuple):
    """What a store needs of a part. Tokens before its first document continue the part before."""

    size: int
    tokens: int
    sentences: int
    starts: np.ndarray  # Of the documents that it opens, the empty ones too.
    hashes: np.ndarray
    token_counts: np.ndarray
    document_frequency: np.ndarray
    signatures: np.ndarray
    reports: list[Report]


def write_part(path: Path, read: Read, tokenizer: Tokenizer, presplit: bool) -> None:
    """Tokenise what `read` gives, and write it as a part."""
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
    tally = _Tally(vocab_size)
    with (
        path.open("wb") as file,
        tempfile.SpooledTemporaryFile(FLAGS_IN_MEMORY, dir=str(path.parent)) as all_flags,
    ):
        for ids, flags, openings in batches:
            file.write(ids.data)
            all_flags.write(flags.data)
            tally.add(ids, flags, openings)
        all_flags.seek(0)
        shutil.copyfileobj(all_flags, file)
        file.flush()
        index_start = file.tell()
        arrays = tally.arrays(_mapped_ids(path, token_type(vocab_size), tally.tokens))
        file.write(zlib.compress(arrays + REPORTS.dump_json(reports), 1))
        size = file.tell() + FOOTER.size
        file.write(FOOTER.pack(size, index_start, tally.tokens, tally.sentences))


def _mapped_ids(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    return np.memmap(path, dtype, "r", shape=count) if count else np.empty(0, dtype)


def read_index(path: Path) -> Index:
    try:
        with path.open("rb") as file:
            file.seek(-FOOTER.size, os.SEEK_END)
            size, index_start, tokens, sentences = FOOTER.unpack(file.read())
            file.seek(index_start)
            packed = io.BytesIO(zlib.decompress(file.read()[: -FOOTER.size]))
        starts, hashes, counts, frequency, signatures = (np.load(packed) for _ in range(5))
        reports = REPORTS.validate_json(packed.read())
    except (zlib.error, ValueError) as error:
        raise Damaged(f"{path} is damaged ({error}). Delete it, and it is made again.") from None
    return Index(size, tokens, sentences, starts, hashes, counts, frequency, signatures, reports)


class PartCache:
    """The finished parts of a cache, wherever in it they lie."""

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
        """Where the file system has no hard links, the part is copied."""
        try:
            os.link(self.find(key) or self.loose(key), target)
        except OSError:
            # It is looked for again, since another store may have just taken it in.
            shutil.copyfile(self.find(key) or self.loose(key), target)

    def drop_loose(self, keys: Iterable[str]) -> None:
        for path in map(self.loose, keys):
            with suppress(OSError):
                path.unlink(missing_ok=True)
                path.with_name(f".{path.name}.lock").unlink()

    def _folders(self, key: str) -> Iterator[Path]:
        """A part is in a store before it is gone from the loose ones, so this order misses none."""
        yield from [*self._last, self.loose(key).parent]
        yield from (store / PARTS for store in (self._cache / "stores").glob("[!.]*"))


class _Tally:
    """Counts the batches of one part, in which a document may run on from one to the next."""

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
        """Each pair of a document and a token becomes one number, so that a sort finds repeats."""
        size, opened = len(self._counts), len(self._starts)
        lengths = np.diff(openings, prepend=0, append=len(ids))
        dtype = np.int32 if len(lengths) * size < 2**31 else np.int64
        pairs = np.sort(np.repeat(np.arange(len(lengths), dtype=dtype) * size, lengths) + ids)
        documents, tokens = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0].astype(np.int64), size)
        is_new = self._last_seen_in[tokens] != opened + documents
        self._frequency += np.bincount(tokens[is_new], minlength=size)
        self._last_seen_in[tokens[documents == len(openings)]] = opened + len(openings)

    def arrays(self, tokens: np.ndarray) -> bytes:
        """Those of an `Index`, in NumPy's format, given all the part's tokens."""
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
