"""Entities in a sentence's tags, and the schemes in which tags are written."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from data_utils.readers.cells import normalize_name
from data_utils.readers.labels import fold_label
from data_utils.readers.tagged import TAG

Scheme = Literal["IOB1", "IOB2", "BIOES", "BMES", "BILOU"]
JOINER = "\t"  # A sentence's tags are kept as one string, so that it is one answer like any other.
FIRST, LAST = "BSU", "ESLU"  # the places that always begin an entity, and those that always end one
# The letter of a word inside an entity, at its end, and alone.
PLACES = {"BIOES": ("I", "E", "S"), "BMES": ("M", "E", "S"), "BILOU": ("I", "L", "U")}


class Entity(NamedTuple):
    type: str
    start: int
    stop: int


def spell_tag(tag: str, types: dict[str, str]) -> str | None:
    """Return a tag in the form B-PER, or None if it is not one. `types` keeps first spellings."""
    parts = TAG.fullmatch(tag)
    if not parts or not parts["type"]:
        return tag.upper() if parts else None
    spelling = types.setdefault(normalize_name(fold_label(parts["type"])), parts["type"])
    return f"{parts['place'].upper()}-{spelling}"


def entities(tags: Sequence[str]) -> list[Entity]:
    """Return the entities in tags of any scheme. As in CoNLL's scorer, a stray I- begins one."""
    found: list[Entity] = []
    previous = "O"
    for at, tag in enumerate(tags):
        if tag != "O":
            if previous == "O" or previous[0] in LAST or tag[0] in FIRST or previous[2:] != tag[2:]:
                found.append(Entity(tag[2:], at, at + 1))
            else:
                found[-1] = found[-1]._replace(stop=at + 1)
        previous = tag
    return found


def in_scheme(tags: Sequence[str], scheme: Scheme) -> list[str]:
    written = ["O"] * len(tags)
    before = None
    for entity in entities(tags):
        places = "B" + "I" * (entity.stop - entity.start - 1)
        if scheme == "IOB1" and not (
            before and (before.type, before.stop) == (entity.type, entity.start)
        ):
            places = "I" * len(places)
        elif scheme in PLACES:
            inside, end, single = PLACES[scheme]
            places = places[:-1].replace("I", inside) + end if places[1:] else single
        written[entity.start : entity.stop] = [
            f"{place}-{entity.type}" if entity.type else place for place in places
        ]
        before = entity
    return written


def scheme_of(sentences: Iterable[Sequence[str]]) -> Scheme:
    """Detect the scheme from how most entities begin and end. A few are often ill-formed."""
    firsts: Counter[str] = Counter()
    lasts: Counter[str] = Counter()
    for tags in sentences:
        if any(tag[0] == "M" for tag in tags):
            return "BMES"
        for entity in entities(tags):
            firsts[tags[entity.start][0]] += 1
            lasts[tags[entity.stop - 1][0]] += 1
    if lasts["L"] + lasts["U"]:
        return "BILOU"
    return "BIOES" if lasts["E"] + lasts["S"] else "IOB1" if firsts["I"] > firsts["B"] else "IOB2"
