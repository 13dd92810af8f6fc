"""Files from the Hugging Face hub, through its client's public calls. The cache is the client's, and we only read it.

The client accepts wrong bytes of the right length, so each file is checked once, when it arrives. A receipt in our own
cache records that, and a warm start then makes no request and reads no weights. No code is ever fetched or run.
"""

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.support.errors import UserError
from data_utils.support.files import cache_root, locked, write_json

log = logging.getLogger(__name__)

SMALL_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
SMALL_FILES += ["vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model", "spiece.model"]
# Apart from those, by which stored results and caches are keyed. Numbered folders hold a sentence encoder's modules.
MORE_FILES = ["spm.model", "bert_config.json", "modules.json", "*sentence_*.json"]
MORE_FILES += [f"[0-9]*_*/*.{suffix}" for suffix in ("json", "txt", "model")]
# In order of preference. transformers reads the second kind with torch's weights-only loader.
WEIGHT_FILES = (
    ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"],
)
PAUSES_S = (1, 4, 15)  # before asking a busy hub again
Choice = Callable[
    [list[str]], list[str]
]  # from a repository's files, those to fetch; none if it lacks what is wanted


class Fetched(NamedTuple):
    folder: Path
    commit: str | None = None


def fetch(name: str, cache_dir: str | Path | None = None, *, weights: bool = True) -> Path:
    """The local folder of a model, downloaded if need be. With `weights=False`, only its config and tokenizer."""
    return fetch_model(name, cache_dir, weights=weights).folder


def fetch_model(name: str, cache_dir: str | Path | None = None, *, weights: bool = True) -> Fetched:
    """As `fetch`, with the commit. `name` is a path, or a hub name with an optional @branch, @tag or @commit."""
    if (path := Path(name).expanduser()).exists():
        return Fetched(path)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name):
        raise UserError(f"there is no folder '{name}'.")

    def choose(names: list[str]) -> list[str]:
        def matching(patterns: list[str]) -> list[str]:
            return [
                name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)
            ]

        large = next(filter(None, map(matching, WEIGHT_FILES)), [])
        large += matching([f"[0-9]*_*/{kind[0]}" for kind in WEIGHT_FILES])
        return matching(SMALL_FILES + MORE_FILES) + large * weights if large or not weights else []

    return fetch_files(
        name, "model", "PyTorch weights" if weights else "tokenizer", choose, cache_dir
    )


def fetch_files(
    name: str, kind: str, what: str, choose: Choice, cache_dir: str | Path | None
) -> Fetched:
    """Some files of a repository of that `kind`, model or dataset. `what` names them."""
    from huggingface_hub import constants

    cache = (
        (Path(cache_dir, "hub") if cache_dir else Path(constants.HF_HUB_CACHE))
        .expanduser()
        .absolute()
    )
    key = hashlib.sha256(json.dumps([kind, name, what, str(cache)]).encode()).hexdigest()[:32]
    receipt, pauses = cache_root(cache_dir) / "downloads" / key, iter(PAUSES_S)
    while not (found := _received(receipt)):
        try:
            with locked(receipt):
                return _received(receipt) or _download(
                    name, what, choose, receipt, repo_type=kind, cache_dir=cache
                )
        except (
            Exception
        ) as error:  # the client raises its own errors and those of whichever HTTP library it uses
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", 0)
            if (status == 429 or status >= 500) and (pause := next(pauses, 0)):
                time.sleep(pause)
                continue
            cause = str(error).strip().split("\n")[0]
            mend = (
                "if it is gated or private, log in with `hf auth login`"
                if status in (401, 403)
                else "the network"
            )
            raise UserError(
                f"the {what} of '{name}' could not be fetched from the hub: {cause}\n"
                f"Check the name and {mend}; or give a local folder{' with --data-dir' * (kind == 'dataset')}."
            ) from None
    return found


def _received(receipt: Path) -> Fetched | None:
    with suppress(OSError, ValueError):
        folder, commit, files = json.loads(receipt.read_bytes())
        return (
            Fetched(Path(folder), commit)
            if all(Path(folder, file).is_file() for file in files)
            else None
        )
    return None


def _download(name: str, what: str, choose: Choice, receipt: Path, **where: Any) -> Fetched:
    from huggingface_hub import HfApi, hf_hub_download, scan_cache_dir

    repository, api, kind = name.partition("@")[0], HfApi(), where["repo_type"]
    revision = name.partition("@")[2] or "main"
    try:
        commit = api.repo_info(repository, revision=revision, repo_type=kind).sha
        tree = api.list_repo_tree(repository, recursive=True, revision=commit, repo_type=kind)
        listed = {one.path: one for one in tree}
    except Exception:
        # Without the hub, what another program fetched will do, but not a download of ours that was never checked.
        repos = scan_cache_dir(where["cache_dir"]).repos if where["cache_dir"].is_dir() else ()
        cached = {(repo.repo_type, repo.repo_id): repo.revisions for repo in repos}
        for held in cached.get((kind, repository), ()):
            names = [
                file.file_path.relative_to(held.snapshot_path).as_posix() for file in held.files
            ]
            if (
                revision in (held.commit_hash, *held.refs)
                and choose(names)
                and not receipt.exists()
            ):
                return Fetched(held.snapshot_path, held.commit_hash)
        raise
    if not (files := choose(list(listed))):
        raise ValueError("it holds none.")
    log.info("Fetching the %s of %s", what, name)
    with suppress(OSError):  # our cache may be read-only
        write_json(receipt, [])
    for file in files:
        for again in (False, True):
            path = Path(
                hf_hub_download(repository, file, revision=revision, force_download=again, **where)
            )
            if _is_whole(path, listed[file]):
                break
        else:
            raise ValueError(f"{file} was downloaded twice, and does not match its hash.")
    folder = path.parents[file.count("/")]
    with suppress(OSError):
        write_json(receipt, [str(folder), commit, files])
    return Fetched(folder, commit)


def _is_whole(file: Path, entry: Any) -> bool:
    """The hub lists a large file's SHA-256, and git's SHA-1 for a small one."""
    digest = hashlib.sha256() if entry.lfs else hashlib.sha1(b"blob %d\0" % entry.size)
    with file.open("rb") as stream:
        hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest() == (entry.lfs.sha256 if entry.lfs else entry.blob_id)
