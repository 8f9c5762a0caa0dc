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

from streamdata.sources.formats.base import Batch, Decoded, Fault, Found, UnreadableError, batched, too_large
from streamdata.sources.formats.content import Content
from streamdata.sources.formats.json_values import not_utf8
from streamdata.sources.formats.lines import numbered_lines
from streamdata.sources.options import SourceOptions

_DELIMITERS = ",\t;|"
_MOST_TITLE_ROWS = 5
_END_OF_FILE = "\x1a"  # as DOS tools mark it
_INDEX_COLUMN = "Unnamed: 0"  # as pandas and datasets call it
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*$')
_TITLE_REMEDY = "If a title stands above the header, set skip_rows; if the separator is another, set delimiter."


def read_delimited(content: Content, options: SourceOptions, usual_delimiter: str) -> Iterator[Batch]:
    def decode(rows: list[dict[str, str] | Fault]) -> Decoded:
        return Decoded(rows, {position: row for position, row in enumerate(rows) if isinstance(row, Fault)})

    return batched(_rows(content, options, usual_delimiter), content.total, decode)


class _Lines:
    """Decoded lines for the csv module, and how far they have come."""

    def __init__(self, content: Content, options: SourceOptions) -> None:
        self._content, self._options = content, options
        self.number = self.offset = self.row_start = 0
        self.fault: Fault | None = None

    def __iter__(self) -> Iterator[str]:
        for _, _, lines in numbered_lines(self._content, self._options):
            for line in lines:
                self.number, self.offset = self.number + 1, self.offset + len(line)
                if self.offset - self.row_start > self._options.max_record_bytes:
                    raise too_large(self._options, self.number)
                try:
                    yield line.removeprefix(codecs.BOM_UTF8).decode().replace("\r\n", "\n")
                except UnicodeDecodeError as error:
                    self.fault = not_utf8(error)
                    yield line.decode(errors="replace")


def _rows(content: Content, options: SourceOptions, usual_delimiter: str) -> Iterator[Found]:
    sample = content.head.decode("utf-8-sig", errors="ignore").split("\n")[options.skip_rows :]
    hint = _EXCEL_HINT.match(sample[0]) if sample else None
    sample = list(dropwhile(lambda line: not line.strip(), sample[bool(hint) :]))
    stated = options.delimiter or (hint[1] if hint else None)
    dialects = [_dialect(delimiter, sample, options) for delimiter in stated or _DELIMITERS]
    dialect = max(dialects, key=lambda one: _fit(one, "\n".join(sample), usual_delimiter))
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
    lines = _Lines(content, options)
    rows = csv.reader(islice(lines, options.skip_rows + bool(hint), None), strict=True, **dialect)
    header: list[str] = []
    place = options.skip_rows + bool(hint) + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row) and row != [_END_OF_FILE]:
                if not header:
                    header = _checked_header(row, lines.fault, place)
                else:
                    record = lines.fault or _record(header, row)
                    yield Found(lines.row_start, lines.offset - lines.row_start, place, record)
            lines.row_start, lines.fault, place = lines.offset, None, lines.number + 1
    except csv.Error as error:
        raise UnreadableError(
            f"the quoting is broken ({error}). Put such a value in quotes, and double the quotes in it; "
            "if quotes are just text in this file, set quoting: false.",
            place,
        ) from None


def _dialect(delimiter: str, sample: list[str], options: SourceOptions) -> dict[str, Any]:
    """Where the header has a space after each separator, so do the rows, and it is no part of their values."""
    later_names = sample[0].rstrip().split(delimiter)[1:] if sample else []
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE,
        "skipinitialspace": bool(later_names) and all(name.startswith(" ") for name in later_names),
    }


def _fit(dialect: dict[str, Any], sample: str, usual: str) -> tuple[float, int]:
    """Best is what splits the header, and the most rows into as many fields. On a tie, what the name says."""
    widths: list[int] = []
    with suppress(csv.Error):
        widths.extend(len(row) for row in islice(csv.reader(io.StringIO(sample), **dialect), 50) if row)
    is_usual = dialect["delimiter"] == usual
    if widths and widths[0] > 1:
        return Counter(widths)[widths[0]] / len(widths), 1000 * is_usual + widths[0]
    # A table below a title must fail to match it, rather than be read as one column.
    below = list(dropwhile(lambda width: width == 1, widths))
    is_table = len(below) > 1 and len(below) + _MOST_TITLE_ROWS >= len(widths) and len(set(below[:-1])) == 1
    return 0, 2 * (is_table and below[0] == below[1]) + is_usual


def _checked_header(row: list[str], fault: Fault | None, place: int) -> list[str]:
    header = [cell.strip() for cell in row]
    names = [name for name in header if name]
    if fault:
        raise UnreadableError(fault.message, place)
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise UnreadableError(f"the header has '{twice}' twice. Rename one. {_TITLE_REMEDY}", place)
    return header


def _record(header: list[str], row: list[str]) -> dict[str, str] | Fault:
    if [cell.strip() for cell in row] == header:  # joined files repeat it
        return Fault("repeated_header", outcome="excluded")
    while len(row) > len(header) and not row[-1]:
        row.pop()
    named = max(i for i, name in enumerate(header) if name) + 1
    # Only the first column may go without a name: pandas writes its index there.
    unnamed = [cell for name, cell in zip(header[1:], row[1:], strict=False) if cell and not name]
    if unnamed or not named <= len(row) <= len(header):
        shown = ", ".join(filter(None, header))
        message = f"the row has {len(row)} field(s), which the header ({shown:.200}) does not match. {_TITLE_REMEDY}"
        return Fault("wrong_field_count", message)
    return {name or _INDEX_COLUMN: cell for name, cell in zip(header, row, strict=False) if name or cell}
