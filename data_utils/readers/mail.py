"""Extract the decoded bodies of e-mail messages from .eml and mbox files.

Quoted replies are kept. Headers, including the subject, and attachments are omitted. An encrypted
or undecodable message is a bad record.
"""

import codecs
import email
import re
from collections.abc import Iterator
from email.message import Message
from typing import IO, Any

from data_utils.readers.markup import html_paragraphs
from data_utils.readers.pdf import join_lines
from data_utils.readers.reading import InputFile

MAX_MESSAGE_BYTES = 50_000_000
MBOX_SEPARATOR = re.compile(rb"From \S.{0,200} \w{3} +\w{3} +\d+ +\d+:\d\d")
# An mbox, or a block of headers with one that only mail programs write.
MAIL_START = re.compile(
    MBOX_SEPARATOR.pattern + rb"|(([\w-]+:|[ \t]).*\n)*?(?i:message-id|mime-version|return-path): "
)
QUOTE_MARKS = re.compile(r"^>[> ]*", re.MULTILINE)


def read_mail(file: InputFile) -> Iterator[list[str] | str]:
    """Yield the paragraphs of each message's body, without headers or attachments."""
    with file.open_bytes() as stream:
        for number, content in enumerate(_split_messages(stream), 1):
            try:
                if len(content) > MAX_MESSAGE_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_MESSAGE_BYTES:,} bytes")
                yield _body(email.message_from_bytes(content.removeprefix(codecs.BOM_UTF8)))
            except (ValueError, LookupError, RecursionError) as error:
                yield (
                    f"has an unreadable message, number {number}: {error}. Remove it, or save its "
                    "text."
                )


def _split_messages(stream: IO[bytes]) -> Iterator[bytearray]:
    """Split an mbox into messages, each truncated just past the size limit.

    `mailbox.mbox` cannot read a compressed file, and splits at any line that starts with "From ".
    """
    message = bytearray()
    for line in iter(lambda: stream.readline(1 << 20), b""):
        if message and MBOX_SEPARATOR.match(line):
            yield message
            message = bytearray()
        if len(message) <= MAX_MESSAGE_BYTES:
            message += line
    yield message


def _body(part: Message) -> list[str]:
    """Return the paragraphs of a MIME part. Of alternative versions, plain text is preferred."""
    import turbohtml

    kind = part.get_content_type()
    if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
        raise ValueError("it is encrypted")
    if part.get_content_disposition() == "attachment":
        return []
    if part.is_multipart():
        children: Any = part.get_payload()
        bodies = map(_body, children)
        if kind == "multipart/alternative":
            return next((body for body in bodies if any(map(str.strip, body))), [])
        return [paragraph for body in bodies for paragraph in body]
    if part.get_content_maintype() == "multipart":
        raise ValueError("its MIME boundary is missing")
    if kind == "text/html":
        return html_paragraphs(turbohtml.parse(_decode(part)))
    if kind != "text/plain":
        return []
    text = QUOTE_MARKS.sub("", _decode(part).replace("\r\n", "\n"))
    if part.get_param("format") == "flowed":
        text = text.replace(" \n", "" if part.get_param("delsp") == "yes" else " ")
    blocks = (
        filter(None, map(str.strip, block.split("\n"))) for block in re.split(r"\n\s*\n", text)
    )
    return [paragraph for block in blocks for paragraph in join_lines([list(block)])]


def _decode(part: Message) -> str:
    """Decode a text part. Mail programs mislabel character sets in the same ways as web pages."""
    import turbohtml.detect  # Registers the "whatwg-" codecs, which decode as browsers do.

    content: Any = part.get_payload(decode=True)
    charset = part.get_content_charset("us-ascii")
    label = None if charset in ("us-ascii", "unknown-8bit") else charset
    encoding = turbohtml.parse(content, encoding=label, detect_encoding=True).encoding
    text: str = content.decode(f"whatwg-{encoding}").removeprefix("\ufeff")
    if "\ufffd" in text and "\ufffd".encode() not in content:
        raise ValueError(f"its body is not valid {charset.upper()}")
    return text
