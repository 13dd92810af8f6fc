"""Fixtures for the whole suite. A test that lacks outside data or a hub model skips."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import kit
from data_utils.support import hub
from data_utils.support.errors import UserError
from pretrain.cli import main

# Two test processes share two cores, and the models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Results are compared to the bit, so tests run on the CPU unless they are marked `gpu`.
os.environ["PRETRAIN_DEVICE"] = "cpu"
os.environ["PRETRAIN_CPU_BF16"] = "0"
# Under nohup or `&` these signals are ignored, and the tests' processes would inherit that.
# They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PRETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def charts_rendered_where_marked(request):
    """Every run ends with a report, and rendering its charts takes longer than a toy run does."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("charts"):
            patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        yield


@pytest.fixture(autouse=True)
def real_gpu_where_marked(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("PRETRAIN_DEVICE")


def on_pretend_gpu(card):
    import pretend_gpu  # It imports torch, which many tests do without.

    with pretend_gpu.pretend_gpu(getattr(pretend_gpu, card)) as gpu:
        yield gpu


@pytest.fixture(params=["H100", "T4"])
def gpu(request):
    """Runs the test on a pretend H100 (bf16, flash attention), and again on a T4 (fp16, dense)."""
    yield from on_pretend_gpu(request.param)


@pytest.fixture(params=["T4", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Runs the test on a pretend T4 and, in `make gpu-check`, on the real device. That is None."""
    if request.param != "real":
        yield from on_pretend_gpu(request.param)
    elif pytest.importorskip("torch").cuda.is_available():
        yield None
    else:
        pytest.skip("needs a CUDA device")


@pytest.fixture
def h100():
    yield from on_pretend_gpu("H100")


@pytest.fixture
def t4():
    yield from on_pretend_gpu("T4")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real corpora (corpus/) and GLUE files (glue/, glue-hub/)."""
    folder = os.environ.get("PRETRAIN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set PRETRAIN_TEST_DATA to a folder of real corpora and GLUE files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def hub_model():
    """A function from a hub name to its local folder."""

    def fetch(name, weights=True):
        try:
            return hub.fetch(name, weights=weights)
        except UserError as error:
            pytest.skip(f"{name} cannot be fetched: {error}")

    return fetch


@pytest.fixture(scope="session")
def documents():
    return kit.telltale_documents()


@pytest.fixture(scope="session")
def text(documents, tmp_path_factory):
    """The settings that name a small telltale corpus and its tokenizer."""
    folder = tmp_path_factory.mktemp("text")
    return {
        "train_data": kit.write_corpus(folder / "telltale.txt", documents),
        "tokenizer": kit.save_tokenizer("wordpiece", documents, folder / "tokenizer"),
        "presplit_sentences": True,
    }


@pytest.fixture(scope="session")
def tiny(text):
    return kit.TINY | text


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns its status, stdout and stderr."""

    def run(*words):
        capsys.readouterr()
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run
