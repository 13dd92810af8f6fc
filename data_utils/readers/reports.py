"""Statistics of reading a file or a piece of one, which `prepare` uses to check the corpus."""

import re
from collections.abc import Iterator

from pydantic import BaseModel

from data_utils.readers.documents import Layout, guess_layout, read_paragraphs
from data_utils.readers.extraction import EXTRACTORS
from data_utils.readers.reading import InputFile, Paragraph

SAMPLE_PARAGRAPHS = 64
SAMPLE_CHARS = 300  # Of each of those paragraphs.
FEWEST_CHARS = 200  # A shorter sample is not judged.
FEWEST_LINES = 20
LEAST_IN_WORDS = 0.5  # Of the characters. Prose has 0.8 to 0.97, and code under 0.5.
WORD = re.compile(r"(?<!\S)[!-/:-@\[-`{-~]*+([a-zA-Z][a-zA-Z'-]{0,29}+)[!-/:-@\[-`{-~]*+(?!\S)")


class Report(BaseModel):
    """It names no file, since it is kept in the cache by the file's content."""

    read_as: str
    chars: int = 0
    records: int = 0  # That were read. In plain text they are its paragraphs.
    skipped: int = 0
    first_skipped: str = ""
    not_prose: str = ""  # Why it does not look like prose.
    is_extracted: bool = False  # It is a PDF or the like, so there is no doubt of its format.


def read_reported(
    file: InputFile,
    reports: list[Report],
    layout: Layout | None = None,
    row_groups: range | None = None,
) -> Iterator[Paragraph]:
    """Yield the file's paragraphs, and then append its report to `reports`."""
    layout = layout or guess_layout(file)
    sample: list[str] = []
    chars = records = 0
    for opens, text in read_paragraphs(file, layout, row_groups):
        chars += len(text)
        records += opens or layout.kind in ("text", "wikitext", "conll")
        if text and len(sample) < SAMPLE_PARAGRAPHS:
            sample.append(text[:SAMPLE_CHARS])
        yield opens, text
    is_extracted = layout.kind in EXTRACTORS
    report = Report(
        read_as=layout.read_as.encode(errors="replace").decode(),  # A header may be undecodable.
        chars=chars,
        records=records,
        skipped=file.skipped,
        first_skipped=file.first_skipped,
        not_prose="" if is_extracted else _why_not_prose(sample),
        is_extracted=is_extracted,
    )
    reports.append(report)


def _why_not_prose(sample: list[str]) -> str:
    text = " ".join(" ".join(sample).split())
    size = len(text) - text.count(" ")
    # Other scripts need no spaces between their words, so each of their characters is one.
    spaced, others = re.subn(r"[^\x00-\x7f]", " ", text)
    in_words = others + sum(map(len, WORD.findall(spaced)))
    if size >= FEWEST_CHARS and in_words < LEAST_IN_WORDS * size:
        return f"only {in_words / size:.0%} of it is words, as in {sample[-1]!r:.70}"
    if len(sample) >= FEWEST_LINES and sum("\t" in line for line in sample) > 0.8 * len(sample):
        return f"its lines are columns with tabs between them, as in {sample[-1]!r:.70}"
    return ""
