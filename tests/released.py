"""Working copies of what earlier releases stored. fixtures/README.md describes the folders."""

import shutil
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
WRITTEN_IN = b"/tmp/fixture"


def unpack(name, tmp_path, monkeypatch):
    """Copies a fixture as if it had been written in the copy, and makes that the current folder."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name).resolve()
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".yaml", ".html"):
            path.write_bytes(path.read_bytes().replace(WRITTEN_IN, bytes(folder)))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PRETRAIN_CACHE", str(folder / "cache"))
    return folder
