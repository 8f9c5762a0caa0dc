"""The folders of a Hub repository, listed as they are needed and in few requests. It may have millions of files."""

import posixpath
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from huggingface_hub import cached_assets_path

from streamdata.support.processes import PerProcess

FOLDER = -1  # in place of a size
_PAGE = 1000  # entries in one reply


class Node(NamedTuple):
    path: str
    size: int
    version: str = ""


def _lock() -> threading.Lock:
    return threading.Lock()


class Tree:
    def __init__(self, list_folder: Callable[[str, bool], list[Node]]) -> None:
        self._list_folder = list_folder  # and, if asked, all below it
        self._folders: dict[str, dict[str, Node]] = {}
        self._changing = PerProcess(_lock)

    def children(self, folder: str) -> dict[str, Node]:
        with self._changing.get():
            if folder not in self._folders:
                self._add(folder, recursive=False)
            return self._folders[folder]

    def below(self, folder: str) -> list[Node]:
        """All at any depth. What is known is not listed again, unless going round it would take more requests."""
        inside = posixpath.join(folder, "")
        with self._changing.get():
            pages = sum(len(nodes) for name, nodes in self._folders.items() if f"{name}/".startswith(inside)) // _PAGE
            if pages and folder not in self._folders:
                self._add(folder, recursive=False)
            gaps = [
                n.path for n in self._walk(Node(folder, FOLDER)) if n.size == FOLDER and n.path not in self._folders
            ]
            for gap in gaps if len(gaps) <= 1 + pages else [folder]:
                self._add(gap, recursive=True)
            return list(self._walk(Node(folder, FOLDER)))

    def _walk(self, node: Node) -> Iterator[Node]:
        yield node
        for child in self._folders.get(node.path, {}).values() if node.size == FOLDER else ():
            yield from self._walk(child)

    def _add(self, folder: str, *, recursive: bool) -> None:
        found: dict[str, dict[str, Node]] = {folder: {}}
        for node in self._list_folder(folder, recursive):
            if recursive and node.size == FOLDER:
                found.setdefault(node.path, {})
            # A bucket lists by prefix, and leaves out the folders on the way to a file.
            while node.path.startswith(posixpath.join(folder, "")) and node.path != folder:
                parent = node.path.rpartition("/")[0]
                found.setdefault(parent, {})[node.path + "/" * (node.size == FOLDER)] = node
                node = Node(parent, FOLDER)
        self._folders |= found


def cached(repo: str, commit: str, name: str, make: Callable[[], list[Node]]) -> list[Node]:
    """A listing, kept in the Hugging Face cache. A commit never changes, so it holds for good."""
    try:
        path = cached_assets_path("streamdata", repo, commit) / f"{name}.json"
    except (OSError, ValueError):  # a cache that may not be written costs only requests
        return make()
    with suppress(OSError, ValueError):  # also one that is half written
        return msgspec.json.decode(path.read_bytes(), type=list[Node])
    nodes = make()
    with suppress(OSError):
        path.write_bytes(msgspec.json.encode(nodes))
    return nodes
