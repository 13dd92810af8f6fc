"""Fine-tuning that tunes itself, against the best of a grid of rates and epochs.

    python benchmarks/auto.py biomed/chemprot biomed/bc5cdr --rows 900 --epochs 3,6,12 --save runs/a
    python benchmarks/auto.py stsb --data-dir glue_data --save runs/a

Both sides choose on dev. A task of your own is then compared on its test set, and a GLUE task on
dev, which favours the grid. The times are the CPU seconds of the trials. Finished trials are kept
in `--save`, so the command can be interrupted.
"""

import argparse
import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from data_utils.support.console import run_command, table
from glue_eval import evaluate, load_settings
from glue_eval.finetuning import worker
from glue_eval.tasks import TASKS


def sample_task(
    folder: Path, target: Path, rows: dict[str, int], seed: int = 0, most_words: int = 10**6
) -> Path:
    """Write a copy of a task with at most so many `rows` in each role. Returns its folder."""
    target.mkdir(parents=True, exist_ok=True)
    classes = set()
    for role in ("train", "dev", "test"):
        [file] = folder.glob(f"{role}.*")
        is_conll = file.suffix != ".jsonl"
        separator = "\n\n" if is_conll else "\n"
        records = file.read_text("utf-8").strip().split(separator)
        random.Random(seed).shuffle(records)
        sample = []
        for record in records:
            fields: dict = {"label": None} if is_conll else json.loads(record)
            words = record.splitlines() if is_conll else fields["text"].split()
            if len(words) <= most_words and (role == "train" or fields["label"] in classes):
                sample.append(record)
                classes.add(fields["label"])
            if len(sample) == rows.get(role):
                break
        (target / file.name).write_text(separator.join(sample) + "\n", "utf-8")
    return target


def fine_tune(save: Path, **settings: Any) -> tuple[dict[str, Any], float]:
    """The task's entry, and the seconds of all the trials in `save`."""
    with patch.object(worker, "clock", time.process_time):
        results = evaluate(load_settings(save=save, write_predictions=[], **settings))
    [entry] = (results["tasks"] | results["extra_tasks"]).values()
    records = [json.loads(file.read_bytes()) for file in save.glob("runs/*/result.json")]
    return entry, sum(record["seconds"] for record in records)


def compare(task: str, flags: argparse.Namespace) -> list[str]:
    """A row of the table."""
    name = Path(task).name + (f"-{flags.rows}" if flags.rows else "")
    save = flags.save / name
    settings: dict[str, Any] = {"model": flags.model, "seeds": flags.seeds}
    if task in TASKS:
        settings |= {"tasks": task, "data_dir": flags.data_dir}
    elif flags.rows:
        rows = {"train": flags.rows, "dev": flags.rows * 2 // 3}
        settings["extra_tasks"] = {name: sample_task(Path(task), save / "task", rows)}
    else:
        settings["extra_tasks"] = {name: task}

    grid = {
        epochs: fine_tune(save / f"grid-{epochs}", lr=flags.rates, max_epochs=epochs, **settings)
        for epochs in map(int, flags.epochs.split(","))
    }
    epochs = max(grid, key=lambda epochs: grid[epochs][0]["score"])
    best = grid[epochs][0]
    grid_seconds = sum(seconds for _, seconds in grid.values())
    auto, seconds = fine_tune(save / "auto", **settings)

    def cells(entry: dict[str, Any], epochs: float) -> list[str]:
        scores = [f"{100 * one['score']:.1f}" for one in (entry, entry.get("test")) if one]
        return [" / ".join(scores), f"{entry['lr']:g} x {epochs:.0f}"]

    times = [f"{grid_seconds:.0f}", f"{seconds / grid_seconds:.0%}"]
    return [name, *cells(best, epochs), *cells(auto, auto["curve"][-1]["epoch"]), *times]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="+", help="GLUE names, or folders of JSON Lines or CoNLL")
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--data-dir", help="the GLUE files (default: from the hub)")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rows", type=int, help="sample so many training rows of each folder")
    parser.add_argument("--rates", default="1e-4,3e-4,1e-3")
    parser.add_argument("--epochs", default="2,4,8")
    parser.add_argument("--seeds", default="1")
    flags = parser.parse_args(arguments)
    torch.set_num_threads(1)
    header = ["task", "grid: dev / test", "at", "auto: dev / test", "at", "grid's s", "auto's"]
    print(table(header, [compare(task, flags) for task in flags.tasks]))


if __name__ == "__main__":
    raise SystemExit(run_command(main, None))
