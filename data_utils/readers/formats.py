"""Telling what a file is: by its content first, and by its name where the content leaves it open."""

import json
import re
from collections.abc import Iterator

from data_utils.readers import reading
from data_utils.readers.delimited import is_table
from data_utils.readers.reading import DataFormat, InputFile
from data_utils.support.errors import UserError

# A quoted title may hold `>`, so a tag with quotes ends at a quote.
DOC_OPENING = re.compile(r"""\s*<doc(\s[^>"'\n]*|\s[^\n]*?["'] ?|\s[^>\n]*)?>""", re.IGNORECASE)
WIKITEXT_TITLE = re.compile(r" ?= [^=\n][^\n]* = *\n")
ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\0|  \0)", re.DOTALL)
OFFICE_FILE = re.compile(rb"%PDF-|\xd0\xcf\x11\xe0|\{\\rtf")
LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version \S+/spec/v1\s+(ext-\S+ \S+\s+)*oid sha256:")
MARKUP = re.compile(r"<(\?xml|!doctype|html|mediawiki)\b", re.IGNORECASE)


def format_of(file: InputFile) -> DataFormat:
    if LFS_POINTER.match(file.head_bytes):
        raise UserError(
            f"{file.path} is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in its repository."
        )
    if file.reading.data_format != "auto":
        return file.reading.data_format
    if file.head_bytes.startswith(b"PAR1\x15"):
        return "parquet"
    if file.head_bytes.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if ARCHIVE.match(file.head_bytes) or OFFICE_FILE.match(file.head_bytes):
        raise UserError(
            f"{file.path} is an archive or an office document. Unpack it, or save it as text or CSV."
        )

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


def doc_elements(file: InputFile) -> Iterator[str]:
    """WikiExtractor's output looks like XML but is not well formed, so only its two tags are read as markup."""
    opened, size = 0, 0  # `opened` is the line of the open element's tag
    body: list[str] = []
    for number, line in file.lines(checked=False):
        if "<" in line[:20] and (tag := DOC_OPENING.match(line)):
            if opened:
                file.bad_record(
                    opened, f"this <doc> has no </doc> before the next one, on line {number}"
                )
            opened, size, body, line = number, 0, [], line[tag.end() :]
        if not opened:
            if line.strip():
                file.bad_record(
                    number, "text outside <doc> and </doc>", "Remove it, or set data_format: text"
                )
            continue
        if (size := size + len(line)) > reading.MAX_RECORD_CHARS:
            raise file.too_long(opened)
        if ">" in line and line[-80:].rstrip().lower().endswith("</doc>"):
            text = "".join([*body, line.rstrip().rpartition("<")[0]])
            if file.decodable(text, opened):
                yield text
            opened = 0
        else:
            body.append(line)
    if opened:
        file.bad_record(opened, "the file is cut off: this <doc> has no </doc>")
