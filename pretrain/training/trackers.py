"""TensorBoard and Weights & Biases. Each gets the numbers of every line of metrics.jsonl."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from data_utils.support.errors import UserError
from pretrain.planning.settings import RunSettings
from pretrain.storage.metrics import Line

Tracker = Callable[[Line], object]
SCALAR_KEYS = ("lr", "grad_norm", "fill", "tokens_per_s", "data_wait", "tokens")


def check_installed(settings: RunSettings) -> None:
    wanted = {"tensorboard": settings.tensorboard, "wandb": settings.wandb_project}
    for package, is_wanted in wanted.items():
        if is_wanted and not find_spec(package):
            raise UserError(f"logging to {package} needs its package: pip install {package}")


@contextmanager
def open_trackers(
    settings: RunSettings, folder: Path, run_id: str, step: int
) -> Iterator[list[Tracker]]:
    """Yield the trackers of a run that resumes at `step`."""
    trackers = []
    with ExitStack() as stack:
        if settings.tensorboard:
            trackers.append(stack.enter_context(_tensorboard(folder / "tensorboard", step)))
        if settings.wandb_project:
            trackers.append(stack.enter_context(_wandb(settings, folder, run_id)))
        yield trackers


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter  # The package is optional.

    def track(line: Line) -> None:
        for name, value in _scalars(line).items():
            writer.add_scalar(name, value, line["step"])

    # Purging hides what a killed attempt logged after its last checkpoint.
    with SummaryWriter(str(folder), purge_step=step + 1 if step else 0) as writer:
        yield track


@contextmanager
def _wandb(settings: RunSettings, folder: Path, run_id: str) -> Iterator[Tracker]:
    import wandb  # The package is optional.

    try:
        run = wandb.init(
            project=settings.wandb_project, name=folder.name, dir=folder, id=run_id, resume="allow"
        )
    except wandb.errors.Error as error:
        raise UserError(
            f"Weights & Biases: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with run:
        run.config.update(settings.model_dump(), allow_val_change=True)
        # Its own counter of steps cannot go back to a checkpoint's, so the charts use ours.
        run.define_metric("*", step_metric="step")
        yield lambda line: run.log(_scalars(line) | {"step": line["step"]})


def _scalars(line: Line) -> dict[str, float]:
    """Return a line's numbers under names such as `train/loss/mlm` and `valid/SET/accuracy/so`."""
    prefix = f"{line['split']}/{line['set']}" if "set" in line else line["split"]
    values = {f"loss/{task}": loss for task, loss in line["loss"].items()}
    for task, score in line.get("metrics", {}).items():
        values[f"{score['metric']}/{task}"] = score["value"]
    values |= {name: line.get(name) for name in SCALAR_KEYS}
    return {f"{prefix}/{name}": value for name, value in values.items() if value is not None}
