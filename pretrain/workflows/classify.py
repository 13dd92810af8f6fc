"""A run with `--labels`, and `extend` on such a run: read the rows, and train a version.

Single texts with one class each get the self-training recipe. Any other kind of task is fine-tuned
by the harness.
"""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import regex

from backbones.model_folder import ModelFolder
from data_utils.readers.cells import UNSPACED
from data_utils.readers.demo_task import write_demo_task
from data_utils.readers.options import TaskReading
from data_utils.readers.reading import ReadSettings
from data_utils.support.console import PROGRESS
from data_utils.support.errors import UserError
from data_utils.support.files import cache_root
from pretrain.planning.settings import Settings
from pretrain.storage import checkpoint
from pretrain.storage.config import load_settings
from pretrain.storage.run_folder import RunFolder
from pretrain.training.late_scores import Listener
from pretrain.training.run import claimed_and_joined
from pretrain.training.stopping import Stopper
from pretrain.verdict.classifier_record import ClassifierRecord
from pretrain.workflows.classifier_inputs import read_given, read_labels
from pretrain.workflows.fine_tuned_task import fine_tune

log = logging.getLogger(PROGRESS)

ENGLISH_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ENGLISH_GPU_MODEL = "sentence-transformers/all-mpnet-base-v2"  # It does eight times the work.
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MIN_ENGLISH_STOP_WORDS = 0.2  # About 45% of the words of English prose are on that list.
DEMO_LABELS = "builtin:demo-task"
# These describe the files of one command, so `extend` does not keep them in the run's settings.
FILE_SETTINGS = {"labels", "train_data", *ReadSettings.model_fields, *TaskReading.model_fields}


def classify(stopper: Stopper, settings: Settings, on_log: Listener | None) -> Path:
    """Train, or resume, the task model of `settings.labels`, and return its folder."""
    folder = RunFolder(str(settings.save))
    if settings.labels == DEMO_LABELS:
        larger, smaller = map(str, write_demo_task(cache_root(settings.cache_dir)))
        settings = settings.replace(labels=smaller, train_data=settings.train_data or [larger])
    task = read_labels(settings)
    init = settings.init or _default_model(settings, folder, task.splits["train"].texts)
    if checkpoint.is_ours(Path(init)):  # Its checkpoints may hold a head for other classes.
        init = str(ModelFolder.open(init).path)
    settings = settings.replace(init=init)
    if task.kind != "classification" or len(task.text_keys) > 1:
        return fine_tune(settings, folder)
    if settings.glue:
        raise UserError("glue sets the fine-tuning of other kinds of task. Leave it out.")
    given = read_given(task, settings)
    del task  # It may hold a million unlabelled rows.

    with ExitStack() as held, claimed_and_joined(folder, settings, held) as (world, past):
        from pretrain.workflows.classifier_versions import ClassifierRun

        run, new = ClassifierRun(settings, folder, past, world), None
        if not past:
            new = world.on_rank_zero(lambda: run.plan_version(given, None, str(settings.labels)))
        elif not run.versions:
            raise UserError(f"{folder.path} holds a run without labels. Give a new save folder.")
        elif (given.digest, settings.teacher) != (run.versions[0].inputs, run.versions[0].teacher):
            raise UserError(
                "this is a different run: the labels, the unlabelled text, its budget or the "
                "teacher have changed.\nTo add new labels or text, use `python -m pretrain extend "
                "RUN --labels FILE`. To start again, give a new save folder."
            )
        run.train(new, stopper, on_log)
    return folder.model


def extend_classifier(folder: RunFolder, name: str | None, flags: dict[str, Any]) -> Path:
    """Train a new version on more `labels` or `train_data`, or resume an unfinished one."""
    own = {key: value for key, value in flags.items() if key not in FILE_SETTINGS}
    settings = load_settings(folder.config, **own)
    # The run's columns and marks still apply, but a file's encoding and sheet are its own.
    reset = {key: field.default for key, field in ReadSettings.model_fields.items()}
    reading = load_settings(folder.config, **reset | {"train_data": []} | flags)
    task = None
    if flags.get("labels") is not None:
        task = read_labels(
            reading.replace(kind="classification"), ClassifierRecord.read(folder.path)
        )
    given = read_given(task, reading)
    source = str(reading.labels) if task else next(iter(reading.train_data), "")
    del task

    with ExitStack() as held, claimed_and_joined(folder, settings, held) as (world, past):
        from pretrain.workflows.classifier_versions import ClassifierRun

        run, new = ClassifierRun(settings, folder, past, world), None
        if not run.versions:
            raise UserError(f"{folder.path} has no model yet. Run its first command again.")
        latest = run.versions[-1]
        is_same = not source or (given.digest == latest.inputs and name in (None, latest.name))
        if not (is_same or latest.step):
            raise UserError(
                f"the version '{latest.name}' is unfinished. First finish it, with "
                f"`python -m pretrain extend {folder.path}`."
            )
        if not is_same:
            new = world.on_rank_zero(lambda: run.plan_version(given, name, source))
        if latest.step and not new:
            log.warning("No label and no text is new, so nothing is trained.")
        run.train(new, Stopper(settings.time_limit), None)
    return folder.model


def _default_model(settings: Settings, folder: RunFolder, rows: Iterable[tuple[str, ...]]) -> str:
    """Return the model that the run began with, or else one that suits the text and the device."""
    if folder.has_started and (earlier := folder.spec().pinned_init):
        return earlier

    from backbones.device import choose_device

    return starting_model_for(rows, has_gpu=choose_device(settings.device, 0).type == "cuda")


def starting_model_for(rows: Iterable[tuple[str, ...]], *, has_gpu: bool = False) -> str:
    """Return the hub name of an embedder that suits the language of these rows."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    # A script with no spaces counts by the character.
    text = " ".join(map(" ".join, rows)).lower()
    words = regex.findall(rf"[a-z]+(?!\p{{L}})|[{UNSPACED}]|\p{{L}}+", text)
    stop_words = sum(word in ENGLISH_STOP_WORDS for word in words)
    is_english = stop_words >= MIN_ENGLISH_STOP_WORDS * len(words)
    english = ENGLISH_GPU_MODEL if has_gpu else ENGLISH_MODEL
    model = english if is_english else MULTILINGUAL_MODEL
    log.info(f"Starting from {model}, as the text is {'' if is_english else 'not '}English prose")
    return model
