"""Compares the stages of a `--labels` run with other uses of about the same time.

python benchmarks/few_label_stages.py --data DATA --save runs/stages --init MODEL

alone    The labels alone, for more steps.
mlm      One pass of MLM over the unlabelled text, and then the labels alone.
summed   One stage that trains every layer on the labels and on the starting model's pseudo-labels.
staged   The recipe.
"""

import argparse
import json
import sys
import time
from contextlib import redirect_stdout
from typing import Any
from unittest.mock import patch

from few_labels import CASES, START, accuracy_of, add_arguments, draw, write

from pretrain.cli import main as command_line
from pretrain.workflows import classifier_plan as plan

RECIPES = ("alone", "mlm", "summed", "staged")


def labels_alone(steps: int) -> dict[str, object]:
    """All of the steps but the first train on every label."""
    stages = (plan.Stage("-labels", True, label_steps=1), plan.Stage("", False, label_steps=steps))
    return {"WITHOUT_TEXT": stages}


def train(*words: object) -> None:
    with redirect_stdout(sys.stderr):
        if command_line(list(map(str, words))):
            sys.exit("The run failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--init", default=START)
    add("--case", choices=CASES, default="banking77-5")
    add("--seed", type=int, default=1)
    add("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    add("--steps", type=int, nargs=2, default=[260, 100], help="on the labels, in alone and mlm")
    add("--passes", type=float, default=1, help="over the unlabelled text, in mlm and summed")
    add_arguments(parser)
    options = parser.parse_args()
    folder = options.save
    folder.mkdir(parents=True, exist_ok=True)
    labelled, pool, scored = draw(CASES[options.case], options.seed, options)
    labels = write(folder / "labels.csv", ["text", "label"], labelled)
    text = write(folder / "text.csv", ["text"], [[text] for text in pool])
    changes: dict[str, Any] = {
        "alone": labels_alone(options.steps[0]),
        "mlm": labels_alone(options.steps[1]),
        "summed": {
            "FIRST_VERSION": (
                plan.Stage("-labels", True, label_steps=1),
                plan.Stage("", False, unlabelled_share=options.passes),
            ),
            "frozen_in_self_training": lambda *_: 0,
        },
        "staged": {"FIRST_VERSION": plan.FIRST_VERSION},
    }
    for name in options.recipes:
        began, init = time.process_time(), options.init
        if name == "mlm":
            budget = ["--passes", options.passes, "--batch-size", 8, "--seq-length", 128]
            init = folder / "adapted"
            train(
                "--init", options.init, "--train-data", text, "--save", init, "--lr=auto", *budget
            )
        more = ["--train-data", text] if name in ("summed", "staged") else []
        with patch.multiple(plan, **changes[name]):
            train(
                "--labels", labels, "--init", init, "--save", folder / name, *more, *options.flags
            )
        seconds = round(time.process_time() - began)
        figures = {"accuracy": accuracy_of(folder / name, scored), "cpu_seconds": seconds}
        print(json.dumps({"recipe": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
