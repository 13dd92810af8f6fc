"""Fixtures for the whole suite. Outside data and hub models are optional: a test that lacks them skips."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from data_utils import hub
from data_utils.errors import UserError

# Two test processes share two cores, and the models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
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
