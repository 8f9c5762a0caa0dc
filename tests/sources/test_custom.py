"""Sources that the user's code reads get all that files get, and are held to giving the same records each time."""

import copy
import gzip
import io
import itertools
import json
import random
import sqlite3
import tarfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import streamdata as sd
from tests.helpers.proxy import Proxy, Reply
from tests.helpers.records import ids_in
from tests.helpers.web import FileServer
from tests.sources.reading import (
    COMPRESSORS,
    as_jsonl,
    as_tar,
    as_zip,
    assert_lanes_split,
    assert_resumes,
    put,
    read,
    read_counted,
    records,
    refusal,
)

ROWS = records(1200)
SHARDS = {"a": ROWS[:700], "b": [], "c": ROWS[700:1199], "d": ROWS[1199:]}
IDS = Counter(row["id"] for row in ROWS)


def generate(shard):
    yield from SHARDS[shard]


def as_pairs(rows):
    return "".join(f"{row['id']}|{row['text']}\n" for row in rows).encode()


def read_pairs(file):
    for line in io.TextIOWrapper(file, encoding="utf-8"):
        yield dict(zip(("id", "text"), line.rstrip("\n").split("|"), strict=True))


class Table:
    def __init__(self, get, length=1200):
        self.get, self.length = get, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get(index)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    put(folder / "a.pairs.gz", gzip.compress(as_pairs(SHARDS["a"])))
    put(folder / "b.pairs.zst", COMPRESSORS["zst"](b""))
    put(folder / "c.pairs", as_pairs(SHARDS["c"]))
    put(folder / "d.txt", as_pairs(SHARDS["d"]))
    return folder


@pytest.fixture(params=["generator", "object", "reader"])
def make(request, folder):
    return {
        "generator": partial(sd.source, generate, shards=list(SHARDS)),
        "object": partial(sd.source, Table(ROWS.__getitem__)),
        "reader": partial(sd.source, folder, reader=read_pairs),
    }[request.param]


def test_lanes_epochs_workers_and_resumes(make):
    assert list(make()) == ROWS
    assert_lanes_split(make(), ROWS, 3)

    def shuffled():
        return make(version="1").shuffle(100).epochs(2, global_batch_size=100, lanes=3)

    ids = ids_in(shuffled().loader(100))
    assert Counter(ids[:1200]) == Counter(ids[1200:]) == IDS and ids[:1200] not in (ids[1200:], list(IDS))
    assert ids_in(shuffled().loader(100, num_workers=2)) == ids
    assert_resumes(shuffled, [5, 17], 100)


def test_spawned_workers_give_the_same_rows(folder):
    sources = {
        "generator": sd.source(lambda shard: SHARDS[shard], shards=list(SHARDS)).take(1200),
        "object": sd.source(Table(ROWS.__getitem__)),
        "reader": sd.source(folder, reader=read_pairs),
    }
    stream = sd.interleave(sources).shuffle(100).epochs(1, global_batch_size=100, lanes=2)
    ids = ids_in(stream.loader(100, num_workers=1, multiprocessing_context="spawn"))
    assert Counter(ids) == IDS + IDS + IDS and ids == ids_in(stream.loader(100))


def test_forked_workers_do_not_share_the_position_in_an_objects_file(tmp_path):
    with put(tmp_path / "a.bin", "".join(f"{n:4}" for n in range(1200))).open("rb", buffering=0) as file:

        def get(index):
            file.seek(4 * index)
            time.sleep(0.0002)  # for the other worker to seek
            return {"id": file.read(4).decode().strip()}

        stream = sd.source(Table(get)).steps(10, global_batch_size=100, lanes=2)
        assert ids_in(stream.loader(100, num_workers=2, multiprocessing_context="fork")) == ids_in(stream.loader(100))


def test_a_generator_that_seeds_the_global_random_numbers_is_refused():
    def drawn(numbers, shard):
        (numbers := numbers or random.Random()).seed(shard)
        return ({"n": numbers.random()} for _ in range(9))

    assert len(read(partial(drawn, None), shards=range(4))) == 36
    assert "random.Random(seed) of its own" in refusal(partial(drawn, random), shards=range(4))


def test_a_shard_with_other_records_counts_as_new_in_a_continued_run(caplog):
    rows = list(ROWS)
    loader = sd.source(lambda shard: rows, shards=["c"]).loader(100)
    next(iter(loader))
    rows[5:] = reversed(rows[5:])
    rest = sd.source(lambda shard: rows, shards=["c"]).epochs(1, global_batch_size=100)
    assert Counter(ids_in(rest.continue_from(loader.state_dict()).loader(100))) == IDS
    assert 'shard "c" changed' in caplog.text


def test_a_continued_run_gives_what_is_left_and_another_version_refuses_the_state(make):
    loader = make(version="1").shuffle(100).steps(9, global_batch_size=100, lanes=3).loader(100)
    used, state = ids_in(islice(loader, 5)), loader.state_dict()
    rest = make(version="1").epochs(1, global_batch_size=100, lanes=2).continue_from(state)
    assert Counter(used + ids_in(rest.loader(100))) == IDS
    with pytest.raises(sd.StateError, match="version"):
        make(version="2").shuffle(100).steps(9, global_batch_size=100, lanes=3).loader(100).load_state_dict(state)


def test_use_follows_a_shard_when_others_come_and_not_into_another_generator():
    loader = sd.source(generate, shards=["c"]).loader(100)
    used, state = ids_in(islice(loader, 3)), loader.state_dict()
    more = sd.source(generate, shards=list(SHARDS)).epochs(1, global_batch_size=100).continue_from(state)
    assert Counter(used + ids_in(more.loader(100))) == IDS

    def numbers(name, shard):
        return ({"id": f"{name}{shard}-{n}"} for n in range(10))

    old, new = (sd.source(partial(numbers, name), shards=range(3)) for name in ("old", "new"))
    loader = sd.interleave({"old": old}).loader(5)
    used, state = ids_in(islice(loader, 3)), loader.state_dict()
    for stream, count in [(old, 15), (new, 30)]:
        rest = sd.interleave({"renamed": stream}).epochs(1, global_batch_size=1).continue_from(state)
        assert len(set(ids_in(rest.loader())) - set(used)) == len(rest) == count


def sources_over(give, tmp_path):
    """Of each kind, one whose record n is `give(n)`."""
    path = tmp_path / "a.bin"
    return [
        sd.source(lambda shard: map(give, range(600)), shards=["x"]),
        sd.source(Table(give, 600)),
        sd.source(path if path.exists() else put(path, b"12345"), reader=lambda file: map(give, range(600))),
    ]


def test_random_records_are_noticed_before_one_is_given(tmp_path):
    for stream in sources_over(lambda n: {"n": n, "noise": torch.rand(2) if n > 20 else 0}, tmp_path):
        with pytest.raises(sd.DataError, match="other records when it was read again"):
            next(iter(stream))


@pytest.mark.parametrize("change", [{"n": -1}, {"n": 555, "more": np.ones(2)}])
def test_a_record_that_changes_between_passes_is_noticed(tmp_path, change):
    changed = {}
    streams = sources_over(lambda n: changed.get(n, {"n": n}), tmp_path)
    assert all(len(list(stream)) == 600 for stream in streams)
    changed[555] = change
    for stream, place in zip(streams, ["shard 'x', at or after record 513", "index 555", "a.bin"], strict=True):
        with pytest.raises(sd.DataError, match=f"{place}.*read again"):
            list(stream)


def test_data_that_grows_or_is_used_up_is_noticed():
    rows, once = ROWS[:256], iter(ROWS[:9])
    for stream in (sd.source(rows), sd.source(lambda: rows)):
        assert len(list(stream)) == len(rows)
        rows.append(ROWS[0])
        with pytest.raises(sd.DataError, match="read again"):
            list(stream)
    assert "read again" in refusal(lambda: once)


def test_a_state_is_refused_when_the_records_have_changed(tmp_path):
    olds, news = (sources_over(lambda n, k=k: {"id": str(n * k + k)}, tmp_path) for k in (1, 2))
    for old, new in zip(olds, news, strict=True):
        next(iter(loader := old.loader(7)))
        with pytest.raises(sd.StateError):
            (resumed := new.loader(7)).load_state_dict(loader.state_dict())
            next(iter(resumed))


def test_bookmarks_are_not_used_after_the_function_has_changed(tmp_path):
    def up_to(count):
        return ({"n": n} for n in range(count))

    for count in (10, 20):
        assert len(sd.source(partial(up_to, count)).epochs(1, global_batch_size=1, bookmarks=tmp_path)) == count


def test_an_exception_names_the_place_and_keeps_its_cause(tmp_path):
    places = ["shard 'x', record 301", "the Table, index 300", f"{tmp_path}/a.bin, record 301"]
    for stream, place in zip(sources_over(lambda n: {"n": 1 / (n - 300)}, tmp_path), places, strict=True):
        with pytest.raises(sd.DataError, match=f"{place}: .* failed with ZeroDivisionError") as caught:
            list(stream)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_what_is_no_dict_is_a_bad_record():
    rows = [ROWS[0], "text", ROWS[1]]
    for data, place in [(rows, "the list, index 1"), (lambda: rows, "record 2")]:
        assert f"{place}: a record must be a dict, and this is str" in refusal(data)
        kept, stats = read_counted(sd.source(data, on_error="skip"))
        assert (kept, stats["drops"]) == (ROWS[:2], {"not_an_object": 1})


def test_a_map_that_edits_in_place_leaves_the_users_records_alone(tmp_path):
    rows = [{"turns": [{"n": n}], "array": np.zeros(1), "tensor": torch.zeros(1)} for n in range(600)]
    before = copy.deepcopy(rows)

    def edit(record):
        record["turns"][0]["n"] += 1
        record["array"] += 1
        record["tensor"] += 1
        return {"n": record.pop("turns")[0]["n"]}

    for stream in sources_over(rows.__getitem__, tmp_path):
        assert [row["n"] for row in stream.map(edit)] == list(range(1, 601))
    assert rows == before


def test_a_generator_may_fill_one_dict_again_and_again():
    def refill():
        record = {}
        for record["n"] in range(5):
            yield record

    assert read(refill) == [{"n": n} for n in range(5)]


def test_a_generator_may_hold_a_connection_that_is_bound_to_its_thread(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.execute("create table pages (id, text)")
        database.executemany("insert into pages values (:id, :text)", ROWS)

    def query():
        with closing(sqlite3.connect(tmp_path / "db")) as connection:
            for name, text in connection.execute("select id, text from pages order by rowid"):
                yield {"id": name, "text": text}

    taken, rows = [], iter(sd.source(query))
    with ThreadPoolExecutor(1) as other_thread:
        taken += other_thread.submit(list, islice(rows, 300)).result()
        assert [*taken, *rows] == ROWS


def read_archive(file):
    if file.name.endswith(".zip"):
        with zipfile.ZipFile(file) as archive:
            yield from json.loads(archive.read("b.json"))
    else:
        with tarfile.open(fileobj=file) as archive:
            yield from json.load(archive.extractfile("b.json"))


def test_a_reader_may_seek_on_disk_and_in_a_bucket_and_takes_attached_files(tmp_path, s3):
    members = {"a.bin": random.Random(0).randbytes(1_500_000), "b.json": json.dumps(ROWS).encode()}
    for name, data in {"x.zip": as_zip(members), "y.tar": as_tar(members), "z.tar.gz": None}.items():
        put(tmp_path / "data" / name, data or gzip.compress(as_tar(members), 1))
        put(tmp_path / "scores" / f"{name[0]}.jsonl", as_jsonl(range(1200)))
    for root in (tmp_path, s3.upload(tmp_path)):
        options = {"reader": read_archive, "attach": {"n": f"{root}/scores"}, "storage_options": s3.options}
        assert read(f"{root}/data", **options) == [row | {"n": n} for n, row in enumerate(ROWS)] * 3


@pytest.mark.parametrize("fault", ["cut", Reply(503)], ids=["cut", "busy"])
def test_a_reader_never_sees_a_failed_request(folder, fault):
    with FileServer(folder) as files, Proxy(files.url) as proxy:
        source = sd.source(files.urls(proxy), reader=read_pairs)
        proxy.script(fault, 2)
        assert list(source) == ROWS and len(proxy.faults) == 2


def test_a_cut_file_stops_the_run_even_if_the_reader_takes_that_for_its_end(tmp_path):
    def lenient(file):
        with suppress(Exception):
            yield from read_pairs(file)

    path = put(tmp_path / "a.gz", gzip.compress(as_pairs(ROWS * 9))[:-900])
    for reader in (lenient, read_pairs):
        assert refusal(path, reader=reader).startswith(f"{path}: the gzip data is truncated")


@pytest.mark.parametrize("reader", [read_pairs, lambda file: list(read_pairs(file))], ids=["streaming", "whole"])
def test_a_readers_records_are_spread_over_a_mix(tmp_path, reader):
    path = put(tmp_path / "a.pairs", as_pairs(ROWS))
    ids = ids_in(sd.interleave({"a": sd.source(path, reader=reader), "b": sd.source([{"id": "b"}] * 1200)}).loader(100))
    assert all(240 < ids[start : start + 600].count("b") < 360 for start in range(0, 2400, 600))


def test_an_endless_generator_of_token_ids():
    stream = sd.source(lambda: ({"input_ids": [n % 200, 7]} for n in itertools.count()), format="tokens")
    rows = stream.pack(4).steps(2, global_batch_size=1, lanes=1)
    assert [row["input_ids"].tolist() for row in rows] == [[0, 7, 1, 7], [2, 7, 3, 7]]


@pytest.mark.parametrize(
    ("data", "options", "remedy"),
    [
        (generate("a"), {}, "give the function that makes it"),
        (generate, {}, "list the shards"),
        (generate, {"shards": {"a", "c"}}, "as in [0, 1, 2]"),
        (generate, {"shards": ["a", "c", "a"]}, "shard 'a' is listed 2 times"),
        (generate, {"shards": ["a"], "reader": read_pairs}, "source.reader: this is for files"),
        (lambda: ROWS[0], {}, "it must yield records"),
        (ROWS, {"shards": [1]}, "source.shards: this is for a function"),
        (ROWS, {"attach": {"q": "scores"}}, "source.attach: this is for files"),
        (pa.Table.from_pylist(ROWS[:2]), {}, "to_pylist()"),
        (sd.source(ROWS), {}, "has no length"),
        ({"text": ["a"]}, {}, "Give a list of dicts"),
        (__file__, {"reader": read_pairs, "encoding": "cp949"}, "without a reader"),
    ],
)
def test_refusals(data, options, remedy):
    assert remedy in refusal(data, **options)


def test_a_config_names_code_beside_it(tmp_path, folder):
    put(tmp_path / "custom_sources.py", "from tests.sources.test_custom import ROWS, generate, read_pairs\n")
    for entry in (
        "{generate: 'custom_sources:generate', shards: [a, b, c, d], version: 1.10}",
        "{object: 'custom_sources:ROWS', version: 1.10}",
        f"{{path: {folder}, reader: 'custom_sources:read_pairs', version: 1.10}}",
    ):
        stream = sd.from_config(config := put(tmp_path / "a.yaml", f"sources:\n  mine: {entry}\n"))
        assert list(stream) == ROWS and "version='1.10'" in repr(stream)
    for entry, error in [
        ("generate: 'custom_sources:lost'", "cannot be imported"),
        ("path: a, generate: b", "Remove one"),
    ]:
        with pytest.raises(sd.ConfigError, match=rf"line 2: sources\.mine\.generate: .*{error}"):
            sd.from_config(put(config, f"sources:\n  mine: {{{entry}}}\n"))
