"""Encoding batches on every core, with the results in order."""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice

import numpy as np

from data_utils.support.pool import WorkerDied, ordered_map
from data_utils.tokenizing.tokenizer import Tokenizer

BATCH_CHARS = 1 << 18
BATCHES_WORTH_WORKERS = 8  # fewer are done before a worker has started


def encode_paragraphs(
    paragraphs: Iterable[tuple[bool, str]], tokenizer: Tokenizer, presplit: bool, workers: int
) -> Generator[tuple[np.ndarray, np.ndarray]]:
    """What `Coder.encode` gives for one batch after another. Batches ignore the bounds of documents and files."""
    batches = _batched(paragraphs)
    first = list(islice(batches, BATCHES_WORTH_WORKERS))
    if workers == 1 or len(first) < BATCHES_WORTH_WORKERS:
        workers = 0
    try:
        yield from ordered_map(lambda batch: tokenizer.coder.encode(batch, presplit), chain(first, batches), workers)
    except WorkerDied as death:
        raise WorkerDied(f"{death}. If memory ran out, use fewer cores (taskset).") from None


def _batched(paragraphs: Iterable[tuple[bool, str]]) -> Iterator[list[tuple[bool, str]]]:
    batch, size = [], 0
    for paragraph in paragraphs:
        batch.append(paragraph)
        size += len(paragraph[1]) + 1
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch
