"""The pretraining tasks, and the rules for combining several in one step.

Outside this package, only `mlm` and `distil` are known by name.
"""

import importlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from data_utils.support.errors import UserError, suggest

# Importing these registers their tasks.
from pretrain.tasks import (  # noqa: F401
    corruption,
    discourse,
    distil,
    labelled,
    masking,
    order,
    pairs,
    replaced,
    search,
    tokens,
)
from pretrain.tasks.base import REGISTRY, Task

MLM = masking.MaskedLanguageModel.name


def load_module(name: str) -> None:
    """Import a user's file or module, which registers the tasks that it defines."""
    path = Path(name).expanduser().resolve()
    is_file = name.endswith(".py")
    if is_file and not path.is_file():
        raise UserError(f"task_modules: there is no file '{name}'.")
    # A file is imported by its name, so that the data workers can import it too.
    if is_file and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        module = importlib.import_module(path.stem if is_file else name)
    except (ModuleNotFoundError, SyntaxError) as error:
        raise UserError(f"task_modules: '{name}' cannot be imported: {error}.") from None
    if is_file and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise UserError(
            f"task_modules: '{name}' has the name of another Python module. Rename the file."
        )


def registered() -> dict[str, type[Task]]:
    """Return the task classes by their main names."""
    return {task.name: task for task in REGISTRY.values()}


def canonical(name: str, known: Mapping[str, Task]) -> str:
    """Return a task's main name, given any of its spellings."""
    spelling = name.strip().lower()
    main = REGISTRY[spelling].name if spelling in REGISTRY else spelling
    if main not in known:
        raise UserError(f"unknown task '{name}'.{suggest(name, known)}")
    return main


def step_task_names(tasks: Iterable[Task]) -> tuple[str, ...]:
    """Return the names of a step's tasks, without those that another of them replaces."""
    by_name = {task.name: task for task in tasks}
    dropped = {name for task in by_name.values() for name in task.replaces}
    return tuple(name for name in by_name if name not in dropped)


def alternating_steps(summed: Iterable[Task]) -> list[tuple[str, ...]]:
    """Split a sum of tasks into alternating steps, one for each example layout.

    Tasks with no layout of their own run in every step.
    """
    layouts = {task.name: task.layout for task in summed}
    # `so` can arrange each of the two passages that `rg` and `fs` compare.
    if pairs.PairTask.layout in layouts.values() and order.SentenceOrder.name in layouts:
        layouts[order.SentenceOrder.name] = pairs.PairTask.layout
    distinct = list(dict.fromkeys(filter(None, layouts.values())))
    return [
        tuple(name for name, layout in layouts.items() if layout in (None, turn))
        for turn in distinct or [""]
    ]
