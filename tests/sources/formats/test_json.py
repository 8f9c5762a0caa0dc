import codecs
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from tests.sources.reading import as_jsonl, put, read, read_counted, records, refusal, sizes, texts

ROWS = records(5)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.text('"\\{}[],:\n é강😀')
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner), max_leaves=6
)
OBJECTS = st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=6)


@pytest.fixture(params=["a.jsonl", "a.json"])
def holding(request, tmp_path):
    """Writes the texts of records, one on each line from the first, as JSONL and as an array."""

    def write(lines):
        array = request.param == "a.json"
        return put(tmp_path / request.param, b"[" + b",\n".join(lines) + b"]" if array else b"\n".join(lines))

    return write


def test_values_are_those_of_pythons_json(holding):
    lines = [
        b'{"a": null}',
        b'{"a": "now a string", "late": 1}',
        b'{"day": "2024-01-01", "one": 1.0, "odd": 9007199254740993, "huge": 123456789012345678901234567890}',
        b'{"arguments": {"city": "Oslo"}}',
        b'{"arguments": {"days": 3}}',
        b'{"n": NaN, "i": -Infinity, "e": 1e400, "z": -0.0, "m": -0, "s": 5e-324, "x": 1E2}',
        b'{"twice": 1, "twice": 2, "pair": "\\ud83d\\ude00", "nul": "\\u0000"}',
        '{"breaks": "a\u2028b\x85c"}'.encode(),
        b"{}",
    ]
    assert repr(read(holding(lines))) == repr([json.loads(line) for line in lines])


@pytest.mark.parametrize(
    ("escape", "mended"), [(rb"\ud800", "\ufffd"), (rb"\udc00", "\ufffd"), (rb"\ud800\u0041", "\ufffdA")]
)
def test_a_lone_surrogate_is_replaced_and_counted(holding, escape, mended):
    found, stats = read_counted(sd.source(holding([b'{"text": "a"}', b'{"text": "b%sc"}' % escape, b'{"text": "d"}'])))
    assert [record["text"] for record in found] == ["a", f"b{mended}c", "d"]
    assert stats["repairs"] == {"lone_surrogate": 1}


def test_a_32_mb_record_between_two_short_ones(holding):
    path = holding([b'{"text": "a"}', b'{"text": "%s"}' % (b"x" * (32 << 20)), b'{"text": "b"}'])
    assert list(map(len, texts(path))) == [1, 32 << 20, 1]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [(b"7", "not_an_object"), (b'{"text": "\xe9"}', "invalid_utf8"), (b'{"text": "a\tb"}', "invalid_json")],
)
def test_a_bad_record_stops_the_run_or_is_counted(holding, bad, reason):
    path = holding([b'{"text": "a"}', b'{"text": "b"}', bad, b'{"text": "c"}'])
    assert list(sd.source(path).take(2)) == [{"text": "a"}, {"text": "b"}]
    with pytest.raises(sd.StreamDataError, match=rf"{path.name}, line 3: .*on_error: skip"):
        read(path)
    found, stats = read_counted(sd.source(path, on_error="skip"))
    assert [record["text"] for record in found] == ["a", "b", "c"]
    assert stats["drops"] == {reason: 1}


def test_skipping_has_a_limit_that_later_passes_do_not_use_up(holding):
    path = holding([b'{"text": "a"}', b"1", b"2", b"3"])
    assert len(list(sd.source(path, on_error="skip", max_errors=3).multiply(4))) == 4
    message = refusal(path, on_error="skip", max_errors=2)
    assert "line 4" in message
    assert "max_errors" in message


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_line_of_a_fault_counts_blank_lines_and_earlier_units(tmp_path, pack):
    path = put(tmp_path / "a.jsonl", pack(as_jsonl(records(200)) + b"\n\r\n" + b'{"text": oops}\n'))
    with sizes(unit=999):
        assert "a.jsonl, line 203: invalid JSON" in refusal(path)


@pytest.mark.parametrize(
    ("name", "text", "place", "cause"),
    [
        ("a.jsonl", '```json\n{"a": 1}\n```', "line 1", "Markdown fence"),
        ("a.jsonl", '{"a": 1}\n// note\n', "line 2", "no comments"),
        ("a.jsonl", '{"a": 1},\n{"a": 2}\n', "line 1", "trailing comma"),
        ("a.jsonl", '{"a": 1}\n{"a": 2}{"a": 3}\n', "line 2", "line of its own"),
        ("a.jsonl", "{'a': 1}\n", "line 1", "double quotes"),
        ("a.json", '[\n{"a": 1},\n]', "line 3", "trailing comma"),
        ("a.json", '[\n{"a": 1}\n{"a": 2}]', "line 3", "expected ','"),
        ("a.json", '[\n{"a": 1}', "line 2", "ends too soon"),
        ("a.json", '[{"a": 1}, 2]', "record 2", "a number"),
    ],
)
def test_usual_slips_are_named(tmp_path, name, text, place, cause):
    message = refusal(put(tmp_path / name, text))
    assert f"{name}, {place}:" in message
    assert cause in message


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_line_ends_and_joined_files(tmp_path, encoding, line_end):
    forms = {"a.jsonl": as_jsonl(ROWS).decode() + " \n\n", "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False)}
    for name, text in forms.items():
        assert read(put(tmp_path / name, text.replace("\n", line_end).encode(encoding) * 2)) == ROWS * 2


@pytest.mark.parametrize(("encoding", "text"), [("cp949", "강물 등불"), ("cp1252", "café €")])
def test_a_code_page_must_be_named(tmp_path, encoding, text):
    path = put(tmp_path / "a.jsonl", f'{{"text": "a"}}\n{{"text": "{text}"}}\n'.encode(encoding))
    assert "line 2: byte 0x" in refusal(path)
    assert texts(path, encoding=encoding) == ["a", text]
    assert "line 2: this is not valid ascii" in refusal(path, encoding="ascii")


BOOK = {
    "title": {"paragraphs": "not these"},
    "paragraphs": [{"id": 1, "sentences": [{"text": "가"}, {"text": "나"}]}, {"id": 2, "sentences": []}],
    "after": [1, 2],
}


@pytest.mark.parametrize(("name", "indent"), [("a.json", None), ("a.json", 2), ("a.jsonl", None)])
def test_records_reaches_into_nested_json(tmp_path, name, indent):
    path = put(tmp_path / name, (json.dumps(BOOK, indent=indent) + "\n") * 2)
    assert read(path) == [BOOK] * 2
    assert read(path, records="paragraphs") == BOOK["paragraphs"] * 2
    for spelling in ("paragraphs.sentences", "paragraphs[].sentences[*]"):
        assert texts(path, records=spelling) == ["가", "나"] * 2
    assert "'pages', but the keys here are: title, paragraphs, after" in refusal(path, records="pages")


@given(
    objects=OBJECTS,
    indent=st.sampled_from([None, 0, 2]),
    escaped=st.booleans(),
    nested=st.booleans(),
    mark=st.sampled_from([b"", codecs.BOM_UTF8]),
    block=st.integers(1, 40),
)
def test_the_incremental_reader_agrees_with_json_at_any_boundary(
    tmp_path, objects, indent, escaped, nested, mark, block
):
    objects = [{"first": 0}, *objects]
    document = {"before": objects, "행": objects, "after": 1234.5} if nested else objects
    text = json.dumps(document, indent=indent, ensure_ascii=escaped)
    path = put(tmp_path / "a.json", (mark + text.encode()) * 2)
    with sizes(block=block, head=5):
        found = read(path, records="행" if nested else None)
    assert repr(found) == repr(json.loads(json.dumps(objects)) * 2)


@given(objects=OBJECTS, escaped=st.booleans())
def test_jsonl_agrees_with_json(tmp_path, objects, escaped):
    lines = [json.dumps(one, ensure_ascii=escaped) for one in objects]
    assert repr(read(put(tmp_path / "a.jsonl", "\n".join(lines)))) == repr(list(map(json.loads, lines)))
