import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from streamdata.sources.formats.lines import LineTooLongError, split_lines
from tests.sources.reading import assert_lanes_split, put, read, refusal, sizes, texts

PROSE = "The mill stands.\n  It is café brown.\n\n \n강물이 흐른다.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_line_a_paragraph_or_the_file_is_a_record(tmp_path, encoding, line_end):
    path = put(tmp_path / "a.txt", PROSE.replace("\n", line_end).encode(encoding))
    assert texts(path) == ["The mill stands.", "  It is café brown.", "강물이 흐른다."]
    assert texts(path, sample_by="paragraph") == ["The mill stands.\n  It is café brown.", "강물이 흐른다."]
    assert texts(path, sample_by="file") == [PROSE]


@pytest.mark.parametrize("first", ["[1] A note", "{name} walks", "BZh is a word", "PAR1 too", "a\u2028b\x0cc"])
def test_prose_that_begins_like_another_format_is_prose(tmp_path, first):
    assert texts(put(tmp_path / "a.txt", f"{first}\nmore")) == [first, "more"]


def test_text_that_begins_with_json_can_be_asked_for(tmp_path):
    path = put(tmp_path / "a.md", '{"a": 1}\nis an object')
    assert texts(path, format="text") == ['{"a": 1}', "is an object"]
    assert texts(path, sample_by="file") == ['{"a": 1}\nis an object']


def test_bytes_that_are_not_utf8_name_their_line(tmp_path):
    path = put(tmp_path / "a.txt", b"one\n\ncaf\xe9\n\ntwo\n")
    for sample_by in ("line", "paragraph"):
        assert "a.txt, line 3: byte 0xe9" in refusal(path, sample_by=sample_by)
        assert texts(path, sample_by=sample_by, on_error="skip") == ["one", "two"]


def test_an_xml_file_is_one_record(tmp_path):
    path = put(tmp_path / "a.xml", "<?xml version='1.0'?>\r\n<note>\r\n\r\n  café</note>\r\n")
    expected = [{"xml": "<?xml version='1.0'?>\n<note>\n\n  café</note>\n"}]
    assert read(path) == expected
    assert read(put(tmp_path / "b.xml.gz", gzip.compress(path.read_bytes()))) == expected


@given(blocks=st.lists(st.text("ab\n", max_size=9).map(str.encode)), limit=st.integers(1, 12))
def test_the_splitter_gives_whole_lines_up_to_the_first_that_is_too_long(blocks, limit):
    expected = b"".join(blocks).splitlines(keepends=True)
    too_long = next((i for i, line in enumerate(expected) if len(line) > limit), None)
    found, refused = [], False
    try:
        for lines in split_lines(blocks, limit):
            found += lines
    except LineTooLongError:
        refused = True
    assert (found, refused) == (expected[:too_long], too_long is not None)


@given(
    lines=st.lists(st.tuples(st.text("ab강 ", max_size=25), st.sampled_from(["\n", "\r\n"])), max_size=12),
    last=st.sampled_from(["end", "end\n"]),
    unit=st.integers(1, 40),
    block=st.integers(1, 20),
    overshoot=st.integers(1, 9),
    lanes=st.integers(1, 4),
)
def test_byte_ranges_hold_every_line_once(tmp_path, lines, last, unit, block, overshoot, lanes):
    path = put(tmp_path / "a.txt", "".join(line + end for line, end in lines) + last)
    expected = [{"text": line} for line, _ in lines if line.strip()] + [{"text": "end"}]
    with sizes(unit=unit, block=block, overshoot=overshoot):
        assert read(path) == expected
        assert_lanes_split(sd.source(path), expected, lanes)


@pytest.mark.parametrize("first", ['{"a": 1}', '{"a": is how it starts', '[{"a": 1}] too'])
def test_text_that_begins_like_json_names_both_readings(tmp_path, first):
    path = put(tmp_path / "a.txt", f"{first}\nand prose")
    assert "if it is not JSON, set the source's format to text" in refusal(path)
    assert texts(path, format="text") == [first, "and prose"]
    assert "format" not in refusal(put(tmp_path / "a.jsonl", path.read_bytes())).removeprefix(str(tmp_path))
