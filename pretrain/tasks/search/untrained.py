"""The task of a run that only records its documents and scores its starting embedder."""

from typing import TYPE_CHECKING

import numpy as np

from pretrain.tasks.base import Targets
from pretrain.tasks.search.base import SearchTask
from pretrain.text.example import Rows

if TYPE_CHECKING:
    from pretrain.tasks.heads import Backbone, Head


class Untrained(SearchTask):
    """Change no weight. One empty step gives the run a checkpoint to export and to extend."""

    name = "untrained"
    alone = True
    trains = False

    def targets(self, rows: Rows) -> Targets:
        return Targets(np.zeros((1, 1), np.int64), np.zeros(1, np.float32))

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks.search.heads import NoLoss

        return NoLoss(encoder)
