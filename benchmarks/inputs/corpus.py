"""A corpus is FOLDER/{jsonl,zst,parquet}/SOURCE/*: the same records, each with a `text`, in three layouts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from benchmarks.settings import KOREAN, MIN_CHARS, MIN_HANGUL, BenchmarkError

SUFFIXES = {"jsonl": ".jsonl", "zst": ".jsonl.zst", "parquet": ".parquet"}
ROW_GROUP = 1000

_HANGUL = re.compile("[\uac00-\ud7af]+")


def keeps(source: str, text: str) -> bool:
    """The pipeline's filter, for the peers."""
    if len(text) < MIN_CHARS:
        return False
    return source != KOREAN or sum(map(len, _HANGUL.findall(text))) >= MIN_HANGUL * len(text)


@dataclass(frozen=True)
class Corpus:
    root: Path

    @property
    def sources(self) -> list[str]:
        return sorted({file.parent.name for file in self.files()})

    def files(self, source: str = "*", layout: str = "jsonl") -> list[Path]:
        return sorted(self.root.glob(f"{layout}/{source}/*{SUFFIXES[layout]}"))

    def shares(self) -> dict[str, float]:
        """Of each source, by size."""
        sizes = {name: sum(file.stat().st_size for file in self.files(name)) for name in self.sources}
        return {name: size / sum(sizes.values()) for name, size in sizes.items()}

    def texts(self, source: str = "*") -> Iterator[str]:
        for file in self.files(source):
            yield from kept_texts(file)

    def identity(self) -> str:
        listing = [(file.relative_to(self.root).as_posix(), file.stat().st_size) for file in self.files()]
        return xxhash.xxh32_hexdigest(msgspec.json.encode(listing))

    def check(self) -> None:
        if not self.files():
            raise BenchmarkError(
                f"{self.root} is no corpus. It needs jsonl/SOURCE/*.jsonl with a `text` in each record, "
                "and for the cases of those layouts zst/SOURCE/*.jsonl.zst and parquet/SOURCE/*.parquet."
            )


def records(file: Path) -> Iterator[Any]:
    with file.open("rb") as lines:
        yield from map(msgspec.json.decode, lines)


def kept_texts(file: Path) -> list[str]:
    return [record["text"] for record in records(file) if keeps(file.parent.name, record["text"])]


def write_jsonl(file: Path, rows: Iterable[Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as out:
        out.writelines(msgspec.json.encode(row) + b"\n" for row in rows)


def write_layouts(root: Path, source: str, stem: str, rows: Sequence[Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    plain, packed, table = (root / layout / source for layout in SUFFIXES)
    write_jsonl(plain / f"{stem}.jsonl", rows)
    packed.mkdir(parents=True, exist_ok=True)
    (packed / f"{stem}.jsonl.zst").write_bytes(pa.compress((plain / f"{stem}.jsonl").read_bytes(), "zstd", True))
    table.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), table / f"{stem}.parquet", row_group_size=ROW_GROUP)
