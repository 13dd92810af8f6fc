"""The encoder with a head for each task of the plan."""

import zlib
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from backbones.encoder import Encoder
from pretrain.batching.batcher import Batch
from pretrain.tasks.base import Task
from pretrain.tasks.heads import GroupHead

# Given a grouped task's vectors from one batch: those of the whole step, and which of them are that batch's.
Peers = Callable[[str, Batch, Tensor], tuple[Tensor, slice]]


class TaskParts(nn.Module):
    def __init__(self, head: nn.Module, vector: nn.Parameter | None) -> None:
        super().__init__()
        self.head, self.vector = head, vector


class Model(nn.Module):
    def __init__(self, encoder: Encoder, tasks: Mapping[str, Task], task_embeddings: bool, seed: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.parts: dict[str, TaskParts] = {}
        for name in sorted(tasks):
            torch.manual_seed(seed + zlib.crc32(name.encode()))  # a head starts the same whichever others exist
            vector = nn.Parameter(torch.zeros(encoder.width)) if task_embeddings else None
            self.parts[name] = TaskParts(tasks[name].head(encoder), vector)
            self.add_module(f"task:{name}", self.parts[name])  # the prefix lets a task be called `train` or `type`

    def forward(
        self, batch: Batch, active: tuple[str, ...], scored: list[str], peers: Peers
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """The summed loss and the predictions of each scored task. The active tasks' vectors join the input."""
        results = {}
        for name, outputs in self._outputs(batch, active, scored).items():
            head = self.parts[name].head
            if not isinstance(head, GroupHead):
                results[name] = head(outputs, self._tensor(batch.targets[name].labels))
                continue
            vectors = head(outputs)
            everyone, ours = peers(name, batch, vectors.detach())
            with torch.autocast(vectors.device.type, enabled=False):
                losses, predictions = head.compare(torch.cat([everyone[: ours.start], vectors, everyone[ours.stop :]]))
            # Our vectors are candidates for others' targets too: take the value of our losses, the gradient of all.
            results[name] = losses[ours].sum().detach() + (losses.sum() - losses.sum().detach()), predictions[ours]
        return results

    def vectors(self, batch: Batch, active: tuple[str, ...], grouped: list[str]) -> dict[str, Tensor]:
        return {name: self.parts[name].head(outputs) for name, outputs in self._outputs(batch, active, grouped).items()}

    def _outputs(self, batch: Batch, active: tuple[str, ...], tasks: list[str]) -> dict[str, Tensor]:
        vectors: list[Tensor] = [vector for name in active if (vector := self.parts[name].vector) is not None]
        inputs = map(self._tensor, (batch.ids, batch.types, batch.positions, batch.owners, batch.reads))
        # Not torch.stack(...).sum(0), whose backward would give all the vectors one shared gradient buffer.
        outputs = self.encoder(*inputs, shift=reduce(torch.add, vectors) if vectors else None)
        reads = {name: self._tensor(batch.targets[name].reads) for name in tasks}
        return {name: outputs.index_select(0, at.flatten()).unflatten(0, at.shape) for name, at in reads.items()}

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(array), self.encoder.model.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    def trunk(self) -> set[str]:
        """The names of the parameters that every step trains."""
        prefix = f"encoder.model.{self.encoder.model.base_model_prefix}."
        return {name for name, _ in self.named_parameters() if name.startswith(prefix) and "pooler" not in name}

    def task_state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": value for name, parts in self.parts.items() for key, value in parts.state_dict().items()
        }

    def load_task_state(self, state: dict[str, Tensor]) -> list[str]:
        """Take what `state` holds for our tasks, and return the tasks whose heads stay new."""
        new = []
        for name, parts in self.parts.items():
            if parts.vector is not None and f"{name}.vector" in state:
                parts.vector.data.copy_(state[f"{name}.vector"])
            ours = parts.head.state_dict()
            theirs = {key: value for key in ours if (value := state.get(f"{name}.head.{key}")) is not None}
            if all(key in theirs and theirs[key].shape == value.shape for key, value in ours.items()):
                parts.head.load_state_dict(theirs)
            else:
                new.append(name)
        return new
