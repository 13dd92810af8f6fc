"""A run resumes to the bit only with the arithmetic that it began with, and a faster kernel rounds otherwise.

Within `first_edition`, each part that has gained such a kernel uses the one that it first had.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_first = False


def is_first_edition() -> bool:
    return _first


@contextmanager
def first_edition(enabled: bool = True) -> Iterator[None]:
    global _first
    before, _first = _first, enabled
    try:
        yield
    finally:
        _first = before
