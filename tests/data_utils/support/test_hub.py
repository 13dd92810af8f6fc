"""Weights from a mock hub on loopback: once for each cache, rank 0 first, whatever goes wrong."""

import sys
from contextlib import ExitStack

import pytest

import kit
from backbones.loading import save_model
from data_utils.support import hub
from kit import Process, Rig
from mock_hub import MockHub
from pretrain import UserError

NAME, WEIGHTS = "lab/tiny", "model.safetensors"


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    rig, root = Rig.of(**tiny), tmp_path_factory.mktemp("hub")
    save_model(rig.engine().model.encoder.model, rig.data.tokenizer, folder := root / "models" / NAME)
    (folder / "modeling_evil.py").write_text("raise SystemExit")
    return root


@pytest.fixture
def server(served, monkeypatch):
    with MockHub(served) as server:
        server.patch(monkeypatch)
        yield server


@pytest.fixture
def two_nodes(tiny, server, tmp_path):
    """Launches a torchrun for each node, and returns their exit statuses and outputs."""

    def launch(ranks, caches, **more):
        values = tiny | {"init": NAME, "tokenizer": None, "train_tokens": 2 * kit.STEP, "save": tmp_path / "run"}
        config, port = kit.write_config(tmp_path / "a.yaml", **values | more), kit.free_port()
        with ExitStack() as stack:
            nodes = []
            for node, cache in enumerate(caches):
                launcher = kit.torchrun(ranks, "--nnodes", 2, "--node-rank", node, port=port)
                command = [*launcher, "-m", "pretrain", "--config", config, "--cache-dir", tmp_path / cache]
                nodes.append(stack.enter_context(Process(command, tmp_path / f"log{node}")))
            return [node.wait() for node in nodes], [node.output for node in nodes]

    return launch


def test_four_ranks_download_once_for_each_cache_however_slowly(two_nodes, server, tmp_path):
    server.slow(WEIGHTS, seconds=17, times=1)
    statuses, outputs = two_nodes(2, ["a", "b"], distributed_timeout_s=15)
    assert statuses == [0, 0], outputs
    assert (server.gets(WEIGHTS), server.gets(".py")) == (2, 0)
    assert [len(list((tmp_path / cache / "stores").glob("[!.]*"))) for cache in "ab"] == [1, 1]
    assert (tmp_path / "run" / "model" / WEIGHTS).exists()
    server.requests.clear()
    assert (hub.fetch(NAME, tmp_path / "b") / WEIGHTS).exists() and server.requests == []


def test_nodes_that_share_a_cache_download_once(two_nodes, server):
    statuses, outputs = two_nodes(1, ["shared", "shared"])
    assert (statuses, server.gets(WEIGHTS)) == ([0, 0], 1), outputs


def test_a_failure_on_rank_0_reaches_the_other_node_with_its_cause(two_nodes, server):
    server.fail(WEIGHTS, status=403)
    statuses, outputs = two_nodes(1, ["a", "b"])
    assert 0 not in statuses and server.gets(WEIGHTS) == 1
    assert all("could not be fetched" in output and "403" in output for output in outputs), outputs
    assert "rank 0 failed" in outputs[1]


def test_a_killed_download_is_recovered_and_leaves_nothing(server, served, tmp_path):
    server.slow(WEIGHTS, seconds=300, times=1)
    code = f"from data_utils import hub; hub.fetch({NAME!r}, {str(tmp_path / 'cache')!r})"
    with Process([sys.executable, "-c", code], tmp_path / "log") as process:
        process.wait_until(server.stalled.is_set)
    assert list(tmp_path.rglob("*.incomplete"))
    folder = hub.fetch(NAME, tmp_path / "cache")
    assert (folder / WEIGHTS).read_bytes() == (served / "models" / NAME / WEIGHTS).read_bytes()
    assert not list(tmp_path.rglob("*.incomplete"))


def test_wrong_bytes_are_fetched_again_or_named(server, served, tmp_path):
    right = (served / "models" / NAME / WEIGHTS).read_bytes()
    server.corrupt(WEIGHTS, times=1)
    file = hub.fetch(NAME, tmp_path) / WEIGHTS
    assert file.read_bytes() == right
    file.write_bytes(right[:-1] + b"?")  # the disk rots
    assert (hub.fetch(NAME, tmp_path) / WEIGHTS).read_bytes() == right
    server.corrupt(WEIGHTS)
    with pytest.raises(UserError, match=r"model\.safetensors.*does not match its hash"):
        hub.fetch(NAME, tmp_path / "other")


def test_a_cache_that_transformers_filled_serves_offline(server, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    for kind in (AutoModel, AutoTokenizer):
        kind.from_pretrained(NAME, cache_dir=tmp_path / "hub")
    server.requests.clear()
    code = f"from data_utils import hub; print(list(hub.fetch({NAME!r}).iterdir()))"
    output = kit.run(
        [sys.executable, "-c", code], tmp_path / "log", env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    )
    assert WEIGHTS in output and server.requests == []


def test_a_pickle_that_runs_code_is_refused(tiny, served, tmp_path):
    import shutil

    import torch

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    folder = shutil.copytree(served / "models" / NAME, tmp_path / "model", ignore=shutil.ignore_patterns(WEIGHTS))
    torch.save({"bert.pooler.dense.bias": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="cannot be loaded"):
        Rig.of(**tiny, init=str(folder)).engine()
    assert not (tmp_path / "sprung").exists()
