"""A tag for each word. A label and an answer are each a sentence's IOB2 tags, in one string."""

import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from backbones.encoding.rows import IGNORED, Tokenization
from backbones.encoding.words import EncodedWords
from backbones.kinds.base import (
    Answers,
    Kind,
    Reference,
    confusions,
    ratio,
    where_finite,
    worst_errors,
)
from backbones.kinds.calibration import best_temperature, top_probability
from data_utils.labelled.entities import JOINER, Entity, entities, spell_tag
from data_utils.labelled.spans import word_spans
from data_utils.labelled.splits import Split, TaskData, Texts
from data_utils.labelled.tagged import as_spans, write_tagged
from data_utils.readers.cells import parse_cell
from data_utils.readers.messages import list_names
from data_utils.support.errors import UserError

if TYPE_CHECKING:
    import torch

STOCK_ROW = 512  # A finished tagger reads this many tokens at once, whatever max_seq_length is.
CALIBRATED_WORDS = 20_000  # A larger dev set is sampled, since each validation calibrates.
NO_ENTITY, OTHER_SPAN = "(none)", "(other span)"


class Tagging(Kind):
    name = "tagging"
    reported = ("f1", "precision", "recall")
    uncounted = ("precision", "recall")
    auto_class = "AutoModelForTokenClassification"
    takes_words = True
    pipeline = "token-classification"
    pipeline_options = 'aggregation_strategy="first"'

    def strata(self, label: Any) -> list[Hashable]:
        return [*sorted({entity.type for entity in _entities(label)})] or [NO_ENTITY]

    def part(self, split: Split, rows: Sequence[int]) -> Split:
        return replace(split.take(rows), source=split.source.take(rows))

    def write(self, stem: Path, split: Split, answers: Answers) -> Path:
        return write_tagged(stem, split, answers, as_given=self.head_labels is not None)

    def for_finished_model(self, outputs: Sequence[str]) -> Self:
        # The task's own tags go first, so that the model's types are spelt as in the files.
        types: dict[str, str] = {}
        tags = [spell_tag(name, types) for name in [*self.labels, *outputs]][-len(outputs) :]
        if None in tags:
            raise UserError(
                f"the model calls its outputs {list_names(outputs)}, but {self.task.title} "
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

    def calibrate(self, outputs: np.ndarray, labels: Sequence[Any]) -> Self:
        """Choose the temperature at which the probabilities fit the dev set's words best."""
        tags = self.targets(labels)[::2]
        known = np.flatnonzero(tags != IGNORED)
        words = known[:: len(known) // CALIBRATED_WORDS + 1]
        if not len(words):
            return self
        return replace(self, fitted={"temperature": best_temperature(outputs[words], tags[words])})

    def texts_of(self, cells: Sequence[Any]) -> tuple[str, ...]:
        text, places = _words_in(cells[0], self.task.affixes)
        return tuple(text[start:end] for start, end in places)

    def columns(
        self, outputs: np.ndarray, texts: Texts, cells: Sequence[Sequence[Any]]
    ) -> dict[str, list[Any]]:
        """Return each row's entities, each with the confidence of its least certain word."""
        certainty = top_probability(outputs, self.fitted.get("temperature", 1.0)).round(6)
        by_row = np.split(certainty, np.cumsum(list(map(len, texts)))[:-1])
        found = []
        for answer, of_words, own in zip(self.decode(outputs, texts), by_row, cells, strict=True):
            tags = answer.split(JOINER) if answer else []
            spans = as_spans(*_words_in(own[0], self.task.affixes), tags)
            for span, entity in zip(spans, entities(tags), strict=True):
                span["confidence"] = float(of_words[entity.start : entity.stop].min())
            found.append(spans)
        return {"entities": found}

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

    def references(self, data: TaskData, refit_on: Split | None = None) -> dict[str, Reference]:
        if not data.train:
            return {}
        dictionary = _Dictionary(refit_on or data.train)
        return {
            "majority": lambda split, _: [JOINER.join("O" * len(words)) for words in split.texts],
            "dictionary": lambda split, _: [dictionary.tag(words) for words in split.texts],
        }

    def details(
        self, split: Split, seeds: Sequence[Answers], confidence: Sequence[float] | None
    ) -> dict[str, Any]:
        """`by_type` has medians over the seeds. The confusions and errors are the best seed's."""
        counts = [_count_by_type(split.labels, answers) for answers in seeds]
        by_type = {}
        for name in sorted({name for true, found, _ in counts for name in true + found}):
            sums = np.array([[counter[name] for counter in seed] for seed in counts])
            medians = {
                key: statistics.median(values.tolist())
                for key, values in self.metrics(sums).items()
            }
            by_type[name] = medians | {"mentions": int(sums[0, 0])}
        gold, found = list(map(_entities, split.labels)), list(map(_entities, seeds[0]))
        errors = [len(true ^ ours) for true, ours in zip(gold, found, strict=True)]
        listed = [list(map(_listed, split.texts, side)) for side in (gold, found)]
        return {
            "by_type": by_type,
            "confusions": confusions(chain.from_iterable(map(_confused, gold, found))),
            "worst_errors": worst_errors(split, listed[0], listed[1], errors, False),
        }


class _Dictionary:
    """Tags the phrases that are entities in most of their places in the training set."""

    def __init__(self, train: Split) -> None:
        mentions = Counter(
            (_phrase(words, entity.start, entity.stop), entity.type)
            for words, tags in zip(train.texts, train.labels, strict=True)
            for entity in entities(tags.split(JOINER))
        )
        # A phrase with several types gets its commonest, which comes last here.
        self.types = dict(pair for pair, _ in reversed(mentions.most_common()))
        self.longest = max(map(len, self.types), default=0)
        matches = Counter(
            _phrase(words, entity.start, entity.stop)
            for words in train.texts
            for entity in self._find(words)
        )
        self.types = {
            phrase: name
            for phrase, name in self.types.items()
            if 2 * mentions[phrase, name] >= matches[phrase]
        }

    def tag(self, words: Sequence[str]) -> str:
        tags = ["O"] * len(words)
        for name, start, stop in self._find(words):
            tags[start:stop] = [f"B-{name}"] + [f"I-{name}"] * (stop - start - 1)
        return JOINER.join(tags)

    def _find(self, words: Sequence[str]) -> Iterator[Entity]:
        """From left to right, the longest known phrase at each place."""
        folded = _phrase(words, 0, len(words))
        start = 0
        while start < len(words):
            stops = range(min(start + self.longest, len(words)), start, -1)
            stop = next((stop for stop in stops if folded[start:stop] in self.types), None)
            if stop:
                yield Entity(self.types[folded[start:stop]], start, stop)
            start = stop or start + 1


def _words_in(cell: Any, affixes: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """A text, and where its words start and end. A list of tokens is joined by spaces."""
    tokens = parse_cell(cell)
    if not isinstance(tokens, list):
        text = "" if cell is None else str(cell)
        return text, word_spans(text, affixes)
    words = [str(token).strip(" ") for token in tokens]
    ends = accumulate(len(word) + 1 for word in words)
    places = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
    return " ".join(words), places


def _phrase(words: Sequence[str], start: int, stop: int) -> tuple[str, ...]:
    return tuple(word.casefold() for word in words[start:stop])


def _listed(words: Sequence[str], some: set[Entity]) -> str:
    """Entities for a reader, as in "Ada Lovelace (PER); London (LOC)"."""
    ordered = sorted(some, key=lambda entity: entity.start)
    return "; ".join(f"{' '.join(words[start:stop])} ({name})" for name, start, stop in ordered)


def _confused(true: set[Entity], found: set[Entity]) -> Iterator[tuple[str, str]]:
    """For each wrong entity of a sentence, the true type and what the model made of it."""

    def overlaps(entity: Entity, others: set[Entity]) -> bool:
        return any(other.start < entity.stop and entity.start < other.stop for other in others)

    types = {(entity.start, entity.stop): entity.type for entity in found}
    for entity in sorted(true - found):
        otherwise = OTHER_SPAN if overlaps(entity, found) else NO_ENTITY
        yield entity.type, types.get((entity.start, entity.stop), otherwise)
    for entity in sorted(found - true):
        if not overlaps(entity, true):
            yield NO_ENTITY, entity.type


def _entities(tags: str | None) -> set[Entity]:
    return set(entities(tags.split(JOINER))) if tags else set()


def _count_by_type(gold: Sequence[str], answers: Answers) -> list[Counter[str]]:
    """The true entities, those found, and those that are both."""
    counts: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for true, found in zip(map(_entities, gold), map(_entities, answers), strict=True):
        for counter, some in zip(counts, (true, found, true & found), strict=True):
            counter.update(entity.type or "entity" for entity in some)
    return counts
