"""The batch that a head may modify before the encoder runs. This module does not import torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Inputs:
    """A micro-batch on the device, as passed to `Head.before`. Assign to a field to change it."""

    # These four are as in `Rows`.
    ids: "Tensor"
    types: "Tensor"
    positions: "Tensor"
    owners: "Tensor"
    # These two and `counts` come from the task's `Targets`. Changing `reads` has no effect.
    reads: "Tensor"
    labels: "Tensor"
    embeddings: "Tensor | None" = None  # If set, the encoder uses these instead of embedding `ids`.
    counts: dict[str, int] = field(default_factory=dict)
    offsets: "Tensor | None" = None  # Example boundaries, which save a second encoder a host sync.
    # A host copy of the labels, which can be read without synchronising with the device.
    host_labels: np.ndarray = field(default_factory=lambda: np.empty(0))
