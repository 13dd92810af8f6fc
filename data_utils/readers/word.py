"""Extract the text that Word shows in a .docx file, with tracked changes accepted.

Tables and text boxes are read. Hidden text, ruby readings, headers, footers, footnotes, comments
and the table of contents are omitted.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_XML_BYTES = 100_000_000
ENCRYPTED_OR_OLD = b"\xd0\xcf\x11\xe0"  # The signature of an OLE container.
XML_PARTS = re.compile(r"word/(document|styles)\d*\.xml")
# Tags are matched in any namespace, because Strict and Transitional files use different ones.
# Fallback is a second copy of a text box, and rt is a ruby reading (furigana).
NOT_SHOWN = ("{*}Fallback", "{*}moveFrom", "{*}del", "{*}rt")
RUN_TEXT = {"tab": " ", "ptab": " ", "br": " ", "cr": " ", "noBreakHyphen": "-"}


def read_word(file: InputFile) -> Iterator[list[str]]:
    if file.head_bytes.startswith(ENCRYPTED_OR_OLD):
        raise UserError(
            f"{file.path} is locked with a password, or is in Word's old format. Save it as .docx "
            "with no password."
        )
    try:
        with file.open_seekable() as stream, zipfile.ZipFile(stream) as archive:
            matches = filter(None, map(XML_PARTS.fullmatch, archive.namelist()))
            parts = {match[1]: archive.getinfo(match[0]) for match in matches}
            if sum(part.file_size for part in parts.values()) > MAX_XML_BYTES:
                raise UserError(
                    f"{file.path} unpacks to more than the limit of {MAX_XML_BYTES:,} bytes of "
                    "XML. Split it, or save it as text."
                )
            hidden = _hidden_styles(archive.open(parts["styles"])) if "styles" in parts else set()
            paragraphs = _elements(archive.open(parts["document"]), "{*}p")
            yield [_visible_text(paragraph, hidden) for paragraph in paragraphs]
    except (zipfile.BadZipFile, zlib.error, SyntaxError, KeyError, EOFError, RuntimeError):
        raise UserError(f"{file.path} is cut off or is not a Word file. Save it again.") from None


def _elements(xml: IO[bytes], tag: str) -> Iterator[Any]:
    """Stream the elements with this tag. Each is emptied after use, which bounds the memory."""
    from lxml import etree

    for _, element in etree.iterparse(xml, tag=tag, huge_tree=True, resolve_entities=False):
        yield element
        element.clear()


def _attribute(element: Any, path: str, name: str = "val") -> str | None:
    """Return an attribute of the element at `path`: "" if it has none, None if there is none."""
    found = element.find(path)
    return None if found is None else found.get(found.tag.rpartition("}")[0] + "}" + name, "")


def _is_hidden(element: Any, inherited: bool) -> bool:
    value = _attribute(element, "{*}rPr/{*}vanish")
    return inherited if value is None else value not in ("0", "false", "off")


def _hidden_styles(xml: IO[bytes]) -> set[str | None]:
    """Return the ids of the styles that hide text, directly or through the style they extend."""
    root = next(_elements(xml, "{*}styles"))
    styles = {_attribute(style, ".", "styleId"): style for style in root.iter("{*}style")}

    def hides(style: Any) -> bool:
        base = styles.get(_attribute(style, "{*}basedOn") or "-")
        return _is_hidden(style, base is not None and base is not style and hides(base))

    return {name for name, style in styles.items() if hides(style)}


def _visible_text(paragraph: Any, hidden_styles: set[str | None]) -> str:
    """Return a paragraph's text, or "" if it belongs to the table of contents."""
    style = _attribute(paragraph, "{*}pPr/{*}pStyle") or ""
    anchor = _attribute(paragraph, "{*}hyperlink", "anchor") or ""
    if style.upper().startswith("TOC") or anchor.startswith("_Toc"):
        return ""
    texts = []
    for run in paragraph.iter(paragraph.tag[:-1] + "r"):
        # Hiding is a toggle: a hidden character style in a hidden paragraph style shows the text.
        by_style = (style in hidden_styles) != (
            _attribute(run, "{*}rPr/{*}rStyle") in hidden_styles
        )
        if not _is_hidden(run, by_style) and next(run.iterancestors(*NOT_SHOWN), None) is None:
            for child in run.iterchildren("{*}*"):
                tag = child.tag.rpartition("}")[2]
                texts.append(child.text or "" if tag == "t" else RUN_TEXT.get(tag, ""))
    return "".join(texts)
