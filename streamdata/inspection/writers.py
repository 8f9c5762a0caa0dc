"""One output file in each format that `export` writes."""

import base64
import json
from abc import ABC, abstractmethod
from typing import Any, BinaryIO

import numpy as np

from streamdata.core.chunks import Record
from streamdata.core.dense import Dense
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError, DataError, first_line

_ROW_GROUP_BYTES = 8 << 20


def plain(value: Any) -> Any:
    """For values that JSON has no form for."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


class Writer(ABC):
    def __init__(self, file: BinaryIO, run: Run) -> None:
        self._file, self._run = file, run
        self._held: list[Any] = []
        self.nbytes = 0

    @abstractmethod
    def write(self, content: Any) -> None: ...

    def close(self) -> None:
        self._file.close()


class JsonlWriter(Writer):
    def write(self, content: list[Record]) -> None:
        lines = "".join(json.dumps(record, ensure_ascii=False, default=plain) + "\n" for record in content)
        self.nbytes += self._file.write(lines.encode(errors="backslashreplace"))


class ParquetWriter(Writer):
    _writer: Any = None
    _flushed = 0

    def write(self, content: list[Record]) -> None:
        import pyarrow as pa

        names = dict.fromkeys(name for record in content for name in record)
        try:
            self._held.append(pa.table({name: [record.get(name) for record in content] for name in names}))
        except (pa.ArrowException, OverflowError) as error:
            raise _no_one_schema(first_line(error)) from None
        self.nbytes += self._held[-1].nbytes
        if self.nbytes - self._flushed >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        earlier = [self._writer.schema.empty_table()] if self._writer else []
        try:
            table = pa.concat_tables([*earlier, *self._held], promote_options="default")
            self._writer = self._writer or pq.ParquetWriter(self._file, table.schema, compression="zstd")
        except pa.ArrowException as error:
            raise _no_one_schema(first_line(error)) from None
        if table.schema != self._writer.schema:
            raise _no_one_schema("a column first appears, or first has a value, late in the file")
        self._writer.write_table(table)
        self._held, self._flushed = [], self.nbytes

    def close(self) -> None:
        if self._held:
            self._flush()
        self._writer.close()
        super().close()


def _no_one_schema(cause: str) -> DataError:
    return DataError(f"export: the records do not fit one Parquet schema ({cause}). Use JSONL, or set --columns.")


class TokenWriter(Writer):
    """A 2-D `.npy` of rows. Its header holds their number, so a shard is gathered in memory."""

    def write(self, content: Dense) -> None:
        ids, tokenizer = content.fields["input_ids"], self._run.program.tokenizer
        real: np.ndarray = np.arange(ids.shape[1]) < content.lengths[:, None]
        if (content.labels != ids)[real].any() or not real[:-1].all():
            raise ConfigError(
                "export: token shards cannot hold these rows' labels or padding. "
                "Use --format parquet with a folder, or name a .parquet file."
            )
        self._held.append(ids.astype("<u2" if tokenizer and tokenizer.vocab_size <= 1 << 16 else "<u4"))
        self.nbytes += self._held[-1].nbytes

    def close(self) -> None:
        shape = (sum(map(len, self._held)), self._held[0].shape[1])
        header = {"descr": self._held[0].dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(self._file, header)
        for rows in self._held:
            self._file.write(rows.tobytes())
        super().close()


WRITERS: dict[str, type[Writer]] = {"jsonl": JsonlWriter, "parquet": ParquetWriter, "tokens": TokenWriter}
