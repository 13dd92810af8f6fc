"""`precision: auto` in a run, on a CPU that is made to appear to have bf16 units."""

import signal

import pytest
import torch

import kit
import pretrain
from backbones import device


@pytest.fixture
def set_units(monkeypatch):
    monkeypatch.delenv("PRETRAIN_CPU_BF16")
    monkeypatch.setattr(device, "CPU_BF16_MIN_WIDTH", kit.TINY["hidden_size"])
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    return lambda present: monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"avx512_bf16": present}, raising=False
    )


def test_a_new_run_trains_in_bf16_and_one_that_began_in_fp32_stays(tiny, set_units, tmp_path):
    values = tiny | {"train_tokens": 4 * kit.STEP, "log_interval": 1}

    def interrupt(line):
        if line["step"] == 2:
            signal.raise_signal(signal.SIGINT)

    set_units(False)
    fp32 = kit.train(tmp_path / "fp32", **values)
    with pytest.raises(pretrain.Stopped):
        pretrain.train(pretrain.load_settings(save=str(tmp_path / "moved"), **values), interrupt)
    set_units(True)
    kit.assert_same_run(fp32, kit.train(tmp_path / "moved", **values))

    auto = kit.train(tmp_path / "auto", **values)
    bf16 = kit.train(tmp_path / "bf16", **values, precision="bf16")
    assert kit.metrics(auto, "train") == kit.metrics(bf16, "train") != kit.metrics(fp32, "train")
    # Validation is in fp32, so the untrained model gets the same loss.
    assert kit.metrics(auto, "valid")[0] == kit.metrics(fp32, "valid")[0]
    assert kit.metrics(auto, "valid")[0] != kit.metrics(bf16, "valid")[0]
