"""Heads whose vectors are a linear map of fixed features, so that a step can rank every passage.

They never run the encoder. Their weights are written into the model whenever it is saved.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

from backbones.sentence import projection_in, with_projection
from backbones.word_vectors import SPARE, pass_embeddings_through, write_word_vectors
from data_utils.lexical import inverse_document_frequency, lsa_word_vectors
from pretrain.tasks.heads import Backbone, Head
from pretrain.tasks.search.teachers import Ranking

NEVER = -1e4  # A logit whose probability is 0.
TINY = 1e-6


class CorpusOrder(Head):
    """Matches the teacher's distribution over all passages. The labels are query indices.

    A query is copied from its source passage, which would therefore take all the probability. So
    the loss has two terms: the KL divergence over all passages, and that over all but the source.
    """

    teacher_temperature: float
    own_share: float  # The weight of the first term.

    def __init__(self, encoder: Backbone, ranking: Ranking) -> None:
        super().__init__()
        self.ranked = _constant(ranking.passages)
        self.scores = _constant(ranking.scores / self.teacher_temperature)
        encoder.requires_grad_(False)
        encoder.model.register_state_dict_pre_hook(lambda model, *_: self.write_into(model))

    def vectors(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return these queries' vectors and all passages', whose products are the logits."""
        raise NotImplementedError

    def write_into(self, model: Any) -> None:
        raise NotImplementedError

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(labels.device.type, enabled=False):
            queries, passages = self.vectors(labels)
            ranked, scores = self.ranked[labels].long(), self.scores[labels]
            logits = (queries[:, None] * F.embedding(ranked, passages)).sum(2)
            others = (queries @ passages.T).scatter_(1, ranked[:, :1], NEVER)
        others_total = others.logsumexp(1, keepdim=True)
        total = torch.logaddexp(others_total, logits[:, :1])
        among_all = F.kl_div(logits - total, scores.softmax(1), reduction="sum")
        among_others = F.kl_div(
            logits[:, 1:] - others_total, scores[:, 1:].softmax(1), reduction="sum"
        )
        loss = self.own_share * among_all + (1 - self.own_share) * among_others
        if self.training:
            return loss, labels[:0]
        best = ranked[:, 1:].gather(1, scores[:, 1:].argmax(1, keepdim=True))[:, 0]
        agrees = (others.argmax(1) == best).float()
        return loss, torch.stack([agrees, torch.full_like(agrees, 1 / (len(passages) - 1))], 1)


class WordVectors(CorpusOrder):
    """Embeds a text as the sum of its token vectors, which are initialised by LSA."""

    teacher_temperature = 1.0
    own_share = 0.5
    temperature = 0.1
    size = 0.01  # The scale of the initial weights, chosen so that the usual learning rates work.

    def __init__(
        self,
        encoder: Backbone,
        ranking: Ranking,
        passages: list[np.ndarray],
        queries: list[np.ndarray],
    ) -> None:
        super().__init__(encoder, ranking)
        pass_embeddings_through(encoder.model)
        rows, width = encoder.model.get_input_embeddings().weight.shape
        # A step uses only the rows of the tokens that occur in the passages.
        used = np.unique(np.concatenate(passages))
        counts = _counts(passages, used)
        self.used = _constant(used.astype(np.int64))
        self.by_passage = _Counts(counts)
        self.by_token = _Counts(counts.T.tocsr())
        padded = np.full((len(queries), max(map(len, queries))), len(used), np.int32)
        for number, ids in enumerate(queries):
            padded[number, : len(ids)] = used.searchsorted(ids)
        self.queries = _constant(padded)

        # Adam moves all weights equally fast. With this scale, a rare token's vector moves further.
        idf = inverse_document_frequency(counts)
        scale = np.full((rows, 1), idf.max())
        scale[used, 0] = idf
        start = lsa_word_vectors(counts, width - SPARE) / scale[used]
        weight = np.zeros((rows, width - SPARE), np.float32)
        weight[used] = start * self.size / np.sqrt(np.mean(start**2))
        self.scale = nn.Buffer(torch.from_numpy(scale))
        self.weight = nn.Parameter(torch.from_numpy(weight))

    def vectors(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        table = self.weight.index_select(0, self.used) * self.scale[self.used]
        passages = _Product.apply(table, self.by_passage, self.by_token)
        queries = F.embedding_bag(self.queries[numbers], F.pad(table, (0, 0, 0, 1)), mode="sum")
        queries, passages = (F.normalize(_centred(sums), eps=TINY) for sums in (queries, passages))
        return queries / self.temperature, passages

    def write_into(self, model: Any) -> None:
        write_word_vectors(model, _centred(self.weight.detach() * self.scale))


class Projection(CorpusOrder):
    """Multiplies the frozen embedder's vectors by a matrix that starts as the identity.

    A query's logits are standardised, as the teacher's scores are. The temperature therefore does
    not depend on the range of the embedder's cosines.
    """

    teacher_temperature = 0.5
    own_share = 0.0
    temperature = 0.35

    def __init__(
        self, encoder: Backbone, ranking: Ranking, passages: np.ndarray, queries: np.ndarray
    ) -> None:
        super().__init__(encoder, ranking)
        self.passages = _constant(passages)
        self.queries = _constant(queries)
        self.is_cosine = encoder.sentence_config.similarity == "cosine"
        identity = np.eye(passages.shape[1], dtype=np.float32)
        earlier = projection_in(encoder.model.side_files)
        change = identity * 0 if earlier is None else earlier - identity
        self.change = nn.Parameter(torch.from_numpy(change))  # Weight decay pulls it to 0.

    def vectors(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        queries, passages = (
            vectors + F.linear(vectors, self.change)
            for vectors in (self.queries[numbers], self.passages)
        )
        if self.is_cosine:
            passages = F.normalize(passages)
        passages = passages - passages.mean(0)
        deviations = (queries @ passages.T).norm(dim=1, keepdim=True) / len(passages) ** 0.5
        return queries / (deviations * self.temperature + TINY), passages

    def write_into(self, model: Any) -> None:
        change = self.change.detach().cpu().numpy()
        matrix = np.eye(len(change), dtype=np.float32) + change
        model.side_files = with_projection(model.side_files, matrix)


class _Counts(nn.Module):
    """A sparse matrix. Calling it multiplies it with a dense one."""

    def __init__(self, matrix: sparse.csr_matrix) -> None:
        super().__init__()
        self.columns = _constant(matrix.indices.astype(np.int64))
        self.starts = _constant(matrix.indptr[:-1].astype(np.int64))
        self.values = _constant(matrix.data)

    def forward(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values
        )


class _Product(torch.autograd.Function):
    """A sparse-dense product with a stored transpose, which torch would recompute at each step."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: _Counts, transposed: _Counts) -> Tensor:
        ctx.transposed = transposed
        return matrix(dense.detach())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transposed(upstream[0].contiguous()), None, None


def _counts(texts: list[np.ndarray], used: np.ndarray) -> sparse.csr_matrix:
    """Return the count of each of the `used` ids in each text."""
    rows = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    columns = used.searchsorted(np.concatenate(texts))
    return sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)))


def _centred(vectors: Tensor) -> Tensor:
    """Subtract each vector's mean, as the encoder's layer norms will."""
    return vectors - vectors.mean(1, keepdim=True)


def _constant(array: np.ndarray) -> Tensor:
    """Return a buffer that moves with the head but is not saved in checkpoints."""
    return nn.Buffer(torch.from_numpy(array), persistent=False)
