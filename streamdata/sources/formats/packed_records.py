"""Where the documents begin in a record that holds several, and whether its labels are already shifted."""

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Ids, Indices

_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens", "doc_lengths", "document_lengths")
_EDGES = ("cu_seqlens", "cu_seq_lens", "cu_doc_lens")
_POSITIONS = ("position_ids", "input_pos")
_NUMBERS = ("seq_idx", "sequence_id", "document_ids")
BOUNDARY_COLUMNS = (*_LENGTHS, *_EDGES, *_POSITIONS, *_NUMBERS)


def starts_by(name: str, values: np.ndarray, real: np.ndarray) -> Indices | None:
    """Where this column says that documents start, or None if it does not fit the ids. `real` is false for padding."""
    if name.endswith(_NUMBERS) and values.size != len(real):  # it names the documents, and does not place them
        return np.zeros(0, dtype=np.int64)
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
        return None
    values = values.astype(np.int64)
    if name.endswith(_NUMBERS):
        return np.flatnonzero(np.diff(values)) + 1
    if name.endswith(_POSITIONS):
        restarts = (np.diff(values) < 0) | (values[1:] == 0)
        return np.flatnonzero(restarts) + 1 if len(values) == len(real) else None
    ends = values if name.endswith(_EDGES) else np.cumsum(values)
    if not len(ends) or (np.diff(ends, prepend=0) < 0).any():
        return None
    if ends[-1] == len(real):
        return ends
    return np.append(np.flatnonzero(real), len(real))[ends] if ends[-1] == real.sum() else None


def are_shifted(ids: Ids, labels: Ids, real: np.ndarray, edges: Indices) -> bool:
    """Whether every label is the next id. That of a document's last id may be one that the record does not hold."""
    labelled = (labels != IGNORED_LABEL) & real
    if (labels == ids)[labelled].all():
        return False
    labelled[edges[1:] - 1] = False
    return bool((labels[:-1] == ids[1:])[labelled[:-1] & real[1:]].all())


def shifted_back(ids: Ids, labels: Ids, following: int | None, eos_id: int | None) -> tuple[Ids, Ids]:
    """The last label becomes an id too, unless it is only the padding or the document that is `following`."""
    last = int(labels[-1])
    labels = np.append(np.int32(IGNORED_LABEL), labels)
    if last == IGNORED_LABEL or last == ids[-1] == eos_id or last == following != eos_id:
        return ids, labels[:-1]
    return np.append(ids, np.int32(last)), labels
