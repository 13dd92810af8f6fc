"""The processes of a run. With one process, everything here is a no-op.

Gradients and other device tensors travel on the main process group. Small host values travel on a gloo group of their
own, so that they never make a GPU wait. Those that every step needs set out a step early, so that no host waits either.
"""

import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from backbones.device import choose_device
from data_utils.support import ranks
from data_utils.support.errors import UserError
from pretrain.planning.settings import RunSettings

T = TypeVar("T")
POLL_S = 0.05


def cause_among_ranks(error: RuntimeError, timeout_s: float) -> str | None:
    """What a collective's error means. gloo's have no type, and those that follow a timeout do not even name it."""
    if not isinstance(error, dist.DistError) and not re.search(
        "gloo|pair closure", str(error), re.IGNORECASE
    ):
        return None
    if re.search("timed out|timeout", str(error), re.IGNORECASE):
        return f"a rank gave no answer within distributed_timeout_s ({timeout_s:g})."
    return "another rank has ended; its own output says why."


class World:
    def __init__(self, local_rank: int | None = None) -> None:
        self.rank, self.size, self.local_rank = (
            ranks.rank(),
            ranks.world_size(),
            ranks.local_rank(local_rank),
        )
        self.device = choose_device("auto", self.local_rank)
        if self.device.type == "cuda":
            if self.local_rank >= (gpus := torch.cuda.device_count()):
                raise UserError(
                    f"local rank {self.local_rank} has no GPU: this node has {gpus}. Start fewer processes."
                )
            torch.cuda.set_device(self.device)
        self._turns = 0

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self, settings: RunSettings) -> Iterator["World"]:
        if self.size == 1:
            yield self
            return
        backend = settings.distributed_backend or ("nccl" if self.device.type == "cuda" else "gloo")
        if backend == "nccl" and self.device.type != "cuda":
            raise UserError(
                "distributed_backend is nccl, but there is no GPU. Leave it out, or set it to gloo."
            )
        store, _, _ = next(dist.rendezvous("env://", self.rank, self.size))
        self._store = dist.PrefixStore(self._agree_on_name(store), store)
        timeout = timedelta(seconds=settings.distributed_timeout_s)
        dist.init_process_group(
            backend, store=self._store, rank=self.rank, world_size=self.size, timeout=timeout
        )
        # A rank that fails to build a batch sends no counts, and what it sends next must not be taken for them.
        self._host, self._counts = (
            dist.new_group(backend="gloo", timeout=timeout) for _ in range(2)
        )
        in_step = False
        try:
            yield self
            in_step = True
        except RuntimeError as error:
            if not (cause := cause_among_ranks(error, settings.distributed_timeout_s)):
                raise
            raise UserError("\n".join([cause, *getattr(error, "__notes__", ())])) from None
        finally:
            del self._host, self._counts
            if (
                in_step or backend != "nccl"
            ):  # nccl's teardown would wait for the others, and hold back our error
                dist.destroy_process_group()

    def _agree_on_name(self, store: dist.Store) -> str:
        """A prefix for our keys. torchrun's store outlives a restart, and a dead attempt's keys must not be read."""
        ours = secrets.token_hex(8)
        if not self.is_rank_zero:
            store.set(f"asks/{self.rank}", ours)
            while not store.check([f"answer/{ours}"]):
                time.sleep(POLL_S)
            name = store.get(f"answer/{ours}").decode()
            store.add(f"heard/{name}", 1)
            return name
        while store.add(f"heard/{ours}", 0) < self.size - 1:
            for key in (f"asks/{rank}" for rank in range(1, self.size)):
                if store.check([key]):
                    store.compare_set(f"answer/{store.get(key).decode()}", "", ours)
            time.sleep(POLL_S)
        return ours

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, then on each node's first rank, then on the rest, as by `on_every_rank`."""
        return self.on_every_rank(
            work,
            after=None
            if self.is_rank_zero
            else self.rank - self.local_rank
            if self.local_rank
            else 0,
        )

    def on_every_rank(self, work: Callable[[], T], after: int | None = None) -> T:
        """Run `work` on every rank, here once the rank `after` is through, and wait until all are.

        The waiting is outside any collective, so it has no time limit, and one rank's failure ends it for all.
        """
        if self.size == 1:
            return work()
        self._turns += 1
        turn = self._turns
        if after is not None:
            self._wait(lambda: self._store.check([f"{turn}/done/{after}"]))
        try:
            result = work()
        except BaseException as error:
            cause = (
                str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            )
            self._store.set("failure", f"rank {self.rank} failed: {cause}")
            self._linger()
            raise
        self._store.set(f"{turn}/done/{self.rank}", "")
        self._store.add(f"{turn}/count", 1)
        self._wait(lambda: self._store.add(f"{turn}/count", 0) == self.size)
        return result

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, waited for as by `on_every_rank`. All get its result."""
        result = self.on_every_rank(lambda: work() if self.is_rank_zero else None)
        return cast(T, self.gather(result)[0])

    def _wait(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._store.check(["failure"]):
                cause = self._store.get("failure").decode()
                self._store.add("told", 1)
                self._linger()
                raise UserError(cause)
            time.sleep(POLL_S)

    def _linger(self, most_s: float = 3) -> None:
        """Give the others a moment to learn of a failure, since the store may go when this node does."""
        deadline = time.monotonic() + most_s
        while (
            self.rank == self.local_rank
            and self._store.add("told", 0) < self.size - 1
            and time.monotonic() < deadline
        ):
            time.sleep(POLL_S)

    def start_all_reduce_sum(self, values: list[int]) -> Callable[[], list[int]]:
        """Start to sum each host value over the ranks. The function gives the sums, and waits only if it must."""
        return (
            self._begin(values, dist.ReduceOp.SUM, self._counts)
            if self.size > 1
            else lambda: values
        )

    def start_all_reduce_max(self, value: int) -> Callable[[], int]:
        end = (
            self._begin([value], dist.ReduceOp.MAX, self._host)
            if self.size > 1
            else lambda: [value]
        )
        return lambda: end()[0]

    def all_reduce_max(self, value: int) -> int:
        return self.start_all_reduce_max(value)()

    def _begin(self, values: list[int], operation: Any, group: Any) -> Callable[[], list[int]]:
        tensor = torch.tensor(values, dtype=torch.int64)
        under_way = dist.all_reduce(tensor, operation, group=group, async_op=True)

        def end() -> list[int]:
            under_way.wait()
            return tensor.tolist()

        return end

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a device tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, value, group=self._host)
        return gathered
