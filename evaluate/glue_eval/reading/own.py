"""Find and read the files of a user's own task."""

import logging
from pathlib import Path

from backbones.kinds import kind_named, kind_of
from data_utils.labelled.collection import beir_files, is_search_table
from data_utils.labelled.splits import TaskData
from data_utils.labelled.splitting import split_task
from data_utils.labelled.task import read_task
from data_utils.readers.options import ExtraTask
from data_utils.support.errors import UserError
from glue_eval.config import GlueSettings
from glue_eval.reading import sources

log = logging.getLogger(__name__)


def load_own(name: str, settings: GlueSettings) -> TaskData:
    options = settings.own_task(name)
    trains = settings.trains and (not options.kind or kind_named(options.kind).fine_tunes)
    if paths := search_paths(options):
        data = kind_named("search").read(name, paths, options, trains)
    elif options.kind:
        data = kind_named(options.kind).read(
            name, task_paths(name, options, trains), options, trains
        )
    else:
        files = read_task(task_paths(name, options, trains), options)
        data = kind_named(files.kind).from_files(name, files)
    if data.summary:
        log.info("%s: %s", name, data.summary)
    if not data.dev:
        split_task(data, kind_of(data.task), options, settings.save)
    if data.test and not data.scored_test:
        data.note(f"{data.test[name].files[0].name} has no labels, so it is only predicted.")
    # These are said before the long work too, since one may show that a file is misread.
    for note in data.notes:
        log.info("%s", note)
    return data


def search_paths(options: ExtraTask) -> dict[str, Path]:
    """Return the judgement files of a search task, by role, or {} for any other task."""
    if options.kind not in (None, "search"):
        return {}
    folder = Path(options.folder).expanduser() if options.folder else None
    given = {role: getattr(options, role) for role in ("train", "dev", "test")}
    paths = {role: Path(file).expanduser() for role, file in given.items() if file}
    if folder and beir_files(folder):
        return beir_files(folder) | {role: paths[role] for role in paths.keys() - {"train"}}
    if folder:
        found = {role: sources.in_own_folder(folder, role) for role in given.keys() - paths.keys()}
        paths |= {role: path for role, path in found.items() if path}
    files = list(filter(None, [paths.get("dev") or paths.get("train"), paths.get("test")]))
    if not files or not all(map(Path.is_file, files)):
        return {}
    is_search = options.kind or is_search_table(files[0], options)
    return dict(zip(("dev", "test"), files, strict=False)) if is_search else {}


def task_paths(name: str, options: ExtraTask, trains: bool) -> dict[str, Path]:
    """Return the task's files, by role. A task that trains may lack a dev file."""
    paths = {}
    for role in ("train", "dev", "test") if trains else ("dev", "test"):
        given = getattr(options, role)
        if role == "dev" and not trains and not options.folder:
            given = given or options.train
        path = Path(given).expanduser() if given else None
        if path and not path.is_file():
            raise UserError(f"there is no file '{path}'.")
        if options.folder and not path:
            path = sources.in_own_folder(Path(options.folder).expanduser(), role)
        if path:
            paths[role] = path
        elif not paths:
            fix = ", or score a fine-tuned model with max_epochs 0" if role == "train" else ""
            where = f" in {options.folder}" if options.folder else ""
            raise UserError(f"extra_tasks.{name} has no {role} file{where}. Give one{fix}.")
    return paths
