"""Entities that are given by their characters in a text, and the words that are tagged for them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from data_utils import near_copies
from data_utils.readers.labelled import match_keys, spelt

WORD = re.compile(near_copies.WORD.pattern + r"|\S")
BOUNDS = [("start", "end"), ("start_offset", "end_offset"), ("begin", "end")]
TYPES = [("labels",), ("label",), ("type",), ("entity",), ("entity_group",), ("tag",)]


class Span(NamedTuple):
    start: int
    end: int
    type: str
    text: str | None = None  # What the file says stands there.


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each word starts and ends. A mark is a word, and so is a Chinese character."""
    return [word.span() for word in WORD.finditer(text)]


def spans_in(cell: Any) -> list[Span] | None:
    """The spans in a list of mappings or of [start, end, type]. None for any other cell."""
    if not isinstance(cell, list):
        return None
    spans = []
    for item in cell:
        parts, text = item, None
        if isinstance(item, dict):
            keys = (match_keys(list(item), BOUNDS) or []) + (match_keys(list(item), TYPES) or [])
            parts, text = [item[key] for key in keys], item.get("text")
        if not isinstance(parts, list | tuple) or len(parts) != 3:
            return None
        start, end, types = parts
        if not isinstance(start, int) or not isinstance(end, int):
            return None
        for name in types if isinstance(types, list) else [types]:
            spans.append(Span(start, end, spelt(name), text if isinstance(text, str) else None))
    return spans


def tag_words(text: str, spans: Sequence[Span]) -> tuple[list[str], list[str], bool]:
    """A text's words, their IOB2 tags, and whether a span was widened to take in a whole word.

    Raises ValueError for spans that no tags can show, or that do not fit the text.
    """
    places = word_spans(text)
    starts, ends = [start for start, _ in places], [end for _, end in places]
    tags = ["O"] * len(places)
    is_widened = False
    for start, end, name, quoted in dict.fromkeys(spans):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        if not 0 <= start < end <= len(text) or first >= stop or not name:
            raise ValueError(f"the span from {start} to {end} has no type, or no words in the text")
        if quoted is not None and _letters(quoted) != _letters(text[start:end]):
            raise ValueError(f"the span {quoted!r:.40} points at {text[start:end]!r:.40}")
        own = [f"B-{name}"] + [f"I-{name}"] * (stop - first - 1)
        if set(tags[first:stop]) != {"O"}:
            raise ValueError(
                f"the span {text[start:end]!r:.40} overlaps another, but a word has one tag"
            )
        tags[first:stop] = own
        is_widened |= starts[first] < start or ends[stop - 1] > end
    return [text[start:end] for start, end in places], tags, is_widened


def _letters(text: str) -> str:
    """Label Studio quotes a line break as a backslash and an n."""
    return re.sub(r"\s|\\n", "", text)
