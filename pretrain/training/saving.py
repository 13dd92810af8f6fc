"""Writes a run's checkpoints: the routine ones on rank 0, and a last one on whichever rank meets a failure."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from backbones.loading import save_model
from data_utils.support.errors import UserError
from data_utils.support.files import locked
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint, Progress, RunRecord
from pretrain.storage.run_folder import RunFolder
from pretrain.training.step import Engine
from pretrain.training.stopping import Diverged


@dataclass
class Saver:
    folder: RunFolder
    record: RunRecord
    engine: Engine
    tokenizer: Tokenizer
    keep: int
    resumed: Checkpoint | None  # if it is in our folder

    def save(self, progress: Progress) -> None:
        progress.metrics_bytes, progress.scaler = self.folder.log_length(), self.engine.scaler.state_dict()
        if self.resumed and self.resumed.progress.step == progress.step:
            self.resumed.amend(progress)
        else:
            self._write(progress)
            checkpoint.prune(self.folder.checkpoints, progress.step, self.keep)

    def rescue(self, progress: Progress) -> None:
        """Save with no word to the other ranks, which may be gone. All hold the same state, so the first one writes."""
        self.folder.record()  # a node that cannot see the run's folder must not start one of its own
        with locked(self.folder.checkpoints):
            if progress.step not in [one.progress.step for one in checkpoint.whole(self.folder.checkpoints)]:
                progress.metrics_bytes = self.folder.log_length(up_to=progress)
                progress.scaler = self.engine.scaler.state_dict()
                self._write(progress)

    def _write(self, progress: Progress) -> None:
        model = self.engine.model
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise Diverged("the weights are not finite", progress.step)

        def fill(folder: Path) -> None:
            save_model(model.encoder.model, self.tokenizer, folder / checkpoint.ENCODER)
            save_file(model.task_state(), folder / checkpoint.TASKS)
            save_file(self.engine.optimizer.state(), folder / checkpoint.OPTIMIZER)

        try:
            Checkpoint.write(self.folder.checkpoints, progress, self.record, fill)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"the checkpoint of step {progress.step} could not be written: {error}\n"
                f"The earlier ones are untouched. Make room in {self.folder.path}, and run the same command again."
            ) from None
