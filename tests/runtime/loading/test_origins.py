"""`source_ids`, `documents()` and `shift` say where each token is from, and change no row."""

import json
from pathlib import Path

import psutil
import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, byte_ids, write_jsonl
from tests.helpers.jobs import ROOT, all_gone
from tests.helpers.records import ids_in, write_source

ROWS = [
    lambda s: s.pack(29),
    lambda s: s.pack(29, isolate=True),
    lambda s: s.pack(48, strategy="best_fit", isolate=True),
    lambda s: s.pad(48),
]


@pytest.fixture
def documents(tmp_path):
    """Each source's texts are of one letter, so that a token tells its source."""
    for letter in "ab":
        write_jsonl(tmp_path / f"{letter}.jsonl", [{"text": letter * (1 + n * 7 % 40)} for n in range(50)])
    write_jsonl(tmp_path / "q.jsonl", [{"text": "q"}, {"text": "qqq"}])
    return (
        sd.interleave({letter: sd.source(tmp_path / f"{letter}.jsonl") for letter in "ab"}).shuffle().tokenize("bytes")
    )


def probed(stream, tmp_path, placement):
    probes = {"type": "add-texts-from-file", "file": tmp_path / "q.jsonl", "repetitions": 6, "placement": placement}
    return stream.inject(probes) if placement else stream


@pytest.mark.parametrize("placement", [None, "overwrite", "boundary"])
@pytest.mark.parametrize("rows", ROWS)
def test_source_ids_and_documents_agree_with_the_tokens(documents, tmp_path, rows, placement):
    stream = (
        probed(rows(documents), tmp_path, placement).epochs(1, global_batch_size=12, lanes=3, tail="pad").shard(1, 2)
    )
    loader = stream.loader(6, source_ids=True)
    assert loader.source_names == ["a", "b", "q"][: 3 if placement else 2]
    assert batch_rows(stream.loader(6, source_ids=True)) == batch_rows(stream.loader(6))
    for batch in loader:
        ids, sources, covered = batch["input_ids"], batch["source_ids"], batch["source_ids"] * 0 - 1
        for number, name in enumerate(loader.source_names):
            assert (sources[ids == ord(name)] == number).all()
        assert ((sources == -1) == (batch["labels"] == -100)).all()
        for piece in loader.documents():
            text = json.loads(Path(piece["file"]).read_text().splitlines()[piece["line"] - 1])["text"]
            tokens = ids[piece["row"], piece["start"] : piece["stop"]].tolist()
            assert text[0] == piece["source"] and tokens.count(ord(text[0])) <= len(text)
            assert placement or rows in ROWS[:2] or tokens == byte_ids(text)
            covered[piece["row"], piece["start"] : piece["stop"]] = loader.source_names.index(piece["source"])
        assert covered.tolist() == sources.tolist()


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_documents_of_records_name_their_file_and_line(tmp_path, kind):
    write_source(tmp_path / "a", [30, 30], kind=kind)
    loader = sd.source(tmp_path / "a").shuffle().shard(1, 4).loader(7)
    for batch in loader:
        places = [(one["row"], int(Path(one["file"]).name[5:7]) * 30 + one["line"] - 1) for one in loader.documents()]
        assert places == [(row, int(name[1:])) for row, name in enumerate(ids_in([batch]))]


def test_whole_documents_get_source_ids_too():
    data = ROOT / "examples" / "data" / "tool_calls"
    inputs = {name: sd.source(data / f"{name}.jsonl").take(3) for name in ("train", "validation")}
    loader = sd.interleave(inputs).tool_calls(data / "trm.model", tools=data / "tools.json").loader(6, source_ids=True)
    (batch,) = loader
    assert batch["source_ids"][:, 0].tolist() == [
        loader.source_names.index(one["source"]) for one in loader.documents()
    ]
    assert ((batch["source_ids"] == -1) == (batch["attention_mask"] == 0)).all()


@pytest.mark.parametrize("rows", ROWS)
def test_shift_gives_each_position_the_next_tokens_label(documents, rows):
    stream = rows(documents)
    for plain, shifted in zip(stream.loader(5), stream.loader(5, shift=True), strict=True):
        expected = [[*row[1:], -100] for row in plain["labels"].tolist()]
        for row, column in (plain["position_ids"] == 0).nonzero().tolist() if "position_ids" in plain else ():
            expected[row][column - 1] = -100
        assert (shifted["input_ids"].tolist(), shifted["labels"].tolist()) == (plain["input_ids"].tolist(), expected)


def test_a_flat_batch_is_shifted_within_its_documents(documents):
    batch = next(iter(documents.pad(48).loader(4, padding_free=True, shift=True, source_ids=True)))
    ids, labels, ends = batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), batch["cu_seq_lens_q"][1:].tolist()
    assert labels == [-100 if place + 1 in ends else ids[place + 1] for place in range(len(ids))]
    assert batch["source_ids"].shape == batch["input_ids"].shape


def test_closing_ends_the_workers_and_keeps_the_place(documents):
    stream = documents.pack(16).steps(9999, global_batch_size=4, lanes=2)
    before = set(psutil.Process().children())
    with stream.loader(4, num_workers=2) as loader:
        batches = iter(loader)
        first = next(batches)
        workers = set(psutil.Process().children()) - before
    assert len(workers) == 2 and all_gone(workers)
    expected = iter(stream.loader(4))
    assert batch_rows([first, next(iter(loader))]) == batch_rows([next(expected), next(expected)])


def test_validation_picks_a_source_and_can_be_capped_and_counted(tmp_path):
    for name in "ab":
        write_source(tmp_path / name, [200])
    mix = sd.interleave({name: sd.source(tmp_path / name) for name in "ab"}).holdout(0.2).tokenize("bytes").pad(64)
    everything = ids_in(mix.validation().loader())
    of_b = [one for one in everything if one[0] == "b"]
    assert ids_in(mix.validation(source="b").loader()) == of_b
    capped = mix.validation("b", limit=10).epochs(1, global_batch_size=4, tail="pad").loader(4)
    assert (len(capped), capped.source_names, sorted(ids_in(capped))) == (3, ["b"], sorted(of_b[:10]))
    with pytest.raises(sd.ConfigError, match="no source 'c'"):
        mix.validation(source="c")
