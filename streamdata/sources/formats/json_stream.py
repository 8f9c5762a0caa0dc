"""JSON of any size, a record at a time: arrays, objects one after another, or the values at a path."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial

from streamdata.sources.formats.base import PARCEL_BYTES, Found, Need, Parcel, UnreadableError, in_parcels, too_large
from streamdata.sources.formats.content import Content
from streamdata.sources.formats.json_values import TOO_DEEP, decode_json, usual_slip
from streamdata.sources.options import SourceOptions

_BOM = codecs.BOM_UTF8.decode("latin-1")
_SPACE = re.compile(r"[ \t\r\n]*")
_LOOKAHEAD = 16  # a number that ends this near the buffer's end may go on in the next block
# Only the end is wanted, so nothing is kept: a record on its way to the size limit would fill the memory.
_find_end = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len, strict=False).raw_decode


def path_of(records: str | None) -> list[str]:
    """`a.b`, `a[].b` and `a[*].b` are the same path: lists are opened wherever they are met."""
    return re.sub(r"\[\*?\]", "", records).split(".") if records else []


def no_such_key(key: str, keys: list[str]) -> str:
    return f"records= looks for '{key}', but the keys here are: {', '.join(keys[:20]) or 'none'}. Correct the path."


def read_json(content: Content, options: SourceOptions, need: Need, other_reading: str) -> Iterator[Parcel]:
    found = _Scanner(content.blocks, options, other_reading).documents(path_of(options.records))
    decode = partial(decode_json, bare_values=options.takes_bare_values, other_reading=other_reading)
    parcels = in_parcels(found, content.total, decode, need)
    return (parcel._replace(at_path=True) for parcel in parcels)


class _Scanner:
    """Finds where records start and end. It reads the bytes as Latin-1, so that its offsets are byte offsets."""

    def __init__(self, blocks: Iterator[bytes], options: SourceOptions, other_reading: str) -> None:
        self._blocks, self._options, self._other_reading = blocks, options, other_reading
        self._text, self._at, self._offset = "", 0, 0
        self._line, self._counted = 1, 0
        self._records, self._last_line = 0, 1

    def documents(self, path: list[str]) -> Iterator[Found]:
        while self._peek():
            if self._peek() == _BOM[0] and self._fill(len(_BOM)) and self._text.startswith(_BOM, self._at):
                self._at += len(_BOM)
            else:
                yield from self._within(path)

    def _within(self, path: list[str]) -> Iterator[Found]:
        if self._peek() != "[":
            yield from self._at_path(path)
            return
        for _ in self._members("]"):
            yield from self._at_path(path)

    def _at_path(self, path: list[str]) -> Iterator[Found]:
        opening, line = self._peek(), self._current_line()
        if not path:
            self._records += 1
            place, self._last_line = line if line > self._last_line else -self._records, line
            yield self._record(place)
            return
        if opening != "{":
            raise UnreadableError(f"records= looks for '{path[0]}' where there is no object. Correct the path.", line)
        keys = []
        for _ in self._members("}"):
            if self._peek() != '"':
                raise self._invalid("expected a key in double quotes")
            keys.append(json.loads(self._value().encode("latin-1").decode(errors="replace"), strict=False))
            self._expect(":")
            if keys[-1] == path[0]:
                yield from self._within(path[1:])
            else:
                self._value()
        if path[0] not in keys:
            raise UnreadableError(no_such_key(path[0], keys), line)

    def _record(self, place: int) -> Found:
        start, raw = self._offset + self._at, self._value()
        return Found(start, len(raw), place, raw.encode("latin-1"))

    def _members(self, closing: str) -> Iterator[None]:
        self._at += 1
        if self._peek() == closing:
            self._at += 1
            return
        yield
        while self._expect("," + closing) == ",":
            if self._peek() == closing:
                raise self._invalid(f"nothing before '{closing}'", "Remove the trailing comma.")
            yield

    def _expect(self, allowed: str) -> str:
        found = self._peek()
        if not found or found not in allowed:
            raise self._invalid(f"expected {' or '.join(map(repr, allowed))}" if found else "the file ends too soon")
        self._at += 1
        return found

    def _value(self) -> str:
        self._peek()
        more = True
        while True:
            held = len(self._text) - self._at
            try:
                end = _find_end(self._text, self._at)[1]
                if end - self._at > self._options.max_record_bytes:
                    raise too_large(self._options, self._current_line())
                if not more or end + _LOOKAHEAD < len(self._text):
                    raw, self._at = self._text[self._at : end], end
                    if len(raw) > PARCEL_BYTES:
                        self._fill(0)  # lets go of it
                    return raw
            except json.JSONDecodeError as error:
                if not more or (error.pos + _LOOKAHEAD < len(self._text) and "Unterminated" not in error.msg):
                    self._at = error.pos
                    raise self._invalid(error.msg.removesuffix(" at")) from None
                if held > self._options.max_record_bytes:
                    raise too_large(self._options, self._current_line()) from None
            except RecursionError:
                raise UnreadableError(TOO_DEEP.message, self._current_line()) from None
            more = self._fill(max(held + 1, min(held * 3 // 2, self._options.max_record_bytes + 1)))

    def _peek(self) -> str:
        """The next character that is not white space; nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill(1):
                return self._text[self._at : self._at + 1]

    def _fill(self, wanted: int) -> bool:
        """Hold `wanted` unread characters; False if the file ends first."""
        self._current_line()
        parts = [self._text[self._at :]]
        held = len(parts[0])
        self._offset, self._at, self._counted = self._offset + self._at, 0, 0
        while held < wanted and (block := next(self._blocks, None)) is not None:
            parts.append(block.decode("latin-1"))
            held += len(block)
        self._text = "".join(parts)
        return held >= wanted

    def _current_line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _invalid(self, cause: str, remedy: str | None = None) -> UnreadableError:
        where = f"at byte {self._offset + self._at + 1}"
        remedy = remedy or usual_slip(self._text, self._at) or "Mend the file."
        return UnreadableError(f"invalid JSON ({cause}, {where}). {remedy}{self._other_reading}", self._current_line())
