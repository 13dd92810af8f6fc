"""Score the served search after each recipe, on folders in BEIR's layout.

python benchmarks/search.py --data scifact cranfield --init MODEL --save runs/search
python benchmarks/search.py --data cranfield --init MODEL --save runs/tasks \
    --recipes mlm ict crop rank mixture staged words --tokens 300k --seeds 1 2
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import pretrain
from data_utils.support import console
from data_utils.support.console import table

SMALL_STEPS = {"lr": 1e-3, "batch_size": 32, "seq_length": 128}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "project": {"modes": "project"},
    **{task: {"modes": task, **SMALL_STEPS} for task in ("mlm", "ict", "crop", "rank", "words")},
    "mixture": {"modes": "ict,crop,rank", **SMALL_STEPS},
    "staged": {"modes": "crop,ict,rank", "schedule": "continual", **SMALL_STEPS},
}
COLUMNS = ["Start", "Result", "Gain", "Low", "High", "BM25", "Start, dense", "Result, dense"]


def measure(data: Path, save: Path, settings: dict[str, Any]) -> list[float]:
    """Trains, and returns the figures of `COLUMNS` on the test queries."""
    given = {"train_data": str(data), "score_on": str(data), "save": str(save), **settings}
    pretrain.train(pretrain.load_settings("search.yaml", **given))
    entry = json.loads((save / "glue" / "results.json").read_bytes())["extra_tasks"][data.name]
    entry = entry.get("test", entry)
    start, gain = entry["baseline"], entry["gain"]
    scores = [start["score"], entry["score"], gain["mean"], gain["low"], gain["high"]]
    scores += [entry["references"]["bm25"], start["references"]["dense"]]
    return [100 * score for score in [*scores, entry["references"]["dense"]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--init", required=True)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["default"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", help="the budget of every run (the recipe's own)")
    parser.add_argument("--teacher", help="an embedder or a cross-encoder")
    options = parser.parse_args()
    given = {"init": options.init, "train_tokens": options.tokens, "teacher": options.teacher}
    common = {key: value for key, value in given.items() if value}
    rows = []
    for data in options.data:
        for recipe in options.recipes:
            began = time.process_time()
            runs = [
                measure(
                    data,
                    options.save / f"{data.name}-{recipe}-{seed}",
                    RECIPES[recipe] | common | {"seed": seed},
                )
                for seed in options.seeds
            ]
            means = [f"{statistics.fmean(column):.1f}" for column in zip(*runs, strict=True)]
            seeds = " ".join(f"{run[1]:.1f}" for run in runs)
            seconds = (time.process_time() - began) / len(runs)
            rows.append([data.name, recipe, *means, seeds, f"{seconds:.0f}"])
            print(*rows[-1], flush=True)
    print(table(["Data", "Recipe", *COLUMNS, "By seed", "CPU seconds"], rows, left=2))


if __name__ == "__main__":
    console.owns_process = True  # Tune malloc, as the command line does.
    main()
