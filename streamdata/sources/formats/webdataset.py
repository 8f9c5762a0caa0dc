"""WebDataset: a tar archive in which neighbouring members with one stem are a record.

`datasets` decodes the members. Its own walk of the archive is not used, as it takes a damaged header for the end and
forces every record into the keys of the first five.
"""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from datasets.packaged_modules.webdataset.webdataset import WebDataset

from streamdata.sources.formats.base import Decoded, Fault, Found, Need, Parcel, UnreadableError, in_parcels, too_large
from streamdata.sources.formats.compression import compression_of, decompress
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.formats.json_values import decode_json_value
from streamdata.sources.formats.names import COMPRESSED, holds_many_records
from streamdata.sources.formats.tar_members import HEADER_BYTES, tar_members
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import first_line

_UNNAMED = Fault("invalid_member", "each member of a record needs an extension of its own. Rename it.")


class _Member(NamedTuple):
    key: str
    field: str
    data: bytes
    start: int


def read_webdataset(content: Content, options: SourceOptions, need: Need) -> Iterator[Parcel]:
    return in_parcels(_samples(content, options), content.total, partial(_decode, options), need)


def _samples(content: Content, options: SourceOptions) -> Iterator[Found]:
    members = tar_members(content.blocks, options)
    for number, (key, group) in enumerate(groupby(members, key=lambda member: member.key), 1):
        sample, size, only_tables = [], 0, options.format != "webdataset"
        for member in group:
            only_tables = only_tables and holds_many_records(member.name)
            if (size := size + HEADER_BYTES + member.size) > options.max_record_bytes:
                raise _not_a_record(member.name) if only_tables else too_large(options, -number)
            sample.append(_Member(key, member.name[len(key) + 1 :], b"".join(member.blocks), member.start))
        if only_tables:
            raise _not_a_record(member.name)
        yield Found(sample[0].start, size, -number, sample)


def _not_a_record(name: str) -> UnreadableError:
    return UnreadableError(
        f"it begins as WebDataset's records do, but member {name} is a file of records. "
        "Name the files to read with the source's members, or set its format to webdataset."
    )


def _decode(options: SourceOptions, samples: list[list[_Member]]) -> Decoded:
    records: list[Any] = []
    faults: dict[int, Fault] = {}
    for position, sample in enumerate(samples):
        record: dict[str, Any] = {"__key__": sample[0].key}
        for member in sample:
            named = member.field and member.field not in record
            record[member.field], fault = _value(member, options) if named else (None, _UNNAMED)
            if fault and (position not in faults or fault.outcome == "bad"):
                name = f"{member.key}.{member.field}".rstrip(".")
                faults[position] = fault._replace(message=f"member {name}: {fault.message}")
        records.append(record)
    return Decoded(records, faults)


def _value(member: _Member, options: SourceOptions) -> tuple[Any, Fault | None]:
    data = member.data
    if COMPRESSED.search(f".{member.field}") and (codec := compression_of(data)):
        data = Forward(decompress([data], codec)).read(options.max_record_bytes + 1)
        if len(data) > options.max_record_bytes:
            raise too_large(options, None)
    extension = COMPRESSED.sub("", f".{member.field}").rpartition(".")[2].lower()
    if extension == "json":
        return decode_json_value(data)
    try:
        return WebDataset.DECODERS.get(extension, bytes)(data), None
    except Exception as error:  # each decoder is another library
        return None, Fault("invalid_member", f"it cannot be read as {extension} ({first_line(error)}). Mend it.")
