"""The time from the README's first command to its verdict, against stock transformers.

    python benchmarks/verdict.py biomed/corpus/train biomed/abstract-roles biomed/bc5cdr \\
        biomed/chemprot -- --seed 1

Flags after `--` go to our command. It runs first, with an empty cache. The stock side then trains
on as many tokens, as `run_mlm` does, and repeats each of our fine-tunings with `Trainer`: the same
rate, steps and validations. It is spared the validation of MLM, the copies of the best weights, the
metrics, TF-IDF and the report. Each side is one fresh process, with all the cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from auto import sample_task

import pretrain
from data_utils.support.console import run_command, table
from glue_eval import load_settings
from glue_eval.kinds import kind_of
from glue_eval.reading.data import load_data
from glue_eval.scoring.tuning import DEV_ROWS

STOCK = Path(__file__).with_name("verdict_stock.py")
MOST_WORDS = 25  # Of a sampled row.


def timed(command: Sequence[object], model: Path, cache: Path) -> list[float]:
    """The seconds until the command has written `model`, those after that, and their sum."""
    began = time.time()
    environment = os.environ | {"PRETRAIN_CACHE": str(cache), "HF_DATASETS_CACHE": str(cache)}
    words = [sys.executable, *map(str, command)]
    subprocess.run(words, env=environment, check=True, stdout=sys.stderr)
    ended, saved = time.time(), (model / "model.safetensors").stat().st_mtime
    return [saved - began, ended - saved, ended - began]


def work_of(run: Path, tasks: Sequence[Path]) -> dict[str, Any]:
    """What a finished run did, for the stock side to repeat."""
    results = json.loads((run / "glue/results.json").read_bytes())
    trials = []
    for file in sorted(run.glob("glue/runs/*/result.json")):
        record = json.loads(file.read_bytes())
        inputs, progress = record["inputs"], record["progress"]
        trial = {key: inputs[key] for key in ("task", "lr", "batch_size", "seed")}
        trial["adapted"] = inputs["model"] == results["model"]["sha256"]
        trial["steps"] = progress["steps"]
        trial["interval"] = progress["validations"][0]["step"] if progress["validations"] else None
        trials.append(trial)

    rows = {}
    for name, data in load_data(load_settings(extra_tasks=tasks)).items():
        kind = kind_of(data.task)
        splits = {"train": data.train, "dev": data.dev[name].scored, "test": data.scored_test}
        rows[name] = {"kind": kind.name, "classes": kind.labels} | {
            role: {"texts": split.texts, "labels": split.labels}
            for role, split in splits.items()
            if split
        }
    tokens = max(line["tokens"] for line in pretrain.metrics(run))
    return {"tokens": tokens, "trials": trials, "tasks": rows, "search_rows": DEV_ROWS}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="JSON Lines with a `text` field, or their folder")
    parser.add_argument("tasks", nargs="+", type=Path, help="for classification or tagging")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rows", type=int, help="sample so many short rows of each set")
    dashes = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parser.parse_args(arguments[:dashes])

    with tempfile.TemporaryDirectory() as name:
        scratch, tasks = Path(name), flags.tasks
        if flags.rows:
            rows = dict.fromkeys(("train", "dev", "test"), flags.rows)
            tasks = [sample_task(one, scratch / one.name, rows, 0, MOST_WORDS) for one in tasks]
        run = scratch / "ours"
        command = ["-m", "pretrain", "--config", "domain.yaml", "--init", flags.model]
        command += ["--train-data", flags.corpus, "--score-on", *tasks, "--save", run]
        ours = timed([*command, *arguments[dashes + 1 :]], run / "model", scratch / "cache")

        work: dict = work_of(run, tasks) | {"model": flags.model, "corpus": str(flags.corpus)}
        (scratch / "work.json").write_text(json.dumps(work), "utf-8")
        command = [STOCK, scratch / "work.json", scratch / "stock"]
        stock = timed(command, scratch / "stock", scratch / "cache")

    steps = sum(trial["steps"] for trial in work["trials"])
    print(f"{work['tokens']:,} tokens, then {len(work['trials'])} trials of {steps:,} steps in all")
    parts = zip(("start to model", "model to verdict", "all"), stock, ours, strict=True)
    lines = [[part, f"{a:.1f}", f"{b:.1f}", f"{b / a:.0%}"] for part, a, b in parts]
    print(table(["seconds", "stock", "ours", "share"], lines))


if __name__ == "__main__":
    raise SystemExit(run_command(main, None))
