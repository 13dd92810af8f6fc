"""The files of one corpus: their identity for the cache, and the bundles in which they are read."""

import hashlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from data_utils.readers import pieces
from data_utils.readers.builtin import PYTHON_DOCS, python_docs
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.doubts import Report
from data_utils.readers.reading import InputFile, Paragraph, ReadSettings, find_files
from data_utils.support.errors import UserError
from data_utils.support.files import write_text
from data_utils.support.pool import usable_cores
from data_utils.support.ranks import rank, world_size

log = logging.getLogger(__name__)

READER_VERSION = 2  # raise it when the same files and settings would give other tokens, so that caches are rebuilt
BUILTIN_READ_AS = "Python's language reference and library docstrings"
BUNDLE_BYTES = 1 << 18  # smaller files are bundled, to about this much
REMEMBERED_BYTES = (
    1 << 24
)  # a file this large has its hash remembered by itself, and not only the corpus's
REPORT_EVERY_CHARS = 1 << 18
LOG_EVERY_S = 30


class Stamp(NamedTuple):
    """A file as it was found. An edit can restore the time of modification, but not of change."""

    path: Path
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        stat = path.stat()
        return cls(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def name(self) -> str:
        return os.fsencode(self.path).decode(errors="replace")

    @property
    def absolute(self) -> tuple[str, int, int, int]:
        return str(self.path.resolve()), self.size, self.modified_ns, self.changed_ns

    def check_unchanged(self) -> None:
        """What was read is about to be cached under a hash that was taken before."""
        if self != Stamp.of(self.path):
            raise UserError(
                f"{self.path} changed while it was read. Run again when it is complete."
            )


@dataclass(frozen=True)
class Bundle:
    """Neighbouring small files, or one file; with none, the built-in corpus."""

    files: list[Stamp]
    content: str

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_large(self) -> bool:
        """Whether it is one file that is cut into pieces."""
        return len(self.files) == 1 and self.size > pieces.PIECE_BYTES // 2

    def read(self, reading: ReadSettings, reports: list[Report]) -> Iterator[Paragraph]:
        if not self.files:
            yield from python_docs()
            reports.append(Report(read_as=BUILTIN_READ_AS))
        for file in self.files:
            yield from pieces.read_whole(InputFile(file.path, reading), reports)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()


class CorpusFiles:
    def __init__(self, paths: Sequence[str], reading: ReadSettings) -> None:
        if not paths:
            raise UserError(
                f"no corpus is given. Set train_data to files, folders, globs or {PYTHON_DOCS}."
            )
        names = list(map(str, paths))
        if unknown := [
            name for name in names if name.startswith("builtin:") and name != PYTHON_DOCS
        ]:
            raise UserError(
                f"there is no '{unknown[0]}'. The one built-in corpus is {PYTHON_DOCS}."
            )
        # These alone, since a worker need not know the rest of a run's settings.
        self.reading = ReadSettings.model_validate(
            reading.model_dump(include=set(ReadSettings.model_fields))
        )
        self.recipe = [READER_VERSION, self.reading.model_dump()]
        self.builtin = PYTHON_DOCS in names
        found = (file for name in names if name != PYTHON_DOCS for file in find_files(name))
        self.files = list(
            map(Stamp.of, {file.resolve(): file for file in found}.values())
        )  # each once
        self._content = ""
        self._hashes: list[str] = []

    def key(self, cache: Path, *also: object, reader_version: int = READER_VERSION) -> str:
        """A hash of the content, the reader settings and `also`, and not of where the files lie."""
        if (
            self.files and not self._content
        ):  # remembered by sizes and times, so that a warm start reads no text
            stamps = [file.absolute for file in self.files]
            self._content = _remembered(cache, stamps, lambda: digest(self._hash_all(cache)))
        builtin = self.builtin and sys.version
        return digest(
            [
                reader_version,
                self._content,
                self._suffixes,
                builtin,
                self.reading.model_dump(),
                *also,
            ]
        )

    def bundles(self, cache: Path) -> list[Bundle]:
        """A small file's own hash says whether it ends a bundle, so a new file changes only the one that it joins."""
        bundles = [Bundle([], sys.version)] if self.builtin else []
        runs: list[list[int]] = [[]]
        hashes, suffixes = self._hash_all(cache), self._suffixes
        for at, file in enumerate(self.files):
            if file.size >= BUNDLE_BYTES:
                runs.append([])
            runs[-1].append(at)
            if int(hashes[at][:8], 16) % BUNDLE_BYTES < max(file.size, BUNDLE_BYTES // 1000):
                runs.append([])
        for run in filter(None, runs):
            bundles.append(
                Bundle(
                    [self.files[at] for at in run],
                    digest([(hashes[at], suffixes[at]) for at in run]),
                )
            )
        return bundles

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def paragraphs(self, activity: str, max_chars: int | None = None) -> Iterator[Paragraph]:
        """All of the text or, with `max_chars`, the beginning of each file: its share of that many characters."""
        if self.builtin:
            yield from python_docs()
        total = sum(file.size for file in self.files)
        with progress(activity, total) as advance:
            for path, size, *_ in self.files:
                file = InputFile(path, self.reading)
                chars = reported = reached = 0
                for paragraph in read_paragraphs(file):
                    yield paragraph
                    chars += len(paragraph[1])
                    if max_chars and chars * total > max_chars * size:
                        break
                    if chars - reported > REPORT_EVERY_CHARS:
                        advance(file.position - reached)
                        reported, reached = chars, file.position
                advance(size - reached)

    @cached_property
    def _suffixes(self) -> list[str]:
        """A name can decide the format."""
        return [InputFile(file.path, self.reading).suffix for file in self.files]

    def _hash_all(self, cache: Path) -> list[str]:
        def hash_one(file: Stamp) -> str:
            def compute() -> str:
                with InputFile(file.path, self.reading).open_raw() as stream:
                    content = hashlib.file_digest(stream, "sha256").hexdigest()
                file.check_unchanged()
                return content

            content = (
                _remembered(cache, file.absolute, compute)
                if file.size > REMEMBERED_BYTES
                else compute()
            )
            advance(file.size)
            return content

        if not self._hashes:
            turn = (
                rank() * len(self.files) // world_size()
            )  # so that each rank finds most hashes remembered
            total = sum(file.size for file in self.files)
            with (
                progress("Hashing", total) as advance,
                ThreadPoolExecutor(min(usable_cores(), 8)) as threads,
            ):
                hashes = list(threads.map(hash_one, self.files[turn:] + self.files[:turn]))
            self._hashes = hashes[len(hashes) - turn :] + hashes[: len(hashes) - turn]
        return self._hashes


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _remembered(cache: Path, stamps: object, compute: Callable[[], str]) -> str:
    if sys.platform == "win32":
        return compute()  # Its ctime is the time of creation, so no stamp shows every edit.
    memo = cache / "hashes" / digest(stamps)
    with suppress(OSError, ValueError):
        if len(known := memo.read_text(encoding="ascii")) in (32, 64):
            return known
    content = compute()
    with suppress(OSError):  # a read-only cache may hold the store all the same
        write_text(memo, content)
    return content


@contextmanager
def progress(activity: str, total_bytes: int) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, and a log line now and then elsewhere. Quick work shows neither."""
    began = logged = time.monotonic()
    done, lock, bar = 0.0, threading.Lock(), None

    def advance(more_bytes: float) -> None:
        nonlocal done, logged
        with lock:
            done = min(done + more_bytes, total_bytes)
            if bar is not None:
                bar.update(int(done) - bar.n)
            elif done and (now := time.monotonic()) - logged > LOG_EVERY_S:
                logged, left = (
                    now,
                    timedelta(seconds=round((now - began) * (total_bytes - done) / done)),
                )
                log.info(
                    "%s: %.0f%% of %.0f MB, %s left",
                    activity,
                    100 * done / total_bytes,
                    total_bytes / 1e6,
                    left,
                )

    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from tqdm import tqdm

        bar = tqdm(
            desc=activity, total=total_bytes, unit="B", unit_scale=True, delay=1, leave=False
        )
    with nullcontext() if bar is None else bar:
        yield advance
