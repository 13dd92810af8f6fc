"""Search: rank a collection's documents for each query, as the `search` command does.

Nothing is trained. An answer maps a method to the ids of the query's best documents, best first.
The method that is scored is `fused`, and `dense` uses the vectors alone. A document has the score
of its best passage. The metrics are trec_eval's.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from backbones.kinds.base import Answers, Kind, Reference
from data_utils.labelled.collection import Collection, Queries, beir_files, read_beir, read_plain
from data_utils.labelled.splits import Split, TaskData
from data_utils.labelled.writing import write_table
from data_utils.readers.options import ExtraTask
from data_utils.support.files import cache_root

if TYPE_CHECKING:
    import torch

    from backbones.text_encoder import TextEncoder

DEPTH = 100  # The documents in an answer.
TOP = 10
DISCOUNTS = 1 / np.log2(np.arange(TOP) + 2)
FUSED, DENSE = "fused", "dense"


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
        self,
        folder: Path,
        device: "torch.device",
        precision: str,
        max_length: int | str = "auto",
        cache_dir: str | None = None,
    ) -> Callable[[Split], Answers]:
        from backbones.embedder import Embedder

        embedder = Embedder(folder, device, precision)
        if isinstance(max_length, int):
            embedder.most_tokens = min(embedder.most_tokens, max_length)
        return partial(self.answer, embedder, cache_dir=str(cache_root(cache_dir)))

    def answer(
        self, embedder: "TextEncoder", split: Split, cache_dir: str | None = None
    ) -> Answers:
        """Rank for each query. Without a `cache_dir`, the index is not kept."""
        from backbones.retrieval import SearchIndex, query_vectors

        assert isinstance(split, Queries)
        queries = [text for (text,) in split.texts]
        vectors = query_vectors(embedder, queries)
        if not np.isfinite(vectors).all():
            return [None] * len(queries)
        with TemporaryDirectory() as scratch:
            index = SearchIndex.build(embedder, split.source.documents, cache_dir or scratch)
        ranker = _DocumentRanker(split.source, index.owners)
        return [
            {
                FUSED: ranker.best(index.scores(query, vector, ranker.rows_of(own_id)), own_id),
                DENSE: ranker.best(index.vectors @ vector, own_id) if vector.any() else [],
            }
            for query, vector, own_id in zip(queries, vectors, split.own_ids, strict=True)
        ]

    def references(self, data: TaskData, refit_on: Split | None = None) -> dict[str, Reference]:
        from data_utils.lexical import LexicalIndex

        collection = data.dev[data.task.name].source
        lexical = cache(lambda: LexicalIndex.of_texts(item.text for item in collection.documents))

        def bm25(split: Split, _: Answers) -> Answers:
            """Rank documents, and not their passages, as published figures for BM25 do."""
            assert isinstance(split, Queries)
            ranker = _DocumentRanker(collection, slice(None))
            scores = (lexical().bm25(lexical().count(texts))[0] for texts in split.texts)
            return [
                {FUSED: ranker.best(np.where(row > 0, row, -np.inf), own_id)}
                for row, own_id in zip(scores, split.own_ids, strict=True)
            ]

        def of_model(method: str) -> Reference:
            return lambda _, answers: [answer and {FUSED: answer[method]} for answer in answers]

        return {"bm25": bm25, DENSE: of_model(DENSE), FUSED: of_model(FUSED)}

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        rows = []
        for grades, answer in zip(gold, answers, strict=True):
            gains = np.array([grades.get(name, 0) for name in answer[FUSED]])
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
            for rank, name in enumerate(answer[FUSED][:TOP] if answer else [], 1)
        ]
        names = ("query", "rank", "document", "grade")
        return write_table(stem, {name: [row[at] for row in rows] for at, name in enumerate(names)})

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        return {"documents": len(split.source.ids)}


class _DocumentRanker:
    """Turns scores into rankings of ids. `owners` has the index of the document of each score."""

    def __init__(self, collection: Collection, owners: np.ndarray | slice) -> None:
        self.ids = collection.ids
        self.numbers: dict[str | None, int] = {name: at for at, name in enumerate(self.ids)}
        self.owners = np.array([self.numbers[item.id] for item in collection.documents])[owners]

    def rows_of(self, name: str | None) -> np.ndarray:
        return self.owners == self.numbers.get(name, -1)

    def best(self, scores: np.ndarray, excluded: str | None) -> list[str]:
        from backbones.retrieval import best_first

        by_id = np.full(len(self.ids), -np.inf, scores.dtype)
        np.maximum.at(by_id, self.owners, np.where(self.rows_of(excluded), -np.inf, scores))
        return [self.ids[number] for number in best_first(by_id, DEPTH)]


def _dcg(gains: np.ndarray) -> float:
    return float(gains[:TOP] @ DISCOUNTS[: len(gains)])
