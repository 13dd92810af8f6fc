"""A store without the passages that a task scores, against a store of the other text."""

import random

import numpy as np
import pytest

from data_utils import occurrences, passages
from data_utils.passages import found_in, scored_passages, without_ranges
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import load_tokenizer
from kit import save_tokenizer

ARRAYS = ("tokens", "flags", "hashes", "offsets", "document_frequency", "signatures", "groups")


def sentence(rng, length=24):
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(3, 7))) for _ in range(length)]
    return " ".join(words).capitalize() + "."


def without_passages(store, texts, cache_dir):
    ranges = scored_passages(store, texts, cache_dir)
    return without_ranges(store, ranges, cache_dir), len(ranges)


def text_of(documents):
    return "\n\n".join("\n".join(sentences) for sentences in documents if sentences)


@pytest.mark.parametrize("tokens_at_once", [700, 1 << 18])
def test_what_is_left_is_the_store_of_the_other_sentences(
    write, build, tmp_path, monkeypatch, tokens_at_once
):
    monkeypatch.setattr(occurrences, "CHUNK_TOKENS", tokens_at_once)
    monkeypatch.setattr(passages, "CHUNK_TOKENS", tokens_at_once)
    rng = random.Random(0)
    documents = [[sentence(rng) for _ in range(6)] for _ in range(12)]
    documents[8][1:3] = ["Many thanks!", f"Many thanks to {sentence(rng)}"]
    words = documents[3][2].split()
    scored = {
        documents[0][0]: [(0, 0)],
        documents[1][5].upper().replace(" ", " , "): [(1, 5)],
        " ".join(documents[2][3].split()[5:15]): [(2, 3)],
        " ".join([*words[:10], "changed", *words[11:]]): [(3, 2)],
        " ".join(documents[4]): [(4, place) for place in range(6)],
        " ".join(documents[5][1:3]): [(5, 1), (5, 2)],
        "many thanks": [(8, 1)],
        " ".join(documents[6][0].split()[:12]) + " " + sentence(rng, 12): [],
        " ".join(documents[7][0].split()[:4]): [],
        sentence(rng): [],
        "": [],
    }
    gone = {place for places in scored.values() for place in places}
    left = [
        [one for place, one in enumerate(sentences) if (number, place) not in gone]
        for number, sentences in enumerate(documents)
    ]
    store = build(write("all.txt", text_of(documents)), presplit_sentences=True)
    expected = build(write("left.txt", text_of(left)), presplit_sentences=True)

    rest, count = without_passages(store, scored, tmp_path)
    assert (rest.key, count) == (expected.key, 7)
    for name in ARRAYS:
        assert np.array_equal(getattr(rest, name), getattr(expected, name)), name
    assert found_in(store, list(scored), tmp_path) == set(range(7))
    assert found_in(rest, list(scored), tmp_path) == set()

    monkeypatch.setattr(passages, "find_occurrences", None)
    assert without_passages(store, reversed(scored), tmp_path)[0].path == rest.path


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_row_that_was_split_into_words_is_found_with_any_tokenizer(write, build, tmp_path, kind):
    rng = random.Random(1)
    hit = "The anti-clotting drug (heparin) was given twice, and bleeding stopped."
    documents = [[sentence(rng), hit, sentence(rng)], [sentence(rng)]]
    save_tokenizer(kind, documents, tmp_path / kind)
    tokenizer = load_tokenizer(tmp_path / kind, tmp_path)
    store = build(write("a.txt", text_of(documents)), tokenizer=tokenizer)
    row = "the anti - clotting drug ( heparin ) was given twice , and bleeding stopped ."
    rest, count = without_passages(store, [row], tmp_path)
    assert (count, rest.manifest.sentences) == (1, 3)
    assert "heparin" not in tokenizer.decode(rest.tokens)


def test_a_corpus_with_none_of_the_texts_stays_and_one_with_nothing_else_is_refused(
    write, build, tmp_path
):
    store = build(write("a.txt", "River stone."))
    for texts in ([], ["Garden."], [sentence(random.Random(0))]):
        assert without_passages(store, texts, tmp_path) == (store, 0)
    with pytest.raises(UserError, match="none is left"):
        without_passages(store, ["river stone"], tmp_path)
