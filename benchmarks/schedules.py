"""ERNIE 2.0's claim: does its continual schedule beat the others, and MLM alone, on real tasks?

    python benchmarks/schedules.py BEIR/scifact biomed/chemprot biomed/bc5cdr --save runs/schedules

All variants train for the same tokens on the search collection's documents. Each is then scored on
search as it is, and on each task after fine-tuning on 100 and on 1,000 labelled rows.

The variants are MLM alone, and MLM with `tdr`, `sd` and `ict` under three schedules. Intervals are
Welch's, over three seeds of both pretraining and fine-tuning, and do not cover the choice of rows.
"""

import argparse
import json
import random
import shutil
import statistics
from pathlib import Path
from typing import Any

from sampling import sample_task
from scipy import stats

from data_utils.support.console import run_command, table
from pretrain.workflows.study import Study, run_study

# There is one task from each of the paper's three families: words, structure and meaning.
BASE = {"modes": "mlm,tdr,sd,ict", "always_mlm": True, "masking": "word", "split": "97,3"}
SHAPE = {"batch_size": 32, "seq_length": 128, "lr": 1e-3, "warmup": 0.06, "eval_rows": 64}
VARIANTS: dict[str, dict[str, Any] | None] = {
    "mlm": {"modes": "mlm"},
    "sum": {"schedule": "sum"},
    "sequential": {"schedule": "sequential"},
    "continual": {"schedule": "continual"},
}
# These settings, by the number of labelled rows, are the same for every variant.
FINE_TUNING = {
    100: {"max_epochs": 20, "batch_size": 16, "val_interval": 70},
    1000: {"max_epochs": 6, "batch_size": 32, "val_interval": 96},
}
SCORED_ROWS = {"dev": 200, "test": 1000}
DOCUMENTS = 1500


def sample_collection(folder: Path, target: Path) -> Path:
    """Write a copy with the test queries, the documents that they judge, and random others."""
    (target / "qrels").mkdir(parents=True, exist_ok=True)
    for name in ("queries.jsonl", "qrels/test.tsv"):
        shutil.copyfile(folder / name, target / name)
    judgements = (folder / "qrels/test.tsv").read_text("utf-8").splitlines()
    judged = {line.split("\t")[1] for line in judgements}
    documents = (folder / "corpus.jsonl").read_text("utf-8").strip().split("\n")
    random.Random(0).shuffle(documents)
    documents.sort(key=lambda line: json.loads(line)["_id"] not in judged)
    (target / "corpus.jsonl").write_text("\n".join(documents[:DOCUMENTS]) + "\n", "utf-8")
    return target


def study_of(flags: argparse.Namespace) -> Study:
    samples = flags.save / "tasks"
    tasks = [sample_collection(flags.collection, samples / "search")]
    task_settings = {}
    for folder in flags.tasks:
        for rows, settings in FINE_TUNING.items():
            name = f"{folder.name}-{rows}"
            tasks.append(sample_task(folder, samples / name, {"train": rows, **SCORED_ROWS}))
            task_settings[name] = settings
    own = {"init": flags.init, "train_data": str(flags.collection), "train_tokens": flags.tokens}
    glue = {"extra_tasks": list(map(str, tasks)), "lr": 1e-3, "task_settings": task_settings}
    return Study(
        base=BASE | SHAPE | own,
        variants=VARIANTS,
        seeds=flags.seeds,
        save=str(flags.save / "study"),
        glue=glue,
    )


def difference(ours: list[float], theirs: list[float]) -> str:
    """The difference of the means, with Welch's 95% interval over the seeds."""
    low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    mean = statistics.mean(ours) - statistics.mean(theirs)
    return f"{100 * mean:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collection", type=Path, help="a folder in BEIR's layout")
    parser.add_argument("tasks", type=Path, nargs="+", help="folders of JSON Lines or CoNLL")
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--init", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tokens", type=int, default=192 * 32 * 128, help="for each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    flags = parser.parse_args(arguments)
    print(run_study(study_of(flags), {}))

    samples = json.loads((flags.save / "study/comparison.json").read_bytes())["samples"]
    columns = ["search score", *(one for one in samples["mlm"] if one.endswith("test score"))]
    pairs = [(name, "mlm") for name in VARIANTS if name != "mlm"]
    pairs += [("continual", "sum"), ("continual", "sequential")]
    rows = []
    for ours, theirs in pairs:
        cells = [difference(samples[ours][one], samples[theirs][one]) for one in columns]
        rows.append([f"{ours} less {theirs}", *cells])
    print(table(["", *columns], rows))


if __name__ == "__main__":
    raise SystemExit(run_command(main, None))
