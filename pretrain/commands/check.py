"""`check`: times a few real steps of each shape, and estimates the cost of the whole run."""

import logging
import time
from dataclasses import asdict, dataclass

from data_utils.support.console import table
from data_utils.support.options import format_count
from data_utils.support.ranks import rank
from pretrain.batching.corpora import check_paths
from pretrain.batching.data import log_passes, passes_over
from pretrain.commands.arguments import parse, print_json
from pretrain.commands.usage import command_parser
from pretrain.planning.loading import validate_settings
from pretrain.planning.plan import format_stages
from pretrain.planning.settings import Settings
from pretrain.training.setup import set_up

log = logging.getLogger(__name__)


@dataclass
class Estimate:
    device: str
    ranks: int
    precision: str
    attention: str
    tokens_per_s: float
    peak_memory_bytes: int  # Of one rank: on its GPU, or else resident.
    seconds: float  # To start, train, validate and export; not to prepare text or to fine-tune.
    passes: dict[str, float]  # By corpus.

    def __str__(self) -> str:
        minutes, seconds = divmod(round(self.seconds), 60)
        hours, minutes = divmod(minutes, 60)
        duration = f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"
        rows = [
            ["attention", self.attention],
            ["speed", f"{format_count(self.tokens_per_s)} tokens/s"],
            ["peak memory", f"{self.peak_memory_bytes / 1e9:.2f} GB a rank"],
            ["the whole run", duration],
        ]
        for name, count in self.passes.items():
            rows.append([f"passes over {name}", f"{count:.3g}" if count < 999 else f"{count:,.0f}"])
        return table(["device", f"{self.ranks} x {self.device}, {self.precision}"], rows, left=2)


def main(words: list[str]) -> None:
    parsed = parse(
        command_parser("check", "Try a run's steps; write nothing.", json_flag=True), words
    )
    estimate = check(validate_settings(parsed.values))
    if rank() != 0:
        return
    if parsed.options.json:
        print_json(asdict(estimate))
    else:
        print(estimate)


def check(settings: Settings) -> Estimate:
    """Time a few steps, and estimate the whole run. Under torchrun, every rank calls this."""
    check_paths(settings)
    began = time.perf_counter()
    # These import torch, which a mistake in the settings should not have to wait for.
    from backbones.device import device_name, peak_memory_bytes
    from pretrain.training.distributed import World
    from pretrain.training.timing import time_training, time_validations

    with World(settings).joined() as world:
        starting_s = time.perf_counter() - began
        run = set_up(settings, world=world)
        plan, data = run.plan, run.data
        log.info("%s", format_stages(run.spec.stages))
        log_passes(plan, data)

        began = time.perf_counter()
        engine = run.engine(world)
        # The last save and the export each cost about as much as loading the model.
        starting_s += 3 * (time.perf_counter() - began)
        training = time_training(engine, plan, data.batcher, workers=run.workers(world))
        validating_s = time_validations(engine, plan, data, run.settings)
        return Estimate(
            device=device_name(world.device),
            ranks=world.size,
            precision=engine.precision,
            attention=" and ".join(sorted(training.attention_paths)),
            tokens_per_s=round(plan.tokens / training.steps_s, 1),
            seconds=round(starting_s + training.warm_up_s + training.steps_s + validating_s, 1),
            peak_memory_bytes=world.all_reduce_max(peak_memory_bytes(world.device)),
            passes=passes_over(plan, data),
        )
