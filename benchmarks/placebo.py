"""How often the default pipeline finds a difference where there is none.

    python benchmarks/placebo.py biomed/abstract-roles biomed/bc5cdr \\
        --corpus biomed/corpus/valid.jsonl --save runs/placebo

Each pair is a model, and that model after a few steps of `domain.yaml` at a negligible rate.
`--score-on` compares them on a small sample of a task's short rows. The pairs of one sample share
the untouched model's fine-tuning, and differ in the seed of their pretraining.
"""

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from sampling import sample_task

import pretrain
from data_utils.support.console import run_command, table

ROWS = {"train": 200, "dev": 100, "test": 300}
MOST_WORDS = 14
NEGLIGIBLE = {"train_tokens": 8192, "batch_size": 16, "seq_length": 64, "eval_rows": 16}


def gain_of_pair(task: Path, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    """The `gain` on the task's test set."""
    run = flags.save / f"{task.name}-seed{seed}"
    results = run / "glue/results.json"
    if not results.exists():
        places = {"init": flags.model, "train_data": flags.corpus, "score_on": [str(task)]}
        settings = {"save": str(run), "seed": seed, "lr": flags.lr, **NEGLIGIBLE, **places}
        pretrain.train(pretrain.load_settings("domain.yaml", **settings))
    gain: dict[str, Any] = json.loads(results.read_bytes())["extra_tasks"][task.name]["test"][
        "gain"
    ]
    return gain


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="+", type=Path, help="folders of JSON Lines or CoNLL")
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--lr", type=float, default=2e-5, help="of the pretraining")
    parser.add_argument("--samples", type=int, default=2, help="of each task")
    parser.add_argument("--pairs", type=int, default=5, help="on each sample")
    flags = parser.parse_args(arguments)

    rows, gains = [], []
    for folder, sample in product(flags.tasks, range(flags.samples)):
        target = flags.save / "tasks" / f"{folder.name}-{sample}"
        task = sample_task(folder, target, ROWS, sample, MOST_WORDS)
        for seed in range(1, flags.pairs + 1):
            gain = gain_of_pair(task, seed, flags)
            figures = [gain[key] for key in ("baseline", "mean", "low", "high")]
            cells = ["" if figure is None else f"{100 * figure:.1f}" for figure in figures]
            rows.append([task.name, seed, *cells, gain["verdict"]])
            gains.append(gain)
    print(table(["task", "seed", "baseline", "gain", "low", "high", "verdict"], rows))
    sizes = [100 * abs(gain["mean"] or 0) for gain in gains]
    print(f"\nSize of the gain: median {statistics.median(sizes):.2f}, largest {max(sizes):.2f}")
    print("Verdicts:", dict(Counter(gain["verdict"] for gain in gains)))


if __name__ == "__main__":
    raise SystemExit(run_command(main, None))
