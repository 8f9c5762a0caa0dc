"""Formats that `datasets` parses. It is handed our own file object, so the reads are retried like any other."""

import io
import posixpath
from collections.abc import Iterator
from typing import Any

import datasets
import fsspec
from datasets.packaged_modules.webdataset.webdataset import WebDataset
from datasets.packaged_modules.xml.xml import Xml

from streamdata.core.errors import StreamDataError, first_line
from streamdata.sources.files import OpenFile, Seekable
from streamdata.sources.formats.base import Batch, Decoded, Found, Layout, UnreadableError, batched

_PROTOCOL = "streamdata"
_BUILDERS = {"webdataset": WebDataset, "xml": Xml}
_lent: dict[str, "_Lent"] = {}


class _Lent:
    def __init__(self, file: OpenFile) -> None:
        self.file = file


class _LentFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol = _PROTOCOL

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        name = self._strip_protocol(path)
        if name not in _lent:
            raise FileNotFoundError(path)
        return {"name": name, "size": _lent[name].file.size, "type": "file"}

    def _open(self, path: str, *_: Any, **__: Any) -> io.BufferedReader:
        file = _lent[self.info(path)["name"]].file
        return io.BufferedReader(Seekable(file), file.block_bytes)


fsspec.register_implementation(_PROTOCOL, _LentFiles, clobber=True)


class ThroughDatasets(Layout):
    def __init__(self, file: OpenFile, builder: str) -> None:
        self._file, self._builder, self.weights = file, builder, [1]

    def read(self, unit: int, columns: frozenset[str] | None) -> Iterator[Batch]:
        return batched(self._records(), self._file.size, lambda records: Decoded(records, {}))

    def _records(self) -> Iterator[Found]:
        from streamdata.sources.dataset_objects import iterate

        lent = _Lent(self._file)
        name = f"{id(lent)}/data{posixpath.splitext(self._file.shown)[1].lower()}"
        _lent[name] = lent
        try:
            files = datasets.data_files.DataFilesList([f"{_PROTOCOL}://{name}"], [()])
            builder = _BUILDERS[self._builder](data_files=datasets.data_files.DataFilesDict(train=files))
            start = number = 0
            for records in iterate(builder.as_streaming_dataset("train").decode(False)):
                for record in records:
                    record.pop("__url__", None)  # it would differ between mirrors
                    size, number = _tar_bytes(record), number + 1
                    yield Found(start, size, -number, record)
                    start += size
        except StreamDataError:
            raise
        except Exception as error:
            raise UnreadableError(f"datasets cannot read it as {self._builder} ({first_line(error)}).") from None
        finally:
            del _lent[name]


def _tar_bytes(record: dict[str, Any]) -> int:
    """About what the record fills in an archive: a header a member, and whole blocks of 512 bytes."""
    sizes = (len(v if isinstance(v, bytes) else str(v).encode()) for k, v in record.items() if k != "__key__")
    return sum(512 + -(-size // 512) * 512 for size in sizes) or 1
