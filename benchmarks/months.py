"""Extends a classifier month by month, and compares it with one that is trained on everything.

python benchmarks/months.py --data DATA --save runs/months --case banking77-5 --test

Each of three months brings a third of the classes, with their labels and their unlabelled text. A
fourth brings more rows with shuffled labels, and must not be promoted. A JSON line is printed for
each. Arguments after -- go to the first month and to the run on everything.
"""

import argparse
import json
import random

from few_labels import CASES, accuracy_of, add_arguments, draw, read, run_product, write

MONTHS = ("january", "february", "march")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, default="banking77-5")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--months-only", action="store_true", help="skip the run on everything")
    add_arguments(parser)
    options = parser.parse_args()
    case, folder, rng = CASES[options.case], options.save, random.Random(options.seed)
    folder.mkdir(parents=True)
    labelled, pool, scored = draw(case, options.seed, options)
    truth = dict(read(options.data / case.folder, "train"))
    names = sorted({label for _, label in labelled})
    rng.shuffle(names)

    everything = [*labelled, *((text, "") for text in pool)]
    sheets = {
        month: [row for row in everything if truth[row[0]] in names[number :: len(MONTHS)]]
        for number, month in enumerate(MONTHS)
    }
    sheets["corrupted"] = [(text, rng.choice(names)) for text in pool[: len(labelled) // 3]]
    if not options.months_only:
        sheets["everything"] = everything
    for name, rows in sheets.items():
        run = folder / ("at-once" if name == "everything" else "monthly")
        command = ["extend", str(run)] if run.exists() else ["--save", str(run), *options.flags]
        sheet = write(folder / f"{name}.csv", ["text", "label"], rows)
        cost = run_product([*command, "--labels", sheet], folder / f"{name}.txt")
        verdict = json.loads((run / "verdict.json").read_bytes())
        figures = {"promoted": verdict.get("promoted"), **cost}
        if name in (MONTHS[-1], "everything"):
            figures["accuracy"] = accuracy_of(run, scored)
        print(json.dumps({"month": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
