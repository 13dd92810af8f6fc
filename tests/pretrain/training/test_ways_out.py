"""Whatever ends a run while its weights are sound, it saves first."""

import errno
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import forked
import kit
import pretrain
from forked import Forked
from kit import PRETRAIN, STEP, Process
from pretrain import UserError
from pretrain.training.monitor import Monitor
from pretrain.training.optimizers import Optimizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals")

FAULTY = """
import os, time
import torch
from pretrain import TokenTask

class Faulty(TokenTask):
    name = "faulty"
    batches = passes = 0

    def label(self, segment, example):
        return segment.tokens % 3

    def targets(self, rows):
        self.batches += 1
        if self.batches == 8:
            self.fail("batch", lambda: 1 / 0)
            self.fail("hang", lambda: time.sleep(600))
        return super().targets(rows)

    def head(self, encoder):
        head = super().head(encoder)
        head.register_forward_pre_hook(self.before_pass)
        return head

    def before_pass(self, *_):
        self.passes += 1
        if self.passes == 8:
            self.fail("memory", lambda: torch.empty(2**55))

    def fail(self, fault, act):
        if os.environ.get("FAULT") == f"{fault} on {os.environ['RANK']}":
            act()
"""


@pytest.fixture
def values(tiny, tmp_path):
    return tiny | {"modes": "so", "train_tokens": 8 * STEP, "log_interval": STEP}


@pytest.fixture
def endless(values, tmp_path):
    return [
        "--config",
        kit.write_config(
            tmp_path / "a.yaml", **values | {"train_tokens": "1B"}, save=tmp_path / "run"
        ),
    ]


def logged(run):
    text = log.read_bytes() if (log := run / "metrics.jsonl").exists() else b""
    return max(map(int, re.findall(rb'"step": (\d+),', text)), default=0)


def saved(run):
    return int(kit.checkpoints(run)[-1].name.removeprefix("step-"))


def assert_saved_all(run):
    assert 3 <= saved(run) >= logged(run)


def at_call(monkeypatch, owner, method, number, act):
    original, calls = getattr(owner, method), []

    def counting(*arguments):
        result = original(*arguments)
        calls.append(None)
        if len(calls) == number:
            act()
        return result

    monkeypatch.setattr(owner, method, counting)


def raising(error):
    def act():
        raise error

    return act


@pytest.mark.slow
def test_a_closed_log_ends_nothing_and_a_hang_up_then_saves(endless, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*PRETRAIN, *endless], env=environment, **pipes) as child:
        try:
            child.stdout.readline()
            child.stdout.close()
            while logged(tmp_path / "run") < 3:
                assert child.poll() is None
                time.sleep(0.05)
            child.send_signal(signal.SIGHUP)
            assert child.wait(120) == 128 + signal.SIGHUP
        finally:
            child.kill()
    assert_saved_all(tmp_path / "run")


def test_under_nohup_a_hang_up_ends_nothing(values, tmp_path, monkeypatch):
    at_call(monkeypatch, Optimizer, "step", 2, lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert logged(kit.train(tmp_path, **values)) == 8
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_dead_data_worker_costs_no_step(values, tmp_path, monkeypatch):
    def kill_worker():
        (worker,) = set(psutil.Process().children()) - others
        worker.kill()

    others, values = set(psutil.Process().children()), values | {"train_tokens": 30 * STEP}
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="data worker died") as caught,
    ):
        at_call(patch, Optimizer, "step", 3, kill_worker)
        kit.train(tmp_path / "run", **values, num_workers=1)
    assert "The same command resumes" in caught.value.__notes__[0]
    assert_saved_all(tmp_path / "run")
    kit.assert_same_run(
        kit.train(tmp_path / "run", **values), kit.train(tmp_path / "unbroken", **values)
    )


def test_weights_that_were_being_updated_are_not_saved(values, tmp_path, monkeypatch):
    at_call(monkeypatch, Optimizer, "step", 3, raising(ZeroDivisionError()))
    with pytest.raises(ZeroDivisionError):
        kit.train(tmp_path, **values)
    assert kit.checkpoints(tmp_path) == []


def test_a_full_disk_at_the_log_is_named(values, tmp_path, monkeypatch, command):
    def fill_disk():
        monkeypatch.setattr(Monitor, "path", property(lambda _: Path("/dev/full")), raising=False)

    at_call(monkeypatch, Optimizer, "step", 3, fill_disk)
    status, _, err = command(
        "--config", kit.write_config(tmp_path / "a.yaml", **values, save=tmp_path / "run")
    )
    assert (
        status == 1 and "No space left on device: '/dev/full'" in err and "is saved at step" in err
    )


def test_a_full_disk_at_the_export_is_named(values, tmp_path, monkeypatch):
    import safetensors

    run = kit.train(tmp_path / "run", **values)
    error = safetensors.SafetensorError(f"I/O error: {os.strerror(errno.ENOSPC)}")
    monkeypatch.setattr(
        "transformers.PreTrainedModel.save_pretrained", lambda *_, **__: raising(error)()
    )
    with pytest.raises(UserError, match=r"elsewhere.*No space"):
        pretrain.export(run, tmp_path / "elsewhere")


def test_a_cache_cleared_in_mid_run_costs_nothing(values, tmp_path, monkeypatch):
    at_call(monkeypatch, Optimizer, "step", 2, lambda: shutil.rmtree(tmp_path / "cache"))
    run = kit.train(tmp_path / "run", **values, cache_dir=str(tmp_path / "cache"))
    assert (run / "model/tokenizer.json").exists() and saved(run) == 8


def test_a_log_whose_checkpoints_were_deleted_is_kept(values, tmp_path):
    log = (kit.train(tmp_path, **values) / "metrics.jsonl").read_bytes()
    for name in ("checkpoints", "model"):
        shutil.rmtree(tmp_path / name)
    assert [file.read_bytes() for file in kit.train(tmp_path, **values).glob("metrics-*")] == [log]


@pytest.mark.parametrize(
    ("corpus", "key"), [("text", "save"), ("text/**/*", "save"), ("text", "cache_dir")]
)
def test_a_run_does_not_write_among_its_text(values, tmp_path, corpus, key):
    (tmp_path / "text").mkdir()
    shutil.copy(values["train_data"], tmp_path / "text")
    changes = {
        "save": str(tmp_path / "run"),
        "train_data": str(tmp_path / corpus),
        key: str(tmp_path / "text/out"),
    }
    with pytest.raises(UserError, match=f"{key} is .*inside the corpus"):
        pretrain.train(pretrain.load_settings(**values | changes))
    assert not (tmp_path / "text/out").exists()


def test_a_library_call_leaves_the_callers_generator_and_handlers(values, tmp_path):
    before = torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    pretrain.export(kit.train(tmp_path / "run", **values), tmp_path / "out")
    assert torch.get_rng_state().equal(before[0]) and signal.getsignal(signal.SIGINT) == before[1]


@pytest.mark.slow
@pytest.mark.parametrize("documented", [True, False])
def test_slurms_warning_to_torchrun_saves(endless, tmp_path, documented):
    """With the documented flag it is passed on. Without, the ranks notice torchrun's death."""
    page = (Path(kit.__file__).parents[1] / "docs/from-scratch.md").read_text(encoding="utf-8")
    warning = signal.Signals["SIG" + re.search(r"#SBATCH.*--signal=(\w+)@", page)[1]]
    options = shlex.split(re.search(r"--signals-to-handle \S+", page)[0]) if documented else []
    with Process(
        [*kit.torchrun(2, *options), "-m", "pretrain", *endless], tmp_path / "log"
    ) as process:
        process.wait_until(lambda: logged(tmp_path / "run") >= 3)
        ranks = process.children()
        try:
            process.child.send_signal(warning)
            process.wait()
            psutil.wait_procs(ranks, 30)
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()
    assert_saved_all(tmp_path / "run")


@pytest.fixture(scope="module")
def faulty(tiny, tmp_path_factory):
    """The arguments of a run whose task can be told to fail, and that run on two sound ranks."""
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "faulty.py").write_text(FAULTY, encoding="utf-8")
    config = kit.write_config(
        folder / "a.yaml",
        **tiny | {"split": "1"},
        task_modules=folder / "faulty.py",
        modes="faulty",
        train_tokens=12 * STEP,
        log_interval=STEP,
        save_iters=4,
        keep_checkpoints=1,
    )
    arguments = ["-m", "pretrain", "--config", config]
    forked.run([*arguments, "--save", folder / "unbroken"], folder / "log", ranks=2)
    return arguments, folder / "unbroken"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("memory on 0", "out of memory"),
        ("memory on 1", "out of memory"),
        ("batch on 1", "ZeroDivisionError"),
    ],
)
def test_a_fault_on_either_rank_is_saved_and_resumes_exactly(faulty, tmp_path, fault, cause):
    arguments, unbroken = faulty
    run = tmp_path / "run"
    arguments = [*arguments, "--save", run]
    with Forked(arguments, tmp_path / "log", ranks=2, env={"FAULT": fault}) as job:
        assert 0 not in job.wait()
    assert cause in job.output
    assert "another rank has ended" in job.output
    assert "saved at step 7" in job.output
    assert [path.name for path in kit.checkpoints(run)] == ["step-00000007"]
    assert "step-00000007" in forked.run(arguments, tmp_path / "log", ranks=2)
    kit.assert_same_run(run, unbroken)


@pytest.mark.slow
def test_a_hung_rank_is_named_and_the_run_is_saved(faulty, tmp_path):
    run = tmp_path / "run"
    command = [*kit.torchrun(2), *faulty[0], "--save", run, "--distributed-timeout-s", 15]
    with Process(command, tmp_path / "log", env={"FAULT": "hang on 1"}) as process:
        assert process.wait() != 0
    assert "distributed_timeout_s (15)" in process.output
    assert "The run is saved at step" in process.output
    assert_saved_all(run)


def test_a_rescue_does_not_wait_for_a_stuck_gpu(h100, values, tmp_path, monkeypatch):
    def fail_at_third_line(line):
        if line["step"] == 3:
            raise RuntimeError("another rank is gone")

    def notes(folder):
        settings = pretrain.load_settings(**values, save=str(folder), num_workers=0, save_iters=2)
        with pytest.raises(RuntimeError, match="gone") as caught:
            pretrain.train(settings, on_log=fail_at_third_line)
        return " ".join(caught.value.__notes__)

    monkeypatch.setattr("pretrain.training.distributed.DEVICE_TIMEOUT_S", 0)
    assert "saved at step 3" in notes(tmp_path / "sound")
    h100.is_stuck = True
    assert "last checkpoint" in notes(tmp_path / "stuck")
    assert (saved(tmp_path / "sound"), saved(tmp_path / "stuck")) == (3, 2)
