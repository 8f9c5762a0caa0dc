"""From paths, patterns and folders to a list of files in a fixed order."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

from fsspec.utils import glob_translate

from streamdata.sources.braces import expand_braces
from streamdata.sources.folders.folder import Files, Folder
from streamdata.sources.folders.mixed_formats import without_notes
from streamdata.sources.folders.splits import ALL, choose_split, is_named_as
from streamdata.sources.folders.tables import current_files, without_outdated
from streamdata.sources.formats.names import COMPRESSED, format_named, is_clutter
from streamdata.sources.formats.shard_indexes import require_indexed_shards
from streamdata.sources.formats.sidecars import sidecars_among
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.answers import Answers
from streamdata.sources.stores.base import VERSION_MARK, Entry, Store
from streamdata.sources.stores.local import BROKEN_LINK, LocalStore
from streamdata.sources.stores.retry import DeniedError, MissingError
from streamdata.support.errors import ConfigError, DataError, StorageError, did_you_mean
from streamdata.support.log import warn
from streamdata.support.processes import importing

_WILDCARD = re.compile(r"[*?\[]")
_SAVED_DATA = re.compile(r"(^|/)(data-\d+-of-\d+|dataset)\.arrow$")
_BESIDE_SAVED_DATA = re.compile(r"(^|/)(state\.json|cache-\w+\.arrow)$")


def scheme_of(path: str) -> str:
    found = re.match(r"([A-Za-z][\w+.-]*)://", path)
    return found[1].lower() if found else "file"


def absolute(path: str, folder: str = "") -> str:
    """A local path made absolute, starting at `folder`; a URL as it is."""
    if scheme_of(path) != "file":
        return path
    if path.startswith("file://"):
        path = path.removeprefix("file://")
        path = path if os.path.exists(path) else unquote(path)
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def store_for(path: str, options: SourceOptions, commits: dict[str, str], answers: Answers) -> Store:
    """The store that serves `path`. Network clients are imported only when they are needed."""
    scheme = scheme_of(path)
    if scheme == "file":
        return LocalStore(options)
    with importing.get():
        if scheme in {"s3", "s3a"}:
            from streamdata.sources.stores.s3 import S3Store

            return S3Store(options)
        if scheme in {"http", "https"}:
            from streamdata.sources.stores.http import HttpStore

            return HttpStore(options)
        if scheme in {"gs", "gcs"}:
            from streamdata.sources.stores.gcs import GcsStore

            return GcsStore(options, path)
        if scheme != "hf":
            from streamdata.sources.stores.generic import FsspecStore

            return FsspecStore(options, path)
        from streamdata.sources.hub.api import HubPath
        from streamdata.sources.hub.store import HubStore

    location = HubPath.parse(path)
    store = HubStore(options, location, commits.get(location.repo), answers)
    if store.commit:
        commits[location.repo] = store.commit
    return store


class Listed(NamedTuple):
    files: list[Entry]
    folder: str  # the one that was given, or in which the pattern starts or the file lies
    text_columns: frozenset[str] = frozenset()
    card_options: Mapping[str, Any] = {}


def expanded(path: str) -> list[str]:
    """The paths that its braces stand for. What exists on disk is no pattern, and neither is a link's query."""
    if "{" not in path or os.path.lexists(re.sub(r"(?<=})([^/}]*)/[^}]*$", r"\1", path)):
        return [path]
    address, mark, query = path.partition("?") if scheme_of(path) in {"http", "https"} else (path, "", "")
    return [one + mark + query for one in expand_braces(address)]


def list_files(store: Store, path: str) -> Listed:
    """The file at `path`, or those that it matches as a pattern, by name; or the data files in it as a folder."""
    pattern = bool(_WILDCARD.search(path)) and scheme_of(path) not in {"http", "https"} and VERSION_MARK not in path
    files: list[Entry] = []
    denied: DeniedError | None = None
    start, text_columns = path, frozenset[str]()
    if "*" not in path or not pattern:  # `data[1].jsonl` is more often a name than a pattern
        try:
            entry = store.stat(path)
        except DeniedError as error:  # a policy may allow a folder's listing and refuse its bare name
            entry, denied = None, error
            if scheme_of(path) not in {"s3", "s3a"} or VERSION_MARK in path:
                raise
        if entry:
            files = [entry]
        elif VERSION_MARK not in path and (listed := _in_folder(store, path.rstrip("/") + "/")).files:
            return _checked(store, listed)
    if not (files or pattern or denied) and store.options.format == "tokens":  # Megatron names a shard by its prefix
        files = list(filter(None, [store.stat(f"{path}.bin")]))
    if not files and pattern:
        start = _literal_prefix(store, path)
        matches = _matching(store, path, start)
        files, text_columns = list(matches.files.values()), matches.text_columns
    if not files:
        raise denied or _nothing_at(store, path, pattern)
    _refuse_split_and_config(store, path, files)
    return _checked(store, Listed(sorted(files), store.name(start).rpartition("/")[0] + "/", text_columns))


def _refuse_split_and_config(store: Store, path: str, files: list[Entry]) -> None:
    split = store.options.split
    if store.options.config or (split and not all(is_named_as(store.show(file.path), split) for file in files)):
        raise ConfigError(
            f"{store.show(path)}: split and config choose within a folder or a Hub data set, not among named files. "
            "Remove them, or give the folder."
        )


def _checked(store: Store, listed: Listed) -> Listed:
    if broken := next((entry for entry in listed.files if entry.size == BROKEN_LINK), None):
        raise MissingError(f"{broken.path} is a link to a file that is missing. Mend the link, or remove it.")
    _report_empty(store, sorted(entry.path for entry in listed.files if entry.size == 0))
    return listed


def _report_empty(store: Store, paths: list[str]) -> None:
    """An empty file is in no lane's share, so no reader would ever see it."""
    for shown in map(store.show, paths):
        if format_named(shown) in {"parquet", "arrow", "zip", "webdataset"} or COMPRESSED.search(shown):
            raise DataError(f"{shown} is empty, which no whole file of its kind is. Fetch it again, or remove it.")
    if paths:
        warn(f"{len(paths)} file(s) are empty, such as {store.show(paths[0])}.")


def _matching(store: Store, pattern: str, prefix: str) -> Folder:
    rest = re.sub(r"\*\*(?=[^/])", "**/*", pattern[len(prefix) :])
    stem = prefix.rpartition("/")[2]
    try:
        exact = re.compile(glob_translate(re.sub(r"([*?\[])", r"[\1]", stem) + rest))
    except (ValueError, re.error):
        raise ConfigError(f"{store.show(pattern)}: '**' must stand alone between slashes, as in a/**/*.json.") from None
    start = len(prefix) - len(stem)
    shows_hidden = "/." in f"/{stem}{rest}"
    alike = re.compile(exact.pattern, re.IGNORECASE).match
    found = {
        name: entry
        for entry in store.walk(prefix, None if "**" in rest else rest.count("/") + 1)
        if alike(name := entry.path[start:]) and (shows_hidden or "/." not in f"/{name}")
    }
    found = _without_clutter(found) if rest.endswith("*") else found
    if others := sorted(name for name in found if not exact.match(name)):
        warn(f"{store.show(pattern)}: passing over {len(others)} file(s) for their letter case, such as {others[0]}.")
    return without_outdated(Folder(store, prefix[:start], {name: found[name] for name in filter(exact.match, found)}))


def _without_clutter(files: Files) -> Files:
    saved = {posixpath.dirname(name) for name in files if posixpath.basename(name) == "dataset_info.json"}
    return {
        name: entry
        for name, entry in files.items()
        if not is_clutter(name) and not (_BESIDE_SAVED_DATA.search(name) and posixpath.dirname(name) in saved)
    }


def _literal_prefix(store: Store, pattern: str) -> str:
    """All before the first wildcard. A folder that exists is no pattern, whatever characters its name has."""
    start = 0
    while not store.remote and (slash := pattern.find("/", start)) >= 0 and os.path.isdir(pattern[: slash + 1]):
        start = slash + 1
    wildcard = _WILDCARD.search(pattern, start)
    return pattern[: wildcard.start()] if wildcard else pattern


def _in_folder(store: Store, path: str) -> Listed:
    folder = Folder(store, path, {entry.path.removeprefix(path): entry for entry in store.walk(path, None)})
    if "dataset_dict.json" in folder.files or {"state.json", "dataset_info.json"} <= folder.files.keys():
        return Listed(_saved_to_disk(folder), store.name(path))
    if "_INCOMPLETE" in folder.files:
        raise StorageError(f"{store.show(path)} holds an export that did not finish. Run it again with --overwrite.")
    require_indexed_shards(store, folder.files)
    folder = current_files(folder)
    files = _without_clutter(folder.files)
    files = {name: files[name] for name in sorted(files.keys() - sidecars_among(files, store.options))}
    if not (data := _named_as_data(files, store.options)):
        return Listed([], path)
    choice = choose_split(folder, files, data)
    chosen = _named_as_data({name: files[name] for name in choice.names}, store.options)
    if others := sorted(files.keys() - (chosen | data).keys()):
        warn(
            f"{store.show(path)}: passing over {len(others)} file(s) not named as data, such as {others[0]}. "
            "To read them, give a pattern."
        )
    if not store.options.reader:
        chosen = without_notes(folder._replace(files=chosen), is_data_set=choice.is_data_set)
    # A part comes in the order that `datasets` gives it. The whole is sorted, as its states expect.
    entries = sorted(chosen.values()) if chosen.keys() == data.keys() else chosen.values()
    return Listed(list(entries), store.name(path), folder.text_columns, choice.card_options)


def _named_as_data(files: Files, options: SourceOptions) -> Files:
    """All of them, if none is, or if the user's reader says what data is."""
    if options.reader:
        return files
    data = {name: entry for name, entry in files.items() if format_named(name) or "." not in posixpath.basename(name)}
    if options.format != "text":  # `datasets` never takes it for data either
        data = {name: entry for name, entry in data.items() if posixpath.basename(name) != "config.json"}
    if options.format == "tokens":
        data = {name: entry for name, entry in files.items() if format_named(name) == "tokens"} or data
    return data or files


def _saved_to_disk(folder: Folder) -> list[Entry]:
    """Of a `Dataset` or a `DatasetDict`. `map` leaves its caches beside the data."""
    options, splits = folder.store.options, {""}
    if "dataset_dict.json" in folder.files:
        splits = {posixpath.dirname(name) for name in folder.files if name.endswith("/state.json")}
        if (split := options.split or "train") not in {*splits, ALL}:
            raise ConfigError(f"{folder.shown} has no split '{split}'. {did_you_mean(split, splits)}")
        splits = {split} if split in splits else splits
    elif options.split not in {None, ALL, "train"} and not is_named_as(folder.path, options.split or ""):
        raise ConfigError(f"{folder.shown} holds one data set, with no split '{options.split}'. Remove split.")
    if options.config:
        raise ConfigError(f"{folder.shown} holds one config, as save_to_disk wrote it. Remove config.")
    names = (name for name in sorted(folder.files) if posixpath.dirname(name) in splits)
    return [folder.files[name] for name in names if _SAVED_DATA.search(name)]


def _nothing_at(store: Store, path: str, pattern: bool) -> MissingError:
    if pattern:
        return MissingError(f"{store.show(path)}: no file matches. Check the pattern; ** reaches into subfolders.")
    if not store.remote and os.path.isdir(path):
        return MissingError(f"{path}: the folder holds no data files. Check the path.")
    folder, name = os.path.split(path)
    beside = os.listdir(folder) if not store.remote and os.path.isdir(folder) else []
    hint = did_you_mean(name, beside)
    hint = hint if hint.startswith("Did") else "Check the path; a Hub data set is written hf://datasets/ORG/NAME."
    return MissingError(f"{store.show(path)}: not found, as a file or as a folder. {hint}")


def shared_folder(paths: Sequence[str]) -> str:
    """The deepest folder that holds all of them, with its last slash."""
    first, last = min(paths).split("/")[:-1], max(paths).split("/")[:-1]
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return "".join(f"{folder}/" for folder, _ in shared)


def names_below_root(paths: Sequence[str]) -> list[str]:
    """Each path without the folder that all share, so that a mirror has the same names."""
    start = len(shared_folder(paths))
    return [path[start:] for path in paths]
