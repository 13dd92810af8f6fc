"""The base class of the search tasks, which handles the embedder's prompts and exported files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from backbones.folders import write_files
from backbones.sentence import SentenceConfig
from data_utils.support.errors import UserError
from pretrain.tasks.base import Context, Task
from pretrain.text.documents import FRAME, Document, Segment
from pretrain.text.example import Example
from pretrain.text.sampler import TextSource

SHORTEST_QUERY = 4  # In tokens.
LONGEST_QUERY = 48


class SearchTask(Task):
    """A task that trains the embedding that sentence-transformers computes for a text."""

    def set_up(self, context: Context) -> None:
        self.files = context.sentence_files()
        self.new_files = {} if context.starts_from_embedder else self.files
        self.config = SentenceConfig.from_files(self.files)
        self.config.check("the starting model")
        self.prompts: dict[str, list[int]] = {}
        for role in ("query", "document"):
            # In a tokenizer that keeps spaces, a prompt's trailing space belongs to the next word.
            ids, _ = context.tokenizer.encode(self.config.prompt(role).rstrip())
            self.prompts[role] = ids.tolist()
        shortest_row = min(style.seq_length for style in context.styles)
        if self.room_in(shortest_row, "query", "document") < 3 * SHORTEST_QUERY:
            raise UserError(f"seq_length {shortest_row} leaves {self.name} no room. Raise it.")

    def on_export(self, folder: Path) -> None:
        write_files(folder, self.new_files)

    def room_in(self, tokens: int, *roles: str) -> int:
        """Return how many of `tokens` are left for text, given one example for each role."""
        return tokens - sum(FRAME + len(self.prompts[role]) for role in roles)

    def view(self, source: TextSource, text: Segment, role: str) -> Example:
        """Return an example of the text with the prompt of its role, "query" or "document"."""
        return source.example([text], self.prompts[role])


def picked(document: Document, positions: Sequence[int] | np.ndarray) -> Segment:
    """Return a segment of the document's tokens at these positions."""
    tokens, flags = document.tokens[positions], document.flags[positions]
    passage = Document(tokens, flags, document.store, document.key, is_whole=False)
    return Segment(passage, 0, len(tokens))
