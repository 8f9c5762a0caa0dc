"""Turns content into UTF-8 with plain line ends."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator

from streamdata.sources.files import HEAD_BYTES
from streamdata.sources.formats.base import UnreadableError
from streamdata.sources.formats.content import Content
from streamdata.sources.options import SourceOptions

_WITH_A_MARK = {"utf-8-sig", "utf-16", "utf-32"}


def encoding_of(head: bytes, options: SourceOptions) -> str:
    found = json.detect_encoding(head)
    if found in _WITH_A_MARK or options.encoding:
        return (found if found in _WITH_A_MARK else str(options.encoding)).removesuffix("-sig")
    # That call takes the data to begin with ASCII, as JSON does. Binary data must not pass for UTF-16.
    return found if re.match("[\t-~]{2}", head[:8].decode(found, errors="replace")) else "utf-8"


def ends_lines_with_cr(head: bytes) -> bool:
    return b"\n" not in head and b"\r" in head[: HEAD_BYTES - 1]


def as_utf8(content: Content, options: SourceOptions) -> Content:
    encoding = encoding_of(content.head, options)
    if encoding != "utf-8":
        sample = content.head.decode(encoding, errors="ignore").encode()
        content = Content(
            _transcode(content.blocks, encoding), content.total * len(sample) // len(content.head or b" ")
        )
    if ends_lines_with_cr(content.head):
        content = Content((block.replace(b"\r", b"\n") for block in content.blocks), content.total)
    return content


def _transcode(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in blocks:
            text = decoder.decode(block)
            line += text.count("\n")
            yield text.encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, errors="ignore").count("\n")
        remedy = "Mend it or, if it has no byte-order mark, set the source's encoding to the real one."
        raise UnreadableError(f"this is not valid {encoding}. {remedy}", line) from None
    except UnicodeError as error:
        remedy = f"Set the source's encoding to {encoding}-le or {encoding}-be."
        raise UnreadableError(f"its byte order is unknown ({error}). {remedy}") from None


SURROGATE_ERRORS = (UnicodeError, TypeError, RuntimeError)  # each library's way of refusing one
_SURROGATE = re.compile("[\ud800-\udfff]")


def mend_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)
