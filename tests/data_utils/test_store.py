"""What a store holds, checked against plain counting, and when the cache reuses it."""

import json
import os
import shutil
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from data_utils.building import parts
from data_utils.prepare import find_store, prepare, train_tokenizer
from data_utils.readers.reading import ReadSettings
from data_utils.store import PART_LIST, SENTENCE_START, Store, is_store, join_parts
from data_utils.support.errors import UserError
from data_utils.support.files import Damaged
from data_utils.tokenizing.tokenizer import Tokenizer


def documents(store):
    return [
        store.tokens[start : start + n].tolist()
        for start, n in zip(store.starts, np.diff(store.offsets), strict=True)
    ]


@pytest.mark.parametrize("batch_chars", [1, 300, 1 << 18])
def test_documents_and_counts_whatever_the_batches(
    write, build, prose, tokenizer, monkeypatch, batch_chars
):
    monkeypatch.setattr(parts, "BATCH_CHARS", batch_chars)
    texts = ["\n".join(prose(2, seed * line) for line in range(1 + seed % 4)) for seed in range(40)]
    store = build(write("a.txt", "\n\n".join(texts)))
    expected = [tokenizer.encode(text)[0].tolist() for text in texts]

    assert store.tokens.tolist() == [id_ for document in expected for id_ in document]
    assert sorted(documents(store)) == sorted(expected)
    assert store.hashes.tolist() == sorted(store.hashes.tolist())
    assert len(set(store.hashes.tolist())) == len(set(texts))
    assert (store.flags[store.starts] & SENTENCE_START).all()
    assert store.summary()["sentences"] == sum(text.count(".") for text in texts)
    counts, frequency = (
        Counter(store.tokens.tolist()),
        Counter(id_ for one in expected for id_ in set(one)),
    )
    assert store.token_counts.tolist() == [counts[id_] for id_ in range(tokenizer.size)]
    assert store.document_frequency.tolist() == [frequency[id_] for id_ in range(tokenizer.size)]
    assert type(store.tokens) is np.ndarray and not store.tokens.flags.writeable


def test_a_document_has_one_hash_in_every_store_and_hashes_are_uniform(write, build, prose):
    texts = [prose(2, seed) for seed in range(1000)]
    whole, part = (
        build(write("a.txt", "\n\n".join(texts))),
        build(write("b.txt", "\n\n".join(texts[:500:-7]))),
    )
    by_hash = dict(zip(whole.hashes.tolist(), documents(whole), strict=True))
    assert [by_hash[value] for value in part.hashes.tolist()] == documents(part)
    assert np.abs(whole.hashes / 2.0**64 - np.linspace(0, 1, 1000)).max() < 0.06


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Dr. Stone paid 3.14 pounds, i.e. very little. He left.", 2),
        ("it was late. we went home. nobody spoke.", 3),
        ("They read Yahoo!News daily. Fine.", 2),
        ("中文中文。文中文。中。", 3),
        (
            textwrap.fill(
                "The lantern by the harbour window burned all through the winter night. " * 6, 50
            ),
            6,
        ),
    ],
)
def test_sentences_are_sensible_and_no_text_is_lost(write, build, tokenizer, text, count):
    store = build(write("a.txt", text))
    assert store.summary()["sentences"] == count
    assert store.tokens.tolist() == tokenizer.encode(text)[0].tolist()


def test_presplit_lines_are_the_sentences(write, build, sentences):
    store = build(write("a.txt", "River. Stone.\nWindow. Garden.\n"), presplit_sentences=True)
    assert sentences(store) == ["river. stone.", "window. garden."]
    assert store.summary()["documents"] == 1


@pytest.mark.parametrize("unit", ["river stonex ", "中文"])
def test_a_long_line_with_no_punctuation_is_kept_whole_in_short_runs(
    write, build, tokenizer, sentences, unit
):
    store = build(write("a.txt", unit * 20_000))
    assert store.tokens.tolist() == tokenizer.encode(unit)[0].tolist() * 20_000
    assert np.diff(np.flatnonzero(store.flags & SENTENCE_START)).max() <= 256
    assert not any(sentence.startswith("##") for sentence in sentences(store))


def test_a_long_line_is_cut_only_between_sentences(write, build, prose, sentences):
    text = prose(3000)
    assert sentences(build(write("a.txt", text))) == [
        f"{part}." for part in text.lower()[:-1].split(". ")
    ]


def test_ids_above_65535_are_read_back_exactly(write, build, tokenizer, tmp_path):
    shutil.copytree(tokenizer.path, tmp_path / "large")
    spec = json.loads((tokenizer.path / "tokenizer.json").read_bytes())
    spec["model"]["vocab"] |= {f"w{id_}": id_ for id_ in range(tokenizer.size, 70_000)}
    (tmp_path / "large/tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")
    store = build(write("a.txt", "w65535 w65536 w69999"), tokenizer=Tokenizer(tmp_path / "large"))
    assert store.tokens.tolist() == [65535, 65536, 69999]


def test_places_above_32_bits_are_read_back_exactly(write, build):
    store, far = build(write("a.txt", "River stone.")), 2**32 + 5
    with (store.path / "parts" / "hole").open("wb") as hole:
        hole.truncate(3 * far)
    listed = np.fromfile(store.path / "parts.bin", PART_LIST)
    tokens, _ = join_parts(
        store.path, np.append(np.array([("hole", 3 * far, far)], PART_LIST), listed), 300
    )
    assert tokens[far - 1 :].tolist() == [0, *store.tokens.tolist()]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def refusing(forbidden, open_file):
    def opened(path, *arguments, **options):
        assert path.resolve() != forbidden
        return open_file(path, *arguments, **options)

    return opened


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(write, build, sentences):
    path = write("a.txt", "River stone.")
    build(path)
    stat = path.stat()
    write("a.txt", "River xxxxx.")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert sentences(build(path)) == ["river xxxxx."]


def test_a_cached_store_of_either_version_is_found_by_its_key(write, build, tmp_path):
    cache, path = tmp_path / "cache", write("a.txt", "River stone.")
    new = build(path)
    path.unlink()
    released = Path(__file__).parents[1] / "fixtures/format-1/store"
    old = Store(shutil.copytree(released, cache / "stores/old"))
    assert find_store(new.key[:12], cache).path == new.path
    assert find_store(old.key[:12], cache).path == old.path
    assert find_store("0" * 12, cache) is None
    os.truncate(next((new.path / "parts").iterdir()), 2)
    assert find_store(new.key[:12], cache) is None


def test_a_damaged_store_that_holds_a_users_file_is_not_deleted(write, build):
    path = write("a.txt", "River stone.")
    folder = build(path).path
    (folder / "notes.txt").write_bytes(b"mine")
    os.truncate(folder / "offsets.bin", 2)
    with pytest.raises(UserError, match=r"notes\.txt"):
        build(path)
    assert (folder / "notes.txt").read_bytes() == b"mine"


def test_a_warm_start_reads_no_text_and_writes_nothing(write, tokenizer, tmp_path, monkeypatch):
    class RunSettings(ReadSettings):
        lr: float

    path, cache = write("a.txt", "River stone."), tmp_path / "cache"
    first, built = prepare([str(path)], tokenizer, RunSettings(lr=1), cache)
    assert built
    monkeypatch.setattr(Path, "open", refusing(path, Path.open))
    before = snapshot(cache)
    monkeypatch.chdir(path.parent)
    again, built = prepare(["a.txt"], tokenizer, RunSettings(lr=2), cache)
    assert (again.path, built) == (first.path, False)
    assert snapshot(cache) == before


def test_the_cache_follows_content_tokenizer_and_settings(write, build, tokenizer, tmp_path):
    path = write("a.txt", "River stone meadow. Window garden.")
    first = build(path)
    assert build(write("moved/b.txt", path.read_bytes())).path == first.path

    shutil.copytree(tokenizer.path, tmp_path / "cased")
    spec = tmp_path / "cased/tokenizer.json"
    spec.write_bytes(spec.read_bytes().replace(b'"lowercase": true', b'"lowercase": false'))
    others = [
        build(path, presplit_sentences=True),
        build(path, tokenizer=Tokenizer(tmp_path / "cased")),
        build(path, tokenizer=train_tokenizer([str(path)], ReadSettings(), 60, tmp_path)),
        build(write("a.txt", "River stone. Garden.")),
    ]
    assert (
        len({store.path for store in [first, *others]})
        == len({store.key for store in [first, *others]})
        == 5
    )


def test_a_file_that_changes_during_the_build_is_not_cached(write, build, monkeypatch):
    path, batched = write("a.txt", "River."), parts._batched
    monkeypatch.setattr(
        parts, "_batched", lambda text: write("a.txt", "River stone.") and batched(text)
    )
    with pytest.raises(UserError, match=r"a\.txt changed while it was read"):
        build(path)
    monkeypatch.undo()
    assert len(build(write("b.txt", "River.")).tokens) == 2


def test_a_copied_store_stands_alone(write, build, tokenizer, tmp_path):
    path = write("a.txt", "River stone.")
    other = train_tokenizer([str(path)], ReadSettings(), 60, tmp_path)
    original = build(path)
    copy = shutil.copytree(original.path, tmp_path / "copy")
    shutil.rmtree(tmp_path / "cache")
    assert is_store(copy) and not is_store(path.parent)
    with pytest.raises(UserError, match="by itself"):
        build(copy, path)
    path.unlink()
    store = build(copy)
    assert (store.key, store.tokenizer.key) == (original.key, tokenizer.key)
    assert store.tokenizer.decode(store.tokens) == "river stone."
    with pytest.raises(UserError, match="another tokenizer"):
        build(copy, tokenizer=other)


@pytest.mark.parametrize("name", ["parts/*", "parts.bin", "offsets.bin", "store.json"])
def test_a_truncated_store_is_named_and_the_cache_rebuilds_it(write, build, caplog, name):
    path = write("a.txt", "River stone.")
    folder = build(path).path
    name = (damaged := next(folder.glob(name))).name
    os.truncate(damaged, 2)
    with pytest.raises(Damaged, match=name):
        build(folder)
    assert len(build(path).tokens) == 3
    assert name in caplog.text


def test_a_newer_format_is_refused(write, build):
    manifest = build(write("a.txt", "River.")).path / "store.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_bytes()) | {"format_version": 99}), encoding="utf-8"
    )
    with pytest.raises(UserError, match="format version 99"):
        Store(manifest.parent)


def test_the_demo_corpus_is_hundreds_of_different_documents_of_several_sentences(build):
    store = build("builtin:python-docs")
    facts = store.summary()
    assert len(set(store.hashes.tolist())) == facts["documents"] > 300
    assert facts["sentences"] > 10 * facts["documents"]
