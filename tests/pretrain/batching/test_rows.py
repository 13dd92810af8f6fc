"""Windows, splits and packing: every token is read, rows are full, and the stream depends
on nothing but the plan.
"""

import json
import shutil
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit import Rig
from pretrain import UserError
from pretrain.batching.prefetch import load_steps
from pretrain.text.documents import Corpus, permute
from pretrain.text.splitting import split


@pytest.fixture(scope="module")
def store(tiny):
    return next(iter(Rig.of(**tiny).data.batcher.corpora.values())).store


@given(st.integers(1, 700), st.text(max_size=5))
def test_permute_is_a_permutation(count, key):
    assert sorted(permute(index, count, key) for index in range(count)) == list(range(count))


@given(st.data(), st.integers(16, 300))
def test_the_windows_of_any_range_fit_a_row_and_cover_it_exactly(store, data, length):
    stream = np.concatenate(
        [store.tokens[s : s + n] for s, n in zip(store.starts, np.diff(store.offsets), strict=True)]
    )
    start = data.draw(st.integers(0, len(stream) - 1))
    corpus = Corpus(store, start, stop := data.draw(st.integers(start + 1, len(stream))))
    windows = [corpus.window(number, length) for number in range(corpus.window_count(length))]
    used = [sum(len(segment) + 2 for segment in window) for window in windows]
    assert all(length - 2 <= size <= length for size in used[:-1]) and 0 < used[-1] <= length
    assert (
        np.concatenate([s.tokens for window in windows for s in window]).tolist()
        == stream[start:stop].tolist()
    )


def test_each_pass_reads_every_window_in_a_new_order_with_new_masks(tiny):
    rig = Rig.of(**tiny)
    (corpus,) = rig.data.batcher.corpora.values()
    count = corpus.window_count(tiny["seq_length"])
    rows = list(islice(rig.rows(1000), 2 * count))
    places = [
        tuple((s.document.key, s.start) for example in row for s in example.segments)
        for row in rows
    ]
    assert len(set(places[:count])) == count and set(places[:count]) == set(places[count:])
    assert places[:count] != places[count:]
    masks = {(place, row[0].free.tobytes()) for place, row in zip(places, rows, strict=True)}
    assert len(masks) > 1.9 * count


@pytest.mark.parametrize("shares", [[99, 1, 0], [8, 1, 1], [999, 1, 1], [1, 0, 0]])
def test_no_document_is_on_two_sides(store, shares):
    parts = split(store, shares)
    sides = [[part.document(number).key for number in range(part.documents)] for part in parts]
    assert sorted(key for side in sides for key in side) == store.hashes.tolist()
    assert all(
        len(side) >= 2 if share else not side for side, share in zip(sides, shares, strict=True)
    )


def test_held_out_documents_that_are_also_trained_on_are_not_scored(tiny, documents, tmp_path):
    new = kit.telltale_documents(5, seed=9)
    mixed = kit.write_corpus(tmp_path / "mixed.txt", documents[:4] + new)
    valid = Rig.of(**tiny | {"split": None, "valid_data": {"news": mixed}}).data.valid
    texts = {
        valid["news"].document(number).tokens.tobytes() for number in range(valid["news"].documents)
    }
    tokenizer = valid["news"].store.tokenizer
    assert list(valid) == ["news"]
    assert texts == {tokenizer.encode(" ".join(one))[0].astype(np.uint16).tobytes() for one in new}
    with pytest.raises(UserError, match="also in train_data"):
        Rig.of(**tiny | {"split": None, "valid_data": tiny["train_data"]})


def test_a_later_corpus_that_includes_an_earlier_one_keeps_its_documents_on_their_sides(
    tiny, tmp_path
):
    more = [
        tiny["train_data"],
        kit.write_corpus(tmp_path / "more.txt", kit.telltale_documents(200, seed=3)),
    ]
    stages = [{"tasks": {"mlm": 1}}, {"tasks": {"mlm": 1}, "train_data": more}]
    data = Rig.of(**tiny | {"split": "9999,1"}, stages=stages).data
    trained, held_out = (
        {part.document(number).key for part in parts.values() for number in range(part.documents)}
        for parts in (data.batcher.corpora, data.valid)
    )
    assert not trained & held_out and len(trained | held_out) == 260


def test_a_held_out_file_is_labelled_with_the_training_idf(tiny, tmp_path):
    lone = kit.write_corpus(tmp_path / "lone.txt", kit.telltale_documents(1, (20, 20), seed=7))
    run = kit.train(tmp_path / "run", **tiny, modes="tf_idf", valid_data=lone, train_tokens=1)
    assert (
        kit.metrics(run)[-1]["set"] == "valid"
        and kit.metrics(run)[-1]["metrics"]["tf_idf"]["baseline"] > 1
    )


@pytest.mark.parametrize("modes", ["mlm", "rg"])
def test_rows_follow_the_corpus_weights(tiny, tmp_path, modes):
    other = kit.write_corpus(tmp_path / "other.txt", kit.telltale_documents(30, seed=1))
    rig = Rig.of(**tiny | {"train_data": {tiny["train_data"]: 1, other: 1}, "modes": modes})
    counts = Counter(row[0].segments[0].document.store.key for row in rig.rows(100))
    assert [count / 800 for count in counts.values()] == pytest.approx([0.5, 0.5], abs=0.07)


def test_the_stream_is_the_same_for_any_workers_ranks_and_starting_step(tiny):
    values = tiny | {"modes": "rg,so,tc,tf_idf", "alternating": True, "train_tokens": 9 * kit.STEP}

    def stream(first=0, rank=0, ranks=1, workers=0, **changes):
        rig = Rig.of(**values | changes)
        steps = load_steps(rig.data.batcher, rig.plan, first, rank, ranks, workers)
        return [[row for batch in batches for row in batch.ids.tolist()] for _, batches in steps]

    whole = stream()
    assert stream(first=2, workers=3) == whole[2:]
    shares = [stream(rank=rank, ranks=3, micro_batch_size=1) for rank in range(3)]
    assert [a + b + c for a, b, c in zip(*shares, strict=True)] == whole
    assert stream(seed=5) != whole


def test_a_late_step_is_built_without_the_earlier_ones(tiny):
    rig = Rig.of(**tiny, train_tokens=10**15)
    with closing(load_steps(rig.data.batcher, rig.plan, 10**12, 0, 1, 0)) as steps:
        step, (batch,) = next(steps)
    assert (step.number, batch.ids.shape) == (10**12, (8, 48))


def test_single_sentences_serve_mlm_but_a_late_pair_task_is_refused_at_once(
    tiny, tmp_path, command
):
    lonely = kit.write_corpus(tmp_path / "lonely.txt", kit.telltale_documents(20, (1, 1)))
    values = tiny | {"train_data": lonely, "text_layout": "blocks", "save": tmp_path / "run"}
    config = kit.write_config(
        tmp_path / "a.yaml", **values, stages=[{"tasks": {"mlm": 400}}, {"tasks": {"so": 400}}]
    )
    status, _, err = command("--config", config)
    assert status == 2 and all(word in err for word in ("so needs", "two sentences", "text_layout"))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    assert command("--config", config, "--stages", "[{tasks: {mlm: 400}}]")[0] == 0


def test_one_document_serves_so_but_not_nsp(tiny, tmp_path):
    values = tiny | {
        "train_data": kit.write_corpus(tmp_path / "one.txt", kit.telltale_documents(1, (60, 60)))
    }
    values |= {"text_layout": "file", "train_tokens": 2 * kit.STEP}
    run = kit.train(tmp_path / "run", **values, modes="so")
    assert set(kit.metrics(run, "valid")[-1]["loss"]) == {"mlm", "so"}
    with pytest.raises(UserError, match="nsp needs at least two documents"):
        Rig.of(**values, modes="nsp")
    with pytest.raises(UserError, match="tf_idf needs at least two documents"):
        Rig.of(**values, modes="tf_idf")


def test_a_copied_store_trains_with_the_text_gone(tiny, documents, tmp_path, command):
    values = tiny | {"train_data": kit.write_corpus(text := tmp_path / "text.txt", documents[:30])}
    config = kit.write_config(tmp_path / "a.yaml", **values)
    cold, warm = (
        json.loads(command("prepare", "--config", config, "--json", "--lr", lr)[1]) for lr in (1, 2)
    )
    assert (cold["built"], warm["built"], cold["documents"]) == (True, False, 30)
    assert cold["sentences"] == sum(map(len, documents[:30]))
    expected = [example.ids.tolist() for example in Rig.of(**values).examples(2)]
    text.unlink()
    copy = shutil.copytree(cold["path"], tmp_path / "copy")
    rig = Rig.of(**values | {"train_data": str(copy), "tokenizer": None})
    assert [example.ids.tolist() for example in rig.examples(2)] == expected


@pytest.mark.parametrize(
    "task", ["mlm", "so", "rg", "rg+so", "nsp", "psp", "sd", "reorder", "discourse"]
)
def test_wikipedia_rows_are_full(real_data, hub_model, task):
    tokenizer = str(hub_model("google/bert_uncased_L-2_H-128_A-2", weights=False))
    rig = Rig.of(
        train_data=str(real_data / "corpus/enwiki/AA/wiki_0[0-3]*"), tokenizer=tokenizer, modes=task
    )
    assert sum(map(len, rig.examples(20))) / (20 * 32 * 128) >= 0.97
