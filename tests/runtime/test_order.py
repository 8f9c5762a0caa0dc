"""What the default order must give: the least used record first, well mixed steps, and true counts of passes."""

import gzip
import json
import random
import sys
from collections import Counter
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl
from tests.tokenization.chatting import assistant, user

zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def write(folder, records, kind="jsonl", files=1, row_group=500):
    folder.mkdir(exist_ok=True)
    for number in range(files):
        part = records[len(records) * number // files : len(records) * (number + 1) // files]
        path, data = folder / f"{number:03}.{kind}", "".join(json.dumps(record) + "\n" for record in part).encode()
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(part), path, row_group_size=row_group)
        else:
            path.write_bytes({"jsonl": bytes, "jsonl.gz": gzip.compress, "jsonl.zst": zstd.compress}[kind](data))
    return sd.source(folder)


def numbered(tmp_path, name, count, **options):
    return write(tmp_path / name, [{"id": f"{name}{n}", "text": f"{name}{n:05}"} for n in range(count)], **options)


def column(stream, name="id", batch_size=8):
    return [value for batch in stream.loader(batch_size) for value in batch[name]]


ONCE = {"global_batch_size": 1}
RESTARTS = {
    "epochs": lambda mix, _: mix.shuffle().epochs(8, **ONCE),
    "multiply": lambda mix, _: mix.multiply(2).shuffle().steps(2500, global_batch_size=8),
    "multiply in one loop": lambda mix, _: mix.shuffle().multiply(8),
    "in a plain mix": lambda mix, other: sd.interleave({"m": mix, "c": other}).steps(2600, global_batch_size=8),
    "in a weighted mix": lambda mix, other: sd.interleave(
        {"m": mix.shuffle(), "c": other}, weights={"m": 25, "c": 1}, by="documents"
    ).steps(2600, global_batch_size=8),
}


@pytest.mark.parametrize("name", RESTARTS)
def test_a_weighted_mix_never_restarts(tmp_path, name):
    inputs = {name: numbered(tmp_path, name, 2000) for name in "ab"}
    mix = sd.interleave(inputs, weights={"a": 1, "b": 4}, by="documents")
    times = Counter(
        Counter(
            i for i in column(RESTARTS[name](mix, numbered(tmp_path, "c", 100)), batch_size=1) if i[0] == "a"
        ).values()
    )
    # The lanes' shares differ by a record or two, so a few records may be one pass ahead or behind.
    assert times.total() == 2000 and times[2] >= 1975 and set(times) <= {1, 2, 3}


@pytest.mark.parametrize("by", ["documents", "tokens"])
@pytest.mark.parametrize("until", ["first_exhausted", "all_exhausted"])
def test_each_epoch_of_a_weighted_mix_goes_on_from_the_last(tmp_path, by, until):
    inputs = {"a": numbered(tmp_path, "a", 120), "b": numbered(tmp_path, "b", 90)}
    rows = sd.interleave(inputs, weights={"a": 1, "b": 3}, by=by, until=until).shuffle().tokenize("bytes").pad(7)
    loader, epochs = rows.loader(30), []
    for _ in range(4):
        epochs.append([bytes(row[:6]).decode() for batch in loader for row in batch["input_ids"].tolist()])
    passes = {"a": 1, "b": 4} if until == "first_exhausted" else {"a": 4, "b": 16}
    assert Counter(text for texts in epochs for text in texts) == {
        f"{name}{n:05}": passes[name] for name, count in [("a", 120), ("b", 90)] for n in range(count)
    }
    assert [bytes(row["input_ids"][:6].tolist()).decode() for row in rows.with_epoch(2)] == epochs[2]


def test_a_selection_of_a_multiplied_mix_has_no_restart_either(tmp_path):
    inputs = {"a": numbered(tmp_path, "a", 200), "b": numbered(tmp_path, "b", 40)}
    chosen = sd.interleave(inputs, weights={"a": 1, "b": 1}, by="documents").multiply(3).take(200)
    expected = Counter([f"a{n}" for n in range(100)] + [f"b{n % 40}" for n in range(100)])
    assert Counter(column(chosen.epochs(2, global_batch_size=8, lanes=3))) == expected + expected


@pytest.fixture(scope="module")
def sorted_by_length(tmp_path_factory):
    rng = random.Random(0)
    lengths = sorted(int(rng.lognormvariate(6, 1.1)) for _ in range(22_000))
    return [{"id": n, "text": "x" * length} for n, length in enumerate(lengths)], tmp_path_factory.mktemp("sorted")


@pytest.mark.parametrize(
    ("kind", "files", "lanes"), [("jsonl", 1, 8), ("jsonl", 5, 3), ("parquet", 1, 8), ("jsonl.gz", 8, 8)]
)
def test_a_pass_of_steps_over_sorted_data_misses_almost_nothing(sorted_by_length, kind, files, lanes):
    records, folder = sorted_by_length
    assert 15e6 < sum(len(record["text"]) for record in records) < 18e6
    source = write(folder / f"{kind}{files}", records, kind, files).shuffle()
    assert len(set(column(source.steps(110, global_batch_size=200, lanes=lanes), batch_size=200))) > 0.99 * len(records)


def test_a_filter_that_thins_one_half_leaves_the_lanes_alike(tmp_path):
    records = [
        {"id": n, "text": "kept" if n >= 10_000 or n % 5 == 0 else "", "filler": "x" * 200} for n in range(20_000)
    ]
    kept = write(tmp_path / "half", records).filter(min_chars=1)
    assert len(set(column(kept.steps(96, global_batch_size=100), batch_size=100))) == 9600
    assert len(set(column(kept.steps(120, global_batch_size=100), batch_size=100))) > 0.99 * 12_000


@pytest.mark.parametrize("weights", [(3, 1), (2, 1, 1), (0.62, 0.25, 0.1, 0.03)])
@pytest.mark.parametrize(("lanes", "batch_size"), [(1, 8), (3, 8), (8, 8), (8, 20), (16, 16), (16, 64), (24, 4)])
def test_each_step_has_its_shares(tmp_path, weights, lanes, batch_size):
    shares = dict(zip("abcd", weights, strict=False))
    mix = sd.interleave({name: numbered(tmp_path, name, 800) for name in shares}, weights=shares, by="documents")
    for batch in mix.shuffle().steps(40, global_batch_size=batch_size, lanes=lanes).loader(batch_size):
        found = Counter(name[0] for name in batch["id"])
        assert all(abs(found[name] - batch_size * weight / sum(weights)) <= 2 for name, weight in shares.items())


@pytest.mark.parametrize(("kind", "files"), [("jsonl", 1), ("parquet", 4), ("jsonl.zst", 256)])
def test_a_shuffled_step_has_most_of_the_sites_of_a_true_shuffle(tmp_path, monkeypatch, kind, files):
    # A unit holds about one site, as it does with records of 2 KB, and the source is dealt as a large one is.
    monkeypatch.setattr("streamdata.sources.formats.lines.UNIT_BYTES", 7000)
    monkeypatch.setattr("streamdata.sources.shares._BANDED_BYTES", 1)
    records = [{"site": n // 500} for n in range(256_000)]
    steps = write(tmp_path / "sites", records, kind, files).shuffle().steps(150, global_batch_size=256).loader(256)
    rng = random.Random(0)
    truly = sum(len({record["site"] for record in rng.sample(records, 256)}) for _ in range(150))
    assert sum(len(set(batch["site"])) for batch in steps) > 0.65 * truly


@pytest.mark.parametrize(("kind", "files"), [("jsonl", 1), ("jsonl.gz", 3)])
def test_a_sample_is_uniform(tmp_path, kind, files):
    source = write(tmp_path / "many", [{"id": n} for n in range(100_000)], kind, files)
    chosen = sorted(column(source.sample(2000), batch_size=500))
    tenths = Counter(n // 10_000 for n in chosen)
    assert len(set(chosen)) == 2000 and all(150 < tenths[tenth] < 250 for tenth in range(10))
    assert sum(b - a == 1 for a, b in pairwise(chosen)) < 80  # by chance, 40
    assert sorted(column(source.sample(2000).steps(2, global_batch_size=1000, lanes=1), batch_size=1000)) == chosen
    assert len(set(column(source.sample(2000).with_seed(1), batch_size=500)) & set(chosen)) < 80


@pytest.mark.parametrize("uniform", [True, False])
def test_a_sample_that_is_too_large_to_keep_is_the_same_and_resumes(tmp_path, monkeypatch, uniform):
    monkeypatch.setattr("streamdata.transforms.mixing.draw.MOST_UNIFORM_BYTES", 1 << 30 if uniform else 1)
    source = write(tmp_path / "many", [{"id": n} for n in range(20_000)], "parquet", 3, row_group=50)
    held = column(source.sample(1000))
    assert len({n // 50 for n in held}) >= 256
    monkeypatch.setattr("streamdata.transforms.mixing.draw._MOST_HELD_BYTES", 1000)
    loader = source.sample(1000).loader(100)
    first = [n for batch in islice(loader, 4) for n in batch["id"]]
    resumed = source.sample(1000).loader(100)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(first + [n for batch in resumed for n in batch["id"]]) == sorted(held)


def test_packed_chats_are_whole_and_apart(tmp_path, smollm):
    records = [{"messages": [user(f"Question {n}?"), assistant("Because. " * (1 + n % 9))]} for n in range(100)]
    chats = sd.source(write_jsonl(tmp_path / "chats.jsonl", records)).chat(smollm)
    whole = Counter(tuple(row["input_ids"].tolist()) for row in chats)
    text = sd.source(write_jsonl(tmp_path / "text.jsonl", [{"text": "Long text. " * 100}])).tokenize(smollm)

    def documents(stream):
        for row in stream:
            starts = [*(row["position_ids"] == 0).nonzero().flatten().tolist(), 128]
            yield from (tuple(row["input_ids"][a:b].tolist()) for a, b in pairwise(starts))

    for stream in (chats, sd.interleave({"chats": chats, "text": text})):
        assert not whole - Counter(documents(stream.pack(128)))
    beside_text = sd.interleave({"chats": chats, "text": text}).pack(128).loader(4)
    list(beside_text)
    assert beside_text.stats()["text"]["tokens"] > 300
    assert "position_ids" not in next(iter(chats.pack(128, isolate=False)))
    assert len(list(chats.pack(128, strategy="concat"))) == -(-sum(map(len, whole)) // 128)


def test_passes_are_those_through_a_selection(tmp_path):
    for selection in (numbered(tmp_path, "a", 2000).take(100), numbered(tmp_path, "b", 2000).sample(100).shuffle()):
        loader = selection.steps(50, global_batch_size=8).loader(8)
        list(loader)
        assert loader.stats()["source"]["passes"] == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("edition", [1, 2])
@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"])
def test_passes_are_true_in_a_loader_and_a_rehearsal(tmp_path, cli, kind, edition):
    rng = random.Random(0)
    records = [{"text": rng.randbytes(rng.choice([10, 100])).hex()} for _ in range(20_000)]
    write(tmp_path / "data", records, kind, 6, row_group=2000)
    config = {"sources": {"web": {"path": "data"}}, "transforms": ["shuffle", {"filter": {"min_chars": 100}}]}
    config |= {"edition": edition, "training": {"num_steps": 40, "global_batch_size": 100, "lanes": 2}}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    loader = sd.from_config(tmp_path / "run.yaml").loader(100)
    list(loader)
    assert loader.stats()["web"]["passes"] == pytest.approx(0.4, abs=0.02)
    assert cli("rehearse", tmp_path / "run.yaml", "--json")["sources"]["web"]["passes"] == pytest.approx(0.4, abs=0.02)
