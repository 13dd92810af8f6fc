"""A corpus's files: their cache key, and the groups in which they are tokenised."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from data_utils.building import pieces
from data_utils.building.extracting import extract_all
from data_utils.building.hashing import Stamp, cached_hash, hash_files
from data_utils.building.progress import progress
from data_utils.readers.builtin import PYTHON_DOCS, python_docs
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.extraction import document_format
from data_utils.readers.paths import find_files
from data_utils.readers.reading import InputFile, Paragraph, ReadSettings, suffix_of
from data_utils.readers.reports import Report, read_reported
from data_utils.support.files import cache_root, digest
from data_utils.support.pool import usable_cores

# Increase this when the same files and settings would give different tokens, to invalidate caches.
READERS_VERSION = 5
GROUP_BYTES = 1 << 18  # Smaller files are read in groups of about this size.


@dataclass(frozen=True)
class FileGroup:
    """Consecutive small files, or one large file. An empty group is the built-in corpus."""

    files: list[Stamp]
    content: str  # A hash of the files' contents.
    extracted: dict[Stamp, Path] = field(default_factory=dict)  # As in `CorpusFiles`.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_large(self) -> bool:
        """Whether this is a single file that is large enough to split into pieces."""
        return len(self.files) == 1 and not self.extracted and self.size > pieces.PIECE_BYTES // 2

    def read(self, reading: ReadSettings, reports: list[Report]) -> Iterator[Paragraph]:
        if not self.files:
            yield from python_docs()
            reports.append(Report(read_as="Python's language reference and library docstrings"))
        for file in self.files:
            opened = InputFile(file.path, reading, extracted=self.extracted.get(file))
            yield from read_reported(opened, reports)


class CorpusFiles:
    def __init__(
        self, paths: Sequence[str], reading: ReadSettings, cache_dir: str | Path | None = None
    ) -> None:
        # Drop the run's other settings, which would be sent to workers and enter the cache key.
        self.reading = ReadSettings(**reading.model_dump(include=set(ReadSettings.model_fields)))
        self.files = list(map(Stamp.of, find_files(paths)))
        self.builtin = PYTHON_DOCS in paths
        self.cache = cache_root(cache_dir)

    def key(self, *also: object) -> str:
        """Return a hash of the contents, the read settings and `also`. Paths do not affect it."""
        content = cached_hash(self.cache, self.files, lambda: digest(self._contents), "corpus")
        suffixes = [suffix_of(file.path) for file in self.files]
        builtin = self.builtin and sys.version
        settings = self.reading.model_dump()
        return digest([READERS_VERSION, content, suffixes, builtin, settings, *also])

    def groups(self) -> list[FileGroup]:
        """Group files at content-defined boundaries, so that a new file changes only one group."""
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
        """Yield about `max_chars` of text from the files' beginnings, in proportion to size."""
        if self.builtin:
            yield from python_docs()
        extract_all(self._extracted, self.reading, usable_cores())
        # Extracted text is much smaller than the file that it comes from.
        sizes = {file: file.size for file in self.files} | {
            file: path.stat().st_size for file, path in self._extracted.items()
        }
        total = sum(sizes.values())
        with progress(activity, min(total, max_chars)) as bar:
            for file in self.files:
                chars = 0
                opened = InputFile(file.path, self.reading, extracted=self._extracted.get(file))
                for starts_document, text in read_paragraphs(opened):
                    yield starts_document, text
                    bar.update(len(text))
                    chars += len(text)
                    if chars * total > max_chars * sizes[file]:
                        break

    @cached_property
    def _contents(self) -> list[str]:
        return hash_files(self.files, self.cache)

    @cached_property
    def _extracted(self) -> dict[Stamp, Path]:
        """The cache path of the extracted text of each PDF, Word, markup or e-mail file."""
        paths_by_file = {}
        for file, content in zip(self.files, self._contents, strict=True):
            kind, suffix = document_format(file.path, self.reading), suffix_of(file.path)
            if kind:
                key = digest([READERS_VERSION, content, kind, suffix, self.reading.encoding])
                paths_by_file[file] = self.cache / "extracted" / key[:2] / f"{key}.jsonl"
        return paths_by_file
