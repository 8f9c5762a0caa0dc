"""What a file's name says about it."""

import posixpath
import re
from collections.abc import Iterable

COMPRESSED = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz))+$", re.IGNORECASE)
LITDATA_CHUNK = re.compile(r"chunk-\d+-\d+(\.[\w:]+)?\.bin")
SHARD_INDEX = "index.json"  # of MDS shards and of LitData chunks

_BY_EXTENSION = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "ldjson"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("tar", "tgz"), "webdataset"),
    **dict.fromkeys(("npy", "bin", "ds"), "tokens"),
    **{name: name for name in ("json", "csv", "tsv", "zip", "xml", "mds")},
}
_CLUTTER = re.compile(
    r"(^|/)(\.|__MACOSX/|~\$|_(SUCCESS|INCOMPLETE|(common_)?metadata$|temporary/|started_|committed_))"
    r"|(^|/)(README|LICEN[CS]E)(\.(md|txt|rst))?$|(^|/)(dataset_(infos?|dict)\.json|Thumbs\.db|desktop\.ini)$|~$",
    re.IGNORECASE,
)


def format_named(name: str) -> str | None:
    if name.endswith((".mds.br", ".mds.snappy")):
        return "mds"
    plain = COMPRESSED.sub("", name)
    extension = posixpath.splitext(plain)[1][1:].lower()
    return _BY_EXTENSION.get(extension, "compressed" if plain != name else None)


def holds_many_records(name: str) -> bool:
    """Whether it is named as a format that is never just one value, as a text or a JSON file can be."""
    return format_named(name) in {"jsonl", "csv", "tsv", "parquet", "arrow", "mds"}


def mixed_formats(names: Iterable[str]) -> str | None:
    """A sentence on files that are named as different formats, which is often data beside notes about it."""
    examples = {named.replace("jsonl", "json"): name for name in names if (named := format_named(name))}
    examples.pop("compressed", None)
    shown = " and ".join(sorted(examples.values())[:2])
    return f"files of several formats are all read as data, such as {shown}." if len(examples) > 1 else None


def is_clutter(name: str) -> bool:
    """Whether this is something that tools leave beside data: hidden files, markers, a read-me, a backup."""
    return _CLUTTER.search(name) is not None
