"""The processes of a run. With one process, every collective here returns at once.

Gradients and other device tensors travel on the main process group. Small host values travel on
gloo groups of their own, so that they never make a GPU wait. Those that every step needs are sent
a step early, so that no host waits either.
"""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from backbones.device import choose_device, device_name, forked_rng, why_this_device
from data_utils.support import ranks
from data_utils.support.errors import UserError
from pretrain.planning.settings import RunSettings

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_S = 0.05
FAILURE_GRACE_S = 3.0  # How long a failed node waits for the others to read its error.
DEVICE_TIMEOUT_S = 20.0  # This is within the 30 s that torchrun gives a rank to end.


class World:
    """This process's device, and its place among the ranks. With `alone`, it ignores the others."""

    def __init__(self, settings: RunSettings | None = None, *, alone: bool = False) -> None:
        self._settings = settings or RunSettings()
        self.rank = 0 if alone else ranks.rank()
        self.size = 1 if alone else ranks.world_size()
        self.local_rank = ranks.local_rank(self._settings.local_rank)
        self.device = choose_device(self._settings.device, self.local_rank)
        self._why = why_this_device(self._settings.device, self.device)
        self._calls = 0  # This numbers the calls of `on_every_rank`, alike on all ranks.

        if self.device.type == "mps" and self.size > 1:
            raise UserError(
                "several ranks cannot share a Mac's GPU. Start one process, or add --device cpu."
            )
        if self.device.type == "cuda":
            gpus = torch.cuda.device_count()
            if self.local_rank >= gpus:
                raise UserError(
                    f"local rank {self.local_rank} has no GPU: this node has {gpus}. "
                    "Start fewer processes."
                )
            torch.cuda.set_device(self.device)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self) -> Iterator["World"]:
        """Connect the ranks. The caller's random number generators are restored afterwards."""
        where = device_name(self.device)
        if self.device.type == "cpu":
            where += f" with {torch.get_num_threads()} thread(s)"
        log.info("Running on %d x %s, because %s", self.size, where, self._why)
        with forked_rng(self.device), self._process_groups() if self.size > 1 else nullcontext():
            yield self

    @contextmanager
    def _process_groups(self) -> Iterator[None]:
        backend = self._backend()
        timeout_s = self._settings.distributed_timeout_s
        timeout = timedelta(seconds=timeout_s)
        has_failed = True
        try:
            store, _, _ = next(dist.rendezvous("env://", self.rank, self.size))
            self._store = dist.PrefixStore(self._agree_on_prefix(store), store)
            dist.init_process_group(
                backend, store=self._store, rank=self.rank, world_size=self.size, timeout=timeout
            )
            self._host_group = dist.new_group(backend="gloo", timeout=timeout)
            # A rank that fails to build a batch sends no counts. They have a group of their own,
            # so that its next message is not taken for them.
            self._counts_group = dist.new_group(backend="gloo", timeout=timeout)
            yield
            has_failed = False
        except RuntimeError as error:
            cause = explain_collective_error(error, timeout_s)
            if not cause:
                raise
            raise UserError("\n".join([cause, *getattr(error, "__notes__", ())])) from None
        finally:
            self._host_group = self._counts_group = None
            # After a failure, nccl's teardown would wait for the others and hold back our error.
            if dist.is_initialized() and not (has_failed and backend == "nccl"):
                dist.destroy_process_group()

    def _backend(self) -> str:
        # torch is built without nccl for Windows, where gloo carries CUDA tensors instead.
        nccl_works = self.device.type == "cuda" and dist.is_nccl_available()
        if self._settings.distributed_backend == "nccl" and not nccl_works:
            raise UserError(
                "distributed_backend is nccl, which needs a GPU and a torch that is built with it. "
                "Leave it out, or set it to gloo."
            )
        return self._settings.distributed_backend or ("nccl" if nccl_works else "gloo")

    def _agree_on_prefix(self, store: dist.Store) -> str:
        """Return a new prefix for our keys, the same on all ranks.

        torchrun's store outlives a restart, and a dead attempt's keys must not be read. So each
        rank asks under a random token of its own, and rank 0 answers with its token.
        """
        token = secrets.token_hex(8)
        if not self.is_rank_zero:
            store.set(f"asks/{self.rank}", token)
            while not store.check([f"answer/{token}"]):
                time.sleep(POLL_S)
            prefix = store.get(f"answer/{token}").decode()
            store.add(f"heard/{prefix}", 1)
            return prefix
        while store.add(f"heard/{token}", 0) < self.size - 1:
            for rank in range(1, self.size):
                if store.check([f"asks/{rank}"]):
                    theirs = store.get(f"asks/{rank}").decode()
                    store.compare_set(f"answer/{theirs}", "", token)
            time.sleep(POLL_S)
        return token

    def on_every_rank(self, work: Callable[[], T], *, after: int | None = None) -> T:
        """Run `work` here once the rank `after` has done so. Return when all ranks have.

        The waiting is outside any collective, so it has no time limit, and a failure on one rank
        is raised on all.
        """
        if self.size == 1:
            return work()
        self._calls += 1
        call = self._calls
        if after is not None:
            self._wait_until(lambda: self._store.check([f"{call}/done/{after}"]))
        try:
            result = work()
        except BaseException as error:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            self._store.set("failure", f"rank {self.rank} failed: {kind}{error}")
            self._wait_until_error_is_read()
            raise
        self._store.set(f"{call}/done/{self.rank}", "")
        self._store.add(f"{call}/count", 1)
        self._wait_until(lambda: self._store.add(f"{call}/count", 0) == self.size)
        return result

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, then on each node's first rank, and then on the rest."""
        first_on_node = self.rank - self.local_rank
        after = first_on_node if self.local_rank else 0
        return self.on_every_rank(work, after=None if self.is_rank_zero else after)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and return its result on all ranks."""
        result = self.on_every_rank(lambda: work() if self.is_rank_zero else None)
        return cast(T, self.gather(result)[0])

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            if self._store.check(["failure"]):
                cause = self._store.get("failure").decode()
                self._store.add("told", 1)
                self._wait_until_error_is_read()
                raise UserError(cause)
            time.sleep(POLL_S)

    def _wait_until_error_is_read(self) -> None:
        """Keep the first node, which may host the store, alive until the others have the error."""
        is_on_first_node = self.rank == self.local_rank
        deadline = time.monotonic() + FAILURE_GRACE_S
        while is_on_first_node and time.monotonic() < deadline:
            if self._store.add("told", 0) >= self.size - 1:
                return
            time.sleep(POLL_S)

    def device_responds(self) -> bool:
        """Return whether the GPU finishes its queued work soon.

        It never does if nccl waits there for a rank that is gone, and reading from it would hang.
        """
        if self.device.type != "cuda":
            return True
        finished = torch.cuda.Event()
        finished.record()
        deadline = time.monotonic() + DEVICE_TIMEOUT_S
        while not finished.query() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        return finished.query()

    def start_all_reduce_sum(self, values: list[int]) -> Callable[[], list[int]]:
        """Start to sum host values over the ranks. Return a function that waits for the sums."""
        if self.size == 1:
            return lambda: values
        return _start_all_reduce(values, dist.ReduceOp.SUM, self._counts_group)

    def start_all_reduce_max(self, value: int) -> Callable[[], int]:
        if self.size == 1:
            return lambda: value
        finish = _start_all_reduce([value], dist.ReduceOp.MAX, self._host_group)
        return lambda: finish()[0]

    def all_reduce_max(self, value: int) -> int:
        return self.start_all_reduce_max(value)()

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a device tensor over the ranks, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on all ranks."""
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, value, group=self._host_group)
        return gathered


def _start_all_reduce(values: list[int], operation: Any, group: Any) -> Callable[[], list[int]]:
    tensor = torch.tensor(values, dtype=torch.int64)
    under_way = dist.all_reduce(tensor, operation, group=group, async_op=True)

    def finish() -> list[int]:
        under_way.wait()
        return tensor.tolist()

    return finish


def explain_collective_error(error: RuntimeError, timeout_s: float) -> str | None:
    """Return what an error among the ranks means, or None for an error of any other kind.

    gloo's errors have no type of their own, and those that follow a timeout do not name gloo.
    """
    message = str(error).strip()

    def says(pattern: str) -> bool:
        return bool(re.search(pattern, message, re.IGNORECASE))

    if not isinstance(error, dist.DistError) and not says("gloo|pair closure"):
        return None
    if says("nccl"):
        return f"nccl failed: {message}\nSet NCCL_DEBUG=INFO for details."
    if says("timed out|timeout"):
        return f"a rank did not respond within distributed_timeout_s ({timeout_s:g})."
    if says("closed|reset by peer|broken pipe|failed to recv"):
        return "another rank has ended; its own output says why."
    return f"the ranks cannot reach each other: {message}"
