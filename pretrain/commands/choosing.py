"""Dev judgements choose which of an embedder's checkpoints is exported, and in which blend.

The start itself is among the blends, so the export is never worse than the start on these queries.
"""

import hashlib
import logging
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from backbones.device import choose_precision
from backbones.folders import MODULES
from glue_eval.config import GlueSettings
from glue_eval.kinds import kind_of
from glue_eval.splits import TaskData
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import Choice, export_checkpoint, read_choice
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.distil import Distillation

log = logging.getLogger(__name__)


def choose(
    run: RunFolder, tasks: Iterable[TaskData], settings: GlueSettings, device: torch.device
) -> Choice | None:
    """Only a task that has a test set too may choose, or its one score would be flattered."""
    final = checkpoint.final(run.path)
    tasks = [data for data in tasks if data.task.kind == "search" and data.scored_test]
    # A student's vectors must stay its teacher's, which those of a blend would not.
    is_student = Distillation.name in final.spec.tasks
    if not tasks or is_student or not (final.encoder / MODULES).exists():
        return None
    devs = [(kind_of(data.task), data.dev[data.task.name]) for data in tasks]
    digest = hashlib.sha256("".join(dev.digest for _, dev in devs).encode()).hexdigest()
    earlier = read_choice(run.model)
    if earlier and (earlier.last_step, earlier.dev) == (final.progress.step, digest):
        return earlier
    precision = choose_precision(settings.precision, device)
    settings = settings.model_copy(update={"precision": precision})

    def score(candidate: tuple[Checkpoint, float | None]) -> float:
        saved, blend = candidate
        with tempfile.TemporaryDirectory(prefix=".", dir=run.path) as scratch:
            folder = export_checkpoint(saved, Path(scratch, "model"), lambda *_: "", blend=blend)
            mean = statistics.fmean(
                kind.rate(dev, kind.answerer(folder, settings, device)(dev)) for kind, dev in devs
            )
        share = 1 if blend is None else blend
        log.info(f"Dev nDCG@10 of step {saved.progress.step:,}, blend {share:g}: {100 * mean:.1f}")
        return mean

    candidates = list(_candidates(run, final))
    if len(candidates) == 1:
        return None
    saved, blend = max(candidates, key=score)
    return Choice(saved.progress.step, blend, final.progress.step, digest)


def _candidates(run: RunFolder, final: Checkpoint) -> Iterator[tuple[Checkpoint, float | None]]:
    """Those nearest the start come first, and so win a tie."""
    blends = final.spec.starts_from_embedder
    if blends:
        yield final, 0.0
    for saved in checkpoint.whole(run.checkpoints):
        # A checkpoint from before an extension has never seen the new text.
        if saved.progress.step and saved.spec.data.train.keys() == final.spec.data.train.keys():
            if blends:
                yield saved, 0.5
            yield saved, None
