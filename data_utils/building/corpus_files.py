"""The files of one corpus: their key in the cache, and the groups in which they are read."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from data_utils.building import pieces
from data_utils.building.extracting import extract_all
from data_utils.building.hashing import Stamp, digest, hash_files, remembered
from data_utils.building.progress import progress
from data_utils.readers.builtin import PYTHON_DOCS, python_docs
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.extraction import document_format
from data_utils.readers.paths import find_files
from data_utils.readers.reading import InputFile, Paragraph, ReadSettings, suffix_of
from data_utils.readers.reports import Report, read_reported
from data_utils.support.files import cache_root
from data_utils.support.pool import usable_cores

# Raise it when the same files and settings would give other tokens, so that caches are rebuilt.
READERS_VERSION = 5
GROUP_BYTES = 1 << 18  # Smaller files are read in groups of about this size.


@dataclass(frozen=True)
class FileGroup:
    """Neighbouring small files, or one file. With no files, it is the built-in corpus."""

    files: list[Stamp]
    content: str  # A hash.
    extracted: dict[Stamp, Path] = field(default_factory=dict)  # As in `CorpusFiles`.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_large(self) -> bool:
        """Whether it is one file that is cut into pieces."""
        return len(self.files) == 1 and not self.extracted and self.size > pieces.PIECE_BYTES // 2

    def read(self, reading: ReadSettings, reports: list[Report]) -> Iterator[Paragraph]:
        if not self.files:
            yield from python_docs()
            reports.append(Report(read_as="Python's language reference and library docstrings"))
        for file in self.files:
            yield from read_reported(_opened(file, reading, self.extracted), reports)


class CorpusFiles:
    def __init__(
        self, paths: Sequence[str], reading: ReadSettings, cache_dir: str | Path | None = None
    ) -> None:
        # A worker need not know the rest of a run's settings.
        self.reading = ReadSettings(**reading.model_dump(include=set(ReadSettings.model_fields)))
        self.files = list(map(Stamp.of, find_files(paths)))
        self.builtin = PYTHON_DOCS in paths
        self.cache = cache_root(cache_dir)

    def key(self, *also: object) -> str:
        """A hash of the content, the settings and `also`, and not of where the files lie."""
        content = remembered(self.cache, self.files, lambda: digest(self._contents), "corpus")
        suffixes = [suffix_of(file.path) for file in self.files]
        builtin = self.builtin and sys.version
        settings = self.reading.model_dump()
        return digest([READERS_VERSION, content, suffixes, builtin, settings, *also])

    def groups(self) -> list[FileGroup]:
        """A small file's own hash says if it ends a group, so a new file changes only its own."""
        runs: list[dict[Stamp, tuple[str, str]]] = [{}]
        for file, content in zip(self.files, self._contents, strict=True):
            if file.size >= GROUP_BYTES:
                runs.append({})
            runs[-1][file] = (content, suffix_of(file.path))  # A name can decide the format.
            if int(content[:8], 16) % GROUP_BYTES < max(file.size, GROUP_BYTES // 1000):
                runs.append({})
        groups = []
        for run in filter(None, runs):
            extracted = {file: self._extracted[file] for file in run if file in self._extracted}
            groups.append(FileGroup(list(run), digest(list(run.values())), extracted))
        return [FileGroup([], sys.version), *groups] if self.builtin else groups

    def paragraphs(self, activity: str, max_chars: int) -> Iterator[Paragraph]:
        """The beginning of each file, up to its share of so many characters."""
        if self.builtin:
            yield from python_docs()
        extract_all(self._extracted, self.reading, usable_cores())
        # What is extracted is much smaller than its file.
        sizes = {file: file.size for file in self.files}
        sizes |= {
            file: path.stat().st_size for file, path in self._extracted.items() if path.exists()
        }
        total = sum(sizes.values())
        with progress(activity, min(total, max_chars)) as bar:
            for file in self.files:
                chars = 0
                for opens, text in read_paragraphs(_opened(file, self.reading, self._extracted)):
                    yield opens, text
                    bar.update(len(text))
                    chars += len(text)
                    if chars * total > max_chars * sizes[file]:
                        break

    @cached_property
    def _contents(self) -> list[str]:
        return hash_files(self.files, self.cache)

    @cached_property
    def _extracted(self) -> dict[Stamp, Path]:
        """For each PDF or the like, where the cache keeps its paragraphs."""
        places = {}
        for file, content in zip(self.files, self._contents, strict=True):
            kind, suffix = document_format(file.path, self.reading), suffix_of(file.path)
            if kind:
                key = digest([READERS_VERSION, content, kind, suffix, self.reading.encoding])
                places[file] = self.cache / "extracted" / key[:2] / f"{key}.jsonl"
        return places


def _opened(file: Stamp, reading: ReadSettings, extracted: dict[Stamp, Path]) -> InputFile:
    opened = InputFile(file.path, reading)
    opened.extracted = extracted.get(file)
    return opened
