"""Token shards: `.npy` files, and files that are nothing but ids."""

import io
from collections.abc import Iterator
from functools import partial
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from streamdata.core.ragged import Indices, gather, offsets_of
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import Batch, Decoded, Layout, Reading, UnreadableError

MAGIC = b"\x93NUMPY"
UNIT_TOKENS = 1 << 19
BLOCK_TOKENS = 1 << 12  # stands in for a document where the EOS is not known
_OVERSHOOT_TOKENS = 1 << 13
_ENOUGH_TO_JUDGE = 128
_BEYOND_ANY_VOCABULARY = 1 << 23
_WIDER = {1: "uint16", 2: "uint32", 4: "int64"}


def outside_vocabulary(ids: NDArray[np.integer], vocab_size: int | None) -> int | None:
    """The place of the first id that no model with this vocabulary could take."""
    limit = vocab_size or 1 << 31
    if not len(ids) or (int(ids.max()) < limit and (ids.dtype.kind == "u" or ids.min() >= 0)):
        return None
    return int(np.argmax((ids < 0) | (ids.astype(np.float64) >= limit)))


class TokenShard(Layout):
    """A document is a row of a 2-D array, or runs through the next EOS. It belongs to the unit where it starts."""

    def __init__(self, file: OpenFile, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._data_start, self._dtype, row_tokens = _describe(file, reading)
        self._count = (file.size - self._data_start) // self._dtype.itemsize
        self._fixed_tokens = row_tokens or (BLOCK_TOKENS if reading.eos_id is None else 0)
        self._unit_tokens = max(1, UNIT_TOKENS // (self._fixed_tokens or 1)) * (self._fixed_tokens or 1)
        self.weights = [min(self._unit_tokens, self._count - s) for s in range(0, self._count, self._unit_tokens)]

    def _ids(self, start: int, stop: int) -> NDArray[np.integer]:
        size = self._dtype.itemsize
        data = self._file.read(self._data_start + start * size, self._data_start + stop * size)
        return np.frombuffer(data, dtype=self._dtype)

    def read(self, unit: int, columns: frozenset[str] | None) -> Iterator[Batch]:
        start, length = unit * self._unit_tokens, self.weights[unit]
        if self._fixed_tokens:
            origin, ids = start, self._ids(start, start + length)
            edges = np.append(np.arange(0, length, self._fixed_tokens), length)
        else:
            origin = max(0, start - 1)
            ids, edges = self._documents(origin, start, start + length)
        if (bad := outside_vocabulary(ids[edges[0] : edges[-1]], self._reading.vocab_size)) is not None:
            raise UnreadableError(
                f"id {ids[edges[0] + bad]} is outside the vocabulary of {self._reading.vocab_size or 2**31:,}. "
                "Check the source's dtype and tokenizer.",
                origin + int(edges[0]) + bad,
            )
        places = origin + edges[:-1]
        yield Batch((places - start) * 4, np.diff(edges) * 4, length * 4, places, partial(_decode, ids, edges))

    def _documents(self, origin: int, start: int, stop: int) -> tuple[NDArray[np.integer], Indices]:
        """Each unit begins after its first EOS, or at its own edge if it has none, and ends where the next begins."""
        eos, horizon = self._reading.eos_id, stop - 1 + self._unit_tokens
        ids = self._ids(origin, min(stop + _OVERSHOOT_TOKENS, horizon))
        if stop < self._count and not (ids[stop - 1 - origin :] == eos).any():
            ids = np.concatenate([ids, self._ids(origin + len(ids), horizon)])
        after_eos = origin + np.flatnonzero(ids == eos) + 1
        inside, beyond = after_eos[after_eos < stop], after_eos[after_eos >= stop]
        closes_file = stop == self._count and len(beyond)
        first = [start] if start == 0 or not (len(inside) or (closes_file and stop - start < self._unit_tokens)) else []
        last = beyond[0] if len(beyond) and stop < self._count else stop
        return ids, np.concatenate([first, inside, [last]]).astype(np.int64) - origin

    def locate(self, unit: int, place: int | None) -> str:
        return "" if place is None else f"token {place}"


def _decode(ids: NDArray[np.integer], edges: Indices, wanted: Indices) -> Decoded:
    starts, stops = edges[wanted], edges[wanted + 1]
    flat = ids[starts[0] : stops[-1]] if wanted[-1] - wanted[0] + 1 == len(wanted) else gather(ids, starts, stops)
    usable: Any = flat if flat.dtype == np.uint16 else flat.astype(np.int32)
    return Decoded((offsets_of(stops - starts), {"input_ids": usable}), {})


def _refuse_wrong_width(first: NDArray[np.integer], file_bytes: int, reading: Reading) -> None:
    """Ids read at half or twice their width are still numbers, and would be trained on."""
    if len(first) < _ENOUGH_TO_JUDGE:
        return
    named, width = reading.options.dtype, first.itemsize
    if width in _WIDER and file_bytes % (2 * width) == 0 and first[1::2].max() <= 3 < first[::2].max():
        raise UnreadableError(f"read as {named}, every second id is near 0. Set the source's dtype to {_WIDER[width]}.")
    if reading.vocab_size is None and np.median(first) >= _BEYOND_ANY_VOCABULARY:
        raise UnreadableError(f"read as {named}, most ids are beyond any vocabulary. Set a narrower dtype, as uint16.")


def _describe(file: OpenFile, reading: Reading) -> tuple[int, np.dtype[np.integer], int]:
    """Where the ids start, their type, and the length of a row if they come in rows."""
    named = reading.options.dtype
    if not file.head.startswith(MAGIC):
        if named is None:
            raise UnreadableError("this token shard has no header. Set the source's dtype, often uint16 or uint32.")
        dtype = np.dtype(named).newbyteorder("<")
        if file.size % dtype.itemsize:
            raise UnreadableError(f"{file.size:,} bytes are no whole number of {named} ids. Check the source's dtype.")
        _refuse_wrong_width(np.frombuffer(file.head, dtype), file.size, reading)
        return 0, dtype, 0
    header = io.BytesIO(file.head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, stored = read(header)
    except (ValueError, SyntaxError, TokenError) as error:
        raise UnreadableError(f"the .npy header is corrupt ({error}). Write the file again.") from None
    if stored.kind not in "iu" or len(shape) not in {1, 2} or (by_column and len(shape) == 2):
        raise UnreadableError(f"the array is {stored} of shape {shape}. Save whole numbers, in 1-D or row-major 2-D.")
    if named and stored.name != named:
        raise UnreadableError(f"its header says {stored.name}, not {named}. Remove the source's dtype.")
    if header.tell() + int(np.prod(shape)) * stored.itemsize != file.size:
        raise UnreadableError(f"its size does not fit its shape {shape}: it is truncated, or joined to another file.")
    return header.tell(), stored, shape[1] if len(shape) == 2 else 0
