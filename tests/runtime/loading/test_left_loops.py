"""Where a loader's next loop starts after one that was left early."""

from itertools import islice

import pytest
import torch

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_shards

ENDINGS = {
    "steps": lambda rows: rows.steps(12, global_batch_size=4, lanes=2),
    "epochs": lambda rows: rows.epochs(2, global_batch_size=4, lanes=2),
    "no length": lambda rows: rows,
}


@pytest.fixture
def rows(tmp_path):
    write_shards(tmp_path, 30)
    return sd.source(tmp_path).holdout(0.3).shuffle().tokenize("bytes").pack(32)


@pytest.fixture
def optimizer():
    return torch.optim.SGD([torch.zeros(1)])


def trained(batches, optimizer):
    return batch_rows(optimizer.step() or batch for batch in batches)


@pytest.mark.parametrize("ending", ENDINGS)
def test_training_in_stretches_repeats_and_loses_nothing(rows, optimizer, ending):
    stream = ENDINGS[ending](rows)
    loader, seen = stream.loader(4), []
    next(iter(loader))
    seen += trained(islice(loader, 3), optimizer)
    for number, batch in enumerate(loader):
        if number == 2:
            break  # this batch was handed out, but not trained on
        seen += trained([batch], optimizer)
    list(islice(loader, 2))
    assert seen + trained(loader, optimizer) == rows_of(stream)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_loop_that_is_left_at_its_last_batch_has_ended(rows, optimizer, ending):
    stream = ENDINGS[ending](rows)
    whole, left = stream.loader(4), stream.loader(4)
    for _ in range(3):
        expected = list(whole)
        assert trained(islice(left, len(expected)), optimizer) == batch_rows(expected)


@pytest.mark.parametrize("ending", ["steps", "epochs"])
def test_a_step_may_follow_the_loop_that_took_its_batches(rows, optimizer, ending):
    stream, seen = ENDINGS[ending](rows), []
    loader = stream.loader(2) if ending == "steps" else stream.loader(2).follow(optimizer)
    for _ in range(3):
        seen += batch_rows(islice(loader, 2))
        optimizer.step()
    assert seen == rows_of(stream)[:12]


def test_looks_and_evaluations_between_steps_start_at_the_same_place(rows, optimizer):
    for stream, batches in [(rows, 3), (rows.validation(), 3), (ENDINGS["steps"](rows), 1)]:
        loader = stream.loader(2)
        for _ in range(2):
            assert batch_rows(islice(loader, batches)) == rows_of(stream)[: 2 * batches]
            optimizer.step()


@pytest.mark.parametrize("go_back", [lambda loader: loader.seek(0), lambda loader: loader.set_epoch(0)])
def test_the_start_can_still_be_asked_for(rows, optimizer, go_back):
    loader = rows.loader(2)
    trained(islice(loader, 3), optimizer)
    go_back(loader)
    assert batch_rows(loader) == rows_of(rows)


def test_a_loop_for_each_of_the_streams_epochs_goes_through_them_once(rows, optimizer):
    stream = ENDINGS["epochs"](rows)
    loader, seen = stream.loader(4), []
    for epoch, steps in enumerate(loader.steps_per_epoch):
        loader.set_epoch(epoch)
        seen += trained(islice(loader, steps), optimizer)
    assert seen == rows_of(stream)


@pytest.mark.parametrize("call", ["set_epoch", "with_epoch"])
def test_a_refusal_names_the_call_that_chose_an_epoch(rows, tmp_path, call):
    with pytest.raises(sd.ConfigError, match=f"Remove {call};"):
        (getattr(rows, call)(1) or rows).epochs(2, global_batch_size=4)
    records = sd.source(tmp_path)
    with pytest.raises(sd.ConfigError, match=f"'web' has {call}. Put that on the mix"):
        sd.interleave({"web": getattr(records, call)(1) or records})
