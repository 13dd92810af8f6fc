"""Compares a distilled student with its teacher and with the cut model that it started from."""

import json
import logging
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from backbones.cutting import cut_model
from backbones.kinds import TASK_FILE, kind_of
from backbones.kinds.classification import Classification
from data_utils.labelled.splits import TaskData
from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.ranks import rank
from glue_eval import harness
from glue_eval.reading.training_rows import leave_out_training_rows
from glue_eval.scoring.outputs import MODELS, TRIALS
from pretrain.serving import comparison, onnx_export
from pretrain.serving.forms import FormComparison
from pretrain.serving.predictor import Predictor, predictor_for
from pretrain.serving.runtime import INSTALL, has_onnx
from pretrain.storage.exporting import exported_step
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.distil import Distillation
from pretrain.training.setup import ReadyRun
from pretrain.verdict import runs
from pretrain.verdict.runs import CUT, INT8, STUDENT, TEACHER
from pretrain.workflows.finetune import FineTuning

log = logging.getLogger(__name__)

FOLDER = "smaller"  # In the run. It holds the forms that are made only to be compared.
MAX_SENTENCES = 2000


class StudentScoring:
    """Scores each form as it is if the teacher has a task head, and after fine-tuning if not."""

    def __init__(
        self, run: ReadyRun, task: Distillation, folder: RunFolder, fine_tuning: FineTuning | None
    ) -> None:
        """Refuse, before training, a task that does not fit the teacher's head."""
        self.settings = run.settings
        self.data = run.data
        self.teacher = task.teacher
        self.folder = folder
        self.fine_tuning = fine_tuning
        tasks = fine_tuning.tasks if fine_tuning else {}
        self.tuned = {
            name
            for name, data in tasks.items()
            if kind_of(data.task).fine_tunes and not self.teacher.auto_class
        }
        if fine_tuning and self.teacher.auto_class:
            teacher = predictor_for(self.teacher.path, "cpu")
            for data in tasks.values():
                comparison.answering_kind(teacher, data)
                if not fine_tuning.glue.score_seen_rows:
                    leave_out_training_rows(data, self.teacher.path)

    def run(self, stage_folders: list[Path]) -> None:
        """Write smaller.json. All ranks share the fine-tuning, and rank 0 does the rest."""
        folders = {TEACHER: self.teacher.path}
        if self.settings.keep_layers and self.settings.init == self.settings.teacher:
            cache_dir = self.settings.cache_dir
            folders[CUT] = cut_model(self.teacher.path, self.settings.keep_layers, cache_dir)
        saves = {name: self.folder.path / FOLDER / name.split()[-1] for name in folders}
        if self.fine_tuning and self.tuned:
            self.fine_tuning.run(stage_folders)
            for name, folder in folders.items():
                # The cut model was the student's baseline, so its trials are reused.
                changes = {"model": str(folder), "save": str(saves[name]), "baseline": None}
                glue = self.fine_tuning.glue.model_copy(update=changes)
                harness.evaluate(
                    glue, self.folder.glue / TRIALS, seen=self.fine_tuning.pretrained_on
                )
        if rank():
            return

        tasks = self.fine_tuning.tasks_without_seen_rows() if self.fine_tuning else {}
        inputs = {name: _digests(data) for name, data in tasks.items()}
        stamp = {"step": exported_step(self.folder.model), "inputs": inputs, "int8": has_onnx()}
        # Fine-tuning has settings of its own, so its models are measured each time.
        if not self.tuned and runs.read_student_results(self.folder).items() >= stamp.items():
            return
        log.info("Scoring and timing the teacher and the student")
        comparisons = []
        for name in tasks or [""]:
            forms = folders | {STUDENT: self.folder.model}
            tuned_for = name if name in self.tuned else ""
            if tuned_for:
                in_saves = saves | {STUDENT: self.folder.glue}
                forms = {form: save / MODELS / name for form, save in in_saves.items()}
            if not tuned_for or (self.fine_tuning and self.fine_tuning.glue.keep_models):
                comparisons.append(self._compare(forms, tasks.get(name), tuned_for).model_dump())
        content = {"format_version": runs.STUDENT_RESULTS_VERSION, "comparisons": comparisons}
        ownership.write_json(self.folder.path / runs.STUDENT_RESULTS, content | stamp)

    def _compare(
        self, folders: dict[str, Path], data: TaskData | None, tuned_for: str
    ) -> FormComparison:
        texts = list(islice(self._sentences(), MAX_SENTENCES))
        forms = {name: predictor_for(path, self.settings.device) for name, path in folders.items()}
        if data and not tuned_for:
            _fit_acceptance(forms[STUDENT], data)
        to = self.folder.path / FOLDER / "-".join(filter(None, [tuned_for, "int8"]))
        if _export_int8(folders[STUDENT], to, data, texts):
            forms[INT8] = predictor_for(to, "cpu")
        found = comparison.compare_forms(forms, data, texts, with_references=True)
        found.int8 = to.relative_to(self.folder.path).as_posix() if INT8 in forms else None
        return found

    def _sentences(self) -> Iterator[str]:
        """Yield the sentences of the held-out text, or of the training text if there is none."""
        corpus = next(iter((self.data.valid or self.data.batcher.corpora).values()))
        for document in map(corpus.document, range(corpus.documents)):
            starts = document.sentence_starts(1, len(document))
            for start, stop in pairwise([0, *starts, len(document)]):
                stop = min(stop, start + int(self.settings.seq_length))
                yield self.data.tokenizer.decode(document.tokens[start:stop])


def _fit_acceptance(student: Predictor, data: TaskData) -> None:
    """Store a classifier's thresholds for `--min-accuracy`. Its teacher's do not hold for it."""
    kind, file = comparison.answering_kind(student, data), student.folder / TASK_FILE
    if isinstance(kind, Classification) and ownership.is_ours(file):
        splits = [split.scored for split in (*data.dev.values(), data.scored_test) if split]
        outputs = student.outputs([text for split in splits for text in split.texts])
        gold = [kind.spell(label) for split in splits for label in split.labels]
        kind = kind.with_acceptance(outputs, gold)
        ownership.write_json(file, json.loads(file.read_bytes()) | {"fitted": kind.fitted})


def _digests(data: TaskData) -> list[str]:
    return [split.scored.digest for split in (*data.dev.values(), *data.test.values())]


def _export_int8(student: Path, to: Path, data: TaskData | None, texts: list[str]) -> bool:
    """Export the student to ONNX in int8. Returns False, and logs why, if that is not possible."""
    if not has_onnx():
        log.info("To see the student in int8 too, run this again after: %s", INSTALL)
        return False
    try:
        onnx_export.check_exportable(student, to)
        onnx_export.export_onnx(predictor_for(student, "cpu"), to, data, texts, int8=True)
    except UserError as error:
        log.warning("The student is not shown in int8: %s", error)
        return False
    return True
