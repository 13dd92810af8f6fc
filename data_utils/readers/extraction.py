"""Extract plain text from PDF, Word, HTML, Markdown and e-mail files."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

from data_utils.readers.formats import refuse_lfs_pointer
from data_utils.readers.mail import MAIL_START, read_mail
from data_utils.readers.markup import read_html, read_markdown
from data_utils.readers.pdf import read_pdf
from data_utils.readers.reading import (
    DOCUMENT_SUFFIXES,
    DataFormat,
    InputFile,
    ReadSettings,
    suffix_of,
)
from data_utils.readers.word import ENCRYPTED_OR_OLD, read_word
from data_utils.support.errors import UserError

# An extractor yields each document as a list of paragraphs, and a phrase for each page or
# message that it cannot read. It raises UserError if the entire file is unreadable.
EXTRACTORS: dict[str, Callable[[InputFile], Iterator[list[str] | str]]] = {
    "pdf": read_pdf,
    "docx": read_word,
    "html": read_html,
    "markdown": read_markdown,
    "email": read_mail,
}
SIGNATURES: dict[bytes, DataFormat] = {
    rb"%PDF-": "pdf",
    rb"(\xef\xbb\xbf)?\s*(?i:<!doctype html|<html)\b": "html",
}
# These count as documents, so that they are reported or skipped with the other unreadable ones.
UNSUPPORTED_SUFFIXES = re.compile(r"\.(do[ct]m|dotx|rtf|od[tp]|pp[ts]x?|pages|epub|msg|pst|emlx)")


def document_format(path: Path, reading: ReadSettings) -> DataFormat | None:
    """Return the document format that the file name and settings imply, or None."""
    suffix = suffix_of(path)
    is_office = UNSUPPORTED_SUFFIXES.fullmatch(suffix) or (suffix == ".doc" and _is_binary(path))
    by_name = "docx" if is_office else DOCUMENT_SUFFIXES.get(suffix)
    if by_name in ("pdf", "docx") or reading.data_format == "auto":
        return by_name
    return reading.data_format if reading.data_format in EXTRACTORS else None


def _is_binary(path: Path) -> bool:
    """Tell a Word .doc file from a text file of WikiExtractor's <doc> elements."""
    with path.open("rb") as stream:
        return stream.read(4) in (ENCRYPTED_OR_OLD, b"PK\x03\x04")


def document_format_by_content(file: InputFile) -> DataFormat | None:
    """Recognise e-mail under any name, and a PDF or web page that has no suffix.

    A web page with another format's suffix is probably a failed download, so it is not accepted.
    """
    if file.reading.data_format != "auto":
        return None
    if MAIL_START.match(file.head_bytes):
        return "email"
    matches = (kind for start, kind in SIGNATURES.items() if re.match(start, file.head_bytes))
    return None if file.suffix.lstrip(".").isalpha() else next(matches, None)


def read_documents(
    file: InputFile, kind: DataFormat, by_page: bool = False
) -> Iterator[str | dict[str, str]]:
    """Yield each document's text, one paragraph per line, and {"error": ...} for each bad record.

    A bad record is a page, a message or the entire file. Its error is what follows the file's path
    in a message, since the cache holds these items as they are, and is keyed by content.
    With `by_page`, the file is a PDF, and each of its pages is a document.
    """
    try:
        if UNSUPPORTED_SUFFIXES.fullmatch(file.suffix):
            raise UserError(f"{file.path} has an unsupported format. Save it as PDF, DOCX or EML.")
        refuse_lfs_pointer(file)
        for item in read_pdf(file, by_page) if by_page else EXTRACTORS[kind](file):
            yield {"error": f" {item}"} if isinstance(item, str) else _joined(item)
    except UserError as problem:
        yield {"error": str(problem).removeprefix(str(file.path))}


def _joined(paragraphs: list[str]) -> str:
    return "\n".join(" ".join(text.split()) for text in paragraphs if any(map(str.isalnum, text)))


def extracted_texts(file: InputFile, kind: DataFormat, by_page: bool = False) -> Iterator[str]:
    """Yield each document's text, from the cache if possible, and report the bad records."""
    with file.extracted.open("rb") if file.extracted else nullcontext() as cached:
        for item in map(json.loads, cached) if cached else read_documents(file, kind, by_page):
            if isinstance(item, str):
                yield item
            else:
                file.bad_document(item["error"])
