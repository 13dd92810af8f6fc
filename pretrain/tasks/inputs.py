"""What a head may alter before the encoder runs. It is public, so it imports no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Inputs:
    """A micro-batch on the device, as a head's `before` gets it. To alter a field, assign to it."""

    # These four are as in `Rows`.
    ids: "Tensor"
    types: "Tensor"
    positions: "Tensor"
    owners: "Tensor"
    # These two, and `counts`, are the task's `Targets`. A change to `reads` has no effect.
    reads: "Tensor"
    labels: "Tensor"
    embeddings: "Tensor | None" = None  # if set, the encoder reads these in place of those of `ids`
    counts: dict[str, int] = field(default_factory=dict)
    offsets: "Tensor | None" = None  # where the examples begin; they spare another encoder a wait
    # The labels as `Targets` has them. Reading these makes the host wait for no device.
    host_labels: np.ndarray = field(default_factory=lambda: np.empty(0))
