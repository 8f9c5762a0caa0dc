"""A folder with files of several formats: different data, or copies of the same, or data beside notes about it."""

import posixpath
from collections import defaultdict
from contextlib import closing, suppress
from itertools import combinations
from typing import Any

import numpy as np

from streamdata.sources.files import OpenFile
from streamdata.sources.folders.folder import Files, Folder
from streamdata.sources.formats.base import Need, Reading, UnreadableError
from streamdata.sources.formats.detect import open_data_file
from streamdata.sources.formats.names import COMPRESSED, format_named
from streamdata.sources.formats.shaping import shape
from streamdata.support.errors import ConfigError
from streamdata.support.log import warn

_FILES_SAMPLED = 4  # of each format
_PREFERRED = ("csv", "json", "arrow", "parquet")  # by `datasets` among equally many files, the last most

Record = dict[str, Any]


def without_notes(folder: Folder, *, is_data_set: bool) -> Files:
    """Refuses copies. Notes are refused too, unless the rule of `datasets` tells them from the data."""
    by_format: defaultdict[str, list[str]] = defaultdict(list)
    by_stem: dict[str, str] = {}
    for name in sorted(folder.files):
        if (named := format_named(name)) is not None and folder.files[name].size > 0:
            by_format[named.replace("jsonl", "json")].append(name)
            if (twin := by_stem.setdefault(_stem(name), name)) != name and _is_unpacked(twin, name):
                raise _copies(folder, twin, name)
    by_format.pop("compressed", None)
    if len(by_format) < 2:
        return folder.files
    samples = {kind: _first_records(folder, files[:_FILES_SAMPLED]) for kind, files in by_format.items()}
    unlike = None
    for first, second in combinations(by_format, 2):
        examples = by_format[first][0], by_format[second][0]
        if _share_records(samples[first], samples[second]):
            raise _copies(folder, *examples)
        if "text" in (first, second) or not _columns(samples[first]) & _columns(samples[second]):
            unlike = examples
    if unlike is None or folder.store.options.format == "text":  # as which any file can be meant
        return folder.files
    main = max(by_format, key=lambda kind: (len(by_format[kind]), kind in _PREFERRED and 1 + _PREFERRED.index(kind)))
    if not is_data_set or main == "text":
        raise ConfigError(
            f"{folder.shown} holds files of different kinds, such as {unlike[0]} and {unlike[1]}, and some may be "
            f"notes about the data. Choose with a pattern: {_patterns(folder, *unlike)}, or {folder.shown}/** for all."
        )
    others = sorted(name for kind, files in by_format.items() if kind != main for name in files)
    warn(
        f"{folder.shown}: passing over {len(others)} file(s) that are not {main} as most are, such as {others[0]}. "
        "To read them, give a pattern."
    )
    return {name: folder.files[name] for name in by_format[main]}


def _stem(name: str) -> str:
    unpacked = COMPRESSED.sub("", name)
    return posixpath.splitext(unpacked)[0] if format_named(unpacked) else unpacked


def _is_unpacked(first: str, second: str) -> bool:
    """Of two names with one stem, as `a.jsonl` beside `a.jsonl.gz`, `a.zip` or `a.json`."""
    kinds = {(format_named(name) or "").replace("jsonl", "json") for name in (first, second)}
    return len(kinds) == 1 or "zip" in kinds


def _copies(folder: Folder, first: str, second: str) -> ConfigError:
    return ConfigError(
        f"{folder.shown} holds the same data in two formats, such as {first} and {second}, so it would come twice. "
        f"Choose with a pattern: {_patterns(folder, first, second)}."
    )


def _patterns(folder: Folder, *names: str) -> str:
    """For each name, one that matches the files of its format and, as far as a pattern can, of no other split."""
    patterns = []
    for ending in (name.removeprefix(_stem(name)) for name in names):
        alike = [name.removesuffix(ending) for name in folder.files if name.endswith(ending)]
        start = posixpath.commonprefix(alike).rstrip("0123456789")
        deeper = any("/" in name[len(start) :] for name in alike)
        patterns.append(f"{folder.shown}/{start[: start.rfind('/') + 1] + '**/' if deeper else start}*{ending}")
    return " or ".join(patterns)


def _first_records(folder: Folder, names: list[str]) -> list[Record]:
    reading = Reading(folder.store.options.model_copy(update={"format": None, "columns": None, "filters": None}))
    records: list[Any] = []
    for name in names:
        with suppress(UnreadableError):
            data_file = open_data_file(OpenFile(folder.store, folder.files[name]), reading)
            for unit in np.flatnonzero(data_file.weights)[:1].tolist():
                with closing(shape(data_file, unit, Need(), reading)) as parcels:
                    if (parcel := next((parcel for parcel in parcels if len(parcel.starts)), None)) is not None:
                        records += parcel.decode(np.arange(len(parcel.starts))).content
    return [record for record in records if isinstance(record, dict)]


def _columns(records: list[Record]) -> set[str]:
    return {column for record in records for column in record}


def _share_records(first: list[Record], second: list[Record]) -> bool:
    """Whether most of the smaller sample is in the other, by the shared column that holds the most.

    Other columns may differ between copies, or agree by chance as ids and labels do.
    """
    if not (columns := sorted(_columns(first) & _columns(second))):
        return False
    content = max(columns, key=lambda column: sum(len(_as_text(record.get(column))) for record in first + second))
    values = [{_as_text(record.get(content)) for record in records} for records in (first, second)]
    return 2 * len(values[0] & values[1]) > min(map(len, values))


def _as_text(value: Any) -> str:
    """The same from every format: CSV has only text, and a table fills in missing keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return "".join(map(_as_text, value)) if isinstance(value, list) else "" if value is None else str(value)
