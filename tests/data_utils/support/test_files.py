"""Files and folders appear whole or not at all."""

import errno
import os
import socket
import subprocess
import sys

import pytest

from data_utils.support.errors import UserError
from data_utils.support.files import (
    Damaged,
    atomic_write,
    build_once,
    cache_root,
    locked,
    read_versioned,
    remove_leftovers,
    write_json,
    write_text,
)


def fill(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / text).write_text(text, encoding="utf-8")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    target = tmp_path / "file"
    write_text(target, "old")
    with pytest.raises(RuntimeError), atomic_write(target) as draft:
        draft.write_text("half", encoding="utf-8")
        raise RuntimeError
    assert target.read_text(encoding="utf-8") == "old"
    assert names(tmp_path) == ["file"]


@pytest.mark.parametrize(("replace", "kept"), [(True, "ours"), (False, "theirs")])
def test_a_folder_that_appeared_meanwhile_is_replaced_whole_or_kept(tmp_path, replace, kept):
    with atomic_write(tmp_path / "folder", replace=replace) as draft:
        fill(draft, "ours")
        assert not (tmp_path / "folder").exists()
        fill(tmp_path / "folder", "theirs")
    assert names(tmp_path / "folder") == [kept]
    assert names(tmp_path) == ["folder"]


def test_build_once_builds_once(tmp_path):
    assert build_once(tmp_path / "folder", lambda folder: fill(folder, "first"))
    assert not build_once(tmp_path / "folder", lambda folder: fill(folder, "second"))
    assert names(tmp_path / "folder") == ["first"]


def test_a_taken_lock_can_refuse(tmp_path):
    with (
        locked(tmp_path / "run"),
        pytest.raises(UserError, match="in use"),
        locked(tmp_path / "run", busy="in use"),
    ):
        pass
    with locked(tmp_path / "run", busy="in use"):
        pass


def test_only_abandoned_leftovers_are_removed(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    here = socket.gethostname()
    live = [f".partial@{here}@{os.getpid()}@a", ".partial@another-host@1@recent"]
    for name in [*live, f".partial@{here}@{ended.pid}@b", ".partial@another-host@1@old"]:
        (tmp_path / name).mkdir()
    os.utime(tmp_path / ".partial@another-host@1@old", (0, 0))
    remove_leftovers(tmp_path)
    assert names(tmp_path) == sorted(live)


def test_versioned_files(tmp_path):
    path = tmp_path / "a.json"
    write_json(path, {"format_version": 2, "name": "größe"})
    assert read_versioned(path, 2)["name"] == "größe"
    with pytest.raises(UserError, match="Upgrade"):
        read_versioned(path, 1)
    os.truncate(path, 5)
    with pytest.raises(Damaged, match=r"a\.json"):
        read_versioned(path, 2)


def test_the_cache_is_the_setting_then_the_variable_then_the_usual_place(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path / "variable"))
    assert cache_root(tmp_path / "setting") == tmp_path / "setting"
    assert cache_root() == tmp_path / "variable"
    monkeypatch.delenv("PRETRAIN_CACHE")
    assert cache_root() == tmp_path / "continual-pretrain"


def test_without_flock_a_job_killed_on_another_host_holds_nothing(tmp_path, monkeypatch, caplog):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    (tmp_path / ".run.lock").write_text("4242\nanother-host\n")
    with locked(tmp_path / "run", busy="in use"):
        assert "without the lock" in caplog.text


def test_a_failed_write_names_its_target(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space.*report\.html"),
        atomic_write(tmp_path / "report.html"),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
