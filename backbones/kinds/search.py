"""Search: a model's vectors rank a collection's documents for each query. Nothing is trained.

An answer lists the ids of a query's best documents, best first. The metrics are trec_eval's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from backbones.kinds.base import Answers, Kind, Reference
from data_utils.labelled.collection import Queries, beir_files, read_beir, read_plain
from data_utils.labelled.splits import Split, TaskData
from data_utils.labelled.writing import write_table
from data_utils.readers.options import ExtraTask

if TYPE_CHECKING:
    import torch

    from backbones.embedder import Embedder

DEPTH = 100  # The documents in an answer.
TOP = 10
DISCOUNTS = 1 / np.log2(np.arange(TOP) + 2)
FUSION_OFFSET = 60  # The constant of reciprocal rank fusion (Cormack et al., 2009).


class Search(Kind):
    name = "search"
    reported = ("ndcg@10", "recall@100", "mrr@10")
    uncounted = ("recall@100", "mrr@10")
    fine_tunes = False

    @classmethod
    def read(
        cls, name: str, paths: Mapping[str, Path], options: ExtraTask, trains: bool
    ) -> TaskData:
        folder = Path(options.folder).expanduser() if options.folder else None
        if folder and beir_files(folder):
            return cls.from_files(name, read_beir(folder, paths, options.reading))
        return cls.from_files(name, read_plain(paths, options))

    def load_answerer(
        self, folder: Path, device: "torch.device", precision: str, max_length: int | str = "auto"
    ) -> Callable[[Split], Answers]:
        from backbones.embedder import CachingEmbedder

        embedder = CachingEmbedder(folder, device, precision)
        if isinstance(max_length, int):
            embedder.max_length = min(embedder.max_length, max_length)
        return partial(self.answer, embedder)

    def answer(self, embedder: "Embedder", split: Split) -> Answers:
        """A document that is read in several windows has the score of its best."""
        collection = split.source
        queries = embedder.comparable(embedder.encode([text for (text,) in split.texts], "query"))
        if not np.isfinite(queries).all():
            return [None] * len(queries)

        def scores(texts: list[str]) -> np.ndarray:
            windows = embedder.passages(texts)
            vectors = embedder.encode_ids([window for some in windows for window in some])
            firsts = np.cumsum([0, *map(len, windows[:-1])])
            progress.update(len(texts))
            return np.maximum.reduceat(queries @ embedder.comparable(vectors).T, firsts, axis=1)

        with tqdm(None, "Encoding", len(collection.ids), leave=False, disable=None) as progress:
            return best_documents(map(scores, collection.pieces()), collection.ids, _own_ids(split))

    def references(self, data: TaskData) -> dict[str, Reference]:
        found: dict[str, Answers] = {}

        def bm25(split: Split, _: Answers) -> Answers:
            from data_utils.lexical import bm25_in_pieces

            if split.digest not in found:
                pieces = bm25_in_pieces([text for (text,) in split.texts], split.source.pieces)
                matches = (np.where(scores > 0, scores, -np.inf) for scores in pieces)
                found[split.digest] = best_documents(matches, split.source.ids, _own_ids(split))
            return found[split.digest]

        def fused(split: Split, answers: Answers) -> Answers:
            return list(map(_fuse, bm25(split, answers), answers))

        return {"bm25": bm25, "fused": fused}

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        rows = []
        for grades, answer in zip(gold, answers, strict=True):
            gains = np.array([grades.get(name, 0) for name in answer[:DEPTH]])
            ideal = np.sort(list(grades.values()))[::-1]
            hits = np.flatnonzero(gains)
            reciprocal_rank = 1 / (hits[0] + 1) if len(hits) and hits[0] < TOP else 0
            rows.append([_dcg(gains) / _dcg(ideal), len(hits) / len(grades), reciprocal_rank, 1])
        return np.array(rows)

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        queries = np.maximum(sums[..., -1], 1)
        return {name: sums[..., column] / queries for column, name in enumerate(self.reported)}

    def write(self, stem: Path, split: Split, answers: Answers) -> Path:
        rows = [
            (query, rank, name, grades.get(name, 0))
            for (query,), grades, answer in zip(split.texts, split.labels, answers, strict=True)
            for rank, name in enumerate((answer or [])[:TOP], 1)
        ]
        names = ("query", "rank", "document", "grade")
        return write_table(stem, {name: [row[at] for row in rows] for at, name in enumerate(names)})

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        return {"documents": len(split.source.ids)}


def best_documents(
    pieces: Iterable[np.ndarray], ids: Sequence[str], excluded: Sequence[str | None] = ()
) -> Answers:
    """Return each query's best documents, from pieces of scores shaped (queries, documents).

    A score of minus infinity means no match. Of equal scores the higher id comes first, as in
    trec_eval, so the order of the corpus's file decides nothing. `excluded` may name a document
    for each query to leave out.
    """
    by_id = sorted(range(len(ids)), key=ids.__getitem__, reverse=True)
    places = np.argsort(by_id)
    scores: np.ndarray = np.empty((0, 0))
    best: np.ndarray = np.empty((0, 0), int)
    done = 0
    for piece in pieces:
        new = np.broadcast_to(places[done : done + piece.shape[1]], piece.shape)
        scores, best = (
            (np.hstack([scores, piece]), np.hstack([best, new])) if done else (piece, new)
        )
        order = np.lexsort((best, -scores))[:, : DEPTH + 1]
        scores, best = (np.take_along_axis(values, order, 1) for values in (scores, best))
        done += piece.shape[1]
    matched = (row[row_scores > -np.inf] for row, row_scores in zip(best, scores, strict=True))
    rankings = ([ids[by_id[place]] for place in row] for row in matched)
    pairs = zip_longest(rankings, excluded)
    return [[name for name in ranking if name != own][:DEPTH] for ranking, own in pairs]


def _own_ids(split: Split) -> Sequence[str | None]:
    return split.own_ids if isinstance(split, Queries) else ()


def _dcg(gains: np.ndarray) -> float:
    return float(gains[:TOP] @ DISCOUNTS[: len(gains)])


def _fuse(*rankings: list[str] | None) -> list[str]:
    scores: dict[str, float] = defaultdict(float)
    for ranking in rankings:
        for rank, name in enumerate(ranking or [], 1):
            scores[name] += 1 / (FUSION_OFFSET + rank)
    return sorted(scores, key=lambda name: (scores[name], name), reverse=True)[:DEPTH]
