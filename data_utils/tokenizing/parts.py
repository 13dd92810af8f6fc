"""A part: the tokens of some small files, of one file or of a piece of one, as one file that is named by its input.

It lies loose in the cache until a store takes it in. Later stores link to it there, so it is on the disk only once.
"""

import errno
import hashlib
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from data_utils.readers.doubts import Report
from data_utils.readers.pieces import Read
from data_utils.readers.reading import Paragraph
from data_utils.support.files import Damaged
from data_utils.tokenizing.coder import FLAG_BITS, FLAG_MASK, SENTENCE_START
from data_utils.tokenizing.tokenizer import Tokenizer

BATCH_CHARS = 1 << 18
FLAGS_IN_MEMORY = 1 << 22
FOLDER = "parts"  # in the cache, and in a store
# The file's size, the vocabulary's, and its tokens, unknown ones, documents and sentences.
_FOOTER = struct.Struct("<6Q")
_REPORTS = TypeAdapter(list[Report])


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def document_hash(runs: Iterable[np.ndarray]) -> int:
    digest = hashlib.sha256()
    for ids in runs:
        digest.update(ids.data)
    return int.from_bytes(digest.digest()[:8], "little")


@dataclass(frozen=True)
class Index:
    """What a store needs of a part. Tokens before its first document continue the part before, and count as one."""

    size: int
    tokens: int
    unknown_tokens: int
    sentences: int
    starts: np.ndarray  # of the documents that it opens, empty ones too
    hashes: np.ndarray
    token_counts: np.ndarray
    document_frequency: np.ndarray
    reports: list[Report]


def write_part(path: Path, read: Read, tokenizer: Tokenizer, presplit: bool) -> None:
    """The ids, then their flags, then the index, packed, and the footer."""
    reports: list[Report] = []
    tally = _Tally(tokenizer.size)
    with (
        path.open("wb") as file,
        tempfile.SpooledTemporaryFile(FLAGS_IN_MEMORY, dir=str(path.parent)) as flags,
    ):
        for batch in _batched(read(reports)):
            codes, openings = tokenizer.coder.encode(batch, presplit)
            ids, bits = (
                (codes >> FLAG_BITS).astype(token_type(tokenizer.size)),
                (codes & FLAG_MASK).astype(np.uint8),
            )
            file.write(ids.data)
            flags.write(bits.data)
            tally.add(ids, bits, openings)
        flags.seek(0)
        shutil.copyfileobj(flags, file)
        file.write(zlib.compress(tally.packed() + _REPORTS.dump_json(reports), 1))
        unknown = 0 if tokenizer.unk_id is None else int(tally.counts[tokenizer.unk_id])
        counts = tally.tokens, unknown, len(tally.starts), tally.sentences
        file.write(_FOOTER.pack(file.tell() + _FOOTER.size, tokenizer.size, *counts))


def read_index(path: Path) -> Index:
    try:
        with path.open("rb") as file:
            file.seek(-_FOOTER.size, os.SEEK_END)
            size, vocab_size, tokens, unknown, documents, sentences = _FOOTER.unpack(file.read())
            file.seek(tokens * (token_type(vocab_size).itemsize + 1))
            packed = zlib.decompress(file.read()[: -_FOOTER.size])
        count = 2 * (documents + vocab_size)
        numbers = (
            np.frombuffer(packed, np.uint8, 8 * count).reshape(8, -1).T.copy().view("<i8").ravel()
        )
        steps, hashes, counts, frequency = np.split(
            numbers, [documents, 2 * documents, count - vocab_size]
        )
        reports = _REPORTS.validate_json(packed[8 * count :])
    except (zlib.error, ValueError) as error:
        raise Damaged(f"{path} is damaged ({error}). Delete it, and it is made again.") from None
    return Index(
        size,
        tokens,
        unknown,
        sentences,
        np.cumsum(steps),
        hashes.copy().view("<u8"),
        counts,
        frequency,
        reports,
    )


class Shelf:
    """The finished parts of a cache, wherever in it they lie."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._last: list[Path] = []  # the store that had the last part probably has the next

    def loose(self, key: str) -> Path:
        return self._cache / FOLDER / key[:2] / key

    def find(self, key: str) -> Path | None:
        # A part is in its store before it is gone from among the loose ones, so in this order none is missed.
        for folder in self._folders(key):
            with suppress(OSError, struct.error), (folder / key).open("rb") as file:
                size = file.seek(-_FOOTER.size, os.SEEK_END) + _FOOTER.size
                if _FOOTER.unpack(file.read())[0] == size:
                    self._last = [folder]
                    return folder / key
        return None

    def link(self, key: str, target: Path) -> None:
        """Copies it where the file system has no hard links."""
        while source := self.find(key):
            try:
                try:
                    os.link(source, target)
                except OSError:
                    shutil.copyfile(source, target)
            except FileNotFoundError:
                if source.exists():  # else another store has just taken it in
                    raise
            else:
                return
        raise FileNotFoundError(
            errno.ENOENT, "A part was deleted from the cache just now; run again", key
        )

    def drop_loose(self, keys: Iterable[str]) -> None:
        for path in map(self.loose, keys):
            for file in (path, path.with_name(f".{path.name}.lock")):
                with suppress(OSError):
                    file.unlink()

    def _folders(self, key: str) -> Iterator[Path]:
        yield from [*self._last, self.loose(key).parent]
        yield from (store / FOLDER for store in (self._cache / "stores").glob("[!.]*"))


class _Tally:
    """Counts the batches of one part, in which a document may run on from one to the next."""

    def __init__(self, vocab_size: int) -> None:
        self.tokens = self.sentences = 0
        self.starts: list[int] = []
        self._hashes, self._hash = bytearray(), hashlib.sha256()
        self.counts, self._frequency = np.zeros((2, vocab_size), np.int64)
        self._last_seen_in = np.full(vocab_size, -1)

    def add(self, ids: np.ndarray, flags: np.ndarray, openings: np.ndarray) -> None:
        size, opened = len(self.counts), len(self.starts)
        self.counts += np.bincount(ids, minlength=size)
        lengths = np.diff(openings, prepend=0, append=len(ids))
        firsts = (
            np.arange(len(lengths), dtype=np.int32 if len(lengths) * size < 2**31 else np.int64)
            * size
        )
        pairs = np.sort(np.repeat(firsts, lengths) + ids)
        documents, tokens = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0].astype(np.int64), size)
        documents += opened
        self._frequency += np.bincount(
            tokens[self._last_seen_in[tokens] != documents], minlength=size
        )
        self._last_seen_in[tokens[documents == opened + len(openings)]] = opened + len(openings)

        for number, (start, end) in enumerate(pairwise([0, *openings.tolist(), len(ids)])):
            if number:
                self._hashes += self._hash.digest()[:8]
                self._hash = hashlib.sha256()
                self.starts.append(self.tokens + start)
            self._hash.update(ids[start:end].data)
        self.tokens += len(ids)
        self.sentences += int(np.count_nonzero(flags & SENTENCE_START))

    def packed(self) -> bytes:
        """All first bytes, then all second bytes and so on, which leaves long runs of zeros."""
        hashes = np.frombuffer(self._hashes + self._hash.digest()[:8], "<i8")[1:]
        steps = np.diff(np.array(self.starts, np.int64), prepend=0)
        numbers = np.concatenate([steps, hashes, self.counts, self._frequency]).astype("<i8")
        return numbers.view(np.uint8).reshape(-1, 8).T.tobytes()


def _batched(paragraphs: Iterable[Paragraph]) -> Iterator[list[Paragraph]]:
    batch, size = [], 0
    for paragraph in paragraphs:
        batch.append(paragraph)
        size += len(paragraph[1]) + 1
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch
