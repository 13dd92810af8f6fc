"""Fine-tune and score a transformers encoder on GLUE, or on your own tasks.

    settings = load_settings("glue-quick.yaml", model="runs/wiki", save="runs/glue")
    results = evaluate(settings)

These two functions are the public API. The modules behind them may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glue_eval.config import load_settings
    from glue_eval.harness import evaluate

__all__ = ["evaluate", "load_settings"]
_HOMES = {"evaluate": "glue_eval.harness", "load_settings": "glue_eval.config"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'glue_eval' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
