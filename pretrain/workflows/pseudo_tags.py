"""Self-training for tagging: unlabelled sentences, and the tags that they are trained on.

A tagger gains little from its own answers. So they are averaged with those of a model that reads
only a word's spelling, whose mistakes are different (co-training; Blum and Mitchell, 1998).
"""

import sys
from collections.abc import Iterator
from itertools import chain

import numpy as np
from more_itertools import split_after
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from backbones.encoding.rows import Tokenization
from backbones.kinds import Kind, kind_of
from data_utils.building.corpus_files import CorpusFiles
from data_utils.labelled.seen import are_copies
from data_utils.labelled.splits import Split, TaskData, Texts
from pretrain.planning.settings import Settings
from pretrain.storage.classifier_rows import StoredRow
from pretrain.workflows.classifier_inputs import sample_unlabelled, within_budget

SENTENCE_ENDS = set(".!?。！？")
TEMPERATURE = 2.0  # A tagger that was trained on few labels is overconfident.
SPELLING_WEIGHT = 0.4  # It must stay below half, or the spelling could overrule a certain tagger.


def unlabelled_sentences(
    data: TaskData, settings: Settings, tokenization: Tokenization
) -> list[tuple[str, ...]]:
    """Sample the unlabelled rows and `train_data`, as words, up to `unlabelled_tokens`."""
    assert data.train
    kind, longest = kind_of(data.task), max(map(len, data.train.texts))

    def sentences() -> Iterator[StoredRow]:
        texts = map(" ".join, data.unlabelled.texts if data.unlabelled else ())
        for text in chain(texts, _paragraphs(settings)):
            words = kind.texts_of([text])
            is_long = len(words) > longest
            for part in split_after(words, SENTENCE_ENDS.__contains__) if is_long else [words]:
                yield StoredRow(" ".join(part), None, "unlabelled", {})

    rows = sample_unlabelled(sentences(), settings.unlabelled_tokens)
    sample = [tuple(row.text.split()) for row in rows]
    known = [data.train, *data.dev.values(), *data.test.values()]
    copies = are_copies(sample, [words for split in known for words in split.texts])
    sample = [words for words, is_copy in zip(sample, copies, strict=True) if not is_copy]
    sizes = (len(tokenization.tokenizer.tokenize(" ".join(words))) for words in sample)
    return within_budget(sample, sizes, settings.unlabelled_tokens)


def _paragraphs(settings: Settings) -> Iterator[str]:
    if settings.train_data and settings.unlabelled_tokens:
        corpus = CorpusFiles(list(settings.train_data), settings, settings.cache_dir)
        yield from (text for _, text in corpus.paragraphs("Sampling text", sys.maxsize))


def pseudo_tags(kind: Kind, labelled: Split, sentences: Texts, logits: np.ndarray) -> list[str]:
    """Return each sentence's tags, given a tagger's `logits` for all their words.

    The tagger and the spelling model together choose a word's type of entity. The tagger alone
    chooses whether the word begins that entity.
    """
    _, type_of_tag = np.unique([tag[1:] for tag in kind.labels], return_inverse=True)
    tag_probabilities = softmax(logits / TEMPERATURE, axis=1)
    types = tag_probabilities @ np.eye(type_of_tag.max() + 1, dtype=np.float32)[type_of_tag]

    numbers: dict[str, int] = {}
    known, asked = (
        np.array([numbers.setdefault(word.lower(), len(numbers)) for row in rows for word in row])
        for rows in (labelled.texts, sentences)
    )
    spellings = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), min_df=2)
    features = spellings.fit_transform(numbers)
    # A word counts once for each type that it has, however common it is.
    gold = type_of_tag[kind.targets(labelled.labels)[::2]]
    words, gold = np.unique([known, gold], axis=1)
    model = LogisticRegression(C=10, class_weight="balanced", max_iter=300)
    by_spelling = model.fit(features[words], gold).predict_proba(features)[asked]
    types *= 1 - SPELLING_WEIGHT
    types[:, model.classes_] += SPELLING_WEIGHT * by_spelling

    has_best_type = type_of_tag == types.argmax(1, keepdims=True)
    return kind.decode(tag_probabilities + has_best_type, sentences)
