"""Entities in a sentence's tags, and the schemes in which tags are written."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from data_utils.readers.cells import normalize_name
from data_utils.readers.labels import fold_label
from data_utils.readers.tagged import TAG

Scheme = Literal["IOB1", "IOB2", "BIOES", "BMES", "BILOU"]
JOINER = "\t"  # A sentence's tags are kept as one string, so that it is one answer like any other.
FIRST, LAST = "BSU", "ESLU"  # the places that always begin an entity, and those that always end one
# The letters of an entity's first word, of a word inside it, of its last word, and of a lone word.
PLACES = {"IOB1": "IIII", "IOB2": "BIIB", "BIOES": "BIES", "BMES": "BMES", "BILOU": "BILU"}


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
    cuts = [
        at
        for at, (left, right) in enumerate(pairwise(["O", *tags, "O"]))
        if "O" in (left, right) or left[0] in LAST or right[0] in FIRST or left[2:] != right[2:]
    ]
    return [Entity(tags[at][2:], at, stop) for at, stop in pairwise(cuts) if tags[at] != "O"]


def in_scheme(tags: Sequence[str], scheme: Scheme) -> list[str]:
    first, inside, last, lone = list(PLACES[scheme])
    written = ["O"] * len(tags)
    for name, start, stop in entities(tags):
        places = first + inside * (stop - start - 2) + last if stop - start > 1 else lone
        # IOB1 has a B only where an entity follows another of its type.
        if scheme == "IOB1" and start and tags[start - 1] != "O" and tags[start - 1][2:] == name:
            places = "B" + places[1:]
        written[start:stop] = [f"{place}-{name}" if name else place for place in places]
    return written


def scheme_of(sentences: Sequence[Sequence[str]]) -> Scheme:
    """Detect the scheme from its own letters, or else from how most entities begin."""
    letters = {tag[0] for tags in sentences for tag in tags}
    if letters & set("MLUES"):
        return "BMES" if "M" in letters else "BILOU" if letters & set("LU") else "BIOES"
    firsts = Counter(tags[entity.start][0] for tags in sentences for entity in entities(tags))
    return "IOB1" if firsts["I"] > firsts["B"] else "IOB2"
