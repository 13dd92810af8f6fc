"""Write to user-visible folders, replacing or deleting only files that this program wrote.

Each such folder has a hidden record of our files and their digests. A file that is not in the
record, a file that has changed since, and any link belong to the user. Only one process at a time
may write to a folder through this module.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from data_utils.support import files
from data_utils.support.errors import UserError

RECORD = ".written.json"
FORMAT_VERSION = 1

# A file has two digests while it is being replaced, so it stays ours if the process is killed.
Digests = dict[str, list[str]]


class NotOurs(UserError):
    """A user's file is at a path that would be overwritten."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was not written by this program, or has been changed since, so it is not "
            "replaced. Move it away, or give another folder."
        )


def is_ours(file: Path) -> bool:
    """Return whether we wrote this file and it is unchanged."""
    if file.is_symlink() or not file.is_file():
        return False
    digests = _read_record(file.parent).get(file.name)
    return digests is not None and files.file_sha256(file) in digests


def was_written(file: Path) -> bool:
    """Return whether we ever wrote this file, even if it was edited or deleted since."""
    return file.name in _read_record(file.parent)


def require_ours(*paths: Path) -> None:
    """Raise NotOurs if writing to these paths would overwrite a user's file. Call it early."""
    for path in paths:
        if (path / RECORD).is_file():
            continue
        found = _files_in(path) if path.is_dir() else [path]
        for file in found:
            if os.path.lexists(file) and not is_ours(file):
                raise NotOurs(file)


def write_text(path: Path, text: str, if_edited: str | None = None) -> None:
    """Write a file. If the user's file is in the way, use the name `if_edited` instead."""
    if if_edited and os.path.lexists(path) and not is_ours(path):
        path = path.with_name(if_edited)
    with writing_file(path) as draft:
        draft.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, files.json_text(value))


@contextmanager
def writing_file(path: Path) -> Iterator[Path]:
    """Yield a draft path for a file, and move it to `path` on success."""
    with files.errors_naming(path), files.scratch_folder(path.parent) as scratch:
        yield scratch / path.name
        files.flush(scratch)
        _install(scratch / path.name, path)


@contextmanager
def writing_folder(path: Path, last: str | None = None) -> Iterator[Path]:
    """Yield an empty folder to fill, whose files replace our earlier ones in `path`.

    A new folder appears atomically. In an existing folder, the user's files are kept and ours are
    replaced one by one. The file named `last` is absent until all the others are in place.
    """
    path = path.resolve()
    if not path.exists():
        with files.atomic_write(path, replace=False) as draft:
            draft.mkdir()
            yield draft
            adopt(draft, [str(file.relative_to(draft)) for file in _files_in(draft)])
        return

    require_ours(path)
    if not path.is_dir():
        raise NotOurs(path)
    with files.errors_naming(path), files.scratch_folder(path) as draft:
        yield draft
        files.flush(draft)
        names = [file.relative_to(draft) for file in _files_in(draft)]
        for name in names:
            _may_replace(draft / name, path / name)
        for file in _files_in(path):
            name = file.relative_to(path)
            if name not in names or str(name) == last:
                remove(file)
        for name in sorted(names, key=lambda name: str(name) == last):
            _install(draft / name, path / name)


def remove(path: Path) -> None:
    """Delete our files at or under `path`, and the folders that held nothing else."""
    if path.is_symlink() or not path.is_dir():
        if is_ours(path):
            path.unlink()
        return
    for child in _children(path):
        remove(child)
    if (path / RECORD).is_file() and not _children(path):
        shutil.rmtree(path)


def adopt(folder: Path, names: Iterable[str]) -> None:
    """Record these files as ours, as they are now. The names are relative to `folder`."""
    by_folder: dict[Path, Digests] = {}
    for file in (folder / name for name in names):
        if file.is_file() and not file.is_symlink():
            by_folder.setdefault(file.parent, {})[file.name] = [files.file_sha256(file)]
    for parent, digests in by_folder.items():
        _update_record(parent, digests)


def _may_replace(draft: Path, target: Path) -> bool:
    """Return whether `target` is ours to replace.

    If it is the user's, return False when the draft has nothing new, and raise NotOurs otherwise.
    """
    if not os.path.lexists(target) or is_ours(target):
        return True
    known = _read_record(target.parent).get(target.name, [])
    if target.is_file() and files.file_sha256(draft) in [*known, files.file_sha256(target)]:
        return False
    raise NotOurs(target)


def _install(draft: Path, target: Path) -> None:
    if not _may_replace(draft, target):
        return
    digest = files.file_sha256(draft)
    earlier = _read_record(target.parent).get(target.name, [])
    _update_record(target.parent, {target.name: [*earlier, digest]})
    with suppress(OSError):  # The file may be new, and some mounts have no modes.
        shutil.copymode(target, draft)
    draft.replace(target)
    _update_record(target.parent, {target.name: [digest]})


def _children(folder: Path) -> list[Path]:
    """List a folder, without our record and drafts."""
    return [
        child
        for child in folder.iterdir()
        if child.name != RECORD and not child.name.startswith(files.DRAFT_PREFIX)
    ]


def _files_in(folder: Path) -> list[Path]:
    """List the files and links under a folder, recursively. Links are not followed."""
    found = []
    for child in _children(folder):
        if child.is_dir() and not child.is_symlink():
            found += _files_in(child)
        else:
            found.append(child)
    return found


def _read_record(folder: Path) -> Digests:
    if not (folder / RECORD).is_file():
        return {}
    return files.read_versioned(folder / RECORD, FORMAT_VERSION)["files"]


def _update_record(folder: Path, digests: Digests) -> None:
    record = {"format_version": FORMAT_VERSION, "files": _read_record(folder) | digests}
    files.write_json(folder / RECORD, record)
