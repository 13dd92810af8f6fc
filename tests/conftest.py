"""Fixtures for the whole suite. Outside data and hub models are optional: a test that lacks them skips."""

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
# Under nohup or `&` these are ignored, which the tests' processes would inherit. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PRETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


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
    """Runs the command line in this process, and returns its status, standard output and standard error."""

    def run(*words):
        capsys.readouterr()
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run
