"""From paths, patterns and folders to a list of files in a fixed order."""

import os
import posixpath
import re
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

from fsspec.utils import glob_translate

from streamdata.core.errors import ConfigError, DataError, StorageError, did_you_mean
from streamdata.core.log import warn
from streamdata.core.per_process import importing
from streamdata.sources.formats.names import COMPRESSED, format_named, is_clutter, mixed_formats
from streamdata.sources.formats.shard_indexes import require_indexed_shards
from streamdata.sources.formats.sidecars import sidecars_among
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.answers import Answers
from streamdata.sources.stores.base import Entry, Store
from streamdata.sources.stores.local import BROKEN_LINK, LocalStore
from streamdata.sources.stores.retry import DeniedError, MissingError

_WILDCARD = re.compile(r"[*?\[]")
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
        from streamdata.sources.stores.hub import HubStore
        from streamdata.sources.stores.hub_api import HubPath

    location = HubPath.parse(path)
    store = HubStore(options, location, commits.get(location.repo), answers)
    if store.commit:
        commits[location.repo] = store.commit
    return store


def list_files(store: Store, path: str) -> list[Entry]:
    """The file at `path`, or those that it matches as a pattern, or the data files in it as a folder, by name."""
    pattern = _WILDCARD.search(path) is not None and scheme_of(path) not in {"http", "https"}
    files: list[Entry] = []
    denied: DeniedError | None = None
    if "*" not in path or not pattern:  # `data[1].jsonl` is more often a name than a pattern
        try:
            entry = store.stat(path)
        except DeniedError as error:  # a policy may allow a folder's listing and refuse its bare name
            entry, denied = None, error
            if scheme_of(path) not in {"s3", "s3a"}:
                raise
        files = [entry] if entry else _in_folder(store, path.rstrip("/") + "/")
    if not (files or pattern or denied) and store.options.format == "tokens":  # Megatron names a shard by its prefix
        files = list(filter(None, [store.stat(f"{path}.bin")]))
    if not files and pattern:
        files = _matching(store, path)
    if not files:
        raise denied or _nothing_at(store, path, pattern)
    if broken := next((entry for entry in files if entry.size == BROKEN_LINK), None):
        raise MissingError(f"{broken.path} is a link to a file that is missing. Mend the link, or remove it.")
    _report_empty(store, sorted(entry.path for entry in files if entry.size == 0))
    return sorted(files)


def _report_empty(store: Store, paths: list[str]) -> None:
    """An empty file is in no lane's share, so no reader would ever see it."""
    for shown in map(store.show, paths):
        if format_named(shown) in {"parquet", "arrow", "zip", "webdataset"} or COMPRESSED.search(shown):
            raise DataError(f"{shown} is empty, which no whole file of its kind is. Fetch it again, or remove it.")
    if paths:
        warn(f"{len(paths)} file(s) are empty, such as {store.show(paths[0])}.")


def _matching(store: Store, pattern: str) -> list[Entry]:
    prefix = _literal_prefix(store, pattern)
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
    return [entry for name, entry in found.items() if exact.match(name)]


def _without_clutter(files: dict[str, Entry]) -> dict[str, Entry]:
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


def _in_folder(store: Store, folder: str) -> list[Entry]:
    files = {entry.path.removeprefix(folder): entry for entry in store.walk(folder, None)}
    if "dataset_dict.json" in files:
        splits = {posixpath.dirname(name) for name in files if name.endswith("/state.json")}
        split = store.options.split or "train"
        if split not in splits:
            raise ConfigError(f"{store.show(folder)} has no split '{split}'. {did_you_mean(split, splits)}")
        files = {name.removeprefix(f"{split}/"): entry for name, entry in files.items() if name.startswith(f"{split}/")}
    if "state.json" in files and "dataset_info.json" in files:  # save_to_disk; `map` leaves its caches beside the data
        return [entry for name, entry in files.items() if re.fullmatch(r"data-\d+-of-\d+\.arrow|dataset\.arrow", name)]
    if "_INCOMPLETE" in files:
        raise StorageError(f"{store.show(folder)} holds an export that did not finish. Run it again with --overwrite.")
    require_indexed_shards(store, files)
    kept = _without_clutter(files)
    kept = {name: kept[name] for name in kept.keys() - sidecars_among(kept, store.options)}
    data = {name: entry for name, entry in kept.items() if format_named(name) or "." not in posixpath.basename(name)}
    if store.options.format == "tokens":
        data = {name: entry for name, entry in kept.items() if format_named(name) == "tokens"} or data
    if data and (others := sorted(kept.keys() - data.keys() - sidecars_among(kept, store.options))):
        warn(
            f"{store.show(folder)}: passing over {len(others)} file(s) not named as data, such as {others[0]}. "
            "To read them, give a pattern."
        )
    if mixed := mixed_formats(sorted(data)):
        warn(f"{store.show(folder)}: {mixed} To choose among them, give a pattern.")
    return list((data or kept).values())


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


def names_below_root(paths: Sequence[str]) -> list[str]:
    """Each path without the folder that all share, so that a mirror has the same names."""
    first, last = min(paths).split("/")[:-1], max(paths).split("/")[:-1]
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    start = sum(len(folder) + 1 for folder, _ in shared)
    return [path[start:] for path in paths]
