"""The plan as a table that people keep: a row for each insertion."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from streamdata.core.ragged import unpacked_numbers
from streamdata.insertion.orders import Delivered
from streamdata.insertion.plan import Plan, overlaps
from streamdata.support.errors import ConfigError, DataError, first_line
from streamdata.support.whole_files import whole_file

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT_VERSION = 1
_VERSION_KEY = b"streamdata.ledger"
_ROWS_AT_ONCE = 1 << 18
_LIKE_A_FORMULA = re.compile(r"^(?=\s*[=+\-@']|[\t\r])")


def _schema(ids: "pa.Array | None" = None) -> "pa.Schema":
    """Readers take columns by name and pass over others, so `id` needs no new version."""
    import pyarrow as pa

    numbers = dict.fromkeys(("item", "line", "repetition", "position", "length", "step"), pa.int64())
    columns = {"experiment": pa.string(), **numbers, "hash": pa.string(), "placement": pa.string()}
    columns |= {"overlap": pa.bool_()} | ({} if ids is None else {"id": ids.type})
    return pa.schema(columns, metadata={_VERSION_KEY: str(FORMAT_VERSION)})


class Ledger:
    """Where every insertion goes, in order of position, those of earlier runs too. Iterating gives a dict each."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __len__(self) -> int:
        return len(self._plan) + sum(len(earlier.placed.items) for earlier in self._plan.delivered)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for part in self._parts():
            yield from part.to_pylist()

    def __repr__(self) -> str:
        return f"<Ledger of {len(self):,} insertions from {len(self._plan.experiments)} experiment(s)>"

    def to_arrow(self) -> "pa.Table":
        import pyarrow as pa

        return pa.Table.from_batches(self._parts(), _schema(self._ids()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as Parquet, CSV or JSONL, by the file's extension. The file appears whole or not at all."""
        import pyarrow.csv
        import pyarrow.parquet

        target = Path(path)
        kind = _kind_of(target)
        if os.path.isfile(target) and target.stat().st_size and not _looks_like_a_ledger(target, kind):
            raise ConfigError(f"{target} exists and is not a ledger, so it is left as it is. Choose another name.")
        with whole_file(target) as file:
            if kind == ".jsonl":
                file.writelines(msgspec.json.encode(row) + b"\n" for row in self)
                return
            writer = pyarrow.csv.CSVWriter if kind == ".csv" else pyarrow.parquet.ParquetWriter
            with writer(file, _schema(self._ids())) as table:
                for part in self._parts(for_spreadsheets=kind == ".csv"):
                    table.write_batch(part)

    def _ids(self, *, for_spreadsheets: bool = False) -> "pa.Array | None":
        """Of each item: numbers if all are, and otherwise text."""
        import pyarrow as pa

        if (ids := self._plan.ids) is None:
            return None
        if not any(isinstance(one, str) for one in ids):
            return pa.array(ids, pa.int64())
        escape = "'" if for_spreadsheets else ""
        return pa.array([None if one is None else _LIKE_A_FORMULA.sub(escape, str(one)) for one in ids], pa.string())

    def _parts(self, *, for_spreadsheets: bool = False) -> Iterator["pa.RecordBatch"]:
        import pyarrow as pa

        plan, timeline = self._plan, self._plan.timeline
        names = [_LIKE_A_FORMULA.sub("'", e.name) if for_spreadsheets else e.name for e in plan.experiments]
        # The prefix keeps a spreadsheet from taking a hash for a number.
        hashes = pa.array([f"x{digest:016x}" for digest in plan.hashes.tolist()], pa.string())
        ids = self._ids(for_spreadsheets=for_spreadsheets)
        if earlier := [self._earlier_part(one, hashes, ids, for_spreadsheets) for one in plan.delivered]:
            table = pa.Table.from_batches(earlier).sort_by("position")
            starts, column = table["position"].to_numpy(), table.column_names.index("overlap")
            marks = pa.array(overlaps(starts, starts + table["length"].to_numpy()))
            yield from table.set_column(column, "overlap", marks).to_batches(_ROWS_AT_ONCE)
        for start in range(0, len(plan), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            items, positions = plan.items[part], plan.positions[part]
            experiments = plan.experiment_of[items]
            columns = [
                pa.array(names, pa.string()).take(experiments),
                items - plan.first_items[experiments],
                plan.lines[items],
                plan.repetitions[part].astype(np.int64),
                positions,
                plan.lengths[items],
                timeline.steps_at(positions) if timeline.end_step is not None else pa.nulls(len(items), pa.int64()),
                hashes.take(items),
                pa.array(["overwrite", "boundary"]).take(plan.at_boundary[items].astype(np.int8)),
                plan.overlapping[part],
                *([] if ids is None else [ids.take(items)]),
            ]
            yield pa.record_batch(columns, schema=_schema(ids))

    def _earlier_part(
        self, earlier: Delivered, hashes: "pa.Array", ids: "pa.Array | None", for_spreadsheets: bool
    ) -> "pa.RecordBatch":
        """What only the experiment's file can tell is left empty where the run no longer has that as it was."""
        import pyarrow as pa

        plan, (_, timeline, order, (positions, items, repetitions)) = self._plan, earlier
        index = next((i for i, now in enumerate(plan.orders.orders) if now.name == order.name), None)
        same_tokens = index is not None and plan.orders.orders[index].tokens_digest == order.tokens_digest
        in_plan = pa.nulls(len(items), pa.int64()) if index is None else pa.array(items + plan.first_items[index])
        name = _LIKE_A_FORMULA.sub("'", order.name) if for_spreadsheets else order.name
        columns = [
            pa.repeat(name, len(items)),
            items.astype(np.int64),
            pa.array(plan.lines).take(in_plan),
            repetitions.astype(np.int64),
            positions,
            unpacked_numbers(order.lengths)[items],
            timeline.steps_at(positions) if timeline.end_step is not None else pa.nulls(len(items), pa.int64()),
            hashes.take(in_plan) if same_tokens else pa.nulls(len(items), pa.string()),
            pa.repeat("boundary" if order.at_boundary else "overwrite", len(items)),
            np.zeros(len(items), dtype=bool),
            *([] if ids is None else [ids.take(in_plan)]),
        ]
        return pa.record_batch(columns, schema=_schema(ids))


def read_ledger(path: Path, schema: "pa.Schema") -> "pa.Table":
    """With the columns of `schema`, but without `id` if it was written without ids."""
    import pyarrow as pa
    import pyarrow.compute
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    kind = _kind_of(path)
    try:
        if kind == ".parquet":
            table = pyarrow.parquet.read_table(path)
        elif kind == ".jsonl":
            options = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(path, parse_options=options) if path.stat().st_size else schema.empty_table()
        else:
            types = pyarrow.csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True)
            table = pyarrow.csv.read_csv(path, convert_options=types)
            for name in [field.name for field in table.schema if field.type == pa.string()]:
                unescaped = pyarrow.compute.replace_substring_regex(table[name], "^'", "")
                table = table.drop_columns(name).append_column(name, unescaped)
        if int((table.schema.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
            raise DataError(f"{path}: this ledger was written by a newer streamdata. Upgrade to read it.")
        if "id" not in table.column_names or table["id"].null_count == len(table):
            schema = _schema()
        return table.select(schema.names).cast(schema)
    except (OSError, KeyError, ValueError, pa.ArrowException) as error:
        raise DataError(f"{path} is not a ledger ({first_line(error)}). Give a file that `plan --out` wrote.") from None


def _looks_like_a_ledger(path: Path, kind: str) -> bool:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            names = str(pyarrow.parquet.read_schema(file).names).encode() if kind == ".parquet" else file.readline(4096)
    except (OSError, ValueError):
        return False
    return all(name.encode() in names for name in _schema().names)


def _kind_of(path: Path) -> str:
    if (kind := path.suffix.lower()) not in {".parquet", ".csv", ".jsonl"}:
        raise ConfigError(f"{path}: a ledger is Parquet, CSV or JSONL. End its name in .parquet, .csv or .jsonl.")
    return kind
