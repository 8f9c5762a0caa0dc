import pytest
import torch

import streamdata as sd
from streamdata.trm import TRMCollator, TRMToolCallingDataset, create_dataloader
from tests.helpers.data import write_jsonl
from tests.trm.oracle import make_records, naive_sample, plain

RECORDS = make_records(22)


@pytest.fixture
def dataset(tmp_path, tokenizer):
    return TRMToolCallingDataset(write_jsonl(tmp_path / "a.jsonl", RECORDS), tokenizer)


def order(loader, dataset):
    numbers = {tuple(sample["input_ids"].tolist()): number for number, sample in enumerate(dataset)}
    rows = (ids[mask == 1] for b in loader for ids, mask in zip(b["input_ids"], b["attention_mask"], strict=True))
    return [numbers[tuple(row.tolist())] for row in rows]


@pytest.mark.parametrize(("cap", "truncate"), [(2048, "left"), (40, "left"), (40, "right")])
def test_the_collator_pads_to_the_longest_row_within_its_cap(dataset, reference, cap, truncate):
    samples = [naive_sample(reference, record, cap, truncate) for record in RECORDS]
    width = max(len(sample["input_ids"]) for sample in samples)
    expected = {
        name: [(sample[name] + [padding] * width)[:width] for sample in samples]
        for name, padding in (("input_ids", 9), ("attention_mask", 0), ("role_ids", 0))
    }
    expected |= {f"{name}s": [sample[name] for sample in samples] for name in ("decision_label", "tool_name_label")}
    collator = TRMCollator(pad_token_id=9, max_seq_len=cap, truncate=truncate)
    assert plain(collator(list(dataset))) == expected
    assert collator.num_truncated == sum(len(sample["input_ids"]) > cap for sample in dataset)


def test_the_order_follows_seed_and_epoch_alone(dataset):
    state = torch.get_rng_state()
    loader = create_dataloader(dataset, 4, seed=1)
    first, second = order(loader, dataset), order(loader, dataset)
    assert sorted(first) == sorted(second) == list(range(22)) == order(create_dataloader(dataset, 4, False), dataset)
    assert second != first != order(create_dataloader(dataset, 4, seed=2), dataset)
    other = create_dataloader(dataset, 7, num_workers=2, seed=1)
    assert [order(other, dataset), order(other, dataset)] == [first, second]
    loader.sampler.set_epoch(0)
    assert order(loader, dataset) == first
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("world_size", [2, 4])
def test_ranks_deal_out_one_order_and_take_equal_steps(dataset, monkeypatch, world_size):
    whole = order(create_dataloader(dataset, 3), dataset)
    whole += whole[: -22 % world_size]
    for rank in range(world_size):
        loader = create_dataloader(dataset, 3, rank=rank, world_size=world_size)
        assert order(loader, dataset) == whole[rank::world_size]
        assert len(loader) == len(list(loader))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    assert order(create_dataloader(dataset, 3), dataset) == whole[1::world_size]


def test_further_options_reach_the_dataloader(dataset):
    shapes = [batch["input_ids"].shape for batch in create_dataloader(dataset, 8, max_seq_len=5, drop_last=True)]
    assert shapes == [(8, 5), (8, 5)]


def test_mistakes_are_named(dataset, tmp_path):
    for call, message in [
        (lambda: create_dataloader(dataset, rank=1), "both rank and world_size"),
        (lambda: create_dataloader(dataset, rank=2, world_size=2), "rank 2 is not in a world of 2"),
        (lambda: create_dataloader(dataset, batch_size=0), "batch_size"),
        (lambda: create_dataloader(sd.source(tmp_path / "a.jsonl")), r"stream\.loader"),
        (lambda: TRMCollator(max_seq_len=1), "max_seq_len"),
        (lambda: TRMCollator()([]), "empty"),
        (lambda: TRMCollator()([{"input_ids": [2, 3]}]), "has no 'attention_mask'"),
    ]:
        with pytest.raises(sd.StreamDataError, match=message):
            call()
