"""Extract the text of HTML and Markdown, without markup, menus or code blocks.

Markdown also loses its front matter, link targets, images and template tags. `data_format: text`
reads either format with its markup.
"""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

MAX_BYTES = 20_000_000
MAX_MARKDOWN_MARKS = 1_000_000  # The parser needs up to 2 kB of memory for each.
MAX_DEPTH = 100  # Of the elements that trafilatura is given. Its parser drops text at 256.
PARAGRAPH_END = "\u2029"
INVISIBLE = "head, script, style, template, rt, rp"  # The last two are ruby readings.
BLOCKS = "p, div, li, dt, dd, td, th, br, summary, blockquote, pre, h1, h2, h3, h4, h5, h6"
FOOTNOTES = "sup:has(> a[href^='#']), ol[class*=references]"
# An HTML parser would take the rest of the page for the content of such a tag.
XHTML_EMPTY_TAG = re.compile(rb"<(title|script|style|textarea|iframe)\b[^<>]*/>")
TRAFILATURA_BLOCKS = ("p", "head", "item", "cell", "quote", "lb", "div")

# Text between two rules is front matter only if it starts with a key such as `title:`, and every
# other line is a key, a comment, a list item, a TOML table or indented.
FRONT_MATTER = re.compile(
    r"""\s*(---|\+\+\+) *\n(#.*\n)*["']?(Title|Author|Date|[a-z_][\w.-]*)["']? *[:=].*\n"""
    r"""((?>[\w "'.-]{1,40}[:=].*|[-#\[\] \t].*|)\n)*?(\1|\.\.\.) *(\n|$)"""
)
# Site generators' additions to Markdown: template tags, heading anchors and alert types.
DIRECTIVE = re.compile(r"\{%[^%]*%\}|\{\{[^{}]*\}\}|\{#[\w-]+\}|\[![A-Z]+\]|\[\^\w+\]:?|^:::.*")


def read_html(file: InputFile) -> Iterator[list[str]]:
    """Decode and parse a page as a browser does, and yield its main text."""
    import turbohtml

    content = XHTML_EMPTY_TAG.sub(b"", _content(file))
    markup = _decoded(file) if file.reading.encoding else content
    page = turbohtml.parse(markup, detect_encoding=True).remove(f"rt, rp, {FOOTNOTES}")
    # Unclosed tags nest without end, so the structure no longer says where the main text is.
    if page.xpath("/*" * MAX_DEPTH):
        yield html_paragraphs(page.remove("nav, footer, pre"))
    else:
        yield _main_text(page)


def _main_text(page: Any) -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # Its downloader, which is not used, warns.
        import trafilatura
    import turbohtml

    # trafilatura would join a nested block to the text before it, with no space.
    for block in page.select("div > div, blockquote > blockquote"):
        if isinstance(before := block.previous_sibling, turbohtml.Text) and before.text.strip():
            before.insert_after(turbohtml.Text(" "), turbohtml.Element("br"))
    # Without `favor_recall`, a plain page with no <main> or <article> loses its lists.
    found: Any = trafilatura.bare_extraction(page.html, include_comments=False, favor_recall=True)
    if not found:
        return []
    for block in found.body.iter(*TRAFILATURA_BLOCKS):
        block.text = PARAGRAPH_END + (block.text or "")
        block.tail = PARAGRAPH_END + (block.tail or "")
    for code in found.body.iter("code"):
        if "\n" in "".join(code.itertext()).strip():
            code.clear(keep_tail=True)
    return "".join(found.body.itertext()).replace("\u200b", "").split(PARAGRAPH_END)


def read_markdown(file: InputFile) -> Iterator[list[str]]:
    import turbohtml
    from markdown_it import MarkdownIt

    _content(file)  # Checks the size.
    text = _decoded(file)
    if sum(map(text.count, "\n|*_`[<>")) > MAX_MARKDOWN_MARKS:
        raise UserError(
            f"{file.path} is over the limit of {MAX_MARKDOWN_MARKS:,} line breaks and markup "
            "characters. Split it, or set data_format: text to read it as it is."
        )
    front_matter = FRONT_MATTER.match(text)
    parser = MarkdownIt("js-default", {"html": True})
    paragraphs = []
    for block in parser.parse(text[front_matter.end() if front_matter else 0 :]):
        if block.type == "inline":
            paragraphs.append("".join(map(_inline_text, block.children or [])))
        elif block.type == "html_block":
            paragraphs += html_paragraphs(turbohtml.parse(block.content).remove("pre"))
    yield [DIRECTIVE.sub("", paragraph) for paragraph in paragraphs]


def _inline_text(token: Any) -> str:
    if token.type in ("text", "code_inline"):
        return str(token.content)
    is_break = token.type.endswith("break") or token.content.lower().startswith("<br")
    return " " if is_break else ""


def html_paragraphs(page: Any) -> list[str]:
    """Return all the visible text of parsed HTML, split at block elements."""
    import turbohtml

    for block in page.remove(INVISIBLE).select(BLOCKS):
        block.insert_before(turbohtml.Text(PARAGRAPH_END))
        block.insert_after(turbohtml.Text(PARAGRAPH_END))
    return page.text.split(PARAGRAPH_END)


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
        raise UserError(
            f"{file.path} is not valid {file.encoding.upper()}. {file.encoding_advice}."
        )
    return text
