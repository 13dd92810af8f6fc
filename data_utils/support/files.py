"""Write files and folders atomically.

Everything is written to a temporary draft and renamed into place. The lock in `build_once` only
avoids duplicate work: where locks do not work, the rename still lets exactly one complete copy win.
Readers take no lock.

These functions overwrite their target, so they are for the cache and internal records. Use
`ownership` for folders that may hold a user's files.
"""

import ctypes
import hashlib
import json
import logging
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_utils.support.errors import UserError

log = logging.getLogger(__name__)

DRAFT_PREFIX = ".partial@"
ABANDONED_AFTER_S = 24 * 3600  # For drafts from another host, whose process cannot be probed.
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # Linux's constants. The flag has the same value on macOS.


class Damaged(UserError):
    """A stored file is missing or corrupt."""


def cache_root(cache_dir: str | Path | None = None) -> Path:
    """Return the folder that caches token stores and tokenizers."""
    chosen = cache_dir or os.environ.get("PRETRAIN_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "continual-pretrain"
    return Path(chosen or default).expanduser().absolute()


def digest(value: object) -> str:
    """Return a 32-character hash of a JSON value, for use as a cache key."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def atomic_write(
    target: Path, *, replace: bool = True, keeps_modes: bool = False
) -> Iterator[Path]:
    """Yield a draft path for a file or folder, and rename it to `target` on success.

    With `replace=False`, a folder that appeared in the meantime is kept and our copy is dropped.
    With `keeps_modes`, private files stay private.
    """
    with errors_naming(target), scratch_folder(target.parent) as scratch:
        draft = scratch / target.name
        yield draft
        flush(scratch, keeps_modes)
        replaces_folder = replace and target.is_dir()
        if not (replaces_folder and _exchange(draft, target)):
            if replaces_folder:
                target.rename(scratch / f"{target.name}.old")
            try:
                draft.replace(target)
            except OSError:
                if replace or not target.exists():
                    raise
        _fsync(target.parent)


@contextmanager
def atomic_update(folder: Path) -> Iterator[Path]:
    """Yield a copy of a folder to change, which takes the folder's place on success."""
    folder = folder.resolve()
    with atomic_write(folder, keeps_modes=True) as draft:
        if folder.exists():
            shutil.copytree(folder, draft, symlinks=True)
        try:
            yield draft
        except UserError as error:
            raise UserError(str(error).replace(str(draft), str(folder))) from None


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Return False if the system or the file system cannot."""
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    one, other = os.fsencode(first), os.fsencode(second)
    if rename := getattr(libc, "renameat2", None):
        return rename(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE) == 0
    rename = getattr(libc, "renamex_np", None)
    return rename is not None and rename(one, other, RENAME_EXCHANGE) == 0


@contextmanager
def errors_naming(target: Path) -> Iterator[None]:
    """Make an OSError that names no file, or only a draft, name `target` instead."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or DRAFT_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise


def build_once(target: Path, build: Callable[[Path], object]) -> bool:
    """Call `build` on an empty folder that becomes `target`. Return False if it already exists."""
    if target.exists():
        return False
    with locked(target):
        if target.exists():
            return False
        with atomic_write(target, replace=False) as draft:
            draft.mkdir()
            build(draft)
    return True


@contextmanager
def locked(target: Path, *, busy: str | None = None) -> Iterator[None]:
    """Hold the lock beside `target`, where the file system has locks.

    If it is taken, wait for it, or fail with the message `busy`.
    """
    # Where flock is missing, a marker file would outlive a job that was killed on another host.
    lock = FileLock(target.with_name(f".{target.name}.lock"), fallback_to_soft=False)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if busy:
                raise UserError(busy) from None
            log.info("Waiting for another process to finish %s", target)
            lock.acquire()
    except OSError as error:
        log.warning("Cannot lock %s (%s); going on without the lock", target, error.strerror)
    try:
        yield
    finally:
        lock.release()


def remove_atomically(target: Path) -> None:
    """Delete a folder atomically, by renaming it first."""
    with _scratch(target.parent) as scratch:
        target.rename(scratch / target.name)


def remove_leftovers(folder: Path) -> None:
    """Delete the drafts that killed processes left in `folder`."""
    for scratch in folder.glob(f"{DRAFT_PREFIX}*@*@*"):
        _, host, pid, _ = scratch.name.split("@")
        with suppress(OSError):  # Another process may be removing it too.
            if host == socket.gethostname():
                abandoned = not _alive(int(pid))
            else:
                newest = max(path.stat().st_mtime for path in [scratch, *scratch.rglob("*")])
                abandoned = time.time() - newest > ABANDONED_AFTER_S
            if abandoned:
                remove_atomically(scratch)


def write_text(target: Path, text: str) -> None:
    """Write UTF-8 atomically, without newline translation: some records store file sizes."""
    with atomic_write(target) as draft:
        draft.write_bytes(text.encode())


def write_json(target: Path, value: Any) -> None:
    write_text(target, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read the JSON file that describes something we stored, refusing a newer format."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        newer = record["format_version"] > version
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is missing or damaged ({error}).") from None
    if newer:
        raise UserError(
            f"{path} has format version {record['format_version']}, and this release reads up to "
            f"{version}. Upgrade continual-pretrain."
        )
    return record


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden folder in `parent`, and delete it with its contents afterwards."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(parent)
    with _scratch(parent) as scratch:
        yield scratch


def flush(scratch: Path, keeps_modes: bool = False) -> None:
    """Sync the drafts to disk, so that a power cut after the rename cannot leave empty files."""
    file_mode = scratch.stat().st_mode & 0o666
    for path in scratch.rglob("*"):
        if path.is_file() and not keeps_modes:
            with suppress(OSError):  # Some libraries write private files. Some mounts lack modes.
                path.chmod(file_mode)
        _fsync(path)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    scratch = parent / f"{DRAFT_PREFIX}{socket.gethostname()}@{os.getpid()}@{secrets.token_hex(4)}"
    scratch.mkdir()  # The private mode of mkdtemp would shut a group out of a shared cache.
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _alive(pid: int) -> bool:
    if os.name != "posix":
        return True  # On Windows, os.kill(pid, 0) is not a harmless probe.
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _fsync(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if path.is_file():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
