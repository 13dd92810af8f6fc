"""Where a run goes, what it says about that, and what it does when the machine falls short."""

import json
import logging
import sys

import pytest
import torch
import torch.distributed as dist

import kit
from forked import Forked
from kit import STEP
from pretend_gpu import MAC, pretend_gpu
from pretrain.training.distributed import explain_collective_error

# It runs in each of two ranks, which believe that they have GPUs, and reports the chosen backend.
FAILING_TO_JOIN = """
import os, sys
from unittest import mock
import torch
import torch.distributed as dist
from pretend_gpu import pretend_gpu
from pretrain import UserError
from pretrain.training.distributed import World

def init_process_group(backend, **_):
    raise dist.DistBackendError(f"{backend} was chosen, and /dev/shm is too small")

with (
    pretend_gpu(),
    mock.patch.object(torch.cuda, "device_count", lambda: 2),
    mock.patch.object(dist, "is_nccl_available", lambda: sys.argv[1] == "nccl"),
    mock.patch.object(dist, "init_process_group", init_process_group),
):
    try:
        with World().joined():
            pass
    except UserError as error:
        print(error)
"""


@pytest.fixture
def values(tiny):
    return tiny | {"num_layers": 1, "train_tokens": 3 * STEP, "num_workers": 0}


@pytest.fixture
def flags(values, tmp_path):
    return ["--config", kit.write_config(tmp_path / "a.yaml", **values, save=tmp_path / "run")]


def test_the_first_lines_say_where_and_why(h100, flags, command, tmp_path):
    status, _, err = command(*flags, "--device", "cpu")
    assert status == 0
    assert "because device is cpu" in "".join(err.splitlines()[:3])
    assert not h100.calls["linear"]

    status, _, err = command(*flags, "--save", tmp_path / "auto")
    assert status == 0
    assert h100.card.name in "".join(err.splitlines()[:3])
    assert " left" in err


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_device_that_is_absent_is_refused(flags, command, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    status, _, err = command(*flags, "--device", device)
    assert status == 2
    assert "--device cpu" in err


def test_a_gpu_that_cannot_start_says_why_and_names_the_way_round(h100, flags, command):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "init", init)
        status, _, err = command(*flags)
        assert status == 2
        assert "too old" in err
        assert "device: cpu" in err
        assert command(*flags, "--device", "cpu")[0] == 0


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lamb"])
def test_a_mac_trains_on_mps_as_the_cpu_would(values, tmp_path, caplog, optimizer):
    values |= {"modes": "so,tf_idf,rg", "optimizer": optimizer, "save_iters": 2}
    values |= {"hidden_dropout": 0, "attention_dropout": 0}
    with pretend_gpu(MAC) as mac, caplog.at_level(logging.INFO):
        there = kit.metrics(kit.train(tmp_path / "mps", **values))[-1]
    assert "1 x mps" in caplog.text
    assert mac.calls["linear"]
    here = kit.metrics(kit.train(tmp_path / "cpu", **values))[-1]
    assert there["loss"] == pytest.approx(here["loss"], rel=1e-4)


def test_lack_of_memory_on_mps_suggests_a_micro_batch(flags, command, monkeypatch):
    def run_out(*_, **__):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)")

    monkeypatch.setattr(torch.Tensor, "backward", run_out)
    with pretend_gpu(MAC):
        status, _, err = command(*flags)
    assert status == 2
    assert "--micro-batch-size 4" in err


def test_fp16_finds_its_loss_scale_quietly(t4, values, tmp_path, caplog):
    """So heavy a loss overflows at the first scales."""
    values |= {"train_tokens": 12 * STEP, "loss_weights": {"mlm": 100}, "max_skipped_steps": 2}
    with caplog.at_level(logging.WARNING):
        run = kit.train(tmp_path, **values)
    skipped = [line["skipped"] for line in kit.metrics(run, "train")]
    assert skipped[:2] == [1, 1]
    assert skipped[-1] == 0
    assert caplog.text == ""


def test_in_fp16_a_gradient_that_no_scale_mends_ends_the_run(t4, flags, command):
    def spoil_gradient(module, _, output):
        if isinstance(module, torch.nn.Embedding) and output.requires_grad:
            output.register_hook(lambda gradient: gradient / 0)

    with torch.nn.modules.module.register_module_forward_hook(spoil_gradient):
        status, _, err = command(*flags, "--train-tokens", 20 * STEP, "--max-skipped-steps", 2)
    assert status == 2
    assert "diverged" in err


def test_check_needs_no_module_that_windows_lacks(flags, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr("pretrain.training.timing.TIMED_S", 0)
    status, out, _ = command("check", *flags, "--json")
    assert status == 0
    assert json.loads(out)["peak_memory_bytes"] > 1e8


@pytest.mark.parametrize("best_backend", ["nccl", "gloo"])
@pytest.mark.slow
def test_gpus_use_the_backend_that_torch_has_and_hear_why_it_fails(tmp_path, best_backend):
    script = tmp_path / "join.py"
    script.write_text(FAILING_TO_JOIN, encoding="utf-8")
    with Forked([script, best_backend], tmp_path / "log", ranks=2) as job:
        assert job.wait() == [0, 0], job.output
    assert job.output.count(f"{best_backend} was chosen, and /dev/shm is too small") == 2
    assert "another rank" not in job.output


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        # A race decides which of these two a hung rank causes.
        (RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting"), "(15)"),
        (RuntimeError("Application timeout caused pair closure"), "(15)"),
        (dist.DistBackendError("NCCL error: Connection closed by remote peer"), "remote peer"),
        (RuntimeError("[gloo/transport/tcp/device.cc:84] Unable to find address for: ib9"), "ib9"),
    ],
)
def test_an_error_among_the_ranks_is_explained(error, phrase):
    assert phrase in explain_collective_error(error, 15)


def test_a_tasks_own_timeout_is_not_blamed_on_the_ranks():
    assert explain_collective_error(RuntimeError("a task's own timeout"), 15) is None
