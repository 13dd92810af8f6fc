"""Kills a two-rank run at random, often during saves, and compares it with an unbroken one.

    python tests/soak.py [KILLS]

It takes some minutes, so it is no part of the test suite.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

import kit

STEPS_A_KILL = 30


def soak(folder, kills):
    rng, run = random.Random(0), folder / "run"
    documents = kit.telltale_documents()
    values = kit.TINY | {
        "train_data": kit.write_corpus(folder / "text.txt", documents),
        "presplit_sentences": True,
        "vocab_size": 200,
        "modes": "mlm,rg,so,tf_idf",
        "schedule": "continual",
        "train_tokens": kills * STEPS_A_KILL * kit.STEP,
        "log_interval": kit.STEP,
        "eval_tokens": 20 * kit.STEP,
        "save_iters": 4,
        "keep_checkpoints": 1,
    }
    arguments = ["-m", "pretrain", "--config", kit.write_config(folder / "a.yaml", **values)]
    kit.run([*kit.torchrun(2), *arguments, "--save", folder / "unbroken"], folder / "log")

    def saving():
        return bool(list(run.glob("checkpoints/.partial*/step-*")))

    during_saves = 0
    for number in range(1, kills + 1):
        with kit.Process([*kit.torchrun(2), *arguments, "--save", run], folder / "log") as process:
            before = kit.checkpoints(run)
            process.wait_until(lambda before=before: kit.checkpoints(run)[-1:] > before[-1:])
            time.sleep(rng.uniform(0, 0.6))
            victims = rng.sample(process.children(), rng.choice([1, 2]))
            if number % 2:
                process.wait_until(saving)
                victims = process.children()
            for victim in victims:
                victim.kill()
        during_saves += saving()
        print(
            f"kill {number}: after {kit.checkpoints(run)[-1].name}{', during a save' * saving()}",
            flush=True,
        )
    kit.run([*kit.torchrun(2), *arguments, "--save", run], folder / "log")
    kit.assert_same_run(run, folder / "unbroken")
    print(f"{kills} kills, {during_saves} during saves: all its state equals the unbroken run's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PRETRAIN_CACHE"] = scratch
        soak(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 20)
