"""Measures `predict --min-accuracy` and `review`, and prints a JSON line for each sample.

python benchmarks/using.py accept --data DATA --save runs/use --cases clinc150-10 --test
python benchmarks/using.py unknown --data DATA --save runs/use --test
python benchmarks/using.py wrong --data DATA --save runs/use --seeds 1 2 3 -- --unlabelled-tokens 0
python benchmarks/using.py choose --data DATA --save runs/use --cases banking77-10 roles --test

accept   The share and the accuracy of the rows accepted at 95%, and of any out-of-scope rows.
unknown  The AUROC of `confidence` for 27 classes that are in neither the labels nor the text.
wrong    5% of the labels are changed, at random or to the most similar class. How many of those are
         among the first 1.3 times as many rows of the sheet?
choose   The accuracy from labels that `review` chose in two rounds, and from random ones.

Models are scored on a part of the training file, or with --test on the test file. A run that is
already in its folder is reused. Arguments after -- go to each training run.
"""

import argparse
import csv
import json
import random
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from few_labels import CASES, START, Case, Rows, draw, write
from sklearn.metrics import roc_auc_score

from pretrain.cli import main as command_line

ACCURACY = 0.95
UNKNOWN_CLASSES = 27
WRONG_SHARE, LIST_FACTOR = 0.05, 1.3
Figures = dict[str, float | None]


def command(*words: object) -> int:
    with redirect_stdout(sys.stderr):
        return command_line(list(map(str, words)))


def output_of(*words: object, to: Path) -> list[dict[str, str]]:
    """Run a command that writes a CSV file, and return its rows. A refusal gives none."""
    if command(*words, "--to", to):
        return []
    with to.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def train(folder: Path, labelled: Rows, pool: list[str], options: argparse.Namespace) -> Path:
    run = folder / "run"
    if not (run / "verdict.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rows = [*labelled, *((text, "") for text in pool)]
        sheet = write(folder / "sheet.csv", ["text", "label"], rows)
        if command("--labels", sheet, "--save", run, *options.flags):
            sys.exit("The run failed")
    return run


def predict(run: Path, rows: Rows, *flags: object) -> list[dict[str, str]]:
    file = write(run.parent / "asked.csv", ["text", "label"], rows)
    return output_of("predict", run, file, *flags, to=run.parent / "answers.csv")


def accuracy(answers: list[dict[str, str]]) -> float | None:
    right = [row["prediction"] == row["label"] for row in answers]
    return sum(right) / len(right) if right else None


def accept(case: Case, seed: int, folder: Path, options: argparse.Namespace) -> Figures:
    labelled, pool, scored = draw(case, seed, options)
    run = train(folder, labelled, pool, options)
    strangers, file = [], options.data / case.folder / "out_of_scope.csv"
    if options.test and file.exists():
        with file.open(encoding="utf-8", newline="") as stream:
            strangers = [(row["text"], "") for row in csv.DictReader(stream)]
    answers = predict(run, scored + strangers, "--min-accuracy", ACCURACY)
    accepted = [row for row in answers if row["accepted"] == "True"]
    in_scope = [row for row in accepted if row["label"]]
    refused = 1 - (len(accepted) - len(in_scope)) / len(strangers) if strangers else None
    verdict = json.loads((run / "verdict.json").read_bytes())
    return {
        "accuracy": accuracy((answers or predict(run, scored))[: len(scored)]),
        "stated_low": verdict["low"],
        "stated_high": verdict["high"],
        "stated_share": verdict["accepted_share"],
        "accepted_share": len(in_scope) / len(scored),
        "accepted_accuracy": accuracy(in_scope),
        "out_of_scope_refused": refused,
    }


def unknown(case: Case, seed: int, folder: Path, options: argparse.Namespace) -> Figures:
    everything, _, scored = draw(case._replace(per_class=0, labels=sys.maxsize), seed, options)
    names = sorted({label for _, label in everything})
    known = sorted(random.Random(seed).sample(names, len(names) - UNKNOWN_CLASSES))
    by_class = [[row for row in everything if row[1] == name] for name in known]
    labelled = [row for rows in by_class for row in rows[: case.per_class]]
    pool = [text for rows in by_class for text, _ in rows[case.per_class :]]
    answers = predict(train(folder, labelled, pool, options), scored)
    is_known = [row["label"] in known for row in answers]
    return {"auroc": roc_auc_score(is_known, [float(row["confidence"]) for row in answers])}


def wrong(case: Case, seed: int, folder: Path, options: argparse.Namespace) -> Figures:
    from sentence_transformers import SentenceTransformer

    labelled, pool, _ = draw(case, seed, options)
    texts, labels = map(np.array, zip(*labelled, strict=True))
    names, rng = sorted(set(labels.tolist())), random.Random(seed)
    vectors = SentenceTransformer(START).encode(texts.tolist())
    means = np.array([vectors[labels == name].mean(0) for name in names])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    nearest = (means @ means.T - np.eye(len(names))).argmax(1)
    changes = {
        "random": lambda label: rng.choice([name for name in names if name != label]),
        "similar": lambda label: names[nearest[names.index(label)]],
    }
    figures: Figures = {}
    for kind, change in changes.items():
        changed = {text for text, _ in rng.sample(labelled, round(WRONG_SHARE * len(labelled)))}
        rows = [(text, change(label) if text in changed else label) for text, label in labelled]
        run = train(folder / kind, rows, pool, options)
        # The checks do not depend on the trained model, so a smaller one may stand in for it.
        sheet = output_of("review", run, "--init", START, to=folder / kind / "review.csv")
        checks = [row["text"] for row in sheet if row["reason"] == "check"]
        found = changed.intersection(checks[: round(LIST_FACTOR * len(changed))])
        figures |= {kind: len(found) / len(changed), f"{kind}_listed": len(checks)}
        figures[f"{kind}_in_sheet"] = len(changed.intersection(checks)) / len(changed)
    return figures


def choose(case: Case, seed: int, folder: Path, options: argparse.Namespace) -> Figures:
    everything, _, scored = draw(case._replace(per_class=0, labels=sys.maxsize), seed, options)
    truth = {text.strip(): label for text, label in everything}

    def run_on(name: str, texts: list[str]) -> Path:
        pool = sorted(truth.keys() - set(texts))
        return train(folder / name, [(text, truth[text]) for text in texts], pool, options)

    def to_label(source: object, name: str, rows: int) -> list[str]:
        sheet = output_of("review", source, "--rows", rows, to=folder / name)
        return [row["text"] for row in sheet if row["reason"] == "label"]

    folder.mkdir(parents=True, exist_ok=True)
    text = write(folder / "text.csv", ["text"], [[text] for text in truth])
    first = to_label(text, "first.csv", options.rows)
    # The second sheet is longer, since it also lists labels to check. They are left as they are.
    second = to_label(run_on("first", first), "second.csv", options.rows * 9 // 8)[: options.rows]
    runs = {"chosen": run_on("chosen", first + second)}
    for factor in options.random_factors:
        count = 2 * options.rows * factor
        runs[f"random_{count}"] = run_on(f"random-{count}", list(truth)[:count])
    scores = {name: accuracy(predict(run, scored)) for name, run in runs.items()}
    return {"chosen_rows": len(first + second), **scores}


def main() -> None:
    jobs = {job.__name__: job for job in (accept, unknown, wrong, choose)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("job", choices=jobs)
    add("--data", type=Path, required=True, help="holds intents/ and biomed/")
    add("--save", type=Path, required=True)
    add("--cases", nargs="+", choices=CASES, default=["banking77-10"])
    add("--seeds", type=int, nargs="+", default=[1], help="one for each sample")
    add("--published", action="store_true", help="take train_5 or train_10")
    add("--test", action="store_true", help="score the test file")
    add("--rows", type=int, default=200, help="for choose: the labels of each round")
    add("--random-factors", type=int, nargs="+", default=[2], help="random rows per chosen row")
    add("flags", nargs="*")
    options = parser.parse_intermixed_args()
    for name in options.cases:
        for seed in options.seeds:
            # `accept` can reuse the runs of few_labels.py.
            prefix = "" if options.job == "accept" else f"{options.job}-"
            folder = options.save / f"{prefix}{name}-{seed}"
            figures = jobs[options.job](CASES[name], seed, folder, options)
            shown = {key: value and round(value, 3) for key, value in figures.items()}
            print(json.dumps({"job": options.job, "case": name, "seed": seed, **shown}), flush=True)


if __name__ == "__main__":
    main()
