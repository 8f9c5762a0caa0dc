"""Token shards: files that are nothing but ids, after a header if they have one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Indices, gather, offsets_of
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import DataFile, Decoded, Parcel, Reading, UnreadableError, too_large
from streamdata.sources.formats.token_headers import storage_of

UNIT_TOKENS = 1 << 19
BLOCK_TOKENS = 1 << 12  # stands in for a document where the EOS is not known
_OVERSHOOT_TOKENS = 1 << 13


def outside_vocabulary(ids: NDArray[np.integer], vocab_size: int | None) -> int | None:
    """The place of the first id that no model with this vocabulary could take."""
    limit = vocab_size or 1 << 31
    if not len(ids) or (int(ids.max()) < limit and (ids.dtype.kind == "u" or ids.min() >= 0)):
        return None
    return int(np.argmax((ids < 0) | (ids.astype(np.float64) >= limit)))


class TokenShard(DataFile):
    """A document is a row, an entry of the index, or runs through the next EOS. Its unit is that where it starts."""

    def __init__(self, file: OpenFile, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._dtype, self._data_start, row_tokens, self._index = storage_of(file, reading)
        self._count = (file.size - self._data_start) // self._dtype.itemsize
        self._fixed_tokens = row_tokens or (BLOCK_TOKENS if reading.eos_id is None and not self._index else 0)
        self.signature = self._index.signature if self._index else 0
        self._loss = file.beside(".ds", ".ds.loss")  # datatrove's mask, a byte for each id
        if self._loss and self._loss.size != self._count:
            raise UnreadableError(
                f"it has {self._count:,} ids, and {self._loss.shown} has a mask for {self._loss.size:,}. "
                "Check the source's dtype, fetch both files again, or remove the mask."
            )
        self._unit_tokens = max(1, UNIT_TOKENS // (self._fixed_tokens or 1)) * (self._fixed_tokens or 1)
        self.weights = [min(self._unit_tokens, self._count - s) for s in range(0, self._count, self._unit_tokens)]

    def _ids(self, start: int, stop: int) -> NDArray[np.integer]:
        size = self._dtype.itemsize
        data = self._file.read(self._data_start + start * size, self._data_start + stop * size)
        return np.frombuffer(data, dtype=self._dtype)

    def read(self, unit: int, columns: frozenset[str] | None) -> Iterator[Parcel]:
        start, length = unit * self._unit_tokens, self.weights[unit]
        if self._index:
            edges = self._index.edges_from(start, start + length)
            origin, edges = int(edges[0]), edges - edges[0]
            if len(edges) == 1:
                return
            if (edges[-1] - edges[-2]) * self._dtype.itemsize > self._reading.options.max_record_bytes:
                raise too_large(self._reading.options, origin + int(edges[-2]))
            ids = self._ids(origin, origin + int(edges[-1]))
        elif self._fixed_tokens:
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
        trained = np.frombuffer(self._loss.read(origin, origin + len(ids)), np.uint8) if self._loss else None
        decode = partial(_decode, ids, trained, edges)
        yield Parcel((places - start) * 4, np.diff(edges) * 4, length * 4, places, decode)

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


def _decode(ids: NDArray[np.integer], trained: NDArray[np.uint8] | None, edges: Indices, wanted: Indices) -> Decoded:
    starts, stops = edges[wanted], edges[wanted + 1]

    def of_wanted(values: NDArray[Any]) -> NDArray[Any]:
        in_one_piece = wanted[-1] - wanted[0] + 1 == len(wanted)
        return values[starts[0] : stops[-1]] if in_one_piece else gather(values, starts, stops)

    flat = of_wanted(ids)
    tokens: dict[str, Any] = {
        "input_ids": flat if flat.dtype == np.uint16 and trained is None else flat.astype(np.int32)
    }
    if trained is not None:
        tokens["labels"] = np.where(of_wanted(trained), tokens["input_ids"], IGNORED_LABEL)
    return Decoded((offsets_of(stops - starts), tokens), {})
