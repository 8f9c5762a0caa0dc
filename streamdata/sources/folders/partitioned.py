"""Which files of a partitioned folder the filters leave, and what is still to be tested in each."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import Reading, UnreadableError
from streamdata.sources.formats.detect import open_data_file
from streamdata.sources.formats.names import format_named
from streamdata.sources.partitions import Filters, Partition, filter_partitions, filters_of, partition_values
from streamdata.sources.stores.base import Entry, Store
from streamdata.support.errors import ConfigError


class PartitionRoot(NamedTuple):
    folder: str  # only the folders below it are partitions
    text_columns: Collection[str]  # those that hold text even where it looks like numbers


def with_filters(reading: Reading, filters: Filters | None) -> Reading:
    return reading._replace(options=reading.options.model_copy(update={"filters": filters}))


def partitions_of(
    files: Sequence[tuple[Store, Entry]], reading: Reading, root: PartitionRoot
) -> list[Partition | None]:
    """For each file its partition, or None if the filters rule it out. Empty if there are no partitions."""
    values = partition_values([store.name(entry.path)[len(root.folder) :] for store, entry in files], root.text_columns)
    filters = filters_of(reading.options)
    tested = {test[0] for tests in filters for test in tests} & values[0].keys()
    unfiltered: list[Partition | None] = [Partition(one, filters or None) for one in values] if values[0] else []
    if not tested:
        return unfiltered
    try:
        partitions = filter_partitions(values, filters, root.folder)
    except ConfigError:
        if tested <= _parquet_columns(*files[0], reading):
            return unfiltered
        raise
    if tested <= _parquet_columns(*next(compress(files, partitions), files[0]), reading):
        return unfiltered  # the files have these columns themselves, and their statistics do the skipping
    if not any(partitions):
        present = ", ".join(f"{key}={values[0][key]!r}" for key in sorted(tested))
        raise ConfigError(
            f"{root.folder}: no partition passes the filters. One of them has {present}. Correct filters."
        )
    return partitions


def _parquet_columns(store: Store, entry: Entry, reading: Reading) -> set[str]:
    if format_named(store.show(entry.path)) == "parquet":
        with suppress(UnreadableError):  # for its reader to report
            schema = open_data_file(OpenFile(store, entry), with_filters(reading, None)).schema(0)
            return set(schema.names if schema else ())
    return set()
