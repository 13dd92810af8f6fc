"""The encoder with a head for each task of the plan."""

import zlib
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from backbones.encoder import Encoder
from backbones.families import family_of
from data_utils.support.errors import UserError
from pretrain.tasks.base import Inputs, Task
from pretrain.training.transfer import DeviceBatch


class TaskParts(nn.Module):
    def __init__(self, head: nn.Module, vector: nn.Parameter | None) -> None:
        super().__init__()
        self.head, self.vector = head, vector


class Results(NamedTuple):
    """Of one forward pass."""

    losses: dict[str, Tensor]  # summed, by the names of `Batch.counts`
    predictions: dict[str, Tensor]  # by task
    labels: dict[str, Tensor]  # by task, as its head got them


class Model(nn.Module):
    def __init__(
        self, encoder: Encoder, tasks: Mapping[str, Task], task_embeddings: bool, seed: int
    ) -> None:
        super().__init__()
        self.encoder, self.tasks = encoder, tasks
        self.parts: dict[str, TaskParts] = {}
        for name in sorted(tasks):
            torch.manual_seed(
                seed + zlib.crc32(name.encode())
            )  # a head starts the same whichever others exist
            vector = nn.Parameter(torch.zeros(encoder.embedding_width)) if task_embeddings else None
            if not isinstance(head := tasks[name].head(encoder), nn.Module):
                raise UserError(
                    f"{name}'s head method should return a torch module, not {head!r:.60}."
                )
            self.parts[name] = TaskParts(head, vector)
            self.add_module(
                f"task:{name}", self.parts[name]
            )  # the prefix lets a task be called `train` or `type`
        lent = set(encoder.modules())
        self._frozen = [
            m for parts in self.parts.values() for m in _frozen_within(parts.head) if m not in lent
        ]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:  # a teacher has no dropout
            module.eval()
        return self

    def forward(self, batch: DeviceBatch, active: Sequence[str], scored: Sequence[str]) -> Results:
        """The losses and predictions of the scored tasks. The active tasks' vectors join the input."""
        outputs, results = self.read(batch, active, scored)
        for name in scored:
            match self.parts[name].head(outputs[name], results.labels[name]):
                case (Tensor(ndim=0) as loss, Tensor() as predictions):
                    results.losses[name], results.predictions[name] = loss, predictions
                case _:
                    raise UserError(
                        f"{name}'s head should return two tensors: its summed loss, and its predictions."
                    )
        return results

    def read(
        self, batch: DeviceBatch, active: Sequence[str], scored: Sequence[str]
    ) -> tuple[dict[str, Tensor], Results]:
        """All that comes before the heads: the outputs that each of them reads, and the results so far."""
        ids, types, positions, owners, reads = (
            batch.ids,
            batch.types,
            batch.positions,
            batch.owners,
            batch.reads,
        )
        places = {name: batch.places[name] for name in scored}
        results, embeddings = Results({}, {}, {name: batch.labels[name] for name in scored}), None
        for name in scored:
            losses: dict[str, Tensor] = {}
            if before := getattr(self.parts[name].head, "before", None):
                inputs = Inputs(
                    ids,
                    types,
                    positions,
                    owners,
                    reads[places[name]],
                    results.labels[name],
                    embeddings,
                    batch.host.targets[name].counts,
                )
                losses = before(inputs) or {}
                ids, types, positions, owners = (
                    inputs.ids,
                    inputs.types,
                    inputs.positions,
                    inputs.owners,
                )
                results.labels[name], embeddings = inputs.labels, inputs.embeddings
            if losses.keys() != (counts := batch.host.targets[name].counts).keys():
                raise UserError(
                    f"{name}'s head.before gave the losses {list(losses)}, and its targets count {list(counts)}. "
                    "Each further loss needs a count of the same name."
                )
            results.losses.update({f"{name}.{key}": loss for key, loss in losses.items()})
        vectors: list[Tensor] = [
            vector for name in active if (vector := self.parts[name].vector) is not None
        ]
        # Not torch.stack(...).sum(0), whose backward would give all the vectors one shared gradient buffer.
        shift = reduce(torch.add, vectors) if vectors else None
        offsets = (
            batch.offsets if owners is batch.owners and not owners._version else None
        )  # unless a head moved them
        outputs = self.encoder(ids, types, positions, owners, reads, shift, embeddings, offsets)
        return {
            n: outputs.index_select(0, at.flatten()).unflatten(0, at.shape)
            for n, at in places.items()
        }, results

    @torch.no_grad()
    def after_step(self, trained: Sequence[str], skipped: Tensor) -> None:
        """Only a head that has this hook makes the host wait, to learn whether there was an update."""
        for name in trained:
            head = self.parts[name].head
            after = getattr(head, "after_step", None)
            if after and (getattr(head, "after_skipped_steps", False) or not skipped):
                after()

    def has_only_our_heads(self, names: Sequence[str]) -> bool:
        """Which of their parameters these use does not depend on the text."""
        return all(
            type(self.parts[name].head).__module__.startswith("pretrain.tasks.") for name in names
        )

    def layer_matrices(self) -> set[str]:
        """The names of the weights of the linear maps within the layers, a generator's too."""
        stacks = [
            each.model.base_model.get_submodule(family_of(each.model.config).layers)
            for each in self.modules()
            if isinstance(each, Encoder)
        ]
        weights = {
            each.weight
            for stack in stacks
            for each in stack.modules()
            if isinstance(each, nn.Linear)
        }
        return {name for name, parameter in self.named_parameters() if parameter in weights}

    def trunk(self) -> set[str]:
        """The names of the parameters that every step trains."""
        prefix = f"encoder.model.{self.encoder.model.base_model_prefix}."
        return {
            name
            for name, _ in self.named_parameters()
            if name.startswith(prefix) and "pooler" not in name
        }

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def task_state(self) -> dict[str, Tensor]:
        """The tasks' tensors, each once, less those that are frozen or the encoder's."""
        seen = {
            id(t)
            for module in (self.encoder, *self._frozen)
            for t in (*module.parameters(), *module.buffers())
        }
        state = {}
        for name, parts in self.parts.items():
            for key, tensor in parts.state_dict(keep_vars=True).items():
                if id(tensor) not in seen and (
                    tensor.requires_grad or not isinstance(tensor, nn.Parameter)
                ):
                    state[f"{name}.{key}"] = tensor.detach()
                seen.add(id(tensor))
        return state

    def load_task_state(self, state: dict[str, Tensor]) -> list[str]:
        """Take what `state` holds for our tasks, and return the tasks whose heads stay new."""
        ours = self.task_state()
        unfit = [
            key
            for key, tensor in ours.items()
            if key not in state or state[key].shape != tensor.shape
        ]
        new = [name for name in self.parts if any(key.startswith(f"{name}.head.") for key in unfit)]
        for key, tensor in ours.items():
            if key not in unfit and not key.startswith(tuple(f"{name}.head." for name in new)):
                tensor.copy_(state[key])
        return new


def _frozen_within(head: nn.Module) -> list[nn.Module]:
    """The modules below a head that have parameters, and train none of them."""
    return [
        m
        for m in head.modules()
        if m is not head and {p.requires_grad for p in m.parameters()} == {False}
    ]
