"""The user's own tasks: which files they have, and which kind of task those hold."""

import logging
from collections.abc import Mapping
from pathlib import Path

from data_utils.readers.labelled import NoSuchColumn, Table, label_key_of, text_keys_of
from data_utils.readers.labels import are_amounts
from data_utils.readers.tagged import TAG
from data_utils.support.errors import UserError
from glue_eval.config import ExtraTask, GlueSettings
from glue_eval.formats.collection import beir_files, is_search_table
from glue_eval.formats.label_sets import flag_columns, has_label_sets
from glue_eval.formats.records import read_table
from glue_eval.formats.tagged import conll_columns
from glue_eval.formats.tagged_records import fields_of
from glue_eval.kinds import kind_named
from glue_eval.reading import sources
from glue_eval.reading.splitting import leave_out_earlier, split_task
from glue_eval.splits import TaskData

log = logging.getLogger(__name__)


def load_own(name: str, settings: GlueSettings) -> TaskData:
    options = settings.own_task(name)
    trains = settings.trains and (not options.kind or kind_named(options.kind).fine_tunes)
    paths = _search_paths(options)
    kind = kind_named("search") if paths else None
    paths = paths or _paths(name, options, trains)
    kind = kind or kind_named(options.kind or _kind_in(paths, options))
    data = kind.read(name, paths, options, trains)
    is_one_file = kind.fine_tunes and not options.dev and not options.folder
    if not data.dev:
        split_task(data, options, settings.save)
    elif is_one_file and settings.model and not settings.score_seen_rows:
        leave_out_earlier(data, Path(settings.model).expanduser())
    if data.test and not data.scored_test:
        data.note(f"{data.test[name].files[0].name} has no labels, so it is only predicted.")
    # These are said before the long work too, since one may show that a file is misread.
    for note in data.notes:
        log.info("%s", note)
    return data


def _search_paths(options: ExtraTask) -> dict[str, Path]:
    """The judgements of a search task, by role. It is empty for any other task."""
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


def _kind_in(paths: Mapping[str, Path], options: ExtraTask) -> str:
    """The name of the kind of task that the files show."""
    if any(conll_columns(path, options) for path in paths.values()):
        return "tagging"
    table = read_table(next(iter(paths.values())), options)
    if fields_of(table, options):
        return "tagging"
    if options.regression:
        return "regression"
    try:
        if options.regression is None and has_label_sets(table, options):
            return "multilabel"
        return "classification" if flag_columns(table, options) else _kind_of_label(table, options)
    except NoSuchColumn as error:
        raise UserError(
            f"{error}\nFor tagging, tags must be like O and B-PER, or numbers with tag_names."
        ) from None


def _kind_of_label(table: Table, options: ExtraTask) -> str:
    text_keys = text_keys_of(table, options)
    key = label_key_of(table, options, text_keys)
    rows = [row for row in table.rows(text_keys, key) if row.label]
    labels = [row.label for row in rows]
    are_tags = len(set(labels)) > 1 and "O" in labels and all(map(TAG.fullmatch, set(labels)))
    if are_tags and not any(" " in row.texts[0] for row in rows):
        raise UserError(
            f"{table.path} has a word and its tag in each row. For tagging, save it as CSV, with a "
            "blank row between sentences or a sentence_id column. Else set kind: classification."
        )
    return "regression" if are_amounts(table, key, labels, options) else "classification"


def _paths(name: str, options: ExtraTask, trains: bool) -> dict[str, Path]:
    """The task's files, by role. A task that trains may lack a dev file, and is then split."""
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
            mend = ", or score a fine-tuned model with max_epochs 0" if role == "train" else ""
            where = f" in {options.folder}" if options.folder else ""
            raise UserError(f"extra_tasks.{name} has no {role} file{where}. Give one{mend}.")
    return paths
