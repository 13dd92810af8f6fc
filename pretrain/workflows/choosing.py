"""Chooses the weights that a run exports: a checkpoint, and its share in a blend with the start.

Near the starting weights, the loss on text that the model already knew grows with the square of the
distance, while the loss on the new text is nearly flat around the final weights. Averaging the two
therefore undoes much of the forgetting for little of the gain (WiSE-FT; Wortsman et al., 2022).
"""

import hashlib
import logging
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from backbones.folders import MODULES
from data_utils.support.errors import UserError
from pretrain.planning.stages import early_stopping_set
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import Choice, export_checkpoint
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks import MLM
from pretrain.tasks.distil import Distillation
from pretrain.training.late_scores import validator_for
from pretrain.training.setup import ReadyRun
from pretrain.workflows.finetune import FineTuning

log = logging.getLogger(__name__)

SHARES = (0.5, 0.6, 0.7, 0.8, 0.9)  # Of the trained weights, in the order in which they are tried.


class Weights(NamedTuple):
    """A candidate for the export."""

    checkpoint: Checkpoint
    blend: float | None = None  # The checkpoint's share. None means that it is not blended.


def choose_export(
    run: ReadyRun, folder: RunFolder, fine_tuning: FineTuning | None
) -> Choice | None:
    """Return the weights to export, or None if the final checkpoint is the only candidate.

    The dev sets of the user's tasks decide. Without any, the held-out MLM loss does.
    """
    final = checkpoint.final(folder.path)
    # A student must keep matching its teacher, and 0.2.0's checkpoints may be blends already.
    if Distillation.name in final.spec.tasks or final.progress.blend is not None:
        return None
    if not any(task.trains for task in run.plan.tasks.values()):
        return None
    # Choosing on a task's only scored set would bias its score, so it needs a test set too.
    tasks = [data for data in fine_tuning.own_tasks if data.scored_test] if fine_tuning else []
    search_tasks = [data for data in tasks if data.task.kind == "search"]
    is_for_search = bool(search_tasks) and (final.encoder / MODULES).exists()
    if is_for_search:
        tasks = search_tasks
    digests = "".join(data.dev[data.task.name].digest for data in tasks)
    dev = hashlib.sha256(digests.encode()).hexdigest() if tasks else ""
    earlier = folder.current_choice()
    if earlier and dev in ("", earlier.dev):
        return earlier

    if is_for_search:
        candidates = _search_candidates(folder, final)
    else:
        share = _share_within_cost(run, final)
        candidates = [Weights(final, share), Weights(final)] if share else [Weights(final)]
    if len(candidates) == 1:
        return earlier

    def dev_score(weights: Weights) -> float:
        assert fine_tuning
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.path) as scratch:
            model = export_checkpoint(
                weights.checkpoint, Path(scratch, "model"), share=weights.blend
            )
            return fine_tuning.dev_score(model, [data.task.name for data in tasks])

    best = choose(candidates, dev_score) if tasks else candidates[0]
    return Choice(best.checkpoint.progress.step, best.blend, final.progress.step, dev)


def choose(candidates: list[Weights], score: Callable[[Weights], float]) -> Weights:
    """Return the candidate with the highest dev score. The first one wins a tie."""
    scores = []
    for weights in candidates:
        scores.append(score(weights))
        share = 1 if weights.blend is None else weights.blend
        step = weights.checkpoint.progress.step
        log.info(f"Dev score of step {step:,}, blend {share:g}: {100 * scores[-1]:.1f}")
    return candidates[scores.index(max(scores))]


def _search_candidates(folder: RunFolder, final: Checkpoint) -> list[Weights]:
    """Return every checkpoint and, if the start is an embedder, the start and blends with it."""
    can_blend = final.spec.starts_from_embedder
    candidates = [Weights(final, 0.0)] if can_blend else []
    for saved in checkpoint.list_valid_checkpoints(folder.checkpoints):
        # A checkpoint from before an extension has never seen the new text.
        if saved.progress.step and saved.spec.data.train.keys() == final.spec.data.train.keys():
            if can_blend:
                candidates.append(Weights(saved, 0.5))
            candidates.append(Weights(saved))
    return candidates


def _share_within_cost(run: ReadyRun, final: Checkpoint) -> float | None:
    """Return the smallest share of the trained weights that costs at most `blend_cost`.

    The cost is the fraction of the gain in held-out MLM loss that is given up, and the limit holds
    on the validation set of every stage. Returns None if the weights should not be blended.
    """
    spec = run.spec
    last_stage = run.plan.step(final.progress.step - 1).stage.name
    trains_mlm = any(
        MLM in step.trained for step in run.plan.kinds_of_step() if step.stage.name == last_stage
    )
    # A new MLM head or a new vocabulary has no earlier weights to return to.
    has_start = spec.model.init and not spec.start.new_vocabulary
    is_possible = has_start and trains_mlm and MLM not in final.progress.new_heads
    if not (spec.optimizer.blend_cost and is_possible and run.data.valid):
        return None
    sets = list(run.data.valid)
    names = {early_stopping_set(stage.name, next(iter(stage.rows)), sets) for stage in spec.stages}

    def losses(share: float | None) -> list[float]:
        validator = validator_for(run, final, share)
        validator.sets = [
            replace(held_out, tasks=[MLM])
            for held_out in validator.sets
            if held_out.name in names and MLM in held_out.tasks
        ]
        return [scores.losses.get(MLM, math.nan) for scores in validator.run(with_test=False)]

    log.info("Choosing a blend with the starting model")
    try:
        at_start = losses(0)
    except UserError as error:
        log.warning("The model is exported without a blend: %s", error)
        return None
    limits = [
        trained + float(spec.optimizer.blend_cost) * max(start - trained, 0)
        for start, trained in zip(at_start, losses(None), strict=True)
    ]
    for share in SHARES if limits else ():
        if all(loss <= limit for loss, limit in zip(losses(share), limits, strict=True)):
            return share
    return None
