"""Shared by both command lines: UTF-8 output, logging, tables, and errors without tracebacks."""

import atexit
import errno
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TextIO

from tabulate import tabulate
from tqdm import tqdm

from data_utils.support.errors import UserError
from data_utils.support.ranks import rank

PACKAGES = ("pretrain", "glue_eval", "backbones", "data_utils")
PROGRESS = "pretrain.progress"  # The logger whose lines are shown even by a quiet command.
owns_process = False  # True if a command line runs as the program itself, and not inside a host.


def run_command(command: Callable[[list[str]], int | None], arguments: Sequence[str] | None) -> int:
    """Run a command on its arguments, or the process's, and return its exit status.

    That is 2 for a user's mistake, 1 for a failure of the system, and 130 after Ctrl-C.
    """
    global owns_process
    is_ascii = sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1"
    if arguments is None and is_ascii:
        # Under LC_ALL=C with UTF-8 mode off, Python could name no file whose path is not ASCII.
        command_line = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command_line, os.environ | {"PYTHONUTF8": "1"})
    if arguments is None:
        owns_process = True
        # With torch loaded, garbage collection at exit takes over a second, which a preempted run
        # cannot spare.
        atexit.register(gc.freeze)
    if sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__:
        sys.stdout, sys.stderr = _Output.replacing(sys.stdout, 1), _Output.replacing(sys.stderr, 2)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default torch's threads spin while they wait for each other, so that one other busy
        # process slows a step fourfold or more.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [_Handler()]
        logger.setLevel(logging.INFO if rank() == 0 else logging.ERROR)

    try:
        return command(list(sys.argv[1:] if arguments is None else arguments)) or 0
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except (UserError, OSError) as error:
        # An errno means a full disk, a missing permission or the like, and the message is enough.
        if isinstance(error, OSError) and error.errno is None:
            raise
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1


def quieten() -> None:
    """For the rest of this command, log only warnings and the lines of `PROGRESS`."""
    if rank() == 0:
        for package in PACKAGES:
            logging.getLogger(package).setLevel(logging.WARNING)
        logging.getLogger(PROGRESS).setLevel(logging.INFO)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], *, left: int = 1) -> str:
    """Format a table. The first `left` columns are left-aligned, and the rest right-aligned."""
    align = ["left" if column < left else "right" for column in range(len(header))]
    return tabulate(
        [[str(cell) for cell in row] for row in rows],
        header,
        disable_numparse=True,
        colalign=align if rows else None,
        preserve_whitespace=True,
    )


class _Output(io.FileIO):
    """A standard stream that ignores a closed pipe or terminal, so that the work continues."""

    @classmethod
    def replacing(cls, stream: TextIO | None, number: int) -> TextIO:
        raw = cls(number, "w", closefd=False) if stream else cls(os.devnull, "w")
        return io.TextIOWrapper(
            io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True
        )

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.fileno() == 1 and error.errno not in (errno.EPIPE, errno.EIO):
                raise  # Report results that were lost to a full disk.
            return len(data)


class _Handler(logging.Handler):
    """Log above any progress bar, and show each warning about an input file only once."""

    def __init__(self) -> None:
        super().__init__()
        self._seen_warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text, is_warning = self.format(record), record.levelno >= logging.WARNING
        if is_warning and record.name.startswith("data_utils"):
            if text in self._seen_warnings:
                return
            self._seen_warnings.add(text)
        with suppress(OSError):
            tqdm.write(f"warning: {text}" if is_warning else text, file=sys.stderr)
