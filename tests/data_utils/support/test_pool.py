"""The worker pool, with real processes."""

import itertools
import os
import signal
import threading

import pytest

from data_utils.support.errors import UserError
from data_utils.support.pool import WorkerDied, ordered_map


@pytest.mark.parametrize("workers", [0, 2])
def test_results_and_an_error_come_in_order_and_little_is_done_ahead(workers):
    def square(number, report):
        if number == 5:
            raise UserError("five")
        report(number)
        return number**2

    endless, reported = itertools.count(), []
    results = ordered_map(square, endless, workers, on_progress=reported.append)
    assert list(itertools.islice(results, 5)) == [0, 1, 4, 9, 16]
    with pytest.raises(UserError, match="five"):
        next(results)
    assert set(reported) >= {0, 1, 2, 3, 4}
    assert next(endless) <= 6 + 2 * workers


def test_a_worker_that_is_killed_while_it_sends_a_large_result_is_noticed():
    def die_while_sending(_):
        threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return bytes(1 << 22)

    with pytest.raises(WorkerDied, match="-9"):
        for _ in ordered_map(die_while_sending, itertools.count(), 1):
            pass
