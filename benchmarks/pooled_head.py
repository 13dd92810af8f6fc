"""Compares an embedder's head in the harness with transformers' usual one, on one seed.

python benchmarks/pooled_head.py --train DATA/intents/banking77/train.csv --per-class 5 2 15 \
    --model sentence-transformers/all-MiniLM-L6-v2 --save runs/heads

The training file gives the train, dev and test rows. The usual head is that of a copy of the model
with no sentence-transformers files. A plain encoder is compared with a copy that pools by the mean.
"""

import argparse
import json
import random
import shutil
import time
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path

from backbones import sentence
from backbones.folders import MODULES, write_files
from backbones.model_folder import ModelFolder
from data_utils.labelled.task import read_task
from data_utils.labelled.writing import write_rows
from data_utils.readers.options import ExtraTask
from glue_eval import evaluate, load_settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--per-class", type=int, nargs=3, required=True, help="train, dev, test")
    parser.add_argument("--model", required=True)
    parser.add_argument("--lr", default="auto")
    parser.add_argument("--save", type=Path, required=True)
    options = parser.parse_args()

    split = read_task({"train": options.train}, ExtraTask(train=str(options.train))).splits["train"]
    by_class = defaultdict(list)
    for row in random.Random(1).sample(range(len(split.texts)), len(split.texts)):
        by_class[split.labels[row]].append(split.records[row])
    task = options.save / "task"
    task.mkdir(parents=True, exist_ok=True)
    bounds = pairwise(accumulate(reversed(options.per_class), initial=0))
    for role, (start, stop) in zip(("test", "dev", "train"), bounds, strict=True):
        rows = [row for own in by_class.values() for row in own[start:stop]]
        write_rows(task / f"{role}.jsonl", rows)

    source = ModelFolder.open(options.model)
    for head in ("pooled", "usual"):
        model = shutil.copytree(source.path, options.save / head / "start", dirs_exist_ok=True)
        if head == "usual":
            (model / MODULES).unlink(missing_ok=True)
        elif source.kind != "embedder":
            write_files(model, sentence.as_embedder({}, source.read_config().hidden_size, 128))
        values = {"model": model, "save": model.parent, "lr": options.lr, "seeds": [1]}
        began = time.process_time()
        results = evaluate(load_settings(tasks=[], extra_tasks=[task], **values))
        test = results["extra_tasks"]["task"]["test"]
        figures = {"head": head, **test["metrics"], "lr": test["lr"], "rows": test["train_rows"]}
        print(json.dumps(figures | {"cpu_seconds": round(time.process_time() - began)}), flush=True)


if __name__ == "__main__":
    main()
