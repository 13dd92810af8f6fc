"""Weights from a mock hub on loopback: once for each cache, rank 0 first, whatever goes wrong."""

import json
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import kit
from backbones.loading import save_model
from data_utils.support import hub
from kit import Process, Rig
from mock_hub import COMMIT, MockHub
from pretrain import Stopped, UserError

NAME, WEIGHTS = "lab/tiny", "model.safetensors"


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    rig, root = Rig.of(**tiny), tmp_path_factory.mktemp("hub")
    save_model(
        rig.engine().model.encoder.model, rig.data.tokenizer, folder := root / "models" / NAME
    )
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
        values = tiny | {
            "init": NAME,
            "tokenizer": None,
            "train_tokens": 2 * kit.STEP,
            "save": tmp_path / "run",
        }
        config, port = kit.write_config(tmp_path / "a.yaml", **values | more), kit.free_port()
        with ExitStack() as stack:
            nodes = []
            for node, cache in enumerate(caches):
                launcher = kit.torchrun(ranks, "--nnodes", 2, "--node-rank", node, port=port)
                command = [
                    *launcher,
                    "-m",
                    "pretrain",
                    "--config",
                    config,
                    "--cache-dir",
                    tmp_path / cache,
                ]
                nodes.append(stack.enter_context(Process(command, tmp_path / f"log{node}")))
            return [node.wait() for node in nodes], [node.output for node in nodes]

    return launch


@pytest.mark.slow
def test_four_ranks_download_once_for_each_cache_however_slowly(two_nodes, server, tmp_path):
    server.slow(WEIGHTS, seconds=17, times=1)
    statuses, outputs = two_nodes(2, ["a", "b"], distributed_timeout_s=15)
    assert statuses == [0, 0], outputs
    assert (server.gets(WEIGHTS), server.gets(".py")) == (2, 0)
    assert [len(list((tmp_path / cache / "stores").glob("[!.]*"))) for cache in "ab"] == [1, 1]
    assert (tmp_path / "run" / "model" / WEIGHTS).exists()
    server.requests.clear()
    assert (hub.fetch(NAME, tmp_path / "b") / WEIGHTS).exists() and server.requests == []


@pytest.mark.slow
def test_nodes_that_share_a_cache_download_once(two_nodes, server):
    statuses, outputs = two_nodes(1, ["shared", "shared"])
    assert (statuses, server.gets(WEIGHTS)) == ([0, 0], 1), outputs


def test_a_failure_on_rank_0_reaches_the_other_node_with_its_cause(two_nodes, server):
    server.fail(WEIGHTS, status=403)
    statuses, outputs = two_nodes(1, ["a", "b"])
    assert 0 not in statuses and server.gets(WEIGHTS) == 1
    assert all("could not be fetched" in output and "403" in output for output in outputs), outputs
    assert "rank 0 failed" in outputs[1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_download_can_be_stopped_and_is_then_recovered(number, server, served, tmp_path):
    server.slow(WEIGHTS, seconds=300, times=1)
    code = f"from data_utils.support import hub; hub.fetch({NAME!r}, {str(tmp_path / 'cache')!r})"
    with Process([sys.executable, "-c", code], tmp_path / "log") as process:
        process.wait_until(server.stalled.is_set)
        process.child.send_signal(number)
        assert process.wait(timeout_s=60) == -number
    folder = hub.fetch(NAME, tmp_path / "cache")
    assert (folder / WEIGHTS).read_bytes() == (served / "models" / NAME / WEIGHTS).read_bytes()


def test_wrong_bytes_are_fetched_again_or_named_and_never_used(
    server, served, tmp_path, monkeypatch
):
    server.corrupt(WEIGHTS, times=1)
    assert (hub.fetch(NAME, tmp_path) / WEIGHTS).read_bytes() == (
        served / "models" / NAME / WEIGHTS
    ).read_bytes()
    server.corrupt(WEIGHTS)
    with pytest.raises(UserError, match=r"model\.safetensors.*does not match its hash"):
        hub.fetch(NAME, tmp_path / "other")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="could not be fetched"):
        hub.fetch(NAME, tmp_path / "other")


def test_a_warm_start_or_a_tokenizer_reads_no_weights(server, tmp_path, monkeypatch):
    checked, check = [], hub._matches_hash
    monkeypatch.setattr(
        hub, "_matches_hash", lambda file, entry: checked.append(file.name) or check(file, entry)
    )
    hub.fetch(NAME, tmp_path)
    assert checked.count(WEIGHTS) == 1
    hub.fetch(NAME, tmp_path, weights=False)
    server.requests.clear()
    for weights in (True, False):
        hub.fetch(NAME, tmp_path, weights=weights)
    assert (checked.count(WEIGHTS), server.requests) == (1, [])


WITH_DEFAULTS = """
import sys
from pathlib import Path
sys.path.append(sys.argv[1])
import mock_hub
from data_utils.support import hub
from glue_eval.reading.sources import from_hub
from glue_eval.tasks import TASKS
from huggingface_hub import constants, hf_hub_download

def cached():
    paths = Path(constants.HF_HUB_CACHE).rglob("*")
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}

asked = mock_hub.stub_xet(sys.argv[2])
theirs = Path(hf_hub_download("lab/twin", "model.safetensors"))
before = {path: time for path, time in cached().items() if path == theirs.resolve()}
for _ in range(2):
    files = [hub.fetch(name) / "model.safetensors" for name in ("lab/tiny", "lab/other")]
    files += from_hub(TASKS["rte"], "dev", None)
assert files[0].resolve() == theirs.resolve(), "the client shares one blob between the repositories"
assert before and before.items() <= cached().items()
assert [file.read_bytes() for file in files] == [file.read_bytes() for file in asked], asked
"""


def test_xet_files_come_once_with_the_clients_defaults_and_shared_blobs_stay(
    served, tmp_path, monkeypatch
):
    root = shutil.copytree(served, tmp_path / "served")
    for name in ("twin", "other"):
        shutil.copytree(root / "models" / NAME, root / "models/lab" / name)
    (root / "models/lab/other" / WEIGHTS).write_bytes(b"other weights")
    (glue := root / "datasets/nyu-mll/glue/rte").mkdir(parents=True)
    (glue / "validation-00000-of-00001.parquet").write_bytes(b"rows")
    with MockHub(root, xet=True) as server:
        server.patch(monkeypatch)
        command = [sys.executable, "-c", WITH_DEFAULTS, Path(kit.__file__).parent, root]
        kit.run(command, tmp_path / "log", env={"HF_HOME": str(tmp_path / "home")})
    assert server.gets(WEIGHTS) == server.gets(".parquet") == 0


def test_a_revision_is_pinned_and_its_commit_recorded(tiny, server, served, tmp_path):
    older = shutil.copytree(served / "models" / NAME, tmp_path / "older")
    (older / "config.json").write_text(
        (older / "config.json").read_text().replace("{", '{"mark": "v1",', 1)
    )
    server.revisions["v1"] = commit = "a" * 40, older
    assert "mark" not in (hub.fetch(NAME, tmp_path) / "config.json").read_text()
    values = {
        "init": f"{NAME}@v1",
        "tokenizer": None,
        "train_tokens": kit.STEP,
        "cache_dir": str(tmp_path),
    }
    run = kit.train(tmp_path / "run", **tiny | values)
    assert json.loads((run / "run.json").read_text())["start"]["commit"] == commit[0]
    assert "mark" in (run / "model/config.json").read_text()


def test_a_runs_config_repeats_it_and_resumes_it_after_the_hub_has_moved_on(
    tiny, server, served, tmp_path
):
    values = tiny | {"init": NAME, "tokenizer": None, "train_tokens": 2 * kit.STEP}
    here, elsewhere = ({"cache_dir": str(tmp_path / name)} for name in ("here", "elsewhere"))
    first = kit.train(tmp_path / "first", **values, **here)
    with pytest.raises(Stopped):
        kit.train(tmp_path / "stopped", **values, **here, time_limit=1e-9)

    newer = shutil.copytree(served / "models" / NAME, tmp_path / "newer")
    weights = {name: 2 * tensor for name, tensor in load_file(newer / WEIGHTS).items()}
    save_file(weights, newer / WEIGHTS, {"format": "pt"})
    server.revisions["main"] = "b" * 40, newer
    moved = kit.train(tmp_path / "moved", **values, **elsewhere)
    assert kit.metrics(moved) != kit.metrics(first)

    repeated = kit.train(tmp_path / "repeated", config=first / "config.yaml", **elsewhere)
    kit.assert_same_run(repeated, first)
    stopped = tmp_path / "stopped"
    kit.train(stopped, config=stopped / "config.yaml", time_limit=None, **elsewhere)
    kit.assert_same_run(kit.train(stopped, **values, **elsewhere), first)  # Either command works.
    assert f"init: {NAME}@{COMMIT}" in (stopped / "config.yaml").read_text()
    with pytest.raises(UserError, match="init was"):
        kit.train(stopped, **values | {"init": f"{NAME}@{'b' * 40}"}, **elsewhere)


def test_a_gated_model_asks_for_a_login_and_a_busy_hub_is_asked_again(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's pauses
    server.fail("api", status=401)
    with pytest.raises(UserError, match="hf auth login"):
        hub.fetch(NAME, tmp_path)
    for status in (429, 503):
        server.fail("api", status=status, times=2)
        assert (hub.fetch(NAME, tmp_path / str(status)) / WEIGHTS).exists()
    server.fail("api", status=503)
    with pytest.raises(UserError, match="503"):
        hub.fetch(NAME, tmp_path)


def test_a_hub_that_cannot_be_reached_is_not_asked_again(served, tmp_path, monkeypatch):
    with MockHub(served) as server:
        server.patch(monkeypatch)
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    with pytest.raises(UserError, match="network"):
        hub.fetch(NAME, tmp_path)
    assert pauses == []


def test_a_cache_that_transformers_filled_serves_offline(server, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    for kind in (AutoModel, AutoTokenizer):
        kind.from_pretrained(NAME, cache_dir=tmp_path / "hub")
    server.requests.clear()
    code = f"from data_utils.support import hub; print(list(hub.fetch({NAME!r}).iterdir()))"
    output = kit.run(
        [sys.executable, "-c", code],
        tmp_path / "log",
        env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)},
    )
    assert WEIGHTS in output and server.requests == []


def test_a_pickle_that_runs_code_is_refused(tiny, served, tmp_path):
    import torch

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    folder = shutil.copytree(
        served / "models" / NAME, tmp_path / "model", ignore=shutil.ignore_patterns(WEIGHTS)
    )
    torch.save({"bert.pooler.dense.bias": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="cannot be loaded"):
        Rig.of(**tiny, init=str(folder)).engine()
    assert not (tmp_path / "sprung").exists()
