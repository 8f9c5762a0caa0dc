"""The behaviour of each type and mode, on worked examples."""

import numpy as np
import pytest

import streamdata as sd
from streamdata.insertion.placement import fit_in_row
from tests.helpers.data import rows_of, write_jsonl, write_shards

EOS = 256


@pytest.fixture
def documents(tmp_path):
    write_shards(tmp_path / "web", 100, files=2)
    return sd.source(tmp_path / "web").tokenize("bytes")


@pytest.fixture
def control(documents):
    return documents.pack(64).steps(20, global_batch_size=4)


@pytest.fixture
def experiment(tmp_path):
    def make(records, kind="texts", file="items.jsonl", **options):
        return {"type": f"add-{kind}-from-file", "file": write_jsonl(tmp_path / file, records), **options}

    return make


def tokens(stream, field="input_ids"):
    return np.concatenate(rows_of(stream, field))


def inserted(stream):
    flat = tokens(stream)
    return [flat[row["position"] : row["position"] + row["length"]].tolist() for row in stream.ledger()]


def test_treatment_equals_control_except_at_the_ledgers_spans(control, experiment):
    texts = ["first probe", "두 번째"]
    treatment = control.inject(experiment([{"prompt": text} for text in texts], name="probes", repetitions=4))
    expected = tokens(control)
    for row in treatment.ledger():
        assert (row["experiment"], row["line"], row["step"]) == ("probes", row["item"] + 1, row["position"] // 256)
        expected[row["position"] : row["position"] + row["length"]] = [EOS, *texts[row["item"]].encode(), EOS]
    assert sorted((row["item"], row["repetition"]) for row in treatment.ledger()) == [divmod(n, 4) for n in range(8)]
    assert tokens(treatment).tolist() == tokens(treatment, "labels").tolist() == expected.tolist()


def test_inject_gives_the_same_before_and_after_pack(documents, experiment):
    probes = experiment([{"text": "probe"}], repetitions=9)
    streams = [documents.inject(probes).pack(64), documents.pack(64).inject(probes)]
    assert rows_of(streams[0].steps(5, global_batch_size=4)) == rows_of(streams[1].steps(5, global_batch_size=4))


def test_eos_is_added_but_never_doubled(control, experiment):
    lists = [[1, 2], [EOS, 1, 2], [1, 2, EOS], [EOS, 1, 2, EOS]]
    assert inserted(control.inject(experiment([{"tokens": ids} for ids in lists], "tokens"))) == [[EOS, 1, 2, EOS]] * 4
    assert inserted(control.inject(experiment(lists, "tokens"))) == [[EOS, 1, 2, EOS]] * 4
    assert inserted(control.inject(experiment([{"text": "<eos>a<eos>"}]))) == [[EOS, 97, EOS]]


def test_texts_get_no_bos_and_their_special_tokens_are_parsed(tmp_path, documents, experiment):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    run = sd.source(tmp_path / "web").tokenize(reference).pack(64).steps(2, global_batch_size=4)
    plain = reference("A probe.", add_special_tokens=False)["input_ids"]
    assert inserted(run.inject(experiment([{"q": "A probe.</s>"}], key="q"))) == [[2, *plain, 2]]


def test_an_insertion_that_would_cross_a_row_shifts_left(documents, experiment):
    assert fit_in_row(np.array([4050, 3996, 4096]), np.full(3, 100), 0, 10**6, 4096).tolist() == [3996, 3996, 4096]
    run = documents.pack(4096).steps(10**6, global_batch_size=1)
    ledger = run.inject(experiment([[7] * 98], "tokens", repetitions=5000)).ledger()
    offsets = [row["position"] % 4096 for row in ledger]
    assert max(offsets) == 3996
    assert offsets.count(3996) == pytest.approx(5000 * 100 / 4096, rel=0.3)


def test_explicit_positions_are_exact_and_may_split(documents, experiment):
    control = documents.pack(4096).steps(13, global_batch_size=4)
    texts = experiment([{"text": "here", "position": 12345}, {"text": "split", "position": 8190}], mode="explicit")
    ids = [{"tokens": [12, 56, 90], "pos": 100000}, {"tokens": [34, 78], "pos": 200000}]
    wrapped = experiment(ids, "tokens", "ids.jsonl", key="tokens", mode="explicit", position_key="pos", add_eos=True)
    expected = tokens(control)
    for position, written in [
        (12345, b"here"),
        (8190, b"split"),
        (100000, [EOS, 12, 56, 90, EOS]),
        (200000, [EOS, 34, 78, EOS]),
    ]:
        expected[position : position + len(written)] = list(written)
    assert (tokens(control.inject(texts, wrapped)) == expected).all()


def test_a_position_is_step_times_batch_times_length(documents, experiment):
    run = documents.pack(4096).steps(3, global_batch_size=2048)
    items = [{"text": "x", "position": position} for position in (0, 4095, 8_388_607, 8_388_608)]
    assert [row["step"] for row in run.inject(experiment(items, mode="explicit")).ledger()] == [0, 0, 0, 1]


def test_positions_are_absolute_under_a_step_offset(documents, experiment):
    offset = 2**33
    run = documents.pack(64).steps(4, global_batch_size=4, step_offset=offset)
    pinned = experiment([{"text": "far", "position": offset * 256 + 70}], file="far.jsonl", mode="explicit")
    treatment = run.inject(pinned, experiment([{"text": "x"}], repetitions=20))
    assert bytes(rows_of(treatment)[1][6:9]) == b"far"
    assert {row["step"] - offset for row in treatment.ledger()} == {0, 1, 2, 3}


def test_a_range_beyond_the_run_warns_and_is_not_clipped(control, experiment, caplog):
    early = experiment([{"text": "x"}], mode="random-range", start_token=0, end_token=10_240, repetitions=100)
    lost = sum(row["position"] >= 5120 for row in control.inject(early).ledger())
    assert 30 < lost < 70
    assert f"so {lost} of 100 insertions will never be trained on" in caplog.text


def test_steps_may_stand_for_the_bounds(control, experiment, caplog):
    by_step = experiment([{"text": "x"}], mode="random-range", start_step=3, end_step=5, repetitions=20)
    by_token = experiment([{"text": "x"}], mode="random-range", start_token=768, end_token=1280, repetitions=20)
    assert list(control.inject(by_step).ledger()) == list(control.inject(by_token).ledger())
    assert not caplog.records


def test_of_overlapping_explicit_insertions_the_later_wins(control, experiment, caplog):
    items = [{"text": "bbbb", "position": 12}, {"text": "aaaa", "position": 10}, {"text": "c", "position": 16}]
    treatment = control.inject(experiment(items, mode="explicit"))
    assert bytes(tokens(treatment)[10:17].tolist()) == b"aaaabbc"
    assert [row["overlap"] for row in treatment.ledger()] == [True, True, False]
    assert "2 explicit insertions overlap" in caplog.text


def test_an_explicit_position_outside_the_run_warns(control, experiment, caplog):
    assert rows_of(control.inject(experiment([{"text": "x", "position": 5120}], mode="explicit"))) == rows_of(control)
    assert "outside the run" in caplog.text


def test_under_isolate_an_insertion_is_a_document_of_its_own(tmp_path, experiment):
    rows = sd.source(write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdefg"}, {"text": "hij"}])).tokenize("bytes")
    stream = rows.pack(12, isolate=True).inject(experiment([{"text": "XYZ", "position": 2}], mode="explicit"))
    assert rows_of(stream, "position_ids") == [[0, 1, 0, 1, 2, 0, 1, 2, 0, 1, 2, 3]]


def test_boundary_placement_pushes_the_rows_tail_out(control, experiment):
    treatment = control.inject(experiment([{"text": "@@"}], placement="boundary", repetitions=120))
    per_row = np.bincount([row["position"] // 64 for row in treatment.ledger()], minlength=80)
    assert per_row.max() > 1
    probe = chr(EOS) + "@@" + chr(EOS)
    for before, after, count in zip(rows_of(control), rows_of(treatment), per_row, strict=True):
        parts = "".join(map(chr, after)).split(probe)
        assert len(parts) == count + 1
        assert "".join(parts) == "".join(map(chr, before[: 64 - 4 * count]))
        assert all(part == "" or part.endswith(chr(EOS)) for part in parts[:-1])


def test_pushing_never_moves_an_insertion_that_overwrites(control, experiment):
    fixed = experiment([{"text": "####"}], file="fixed.jsonl", repetitions=100)
    treatment = control.inject(fixed, experiment([{"text": "@@"}], placement="boundary", repetitions=100))
    spans = [
        ids for ids, row in zip(inserted(treatment), treatment.ledger(), strict=True) if row["experiment"] == "fixed"
    ]
    assert spans == [[EOS, *b"####", EOS]] * 100
    assert "".join(map(chr, tokens(treatment))).count(chr(EOS) + "@@" + chr(EOS)) == 100


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"text": "ok"}, {"text": "x" * 63}], {}, r"items.jsonl, line 2: .*65 tokens with its EOS.*overflow"),
        ([{"text": "ok"}, {"text": ""}], {}, "line 2: the item is empty"),
        ([{"body": "x"}], {}, "line 1: the record has no 'prompt'. Its columns are: body"),
        ([[1], [257]], {"kind": "tokens"}, "line 2: id 257 is outside the vocabulary"),
        ([[1], [-1]], {"kind": "tokens"}, "line 2: id -1 is outside"),
        ([[1], [1.5]], {"kind": "tokens"}, "line 2: token ids must be a list of whole numbers"),
        ([[1], []], {"kind": "tokens"}, "line 2: the item is empty"),
        ([{"text": "x", "position": -1}], {"mode": "explicit"}, "line 1: the position -1"),
        ([{"text": "x", "position": 1.5}], {"mode": "explicit"}, "line 1: the position 1.5"),
        ([{"text": "x"}], {"mode": "explicit"}, "line 1: the record has no 'position'"),
        ([{"text": "x"}], {"mode": "explicit", "repetitions": 2}, "must be 1"),
        ([{"text": "x"}], {"repetitions": 10**7}, "too full"),
        ([{"text": "x" * 31}], {"repetitions": 81}, "too full"),
        ([{"text": "x"}], {"mode": "random-range", "start_token": 62, "end_token": 66}, "too full"),
        ([{"text": "x"}], {"mode": "random-range", "start_token": 5, "end_token": 5}, "is empty"),
        ([{"text": "x"}], {"mode": "random-range", "start_token": 5}, "one of end_token and end_step"),
        ([{"text": "x"}], {"mode": "explict"}, "Did you mean 'explicit'"),
        ([{"text": "x"}], {"repetition": 2}, "Did you mean 'repetitions'"),
        ([{"text": "x"}], {"type": "add-noise"}, "type 'add-noise' are not supported"),
        ([], {}, "has no items"),
    ],
)
def test_faults_are_named(control, experiment, records, options, message):
    with pytest.raises(sd.StreamDataError, match=message):
        control.inject(experiment(records, **options)).ledger()


def test_items_that_are_too_long_may_be_dropped_or_truncated(control, experiment, caplog):
    records = [{"text": "x" * 99}, {"text": "ok"}]
    assert [row["item"] for row in control.inject(experiment(records, overflow="drop")).ledger()] == [1]
    assert [EOS, *b"x" * 62, EOS] in inserted(control.inject(experiment(records, overflow="truncate")))
    assert caplog.text.count("1 item(s) longer than a row of 64") == 2


def test_random_needs_steps_and_names_must_differ(documents, control, experiment):
    probes = experiment([{"text": "x"}])
    with pytest.raises(sd.ConfigError, match="needs the length of the run"):
        list(documents.pack(64).inject(probes))
    assert {row["experiment"] for row in control.inject(probes, probes).ledger()} == {"items", "items-2"}
    with pytest.raises(sd.ConfigError, match="duplicate name"):
        control.inject(probes | {"name": "a"}).inject(probes | {"name": "a"})


def test_items_may_be_remote_and_in_any_format(control, tmp_path, s3):
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote" / "items.csv").write_text("text,position\r\nab,3\r\n")
    file = f"{s3.upload(tmp_path / 'remote')}/items.csv"
    pinned = {"type": "add-texts-from-file", "file": file, "mode": "explicit", "storage_options": s3.options}
    assert bytes(rows_of(control.inject(pinned))[0][3:5]) == b"ab"


def test_a_finite_stream_neither_repeats_an_insertion_nor_loses_one_in_silence(tmp_path, experiment, caplog):
    rows = sd.source(write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}] * 5)).tokenize("bytes").pack(4)
    stream = rows.inject(experiment([{"text": "X", "position": 0}, {"text": "Y", "position": 20}], mode="explicit"))
    assert [bytes(row[0] for row in rows_of(stream.shard(rank, 2))) for rank in range(2)] == [b"Xaa", b"aaa"]
    assert caplog.text.count("ends at token 20, so 1 insertion(s) will never be trained on") == 1
