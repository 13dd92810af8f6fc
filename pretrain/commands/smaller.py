"""After a distillation: scores, times and weighs the teacher, the cut model and the student."""

import logging
import tempfile
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from backbones.cutting import cut_model
from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.ranks import rank
from glue_eval import harness
from glue_eval.kinds import kind_of
from glue_eval.scoring import cards
from glue_eval.scoring.outputs import MODELS, TRIALS
from glue_eval.serving import comparison, onnx_export
from glue_eval.serving.finding import ONNX_FILE, description_of
from glue_eval.serving.predictor import Predictor, predictor_for
from glue_eval.serving.runtime import INSTALL, has_onnx
from glue_eval.splits import TaskData
from pretrain.commands.finetune import FineTuning
from pretrain.commands.setup import ReadyRun
from pretrain.reporting import smaller
from pretrain.reporting.card import model_card
from pretrain.reporting.smaller import CUT, INT8, STUDENT, TEACHER
from pretrain.storage import checkpoint
from pretrain.storage.exporting import exported_step, load_encoder, rewrite_card
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.distil import Distillation

log = logging.getLogger(__name__)

MOST_SENTENCES = 2000


class StudentScoring:
    """A model that does a task already is scored as it is. Any other is fine-tuned first."""

    def __init__(
        self, run: ReadyRun, task: Distillation, folder: RunFolder, fine_tuning: FineTuning | None
    ) -> None:
        """Refuses at once a task that the teacher does not do."""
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
        if tasks and self.teacher.auto_class:
            teacher = predictor_for(self.teacher.folder, "cpu")
            for data in tasks.values():
                comparison.answering_kind(teacher, data)

    def run(self, stage_folders: list[Path]) -> None:
        """All ranks share the fine-tuning, and rank 0 does the rest."""
        folders = {TEACHER: self.teacher.folder}
        if self.settings.keep_layers and self.settings.init == self.settings.teacher:
            cache_dir = self.settings.cache_dir
            folders[CUT] = cut_model(self.teacher.folder, self.settings.keep_layers, cache_dir)
        saves = {name: self.folder.path / smaller.FOLDER / name.split()[-1] for name in folders}
        if self.fine_tuning and self.tuned:
            self.fine_tuning.run(stage_folders)
            for name, folder in folders.items():
                self._fine_tune(self.fine_tuning, folder, saves[name])
        if rank():
            return

        tasks = self.fine_tuning.tasks_less_pretrained() if self.fine_tuning else {}
        inputs = {name: _digests(data) for name, data in tasks.items()}
        stamp = {"step": exported_step(self.folder.model), "inputs": inputs, "int8": has_onnx()}
        # Fine-tuning has settings of its own, so its models are measured each time.
        if not self.tuned and smaller.read_stored(self.folder).items() >= stamp.items():
            return
        log.info("Scoring and timing the teacher and the student")
        comparisons = []
        for name in tasks or [""]:
            forms = folders | {STUDENT: self.folder.model}
            tuned_for = name if name in self.tuned else ""
            if tuned_for:
                in_saves = saves | {STUDENT: self.folder.glue}
                forms = {form: save / MODELS / name for form, save in in_saves.items()}
            if all(map(Path.exists, forms.values())):  # They do not without keep_models.
                comparisons.append(self._compare(forms, tasks.get(name), tuned_for))
        smaller.store(self.folder, stamp | {"comparisons": comparisons})
        self._rewrite_card(comparisons)

    def _fine_tune(self, fine_tuning: FineTuning, model: Path, save: Path) -> None:
        """The cut model was the student's baseline, so most of its trials are found done."""
        glue = fine_tuning.glue
        changes = {"model": str(model), "save": str(save), "baseline": None}
        trials = self.folder.glue / TRIALS
        harness.evaluate(glue.model_copy(update=changes), trials, seen=fine_tuning.pretrained_on)

    def _compare(
        self, folders: dict[str, Path], data: TaskData | None, tuned_for: str
    ) -> comparison.Comparison:
        texts = list(islice(self._sentences(), MOST_SENTENCES))
        forms = {name: predictor_for(one, self.settings.device) for name, one in folders.items()}
        to = self.folder.path / smaller.FOLDER / "-".join(filter(None, [tuned_for, "int8"]))
        in_int8 = _in_int8(folders[STUDENT], to, texts)
        if in_int8:
            forms[INT8] = in_int8
        found = comparison.compare(forms, data, texts, with_references=True)
        table = comparison.format_comparison(found)
        if in_int8:
            card = onnx_export.onnx_card(in_int8, table)
            ownership.write_text(to / cards.free_name(to), card)
        int8 = to.relative_to(self.folder.path).as_posix() if in_int8 else None
        return found | {"table": table, "int8": int8}

    def _sentences(self) -> Iterator[str]:
        """Those of the held-out text, if there is any."""
        corpus = next(iter((self.data.valid or self.data.batcher.corpora).values()))
        for document in map(corpus.document, range(corpus.documents)):
            starts = document.sentence_starts(1, len(document))
            for start, stop in pairwise([0, *starts, len(document)]):
                stop = min(stop, start + self.settings.seq_length)
                yield self.data.tokenizer.decode(document.tokens[start:stop])

    def _rewrite_card(self, comparisons: list[comparison.Comparison]) -> None:
        task = description_of(self.folder.model)
        if task:
            blocks = [cards.task_card(task, cards.pipeline_usage(task))]
        else:
            saved = checkpoint.final(self.folder.path)
            blocks = [model_card(saved, load_encoder(saved.encoder))]
        blocks += [f"## Against its teacher\n\n```\n{one['table']}\n```\n" for one in comparisons]
        rewrite_card(self.folder.model, "\n".join(blocks))


def _digests(data: TaskData) -> list[str]:
    return [split.scored.digest for split in (*data.dev.values(), *data.test.values())]


def _in_int8(student: Path, to: Path, texts: list[str]) -> Predictor | None:
    """The student's export to ONNX. The verdict does without it where there can be none."""
    if not has_onnx():
        log.info("To see the student in int8 too, run this again after: %s", INSTALL)
        return None
    try:
        onnx_export.check_exportable(student, to)
        source = predictor_for(student, "cpu")
        with (
            tempfile.TemporaryDirectory() as fp32,
            ownership.writing_folder(to, last=ONNX_FILE) as draft,
        ):
            onnx_export.write_onnx(source, Path(fp32), texts)
            onnx_export.write_int8(source, Path(fp32), draft, texts)
    except UserError as error:
        log.warning("The student is not shown in int8: %s", error)
        return None
    return predictor_for(to, "cpu")
