"""Whether the default fine-tuning learns a label that lies after token 2,000.

    python benchmarks/long_texts.py banking77.csv biomed/corpus/valid.jsonl --save runs/long

Each short labelled text is put after 2,000 words of unrelated prose, and before 30 more.
"""

import argparse
import csv
import json
import random
from pathlib import Path

from glue_eval import evaluate, load_settings

WORDS_BEFORE, WORDS_AFTER = 2000, 30
CLASSES = 4


def write_task(flags: argparse.Namespace) -> Path:
    dice = random.Random(0)
    with flags.labelled.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    classes = dice.sample(sorted({label for _, label in rows}), CLASSES)
    rows = dice.sample([row for row in rows if row[1] in classes], flags.rows)
    with flags.prose.open(encoding="utf-8") as file:
        words = [word for line in file for word in json.loads(line)["text"].split()]
    words = [word for word in words if word.isalpha()]

    task: Path = flags.save / "long.jsonl"
    flags.save.mkdir(parents=True, exist_ok=True)
    with task.open("w", encoding="utf-8") as file:
        for text, label in rows:
            # Each row has passages from all over the prose, so that no row is a copy of another.
            starts = dice.sample(range(len(words) - 10), (WORDS_BEFORE + WORDS_AFTER) // 10)
            filler = [word for start in starts for word in words[start : start + 10]]
            whole = " ".join([*filler[:WORDS_BEFORE], text, *filler[WORDS_BEFORE:]])
            print(json.dumps({"text": whole, "label": label}), file=file)
    return task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path, help="a CSV file of a text and a label")
    parser.add_argument("prose", type=Path, help="JSON Lines with a text field")
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rows", type=int, default=300)
    flags = parser.parse_args()
    task = write_task(flags)
    settings = load_settings(
        model=flags.model, extra_tasks=[task], seeds=[1], save=flags.save / "results"
    )
    test = evaluate(settings)["extra_tasks"]["long"]["test"]
    print(f"{test['rows']} test rows:", test["metrics"], test["references"])


if __name__ == "__main__":
    main()
