"""What a task is: how it lays out or alters an example, its labels, its head and loss, and its metric.

Defining a subclass with a `name` registers it. Tasks import torch only inside `head`, so that planning a run and
building its batches never load it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np

from data_utils.store import Store
from data_utils.support.errors import UserError
from data_utils.support.options import Section
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.text.documents import Segment
from pretrain.text.example import Example, RowFormat, Rows, Vocabulary
from pretrain.text.junction import Passage
from pretrain.text.sampler import Sampler

if TYPE_CHECKING:
    from torch import Tensor, nn

    from backbones.encoder import Encoder

# For annotations, so that a task's module need not import torch.
Backbone: TypeAlias = "Encoder"
Head: TypeAlias = "nn.Module"

REGISTRY: dict[str, type["Task"]] = {}


def check_name(name: str) -> None:
    if not name.isidentifier() or name != name.lower():
        raise UserError(
            f"the task name '{name}' should be lower-case letters, digits and underscores."
        )
    if name in REGISTRY:
        raise UserError(
            f"the task name '{name}' is taken by {REGISTRY[name].__name__}. Choose another."
        )


class Phase(IntEnum):
    """The order in which a step's tasks get at an example."""

    LABEL = 0
    CORRUPT = 1
    MASK = 2
    SHUFFLE = 3


@dataclass(frozen=True)
class Context:
    """What a task may consult before step 0."""

    vocabulary: Vocabulary
    stores: list[Store]  # of the training corpora, the main one first
    styles: list[RowFormat]
    phrase_file: str | None = None
    cache_dir: str | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.tokenizer


@dataclass
class Targets:
    reads: np.ndarray  # (targets, k): the flat positions whose outputs the head gets
    labels: np.ndarray  # (targets, ...)
    counts: dict[str, int] = field(
        default_factory=dict
    )  # the targets of each loss that the head's `before` returns


@dataclass
class Inputs:
    """A micro-batch on the device, as a head's `before` gets it. To alter a field, assign a new tensor."""

    ids: "Tensor"  # these four are as in `Rows`
    types: "Tensor"
    positions: "Tensor"
    owners: "Tensor"
    reads: "Tensor"  # these two are the task's `Targets`; a change to `reads` has no effect
    labels: "Tensor"
    embeddings: "Tensor | None" = None  # if set, the encoder reads these in place of those of `ids`
    counts: dict[str, int] = field(default_factory=dict)  # those of the task's `Targets`


@dataclass(frozen=True)
class Outcome:
    """A task's results on a validation set."""

    loss: float
    predictions: np.ndarray
    labels: np.ndarray
    store: Store  # of the main training corpus


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    baseline: float  # what a trivial predictor gets
    lower_is_better: bool = False
    note: str = ""


class Task:
    name: str
    aliases: ClassVar[tuple[str, ...]] = ()
    classes: int | None = None  # None for a regression
    scale: float = 1.0  # a regression's typical label, so that its loss starts near 1
    weight: float = (
        1.0  # of its own loss, beside any further ones; `loss_weights` multiplies them all
    )
    replaces: ClassVar[tuple[str, ...]] = ()  # tasks whose work it does, which sit its steps out
    own_data: ClassVar[bool] = (
        False  # is trained and scored on a file of its own, whatever the corpus
    )
    phase: ClassVar[Phase] = Phase.LABEL
    paired: ClassVar[bool] = False  # wants rows in twos, the second continuing the first
    needs: ClassVar[str] = (
        "documents of at least two sentences"  # what to say of a corpus that gives no examples
    )

    class Options(Section):
        """Each field `x` becomes the setting `<name>_x`."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        earlier = REGISTRY.get(cls.name)
        if earlier and earlier.__module__ == cls.__module__:  # a notebook's cell, run again
            for spelling in [spelling for spelling, task in REGISTRY.items() if task is earlier]:
                del REGISTRY[spelling]
        for spelling in (cls.name, *vars(cls).get("aliases", ())):
            check_name(spelling)
            REGISTRY[spelling] = cls

    def __init__(self, options: Section) -> None:
        self.options = options

    def set_up(self, context: Context) -> None:
        """Get ready, before step 0. Raise `UserError` if this run cannot serve the task."""

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        """Label an example, or alter it."""

    def targets(self, rows: Rows) -> Targets:
        where, labels = rows.labelled(self.name)
        if (
            self.classes
            and (wrong := labels[(labels < 0) | (labels >= self.classes) | (labels % 1 != 0)]).size
        ):
            raise UserError(
                f"{self.name} gave the label {wrong[0]:g}. Its classes are 0 to {self.classes - 1}; NaN means none."
            )
        return Targets(where[:, None], labels)

    def head(self, encoder: Backbone) -> Head:
        """A module whose `forward(outputs, labels)` returns the summed loss and the predictions."""
        from pretrain.tasks import heads

        if self.classes is None:
            return heads.Regressor(encoder, self.scale)
        return heads.Classifier(encoder, self.classes)

    def score(self, outcome: Outcome) -> Score:
        labels = outcome.labels
        if outcome.predictions.shape != labels.shape:
            raise UserError(
                f"{self.name}'s predictions have the shape {outcome.predictions.shape}, and its labels {labels.shape}. "
                "Make them alike, or give the task a score method."
            )
        if self.classes is None:
            error = float(np.mean((outcome.predictions - labels) ** 2))
            return Score("mse", error, float(labels.var()), lower_is_better=True)
        majority = np.unique(labels, return_counts=True)[1].max() / len(labels)
        return Score("accuracy", float(np.mean(outcome.predictions == labels)), float(majority))

    def show(self, label: float) -> str:
        """A label, for people."""
        return f"{label:.2f}" if self.classes is None else str(int(label))

    def explain(self, rows: Rows) -> dict[int, str]:
        """The labels in these rows as people read them, by flat position."""
        return {
            int(at): self.show(float(label))
            for at, label in zip(*rows.labelled(self.name), strict=True)
        }

    def identity(self) -> str | None:
        """A digest of any data of the task's own, so that a resume notices a change."""
        return None


class TokenTask(Task):
    """Predicts something of each token. Subclasses write `label`."""

    def label(self, segment: Segment, example: Example) -> np.ndarray | Sequence[float]:
        """One class or number for each of the segment's tokens; NaN for none."""
        raise NotImplementedError(f"{type(self).__name__} needs a label method")

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        column = example.column(self.name)
        for segment, place in zip(example.segments, example.places, strict=True):
            column[place] = self.label(segment, example)
        column[~example.text] = np.nan


Layout = tuple[Sequence[Segment], float]  # an example's segments and its label


def trimmed(layout: Layout | None, passage: Passage, side: int = 0) -> Layout | None:
    segments = layout and passage.trim(list(layout[0]), side)
    return (segments, layout[1]) if layout and segments else None


class SentenceTask(Task):
    """Predicts something of a whole example, which it lays out. Most subclasses write only `arrange`."""

    segments: int = 2
    class_names: Sequence[str] = ()
    keeps_junction: bool = (
        False  # arranges runs of whole sentences, whose outer ends are trimmed afterwards
    )
    joins_pairs: ClassVar[bool] = False  # can share a step with the paired tasks

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Layout | None:
        """Make an example of consecutive segments; None if they will not do."""
        raise NotImplementedError(f"{type(self).__name__} needs an arrange method")

    def lay_out(self, anchor: Segment, room: int, sampler: Sampler) -> Layout | None:
        """An example of at most `room` tokens, frame included, from the text near `anchor`."""
        return self.lay_out_each(anchor, [room], sampler)[0]

    def lay_out_each(
        self, anchor: Segment, rooms: list[int], sampler: Sampler
    ) -> list[Layout | None]:
        """An example for each room, of consecutive text."""
        size, sides = self.segments, range(len(rooms))
        if not self.keeps_junction:
            segments = sampler.consecutive(
                anchor, [n for room in rooms for n in sampler.lengths(room, size)]
            )
            return [
                self.arrange(segments[i * size : (i + 1) * size], sampler) if segments else None
                for i in sides
            ]
        if not (passage := Passage.near(anchor, rooms, size, sampler)):
            return [None] * len(rooms)
        return [
            trimmed(self.arrange(passage.runs[i * size : (i + 1) * size], passage), passage, i)
            for i in sides
        ]

    def show(self, label: float) -> str:
        return self.class_names[int(label)] if self.class_names else super().show(label)
