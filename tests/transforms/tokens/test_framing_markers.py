"""Markers that open or close every text, and files of documents that a marker parts."""

import gzip
import json

import datasets
import pytest

import streamdata as sd
from tests.helpers.data import byte_ids, rows_of, sentences
from tests.sources.reading import as_jsonl, assert_lanes_split, assert_resumes, put, refusal, sizes, texts
from tests.tokenization.helpers import byte_level, source_of, tokenized, wrapped

TEXTS = sentences(40)
TALES = ["The miller slept.\n\n  The wheel did not.", "A heron stood still.\nThen it ate."]
PARTED = "".join(f"{tale}\n<eos>\n" for tale in TALES)


def test_an_eos_that_closes_every_text_is_never_spelled_out_unasked(tmp_path, gpt2):
    closed = [f"{text}<|endoftext|>" for text in TEXTS[:3]]
    with pytest.raises(sd.DataError, match=r"line 1: the texts end with <\|endoftext\|>.*parse_special"):
        tokenized(tmp_path, closed, gpt2)
    assert tokenized(tmp_path, closed, gpt2, parse_special=True) == gpt2(closed)["input_ids"]
    assert tokenized(tmp_path, closed, "bytes") == list(map(byte_ids, closed))


@pytest.mark.parametrize(("written", "cause"), [("<s>{}", "begin with <s>"), (" {}<turn>\n", "end with <turn>")])
def test_any_marker_at_either_end_and_skipping_does_not_hide_it(tmp_path, written, cause):
    records = [{"text": written.format(text)} for text in TEXTS] + [{"text": "cut short"}]
    stream = source_of(tmp_path, records, on_error="skip").shuffle()
    with pytest.raises(sd.DataError, match=cause):
        list(stream.tokenize(wrapped(byte_level(), bos="<s>", special=["<turn>"])))


def test_fill_in_the_middle_keeps_parsed_markers_around_the_whole(tmp_path):
    tokenizer, fim = wrapped(byte_level(), bos="<s>"), {"rate": 1, "tokens": [1, 2, 3]}
    documents = [
        rows_of(sd.source(put(tmp_path / "a.txt", written)).tokenize(tokenizer, fim=fim, parse_special=True))
        for written in ("\n".join(TEXTS), "\n".join(f"<s>{text}</s>" for text in TEXTS))
    ]
    assert documents[0] == documents[1]


def test_a_marker_that_a_stage_adds_to_one_source_of_a_mix(tmp_path):
    plain = source_of(tmp_path, [{"text": text} for text in TEXTS])
    table = sd.source(datasets.Dataset.from_list([{"question": text} for text in TEXTS]))
    for closed in (table.format("{{ question }}<eos>"), table.map(lambda row: {"text": row["question"] + "<eos>"})):
        mix = sd.interleave({"a": plain, "b": closed.shuffle()}, weights={"a": 1, "b": 1}, by="tokens")
        with pytest.raises(sd.DataError, match=r"the Dataset.*end with <eos>"):
            list(mix.tokenize("bytes").pack(64).steps(4, global_batch_size=4, lanes=2))


def test_a_filter_that_keeps_little_does_not_hide_the_markers(tmp_path):
    records = [{"text": f"{number}<eos>"} for number in range(400)]
    with pytest.raises(sd.DataError, match="line 400: the texts end with"):
        list(source_of(tmp_path, records).filter(lambda record: "399" in record["text"]).tokenize("bytes"))


def test_each_file_is_judged_by_itself_and_small_ones_together(tmp_path):
    put(tmp_path / "two/a.jsonl", as_jsonl({"text": text} for text in TEXTS * 9))
    put(tmp_path / "two/b.jsonl", as_jsonl({"text": f"{text}<eos>"} for text in TEXTS))
    with pytest.raises(sd.DataError, match=r"b\.jsonl, line 1"):
        list(sd.source(tmp_path / "two").tokenize("bytes"))
    for number, text in enumerate(TEXTS[:5]):
        put(tmp_path / f"many/{number}.md", f"{text}<eos>\n")
    with pytest.raises(sd.DataError, match="end with <eos>"):
        list(sd.source(tmp_path / "many", sample_by="file").tokenize("bytes"))


def test_a_few_texts_that_mention_a_marker_stay_text_in_any_lane(tmp_path):
    written = ["it ends with <eos>", "<eos> is a token", "so is <eos>", *TEXTS]
    stream = source_of(tmp_path, [{"text": text} for text in written]).tokenize("bytes")
    with sizes(unit=60, block=30):
        assert_lanes_split(stream, [{"input_ids": byte_ids(text)} for text in written], lanes=4)


def test_a_state_loads_once_the_markers_are_declared_to_be_text(tmp_path):
    source = source_of(tmp_path, [{"text": text} for text in TEXTS])
    saved, resumed = source.tokenize("bytes").loader(), source.tokenize("bytes", parse_special=False).loader()
    next(iter(saved))
    resumed.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert next(iter(resumed))["input_ids"].tolist() == [byte_ids(TEXTS[1])]
    assert tokenized(tmp_path, ["a<eos>"] * 3, "bytes", parse_special=False) == [byte_ids("a<eos>")] * 3


@pytest.mark.parametrize("sample_by", ["line", "paragraph", "file"])
def test_a_file_that_a_marker_parts_is_refused_with_the_way_to_its_documents(tmp_path, sample_by):
    path = put(tmp_path / "tales.txt", PARTED)
    with pytest.raises(sd.DataError, match=r"separator to '<eos>'.*parse_special"):
        list(sd.source(path, sample_by=sample_by).tokenize("bytes"))
    assert rows_of(sd.source(path, separator="<eos>").tokenize("bytes")) == list(map(byte_ids, TALES))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("crlf.txt", PARTED.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.txt", PARTED.encode("utf-16")),
        ("packed.txt.gz", gzip.compress(PARTED.encode())),
        ("inline.txt", "<eos>".join(["", *TALES])),
        ("doubled.txt", PARTED.replace("<eos>", "\n<eos> \n<eos>\n")),
    ],
    ids=lambda value: value if isinstance(value, str) and "<" not in value else "",
)
def test_the_same_documents_however_the_file_was_saved_and_is_read(tmp_path, name, data):
    for block in (3, 1000):
        with sizes(block=block, head=8):
            assert texts(put(tmp_path / name, data), separator="<eos>") == TALES


def test_separated_documents_split_resume_and_have_a_line_and_a_limit(tmp_path):
    path = put(tmp_path / "a.txt", "\r\n---\r\n".join(TEXTS))
    assert_lanes_split(sd.source(path, separator="\n---\n"), [{"text": text} for text in TEXTS], lanes=3)
    assert_resumes(lambda: sd.source(path, separator="\n---\n"), cuts=[17])
    assert "line 5: byte 0xff" in refusal(put(path, b"a\nb\n<eos>\n\n\xff"), separator="<eos>")
    assert "larger than the limit" in refusal(put(path, PARTED), separator="<eos>", max_record_bytes=20)
    for options in ({"separator": ""}, {"separator": 3}, {"separator": "a", "sample_by": "file"}):
        assert "separator" in refusal(path, **options)
