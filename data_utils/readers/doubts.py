"""Telling the user when what was read is probably not what was meant: most was left out, or it is not prose."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from data_utils.readers.reading import InputFile, Paragraph

SAMPLE_PARAGRAPHS, SAMPLE_CHARS = 64, 300
FEWEST_CHARS, FEWEST_LINES = 60, 20  # less tells nothing
LEAST_IN_WORDS = 0.65  # of the characters. Prose has 0.8 to 0.97, and code under 0.5
_WORD = re.compile(r"(?<!\S)[!-/:-@\[-`{-~]*+([a-zA-Z][a-zA-Z'-]{0,29}+)[!-/:-@\[-`{-~]*+(?!\S)")
_OTHER_SCRIPTS = re.compile(r"[^\x00-\x7f]")


class Report(BaseModel):
    """How a file, or a piece of one, was read. It names no file, since it is kept by content."""

    read_as: Annotated[
        str, BeforeValidator(lambda text: text.encode(errors="replace"))
    ]  # a header may be undecodable
    skipped: int = 0
    first_skipped: str = ""
    doubts: dict[str, str] = {}  # by kind, a sentence that lacks its subject


def watched(file: InputFile, paragraphs: Iterable[Paragraph]) -> Iterator[Paragraph]:
    """Pass the paragraphs on, and at their end add to the file's doubts from an even sample of them."""
    sample: list[str] = []
    stride, kept = 1, 0
    for number, paragraph in enumerate(paragraphs):
        kept += len(paragraph[1])
        if not number % stride:
            sample.append(paragraph[1][:SAMPLE_CHARS])
            if len(sample) == 2 * SAMPLE_PARAGRAPHS:
                sample, stride = sample[::2], 2 * stride
        yield paragraph
    if file.skipped and 3 * kept < file.chars:
        file.doubts["skipped"] = (
            f"gave only {kept / file.chars:.1%} of its characters once bad records were skipped."
        )
    if looks := _other_than_prose(list(filter(None, sample))):
        file.doubts["prose"] = (
            f"does not look like prose: {looks}, as in {sample[len(sample) // 2]!r:.70}. It is trained on as it is. "
            "If that is wrong, leave it out, or set data_format or text_key."
        )


def warnings_of(files: Iterable[tuple[str, Sequence[Report]]]) -> list[str]:
    """A line for each kind of doubt, from each file's name and its pieces' reports. One odd piece in many is none."""
    first: dict[str, tuple[str, str]] = {}
    counts: Counter[str] = Counter()
    skipped, first_skipped = 0, ""
    for name, reports in files:
        for kind, pieces in Counter(kind for report in reports for kind in report.doubts).items():
            if kind != "prose" or 4 * pieces >= len(reports):
                first.setdefault(
                    kind, (name, next(one.doubts[kind] for one in reports if kind in one.doubts))
                )
                counts[kind] += 1
        for report in reports:
            skipped += report.skipped
            first_skipped = first_skipped or (
                report.first_skipped and f"{name}, {report.first_skipped}"
            )
    lines = [f"Skipped {skipped:,} bad record(s). The first: {first_skipped}"] if skipped else []
    for kind, (name, doubt) in first.items():
        lines.append(
            f"{name} {doubt}"
            + (f" So it is with {counts[kind] - 1:,} more file(s)." * (counts[kind] > 1))
        )
    return lines


def _is_no_sentence(line: str) -> bool:
    return (
        len(line) < 40
        and len(line.split()) < 5
        and (line[-1].isalnum() or (line.isascii() and " " not in line))
    )


def _other_than_prose(sample: list[str]) -> str | None:
    text = " ".join(sample)
    if (size := len("".join(text.split()))) < FEWEST_CHARS:
        return None
    # Other scripts need no spaces between their words, so each of their characters counts as a word.
    spaced, others = _OTHER_SCRIPTS.subn(" ", " ".join(text.split()))
    if (in_words := (others + sum(map(len, _WORD.findall(spaced)))) / size) < LEAST_IN_WORDS:
        return f"only {in_words:.0%} of it is words"
    if len(sample) >= FEWEST_LINES:
        if sum("\t" in line for line in sample) > 0.8 * len(sample):
            return "its lines are columns with tabs between them"
        if sum(map(_is_no_sentence, sample)) > 0.8 * len(sample):
            return "its lines are a few words each"
    return None
