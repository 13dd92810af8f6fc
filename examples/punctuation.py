"""A task of your own: does a punctuation mark come next?

python -m pretrain --config stage.yaml --task-modules examples/punctuation.py --add-tasks punct=200k
"""

import numpy as np

from pretrain import Context, Example, Segment, TokenTask, setting


class Punctuation(TokenTask):
    """Is the next token a punctuation mark?"""

    name = "punct"
    classes = 2  # leave this out to predict a number

    class Options(TokenTask.Options):
        marks: str = setting(".,;:!?", "the marks that count")  # becomes the setting `punct_marks`

    options: Options

    def set_up(self, context: Context) -> None:
        self.is_mark = np.zeros(context.tokenizer.size, bool)
        for piece, token_id in context.tokenizer.vocab().items():
            self.is_mark[token_id] = piece in set(self.options.marks)

    def label(self, segment: Segment, example: Example) -> np.ndarray:
        # NaN means no label: what follows the segment's last token is out of sight.
        return np.append(self.is_mark[segment.tokens[1:]], np.nan)
