"""Compares ways to use unlabelled text for tagging, on BC5CDR with 200 labelled sentences.

python benchmarks/few_tags.py --data DATA/biomed/bc5cdr --init MODEL --save runs/tags

The rest of the training file is the unlabelled text, and 1,000 sentences of the dev file are
scored. Each method prints a JSON line, with its F1 and its CPU seconds:

    staged   `--labels` with its defaults
    labels   the same, with no unlabelled text
    alone    fine-tuning on the labels, for as many steps as all of those stages
    mlm      one pass of MLM over the unlabelled text, and then `--labels` without that text
    summed   one stage of as many steps, on the labels and on pseudo-labels from frozen vectors
"""

import argparse
import json
import math
import random
import time
from pathlib import Path
from typing import Any

import pretrain
from data_utils.labelled.splits import Split, TaskData
from glue_eval.config import load_settings
from glue_eval.finetuning.frozen import FrozenReference
from glue_eval.reading.data import load_data
from glue_eval.scoring.trials import Trial
from pretrain.storage.run_folder import RunFolder
from pretrain.workflows import fine_tuned_task as recipe
from pretrain.workflows.pseudo_tags import TEMPERATURE, pseudo_tags

LABELLED, SCORED = 200, 1000
METHODS = ("staged", "labels", "alone", "mlm", "summed")


def write(path: Path, records: list) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def train(method: str, values: dict) -> Path:
    """Train a tagger by one of the methods, and return its folder."""
    save = Path(values["save"])
    if method == "mlm":
        own = {key: values[key] for key in ("init", "train_data", "seed")}
        own |= {"passes": 1, "batch_size": 5, "seq_length": 128, "lr": "auto", "split": "100,0"}
        adapted = pretrain.train(pretrain.load_settings(save=f"{save}-encoder", **own))
        values = values | {"init": str(adapted)}
    if method in ("labels", "mlm"):
        values = values | {"unlabelled_tokens": 0}
    settings = pretrain.load_settings("classify.yaml", **values)
    if method in ("staged", "labels", "mlm"):
        return pretrain.train(settings)

    run = recipe.FineTunedTask(settings, RunFolder(save))
    rows = labels = recipe.joined(run.train, run.held_out)
    replayed = recipe.LABEL_REPEATS * run.data.train_rows
    steps = run.label_steps(run.train) + recipe.LAST_STAGE_STEPS * run.label_steps(labels)
    steps = math.ceil(steps + (len(run.unlabelled) + replayed) / run.batch_size)
    if method == "summed":
        pool = Split([], list(run.unlabelled), [])
        logits = FrozenReference(run.data, run.start.path, run.worker.device).linear(pool)
        # The linear model is not overconfident, so its logits must not be softened.
        tags = pseudo_tags(run.kind, labels, pool.texts, TEMPERATURE * logits)
        repeats = (steps * run.batch_size - len(tags)) // len(labels.texts)
        rows = recipe.joined(Split([], pool.texts, tags), *[labels] * repeats)
    trial = Trial(TaskData(run.data.task, rows), run.lr, run.batch_size, settings.seed, steps=steps)
    run.worker.train(trial, save)
    return save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--init", required=True)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seed", type=int, default=2, help="chooses the labelled sentences too")
    options = parser.parse_args()

    [data] = load_data(load_settings(tasks=[], extra_tasks=[options.data])).values()
    assert data.train
    [dev] = data.dev.values()
    scored = dev.scored.take(random.Random(0).sample(range(len(dev.scored.texts)), SCORED))
    records = random.Random(options.seed).sample(list(data.train.records), data.train_rows)
    texts = [{"text": " ".join(record["tokens"])} for record in records[LABELLED:]]
    options.save.mkdir(parents=True, exist_ok=True)
    values = {"init": options.init, "seed": options.seed}
    values["labels"] = write(options.save / "labels.jsonl", records[:LABELLED])
    values["train_data"] = write(options.save / "unlabelled.jsonl", texts)

    for method in options.methods:
        began = time.process_time()
        model = train(method, values | {"save": str(options.save / method)})
        seconds = round(time.process_time() - began)
        tagger: Any = pretrain.load_predictor(model)
        answers = tagger.kind.decode(tagger.outputs(scored.texts), scored.texts)
        f1 = round(100 * tagger.kind.rate(scored, answers), 1)
        print(json.dumps({"method": method, "f1": f1, "cpu_seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
