"""Download files from the Hugging Face hub with its client, and verify them.

The client accepts corrupt files of the right length, so each file's hash is checked once after
download. A receipt in our cache records the check, so a warm start makes no request and reads no
weights. Remote code is never fetched or run. The client is slow to import, so it is imported
lazily.
"""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.support.errors import UserError
from data_utils.support.files import cache_root, digest, locked, write_json

log = logging.getLogger(__name__)

# Stored results and caches are keyed by the content of these, so the list must not grow.
SMALL_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
]
MODULE = "[0-9]*_*"  # A sentence encoder keeps each further module in a numbered folder.
MORE_FILES = [
    "spm.model",
    "bert_config.json",
    "modules.json",
    "task.json",  # Without it, a classifier of ours would be taken for an embedder.
    "training_rows.json",
    "*sentence_*.json",
    f"{MODULE}/*.json",
    f"{MODULE}/*.txt",
    f"{MODULE}/*.model",
]
# In order of preference. transformers reads the second kind with torch's weights-only loader.
WEIGHT_FILES = (
    ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"],
)
LOG_IN = "if it is gated or private, log in with `hf auth login`"

# Selects the files to download from a repository's file names. Empty if none is suitable.
FileSelector = Callable[[list[str]], list[str]]


class Fetched(NamedTuple):
    folder: Path
    commit: str | None = None


def fetch(name: str, cache_dir: str | Path | None = None, *, weights: bool = True) -> Path:
    """Return a model's folder, downloading it if needed.

    With `weights=False`, only the config and the tokenizer are downloaded.
    """
    return fetch_model(name, cache_dir, weights=weights).folder


def fetch_model(name: str, cache_dir: str | Path | None = None, *, weights: bool = True) -> Fetched:
    """Like `fetch`, but also return the commit. `name` is a path or `hub/name[@revision]`."""
    path = Path(name).expanduser()
    if path.exists():
        return Fetched(path)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name):
        raise UserError(f"there is no folder '{name}'.")
    what, choose = ("PyTorch weights", _model_files) if weights else ("tokenizer", _small_files)
    return fetch_files(name, "model", what, choose, cache_dir)


def fetch_files(
    name: str, kind: str, what: str, choose: FileSelector, cache_dir: str | Path | None
) -> Fetched:
    """Download the chosen files of a "model" or "dataset" repository. `what` is for messages."""
    from huggingface_hub import constants

    cache = Path(cache_dir, "hub") if cache_dir else Path(constants.HF_HUB_CACHE)
    cache = cache.expanduser().absolute()
    receipt = cache_root(cache_dir) / "downloads" / digest([kind, name, what, str(cache)])
    if found := _read_receipt(receipt):
        return found

    repository, _, revision = name.partition("@")
    source = {"repo_id": repository, "repo_type": kind, "revision": revision or "main"}
    try:
        with locked(receipt):
            return _read_receipt(receipt) or _download(source, cache, what, choose, receipt)
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        response = getattr(error.__cause__ or error, "response", None)
        check = LOG_IN if getattr(response, "status_code", 0) in (401, 403) else "the network"
        local = "a local folder with --data-dir" if kind == "dataset" else "a local folder"
        raise UserError(
            f"the {what} of '{name}' could not be fetched from the hub: {cause}\n"
            f"Check the name and {check}; or give {local}."
        ) from None


def _small_files(names: list[str]) -> list[str]:
    return _matching(names, SMALL_FILES + MORE_FILES)


def _model_files(names: list[str]) -> list[str]:
    preferred = _matching(names, WEIGHT_FILES[0]) or _matching(names, WEIGHT_FILES[1])
    weights = preferred + _matching(names, [f"{MODULE}/{kind[0]}" for kind in WEIGHT_FILES])
    return _small_files(names) + weights if weights else []


def _matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _read_receipt(receipt: Path) -> Fetched | None:
    """Return an earlier verified download, if all its files still exist."""
    with suppress(OSError, ValueError):
        folder, commit, files = json.loads(receipt.read_bytes())
        if all(Path(folder, file).is_file() for file in files):
            return Fetched(Path(folder), commit)
    return None


def _download(
    source: dict[str, Any], cache: Path, what: str, choose: FileSelector, receipt: Path
) -> Fetched:
    from huggingface_hub import errors, list_repo_tree, repo_info

    try:
        # The client retries a listing for 23 s, which helps with a busy hub. It does not retry
        # `repo_info`, so a machine with no network fails here at once.
        with suppress(errors.HfHubHTTPError):
            repo_info(**source)
        listed = {entry.path: entry for entry in list_repo_tree(**source, recursive=True)}
    except Exception:
        # Offline, accept files that another program downloaded. An empty receipt marks one of our
        # own downloads that was never verified.
        found = None if receipt.exists() else _find_in_cache(source, cache, choose)
        if not found:
            raise
        return found

    files = choose(list(listed))
    if not files:
        raise ValueError("it holds none.")
    log.info("Fetching the %s of %s", what, source["repo_id"])
    with suppress(OSError):  # Our cache may be read-only.
        write_json(receipt, [])
    # snapshot_download would fetch them in threads, which Ctrl-C has to wait for.
    for file in files:
        path = _download_file(source, cache, listed[file])
    folder = path.parents[file.count("/")]  # The client names it after the commit.
    with suppress(OSError):
        write_json(receipt, [str(folder), folder.name, files])
    return Fetched(folder, folder.name)


def _find_in_cache(source: dict[str, Any], cache: Path, choose: FileSelector) -> Fetched | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError):
        # With no patterns, the client accepts a snapshot that has only some of the files.
        folder = Path(
            snapshot_download(**source, cache_dir=cache, local_files_only=True, allow_patterns=[])
        )
        if choose([path.relative_to(folder).as_posix() for path in folder.rglob("*")]):
            return Fetched(folder, folder.name)
    return None


def _download_file(source: dict[str, Any], cache: Path, entry: Any) -> Path:
    from huggingface_hub import hf_hub_download

    for retry in (False, True):
        path = hf_hub_download(**source, filename=entry.path, cache_dir=cache, force_download=retry)
        if _matches_hash(Path(path), entry):
            return Path(path)
    raise ValueError(f"{entry.path} was downloaded twice, and does not match its hash.")


def _matches_hash(file: Path, entry: Any) -> bool:
    """Check a file against the hub's hash: SHA-256 for LFS files, and git's SHA-1 otherwise."""
    hasher = hashlib.sha256() if entry.lfs else hashlib.sha1(b"blob %d\0" % entry.size)
    with file.open("rb") as stream:
        hashlib.file_digest(stream, lambda: hasher)
    return hasher.hexdigest() == (entry.lfs.sha256 if entry.lfs else entry.blob_id)
