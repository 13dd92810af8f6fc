"""Cut a text into passages that an embedder can read without truncation."""

import math
import re
from collections.abc import Callable

MOST_CHARS_PER_TOKEN = 100
# The places to cut, best first: a sentence's end at a line break, any sentence's end, a space.
SENTENCE_END = r"""[.!?।؟]["'”’)\]]*\s|[。！？]"""
BOUNDARIES = tuple(map(re.compile, (r"[.!?।؟。！？]\s*\n", SENTENCE_END, r"\n", r"\s")))


def cut_passages(text: str, count_tokens: Callable[[str], int], max_tokens: int) -> list[str]:
    """Return consecutive passages of similar length, each of at most `max_tokens` tokens.

    Only the white space between them is dropped. A text with no tokens gives no passage.
    """
    text = text.strip()
    is_huge = len(text) > MOST_CHARS_PER_TOKEN * max_tokens  # It is halved without being counted.
    pieces = 2 if is_huge else min(math.ceil(count_tokens(text) / max_tokens), len(text))
    if pieces <= 1:
        return [text] * pieces
    middle, reach = len(text) * (pieces // 2) // pieces, len(text) // pieces // 3
    cut = middle
    for boundary in BOUNDARIES:
        if ends := [
            match.end() for match in boundary.finditer(text, middle - reach, middle + reach)
        ]:
            cut = min(ends, key=lambda end: abs(end - middle))
            break
    halves = (text[:cut], text[cut:])
    return [passage for half in halves for passage in cut_passages(half, count_tokens, max_tokens)]
