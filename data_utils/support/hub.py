"""Models and tokenizers by hub name or folder.

Only the files that we load are fetched, and each is checked against its hash, since the hub's client accepts wrong
bytes of the right length. A warm start makes no request. No code from a repository is ever fetched or run.
"""

import hashlib
import logging
import re
import sys
from contextlib import suppress
from pathlib import Path

from data_utils.support.errors import UserError
from data_utils.support.files import locked, write_text

log = logging.getLogger(__name__)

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
# In order of preference. transformers reads the second kind with torch's weights-only loader.
WEIGHT_FILES = (
    ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"],
)


def fetch(name: str, cache_dir: str | Path | None = None, *, weights: bool = True) -> Path:
    """The local folder of a model, downloaded if need be. With `weights=False`, only its config and tokenizer."""
    if (path := Path(name).expanduser()).exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"there is no folder '{name}'.")
    from huggingface_hub import constants

    cache = Path(cache_dir).expanduser() / "hub" if cache_dir else Path(constants.HF_HUB_CACHE)
    repository = cache / f"models--{name.replace('/', '--')}"
    if (folder := _cached(repository, weights)) and not corrupt_files(folder):
        return folder
    with locked(repository):
        folder = _cached(repository, weights) or _download(name, cache, repository, weights)
        if not (corrupt := corrupt_files(folder)):
            return folder
        for file in corrupt:
            log.warning("%s does not match its hash; fetching it again", file)
            file.resolve().unlink()
            file.unlink(missing_ok=True)
        folder = _download(name, cache, repository, weights)
        if corrupt := corrupt_files(folder):
            raise UserError(f"{corrupt[0]} was downloaded again and still does not match its hash. Check your proxy.")
        return folder


def _cached(repository: Path, weights: bool) -> Path | None:
    """The snapshot of an earlier, finished download."""
    reference = repository / "refs" / "main"
    if not reference.is_file():
        return None
    folder = repository / "snapshots" / reference.read_text(encoding="utf-8").strip()
    needed = _receipt(repository, folder, weights)
    if not needed.is_file():
        return None
    names = needed.read_text(encoding="utf-8").split()
    return folder if names and all((folder / name).exists() for name in names) else None


def _receipt(repository: Path, folder: Path, weights: bool) -> Path:
    """Lists the files of a finished download, which tells it from one that was killed between two files."""
    return repository / "fetched" / f"{folder.name}.{'model' if weights else 'tokenizer'}"


def _download(name: str, cache: Path, repository: Path, weights: bool) -> Path:
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    log.info("Fetching %s%s", name, "" if weights else "'s tokenizer")
    try:
        for patterns in WEIGHT_FILES if weights else ([],):
            folder = Path(snapshot_download(name, cache_dir=cache, allow_patterns=SMALL_FILES + patterns))
            if not weights or any(any(folder.glob(pattern)) for pattern in patterns):
                break
        else:
            raise UserError(f"'{name}' holds no PyTorch weights (model.safetensors or pytorch_model.bin).")
    except UserError:
        raise
    except Exception as error:  # the client raises its own errors and those of whichever HTTP library it uses
        cause = str(error).strip().split("\n")[0]
        raise UserError(
            f"'{name}' is no folder here, and could not be fetched from the hub: {cause}\n"
            "Check the name and the network, or give a local folder."
        ) from None
    names = [file.name for pattern in SMALL_FILES + patterns for file in folder.glob(pattern)]
    with suppress(OSError):  # a cache that others filled may be read-only
        write_text(_receipt(repository, folder, weights), "\n".join(names))
        for name in names:  # the client starts a killed download afresh, and leaves its beginning behind
            for leftover in (repository / "blobs").glob(f"{(folder / name).resolve().name}*.incomplete"):
                leftover.unlink()
    return folder


def corrupt_files(folder: Path) -> list[Path]:
    """The cache names each blob by its hash: SHA-256 for large files, git's SHA-1 for small ones."""
    corrupt = []
    for file in folder.iterdir():
        blob = file.resolve()
        if blob.is_file() and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
            digest = hashlib.sha256() if len(blob.name) == 64 else hashlib.sha1(b"blob %d\0" % blob.stat().st_size)
            with blob.open("rb") as stream:
                while chunk := stream.read(1 << 20):
                    digest.update(chunk)
            if digest.hexdigest() != blob.name:
                corrupt.append(file)
    return corrupt
