"""Tells the formats of text apart, by a file's first bytes and its name."""

import codecs
import json
import re

from streamdata.sources.files import HEAD_BYTES
from streamdata.sources.formats.base import UnreadableError
from streamdata.sources.formats.json_values import is_conversation
from streamdata.sources.formats.names import format_named
from streamdata.sources.formats.token_headers import has_header
from streamdata.sources.options import SourceOptions

JSON_FORMATS = {"json", "jsonl"}
_BINARY = {"parquet", "arrow", "zip", "webdataset"}
_WEB_PAGE = re.compile(rb"<!doctype html|<html", re.IGNORECASE)
# The start of a list whose first object is a turn: it has a role, or its content is too long to tell.
_TURNS = re.compile(
    rb'\[\s*\{(?:\s*"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|\w+)\s*,)*\s*'
    rb'(?:"(?:role|from)"\s*:\s*"(?i:system|developer|user|human|assistant|gpt)"|"content"\s*:\s*"(?:[^"\\]|\\.?)*+$)'
)


def other_reading(name: str, options: SourceOptions) -> str:
    """What to add to a fault in JSON, where only the file's first line spoke for JSON."""
    if options.format or options.reads_items or (named := format_named(name)) in JSON_FORMATS:
        return ""
    plain = named if named in {"csv", "tsv"} else "text"
    return f" The file begins like JSON; if it is not JSON, set the source's format to {plain}."


def kind_of_text(head: bytes, name: str, options: SourceOptions) -> str:
    stated = None if options.format == "tokens" else options.format
    if stated in {"text", "csv", "tsv"}:
        return stated
    named = stated or format_named(name)
    if named == "text" and not options.by_line:
        return "text"
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if kind := _kind_of_json(start, named, options, whole=len(head) < HEAD_BYTES):
        return kind
    if has_header(head) or named == "tokens" or (b"\0" in head and name.endswith(".ds")):
        raise UnreadableError(
            "this looks like a token shard. Set the source's format to tokens, and its dtype if the shard has neither "
            "a header nor an index. If it is plain text, set the format to text."
        )
    if _WEB_PAGE.match(start) and named != "xml" and not re.search(r"\.html?\b", name, re.IGNORECASE):
        raise UnreadableError("this is a web page. Use the link to the raw file, or set the format to text.")
    if named in JSON_FORMATS or not start:
        return "jsonl"
    if named in _BINARY or (b"\0" in head and named not in {"text", "csv", "tsv"}):
        said = "the source's format" if stated else "its name"
        cause = f"is not {named} data, whatever {said} says" if named in _BINARY else "is in no known format"
        raise UnreadableError(
            f"it {cause}: it starts with {head[:24]!r}. Fetch it again. If it is whole, set the source's format "
            "to text, csv or tsv or, for ids, to tokens with their dtype."
        )
    if named in {"csv", "tsv", "xml"}:
        return named
    return "csv" if options.delimiter or options.skip_rows else "text"


def _kind_of_json(start: bytes, named: str | None, options: SourceOptions, *, whole: bool) -> str | None:
    line, ended, rest = start.partition(b"\n")
    said_json, cut_short = named in JSON_FORMATS, not ended and not whole
    if start.startswith(b"{"):
        if _is_json(line):
            # One document on one line is walked, not parsed whole.
            return "json" if options.records and named == "json" else "jsonl"
        if cut_short and (said_json or re.match(rb'\{\s*"', start)):
            return "json" if options.records and named != "jsonl" else "jsonl"
        if re.match(rb'\{\s*"[^\n]*"\s*:', start) or said_json:
            return "json" if named != "jsonl" or line.strip() == b"{" else "jsonl"
    if re.match(rb'\[\s*\{\s*"', start):
        if _is_json(line) and (named == "jsonl" or rest.strip()):
            a_conversation_a_line = is_conversation(json.loads(line.decode(errors="replace")))
        else:
            a_conversation_a_line = named == "jsonl" and cut_short and bool(_TURNS.match(line))
        return "jsonl" if a_conversation_a_line and not options.records else "json"
    if start.startswith(b"[") and options.takes_bare_values:
        # A list of ids is one record, as is each of several lists. Any other list holds the records.
        may_be_ids = options.reads_items or options.format == "tokens" or named != "json"  # or else attached scores
        of_ids = may_be_ids and re.match(rb"\[\s*[-\d\]]", start)
        if _is_json(line) and (of_ids or rest.strip()):
            return "jsonl"
        if of_ids and (cut_short or named == "jsonl"):
            return "jsonl"
    return "json" if said_json and start.startswith(b"[") and not _json_follows(start) else None


def _json_follows(start: bytes) -> bool:
    """Whether a first line that opens with a bracket is just one bad record among lines of JSON."""
    first, _, rest = start.partition(b"\n")
    return _is_json(first) and rest.lstrip().startswith(b"{")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True
