"""Joins the ranks' states over torch.distributed. Each lane is sent once, and the header never."""

from typing import Any

import torch.distributed as dist

from streamdata.runtime.states.format import StateDict, combine
from streamdata.support.errors import StateError


def gathered(own: StateDict, hosted: list[int], group: Any, dst: int | None) -> StateDict | None:
    if not dist.is_initialized():
        raise StateError(
            "gather_state needs torch.distributed. Call init_process_group, "
            "or collect each rank's state_dict() and load the list."
        )
    part = (own["checksum"], own["row"], {lane: leaf for lane, leaf in own["lanes"].items() if int(lane) in hosted})
    parts: list[Any] = [None] * dist.get_world_size(group)
    if dst is None:
        dist.all_gather_object(parts, part, group=group)
    else:
        receives = dist.get_rank(group) == dst
        dist.gather_object(part, parts if receives else None, group=group, group_dst=dst)
        if not receives:
            return None
    for rank, (checksum, row, _) in enumerate(parts):
        if checksum != own["checksum"]:
            cause = f"is at row {row}, and this one at {own['row']}" if row != own["row"] else "has another stream"
            raise StateError(
                f"The ranks' states are not from the same run and moment: rank {rank} {cause}. "
                "Every rank must use the same config and files, and save after the same batch."
            )
    return combine(own | {"lanes": {lane: leaf for _, _, lanes in parts for lane, leaf in lanes.items()}})
