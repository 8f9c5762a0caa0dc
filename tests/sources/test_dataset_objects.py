import datasets
import pytest
from torch.utils.data import DataLoader, IterableDataset

import streamdata as sd
from tests.helpers.data import byte_ids, naive_rows
from tests.sources.reading import as_jsonl, assert_lanes_split, assert_resumes, put, read, records, refusal

ROWS = records(60)


def generate(parts):
    for part in parts:
        yield from part


def generated(*parts):
    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": [tuple(part) for part in parts]})


def table():
    return datasets.Dataset.from_list(ROWS)


OBJECTS = {
    "table": table,
    "selection": lambda: table().shuffle(seed=1).select(range(40)),
    "transformed": lambda: table().with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]}),
    "shards": lambda: table().to_iterable_dataset(num_shards=4),
    "generator": lambda: generated(ROWS[:10], [], ROWS[10:]).map(lambda row: {"text": row["text"].upper()}),
    "numbered": lambda: generated(ROWS[:10], ROWS[10:]).map(lambda _, i: {"i": i}, with_indices=True),
    "cut": lambda: table().to_iterable_dataset(num_shards=4).skip(5).take(40),
    "shuffled": lambda: table().to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=9),
    "chained": lambda: datasets.concatenate_datasets([generated(ROWS[:9]), generated(ROWS[9:30], ROWS[30:])]),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_gives_its_own_records_over_lanes_and_resumes(kind):
    make = OBJECTS[kind]
    expected = list(make())
    assert read(make()) == expected
    assert_lanes_split(sd.source(make()), expected, lanes=3)
    assert_resumes(lambda: sd.source(make()), cuts=[5], batch_size=4)


def test_a_table_of_several_units():
    rows = [{"n": n} for n in range(2300)]
    stream = sd.source(datasets.Dataset.from_list(rows).with_format("torch"))
    assert list(stream) == rows
    assert_lanes_split(stream.shuffle(50), rows, lanes=2)


def test_lanes_that_read_one_object_side_by_side_do_not_move_each_other():
    rows = [{"n": n} for n in range(4500)]
    dataset = generated(rows[:1500], rows[1500:3000], rows[3000:]).take(4500)
    assert_lanes_split(sd.source(dataset), rows, lanes=2)


def test_records_of_a_generator_gain_no_keys():
    rows = [{"a": 1}, {"b": {"city": "Oslo"}}, {"b": {"days": 3}}]
    assert read(generated(rows)) == rows


def test_splits_empty_tables_and_options():
    splits = datasets.DatasetDict(train=table(), test=table().select([]))
    assert read(splits, split="test") == []
    assert read(splits, split="train", columns=["id"]) == [{"id": row["id"]} for row in ROWS]
    assert "train, test" in refusal(splits)
    assert "work on Parquet" in refusal(table(), filters=[("id", "==", "1")])


@pytest.mark.parametrize("kind", ["table", "shards"])
def test_workers_lose_nothing(kind):
    stream = sd.source(OBJECTS[kind]())
    assert list(DataLoader(stream, batch_size=None, num_workers=2)) == ROWS
    run = stream.steps(5, global_batch_size=12, lanes=4)
    assert list(run.loader(12, num_workers=2)) == list(run.loader(12))


class _BothWays(IterableDataset):
    def __iter__(self):
        dataset = table().to_iterable_dataset(num_shards=4)
        yield len(list(dataset)), sum(len(batch["id"]) for batch in dataset.iter(7))


def test_datasets_shards_a_for_loop_in_a_worker_but_not_iter():
    assert list(DataLoader(_BothWays(), batch_size=None, num_workers=2)) == [[30, 60], [30, 60]]


def test_datasets_gives_one_shard_when_asked_for_as_many_as_it_has():
    dataset = table().to_iterable_dataset(num_shards=4)
    assert [list(dataset.shard(dataset.num_shards, i)) for i in range(4)] == [ROWS[i : i + 15] for i in (0, 15, 30, 45)]


def test_to_hf_gives_the_same_records_and_rows(tmp_path):
    stream = sd.source(put(tmp_path / "a.jsonl", as_jsonl(rows := [*ROWS, {"text": "no id", "late": 1}])))
    dataset = stream.to_hf()
    assert isinstance(dataset, datasets.IterableDataset)
    assert list(dataset) == list(dataset) == read(dataset) == rows
    assert list(dataset.skip(2).take(3)) == rows[2:5]
    assert list(DataLoader(dataset, batch_size=None, num_workers=2)) == rows
    packed = stream.tokenize("bytes").pack(32).to_hf()
    assert [row["input_ids"] for row in packed] == naive_rows([byte_ids(row["text"]) for row in rows], 32)
