"""Teachers that rank an index's passages for each query. The rankings are cached on disk.

Each teacher's scores for a query are standardised over the passages, so that they can be summed.
"""

import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from backbones.embedder import Embedder
from backbones.model_folder import ModelFolder
from backbones.reranker import Reranker
from data_utils.lexical import LexicalIndex
from data_utils.support.files import build_once, cache_root, digest
from data_utils.tokenizing.tokenizer import WORDPIECE, Tokenizer
from pretrain.tasks.search.index import PassageIndex, Spans

log = logging.getLogger(__name__)

VERSION = 1  # The format of the cached arrays.
CANDIDATES = 32  # The passages kept for each query, besides its source passage.
RERANKED = 8  # How many of the top candidates a cross-encoder scores.
TEXTS_AT_ONCE = 256

Scorer = Callable[[slice], np.ndarray]  # Scores a slice of the queries, as (queries, passages).


class Ranking(NamedTuple):
    """Two (queries, 1 + candidates) arrays: the source passage, then the others, best first."""

    passages: np.ndarray
    scores: np.ndarray


class Teachers:
    """A weighted mix of teachers. `models` holds all those in `weights` except bm25 and lsa."""

    def __init__(
        self,
        index: PassageIndex,
        weights: Mapping[str, float],
        models: Mapping[str, Embedder | Reranker],
        tokenizer: Tokenizer,
        cache_dir: str | None,
    ) -> None:
        self.index = index
        self.weights = weights
        self.models = models
        self.tokenizer = tokenizer
        self.cache = cache_root(cache_dir) / "rankings"

    def ranking(self) -> Ranking:
        spans = [_key_of(self.index.passages), _key_of(self.index.queries)]
        models = {name: model.identity for name, model in self.models.items()}
        return Ranking(*self._cached([spans, sorted(self.weights.items()), models], self._rank))

    def vectors(self, embedder: Embedder, spans: Spans, role: str) -> np.ndarray:
        """Return the (spans, width) vectors. They are cached per store, so `extend` reuses them."""

        def of_store(part: Spans) -> np.ndarray:
            def encode() -> list[np.ndarray]:
                pieces = _pieces(len(part), f"Encoding each {role}")
                examples = (self._examples(embedder, part, piece, role) for piece in pieces)
                return [np.concatenate(list(map(embedder.encode_ids, examples)))]

            return self._cached([_key_of(part), role, embedder.identity], encode)[0]

        parts = map(spans.of_store, range(len(spans.stores)))
        return np.concatenate([of_store(part) for part in parts if len(part)])

    def _examples(self, embedder: Embedder, spans: Spans, piece: slice, role: str) -> list:
        """Return model inputs: the stored ids if the vocabulary is the same, else retokenised."""
        numbers = range(len(spans))[piece]
        # In a tokenizer that keeps spaces, a prompt changes the text's first token.
        joins = self.tokenizer.kind != WORDPIECE and embedder.config.prompt(role)
        if joins or embedder.vocabulary != self.tokenizer.vocab():
            return embedder.tokenize(self._texts(spans, numbers), role)
        (*opening, closing), *_ = embedder.tokenize([""], role)
        room = embedder.limit(role) - len(opening) - 1
        return [[*opening, *ids[:room].tolist(), closing] for ids in spans.tokens(numbers)]

    def _texts(self, spans: Spans, numbers: range | None = None) -> list[str]:
        return [self.tokenizer.decode(ids.tolist()) for ids in spans.tokens(numbers)]

    def _rank(self) -> Ranking:
        index = self.index
        passages, queries = self._texts(index.passages), self._texts(index.queries)
        scorers = self._scorers(passages, queries)
        count = min(CANDIDATES, len(passages) - 1)
        found, scores = [], []
        for piece in _pieces(len(queries), "Ranking passages"):
            fused = sum(
                _standardised(torch.from_numpy(scorer(piece))) * self.weights.get(name, 1)
                for name, scorer in scorers.items()
            )
            fused = _standardised(torch.as_tensor(fused))
            own = torch.from_numpy(index.sources[piece, None])
            others = fused.scatter(1, own, -torch.inf).topk(count).indices
            found.append(torch.cat([own, others], 1))
            scores.append(fused.gather(1, found[-1]))
        ranking = Ranking(torch.cat(found).int().numpy(), torch.cat(scores).numpy())
        for name, model in self.models.items():
            if isinstance(model, Reranker):
                share = self.weights[name] / sum(self.weights.values())
                _rerank(ranking, model, share, passages, queries)
        return ranking

    def _scorers(self, passages: list[str], queries: list[str]) -> dict[str, Scorer]:
        scorers = {
            name: self._scorer(model)
            for name, model in self.models.items()
            if isinstance(model, Embedder)
        }
        # A cross-encoder by itself gets its candidates from BM25.
        if "bm25" in self.weights or "lsa" in self.weights or not scorers:
            lexical = LexicalIndex.of_texts(passages)
            counts = lexical.count(queries)
            if "lsa" in self.weights:
                scorers["lsa"] = lambda piece: lexical.lsa(counts[piece])
            if "bm25" in self.weights or not scorers:
                scorers["bm25"] = lambda piece: lexical.bm25(counts[piece])
        return scorers

    def _scorer(self, embedder: Embedder) -> Scorer:
        passages = embedder.comparable(self.vectors(embedder, self.index.passages, "document"))
        queries = embedder.comparable(self.vectors(embedder, self.index.queries, "query"))
        return lambda piece: queries[piece] @ passages.T

    def _cached(self, inputs: object, compute: Callable[[], Ranking | list]) -> list[np.ndarray]:
        key = digest([VERSION, inputs])
        build_once(self.cache / key, lambda folder: np.savez(folder / "arrays.npz", *compute()))
        with np.load(self.cache / key / "arrays.npz") as arrays:
            return list(arrays.values())


def load_teacher(folder: ModelFolder, device: str) -> Embedder | Reranker:
    if folder.kind == "classifier":
        return Reranker(folder, torch.device(device))
    return Embedder(folder.path, device)


def _rerank(
    ranking: Ranking, model: Reranker, share: float, passages: list[str], queries: list[str]
) -> None:
    """Move the top candidates' scores towards the cross-encoder's order, keeping their spread."""
    best = slice(1, 1 + RERANKED)
    for piece in _pieces(len(queries), "Reranking passages"):
        candidates = ranking.passages[piece, best]
        pairs = [
            (query, passages[number])
            for query, numbers in zip(queries[piece], candidates, strict=True)
            for number in numbers
        ]
        theirs = _standardised(torch.from_numpy(model.score(pairs)).view(candidates.shape)).numpy()
        ours = ranking.scores[piece, best]
        ours += share * (ours.mean(1, keepdims=True) + theirs * ours.std(1, keepdims=True) - ours)


def _standardised(scores: Tensor) -> Tensor:
    centred = scores - scores.mean(1, keepdim=True)
    deviations = centred.norm(dim=1, keepdim=True) / scores.shape[1] ** 0.5
    return centred.div_(deviations + 1e-9)


def _key_of(spans: Spans) -> list[str]:
    stores = [spans.stores[number].key for number in np.unique(spans.table[:, 0])]
    return [*stores, hashlib.sha256(spans.table[:, 1:].tobytes()).hexdigest()]


def _pieces(count: int, title: str) -> "tqdm[slice]":
    log.info(f"{title}: {count:,} texts")
    pieces = [slice(first, first + TEXTS_AT_ONCE) for first in range(0, count, TEXTS_AT_ONCE)]
    return tqdm(pieces, title, leave=False, disable=None)
