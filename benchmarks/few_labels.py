"""Runs `python -m pretrain --labels` on samples of labelled datasets, and prints a JSON line each.

python benchmarks/few_labels.py --data DATA --save runs/few --cases banking77-5 roles --seeds 1 2
python benchmarks/few_labels.py --data DATA --save runs/few --cases banking77-5 --published --test
python benchmarks/few_labels.py --data DATA --save runs/alone -- --unlabelled-tokens 0

A run gets one file, in which only the sampled rows have labels. Its model is then scored on rows
that it never saw: a part of the training file, or with --test the dataset's test file. `covered`
says whether the run's own interval holds that accuracy. The references are scikit-learn's, on the
same labels. --setfit needs that package. Arguments after -- go to the product.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import pretrain

Rows = list[tuple[str, str]]
HELD_OUT_PER_CLASS = 20
START = "sentence-transformers/all-MiniLM-L6-v2"


class Case(NamedTuple):
    folder: str
    per_class: int = 0  # The labels of each class; or else
    labels: int = 0  # so many random rows.
    classes: int | None = None  # Only so many classes have labels.
    pool_has_others: bool = True
    long_tail: bool = False
    wrong_share: float = 0.0
    pool_rows: int = 0  # Add so many distinct unlabelled rows to the file.


BANKING = "intents/banking77"
CASES = {
    "banking77-5": Case(BANKING, per_class=5),
    "banking77-10": Case(BANKING, per_class=10),
    "clinc150-5": Case("intents/clinc150", per_class=5),
    "clinc150-10": Case("intents/clinc150", per_class=10),
    "roles": Case("biomed/abstract-roles", labels=100),
    "clauses": Case("law/clauses", labels=150),
    "long-tail": Case(BANKING, labels=365, long_tail=True),
    "out-of-scope": Case(BANKING, per_class=5, classes=15),
    "wrong-labels": Case(BANKING, per_class=5, wrong_share=0.05),
    "eight-classes": Case(BANKING, per_class=10, classes=8, pool_has_others=False),
    "million": Case(BANKING, per_class=5, pool_rows=1_000_000),
}


def read(folder: Path, stem: str) -> Rows:
    [path] = folder.glob(f"{stem}.*")
    with path.open(encoding="utf-8", newline="") as file:
        rows: Any = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        return [(row["text"], row["label"]) for row in rows]


def write(path: Path, header: list[str], rows: Any) -> str:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)
    return str(path)


def draw(case: Case, seed: int, options: argparse.Namespace) -> tuple[Rows, list[str], Rows]:
    """Return the labelled rows, the unlabelled texts and the rows to score."""
    folder, rng = options.data / case.folder, random.Random(seed)
    published = read(folder, f"train_{case.per_class}") if options.published else []
    by_class = defaultdict(list)
    for row in sorted(set(read(folder, "train")) - set(published)):
        by_class[row[1]].append(row)
    names = rng.sample(sorted(by_class), len(by_class))
    has_file = options.test or any(folder.glob("dev.*"))
    scored = read(folder, "test" if options.test else "dev") if has_file else []
    pool, labelled = [], list(published)
    for rank, name in enumerate(names):
        rows = rng.sample(by_class[name], len(by_class[name]))
        held_out = 0 if has_file else min(HELD_OUT_PER_CLASS, len(rows) // 4)
        if case.long_tail:  # The scored rows have the same tail.
            rows = rows[: len(rows) * 7 // (rank + 7)]
            held_out = len(rows) // 4
        scored += rows[:held_out]
        rows = rows[held_out:]
        count = case.per_class if not published and name in names[: case.classes] else 0
        labelled += rows[:count]
        pool += rows[count:] if count or case.pool_has_others else []
    rng.shuffle(pool)
    labelled += pool[: case.labels]
    for at in rng.sample(range(len(labelled)), round(case.wrong_share * len(labelled))):
        text, label = labelled[at]
        labelled[at] = (text, rng.choice([name for name in names if name != label]))
    known = {label for _, label in labelled} if case.classes else set(names)
    scored = [row for row in scored if row[1] in known]
    return labelled, [text for text, _ in pool[case.labels :]], scored


def references(labelled: Rows, scored: Rows) -> dict[str, float]:
    from sentence_transformers import SentenceTransformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    (texts, labels), (asked, gold) = (list(zip(*rows, strict=True)) for rows in (labelled, scored))
    tfidf = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True).fit(texts)
    encoders: Any = {"frozen": SentenceTransformer(START).encode, "tfidf": tfidf.transform}
    return {
        name: LogisticRegression(C=10, class_weight="balanced")
        .fit(encode(list(texts)), labels)
        .score(encode(list(asked)), gold)
        for name, encode in encoders.items()
    }


def run_product(arguments: list[str], log: Path) -> dict[str, float]:
    """Run the command, and return its time and its peak memory, sampled five times a second."""
    began, peak, cpu = time.perf_counter(), 0, 0.0
    with log.open("w", encoding="utf-8") as file:
        command = [sys.executable, "-m", "pretrain", *arguments]
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak, cpu = max(peak, process.memory_info().rss), sum(process.cpu_times()[:4])
            time.sleep(0.2)
    if process.returncode:
        sys.exit(f"The run failed; see {log}")
    return {"seconds": time.perf_counter() - began, "cpu_seconds": cpu, "peak_gb": peak / 1e9}


def accuracy_of(run: Path, rows: Rows) -> float:
    answers = pretrain.load_predictor(run)([text for text, _ in rows])
    right = [answer["prediction"] == row[1] for answer, row in zip(answers, rows, strict=True)]
    return round(sum(right) / len(right), 4)


def setfit(labelled: Rows, scored: Rows, folder: Path) -> dict[str, float]:
    """Train SetFit with 20 iterations. Its time leaves out the imports and the scoring."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    began, cpu = time.perf_counter(), time.process_time()
    model = SetFitModel.from_pretrained(START)
    rows = Dataset.from_list([{"text": text, "label": label} for text, label in labelled])
    arguments = TrainingArguments(
        str(folder), num_iterations=20, save_strategy="no", report_to="none"
    )
    with redirect_stdout(sys.stderr):
        Trainer(model, arguments, train_dataset=rows).train()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    answers = model.predict([text for text, _ in scored])
    right = sum(answer == row[1] for answer, row in zip(answers, scored, strict=True))
    return {"setfit": right / len(scored), "setfit_seconds": seconds, "setfit_cpu_seconds": cpu}


def measure(name: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    case, folder = CASES[name], options.save / f"{name}-{seed}"
    folder.mkdir(parents=True)
    labelled, pool, scored = draw(case, seed, options)
    rows = [*labelled, *((text, "") for text in pool)]
    arguments = ["--config", "classify.yaml", "--save", str(folder / "run"), *options.flags]
    rows += ((f"{pool[row % len(pool)]} (ticket {row})", "") for row in range(case.pool_rows))
    arguments += ["--labels", write(folder / "sheet.csv", ["text", "label"], rows)]
    cost = run_product(arguments, folder / "log.txt")

    accuracy = accuracy_of(folder / "run", scored)
    verdict = json.loads((folder / "run" / "verdict.json").read_bytes())
    stated = {key: verdict[key] for key in ("score", "low", "high")}
    figures = {"accuracy": accuracy, **references(labelled, scored), **stated, **cost}
    if options.setfit:
        figures |= setfit(labelled, scored, folder / "setfit")
    covered = stated["low"] <= accuracy <= stated["high"]
    return {key: round(value, 3) for key, value in figures.items()} | {"covered": covered}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that every benchmark on these samples takes."""
    parser.add_argument("--data", type=Path, required=True, help="holds intents/, biomed/ and law/")
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--published", action="store_true", help="take train_5 or train_10")
    parser.add_argument("--test", action="store_true", help="score the test file")
    parser.add_argument("flags", nargs="*")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["banking77-5"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="one for each sample")
    parser.add_argument("--setfit", action="store_true", help="train SetFit too")
    add_arguments(parser)
    options = parser.parse_args()
    for name in options.cases:
        for seed in options.seeds:
            figures = measure(name, seed, options)
            print(json.dumps({"case": name, "seed": seed, **figures}), flush=True)


if __name__ == "__main__":
    main()
