"""Making a corpus's missing parts, with all the processes that want them.

A worker reads its own files, and takes a part's lock while it makes it. Whoever finds a lock taken goes on to the next
part, and comes back at the end: by then the part is there, or its maker has died and the lock is free. So the workers
of one process, the ranks of a job and unrelated jobs all share work in one way, and need no word with each other.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_utils.readers import pieces
from data_utils.readers.corpus_files import Bundle, CorpusFiles, digest, progress
from data_utils.readers.doubts import Report
from data_utils.readers.pieces import Read
from data_utils.readers.reading import InputFile, Paragraph, ReadSettings
from data_utils.support import files
from data_utils.support.errors import UserError
from data_utils.support.pool import WorkerDied, ordered_map, usable_cores
from data_utils.support.ranks import rank, world_size
from data_utils.tokenizing.parts import Shelf, write_part
from data_utils.tokenizing.tokenizer import Tokenizer

BYTES_WORTH_A_WORKER = 1 << 19  # less is done before one has started


@dataclass(frozen=True)
class Job:
    """Of a large file's pieces, every `shares`-th."""

    bundle: Bundle
    share: int = 0
    shares: int = 1


@dataclass(frozen=True)
class Maker:
    tokenizer: Tokenizer
    reading: ReadSettings
    shelf: Shelf
    salt: str  # all that a part depends on, apart from its text

    def keys(self, bundle: Bundle) -> list[str] | None:
        """Those of its parts, made or not; None for a large file that has not yet been cut."""
        if not bundle.is_large:
            return [self._key(bundle.content)]
        with suppress(OSError, ValueError):
            return list(json.loads(self._list_of(bundle).read_bytes()))
        return None

    def is_done(self, bundle: Bundle) -> bool:
        return (keys := self.keys(bundle)) is not None and all(map(self.shelf.find, keys))

    def __call__(self, job: Job, advance: Callable[[float], None]) -> None:
        bundle, reached = job.bundle, 0
        if not bundle.is_large:
            self._make(self._key(bundle.content), partial(bundle.read, self.reading), bundle)
        elif not self.is_done(bundle):
            file, keys = InputFile(bundle.files[0].path, self.reading), []
            for number, piece in enumerate(pieces.pieces_of(file, bundle.content)):
                keys.append(self._key(piece.content))
                if number % job.shares == job.share:
                    self._make(keys[-1], piece.read, bundle)
                    advance((piece.position - reached) / job.shares)
                    reached = piece.position
            bundle.check_unchanged()
            files.write_json(self._list_of(bundle), keys)
        advance((bundle.size - reached) / job.shares)

    def _make(self, key: str, read: Read, bundle: Bundle) -> None:
        def checked(reports: list[Report]) -> Iterator[Paragraph]:
            yield from read(reports)
            bundle.check_unchanged()

        if self.shelf.find(key):
            return
        with _claim(self.shelf.loose(key)) as is_ours:
            if is_ours and not self.shelf.find(key):
                with files.written_aside(self.shelf.loose(key)) as draft:
                    write_part(draft, checked, self.tokenizer, self.reading.presplit_sentences)

    def _key(self, content: str) -> str:
        return digest([self.salt, content])

    def _list_of(self, bundle: Bundle) -> Path:
        return self.shelf.loose(self._key(bundle.content)).with_suffix(".json")


def make_parts(
    corpus: CorpusFiles, tokenizer: Tokenizer, cache: Path, workers: int | None
) -> list[tuple[Bundle, list[str]]]:
    """The corpus's bundles in order, each with the keys of its parts, once all of those are in the cache."""
    if workers is None:
        workers = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    maker = Maker(tokenizer, corpus.reading, Shelf(cache), digest([corpus.recipe, tokenizer.key]))
    bundles = missing = corpus.bundles(cache)
    while missing := [bundle for bundle in missing if not maker.is_done(bundle)]:
        _run(maker, list({bundle.content: bundle for bundle in missing}.values()), workers)
        for key in (key for bundle in missing for key in maker.keys(bundle) or []):
            if not maker.shelf.find(key):
                with files.locked(maker.shelf.loose(key)):
                    pass
    return [(bundle, maker.keys(bundle) or []) for bundle in bundles]


def _run(maker: Maker, bundles: list[Bundle], cores: int) -> None:
    total, workers = sum(bundle.size for bundle in bundles), max(cores, 1)
    turn = (
        rank() * len(bundles) // world_size()
    )  # ranks begin far apart, in case their locks do not reach each other
    jobs = []
    for bundle in bundles[turn:] + bundles[:turn]:
        # A file with more than half of a worker's due is shared, so that no worker is left to finish alone.
        shares = min(-(-2 * workers * bundle.size // total), workers) if bundle.is_large else 1
        jobs += [Job(bundle, share, shares) for share in range(shares)]
    if (workers := min(workers, len(jobs), total // BYTES_WORTH_A_WORKER)) > 1:
        jobs.sort(key=lambda job: -(job.bundle.size // job.shares).bit_length())
    with progress("Tokenising", total) as advance:
        try:
            with closing(
                ordered_map(maker, jobs, workers * (workers > 1), len(jobs), on_progress=advance)
            ) as done:
                list(done)
        except WorkerDied as death:
            raise WorkerDied(
                f"{death}. If memory ran out, use fewer cores (taskset). The finished parts are kept."
            ) from None


@contextmanager
def _claim(part: Path) -> Iterator[bool]:
    """Whether no other process is making it. That locks do not work is said once, for the store, and not here."""
    with ExitStack() as stack:
        files.log.addFilter(silence := lambda _: False)
        try:
            stack.enter_context(files.locked(part, busy="taken"))
            is_ours = True
        except UserError:
            is_ours = False
        finally:
            files.log.removeFilter(silence)
        yield is_ours
