"""Which fields of a file's records hold the text, and how much prose the others hold."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from data_utils.readers import labelled, tagged
from data_utils.readers.delimited import TEXT_NAMES
from data_utils.readers.reading import InputFile, Record, first_surrogate
from data_utils.readers.tables import prose_in
from data_utils.support.errors import UserError

PAIRS = [keys for keys in labelled.TEXT_KEYS if len(keys) == 2]
OTHER_TEXTS = [(name,) for name in TEXT_NAMES if not any(name in pair for pair in PAIRS)]
MOST_FIELDS = 1000  # where keys are ids, there is no end to them
MEASURE_EVERY = 16


@dataclass(frozen=True)
class TextFields:
    keys: tuple[str, ...]  # each is a field's name, or the dotted path to a nested one
    holds_words: bool = False  # a list is the tokens of a sentence, and not the lines of a document

    @property
    def columns(self) -> set[str]:
        """Those that a record needs."""
        return {*self.keys, *(key.partition(".")[0] for key in self.keys)}

    def texts(
        self, file: InputFile, records: Iterable[tuple[int, Record]], unit: str
    ) -> Iterator[str]:
        prose: Counter[str] = Counter()
        for count, (number, record) in enumerate(records):
            if not count % MEASURE_EVERY and not file.reading.text_key and len(prose) < MOST_FIELDS:
                prose.update(prose_in(record))
            texts = []
            for key in self.keys:
                if key not in record and key.partition(".")[0] not in record:
                    problem = f"there is no '{key}', only {_listed(record)}"
                elif (text := _as_text(value := _at(record, key), self.holds_words)) is None:
                    problem = (
                        f"'{key}' is {'null' if value is None else f'{value!r:.40}'}, not text"
                    )
                    if isinstance(value, list | dict) and (
                        inner := prose_in({key: value}).most_common(1)
                    ):
                        problem += f" (text_key: {inner[0][0]} reads what it holds)"
                elif first_surrogate(text) is not None:
                    problem = f"'{key}' holds half of a surrogate pair, which is no character"
                else:
                    texts.append(text)
                    continue
                file.bad_record(number, problem, unit=unit)
                break
            else:
                yield "\n".join(texts)
        self.doubt(file, prose)

    def doubt(self, file: InputFile, prose: Counter[str]) -> None:
        """Say so if these fields were a guess, and leave out most of the prose."""
        others = Counter({key: size for key, size in prose.items() if key not in self.keys})
        if (
            not file.reading.text_key
            and not self.holds_words
            and 2 * others.total() > prose.total()
        ):
            chosen, [(largest, _)] = ",".join(self.keys), others.most_common(1)
            file.doubts["left out"] = (
                f"was read from '{chosen}', which leaves out {others.total() / prose.total():.0%} of its text. Set "
                f"text_key to '{largest}', to several fields ('{chosen},{largest}') or, if meant, to '{chosen}'."
            )


def find_text(file: InputFile, sample: list[Record], where: str) -> TextFields:
    """The fields that the user named, or a labelled pair, or `text`, or the one field that is plainly the prose."""
    names = list(dict.fromkeys(key for record in sample for key in record))
    prose = sum(map(prose_in, sample), Counter[str]())
    choices = list(dict.fromkeys([*names, *(key for key, _ in prose.most_common())]))
    if wanted := file.reading.text_key:
        found = [_named(wanted, names, sample)]
        if None in found and "," in wanted:
            found = [_named(key.strip(), names, sample) for key in wanted.split(",")]
        keys, problem = (
            [] if None in found else list(filter(None, found)),
            f"there is no field '{wanted}'",
        )
    else:
        keys, problem = _guess(names, sample, prose), "it is not plain which field holds the text"
    if not keys:
        raise UserError(
            f"{file.path}, {where}: {problem}. Set text_key to one of: {_listed(choices)}."
        )
    fields = TextFields(tuple(keys), len(keys) == 1 and _holds_words(keys[0], sample))
    fields.doubt(file, prose)
    return fields


def _guess(names: list[str], sample: list[Record], prose: Counter[str]) -> list[str]:
    text, pair = _named("text", names, sample), labelled.match_keys(names, PAIRS)
    if pair and text in (None, *pair) and all(prose[key] for key in pair):
        is_task = labelled.match_keys(names, labelled.LABEL_KEYS) and not labelled.match_keys(
            names, OTHER_TEXTS
        )
        if is_task or 2 * sum(prose[key] for key in pair) > prose.total():
            return pair
    if text:
        return [text]
    sizes = {key: sum(_prose_size(record.get(key)) for record in sample) for key in names}
    if ranked := sorted(filter(sizes.__getitem__, names), key=sizes.__getitem__, reverse=True):
        lead = 1.5 if ranked[0].casefold() in TEXT_NAMES else 4
        if all(sizes[ranked[0]] > lead * sizes[other] for other in ranked[1:]):
            return ranked[:1]
    return (
        labelled.match_keys([key for key in names if _holds_words(key, sample)], tagged.WORD_KEYS)
        or []
    )


def _named(wanted: str, names: list[str], sample: list[Record]) -> str | None:
    if wanted in names or (
        "." in wanted and any(_as_text(_at(record, wanted)) for record in sample)
    ):
        return wanted
    return next((key for key in names if key.strip().casefold() == wanted.casefold()), None)


def _holds_words(key: str, sample: list[Record]) -> bool:
    """Lists of strings with no spaces, which are called tokens or have a list of as many tags beside them."""
    items = []
    for record in sample:
        if not isinstance(value := record.get(key), list):
            continue
        alike = sum(
            isinstance(other, list) and len(other) == len(value) for other in record.values()
        )
        is_tagged = alike > 1 and labelled.match_keys(list(record), tagged.TAG_KEYS)
        if key.casefold() not in ("tokens", "words") and not is_tagged:
            return False
        items += value[:1000]
    # A sentence in a script without spaces is longer than a word.
    words = sum(
        isinstance(item, str) and " " not in item and (item.isascii() or len(item) < 12)
        for item in items
    )
    return words > 0.8 * len(items)


def _at(value: Any, path: str) -> Any:
    """What stands at a dotted path. Through a list it is every item's, where the item has one."""
    if isinstance(value, list):
        return [found for item in value if (found := _at(item, path)) is not None]
    if not isinstance(value, dict):
        return None
    first, _, rest = path.partition(".")
    return value[path] if path in value else _at(value.get(first), rest)


def _as_text(value: Any, holds_words: bool = False) -> str | None:
    while isinstance(value, list) and any(isinstance(item, list) for item in value):
        value = [inner for item in value for inner in (item if isinstance(item, list) else [item])]
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return (
            ""
            if holds_words and value == [tagged.DOCUMENT_START]
            else (" " if holds_words else "\n").join(value)
        )
    return value if isinstance(value, str) else None


def _prose_size(value: Any) -> int:
    is_nested = isinstance(value, list) and any(
        isinstance(item, list) for item in value
    )  # such is read only if named
    text = "" if is_nested else _as_text(value) or ""
    return len(text) if " " in text or not text.isascii() else 0


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(f"{key!r:.40}" for key in islice(keys, 20)) or "nothing"
