"""What each task learns: train on some of a corpus's files, and score on each of the others apart.

    python benchmarks/tasks.py corpus/enwiki/AA --held-out 8 --save runs/tasks [the trainer's flags]

The last files are held out. They share no document, so the spread of the gain among them gives its
standard error. With --shuffled, every document's sentences are in a random order: a control, in
which no order can be learnt.
"""

import argparse
import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

from data_utils.support.console import table
from pretrain import cli
from pretrain.text.documents import Corpus, Document

STORED = Corpus.document_at


@cache
def shuffled(corpus: Corpus, index: int) -> Document:
    document = STORED(corpus, index)
    sentences = np.split(np.arange(len(document)), document.sentence_starts(1, len(document)))
    order = np.concatenate(
        [sentences[i] for i in np.random.default_rng(document.key).permutation(len(sentences))]
    )
    return replace(document, tokens=document.tokens[order], flags=document.flags[order])


def summary(run: Path) -> str:
    lines = [
        json.loads(line)
        for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    ]
    first, last = (
        [line["metrics"] for line in lines if line["split"] == "valid" and line["step"] == step]
        for step in (0, lines[-1]["step"])
    )
    rows = []
    for task in dict.fromkeys(task for scores in last for task in scores):
        found = [scores[task] for scores in last if task in scores]
        values, baselines = np.array([[score["value"], score["baseline"]] for score in found]).T
        gains = baselines - values if found[0]["lower_is_better"] else values - baselines
        error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else np.nan
        before = np.mean([scores[task]["value"] for scores in first if task in scores])
        figures = (baselines.mean(), before, values.mean(), gains.mean(), error)
        rows.append([task, found[0]["metric"], *(f"{figure:.3f}" for figure in figures)])
    return table(
        ["task", "metric", "baseline", "before", "after", "gain", "standard error"], rows, left=2
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", type=Path, help="a folder of files")
    parser.add_argument(
        "--held-out", type=int, default=8, help="how many of them are not trained on"
    )
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--shuffled", action="store_true")
    ours, flags = parser.parse_known_args()
    files = sorted(ours.corpus.iterdir())
    sets = json.dumps({file.name: str(file) for file in files[-ours.held_out :]})
    data = ["--train-data", *map(str, files[: -ours.held_out]), "--valid-data", sets]
    with mock.patch.object(Corpus, "document_at", shuffled) if ours.shuffled else nullcontext():
        status = cli.main([*data, "--save", str(ours.save), "--num-workers", "0", *flags])
    if not status:
        print(summary(ours.save))
    return status


if __name__ == "__main__":
    sys.exit(main())
