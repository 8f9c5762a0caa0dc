"""Writers for every format, and checks that hold for all of them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from contextlib import ExitStack, contextmanager
from itertools import islice
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from streamdata.sources.formats.compression import zstd
from tests.helpers.data import sentences

COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
_SIZES = {
    "block": "streamdata.sources.files.LOCAL_BLOCK_BYTES",
    "unit": "streamdata.sources.formats.lines.UNIT_BYTES",
    "overshoot": "streamdata.sources.formats.lines._OVERSHOOT_BYTES",
    "head": "streamdata.sources.formats.content.HEAD_BYTES",
    "unit_samples": "streamdata.sources.formats.sample_tables.UNIT_BYTES",
    "unit_tokens": "streamdata.sources.formats.tokens.UNIT_TOKENS",
    "overshoot_tokens": "streamdata.sources.formats.tokens._OVERSHOOT_TOKENS",
}


@contextmanager
def sizes(**values):
    """Small blocks and units, so that a small file has boundaries everywhere."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(mock.patch(_SIZES[name], value))
        yield


def records(count, seed=0):
    return [{"id": str(i), "text": text} for i, text in enumerate(sentences(count, seed))]


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(rows, **options):
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), data := io.BytesIO(), **options)
    return data.getvalue()


def as_arrow(rows, new=pa.ipc.new_stream, batch=25):
    table = pa.Table.from_pylist(rows)
    with new(data := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, batch)
    return data.getvalue()


def as_zip(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def as_tar(members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def read(data, **options):
    return list(sd.source(data, **options))


def texts(data, **options):
    return [record["text"] for record in read(data, **options)]


def refusal(data, **options):
    with pytest.raises(sd.StreamDataError) as caught:
        read(data, **options)
    return str(caught.value)


def read_counted(stream):
    """The records, and the source's counters after them."""
    loader = stream.loader(batch_size=1)
    found = [{name: values[0] for name, values in batch.items()} for batch in loader]
    return found, loader.stats()["source"]


def plain(item):
    return json.dumps(item, sort_keys=True, default=lambda tensor: tensor.tolist())


def assert_lanes_split(stream, expected, lanes):
    """A lane reads one share after another, so the shares hold every record once if its first round does."""
    rows = [plain(item) for item in stream.steps(len(expected), global_batch_size=lanes, lanes=lanes)]
    for lane in range(lanes):
        assert sorted(rows[lane::lanes]) == sorted(map(plain, expected))
    return [rows[lane::lanes] for lane in range(lanes)]


def assert_resumes(make, cuts, batch_size=1):
    whole = list(map(plain, make().loader(batch_size)))
    for cut in cuts:
        assert cut < len(whole)
        loader = make().loader(batch_size)
        before = list(map(plain, islice(loader, cut)))
        resumed = make().loader(batch_size)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert before + list(map(plain, resumed)) == whole
