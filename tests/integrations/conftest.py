import pytest

import streamdata as sd
from tests.support.data import write_shards


@pytest.fixture
def documents(tmp_path):
    write_shards(tmp_path / "web", 60)
    return sd.source(tmp_path / "web").tokenize("bytes")
