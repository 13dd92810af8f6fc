"""Continual multi-task pretraining for BERT-style encoders.

The names below are the public API. Every module is private, and may change between releases.
"""

from data_utils.support.errors import UserError
from data_utils.support.options import setting
from pretrain.commands.export import export
from pretrain.commands.plan import plan
from pretrain.commands.predict import load_predictor, predict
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
    "plan",
    "predict",
    "setting",
    "train",
]
