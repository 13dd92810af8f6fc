"""Near copies fall on one side of a split. Each document's first word names its original."""

import random

import pytest

import pretrain
from data_utils.prepare import prepare, train_tokenizer
from data_utils.readers.reading import ReadSettings
from pretrain.batching.corpora import open_corpora
from pretrain.text.documents import Corpus
from pretrain.text.splitting import split

WORDS = [first + second for first in "bcdfghjklm" for second in "aeiou"]


def original(number):
    rng = random.Random(number)
    return " ".join(f"{number} {' '.join(rng.choices(WORDS, k=15))}." for _ in range(8))


def versions(number, count):
    return [f"{original(number)} {number} day {day}." for day in range(count)]


@pytest.fixture
def store_of(tmp_path):
    (tmp_path / "words.txt").write_text("\n\n".join(map(original, range(30))), encoding="utf-8")
    tokenizer = train_tokenizer([str(tmp_path / "words.txt")], ReadSettings(), 200, tmp_path)

    def build(documents):
        (tmp_path / "text.txt").write_text("\n".join(documents), encoding="utf-8")
        reading = ReadSettings(text_layout="lines")
        return prepare([str(tmp_path / "text.txt")], tokenizer, reading, tmp_path, 1)[0]

    return build


def sentences(corpus):
    decode = corpus.store.tokenizer.decode
    texts = [decode(corpus.document(number).tokens) for number in range(corpus.documents)]
    return {one.strip() for text in texts for one in text.split(".") if len(one) > 20}


def originals(corpus):
    return {sentence.split()[0] for sentence in sentences(corpus)}


def test_versions_of_a_document_stay_together_and_the_shares_hold(store_of):
    store = store_of([text for number in range(400) for text in versions(number, 3)])
    parts = split(store, [7, 2, 1])
    assert sum(part.tokens for part in parts) == len(store.tokens)
    assert sum(len(originals(part)) for part in parts) == 400
    assert [part.documents / 1200 for part in parts] == pytest.approx([0.7, 0.2, 0.1], abs=0.06)
    train, valid, _ = split(store, [7, 2, 1], near_copies=False)
    assert originals(train) & originals(valid)


def test_without_near_copies_the_split_is_that_by_hash(store_of):
    store = store_of(map(original, range(100)))
    grouped, plain = (split(store, [8, 1, 1], near_copies=near) for near in (True, False))
    assert [part.indices.tolist() for part in grouped] == [part.indices.tolist() for part in plain]


@pytest.mark.parametrize("form", range(100, 108))
def test_a_form_that_makes_up_most_of_a_corpus_is_trained_on(store_of, form):
    train, valid, _ = split(store_of([*versions(form, 60), *map(original, range(20))]), [1, 1, 0])
    assert str(form) in originals(train) - originals(valid)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_documents_are_cut_at_a_sentence_that_no_copy_gives_away(store_of, count):
    store = store_of([text for number in range(count) for text in versions(number, 3)])
    train, valid, test = map(sentences, split(store, [6, 2, 2]))
    assert valid and test and len(train) + len(valid) + len(test) == 8 * count


def test_near_copies_of_another_corpus_are_left_out(store_of):
    trained = Corpus(store_of(map(original, range(10))))
    held_out = Corpus(store_of([text for number in range(5, 15) for text in versions(number, 1)]))
    assert originals(held_out.without([trained], near_copies=True)) == set(map(str, range(10, 15)))


def test_a_new_run_keeps_near_copies_together_and_an_earlier_one_keeps_its_split(store_of):
    store = store_of([text for number in range(40) for text in versions(number, 3)])
    settings = pretrain.load_settings(train_data=[str(store.path)], split="8,2", train_tokens="1M")

    def on_both_sides(corpora):
        [train], [valid] = corpora.train.values(), corpora.valid.values()
        return originals(train) & originals(valid)

    new = open_corpora(settings, store.tokenizer)
    assert not on_both_sides(new)
    earlier = new.spec.replace(groups_near_copies=False)
    assert on_both_sides(open_corpora(settings, store.tokenizer, earlier))
