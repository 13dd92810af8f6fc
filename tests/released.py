"""Working copies of what earlier releases stored. fixtures/README.md describes the folders."""

import hashlib
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
WRITTEN_IN = b"/tmp/fixture"


def unpack(name, tmp_path, monkeypatch):
    """Copies a fixture as if it had been written in the copy, and makes that the current folder."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name).resolve()
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".yaml", ".html"):
            relocate(path, folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PRETRAIN_CACHE", str(folder / "cache"))
    return folder


def relocate(path, folder):
    """Rewrites the paths in a file, and its digest in the record of the files that we wrote."""
    old = path.read_bytes()
    new = old.replace(WRITTEN_IN, bytes(folder))
    path.write_bytes(new)
    record = path.with_name(".written.json")
    if record.exists():
        digests = (hashlib.sha256(content).hexdigest().encode() for content in (old, new))
        record.write_bytes(record.read_bytes().replace(*digests))
