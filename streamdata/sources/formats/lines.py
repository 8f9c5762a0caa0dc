"""Files with a record a line. A plain one is cut into byte ranges, and a line belongs to the range where it starts."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from streamdata.core.ragged import Indices, offsets_of
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import DataFile, Decoded, Need, Parcel, take_out, too_large
from streamdata.sources.formats.content import Content, releasing
from streamdata.sources.options import SourceOptions

UNIT_BYTES = 1 << 20
_OVERSHOOT_BYTES = 1 << 14  # asked for with the range, as the last line nearly always ends within it
_MOST_COUNTED_BYTES = 1 << 30
_ONLY_A_MARK = (*(codecs.BOM_UTF8 + end for end in (b"", b"\n", b"\r\n")), b"\x1a")
_LONGEST_MARK = max(map(len, _ONLY_A_MARK))

LineDecoder = Callable[[list[bytes]], Decoded]


class LineTooLongError(Exception):
    pass


def split_lines(blocks: Iterable[bytes], limit: int) -> Iterator[list[bytes]]:
    """Whole lines, with their line ends, wherever the blocks are cut."""
    unfinished: list[bytes] = []
    held = 0
    for lines in map(io.BytesIO.readlines, map(io.BytesIO, blocks)):
        tail = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        if lines:
            if unfinished:
                lines[0], unfinished, held = b"".join([*unfinished, lines[0]]), [], 0
            if max(map(len, lines)) > limit:
                yield lines[: next(i for i, line in enumerate(lines) if len(line) > limit)]
                raise LineTooLongError
            yield lines
        if tail:
            unfinished.append(tail)
            if (held := held + len(tail)) > limit:
                raise LineTooLongError
    if unfinished:
        yield [b"".join(unfinished)]


def numbered_lines(content: Content, options: SourceOptions) -> Iterator[tuple[int, int, list[bytes]]]:
    """Runs of lines, each with its first line's number and offset."""
    number, offset = 1, 0
    try:
        for lines in split_lines(content.blocks, options.max_record_bytes):
            following = number + len(lines), offset + sum(map(len, lines))
            yield number, offset, lines
            number, offset = following
    except LineTooLongError:
        raise too_large(options, number) from None


def _parcel(lines: list[bytes], starts: Indices, total: int, places: Indices, decode: LineDecoder) -> Parcel:
    filled = np.arange(len(lines))
    if any(map(bytes.isspace, lines)) or min(map(len, lines), default=0) <= _LONGEST_MARK:
        filled = filled[[not (line.isspace() or line in _ONLY_A_MARK) for line in lines]] if lines else filled
    sizes = starts[filled + 1] - starts[filled]
    return Parcel(starts[filled], sizes, total, places[filled], lambda wanted: decode(take_out(lines, filled[wanted])))


def read_lines(content: Content, options: SourceOptions, decode: LineDecoder) -> Iterator[Parcel]:
    for number, offset, lines in numbered_lines(content, options):
        starts = offset + offsets_of(list(map(len, lines)))
        yield _parcel(lines, starts, content.total, number + np.arange(len(lines)), decode)


class LineRanges(DataFile):
    """Its places are byte offsets, turned into line numbers only when one has to be shown."""

    def __init__(self, file: OpenFile, options: SourceOptions, decode: LineDecoder) -> None:
        self.file, self._options, self._decode = file, options, decode
        self._lines_before = [0]  # each unit, as far as they have been counted
        self.weights = [min(UNIT_BYTES, file.size - start) for start in range(0, file.size, UNIT_BYTES)]

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        start = unit * UNIT_BYTES
        stop = start + self.weights[unit]
        position, blocks = start, self._blocks_from(max(0, start - 1), stop, need.shrink)
        if start:  # the line that holds the byte before this range is another unit's
            position, blocks = _after_line_end(blocks, start - 1, stop)
        if position >= stop:
            return
        try:
            for lines in split_lines(blocks, self._options.max_record_bytes):
                offsets = position + offsets_of(list(map(len, lines)))
                del lines[np.searchsorted(offsets, stop) :]
                yield _parcel(lines, offsets - start, self.weights[unit], offsets, self._decode)
                if (position := int(offsets[-1])) >= stop:
                    return
        except LineTooLongError:
            raise too_large(self._options, position) from None

    def read_between(self, start: int, stop: int, need: Need) -> Iterator[Parcel]:
        """The lines from the one that starts at this byte to the one that ends at that."""
        content = Content(self.file.blocks(start, stop, need.shrink), stop - start)
        for parcel in read_lines(content, self._options, self._decode):
            yield parcel._replace(places=start + parcel.starts)

    def _blocks_from(self, start: int, stop: int, shrink: int) -> Iterator[bytes]:
        position, step = stop + _OVERSHOOT_BYTES, _OVERSHOOT_BYTES
        yield from self.file.blocks(start, position, shrink)
        while position < self.file.size:
            step = min(step * 4, 4 * UNIT_BYTES)
            yield self.file.read(position, position + step)
            position += step

    def locate(self, unit: int, place: int | None) -> str:
        if place is None or place > _MOST_COUNTED_BYTES:
            return "" if place is None else f"the line at byte {place}"
        return f"line {self.member_and_line(unit, place)[1]}"

    def member_and_line(self, unit: int, place: int) -> tuple[str, int | None]:
        unit, counted = place // UNIT_BYTES, list(self._lines_before)
        for known in range(len(counted) - 1, unit):
            counted.append(counted[-1] + self.file.read(known * UNIT_BYTES, (known + 1) * UNIT_BYTES).count(b"\n"))
        self._lines_before = counted
        within = self.file.read(unit * UNIT_BYTES, place).count(b"\n")
        return "", counted[unit] + within + 1


def _after_line_end(blocks: Iterator[bytes], position: int, stop: int) -> tuple[int, Iterator[bytes]]:
    """The position and the blocks that follow the first line end. The search gives up at `stop`."""
    while position < stop:
        block = next(blocks)
        if end := block.find(b"\n") + 1:
            return position + end, chain(releasing([block[end:]]), blocks)
        position += len(block)
    return position, blocks
