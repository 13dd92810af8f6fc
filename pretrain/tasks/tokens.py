"""Token tasks whose labels are computed from the text and its document."""

import numpy as np

from data_utils.store import CAPITAL
from data_utils.support.errors import UserError
from pretrain.tasks.base import Context, TokenTask
from pretrain.text.documents import Segment
from pretrain.text.example import Example

CONTEXT_TOKENS = 8192  # The most tokens of a document that the frequency tasks count.
SAMPLE_TOKENS = 10_000_000  # The tokens of a corpus that are searched for a capital letter.


def surroundings(segment: Segment) -> Segment:
    """Return the segment's document or, if that is huge, the CONTEXT_TOKENS around the segment."""
    size = max(CONTEXT_TOKENS, len(segment))
    start = max(0, min(segment.start - (size - len(segment)) // 2, len(segment.document) - size))
    return Segment(segment.document, start, min(start + size, len(segment.document)))


class Capitalisation(TokenTask):
    """Did the token begin with a capital in the raw text?"""

    name = "cap"
    classes = 2

    def set_up(self, context: Context) -> None:
        if not any((store.flags[:SAMPLE_TOKENS] & CAPITAL).any() for store in context.stores):
            raise UserError(
                f"{self.name} needs capital letters, and the corpus has none. "
                "Give cased text, or drop it."
            )

    def label(self, segment: Segment, example: Example) -> np.ndarray:
        return segment.flags & CAPITAL != 0


class TokenLength(TokenTask):
    """How many characters does the token have?"""

    name = "wlen"
    aliases = ("tlp",)
    scale = 4.0

    def label(self, segment: Segment, example: Example) -> np.ndarray:
        return example.vocabulary.tokenizer.piece_lengths[segment.tokens]


class TermFrequency(TokenTask):
    """How often does the token occur in its document, from 0 to 10 for the commonest?"""

    name = "tf"
    scale = 3.0

    def weights(self, ids: np.ndarray, segment: Segment) -> np.ndarray | float:
        return 1.0

    def label(self, segment: Segment, example: Example) -> np.ndarray:
        if not segment.document.is_whole:
            return np.full(len(segment), np.nan)
        around = surroundings(segment)
        ids = around.tokens.astype(np.intp)
        counts = np.bincount(ids)[ids] * example.vocabulary.is_text[ids]
        scores = counts * self.weights(ids, segment)
        own = scores[segment.start - around.start : segment.stop - around.start]
        return own * (10 / (scores.max() or 1))


class TfIdf(TermFrequency):
    """Like `tf`, weighted by ln(documents / documents that hold the token)."""

    name = "tf_idf"
    scale = 2.0

    def set_up(self, context: Context) -> None:
        if all(len(store.hashes) == 1 for store in context.stores):
            raise UserError(
                f"{self.name} needs at least two documents, and the corpus is one. "
                "Use tf, or set text_layout."
            )
        self.idf = {
            s.key: np.log(len(s.hashes) / s.document_frequency.clip(min=1)) for s in context.stores
        }

    def weights(self, ids: np.ndarray, segment: Segment) -> np.ndarray:
        # A held-out file is too small for its own IDF, so it uses the main corpus's.
        return self.idf.get(segment.document.store.key, next(iter(self.idf.values())))[ids]


class TokenDocumentRelation(TokenTask):
    """ERNIE: does the token also occur in its document outside this example?"""

    name = "tdr"
    classes = 2

    def label(self, segment: Segment, example: Example) -> np.ndarray:
        if not segment.document.is_whole:
            return np.full(len(segment), np.nan)
        around = surroundings(segment)
        outside = np.ones(len(around), bool)
        for shown in example.segments:
            if shown.document.key == segment.document.key:
                start = max(shown.start - around.start, 0)
                outside[start : max(shown.stop - around.start, 0)] = False
        return np.isin(segment.tokens, around.tokens[outside], kind="table")
