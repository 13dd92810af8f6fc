"""The files of one corpus: their identity for the cache, and their text as one stream with a progress report."""

import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_utils.readers.builtin import PYTHON_DOCS, python_docs
from data_utils.readers.documents import Paragraph, read_paragraphs
from data_utils.readers.reading import InputFile, ReadSettings, find_files
from data_utils.support.errors import UserError
from data_utils.support.files import write_text

log = logging.getLogger(__name__)

READER_VERSION = 1  # raise it when the same files and settings would give other tokens, so that caches are rebuilt
REPORT_EVERY_CHARS = 1 << 18
LOG_EVERY_S = 30


class CorpusFiles:
    def __init__(self, paths: Sequence[str], reading: ReadSettings) -> None:
        if not paths:
            raise UserError(f"no corpus is given. Set train_data to files, folders, globs or {PYTHON_DOCS}.")
        names = list(map(str, paths))
        if unknown := [name for name in names if name.startswith("builtin:") and name != PYTHON_DOCS]:
            raise UserError(f"there is no '{unknown[0]}'. The one built-in corpus is {PYTHON_DOCS}.")
        self.reading = reading
        self.builtin = PYTHON_DOCS in names
        found = (file for name in names if name != PYTHON_DOCS for file in find_files(name))
        self.files = list({file.resolve(): file for file in found}.values())  # a file named twice is read once
        self.skipped_records = 0
        self._stamps = self._stamp()
        self._sources: dict[str, dict[str, Any]] = {}

    @property
    def sources(self) -> list[dict[str, Any]]:
        """What the files that have been read were taken to be, with like files together."""
        return list(self._sources.values())

    def key(self, cache: Path, *also: object) -> str:
        """A hash of the content, the reader settings and `also`, and not of where the files lie."""
        settings = self.reading.model_dump(include=set(ReadSettings.model_fields))
        suffixes = [InputFile(file, self.reading).suffix for file in self.files]  # a name can decide the format
        builtin = self.builtin and sys.version
        return _digest([READER_VERSION, self._content_hash(cache), suffixes, builtin, settings, *also])

    def check_unchanged(self) -> None:
        """What was read is about to be cached under a hash that was taken before."""
        for file, before, now in zip(self.files, self._stamps, self._stamp(), strict=True):
            if before != now:
                raise UserError(f"{file} changed while it was read. Run again when it is complete.")

    def paragraphs(self, activity: str, max_chars: int | None = None) -> Iterator[Paragraph]:
        """All of the text or, with `max_chars`, the beginning of each file: its share of that many characters."""
        if self.builtin:
            yield from python_docs()
            self._note(PYTHON_DOCS, "Python's language reference and library docstrings")
        sizes = [size for _, size, _ in self._stamps]
        total, done = sum(sizes), 0
        with _Progress(activity, total) as progress:
            for path, size in zip(self.files, sizes, strict=True):
                file = InputFile(path, self.reading)
                chars = reported = 0
                for paragraph in read_paragraphs(file):
                    yield paragraph
                    chars += len(paragraph[1])
                    if max_chars and chars * total > max_chars * size:
                        break
                    if chars - reported > REPORT_EVERY_CHARS:
                        progress.reach(done + file.position)
                        reported = chars
                progress.reach(done := done + size)
                file.warn_of_skipped()
                self.skipped_records += file.skipped
                self._note(os.fsencode(path).decode(errors="replace"), ", ".join(file.notes))

    def _note(self, name: str, read_as: str) -> None:
        self._sources.setdefault(read_as, {"first_file": name, "files": 0, "read_as": read_as})["files"] += 1

    def _stamp(self) -> list[tuple[str, int, int]]:
        return [(str(file.resolve()), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in self.files]

    def _content_hash(self, cache: Path) -> str:
        """Remembered by the files' sizes and times, so that a warm start reads no text."""
        if not self.files:
            return ""
        memo = cache / "hashes" / _digest(self._stamps)
        with suppress(OSError, ValueError):
            if len(known := memo.read_text(encoding="ascii")) == len(memo.name):
                return known
        digests, done = [], 0
        with _Progress("Hashing", sum(size for _, size, _ in self._stamps)) as progress:
            for file in self.files:
                digest = hashlib.sha256()
                with file.open("rb") as stream:
                    while chunk := stream.read(1 << 20):
                        digest.update(chunk)
                        progress.reach(done := done + len(chunk))
                digests.append(digest.hexdigest())
        self.check_unchanged()
        with suppress(OSError):  # a read-only cache may hold the store all the same
            write_text(memo, _digest(digests))
        return _digest(digests)


class _Progress:
    """A bar on a terminal, and a log line now and then elsewhere. Quick work shows neither."""

    def __init__(self, activity: str, total_bytes: int) -> None:
        from tqdm import tqdm

        self._activity, self._total = activity, total_bytes
        self._began = self._logged = time.monotonic()
        hidden = not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO))
        self._bar = tqdm(
            desc=activity, total=total_bytes, unit="B", unit_scale=True, delay=1, leave=False, disable=hidden
        )

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def reach(self, done: int) -> None:
        self._bar.update(done - self._bar.n)
        if self._bar.disable and done and (now := time.monotonic()) - self._logged > LOG_EVERY_S:
            self._logged = now
            left = self._bar.format_interval((now - self._began) * (self._total - done) / done)
            log.info(
                "%s: %.0f%% of %.0f MB, %s left", self._activity, 100 * done / self._total, self._total / 1e6, left
            )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
