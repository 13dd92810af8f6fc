"""A run with `--labels`: read the task, train its model, and write the verdict.

Single texts with one class each get the self-training recipe. Any other kind of task is fine-tuned
by the harness, on its labels alone.
"""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from backbones.folders import files_in, write_files
from backbones.kinds import kind_of
from backbones.model_folder import ModelFolder
from data_utils.labelled.splits import TaskData
from data_utils.readers.demo_task import write_demo_task
from data_utils.readers.table import NO_LABEL
from data_utils.support import ownership
from data_utils.support.errors import UserError
from data_utils.support.files import cache_root
from data_utils.support.ranks import rank
from glue_eval import harness
from glue_eval.config import GlueSettings, load_settings
from glue_eval.reading.data import load_data
from glue_eval.reading.training_rows import leave_out_training_rows
from glue_eval.scoring.outputs import MODELS
from pretrain.batching.corpora import check_paths
from pretrain.planning.plan import format_stages
from pretrain.planning.settings import AUTO, Settings
from pretrain.storage import checkpoint
from pretrain.storage.run_folder import RunFolder
from pretrain.tasks.classify import LABELS
from pretrain.training.late_scores import Listener
from pretrain.training.run import claimed_and_joined, run_training
from pretrain.training.setup import set_up
from pretrain.training.stopping import Stopper
from pretrain.verdict.classifier import Measurement, task_verdict
from pretrain.verdict.outcome import publish
from pretrain.workflows.classifier_data import is_english
from pretrain.workflows.exports import export_final
from pretrain.workflows.finetune import SHARED_SETTINGS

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
    [data] = load_data(_harness_settings(settings, split=SPLIT)).values()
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
        return _fine_tune(settings.replace(init=init), folder)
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


def _harness_settings(settings: Settings, **values: Any) -> GlueSettings:
    """Return the settings with which the harness reads, or fine-tunes on, the run's labels."""
    shared = {*SHARED_SETTINGS, "sheet", "delim"}
    values = settings.model_dump(include=shared, exclude_defaults=True) | values
    if settings.text_key and not settings.train_data:
        values.setdefault("text_keys", settings.text_key)
    values |= {"tasks": [], "extra_tasks": [Path(str(settings.labels))]}
    return load_settings(**values)


def _fine_tune(settings: Settings, folder: RunFolder) -> Path:
    """Fine-tune with the harness, and ship the model that it keeps."""
    from pretrain.serving.comparison import answers_of
    from pretrain.serving.predictor import predictor_for

    for name in ("train_data", "time_limit", "freeze_layers", "keep_layers"):
        if getattr(settings, name):
            raise UserError(
                f"{name} applies only if each row has one text and one class. This task is "
                f"fine-tuned on its labels alone, so leave {name} out."
            )
    if folder.has_started:
        raise UserError(f"{folder.path} holds another run. Give a new save folder.")
    ownership.require_ours(folder.model / "config.json", folder.verdict)
    save = folder.path / "fine-tuning"
    own = {"lr": settings.lr, "batch_size": settings.batch_size}
    values: dict[str, Any] = {name: [value] for name, value in own.items() if value != AUTO}
    values |= {"seeds": [settings.seed], "precision": settings.precision}
    values |= {"max_seq_length": settings.seq_length}
    if settings.glue:
        values |= settings.glue.model_dump(
            include=set(GlueSettings.model_fields), exclude_unset=True
        )
    values |= {"model": settings.init, "save": str(save), "keep_models": True}
    glue = _harness_settings(settings, **values)
    harness.evaluate(glue)
    if rank():
        return folder.model

    [data] = load_data(glue).values()
    kept = save / MODELS / data.task.name
    with ownership.writing_folder(folder.model, last="config.json") as draft:
        files = files_in(kept, kept)
        write_files(draft, {name: files[name] for name in files if name != ownership.RECORD})
    leave_out_training_rows(data, kept)
    split = (data.scored_test or data.dev[data.task.name]).scored
    answers = answers_of(predictor_for(kept, settings.device), data, split)
    methods = kind_of(data.task).references(data)
    references = {name: method(split, answers) for name, method in methods.items()}
    rows = "test rows" if data.scored_test else "dev rows, which also chose its settings"
    found = Measurement.of(data, split, answers, references)
    verdict = task_verdict(found, 0, "model", rows, [_trained_on(data), *data.notes])
    ownership.write_json(folder.verdict, verdict.model_dump(mode="json"))
    return folder.model


def _trained_on(data: TaskData) -> str:
    return (
        f"It was fine-tuned on {data.train_rows:,} labelled rows. For this kind of task, the dev "
        "rows and unlabelled text do not train the model."
    )
