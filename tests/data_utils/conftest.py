"""A small corpus, a tokenizer for it, and ways to see what a file is read as."""

import random
from itertools import pairwise

import numpy as np
import pytest

from data_utils.prepare import prepare, train_tokenizer
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.store import SENTENCE_START

WORDS = [
    "river",
    "stone",
    "lantern",
    "harbour",
    "window",
    "meadow",
    "copper",
    "thunder",
    "village",
    "winter",
    "garden",
]


@pytest.fixture(scope="session")
def prose():
    """A function that makes up so many sentences, as one line."""

    def make(sentences, seed=0):
        rng = random.Random(seed)
        return " ".join(
            " ".join(rng.choices(WORDS, k=rng.randint(4, 12))).capitalize() + "."
            for _ in range(sentences)
        )

    return make


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, prose):
    folder = tmp_path_factory.mktemp("tokenizer")
    alphabet = " ".join(f"{letter} a{letter}" for letter in map(chr, range(33, 127)))
    documents = [*(prose(10, seed) for seed in range(20)), f"{alphabet} ß “ ” 中 文 。"]
    (folder / "text.txt").write_text("\n\n".join(documents), encoding="utf-8")
    return train_tokenizer([str(folder / "text.txt")], ReadSettings(), 300, folder)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / "corpus" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def build(tmp_path, tokenizer):
    def build(*paths, workers=1, tokenizer=tokenizer, **settings):
        return prepare(
            list(map(str, paths)), tokenizer, ReadSettings(**settings), tmp_path / "cache", workers
        )[0]

    return build


@pytest.fixture
def read(write):
    """Writes a file and gives its documents, each as a list of paragraphs."""

    def read(name, content, **settings):
        documents = []
        for opens, text in read_paragraphs(
            InputFile(write(name, content), ReadSettings(**settings))
        ):
            if opens:
                documents.append([])
            documents[-1].append(" ".join(text.split()))
        return documents

    return read


@pytest.fixture(scope="session")
def sentences():
    """A function from a store to its sentences, decoded, in file order."""

    def sentences(store):
        bounds = [*np.flatnonzero(store.flags & SENTENCE_START), len(store.tokens)]
        return [store.tokenizer.decode(store.tokens[start:end]) for start, end in pairwise(bounds)]

    return sentences
