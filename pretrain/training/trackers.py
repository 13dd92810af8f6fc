"""TensorBoard and Weights & Biases. Each gets the numbers of every line of metrics.jsonl."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from data_utils.support.errors import UserError
from pretrain.planning.settings import Settings
from pretrain.storage.history import Line


def check_installed(settings: Settings) -> None:
    for package, wanted in (
        ("tensorboard", settings.tensorboard),
        ("wandb", settings.wandb_project),
    ):
        if wanted and not find_spec(package):
            raise UserError(f"logging to {package} needs its package: pip install {package}")


def scalars(line: Line) -> dict[str, float]:
    prefix = "/".join(filter(None, [line["split"], line.get("set")]))
    values = {f"loss/{task}": loss for task, loss in line["loss"].items()}
    values |= {
        f"{score['metric']}/{task}": score["value"]
        for task, score in line.get("metrics", {}).items()
    }
    values |= {
        key: line.get(key)
        for key in ("lr", "grad_norm", "fill", "tokens_per_s", "data_wait", "tokens")
    }
    return {f"{prefix}/{key}": value for key, value in values.items() if value is not None}


@contextmanager
def open_trackers(
    settings: Settings, folder: Path, run_id: str, step: int
) -> Iterator[list[Callable[[Line], object]]]:
    """The trackers of a run that goes on from `step`."""
    trackers: list[Callable[[Line], object]] = []
    with ExitStack() as stack:
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # purge_step hides what a killed attempt logged after its last checkpoint.
            writer = stack.enter_context(
                SummaryWriter(str(folder / "tensorboard"), purge_step=step + (step > 0))
            )

            def to_tensorboard(line: Line) -> None:
                for name, value in scalars(line).items():
                    writer.add_scalar(name, value, line["step"])

            trackers.append(to_tensorboard)
        if settings.wandb_project:
            import wandb

            try:
                run = wandb.init(
                    project=settings.wandb_project,
                    name=folder.name,
                    dir=folder,
                    id=run_id,
                    resume="allow",
                )
            except wandb.errors.Error as error:
                raise UserError(
                    f"Weights & Biases: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
                ) from None
            stack.enter_context(run)
            run.config.update(settings.model_dump(), allow_val_change=True)
            run.define_metric(
                "*", step_metric="step"
            )  # its own counter cannot go back to a checkpoint's step
            trackers.append(lambda line: run.log(scalars(line) | {"step": line["step"]}))
        yield trackers
