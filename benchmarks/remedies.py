"""Three remedies for forgetting, at equal compute: replay, a pull towards the start, and a blend.

    python benchmarks/remedies.py DOMAIN ITS_HELD_OUT GENERAL ITS_HELD_OUT --save runs/remedies

The pull is a KL divergence from the start's predictions on the domain's own masked text, so like
the blend it needs no general text. Any remedy can forget less by learning less, so each run is also
scored in several blends, and the runs are compared where they have gained the same on the domain.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import pretrain
from backbones.backbone import Backbone
from backbones.divergence import mlm_divergence
from data_utils.support.console import table
from pretrain.tasks.heads import Head

PULL_WEIGHT = 0.25
PULL_COST = 2.2  # This is about the time of a step with the pull, over that of a plain one.
SHARES = (0, 0.4, 0.6, 0.8, 1)  # of the trained weights in a blend
KEPT = 0.7  # Runs are compared at this share of the gain that there is without any remedy.
COLUMNS = ["seconds", "gain", "rise on general text", f"rise when blended to {KEPT:.0%}"]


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


def changes(run: Path) -> tuple[np.ndarray, np.ndarray]:
    """For each of `SHARES`, the fall of the domain's loss and the rise of the general text's."""
    blends = [str(pretrain.export(run, f"{run}-{share}", blend=share)) for share in SHARES]
    words = ["evaluate", *blends, "--config", str(run / "config.yaml"), "--json"]
    printed = subprocess.check_output([sys.executable, "-m", "pretrain", *words])
    by_blend = json.loads(printed)["models"].values()
    domain = np.array([sets["domain"]["mlm"] for sets in by_blend])
    general = np.array([sets["general"]["mlm"] for sets in by_blend])
    return domain[0] - domain, general - general[0]


def one_seed(flags: argparse.Namespace, seed: int) -> dict[str, list[float]]:
    """The figures of `COLUMNS` for each remedy."""
    common = {
        "init": flags.init,
        "seed": seed,
        "train_data": flags.domain,
        "valid_data": {"domain": flags.domain_held_out, "general": flags.general_held_out},
        "train_tokens": flags.tokens,
        "batch_size": 16,
        "eval_rows": 128,
        "blend_cost": 0,
    }
    remedies: dict[str, dict[str, Any]] = {
        "none": {},
        "replay": {"replay_data": flags.general},
        "pull": {
            "modes": "mlm,pull",
            "loss_weights": {"pull": PULL_WEIGHT},
            "train_tokens": round(flags.tokens / PULL_COST),
        },
    }
    figures: dict[str, list[float]] = {}
    for name, own in remedies.items():
        run = flags.save / f"{name}-{seed}"
        pretrain.train(pretrain.load_settings("domain.yaml", save=str(run), **common | own))
        steps = [line for line in pretrain.metrics(run) if line["split"] == "train"]
        seconds = steps[-1]["tokens"] / statistics.median(line["tokens_per_s"] for line in steps)
        gains, rises = changes(run)
        plain_gain = figures["none"][1] if figures else gains[-1]
        levelled = np.interp(KEPT * plain_gain, gains, rises, right=np.nan)
        figures[name] = [seconds, gains[-1], rises[-1], float(levelled)]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("domain", "domain_held_out", "general", "general_held_out"):
        parser.add_argument(name)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--init", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tokens", type=int, default=400_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    flags = parser.parse_args()
    by_seed = [one_seed(flags, seed) for seed in flags.seeds]
    rows = []
    for name in by_seed[0]:
        by_column = zip(*(figures[name] for figures in by_seed), strict=True)
        rows.append([name, *(", ".join(f"{one:.3f}" for one in seeds) for seeds in by_column)])
    print(table(["remedy", *COLUMNS], rows))


if __name__ == "__main__":
    main()
