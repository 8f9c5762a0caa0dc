"""Token shards: files that are nothing but ids, after a header if they have one."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Indices, gather, offsets_of
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import DataFile, Decoded, Need, Parcel, Reading, UnreadableError, too_large
from streamdata.sources.formats.sidecars import mask_names
from streamdata.sources.formats.token_headers import npy_header_bytes, storage_of
from streamdata.sources.formats.token_indexes import OlmoIndex

UNIT_TOKENS = 1 << 19
BLOCK_TOKENS = 1 << 12  # stands in for a document where the EOS is not known
_OVERSHOOT_TOKENS = 1 << 13
_USUALLY_WITH_EOS_TOKENS = 3800  # they lie in the file's head, which is at hand
_SURELY_FILLING = 256  # repeats of an id that is not known as a marker


def outside_vocabulary(ids: NDArray[np.integer], vocab_size: int | None) -> int | None:
    """The place of the first id that no model with this vocabulary could take."""
    limit = vocab_size or 1 << 31
    if not len(ids) or (int(ids.max()) < limit and (ids.dtype.kind == "u" or ids.min() >= 0)):
        return None
    return int(np.argmax((ids < 0) | (ids.astype(np.float64) >= limit)))


class TokenShard(DataFile):
    """A document is a row, an entry of the index, or runs to the next boundary. Its unit is that where it starts."""

    def __init__(self, file: OpenFile, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._dtype, self._data_start, row_tokens, self._index, filled_up = storage_of(file, reading)
        self._count = (file.size - self._data_start) // self._dtype.itemsize
        self._loss, self._loss_start = self._mask()
        self._boundary_id, self._opens = reading.eos_id, reading.options.prefix is not None
        if reading.boundary_id is not None:
            self._boundary_id, self._index, row_tokens = reading.boundary_id, None, 0
        elif self._loss and not row_tokens and (listed := file.beside(".npy", ".csv.gz")):
            self._index = OlmoIndex(listed, self._count)  # a conversation may have an EOS after each answer
        if filled_up:
            self._count -= self._filling()
        by_eos = reading.boundary_id is None and not row_tokens and not self._index
        if by_eos and reading.eos_id is not None:
            self._refuse_another_boundary()
        self._fixed_tokens = row_tokens or (BLOCK_TOKENS if by_eos and reading.eos_id is None else 0)
        self.signature = self._index.signature if self._index else 0
        self._unit_tokens = max(1, UNIT_TOKENS // (self._fixed_tokens or 1)) * (self._fixed_tokens or 1)
        self.weights = [min(self._unit_tokens, self._count - s) for s in range(0, self._count, self._unit_tokens)]

    def _mask(self) -> tuple[OpenFile | None, int]:
        """The file beside this one with a byte for each id, and where those begin."""
        name = self._file.shown.rpartition("/")[2]
        mask = next(filter(None, (self._file.beside(name, other) for other in mask_names(name))), None)
        start = npy_header_bytes(mask.head) if mask else 0
        if mask and mask.size - start != self._count:
            raise UnreadableError(
                f"it has {self._count:,} ids, and {mask.shown} has a mask for {mask.size - start:,}, at a byte each. "
                "Check the source's dtype, fetch both files again, or remove the mask."
            )
        return mask, start

    def _filling(self) -> int:
        """How many ids at the end only fill the file up. One stays, to end the last document, unless it opens one."""
        stop = self._count
        filler = self._ids(max(0, stop - 1), stop)
        while stop:
            start = max(0, stop - _OVERSHOOT_TOKENS)
            if len(others := np.flatnonzero(self._ids(start, stop) != filler)):
                stop = start + int(others[-1]) + 1
                break
            stop = start
        run, reading = self._count - stop, self._reading
        markers = {self._boundary_id, reading.eos_id, reading.bos_id}
        if run < _SURELY_FILLING and (run < 2 or int(filler[0]) not in markers):
            return 0
        return run if self._opens and int(filler[0]) == self._boundary_id else run - 1

    def _refuse_another_boundary(self) -> None:
        """Without this, a shard whose documents are marked in another way would be one long document."""
        for count in (_USUALLY_WITH_EOS_TOKENS, UNIT_TOKENS // 2):
            ids = self._ids(0, min(count, self._count))
            if (ids == self._reading.eos_id).any():
                return
        times = Counter(ids.tolist())
        repeated = {token_id: token for token, token_id in self._reading.special_tokens if times[token_id] > 1}
        if repeated:
            opens = self._reading.bos_id in repeated
            last = int(self._ids(self._count - 1, self._count)[0])
            likely = max(repeated, key=lambda marker: (marker == self._reading.bos_id, marker == last, times[marker]))
            raise UnreadableError(
                f"its first {len(ids):,} ids hold no EOS, but {repeated[likely]} {times[likely]:,} times. If that "
                f"{'opens' if opens else 'ends'} each document, set the source's {'prefix' if opens else 'separator'} "
                f"to {repeated[likely]!r}. If documents do end in EOS, set its separator to {self._reading.eos_id}."
            )

    def _ids(self, start: int, stop: int) -> NDArray[np.integer]:
        size = self._dtype.itemsize
        data = self._file.read(self._data_start + start * size, self._data_start + min(stop, self._count) * size)
        return np.frombuffer(data, dtype=self._dtype)

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        start, length = unit * self._unit_tokens, self.weights[unit]
        edges, ids = self._edges(start, start + length)
        # Where many units are open, one is read a part at a time. A remote one is not fetched twice for that.
        in_parts = need.shrink > 1 and (ids is None or not self._file.remote)
        parts = (edges[:-1] - start) * self._dtype.itemsize * need.shrink // self._file.block_bytes * in_parts
        for first, stop in pairwise([*np.unique(parts, return_index=True)[1].tolist(), len(parts)]):
            if in_parts or ids is None:
                ids = self._ids(int(edges[first]), int(edges[stop]))
            places, decode = edges[first:stop], self._decoder(ids, edges[first : stop + 1])
            yield Parcel((places - start) * 4, np.diff(edges[first : stop + 1]) * 4, length * 4, places, decode)

    def _edges(self, start: int, stop: int) -> tuple[Indices, NDArray[np.integer] | None]:
        """The edges of a unit's documents, and their ids if those had to be read to find them."""
        if self._index:
            edges = self._index.edges_from(start, stop)
            if np.diff(edges[-2:]).sum() * self._dtype.itemsize > self._reading.options.max_record_bytes:
                raise too_large(self._reading.options, int(edges[-2]))
            return edges, None
        if self._fixed_tokens:
            return np.append(np.arange(start, stop, self._fixed_tokens), stop), None
        ids, edges = self._documents(origin := max(0, start - 1), start, stop)
        return origin + edges, ids[edges[0] : edges[-1]]

    def _decoder(self, ids: NDArray[np.integer], edges: Indices) -> Callable[[Indices], Decoded]:
        first, vocab_size = int(edges[0]), self._reading.vocab_size
        if (bad := outside_vocabulary(ids, vocab_size)) is not None:
            cause = f"id {ids[bad]} is outside the vocabulary of {vocab_size or 2**31:,}"
            raise UnreadableError(f"{cause}. Check the source's dtype and tokenizer.", first + bad)
        at = self._loss_start + first
        trained = np.frombuffer(self._loss.read(at, at + len(ids)), np.uint8) if self._loss else None
        return partial(_decode, ids, trained, edges - first)

    def _documents(self, origin: int, start: int, stop: int) -> tuple[NDArray[np.integer], Indices]:
        """Each unit begins at its first boundary, or at its own edge if it has none, and ends where the next begins."""
        horizon = stop - 1 + self._unit_tokens + self._opens

        def boundaries() -> Indices:
            marked = origin + np.flatnonzero(ids == self._boundary_id) + (not self._opens)
            if self._opens and origin + len(ids) == self._count:
                marked = np.append(marked, self._count)
            return marked[(marked >= max(1, start)) & (marked < stop + self._unit_tokens)]

        ids = self._ids(origin, min(stop + _OVERSHOOT_TOKENS, horizon))
        marked = boundaries()
        if stop < self._count and not (marked >= stop).any():
            ids = np.concatenate([ids, self._ids(origin + len(ids), horizon)])
            marked = boundaries()
        inside, beyond = marked[marked < stop], marked[marked >= stop]
        closes_file = stop == self._count and len(beyond)
        first = [start] if start == 0 or not (len(inside) or (closes_file and stop - start < self._unit_tokens)) else []
        last = beyond[0] if len(beyond) and stop < self._count else stop
        return ids, np.concatenate([first, inside, [last]]).astype(np.int64) - origin

    def member_and_line(self, unit: int, place: int) -> tuple[str, int | None]:
        return "", None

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
