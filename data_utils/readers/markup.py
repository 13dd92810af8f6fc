"""The prose of a web page or a Markdown file, without markup, menus or blocks of code."""

import re
import warnings
from typing import Any

from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_BYTES = 20_000_000
BLOCKS = ("p", "head", "item", "cell", "quote", "lb", "div")  # These are trafilatura's tags.
FOOTNOTES = ["//sup[a[starts-with(@href, '#')]]", "//ol[contains(@class, 'references')]"]
PARAGRAPH_END = "\u2029"

FRONT_MATTER = re.compile(r"\s*(---|\+\+\+) *\n(?=[\w#\"])(?s:.*?)\n(\1|\.\.\.) *(\n|$)")
# What site generators add to Markdown: template tags, a heading's anchor and an alert's kind.
DIRECTIVE = re.compile(r"\{%[^%]*%\}|\{\{[^{}]*\}\}|\{#[\w-]+\}|\[![A-Z]+\]|\[\^\w+\]:?|^:::.*")


def read_html(file: InputFile) -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # Its downloader, which is not used, warns.
        import trafilatura

    content = _content(file)
    page = _decoded(file) if file.reading.encoding else content  # A page names its own encoding.
    # Without `favor_recall`, a plain page with no <main> or <article> loses its lists.
    found: Any = trafilatura.bare_extraction(
        page, include_comments=False, favor_recall=True, prune_xpath=FOOTNOTES
    )
    if not found:
        return []
    for block in found.body.iter(*BLOCKS):
        block.text = PARAGRAPH_END + (block.text or "")
        block.tail = PARAGRAPH_END + (block.tail or "")
    for code in found.body.iter("code"):
        if "\n" in "".join(code.itertext()).strip():
            code.clear(keep_tail=True)
    return "".join(found.body.itertext()).replace("\u200b", "").split(PARAGRAPH_END)


def read_markdown(file: InputFile) -> list[str]:
    from markdown_it import MarkdownIt

    _content(file)
    text = _decoded(file)
    front_matter = FRONT_MATTER.match(text)
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    paragraphs = []
    for block in parser.parse(text[front_matter.end() if front_matter else 0 :]):
        if block.type == "inline":
            paragraphs.append("".join(map(_inline_text, block.children or [])))
        elif block.type == "html_block":
            paragraphs += _html_block_text(block.content)
    return [DIRECTIVE.sub("", paragraph) for paragraph in paragraphs]


def _inline_text(token: Any) -> str:
    if token.type in ("text", "code_inline"):
        return str(token.content)
    is_break = token.type.endswith("break") or token.content.lower().startswith("<br")
    return " " if is_break else ""


def _html_block_text(markup: str) -> list[str]:
    from lxml import etree, html

    block = html.fromstring(f"<div>{markup}</div>")
    etree.strip_elements(block, "script", "style", "pre", with_tail=False)
    for part in block.iter("p", "li", "td", "th", "br", "summary", "h1", "h2", "h3", "h4"):
        part.tail = PARAGRAPH_END + (part.tail or "")
    return block.text_content().split(PARAGRAPH_END)


def _content(file: InputFile) -> bytes:
    with file.open_bytes() as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(
            f"{file.path} is larger than the limit of {MAX_BYTES:,} bytes. Split it, or set "
            "data_format: text to read it as it is."
        )
    return content


def _decoded(file: InputFile) -> str:
    with file.open_text() as stream:
        text = stream.read().lstrip("\ufeff").rstrip("\x1a")
    if "\udcff" in text:
        raise UserError(f"{file.path} is not valid {file.encoding.upper()}. {file.encoding_mend}.")
    return text
