"""However a corpus is cut into parts, the store is the same; and only what is new is tokenised."""

import csv
import gzip
import io
import json
import os
import pickle
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_utils import store as stores
from data_utils.building import corpus_files, pieces, workers
from data_utils.prepare import find_store, prepare
from data_utils.readers.reading import ReadSettings
from data_utils.store import Store
from data_utils.support import joined
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer

RELEASED = Path(__file__).parents[1] / "fixtures/released-cache"
ARRAYS = (
    "tokens",
    "flags",
    "hashes",
    "starts",
    "offsets",
    "token_counts",
    "document_frequency",
    "signatures",
    "groups",
)


def table(texts):
    out = io.StringIO()
    csv.writer(out).writerows([("id", "text"), *enumerate(texts)])
    return out.getvalue()


def parquet(texts, rows):
    pq.write_table(pa.table({"text": texts}), out := io.BytesIO(), row_group_size=rows)
    return out.getvalue()


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


FORMS = {
    "blocks.txt": lambda texts: "\n \n\n".join(texts).replace("\n", "\r\n") + "\n" * 3000,
    "lines.txt": lambda texts: "\n".join(filter(None, texts)),
    "one-document.txt": lambda texts: "\n".join(filter(None, texts)).replace(". ", ".\n"),
    "one-line.txt": lambda texts: " ".join(texts * 3).replace("\n", " "),
    "wrapped.txt": lambda texts: "\n\n".join(textwrap.fill(text, 60) for text in texts),
    "utf16.txt": lambda texts: "\n\n".join(texts).encode("utf-16"),
    "wiki_00": lambda texts: "".join(f"<doc id=1>\n{text}\n</doc>\n" for text in texts),
    "wikitext": lambda texts: "".join(f" = Title = \n \n {text} \n = x = \n \n" for text in texts),
    "dense-wikitext": lambda texts: "".join(f" = Title = \n {text}. \n" for text in texts),
    "a.jsonl": json_lines,
    "a.jsonl.gz": lambda texts: gzip.compress(json_lines(texts).encode()),
    "wrapped.jsonl": lambda texts: json.dumps({"data": [{"text": text} for text in texts]}) + "\n",
    "a.json": json.dumps,
    "a.csv": table,
    "groups.parquet": lambda texts: parquet(texts * 2, 2),
    "one-group.parquet": lambda texts: parquet(texts, 1000),
    "a.conll": lambda texts: "\n".join(
        "".join(f"{word} O\n" for word in text.split()) for text in texts
    ),
}


@pytest.fixture
def made(monkeypatch):
    """The parts that have been made in this process."""
    names, write_part = [], workers.write_part
    monkeypatch.setattr(
        workers,
        "write_part",
        lambda path, *rest: names.append(path.name) or write_part(path, *rest),
    )
    return names


@pytest.fixture
def small_pieces(monkeypatch):
    return lambda: monkeypatch.setattr(pieces, "PIECE_BYTES", 1500)


def assert_same(one, other):
    assert one.key == other.key
    for name in ARRAYS:
        assert np.array_equal(getattr(one, name), getattr(other, name)), name
    facts = [
        store.manifest.model_dump(include=stores.COUNTS | {"sample"}) for store in (one, other)
    ]
    assert facts[0] == facts[1]


def disk_bytes(folder):
    return sum(
        {
            stat.st_ino: stat.st_size
            for stat in map(Path.stat, filter(Path.is_file, folder.rglob("*")))
        }.values()
    )


@pytest.mark.parametrize("name", FORMS)
def test_a_file_in_pieces_gives_the_store_of_the_whole(
    name, write, build, prose, tmp_path, small_pieces
):
    texts = [f"{prose(3, seed)}\n{prose(2, -seed)}" for seed in range(45)]
    texts[7], texts[20] = (
        "",
        "\n".join(prose(3, seed) for seed in range(50)),
    )  # none, and several pieces
    path = write(name, FORMS[name](texts))
    whole = build(path)
    (tmp_path / "cache").rename(tmp_path / "first")
    small_pieces()
    cut = build(path)
    assert whole.manifest.parts == 1 and cut.manifest.parts > 3
    assert_same(cut, whole)
    assert (cut.manifest.sources, cut.manifest.warnings) == (
        whole.manifest.sources,
        whole.manifest.warnings,
    )


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_bad_record_in_a_late_piece_is_named_by_its_line(
    write, build, prose, small_pieces, ending
):
    small_pieces()
    lines = json_lines(prose(2, seed) for seed in range(100)).split("\n")
    path = write("a.jsonl", ending.join([*lines[:80], "{broken", *lines[80:]]))
    with pytest.raises(UserError, match="line 81:"):
        build(path)
    facts = build(path, skip_bad_records=True).manifest
    assert (facts.documents, facts.skipped_records) == (
        100,
        1,
    ) and "a.jsonl, line 81:" in facts.warnings[0]


def test_only_what_is_new_is_tokenised_or_takes_room(
    write, build, prose, tmp_path, monkeypatch, made
):
    monkeypatch.setattr(corpus_files, "GROUP_BYTES", 20_000)
    for number in range(100):
        folder = write(f"{number:03}.txt", prose(120, number)).parent
    first = build(folder)
    assert 10 < len(made) < 50
    before, made[:] = disk_bytes(tmp_path / "cache"), []
    write("050-new.txt", prose(10))
    (folder / "099.txt").rename(folder / "099-renamed.txt")
    second = build(folder)
    assert 1 <= len(made) <= 2 and disk_bytes(tmp_path / "cache") < 1.3 * before

    shutil.rmtree(first.path)
    (tmp_path / "cache").rename(tmp_path / "first")
    monkeypatch.setattr(corpus_files, "GROUP_BYTES", 10**9)
    assert_same(Store(tmp_path / "first/stores" / second.path.name), build(folder))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv"])
def test_text_appended_to_a_large_file_costs_only_its_last_pieces(
    name, write, build, prose, small_pieces, made
):
    small_pieces()
    texts = [prose(4, seed) for seed in range(100)]
    assert build(write(name, FORMS[name](texts[:98]))).manifest.parts > 10
    made.clear()
    assert build(write(name, FORMS[name](texts))).manifest.documents == 100
    assert 1 <= len(made) <= 2


def test_equal_files_are_tokenised_once_and_hard_links_are_not_needed(
    write, build, prose, monkeypatch, made
):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(corpus_files, "GROUP_BYTES", 10)
    store = build(write("a.txt", prose(5)), write("b.txt", prose(5)))
    assert (
        len(made) == 1 and store.tokens.tolist() == store.tokenizer.encode(prose(5))[0].tolist() * 2
    )


def test_a_loose_part_that_is_cut_off_is_made_again(write, build, prose, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_files, "GROUP_BYTES", 10)
    good = write("a.txt", prose(5))
    with pytest.raises(UserError, match="line 1"):
        build(good, write("b.jsonl", "{broken record"))
    [loose] = (tmp_path / "cache/parts").glob("*/[!.]*")
    os.truncate(loose, 100)
    store = build(good)
    assert store.tokens.tolist() == store.tokenizer.encode(prose(5))[0].tolist()


def test_a_store_of_many_parts_keeps_few_files_open(write, build, prose, monkeypatch):
    import psutil

    monkeypatch.setattr(corpus_files, "GROUP_BYTES", 10)
    store = build(
        *(write(f"{number}.txt", prose(1, number)) for number in range(2 * stores.MAX_OPEN_PARTS))
    )
    before = psutil.Process().num_fds()
    held = [store.tokens[start : start + 3] for start in store.starts]
    assert len(held) == store.manifest.parts and psutil.Process().num_fds() <= before


def test_the_pool_of_each_rank_is_its_share_of_the_node(write, tokenizer, tmp_path, monkeypatch):
    sizes, run = [], workers._run
    monkeypatch.setattr(workers, "usable_cores", lambda: 32)
    monkeypatch.setattr(workers, "_run", lambda *given: sizes.append(given[-1]) or run(*given))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    prepare([str(write("a.txt", "River."))], tokenizer, ReadSettings(), tmp_path)
    assert sizes == [4]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=6), st.slices(20), st.slices(20))
def test_joined_arrays_slice_as_one(lengths, first, second):
    bounds = [0, *np.cumsum(lengths).tolist()]
    whole = np.arange(bounds[-1], dtype=np.uint16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joined, "LONGEST_COPY", 3)
        ours = joined.Joined(
            lambda number: whole[bounds[number] : bounds[number + 1]], bounds, whole.dtype
        )
        first = slice(first.start, first.stop)
        ours, theirs = ours[first], whole[first]
        assert ours[second].tolist() == theirs[second].tolist()
        assert list(ours) == [ours[at - len(ours)] for at in range(len(ours))] == theirs.tolist()
        assert np.array_equal(ours[np.arange(len(ours))[second]], theirs[second])
        assert np.array_equal(ours & 5, theirs & 5) and np.array_equal(
            pickle.loads(pickle.dumps(ours)), theirs
        )


def test_a_version_1_store_has_the_key_and_the_arrays_of_a_new_build(tmp_path):
    tokenizer = Tokenizer(RELEASED.parent / "format-1/store/tokenizer")
    paths = [str(RELEASED / "papers.jsonl")]
    new, _ = prepare(paths, tokenizer, ReadSettings(text_key="title"), tmp_path)
    old = find_store(new.key, RELEASED / "cache")
    assert (old.manifest.format_version, new.manifest.format_version) == (1, 2)
    assert_same(new, old)
