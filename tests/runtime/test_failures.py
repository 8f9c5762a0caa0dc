"""What a run can rely on when something goes wrong, or is asked for without reason."""

import resource
import signal
from contextlib import contextmanager
from itertools import islice

import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards


@pytest.fixture
def stream(tmp_path):
    write_shards(tmp_path / "web", 200, files=3)
    return sd.source(tmp_path / "web").shuffle(30).tokenize("bytes").pack(32).steps(20, global_batch_size=4, lanes=2)


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_batch_that_fails_on_its_way_comes_again(stream, error):
    seen = []

    def collate(items):
        if len(seen) == 12:
            raise error
        return [item["input_ids"].tolist() for item in items]

    loader = stream.loader(4, collate_fn=collate)
    with pytest.raises(error):
        for rows in loader:
            seen += rows
    assert loader.step == 3
    assert seen + batch_rows(resumed(stream.loader(4), loader.state_dict())) == rows_of(stream)


@contextmanager
def files_of_at_most(size):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("room", [20, 1000])
def test_a_failed_audit_write_is_named_and_loses_no_batch(stream, tmp_path, room):
    expected, seen, loader = rows_of(stream), [], stream.loader(4, audit=tmp_path / "audit")
    with pytest.raises(sd.StorageError, match=r"audit.*rank0.*too large.*Make room"), files_of_at_most(room):
        for batch in loader:
            seen += batch_rows([batch])
    logs = [path.read_text() for path in (tmp_path / "audit").iterdir()]
    assert [(log.count("\n"), log[-1]) for log in logs] == ([(1 + len(seen) // 4, "\n")] if seen else [])
    assert seen + batch_rows(resumed(stream.loader(4), loader.state_dict())) == expected


def with_bad_lines(path, bad):
    path.write_text("".join("{oops\n" if i in bad else f'{{"id": {i}, "text": "{"x" * 900}"}}\n' for i in range(3000)))
    return path


def ids_until_error(loader, match):
    seen = []
    with pytest.raises(sd.DataError, match=match):
        for batch in loader:
            seen += batch["id"]
    return seen


def test_the_remedies_for_bad_records_keep_the_state(tmp_path):
    bad = {700, 1400, 2100, 2800}
    path = with_bad_lines(tmp_path / "a.jsonl", bad)
    loader = sd.source(path).loader()
    seen = ids_until_error(loader, "line 701.*set on_error: skip")
    loader = resumed(sd.source(path, on_error="skip", max_errors=2).loader(), loader.state_dict())
    seen += [batch["id"][0] for batch in islice(loader, 1000)]
    # The count survives a resume, and a bad record that is read again is not counted again.
    loader = resumed(sd.source(path, on_error="skip", max_errors=2).loader(), loader.state_dict())
    seen += ids_until_error(loader, "line 2101.*raise the source's max_errors")
    loader = resumed(sd.source(path, on_error="skip", max_errors=4).loader(), loader.state_dict())
    assert seen + [batch["id"][0] for batch in loader] == [i for i in range(3000) if i not in bad]
    assert sum(loader.stats()["source"]["drops"].values()) == 4


def test_an_iterator_that_failed_does_not_pass_for_finished(tmp_path):
    rows = iter(sd.source(with_bad_lines(tmp_path / "a.jsonl", {5})))
    for _ in range(2):
        with pytest.raises(sd.DataError, match="line 6"):
            list(rows)


def test_stats_are_true_in_a_weighted_mix_and_after_a_load_or_seek(tmp_path):
    sizes = {"a": 6000, "b": 300}
    for name, size in sizes.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{i:0300}"} for i in range(size)])
    mix = sd.interleave(
        {n: sd.source(tmp_path / f"{n}.jsonl") for n in sizes}, weights={"a": 3, "b": 1}, by="documents"
    )
    stream = mix.shuffle().steps(100, global_batch_size=16, lanes=2)
    loader, sought = stream.loader(16), stream.loader(16)
    list(islice(loader, 70))
    sought.seek(70)
    for one in (loader, resumed(stream.loader(8), loader.state_dict()), sought):
        stats = one.stats()
        assert {name: counts["delivered"] for name, counts in stats.items()} == {"a": 840, "b": 280}
        assert [stats[name]["passes"] for name in sizes] == pytest.approx([840 / 6000, 280 / 300], rel=0.02)


@pytest.mark.parametrize(
    "absurd",
    [
        lambda s: s.take(10**30),
        lambda s: s.sample(10**30),
        lambda s: s.multiply(1e30),
        lambda s: s.tokenize("bytes").pack(10**10),
        lambda s: s.tokenize("bytes").pad(10**9),
    ],
)
def test_absurd_sizes_are_refused_with_their_limit(tmp_path, absurd):
    with pytest.raises(sd.ConfigError, match=r"should be less than (or equal to )?\d+"):
        absurd(sd.source(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])))


def test_multiplying_nothing_ends_at_once(tmp_path):
    tried = []
    nothing = sd.source(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])).filter(lambda record: tried.append(1))
    assert list(nothing.multiply(10**6)) == []
    assert len(tried) <= 2


def test_a_checkpoint_step_changes_no_row_and_points_to_step_offset(tmp_path, caplog):
    write_shards(tmp_path / "web", 20)
    plain = "sources: {web: {path: web}}\ntransforms: [tokenize: bytes, pack: 16]\n"
    plain += "training: {num_steps: 3, global_batch_size: 2}\n"
    (tmp_path / "plain.yaml").write_text(plain)
    (tmp_path / "model.yaml").write_text(plain + "model: {checkpoint_step: 100000}\n")
    assert rows_of(sd.from_config(tmp_path / "model.yaml")) == rows_of(sd.from_config(tmp_path / "plain.yaml"))
    assert "line 4: model.checkpoint_step" in caplog.text
    assert "training.step_offset: 100000" in caplog.text
    caplog.clear()
    assert sd.from_config(tmp_path / "model.yaml", ["training.step_offset=100000"]).loader(2).step == 100000
    assert "model.checkpoint_step" not in caplog.text
