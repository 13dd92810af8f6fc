"""The prose of a Word file: its body with its tables, as it reads with all changes accepted."""

from typing import Any

from data_utils.readers.columnar import seekable
from data_utils.readers.excel import check_unpacked_size
from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_UNPACKED_BYTES = 300_000_000
ENCRYPTED_OR_OLD = b"\xd0\xcf\x11\xe0"
WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
# A text box is stored twice, and moved text is stored also where it came from.
REPEATS = "//*[local-name()='Fallback'] | //w:moveFrom"
TEXT_OF = {f"{WORD}tab": " ", f"{WORD}br": " ", f"{WORD}cr": " ", f"{WORD}noBreakHyphen": "-"}


def read_word(file: InputFile) -> list[str]:
    import docx

    if file.head_bytes.startswith(ENCRYPTED_OR_OLD):
        raise UserError(
            f"{file.path} is locked with a password, or is in Word's old format. Save it as .docx "
            "with no password."
        )
    with seekable(file) as stream:
        try:
            check_unpacked_size(file, stream, MAX_UNPACKED_BYTES)
            body = docx.Document(stream).element.body
        except (UserError, MemoryError):
            raise
        except Exception:  # python-docx passes on whatever its parsers raise.
            raise UserError(f"{file.path} is cut off or is no Word file. Save it again.") from None
    for repeat in body.xpath(REPEATS):
        repeat.clear()
    # python-docx's own list of paragraphs lacks those in tables, text boxes and content controls.
    return [_text(one) for one in body.iter(f"{WORD}p") if not _is_in_table_of_contents(one)]


def _is_in_table_of_contents(paragraph: Any) -> bool:
    style = paragraph.style or ""
    return style.upper().startswith("TOC") or bool(
        paragraph.xpath("w:hyperlink[starts-with(@w:anchor, '_Toc')]")
    )


def _text(paragraph: Any) -> str:
    """Without that of the text boxes within it, which are paragraphs of their own."""
    return "".join(
        TEXT_OF.get(part.tag, part.text or "")
        for part in paragraph.iter(f"{WORD}t", *TEXT_OF)
        if next(part.iterancestors(f"{WORD}p")) is paragraph
    )
