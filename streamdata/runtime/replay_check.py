"""A state holds digests of the rows that a resume replays. They notice a changed file or function."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec
import numpy as np
import xxhash

from streamdata.core.chunks import Chunk, Documents, Records, Rows, Tags
from streamdata.support.errors import StateError

HASHED_ROWS = 4  # of each run of rows that a lane takes at once
_IDENTITY = ("source", "file", "unit", "record", "child", "size", "part")
_encoder = msgspec.msgpack.Encoder(enc_hook=lambda value: type(value).__name__, order="deterministic")


class ReplayCheck(msgspec.Struct, frozen=True, array_like=True):
    rows: int  # how many it covers, up to the state's place
    content: int  # of the first `HASHED_ROWS` of them
    last: int  # of where the last one comes from, which any record more or less before it changes


def content_digests(chunk: Chunk) -> list[int]:
    """Of its first row, its first two, and so on."""
    digests, digest = [], xxhash.xxh32()
    for content in _contents(chunk, min(HASHED_ROWS, len(chunk))):
        digest.update(content)
        digests.append(digest.intdigest())
    return digests


def origin_digest(tags: Tags, tokens: np.ndarray) -> int:
    return xxhash.xxh32_intdigest(np.array([*(tags[name] for name in _IDENTITY), tokens], dtype="<i8").tobytes())


def _contents(chunk: Chunk, count: int) -> Iterator[bytes]:
    if isinstance(chunk, Records):
        for record in chunk.records[:count]:
            try:
                yield _encoder.encode(record)
            except (TypeError, ValueError, OverflowError, RecursionError):  # which is the same every time
                yield b""
        return
    documents = chunk.pieces if isinstance(chunk, Rows) else chunk
    assert isinstance(documents, Documents)
    edges = documents.offsets[chunk.bounds[: count + 1]] if isinstance(chunk, Rows) else documents.offsets[: count + 1]
    ids = documents.tokens["input_ids"]
    for start, stop in pairwise(edges.tolist()):
        yield np.array([ids[start:stop], documents.tokens.get("labels", ids)[start:stop]], dtype="<i4").tobytes()


def changed_rows_error() -> StateError:
    return StateError(
        "The rows just before the state's place are not those that were delivered when it was saved. A file has other "
        "content, or a function now gives other results. Restore what changed. Or go on with the changed stream, on "
        "just the data that the old run has not had: use stream.continue_from(state) in place of loading the state."
    )
