"""The rows depend on the config and the data alone: random pipelines on random layouts, resumed anywhere."""

import json
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, sentences, write_jsonl, write_shards

STEPS, GLOBAL_BATCH = 6, 12
BENCHMARK = Path(__file__).parents[1] / "golden" / "study" / "data" / "benchmark.jsonl"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for seed, (name, count, files) in enumerate([("big", 120, 5), ("mid", 23, 1), ("few", 3, 1)]):
        write_shards(folder / name, count, files, seed, tag=name, longest=60 if name == "few" else 12)
    write_jsonl(folder / "probes.jsonl", [{"text": text} for text in sentences(3, longest=1, tag="p")])
    return folder


def odd_length(record):
    return len(record["text"]) % 2 or record["id"].endswith("0")


def in_two(record):
    return [record, {**record, "text": record["text"][::-1]}]


RECORD_STAGES = {
    "filter": lambda s: s.filter(odd_length),
    "flat_map": lambda s: s.flat_map(in_two),
    "one_of": lambda s: s.format(one_of=[{"template": "{{ text }}"}, {"template": "Q: {{ text }}"}]),
    "decontaminate": lambda s: s.decontaminate(BENCHMARK, n=3),
    "max_repeats": lambda s: s.filter(max_repeats=3),
    "take": lambda s: s.take(17),
    "sample": lambda s: s.sample(11),
    "multiply": lambda s: s.multiply(2),
    "fraction": lambda s: s.multiply(1.5),
    "shuffle": lambda s: s.shuffle(buffer=7),
    "large shuffle": lambda s: s.shuffle(),
}
MIXES = [
    {},
    {"by": "tokens"},
    {"by": "documents"},
    {"by": "documents", "until": "all_exhausted"},
    {"by": "tokens", "until": "all_exhausted"},
]
ROWS = [
    lambda s: s.pack(40),
    lambda s: s.pack(33, isolate=True),
    lambda s: s.pack(48, strategy="best_fit", isolate=True),
    lambda s: s.pad(48, overflow="truncate"),
]


@st.composite
def recipes(draw):
    stages = st.lists(st.sampled_from(sorted(RECORD_STAGES)), max_size=3)
    names = draw(st.lists(st.sampled_from(["big", "mid", "few"]), min_size=1, unique=True))
    return {
        "inputs": {name: draw(stages) for name in names},
        "mix": draw(st.sampled_from(MIXES)),
        "nested": draw(st.booleans()),
        "shuffle": draw(st.sampled_from([None, 5, 1000])),
        "fim": draw(st.sampled_from([None, {"tokens": [1, 2, 3]}])),
        "rows": draw(st.integers(0, len(ROWS) - 1)),
        "placement": draw(st.sampled_from([None, "overwrite", "boundary"])),
        "seed": draw(st.integers(0, 3)),
    }


def build(folder, recipe, lanes=None):
    inputs = {}
    for name, stages in recipe["inputs"].items():
        inputs[name] = sd.source(folder / name)
        for stage in stages:
            inputs[name] = RECORD_STAGES[stage](inputs[name])
    weights = {"weights": {name: len(name) + i for i, name in enumerate(inputs)}} if recipe["mix"] else {}
    stream = sd.interleave(inputs, **weights, **recipe["mix"])
    if recipe["nested"]:
        stream = sd.interleave({"inner": stream, "other": sd.source(folder / "mid")})
    if recipe["shuffle"]:
        stream = stream.shuffle(buffer=recipe["shuffle"])
    stream = ROWS[recipe["rows"]](stream.tokenize("bytes", fim=recipe.get("fim"))).with_seed(recipe["seed"])
    if lanes is None:
        return stream
    if recipe["placement"]:
        probes = {"type": "add-texts-from-file", "file": folder / "probes.jsonl", "repetitions": 5}
        stream = stream.inject(probes | {"placement": recipe["placement"]})
    return stream.steps(STEPS, global_batch_size=GLOBAL_BATCH, lanes=lanes)


def other_chunk_sizes(items):
    sizes = {
        "streamdata.core.cursor.CHUNK_ITEMS": items,
        "streamdata.transforms.mixing.shuffle.CHUNK_ITEMS": items,
        "streamdata.sources.files.LOCAL_BLOCK_BYTES": 97 * items,
        "streamdata.core.dense._LEAST_POOLED_LENGTH": items,
        "streamdata.runtime.lanes.rounds.LANE_ROUND_TOKENS": 50 * items,
    }
    stack = ExitStack()
    for name, size in sizes.items():
        stack.enter_context(patch(name, size))
    return stack


def in_stream_order(per_rank):
    return [row for turn in zip(*per_rank, strict=True) for row in turn]


LAYOUTS = st.sampled_from([(1, 1), (1, 12), (2, 3), (3, 2), (4, 1), (6, 2)])


@settings(max_examples=40)
@given(recipes(), st.sampled_from([1, 2, 5, 8]), LAYOUTS, LAYOUTS, st.integers(0, STEPS), st.integers(1, 9))
def test_any_layout_and_resume_point_gives_the_same_rows(folder, recipe, lanes, before, after, step, chunk):
    stream = build(folder, recipe, lanes)
    expected = batch_rows(stream.loader(1))
    assert len(expected) == STEPS * GLOBAL_BATCH

    with other_chunk_sizes(chunk):
        world, size = before
        loaders = [stream.shard(rank, world).loader(size) for rank in range(world)]
        taken = step * GLOBAL_BATCH // (world * size)
        seen = [batch_rows(islice(loader, taken)) for loader in loaders]
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    world, size = after
    loaders = [build(folder, recipe, lanes).shard(rank, world).loader(size) for rank in range(world)]
    for loader in loaders:
        loader.load_state_dict(states)
    rows = in_stream_order(seen) + in_stream_order([batch_rows(loader) for loader in loaders])

    def unpadded(row):  # a batch of padded rows is trimmed to its longest
        return bytes(t % 256 for t in row).rstrip(b"\0") if recipe["rows"] == 3 else row

    assert list(map(unpadded, rows)) == list(map(unpadded, expected))


@settings(max_examples=30)
@given(recipes(), st.floats(0, 1), st.integers(1, 9))
def test_a_finite_stream_resumes_anywhere_with_the_same_rows_and_counts(folder, recipe, where, chunk):
    stream = build(folder, recipe)
    whole = stream.loader(1)
    expected = batch_rows(whole)
    with other_chunk_sizes(chunk):
        first = stream.loader(1)
        seen = batch_rows(islice(first, int(where * len(expected))))
    second = stream.loader(1)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert seen + batch_rows(second) == expected
    for name, counts in whole.stats().items():
        assert [second.stats()[name][key] for key in ("delivered", "tokens")] == [counts["delivered"], counts["tokens"]]


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_change_nothing(folder, workers):
    recipe = {"inputs": {"big": ["filter"], "few": ["fraction"]}, "mix": {}, "nested": False, "shuffle": 5}
    stream = build(folder, recipe | {"rows": 1, "placement": "boundary", "seed": 0}, lanes=8)
    with other_chunk_sizes(2):
        batches = list(stream.loader(4, num_workers=workers))
    for field in ("input_ids", "labels", "position_ids"):
        assert batch_rows(batches, field) == rows_of(stream, field)
