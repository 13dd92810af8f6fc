"""The pretraining tasks, and the rules for putting several in one step. Only this package knows any task by name."""

import importlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from data_utils.support.errors import UserError, suggest

# Importing these registers their tasks.
from pretrain.tasks import corruption, discourse, labelled, masking, order, pairs, replaced, tokens  # noqa: F401
from pretrain.tasks.base import REGISTRY, SentenceTask, Task

MLM = masking.MaskedLanguageModel.name


def load_module(name: str) -> None:
    """Import a user's file or module, which registers the tasks that it defines."""
    path = Path(name).expanduser()
    if path.suffix == ".py":
        if not path.is_file():
            raise UserError(f"task_modules: there is no file '{name}'.")
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)  # imported by name, so that data workers can import it too
    try:
        module = importlib.import_module(path.stem if path.suffix == ".py" else name)
    except (ModuleNotFoundError, SyntaxError) as error:
        raise UserError(f"task_modules: '{name}' cannot be imported: {error}.") from None
    if (
        path.suffix == ".py"
        and Path(getattr(module, "__file__", None) or "").resolve() != path.resolve()
    ):
        raise UserError(
            f"task_modules: '{name}' has the name of another Python module. Rename the file."
        )


def registered() -> dict[str, type[Task]]:
    """The task classes by their main names."""
    return {task.name: task for task in REGISTRY.values()}


def canonical(name: str, known: Mapping[str, Task]) -> str:
    """A task's main name, from any of its spellings."""
    spelling = name.strip().lower()
    spelling = REGISTRY[spelling].name if spelling in REGISTRY else spelling
    if spelling not in known:
        raise UserError(f"unknown task '{name}'.{suggest(name, known)}")
    return spelling


def together(tasks: Iterable[Task]) -> tuple[str, ...]:
    """The names of a step's tasks, less those whose work another of them does."""
    by_name = {task.name: task for task in tasks}
    return tuple(
        name for name in by_name if not any(name in task.replaces for task in by_name.values())
    )


def turns(summed: Iterable[Task]) -> list[tuple[str, ...]]:
    """Split a sum of tasks into the steps that take turns: one for each sentence layout, with the rest in all."""
    summed = list(summed)
    any_pairs = any(task.paired for task in summed)

    def layout(task: Task) -> str | None:
        if task.paired or (any_pairs and task is joiner):
            return "+pairs"
        return task.name if isinstance(task, SentenceTask) else None

    joiner = next(
        (task for task in summed if isinstance(task, SentenceTask) and task.joins_pairs), None
    )
    layouts = dict.fromkeys(filter(None, map(layout, summed))) or {"": None}
    return [tuple(task.name for task in summed if layout(task) in (None, turn)) for turn in layouts]
