"""Which changes to BERT's recipe learn the same from fewer tokens, in small encoders from scratch.

    python benchmarks/speedrun.py CORPUS --save DIR [--glue GLUE_DIR]

The search begins with all the modern changes at once, since on a short budget any one alone stays
on the first plateau. Each is then taken back or varied in turn, and the lower final loss wins.
modern.yaml and the baseline, at its best rate, are then trained on fresh seeds. DIR keeps each
result, so the command can be stopped and run again.
"""

import argparse
import hashlib
import json
import statistics
import sys
import time
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import glue_eval
import pretrain
from data_utils.support.console import table
from pretrain.commands.setup import OneProcess, set_up
from pretrain.planning.plan import Plan
from pretrain.training.distributed import World
from pretrain.training.start import Start
from pretrain.training.step import Engine

Recipe = dict[
    str, Any
]  # settings, with `tokens` for the budget and `short_rows` for the share at half the length

LENGTH, BASELINE_TOKENS, TRIAL_TOKENS = 32, 10_000_000, 1_500_000
SHARED: Recipe = {
    "num_layers": 2,
    "hidden_size": 128,
    "vocab_size": 2048,
    "seq_length": LENGTH,
    "split": "98,2",
}
DROPOUT, NO_DROPOUT = ({"hidden_dropout": rate, "attention_dropout": rate} for rate in (0.1, 0))
BERT: Recipe = {
    "family": "bert",
    "batch_size": 64,
    "warmup": 0.1,
    "tokens": BASELINE_TOKENS,
    "seed": 1,
    **DROPOUT,
}
BASELINE: Recipe = BERT | {
    "short_rows": 0.7
}  # BERT's own share; without it, this budget ends on the first plateau
BASELINE_RATES = (1e-3, 5e-4, 2e-3)
MODERN: Recipe = (
    BERT
    | NO_DROPOUT
    | {"family": "modernbert", "optimizer": "muon", "lr": 4e-3, "tokens": TRIAL_TOKENS}
)
MODERN |= {"lr_decay_style": "wsd", "mask_rate": 0.3}
TRIALS: list[
    dict[str, Recipe]
] = [  # the trials of one line compete with each other, and with the best so far
    {"family: bert": {"family": "bert"}},
    {f"AdamW at {lr:g}": {"optimizer": "adamw", "lr": lr} for lr in (2e-3, 4e-3)},
    {"linear decay": {"lr_decay_style": "linear"}},
    {"mask rate 15%": {"mask_rate": 0.15}, "mask rate from 30% to 15%": {"final_mask_rate": 0.15}},
    {"half the batch": {"batch_size": 32}},
    {"short rows first": {"short_rows": 0.3}},
    {"dropout 0.1": DROPOUT},
]
MARGIN = 0.02  # of loss, by which a trial must win
PACKAGED: Recipe = {"config": "modern.yaml", "tokens": TRIAL_TOKENS, "seed": 1}
FRESH_SEEDS = (2, 3)
YARDSTICK_STEPS, YARDSTICK_ROWS, SCORINGS = 3, 256, 10
OBJECTIVES: dict[str, Recipe] = {
    "mlm": {},
    "rtd": {"task": "rtd", "rtd_size": 0.5},
    "mlm with rg, so and tf_idf": {"task": "rg+so+tf_idf"},
}
FINE_TUNING: Recipe = {
    "tasks": ["stsb", "sst2"],
    "seeds": [1, 2, 3],
    "lr": 5e-4,
    "max_seq_length": 64,
}
FINE_TUNING |= {"max_epochs": None, "val_interval": 300, "max_vals": 1}


@dataclass
class Curve:
    recipe: Recipe
    tokens: list[int]
    seconds: list[float]  # of CPU time, for building batches and training
    losses: list[float]

    def cost(self, loss: float) -> tuple[float, float] | None:
        """The tokens and seconds at which the curve first comes down to `loss`."""
        for a, b in pairwise(range(len(self.losses))):
            if self.losses[b] <= loss:
                part = (self.losses[a] - loss) / (self.losses[a] - self.losses[b])
                tokens, seconds = (
                    each[a] + part * (each[b] - each[a]) for each in (self.tokens, self.seconds)
                )
                return tokens, seconds
        return None


class Track:
    """Trains recipes, and scores all on the same held-out rows, with the same 15% masked."""

    def __init__(self, corpus: str, save: Path, precision: str) -> None:
        self.shared: Recipe = SHARED | {"train_data": corpus, "precision": precision}
        self.save = save
        _, plan, _, data = self._set_up({"tokens": 10**6, "batch_size": YARDSTICK_ROWS, "seed": 0})
        data.batcher.corpora = dict.fromkeys(data.batcher.corpora, next(iter(data.valid.values())))
        self.yardstick = [
            _work(data.batcher, plan.step(number)) for number in range(YARDSTICK_STEPS)
        ]

    def settings(self, recipe: Recipe) -> Any:
        values = self.shared | recipe
        tokens: int = values.pop("tokens")
        task, short = values.pop("task", "mlm"), round(tokens * float(values.pop("short_rows", 0)))
        stages: list[Recipe] = [{"tasks": {task: tokens - short}}]
        if short:
            stages.insert(
                0,
                {
                    "tasks": {task: short},
                    "seq_length": LENGTH // 2,
                    "batch_size": 2 * recipe["batch_size"],
                },
            )
        return pretrain.load_settings(stages=stages, train_tokens=None, **values)

    def _set_up(self, recipe: Recipe) -> tuple[Any, Plan, Start, Any]:
        run = set_up(self.settings(recipe), world=OneProcess())
        return run.settings, run.plan, run.start, run.data

    def run(self, recipe: Recipe) -> Curve:
        key = hashlib.sha256(json.dumps(self.shared | recipe, sort_keys=True).encode()).hexdigest()[
            :12
        ]
        if not (path := self.save / f"{key}.json").exists():
            path.write_text(json.dumps(asdict(self._train(recipe))), encoding="utf-8")
        return Curve(**json.loads(path.read_text(encoding="utf-8")))

    def _train(self, recipe: Recipe) -> Curve:
        settings, plan, origin, data = self._set_up(recipe)
        engine = Engine(origin.model(settings, plan.tasks), settings, World())
        curve = Curve(recipe, [0], [0.0], [self._score(engine)])
        for first, last in pairwise(plan.steps * part // SCORINGS for part in range(SCORINGS + 1)):
            began = time.process_time()
            for step in map(plan.step, range(first, last)):
                engine.train(*_work(data.batcher, step))
            curve.seconds.append(curve.seconds[-1] + time.process_time() - began)
            curve.tokens.append(step.tokens)
            curve.losses.append(self._score(engine))
            print(f"{curve.losses[-1]:.3f}", end=" ", file=sys.stderr, flush=True)
        print(f"in {curve.seconds[-1]:.0f} s: {recipe}", file=sys.stderr)
        return curve

    def _score(self, engine: Engine) -> float:
        parts = [
            part
            for step, *work in self.yardstick
            for part in engine.score(step, step.trained, *work)
        ]
        return sum(part.losses["mlm"] for part in parts) / sum(
            part.targets["mlm"] for part in parts
        )

    def seconds_per_token(self, recipes: list[Recipe], turns: int = 12) -> list[float]:
        """The recipes take turns, so that a busy machine slows them alike."""
        runs = [self._set_up(recipe) for recipe in recipes]
        engines = [
            Engine(origin.model(settings, plan.tasks), settings, World())
            for settings, plan, origin, _ in runs
        ]
        times: list[list[float]] = [[] for _ in recipes]
        for step in range(turns):
            for (_, plan, _, data), engine, own in zip(runs, engines, times, strict=True):
                began = time.process_time()
                engine.train(*_work(data.batcher, plan.step(step)))
                own.append((time.process_time() - began) / plan.stages[0].step_tokens)
        return [statistics.median(own) for own in times]


def _work(batcher: Any, step: Any) -> tuple[Any, ...]:
    return step, batcher.batches(step, 0, 1), batcher.micro_batches(step, 1)


def search(track: Track) -> tuple[Curve, dict[str, Curve]]:
    """The best recipe, and all that were tried."""
    best = track.run(MODERN)
    tried = {"all changes": best}
    for trials in TRIALS:
        curves = {name: track.run(best.recipe | change) for name, change in trials.items()}
        winner = min(curves, key=lambda name: curves[name].losses[-1])
        if curves[winner].losses[-1] < best.losses[-1] - MARGIN:
            best = curves[f"{winner} (kept)"] = curves.pop(winner)
        tried |= curves
    return best, tried


def row(name: str, curve: Curve, baseline: Curve) -> list[str]:
    cells = [
        name,
        f"{curve.tokens[-1] / 1e6:.1f}M",
        f"{curve.seconds[-1]:.0f}",
        f"{curve.losses[-1]:.3f}",
    ]
    if not (cost := curve.cost(baseline.losses[-1])):
        return [*cells, "not reached", ""]
    tokens, seconds = cost
    return [*cells, f"{tokens / 1e6:.2f}M ({tokens / baseline.tokens[-1]:.0%})", f"{seconds:.0f}"]


def race(track: Track) -> None:
    best, tried = search(track)
    tuned = {f"BERT at {lr:g}": track.run(BASELINE | {"lr": lr}) for lr in BASELINE_RATES}
    tuned["BERT with no short rows"] = track.run(BERT | {"lr": BASELINE_RATES[0]})
    baseline = min(tuned.values(), key=lambda curve: curve.losses[-1])
    rows = [row(name, curve, baseline) for name, curve in (tuned | tried).items()]
    for seed in FRESH_SEEDS:
        ours, theirs = (
            track.run(recipe | {"seed": seed}) for recipe in (PACKAGED, baseline.recipe)
        )
        rows += [
            row(f"BERT, seed {seed}", theirs, theirs),
            row(f"modern.yaml, seed {seed}", ours, theirs),
        ]
    print(
        table(
            [
                "recipe",
                "tokens",
                "seconds",
                "final loss",
                "tokens to the baseline's",
                "seconds to it",
            ],
            rows,
        )
    )
    print(f"The winner: {best.recipe}")


def judge_objectives(track: Track, glue: str) -> None:
    """Each objective gets the seconds that MLM takes, and is then fine-tuned."""
    recipes = [PACKAGED | objective for objective in OBJECTIVES.values()]
    if not (path := track.save / "costs.json").exists():
        path.write_text(json.dumps(track.seconds_per_token(recipes)), encoding="utf-8")
    costs, rows = json.loads(path.read_text(encoding="utf-8")), []
    for number, (name, own, cost) in enumerate(zip(OBJECTIVES, recipes, costs, strict=True)):
        tokens, run = round(TRIAL_TOKENS * costs[0] / cost), track.save / f"objective-{number}"
        model = pretrain.train(
            track.settings(own | {"tokens": tokens, "save": str(run), "eval_rows": 64})
        )
        places = {"model": str(model), "data_dir": glue, "save": str(run / "glue")}
        found = glue_eval.evaluate(
            glue_eval.load_settings(**FINE_TUNING, **places, precision=track.shared["precision"])
        )
        rows.append(
            [
                name,
                f"{tokens / 1e6:.2f}M",
                *(_scores(found["tasks"][task]) for task in FINE_TUNING["tasks"]),
            ]
        )
    print(table(["objective", "tokens", *FINE_TUNING["tasks"]], rows))


def _scores(entry: dict[str, Any]) -> str:
    return ", ".join(f"{100 * seed['score']:.1f}" for seed in entry["seeds"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus")
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument(
        "--glue", help="a folder with SST-2 and STS-B, to judge rtd and the auxiliary tasks too"
    )
    parser.add_argument(
        "--precision", default="bf16", help="fp32 is faster on a CPU with no bf16 units"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.save.mkdir(parents=True, exist_ok=True)
    track = Track(options.corpus, options.save, options.precision)
    race(track)
    if options.glue:
        judge_objectives(track, options.glue)


if __name__ == "__main__":
    main()
