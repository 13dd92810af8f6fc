"""Encoding batches on every core, with the results in order.

Workers are fresh interpreters on pipes and not `multiprocessing`'s: a fork is unsafe once torch has threads, and a
spawn runs the user's script again. A worker ends when its pipe closes, so none outlives a parent that was killed.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np

from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer

Batch = list[tuple[bool, str]]
Encoded = tuple[np.ndarray, np.ndarray]

BATCH_CHARS = 1 << 18
BATCHES_WORTH_WORKERS = 8  # fewer are done before a worker has started


def usable_cores() -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text(encoding="ascii").split())
        cores = min(cores, -(-quota // period))
    return cores


def encode_paragraphs(
    paragraphs: Iterable[tuple[bool, str]], tokenizer: Tokenizer, presplit: bool, workers: int
) -> Generator[Encoded, None, None]:
    """What `Coder.encode` gives for one batch after another. Batches ignore the bounds of documents and files."""
    batches = _batched(paragraphs)
    first = list(islice(batches, BATCHES_WORTH_WORKERS))
    if workers <= 1 or len(first) < BATCHES_WORTH_WORKERS:
        yield from (tokenizer.coder.encode(batch, presplit) for batch in chain(first, batches))
        return

    processes: dict[int, subprocess.Popen[bytes]] = {}  # each thread of the pool waits on a process of its own

    def encode(batch: Batch) -> Encoded:
        if (thread := threading.get_ident()) not in processes:
            processes[thread] = _start(tokenizer)
        return _ask(processes[thread], batch, presplit)

    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Encoded]] = deque()
    try:
        for batch in chain(first, batches):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        for process in processes.values():
            with suppress(BrokenPipeError), process:  # leaving the block closes the pipes and waits
                process.kill()


def _batched(paragraphs: Iterable[tuple[bool, str]]) -> Iterator[Batch]:
    batch, size = [], 0
    for paragraph in paragraphs:
        batch.append(paragraph)
        size += len(paragraph[1]) + 1
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _start(tokenizer: Tokenizer) -> subprocess.Popen[bytes]:
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, tokenizer.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **environment},
        start_new_session=True,  # Ctrl-C is the parent's business
    )


def _ask(process: subprocess.Popen[bytes], batch: Batch, presplit: bool) -> Encoded:
    assert process.stdin and process.stdout
    try:
        pickle.dump((batch, presplit), process.stdin)
        process.stdin.flush()
        codes, openings = pickle.load(process.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        raise UserError(
            f"a tokenising process ended with status {process.wait()}. If memory ran out, use fewer cores (taskset)."
        ) from None
    return codes, openings


def _serve(tokenizer: Tokenizer) -> None:
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
        while True:
            pickle.dump(tokenizer.coder.encode(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # a normal exit would flush into the closed pipe and complain


if __name__ == "__main__":
    _serve(Tokenizer(sys.argv[1]))
