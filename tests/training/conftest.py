import pytest

import kit
from pretrain.cli import main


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
