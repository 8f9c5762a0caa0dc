"""A folder as it was listed."""

from typing import NamedTuple

from streamdata.sources.stores.base import Entry, Store

Files = dict[str, Entry]  # by their paths below a folder


class Folder(NamedTuple):
    store: Store
    path: str  # ends in a slash
    files: Files
    text_columns: frozenset[str] = frozenset()  # by the schemas of its Delta tables

    @property
    def shown(self) -> str:
        return self.store.show(self.path).rstrip("/")

    def read(self, name: str) -> bytes:
        """The whole file, or nothing if there is none."""
        entry = self.files.get(name)
        return self.store.read(entry, 0, entry.size) if entry else b""
