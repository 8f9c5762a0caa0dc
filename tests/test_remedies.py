"""The advice in an error about a stream's description or state works when it is followed."""

from itertools import islice

import pytest

import streamdata as sd
from tests.helpers.records import ids_in, write_source


@pytest.fixture
def ids(tmp_path):
    return write_source(tmp_path / "a", [40, 20])


@pytest.fixture
def source(tmp_path, ids):
    return sd.source(tmp_path / "a")


def state_after(stream, batches, batch_size):
    loader = stream.loader(batch_size)
    list(islice(loader, batches))
    return loader.state_dict()


def resumed(stream, state, batch_size):
    loader = stream.loader(batch_size)
    loader.load_state_dict(state)
    return ids_in(loader)


def test_continue_from_goes_after_a_length(source, ids):
    state = state_after(source, 10, 1)
    with pytest.raises(sd.ConfigError, match="after steps or epochs"):
        source.continue_from(state)
    assert ids_in(source.steps(5, global_batch_size=1, lanes=1).continue_from(state).loader()) == ids[10:15]


def test_a_run_is_made_longer_for_a_state_beyond_its_end(source, ids):
    state = state_after(source.steps(9, global_batch_size=2, lanes=1), 6, 2)
    with pytest.raises(sd.StateError, match="Make the run longer"):
        resumed(source.steps(4, global_batch_size=2, lanes=1), state, 2)
    assert resumed(source.steps(8, global_batch_size=2, lanes=1), state, 2) == ids[12:16]


def test_a_skip_is_moved_to_the_step_that_the_error_names(source, ids):
    state = state_after(source.steps(9, global_batch_size=2, lanes=1), 6, 2)
    with pytest.raises(sd.StateError, match="a skip at step 6 or later"):
        resumed(source.steps(9, global_batch_size=2, lanes=1, skip={3: 1}), state, 2)
    assert resumed(source.steps(9, global_batch_size=2, lanes=1, skip={6: 1}), state, 2) == ids[14:20]


def test_a_seed_gives_epochs_other_orders(source, ids):
    with pytest.raises(sd.ConfigError, match="set a seed"):
        source.shuffle().with_epoch(1).epochs(1, global_batch_size=1)
    first, second = (ids_in(source.shuffle().with_seed(n).epochs(1, global_batch_size=1).loader()) for n in (1, 2))
    assert first != second and sorted(first) == sorted(second) == sorted(ids)


def test_a_state_from_the_middle_of_a_step_is_continued(source, ids):
    stream = source.steps(9, global_batch_size=4, lanes=1)
    state = state_after(stream, 5, 1)
    with pytest.raises(sd.StateError, match=r"middle of step 1.*continue_from"):
        resumed(stream, state, 4)
    assert ids_in(stream.continue_from(state).loader(4)) == ids[5:41]
