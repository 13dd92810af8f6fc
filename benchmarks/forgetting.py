"""What a run keeps as it is extended over domains in turn, beside each alone and all at once.

python benchmarks/forgetting.py FIRST_TEXT SECOND_TEXT [...] --save runs/months
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import pretrain
from data_utils.support.console import table
from pretrain.commands.extend import REPLAY


def train(options: argparse.Namespace, name: str, **values: Any) -> Path:
    run = options.save / name
    values |= {"init": options.init, "save": str(run), "eval_rows": 128}
    pretrain.train(pretrain.load_settings("domain.yaml", **values))
    return run


def gains(run: Path) -> list[list[float]]:
    """For each held-out set, the fall of its loss from the start's, at each later validation."""
    losses: dict[str, dict[int, float]] = {}
    for line in pretrain.metrics(run):
        if line["split"] == "valid":
            losses.setdefault(line["set"], {})[line["step"]] = line["loss"]["mlm"]
    return [[own[0] - own[step] for step in sorted(own) if step] for own in losses.values()]


def months(options: argparse.Namespace, seed: int) -> dict[str, list[float]]:
    first, *later = options.texts
    common = {"seed": seed, "split": "95,5", "train_tokens": options.tokens}
    alone = [
        gains(train(options, f"alone-{number}-{seed}", train_data=text, **common))[0][-1]
        for number, text in enumerate(options.texts)
    ]
    run = train(options, f"in-turn-{options.replay}-{seed}", train_data=first, **common)
    for text in later:
        total = round(options.tokens / (1 - options.replay))
        pretrain.extend(run, train_data=text, train_tokens=total, replay=options.replay)
    in_turn = gains(run)
    common["train_tokens"] = pretrain.metrics(run)[-1]["tokens"]
    weights = dict.fromkeys(options.texts, 1)
    at_once = gains(train(options, f"at-once-{seed}", train_data=weights, **common))
    # The first domain's own stage is its first validation. A later one has one before its stage.
    after_own_stage = [in_turn[0][0], *(own[1] for own in in_turn[1:])]
    return {
        "alone": alone,
        "in turn, after its own stage": after_own_stage,
        "in turn, at the end": [own[-1] for own in in_turn],
        "all at once": [own[-1] for own in at_once],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--init", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tokens", type=int, default=250_000, help="for each domain")
    parser.add_argument("--replay", type=float, default=REPLAY)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    by_seed = [months(options, seed) for seed in options.seeds]
    rows = []
    for name in by_seed[0]:
        by_column = zip(*(figures[name] for figures in by_seed), strict=True)
        cells = [f"{statistics.mean(one):+.3f} ± {statistics.pstdev(one):.3f}" for one in by_column]
        rows.append([name, *cells])
    print(table(["gain in held-out loss", *options.texts], rows))


if __name__ == "__main__":
    main()
