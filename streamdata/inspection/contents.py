"""What a folder or a bucket holds: its subfolders, and the formats, sizes and columns of their files."""

import posixpath
from collections import defaultdict
from contextlib import closing, suppress
from typing import Any

import numpy as np

from streamdata.sources.catalog import FileCatalog
from streamdata.sources.formats.base import Need, Reading, UnreadableError
from streamdata.sources.formats.names import COMPRESSED, format_named
from streamdata.sources.formats.shaping import shape
from streamdata.sources.listing import absolute, scheme_of
from streamdata.sources.location import Location
from streamdata.support.errors import StreamDataError
from streamdata.support.redaction import redact

MOST_OPENED = 30
_RECORDS_SAMPLED = 16


def contents_of(path: str, location: Location) -> list[dict[str, Any]]:
    """An entry for the files of each subfolder and format. Only the `MOST_OPENED` largest have their columns."""
    catalog = _whole_folder(path, location) or location.catalog
    if not isinstance(catalog, FileCatalog):
        return []
    # Names begin below the folder that all the files share, which may lie deeper than the one given.
    given, root = redact(absolute(path)).rstrip("/") + "/", catalog.show(0).removesuffix(catalog.name(0))
    shared = root.removeprefix(given) if root.startswith(given) else ""
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for file in range(len(catalog.sizes)):
        subfolder, slash, _ = (name := catalog.name(file)).partition("/")
        groups[(shared + subfolder * bool(slash)).rstrip("/") or ".", _format_of(name)].append(file)
    sizes = {group: int(catalog.sizes[files].sum()) for group, files in groups.items()}
    opened = set(sorted(sizes, key=sizes.__getitem__)[-MOST_OPENED:])
    return [
        {
            "folder": group[0],
            "format": group[1],
            "files": len(files),
            "bytes": sizes[group],
            "columns": _columns(catalog, files, location.reading) if group in opened else None,
        }
        for group, files in sorted(groups.items())
    ]


def _whole_folder(path: str, location: Location) -> FileCatalog | None:
    """Also the splits and formats that a source would pass over, or refuse to mix. None if it is no folder."""
    if "*" in path or scheme_of(path) in {"http", "https"}:
        return None
    options = location.reading.options.model_copy(update={"split": None, "config": None})
    try:
        catalog = Location(path.rstrip("/") + "/**", Reading(options)).catalog
    except StreamDataError:  # the source's own listing says best what is wrong
        return None
    return catalog if isinstance(catalog, FileCatalog) else None


def _format_of(name: str) -> str:
    packing, plain = COMPRESSED.search(name), COMPRESSED.sub("", name)
    named = format_named(plain) or posixpath.splitext(plain)[1][1:].lower() or "unnamed"
    return f"{named} ({packing[0][1:]})" if packing else named


def _columns(catalog: FileCatalog, files: list[int], reading: Reading) -> list[str]:
    """Those of the first file and the last, which may lie in another folder further down."""
    records = (record for file in sorted({files[0], files[-1]}) for record in _first_records(catalog, file, reading))
    return list(dict.fromkeys(str(column) for record in records if isinstance(record, dict) for column in record))


def _first_records(catalog: FileCatalog, file: int, reading: Reading) -> list[Any]:
    """There are none if it cannot be read as records."""
    with suppress(UnreadableError, StreamDataError):
        data_file = catalog.open(file)
        for unit in np.flatnonzero(data_file.weights)[:1].tolist():
            with closing(shape(data_file, unit, Need(), reading)) as parcels:
                if (parcel := next((parcel for parcel in parcels if len(parcel.starts)), None)) is not None:
                    return list(parcel.decode(np.arange(min(len(parcel.starts), _RECORDS_SAMPLED))).content)
    return []
