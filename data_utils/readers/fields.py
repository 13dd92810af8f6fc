"""Choose the fields of a corpus's records that hold the text.

Without `text_key` or a field named `text`, a field is chosen if it holds over four times as much
prose as any other in the first 128 records, or 1.5 times for a usual name such as `body`. A
labelled task's file gives both texts of a pair, or its `tokens` joined, and never its labels.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from more_itertools import collapse

from data_utils.readers import tagged
from data_utils.readers.cells import TOTAL, Uncalculated, match_keys
from data_utils.readers.columns import LABEL_KEYS, TEXT_KEYS
from data_utils.readers.header import TEXT_NAMES
from data_utils.readers.messages import NOT_CALCULATED, list_names
from data_utils.readers.reading import InputFile, Record
from data_utils.readers.records import prose_in, repeats_header
from data_utils.support.errors import UserError

PAIRS = [keys for keys in TEXT_KEYS if len(keys) == 2]
OTHER_TEXTS = [(name,) for name in TEXT_NAMES if not any(name in pair for pair in PAIRS)]
LEAST_SHARE = 0.25  # Of the records' prose. A guessed field with less is probably their title.
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class TextFields:
    keys: tuple[str, ...]  # Each is a field's name, or the dotted path to a nested one.
    joiner: str = "\n"  # It joins a list's items, which are lines or else words.

    @property
    def columns(self) -> set[str]:
        return {*self.keys, *(key.partition(".")[0] for key in self.keys)}

    def texts(
        self, file: InputFile, records: Iterable[tuple[int, Record]], unit: str
    ) -> Iterator[str]:
        """Yield the text of each record. A record without the field is a bad record."""
        for number, record in records:
            try:
                if not (file.header and repeats_header(record)):
                    yield "\n".join(self._text(record, key) for key in self.keys)
            except ValueError as problem:
                file.bad_record(number, str(problem), unit=unit)

    def _text(self, record: Record, key: str) -> str:
        if key not in record and key.partition(".")[0] not in record:
            raise ValueError(
                f"there is no '{key}', only {list_names(map(repr, record)) or 'nothing'}"
            )
        value = _at(record, key)
        items = list(collapse(value, (dict, tuple)))
        if not all(isinstance(item, str) for item in items):
            shown = "null" if value is None else f"{value!r:.40}"
            inner = [f" (text_key: {path} reads what it holds)" for path in prose_in({key: value})]
            raise ValueError(f"'{key}' is {shown}, not text{''.join(inner[:1])}")
        if isinstance(value, Uncalculated):
            raise ValueError(f"'{key}' {NOT_CALCULATED}")
        text = self.joiner.join(items)
        if not text.isascii() and SURROGATE.search(text):
            raise ValueError(f"'{key}' holds half of a surrogate pair, which is not a character")
        return "" if text == tagged.DOCUMENT_START or TOTAL.fullmatch(text) else text


def find_text(file: InputFile, sample: list[Record], where: str) -> TextFields:
    """Return the fields that the user named, a labelled pair, `text`, or the one with the prose."""
    names = list(dict.fromkeys(key for record in sample for key in record))
    prose = sum(map(prose_in, sample), Counter[str]())
    wanted = file.reading.text_key
    if wanted:
        parts = [wanted] if wanted in names else wanted.split(",")
        keys = [_named(part.strip(), names, sample) for part in parts]
        problem = f"there is no field '{wanted}'"
    else:
        keys = _guess(names, prose, sample[0])
        problem = "it is not clear which field holds the text"
    if not keys or not all(keys):
        choices = list_names(map(repr, dict.fromkeys([*names, *prose])))
        raise UserError(f"{file.path}, {where}: {problem}. Set text_key to one of: {choices}.")

    items = [
        item
        for record in sample
        for item in islice(collapse(_at(record, keys[0]), (dict, tuple)), 1000)
    ]
    if len(items) > len(sample) and sum(map(_is_word, items)) > 0.8 * len(items):
        return TextFields(tuple(keys), " ")
    taken = sum(size for path, size in prose.items() if {path, path.partition(".")[0]} & {*keys})
    # A task's text is what its labels are about, whatever else its records hold.
    is_task = len(keys) == 2 or match_keys(names, [("label",), ("labels",)])
    if not wanted and not is_task and taken < LEAST_SHARE * prose.total():
        chosen, largest = ",".join(keys), max(prose, key=prose.__getitem__)
        raise UserError(
            f"{file.path}: reading '{chosen}' would leave out {1 - taken / prose.total():.0%} of "
            f"its text. Set text_key to '{largest}', to both ('{chosen},{largest}') or, if that "
            f"is meant, to '{chosen}'."
        )
    return TextFields(tuple(keys))


def _guess(names: list[str], prose: Counter[str], first: Record) -> list[str]:
    if {"_id", "title", "text"} <= set(names):
        return ["title", "text"]  # It is a search corpus in BEIR's layout.
    text = _named("text", names, [])
    pair = match_keys(names, PAIRS)
    if pair and text in ("", *pair) and all(prose[key] for key in pair):
        is_labelled = match_keys(names, LABEL_KEYS)
        is_task = is_labelled and not match_keys(names, OTHER_TEXTS)
        if is_task or 2 * sum(prose[key] for key in pair) > prose.total():
            return pair
    if text:
        return [text]
    ranked = [(key, size) for key, size in prose.most_common() if key in names]
    (largest, most), (_, second), *_ = [*ranked, ("", 0), ("", 0)]
    lead = 1.5 if largest.casefold() in TEXT_NAMES else 4
    lists = [key for key, value in first.items() if isinstance(value, list)]
    words = match_keys(lists, tagged.WORD_KEYS)
    return [largest] if most > lead * second else words


def _named(wanted: str, names: list[str], sample: list[Record]) -> str:
    """Return a field's name as the file spells it, or "" if there is none."""
    if wanted in names or any(_at(record, wanted) for record in sample):
        return wanted
    return "".join(match_keys(names, [(wanted,)]))


def _is_word(item: object) -> bool:
    """A sentence in a script without spaces is longer than a word."""
    return isinstance(item, str) and " " not in item and (item.isascii() or len(item) < 12)


def _at(value: Any, path: str) -> Any:
    """Return the value at a dotted path, or a list of the values within a list's items."""
    if isinstance(value, list):
        found = (_at(item, path) for item in value)
        return [item for item in found if item is not None]
    if not isinstance(value, dict):
        return None
    first, _, rest = path.partition(".")
    return value[path] if path in value else _at(value.get(first), rest)
