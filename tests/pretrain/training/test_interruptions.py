"""Real processes, real signals and real kills."""

import os
import shutil
import signal
import sys

import pytest
import torch

import forked
import kit
from forked import Forked
from kit import STEP, Process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /proc")

STEPS = 160
STAGES = [
    {"tasks": {"so": STEPS // 2 * STEP}},
    {"tasks": {"so": STEPS // 4 * STEP, "rg+tf": STEPS // 4 * STEP}},
]
POISON = """
import os
from pretrain import TokenTask

class Poisoned(TokenTask):
    name = "poisoned"
    calls = 0

    def label(self, segment, example):
        return segment.tokens % 3

    def targets(self, rows):
        targets, self.calls = super().targets(rows), self.calls + 1
        if os.environ["RANK"] == "1" and (self.calls == 2 or self.calls > 4):
            targets.labels[0] = float("inf")
        return targets
"""


@pytest.fixture
def config(tiny, tmp_path):
    values = tiny | {"stages": STAGES, "log_interval": STEP, "save": tmp_path / "run"}
    return kit.write_config(tmp_path / "a.yaml", **values)


def saved(run):
    return int(kit.checkpoints(run)[-1].name.removeprefix("step-"))


def trained_past(run, step):
    log = run / "metrics.jsonl"
    return lambda: log.exists() and f'"train", "step": {step},'.encode() in log.read_bytes()


def test_one_process_survives_ctrl_c_and_a_kill_during_a_save(config, tmp_path, command):
    run, flags = tmp_path / "run", ["--config", config, "--keep-checkpoints", 1]
    with Forked(["-m", "pretrain", *flags, "--num-workers", 2], tmp_path / "log") as job:
        job.wait_until(trained_past(run, 3))
        workers = job.process().children()
        assert len(workers) == 2
        for worker in workers:
            worker.terminate()  # A batch queue signals every process of a job.
            mapped = [region.path for region in worker.memory_maps()]
            # A container may have no shared memory.
            assert not any("/dev/shm" in path or "libtorch" in path for path in mapped)
        job.process().suspend()
        status, _, err = command(*flags)
        assert status == 2
        assert "another run is using" in err
        job.process().send_signal(signal.SIGINT)
        job.process().resume()
        assert job.wait() == [130]
        assert "Stopped by SIGINT" in job.output
        assert "Traceback" not in job.output
        assert not any(worker.is_running() for worker in workers)
    stopped_at = saved(run)
    assert 3 <= stopped_at == kit.metrics(run)[-1]["step"] < STEPS

    def frozen_in_a_save():
        job.process().suspend()
        drafts = (run / "checkpoints").glob(".partial*/step-*/encoder")
        if any(draft.parent.name > kit.checkpoints(run)[-1].name for draft in drafts):
            return True
        job.process().resume()
        return False

    with Forked(["-m", "pretrain", *flags, "--save-iters", 1], tmp_path / "log") as job:
        # By this step, the first save in the background has been waited for.
        job.wait_until(trained_past(run, stopped_at + 3))
        job.wait_until(frozen_in_a_save)
    assert saved(run) > stopped_at
    assert (
        command(*flags)[0] == command("--config", config, "--save", tmp_path / "unbroken")[0] == 0
    )
    kit.assert_same_run(run, tmp_path / "unbroken")
    assert not list(run.rglob(".partial*"))


@pytest.mark.slow
def test_two_ranks_survive_signals_and_restart_by_themselves(config, tmp_path):
    run, arguments, step = tmp_path / "run", ["-m", "pretrain", "--config", config], 0
    kit.run([*kit.torchrun(2), *arguments, "--save", tmp_path / "unbroken"], tmp_path / "log")
    for send in (
        lambda process: process.children()[-1].terminate(),
        lambda process: process.child.terminate(),
        lambda process: os.killpg(process.child.pid, signal.SIGINT),
    ):
        with Process([*kit.torchrun(2), *arguments], tmp_path / "log") as process:
            process.wait_until(trained_past(run, step + 2))
            send(process)
            assert process.wait() != 0 and "Stopped by SIG" in process.output, process.output
        assert step + 2 <= saved(run) == kit.metrics(run)[-1]["step"]
        step = saved(run)

    with Process(
        [*kit.torchrun(2, "--max-restarts", "1"), *arguments], tmp_path / "log"
    ) as process:
        process.wait_until(trained_past(run, step + 2))
        process.children()[-1].kill()
        assert process.wait() == 0 and process.output.count("Resuming from") == 2, process.output
    kit.assert_same_run(run, tmp_path / "unbroken")


def test_a_run_saved_on_two_ranks_resumes_on_one_or_three(tiny, tmp_path, command):
    values = tiny | {"adam_eps": 1e-3}
    # The first stage has fewer pairs of rows than there will be ranks, yet `rg` is validated.
    values["stages"] = [
        {"tasks": {"so": 2 * STEP}, "batch_size": 4},
        {"tasks": {"rg": 4 * STEP, "so+cap": 4 * STEP}},
    ]
    values |= {"hidden_dropout": 0, "attention_dropout": 0, "save_iters": 7, "keep_checkpoints": 9}
    flags = ["--config", kit.write_config(tmp_path / "a.yaml", **values)]
    two = tmp_path / "two"
    forked.run(["-m", "pretrain", *flags, "--save", two], tmp_path / "log", ranks=2)
    for name in ("one", "three"):
        for later in kit.checkpoints(shutil.copytree(two, tmp_path / name)):
            if later.name > "step-00000007":
                shutil.rmtree(later)
    assert command(*flags, "--save", tmp_path / "one", "--micro-batch-size", 2)[0] == 0
    forked.run(["-m", "pretrain", *flags, "--save", tmp_path / "three"], tmp_path / "log", ranks=3)
    for name in ("one", "three"):
        torch.testing.assert_close(
            kit.tensors(tmp_path / name), kit.tensors(two), atol=1e-6, rtol=1e-4
        )
        for ours, theirs in zip(kit.metrics(tmp_path / name), kit.metrics(two), strict=True):
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)


def test_a_bad_loss_on_one_rank_is_skipped_by_all_and_a_streak_stops_the_run(tiny, tmp_path):
    (module := tmp_path / "poison.py").write_text(POISON)
    values = tiny | {
        "task_modules": module,
        "modes": "poisoned",
        "train_tokens": 12 * STEP,
        "split": "1",
    }
    values |= {
        "save": (run := tmp_path / "run"),
        "max_skipped_steps": 3,
        "save_iters": 1,
        "keep_checkpoints": 9,
    }
    config = kit.write_config(tmp_path / "a.yaml", **values)
    with Forked(["-m", "pretrain", "--config", config], tmp_path / "log", ranks=2) as job:
        assert job.wait() == [2, 2]
    assert "Step 2 is skipped: the poisoned loss is not finite" in job.output
    assert "diverged at step 7" in job.output
    assert [line["skipped"] for line in kit.metrics(run)] == [0, 1, 0, 0, 1, 1, 1]
    assert [path.name[-1] for path in kit.checkpoints(run)] == ["1", "3", "4"]
    tensors = kit.tensors(run)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert {int(value) for name, value in tensors.items() if name.endswith("/step")} == {3}
