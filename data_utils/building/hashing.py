"""Hashes of files, which the cache remembers for as long as a file is as it was found."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from data_utils.building.progress import progress
from data_utils.support.errors import UserError
from data_utils.support.files import written_aside
from data_utils.support.pool import usable_cores
from data_utils.support.ranks import rank, world_size

REMEMBERED_BYTES = 1 << 24  # A larger file has its hash remembered by itself.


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


def check_unchanged(files: list[Stamp]) -> None:
    """What was read is about to be cached under a hash that was taken before."""
    for file in files:
        if file != Stamp.of(file.path):
            raise UserError(f"{file.path} changed while it was read. Run again when it is whole.")


def hash_files(files: list[Stamp], cache: Path) -> list[str]:
    """The SHA-256 of each file."""

    def hash_one(file: Stamp) -> str:
        is_large = file.size > REMEMBERED_BYTES
        content = remembered(cache, [file], lambda: _sha256(file)) if is_large else _sha256(file)
        bar.update(file.size)
        return content

    # Each rank begins at another file, so that it finds most hashes remembered by the others.
    turn = rank() * len(files) // world_size()
    order = files[turn:] + files[:turn]
    with (
        progress("Hashing", sum(file.size for file in files)) as bar,
        ThreadPoolExecutor(min(usable_cores(), 8)) as threads,
    ):
        hashes = dict(zip(order, threads.map(hash_one, order), strict=True))
    return [hashes[file] for file in files]


def _sha256(file: Stamp) -> str:
    with file.path.open("rb") as stream:
        content = hashlib.file_digest(stream, "sha256").hexdigest()
    check_unchanged([file])
    return content


def remembered(cache: Path, files: list[Stamp], compute: Callable[[], str], kind: str = "") -> str:
    """The hash that `compute` gave when the files last had these stamps, or else gives now."""
    stamps = [(str(file.path.resolve()), *file[1:]) for file in files]
    memo = cache / "hashes" / digest([kind, stamps])
    # On Windows ctime is the time of creation, so no stamp shows every edit.
    if sys.platform != "win32":
        with suppress(OSError, ValueError):
            known = memo.read_text(encoding="ascii")
            if len(known) in (32, 64):
                return known
    content = compute()
    # A cache that is read-only may hold the store all the same.
    with suppress(OSError), written_aside(memo) as draft:
        draft.write_text(content, encoding="ascii")
    return content


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
