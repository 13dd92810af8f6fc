"""Continual multi-task pretraining for BERT-style encoders.

The names below are the public API. Every module is private, and may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data_utils.support.errors import UserError
    from data_utils.support.options import setting
    from pretrain.commands.export import export
    from pretrain.commands.opening import open_run
    from pretrain.commands.plan import plan
    from pretrain.commands.predict import load_predictor, predict
    from pretrain.commands.review import review
    from pretrain.storage.config import load_settings
    from pretrain.tasks.base import Context, Outcome, Score, SentenceTask, Targets, TokenTask
    from pretrain.tasks.inputs import Inputs
    from pretrain.tasks.masking import MaskingTask
    from pretrain.text.documents import Segment
    from pretrain.text.example import Example, Rows
    from pretrain.text.sampler import Sampler
    from pretrain.training.stopping import Stopped
    from pretrain.workflows.extension import extend
    from pretrain.workflows.pipeline import metrics, train

# A name is imported when it is first used, so that a command loads only the modules that it needs.
_NAMES_BY_MODULE = {
    "data_utils.support.errors": ["UserError"],
    "data_utils.support.options": ["setting"],
    "pretrain.commands.export": ["export"],
    "pretrain.commands.opening": ["open_run"],
    "pretrain.commands.plan": ["plan"],
    "pretrain.commands.predict": ["load_predictor", "predict"],
    "pretrain.commands.review": ["review"],
    "pretrain.storage.config": ["load_settings"],
    "pretrain.tasks.base": ["Context", "Outcome", "Score", "SentenceTask", "Targets", "TokenTask"],
    "pretrain.tasks.inputs": ["Inputs"],
    "pretrain.tasks.masking": ["MaskingTask"],
    "pretrain.text.documents": ["Segment"],
    "pretrain.text.example": ["Example", "Rows"],
    "pretrain.text.sampler": ["Sampler"],
    "pretrain.training.stopping": ["Stopped"],
    "pretrain.workflows.extension": ["extend"],
    "pretrain.workflows.pipeline": ["metrics", "train"],
}

__all__ = [
    "Context",
    "Example",
    "Inputs",
    "MaskingTask",
    "Outcome",
    "Rows",
    "Sampler",
    "Score",
    "Segment",
    "SentenceTask",
    "Stopped",
    "Targets",
    "TokenTask",
    "UserError",
    "export",
    "extend",
    "load_predictor",
    "load_settings",
    "metrics",
    "open_run",
    "plan",
    "predict",
    "review",
    "setting",
    "train",
]


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'pretrain' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
