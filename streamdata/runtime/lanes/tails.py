"""Rows that only even out the last step of an epoch, or the last round of a finite stream."""

import numpy as np

from streamdata.core.chunks import Chunk, Documents, Rows, join
from streamdata.runtime.program.compiling import Program


def blanked(chunk: Chunk, program: Program) -> Chunk:
    """As many rows, with nothing to learn from."""
    if isinstance(chunk, Documents):
        return join([program.root.collator.blank(chunk, program.padding_id).retag(source=-1)] * len(chunk))
    assert isinstance(chunk, Rows)
    return Rows(chunk.pieces.slice(0, 0), np.zeros(len(chunk) + 1, np.int64))
