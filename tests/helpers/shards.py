"""Writers of MDS shards, LitData chunks and litgpt's packed files."""

import json
import struct
from itertools import accumulate

import numpy as np

from tests.sources.reading import put

_FIXED = {"int": "<q", "uint16": "<H", "float32": "<f"}
_ARRAY_CODES = {"uint16": 16, "int32": 33, "int64": 65, "float32": 34}


def with_table(samples, preamble=b""):
    first = 4 * (len(samples) + 2) + len(preamble)
    offsets = accumulate(map(len, samples), initial=first)
    return struct.pack(f"<{len(samples) + 2}I", len(samples), *offsets) + preamble + b"".join(samples)


def _encoded(encoding, value):
    if isinstance(value, bytes):
        return value
    if encoding in _FIXED:
        return struct.pack(_FIXED[encoding], value)
    if not encoding.startswith("ndarray"):
        return (json.dumps(value) if encoding == "json" else str(value)).encode()
    _, *stated = encoding.split(":")
    array = np.asarray(value, stated[0] if stated else None)
    wide = max(array.shape) > 255
    shape = bytes([array.ndim << 2 | wide]) + np.array(array.shape, "<u2" if wide else "u1").tobytes()
    return bytes([_ARRAY_CODES[array.dtype.name]]) * (not stated) + shape * (len(stated) < 2) + array.tobytes()


def as_mds(rows, columns):
    names = sorted(columns)
    encodings = [columns[name] for name in names]
    values = [[_encoded(columns[name], row[name]) for name in names] for row in rows]
    fixed = [encoding in _FIXED or encoding.count(":") == 2 for encoding in encodings]
    sizes = [len(values[0][i]) if is_fixed else None for i, is_fixed in enumerate(fixed)]
    config = {"column_encodings": encodings, "column_names": names, "column_sizes": sizes, "format": "mds"}
    samples = [
        b"".join([*(struct.pack("<I", len(data)) for data, size in zip(row, sizes, strict=True) if not size), *row])
        for row in values
    ]
    return with_table(samples, json.dumps(config).encode())


def write_mds(folder, rows, columns, shards=2, ending="", compress=bytes):
    listed, step = [], -(-len(rows) // shards)
    for number in range(shards):
        name = f"shard.{number:05}.mds"
        put(folder / (name + ending), compress(as_mds(rows[number * step :][:step], columns)))
        listed.append({"raw_data": {"basename": name}, "zip_data": {"basename": name + ending} if ending else None})
    put(folder / "index.json", json.dumps({"shards": listed, "version": 2}))
    return folder


def write_litdata(folder, documents, dtype="<i4", compress=None, **changes):
    config = {"data_format": ["no_header_tensor:16"], "item_loader": "TokensLoader"} | changes
    items = [np.array(ids, dtype).tobytes() for ids in documents]
    if config["item_loader"] == "PyTreeLoader":
        items = [struct.pack("<I", len(item)) + item for item in items]
    name = "chunk-0-0.zstd.bin" if compress else "chunk-0-0.bin"
    index = {"chunks": [{"filename": name}], "config": config | {"compression": compress and "zstd"}}
    put(folder / "index.json", json.dumps(index))
    return put(folder / name, (compress or bytes)(with_table(items)))


def as_litgpt(ids, dtype="uint16"):
    header = struct.pack("<7sQBQ", b"LITPKDS", 1, {"uint16": 8, "int32": 4, "float32": 6}[dtype], len(ids))
    return header + np.array(ids, dtype).tobytes()
