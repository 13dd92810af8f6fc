"""What a model forgets as it goes on to new text, and what each remedy is worth.

    python benchmarks/forgetting.py months LAW CS BIOMED --save runs/months
    python benchmarks/forgetting.py remedies DOMAIN GENERAL GENERAL_HELD_OUT --save runs/remedies

`months` extends one run over the domains in turn, and compares it with each domain alone and with
all at once. `remedies` adapts to one domain with each remedy, at equal compute.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pretrain
from backbones.backbone import Backbone
from backbones.divergence import mlm_divergence
from data_utils.support.console import table
from pretrain.commands.extend import REPLAY
from pretrain.tasks.heads import Head

PULL_WEIGHT = 0.25
PULL_COST = 2.2  # about the time of a step with the pull, over that of a plain one


class Pull(pretrain.MaskingTask):
    """Keep the starting model's predictions for the masked tokens."""

    name = "pull"

    def set_up(self, context: pretrain.Context) -> None:
        super().set_up(context)
        self.context = context

    def head(self, encoder: Backbone) -> Head:
        return Divergence(encoder, self.context.model("start"))


class Divergence(Head):
    def __init__(self, encoder: Backbone, start: Backbone) -> None:
        super().__init__()
        self.encoder = encoder
        self.start = start

    def before(self, inputs: pretrain.Inputs) -> dict[str, Tensor]:
        rows = (inputs.ids, inputs.types, inputs.positions, inputs.owners)
        with torch.no_grad():
            self.theirs = self.start(*rows, inputs.reads.flatten())
        return {}

    def forward(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return mlm_divergence(self.encoder, outputs[:, 0], self.start, self.theirs), labels[:0, 0]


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


def remedies(options: argparse.Namespace, seed: int) -> dict[str, list[float]]:
    domain, general, held_out = options.texts
    common = {"seed": seed, "train_data": domain, "split": "95,5", "valid_data": held_out}
    common |= {"train_tokens": options.tokens, "blend_cost": 0}
    pull = {"modes": "mlm,pull", "loss_weights": {"pull": PULL_WEIGHT}}
    variants: dict[str, dict[str, Any]] = {
        "none": {},
        "replay": {"replay_data": general},
        "pull": pull | {"train_tokens": round(options.tokens / PULL_COST)},
        "blend": {"blend_cost": "auto"},
    }
    found = {}
    for name, own in variants.items():
        began = time.process_time()
        sets = gains(train(options, f"{name}-{seed}", **common | own))
        print(f"{name}: {time.process_time() - began:.0f} CPU seconds", file=sys.stderr)
        found[name] = [sets[0][-1], sets[-1][-1]]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["months", "remedies"])
    parser.add_argument("texts", nargs=3)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--init", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tokens", type=int, default=400_000, help="for each domain")
    parser.add_argument("--replay", type=float, default=REPLAY)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    study = months if options.study == "months" else remedies
    by_seed = [study(options, seed) for seed in options.seeds]
    columns = options.texts if options.study == "months" else options.texts[::2]
    rows = []
    for name in by_seed[0]:
        by_column = zip(*(figures[name] for figures in by_seed), strict=True)
        cells = [f"{statistics.mean(one):+.3f} ± {statistics.pstdev(one):.3f}" for one in by_column]
        rows.append([name, *cells])
    print(table(["gain in held-out loss", *(Path(text).name for text in columns)], rows))


if __name__ == "__main__":
    main()
