"""JSON text to records. The values are those of Python's `json`; msgspec is only the quick way to them."""

import codecs
import json
import re
from contextlib import suppress
from types import GenericAlias
from typing import Any

import msgspec

from streamdata.sources.formats.base import BARE_VALUE, Decoded, Fault
from streamdata.sources.formats.encodings import mend_surrogates

MAX_NESTING = 200


def _nested_up_to(levels: int) -> Any:
    plain: Any = str | int | float | bool | None
    if not levels:
        return plain
    inner = _nested_up_to(levels - 1)
    return plain | GenericAlias(list, inner) | GenericAlias(dict, (str, inner))


_quick = msgspec.json.Decoder().decode
_shallow = msgspec.json.Decoder(GenericAlias(dict, (str, _nested_up_to(5)))).decode
_CONTAINERS = frozenset({list, dict})

TOO_DEEP = Fault("too_deep", f"the record is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def not_utf8(error: UnicodeDecodeError) -> Fault:
    return Fault(
        "invalid_utf8",
        f"byte 0x{error.object[error.start]:02x} is not valid UTF-8. "
        "Save the file as UTF-8, or set the source's encoding, such as cp1252 or cp949.",
    )


def decode_json(texts: list[bytes], *, bare_values: bool = False, other_reading: str = "") -> Decoded:
    with suppress(ValueError, msgspec.MsgspecError):  # most data is shallow, and needs none of the checks below
        return Decoded(list(map(_shallow, texts)), {})
    records: list[Any] = []
    faults: dict[int, Fault] = {}
    for position, text in enumerate(texts):
        try:
            value, fault = _quick(text), None
        except (ValueError, msgspec.MsgspecError, RecursionError):
            value, fault = _decode_carefully(text)
        if type(value) is not dict and (fault is None or fault.outcome == "repaired"):
            if bare_values:
                value = {BARE_VALUE: value}
            elif is_conversation(value):
                value = {"messages": value}
            else:
                value, fault = None, not_an_object(value)
        if value and not _CONTAINERS.isdisjoint(map(type, value.values())) and _too_deep(text, value):
            value, fault = None, TOO_DEEP
        if fault:
            faults[position] = fault._replace(message=fault.message + other_reading)
        records.append(value)
    return Decoded(records, faults)


def is_conversation(value: Any) -> bool:
    """Whether this is a bare list of turns. A faulty turn among them is for `chat` to report."""
    turns = [turn.keys() for turn in value if type(turn) is dict] if type(value) is list else []
    return any(keys >= {"role", "content"} or keys >= {"from", "value"} for keys in turns)


def decode_json_value(data: bytes) -> tuple[Any, Fault | None]:
    """A value of any type that is stored within another format, where the source's encoding does not reach."""
    content, faults = decode_json([data], bare_values=True)
    if faults and faults[0].reason == "invalid_utf8":
        return None, faults[0]._replace(message="it is not valid UTF-8. Save it as UTF-8.")
    value: Any = content[0]
    return value[BARE_VALUE] if value and list(value) == [BARE_VALUE] else value, faults.get(0)


def not_an_object(value: Any) -> Fault:
    kind = {str: "a string", list: "a list", type(None): "null", bool: "true or false"}.get(type(value), "a number")
    return Fault("not_an_object", f'a record must be a JSON object, and this is {kind}. Write it as {{"text": ...}}.')


def usual_slip(text: str, at: int) -> str | None:
    """The remedy, if what stopped the parser at this place is something that people often write."""
    before, after = text[max(0, at - 200) : at].rstrip()[-1:], text[at : at + 200].strip()
    if after.startswith("```"):
        return "Remove the Markdown fence."
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments: remove it."
    if (before == "," and after.startswith(("]", "}"))) or re.match(r",\s*([\]}]|$)", after):
        return "Remove the trailing comma."
    return "JSON needs double quotes." if after.startswith(("'", "“")) else None


def _decode_carefully(data: bytes) -> tuple[Any, Fault | None]:
    try:
        text = data.removeprefix(codecs.BOM_UTF8).decode()
        value = json.loads(text)
        written = json.dumps(value, ensure_ascii=False)
    except UnicodeDecodeError as error:
        return None, not_utf8(error)
    except json.JSONDecodeError as error:
        remedy = "Put each record on a line of its own." if error.msg == "Extra data" else "Mend or remove it."
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        return None, Fault("invalid_json", f"invalid JSON ({cause}). {usual_slip(text, error.pos) or remedy}")
    except RecursionError:
        return None, TOO_DEEP
    except ValueError:
        return None, Fault("invalid_json", "a number has more digits than Python reads. Write it as a string.")
    if (mended := mend_surrogates(written)) != written:
        return json.loads(mended), Fault("lone_surrogate", outcome="repaired")
    return value, None


def _too_deep(text: bytes, value: Any) -> bool:
    if text.count(b"{") + text.count(b"[") <= MAX_NESTING:
        return False
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (child for item in level for child in (item.values() if type(item) is dict else item))
        if not (level := [child for child in inner if type(child) in _CONTAINERS]):
            return False
    return True
