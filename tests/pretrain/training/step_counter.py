"""Counts what a run does in each step, for test_waiting.py.

Unlike the pretend GPU, it sees the operations that DDP calls from C++.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import pretrain
from backbones.attention import few_queries
from data_utils.support import ranks
from pretrain.training.optimizers import Optimizer
from pretrain.training.step import Engine

SIZED_BY_VALUES = (
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "repeat_interleave",
)


class Counting(TorchDispatchMode):
    """Plays the device: the batch, the weights and all that is computed from them are on it."""

    def __init__(self):
        super().__init__()
        self.steps, self.counts, self.in_optimiser = [], Counter(), False
        self.on_device = {}  # by address; the storages are kept, so that none is used again

    def holds(self, value):
        if isinstance(value, list | tuple):
            return any(map(self.holds, value))
        return isinstance(value, torch.Tensor) and value.untyped_storage()._cdata in self.on_device

    def place(self, value):
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.Tensor):
                self.on_device[each.untyped_storage()._cdata] = each.untyped_storage()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        result = operator(*args, **kwargs)
        from_device = self.holds([*args, *kwargs.values()])
        if from_device:
            self.place(result)
        masks = name.startswith("index") and isinstance(args[1], list | tuple)
        masks = masks and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.counts["syncs"] += from_device and (
            masks or name in ("_local_scalar_dense", "equal", *SIZED_BY_VALUES)
        )
        # DDP's reading back of the parameters that other ranks used
        self.counts["syncs"] += (
            name == "copy_" and args[0].dtype == torch.int32 and self.copied_map(args[0])
        )
        self.counts["optimiser calls"] += (
            self.in_optimiser and not operator.is_view and name != "empty_like"
        )
        return result

    def copied_map(self, target):
        """The map goes to the device in every step. A second copy brings it back."""
        self.counts["maps"] += target.ndim == 1
        return target.ndim == 1 and self.counts["maps"] > 1


def count(values):
    """For each step, what happened from its start to the next one's."""
    counting, update, step, all_reduce = Counting(), Engine.update, Optimizer.step, dist.all_reduce

    def counted_update(engine, work, *rest):
        counting.place([batch.ids for batch in work.batches])  # The step's arrays share a storage.
        counting.place(list(engine.model.parameters()))
        counting.counts = Counter()
        counting.steps.append(counting.counts)
        return update(engine, work, *rest)

    def counted_step(*arguments):
        counting.in_optimiser = True
        step(*arguments)
        counting.in_optimiser = False

    def counted_all_reduce(tensor, *arguments, **options):
        if "group" not in options:
            counting.counts["device collectives"] += 1
            return all_reduce(tensor, *arguments, **options)
        counting.counts["host collectives"] += 1
        begun, under_way = len(counting.steps), all_reduce(tensor, *arguments, **options)
        counting.counts["blocking collectives"] += under_way is None

        class Watched:
            def wait(self):
                # It has had a step's time only if a step has begun since it did.
                counting.counts["blocking collectives"] += len(counting.steps) == begun
                under_way.wait()

        return Watched()

    def counted_read(name):
        def read(tensor, *arguments, **options):
            counting.counts["syncs"] += name in ("tolist", "cpu", "numpy") and counting.holds(
                tensor
            )
            result = original(tensor, *arguments, **options)
            return (
                torch.tensor(torch._C.TensorBase.tolist(result), dtype=result.dtype)
                if name == "cpu"
                else result
            )

        original = getattr(torch.Tensor, name)
        return read

    with pytest.MonkeyPatch.context() as patch, counting:
        patch.setattr(few_queries, "suits", lambda *_: False)  # as on any device but a CPU
        patch.setattr(Engine, "update", counted_update)
        patch.setattr(Optimizer, "step", counted_step)
        patch.setattr(dist, "all_reduce", counted_all_reduce)
        for name in ("tolist", "cpu", "numpy"):  # which no dispatch mode sees
            patch.setattr(torch.Tensor, name, counted_read(name))
        pretrain.train(pretrain.load_settings(**values))
    return [
        {key: number for key, number in counts.items() if number and key != "maps"}
        for counts in counting.steps
    ]


if __name__ == "__main__":
    found = count(json.loads(sys.argv[1]))
    Path(sys.argv[2], f"{ranks.rank()}.json").write_text(json.dumps(found), encoding="utf-8")
