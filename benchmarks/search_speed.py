"""Time a query against the bare matrix product and the query's encoding, on made-up passages.

python benchmarks/search_speed.py --passages 100000 1000000
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from backbones.retrieval import SearchIndex
from data_utils.lexical import stems
from data_utils.searchable import SearchDocument
from data_utils.support import console
from pretrain.serving.search import Searcher

QUERY = "which law governs the agreement if a party moves abroad"
VOCABULARY, STEMS_PER_PASSAGE = 200_000, 100
REPEATS = 30


def made_up_index(count: int, width: int) -> SearchIndex:
    """Return an index of random vectors, and of words that follow Zipf's law.

    The query's words range from one of the commonest, which most passages hold, to a rare one.
    """
    random = np.random.default_rng(0)
    words = [f"w{rank}" for rank in range(VOCABULARY)]
    for number, stem in enumerate(stems(QUERY)):
        words[3 ** (number + 1)] = stem
    ranks = VOCABULARY ** random.random(count * STEMS_PER_PASSAGE, np.float32)
    drawn = pa.array(words, pa.large_string()).take(ranks.astype(np.int32) - 1)
    lists = pa.LargeListArray.from_arrays(np.arange(count + 1) * STEMS_PER_PASSAGE, drawn)
    texts = pa.repeat(pa.scalar("text " * 180, pa.large_string()), count)
    passages = pa.table({"document": np.arange(count), "text": texts, "stems": lists})
    vectors = random.random((count, width), np.float32)
    vectors -= 0.5
    documents = [SearchDocument("made-up", str(number), "") for number in range(count)]
    return SearchIndex(documents, passages, vectors)


def megabytes(index: SearchIndex) -> float:
    """Return the size of the index's arrays."""
    matrices = [part for part in vars(index.lexical).values() if hasattr(part, "indptr")]
    arrays = [array for part in matrices for array in (part.data, part.indices, part.indptr)]
    return sum(array.nbytes for array in [*arrays, index.vectors, index.texts, index.owners]) / 1e6


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """Return the median time of each call. They take turns, so that noise affects all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(REPEATS):
        for call, own in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            own.append(1000 * (time.perf_counter() - began))
    return list(map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "one.txt").write_text(QUERY, encoding="utf-8")
        searcher = Searcher(options.model, [f"{scratch}/one.txt"], "cpu")

    def bare() -> np.ndarray:
        return searcher.index.vectors @ searcher.embedder.encode([QUERY], "query")[0]

    rows = []
    for count in options.passages:
        searcher.index = made_up_index(count, searcher.index.vectors.shape[1])
        floor, ours = milliseconds(bare, lambda: searcher.search(QUERY))
        figures = [f"{floor:.1f}", f"{ours:.1f}", f"{ours / floor:.2f}"]
        rows.append([f"{count:,}", *figures, f"{megabytes(searcher.index):,.0f}"])
    header = ["Passages", "Product and encoding, ms", "search, ms", "Ratio", "Index, MB"]
    print(console.table(header, rows))


if __name__ == "__main__":
    main()
