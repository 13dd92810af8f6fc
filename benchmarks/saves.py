"""How long training waits for a checkpoint of BERT-base, against how long it takes to write.

    python benchmarks/saves.py [FOLDER]

A real run of very short steps saves into FOLDER, which needs 5 GB free. It is by default the
temporary folder.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import pretrain
from data_utils.support.console import table
from pretrain.training.saving import Saver

SAVES, STEPS_BETWEEN, LENGTH = 4, 20, 16
RUN: dict[str, Any] = {
    "train_data": "builtin:python-docs",
    "tokenizer": "google-bert/bert-base-uncased",
    "split": [1],
}
RUN |= {"batch_size": 1, "seq_length": LENGTH, "save_iters": STEPS_BETWEEN, "keep_checkpoints": 1}


def timed(method: Callable[..., None], seconds: list[float]) -> Callable[..., None]:
    def call(*arguments: Any, **options: Any) -> None:
        began = time.perf_counter()
        method(*arguments, **options)
        seconds.append(time.perf_counter() - began)

    return call


def main() -> None:
    waits: list[float] = []
    writes: list[float] = []
    with (
        tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder,
        mock.patch.multiple(
            Saver, save=timed(Saver.save, waits), _write=timed(Saver._write, writes)
        ),
    ):
        pretrain.train(
            pretrain.load_settings(
                **RUN, train_tokens=(SAVES + 1) * STEPS_BETWEEN * LENGTH, save=folder
            )
        )
    # The run's last save is in the foreground, so it shows what a save costs without the thread.
    rows = [
        [
            str(number + 1),
            f"{waits[number]:.2f}",
            f"{writes[number]:.2f}",
            f"{waits[number] / waits[-1]:.0%}",
        ]
        for number in range(SAVES + 1)
    ]
    print(
        table(["save", "training waits, s", "writing takes, s", "wait over the last save's"], rows)
    )


if __name__ == "__main__":
    main()
