"""Detect a file's format: from `data_format`, its suffix, or else its first characters."""

import re

from data_utils.readers.delimited import is_table
from data_utils.readers.reading import DataFormat, InputFile
from data_utils.support.errors import UserError

SUFFIXES: dict[str, DataFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".psv": "csv",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
# WikiExtractor's files have no suffix, and `.txt` says little, so these are told by their start.
SIGNATURES: dict[bytes, DataFormat] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
BEGINNINGS: dict[str, DataFormat] = {
    r'\{\s*["}]|\[\s*\{\s*"|\[\s*"([^"\\]|\\.)*"\s*,\s*"': "json",
    r'(.*\n){1,3}\{".*\}$': "jsonl",
    r"(?i:<doc[\s>])|(.*\n){1,20}<doc id=": "doc",
    r"= [^=\n].* = *$": "wikitext",
}
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?:\s+,(?!\S))?")
# Both kinds of JSON are found under both suffixes, so the lines decide.
SEVERAL_LINES = re.compile(r"(.*\n)?\{.*\},?\s*\n\s*\S")
ONE_VALUE = re.compile(r"\[|\{\s*\n")

LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version \S+/spec/v1\s+(ext-\S+ \S+\s+)*oid sha256:")
REFUSED = {
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar(\0|  \0)": "is an archive. Unpack it.",
    rb"%PDF-|\xd0\xcf\x11\xe0|\{\\rtf": "is an office document. Save it as text or CSV.",
    rb"(\xef\xbb\xbf)?\s*(?i:<(\?xml|!doctype|html|mediawiki)\b)": (
        "is HTML or XML. Extract its text first (WikiExtractor does so for Wikipedia dumps), or "
        "set data_format: text to train on the markup."
    ),
}


def refuse_lfs_pointer(file: InputFile) -> None:
    if LFS_POINTER.match(file.head_bytes):
        raise UserError(
            f"{file.path} is a Git LFS pointer, not the file that it stands for. Run "
            "`git lfs pull` in its repository."
        )


def format_of(file: InputFile) -> DataFormat:
    refuse_lfs_pointer(file)
    if file.reading.data_format != "auto":
        return file.reading.data_format
    for pattern, refusal in REFUSED.items():
        if SUFFIXES.get(file.suffix) != "xlsx" and re.match(pattern, file.head_bytes):
            raise UserError(f"{file.path} {refusal}")
    kind = SUFFIXES.get(file.suffix) if file.head_bytes else "text"
    kind = kind or _by_beginning(file)
    if kind in ("text", "csv") and _is_fasttext(file.head):
        return "fasttext"
    if kind in ("json", "jsonl") and ONE_VALUE.match(file.head.lstrip()):
        return "json"
    return "jsonl" if kind == "json" and SEVERAL_LINES.match(file.head.lstrip()) else kind


def _is_fasttext(head: str) -> bool:
    lines = list(filter(str.strip, head.split("\n", 100)[:100]))
    return 2 * sum(bool(FASTTEXT_LABEL.search(line)) for line in lines) > len(lines)


def _by_beginning(file: InputFile) -> DataFormat:
    for signature, kind in SIGNATURES.items():
        if file.head_bytes.startswith(signature):
            return kind
    for pattern, kind in BEGINNINGS.items():
        if re.match(pattern, file.head.lstrip(), re.MULTILINE):
            return kind
    return "csv" if is_table(file) else "text"
