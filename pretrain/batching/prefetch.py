"""Batches built ahead by worker processes.

Worker i of n builds every n-th step and writes it to its own pipe, so the stream is the same for any n. A worker is a
fresh interpreter that never loads torch. It uses no shared memory, which containers lack, and it ignores the signals
that a batch queue sends to every process of a job, so that the trainer can finish its step and save.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Generator
from contextlib import ExitStack, suppress

import cloudpickle

from data_utils.support.errors import UserError
from pretrain.batching.batcher import Batch, Batcher
from pretrain.planning.plan import Plan, Step
from pretrain.training.stopping import STOP_SIGNALS


def load_steps(
    batcher: Batcher, plan: Plan, first: int, rank: int, ranks: int, workers: int
) -> Generator[tuple[Step, list[Batch]]]:
    """Each step from `first` on, with this rank's micro-batches."""
    steps = range(first, plan.steps)
    with ExitStack() as stack:
        pipes = []
        for number in range(workers):
            process = stack.enter_context(_start_worker())
            stack.callback(process.kill)
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError), process.stdin:  # a death is reported where its batch is missed
                cloudpickle.dump((batcher, plan, steps[number::workers], rank, ranks), process.stdin)
            pipes.append(process.stdout)
        for step in map(plan.step, steps):
            if not workers:
                yield step, batcher.batches(step, rank, ranks)
                continue
            try:
                batches = pickle.load(pipes[(step.number - first) % workers])
            except (EOFError, pickle.UnpicklingError):
                raise UserError(
                    f"a data worker died at step {step.number}. Unless its error stands above, memory may have run "
                    "out; --num-workers 0 builds batches in this process."
                ) from None
            yield step, batches


def _start_worker() -> subprocess.Popen[bytes]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    # Signals are ignored before anything else is imported, and its own session spares it those sent to our group.
    ignore = f"import signal; [signal.signal(s, signal.SIG_IGN) for s in {list(map(int, STOP_SIGNALS))}]"
    command = [sys.executable, "-c", f"{ignore}; import {__name__}; {__name__}._work()"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)


def _work() -> None:
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly if the trainer is killed
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a task's own prints must not reach the pipe
    batcher, plan, steps, rank, ranks = pickle.load(sys.stdin.buffer)
    for number in steps:
        pickle.dump(batcher.batches(plan.step(number), rank, ranks), pipe, pickle.HIGHEST_PROTOCOL)
        pipe.flush()
