"""CSV and TSV. Every value is the string that was written: nothing is guessed to be a number, a date or missing."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Any

from streamdata.sources.formats.base import Decoded, Fault, Found, Need, Parcel, UnreadableError, in_parcels, too_large
from streamdata.sources.formats.content import Content, releasing
from streamdata.sources.formats.json_values import not_utf8
from streamdata.sources.formats.lines import numbered_lines
from streamdata.sources.options import SourceOptions

_DELIMITERS = ",\t;|"
_MOST_TITLE_ROWS = 5
_END_OF_FILE = "\x1a"  # as DOS tools mark it
_INDEX_COLUMN = "Unnamed: 0"  # as pandas and datasets call it
_MARKDOWN_FENCE = re.compile(r"\s*(```|~~~)\w*\s*$")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*$')
_AFTER_A_QUOTED_VALUE = re.compile(rf'"([^"]|"")*"([{_DELIMITERS}])')  # where it cannot be text
_REMEDY = (
    "If a title stands above the header, set skip_rows; if the separator is another, set delimiter; "
    "if it is part of a value, put that value in quotes."
)


def read_delimited(content: Content, options: SourceOptions, need: Need, usual_delimiter: str) -> Iterator[Parcel]:
    def decode(rows: list[dict[str, str] | Fault]) -> Decoded:
        return Decoded(rows, {position: row for position, row in enumerate(rows) if isinstance(row, Fault)})

    return in_parcels(_rows(content, options, usual_delimiter), content.total, decode, need)


class _Lines:
    """Decoded lines for the csv module, and how far they have come."""

    def __init__(self, content: Content, options: SourceOptions) -> None:
        self._content, self._options = content, options
        self.number = self.offset = self.row_start = 0
        self.fault: Fault | None = None

    def __iter__(self) -> Iterator[str]:
        for _, _, lines in numbered_lines(self._content, self._options):
            yield from map(self._decoded, releasing(lines))

    def _decoded(self, line: bytes) -> str:
        self.number, self.offset = self.number + 1, self.offset + len(line)
        if self.offset - self.row_start > self._options.max_record_bytes:
            raise too_large(self._options, self.number)
        try:
            return line.removeprefix(codecs.BOM_UTF8).decode().replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            self.fault = not_utf8(error)
            return line.decode(errors="replace")


def _rows(content: Content, options: SourceOptions, usual_delimiter: str) -> Iterator[Found]:
    sample = content.head.decode("utf-8-sig", errors="ignore").split("\n")[options.skip_rows :]
    _refuse_markdown(sample, options)
    hint = _EXCEL_HINT.match(sample[0]) if sample else None
    sample = list(dropwhile(lambda line: not line.strip(), sample[bool(hint) :]))
    stated = options.delimiter or (hint[1] if hint else None)
    place = options.skip_rows + bool(hint) + 1
    delimiter = stated or _find_delimiter(sample, options, usual_delimiter, place)
    dialect, in_doubt = _dialect(delimiter, sample, options), not stated and delimiter == usual_delimiter
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
    lines = _Lines(content, options)
    text = islice(lines, options.skip_rows + bool(hint), None)
    rules = csv.reader((), strict=True, **dialect).dialect
    header: list[str] = []
    try:
        # A reader keeps four bytes for each character of its longest value, so none outlives its row.
        while (row := next(csv.reader(text, rules), None)) is not None:
            if any(cell.strip() for cell in row) and row != [_END_OF_FILE]:
                if not header:
                    header = _checked_header(row, lines.fault, place)
                else:
                    record = [lines.fault or _record(header, row, delimiter, in_doubt=in_doubt)]
                    row.clear()  # from here on only the parcel holds it
                    yield Found(lines.row_start, lines.offset - lines.row_start, place, record.pop())
            lines.row_start, lines.fault, place = lines.offset, None, lines.number + 1
    except csv.Error as error:
        if "new-line character" in str(error):
            raise UnreadableError("a value outside quotes holds a carriage return. Remove it.", place) from None
        raise UnreadableError(
            f"the quoting is broken ({error}). Put such a value in quotes, and double the quotes in it; "
            "if quotes are just text in this file, set quoting: false.",
            place,
        ) from None


def _refuse_markdown(sample: list[str], options: SourceOptions) -> None:
    """A table copied from a chat or a web page, perhaps with a sentence above it."""
    for number, line in enumerate(sample[:_MOST_TITLE_ROWS], options.skip_rows + 1):
        if options.quoting and '"' in line:  # a fence after this may be within a value
            return
        if _MARKDOWN_FENCE.match(line):
            raise UnreadableError("this is a Markdown fence. Remove the fences, and all that is outside them.", number)
        if any(delimiter in line for delimiter in _DELIMITERS) and not line.rstrip().endswith(":"):
            return


def _dialect(delimiter: str, sample: list[str], options: SourceOptions) -> dict[str, Any]:
    """Where the header has a space after each separator, so do the rows, and it is no part of their values."""
    later_names = sample[0].rstrip().split(delimiter)[1:] if sample else []
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE,
        "skipinitialspace": bool(later_names) and all(name.startswith(" ") for name in later_names),
    }


def _find_delimiter(sample: list[str], options: SourceOptions, usual: str, place: int) -> str:
    """What splits the header, and the most rows into as many fields. On a tie, or if none does, what the name says."""
    tables: dict[str, list[list[str]]] = {delimiter: [] for delimiter in _DELIMITERS}
    for delimiter, rows in tables.items():
        reader = csv.reader(io.StringIO("\n".join(sample)), **_dialect(delimiter, sample, options))
        with suppress(csv.Error):
            rows.extend(filter(None, islice(reader, 50)))
    fits = {
        delimiter: (sum(len(row) == len(rows[0]) for row in rows) / len(rows), delimiter == usual, len(rows[0]))
        for delimiter, rows in tables.items()
        if rows and len(rows[0]) > 1
    }
    if fits:
        return max(fits, key=fits.__getitem__)
    if after_quotes := _AFTER_A_QUOTED_VALUE.match(sample[1] if sample[1:] and options.quoting else ""):
        return after_quotes[2]
    titled = [delimiter for delimiter, rows in tables.items() if _is_table_below_a_title(rows)]
    if titled and usual not in titled:
        raise UnreadableError(
            f"this is either one column whose values hold {titled[0]!r}, or a table below a title. "
            f"For one column, set delimiter: {usual!r}. For a table, set skip_rows to the lines above its header.",
            place,
        )
    return usual


def _is_table_below_a_title(rows: list[list[str]]) -> bool:
    below = list(dropwhile(lambda row: len(row) == 1, rows))
    widths = [len(row) for row in below]
    is_even = len(below) > 1 and widths[0] == widths[1] and len(set(widths[:-1])) == 1  # the last may be cut short
    return is_even and len(below) + _MOST_TITLE_ROWS >= len(rows) and any(map(str.strip, below[0][1:]))


def _checked_header(row: list[str], fault: Fault | None, place: int) -> list[str]:
    header = [cell.strip() for cell in row]
    names = [name for name in header if name]
    if fault:
        raise UnreadableError(fault.message, place)
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise UnreadableError(f"the header has '{twice}' twice. Rename one. {_REMEDY}", place)
    return header


def _record(header: list[str], row: list[str], delimiter: str, *, in_doubt: bool) -> dict[str, str] | Fault:
    if [cell.strip() for cell in row] == header:  # joined files repeat it
        return Fault("repeated_header", outcome="excluded")
    if in_doubt and len(header) == 1 < len(row) and not any(row[1:]):
        remedy = f"If it is text, put the value in quotes; if it is a separator, set delimiter: {delimiter!r}."
        return Fault("wrong_field_count", f"the header has one column, and this row ends in {delimiter!r}. {remedy}")
    while len(row) > len(header) and not row[-1]:
        row.pop()
    named = max(i for i, name in enumerate(header) if name) + 1
    # Only the first column may go without a name: pandas writes its index there.
    unnamed = [cell for name, cell in zip(header[1:], row[1:], strict=False) if cell and not name]
    if unnamed or not named <= len(row) <= len(header):
        shown = ", ".join(filter(None, header))
        cause = (
            f"split at {delimiter!r}, the row has {len(row)} field(s), which the header ({shown:.200}) does not match"
        )
        return Fault("wrong_field_count", f"{cause}. {_REMEDY}")
    return {name or _INDEX_COLUMN: cell for name, cell in zip(header, row, strict=False) if name or cell}
