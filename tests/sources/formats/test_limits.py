import gzip
import json
import subprocess
import sys

import pytest

from tests.sources.reading import COMPRESSORS, as_arrow, as_parquet, as_tar, as_zip, put, read, refusal

LARGE = "x" * 50_000

# Without torch, whose own address space would hide what reading takes.
UNDER_A_CAP = """
import resource, sys
import psutil
from streamdata.core.cursor import Cursor
from streamdata.support.errors import StreamDataError
from streamdata.pipeline import Pipeline

cap = psutil.Process().memory_info().vms + (700 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    run = Pipeline._from_source(path, {})._run
    cursor, records = Cursor(run.program.root, run.lane(0)), 0
    try:
        while (chunk := cursor.next()) is not None:
            records += len(chunk)
    except StreamDataError as error:
        print(records, error)
    cursor.close()
    del cursor
"""


@pytest.mark.parametrize(
    ("name", "data", "options", "place"),
    [
        ("a.jsonl", f'{{"text": "a"}}\n{{"text": "{LARGE}"}}\n', {}, "line 2"),
        ("a.jsonl.gz", gzip.compress(f'{{"text": "a"}}\n{{"text": "{LARGE}"}}\n'.encode()), {}, "line 2"),
        ("a.json", f'[{{"text": "a"}},\n{{"text": "{LARGE}"}}]', {}, "line 2"),
        ("a.txt", "a\n\n" + "line\n" * 10_000, {"sample_by": "paragraph"}, "line 3"),
        ("a.csv", f"text\n{LARGE}\n", {}, "line 2"),
        ("a.xml", f"<a>{LARGE}</a>", {}, "line 1"),
        ("a.parquet", as_parquet([{"text": LARGE}]), {}, "record 1"),
        ("a.arrow", as_arrow([{"text": LARGE}]), {}, "record 1"),
        ("a.tar", as_tar({"a.txt": LARGE[:25_000].encode(), "a.raw": bytes(25_000)}), {}, "record 1"),
    ],
    ids=lambda value: "",
)
def test_the_size_of_a_record(tmp_path, name, data, options, place):
    path = put(tmp_path / name, data)
    assert f"{place}: a record is larger than the limit of 40,000" in refusal(path, max_record_bytes=40_000, **options)
    assert len(json.dumps(read(path, max_record_bytes=60_000, **options), default=str)) > 50_000


def test_a_large_document_of_small_records_is_within_the_limit(tmp_path):
    path = put(tmp_path / "a.json", json.dumps({"rows": [{"n": n} for n in range(5000)]}))
    assert "records=" in refusal(path, max_record_bytes=100)
    assert len(read(path, records="rows", max_record_bytes=100)) == 5000


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_nesting(tmp_path, form):
    def nested(levels):
        return put(tmp_path / "a.json", form.format('{"a":' + "[" * (levels - 1) + "]" * (levels - 1) + "}"))

    assert len(read(nested(200))) == 1
    for levels in (201, 1_000_000):
        assert "limit of 200 levels" in refusal(nested(levels))


def test_layers_of_compression(tmp_path):
    data = gzip.compress(gzip.compress(gzip.compress(b"one")))
    assert read(put(tmp_path / "a.txt.gz", data)) == [{"text": "one"}]
    assert "limit of 3 times" in refusal(put(tmp_path / "a.txt.gz", gzip.compress(data)))


def test_expansion_is_limited_wherever_in_the_file_it_lies(tmp_path, monkeypatch):
    monkeypatch.setattr("streamdata.sources.formats.compression._ALWAYS_ALLOWED_BYTES", 1 << 20)
    data = (LARGE + "\n").encode() * 40
    members = {f"{i}.txt": data[:500_000] for i in range(4)}
    for name, packed in {"a.txt.zst": COMPRESSORS["zst"](data), "a.zip": as_zip(members)}.items():
        assert "max_expansion" in refusal(put(tmp_path / name, packed), max_expansion=100)
        assert len(read(tmp_path / name, max_expansion=1_000_000)) == 40


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on the address space")
def test_huge_inputs_are_refused_before_any_record_and_under_a_memory_cap(tmp_path):
    megabyte = 1 << 20
    small_records = b'{"text": "abc"}\n' * (megabyte // 16)
    with open(tmp_path / "line.jsonl", "wb") as sparse:
        sparse.write(b'{"text": "' + LARGE.encode())
        sparse.truncate(2000 * megabyte)
    put(tmp_path / "string.json.gz", gzip.compress(b'[{"text": "') + gzip.compress(b"x" * megabyte) * 200)
    put(tmp_path / "blank.jsonl.gz", gzip.compress(b"\n" * megabyte) * 4000)
    put(tmp_path / "records.jsonl.zst", COMPRESSORS["zst"](small_records) * 4000)
    put(tmp_path / "nested.zip", as_zip({"a.jsonl.zst": COMPRESSORS["zst"](small_records) * 4000}))
    limits = {"line.jsonl": "max_record_bytes", "string.json.gz": "max_record_bytes"}
    limits |= dict.fromkeys(["blank.jsonl.gz", "records.jsonl.zst", "nested.zip"], "max_expansion")
    command = [sys.executable, "-c", UNDER_A_CAP, *(str(tmp_path / name) for name in limits)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for (name, limit), line in zip(limits.items(), result.stdout.splitlines(), strict=True):
        assert line.startswith(f"0 {tmp_path / name}")
        assert limit in line
