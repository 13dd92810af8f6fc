"""Between log lines a step makes one copy and waits for nothing, with no change in its results."""

import json
import logging
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import forked
import kit
import pretrain
from kit import STEP, Rig
from pretrain import Stopped, UserError
from pretrain.training.parallel import Parallel
from pretrain.training.step import Engine
from pretrain.training.transfer import to_device

COUNTER = Path(__file__).with_name("step_counter.py")
count = runpy.run_path(str(COUNTER))["count"]


@pytest.fixture
def values(tiny):
    """Ten steps, with a log line after the fifth and the last. Two heads take turns to be idle."""
    stages = [{"tasks": {"so+tf_idf": 5 * STEP, "rg+sbo": 5 * STEP}}]
    return tiny | {"stages": stages, "log_interval": 5 * STEP, "split": "1", "micro_batch_size": 2}


def saved_steps(run):
    return [int(path.name.removeprefix("step-")) for path in kit.checkpoints(run)]


def without(key, steps):
    return [{name: number for name, number in step.items() if name != key} for step in steps]


def test_a_gpu_gets_one_copy_a_step_and_is_waited_for_once_a_log_line(gpu, values, tmp_path):
    seen = []

    def note_and_reset(line):
        seen.append((gpu.calls.pop("copy without a wait", 0), gpu.waits.total()))
        gpu.waits.clear()

    settings = pretrain.load_settings(**values, save=str(tmp_path), num_workers=0)
    pretrain.train(settings, on_log=note_and_reset)
    # The sixth step's batches were sent before the first line.
    assert seen[1] == (4, 1)


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, 9),
        ({"optimizer": "lamb"}, 25),
        ({"optimizer": "muon", "family": "modernbert", "precision": "bf16"}, 130),
    ],
)
def test_an_update_takes_few_operator_calls(tiny, tmp_path, options, calls):
    steps = count(tiny | options | {"save": str(tmp_path), "train_tokens": 2 * STEP, "split": "1"})
    assert 0 < steps[1]["optimiser calls"] <= calls


def test_ranks_wait_for_each_other_only_at_a_log_line(values, tmp_path):
    values |= {
        "save": str(tmp_path / "run"),
        "stages": [{"tasks": {"so": 5 * STEP, "cap": 5 * STEP}}],
        "micro_batch_size": 4,
    }
    forked.run([COUNTER, json.dumps(values), tmp_path], tmp_path / "log", ranks=2)
    quiet = {"device collectives": 1, "host collectives": 2}
    # DDP waits once in the first step of each kind, to learn which parameters are idle.
    waits = quiet | {"syncs": 1}
    for rank in range(2):
        steps = without("optimiser calls", json.loads((tmp_path / f"{rank}.json").read_text()))
        assert steps[:8] == [waits, waits, quiet, quiet, waits, quiet, quiet, quiet]


def test_the_one_copy_holds_every_array(tiny):
    batches = Rig.of(**tiny, modes="rg,fs,so,tf_idf,sbo", micro_batch_size=2).work(0)[1]
    for batch, moved in zip(batches, to_device(batches, torch.device("cpu")), strict=True):
        pairs = [
            (getattr(moved, name), getattr(batch, name))
            for name in ("ids", "types", "positions", "owners", "reads")
        ]
        for name, targets in batch.targets.items():
            pairs += [(moved.places[name], targets.reads), (moved.labels[name], targets.labels)]
        for tensor, array in pairs:
            torch.testing.assert_close(tensor, torch.from_numpy(array), rtol=0, atol=0)


def before_steps(monkeypatch, numbers, act):
    update = Engine.update

    def watched(engine, work, *rest):
        undo = act(engine) if work.step.number + 1 in numbers else None
        try:
            return update(engine, work, *rest)
        finally:
            if undo:
                undo.remove()

    monkeypatch.setattr(Engine, "update", watched)


def spoil(engine):
    return engine.model.encoder.model.get_input_embeddings().weight.register_hook(
        lambda gradient: gradient / 0
    )


def test_a_streak_that_ends_before_the_log_line_still_ends_the_run(
    values, tmp_path, monkeypatch, caplog
):
    before_steps(monkeypatch, (2, 3), spoil)
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(UserError, match="at step 3: the gradient is not finite for 2"),
    ):
        kit.train(tmp_path, **values, max_skipped_steps=2, save_iters=4)
    assert "Step 2 is skipped" in caplog.text and kit.checkpoints(tmp_path) == []


@pytest.mark.parametrize(
    "end", [lambda _: signal.raise_signal(signal.SIGTERM), lambda _: 1 / 0], ids=["stop", "crash"]
)
def test_a_run_that_ends_between_log_lines_keeps_its_unread_steps(
    values, tmp_path, monkeypatch, end
):
    values |= {"micro_batch_size": None}
    before_steps(monkeypatch, (2,), spoil)
    with monkeypatch.context() as patch, pytest.raises((Stopped, ZeroDivisionError)) as caught:
        before_steps(patch, (3,), end)
        kit.train(tmp_path / "run", **values)
    assert saved_steps(tmp_path / "run") == [3 if caught.type is Stopped else 2]
    kit.assert_same_run(
        kit.train(tmp_path / "run", **values), kit.train(tmp_path / "unbroken", **values)
    )
    assert [line["skipped"] for line in kit.metrics(tmp_path / "run")] == [1, 0]


@pytest.mark.parametrize(("family", "most"), [("bert", 2), ("modernbert", 4)])
def test_compile_settles(tiny, monkeypatch, family, most):
    """Each stage's shape may cost a graph, and no step may. The back end only counts."""
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, **options, backend=counting)
    )
    torch.compiler.reset()
    stages = [
        {"tasks": {"mlm": 2 * STEP, "so": 2 * STEP}},
        {"tasks": {"cap": 4 * STEP}, "seq_length": 32},
    ]
    values = tiny | {
        "family": family,
        "stages": stages,
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    rig, seen = Rig.of(**values, compile=True), []
    compiled, plain = rig.engine(), Rig.of(**values).engine()
    for number in range(rig.plan.steps):
        assert compiled.train(*rig.work(number)).losses == pytest.approx(
            plain.train(*rig.work(number)).losses, rel=1e-4
        )
        seen.append(len(graphs))
    assert seen == [seen[0]] * 4 + [seen[-1]] * 6 and 0 < seen[-1] <= most


def test_ddp_does_not_cut_a_compiled_layer(monkeypatch):
    """By default dynamo would cut this one in two, since DDP's first bucket holds 1 MB."""
    graphs = []
    layer = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
    layer = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel = Parallel(layer)
        with parallel.step(None):
            parallel(torch.ones(2, 600)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert len(graphs) == 1
