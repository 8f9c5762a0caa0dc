"""Compression, ZIP, tar and WebDataset."""

import gzip
import io
import json
import struct
import unicodedata
import zipfile

import datasets
import numpy as np
import pytest

import streamdata as sd
from streamdata.sources.formats.compression import zstd
from tests.sources.reading import (
    COMPRESSORS,
    as_csv,
    as_jsonl,
    as_parquet,
    as_tar,
    as_zip,
    assert_lanes_split,
    assert_resumes,
    put,
    read,
    read_counted,
    records,
    refusal,
    sizes,
    texts,
)

ROWS = records(20)
JSONL = as_jsonl(ROWS)


@pytest.mark.parametrize("end", COMPRESSORS)
def test_joined_streams_are_all_read(tmp_path, end):
    compress = COMPRESSORS[end]
    data = compress(JSONL[:99]) + compress(b"") + bytes(4) + compress(JSONL[99:])
    assert read(put(tmp_path / f"a.jsonl.{end}", data)) == ROWS


@pytest.mark.parametrize("end", COMPRESSORS)
def test_a_missing_trailer_or_a_damaged_later_stream_is_no_bad_record_to_skip(tmp_path, end):
    data = COMPRESSORS[end](JSONL)
    assert "truncated" in refusal(put(tmp_path / f"a.jsonl.{end}", data[:-4]), on_error="skip")
    assert "corrupt" in refusal(put(tmp_path / f"a.jsonl.{end}", data + b"not a stream at all"), on_error="skip")


def test_zstd_with_window_log_31_and_a_skippable_frame(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    frame = bytearray(compressor.compress(JSONL) + compressor.flush())
    frame[5] = (31 - 10) << 3  # the window descriptor; a compressor would need the 2 GB that it declares
    with pytest.raises(zstd.ZstdError):
        zstd.decompress(frame)
    assert read(put(tmp_path / "a.jsonl.zst", struct.pack("<II", 0x184D2A50, 4) + b"note" + frame)) == ROWS


def test_a_large_compressed_file_mixes_the_same_at_any_block_size(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"text": rng.bytes(500).hex()} for _ in range(1200)]
    large, small = put(tmp_path / "a.jsonl.gz", gzip.compress(as_jsonl(rows), 1)), put(tmp_path / "b.jsonl", JSONL)
    orders = []
    for block in (10_000, 1 << 20):
        with sizes(block=block):
            orders.append(list(sd.interleave({"large": sd.source(large), "small": sd.source(small)})))
    assert orders[0] == orders[1]
    assert [row for row in orders[0] if "id" not in row] == rows
    assert 8 <= sum("id" in row for row in orders[0][:610]) <= 12


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_members_of_any_format_in_the_order_of_their_names(tmp_path, method):
    members = {
        "c.parquet": as_parquet(ROWS[10:15]),
        "a.jsonl.gz": gzip.compress(as_jsonl(ROWS[:5])),
        "b.JSON": json.dumps(ROWS[5:10]),
        f"d/{'long' * 300}.csv": as_csv(ROWS[15:]),
        "d/": "",
        "empty.jsonl": "",
        "__MACOSX/._b.JSON": b"\0\5\x16\7",
        ".DS_Store": b"\0\0\0\1Bud1",
        "README.md": "About",
    }
    assert read(put(tmp_path / "a.zip", as_zip(members, method))) == ROWS


@pytest.mark.parametrize(
    "written", ["말뭉치".encode("cp949"), "말뭉치".encode(), unicodedata.normalize("NFD", "말뭉치").encode()]
)
def test_korean_member_names_without_the_utf8_flag(tmp_path, written):
    stand_in = "x" * len(written)
    data = as_zip({f"{stand_in}/a.txt": "one", "other/a.txt": "two"}).replace(stand_in.encode(), written)
    assert texts(put(tmp_path / "a.zip", data), members="말뭉치/*") == ["one"]


def test_members_are_chosen_by_pattern_or_by_name(tmp_path, caplog):
    path = put(tmp_path / "a.zip", as_zip({"a/x[1].txt": "one", "a/b/y.TXT": "two", "z.jsonl": '{"text": "three"}'}))
    assert texts(path, members="*.txt") == texts(path, members="a/**/*") == ["two", "one"]
    assert texts(path, members="x[1].txt") == ["one"]
    assert "The archive holds a/b/y.TXT" in refusal(path, members="*.csv")
    assert not caplog.text
    assert texts(path, members="*") == ["two", "one", "three"]


def test_a_fault_names_the_member_and_its_line(tmp_path):
    path = put(tmp_path / "a.zip", as_zip({"a.jsonl": JSONL, "d/b.jsonl": JSONL + b"{oops\n"}))
    assert "a.zip, member d/b.jsonl, line 21: invalid JSON" in refusal(path)


def test_damaged_joined_nested_and_encrypted_archives_are_named(tmp_path):
    data = as_zip({"a.jsonl": JSONL}, zipfile.ZIP_STORED)
    flags = data.rindex(b"PK\1\2") + 8
    for cause, damaged in {
        "checksum": data.replace(b"doc7", b"doc8"),
        "joined": data + data,
        "inside another": as_zip({"inner.zip": data}),
        "encrypted": data[:flags] + b"\1" + data[flags + 1 :],
    }.items():
        assert cause in refusal(put(tmp_path / "a.zip", damaged))


def test_webdataset_gives_the_records_that_datasets_gives(tmp_path):
    members = {}
    for i in range(7):
        members |= {f"d/{i}.txt": f"café {i}".encode(), f"d/{i}.cls": b"%d" % i, f"d/{i}.meta.json": b'{"n": %d}' % i}
        members |= {f"d/{i}.note.txt.gz": gzip.compress(b"packed"), f"d/{i}.blob": b"\0\xff"}
    path = put(tmp_path / "a.tar", as_tar(members))
    theirs = datasets.load_dataset("webdataset", data_files=str(path), streaming=True, cache_dir=tmp_path)["train"]
    assert read(path) == list(theirs.remove_columns("__url__"))


def test_webdataset_records_keep_their_own_keys(tmp_path):
    np.save(array := io.BytesIO(), np.arange(3))
    members = {"./0.json": b'{"a": 1}', "./._0.json": b"\0", "1.json": b"[2]", "1.npy": array.getvalue()}
    first, second = read(put(tmp_path / "a.tar", as_tar(members)))
    assert first == {"__key__": "0", "json": {"a": 1}}
    assert (second["json"], second["npy"].tolist()) == ([2], [0, 1, 2])


def test_a_tar_never_ends_early_in_silence(tmp_path):
    data = as_tar({f"{i}.txt": b"text" for i in range(3)})
    assert [record["__key__"] for record in read(put(tmp_path / "a.tar", data * 2))] == list("012012")
    for damaged in (data[:2048], data[:2100], data[:2562], data[:2048] + b"?" * 9 + data[2057:]):
        assert "corrupt or truncated" in refusal(put(tmp_path / "a.tar", damaged))


def test_a_bad_webdataset_member_is_a_bad_record(tmp_path):
    path = put(tmp_path / "a.tar", as_tar({"0.txt": b"a", "1.json": b"{", "2.cls": b"cat", "3.txt": b"b"}))
    assert "a.tar, record 2: member 1.json: invalid JSON" in refusal(path)
    found, stats = read_counted(sd.source(path, on_error="skip"))
    assert [record["txt"] for record in found] == ["a", "b"]
    assert stats["drops"] == {"invalid_json": 1, "invalid_member": 1}


FILES = {
    "d/README.md": b"About",
    "d/a.jsonl": as_jsonl(ROWS[:5]),
    "d/b.json": json.dumps(ROWS[5:10]).encode(),
    "d/c.parquet": as_parquet(ROWS[10:15]),
    "d/d.csv.gz": gzip.compress(as_csv(ROWS[15:])),
    "d/empty.jsonl": b"",
}


@pytest.mark.parametrize(("name", "pack"), [("a.tar", bytes), ("a.tar.gz", gzip.compress)])
def test_a_tar_of_ordinary_files_is_read_as_a_zip_is(tmp_path, caplog, name, pack):
    path = put(tmp_path / name, pack(as_tar(FILES | {"d/logo.png": b"\x89PNG"})))
    assert read(path) == read(put(tmp_path / "a.zip", as_zip(FILES))) == ROWS
    assert "passing over 1 member(s)" in caplog.text
    assert read(path, members="*.json*") == ROWS[:10]
    assert read(path, members="!a.jsonl") == ROWS[5:]
    assert "The archive holds d/a.jsonl" in refusal(path, members="*.tsv")
    assert_lanes_split(sd.source(path).shuffle(8), ROWS, lanes=3)
    assert_resumes(lambda: sd.source(path), cuts=[7, 16])


def test_a_fault_in_a_tar_names_the_member_and_its_line(tmp_path):
    whole = as_tar({"a.jsonl": JSONL, "d/b.jsonl": JSONL + b"{oops\n"})
    assert "a.tar, member d/b.jsonl, line 21: invalid JSON" in refusal(put(tmp_path / "a.tar", whole))
    cut = whole[: whole.index(b"{oops") - 9]
    assert "a.tar, member d/b.jsonl: this tar archive is corrupt" in refusal(put(tmp_path / "a.tar", cut))
    assert "Unpack the outer" in refusal(put(tmp_path / "a.zip", as_zip({"a.tar": whole})))


def test_options_settle_what_a_tar_is(tmp_path):
    books = put(tmp_path / "books.tar", as_tar({"mill.txt": b"a\nb", "weir.txt": b"c"}))
    assert texts(books, format="text") == texts(books, members="*.txt") == ["a", "b", "c"]
    assert texts(books, sample_by="file") == ["a\nb", "c"]
    paired = put(tmp_path / "paired.tar", as_tar({"0.csv": b"x", "0.txt": b"a"}))
    assert read(paired) == [{"__key__": "0", "csv": b"x", "txt": "a"}]
    long = {f"{i}.{end}": b"x" * 200_000 if end == "csv" else b"a" for i in range(2) for end in ("csv", "txt")}
    assert [record["txt"] for record in read(put(tmp_path / "long.tar", as_tar(long)))] == ["a", "a"]
    late = put(tmp_path / "late.tar", as_tar({"notes.txt": b"a" * 300_000, "rows.jsonl": JSONL}))
    assert "rows.jsonl is a file of records" in refusal(late)
    assert read(late, members="*.jsonl") == ROWS
    assert read(late, format="webdataset")[1] == {"__key__": "rows", "jsonl": JSONL}


@pytest.mark.parametrize("pack", [as_zip, as_tar])
@pytest.mark.parametrize(
    ("other", "data"), [("csv/rows-0-of-1.csv", as_csv(ROWS)), ("notes.txt", b"Scraped in May")], ids="ab"
)
def test_a_copy_in_another_format_or_notes_in_an_archive_are_not_trained(tmp_path, pack, other, data):
    path = put(tmp_path / "archive", pack({"a/rows.jsonl": JSONL, other: data}))
    assert "Set the source's members to '*.jsonl' or" in refusal(path)
    assert read(path, members="*.jsonl") == ROWS
