"""Joins the ranks' states, or their counts, over torch.distributed. Each lane is sent by one rank alone."""

from typing import Any, NamedTuple

import torch.distributed as dist

from streamdata.core.counts import Counts
from streamdata.runtime.states.format import StateDict, combine
from streamdata.support.errors import StateError


def gathered(local: StateDict, hosted: list[int], group: Any, dst: int | None) -> StateDict | None:
    """The state of all ranks, to which this one adds the `hosted` lanes of its own. With `dst`, others get None."""
    if not dist.is_initialized():
        raise StateError(
            "gather_state needs torch.distributed. Call init_process_group, "
            "or collect each rank's state_dict() and load the list."
        )
    hosted_leaves = {lane: leaf for lane, leaf in local["lanes"].items() if int(lane) in hosted}
    part = (local["checksum"], local["row"], hosted_leaves)
    parts: list[Any] = [None] * dist.get_world_size(group)
    if dst is None:
        dist.all_gather_object(parts, part, group=group)
    else:
        receives = dist.get_rank(group) == dst
        dist.gather_object(part, parts if receives else None, group=group, group_dst=dst)
        if not receives:
            return None
    for rank, (checksum, row, _) in enumerate(parts):
        if checksum != local["checksum"]:
            cause = f"is at row {row}, and this one at {local['row']}" if row != local["row"] else "has another stream"
            raise StateError(
                f"The ranks' states are not from the same run and moment: rank {rank} {cause}. "
                "Every rank must use the same config and files, and save after the same batch."
            )
    return combine(local | {"lanes": {lane: leaf for _, _, lanes in parts for lane, leaf in lanes.items()}})


class RankCounts(NamedTuple):
    """What one rank adds to the stats of its job."""

    moment: str  # which stream it has, and where it is in that
    by_lane: dict[int, Counts]
    waiting: float


def gathered_counts(local: RankCounts, lanes: int, group: Any) -> tuple[dict[int, Counts], float]:
    """The counts of every lane, and the share of its time that the slowest rank has waited."""
    if not dist.is_initialized():
        raise StateError("gather_stats needs torch.distributed. Call init_process_group, or use each rank's stats().")
    parts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, local, group=group)
    for rank, part in enumerate(parts):
        if part.moment != local.moment:
            raise StateError(
                f"gather_stats: rank {rank} is at {part.moment}, and this one at {local.moment}. "
                "Every rank must use the same config and files, and call it after the same batch."
            )
    by_lane = {lane: counts for part in parts for lane, counts in part.by_lane.items()}
    if len(by_lane) < lanes:
        raise StateError("gather_stats: the group lacks some of the stream's ranks. Pass the whole one as group=.")
    return by_lane, max(part.waiting for part in parts)
