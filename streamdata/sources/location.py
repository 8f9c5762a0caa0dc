"""What the user pointed at, listed once and then kept."""

import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, cast

from streamdata.sources.attach.pairing import File, folder_of, is_web_folder, list_attached, paired, paired_on_the_web
from streamdata.sources.attach.rows import AttachedOptions
from streamdata.sources.catalog import Catalog, FileCatalog
from streamdata.sources.custom.generator import GeneratorCatalog
from streamdata.sources.custom.indexed import IndexedCatalog
from streamdata.sources.dataset_objects import IterableCatalog, TableCatalog
from streamdata.sources.folders.partitioned import PartitionRoot
from streamdata.sources.formats.base import Reading
from streamdata.sources.job_listing import answers_in_job
from streamdata.sources.listing import Listed, absolute, expanded, list_files, scheme_of, shared_folder, store_for
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.answers import Answered, Answers
from streamdata.sources.stores.base import Store
from streamdata.support.errors import ConfigError
from streamdata.support.options import OptionError
from streamdata.support.prefetch import flat_ahead
from streamdata.support.processes import importing
from streamdata.support.redaction import redact
from streamdata.support.user_code import name_of

_LOOKUPS_AT_ONCE = 16
# A path on disk may lead to another copy on each node, with other modification times.
_SAME_FOR_ALL_RANKS = {"s3", "s3a", "hf", "http", "https", "gs", "gcs", "az", "abfs", "abfss"}
_OF_FILES = {"config", "split", "revision", "filters"}
_OF_FORMATS = {"members", "sample_by", "encoding", "delimiter", "quoting", "skip_rows"}
_ENDPOINT_VARIABLES = ("HF_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "STORAGE_EMULATOR_HOST")


class Location:
    def __init__(self, data: Any, reading: Reading, commits: dict[str, str] | None = None) -> None:
        if attach := {name: _as_paths(paths) for name, paths in sorted(reading.options.attach.items())}:
            reading = reading._replace(options=reading.options.model_copy(update={"attach": attach}))
        self._given, self._attached_paths = reading, attach
        self.reading = reading  # a data set's card may add to it, once listed
        self.commits = dict(commits or {})  # of the Hub repositories, once listed
        self._dataset = _as_dataset(data, reading.options.split)
        self._table = data if self._dataset is None and _has_indexed_records(data) else None
        self._generate = data if self._dataset is None and self._table is None and callable(data) else None
        self._paths = _as_paths(data) if self._dataset is self._table is self._generate is None else []
        self._refuse_unused_options(reading.options)
        self._catalog: Catalog | None = None

    def _refuse_unused_options(self, options: SourceOptions) -> None:
        unused = {"shards"} if self._generate is None else set()
        if not self._paths:
            unused |= {"reader", "attach"} | (_OF_FILES if self._dataset is None else set())
        if self.function or self._table is not None:
            unused |= _OF_FORMATS | ({"format"} if options.format != "tokens" else set())
        defaults = SourceOptions()
        if name := next((name for name in sorted(unused) if getattr(options, name) != getattr(defaults, name)), None):
            meant_for = "a function that generates records" if name == "shards" else "files"
            meant_for += " that are read without a reader" * bool(self._paths and name != "shards")
            raise OptionError("source", [((name,), f"this is for {meant_for}. Remove it.")])

    @property
    def function(self) -> Any:
        """The user's, if one makes the records."""
        return self._generate or self._given.options.reader

    def at_commits(self, commits: dict[str, str]) -> "Location":
        """The same Hub repositories as they were at these commits."""
        wanted = {repo: commits.get(repo, commit) for repo, commit in self.commits.items()}
        return self if wanted == self.commits else Location(self._paths, self._given, wanted)

    def __str__(self) -> str:
        if not self._paths:
            return name_of(next(data for data in (self._dataset, self._table, self._generate) if data is not None))
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        return redact(self._paths[0]) + more

    @property
    def sized(self) -> bool:
        """Files always are, so they need no listing to tell."""
        files = bool(self._paths) and not any(map(_is_hub_dataset, self._paths))
        return files or self.catalog.sized

    @cached_property
    def identity(self) -> str:
        return self.catalog.identity()

    @cached_property
    def identities(self) -> dict[str, str]:
        attached = self.catalog.attached_identities()
        return {"files": self.identity} | {f"attach.{name}": identity for name, identity in attached.items()}

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:  # Python 3.11's cached_property would list one source at a time
            self._catalog = self._list()
        return self._catalog

    def _list(self) -> Catalog:
        if self._dataset is not None:
            indexed = hasattr(self._dataset, "__len__")
            return TableCatalog(self._dataset) if indexed else IterableCatalog(self._dataset)
        if self._table is not None:
            return IndexedCatalog(self._table)
        if self._generate is not None:
            return GeneratorCatalog(self._generate, self.reading.options.shards)
        paths = chain(self._paths, *self._attached_paths.values())
        if not any(scheme_of(path) in _SAME_FOR_ALL_RANKS for path in paths):
            return self._list_files(Answers())
        options, endpoints = self.reading.options, [os.environ.get(name) for name in _ENDPOINT_VARIABLES]
        source = repr((self._paths, self.commits, options, options.storage_options, endpoints))
        machine = socket.gethostname() if re.search(r"localhost|//127\.|\[::1]", source) else ""
        with answers_in_job(source, machine) as answers:
            return self._list_files(answers)

    def _list_files(self, answers: Answers) -> Catalog:
        options, paths = self.reading.options, [path for given in self._paths for path in expanded(given)]
        roots = [_root_of(path) for path in paths]
        _refuse_two_revisions([*roots, *map(_root_of, chain(*self._attached_paths.values()))])
        stores: dict[str, Store] = {}
        for path, root in zip(paths, roots, strict=True):
            if _is_hub_dataset(path) and len(paths) > 1:
                raise ConfigError(f"{self}: a Hub data set cannot be part of a list. Make it a source, and interleave.")
            stores[root] = stores.get(root) or store_for(path, options, self.commits, answers)
            if _is_hub_dataset(path):
                return self._with_attached(self._hub_dataset(stores[root]), None, answers)
            if options.revision and scheme_of(path) != "hf":
                raise ConfigError(f"{self}: revision belongs to hf://datasets/ORG/NAME. Remove it.")
        listings = _listings(list_files, paths, [stores[root] for root in roots], answers)
        self._apply_cards(listings)
        files = [(stores[root], entry) for root, one in zip(roots, listings, strict=True) for entry in one.files]
        top = shared_folder([listing.folder for listing in listings])
        text_columns = {name for listing in listings for name in listing.text_columns}
        return self._with_attached(FileCatalog(files, self.reading, PartitionRoot(top, text_columns)), top, answers)

    def _with_attached(self, catalog: Catalog, top: str | None, answers: Answers) -> Catalog:
        for name, given in self._attached_paths.items():
            if not isinstance(catalog, FileCatalog):
                raise ConfigError(f"{self}: attach pairs files. Name those of this data set with a pattern.")
            paths = [path for pattern in given for path in expanded(pattern)]
            catalog.attach(name, self._partners(name, paths, catalog.files, top or folder_of(catalog.files), answers))
        return catalog

    def _partners(self, name: str, paths: list[str], files: list[File], top: str, answers: Answers) -> list[File]:
        options, roots = AttachedOptions(**self.reading.options.access()), [_root_of(path) for path in paths]
        examples = dict(zip(roots, paths, strict=True))
        by_root = {root: store_for(path, options, self.commits, answers) for root, path in examples.items()}
        stores = [by_root[root] for root in roots]
        if len(paths) == 1 and is_web_folder(paths[0]):
            entries = paired_on_the_web(name, files, top, Answered(stores[0], answers), paths[0])
            return [(stores[0], entry) for entry in entries]
        listings = _listings(list_attached, paths, stores, answers)
        offered = [(store, entry) for store, listed in zip(stores, listings, strict=True) for entry in listed.files]
        if len(files) == len(offered) == 1 and paths == [offered[0][1].path]:
            return offered  # one file for one file, whatever their names
        return paired(name, files, top, offered, shared_folder([listing.folder for listing in listings]))

    def _apply_cards(self, listings: list[Listed]) -> None:
        if any(listing.card_options != listings[0].card_options for listing in listings):
            raise ConfigError(
                f"{self}: their cards read the files in different ways. Make each a source, and interleave."
            )
        if from_card := listings[0].card_options:
            from streamdata.sources.folders.cards import completed

            self.reading = self._given._replace(options=completed(self._given.options, dict(from_card), str(self)))

    def _hub_dataset(self, store: Store) -> Catalog:
        with importing.get():
            from streamdata.sources.hub import data_set as hub_datasets
            from streamdata.sources.hub.store import HubStore

        if self._given.options.reader:
            raise ConfigError(f"{self}: a reader takes files. Name those of this data set with a pattern.")
        catalog, self.reading = hub_datasets.resolve(cast(HubStore, store), self._given)
        return catalog


def _listings(
    list_one: Callable[[Store, str], Listed], paths: list[str], stores: list[Store], answers: Answers
) -> list[Listed]:
    def listed(i: int) -> Iterator[Listed]:
        shared = scheme_of(paths[i]) in _SAME_FOR_ALL_RANKS - {"hf"}  # the Hub's store has the answers already
        yield list_one(Answered(stores[i], answers) if shared else stores[i], paths[i])

    # Each URL costs a round trip, except on the Hub, where a folder is listed once.
    slow = len(paths) > 1 and all(scheme_of(path) not in {"file", "hf"} for path in paths)
    return list(flat_ahead(listed, range(len(paths)), _LOOKUPS_AT_ONCE * slow))


def _refuse_two_revisions(roots: list[str]) -> None:
    """A state keeps one commit for each repository of a source."""
    seen: dict[str, str] = {}
    for root in roots:
        if root.startswith("hf://") and (first := seen.setdefault(root.partition("@")[0], root)) != root:
            raise ConfigError(
                f"{first} and {root} are in one source. Make each revision a source, and interleave; "
                "attached files take the revision of their source."
            )


def _is_hub_dataset(path: str) -> bool:
    return path.startswith("hf://datasets/") and _root_of(path) == path.rstrip("/")


def _root_of(path: str) -> str:
    """The part of a path that decides its store."""
    if scheme_of(path) == "hf":
        with importing.get():
            from streamdata.sources.hub.api import HubPath

        return HubPath.parse(path).root
    return "" if scheme_of(path) == "file" else "/".join(path.split("/")[:3])


def _as_dataset(data: Any, split: str | None) -> Any:
    datasets = sys.modules.get("datasets")  # if it was never imported, `data` is none of its objects
    if datasets is None:
        return None
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        if split not in data:
            raise ConfigError(f"source: this object has several splits. Pass split= as one of: {', '.join(data)}.")
        return data[split]
    return data if isinstance(data, datasets.Dataset | datasets.IterableDataset) else None


def _has_indexed_records(data: Any) -> bool:
    """A list of paths has indices too."""
    if isinstance(data, str | bytes | type) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return False
    if hasattr(data, "iloc") or hasattr(data, "column_names") or (isinstance(data, Mapping) and 0 not in data):
        raise ConfigError(
            f"source: the indices of a {type(data).__name__} give no records. Give a list of dicts, as "
            'to_dict("records") or to_pylist() make it, or a datasets Dataset.'
        )
    if type(data) in {list, tuple}:
        return bool(data) and isinstance(data[0], Mapping)
    return not (isinstance(data, Sequence) and len(data) and isinstance(data[0], str | os.PathLike))


def _as_paths(data: Any) -> list[str]:
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(paths, Sequence) or not paths or not all(p and isinstance(p, str | os.PathLike) for p in paths):
        raise ConfigError(
            "source takes a path, a pattern, a URL or a list of those; a datasets Dataset or IterableDataset; dicts in "
            "a list or another object with __len__ and __getitem__; or a function that yields dicts. "
            "An iterator cannot be read twice, so give the function that makes it."
        )
    return [absolute(os.fspath(path)) for path in paths]
