"""Every case by name, in the order in which they run. Those that are compared run next to each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.bench import Bench
from benchmarks.cases import (
    cluster,
    contamination,
    epochs,
    floor,
    memory,
    mixing,
    ours,
    peer_datasets,
    peer_litdata,
    peer_zephon,
    profile,
    resuming,
    starting,
    workloads,
)
from benchmarks.settings import LONG_S, SHORT_S, BenchmarkError, Figures

SET_UP_S = 2


class Case(NamedTuple):
    group: str
    inputs: Callable[[Bench], Any]  # makes what is missing, and measures nothing
    run: Callable[[Any, Bench], Figures]
    expected_s: float


def _clocked(
    group: str,
    inputs: Callable[[Bench], Any],
    run: Callable[..., Figures],
    seconds: float,
    runs: int = 1,
    **options: Any,
) -> Case:
    return Case(
        group, inputs, lambda made, bench: run(made, seconds * bench.scale, **options), runs * (seconds + SET_UP_S)
    )


def _contest(name: str, workload: Callable[[Bench], Any], with_floor: bool = False) -> dict[str, Case]:
    runs = {
        **({f"{name}-floor": floor.parse_and_encode} if with_floor else {}),
        name: ours.loader,
        f"{name}-datasets": peer_datasets.with_gigatoken,
        f"{name}-zephon": peer_zephon.with_gigatoken,
    }
    return {case: _clocked(f"all-{name}", workload, run, LONG_S) for case, run in runs.items()}


CASES = {
    **_contest("jsonl", workloads.jsonl, with_floor=True),
    **_contest("s3", workloads.from_s3),
    "jsonl-interleaved": _clocked("all-jsonl", workloads.jsonl, peer_datasets.with_gigatoken, LONG_S, interleaved=True),
    "jsonl-tokenizers": _clocked("all-jsonl", workloads.jsonl, peer_datasets.with_tokenizers, LONG_S),
    **_contest("parquet", workloads.parquet),
    **_contest("llama3", workloads.llama3, with_floor=True),
    **_contest("short", workloads.short, with_floor=True),
    "chat": _clocked("all-chat", workloads.chat, ours.chat, LONG_S),
    "chat-datasets": _clocked("all-chat", workloads.chat, peer_datasets.chat, LONG_S),
    "tokens": _clocked("all-tokens", ours.shard_inputs, ours.token_shards, LONG_S, workers=2),
    "tokens-litdata": _clocked("all-tokens", peer_litdata.inputs, peer_litdata.shards, LONG_S, workers=0),
    "tokens-litdata-workers": _clocked("all-tokens", peer_litdata.inputs, peer_litdata.shards, SHORT_S, workers=2),
    "rehearse": Case("counting", workloads.jsonl, epochs.rehearsal, 45),
    "epochs": Case("counting", workloads.jsonl, epochs.against_steps, 110),
    "count-chats": Case("counting", epochs.chat_inputs, epochs.counting, 20),
    "resume": Case("states", workloads.jsonl, resuming.from_states, 25),
    "chain": Case("states", workloads.jsonl, resuming.long_chain, 220),
    "mixing": Case("states", mixing.inputs, mixing.sites_in_a_step, 30),
    "relay": Case("cluster", workloads.from_s3, cluster.relay, 30),
    "s3-delayed": _clocked("cluster", workloads.from_s3, ours.delayed, LONG_S),
    "requests": Case("cluster", workloads.from_s3, cluster.requests, 15),
    "hosted-lane": Case("cluster", workloads.from_s3, cluster.hosted_lane, 10),
    "wide-mix": Case("cluster", workloads.jsonl, cluster.wide_mix, 35),
    "source-ids": _clocked("costs", workloads.jsonl, ours.source_ids, SHORT_S, runs=4),
    "tiny-source": _clocked("costs", ours.tiny_inputs, ours.tiny_source, SHORT_S, runs=4),
    "new-words": Case("memory", memory.inputs, memory.new_words, 70),
    "decontaminate": Case("contamination", contamination.inputs, contamination.against_datatrove, 40),
    "profile": _clocked("profiling", workloads.jsonl, profile.sampled, 2 * SHORT_S),
    "two-workers": _clocked("settings", workloads.jsonl, ours.loader, SHORT_S),
    "no-workers": _clocked("settings", workloads.jsonl, ours.loader, SHORT_S, workers=0),
    "one-core": _clocked("settings", workloads.jsonl, ours.loader, SHORT_S, workers=0, cores=1),
    "dataloader": _clocked("settings", workloads.jsonl, ours.plain_dataloader, SHORT_S),
    "zstd": _clocked("settings", workloads.zstd, ours.loader, SHORT_S),
    "insertions": _clocked("settings", ours.insertion_inputs, ours.insertions, SHORT_S),
    "smollm2": _clocked("settings", workloads.smollm2, ours.loader, SHORT_S),
    "smollm2-plain": _clocked("settings", workloads.smollm2, ours.loader, SHORT_S, accelerate=False),
    "many-files": Case("starting", starting.file_inputs, starting.many_files, 25),
    "plan": Case("starting", starting.plan_inputs, starting.planning, 8),
}


def chosen(names: list[str] | None) -> dict[str, Case]:
    known = {*CASES, *(case.group for case in CASES.values())}
    if unknown := sorted(set(names or ()) - known):
        raise BenchmarkError(f"No case or group is called {', '.join(unknown)}. --list shows them.")
    return {name: case for name, case in CASES.items() if not names or name in names or case.group in names}
