"""Folders in which a log says which Parquet files count. Delta's is replayed; Iceberg and Hudi are refused."""

import io
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from streamdata.sources.folders.folder import Files, Folder
from streamdata.sources.partitions import written_in
from streamdata.sources.stores.retry import DeniedError, MissingError
from streamdata.support.errors import DataError, first_line

_LOG = "_delta_log/"
_IN_A_LOG = re.compile(rf"(|.*/){_LOG}")
_BELOW_A_TABLE = re.compile(r"(?<=/)(_change_data/)?([^/=]+=[^/]*/)*[^/]*$")
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OTHER_TABLES = {
    "an Iceberg": r"(^|/)metadata/(v\d+|\d+-[-0-9a-f]{36})(\.gz)?\.metadata\.json$",
    "a Hudi": r"(^|/)\.hoodie/",
}
# Deletion vectors and column mapping are refused only where they are in use.
_HARMLESS_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "typeWidening", "deletionVectors", "columnMapping"}
_COPY_IT = "Write its rows to plain Parquet files with the table's own tools, and read those."

Action = dict[str, Any]


def current_files(folder: Folder) -> Folder:
    """All files, but of each Delta table among them only those of its newest version."""
    for kind, sign in _OTHER_TABLES.items():
        if any(map(re.compile(sign).search, folder.files)):
            raise DataError(f"{folder.shown} holds {kind} table, whose files may hold deleted rows. {_COPY_IT}")
    files, text_columns = folder.files, folder.text_columns
    if not (roots := {in_log[1] for in_log in map(_IN_A_LOG.match, files) if in_log}):
        return without_outdated(folder) if written_in(folder.path) else folder
    for root in roots:
        inside = {name.removeprefix(root): entry for name, entry in files.items() if name.startswith(root)}
        current, strings = _newest_version(table := Folder(folder.store, folder.path + root, inside))
        text_columns |= strings
        if missing := sorted(current - inside.keys()):
            raise MissingError(f"{table.shown}: the Delta table's file {missing[0]} is missing. Copy the whole table.")
        files = {name: e for name, e in files.items() if not name.startswith(root) or name[len(root) :] in current}
    return folder._replace(files=files, text_columns=text_columns)


def without_outdated(part: Folder) -> Folder:
    """For files that were found without their table's log, as by a pattern or in one partition's folder."""
    store, by_root, text_columns = part.store, defaultdict(list), part.text_columns
    for name, entry in part.files.items():
        # Looking for a log costs a request, and every writer of Delta puts a UUID in its files' names.
        if name.endswith(".parquet") and (not store.remote or _UUID.search(name)):
            for root in {_BELOW_A_TABLE.sub("", entry.path), part.path}:
                by_root[root].append(name)
    outdated = {name for name in part.files if _IN_A_LOG.match(name)}
    for root, names in by_root.items():
        log: Files = {}
        with suppress(DeniedError, MissingError):
            log = {entry.path.removeprefix(root): entry for entry in store.walk(root + _LOG, 1)}
        if log:
            current, strings = _newest_version(Folder(store, root, log))
            text_columns |= strings
            outdated |= {name for name in names if part.files[name].path.removeprefix(root) not in current}
    files = {name: entry for name, entry in part.files.items() if name not in outdated}
    return part._replace(files=files, text_columns=text_columns)


def _newest_version(table: Folder) -> tuple[set[str], set[str]]:
    """Its files, and its columns of text."""
    text_columns: set[str] = set()
    added: dict[str, Action] = {}
    latest: dict[str, Action] = {"protocol": {}, "metaData": {}}
    for name in _log_to_replay(table):
        try:
            # A commit may remove a file and add it again.
            for action in sorted(_actions_in(table, name), key=lambda action: not action.get("remove")):
                if removed := action.get("remove"):
                    added.pop(unquote(removed["path"]), None)
                if new := action.get("add"):
                    added[unquote(new["path"])] = new
                latest |= {kind: action[kind] for kind in latest if action.get(kind)}
            fields = json.loads(latest["metaData"].get("schemaString") or "{}").get("fields", ())
            text_columns = {field["name"] for field in fields if field["type"] == "string"}
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            cause = f"this part of the Delta log is damaged ({first_line(error)})"
            raise DataError(f"{table.shown}/{name}: {cause}. Copy the table again.") from None
    if feature := next(_unreadable_features(latest["protocol"], latest["metaData"], added), None):
        raise DataError(f"{table.shown} is a Delta table with {feature}, which cannot be read here. {_COPY_IT}")
    return set(added), text_columns


def _log_to_replay(table: Folder) -> list[str]:
    """The newest whole checkpoint, and the commits after it."""
    commits: dict[int, str] = {}
    checkpoints: defaultdict[tuple[int, int], list[str]] = defaultdict(list)  # by version and number of parts
    for name in sorted(name for name in table.files if f"{posixpath.dirname(name)}/" == _LOG):
        if commit := _COMMIT.fullmatch(name, len(_LOG)):
            commits[int(commit[1])] = name
        elif checkpoint := _CHECKPOINT.fullmatch(name, len(_LOG)):
            checkpoints[int(checkpoint[1]), int(checkpoint[2] or 1)].append(name)
    start = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    later = [version for version in commits if version > start[0]]
    if later != list(range(start[0] + 1, start[0] + 1 + len(later))) or not (later or checkpoints[start]):
        raise DataError(
            f"{table.shown} is a Delta table whose log has a gap, or a newer kind of checkpoint. Copy all of {_LOG}. "
            f"If it is whole: {_COPY_IT}"
        )
    return checkpoints[start] + [commits[version] for version in later]


def _actions_in(table: Folder, name: str) -> list[Action]:
    data = table.read(name)
    if name.endswith(".json"):
        return [json.loads(line) for line in data.strip().splitlines() or [b""]]
    import pyarrow.parquet as pq

    checkpoint = pq.ParquetFile(io.BytesIO(data))
    wanted = ["add.path", "add.partitionValues", "add.deletionVector", "protocol", "metaData"]
    return list(checkpoint.read(wanted, use_threads=False).to_pylist())


def _unreadable_features(protocol: Action, metadata: Action, added: dict[str, Action]) -> Iterator[str]:
    yield from (
        f"the feature {name}" for name in protocol.get("readerFeatures") or () if name not in _HARMLESS_FEATURES
    )
    if dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none") != "none":
        yield "column mapping"
    for name, file in added.items():
        if file.get("deletionVector"):
            yield "deletion vectors"
        if ":/" in name or name.startswith("/"):
            yield "files outside its folder"
        if dict(file.get("partitionValues") or {}).keys() - written_in(name).keys():
            yield "partitions that its folders do not name"
