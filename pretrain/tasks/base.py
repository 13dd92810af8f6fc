"""What a task is: how it lays out or alters an example, its labels, its head and loss, its metric.

Defining a subclass with a `name` registers it. Tasks import torch only inside `head`, so that
planning a run and building its batches never load it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from backbones.cutting import cut_model
from backbones.model_folder import ModelFolder
from data_utils.store import Store
from data_utils.support.errors import UserError
from data_utils.support.options import Section
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pretrain.text.documents import Segment
from pretrain.text.example import Example, RowFormat, Rows, Vocabulary
from pretrain.text.junction import SentenceRuns
from pretrain.text.sampler import Sampler, TextSource

if TYPE_CHECKING:
    from torch import nn

    from backbones.backbone import Backbone

REGISTRY: dict[str, type["Task"]] = {}
Arrangement = tuple[Sequence[Segment], float]  # an example's segments and its label
ROLES = ("start", "previous", "teacher")  # the models that a run may know by their role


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
    # For each role: a folder or a hub name, or a function that finds the folder when it is needed.
    models: Mapping[str, str | Callable[[], Any]] = field(default_factory=dict)
    keep_layers: int | None = None  # of the start
    folder: Path | None = None  # of the weights that the run goes on from, if it has any
    device: str | None = None  # It is None for a command that trains nothing.
    starts_from_embedder: bool = False
    # This returns the files that make the export an embedder, with its pooling and its prompts.
    sentence_files: Callable[[], dict[str, bytes]] = dict

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.tokenizer

    def model_folder(self, name: str) -> ModelFolder:
        """Return the model that a role, a hub name, a folder or a finished run stands for."""
        if name in ROLES and name not in self.models:
            raise UserError(f"a task asks for the run's {name} model, and this run has none.")
        source = self.models.get(name, name)
        if callable(source):
            return ModelFolder.open(source(), self.cache_dir)
        model = ModelFolder.open(source, self.cache_dir)
        if name == "start":
            return ModelFolder(cut_model(model.path, self.keep_layers, self.cache_dir))
        return model

    def model(self, name: str) -> "Backbone":
        """Return that model, frozen, to run on this run's rows. Call it from `Task.head`."""
        from backbones.backbone import make_backbone

        folder = self.model_folder(name)
        if load_tokenizer(folder.path, self.cache_dir).vocab() != self.tokenizer.vocab():
            raise UserError(
                f"the model in {folder.path} has another vocabulary than this run, so it cannot "
                "read the run's text. Give a model with the same tokenizer."
            )
        return make_backbone(folder.load()).requires_grad_(False).eval()


@dataclass
class Targets:
    """What a task's head gets of a micro-batch."""

    reads: np.ndarray  # (targets, k): the flat positions whose outputs the head gets
    labels: np.ndarray  # (targets, ...)
    # The number of targets of each further loss, which the head's `before` returns.
    counts: dict[str, int] = field(default_factory=dict)
    # If set, `reads` are examples' first positions, and the head gets their pooled vectors.
    pooled: bool = False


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
    weight: float = 1.0  # of its own loss beside any further ones; `loss_weights` multiplies all
    replaces: ClassVar[tuple[str, ...]] = ()  # tasks whose work it does, which sit its steps out
    own_data: ClassVar[bool] = False  # whether it reads a file of its own, whatever the corpus
    # If set, its head never runs the encoder, and so no other task may share its run.
    alone: ClassVar[bool] = False
    phase: ClassVar[Phase] = Phase.LABEL
    # These three concern a task that defines `views`.
    rows_per_group: int = 1  # the rows over which a group's examples are dealt out, in turn
    groups_per_row: int | None = None  # the most that are packed into those rows
    # The error says that the corpus lacks this, if it gives no examples.
    needs: ClassVar[str] = "documents of at least two sentences"

    class Options(Section):
        """Each field `x` becomes the setting `<name>_x`."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        # A notebook's cell that is run again replaces its task.
        for spelling, earlier in list(REGISTRY.items()):
            if (earlier.name, earlier.__module__) == (cls.name, cls.__module__):
                del REGISTRY[spelling]
        for spelling in (cls.name, *vars(cls).get("aliases", ())):
            check_name(spelling)
            REGISTRY[spelling] = cls

    def __init__(self, options: Section) -> None:
        self.options = options

    @property
    def layout(self) -> str | None:
        """Names the examples that it needs. Tasks share a step unless they name different ones."""
        return None if type(self).views is Task.views else self.name

    def set_up(self, context: Context) -> None:
        """Gets ready, before step 0. Raises `UserError` if this run cannot serve the task."""

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        """Returns one example, or a group to compare; or none, to be asked again elsewhere.

        A task that leaves this out takes the examples of the step's other tasks, or plain text.
        """
        return []

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        """Labels an example, or alters it."""

    def targets(self, rows: Rows) -> Targets:
        """Returns the head's targets in these rows. By default each labelled position is one."""
        where, labels = rows.labelled(self.name)
        if self.classes:
            wrong = labels[(labels < 0) | (labels >= self.classes) | (labels % 1 != 0)]
            if wrong.size:
                raise UserError(
                    f"{self.name} gave the label {wrong[0]:g}. "
                    f"Its classes are 0 to {self.classes - 1}; NaN means none."
                )
        return Targets(where[:, None], labels)

    def head(self, encoder: "Backbone") -> "nn.Module":
        """Returns a module whose `forward(outputs, labels)` gives a summed loss and predictions."""
        from pretrain.tasks import heads

        if self.classes is None:
            return heads.Regressor(encoder, self.scale)
        return heads.Classifier(encoder, self.classes)

    def score(self, outcome: Outcome) -> Score:
        """Returns the task's metric on a held-out set: by default, accuracy or squared error."""
        labels = outcome.labels
        if outcome.predictions.shape != labels.shape:
            raise UserError(
                f"{self.name}'s predictions have the shape {outcome.predictions.shape}, and its "
                f"labels {labels.shape}. Make them alike, or give the task a score method."
            )
        if self.classes is None:
            error = float(np.mean((outcome.predictions - labels) ** 2))
            return Score("mse", error, float(labels.var()), lower_is_better=True)
        majority = np.unique(labels, return_counts=True)[1].max() / len(labels)
        return Score("accuracy", float(np.mean(outcome.predictions == labels)), float(majority))

    def show(self, label: float) -> str:
        """Returns a label as people read it."""
        return f"{label:.2f}" if self.classes is None else str(int(label))

    def explain(self, rows: Rows) -> dict[int, str]:
        """Returns the labels in these rows as people read them, by flat position."""
        where, labels = rows.labelled(self.name)
        return dict(zip(where.tolist(), map(self.show, labels.tolist()), strict=True))

    def identity(self) -> str | None:
        """Returns a digest of any data of the task's own, so that a resume notices a change."""
        return None

    def training_texts(self) -> Sequence[tuple[str, ...]]:
        """Returns the texts of each row of its own data, none of which may then be scored."""
        return []

    def difficulty(self) -> tuple[int, ...]:
        """Returns what, besides its options, must be equal for two scores to be compared."""
        return ()

    def on_export(self, folder: Path) -> None:
        """Writes into an empty folder any files that the exported model is to come with.

        It is called once, after `set_up`. The files travel in the checkpoints, so that an export
        needs none of the tasks' code.
        """


class TokenTask(Task):
    """Predicts something of each token. Subclasses write `label`."""

    def label(self, segment: Segment, example: Example) -> np.ndarray | Sequence[float]:
        """Returns one class or number for each of the segment's tokens; NaN for none."""
        raise NotImplementedError(f"{type(self).__name__} needs a label method")

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        column = example.column(self.name)
        for segment, place in zip(example.segments, example.places, strict=True):
            column[place] = self.label(segment, example)
        column[~example.text] = np.nan


class SentenceTask(Task):
    """Predicts something of a whole example, which it lays out. Most write only `arrange`."""

    segments: int = 2
    class_names: Sequence[str] = ()
    # If set, `arrange` gets runs of whole sentences, whose outer ends are trimmed afterwards.
    keeps_junction: bool = False
    spare_runs: ClassVar[int] = 0  # the extra runs of sentences that `arrange` then gets

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Arrangement | None:
        """Returns an example made of consecutive segments, or None if they will not do."""
        raise NotImplementedError(f"{type(self).__name__} needs an arrange method")

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        """Returns an example for each row, all of consecutive text."""
        layouts = self._trimmed_after(source) if self.keeps_junction else self._cut_first(source)
        views = []
        for segments, label in filter(None, layouts):
            views += self.labelled_example(source, segments, label)
        return views if len(views) == len(source.rooms) else []

    def _cut_first(self, source: TextSource) -> Iterator[Arrangement | None]:
        size = self.segments
        lengths = [length for room in source.rooms for length in source.sampler.lengths(room, size)]
        segments = source.sampler.consecutive(source.anchor, lengths)
        for first in range(0, len(segments), size):
            yield self.arrange(segments[first : first + size], source.sampler)

    def _trimmed_after(self, source: TextSource) -> Iterator[Arrangement | None]:
        size = self.segments
        cut = SentenceRuns(source.sampler, source.anchor, source.rooms, size, self.spare_runs)
        for row in range(len(source.rooms) if cut.runs else 0):
            layout = self.arrange(cut.runs[row * size : (row + 1) * size + self.spare_runs], cut)
            yield layout and (cut.trim(layout[0], row), layout[1])

    def labelled_example(
        self, source: TextSource, segments: Sequence[Segment], label: float
    ) -> list[Example]:
        """Returns a list of the example with these segments, which is empty if there are none."""
        if not segments:
            return []
        example = source.example(segments)
        example.column(self.name)[0] = label
        return [example]

    def show(self, label: float) -> str:
        return self.class_names[int(label)] if self.class_names else super().show(label)
