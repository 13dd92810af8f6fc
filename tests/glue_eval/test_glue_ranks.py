"""Sharing runs among ranks, with no process group, and among cores."""

import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch

from data_utils.support import files
from glue_eval import load_settings
from glue_eval.finetuning.worker import Worker
from glue_eval.reading.data import load_data
from glue_eval.scoring.sharing import run_trials
from glue_eval.scoring.trials import Trial, TrialProgress, TrialRecord, Trials

# A second rank that begins its first run and never ends it.
STUCK_RANK = """
import os, sys
from pathlib import Path
from glue_eval import load_settings
from glue_eval.reading.data import load_data
from glue_eval.scoring.sharing import run_trials
from glue_eval.scoring.trials import Trial, Trials

def work(run, *folders):
    print(run.seed, flush=True)
    sys.stdin.read()

os.environ.update(RANK="1", WORLD_SIZE="2")
settings = load_settings(data_dir=sys.argv[1], save=sys.argv[2], tasks="rte")
data = load_data(settings)["rte"]
trials = Trials(settings, "model", work, Path(sys.argv[2], "runs"))
run_trials([(trials, Trial(data, 0.1, 8, seed)) for seed in range(4)])
"""


def test_rank_0_does_the_free_runs_then_takes_over_from_a_dead_rank(
    toy_glue, tmp_path, monkeypatch
):
    monkeypatch.setenv("WORLD_SIZE", "2")
    settings, done = load_settings(data_dir=toy_glue, save=tmp_path / "out", tasks="rte"), []
    record = TrialRecord({}, TrialProgress(), 0.0, "rank 0", "fp32", {}, {}, {})
    runs = Trials(
        settings,
        "model",
        lambda trial, *folders: done.append(trial.seed) or record,
        tmp_path / "out/runs",
    )
    planned = [Trial(load_data(settings)["rte"], 0.1, 8, seed) for seed in range(4)]
    command = [sys.executable, "-c", STUCK_RANK, toy_glue, tmp_path / "out"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        assert other.stdout.readline() == "1\n"
        run_trials([(runs, trial) for trial in planned])
        assert done == [0, 2, 3]
        monkeypatch.setattr(
            files.log, "info", lambda *_: other.kill() or other.wait()
        )  # once rank 0 waits
        assert runs.record(planned[1]) == record
    assert done == [0, 2, 3, 1]
    assert not list(runs.root.glob(".partial*"))


def test_another_rank_returns_nothing_and_leaves_its_runs_for_rank_0(score, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert score(seeds=[1, 2]) == {}
    assert not (tmp_path / "out/results.json").exists()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("glue_eval.finetuning.worker.Worker.do", pytest.fail)
    assert score(seeds=[1, 2])["tasks"]["rte"]["score"] == 1


@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.device_count() > 0, reason="forks on Linux with no GPU"
)
@pytest.mark.parametrize("fork_fails", [False, True])
def test_trials_side_by_side_give_the_model_of_one_process(
    score, tmp_path, monkeypatch, request, fork_fails
):
    settings = {"seeds": [1, 2, 3], "max_epochs": 1, "keep_models": True}
    alone = score(**settings, save=tmp_path / "alone")["tasks"]["rte"]

    do, parent = Worker.do, os.getpid()
    both_have_begun = multiprocessing.Barrier(2)

    def meet_then_do(*arguments):
        mark = tmp_path / f"process-{os.getpid()}"
        if not mark.exists():
            mark.touch()
            both_have_begun.wait(60)
        assert os.getpid() == parent or not fork_fails
        return do(*arguments)

    monkeypatch.setattr(Worker, "do", meet_then_do)
    monkeypatch.setattr("glue_eval.scoring.sharing.usable_cores", lambda: 2)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    together = score(**settings)["tasks"]["rte"]
    assert len(list(tmp_path.glob("process-*"))) == torch.get_num_threads() == 2
    assert not multiprocessing.active_children()
    assert together["spread"] == alone["spread"]
    ours, theirs = (tmp_path / save / "models/rte/model.safetensors" for save in ("out", "alone"))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
def test_torchrun_gives_the_scores_of_one_process(score, toy_settings, make_model, tmp_path):
    shared = {"tasks": "stsb,rte", "seeds": "1,2,3", "transfer_from": "mnli"}
    shared |= {"baseline": make_model(seed=1), "keep_models": True}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    flags = [f"--{key}={value}" for key, value in (toy_settings | shared).items()]
    command = [sys.executable, "-m", *launcher, "-m", "glue_eval", *flags]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    assert len(re.findall("GLUE dev set", finished.stdout)) == 1
    together = json.loads((tmp_path / "out/results.json").read_bytes())["tasks"]
    for name, task in score(**shared, save=tmp_path / "alone")["tasks"].items():
        assert [seed["score"] for seed in together[name]["seeds"]] == pytest.approx(
            [s["score"] for s in task["seeds"]]
        )
        assert together[name]["gain"] == pytest.approx(task["gain"], abs=1e-4)
        assert (tmp_path / "out/models" / name / "model.safetensors").is_file()
