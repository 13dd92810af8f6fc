"""Memory and speed on long rows: a small ModernBERT on each attention path, at equal tokens.

    python benchmarks/long_rows.py [--lengths 256,4096] [--compare attention=dense,auto]
        [--peer FOLDER]

Each case is a real run in a process of its own, on one thread. Its documents are longer than any
row, so a row is one example, which is the hardest case for the unpadded path. `--peer` names a
checkout of another version to run as well.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

MODEL = {"family": "modernbert", "num_layers": 4, "hidden_size": 128, "vocab_size": 2000}


def write_corpus(path: Path) -> None:
    choose = random.Random(0)
    words = ["".join(choose.choices("abcdefghijklmnop", k=5)) for _ in range(500)]
    documents = (
        "\n".join(" ".join(choose.choices(words, k=20)) + " ." for _ in range(2000))
        for _ in range(4)
    )
    path.write_text("\n\n".join(documents), encoding="utf-8")


def measure(settings: dict[str, Any]) -> None:
    """Train, and print the median CPU time of a step and the peak memory of the process."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import pretrain

    ends: list[float] = []
    register_optimizer_step_post_hook(lambda *_: ends.append(time.process_time()))
    pretrain.train(pretrain.load_settings(**settings))
    seconds = statistics.median(after - before for before, after in pairwise(ends))
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def run_case(settings: dict[str, Any], checkout: Path, folder: Path) -> tuple[float, float]:
    paths = os.pathsep.join([str(checkout), str(checkout / "evaluate")])
    environment = os.environ | {
        "PYTHONPATH": paths,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    settings = settings | {"save": tempfile.mkdtemp(dir=folder), "cache_dir": str(folder / "cache")}
    command = [sys.executable, str(Path(__file__).resolve()), "--measure", json.dumps(settings)]
    done = subprocess.run(
        command, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True, check=True
    )
    seconds, megabytes = json.loads(done.stdout.splitlines()[-1])
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lengths", default="256,4096", help="tokens in a row")
    parser.add_argument("--tokens", type=int, default=4096, help="in a step")
    parser.add_argument(
        "--compare",
        default="attention=dense,auto",
        help="a setting and its values; `none` leaves it out",
    )
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, taking turns")
    parser.add_argument("--peer", type=Path)
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="any further setting"
    )
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
        return

    lengths, here = (
        [int(length) for length in options.lengths.split(",")],
        Path(__file__).resolve().parents[1],
    )
    cases: list[tuple[str, Path, dict[str, str]]] = (
        [("peer", options.peer.resolve(), {})] if options.peer else []
    )
    setting, _, values = options.compare.partition("=")
    cases += [
        (value, here, {} if value == "none" else {setting: value}) for value in values.split(",")
    ]
    rows, tokens = [], options.tokens
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(corpus := Path(scratch) / "corpus.txt")
        shared = MODEL | {"train_data": str(corpus), "presplit_sentences": True, "split": "1"}
        shared |= {"train_tokens": options.steps * tokens} | dict(
            each.split("=", 1) for each in options.set
        )
        for length in lengths:
            shape = {"seq_length": length, "batch_size": tokens // length}
            turns = [
                [
                    run_case(shared | shape | own, checkout, Path(scratch))
                    for _, checkout, own in cases
                ]
                for _ in range(options.repeats)
            ]
            results = np.median(turns, axis=0)
            for (name, *_), (seconds, megabytes) in zip(cases, results, strict=True):
                rows.append(
                    [
                        length,
                        name,
                        f"{seconds:.3f}",
                        f"{results[0][0] / seconds:.2f}x",
                        round(megabytes),
                    ]
                )
    print(tabulate(rows, ["Row", setting, "CPU s a step", "Speed", "Peak MB"], tablefmt="github"))


if __name__ == "__main__":
    main()
