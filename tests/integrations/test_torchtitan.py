"""The micro-batches that torchtitan gets. Its trainer and checkpoints run in test_every_trainer.py."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

import streamdata as sd
import tests.integrations.titan  # noqa: F401
from streamdata.integrations.torchtitan import StreamDataLoader
from tests.helpers.data import rows_of


def build(config, tokens=512, context=256):
    return config.build(
        dp_world_size=1, dp_rank=0, tokenizer=None, max_context_length=context, num_tokens_per_microbatch=tokens
    )


@pytest.mark.parametrize("finish", [lambda s: s.pad(256), lambda s: s.pack(256, strategy="best_fit", isolate=True)])
def test_documents_lie_end_to_end_with_shifted_labels_and_the_padding_last(documents, finish):
    found = []
    for batch in build(StreamDataLoader.Config(stream=finish(documents.take(9)), repeat=False)):
        assert [(x.shape, x.dtype) for x in (batch.input, batch.labels, batch.positions)] == [((512,), torch.int64)] * 3
        filled = int(batch.routing_token_counts)
        assert batch.padding_mask.tolist() == [False] * filled + [True] * (512 - filled)
        starts = (batch.positions[:filled] == 0).nonzero().flatten()[1:]
        pieces = [piece.tolist() for piece in batch.input[:filled].tensor_split(starts)]
        labels = [label for piece in pieces for label in [*piece[1:], -100]]
        assert batch.labels.tolist() == labels + [-100] * (512 - filled)
        assert batch.loss_token_counts == filled - len(pieces)
        found += pieces
    assert sorted(found) == sorted(rows_of(documents.take(9)))


def test_a_stream_without_a_length_repeats_as_the_validator_asks(documents):
    config = StreamDataLoader.Config(stream=documents.take(4).pad(256))
    once = [batch.input.tolist() for batch in build(replace(config, repeat=False))]
    assert [batch.input.tolist() for batch in islice(build(replace(config, repeat=True)), 6)] == once * 3


def test_sizes_that_do_not_fit_the_stream_are_refused(documents):
    config = StreamDataLoader.Config(stream=documents.pack(256, isolate=True), max_num_documents=2)
    for sizes in ({"context": 128}, {"tokens": 300}):
        with pytest.raises(sd.ConfigError, match=r"max_context_length \(now \d+\) to 256, .* a multiple of it"):
            build(config, **sizes)
    with pytest.raises(sd.ConfigError, match=r"max_num_documents is 2\. Raise it"):
        next(iter(build(config)))
    assert list(build(replace(config, max_num_documents=30, repeat=False)))


def test_a_state_is_that_of_the_last_optimizer_step(documents):
    config = StreamDataLoader.Config(stream=documents.pack(256).steps(3, global_batch_size=4))
    loader, resumed = build(config), build(config)
    for number, _ in enumerate(islice(loader, 3)):
        if number == 1:
            torch.optim.SGD([torch.zeros(1)]).step()
    resumed.load_state_dict(loader.state_dict())
    assert [batch.input.tolist() for batch in resumed] == [batch.input.tolist() for batch in build(config)][2:]
