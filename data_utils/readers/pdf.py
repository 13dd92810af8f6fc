"""The prose of a PDF: its text layer without running headers, with lines joined into paragraphs."""

import re
import unicodedata
from contextlib import closing
from typing import IO

from data_utils.readers.columnar import seekable
from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_PAGES = 5000
FEWEST_CHARS = 100  # A page with a picture and less text than this is a picture of text.
MOST_GARBLED = 0.2  # Of the characters.
GARBLED = re.compile("[\x00\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
LIGATURE = re.compile("[\ufb00-\ufb06]")
LINE_END_HYPHEN = re.compile("[\x02\ufffe]\\s*")  # PDFium marks it, and joins the two lines.
SOFT_HYPHEN = "\xad"
BROKEN_WORD = re.compile(f"\\b(\\w*){SOFT_HYPHEN} ?(\\w*)")

MOST_RUNNING_LINES = 5  # At each edge of a page.
PAGE_NUMBER = re.compile(r"\W*(page\W*)?\d{1,4}(\W*(of|/)\W*\d+)?\W*", re.IGNORECASE)
NUMBER = re.compile(r"\d{1,6}")

BULLET = re.compile(r"^[•◦▪■●‣·\uf0a7\uf0b7]\s*")
ITEM_NUMBER = re.compile(r"(\(?\w{1,4}\)|\d+\.[\d.]*|[a-zA-Z]\.) ")
CLAUSE_END = re.compile(r"""([.:;!?]["'”’)]*|[;,] (and|or))$""")
SHORT_LINE = 0.7  # Of the width of a page's full lines.
HEADING_WORDS = 10  # A longer line that ends with no mark is part of a sentence.
UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")

Page = list[str]  # Its lines.


def read_pdf(file: InputFile) -> list[str]:
    import pypdfium2 as pdfium

    with seekable(file) as stream:
        try:
            texts = _page_texts(file, stream)
        except pdfium.PdfiumError as error:
            if "password" in str(error).lower():
                raise UserError(f"{file.path} is locked with a password. Unlock it.") from None
            raise UserError(f"{file.path} is cut off or is no PDF. Save it again.") from None
    whole = "\n".join(texts)
    if len(GARBLED.findall(whole)) > MOST_GARBLED * len(whole):
        raise UserError(f"{file.path} has fonts that do not name their letters. Run OCR on it.")
    compounds = set(re.findall(r"\b\w+-\w+", whole.casefold()))

    def mended(word: re.Match[str]) -> str:
        """A hyphen at a line's end stays only if the document spells the word so elsewhere."""
        hyphenated = f"{word[1]}-{word[2]}"
        return hyphenated if hyphenated.casefold() in compounds else word[1] + word[2]

    paragraphs = _paragraphs(_without_running_lines(list(map(_lines, texts))))
    return [GARBLED.sub("", BROKEN_WORD.sub(mended, paragraph)) for paragraph in paragraphs]


def _page_texts(file: InputFile, stream: IO[bytes]) -> list[str]:
    import pypdfium2 as pdfium

    texts, pictures, size = [], 0, 0
    with closing(pdfium.PdfDocument(stream)) as document:
        if len(document) > MAX_PAGES:
            raise UserError(
                f"{file.path} has more than the limit of {MAX_PAGES:,} pages. Split it."
            )
        for number, page in enumerate(document, 1):
            with closing(page):
                texts.append(page.get_textpage().get_text_bounded())
                if len(texts[-1].strip()) < FEWEST_CHARS:
                    pictures += any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
            size += len(texts[-1])
            file.check_length(size, number, "page")
    if 2 * pictures > len(texts) or not any(map(str.strip, texts)):
        raise UserError(f"{file.path} is a scan: its pages hold pictures, not text. Run OCR on it.")
    return texts


def _lines(text: str) -> Page:
    text = LIGATURE.sub(lambda letters: unicodedata.normalize("NFKC", letters[0]), text)
    text = LINE_END_HYPHEN.sub(f"{SOFT_HYPHEN}\n", text)
    return list(filter(None, (" ".join(line.split()) for line in text.splitlines())))


def _without_running_lines(pages: list[Page]) -> list[Page]:
    """Peel page numbers, and lines that several pages share, off each page's top and bottom."""
    fewest_pages = 2 if len(pages) <= 4 else 3
    peeled = [list(page) for page in pages]
    seen_on: dict[object, set[int]] = {}
    for _ in range(MOST_RUNNING_LINES):
        for edge in (0, -1):
            filled = {number: page for number, page in enumerate(peeled) if page}
            forms = {number: _forms(page[edge], number) for number, page in filled.items()}
            for number, some in forms.items():
                for form in some:
                    seen_on.setdefault(form, set()).add(number)
            for number, page in filled.items():
                recurs = any(len(seen_on[form]) >= fewest_pages for form in forms[number])
                if recurs or PAGE_NUMBER.fullmatch(page[edge]):
                    del page[edge]
    # Where a page's last line reaches down to the footer, PDFium joins the two.
    footers = {page[-1] for page in pages if page}
    for footer in (one for one in footers if len(seen_on.get(one, ())) >= fewest_pages):
        for page in filter(None, peeled):
            page[-1] = page[-1].removesuffix(f" {footer}")
    before, after = (sum(len(line) for page in one for line in page) for one in (pages, peeled))
    return peeled if 4 * after > before else pages  # What makes up a document is no header.


def _forms(line: str, page: int) -> list[object]:
    """What another page's line would share with this one: all of it, or all but a page number."""
    counted = [
        (line[: number.start()], int(number[0]) - page, line[number.end() :])
        for number in NUMBER.finditer(line[:200])
    ]
    return [line, *counted]


def _paragraphs(pages: list[Page]) -> list[str]:
    paragraphs: list[list[str]] = []
    previous, previous_width = "", 0
    for page in filter(None, pages):
        width = sorted(map(len, page))[len(page) * 9 // 10]
        for line in page:
            if not previous or _opens_paragraph(line, previous, previous_width):
                paragraphs.append([])
            elif not UNSPACED.fullmatch(previous[-1] + line[0]):
                paragraphs[-1].append(" ")
            paragraphs[-1].append(BULLET.sub("", line))
            previous, previous_width = line, width
    return ["".join(lines) for lines in paragraphs]


def _opens_paragraph(line: str, previous: str, width: int) -> bool:
    """A PDF has only lines. A paragraph's last one stops where the next word would have fitted."""
    if BULLET.match(line) or (ITEM_NUMBER.match(line) and CLAUSE_END.search(previous)):
        return True
    ends_in_a_word = previous.count(" ") >= HEADING_WORDS and previous[-1].islower()
    if line[0].islower() or ends_in_a_word or previous.endswith((",", SOFT_HYPHEN)):
        return False
    return len(previous) + len(line[:20].partition(" ")[0]) < SHORT_LINE * width
