"""Distributes trials over torchrun's ranks, and over the cores of a CPU.

Processes communicate only through the trials' folders. Each runs its own share and then any trial
that is not started, and rank 0 finally waits on the locks of the rest. A lock is released when its
process dies, so rank 0 takes over a failed process's trial and never waits indefinitely.
"""

import logging
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

from data_utils.support.pool import usable_cores
from data_utils.support.ranks import rank, world_size
from glue_eval.scoring.trials import Trial, Trials

log = logging.getLogger(__name__)

Job = tuple[Trials, Trial]  # A model, and one of its trials.

# A narrow model's matrices are too small to keep several threads busy, so on a CPU its trials run
# side by side, with one thread each. The bounds keep their memory near a base model's.
WIDTH_PER_THREAD = 128  # The threads that a model can use grow with the square of its width.
MAX_WIDTH = 512
MAX_TOTAL_WIDTH = 1536


def run_trials(jobs: Sequence[Job]) -> None:
    """Run this rank's share of the jobs, and then those that no rank has started."""
    finished = sum(trials.folder(trial).exists() for trials, trial in jobs)
    if finished:
        log.info("%d of %d trials are already finished in %s", finished, len(jobs), jobs[0][0].root)
    ordered = sorted(jobs, key=lambda job: _priority(job[1]))  # Every rank sees the same order.
    turns = [*ordered[rank() :: world_size()], *reversed(ordered)]

    def run(share: Sequence[Job]) -> None:
        for trials, trial in share:
            trials.run_if_unclaimed(trial)
            of_model = [other for owner, other in jobs if owner is trials]
            trials.drop_weights_of_worse_seeds(trial, of_model)

    training = [(trials, trial) for trials, trial in turns if trial.lr]
    processes = _count_processes({job for job in training if not job[0].is_finished(job[1])})
    if processes > 1:
        _in_processes(lambda: run(training), processes)
    run(turns)


def _priority(trial: Trial) -> tuple[int, bool, int]:
    """Trials that others start from go first. Then come the long ones, so that all end together."""
    return len(trial.earlier), not trial.keeps_weights, -trial.data.train_rows


def _count_processes(waiting: set[Job]) -> int:
    """Return how many of these trials should run at once."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    if len(waiting) < 2:
        return 1
    import torch

    # Once torch has started its threads for a GPU, a forked process cannot compute gradients.
    if torch.cuda.device_count():
        return 1
    threads = min(torch.get_num_threads(), usable_cores())
    width = max(WIDTH_PER_THREAD, *(trials.width for trials, _ in waiting))
    count = min(len(waiting), threads, MAX_TOTAL_WIDTH // width)
    busy_with_one_trial = min(threads, (width / WIDTH_PER_THREAD) ** 2)
    return count if width <= MAX_WIDTH and count >= busy_with_one_trial else 1


def _in_processes(work: Callable[[], None], count: int) -> None:
    """Call `work` here and in forks, which begin with the libraries and the data already loaded."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A fork would hang on OpenMP's threads, which it does not inherit.
    context = multiprocessing.get_context("fork")
    forks = [context.Process(target=_in_fork, args=[work]) for _ in range(count - 1)]
    try:
        # Python warns of a fork beside any thread, although these use none of ours.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for fork in forks:
                fork.start()
        work()
        for fork in forks:
            fork.join()
    finally:
        for fork in forks:
            if fork.is_alive():
                fork.kill()
                fork.join()
        torch.set_num_threads(threads)


def _in_fork(work: Callable[[], None]) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    # The parent repeats a trial that fails here, so the error is raised there, and only once.
    with suppress(Exception, KeyboardInterrupt):
        work()
