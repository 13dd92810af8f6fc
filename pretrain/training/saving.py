"""Writes a run's checkpoints: the routine ones on rank 0, and a last one on whichever rank meets a failure.

Training waits only while the state is copied to the host. A thread does the writing, one checkpoint at a time.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from backbones.loading import save_model
from data_utils.support.errors import UserError
from data_utils.support.files import locked
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress, RunRecord
from pretrain.storage.run_folder import RunFolder
from pretrain.training.step import Engine
from pretrain.training.stopping import Diverged

State = dict[str, dict[str, Tensor]]  # by the checkpoint's file


@dataclass
class Saver:
    folder: RunFolder
    record: RunRecord
    engine: Engine
    tokenizer: Tokenizer
    keep: int
    resumed: Checkpoint | None  # if it is in our folder
    _writing: Future[None] | None = None
    _copies: dict[tuple[str, str], Tensor] = field(
        default_factory=dict
    )  # kept, since fresh memory is slow to fill

    def save(self, progress: Progress, *, background: bool) -> None:
        self.wait()
        progress.metrics_bytes, progress.scaler = (
            self.folder.log_length(),
            self.engine.scaler.state_dict(),
        )
        if self.resumed and self.resumed.progress.step == progress.step:
            self.resumed.amend(progress)
        elif background:
            thread = ThreadPoolExecutor(1)
            self._writing = thread.submit(
                self._write, deepcopy(progress), self._on_the_host(self._state())
            )
            thread.shutdown(wait=False)
        else:
            self._write(progress, self._state())

    def wait(self, *, block: bool = True) -> None:
        """Let the checkpoint that is being written appear, and raise what went wrong with it."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def rescue(self, progress: Progress) -> None:
        """Save with no word to the other ranks, which may be gone. All hold the same state, so the first one writes."""
        self.folder.record()  # a node that cannot see the run's folder must not start one of its own
        with locked(self.folder.checkpoints):
            if progress.step not in [
                one.progress.step for one in checkpoint.whole(self.folder.checkpoints)
            ]:
                progress.metrics_bytes = self.folder.log_length(up_to=progress)
                progress.scaler = self.engine.scaler.state_dict()
                self._write(progress, self._state())

    def _state(self) -> State:
        return {
            checkpoint.ENCODER: self.engine.model.encoder.model.state_dict(),
            checkpoint.TASKS: self.engine.model.task_state(),
            checkpoint.OPTIMIZER: self.engine.optimizer.state(),
        }

    def _on_the_host(self, state: State) -> State:
        copied: State = {file: {} for file in state}
        by_address: dict[tuple[int, torch.Size], Tensor] = {}  # so that tied weights stay tied
        for file, tensors in state.items():
            for name, tensor in tensors.items():
                if (file, name) not in self._copies:
                    self._copies[file, name] = torch.empty(
                        tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda
                    )
                if (
                    address := (tensor.data_ptr(), tensor.shape)
                ) not in by_address or file != checkpoint.ENCODER:
                    by_address[address] = self._copies[file, name].copy_(tensor, non_blocking=True)
                copied[file][name] = by_address[address]
        if self.engine.world.device.type == "cuda":
            torch.cuda.synchronize()
        return copied

    def _write(self, progress: Progress, state: State) -> None:
        weights = [*state[checkpoint.ENCODER].values(), *state[checkpoint.TASKS].values()]
        if not all(tensor.isfinite().all() for tensor in weights):
            raise Diverged("the weights are not finite", progress.step)

        def fill(folder: Path) -> None:
            model = self.engine.model.encoder.model
            save_model(
                model, self.tokenizer, folder / checkpoint.ENCODER, state[checkpoint.ENCODER]
            )
            for file in (checkpoint.TASKS, checkpoint.OPTIMIZER):
                save_file(state[file], folder / file)

        try:
            Checkpoint.write(self.folder.checkpoints, progress, self.record, fill)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"the checkpoint of step {progress.step} could not be written: {error}\n"
                f"The earlier ones are untouched. Make room in {self.folder.path}, and run the same command again."
            ) from None
        checkpoint.prune(self.folder.checkpoints, progress.step, self.keep)
