import gc

import pytest

import streamdata as sd
from tests.helpers.data import write_shards


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """A Trainer collects garbage as it starts, which takes seconds if it must look through all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def documents(tmp_path):
    write_shards(tmp_path / "web", 60)
    return sd.source(tmp_path / "web").tokenize("bytes")
