"""Steps of several micro-batches: how they are cut, how they stop, and the time that is left."""

import re
import signal

import pytest
import torch

import forked
import kit
from forked import Forked
from kit import STEP
from pretrain.training import monitor

# Its head keeps running statistics, and sends its own process a signal in a chosen pass.
SIGNALLING = """
import os, signal
import torch
from pretrain import TokenTask

class Signalling(TokenTask):
    name = "signalling"

    def label(self, segment, example):
        return segment.tokens % 3

    def head(self, encoder):
        head = super().head(encoder)
        head.register_buffer("passes", torch.zeros(()))
        head.register_forward_pre_hook(self.before_pass)
        self.counts = {"training": 0, "scoring": 0}
        return head

    def before_pass(self, head, _):
        kind = "training" if head.training else "scoring"
        head.passes += head.training
        self.counts[kind] += 1
        here = f"{kind} pass {self.counts[kind]} on {os.environ.get('RANK', 0)}"
        if os.environ.get("SIGNAL_AT") == here:
            signal.raise_signal(signal.SIGTERM)
        print(here, flush=True)
"""
STOPPED = 128 + signal.SIGTERM


@pytest.fixture(scope="module")
def arguments(tiny, tmp_path_factory):
    """Three steps of nine passes. Of two ranks, one has four of them and the other five."""
    folder = tmp_path_factory.mktemp("signalling")
    (folder / "signalling.py").write_text(SIGNALLING, encoding="utf-8")
    config = kit.write_config(
        folder / "a.yaml",
        **tiny | {"num_layers": 1, "batch_size": 9, "eval_rows": 9},
        task_modules=folder / "signalling.py",
        modes="signalling",
        micro_batch_size=1,
        train_tokens=3 * 9 * tiny["seq_length"],
        save_iters=1,
    )
    return ["-m", "pretrain", "--config", config]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    runs = {ranks: tmp_path_factory.mktemp("unbroken") / "run" for ranks in (1, 2)}
    for ranks, run in runs.items():
        forked.run([*arguments, "--save", run], run.with_name("log"), ranks=ranks)
    return runs


@pytest.mark.parametrize(
    ("ranks", "signal_at", "last_pass", "saved_at"),
    [
        (1, "training pass 12 on 0", "training pass 18 on 0", 2),
        (1, "scoring pass 3 on 0", "scoring pass 9 on 0", 0),
        # The ranks act on a vote one step after it.
        (2, "training pass 2 on 1", "training pass 10 on 1", 2),
    ],
    ids=["a step", "a validation", "two ranks"],
)
def test_a_signal_stops_the_run_after_its_step_and_the_resume_is_exact(
    arguments, unbroken, tmp_path, ranks, signal_at, last_pass, saved_at
):
    run = tmp_path / "run"
    arguments = [*arguments, "--save", run]
    env = {"SIGNAL_AT": signal_at}
    with Forked(arguments, tmp_path / "log", ranks=ranks, env=env) as job:
        assert job.wait() == [STOPPED] * ranks, job.output
    assert re.findall(rf"\w+ pass \d+ on {ranks - 1}", job.output)[-1] == last_pass
    assert f"saved at step {saved_at}" in job.output
    forked.run(arguments, tmp_path / "log", ranks=ranks)
    kit.assert_same_run(run, unbroken[ranks])


def test_a_slow_cpu_gets_small_micro_batches(tiny, tmp_path, command, monkeypatch):
    layer_weights = 12 * tiny["num_layers"] * tiny["hidden_size"] ** 2
    two_rows = 6 * layer_weights * 2 * tiny["seq_length"]
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    monkeypatch.setattr("pretrain.training.step.CPU_OPERATIONS_PER_THREAD", two_rows)
    config = kit.write_config(tmp_path / "a.yaml", **tiny, train_tokens=2 * STEP)

    assert command("--config", config, "--save", tmp_path / "a", "--micro-batch-size", 8)[0] == 0
    monkeypatch.undo()
    assert command("--config", config, "--save", tmp_path / "b", "--micro-batch-size", 2)[0] == 0
    kit.assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_slow_run_logs_the_time_left_after_each_step(tiny, tmp_path, command):
    """On a clock that only the passes move: 10 s to score one and 30 s to train one."""

    now = [0.0]

    def tick(module, *_):
        if type(module).__name__ == "BertEmbeddings":
            now[0] += 30 if module.training else 10

    config = kit.write_config(tmp_path / "a.yaml", **tiny, train_tokens=31 * STEP)
    with (
        pytest.MonkeyPatch.context() as patch,
        torch.nn.modules.module.register_module_forward_hook(tick),
    ):
        patch.setattr(monitor, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
        _, _, err = command("--config", config, "--save", tmp_path / "run", "--micro-batch-size", 2)
    # A step is four passes, and the first step is not timed.
    left = dict(re.findall(r"step (\d+)/31 .*?([\d:]+) left", err))
    assert (left["2"], left["3"], left["30"], "1" in left) == ("58:00", "56:00", "02:00", False)
