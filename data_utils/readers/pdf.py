"""Extract a PDF's text layer, without headers or line numbers, and join it into paragraphs.

Text is read in its stored order, so a table's cells run together and a footnote stays where the
page has it. A page counts as a scan if it has under 100 characters and images cover over 40% of it.
"""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_PAGES = 5000
MIN_PAGE_CHARS = 100  # A page that is mostly image and has less text than this is a scan.
MAX_GARBLED_FRACTION = 0.2
GARBLED = re.compile("[\x00\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
LIGATURE = re.compile("[\ufb00-\ufb06]")
LINE_END_HYPHEN = re.compile("[\x02\ufffe]\\s*")  # PDFium marks it, and joins the two lines.
SOFT_HYPHEN = "\xad"
BROKEN_WORD = re.compile(f"\\b(\\w*){SOFT_HYPHEN} ?(\\w*)")
# Spacing accents, each with its combining form.
ACCENTS = {"`": "\u0300", "ˆ": "\u0302", "^": "\u0302", "ˇ": "\u030c", "~": "\u0303"} | {
    accent: unicodedata.normalize("NFKC", accent)[1] for accent in "´˜¨¯˘˙˚˝¸˛"
}

MAX_HEADER_LINES = 5  # At each edge of a page.
PAGE_NUMBER = re.compile(r"\W*(page\W*)?\d{1,4}(\W*(of|/)\W*\d+)?\W*", re.IGNORECASE)
NUMBER = re.compile(r"\d{1,6}")
MARGIN_NUMBERS = (re.compile(r"^\d{1,5}(?![\d.,)]) ?"), re.compile(r" ?(?<!\d)\d{1,5}$"))
MIN_LINE_NUMBERS = 4
DIGIT_COLUMN = re.compile(r"123456789(?=\s+10\b)")  # PDFium takes it for vertical text.

BULLET = re.compile(r"^[•◦▪■●‣·\uf0a7\uf0b7]\s*")
ITEM_NUMBER = re.compile(r"(\(?\w{1,4}\)|\d+\.[\d.]*|[a-zA-Z]\.) ")
CLAUSE_END = re.compile(r"""([.:;!?]["'”’)]*|[;,] (and|or))$""")
SHORT_LINE = 0.7  # As a fraction of the length of a page's full lines.
HEADING_WORDS = 10  # A longer line without final punctuation is part of a sentence.
UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")

Page = list[str]  # The lines of a page.


def read_pdf(file: InputFile, by_page: bool = False) -> Iterator[list[str] | str]:
    """Yield a phrase for each scanned page, then the paragraphs of the file or of every page."""
    texts, scans = _page_texts(file)
    full_text = "\n".join(texts)
    if not full_text.strip():
        raise UserError(f"{file.path} is a scan: its pages hold images, not text. Run OCR on it.")
    if len(GARBLED.findall(full_text)) > MAX_GARBLED_FRACTION * len(full_text):
        raise UserError(f"{file.path} has fonts with no Unicode mapping. Run OCR on it.")
    for number in scans:
        yield f"has a scan, not text, on page {number}. Run OCR on it."
    compounds = set(re.findall(r"\b\w+-\w+", full_text.casefold()))

    def rejoin(word: re.Match[str]) -> str:
        """Keep a line-end hyphen only if the document hyphenates the same word elsewhere."""
        hyphenated = f"{word[1]}-{word[2]}"
        return hyphenated if hyphenated.casefold() in compounds else word[1] + word[2]

    pages = list(map(_lines, texts))
    for pattern in MARGIN_NUMBERS:
        _strip_line_numbers(pages, pattern)
    pages = _strip_headers([list(filter(None, page)) for page in pages])
    for number in scans:
        pages.insert(number - 1, [])
    for part in [[page] for page in pages] if by_page else [pages]:
        yield [GARBLED.sub("", BROKEN_WORD.sub(rejoin, text)) for text in join_lines(part)]


def _page_texts(file: InputFile) -> tuple[list[str], list[int]]:
    """Return the text of each page that is not a scan, and the numbers of the scanned pages."""
    import pypdfium2 as pdfium

    texts, scans, size = [], [], 0
    try:
        with file.open_seekable() as stream, closing(pdfium.PdfDocument(stream)) as document:
            if len(document) > MAX_PAGES:
                raise UserError(f"{file.path} is over the limit of {MAX_PAGES:,} pages. Split it.")
            for number, page in enumerate(document, 1):
                with closing(page):
                    text = _page_text(page.get_textpage())
                    if len(text.strip()) < MIN_PAGE_CHARS and _is_mostly_image(page):
                        scans.append(number)
                    else:
                        texts.append(text)
                size += len(text)
                file.check_length(size, number, "page")
    except pdfium.PdfiumError as error:
        if "password" in str(error).lower():
            raise UserError(f"{file.path} is locked with a password. Unlock it.") from None
        raise UserError(f"{file.path} is cut off or is not a PDF. Save it again.") from None
    return texts, scans


def _is_mostly_image(page: Any) -> bool:
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    area = 0.0
    for item in page.get_objects([FPDF_PAGEOBJ_IMAGE]):
        bounds = item.get_bounds()
        while item := item.container:  # Bounds are relative to the enclosing form.
            bounds = item.get_matrix().on_rect(*bounds)
        area += (bounds[2] - bounds[0]) * (bounds[3] - bounds[1])
    return area > 0.4 * page.get_width() * page.get_height()


def _page_text(textpage: Any) -> str:
    """Return a page's text. TeX draws an accent as a separate glyph, which is composed here."""
    from pypdfium2.raw import FPDFText_GetUnicode

    text: str = textpage.get_text_bounded()
    if not any(accent in text for accent in ACCENTS):
        return text
    chars = [chr(FPDFText_GetUnicode(textpage, index)) for index in range(textpage.count_chars())]
    for index in [index for index, char in enumerate(chars) if char in ACCENTS]:
        left, bottom, right, top = textpage.get_charbox(index)
        # The letter is usually adjacent, but PDFium can move a raised accent to the line's end.
        nearby = range(max(index - 100, 0), min(index + 100, len(chars)))
        for other in sorted(nearby, key=lambda other: abs(other - index)):
            if chars[other].isalpha() and chars[other] not in ACCENTS:
                x0, y0, x1, y1 = textpage.get_charbox(other)
                if x0 < (left + right) / 2 < x1 and max(bottom - y1, y0 - top) < (y1 - y0) / 2:
                    letter = chars[other].replace("ı", "i") + ACCENTS[chars[index]]
                    chars[other], chars[index] = unicodedata.normalize("NFC", letter), ""
                    break
    # PDFium returns a character beyond U+FFFF as two surrogates.
    return "".join(chars).encode("utf-16", "surrogatepass").decode("utf-16", "ignore")


def _lines(text: str) -> Page:
    text = LIGATURE.sub(lambda letters: unicodedata.normalize("NFKC", letters[0]), text)
    text = LINE_END_HYPHEN.sub(f"{SOFT_HYPHEN}\n", DIGIT_COLUMN.sub("", text))
    return list(filter(None, (" ".join(line.split()) for line in text.splitlines())))


def _strip_line_numbers(pages: list[Page], pattern: re.Pattern[str]) -> None:
    """Remove margin numbers that count every line or every fifth line, in place.

    A numbered list or table also counts up, but its numbers do not interrupt running text.
    """
    lines = [(page, row) for page in pages for row in range(len(page))]
    texts = [pattern.sub("", page[row]) for page, row in lines]
    matches = enumerate(pattern.search(page[row]) for page, row in lines)
    numbers = {index: int(match[0]) for index, match in matches if match}

    def interrupts(index: int) -> bool:
        text = texts[index]
        return not text or (len(text) > 30 and text[0].isalpha() and not text[:2].istitle())

    for step in (1, 5):
        runs: list[list[int]] = []  # The line indices of each sequence of numbers.
        expecting: dict[int, list[int]] = {}
        for index, number in numbers.items():
            run = expecting.pop(number, [])
            if not run or not step // 2 < index - run[-1] <= step + 2 * MAX_HEADER_LINES:
                runs.append(run := [])
            run.append(index)
            expecting[number + step] = run
        long_runs = [run for run in runs if len(run) >= MIN_LINE_NUMBERS]
        found = [run for run in long_runs if 4 * sum(map(interrupts, run)) >= len(run)]
        # Where numbering restarts on each page, a short page or a page of headings counts too.
        restarts = [run for run in runs if found and len(run) > 1 and numbers[run[0]] == step]
        for index in (index for run in found + restarts for index in run):
            page, row = lines[index]
            page[row] = re.sub(r"(?<=\w)-$", SOFT_HYPHEN, texts[index])


def _strip_headers(pages: list[Page]) -> list[Page]:
    """Remove page numbers, and lines that several pages share, from each page's top and bottom."""
    min_pages = 2 if len(pages) <= 4 else 3
    stripped = [list(page) for page in pages]
    seen_on: dict[object, set[int]] = {}
    for edge in (0, -1) * MAX_HEADER_LINES:
        keys = {at: _header_keys(page[edge], at) for at, page in enumerate(stripped) if page}
        for number, page_keys in keys.items():
            for key in page_keys:
                seen_on.setdefault(key, set()).add(number)
        for number, page_keys in keys.items():
            recurs = any(len(seen_on[key]) >= min_pages for key in page_keys)
            if recurs or PAGE_NUMBER.fullmatch(stripped[number][edge]):
                del stripped[number][edge]
    # If a page's last line reaches down to the footer, PDFium joins the two.
    last_lines = {page[-1] for page in pages if page}
    for footer in (line for line in last_lines if len(seen_on.get(line, ())) >= min_pages):
        for page in filter(None, stripped):
            page[-1] = page[-1].removesuffix(f" {footer}")
    # Keep the pages unchanged if stripping headers would remove over 75% of the text.
    before, after = (sum(len("".join(page)) for page in each) for each in (pages, stripped))
    return stripped if 4 * after > before else pages


def _header_keys(line: str, page: int) -> list[object]:
    """Return keys that match the same line on another page, with or without a page number in it."""
    numbered = [
        (line[: number.start()], int(number[0]) - page, line[number.end() :])
        for number in NUMBER.finditer(line[:200])
    ]
    return [line, *numbered]


def join_lines(pages: list[Page]) -> list[str]:
    """Join hard-wrapped, non-empty lines into paragraphs."""
    paragraphs: list[list[str]] = []
    previous, previous_width = "", 0
    for page in filter(None, pages):
        width = sorted(map(len, page))[len(page) * 9 // 10]
        for line in page:
            if not previous or _starts_paragraph(line, previous, previous_width):
                paragraphs.append([])
            elif not UNSPACED.fullmatch(previous[-1] + line[0]):
                paragraphs[-1].append(" ")
            paragraphs[-1].append(BULLET.sub("", line))
            previous, previous_width = line, width
    return ["".join(lines) for lines in paragraphs]


def _starts_paragraph(line: str, previous: str, width: int) -> bool:
    """Detect a list item, or a previous line that ended although the next word would have fit."""
    if BULLET.match(line) or (ITEM_NUMBER.match(line) and CLAUSE_END.search(previous)):
        return True
    ends_in_a_word = previous.count(" ") >= HEADING_WORDS and previous[-1].islower()
    if line[0].islower() or ends_in_a_word or previous.endswith((",", SOFT_HYPHEN)):
        return False
    return len(previous) + len(line[:20].partition(" ")[0]) < SHORT_LINE * width
