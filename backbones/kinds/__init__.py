"""The kinds of task. Each file here defines and registers one subclass of `Kind`."""

from importlib import import_module
from pkgutil import iter_modules

from backbones.kinds.base import KINDS, TASK_FILE, Kind, kind_from, kind_named, kind_of, read_kind

__all__ = ["KINDS", "TASK_FILE", "Kind", "kind_from", "kind_named", "kind_of", "read_kind"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
