"""A pool of worker processes, for tokenising and for building batches.

Each worker is a fresh interpreter on a pair of pipes of its own. A fork is unsafe once torch has
threads, and multiprocessing's spawn runs the user's script again. loky's workers share one pipe for
their results, so one that is killed while it sends a large batch can leave the caller hanging.

Workers ignore the signals that a batch queue sends to every process of a job, so that a trainer can
finish its step and save. They end as soon as their pipe closes, even if the caller was killed.
"""

import math
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import cloudpickle

from data_utils.support.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

# The signals are ignored before anything else is imported.
_PROGRAM = f"""
import signal
for name in {{"SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGQUIT"}} & set(dir(signal)):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
from {__name__} import _serve
_serve()
"""


class WorkerDied(UserError):
    """A worker exited before it answered. The caller adds advice to the message."""


def usable_cores() -> int:
    """Return the number of usable cores, given CPU affinity and the container's quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text(encoding="ascii").split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def ordered_map(
    function: Callable[..., Result],
    items: Iterable[Item],
    workers: int,
    ahead: int = 2,
    on_progress: Callable[[float], object] | None = None,
) -> Generator[Result]:
    """Like `map`, but in `workers` processes, or in this process if `workers` is 0.

    Each worker runs at most `ahead` items ahead of the caller, and keeps its own copy of
    `function`, which may come from a script or a notebook. A UserError or OSError in a worker is
    raised here when its item is reached. If `on_progress` is given, `function` gets a callback as
    its second argument, which calls `on_progress` on a thread of this process.
    """
    if not workers:
        for item in items:
            yield function(item, on_progress) if on_progress else function(item)
        return
    pickled = cloudpickle.dumps((function, on_progress is not None))
    pool = [_Worker(pickled) for _ in range(workers)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in pool:
        idle.put(worker)

    def run_on_idle_worker(item: Item) -> Result:
        worker = idle.get()
        try:
            return worker.run(item, on_progress)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(threads.submit(run_on_idle_worker, item))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for worker in pool:
            worker.process.kill()
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            with suppress(BrokenPipeError), worker.process:  # Leaving the block closes the pipes.
                worker.process.wait()


class _Worker:
    """A handle on a worker. It sends pickled items and receives pickled (result, error) pairs.

    A number in place of a pickled pair is a progress report.
    """

    def __init__(self, function: bytes) -> None:
        # The function goes with the first item, so that no worker waits for another to start.
        self._unsent = [function]
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,
        )

    def run(self, item: Any, on_progress: Callable[[float], object] | None) -> Any:
        assert self.process.stdin and self.process.stdout
        self._unsent.append(cloudpickle.dumps(item))
        try:
            while self._unsent:
                pickle.dump(self._unsent.pop(0), self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
            while on_progress and not isinstance(answer, bytes):
                on_progress(answer)
                answer = pickle.load(self.process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise WorkerDied(f"a worker process ended with status {self.process.wait()}") from None
        result, error = pickle.loads(answer)
        if error:
            raise error
        return result


def _serve() -> None:
    """Run a worker. A thread reads the pipe, so closing the pipe also interrupts a long item."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A task's own prints must not reach the pipe.
    messages: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(sys.stdin.buffer))
        os._exit(0)

    def send(answer: bytes | float) -> None:
        pickle.dump(answer, answers)
        answers.flush()

    threading.Thread(target=listen, daemon=True).start()
    try:
        function, reports_progress = pickle.loads(messages.get())
        while True:
            try:
                item = pickle.loads(messages.get())
                result = function(item, send) if reports_progress else function(item)
                send(cloudpickle.dumps((result, None)))
            except (UserError, OSError) as error:
                send(cloudpickle.dumps((None, error)))
    except BrokenPipeError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # A normal exit would wait for the listener, which holds the pipe.
