"""Telling what a file is: by its content first, and by its name where the content leaves it open."""

import json
import re

from data_utils.readers.delimited import is_table
from data_utils.readers.reading import DataFormat, InputFile
from data_utils.support.errors import UserError

# A quoted title may hold `>`, so a tag with quotes ends at a quote.
DOC_OPENING = re.compile(r"""\s*<doc(\s[^>"'\n]*|\s[^\n]*?["'] ?|\s[^>\n]*)?>""", re.IGNORECASE)
WIKITEXT_TITLE = re.compile(r" ?= [^=\n][^\n]* = *\n")
ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\0|  \0)", re.DOTALL)
OFFICE_FILE = re.compile(rb"%PDF-|\xd0\xcf\x11\xe0|\{\\rtf")
MARKUP = re.compile(r"<(\?xml|!doctype|html|mediawiki)\b", re.IGNORECASE)


def format_of(file: InputFile) -> DataFormat:
    if file.reading.data_format != "auto":
        return file.reading.data_format
    if file.head_bytes.startswith(b"PAR1\x15"):
        return "parquet"
    if file.head_bytes.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if ARCHIVE.match(file.head_bytes) or OFFICE_FILE.match(file.head_bytes):
        raise UserError(f"{file.path} is an archive or an office document. Unpack it, or save it as text or CSV.")

    head = file.head.lstrip()
    if not head:
        return "text"
    if re.match(r'\{\s*["}]|\[\s*\{\s*"', head) or file.suffix in (".json", ".jsonl", ".ndjson"):
        return _json_kind(head, file.suffix)
    if re.match(r'\[\s*"([^"\\]|\\.)*"\s*,\s*"', head):
        return "json"
    if DOC_OPENING.match(head):
        return "doc"
    if MARKUP.match(head):
        raise UserError(
            f"{file.path} is HTML or XML. Extract its text first (WikiExtractor does so for Wikipedia dumps), "
            "or set data_format: text to train on the markup."
        )
    if file.suffix in (".csv", ".tsv", ".tab", ".psv") or is_table(file):
        return "csv"
    if WIKITEXT_TITLE.match(head):
        return "wikitext"
    # A damaged first line or a title must not turn records into prose.
    lines = list(filter(str.strip, head.split("\n", 20)[:20]))
    if sum(map(_is_json_object, lines)) > len(lines) / 3:
        return "jsonl"
    if any(line.startswith("<doc id=") for line in lines):
        return "doc"
    return "text"


def _json_kind(head: str, suffix: str) -> DataFormat:
    first, *others = head.split("\n", 3)[:3]
    if head.startswith("["):
        return "json"
    if _is_json_object(first) or any(map(_is_json_object, others)):
        return "jsonl"
    return "jsonl" if suffix in (".jsonl", ".ndjson") and first.strip() != "{" else "json"


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
