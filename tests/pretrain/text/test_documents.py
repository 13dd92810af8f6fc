"""A corpus that leaves out the documents of another."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.text.documents import Corpus


def store_of(hashes, lengths):
    """Each token is its place in the stream."""
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
    tokens = np.arange(offsets[-1], dtype=np.int32)
    return SimpleNamespace(
        hashes=np.array(hashes, np.uint64),
        offsets=offsets,
        starts=offsets,
        tokens=tokens,
        flags=tokens,
    )


def shape(segments):
    return [
        (segment.document.key, len(segment.document), segment.start, segment.stop)
        for segment in segments
    ]


HASHES = st.lists(st.integers(0, 25), min_size=1, max_size=30).map(sorted)


@given(HASHES, HASHES, HASHES, st.data())
def test_its_rows_are_those_of_a_store_that_never_held_them(ours, theirs, spared, data):
    def whole(hashes):
        return Corpus(store_of(hashes, [3 + 7 * value % 23 for value in hashes]))

    store, first = whole(ours).store, data.draw(st.integers(0, len(ours) - 1))
    found = Corpus(store, int(store.offsets[first])).without(
        [whole(theirs).without([whole(spared)])]
    )
    kept = [value for value in ours[first:] if value not in set(theirs) - set(spared)]
    assert (
        found.hashes.tolist()
        == kept
        == [found.document(number).key for number in range(found.documents)]
    )
    plain = whole(kept)
    assert found.tokens == plain.tokens
    for number in range(plain.window_count(16) if kept else 0):
        assert shape(found.window(number, 16)) == shape(plain.window(number, 16))
        assert shape([found.anywhere(np.random.default_rng(number))]) == shape(
            [plain.anywhere(np.random.default_rng(number))]
        )


def test_memory_follows_the_overlap():
    size = 2_000_000
    parent, stranger = (
        Corpus(store_of(np.arange(size) * 2 + odd, np.full(size, 2))) for odd in (0, 1)
    )
    child = Corpus(store_of(np.arange(60) * 2000, np.full(60, 2)))
    tracemalloc.start()
    rest = parent.without([child, stranger])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rest.documents == size - 60 and peak < size  # under a byte for each document
