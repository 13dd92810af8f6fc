"""Requests to stop: signals, the time limit and the launcher's death.

They only raise a flag. The trainer reads it where it is safe to stop: between two steps, and
between two passes of a long step or of a validation.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from data_utils.support.errors import UserError

SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# A reason to stop is a signal's number or one of these, so that ranks can agree on the highest.
TIME_LIMIT = 1000
ORPHANED = 1001
CAUSES = {TIME_LIMIT: "the time limit", ORPHANED: "the launcher's death"}
# After a signal, the step under way has so long to finish before it is abandoned.
GRACE_S = 0.5


class Stopped(Exception):
    """The run saved a checkpoint and stopped before its end. Running it again resumes it."""

    def __init__(self, reason: int, step: int) -> None:
        cause = CAUSES.get(reason) or signal.Signals(reason).name
        super().__init__(
            f"Stopped by {cause} and saved at step {step}. The same command resumes the run."
        )
        # The time limit is no failure, or torchrun's --max-restarts would start the clock again.
        self.exit_status = {TIME_LIMIT: 0, ORPHANED: 1}.get(reason, 128 + reason)


class Diverged(UserError):
    def __init__(self, symptom: str, step: int) -> None:
        super().__init__(
            f"training diverged at step {step}: {symptom}. These weights were not saved.\n"
            "Branch from an earlier checkpoint with a lower rate: "
            "--load CHECKPOINT --save NEW --lr X."
        )


class Stopper:
    def __init__(self, time_limit_s: float | None) -> None:
        self._deadline = time.monotonic() + (time_limit_s or math.inf)
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._signal = 0
        self._grace_ends = math.inf

    def reason(self) -> int:
        """Return why this process wants to stop, or 0."""
        if self._launcher not in (None, os.getppid()):
            return ORPHANED
        if self._signal:
            return self._signal
        return TIME_LIMIT if time.monotonic() > self._deadline else 0

    def urgent_reason(self) -> int:
        """Return the signal that has waited too long for the step to end, or 0."""
        return self._signal if time.monotonic() >= self._grace_ends else 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._note) for number in _signals_to_catch()}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self._signal = number
        self._grace_ends = min(self._grace_ends, time.monotonic() + GRACE_S)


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
