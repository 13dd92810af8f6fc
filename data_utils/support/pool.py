"""A pool of worker processes, for tokenising and for building batches.

Workers are fresh interpreters on pipes and not `multiprocessing`'s: a fork is unsafe once torch has threads, a spawn
runs the user's script again, and containers lack shared memory. They ignore the signals that a batch queue sends to
every process of a job, so that a trainer can finish its step and save, and end as soon as their pipe closes.
"""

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
from typing import TypeVar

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
    """A worker ended before it answered. Its caller knows the mend."""


def usable_cores() -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text(encoding="ascii").split())
        cores = min(cores, -(-quota // period))
    return cores


def ordered_map(
    function: Callable[..., Result],
    items: Iterable[Item],
    workers: int,
    ahead: int = 2,
    on_progress: Callable[[float], None] | None = None,
) -> Generator[Result]:
    """`map`, in this process if `workers` is 0, and else at most `ahead` items a worker before the caller.

    Each worker keeps its copy of `function`. A UserError or OSError there is raised here, in its item's turn. Given
    `on_progress`, `function` gets a second argument, by which it can call that in this process, from any thread.
    """
    if not workers:
        yield from (
            function(item, on_progress) if on_progress else function(item) for item in items
        )
        return
    pickled = cloudpickle.dumps((function, on_progress is not None))
    pool = [_Worker(pickled) for _ in range(workers)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in pool:
        idle.put(worker)

    def ask(item: Item) -> Result:
        worker = idle.get()
        try:
            result, error = pickle.loads(worker.ask(cloudpickle.dumps(item), on_progress))
        finally:
            idle.put(worker)
        if error:
            raise error
        return result

    threads = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(threads.submit(ask, item))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for worker in pool:
            worker.process.kill()
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            with suppress(BrokenPipeError), worker.process:  # leaving the block closes the pipes
                worker.process.wait()


class _Worker:
    def __init__(self, function: bytes) -> None:
        self._unsent = [
            function
        ]  # it goes with the first item, so that no worker waits for another to start
        ours = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ours,
            start_new_session=True,
        )

    def ask(self, item: bytes, on_progress: Callable[[float], None] | None) -> bytes:
        assert self.process.stdin and self.process.stdout
        messages, self._unsent = [*self._unsent, item], []
        try:
            for message in messages:
                pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
            while not isinstance(answer := pickle.load(self.process.stdout), bytes) and on_progress:
                on_progress(answer)
            return answer
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise WorkerDied(f"a worker process ended with status {self.process.wait()}") from None


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a task's own prints must not reach the pipe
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
        more = [send] if reports_progress else []
        while True:
            try:
                send(cloudpickle.dumps((function(pickle.loads(messages.get()), *more), None)))
            except (UserError, OSError) as error:
                send(cloudpickle.dumps((None, error)))
    except BrokenPipeError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # a normal exit would wait for the listener's hold on the pipe
