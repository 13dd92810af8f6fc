"""What both command lines do alike: UTF-8 output, logs on standard error, tables, and errors with no traceback."""

import errno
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
    """Run a command on its arguments (the process's, if None) and return its exit status: 2 for a user's mistake."""
    if (
        arguments is None
        and sys.getfilesystemencoding() == "ascii"
        and os.environ.get("PYTHONUTF8") != "1"
    ):
        # Under LC_ALL=C with UTF-8 mode off, Python could name no file whose path is not ASCII.
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"}
        )
    if sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__:
        sys.stdout, sys.stderr = _Output.replacing(sys.stdout, 1), _Output.replacing(sys.stderr, 2)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch's threads spin while they wait for each other, so one other busy process slows a step fourfold or more.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    _set_up_logging(quiet=rank() != 0)
    try:
        return command(list(sys.argv[1:] if arguments is None else arguments)) or 0
    except UserError as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except OSError as error:
        if error.errno is None:
            raise
        # A full disk or a missing permission: the message says it all.
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1


def table(header: Sequence[str], rows: Sequence[Sequence[object]], *, left: int = 1) -> str:
    """Aligned columns: the first `left` of them flush left, the rest flush right."""
    align = (
        ["left" if column < left else "right" for column in range(len(header))] if rows else None
    )
    cells = [[str(cell) for cell in row] for row in rows]
    return tabulate(cells, header, disable_numparse=True, colalign=align, preserve_whitespace=True)


class _Output(io.FileIO):
    """A standard stream whose reader may go, as a closed pipe or a dropped terminal does, without ending the work."""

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
                raise  # results that a full disk lost must be heard of
            return len(data)


class _Handler(logging.Handler):
    """Writes above any progress bar. A command may open a file many times, but warns about it once."""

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
            tqdm.write("warning: " * is_warning + text, file=sys.stderr)


def _set_up_logging(quiet: bool) -> None:
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [_Handler()]
        logger.setLevel(logging.ERROR if quiet else logging.INFO)
