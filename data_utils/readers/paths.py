"""The files that a corpus's paths, folders and globs stand for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_utils.readers.builtin import PYTHON_DOCS
from data_utils.support.errors import UserError

# What lies in a folder beside its text. A file that the user names is read all the same.
NOT_CORPUS = re.compile(
    r"\..*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|(README|LICEN[CS]E)(\.md|\.txt|\.rst)?"
    r"|(?i:(.*[._-])?(md5|sha\d+|(md5|sha\d+|check)sums?)(\.txt)?)"
)


def find_files(names: Sequence[str]) -> list[Path]:
    """Each file once, in the same order on every machine. The built-in corpus has none."""
    if not names:
        raise UserError(
            f"no corpus is given. Set train_data to files, folders, globs or {PYTHON_DOCS}."
        )
    files = (file for name in map(str, names) if name != PYTHON_DOCS for file in _matches(name))
    return list({file.resolve(): file for file in files}.values())


def _matches(name: str) -> list[Path]:
    if name.startswith("builtin:"):
        raise UserError(f"there is no '{name}'. The one built-in corpus is {PYTHON_DOCS}.")
    # Under LC_ALL=C, a name from a config still means its UTF-8 bytes.
    path = Path(os.fsdecode(name.encode(errors="surrogateescape"))).expanduser()
    pattern = glob.escape(str(path)) if path.exists() else str(path)
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    files = [file for match in matches for file in _files_in(Path(match))]
    if not files:
        raise UserError(
            f"the folder '{name}' holds no files." if matches else f"no file matches '{name}'."
        )
    return files


def _files_in(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """`above` holds the folders that led here, since a link may lead back up."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(
            f"{path} is a pipe, a device or a broken link. A corpus is read twice, so save it as "
            "a file."
        )
    elif path.resolve() not in above:
        for child in _corpus_in(path):
            yield from _files_in(child, (*above, path.resolve()))


def _corpus_in(folder: Path) -> list[Path]:
    """The files and folders in a folder that hold its text."""
    children = sorted(folder.iterdir(), key=os.fsencode)
    children = [child for child in children if not NOT_CORPUS.fullmatch(child.name)]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        # It was saved by `datasets`.
        return [one for one in children if one.match("*.arrow") and not one.match("cache-*")]
    if (folder / "dataset_dict.json").is_file():
        children = [child for child in children if child.is_dir()]
        if len(children) > 1:
            splits = ", ".join(map(str, children))
            raise UserError(f"{folder} holds several splits. Give one of them: {splits}.")
    return children
