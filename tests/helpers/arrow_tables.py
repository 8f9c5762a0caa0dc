"""Arrow data that is the same whichever release of pyarrow makes it."""

import json

import pyarrow as pa

SORTS_KEYS = pa.array([{"b": 0, "a": 0}]).type.field(0).name == "a"


def table_of(records):
    """With the keys of objects in the order in which they are first met. An older pyarrow would sort them."""
    return pa.Table.from_pylist(records, pa.schema(_type_of(records)))


def _type_of(values):
    present = [value for value in values if value is not None]
    if present and isinstance(present[0], dict):
        keys = dict.fromkeys(key for value in present for key in value)
        return pa.struct({key: _type_of([value.get(key) for value in present]) for key in keys})
    if present and isinstance(present[0], list):
        return pa.list_(_type_of([item for value in present for item in value]))
    return pa.array(present).type


def json_array(values):
    """Through a stored schema, since pyarrow 18 has the type and no call that makes it."""
    marked = pa.field("", pa.string(), metadata={"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""})
    kind = pa.ipc.read_schema(pa.schema([marked]).serialize()).field(0).type
    return pa.ExtensionArray.from_storage(kind, pa.array(map(json.dumps, values)))
