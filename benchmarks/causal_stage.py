"""A stage of next-token prediction before MLM, against MLM alone, at equal tokens.

    python benchmarks/causal_stage.py CORPUS VALID TASK_FOLDER... --save FOLDER

The recipe is Touchent and de la Clergerie's: only the attention mask and the loss change, the rate
is constant, and it decays during the MLM stage that follows. The task `clm` is defined here, for
the families that take one dense attention mask. Each model is then fine-tuned on the first rows of
each task, and compared with that of MLM alone.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import glue_eval
import pretrain
from data_utils.support.console import run_command, table
from pretrain.tasks.heads import MaskedToken

FIRST_ROWS = {"train": 1000, "dev": 300, "test": 1000}


class NextToken(MaskedToken):
    """The MLM head, on outputs that have seen only the tokens before them."""

    def __init__(self, encoder: Any) -> None:
        super().__init__(encoder)
        self.hides_later_tokens = False
        encoder.model.base_model.register_forward_pre_hook(self.hide, with_kwargs=True)

    def before(self, inputs: pretrain.Inputs) -> dict[str, Tensor]:
        self.hides_later_tokens = True
        return {}

    def hide(self, _: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        if self.hides_later_tokens:
            mask = options["attention_mask"]
            options["attention_mask"] = mask + torch.full_like(mask, -torch.inf).triu(1)
        self.hides_later_tokens = False
        return arguments, options


class CausalLanguageModel(pretrain.MaskingTask):
    name = "clm"

    def apply(self, example: pretrain.Example, rng: np.random.Generator) -> None:
        """Nothing is masked, and each position's label is the next token."""
        example.column("masked")[:-1] = np.where(example.text[1:], example.ids[1:], np.nan)

    def head(self, encoder: Any) -> NextToken:
        return NextToken(encoder)


def adapt(options: argparse.Namespace, causal_share: float) -> tuple[Path, float]:
    """The exported model, and its held-out MLM loss."""
    causal = round(options.tokens * causal_share)
    budgets = {"clm": causal, "mlm": options.tokens - causal}
    save = options.save / f"causal-{causal_share}"
    settings = pretrain.load_settings(
        init=options.init,
        train_data=[options.corpus],
        valid_data=[options.valid],
        split=[1],
        stages=[{"tasks": {task: tokens}} for task, tokens in budgets.items() if tokens],
        always_mlm=False,
        masking="word",
        attention="dense",
        num_workers=0,
        batch_size=16,
        seq_length=128,
        eval_rows=128,
        lr=options.lr,
        warmup=0.06,
        lr_decay_style="wsd",
        cooldown=min(1 - causal_share, 0.94),
        save=str(save),
    )
    model = pretrain.train(settings)
    held_out = [line for line in pretrain.metrics(save) if line["split"] == "valid"]
    return Path(model), held_out[-1]["loss"]["mlm"]


def first_rows(task: Path, folder: Path) -> str:
    """The first rows of a task in JSON Lines or CoNLL, without classes that training lacks."""
    classes: set[str] = set()
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in FIRST_ROWS.items():
        [file] = task.glob(f"{split}*")
        end = "\n" if file.suffix == ".jsonl" else "\n\n"
        rows = file.read_text(encoding="utf-8").split(end)[:count]
        if file.suffix == ".jsonl":
            classes = classes or {json.loads(row)["label"] for row in rows}
            rows = [row for row in rows if json.loads(row)["label"] in classes]
        (folder / file.name).write_text(end.join(rows) + end, encoding="utf-8")
    return str(folder)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus")
    parser.add_argument("valid")
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--init", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tokens", type=int, default=500_000)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--causal-shares", nargs="+", type=float, default=[0.3, 0.9])
    options = parser.parse_args(arguments)

    runs = {share: adapt(options, share) for share in [0, *options.causal_shares]}
    tasks = [first_rows(task, options.save / "tasks" / task.name) for task in options.tasks]
    for share in options.causal_shares:
        print(f"\nWith {share:.0%} of the tokens causal, against MLM alone:")
        settings = glue_eval.load_settings(
            model=str(runs[share][0]),
            baseline=str(runs[0][0]),
            extra_tasks=tasks,
            lr=[1e-3],
            max_epochs=5,
            batch_size=[16],
            seeds=[1, 2, 3],
            save=str(options.save / f"scores-{share}"),
        )
        for name, entry in glue_eval.evaluate(settings)["extra_tasks"].items():
            print(name, entry["test"]["gain"])
    rows = [[f"{share:.0%}", f"{loss:.3f}"] for share, (_, loss) in runs.items()]
    print(table(["causal share", "held-out MLM loss"], rows))


if __name__ == "__main__":
    sys.exit(run_command(main, None))
