"""Builds batches ahead in worker processes. They do not depend on the number of workers."""

from collections.abc import Generator
from contextlib import closing

from data_utils.support.pool import WorkerDied, ordered_map
from pretrain.batching.batcher import Batch, Batcher
from pretrain.planning.plan import Plan, Step


def load_steps(
    batcher: Batcher,
    plan: Plan,
    first: int,
    rank: int,
    ranks: int,
    workers: int,
    stop: int | None = None,
) -> Generator[tuple[Step, list[Batch]]]:
    """Yield each step from `first` to `stop` or the end, with this rank's micro-batches."""

    def build(number: int) -> list[Batch]:
        return batcher.batches(plan.step(number), rank, ranks)

    numbers = range(first, stop or plan.steps)
    with closing(ordered_map(build, numbers, workers)) as built:
        for number in numbers:
            try:
                yield plan.step(number), next(built)
            except WorkerDied:
                raise WorkerDied(
                    f"a data worker died at step {number}. Unless its error is shown above, memory "
                    "may have run out; --num-workers 0 builds batches in this process."
                ) from None
