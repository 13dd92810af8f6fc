"""The CUDA paths. Run them with `pytest -m gpu`."""

from importlib.util import find_spec

import pytest
import torch

import kit
from kit import STEP, Rig
from pretrain.training.distributed import World

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
needs_bf16 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0),
    reason="needs a GPU with bf16",
)
needs_apex = pytest.mark.skipif(not find_spec("apex"), reason="needs NVIDIA apex")


@pytest.fixture
def values(tiny):
    return tiny | {
        "modes": "rg,fs,so,tf_idf,sbo",
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "adam_eps": 1e-3,
    }


def losses(values, device, steps=3):
    rig = Rig.of(**values, device=device)
    engine = rig.engine(World(rig.settings))
    return [engine.train(*rig.work(number)).losses for number in range(steps)]


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "fp32"}, 1e-3),
        ({"precision": "fp32", "compile": True}, 1e-3),
        ({"precision": "fp32", "optimizer": "lamb", "micro_batch_size": 2}, 1e-3),
        pytest.param({"precision": "bf16"}, 0.05, marks=needs_bf16),
        pytest.param(
            {"precision": "fp32", "optimizer": "apex_adam", "apex_layer_norm": True},
            1e-3,
            marks=needs_apex,
        ),
        pytest.param({"precision": "fp32", "optimizer": "apex_lamb"}, 1e-3, marks=needs_apex),
    ],
)
def test_the_gpu_follows_the_cpu(values, family, options, tolerance):
    plain = {
        "family": family,
        "optimizer": "lamb" if "lamb" in options.get("optimizer", "") else "adamw",
    }
    for ours, theirs in zip(
        losses(values | plain | options, "cuda"), losses(values | plain, "cpu"), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=needs_bf16)])
def test_low_precision_learns_and_resumes(values, tmp_path, precision):
    values |= {"precision": precision, "train_tokens": 60 * STEP, "save_iters": 30}
    run = kit.train(tmp_path / "a", **values)
    resumed = kit.train(tmp_path / "b", **values, load=str(kit.checkpoints(run)[0]))
    first, *_, last = kit.metrics(run, "valid")
    assert last["loss"]["mlm"] < first["loss"]["mlm"] - 0.1
    assert kit.metrics(resumed)[-1]["loss"] == pytest.approx(last["loss"], rel=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_nccl_follows_one_process(values, tmp_path):
    values |= {"precision": "fp32", "train_tokens": 4 * STEP}
    config = kit.write_config(
        tmp_path / "a.yaml", **values, save=tmp_path / "two", distributed_backend="nccl"
    )
    kit.run(
        [*kit.torchrun(2), "-m", "pretrain", "--config", config],
        tmp_path / "log",
        env={"NCCL_SOCKET_IFNAME": "lo"},
    )
    one = kit.train(tmp_path / "one", **values)
    torch.testing.assert_close(
        kit.tensors(tmp_path / "two"), kit.tensors(one), atol=1e-4, rtol=1e-3
    )
