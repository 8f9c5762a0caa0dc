"""A preference pair as one document, and as two rows of a batch."""

from dataclasses import dataclass

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL, Documents, Tags
from streamdata.core.collator import Arrays, Collator
from streamdata.core.ragged import offsets_of
from streamdata.tokenization.pairs import Pair


def pair_documents(tags: Tags, pairs: list[Pair]) -> Documents:
    pieces = [ids for pair in pairs for ids in (pair.prompt, pair.chosen, pair.prompt, pair.rejected)]
    lengths = np.array(list(map(len, pieces)), dtype=np.int64).reshape(-1, 4)
    ids = np.concatenate([np.zeros(0, np.int32), *pieces])
    completes = np.repeat(np.tile([False, True], 2 * len(pairs)), lengths.ravel())
    tokens = {"input_ids": ids, "labels": np.where(completes, ids, IGNORED_LABEL)}
    return Documents(tags, offsets_of(lengths.sum(axis=1)), tokens, {"rejected_start": lengths[:, :2].sum(axis=1)})


@dataclass(frozen=True)
class PairCollator(Collator):
    """A document is the prompt and the chosen completion, then from `rejected_start` the prompt and the other."""

    packs = False

    def item(self, document: Documents) -> Arrays:
        """As TRL's collator takes it."""
        ids, middle = document.tokens["input_ids"], int(document.values["rejected_start"][0])
        end = int(np.count_nonzero(document.tokens["labels"][:middle] == IGNORED_LABEL))
        return {"prompt_ids": ids[:end], "chosen_ids": ids[end:middle], "rejected_ids": ids[middle + end :]}

    def batch(self, documents: Documents, padding_id: int) -> Arrays:
        starts, stops = documents.offsets[:-1], documents.offsets[1:]
        middles = starts + documents.values["rejected_start"]
        owners = np.tile(np.arange(len(documents)), 2)
        batch = super().batch(documents.excerpts(owners, np.r_[starts, middles], np.r_[middles, stops]), padding_id)
        labels = batch.pop("labels")
        return batch | {"completion_mask": labels != IGNORED_LABEL}

    def blank(self, like: Documents, padding_id: int) -> Documents:
        """Two tokens a half, as a loss needs one to predict."""
        empty = np.zeros(0, np.int32)
        return pair_documents(like.tags[:1], [Pair(np.full(2, padding_id, np.int32), empty, empty)])
