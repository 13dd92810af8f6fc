"""Where sentences end, and where an endless paragraph is best cut."""

import re

MAX_PARAGRAPH_CHARS = 1 << 14

_ENDINGS = tuple(" 。｡．！？」』）")  # A space, or a mark of the scripts that have none.

# Greedy, so each finds its last place. In order of preference: a sentence's end, a space, a mark.
_CUTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r".*(?:[a-z]{4}[.!?] (?=[A-Z])|[。！？](?=\w))",
        r".*[.!?।؟] ",
        r".*\s",
        r".*[,.;，、]",
    )
]


def split_sentences(paragraph: str) -> list[str]:
    """A paragraph's sentences, each with the space after it. Runs of white space become one."""
    import sentencex

    if "  " in paragraph or not paragraph.isprintable():
        paragraph = " ".join(paragraph.split())
    # The English rules know the full stops of other scripts too.
    sentences: list[str] = []
    for part in sentencex.segment("en", paragraph):
        if sentences and not (part.startswith(" ") or sentences[-1].endswith(_ENDINGS)):
            # An end inside a word, as in "Yahoo!News", would change that word's tokens.
            sentences[-1] += part
        elif part:
            sentences.append(part)
    return sentences if sum(map(len, sentences)) == len(paragraph) else [paragraph]


def cut_paragraph(text: str) -> list[str]:
    """Parts of bounded length, so that memory stays flat and one long line can be shared out."""
    parts, start = [], 0
    while len(text) - start > MAX_PARAGRAPH_CHARS:
        end = start + MAX_PARAGRAPH_CHARS
        matches = (pattern.match(text, end - MAX_PARAGRAPH_CHARS // 4, end) for pattern in _CUTS)
        end = next((match.end() for match in matches if match), end)
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
