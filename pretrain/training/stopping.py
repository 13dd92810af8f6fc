"""Requests to stop: signals and the wall-clock limit. They only raise a flag, which the trainer reads between steps."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from data_utils.support.errors import UserError

SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
TIME_LIMIT, ORPHANED = 1000, 1001  # reasons to stop that are no signal's number
CAUSES = {TIME_LIMIT: "the time limit", ORPHANED: "the launcher's death"}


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
            "Branch from an earlier checkpoint with a lower rate: --load CHECKPOINT --save NEW --lr X."
        )


class Stopper:
    def __init__(self, time_limit_s: float | None) -> None:
        self._deadline = time.monotonic() + (time_limit_s or float("inf"))
        self._signal = 0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def reason(self) -> int:
        """Why this process wants to stop, or 0."""
        if self._launcher not in (None, os.getppid()):
            return ORPHANED
        return self._signal or (TIME_LIMIT if time.monotonic() > self._deadline else 0)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            self._signal = number

        may_listen = threading.current_thread() is threading.main_thread()
        numbers = [
            getattr(signal, name) for name in SIGNAL_NAMES if may_listen and hasattr(signal, name)
        ]
        # nohup asks that a run outlive its terminal.
        numbers = [
            one
            for one in numbers
            if one.name != "SIGHUP" or signal.getsignal(one) != signal.SIG_IGN
        ]
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
