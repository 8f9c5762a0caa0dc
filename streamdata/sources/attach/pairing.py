"""Finds the attached file of each of a source's files: it has the same path below its folder, less the extensions."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import quote

from streamdata.sources.formats.names import COMPRESSED, format_named, is_clutter
from streamdata.sources.listing import Listed, list_files, scheme_of, shared_folder
from streamdata.sources.stores.base import Entry, Store
from streamdata.sources.stores.retry import DeniedError, MissingError
from streamdata.support.errors import ConfigError
from streamdata.support.prefetch import flat_ahead

File = tuple[Store, Entry]

_TAG = re.compile(r"(\.[A-Za-z]\w*|__\w+)$")  # as in X.signals.json.gz and X__choice.npy
_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")
_ENDINGS_ON_THE_WEB = (  # {} is the ending of the source's file
    *("{}", ".signals{}", ".jsonl.gz", ".jsonl", ".parquet"),
    *(".npy", "__choice.npy", "__logits.npy", "__rounded.npy"),
)
_LOOKUPS_AT_ONCE = 16


def list_attached(store: Store, path: str) -> Listed:
    """All files of a folder, as splits and cards play no part here; or else a file or a pattern's matches."""
    folder = path.rstrip("/") + "/"
    if "*" not in path and scheme_of(path) not in {"http", "https"}:
        entries = [entry for entry in store.walk(folder, None) if not is_clutter(entry.path.removeprefix(folder))]
        if entries := [entry for entry in entries if entry.size >= 0]:  # a broken link is a missing file
            return Listed(entries, store.name(folder))
    return list_files(store, path)


def is_web_folder(path: str) -> bool:
    return scheme_of(path) in {"http", "https"} and "?" not in path and (path[-1] == "/" or not format_named(path))


def paired(name: str, files: Sequence[File], top: str, offered: Sequence[File], folder: str) -> list[File]:
    """For each of `files`, which lie below `top`, its partner among `offered`, which lie below `folder`."""
    paths = [_path(file) for file in files]
    own_paths, by_stem, by_untagged = set(paths), defaultdict(list), defaultdict(list)
    for file in (file for file in offered if _path(file) not in own_paths):
        by_stem[stem := _stem(_path(file).removeprefix(folder))].append(file)
        by_untagged[_TAG.sub("", stem)].append(file)

    def stem_of(path: str) -> str:
        """An ending that we do not know may be a format, as in a.warc, or a part of the name, as in wiki.en."""
        stem = _stem(path)
        settled = stem in by_stem or stem in by_untagged or format_named(COMPRESSED.sub("", path))
        return stem if settled else _EXTENSION.sub("", stem)

    def candidates_below(root: str) -> list[list[File]]:
        stems = [stem_of(path.removeprefix(root)) for path in paths]
        taken = {_path(file) for stem in stems for file in by_stem.get(stem, ())}
        return [by_stem.get(s) or [f for f in by_untagged.get(s, ()) if _path(f) not in taken] for s in stems]

    root, candidates = top, candidates_below(top)
    for above in _folders_from(top)[1:]:  # the source may be a part of what the attached folder covers
        if all(candidates):
            break
        if sum(map(bool, others := candidates_below(above))) > sum(map(bool, candidates)):
            root, candidates = above, others
    for path, fitting in zip(paths, candidates, strict=True):
        if not fitting and own_paths.issuperset(map(_path, offered)):
            raise ConfigError(
                f"attach '{name}': the files in {folder} are the source's own. Give the source a pattern that leaves "
                "the attached files out."
            )
        if not fitting:
            raise _missing(name, path, folder + stem_of(path.removeprefix(root)), candidates.count([]))
        if len(fitting) > 1:
            first, second = sorted(map(_path, fitting))[:2]
            raise ConfigError(
                f"attach '{name}': both {first} and {second} fit {path}. Give a pattern that matches one kind of them."
            )
    partners, served = [fitting[0] for fitting in candidates], dict[str, str]()
    for path, partner in zip(paths, map(_path, partners), strict=True):
        if (earlier := served.setdefault(partner, path)) != path:
            raise ConfigError(
                f"attach '{name}': {partner} fits both {earlier} and {path}. Give those names that differ in more "
                "than their extensions, or leave one out of the source."
            )
    return partners


def paired_on_the_web(name: str, files: Sequence[File], top: str, store: Store, folder: str) -> list[Entry]:
    """HTTP has no listings, so the usual names are tried for the first file, and the others follow its example."""
    paths, folder = [_path(file) for file in files], folder.rstrip("/") + "/"

    def address(path: str, root: str, ending: str) -> str:
        stem = _stem(below := path.removeprefix(root))
        return folder + quote(stem + ending.format(below.removeprefix(stem)), safe="/=")

    def look_up(url: str) -> Iterator[Entry | None]:
        entry = None
        with suppress(MissingError, DeniedError):  # a bucket that may not be listed denies what it does not have
            entry = store.stat(url)
        yield entry

    forms = [(root, ending) for root in _folders_from(top) for ending in _ENDINGS_ON_THE_WEB]
    if (form := next((form for form in forms if next(look_up(address(paths[0], *form)))), None)) is None:
        raise MissingError(
            f"attach '{name}': {paths[0]} has no attached file under a usual name, such as "
            f"{store.show(address(paths[0], *forms[0]))}, or access is denied. Give a list of the attached files' URLs."
        )
    urls = [address(path, *form) for path in paths]
    entries = list(flat_ahead(look_up, urls, _LOOKUPS_AT_ONCE))
    if None in entries:
        first = entries.index(None)
        raise _missing(name, paths[first], _stem(store.show(urls[first])), entries.count(None))
    return list(filter(None, entries))


def folder_of(files: Sequence[File]) -> str:
    return shared_folder([_path(file) for file in files])


def _missing(name: str, path: str, stem: str, count: int) -> MissingError:
    others = f", and so are those of {count - 1:,} more" if count > 1 else ""
    return MissingError(
        f"attach '{name}': the attached file of {path} is missing{others}. It would be {stem} with any extension. "
        "Add it, or leave that file out of the source."
    )


def _path(file: File) -> str:
    store, entry = file
    return store.name(entry.path).partition("?")[0] if store.remote else entry.path


def _stem(path: str) -> str:
    plain = COMPRESSED.sub("", path)
    return posixpath.splitext(plain)[0] if format_named(plain) else plain


def _folders_from(folder: str) -> list[str]:
    """It and those above it."""
    parts = folder.split("/")[:-1]
    return ["/".join(parts[:depth]) + "/" for depth in range(len(parts), 2 * ("://" in folder), -1)] or [folder]
