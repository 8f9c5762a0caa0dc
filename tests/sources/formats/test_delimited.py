import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from tests.sources.reading import as_csv, put, read, read_counted, refusal, texts

ROWS = [
    {"id": "007", "text": 'A lantern, a mill; a "quiet" river', "score": "1,5"},
    {"id": "NA", "text": "two\nlines of café", "score": ""},
    {"id": "2024-01-01", "text": " 강물 ", "score": "1.0"},
]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_the_separator_is_found_and_values_stay_strings(tmp_path, name, delimiter):
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        assert read(put(tmp_path / name, as_csv(ROWS, delimiter=delimiter, quoting=quoting))) == ROWS


@pytest.mark.parametrize(
    "data",
    [
        "id,text\n1,a b\n2,c".encode("utf-8-sig"),
        "id\ttext\r\n1\ta b\r\n2\tc\r\n".encode("utf-16"),
        b"id,text\r1,a b\r2,c\r",
        b"sep=:\nid:text\n1:a b\n2:c\n",
        b"\n \nid;text\n1;a b\n;\n\n2;c\n\x1a",
        b"id,text,\n1,a b,\n2,c,\n",
        b'id, text\n1, "a b"\n2, c\n',
        b"id ,text \n1,a b\n2,c\n",
    ],
)
def test_as_spreadsheets_and_people_write_it(tmp_path, data):
    assert read(put(tmp_path / "a.csv", data)) == [{"id": "1", "text": "a b"}, {"id": "2", "text": "c"}]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("title", ["Report\n", "Report{0}{0}\n", "Report, March\n\n", "# one\n# two\n"])
def test_a_title_is_named_and_can_be_skipped(tmp_path, title, delimiter):
    path = put(tmp_path / "a.csv", title.format(delimiter).encode() + as_csv(ROWS, delimiter=delimiter))
    assert "skip_rows" in refusal(path)
    assert read(path, skip_rows=title.count("\n")) == ROWS


def test_a_title_above_another_separator_is_not_read_as_one_column(tmp_path):
    assert "skip_rows" in refusal(put(tmp_path / "a.csv", "Report\nid;text\n1;a\n2;b\n"))


def test_one_column_may_hold_other_separators(tmp_path):
    assert texts(put(tmp_path / "a.csv", 'text\na; b\nplain\n"c, d"\ne | f\n')) == ["a; b", "plain", "c, d", "e | f"]


def test_joined_files_repeat_the_header_which_is_counted(tmp_path):
    found, stats = read_counted(sd.source(put(tmp_path / "a.csv", (b"\xef\xbb\xbf" + as_csv(ROWS)) * 2)))
    assert found == ROWS * 2
    assert stats["drops"] == {"repeated_header": 1}


def test_a_pandas_index_gets_pandas_name_for_it(tmp_path):
    assert read(put(tmp_path / "a.csv", ",text\n0,a\n")) == [{"Unnamed: 0": "0", "text": "a"}]


def test_quotes_can_be_plain_text(tmp_path):
    path = put(tmp_path / "a.tsv", 'id\ttext\n1\t"Go," she said\n2\t"open\n')
    assert "line 2: the quoting is broken" in refusal(path)
    assert texts(path, quoting=False) == ['"Go," she said', '"open']


def test_a_delimiter_makes_a_text_file_a_table(tmp_path):
    assert read(put(tmp_path / "a.txt", "id\ttext\n1\ta\n"), delimiter="\\t") == [{"id": "1", "text": "a"}]


@pytest.mark.parametrize("row", [b"3", b"3,c,extra", b"3,caf\xe9"])
def test_a_bad_row_names_the_line_where_it_starts(tmp_path, row):
    path = put(tmp_path / "a.csv", b'id,text\n1,"a\nb"\n' + row + b"\n4,d\n")
    assert "a.csv, line 4:" in refusal(path)
    assert texts(path, on_error="skip") == ["a\nb", "d"]


def test_a_name_twice_in_the_header_is_an_error(tmp_path):
    assert "'text' twice" in refusal(put(tmp_path / "a.csv", "text,text\na,b\n"))


@given(cells=st.lists(st.text('a강 ,;|\t"\n', max_size=8), min_size=1, max_size=6), delimiter=st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_comes_back(tmp_path, cells, delimiter):
    rows = [{"id": str(i), "text": cell} for i, cell in enumerate(cells)]
    assert read(put(tmp_path / "a.csv", as_csv(rows, delimiter=delimiter))) == rows


@pytest.mark.parametrize(
    ("name", "mark"), [("a.csv", ";"), ("a.csv", "|"), ("a.csv", "\t"), ("a.tsv", ","), ("a.tsv", ";;")]
)
def test_one_column_keeps_the_mark_that_ends_each_value(tmp_path, name, mark):
    values = [f"x = {number}{mark}" for number in range(4)]
    assert texts(put(tmp_path / name, "\n".join(["text", *values]))) == values


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_one_column_or_a_table_below_a_title_names_both_readings(tmp_path, name):
    path = put(tmp_path / name, "text\nweir;dam\nleat;channel\n")
    message = refusal(path, on_error="skip")
    assert "skip_rows" in message
    assert read(path, skip_rows=1) == [{"weir": "leat", "dam": "channel"}]
    delimiter = re.search("For one column, set delimiter: '(.+?)'", message)[1]
    assert texts(path, delimiter=delimiter) == ["weir;dam", "leat;channel"]


def test_a_last_comma_in_one_column_is_not_lost_in_silence(tmp_path):
    path = put(tmp_path / "a.csv", "text\nDear Ada,\nyours\n")
    assert re.search("line 2: .* ends in ','.* in quotes.* set delimiter: ','", refusal(path))
    assert texts(path, delimiter=",") == ["Dear Ada", "yours"]
    assert texts(path, delimiter="|") == texts(put(path, 'text\n"Dear Ada,"\nyours\n')) == ["Dear Ada,", "yours"]


def test_a_mark_after_a_quoted_value_is_a_separator(tmp_path):
    assert texts(put(tmp_path / "a.csv", '"text"\n"a;";\n"b";""\n')) == ["a;", "b"]
