"""Requests to stop: signals, the time limit and the launcher's death.

They only set a flag, which the trainer reads between training steps and validation batches.
"""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from data_utils.support.errors import UserError

log = logging.getLogger(__name__)

SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# A reason to stop is a signal's number or one of these, so that ranks can agree on the highest.
TIME_LIMIT = 1000
ORPHANED = 1001
CAUSES = {TIME_LIMIT: "the time limit", ORPHANED: "the launcher's death"}


class Stopped(Exception):
    """The run saved a checkpoint and stopped before its end. Running it again resumes it."""

    def __init__(self, reason: int, step: int) -> None:
        cause = CAUSES.get(reason) or signal.Signals(reason).name
        super().__init__(
            f"Stopped by {cause} and saved at step {step}. The same command resumes the run."
        )
        # Reaching the time limit exits with 0, or torchrun's --max-restarts would restart the run.
        self.exit_status = {TIME_LIMIT: 0, ORPHANED: 1}.get(reason, 128 + reason)


class Diverged(UserError):
    def __init__(self, symptom: str, step: int) -> None:
        super().__init__(
            f"training diverged at step {step}: {symptom}. These weights were not saved.\n"
            "Branch from an earlier checkpoint with a lower rate: "
            "--load CHECKPOINT --save NEW --lr X."
        )


class Stopper:
    """Tracks whether this process has been asked to stop."""

    def __init__(self, time_limit_s: float | None) -> None:
        self._deadline = time.monotonic() + (time_limit_s or math.inf)
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._signal = 0

    def reason(self) -> int:
        """Return why this process wants to stop, or 0."""
        if self._launcher not in (None, os.getppid()):
            return ORPHANED
        if self._signal:
            return self._signal
        return TIME_LIMIT if time.monotonic() > self._deadline else 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the signals within this block, and restore the earlier handlers after it."""
        previous = {
            number: signal.signal(number, self._handle_signal) for number in _signals_to_catch()
        }
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: object) -> None:
        self._signal = number
        log.info("Stopping after the current step")


def _signals_to_catch() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    return [
        number
        for number in signal.Signals
        if number.name in SIGNAL_NAMES
        # nohup ignores SIGHUP so that a run outlives its terminal.
        and not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN)
    ]
