"""A lazy concatenation of arrays."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

LONGEST_COPY = 1 << 15


class Joined(NDArrayOperatorsMixin):
    """A read-only array in which `part(n)` holds the range from `bounds[n]` to `bounds[n + 1]`.

    A short slice is a copy, so that it holds no file open, and a long slice is another `Joined`.
    Indexing with an array copies the range that it spans. Any other use copies everything.
    """

    def __init__(
        self,
        part: Callable[[int], np.ndarray],
        bounds: Sequence[int],
        dtype: np.dtype,
        span: range | None = None,
    ) -> None:
        self._part, self._bounds, self.dtype = part, bounds, dtype
        self._span = range(bounds[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step is None:
            span = self._span[index]
            if len(span) <= LONGEST_COPY:
                return self._copy(span)
            return Joined(self._part, self._bounds, self.dtype, span)
        if isinstance(index, int | np.integer):
            position = self._span[index]
            return self._copy(range(position, position + 1))[0]
        is_indices = isinstance(index, np.ndarray) and index.dtype.kind in "iu" and index.size
        if is_indices and index.min() >= 0:
            low = index.min()
            return self._copy(self._span[low : index.max() + 1])[index - low]
        return np.asarray(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return (value for view in self.views() for value in view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._copy(self._span), dtype)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(value) if isinstance(value, Joined) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self),)

    def between(self, start: int, stop: int) -> "Joined":
        return Joined(self._part, self._bounds, self.dtype, self._span[start:stop])

    def views(self) -> Iterator[np.ndarray]:
        """Yield a view of each part, in order."""
        return self._views(self._span)

    def _views(self, span: range) -> Iterator[np.ndarray]:
        at, number = span.start, bisect_right(self._bounds, span.start) - 1
        while at < span.stop:
            first = self._bounds[number]
            yield self._part(number)[at - first : span.stop - first]
            at, number = self._bounds[number + 1], number + 1

    def _copy(self, span: range) -> np.ndarray:
        # One part at a time, since joining them all at once would hold every file open.
        result, at = np.empty(len(span), self.dtype), 0
        for view in self._views(span):
            result[at : at + len(view)] = view
            at += len(view)
        return result
