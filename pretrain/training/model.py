"""The encoder with a head for each task of the plan."""

import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from backbones.backbone import Backbone
from backbones.device import to_device
from backbones.folders import files_in
from backbones.layers import layers_of, only_layers
from data_utils.support.errors import UserError
from pretrain.tasks.base import Task
from pretrain.tasks.heads import Head
from pretrain.tasks.inputs import Inputs
from pretrain.training.transfer import DeviceBatch


class TaskParts(nn.Module):
    """A task's head and, with `task_embeddings`, the vector that it adds to the input."""

    def __init__(self, head: nn.Module, vector: nn.Parameter | None) -> None:
        super().__init__()
        self.head = head
        self.vector = vector


class ForwardResults(NamedTuple):
    """The losses, predictions and labels of one forward pass."""

    losses: dict[str, Tensor]  # Summed over the targets, and keyed as in `Batch.counts`.
    predictions: dict[str, Tensor]  # By task.
    labels: dict[str, Tensor]  # By task, as its head received them.


class Model(nn.Module):
    def __init__(
        self, encoder: Backbone, tasks: Mapping[str, Task], task_embeddings: bool, seed: int
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.tasks = tasks
        self.runs_encoder = not any(task.alone for task in tasks.values())
        self.new_heads: set[str] = set()  # The tasks whose heads are newly initialised.
        # These come first, because they may set the encoder's pooling.
        encoder.model.side_files |= _export_files(tasks)
        self.parts: dict[str, TaskParts] = {}
        for name in sorted(tasks):
            # Seed each head separately, so that its weights do not depend on the other tasks.
            torch.manual_seed(seed + zlib.crc32(name.encode()))
            head = tasks[name].head(encoder)
            if not isinstance(head, nn.Module):
                raise UserError(
                    f"{name}'s head method should return a torch module, not {head!r:.60}."
                )
            vector = nn.Parameter(torch.zeros(encoder.embedding_width)) if task_embeddings else None
            self.parts[name] = TaskParts(head, vector)
            # The prefix lets a task be called `train` or `type`.
            self.add_module(f"task:{name}", self.parts[name])
        frozen = {module for parts in self.parts.values() for module in _frozen_within(parts.head)}
        self._frozen = frozen - set(encoder.modules())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:  # Keep dropout off in a teacher.
            module.eval()
        return self

    def forward(
        self, batch: DeviceBatch, active: Sequence[str], scored: Sequence[str]
    ) -> ForwardResults:
        """Run the `scored` tasks, with the embeddings of the `active` tasks added to the input."""
        outputs, results = self.read(batch, active, scored)
        for name in scored:
            match self.parts[name].head(outputs[name], results.labels[name]):
                case (Tensor(ndim=0) as loss, Tensor() as predictions):
                    results.losses[name] = loss
                    results.predictions[name] = predictions
                case _:
                    raise UserError(
                        f"{name}'s head should return two tensors: its summed loss, and its "
                        "predictions."
                    )
        return results

    def read(
        self, batch: DeviceBatch, active: Sequence[str], scored: Sequence[str]
    ) -> tuple[dict[str, Tensor], ForwardResults]:
        """Run everything before the heads. Return each head's input, and the auxiliary losses."""
        inputs, results = self._before(batch, scored)
        if not self.runs_encoder:
            return dict.fromkeys(scored, torch.empty(0)), results
        vectors: list[Tensor] = [
            vector for name in active if (vector := self.parts[name].vector) is not None
        ]
        # The backward pass of a stacked sum would give all vectors one shared gradient buffer.
        shift = reduce(torch.add, vectors) if vectors else None
        rows = (inputs.ids, inputs.types, inputs.positions, inputs.owners)
        with self._skipping_lower_layers(batch):
            outputs = self.encoder(*rows, batch.reads, shift, inputs.embeddings, inputs.offsets)
        by_task = {}
        for name in scored:
            places = batch.places[name].flatten()
            if batch.host.targets[name].pooled:
                own = self.encoder.pool(outputs, batch.reads, inputs.positions, places)
            else:
                own = outputs.index_select(0, places)
            by_task[name] = own.unflatten(0, batch.places[name].shape)
        return by_task, results

    def _skipping_lower_layers(self, batch: DeviceBatch) -> AbstractContextManager[None]:
        for targets in batch.host.targets.values():
            if targets.lower_layers:
                depth, outputs = targets.lower_layers
                states = to_device(outputs, batch.ids.device).float()
                return only_layers(self.encoder.model, slice(depth, None), states)
        return nullcontext()

    def _before(self, batch: DeviceBatch, scored: Sequence[str]) -> tuple[Inputs, ForwardResults]:
        """Call each head's `before` hook on the batch, in turn."""
        results = ForwardResults({}, {}, {name: batch.labels[name] for name in scored})
        rows = (batch.ids, batch.types, batch.positions, batch.owners)
        inputs = Inputs(*rows, batch.reads, torch.empty(0), offsets=batch.offsets)
        for name in scored:
            counts = batch.host.targets[name].counts
            losses: dict[str, Tensor] = {}
            if before := _hook(self.parts[name].head, "before"):
                inputs.reads = batch.reads[batch.places[name]]
                inputs.labels = results.labels[name]
                inputs.counts = counts
                inputs.host_labels = batch.host.targets[name].labels
                losses = before(inputs) or {}
                results.labels[name] = inputs.labels
                if inputs.owners is not batch.owners or inputs.owners._version:
                    inputs.offsets = None  # The head has moved the examples.
            if losses.keys() != counts.keys():
                raise UserError(
                    f"{name}'s head.before gave the losses {list(losses)}, and its targets count "
                    f"{list(counts)}. Each further loss needs a count of the same name."
                )
            results.losses.update({f"{name}.{key}": loss for key, loss in losses.items()})
        return inputs, results

    @torch.no_grad()
    def after_step(self, trained: Sequence[str], skipped: Tensor) -> None:
        """Call the heads' hooks. Reading `skipped` waits for the device, so it is checked last."""
        for name in trained:
            head = self.parts[name].head
            after = _hook(head, "after_step")
            if after and (getattr(head, "after_skipped_steps", False) or not skipped):
                after()

    def has_only_our_heads(self, names: Sequence[str]) -> bool:
        """Return whether all these heads are built in, and so always use the same parameters."""
        modules = [type(self.parts[name].head).__module__ for name in names]
        return all(module.startswith("pretrain.tasks.") for module in modules)

    def layer_matrices(self) -> set[str]:
        """Return the names of the linear weights in the layers, including a generator's."""
        stacks = [layers_of(each.model) for each in self.modules() if isinstance(each, Backbone)]
        modules = [module for stack in stacks for module in stack.modules()]
        weights = {module.weight for module in modules if isinstance(module, nn.Linear)}
        return {name for name, parameter in self.named_parameters() if parameter in weights}

    def trunk(self) -> set[str]:
        """Return the names of the parameters that every step trains."""
        base = set(self.encoder.model.base_model.parameters())
        named = self.named_parameters()
        return {name for name, parameter in named if parameter in base and "pooler" not in name}

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.named_parameters() if each.requires_grad}

    def task_state(self) -> dict[str, Tensor]:
        """Return the tasks' tensors, each once, except those that are frozen or the encoder's."""
        unsaved = (self.encoder, *self._frozen)
        seen = {
            id(each) for module in unsaved for each in (*module.parameters(), *module.buffers())
        }
        state = {}
        for name, parts in self.parts.items():
            for key, tensor in parts.state_dict(keep_vars=True).items():
                is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
                if id(tensor) not in seen and not is_frozen:
                    state[f"{name}.{key}"] = tensor.detach()
                seen.add(id(tensor))
        return state

    def load_task_state(self, state: dict[str, Tensor]) -> list[str]:
        """Load the tasks' tensors from `state`, and return the tasks whose heads it lacks."""
        ours = self.task_state()
        unfit = [key for key in ours if key not in state or state[key].shape != ours[key].shape]
        # A head is loaded completely or not at all.
        new = [name for name in self.parts if any(key.startswith(f"{name}.head.") for key in unfit)]
        new_prefixes = tuple(f"{name}.head." for name in new)
        for key, tensor in ours.items():
            if key not in unfit and not key.startswith(new_prefixes):
                tensor.copy_(state[key])
        return new


def _export_files(tasks: Mapping[str, Task]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        for name in sorted(tasks):
            tasks[name].on_export(Path(folder))
        return files_in(Path(folder), Path(folder))


def _hook(head: nn.Module, name: str) -> Callable[..., Any] | None:
    """Return the head's method of that name, or None if it lacks one or inherits `Head`'s."""
    hook = getattr(head, name, None)
    return None if getattr(hook, "__func__", None) is getattr(Head, name) else hook


def _frozen_within(head: nn.Module) -> list[nn.Module]:
    """Return the submodules of a head whose parameters are all frozen."""
    below = [module for module in head.modules() if module is not head]
    return [each for each in below if {p.requires_grad for p in each.parameters()} == {False}]
