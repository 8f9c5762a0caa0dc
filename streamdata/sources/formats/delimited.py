"""CSV and TSV. Every value is the string that was written: nothing is guessed to be a number, a date or missing."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from streamdata.sources.formats.base import Batch, Decoded, Fault, Found, UnreadableError, batched, too_large
from streamdata.sources.formats.content import Content
from streamdata.sources.formats.json_values import not_utf8
from streamdata.sources.formats.lines import numbered_lines
from streamdata.sources.options import SourceOptions

_DELIMITERS = ",\t;|"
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
    delimiter = options.delimiter or (hint[1] if hint else _find_delimiter("\n".join(sample), usual_delimiter))
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
    lines = _Lines(content, options)
    rows = csv.reader(islice(lines, options.skip_rows + bool(hint), None), delimiter=delimiter, strict=True)
    header: list[str] = []
    place = options.skip_rows + bool(hint) + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                if not header:
                    header = _checked_header(row, lines.fault, place)
                elif [cell.strip() for cell in row] != header:  # joined files repeat it
                    record = lines.fault or _record(header, row)
                    yield Found(lines.row_start, lines.offset - lines.row_start, place, record)
            lines.row_start, lines.fault, place = lines.offset, None, lines.number + 1
    except csv.Error as error:
        raise UnreadableError(
            f"the quoting is broken ({error}). Put such a value in quotes, and double the quotes in it.", place
        ) from None


def _find_delimiter(sample: str, usual: str) -> str:
    """The one that splits the header, and the most rows into as many fields. On a tie, the one that the name says."""

    def fit(delimiter: str) -> tuple[float, int]:
        try:
            widths = [len(row) for row in islice(csv.reader(io.StringIO(sample), delimiter=delimiter), 50) if row]
        except csv.Error:
            return 0, 0
        if not widths or widths[0] < 2:
            return 0, delimiter == usual
        return Counter(widths)[widths[0]] / len(widths), 1000 * (delimiter == usual) + widths[0]

    return max(_DELIMITERS, key=fit)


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
    while len(row) > len(header) and not row[-1]:
        row.pop()
    named = max(i for i, name in enumerate(header) if name) + 1
    # Only the first column may go without a name: pandas writes its index there.
    unnamed = [cell for name, cell in zip(header[1:], row[1:], strict=False) if cell and not name]
    if unnamed or not named <= len(row) <= len(header):
        shown = ", ".join(filter(None, header))
        message = f"the row has {len(row)} field(s), which the header ({shown:.200}) does not match. {_TITLE_REMEDY}"
        return Fault("wrong_field_count", message)
    return {name: cell for name, cell in zip(header, row, strict=False) if name or cell}
