"""The files that tools write beside a shard. They describe its records or ids, and hold none."""

import posixpath
import re
from collections.abc import Iterable

from streamdata.sources.formats.names import LITDATA_CHUNK, SHARD_INDEX, format_named
from streamdata.sources.options import SourceOptions

DATATROVE_SIDECAR = re.compile(r"\.ds\.(index|metadata|loss)$")
_IDS_IN_NAME = re.compile(r"token_ids|input_ids")
_MASKS_IN_NAME = ("labels_mask", "label_mask", "loss_mask")


def mask_names(shard: str) -> list[str]:
    """What the loss mask of the shard with this file name may be called, by datatrove or by OLMo."""
    if shard.endswith(".ds"):
        return [f"{shard}.loss"]
    return [_IDS_IN_NAME.sub(mask, shard) for mask in _MASKS_IN_NAME] if _IDS_IN_NAME.search(shard) else []


def sidecars_among(paths: Iterable[str], options: SourceOptions) -> set[str]:
    """The paths to leave out of a listing. Where nothing else is listed they stay, for their reader to refuse."""
    listed, described = set(paths), set()
    for path in listed:
        folder, name = posixpath.split(path)
        if is_indexed_shard(name):
            described |= _indexes_above(folder)
            if (unpacked := posixpath.splitext(path)[0]).endswith(".mds") and unpacked in listed:
                described.add(path)  # Mosaic's loader unpacks a shard beside itself
        elif options.format == "tokens":
            described |= {posixpath.join(folder, mask) for mask in mask_names(name)}
            described |= {re.sub(r"\.bin$", ".idx", path), re.sub(r"\.npy$", ".csv.gz", path)} - {path}
            described |= {path} if DATATROVE_SIDECAR.search(path) else set()
    described |= {path for path in listed if _is_unpacked_chunk_too(path, listed)}
    return described & listed if not listed <= described else set()


def is_indexed_shard(name: str) -> bool:
    """Whether a file of this name is one of MDS or LitData, which an `index.json` lists."""
    return format_named(name) == "mds" or LITDATA_CHUNK.fullmatch(name) is not None


def _is_unpacked_chunk_too(path: str, listed: set[str]) -> bool:
    return path.endswith(".zstd.bin") and f"{path.removesuffix('.zstd.bin')}.bin" in listed


def _indexes_above(folder: str) -> set[str]:
    """The indexes of several folders may be merged into one above them."""
    parts = folder.split("/")
    return {"/".join([*parts[:depth], SHARD_INDEX]) for depth in range(len(parts) + 1)}
