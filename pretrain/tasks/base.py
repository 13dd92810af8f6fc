"""The interface of a pretraining task: its examples, labels, head, loss and metric.

Defining a subclass with a `name` registers it. Tasks import torch only inside `head`, so that
planning a run and building its batches never load it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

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
Arrangement = tuple[Sequence[Segment], float]  # An example's segments and its label.
# The names by which a task can ask for a run's other models.
ROLES = ("start", "previous", "teacher")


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
    """The order in which a step's tasks are applied to an example."""

    LABEL = 0
    CORRUPT = 1
    MASK = 2
    SHUFFLE = 3


@dataclass(frozen=True)
class Context:
    """The information about a run that a task gets before the first step."""

    vocabulary: Vocabulary
    stores: list[Store]  # The training corpora, the main one first.
    styles: list[RowFormat]
    phrase_file: str | None = None
    cache_dir: str | None = None
    # For each role: a folder or a hub name, or a function that finds the folder when it is needed.
    models: Mapping[str, str | Callable[[], Any]] = field(default_factory=dict)
    folder: Path | None = None  # The model folder that the run starts or resumes from, if any.
    device: str | None = None  # None for a command that does not train.
    starts_from_embedder: bool = False
    # Returns the export's sentence-transformers files, with its pooling and prompts.
    sentence_files: Callable[[], dict[str, bytes]] = dict

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.tokenizer

    def model_folder(self, name: str) -> ModelFolder:
        """Return the model that a role, a hub name, a folder or a finished run stands for."""
        if name in ROLES and name not in self.models:
            raise UserError(f"a task asks for the run's {name} model, and this run has none.")
        source = self.models.get(name, name)
        return ModelFolder.open(source() if callable(source) else source, self.cache_dir)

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
    """A task's targets in one micro-batch."""

    reads: np.ndarray  # (targets, k): the flat positions whose outputs the head receives.
    labels: np.ndarray  # (targets, ...)
    # The number of targets of each auxiliary loss, which the head's `before` returns.
    counts: dict[str, int] = field(default_factory=dict)
    # If set, `reads` are examples' first positions, and the head gets their pooled vectors.
    pooled: bool = False
    # If set, the encoder skips this many of its lowest layers, and takes their outputs from here.
    lower_layers: tuple[int, np.ndarray] | None = None  # The outputs are (rows, length, width).


@dataclass(frozen=True)
class Outcome:
    """A task's results on a validation set."""

    loss: float
    predictions: np.ndarray
    labels: np.ndarray
    store: Store  # The main training corpus.


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    baseline: float  # The score of a trivial predictor.
    lower_is_better: bool = False
    note: str = ""


class Task:
    name: str
    aliases: ClassVar[tuple[str, ...]] = ()
    classes: int | None = None  # None for regression.
    scale: float = 1.0  # The typical size of a regression label, so that the loss starts near 1.
    # The main loss's weight relative to auxiliary losses. `loss_weights` scales them all.
    weight: float = 1.0
    replaces: ClassVar[tuple[str, ...]] = ()  # Tasks that are skipped in this task's steps.
    own_data: ClassVar[bool] = False  # Whether it reads its own file instead of the corpus.
    held_out_rows: np.ndarray  # With `own_data`: the indices of its validation rows.
    # If set, the head never runs the encoder, so the run can have no other task.
    alone: ClassVar[bool] = False
    trains: ClassVar[bool] = True  # If not, each stage has one step, and nothing is validated.
    phase: ClassVar[Phase] = Phase.LABEL
    # The next three apply to a task that defines `views`.
    rows_per_group: int = 1  # The number of rows that a group's examples are spread over.
    groups_per_row: int | None = None  # The most groups that are packed into those rows.
    # What the error says the corpus lacks, if the task gets no examples from it.
    needs: ClassVar[str] = "documents of at least two sentences"

    class Options(Section):
        """Each field `x` becomes the setting `<name>_x`."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        # Running a notebook cell again replaces its task.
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
        """The name of its example layout. Tasks with different layouts cannot share a step."""
        return None if type(self).views is Task.views else self.name

    def set_up(self, context: Context) -> None:
        """Prepare the task before the first step. Raise `UserError` if the run does not suit it."""

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        """Return one example, a group of examples to compare, or none to skip this text.

        A task that does not override this uses the examples of the step's other tasks, or plain
        text.
        """
        return []

    def planned_row(self, number: int, style: RowFormat) -> list[Example]:
        """Return the examples of the stage's row `number`, if the task packs its rows itself."""
        return []

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        """Label or modify an example, in place."""

    def targets(self, rows: Rows) -> Targets:
        """Return the head's targets in these rows. By default each labelled position is one."""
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
        """Return a module whose `forward(outputs, labels)` gives a summed loss and predictions."""
        from pretrain.tasks import heads

        if self.classes is None:
            return heads.Regressor(encoder, self.scale)
        return heads.Classifier(encoder, self.classes)

    def score(self, outcome: Outcome) -> Score:
        """Return the task's metric on a held-out set: by default, accuracy or squared error."""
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
        """Format a label for display."""
        return f"{label:.2f}" if self.classes is None else str(int(label))

    def explain(self, rows: Rows) -> dict[int, str]:
        """Return the labels in these rows, formatted for display, by flat position."""
        where, labels = rows.labelled(self.name)
        return dict(zip(where.tolist(), map(self.show, labels.tolist()), strict=True))

    def identity(self) -> str | None:
        """Return a digest of the task's own data, if any, so that a resume detects a change."""
        return None

    def training_texts(self) -> Sequence[tuple[str, ...]]:
        """Return the texts of each row of its own data. These rows must not be scored."""
        return []

    def comparison_key(self) -> tuple[int, ...]:
        """Return what must be equal, besides the options, for two scores to be comparable."""
        return ()

    def on_export(self, folder: Path) -> None:
        """Write any files that the exported model needs into an empty folder.

        This is called once, after `set_up`. The files are stored in the checkpoints, so that an
        export does not need the task's code.
        """


class TokenTask(Task):
    """A task with a label for each token. Subclasses implement `label`."""

    def label(self, segment: Segment, example: Example) -> np.ndarray | Sequence[float]:
        """Return one class or number for each of the segment's tokens; NaN for none."""
        raise NotImplementedError(f"{type(self).__name__} needs a label method")

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        column = example.column(self.name)
        for segment, place in zip(example.segments, example.places, strict=True):
            column[place] = self.label(segment, example)
        column[~example.text] = np.nan


class SentenceTask(Task):
    """A task with one label per example. Most subclasses implement only `arrange`."""

    segments: int = 2
    class_names: Sequence[str] = ()
    # If set, `arrange` gets runs of complete sentences, whose outer ends are trimmed afterwards.
    keeps_junction: bool = False
    spare_runs: ClassVar[int] = 0  # The number of extra runs of sentences that `arrange` then gets.

    def arrange(self, segments: list[Segment], sampler: Sampler) -> Arrangement | None:
        """Arrange consecutive segments into a labelled example. Return None to reject them."""
        raise NotImplementedError(f"{type(self).__name__} needs an arrange method")

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        """Return an example for each row, all of consecutive text."""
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
        """Return a list with one example of these segments, or an empty list if there are none."""
        if not segments:
            return []
        example = source.example(segments)
        example.column(self.name)[0] = label
        return [example]

    def show(self, label: float) -> str:
        return self.class_names[int(label)] if self.class_names else super().show(label)
