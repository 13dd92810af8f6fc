"""Plain text, WikiText and WikiExtractor's output: where their documents and paragraphs end.

The layout `auto` is `wrapped` if most lines stop at one width in mid-sentence, `lines` if there is
no blank line and most lines hold several sentences, and otherwise `blocks`. A file does not say
whether its blank lines separate documents or paragraphs, so documents are assumed.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

from data_utils.readers.reading import HEAD_SIZE, InputFile, Paragraph, TextLayout
from data_utils.readers.sentences import MAX_PARAGRAPH_CHARS, cut_paragraph, split_sentences

SAMPLE_LINES = 2000
BLANK_LINE_SEARCH_CHARS = 1 << 26
BLANK_LINE_BEFORE_TEXT = re.compile(r"\n[^\S\n]*\n[^\S\n]*[^\s\x1a]")
SENTENCE_END = re.compile(r"""[.!?。！？।؟]["'”’)\]]*$""")
WIKITEXT_TITLE = re.compile(r" ?= [^=\n][^\n]* = *\n")
# A quoted title may hold `>`, so a tag with quotes ends at a quote.
DOC_OPENING = re.compile(r"""\s*<doc(\s[^>"'\n]*|\s[^\n]*?["'] ?|\s[^>\n]*)?>""", re.IGNORECASE)


def guess_text_layout(file: InputFile) -> TextLayout:
    if file.reading.presplit_sentences:
        return "blocks"
    if is_wrapped(file.head):
        return "wrapped"
    lines = list(islice(filter(str.strip, file.head.split("\n")), 100))
    several_sentences = sum(len(split_sentences(line[:2000].strip())) > 1 for line in lines)
    return "lines" if 2 * several_sentences > len(lines) and not _has_blank_line(file) else "blocks"


def is_wrapped(text: str) -> bool:
    """Hard-wrapped lines stop where the next word would not fit, and seldom at a sentence's end."""
    lines = [line.rstrip() for line in text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]]
    breaks = [(line, after.split(None, 1)[0]) for line, after in pairwise(lines) if line and after]
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10] if breaks else 0
    forced = sum(
        len(line) + 1 + len(word) > 0.9 * width and not SENTENCE_END.search(line[-8:])
        for line, word in breaks
    )
    overlong = sum(len(line) > 1.3 * width for line in lines)
    return 30 <= width <= 200 and forced > 0.6 * len(breaks) and overlong < 0.1 * len(breaks)


def _has_blank_line(file: InputFile) -> bool:
    """This looks far beyond the head, since the first document may be a whole book."""
    with file.open_text() as stream:
        text = stream.read(HEAD_SIZE).lstrip("\ufeff").lstrip()
        for _ in range(BLANK_LINE_SEARCH_CHARS // HEAD_SIZE):
            if BLANK_LINE_BEFORE_TEXT.search(text):
                return True
            text = text[-100:] + stream.read(HEAD_SIZE)
    return False


def paragraphs_of(fragments: Iterable[str], layout: TextLayout) -> Iterator[Paragraph]:
    """Yield the paragraphs of some lines, or of parts of lines."""
    joins_lines = layout in ("wrapped", "book")
    blank_line_ends_document = layout not in ("file", "book")
    opens, mid_line, held = True, False, ""
    # The two more line breaks end the last line and the last paragraph.
    for fragment in chain(fragments, ["\n", "\n"]):
        blank = not mid_line and fragment.isspace()
        mid_line = not fragment.endswith("\n")
        held += fragment
        ends = not mid_line and (blank or not joins_lines)
        if ends or len(held) > MAX_PARAGRAPH_CHARS:
            parts = cut_paragraph(held)
            held = "" if ends else parts.pop()
            for part in filter(None, map(str.strip, parts)):
                yield opens, part
                opens = False
        if ends and (layout == "lines" or (blank and blank_line_ends_document)):
            opens = True


def wikitext_paragraphs(file: InputFile, needs_blank_line: bool) -> Iterator[Paragraph]:
    """A formula can look like a title. If titles have a blank line above, that tells them apart."""
    first = after_blank = True
    for _, line in file.lines():
        may_be_title = after_blank or not needs_blank_line
        opens = first or (may_be_title and bool(WIKITEXT_TITLE.match(line)))
        for part in filter(None, cut_paragraph(line.strip())):
            yield opens, part
            first = opens = False
        after_blank = line.isspace()


def doc_elements(file: InputFile) -> Iterator[str]:
    """Yield the text of each <doc>. The file is not valid XML, so only these tags are markup."""
    opened = size = 0  # `opened` is the line of the open element's tag.
    body: list[str] = []
    for number, line in file.lines(checked=False):
        tag = DOC_OPENING.match(line) if "<" in line[:20] else None
        if tag:
            if opened:
                file.bad_record(opened, f"this <doc> has no </doc> before line {number}")
            opened, size, body = number, 0, []
        if opened:
            body.append(line[tag.end() :] if tag else line)
            size += len(line)
            file.check_length(size, opened)
        elif line.strip():
            fix = "Remove it, or set data_format: text"
            file.bad_record(number, "text outside <doc> and </doc>", fix)
        if opened and ">" in line and line[-80:].rstrip().lower().endswith("</doc>"):
            text = "".join(body).rpartition("<")[0]
            if file.decodable(text, opened):
                yield text
            opened = 0
    if opened:
        file.bad_record(opened, "the file is cut off: this <doc> has no </doc>")
