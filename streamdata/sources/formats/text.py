"""Plain text: a line, a paragraph or the whole file is a record's `text`."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from streamdata.sources.formats.base import Decoded, Found, Need, Parcel, in_parcels, too_large
from streamdata.sources.formats.content import Content
from streamdata.sources.formats.json_values import not_utf8
from streamdata.sources.formats.lines import numbered_lines, read_lines
from streamdata.sources.options import SourceOptions


def decode_text(texts: list[bytes], *, keep_line_end: bool = False, column: str = "text") -> Decoded:
    records: list[Any] = []
    faults = {}
    for position, data in enumerate(texts):
        try:
            text = data.removeprefix(codecs.BOM_UTF8).decode().replace("\r\n", "\n")
            records.append({column: text if keep_line_end else text.removesuffix("\n")})
        except UnicodeDecodeError as error:
            records.append(None)
            faults[position] = not_utf8(error)
    return Decoded(records, faults)


def read_text(content: Content, options: SourceOptions, need: Need) -> Iterator[Parcel]:
    if options.by_line:
        return read_lines(content, options, decode_text)
    if options.separator is not None:
        return in_parcels(_separated(content, options), content.total, decode_text, need)
    whole = options.sample_by == "file"
    return in_parcels(_passages(content, options), content.total, partial(decode_text, keep_line_end=whole), need)


def read_xml(content: Content, options: SourceOptions, need: Need) -> Iterator[Parcel]:
    """As in `datasets`, the whole file is one record's `xml`."""
    whole = _passages(content, options.model_copy(update={"sample_by": "file"}))
    return in_parcels(whole, content.total, partial(decode_text, keep_line_end=True, column="xml"), need)


def _separated(content: Content, options: SourceOptions) -> Iterator[Found]:
    """What stands between the separators, without the blank lines around it."""
    written = str(options.separator).encode()
    separator = re.compile(b"\r?\n".join(map(re.escape, written.split(b"\n"))))
    held, offset, line = bytearray(), 0, 1

    def document(data: bytes) -> Iterator[Found]:
        if len(data) > options.max_record_bytes:
            raise too_large(options, line)
        text = data.removeprefix(codecs.BOM_UTF8)
        if text.strip():
            start = text.rfind(b"\n", 0, len(text) - len(text.lstrip())) + 1
            stop = text.find(b"\n", len(text.rstrip()))
            kept = text[start:] if stop < 0 else text[start:stop].removesuffix(b"\r")
            yield Found(offset, len(data), line + text.count(b"\n", 0, start), kept)

    for block in content.blocks:
        start, unsearched = 0, max(0, len(held) - 2 * len(written))
        held += block
        for stop, following in [match.span() for match in separator.finditer(held, unsearched)]:
            yield from document(bytes(held[start:stop]))
            offset, line, start = offset + following - start, line + held.count(b"\n", start, following), following
        del held[:start]
        if len(held) > options.max_record_bytes + 2 * len(written):
            raise too_large(options, line)
    yield from document(bytes(held))


def _passages(content: Content, options: SourceOptions) -> Iterator[Found]:
    held: list[bytes] = []
    start = size = place = 0
    for first_number, first_offset, lines in numbered_lines(content, options):
        offset = first_offset
        for number, raw in enumerate(lines, first_number):
            line = raw.removeprefix(codecs.BOM_UTF8)
            if line.strip() or (line and options.sample_by == "file"):
                if not held:
                    start, size, place = offset, 0, number
                held.append(line)
                if (size := size + len(line)) > options.max_record_bytes:
                    raise too_large(options, place)
            elif held and line:
                yield Found(start, size, place, b"".join(held))
                held = []
            offset += len(raw)
    if held:
        yield Found(start, size, place, b"".join(held))
