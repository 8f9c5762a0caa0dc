"""The files that Megatron and datatrove write beside a token shard. They describe ids, and hold none."""

import re
from collections.abc import Iterable

from streamdata.sources.options import SourceOptions

DATATROVE_SIDECAR = re.compile(r"\.ds\.(index|metadata|loss)$")


def sidecars_among(paths: Iterable[str], options: SourceOptions) -> set[str]:
    """The paths to leave out of a listing. Where nothing else is listed they stay, for their reader to refuse."""
    listed = set(paths) if options.format == "tokens" else set()
    indexes = {f"{path.removesuffix('.bin')}.idx" for path in listed if path.endswith(".bin")}
    found = {path for path in listed if path in indexes or DATATROVE_SIDECAR.search(path)}
    return found if found != listed else set()
