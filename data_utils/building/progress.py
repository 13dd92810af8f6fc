"""Report progress in bytes: a bar on a terminal, and periodic log lines elsewhere."""

import logging
import sys
from types import SimpleNamespace

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_EVERY_S = 30


def _log_line(line: str) -> None:
    if line.strip():
        log.info("%s", line.strip())


def progress(activity: str, total_bytes: int) -> tqdm:
    """Return a progress bar that appears only if the work is slow."""
    as_log = SimpleNamespace(write=_log_line)
    on_terminal = sys.stderr.isatty()
    return tqdm(
        desc=activity,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not log.isEnabledFor(logging.INFO),
        file=sys.stderr if on_terminal else as_log,
        ncols=None if on_terminal else 0,
        delay=1 if on_terminal else LOG_EVERY_S,
        mininterval=0.1 if on_terminal else LOG_EVERY_S,
        maxinterval=float("inf"),
    )
