"""How the ids of a token shard are stored: as its header says, or its index, or else the source's `dtype`."""

import io
import struct
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import Reading, UnreadableError
from streamdata.sources.formats.sidecars import DATATROVE_SIDECAR
from streamdata.sources.formats.token_indexes import (
    MEGATRON_DTYPES,
    MEGATRON_MAGIC,
    DocumentIndex,
    index_of,
    width_in_metadata,
)

NPY_MAGIC = b"\x93NUMPY"
_LLM_C = struct.Struct("<3i")  # magic, version and number of ids, in a header of 256 such fields
_LLM_C_BYTES = 1024
_LLM_C_WIDTHS = {20240520: (2, 4), 20240801: (4,)}  # some forks keep the first magic for wide ids
_LLM_C_QUESTIONS = 20240522
_LITGPT_MAGIC = b"LITPKDS"
_LITGPT = struct.Struct("<7sQBQ")  # magic, version, dtype and number of ids
_ENOUGH_TO_JUDGE = 128
_BEYOND_ANY_VOCABULARY = 1 << 23
_WIDER = {1: "uint16", 2: "uint32", 4: "int64"}


class Storage(NamedTuple):
    dtype: np.dtype[np.integer]
    header_bytes: int = 0
    row_tokens: int = 0  # if the ids come in rows
    documents: DocumentIndex | None = None
    filled_up: bool = False  # whether one id, repeated, may stand in the room that was left at the end


def has_header(head: bytes) -> bool:
    return head.startswith((NPY_MAGIC, _LITGPT_MAGIC, *MEGATRON_MAGIC)) or _llm_c_magic(head) is not None


def storage_of(file: OpenFile, reading: Reading) -> Storage:
    named = reading.options.dtype
    if file.head.startswith(MEGATRON_MAGIC) or DATATROVE_SIDECAR.search(file.shown):
        raise UnreadableError("this file describes a token shard, and holds no ids. Give the .bin or .ds file instead.")
    if _is_mask(file):
        raise UnreadableError(
            "this file holds only 0 and 1, so it is a mask and not ids. Leave it out of the path. To apply it, name it "
            "as its shard is named, with labels_mask in place of token_ids or input_ids."
        )
    if file.head.startswith(NPY_MAGIC):
        return _npy(file, named)
    if file.head.startswith(_LITGPT_MAGIC):
        return _litgpt(file, named)
    if _llm_c_magic(file.head):
        return _llm_c(file, named)
    if named:
        dtype = np.dtype(named).newbyteorder("<")
        if fault := wrong_width(file.head, file.size, dtype, reading.vocab_size):
            raise UnreadableError(fault)
        return Storage(dtype)
    if index := index_of(file):
        return Storage(index.dtype, documents=index)
    if width := width_in_metadata(file):
        return Storage(np.dtype(f"<u{width}"))
    raise UnreadableError(
        "this token shard has no header, and no index lies beside it. Set the source's dtype, often uint16 or uint32."
    )


def wrong_width(head: bytes, size: int, dtype: np.dtype[np.integer], vocab_size: int | None) -> str | None:
    """Ids read at half or twice their width are still numbers, and would be trained on."""
    width = dtype.itemsize
    if size % width:
        return f"{size:,} bytes are no whole number of {dtype.name} ids. Check the source's dtype."
    first: NDArray[np.integer] = np.frombuffer(head, dtype)
    if len(first) < _ENOUGH_TO_JUDGE:
        return None
    if width in _WIDER and size % (2 * width) == 0 and first[1::2].max() <= 3 < first[::2].max():
        # Eight-byte ids that are read two bytes at a time would be refused again at four.
        while _WIDER[width] != "int64" and size % (4 * width) == 0 and not first[2::4].any():
            width, first = 2 * width, first[::2]
        return f"read as {dtype.name}, every second id is near 0. Set the source's dtype to {_WIDER[width]}."
    if vocab_size is None and np.median(first) >= _BEYOND_ANY_VOCABULARY:
        narrower = "uint32" if np.median(first.view("<u4")) < _BEYOND_ANY_VOCABULARY else "uint16"
        return f"read as {dtype.name}, most ids are beyond any vocabulary. Set a narrower dtype: {narrower}."
    return None


def _is_mask(file: OpenFile) -> bool:
    values = file.head[npy_header_bytes(file.head) :]
    named_so = "mask" in file.shown.rpartition("/")[2].lower()
    mixed = len(values) >= 8 * _ENOUGH_TO_JUDGE and 0 in values and 1 in values
    return bool(values) and not values.translate(None, b"\0\1") and (named_so or mixed)


def npy_header_bytes(head: bytes) -> int:
    """0 if there is no such header."""
    if not head.startswith(NPY_MAGIC):
        return 0
    end = 10 if head[6:7] == b"\1" else 12
    return end + int.from_bytes(head[8:end], "little")


def _litgpt(file: OpenFile, named: str | None) -> Storage:
    _, version, code, count = _LITGPT.unpack_from(file.head.ljust(_LITGPT.size))
    if version != 1 or code not in MEGATRON_DTYPES:
        raise UnreadableError("its header is not litgpt's for whole numbers, in version 1. Fetch or write it again.")
    dtype = np.dtype(MEGATRON_DTYPES[code])
    if named and named != dtype.name:
        raise UnreadableError(f"its header says {dtype.name}, not {named}. Remove the source's dtype.")
    if _LITGPT.size + count * dtype.itemsize != file.size:
        raise _wrong_size(f"the {count:,} ids of its header")
    return Storage(dtype, _LITGPT.size, filled_up=True)


def _llm_c_magic(head: bytes) -> int | None:
    """The magic alone could be two ids, so the header's unused end must be empty too."""
    if len(head) < _LLM_C_BYTES or any(head[_LLM_C_BYTES // 2 : _LLM_C_BYTES]):
        return None
    magic: int = _LLM_C.unpack_from(head)[0]
    return magic if magic in {*_LLM_C_WIDTHS, _LLM_C_QUESTIONS} else None


def _llm_c(file: OpenFile, named: str | None) -> Storage:
    magic, _, count = _LLM_C.unpack_from(file.head)
    if magic == _LLM_C_QUESTIONS:
        raise UnreadableError("this is one of llm.c's evaluation files, not a token shard. Leave it out of the path.")
    width = next((width for width in _LLM_C_WIDTHS[magic] if _LLM_C_BYTES + count * width == file.size), None)
    if width is None:
        raise _wrong_size(f"the {count:,} ids of its header")
    if named and np.dtype(named).itemsize != width:
        raise UnreadableError(f"its header says uint{8 * width}, not {named}. Remove the source's dtype.")
    return Storage(np.dtype(f"<u{width}"), _LLM_C_BYTES)


def _npy(file: OpenFile, named: str | None) -> Storage:
    header = io.BytesIO(file.head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, stored = read(header)
    except (ValueError, SyntaxError, TokenError) as error:
        raise UnreadableError(f"the .npy header is corrupt ({error}). Write the file again.") from None
    if stored.kind not in "iu" or len(shape) not in {1, 2} or (by_column and len(shape) == 2):
        raise UnreadableError(f"the array is {stored} of shape {shape}. Save whole numbers, in 1-D or row-major 2-D.")
    if named and stored.name != named:
        raise UnreadableError(f"its header says {stored.name}, not {named}. Remove the source's dtype.")
    if header.tell() + int(np.prod(shape)) * stored.itemsize != file.size:
        raise _wrong_size(f"its shape {shape}")
    return Storage(stored, header.tell(), shape[1] if len(shape) == 2 else 0)


def _wrong_size(expected: str) -> UnreadableError:
    return UnreadableError(
        f"its size does not fit {expected}: it is truncated, or joined to another file. Fetch or write it again."
    )
