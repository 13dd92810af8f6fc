"""The files of one corpus: their identity for the cache, and their text as one stream with a progress report."""

import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from data_utils.readers.builtin import PYTHON_DOCS, python_docs
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.layout import guess_layout
from data_utils.readers.reading import InputFile, Paragraph, ReadSettings, find_files
from data_utils.support.errors import UserError
from data_utils.support.files import write_text

log = logging.getLogger(__name__)

READER_VERSION = 2  # raise it when the same files and settings would give other tokens, so that caches are rebuilt
REPORT_EVERY_CHARS = 1 << 18
LOG_EVERY_S = 30


class ReadAs(BaseModel):
    """What some files were taken to be."""

    first_file: str
    files: int
    read_as: str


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
        self.sources: dict[str, ReadAs] = {}  # of the files that have been read, with like files together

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
        with _progress(activity, total) as reach:
            for path, size in zip(self.files, sizes, strict=True):
                file = InputFile(path, self.reading)
                layout = guess_layout(file)
                chars = reported = 0
                for paragraph in read_paragraphs(file, layout):
                    yield paragraph
                    chars += len(paragraph[1])
                    if max_chars and chars * total > max_chars * size:
                        break
                    if chars - reported > REPORT_EVERY_CHARS:
                        reach(done + file.position)
                        reported = chars
                reach(done := done + size)
                file.warn_of_skipped()
                self.skipped_records += file.skipped
                self._note(os.fsencode(path).decode(errors="replace"), layout.read_as)

    def _note(self, name: str, read_as: str) -> None:
        self.sources.setdefault(read_as, ReadAs(first_file=name, files=0, read_as=read_as)).files += 1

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
        with _progress("Hashing", sum(size for _, size, _ in self._stamps)) as reach:
            for file, (_, size, _) in zip(self.files, self._stamps, strict=True):
                with file.open("rb") as stream:
                    digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
                reach(done := done + size)
        self.check_unchanged()
        with suppress(OSError):  # a read-only cache may hold the store all the same
            write_text(memo, _digest(digests))
        return _digest(digests)


@contextmanager
def _progress(activity: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a log line now and then elsewhere. Quick work shows neither."""
    from tqdm import tqdm

    began = logged = time.monotonic()

    def reach(done: int) -> None:
        nonlocal logged
        bar.update(done - bar.n)
        if hidden and done and (now := time.monotonic()) - logged > LOG_EVERY_S:
            logged, left = now, bar.format_interval((now - began) * (total_bytes - done) / done)
            log.info("%s: %.0f%% of %.0f MB, %s left", activity, 100 * done / total_bytes, total_bytes / 1e6, left)

    hidden = not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO))
    with tqdm(desc=activity, total=total_bytes, unit="B", unit_scale=True, delay=1, leave=False, disable=hidden) as bar:
        yield reach


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
