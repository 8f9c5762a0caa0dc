"""A corpus is FOLDER/{jsonl,parquet}/SOURCE/*: the same records, each with an `id` and a `text`, in two layouts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from benchmarks.settings import MIN_CHARS, BenchmarkError, Figures

LAYOUTS = "jsonl", "parquet"
ROW_GROUP = 1000


@dataclass(frozen=True)
class Corpus:
    root: Path

    @property
    def sources(self) -> list[str]:
        return sorted({file.parent.name for file in self.files()})

    def files(self, source: str = "*", layout: str = "jsonl") -> list[Path]:
        return sorted(self.root.glob(f"{layout}/{source}/*.{layout}"))

    def texts(self) -> Iterator[str]:
        for file in self.files():
            yield from kept_texts(file)

    @cached_property
    def identity(self) -> str:
        """A digest of the names and bytes of the JSONL files."""
        digest = xxhash.xxh3_64()
        for file in self.files():
            digest.update(file.relative_to(self.root).as_posix().encode())
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def description(self) -> Figures:
        sizes = [file.stat().st_size for file in self.files()]
        return {"identity": self.identity, "files": len(sizes), "mb": round(sum(sizes) / 1e6)}

    def check(self) -> None:
        if not self.files():
            raise BenchmarkError(
                f"{self.root} is no corpus. It needs jsonl/SOURCE/*.jsonl with an `id` and a `text` in each record, "
                "and for the case of Parquet the same records as parquet/SOURCE/*.parquet."
            )


def records(file: Path) -> Iterator[Any]:
    with file.open("rb") as lines:
        yield from map(msgspec.json.decode, lines)


def kept_texts(file: Path) -> list[str]:
    return [record["text"] for record in records(file) if len(record["text"]) >= MIN_CHARS]


def write_jsonl(file: Path, rows: Iterable[Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as out:
        out.writelines(msgspec.json.encode(row) + b"\n" for row in rows)


def write_layouts(root: Path, source: str, stem: str, rows: Sequence[Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    write_jsonl(root / "jsonl" / source / f"{stem}.jsonl", rows)
    (folder := root / "parquet" / source).mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / f"{stem}.parquet", row_group_size=ROW_GROUP)
