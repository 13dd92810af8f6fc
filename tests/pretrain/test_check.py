"""`check` takes real steps and writes no run. A benchmark shows how well it foretells the time."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import kit
from kit import STEP, Rig
from pretrain.training import timing


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "TIMED_S", 0)
    stages = [
        {"tasks": {"so": 100 * STEP, "rg": 50 * STEP}},
        {"tasks": {"so": 30 * 8 * 96}, "seq_length": 96},
    ]
    return kit.write_config(tmp_path / "a.yaml", **tiny, stages=stages, save=tmp_path / "run")


def after_each_pass(act):
    """Call `act` with the shape (rows, tokens) of each forward pass, and whether it trains."""

    def hook(module, _, output):
        if type(module).__name__ == "BertEmbeddings":
            act(tuple(output.shape[:2]), module.training)

    return register_module_forward_hook(hook)


def test_the_run_is_the_sum_of_its_steps_and_validations_and_compiles_once(
    config, tiny, tmp_path, command, monkeypatch
):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    compiled = set()

    def take_time(shape, training):
        clock.now += shape[0] * shape[1] * (3 if training else 1)
        if (shape, training) not in compiled:
            compiled.add((shape, training))
            clock.now += 100_000

    monkeypatch.setattr(timing, "time", clock)
    with after_each_pass(take_time):
        status, out, _ = command("check", "--config", config, "--json")
    assert status == 0
    found = json.loads(out)
    training = 3 * (150 * STEP + 30 * 8 * 96)
    # Each of three validations scores three tasks, and `rg` needs a first pass besides.
    validating = 3 * 4 * STEP
    assert found["seconds"] == pytest.approx(training + validating + len(compiled) * 1e5, abs=100)
    assert (found["device"], found["attention"]) == ("cpu", "dense")
    (corpus,) = Rig.of(**tiny).data.batcher.corpora.values()
    assert found["passes"] == {"telltale.txt": pytest.approx(210 * STEP / corpus.tokens, rel=0.07)}
    assert found["peak_memory_bytes"] > 1e6
    assert not (tmp_path / "run").exists()


def test_on_a_gpu_it_names_the_card_and_its_path(h100, config, command):
    status, out, _ = command("check", "--config", config)
    assert status == 0
    assert f"{h100.card.name}, bf16" in out
    assert "unpadded" in out


@pytest.mark.parametrize(
    ("most_rows", "advice"), [(3, "--micro-batch-size 2."), (0, "--checkpoint-activations")]
)
def test_a_batch_that_does_not_fit_gets_a_micro_batch_that_does(config, command, most_rows, advice):
    def use_memory(shape, training):
        if shape[0] > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with after_each_pass(use_memory):
        status, _, err = command("check", "--config", config)
    assert status == 2
    assert advice in err
