"""Convert entities that are given by character offsets into words with tags.

A span always stays as it was marked. If at least 5% of the spans start or end inside a word, the
parts that they leave out are stored in task.json as `affixes`, and are cut off every word in
`predict` too. Otherwise only the marked word is cut, which `predict` cannot repeat.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from data_utils import near_copies
from data_utils.readers.cells import cell_text, each_of, match_keys

WORD = re.compile(near_copies.WORD.pattern + r"|\S")
ASTRAL = re.compile("[\U00010000-\U0010ffff]")  # JavaScript counts each of these twice.
BOUNDS = [("start", "end"), ("start_offset", "end_offset"), ("begin", "end")]
TYPES = each_of("labels label type entity entity_group tag")
LEAST_AFFIXED = 0.05  # If a smaller share of the spans cut a word, those are slips of the mouse.


class Span(NamedTuple):
    start: int
    end: int
    type: str
    text: str | None = None  # What the file says stands there.


Marked = tuple[str, list[Span]]  # A text with its spans.


def word_spans(
    text: str, affixes: Collection[str] = (), cuts: Collection[int] = ()
) -> list[tuple[int, int]]:
    """Return where each word starts and ends. A punctuation mark or Chinese character is a word.

    Words are also cut at the offsets `cuts`, and at `affixes`, which are written "pre-" or "-fix".
    """
    affixes = set(affixes)
    sizes = {len(affix) - 1 for affix in affixes}
    places: list[tuple[int, int]] = []
    for match in WORD.finditer(text):
        word, (start, end) = match[0], match.span()
        inside = {start + size for size in sizes if f"{word[:size]}-" in affixes}
        inside |= {end - size for size in sizes if f"-{word[-size:]}" in affixes}
        inside |= {at for at in range(start, end) if at in cuts}
        places += pairwise(sorted({start, end, *(at for at in inside if start < at < end)}))
    return places


def spans_in(cell: Any) -> list[Span] | None:
    """Return the spans in a list of mappings or of [start, end, type]. None for any other cell."""
    if not isinstance(cell, list):
        return None
    spans = []
    for item in cell:
        parts, text = item, None
        if isinstance(item, dict):
            keys = match_keys(list(item), BOUNDS) + match_keys(list(item), TYPES)
            parts, text = [item[key] for key in keys], item.get("text")
        match parts:
            case [int(start), int(end), types]:
                quoted = text if isinstance(text, str) else None
                names = types if isinstance(types, list) else [types]
                spans += [Span(start, end, cell_text(name), quoted) for name in names]
            case _:
                return None
    return spans


def in_characters(rows: Sequence[Marked], from_browser: bool) -> list[Marked]:
    """Convert offsets from UTF-16 units, as browsers count them, if the spans then fit better.

    If both fit equally well, the file is converted only if it is known to come `from_browser`.
    """

    def convert(text: str, spans: list[Span]) -> Marked:
        ends = [char.end() + count for count, char in enumerate(ASTRAL.finditer(text), 1)]
        bounds = [[at - bisect_right(ends, at) for at in span[:2]] for span in spans]
        return text, [
            Span(start, end, *span[2:]) for (start, end), span in zip(bounds, spans, strict=True)
        ]

    def fit(rows: Iterable[Marked]) -> int:
        count = 0
        for text, spans in filter(lambda row: ASTRAL.search(row[0]), rows):
            starts, ends = map(set, zip(*word_spans(text), strict=True))
            count += sum(
                (s.start in starts) + (s.end in ends) + 3 * (s.text == text[s.start : s.end])
                for s in spans
            )
        return count

    converted = [convert(*row) for row in rows]
    return converted if fit(converted) + from_browser > fit(rows) else list(rows)


def find_affixes(rows: Sequence[Marked]) -> list[str]:
    """Return the parts of words that spans leave out, such as Korean particles, if usual."""
    affixes = []
    for text, spans in rows:
        for word in WORD.finditer(text) if spans else ():
            start, end = word.span()
            affixes += [
                f"{text[start : span.start]}-" for span in spans if start < span.start < end
            ]
            affixes += [f"-{text[span.end : end]}" for span in spans if start < span.end < end]
    is_usual = len(affixes) >= max(LEAST_AFFIXED * sum(len(spans) for _, spans in rows), 3)
    return sorted(set(affixes)) if is_usual else []


def tag_words(
    text: str, spans: Sequence[Span], affixes: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return a text's words and their IOB2 tags. Words are cut wherever a span starts or ends.

    Raises ValueError for spans that overlap, or that do not fit the text.
    """
    places = word_spans(text, affixes, {at for span in spans for at in span[:2]})
    starts, ends = [start for start, _ in places], [end for _, end in places]
    tags = ["O"] * len(places)
    for start, end, name, quoted in dict.fromkeys(spans):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        if not 0 <= start < end <= len(text) or first >= stop or not name:
            raise ValueError(f"the span from {start} to {end} has no type, or no words in the text")
        if quoted is not None and _letters(quoted) != _letters(text[start:end]):
            raise ValueError(f"the span {quoted!r:.40} points at {text[start:end]!r:.40}")
        if set(tags[first:stop]) != {"O"}:
            raise ValueError(
                f"the span {text[start:end]!r:.40} overlaps another, but a word has one tag"
            )
        tags[first:stop] = [f"B-{name}"] + [f"I-{name}"] * (stop - first - 1)
    return [text[start:end] for start, end in places], tags


def locate(text: str, words: Iterable[str]) -> list[tuple[int, int]]:
    """Return where each of the words that a text was cut into starts and ends."""
    places = [(0, 0)]
    for word in words:
        start = text.index(word, places[-1][1])
        places.append((start, start + len(word)))
    return places[1:]


def _letters(text: str) -> str:
    """Drop white space. Label Studio quotes a line break as a backslash and an n."""
    return re.sub(r"\s|\\n", "", text)
