"""A tag for each word. A label and an answer are each a sentence's IOB2 tags, in one string."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from data_utils.readers import tagged
from data_utils.support.errors import UserError
from glue_eval.config import ExtraTask
from glue_eval.encoding.rows import IGNORED, Tokenization
from glue_eval.encoding.words import EncodedWords
from glue_eval.formats.entities import JOINER, Entity, entities
from glue_eval.formats.tagged import read_tagged, write_tagged
from glue_eval.kinds.base import Answers, Kind, ratio, where_finite
from glue_eval.splits import Split, TaskData, Texts

if TYPE_CHECKING:
    import torch

STOCK_ROW = 512  # A finished tagger reads this many tokens at once, whatever max_seq_length is.


class Tagging(Kind):
    name = "tagging"
    reported = ("f1", "precision", "recall")
    uncounted = ("precision", "recall")
    auto_class = "AutoModelForTokenClassification"

    @classmethod
    def read(
        cls, name: str, paths: Mapping[str, Path], options: ExtraTask, trains: bool
    ) -> TaskData:
        files = read_tagged(paths, options)
        return TaskData.of_user(cls.new_task(name, files.classes), files.splits, files.notes)

    def write(self, stem: Path, split: Split, answers: Answers) -> Path:
        return write_tagged(stem, split.source, answers, as_given=self.head_labels is not None)

    def for_finished_model(self, outputs: Sequence[str]) -> Self:
        # The task's own tags go first, so that the model's types are spelt as in the files.
        types: dict[str, str] = {}
        tags = [tagged.spell(name, types) for name in [*self.labels, *outputs]][-len(outputs) :]
        if None in tags:
            raise UserError(
                f"the model calls its outputs {', '.join(outputs):.200}, but {self.task.title} "
                "needs tags such as O and B-PER. Give a tagging model, or --model-labels with the "
                "tag of each output, in order."
            )
        return replace(self, head_labels=tuple(map(str, tags)))

    def encode(self, texts: Texts, tokenization: Tokenization) -> EncodedWords:
        length = tokenization.max_length
        if self.head_labels:
            length = max(length, min(STOCK_ROW, tokenization.limit))
        return EncodedWords(texts, tokenization.tokenizer, length)

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        """Two classes for each word: that of its first piece, and that of its other pieces."""
        numbers = {tag: number for number, tag in enumerate(self.labels)}
        targets = []
        for tag in JOINER.join(labels).split(JOINER):
            first = numbers.get(tag, IGNORED)
            targets += [first, numbers.get(f"I{tag[1:]}", first)]
        return np.array(targets, np.int64)

    def loss(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )

    def decode(self, outputs: np.ndarray, texts: Texts) -> Answers:
        tags = iter(where_finite(outputs, [self.labels[best] for best in outputs.argmax(axis=1)]))
        sentences = [list(islice(tags, len(words))) for words in texts]
        return [None if None in sentence else JOINER.join(sentence) for sentence in sentences]

    def row_stats(self, gold: Sequence[Any], answers: Answers) -> np.ndarray:
        """The numbers of true entities, of those found, and of those that are both."""
        pairs = zip(map(_entities, gold), map(_entities, answers), strict=True)
        return np.array([(len(true), len(found), len(true & found)) for true, found in pairs])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        true, found, right = np.moveaxis(sums, -1, 0)
        return {
            "f1": ratio(2 * right, true + found),
            "precision": ratio(right, found),
            "recall": ratio(right, true),
        }

    def is_constant(self, values: Sequence[Any]) -> bool:
        return len(set(JOINER.join(values).split(JOINER))) == 1

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        """`by_type`: each type's mentions, and the medians of its metrics over the seeds."""
        counts = [_count_by_type(split.labels, answers) for answers in seeds]
        by_type = {}
        for name in sorted({name for true, found, _ in counts for name in true + found}):
            sums = np.array([[counter[name] for counter in seed] for seed in counts])
            medians = {
                key: statistics.median(one.tolist()) for key, one in self.metrics(sums).items()
            }
            by_type[name] = medians | {"mentions": int(sums[0, 0])}
        return {"by_type": by_type}


def _entities(tags: str | None) -> set[Entity]:
    return set(entities(tags.split(JOINER))) if tags else set()


def _count_by_type(gold: Sequence[str], answers: Answers) -> list[Counter[str]]:
    """The true entities, those found, and those that are both."""
    counts: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for true, found in zip(map(_entities, gold), map(_entities, answers), strict=True):
        for counter, some in zip(counts, (true, found, true & found), strict=True):
            counter.update(entity.type or "entity" for entity in some)
    return counts
