"""Shows real training examples as the model receives them, with each task's labels."""

import textwrap
from dataclasses import replace
from typing import Any

import numpy as np

from pretrain.batching.batcher import Batcher
from pretrain.planning.plan import Plan, Step
from pretrain.text.example import Example, Rows

ExampleRecord = dict[str, Any]  # An example, as `examples --json` prints it.
LEGEND = (
    "Labels are in {braces} after their token; * marks a token that was masked, corrupted or moved."
)


def by_task(plan: Plan, batcher: Batcher, count: int) -> dict[str, list[ExampleRecord]]:
    """Return `count` examples or groups for each task, from the first step that trains it."""
    firsts = {name: step for step in reversed(plan.kinds_of_step()) for name in step.tasks}
    trained = [name for name in plan.tasks if name in firsts]
    return {name: _of_task(name, firsts[name], batcher, count) for name in trained}


def _of_task(name: str, step: Step, batcher: Batcher, count: int) -> list[ExampleRecord]:
    """Return the first example of each row."""
    task = batcher.tasks[name]
    tokenizer = batcher.vocabulary.tokenizer
    length = step.stage.style.seq_length
    built = _first_rows(step, batcher, count * task.rows_per_group)
    labels = task.explain(Rows.pack(built, length, tokenizer.pad_id))
    shown = []
    for row, (example, *_) in enumerate(built):
        places = range(row * length, row * length + len(example))
        shown.append(
            {
                "row": row,
                "step_tasks": list(step.tasks),
                "ids": example.ids.tolist(),
                "tokens": list(map(tokenizer.piece, example.ids.tolist())),
                "segment_ids": example.types.tolist(),
                "altered": np.flatnonzero(example.text & ~example.free).tolist(),
                "labels": {at: labels[place] for at, place in enumerate(places) if place in labels},
            }
        )
    return shown


def _first_rows(step: Step, batcher: Batcher, count: int) -> list[list[Example]]:
    rows = range(min(count, step.stage.batch_size))
    built: list[list[Example]] = []
    for number in range(step.number, step.number + step.stage.step_count):
        built += batcher.examples(replace(step, number=number), rows)
        if len(built) >= count:
            break
    return built[:count]


def format_examples(plan: Plan, shown: dict[str, list[ExampleRecord]]) -> str:
    wrapper = textwrap.TextWrapper(
        110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    blocks = [LEGEND]
    for name, found in shown.items():
        summary = (type(plan.tasks[name]).__doc__ or "").strip().split("\n")[0]
        blocks.append(f"== {name}: {summary} (in a step of {', '.join(found[0]['step_tasks'])})")
        blocks += [wrapper.fill(f"row {example['row']}: {_marked(example)}") for example in found]
    return "\n\n".join(blocks)


def _marked(example: ExampleRecord) -> str:
    words = list(example["tokens"])
    for at in example["altered"]:
        words[at] += "*"
    for at, label in example["labels"].items():
        words[at] += f"{{{label}}}"
    return " ".join(words)
