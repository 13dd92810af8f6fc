"""`distil`: train a student to match a frozen teacher's outputs on unlabelled text."""

import hashlib
import json
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from backbones.folders import TASK_FILE, TRAINING_ROWS, files_in, write_files
from backbones.model_folder import ModelFolder
from backbones.sentence import SentenceConfig, embedder_files
from data_utils.support.errors import UserError
from data_utils.support.options import setting
from data_utils.tokenizing.trimming import needed_ids
from pretrain.tasks.base import Context, Outcome, Score, Targets
from pretrain.tasks.masking import MASKED, MaskingTask
from pretrain.text.documents import FRAME, Segment
from pretrain.text.example import Example, Rows
from pretrain.text.sampler import TextSource

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head

STUDENT_FILE = "student.json"  # Tells the export which head and tokens the student gets.
# The keys of the teacher's task.json, and of its calibration, that do not hold for the student.
TEACHERS_OWN = (
    "scores",
    "dev_score",
    "start",
    "stage",
    "acceptance",
    "unknown_logit",
    "class_confidence",
)
HEAD_KEYS = ("id2label", "label2id", "problem_type", "classifier_pooling")
# For an embedder, one text in this many is split into sentences and used as queries.
QUERIES_ONE_IN = 3


class Distillation(MaskingTask):
    """Match the teacher's MLM predictions and hidden states, its embeddings, or its logits.

    Unless they are masked, a row's examples are the same in every pass over the corpus, so the head
    caches the teacher's outputs for each row.
    """

    name = "distil"
    aliases = ("distill",)

    class Options(MaskingTask.Options):
        temperature: float = setting(2.0, "softens a classifier's or a tagger's answers", gt=0)
        hidden_weight: float = setting(
            1.0, "the weight of the loss on the last hidden states", ge=0
        )
        drop_unused_tokens: bool = setting(
            False, "the export keeps only the tokens that the corpus uses, and single characters"
        )

    options: Options

    def set_up(self, context: Context) -> None:
        super().set_up(context)
        if "teacher" not in context.models:
            raise UserError("distil needs a teacher. Give one, as in --teacher runs/mine.")
        self.context = context
        self.teacher = teacher = context.model_folder("teacher")
        task_file = teacher.path / TASK_FILE
        self.teachers_task = json.loads(task_file.read_bytes()) if task_file.is_file() else {}
        # These config values give a model the same kind of output as the teacher.
        own = {key: value for key, value in teacher.config_values.items() if key in HEAD_KEYS}
        self.head_config = {"classifier_pooling": "cls"} | own
        takes_mean = self.head_config["classifier_pooling"] == "mean" or teacher.has_pooled_head
        self.pools = teacher.kind == "embedder" or (teacher.kind == "classifier" and takes_mean)
        if len(self.teachers_task.get("columns", ())) > 1:
            raise UserError(
                "the teacher classifies pairs of texts, and a corpus has none. Give the encoder "
                "that it was fine-tuned from as the teacher, and the task with --score-on."
            )
        if self.options.drop_unused_tokens and not context.tokenizer.kind:
            raise UserError(
                "distil_drop_unused_tokens needs a WordPiece, byte BPE or SentencePiece tokenizer. "
                "Leave it out."
            )
        sentence = SentenceConfig.from_files(embedder_files(self.teacher.path))
        self.prompts = {
            role: context.tokenizer.encode(sentence.prompt(role).strip())[0].tolist()
            for role in ("query", "document")
        }

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        anchor, (room,) = source.anchor, source.rooms
        # A one-token anchor is a random filler for the row, and would differ in each pass.
        if len(anchor) == 1 and room < source.sampler.style.seq_length:
            return []
        pieces, role = [anchor], "document"
        is_queried = (anchor.document.key + anchor.start) % QUERIES_ONE_IN == 0
        if self.teacher.kind == "embedder" and is_queried:
            pieces, role = _sentences(anchor), "query"
        prompt = self.prompts[role]
        # The rest of the row is for the other documents of its window.
        room = min(room, len(anchor) + len(prompt) + FRAME)
        examples = []
        for piece in pieces:
            stop = min(piece.stop, piece.start + room - len(prompt) - FRAME)
            if stop > piece.start:
                segment = Segment(piece.document, piece.start, stop)
                examples.append(source.example([segment], prompt))
                room -= len(examples[-1])
        return examples

    def apply(self, example: Example, rng: np.random.Generator) -> None:
        if self.teacher.kind == "encoder":
            super().apply(example, rng)

    def targets(self, rows: Rows) -> Targets:
        """Return the targets, each labelled with its row's index and a hash of that row."""
        if self.teacher.kind == "encoder":
            where, _ = rows.labelled(MASKED)
        elif self.teacher.kind == "tagger":
            where = np.flatnonzero(rows.owners)
        else:
            where = np.array([example.start for example in rows.examples])
        hashes = np.array(list(map(_hash, np.hstack([rows.ids, rows.types, rows.positions]))))
        numbers = where // rows.ids.shape[1]
        labels = np.column_stack([numbers, hashes[numbers]])
        return Targets(where[:, None], labels, pooled=self.pools)

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks import students

        teacher = self.context.model("teacher")
        if self.teacher.kind == "embedder":
            return students.Vectors(encoder, teacher, embedder_files(self.teacher.path))
        if self.teacher.has_pooled_head:
            return students.PooledLogits(encoder, teacher, self)
        if self.teacher.kind == "encoder":
            return students.MaskedTokens(encoder, teacher, self.options.hidden_weight)
        return students.Logits(encoder, teacher, self)

    def score(self, outcome: Outcome) -> Score:
        """Return the mean agreement with the teacher, and that of a constant prediction."""
        agreement, answers = outcome.predictions.T
        _, counts = np.unique(answers, return_counts=True)
        if len(counts) == 1 and answers[0] < 0:
            return Score("cosine with the teacher", float(agreement.mean()), 0.0)
        commonest = float(counts.max() / len(answers))
        return Score("agreement with the teacher", float(agreement.mean()), commonest)

    def explain(self, rows: Rows) -> dict[int, str]:
        if self.teacher.kind == "encoder":
            return super().explain(rows)
        return {example.start: "as the teacher" for example in rows.examples}

    def identity(self) -> str:
        return self.teacher.digest + (super().identity() or "")

    def on_export(self, folder: Path) -> None:
        teacher = self.teacher
        task = {key: value for key, value in self.teachers_task.items() if key not in TEACHERS_OWN}
        if fitted := task.get("fitted"):
            task["fitted"] = {key: fitted[key] for key in fitted if key not in TEACHERS_OWN}
        token_ids = self._needed_ids() if self.options.drop_unused_tokens else None
        write_files(folder, student_file(teacher, task, self.head_config, token_ids))
        # The student imitates the teacher's answers, so it must not be scored on those rows either.
        write_files(folder, files_in(teacher.path, teacher.path, [TRAINING_ROWS]))

    def _needed_ids(self) -> list[int]:
        counts = sum(np.asarray(store.token_counts) for store in self.context.stores)
        in_prompts = [id_ for prompt in self.prompts.values() for id_ in prompt]
        return needed_ids(self.context.tokenizer, [*np.flatnonzero(counts).tolist(), *in_prompts])


def student_file(
    source: ModelFolder,
    task: dict[str, Any],
    head_config: dict[str, Any] | None = None,
    token_ids: list[int] | None = None,
) -> dict[str, bytes]:
    """Return the file from which the export gives a model its task.json, head and vocabulary."""
    student = {
        "auto_class": source.auto_class,
        "head": head_config,
        # The model may be trained without dropout, but later fine-tuning should use it.
        "dropout": {key: rate for key, rate in source.config_values.items() if "dropout" in key},
        "task": task,
        "token_ids": token_ids,
    }
    return {STUDENT_FILE: json.dumps(student).encode()}


def _sentences(text: Segment) -> list[Segment]:
    starts = text.document.sentence_starts(text.start + 1, text.stop)
    bounds = pairwise([text.start, *starts, text.stop])
    return [Segment(text.document, start, stop) for start, stop in bounds]


def _hash(row: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(row.tobytes(), digest_size=7).digest())
