"""The heads that learn from a teacher: that of `labels`, and one of `distil` for each kind.

Each head of `distil` predicts two numbers per target: its agreement with the teacher, and the
teacher's class, which is -1 when the agreement is a cosine.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones import sentence
from backbones.backbone import Backbone
from backbones.divergence import divergence, mlm_divergence
from backbones.embedder import later_modules
from backbones.loading import MLM_HEAD, untrained_heads
from backbones.task_head import TaskHead, new_task_model
from data_utils.support.errors import UserError
from pretrain.tasks.heads import Head, linear
from pretrain.tasks.inputs import Inputs

CACHE_BYTES = 2**30
BYTES_OF_AN_ENTRY = 1024  # The overhead of a cached row in Python and torch.


class ClassVectors(Head):
    """Matches given distributions over the classes, by a text's cosine with a vector for each."""

    def __init__(self, shape: tuple[int, int], scale: float) -> None:
        super().__init__()
        self.class_vectors = nn.Parameter(torch.ones(shape))  # The run sets their first values.
        self.scale = scale

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.scale * F.linear(outputs[:, 0], F.normalize(self.class_vectors))
        return divergence(logits, labels.clamp(min=1e-30).log()), logits.argmax(1)


class Student(Head):
    """Runs the teacher on each micro-batch, unless its outputs for all the rows are cached."""

    caches = True

    def __init__(self, teacher: Backbone, *, pools: bool = False) -> None:
        super().__init__()
        self.teacher = teacher
        self.pools = pools
        self.teacher_outputs = torch.empty(0)  # The teacher's outputs for the current targets.
        self._by_row: dict[int, Tensor] = {}
        self._bytes = 0

    def before(self, inputs: Inputs) -> dict[str, Tensor]:
        rows = groupby(inputs.host_labels.tolist())
        counts = [(row_hash, len(list(targets))) for (_, row_hash), targets in rows]
        if counts and all(row_hash in self._by_row for row_hash, _ in counts):
            self.teacher_outputs = torch.cat([self._by_row[row_hash] for row_hash, _ in counts])
            return {}
        self.teacher_outputs = self._teach(inputs)
        if counts and self.caches and self._bytes < CACHE_BYTES:
            parts = self.teacher_outputs.split([count for _, count in counts])
            self._by_row.update(zip((row_hash for row_hash, _ in counts), parts, strict=True))
            self._bytes += self.teacher_outputs.nbytes + BYTES_OF_AN_ENTRY * len(counts)
        return {}

    @torch.no_grad()
    def _teach(self, inputs: Inputs) -> Tensor:
        """Return the teacher's outputs for the targets, as (targets, teacher width)."""
        rows = (inputs.ids, inputs.types, inputs.positions, inputs.owners)
        reads = inputs.reads[:, 0]
        if not self.pools and len(reads):
            return self.teacher(*rows, reads, offsets=inputs.offsets).float()
        everywhere = torch.arange(inputs.ids.numel(), device=reads.device)
        outputs = self.teacher(*rows, everywhere, offsets=inputs.offsets)
        if not self.pools:
            return outputs[:0].float()
        return self.teacher.pool(outputs, everywhere, inputs.positions, reads).float()


class Vectors(Student):
    """Matches an embedder's vectors, so that the student can query the teacher's index."""

    def __init__(self, encoder: Backbone, teacher: Backbone, files: Mapping[str, bytes]) -> None:
        super().__init__(teacher, pools=True)
        config = sentence.SentenceConfig.from_files(files)
        self.normalizes = config.similarity == "cosine"
        self.teachers_modules = later_modules(files).requires_grad_(False)
        self.projection = None
        if encoder.width == teacher.width:
            encoder.model.side_files |= files
            return
        # In the export, this layer replaces the teacher's modules.
        width = self.teachers_modules(torch.zeros(1, teacher.width)).shape[1]
        self.projection = nn.Linear(encoder.width, width, bias=False)
        encoder.model.side_files |= sentence.as_embedder({}, encoder.width, 0, config.pooling)
        encoder.model.side_files |= {
            sentence.TRANSFORMER: files.get(sentence.TRANSFORMER, b"{}"),
            sentence.GENERAL: files.get(sentence.GENERAL, b"{}"),
        }

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        own_modules = self.teachers_modules if self.projection is None else self.projection
        vectors = own_modules(outputs[:, 0]).float()
        wanted = self.teachers_modules(self.teacher_outputs).float()
        if self.normalizes:
            vectors, wanted = F.normalize(vectors), F.normalize(wanted)
        return _relative_error(vectors, wanted), _cosines(vectors, wanted)


class PooledLogits(Vectors):
    """Matches a classifier whose head reads the pooled vector. The student keeps that head."""

    def __init__(self, encoder: Backbone, teacher: Backbone, task: Any) -> None:
        """`task` is the `Distillation` that this head belongs to."""
        if encoder.width != teacher.width:
            raise UserError(
                "the student of this classifier keeps its head, so it must be as wide. "
                "Use keep_layers in place of init."
            )
        super().__init__(encoder, teacher, sentence.embedder_files(task.teacher.path))
        self.options = task.options

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        vectors, wanted = F.normalize(outputs[:, 0]), F.normalize(self.teacher_outputs)
        ours, theirs = self.teachers_modules(vectors), self.teachers_modules(wanted)
        loss = self.options.hidden_weight * _relative_error(vectors, wanted)
        loss = loss + _softened_divergence(ours, theirs, self.options.temperature)
        answers = theirs.argmax(1)
        return loss, torch.stack([ours.argmax(1) == answers, answers], 1).float()


class MaskedTokens(Student):
    """Matches an MLM's predictions and last hidden states at the masked positions."""

    caches = False  # Each pass has new masks.

    def __init__(self, encoder: Backbone, teacher: Backbone, hidden_weight: float) -> None:
        super().__init__(teacher)
        if MLM_HEAD in untrained_heads(teacher.model):
            raise UserError(
                "the teacher has no trained head and is not an embedder, so it has nothing to "
                "teach. Give a masked language model, an embedder, a classifier or a tagger."
            )
        # A closure keeps the encoder's weights from being registered as the head's.
        self.divergence = lambda ours, theirs: mlm_divergence(encoder, ours, teacher, theirs)
        self.hidden = HiddenStates(encoder.width, teacher.width, hidden_weight)

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss, cosines = self.hidden(outputs[:, 0], self.teacher_outputs)
        return loss + self.divergence(outputs[:, 0], self.teacher_outputs), cosines


class Logits(Student):
    """Matches a fine-tuned model's logits, and the hidden states that they are computed from.

    `student` is a stock head of the same kind as the teacher's, and becomes the export's head.
    """

    def __init__(self, encoder: Backbone, teacher: Backbone, task: Any) -> None:
        """`task` is the `Distillation` that this head belongs to."""
        super().__init__(teacher, pools=task.pools)
        theirs = task.teacher.load(task.teacher.auto_class)
        self.teachers_head = TaskHead(theirs).requires_grad_(False).eval()
        self.student = TaskHead(
            new_task_model(encoder.model.config, task.teacher.auto_class, task.head_config)
        )
        self.hidden = HiddenStates(encoder.width, teacher.width, task.options.hidden_weight)
        self.temperature = task.options.temperature
        self.is_multilabel = theirs.config.problem_type == "multi_label_classification"
        self.is_regression = theirs.config.num_labels == 1 and not self.is_multilabel

        weights = self.teachers_head.state_dict()
        shapes = {name: tensor.shape for name, tensor in self.student.state_dict().items()}
        if shapes == {name: tensor.shape for name, tensor in weights.items()}:
            self.student.load_state_dict(weights)
        elif self.is_regression:
            raise UserError(
                "the student of a regression model must start from the teacher's head. "
                "Use keep_layers in place of init."
            )
        # A regression model's outputs, and so its last layer, have the scale of its labels.
        layers = [each for each in self.teachers_head.modules() if isinstance(each, nn.Linear)]
        self.scale = float(layers[-1].weight.norm())

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        hidden_loss, cosines = self.hidden(outputs[:, 0], self.teacher_outputs)
        ours, theirs = self.student(outputs[:, 0]), self.teachers_head(self.teacher_outputs)
        if self.is_regression:
            return hidden_loss + ((ours - theirs) / self.scale).square().sum(), cosines
        if self.is_multilabel:
            # Treat each label as a separate binary classification.
            agrees = ((ours > 0) == (theirs > 0)).all(1)
            answers = torch.where(theirs.amax(1) > 0, theirs.argmax(1), theirs.shape[1])
            ours, theirs = (F.pad(logits.reshape(-1, 1), (0, 1)) for logits in (ours, theirs))
        else:
            answers = theirs.argmax(1)
            agrees = ours.argmax(1) == answers
        soft = _softened_divergence(ours, theirs, self.temperature)
        return hidden_loss + soft, torch.stack([agrees.float(), answers.float()], 1)


class HiddenStates(nn.Module):
    """The loss on the last hidden states. A student of another width maps them to the teacher's."""

    def __init__(self, width: int, teacher_width: int, weight: float) -> None:
        super().__init__()
        self.projection = nn.Identity() if width == teacher_width else linear(width, teacher_width)
        self.weight = weight

    def forward(self, outputs: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        states = self.projection(outputs).float()
        return self.weight * _relative_error(states, wanted), _cosines(states, wanted)


def _softened_divergence(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    return temperature**2 * divergence(ours / temperature, theirs / temperature)


def _relative_error(vectors: Tensor, wanted: Tensor) -> Tensor:
    """Return the sum of the squared errors, each relative to its target's squared norm."""
    return ((vectors - wanted).square().sum(1) / wanted.square().sum(1).clamp(min=1e-12)).sum()


def _cosines(vectors: Tensor, wanted: Tensor) -> Tensor:
    return F.pad(F.cosine_similarity(vectors.detach(), wanted)[:, None], (0, 1), value=-1)
