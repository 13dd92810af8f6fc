"""The rule for folders that users see. tests/test_users_files.py tries it through the commands."""

from pathlib import Path

import pytest

from data_utils.support import ownership
from data_utils.support.errors import UserError


def write(folder, **texts):
    with ownership.writing_folder(folder, last="marker") as draft:
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")


def content(folder):
    return {file.name: file.read_text("utf-8") for file in folder.glob("[!.]*")}


def test_our_files_are_replaced_or_dropped_and_the_users_stay(tmp_path):
    write(folder := tmp_path / "out", weights="1", stale="1", config="1")
    (folder / "notes").write_text("mine", "utf-8")
    (folder / "config").write_text("edited", "utf-8")
    (folder / "weights").chmod(0o600)
    write(folder, weights="2", config="1")
    assert content(folder) == {"weights": "2", "config": "edited", "notes": "mine"}
    assert (folder / "weights").stat().st_mode & 0o777 == 0o600

    with pytest.raises(UserError, match="config"):
        write(folder, weights="3", config="2")
    assert content(folder)["weights"] == "2"
    ownership.remove(folder)
    assert content(folder) == {"config": "edited", "notes": "mine"}


def test_a_folder_that_held_only_ours_goes_with_them(tmp_path):
    write(tmp_path / "out", weights="1")
    ownership.remove(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_replacement_lacks_its_marker_and_is_still_ours(tmp_path, monkeypatch):
    write(folder := tmp_path / "out", marker="1", a="1", b="1")
    replace = Path.replace

    def fail_after_one(draft, target):
        replace(draft, target)
        if target.name in ("a", "b"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail_after_one)
        write(folder, marker="2", a="2", b="2")
    assert sorted(content(folder).values()) == ["1", "2"]
    write(folder, marker="3", a="3", b="3")
    assert content(folder) == {"marker": "3", "a": "3", "b": "3"}
