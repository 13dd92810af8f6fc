"""Heads that compare pairs of rows with each other, within groups that may span micro-batches and ranks.

A pair's loss needs the vectors of its whole group. If every group lies within one micro-batch, they are at hand. If
each rank has one micro-batch, they are gathered during the forward pass. Otherwise a first pass, with the same dropout
and no gradient, collects them (GradCache).
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

Visit = Callable[[str, Tensor, Tensor], None]  # is given a task's name, its outputs and its labels


class GroupHead(nn.Module):
    """Its labels are the numbers of the pairs within the step."""

    def __init__(self, group: int) -> None:
        super().__init__()
        self.group = group
        self.pairs = 0  # of the step at hand
        self.cached: Tensor | None = None
        self.gather: Callable[[Tensor], Tensor] | None = None

    def vectors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """A vector or several for each pair."""
        raise NotImplementedError

    def compare(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's loss and prediction, given the vectors of the whole step."""
        raise NotImplementedError

    def groups(self) -> list[range]:
        """The candidates. A last group that would fall short reaches back, so that all are of one size."""
        size = min(self.group, self.pairs)
        return [
            range(start := min(first, self.pairs - size), start + size)
            for first in range(0, self.pairs, size)
        ]

    def placed(self, vectors: Tensor, labels: Tensor) -> Tensor:
        """These pairs' vectors, among zeros for the rest of the step's."""
        return vectors.new_zeros(self.pairs, *vectors.shape[1:]).index_copy(
            0, labels[:, 0], vectors.detach()
        )

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        vectors, ours = self.vectors(outputs, labels), labels[:, 0]
        everyone = self.placed(vectors, labels) if self.cached is None else self.cached
        if self.gather:
            everyone = self.gather(everyone)
        with torch.autocast(vectors.device.type, enabled=False):
            losses, predictions = self.compare(everyone.index_copy(0, ours, vectors))
        # Our vectors are candidates for others' pairs too: take the value of our losses, the gradient of all.
        return losses[ours].sum().detach() + (losses.sum() - losses.sum().detach()), predictions[
            ours
        ]


def connect(
    heads: Mapping[str, nn.Module],
    shares: list[list[range]],
    add_up: Callable[[Tensor], Tensor],
    rehearse: Callable[[Visit], None],
) -> None:
    """Before a step, show the heads that need it the way to the rows of other micro-batches.

    `shares` has each rank's micro-batches, `add_up` sums over the ranks, and `rehearse` makes the first pass.
    """
    parts = [range(rows.start // 2, rows.stop // 2) for share in shares for rows in share]
    waiting: dict[str, GroupHead] = {}
    for name, head in heads.items():
        if isinstance(head, GroupHead):
            head.pairs, head.cached, head.gather = sum(map(len, parts)), None, None
            if all(
                any(group[0] in part and group[-1] in part for part in parts)
                for group in head.groups()
            ):
                continue
            if any(len(share) > 1 for share in shares):
                waiting[name] = head
            else:
                head.gather = add_up
    found: dict[str, Tensor] = {}

    def collect(name: str, outputs: Tensor, labels: Tensor) -> None:
        if head := waiting.get(name):
            found[name] = head.placed(head.vectors(outputs, labels), labels) + found.get(name, 0)

    if waiting:
        rehearse(collect)
    for name, head in waiting.items():
        head.cached = add_up(found[name])
