"""Expand a corpus's paths, folders and globs into files.

Folders are read recursively, in order of name, and a file that the user names is always read. A
task's folder (a `train` file beside a `dev`, `valid` or `test` one) gives only its training file,
so that scored rows are not pretrained on. A BEIR collection gives its corpus.jsonl, and a brat
folder its .txt files.
"""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from data_utils.readers.builtin import PYTHON_DOCS
from data_utils.readers.reading import DOCUMENT_SUFFIXES, suffix_of
from data_utils.support.errors import UserError

log = logging.getLogger(__name__)

# Files in a folder that are not part of its text. A file that the user names is read all the same.
NOT_CORPUS = re.compile(
    r"\..*|~\$.*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|(README|LICEN[CS]E)(\.md|\.txt|\.rst)?"
    r"|(?i:(.*[._-])?(md5|sha\d+|(md5|sha\d+|check)sums?)(\.txt)?)"
    r"|(?i:.*\.(png|jpe?g|gif|svg|webp|ico|bmp|mp[34]|css|woff2?|ttf))"
    r"|.*\.msf|table_of_contents|dovecot[.-].*"  # The indexes of mail programs.
    r"|(annotation|visual|tools|kb_shortcuts)\.conf"  # brat's settings.
)
# What belongs to a file with this suffix: brat's annotations, or the assets of a saved web page.
COMPANIONS = {".txt": ".ann", ".html": "_files", ".htm": "_files"}
TRAINING_NAMES = {"train", "training"}
SCORED_NAMES = {"dev", "devel", "val", "valid", "validation", "test", "testa", "testb"}
SHARD_WORDS = {"of", "matched", "mismatched"}
MOST_FILES_BESIDE_A_TASK = 10  # Such as a list of labels, or the rows before they were split.


def find_files(names: Sequence[str]) -> list[Path]:
    """List each file once, in the same order on every machine. The built-in corpus has none."""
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
    """Return the files and subfolders of a folder that hold its text."""
    children = sorted(folder.iterdir(), key=os.fsencode)
    children = [child for child in children if not NOT_CORPUS.fullmatch(child.name)]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        # It was saved by `datasets`.
        return [file for file in children if file.match("*.arrow") and not file.match("cache-*")]
    stems = {child.name.lower().partition(".")[0]: child for child in children}
    if "corpus" in stems and stems.keys() & {"queries", "qrels", *SCORED_NAMES}:
        _log_once(f"{folder} holds rows to be scored, so only {stems['corpus'].name} is read")
        return [stems["corpus"]]
    companions = {
        file.stem + COMPANIONS[file.suffix] for file in children if file.suffix in COMPANIONS
    }
    children = [child for child in children if child.name not in companions]
    if training := _training_files(folder, children):
        return training
    if (folder / "dataset_dict.json").is_file():
        children = [child for child in children if child.is_dir()]
        if len(children) > 1:
            splits = ", ".join(map(str, children))
            raise UserError(f"{folder} holds several splits. Give one of them: {splits}.")
    return children


def _training_files(folder: Path, children: list[Path]) -> list[Path]:
    """Return the training file or its shards if this is a task's folder, and otherwise []."""
    training = {child: _name_beside(child, TRAINING_NAMES) for child in children}
    scored = {child: _name_beside(child, SCORED_NAMES) for child in children}
    tasks = (set(training.values()) & set(scored.values())) - {None}
    if not tasks:
        return []
    chosen = [child for child in children if training[child] in tasks]
    others = [child for child in children if training[child] not in tasks and scored[child] is None]
    beside = [file for path in others for file in (path.rglob("*") if path.is_dir() else [path])]
    has_documents = any(suffix_of(file) in DOCUMENT_SUFFIXES for file in beside)
    if has_documents or len(beside) > MOST_FILES_BESIDE_A_TASK:
        held_out = next(child for child in children if scored[child] in tasks)
        raise UserError(
            f"{folder} holds both a task, whose {held_out.name} must not be trained on, and other "
            f"text, such as {others[0].name}. Name what to train on: {chosen[0]}, {others[0]} or "
            "both."
        )
    _log_once(f"{folder} is split into sets, so only {chosen[0].name} is read")
    return chosen


def _name_beside(path: Path, split_names: set[str]) -> tuple[str, ...] | None:
    """Return the other words in a split file's name, as "eng" in eng.testa, or else None."""
    name, suffix = path.name.lower(), suffix_of(path)
    if path.is_dir():
        # A company's folder called "training" holds courses.
        return () if name in split_names - {"training"} else None
    words = set(re.split(r"[._ -]", name))
    if suffix in DOCUMENT_SUFFIXES or not words & split_names:
        return None
    endings = {ending.removeprefix(".") for ending in (suffix, Path(name).suffix)}
    return tuple(sorted(filter(str.isalpha, words - split_names - SHARD_WORDS - endings)))


@cache
def _log_once(message: str) -> None:
    log.info("%s", message)
