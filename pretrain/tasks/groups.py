"""Heads with in-batch negatives that span the micro-batches and ranks of a step.

A target's loss needs the vectors of all its candidates. If they are all in its micro-batch, nothing
more is needed. If each rank has one micro-batch, they are gathered during the forward pass.
Otherwise a first pass, with the same dropout and no gradient, collects them (GradCache; Gao et al.,
2021).
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pretrain.tasks.heads import Head

Visit = Callable[[str, Tensor, Tensor], None]  # Called with a task's name, outputs and labels.
AllReduce = Callable[[Tensor], Tensor]  # Returns the sum over the ranks.


class SlotTable(NamedTuple):
    """The vectors and labels of all the step's targets, by slot. Unused slots hold zeros."""

    vectors: Tensor  # (slots, ...)
    labels: Tensor | None  # (slots, columns); the first column is 1 where the slot is filled

    def summed(self, all_reduce: AllReduce) -> "SlotTable":
        labels = None if self.labels is None else all_reduce(self.labels)
        return SlotTable(all_reduce(self.vectors), labels)


class GroupHead(Head):
    """A head whose loss compares each target with other targets of the step.

    A target's first label is its slot: its index among all the targets that the step can hold.
    Every `rows_per_group` rows have `groups_per_row` slots. A target's candidates are a block of
    `candidates` slots or, by default, the entire step.
    """

    shares_labels = True  # Whether `compare` needs the labels of other micro-batches.

    def __init__(
        self, rows_per_group: int, groups_per_row: int, candidates: int | None = None
    ) -> None:
        super().__init__()
        self.rows_per_group = rows_per_group
        self.groups_per_row = groups_per_row
        self.candidates = candidates
        # `connect` sets these three before each step.
        self.slots = 0
        self.cached: SlotTable | None = None
        self.all_reduce: AllReduce | None = None

    def vectors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each target's vectors to compare, (targets, ...), in fp32."""
        return outputs.float()

    def compare(self, table: SlotTable) -> tuple[Tensor, Tensor]:
        """Return each slot's loss, which must be 0 for an empty one, and its prediction."""
        raise NotImplementedError

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        vectors = self.vectors(outputs, labels)
        table = self.cached or self.enter(vectors, labels)
        if self.all_reduce:
            table = table.summed(self.all_reduce)
        own_slots = labels[:, 0].long()
        table = table._replace(vectors=table.vectors.index_copy(0, own_slots, vectors))
        with torch.autocast(vectors.device.type, enabled=False):
            losses, predictions = self.compare(table)
        # Our vectors are also candidates for other targets. Return the value of our own targets'
        # losses, with the gradient of all the losses.
        total = losses.sum()
        return losses[own_slots].sum().detach() + (total - total.detach()), predictions[own_slots]

    def enter(self, vectors: Tensor, labels: Tensor, table: SlotTable | None = None) -> SlotTable:
        """Write these targets into `table`, or into an empty one, without their gradient."""
        table = table or SlotTable(
            vectors.new_zeros(self.slots, *vectors.shape[1:]),
            labels.new_zeros(self.slots, labels.shape[1]) if self.shares_labels else None,
        )
        own_slots = labels[:, 0].long()
        table.vectors.index_copy_(0, own_slots, vectors.detach())
        if table.labels is not None:
            filled = torch.ones_like(labels[:, :1])
            table.labels.index_copy_(0, own_slots, torch.cat([filled, labels[:, 1:]], 1))
        return table

    def slot_range(self, rows: range) -> range:
        start = rows.start // self.rows_per_group * self.groups_per_row
        return range(start, rows.stop // self.rows_per_group * self.groups_per_row)

    def blocks(self) -> list[range]:
        """Return the blocks of candidates. The last overlaps the one before, to keep its size."""
        size = min(self.candidates or self.slots, self.slots)
        starts = [min(first, self.slots - size) for first in range(0, self.slots, size)]
        return [range(start, start + size) for start in starts]


def connect(
    heads: Mapping[str, nn.Module],
    shares: list[list[range]],
    all_reduce: AllReduce,
    first_pass: Callable[[Visit], None],
) -> None:
    """Before a step, choose how each `GroupHead` gets the targets of other micro-batches.

    `shares` holds the row ranges of each rank's micro-batches. `first_pass` runs this rank's
    micro-batches without gradient, and passes each task's outputs to its argument.
    """
    need_first_pass: dict[str, GroupHead] = {}
    for name, head in heads.items():
        if not isinstance(head, GroupHead):
            continue
        parts = [head.slot_range(rows) for share in shares for rows in share]
        head.slots = sum(map(len, parts))
        head.cached = head.all_reduce = None
        if all(_within_one(block, parts) for block in head.blocks()):
            continue
        if all(len(share) <= 1 for share in shares):
            head.all_reduce = all_reduce
        else:
            need_first_pass[name] = head
    tables: dict[str, SlotTable] = {}

    def collect(name: str, outputs: Tensor, labels: Tensor) -> None:
        if name in need_first_pass:
            vectors = need_first_pass[name].vectors(outputs, labels)
            tables[name] = need_first_pass[name].enter(vectors, labels, tables.get(name))

    if need_first_pass:
        first_pass(collect)
    for name, head in need_first_pass.items():
        head.cached = tables[name].summed(all_reduce)


def _within_one(block: range, parts: list[range]) -> bool:
    return any(block[0] in part and block[-1] in part for part in parts)
