"""Split paragraphs into sentences, and very long paragraphs into chunks.

sentencex is not told the language, so it can split after an abbreviation that is not English. A
"sentence" of over 256 tokens is later cut between words into runs of about 48, unless the text was
presplit.
"""

import re

MAX_PARAGRAPH_CHARS = 1 << 14

_ENDINGS = tuple(" 。｡．！？」』）")  # A space, or final punctuation in unspaced scripts.

# Each pattern finds its last match. In order of preference: sentence end, space, punctuation.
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
    """Split a paragraph into sentences that keep their trailing space. Whitespace is collapsed."""
    import sentencex

    if "  " in paragraph or not paragraph.isprintable():
        paragraph = " ".join(paragraph.split())
    # The English rules know the full stops of other scripts too.
    sentences: list[str] = []
    for part in sentencex.segment("en", paragraph):
        if sentences and not (part.startswith(" ") or sentences[-1].endswith(_ENDINGS)):
            # Splitting inside a word, as in "Yahoo!News", would change that word's tokens.
            sentences[-1] += part
        elif part:
            sentences.append(part)
    return sentences if sum(map(len, sentences)) == len(paragraph) else [paragraph]


def cut_paragraph(text: str) -> list[str]:
    """Split text into chunks of at most MAX_PARAGRAPH_CHARS, to bound memory use."""
    parts, start = [], 0
    while len(text) - start > MAX_PARAGRAPH_CHARS:
        end = start + MAX_PARAGRAPH_CHARS
        matches = (pattern.match(text, end - MAX_PARAGRAPH_CHARS // 4, end) for pattern in _CUTS)
        end = next((match.end() for match in matches if match), end)
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
