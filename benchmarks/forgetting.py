"""What a run keeps as it is extended over domains in turn, beside each alone and all at once.

python benchmarks/forgetting.py FIRST_TEXT SECOND_TEXT [...] --save runs/months
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import pretrain
from data_utils.support.console import table
from pretrain.workflows.extension import REPLAY

Figures = dict[str, list[float]]  # Each has a value for each domain.
BATCH_SIZE = 32  # The recipe would give the shorter runs a smaller batch than the longer.


def train(options: argparse.Namespace, name: str, **values: Any) -> Path:
    run = options.save / name
    values |= {"init": options.init, "save": str(run), "split": "95,5", "batch_size": BATCH_SIZE}
    if not (run / "model").exists():
        pretrain.train(pretrain.load_settings("domain.yaml", **values))
    return run


def gains(run: Path) -> list[list[float]]:
    """For each held-out set, the fall of its loss from the start's, at each later validation."""
    losses: dict[str, dict[int, float]] = {}
    for line in pretrain.metrics(run):
        if line["split"] == "valid":
            losses.setdefault(line["set"], {})[line["step"]] = line["loss"]["mlm"]
    return [[own[0] - own[step] for step in sorted(own) if step] for own in losses.values()]


def in_turn(options: argparse.Namespace, seed: int) -> tuple[Figures, int]:
    """The gains of the extended run and of each domain alone, and the tokens of that run."""
    first, *later = options.texts
    common = {"seed": seed, "passes": options.passes}
    run = train(options, f"in-turn-{options.replay}-{seed}", train_data=first, **common)
    for text in later:
        pretrain.extend(run, train_data=text, passes=options.passes, replay=options.replay)
    of_first, *of_later = gains(run)
    # The first stage is the first domain alone. A later domain is also scored before its stage.
    alone = [of_first[0]]
    for number, text in enumerate(later, 1):
        alone.append(
            gains(train(options, f"alone-{number}-{seed}", train_data=text, **common))[0][-1]
        )
    after_own_stage = [of_first[0], *(own[1] for own in of_later)]
    at_the_end = [own[-1] for own in (of_first, *of_later)]
    figures = {
        "alone": alone,
        "in turn, after its own stage": after_own_stage,
        "  as a share of alone": np.divide(after_own_stage, alone).tolist(),
        "in turn, at the end": at_the_end,
        "  as a share of after its own stage": np.divide(at_the_end, after_own_stage).tolist(),
    }
    return figures, pretrain.metrics(run)[-1]["tokens"]


def at_once(options: argparse.Namespace, seed: int, tokens: int) -> Figures:
    weights = dict.fromkeys(options.texts, 1)
    run = train(options, f"at-once-{seed}", train_data=weights, train_tokens=tokens, seed=seed)
    return {"all at once": [own[-1] for own in gains(run)]}


def show(options: argparse.Namespace, by_seed: list[Figures]) -> None:
    rows = []
    for name in by_seed[0]:
        by_column = zip(*(figures[name] for figures in by_seed), strict=True)
        rows.append([name, *(", ".join(f"{one:.3f}" for one in seeds) for seeds in by_column)])
    print(table(["gain in held-out loss, by seed", *options.texts], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--init", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--passes", type=float, default=3, help="over each domain")
    parser.add_argument("--replay", type=float, default=REPLAY)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    extended = {seed: in_turn(options, seed) for seed in options.seeds}
    show(options, [figures for figures, _ in extended.values()])
    show(options, [at_once(options, seed, tokens) for seed, (_, tokens) in extended.items()])


if __name__ == "__main__":
    main()
