"""Mined phrases are found once."""

import errno
import json
from pathlib import Path

import pytest

import kit
from pretrain.tasks import phrases


@pytest.fixture
def values(tmp_path):
    lines = [
        f"w{n % 97} w{n % 89} {'carbon dioxide' * (n % 50 == 0)} w{n % 83} w{n % 79}"
        for n in range(1000)
    ]
    text = kit.write_corpus(tmp_path / "a.txt", [lines[n::25] for n in range(25)])
    tokenizer = kit.save_tokenizer("wordpiece", [lines], tmp_path / "tokenizer")
    return {
        "train_data": text,
        "tokenizer": tokenizer,
        "masking": "knowledge",
        "data_format": "text",
        "cache_dir": str(tmp_path / "cache"),
    }


@pytest.fixture
def minings(monkeypatch):
    calls, mine = [], phrases._mine
    monkeypatch.setattr(
        phrases, "_mine", lambda *arguments: calls.append(mine(*arguments)) or calls[-1]
    )
    return calls


def rows(values):
    return json.dumps(
        [example.ids.tolist() for example in kit.Rig.of(**values, modes="mlm,sbo").examples(2)]
    )


def test_they_are_kept_in_the_store_and_a_damaged_file_is_made_anew(values, minings):
    first = rows(values)
    assert rows(values) == first and len(minings) == 1 and len(minings[0])
    (file,) = Path(values["cache_dir"]).glob("stores/*/phrases*")
    file.write_bytes(file.read_bytes()[:-3])
    assert rows(values) == rows(values) == first and len(minings) == 2


@pytest.mark.parametrize(("read_only", "times"), [("stores", 1), ("cache", 4)])
def test_a_store_that_cannot_be_written_still_serves(
    values, minings, monkeypatch, read_only, times
):
    def atomic_write(target, real=phrases.atomic_write):
        if read_only in target.parts:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(target)

    monkeypatch.setattr(phrases, "atomic_write", atomic_write)
    assert rows(values) == rows(values) and len(minings) == times
    assert len(list(Path(values["cache_dir"]).glob("phrases/*.npy"))) == (times == 1)
