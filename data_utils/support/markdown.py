"""Markdown, in which all results are written, and its conversion for a terminal or a web page.

The functions that build a block take plain text and escape it, so a user's names and rows are
never read as markup.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from data_utils.support import console

TERMINAL_WIDTH = 120
# An underscore inside a word means nothing in Markdown, so it needs no escape.
MARKUP = re.compile(r"[\\`*\[\]|~$#<>&]|(?<![^\W_])_|_(?![^\W_])")
PARSER = MarkdownIt(options_update={"html": False}).enable("table")


def one_line(text: str) -> str:
    """Replace line breaks and control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape(text: str) -> str:
    """Return Markdown that displays as `text`, on one line."""
    return MARKUP.sub(r"\\\g<0>", one_line(text))


def join(*blocks: str) -> str:
    """Join blocks into a document, skipping the empty ones."""
    return "\n\n".join(filter(None, blocks))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def code(text: str, language: str = "") -> str:
    return f"```{language}\n{text}\n```"


def table(header: Sequence[str], rows: Sequence[Sequence[object]], *, left: int = 1) -> str:
    """Return a table whose first `left` columns are left-aligned, or "" if there are no rows."""
    lines = [f"| {' | '.join(escape(str(cell)) for cell in row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * left + "|--:" * (len(header) - left) + "|")
    return "\n".join(lines) if rows else ""


def table_of(records: Sequence[Mapping[str, object]], *, left: int = 1) -> str:
    """Return a table with a row for each record, and a column for each key that any of them has."""
    header = list(dict.fromkeys(key for record in records for key in record))
    return table(header, [[record.get(key, "") for key in header] for record in records], left=left)


def to_html(markdown: str) -> str:
    return PARSER.render(markdown)


def to_text(markdown: str) -> str:
    """Lay a document out for a terminal, with wrapped lines, aligned tables and no markup."""
    text = ""
    for block in SyntaxTreeNode(PARSER.parse(markdown)).children:
        # A list or a command follows the line that introduces it without a gap.
        is_attached = text.endswith(":") and block.type != "table"
        text += ("\n" if is_attached else "\n\n") + _block_text(block)
    return text.lstrip("\n")


def _block_text(block: SyntaxTreeNode) -> str:
    if block.type == "fence":
        return textwrap.indent(block.content.rstrip(), "    ")
    if block.type == "table":
        rows = [row.children for part in block.children for row in part.children]
        header, *body = ([_inline_text(cell) for cell in row] for row in rows)
        return console.table(header, body, left=sum(not cell.attrs for cell in rows[0]))
    wrapper = textwrap.TextWrapper(TERMINAL_WIDTH, break_long_words=False, break_on_hyphens=False)
    if block.type != "bullet_list":
        return wrapper.fill(_inline_text(block))
    wrapper.subsequent_indent = "  "
    return "\n".join(wrapper.fill(f"- {_inline_text(item)}") for item in block.children)


def _inline_text(node: SyntaxTreeNode) -> str:
    return "".join(part.content for part in node.walk() if part.type in ("text", "code_inline"))
