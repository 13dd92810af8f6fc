"""The user's own tasks: which files they have, and which kind of task those hold."""

from collections.abc import Mapping
from pathlib import Path

from data_utils.readers.labelled import NoSuchColumn
from data_utils.support.errors import UserError
from glue_eval.config import ExtraTask
from glue_eval.formats.tables import read_tables
from glue_eval.formats.tagged import layout_of
from glue_eval.kinds import kind_named
from glue_eval.reading import sources
from glue_eval.splits import TaskData


def load_own(name: str, options: ExtraTask, trains: bool) -> TaskData:
    trains = trains and (not options.kind or kind_named(options.kind).fine_tunes)
    paths = _paths(name, options, trains)
    kind = kind_named(options.kind or _kind_in(paths, options))
    data = kind.read(name, paths, options, trains)
    if data.test and not data.scored_test:
        data.note(f"{data.test[name].files[0].name} has no labels, so it is only predicted.")
    return data


def _kind_in(paths: Mapping[str, Path], options: ExtraTask) -> str:
    """The name of the kind of task that the files show."""
    if any(layout_of(path, options) for path in paths.values()):
        return "tagging"
    first_role = next(iter(paths))
    try:
        first = read_tables({"dev": paths[first_role]}, options, options.regression)
    except NoSuchColumn as error:
        raise UserError(
            f"{error}\nFor tagging, tags must be like O and B-PER, or numbers with tag_names."
        ) from None
    return "classification" if first.classes else "regression"


def _paths(name: str, options: ExtraTask, trains: bool) -> dict[str, Path]:
    """The task's files, by role."""
    paths = {}
    for role in ("train", "dev", "test") if trains else ("dev", "test"):
        given = getattr(options, role)
        path = Path(given).expanduser() if given else None
        if path and not path.is_file():
            raise UserError(f"there is no file '{path}'.")
        if options.folder and not path:
            path = sources.in_own_folder(Path(options.folder).expanduser(), role)
        if path:
            paths[role] = path
        elif role != "test":
            mend = ", or score a fine-tuned model with max_epochs 0" if role == "train" else ""
            where = f" in {options.folder}" if options.folder else ""
            raise UserError(f"extra_tasks.{name} has no {role} file{where}. Give one{mend}.")
    return paths
