"""The log of what a loader handed out: a JSONL file for each rank and start, a line for each batch."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from streamdata.core.dense import Dense
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError, DataError, StorageError
from streamdata.transforms.mixing.pace import Pace, Paced

FORMAT_VERSION = 2


def row_hashes(rows: Dense) -> list[str]:
    """Of each row's ids and labels as little-endian int32, padding included."""
    ids, labels = (np.ascontiguousarray(array, dtype="<i4") for array in (rows.fields["input_ids"], rows.labels))
    return [xxhash.xxh3_64_hexdigest(b, seed=xxhash.xxh3_64_intdigest(a)) for a, b in zip(ids, labels, strict=True)]


def describe_insertions(run: Run, written: list[Written]) -> list[dict[str, Any]]:
    described = []
    for placed in written:
        plan = run.plan
        item = int(plan.items[placed.insertion])
        experiment = int(plan.experiment_of[item])
        described.append(
            {
                "row": placed.row,
                "experiment": plan.experiments[experiment].name,
                "item": item - int(plan.first_items[experiment]),
                "repetition": int(plan.repetitions[placed.insertion]),
                "position": placed.position,
                "length": int(plan.lengths[item]),
            }
        )
    return described


def _checksum(entry: dict[str, Any]) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(entry, sort_keys=True).encode())


class AuditLog:
    def __init__(self, folder: Path, run: Run, shard: Shard, epoch: int) -> None:
        self._run, self._shard = run, shard
        started = time.time_ns()
        self._path = folder / f"{started}-rank{shard.rank}-{os.getpid()}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("xb", buffering=0)  # a killed job loses no batch
        except OSError as error:
            raise ConfigError(f"audit: {folder} cannot be written ({error.strerror}). Choose another.") from None
        header = {"streamdata_audit": FORMAT_VERSION, "started": started, "epoch": epoch, **shard.model_dump()}
        pace = {"pace": run.program.pace} if run.program.pace else {}
        self._write(header | {"edition": run.edition.number, "earlier_runs": len(run.earlier_orders), **pace})

    def record(self, first_row: int, rows: Dense, written: list[Written]) -> None:
        """`first_row` is rank 0's first row of this batch, counted within the run."""
        first = self._run.timeline.first_row + first_row + self._shard.rank
        numbers = list(range(first, first + len(rows) * self._shard.world_size, self._shard.world_size))
        self._write(
            {"rows": numbers, "hashes": row_hashes(rows), "insertions": describe_insertions(self._run, written)}
        )

    def _write(self, entry: dict[str, Any]) -> None:
        line, whole = (json.dumps({**entry, "check": _checksum(entry)}) + "\n").encode(), self._file.tell()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            with suppress(OSError), self._file:
                self._file.truncate(whole) if whole else self._path.unlink()
            raise StorageError(
                f"audit: {self._path} cannot be written ({error.strerror}). Make room or choose another folder, "
                "and resume from loader.state_dict(): no batch is lost."
            ) from None

    def close(self) -> None:
        self._file.close()


class AuditFile(NamedTuple):
    path: Path
    header: dict[str, Any]

    @property
    def edition(self) -> int:
        return int(self.header.get("edition", 1))

    @property
    def paced(self) -> Paced | None:
        """How its run spread its caps, which a resume with another length changes."""
        pace = msgspec.convert(self.header.get("pace"), Pace | None)
        return Paced(pace, pace.end) if pace else None

    @property
    def earlier_runs(self) -> int:
        """How many runs its own had continued, one after another."""
        return int(self.header.get("earlier_runs", 0))

    def batches(self) -> Iterator[dict[str, Any] | str]:
        """Each logged batch, or for a line that was altered, what is wrong with it."""
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                entry = _parse(line)
                if entry is None and line.endswith(b"\n"):  # without its end, the job died while writing it
                    yield f"{self.path}, line {number}: the line was altered, as it fails its checksum"
                elif entry is not None and number > 1:
                    yield entry


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
        return entry if entry.pop("check") == _checksum(entry) else None
    except (ValueError, KeyError, AttributeError, TypeError):
        return None


def audit_files(folder: Path) -> list[AuditFile]:
    """The logs in a folder, the earliest start first."""
    files = []
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as lines:
            header = _parse(lines.readline()) or {}
        if header.get("streamdata_audit", 0) > FORMAT_VERSION:
            raise DataError(f"{path}: this audit was written by a newer streamdata. Upgrade to read it.")
        files.append(AuditFile(path, header))
    if not files:
        raise DataError(f"{folder} holds no audit logs. Give the folder that was passed as loader(audit=...).")
    return sorted(files, key=lambda file: file.header.get("started", 0))
