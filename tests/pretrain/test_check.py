"""`check` takes real steps and writes no run. How well it foretells the time is for the benchmark to show."""

import json

import pytest
import torch

import kit
from kit import STEP, Rig
from pretrain import check
from pretrain.training.model import Model


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "TIMED_S", 0)
    stages = [
        {"tasks": {"so": 100 * STEP, "rg": 50 * STEP}},
        {"tasks": {"so": 30 * 8 * 96}, "seq_length": 96},
    ]
    return kit.write_config(tmp_path / "a.yaml", **tiny, stages=stages, save=tmp_path / "run")


def test_each_shape_is_tried_and_the_run_is_the_sum_of_its_steps(
    config, tiny, tmp_path, command, monkeypatch
):
    tried, real = [], check._step_s

    def step_s(run, engine, step):
        assert real(run, engine, step) > 0
        tried.append((step.tasks, step.stage.style.seq_length))
        return 1000.0 * len(tried)

    monkeypatch.setattr(check, "_step_s", step_s)
    status, out, _ = command("check", "--config", config, "--json")
    found = json.loads(out)
    assert status == 0 and tried == [(("mlm", "so"), 48), (("mlm", "rg"), 48), (("mlm", "so"), 96)]
    assert found["seconds"] == pytest.approx(100 * 1000 + 50 * 2000 + 30 * 3000, rel=0.01)
    assert (found["device"], found["attention"]) == ("cpu", "dense") or torch.cuda.is_available()
    (corpus,) = Rig.of(**tiny).data.batcher.corpora.values()
    assert found["passes"] == {"telltale.txt": pytest.approx(210 * STEP / corpus.tokens, rel=0.07)}
    assert found["peak_memory_bytes"] > 1e6 and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("most", "advice"), [(3, "--micro-batch-size 2."), (0, "--checkpoint-activations")]
)
def test_a_batch_that_does_not_fit_gets_a_micro_batch_that_does(
    config, command, monkeypatch, most, advice
):
    forward = Model.forward

    def within_memory(self, batch, *rest):
        if len(batch.host.rows) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, batch, *rest)

    monkeypatch.setattr(Model, "forward", within_memory)
    status, _, err = command("check", "--config", config)
    assert status == 2 and advice in err
