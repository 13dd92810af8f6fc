"""Find the files of a split: in a folder, under any of their usual names, or on the hub."""

import re
from pathlib import Path

from data_utils.labelled.scored_task import ScoredTask
from data_utils.readers.cells import normalize_name
from data_utils.support import hub
from data_utils.support.errors import UserError
from glue_eval.tasks import task_names

HUB_REPOSITORY = "nyu-mll/glue"
# With a fixed commit, scores repeat and a warm start makes no request.
HUB_COMMIT = "bcdcba79d07bc864c1c254ccfcedcce55bcc9a8c"
KINDS = ("tsv", "parquet", "jsonl", "json", "csv")  # in order of preference
DEV_NAMES = ("dev", "validation", "valid", "val")
OWN_NAMES = {
    "train": ("train", "training"),
    "dev": (*DEV_NAMES, "devel", "testa"),
    "test": ("test", "testb"),
}
FILE_NAME = re.compile(
    rf"(?P<stem>.+?)(-\d+-of-(?P<shards>\d+))?\.(?P<kind>{'|'.join(KINDS)})(?P<packing>\.(gz|bz2|xz|zst))?",
    re.I,
)


def in_folder(data_dir: Path, task: ScoredTask, split: str) -> list[Path]:
    """Return the file of a GLUE split, or its shards, or [] if it is absent."""
    if not data_dir.is_dir():
        raise UserError(f"data_dir: there is no folder '{data_dir}'.")
    folders = [
        folder for folder in [*sorted(data_dir.iterdir()), data_dir.resolve()] if folder.is_dir()
    ]
    for folder in folders:
        if task_names(folder.name) != [task.name]:
            continue
        stems = [split.replace("dev", word) for word in DEV_NAMES]
        if normalize_name(folder.name) in ("ax", "diagnostic"):
            stems = {"diagnostic": [split, "test"], "diagnostic-full": [split]}.get(split, [])
        files = _files(folder, stems) or _files(folder / "data", stems)
        if files:
            return files
    return []


def _files(folder: Path, stems: list[str]) -> list[Path]:
    groups: dict[tuple[int, int, str, int], list[Path]] = {}
    stems = list(map(normalize_name, stems))
    for file in sorted(folder.glob("*")):
        name = FILE_NAME.fullmatch(file.name)
        if name and normalize_name(name["stem"]) in stems:
            preference = (
                KINDS.index(name["kind"].lower()),
                stems.index(normalize_name(name["stem"])),
                name["packing"] or "",
            )
            groups.setdefault((*preference, int(name["shards"] or 1)), []).append(file)
    if not groups:
        return []
    (*_, shards), files = min(groups.items())
    if len(files) != shards:
        raise UserError(
            f"{files[0]} is one of {shards} file(s), but {folder} holds {len(files)}. Copy them "
            "again."
        )
    return files


def in_own_folder(folder: Path, split: str) -> Path | None:
    """Return the file of a split of a user's task, such as dev.tsv, valid.txt.gz or eng.testa."""
    if not folder.is_dir():
        raise UserError(
            f"there is no file or folder '{folder}'. Give a task as one labelled file, as its "
            "folder, or as {train: FILE, dev: FILE}."
        )
    found = []
    for file in sorted([*folder.glob("*"), *folder.glob("data/*")]):
        words = set(re.split(r"[._ -]", file.name.lower()))
        splits = [role for role, names in OWN_NAMES.items() if words.intersection(names)]
        if (
            splits == [split] and file.is_file() and not file.name.startswith(".")
        ):  # so not train_dev.tsv
            found.append(file)
    if len(found) > 1:
        raise UserError(
            f"{found[0]} and {found[1].name} could both be the {split} file. Name it: "
            f"{{{split}: FILE}}."
        )
    return found[0] if found else None


def from_hub(task: ScoredTask, split: str, cache_dir: str | None) -> list[Path]:
    """Download a split's file, unless it is cached. The hub lacks the diagnostic set's labels."""
    if split == "diagnostic-full":
        return []
    stem = (
        "ax/test" if split == "diagnostic" else f"{task.name}/{split.replace('dev', 'validation')}"
    )
    name, source = f"{stem}-00000-of-00001.parquet", f"{HUB_REPOSITORY}@{HUB_COMMIT}"
    fetched = hub.fetch_files(
        source, "dataset", name, lambda names: [name] if name in names else [], cache_dir
    )
    return [fetched.folder / name]
