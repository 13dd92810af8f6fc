"""Real examples as the model gets them, with each task's labels."""

import textwrap
from dataclasses import replace
from typing import Any

import numpy as np

from pretrain.batching.batcher import Batcher
from pretrain.planning.plan import Plan, Step
from pretrain.text.example import Example, Rows

Shown = dict[str, Any]


def by_task(plan: Plan, batcher: Batcher, count: int) -> dict[str, list[Shown]]:
    """For each task, `count` examples (or pairs of them) from the first kind of step that trains it."""
    steps = plan.kinds_of_step()
    firsts = {name: step for step in reversed(steps) for name in step.tasks}
    return {name: _of(name, firsts[name], batcher, count) for name in plan.tasks if name in firsts}


def _of(name: str, step: Step, batcher: Batcher, count: int) -> list[Shown]:
    tokenizer, length, task = (
        batcher.vocabulary.tokenizer,
        step.stage.style.seq_length,
        batcher.tasks[name],
    )
    count *= task.rows_per_group
    built: list[list[Example]] = []
    for number in range(step.number, step.number + step.stage.steps):
        built += batcher.examples(
            replace(step, number=number), range(min(count, step.stage.batch_size))
        )
        if len(built) >= count:
            break
    rows = Rows.pack(built := built[:count], length, tokenizer.pad_id)
    labels = task.explain(rows)
    return [
        {
            "row": row,
            "step_tasks": list(step.tasks),
            "ids": example.ids.tolist(),
            "tokens": [tokenizer.piece(id_) for id_ in example.ids.tolist()],
            "segment_ids": example.types.tolist(),
            "altered": np.flatnonzero(example.text & ~example.free).tolist(),
            "labels": {
                at: labels[row * length + at]
                for at in range(len(example))
                if row * length + at in labels
            },
        }
        for row, (example, *_) in enumerate(built)
    ]


def format_examples(plan: Plan, shown: dict[str, list[Shown]]) -> str:
    blocks = [
        "Labels stand in {braces} after their token; * marks a token that was masked, corrupted or moved."
    ]
    for name, found in shown.items():
        summary = (type(plan.tasks[name]).__doc__ or "").strip().split("\n")[0]
        blocks.append(f"== {name}: {summary} (in a step of {', '.join(found[0]['step_tasks'])})")
        for example in found:
            words = [
                token
                + "*" * (at in example["altered"])
                + (f"{{{example['labels'][at]}}}" if at in example["labels"] else "")
                for at, token in enumerate(example["tokens"])
            ]
            text = f"row {example['row']}: {' '.join(words)}"
            blocks.append(
                textwrap.fill(
                    text,
                    110,
                    subsequent_indent="  ",
                    break_long_words=False,
                    break_on_hyphens=False,
                )
            )
    return "\n\n".join(blocks)
