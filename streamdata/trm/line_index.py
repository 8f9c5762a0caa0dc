"""Where each record of some JSONL files lies, so that any one can be read without the others."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamdata.core.chunks import Records
from streamdata.core.ragged import Indices
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import Reading, UnreadableError
from streamdata.sources.formats.lines import LineRanges
from streamdata.sources.items import read_whole
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.source import Source
from streamdata.support.errors import ConfigError, DataError

_GAP_BYTES = 1 << 12  # lines that lie this close together are fetched in one read


class LineIndex:
    """16 bytes a record, in flat arrays, which forked workers share instead of copying."""

    def __init__(self, path: Any, storage_options: dict[str, Any]) -> None:
        options = SourceOptions.checked("TRMToolCallingDataset", {"storage_options": storage_options})
        self.source = Source(Location(path, Reading(options)))
        self._files, self._starts, self._sizes = array("i"), array("q"), array("i")

    def scan(self) -> Iterator[Records]:
        """All records, once, noting their places."""
        for file in range(len(self.source.location.catalog.sizes)):
            self._open(file)
        for chunk in read_whole(self.source):
            for held, name in ((self._files, "file"), (self._starts, "place"), (self._sizes, "size")):
                held.extend(chunk.tags[name].tolist())
            yield chunk

    def __len__(self) -> int:
        return len(self._starts)

    def lines(self, numbers: Indices) -> list[bytes]:
        files, starts, sizes = (np.asarray(held)[numbers] for held in (self._files, self._starts, self._sizes))
        order = np.argsort(numbers, kind="stable")
        files, starts, stops = files[order], starts[order], (starts + sizes)[order]
        breaks = np.flatnonzero((files[1:] != files[:-1]) | (starts[1:] - stops[:-1] > _GAP_BYTES)) + 1
        run_stops = dict(zip([0, *breaks.tolist()], [*stops[breaks - 1].tolist(), *stops[-1:].tolist()], strict=False))
        opened = {file: self._open(file) for file in set(files.tolist())}
        lines, block, base = [b""] * len(numbers), b"", 0
        places = zip(order.tolist(), files.tolist(), starts.tolist(), stops.tolist(), strict=True)
        for turn, (position, file, start, stop) in enumerate(places):
            if turn in run_stops:
                block, base = opened[file].read(start, run_stops[turn]), start
            lines[position] = block[start - base : stop - base]
        return lines

    def _open(self, file: int) -> OpenFile:
        catalog = self.source.location.catalog
        try:
            data_file = catalog.open(file)
        except UnreadableError as fault:
            raise DataError(f"{catalog.show(file)}: {fault}") from None
        if not isinstance(data_file, LineRanges):
            raise ConfigError(
                f"{catalog.show(file)}: indexing needs uncompressed UTF-8 JSONL, and this is not. Convert it, "
                "or stream it with streamdata.source(path).tool_calls(tokenizer, tools=...)."
            )
        return data_file.file
