"""Parquet's JSON and UUID columns. Before release 21, pyarrow reads them as text and bytes, which gives other rows."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

_ARE_MISSED = int(pa.__version__.partition(".")[0]) < 21
_EXTENSIONS = {"JSON": "arrow.json", "UUID": "arrow.uuid"}


def missed_types(parquet_schema: Any, arrow_schema: Any) -> dict[str, Any]:
    """For each column that holds such values at any depth, the type that a later pyarrow gives it."""
    if not _ARE_MISSED:
        return {}
    leaves = (parquet_schema.column(number).logical_type.type for number in range(len(parquet_schema)))
    marked = pa.schema([_marked(field, leaves) for field in arrow_schema])
    typed = pa.ipc.read_schema(marked.serialize())  # reading a schema turns the marks into types
    return {new.name: new.type for old, new in zip(arrow_schema, typed, strict=True) if new.type != old.type}


def with_types(batch: Any, types: dict[str, Any]) -> Any:
    if not types:
        return batch
    return batch.cast(pa.schema(field.with_type(types.get(field.name, field.type)) for field in batch.schema))


def _marked(field: Any, leaves: Iterator[str]) -> Any:
    """The field with Arrow's mark on each such leaf. `leaves` gives Parquet's types, depth first."""
    kind = field.type
    if isinstance(kind, pa.BaseExtensionType):  # a stored Arrow schema has named it
        _marked(field.with_type(kind.storage_type), leaves)
        return field
    inner = [_marked(kind.field(number), leaves) for number in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(inner))
    if pa.types.is_list(kind):
        return field.with_type(pa.list_(inner[0]))
    if pa.types.is_map(kind):
        return field.with_type(pa.map_(*inner[0].type))
    if not inner and (extension := _EXTENSIONS.get(next(leaves))):
        return field.with_metadata({"ARROW:extension:name": extension, "ARROW:extension:metadata": ""})
    return field
