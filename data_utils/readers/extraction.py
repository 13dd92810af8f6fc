"""The formats in which a file is one document, whose prose has to be extracted."""

import json
import re
from pathlib import Path

from data_utils.readers.formats import refuse_lfs_pointer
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

EXTRACTORS = {"pdf": read_pdf, "docx": read_word, "html": read_html, "markdown": read_markdown}
BEGINNINGS: dict[bytes, DataFormat] = {
    rb"%PDF-": "pdf",
    rb"(\xef\xbb\xbf)?\s*(?i:<!doctype html|<html)\b": "html",
}
# They are taken for documents, so that they are named, or passed over, with the unreadable ones.
OTHER_OFFICE_SUFFIXES = re.compile(r"\.(do[ct]m|dotx|rtf|od[tp]|pp[ts]x?|pages|epub|msg)")


def document_format(path: Path, reading: ReadSettings) -> DataFormat | None:
    """By the file's name and the settings. None if it is not in one of these formats."""
    suffix = suffix_of(path)
    is_office = OTHER_OFFICE_SUFFIXES.fullmatch(suffix) or (suffix == ".doc" and _is_binary(path))
    by_name = "docx" if is_office else DOCUMENT_SUFFIXES.get(suffix)
    if by_name in ("pdf", "docx") or reading.data_format == "auto":
        return by_name
    return reading.data_format if reading.data_format in EXTRACTORS else None


def _is_binary(path: Path) -> bool:
    """A file that ends in .doc may be Word's, or may hold WikiExtractor's <doc> elements."""
    with path.open("rb") as stream:
        return stream.read(4) in (ENCRYPTED_OR_OLD, b"PK\x03\x04")


def document_format_by_content(file: InputFile) -> DataFormat | None:
    """For a download that has no suffix. With one, a web page is more likely a failed download."""
    if file.reading.data_format != "auto" or file.suffix.lstrip(".").isalpha():
        return None
    return next(
        (kind for start, kind in BEGINNINGS.items() if re.match(start, file.head_bytes)), None
    )


def extract(file: InputFile, kind: DataFormat) -> list[str]:
    """The file's paragraphs. The message of a UserError begins with the file's path."""
    if file.extracted and file.extracted.exists():
        return list(json.loads(file.extracted.read_bytes()))
    if OTHER_OFFICE_SUFFIXES.fullmatch(file.suffix):
        raise UserError(f"{file.path} is in a format that is not read. Save it as PDF or DOCX.")
    refuse_lfs_pointer(file)
    paragraphs = (" ".join(paragraph.split()) for paragraph in EXTRACTORS[kind](file))
    return [paragraph for paragraph in paragraphs if any(map(str.isalnum, paragraph))]
