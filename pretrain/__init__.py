"""Continual multi-task pretraining for BERT-style encoders.

The names below are the public API. Every module of this package is private, and may change between releases.
"""

from data_utils.errors import UserError
from data_utils.settings import setting
from pretrain.config import load_settings
from pretrain.corpus import Segment
from pretrain.example import Example
from pretrain.exporting import export
from pretrain.launch import train
from pretrain.planning import plan
from pretrain.stopping import Stopped
from pretrain.tasks.base import Context, SentenceTask, TokenTask
from pretrain.tasks.sampler import Sampler

__all__ = [
    "Context",
    "Example",
    "Sampler",
    "Segment",
    "SentenceTask",
    "Stopped",
    "TokenTask",
    "UserError",
    "export",
    "load_settings",
    "plan",
    "setting",
    "train",
]
