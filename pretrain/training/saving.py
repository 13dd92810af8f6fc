"""Writes a run's checkpoints: the routine ones on rank 0, and a last one on a rank that fails.

Training waits only while the state is copied to the host. A thread then writes it, one checkpoint
at a time.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from backbones.loading import save_model
from data_utils.support.errors import UserError
from data_utils.support.files import locked
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.planning.spec import RunSpec
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress
from pretrain.storage.run_folder import RunFolder
from pretrain.training.step import Engine
from pretrain.training.stopping import Diverged

State = dict[str, dict[str, Tensor]]  # By the checkpoint's file, and then by the tensor's name.


@dataclass
class Saver:
    folder: RunFolder
    spec: RunSpec
    engine: Engine
    tokenizer: Tokenizer
    keep: int
    resumed: Checkpoint | None  # The checkpoint that the run resumed from, if it is in `folder`.

    def __post_init__(self) -> None:
        self._writing: Future[None] | None = None
        self._last_saved: Progress | None = None
        # The buffers are reused between saves, because newly allocated memory is slow to fill.
        self._host_copies: dict[tuple[str, str], Tensor] = {}

    def save(self, progress: Progress, *, background: bool) -> None:
        self.wait()
        progress.metrics_bytes = self.folder.log_length()
        progress.scaler = self.engine.scaler.state_dict()
        if progress == self._last_saved:  # The run stops right after a routine save.
            return
        progress = self._last_saved = deepcopy(progress)
        if self.resumed and self.resumed.progress.step == progress.step:
            self.resumed.amend(progress)
        elif background:
            thread = ThreadPoolExecutor(1)
            self._writing = thread.submit(self._write, progress, self._copy_to_host(self._state()))
            thread.shutdown(wait=False)
        else:
            self._write(progress, self._state())

    def wait(self, *, block: bool = True) -> None:
        """Wait for the checkpoint that is being written, and raise its error if it has one."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def save_after_error(self, progress: Progress) -> None:
        """Save without coordinating with the other ranks, which may have exited.

        All ranks hold the same state, so the first one to get here writes it.
        """
        # This raises on a node that cannot see the run's folder, which must not start another.
        self.folder.spec()
        with locked(self.folder.checkpoints):
            saved = checkpoint.list_valid_checkpoints(self.folder.checkpoints)
            if all(other.progress.step != progress.step for other in saved):
                progress.metrics_bytes = self.folder.log_length(up_to=progress)
                progress.scaler = self.engine.scaler.state_dict()
                self._write(progress, self._state())

    def _state(self) -> State:
        return {
            checkpoint.ENCODER: self.engine.model.encoder.model.state_dict(),
            checkpoint.TASKS: self.engine.model.task_state(),
            checkpoint.OPTIMIZER: self.engine.optimizer.state(),
        }

    def _copy_to_host(self, state: State) -> State:
        """Return a copy of the state that training does not change.

        It is not pinned, because torch rounds pinned memory up to powers of two.
        """
        copied: State = {file: {} for file in state}
        by_address: dict[tuple[int, torch.Size], Tensor] = {}
        for file, tensors in state.items():
            for name, tensor in tensors.items():
                address = (tensor.data_ptr(), tensor.shape)
                is_tied = file == checkpoint.ENCODER and address in by_address
                if not is_tied:
                    if (file, name) not in self._host_copies:
                        empty = torch.empty(tensor.shape, dtype=tensor.dtype)
                        self._host_copies[file, name] = empty
                    by_address[address] = self._host_copies[file, name].copy_(tensor)
                copied[file][name] = by_address[address]
        return copied

    def _write(self, progress: Progress, state: State) -> None:
        weights = [*state[checkpoint.ENCODER].values(), *state[checkpoint.TASKS].values()]
        if not all(tensor.isfinite().all() for tensor in weights):
            raise Diverged("the weights are not finite", progress.step)

        def fill(draft: Path) -> None:
            model = self.engine.model.encoder.model
            save_model(model, self.tokenizer, draft / checkpoint.ENCODER, state[checkpoint.ENCODER])
            for file in (checkpoint.TASKS, checkpoint.OPTIMIZER):
                save_file(state[file], draft / file)

        try:
            Checkpoint.write(self.folder.checkpoints, progress, self.spec, fill)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"the checkpoint of step {progress.step} could not be written: {error}\n"
                f"The earlier ones are untouched. Free some space in {self.folder.path}, "
                "and run the same command again."
            ) from None
        checkpoint.prune(self.folder.checkpoints, progress.step, self.keep)
