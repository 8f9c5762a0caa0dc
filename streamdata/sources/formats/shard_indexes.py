"""Compares a folder of MDS shards or LitData chunks with its `index.json`, to notice a download that stopped."""

import posixpath
from collections.abc import Mapping

import msgspec

from streamdata.sources.formats.names import SHARD_INDEX
from streamdata.sources.formats.sidecars import is_indexed_shard
from streamdata.sources.stores.base import Entry, Store
from streamdata.support.errors import DataError


class _File(msgspec.Struct):
    basename: str


class _Shard(msgspec.Struct):
    raw_data: _File
    zip_data: _File | None = None


class _Chunk(msgspec.Struct):
    filename: str


class _Index(msgspec.Struct):
    shards: list[_Shard] = []
    chunks: list[_Chunk] = []


def require_indexed_shards(store: Store, files: Mapping[str, Entry]) -> None:
    """`files` are all that a folder holds, by their paths below it."""
    folders = {posixpath.dirname(name) for name in files if is_indexed_shard(posixpath.basename(name))}
    for folder in sorted({"", *folders} if folders else ()):
        if (entry := files.get(posixpath.join(folder, SHARD_INDEX))) is None:
            continue
        try:
            index = msgspec.json.decode(store.read(entry, 0, entry.size), type=_Index)
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise DataError(f"{store.show(entry.path)} is damaged ({error}). Fetch it again.") from None
        forms = [(shard.raw_data.basename, (shard.zip_data or shard.raw_data).basename) for shard in index.shards]
        forms += [(chunk.filename.replace(".zstd.", "."), chunk.filename) for chunk in index.chunks]
        missing = [names[1] for names in forms if not any(posixpath.join(folder, name) in files for name in names)]
        if missing:
            raise DataError(
                f"{store.show(entry.path)} lists {len(missing)} shard(s) that are missing, such as {missing[0]}. "
                "Fetch them or, to read only those that are there, give a pattern."
            )
        if not folder and len(forms) >= sum(is_indexed_shard(posixpath.basename(name)) for name in files):
            return  # a merged index covers the folders below it
