"""Runs each lane once in the whole job, and carries its blocks to the ranks that need them.

Ranks whose rows come from the same lanes form a gloo group, whatever the backend of the job, and the first rank of
each joins a further group that spreads the news of an error. The groups last for one loop over a loader, so a rank
that leaves or dies closes its sockets, and the others notice at once.
"""

import math
import os
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from streamdata.runtime.lanes.blocks import Round
from streamdata.runtime.lanes.rounds import Job
from streamdata.runtime.lanes.sharding import Shard
from streamdata.support.errors import ConfigError, StateError, first_line
from streamdata.support.job_store import default_group, job_key
from streamdata.support.processes import portable
from streamdata.support.threads import Prefetch

_TIMEOUT = timedelta(minutes=30)  # as torch's own; it matters only if a whole node vanishes, or a rank never iterates


def check_group(shard: Shard, group: Any) -> None:
    if not dist.is_initialized():
        raise ConfigError("loader: relay needs torch.distributed. Call init_process_group first, or leave relay off.")
    if (in_group := (dist.get_rank(group), dist.get_world_size(group))) != (shard.rank, shard.world_size):
        raise ConfigError(
            f"loader: the stream is sharded as rank {shard.rank} of {shard.world_size}, but relay would run as rank "
            f"{in_group[0]} of {in_group[1]}. Pass the data-parallel group as group=, or leave relay off."
        )


def _number(value: int) -> torch.Tensor:
    return torch.tensor([value], device="cpu")  # whatever the default device is


class _Team:
    """Some ranks. Only this object refers to their group, as the sockets close when the last reference goes."""

    def __init__(self, store: Any, name: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        own_store = dist.PrefixStore(name, store)  # type: ignore[attr-defined]
        try:
            self._group: Any = size > 1 and dist.ProcessGroupGloo(own_store, rank, size, _TIMEOUT)
        except RuntimeError as error:
            raise ConfigError(
                f"relay: gloo cannot connect the ranks ({first_line(error)}). Set GLOO_SOCKET_IFNAME (now "
                f"{os.environ.get('GLOO_SOCKET_IFNAME') or 'unset'}) to a network interface that joins the nodes, "
                "or set relay=False."
            ) from error

    def scatter(self, senders: list[int], outgoing: list[Any] | None) -> list[Any]:
        """What each of the senders has for this rank. `outgoing` is what this one has for each rank."""
        pending, others = [], [sender for sender in senders if sender != self.rank]
        for rank, value in enumerate(outgoing or ()):
            if rank != self.rank:
                data = torch.frombuffer(bytearray(pickle.dumps(value, protocol=5)), dtype=torch.uint8)
                pending += [self._group.send([_number(len(data))], rank, 0), self._group.send([data], rank, 1)]
        received = {self.rank: outgoing[self.rank]} if outgoing else {}
        for sender in others:
            self._group.recv([size := _number(0)], sender, 0).wait()
            self._group.recv([data := torch.empty(int(size), dtype=torch.uint8, device="cpu")], sender, 1).wait()
            received[sender] = pickle.loads(data.numpy().data)
        for work in pending:
            work.wait()
        return [received[sender] for sender in senders]

    def agree(self, error: Exception | None) -> Exception | None:
        """The error of any rank. No rank gets past this before all have reached it."""
        if not self._group:
            return error
        self._group.allreduce([teller := _number(self.rank if error else -1)], dist.ReduceOp.MAX).wait()
        if teller < 0:
            return None
        told: Exception = self.scatter([int(teller)], [error] * self.size if teller == self.rank else None)[0]
        return told


def hosted_job(job: Job) -> Job:
    """The lanes that this rank runs, for every rank that needs them."""
    shard, shared = job.shards[0], math.gcd(job.run.lanes, job.shards[0].world_size)
    members = [shard.model_copy(update={"rank": rank}) for rank in range(shard.rank % shared, shard.world_size, shared)]
    return job._replace(lanes=shard.hosted_lanes(job.run.lanes), shards=members)


@contextmanager
def relayed(job: Job, hosted: Iterator[Round], group: Any) -> Iterator[Iterator[Round]]:
    """This rank's rounds, given those of its `hosted_job`."""
    store, shard = (group or default_group()).get_group_store().clone(), job.shards[0]
    store.set_timeout(_TIMEOUT)
    name = job_key(f"relay/{store.add(job_key(f'relay/loops/{shard.rank}'), 1)}")
    with closing(Prefetch(_exchanged(job, hosted, store, name), job.depth)) as rounds:
        yield rounds


def _exchanged(job: Job, hosted: Iterator[Round], store: Any, name: str) -> Iterator[Round]:
    run, shard, shared = job.run, job.shards[0], math.gcd(job.run.lanes, job.shards[0].world_size)
    place, number = divmod(shard.rank, shared)
    hosts = sorted({shard.host_of(lane, run.lanes) // shared for lane in shard.lanes(run.lanes)})
    error: Exception | None = None
    with ExitStack() as stack:
        try:
            members = _Team(store, f"{name}/members/{number}", place, shard.world_size // shared)
            stack.callback(vars(members).clear)
            leaders = _Team(store, f"{name}/leaders", number, 1 if place else shared)
            stack.callback(vars(leaders).clear)
            own_place = f"{run.stream_key} at row {job.start.row} of epoch {job.start.epoch}"
            if (first := store.compare_set(f"{name}/stream", "", own_place).decode()) != own_place:
                error = StateError(
                    f"relay: the ranks differ (stream {first} on one, {own_place} on rank {shard.rank}). "
                    "Every rank must loop over the same streams in the same order, from the same state."
                )
            error = members.agree(leaders.agree(members.agree(error)))
            while error is None:
                received = members.scatter(hosts, _for_each(hosted, members.size) if place in hosts else None)
                failure = next((part for part in received if isinstance(part, Exception)), None)
                # A round is used only once every rank has it, so that any of them may leave after any batch.
                if (error := members.agree(leaders.agree(failure))) is None:
                    if received[0] is None:
                        return
                    yield [block for blocks in received for block in blocks]
        except RuntimeError as lost:
            error = RuntimeError(
                f"relay: another rank has died, or has left its loop ({first_line(lost)}). "
                "With relay every rank must take the same number of batches. See that rank's output."
            )
    raise error


def _for_each(hosted: Iterator[Round], members: int) -> list[Any]:
    """Each member's blocks of the next round; None at the end, or the error."""
    try:
        blocks = next(hosted, None)
    except Exception as error:
        return [portable(error)] * members
    return [blocks and blocks[member::members] for member in range(members)]
