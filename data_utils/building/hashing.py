"""Hash files, and cache each hash for as long as the file's metadata is unchanged."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from data_utils.building.progress import progress
from data_utils.support.errors import UserError
from data_utils.support.files import atomic_write, digest, file_sha256
from data_utils.support.pool import usable_cores
from data_utils.support.ranks import rotate_by_rank

CACHED_HASH_BYTES = 1 << 24  # Larger files have their hashes cached individually.


class Stamp(NamedTuple):
    """A file's metadata. An edit can restore the modification time, but not the change time."""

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


def check_unchanged(files: list[Stamp]) -> None:
    """Refuse files that changed after they were hashed, so no text is cached under a stale key."""
    for file in files:
        if file != Stamp.of(file.path):
            raise UserError(
                f"{file.path} changed while it was read. Run again when it is complete."
            )


def hash_files(files: list[Stamp], cache: Path) -> list[str]:
    """Return the SHA-256 of each file."""

    def hash_file(file: Stamp) -> str:
        def compute() -> str:
            content = file_sha256(file.path)
            check_unchanged([file])
            return content

        content = (
            cached_hash(cache, [file], compute) if file.size > CACHED_HASH_BYTES else compute()
        )
        bar.update(file.size)
        return content

    order = rotate_by_rank(files)
    with (
        progress("Hashing", sum(file.size for file in files)) as bar,
        ThreadPoolExecutor(min(usable_cores(), 8)) as threads,
    ):
        hashes = dict(zip(order, threads.map(hash_file, order), strict=True))
    return [hashes[file] for file in files]


def cached_hash(cache: Path, files: list[Stamp], compute: Callable[[], str], kind: str = "") -> str:
    """Return the hash cached for these file stamps, or call `compute` and cache its result."""
    stamps = [(str(file.path.resolve()), *file[1:]) for file in files]
    memo = cache / "hashes" / digest([kind, stamps])
    # On Windows ctime is the creation time, so stamps can miss an edit.
    if sys.platform != "win32":
        with suppress(OSError, ValueError):
            known = memo.read_text(encoding="ascii")
            if len(known) in (32, 64):
                return known
    content = compute()
    # A read-only cache may still hold the store.
    with suppress(OSError), atomic_write(memo) as draft:
        draft.write_text(content, encoding="ascii")
    return content
