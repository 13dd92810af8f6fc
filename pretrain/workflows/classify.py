"""A run with `--labels`: read the task, train its model, and write the verdict.

Single texts with one class each get the self-training recipe. Any other kind of task is fine-tuned
by the harness, on its labels alone.
"""

import logging
from contextlib import ExitStack
from pathlib import Path

from backbones.model_folder import ModelFolder
from data_utils.readers.demo_task import write_demo_task
from data_utils.readers.table import NO_LABEL
from data_utils.support.errors import UserError
from data_utils.support.files import cache_root
from glue_eval.reading.data import load_data
from pretrain.batching.corpora import check_paths
from pretrain.planning.plan import format_stages
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.classify import LABELS
from pretrain.training.late_scores import Listener
from pretrain.training.run import claimed_and_joined, run_training
from pretrain.training.setup import set_up
from pretrain.training.stopping import Stopper
from pretrain.verdict.outcome import publish
from pretrain.workflows.classifier_data import is_english
from pretrain.workflows.exports import export_final
from pretrain.workflows.fine_tuned_task import fine_tune, harness_settings

log = logging.getLogger(__name__)

ENGLISH_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEMO_LABELS = "builtin:demo-task"
SPLIT = [80, 20, 0]  # Of a task with no dev file: what trains from the start, and what is held out.


def classify(stopper: Stopper, settings: Settings, on_log: Listener | None) -> Path:
    """Train, or resume, the task model of `settings.labels`, and return its folder."""
    folder = RunFolder(str(settings.save))
    if settings.labels == DEMO_LABELS:
        larger, smaller = map(str, write_demo_task(cache_root(settings.cache_dir)))
        settings = settings.replace(labels=smaller, train_data=settings.train_data or [larger])
    if not Path(str(settings.labels)).expanduser().exists():
        raise UserError(f"labels: there is no file or folder '{settings.labels}'.")
    if settings.train_data:
        check_paths(settings)
    [data] = load_data(harness_settings(settings, split=SPLIT)).values()
    if not data.train:
        raise UserError("labels is a search task. Give it as --score-on, with search.yaml.")
    if data.scores_training_rows:
        raise UserError("the task's dev or test file is its training file. Give only that file.")
    init = settings.init
    if not init:
        english = is_english(" ".join(row) for row in data.train.texts)
        init = ENGLISH_MODEL if english else MULTILINGUAL_MODEL
        log.info(f"Starting from {init}, as the text is {'' if english else 'not '}English prose")
    elif checkpoint.is_ours(Path(init)):  # Its checkpoints may hold a head for other classes.
        init = str(ModelFolder.open(init).path)
    if data.task.kind != "classification" or len(data.train.texts[0]) > 1:
        return fine_tune(settings.replace(init=init), folder)
    if settings.glue:
        raise UserError("glue sets the fine-tuning of other kinds of task. Leave it out.")
    if data.unlabelled:
        log.info("The rows with no label are kept as unlabelled text")
    # These rows do train the model, whatever the reader's notes say.
    outdated = (f"{data.train.files[0].name} {NO_LABEL}", " is split into ")
    data.notes = [note for note in data.notes if not any(part in note for part in outdated)]

    with ExitStack() as held, claimed_and_joined(folder, settings, held) as (world, past):
        from pretrain.workflows.self_training import SelfTraining

        recipe = SelfTraining(settings.replace(init=init), data, folder, past, world)
        run = set_up(recipe.settings, past, world)
        recipe.attach(run.plan.tasks[LABELS])
        log.info("%s", format_stages(run.spec.stages))
        run_training(run, past, folder, world, stopper, on_log, recipe.before_stage, settings)
        world.on_rank_zero(lambda: export_final(folder))
        world.on_rank_zero(lambda: recipe.finish(run.plan.steps))
        world.on_rank_zero(lambda: publish(folder.path))
    return folder.model
