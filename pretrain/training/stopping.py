"""Requests to stop: signals and the wall-clock limit. They only raise a flag, which the trainer reads between steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from data_utils.support.errors import UserError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
TIME_LIMIT = 1000  # a reason to stop that is no signal's number


class Stopped(Exception):
    """The run saved a checkpoint and stopped before its end. Running it again resumes it."""

    def __init__(self, reason: int, step: int) -> None:
        cause = "the time limit" if reason == TIME_LIMIT else signal.Signals(reason).name
        super().__init__(f"Stopped by {cause} and saved at step {step}. The same command resumes the run.")
        # The time limit is no failure, or torchrun's --max-restarts would start the clock again.
        self.exit_status = 0 if reason == TIME_LIMIT else 128 + reason


class Diverged(UserError):
    def __init__(self, symptom: str, step: int) -> None:
        super().__init__(
            f"training diverged at step {step}: {symptom}. These weights were not saved.\n"
            "Start a new run with a lower lr or a longer warmup; --init can name one of this run's checkpoints."
        )


class Stopper:
    def __init__(self, time_limit_s: float | None) -> None:
        self._deadline = time.monotonic() + (time_limit_s or float("inf"))
        self._signal = 0

    def reason(self) -> int:
        """Why this process wants to stop, or 0."""
        return self._signal or (TIME_LIMIT if time.monotonic() > self._deadline else 0)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            self._signal = number

        may_listen = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in STOP_SIGNALS if may_listen}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
