"""Reads a list of pieces, unit by unit, and tags the records that are this lane's."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np

from streamdata.core.chunks import TAG, Documents, Items, Records, Tags, pick_tags
from streamdata.core.cursor import Saved, Scope
from streamdata.core.keyed import POINTS, draw, golden_points, make_key
from streamdata.core.lane import Lane, past_faults
from streamdata.core.merge import LAST_DUE
from streamdata.core.ragged import offsets_of
from streamdata.core.reach import WHOLE_FILE, Stand, short_signature, visit_number
from streamdata.core.stage import Anchor, Kind, Output, Stage, State
from streamdata.core.table import Table
from streamdata.sources.formats.base import DataFile, Need, Parcel, UnreadableError
from streamdata.sources.formats.shaping import shape
from streamdata.sources.leftovers import IsLeft, Offer
from streamdata.sources.location import Location
from streamdata.sources.shares import Pieces, UnitShare
from streamdata.support.errors import DataError, StateError
from streamdata.support.prefetch import Ahead, flat_ahead
from streamdata.support.shared_work import shared

# Each shuffled source has units open in every lane, so with more sources each unit may hold less.
_SOURCES_AT_FULL_SIZE, _MOST_SHRINK = 6, 8
_UNITS_IN_FLIGHT = 16  # from remote storage, over all lanes, when the files are read in order
_BYTES_OPENED_AHEAD = 16 << 20  # a small file is fetched whole when it is opened
_SHARED_UNIT_BYTES = 2 << 20  # lanes that split a larger unit, or a file that is one unit, read it once


class _Visit(NamedTuple):
    piece: int
    turn: int  # among the units of the piece
    file: int
    data_file: DataFile
    share: UnitShare
    group: int  # the unit's identity in tags
    begins: float  # as a fraction of the whole list
    lasts: float
    portion: int  # how much of its file the unit is
    is_left: IsLeft | None  # by an earlier run
    span: object  # keeps the file's reads large


class ReaderState(State, frozen=True):
    piece: int = 0
    turn: int = 0
    record: int = 0  # in that unit
    signature: int | None = None  # of its file
    reached: float = 0.0  # as a fraction of the whole list


def shrink_in(lane: Lane) -> int:
    return min(max(1, len(lane.origins) // _SOURCES_AT_FULL_SIZE), _MOST_SHRINK) if lane.open_units else 1


def stand_of(saved: Saved) -> Stand:
    own = saved.state if isinstance(saved.state, ReaderState) else msgspec.convert(saved.state or {}, ReaderState)
    return Stand(own.piece, own.turn, own.record, own.reached)


@dataclass(frozen=True, eq=False)
class Reader(Stage[Items, ReaderState]):
    name = "reader"
    state_type = ReaderState

    location: Location
    source: int
    number: int  # among the source's readers
    readers: int
    pieces: Pieces
    key: int | None
    leftovers: Offer | None

    @property
    def kind(self) -> Kind:
        return self.location.reading.options.kind

    def _share_of_source(self, lane: Lane) -> float:
        catalog, pieces = self.location.catalog, self.pieces
        share = int(pieces.weights.sum()) / (int(catalog.sizes.sum()) * lane.count * (pieces.deal or (1,))[0])
        if pieces.stripes == 1:
            return share
        with suppress(UnreadableError):  # which reading it has reported
            return share * pieces.share_of_stripe(self._offered_weights(int(pieces.files[0]), lane), self.key)
        return 0.0

    def _offered_weights(self, file: int, lane: Lane) -> list[int]:
        weights = self.location.catalog.open(file).weights
        return self.leftovers.weights(file, weights, lane.level) if self.leftovers else weights

    def has_nothing(self) -> bool:
        """Whether this is a stripe without units, where that is quick to tell."""
        if self.pieces.stripe == 0 or self.location.catalog.remote:
            return False
        with suppress(UnreadableError):  # for the first stripe to report
            return self.pieces.stripe >= len(self.location.catalog.open(int(self.pieces.files[0])).weights)
        return True

    def run(self, scope: Scope, state: ReaderState | None) -> Output[ReaderState, Items]:
        catalog, lane = self.location.catalog, scope.lane
        state = state or ReaderState()
        piece, turn, reached = state.piece, state.turn, state.reached
        need = Need(lane.columns, shrink_in(lane))
        width = 0 if not catalog.remote or lane.open_units else max(2, _UNITS_IN_FLIGHT // lane.count)
        parcels = flat_ahead(partial(self._read_unused, lane, need), self._visits(lane, piece, turn, width), width, 1)
        of_source = cache(partial(self._share_of_source, lane))
        with closing(Ahead(parcels) if catalog.remote else parcels) as loaded:
            yield Anchor(state)
            for visit, first, parcel in loaded:
                resumed = (visit.piece, visit.turn) == (piece, turn)
                signature = short_signature(visit.data_file.signature)
                changed = lane.signatures.get((self.source, visit.file), signature) != signature
                if changed or (resumed and state.signature not in {None, visit.data_file.signature}):
                    raise StateError(
                        f"{catalog.show(visit.file)} has the size that it had when the state was saved, but other "
                        "content. Restore the file, or give it a new name and use continue_from(state)."
                    )
                start = max(first, state.record) if resumed else first
                if start < first + len(parcel.starts):
                    yield Anchor(ReaderState(visit.piece, visit.turn, start, visit.data_file.signature, reached))
                    end = int(parcel.starts[-1] + parcel.sizes[-1])
                    now = visit.begins + visit.lasts * min(1.0, end / parcel.total)
                    scope.count(self.source, "passes", (now - reached) * of_source())
                    reached = now
                    yield from past_faults(self._deliver(scope, visit, parcel, first, start), lane.faults)
        scope.count(self.source, "passes", (1 - reached) * of_source())

    def _visits(self, lane: Lane, first_piece: int, first_turn: int, width: int) -> Generator[_Visit, None, None]:
        edges = offsets_of(self.pieces.weights)

        def opened(piece: int) -> Iterator[tuple[int, DataFile, object]]:
            file = int(self.pieces.files[piece])
            stretch = self.pieces.stretch(piece) if self.key is None else None
            span = stretch and self.location.catalog.expect(file, *stretch)
            with self._naming_faults(file):
                data_file = self.location.catalog.open(file)
            yield piece, data_file, span

        files_ahead = min(width, 2 + int(_BYTES_OPENED_AHEAD // self.location.catalog.sizes.mean())) if width else 0
        pieces, left = range(first_piece, len(self.pieces)), self.leftovers
        for piece, data_file, span in flat_ahead(lambda n: past_faults(opened(n), lane.faults), pieces, files_ahead):
            file, weights = int(self.pieces.files[piece]), data_file.weights
            shares = self.pieces.units(piece, left.weights(file, weights, lane.level) if left else weights, self.key)
            total = sum(weights)
            before = [0, *accumulate(share.weight for share in shares)]
            begins, lasts = int(edges[piece]) / int(edges[-1]), int(edges[piece + 1] - edges[piece]) / int(edges[-1])
            groups = draw(make_key(self.location.catalog.name(file)), [share.unit for share in shares]).tolist()
            for turn in range(first_turn if piece == first_piece else 0, len(shares)):
                start, length = begins + lasts * (before[turn] / before[-1]), lasts * (shares[turn].weight / before[-1])
                share = shares[turn]
                portion = weights[share.unit] * WHOLE_FILE // total
                is_left = left.is_left(file, weights, share.unit, lane.level) if left else None
                yield _Visit(piece, turn, file, data_file, share, groups[turn], start, length, portion, is_left, span)

    def _read_unused(self, lane: Lane, need: Need, visit: _Visit) -> Iterator[tuple[_Visit, int, Parcel]]:
        """The unit begins at the first record that is left, so that what is left is spread over the whole pass."""
        passed = 0 if visit.is_left is None else None
        for _, first, parcel in past_faults(self._read(visit, need), lane.faults):
            if passed is None and visit.is_left is not None:
                left = parcel.starts[visit.is_left(first + np.arange(len(parcel.starts)), None)]
                passed = min(int(left[0]), parcel.total - 1) if len(left) else None
                visit = visit._replace(portion=visit.portion * (parcel.total - (passed or 0)) // parcel.total)
            if passed is not None:
                yield visit, first, parcel._replace(starts=parcel.starts - passed, total=parcel.total - passed)

    def _read(self, visit: _Visit, need: Need) -> Iterator[tuple[_Visit, int, Parcel]]:
        first, (unit, low, high, _), weights = 0, visit.share, visit.data_file.weights
        read = partial(shape, visit.data_file, unit, need, self.location.reading)
        key, part = (self.location, self.source, visit.file, unit, need), (low / POINTS, high / POINTS)
        alone = high - low == POINTS or (len(weights) > 1 and weights[unit] <= _SHARED_UNIT_BYTES)
        with self._naming_faults(visit.file, visit):
            for parcel in read() if alone else shared(key, part, read, Parcel.held_bytes):
                if len(parcel.starts):
                    yield visit, first, parcel
                    first += len(parcel.starts)

    @contextmanager
    def _naming_faults(self, file: int, visit: _Visit | None = None) -> Iterator[None]:
        try:
            yield
        except UnreadableError as fault:
            place = f", {visit.data_file.locate(visit.share.unit, fault.place)}" if visit else ""
            raise DataError(f"{self.location.catalog.show(file)}{place.rstrip(', ')}: {fault}") from None

    def _deliver(self, scope: Scope, visit: _Visit, parcel: Parcel, first: int, start: int) -> Iterator[Items]:
        indices = np.arange(start, first + len(parcel.starts))
        if visit.share.high - visit.share.low < POINTS:
            points = golden_points(indices)
            indices = indices[(visit.share.low <= points) & (points < visit.share.high)]
        if visit.is_left is not None:
            indices = indices[visit.is_left(indices, None)]
        if not len(indices):
            return
        with self._naming_faults(visit.file, visit):
            content, faults = parcel.decode(indices - first)
        tags = self._tags(scope.lane, visit, parcel, indices, first)
        scope.count(self.source, "records", len(tags))
        if isinstance(content, list):
            table = Table.of(content, scope.lane.columns) if scope.lane.columns and not faults else None
            chunk: Items = Records(tags, table or content)
            del content  # or each open unit would hold the columns that nobody reads
        else:
            chunk = Documents(tags, *content)
        passed = 0
        for position, fault in sorted(faults.items()):
            if fault.outcome == "repaired":
                scope.count(self.source, "repair", 1, fault.reason)
                continue
            yield chunk.slice(passed, position)
            passed = position + 1
            if fault.outcome == "excluded":
                scope.drop(pick_tags(tags, np.array([position])), fault.reason)
            else:
                scope.reject(tags[position], fault.reason, fault.message)
        yield chunk.slice(passed, len(chunk)) if passed else chunk

    def _tags(self, lane: Lane, visit: _Visit, parcel: Parcel, indices: np.ndarray, first: int) -> Tags:
        sizes, starts = parcel.sizes[indices - first], parcel.starts[indices - first]
        within = np.minimum((starts + lane.phase * sizes) / parcel.total, 1.0)
        tags = np.zeros(len(indices), dtype=TAG)
        tags["due"] = np.minimum(visit.begins + visit.lasts * within, LAST_DUE)
        tags["span"] = visit.lasts * (of_unit := np.minimum(sizes / parcel.total, 1.0)) / self.readers
        tags["record"], tags["portion"] = indices, visit.portion * of_unit
        tags["level"], tags["visit"] = lane.level, visit_number(self.number, visit.piece, visit.turn)
        tags["size"], tags["index"], tags["place"] = sizes, indices, parcel.places[indices - first]
        tags["source"], tags["file"] = self.source, visit.file
        tags["signature"] = short_signature(visit.data_file.signature)
        tags["unit"], tags["group"] = visit.share.unit, visit.group
        return tags
