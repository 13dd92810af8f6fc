"""What both command lines share: UTF-8 output, logs, tables, and errors with no traceback."""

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

PACKAGES = ("pretrain", "glue_eval", "data_utils")


def run_command(command: Callable[[list[str]], int | None], arguments: Sequence[str] | None) -> int:
    """Run a command on its arguments, or the process's, and return its exit status.

    That is 2 for a user's mistake, 1 for a failure of the system, and 130 after Ctrl-C.
    """
    is_ascii = sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1"
    if arguments is None and is_ascii:
        # Under LC_ALL=C with UTF-8 mode off, Python could name no file whose path is not ASCII.
        command_line = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command_line, os.environ | {"PYTHONUTF8": "1"})
    if arguments is None:
        # With torch loaded, the collections at exit take over a second, which a stopped run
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
        # With an errno, it is a full disk or a missing permission, and the message says it all.
        if isinstance(error, OSError) and error.errno is None:
            raise
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1


def table(header: Sequence[str], rows: Sequence[Sequence[object]], *, left: int = 1) -> str:
    """Aligned columns: the first `left` of them flush left, the rest flush right."""
    align = ["left" if column < left else "right" for column in range(len(header))]
    return tabulate(
        [[str(cell) for cell in row] for row in rows],
        header,
        disable_numparse=True,
        colalign=align if rows else None,
        preserve_whitespace=True,
    )


class _Output(io.FileIO):
    """A standard stream that outlives its reader: a closed pipe or terminal ends no work."""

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
                raise  # The user must hear of results that a full disk has lost.
            return len(data)


class _Handler(logging.Handler):
    """Writes above any progress bar, and warns only once about a file that is read many times."""

    def __init__(self) -> None:
        super().__init__()
        self._about_files: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text, is_warning = self.format(record), record.levelno >= logging.WARNING
        if is_warning and record.name.startswith("data_utils"):
            if text in self._about_files:
                return
            self._about_files.add(text)
        with suppress(OSError):
            tqdm.write(f"warning: {text}" if is_warning else text, file=sys.stderr)
