"""Tokenise a corpus's missing parts, sharing the work with any other process that needs them.

A worker reads its own files, and holds a part's lock while building it. A worker that finds a part
locked skips it and checks again at the end: by then the part exists, or its builder has died and
released the lock. Pool workers, ranks and unrelated jobs all coordinate through these locks alone.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from data_utils.building import pieces
from data_utils.building.corpus_files import READERS_VERSION, CorpusFiles, FileGroup
from data_utils.building.extracting import extract_all
from data_utils.building.hashing import check_unchanged
from data_utils.building.parts import PartCache, write_part
from data_utils.building.progress import progress
from data_utils.readers.reading import InputFile, Paragraph, ReadSettings
from data_utils.readers.reports import Report
from data_utils.support import files
from data_utils.support.pool import WorkerDied, ordered_map, usable_cores
from data_utils.support.ranks import rotate_by_rank
from data_utils.tokenizing.tokenizer import Tokenizer

BYTES_WORTH_A_WORKER = 1 << 19  # Less text than this is tokenised before a worker has started.

# (group, shard, shard count): the job builds the pieces whose number % shard count == shard.
Job = tuple[FileGroup, int, int]


@dataclass(frozen=True)
class PartBuilder:
    """Build the parts of a job. Each worker gets a copy."""

    tokenizer: Tokenizer
    reading: ReadSettings
    cache: PartCache
    salt: str  # A hash of everything but the text that a part depends on.

    def keys(self, group: FileGroup) -> list[str]:
        """Return the keys of a group's parts. A large file has none until it has been split."""
        if not group.is_large:
            return [self._key(group.content)]
        with suppress(OSError, ValueError):
            return list(json.loads(self._list_of(group).read_bytes()))
        return []

    def is_done(self, group: FileGroup) -> bool:
        keys = self.keys(group)
        return bool(keys) and all(map(self.cache.find, keys))

    def __call__(self, job: Job, advance: Callable[[float], None]) -> None:
        group, shard, shards = job
        reached = 0
        if not group.is_large:
            self._make(self._key(group.content), partial(group.read, self.reading), group)
        elif not self.is_done(group):
            file = InputFile(group.files[0].path, self.reading)
            keys = []
            for number, (content, read) in enumerate(pieces.pieces_of(file, group.content)):
                keys.append(self._key(content))
                if number % shards == shard:
                    self._make(keys[-1], read, group)
                    advance((file.position - reached) / shards)
                    reached = file.position
            check_unchanged(group.files)
            files.write_json(self._list_of(group), keys)
        advance((group.size - reached) / shards)

    def _make(self, key: str, read: pieces.Read, group: FileGroup) -> None:
        """Build a part, unless it exists or another process is building it."""

        def checked(reports: list[Report]) -> Iterator[Paragraph]:
            yield from read(reports)
            check_unchanged(group.files)

        if self.cache.find(key):
            return
        path = self.cache.loose(key)
        with ExitStack() as stack:
            lock = FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                return
            except OSError:
                pass  # Where locks do not work, a part may be made twice.
            if not self.cache.find(key):
                with files.atomic_write(path) as draft:
                    write_part(draft, checked, self.tokenizer, self.reading.presplit_sentences)

    def _key(self, content: str) -> str:
        return files.digest([self.salt, content])

    def _list_of(self, group: FileGroup) -> Path:
        return self.cache.loose(self._key(group.content)).with_suffix(".json")


def make_parts(
    corpus: CorpusFiles, tokenizer: Tokenizer, workers: int | None
) -> list[tuple[FileGroup, list[str]]]:
    """Build all missing parts. Return the groups in order, each with the keys of its parts."""
    if workers is None:
        workers = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    salt = files.digest([READERS_VERSION, corpus.reading.model_dump(), tokenizer.key])
    builder = PartBuilder(tokenizer, corpus.reading, PartCache(corpus.cache), salt)
    groups = corpus.groups()
    missing = {group.content: group for group in groups if not builder.is_done(group)}
    extracted = {file: path for group in missing.values() for file, path in group.extracted.items()}
    extract_all(extracted, corpus.reading, workers)
    while missing:
        _run(builder, list(missing.values()), workers)
        for key in (key for group in missing.values() for key in builder.keys(group)):
            if not builder.cache.find(key):
                with files.locked(builder.cache.loose(key)):
                    pass  # Wait until its builder has finished or died.
        missing = {key: group for key, group in missing.items() if not builder.is_done(group)}
    return [(group, builder.keys(group)) for group in groups]


def _run(builder: PartBuilder, groups: list[FileGroup], cores: int) -> None:
    total = sum(group.size for group in groups)
    cores = max(cores, 1)
    jobs = []
    for group in rotate_by_rank(groups):
        # Shard a file that exceeds half of a worker's load, so no worker finishes long after the
        # rest.
        shards = min(math.ceil(2 * cores * group.size / total), cores) if group.is_large else 1
        jobs += [(group, shard, shards) for shard in range(shards)]
    workers = min(cores, len(jobs), total // BYTES_WORTH_A_WORKER)
    if workers > 1:
        jobs.sort(key=lambda job: -(job[0].size // job[2]).bit_length())
    with progress("Tokenising", total) as bar:
        results = ordered_map(builder, jobs, workers if workers > 1 else 0, len(jobs), bar.update)
        try:
            with closing(results):
                list(results)
        except WorkerDied as death:
            raise WorkerDied(
                f"{death}. If memory ran out, use fewer cores (taskset). Finished parts are kept."
            ) from None
