"""Every case by name."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.cases import floor, ours, peer_datasets, peer_litdata, peer_zephon, running, starting, tool_calls
from benchmarks.settings import BenchmarkError, Figures


class Case(NamedTuple):
    group: str
    title: str
    run: Callable[[Bench], Figures]


CASES = {
    "jsonl": Case("ours", "streamdata, loader(), 2 workers", ours.loader),
    "jsonl-threads": Case("ours", "streamdata, loader(), no workers", partial(ours.loader, workers=0)),
    "dataloader": Case("ours", "streamdata, plain DataLoader", ours.plain_dataloader),
    "one-core": Case("ours", "streamdata, one core", partial(ours.loader, workers=0, cores=1)),
    "inject": Case("ours", "streamdata, 2% of tokens rewritten", ours.with_insertions),
    "zstd": Case("ours", "streamdata, zstd", partial(ours.loader, layout="zst")),
    "parquet": Case("ours", "streamdata, Parquet", partial(ours.loader, layout="parquet")),
    "floor-orjson": Case("floor", "Floor: orjson and gigatoken", floor.parse_and_encode),
    "floor-one-core": Case("floor", "The floor, one core", partial(floor.parse_and_encode, cores=1)),
    "floor-native": Case("floor", "gigatoken's own JSONL reader", floor.gigatoken_alone),
    "datasets-gigatoken": Case("peers", "datasets, tuned, with gigatoken", peer_datasets.with_gigatoken),
    "datasets-tuned": Case("peers", "datasets, tuned", peer_datasets.tuned),
    "datasets-usual": Case("peers", "datasets, as usually written", peer_datasets.usual),
    "zephon-threads": Case("peers", "Zephon, threads", partial(peer_zephon.tuned, runner="threads", parallelism=2)),
    "zephon-inline": Case("peers", "Zephon, inline", partial(peer_zephon.tuned, runner="inline", parallelism=1)),
    "tokens": Case("shards", "streamdata, token shards, 2 workers", partial(ours.token_shards, workers=2)),
    "tokens-threads": Case("shards", "streamdata, token shards, no workers", partial(ours.token_shards, workers=0)),
    "litdata": Case("shards", "LitData, no workers", partial(peer_litdata.shards, workers=0)),
    "litdata-workers": Case("shards", "LitData, 2 workers", partial(peer_litdata.shards, workers=2)),
    "smollm2-fast": Case("smollm2", "streamdata, SmolLM2", partial(ours.smollm2, accelerate=True)),
    "smollm2-plain": Case("smollm2", "streamdata, SmolLM2, accelerate=False", partial(ours.smollm2, accelerate=False)),
    "smollm2-reference": Case("smollm2", "tokenizers alone, SmolLM2", floor.smollm2_reference),
    "chat-ours": Case("chat", "streamdata, chat", ours.chat),
    "chat-datasets": Case("chat", "datasets with apply_chat_template", peer_datasets.chat),
    "resume-jsonl": Case("resume", "Resume, JSONL", partial(running.resume, layout="jsonl")),
    "resume-parquet": Case("resume", "Resume, Parquet", partial(running.resume, layout="parquet")),
    "ranks": Case("scale", "Bytes read over 64 files", running.bytes_read),
    "many-files": Case("scale", "A source of many small files", starting.many_files),
    "plan": Case("scale", "Planning insertions", starting.planning),
    "memory-corpus": Case("memory", "Memory, the corpus", partial(running.memory, copies=None)),
    "memory-1x": Case("memory", "Memory, new words", partial(running.memory, copies=1)),
    "memory-3x": Case("memory", "Memory, a third of the next", partial(running.memory, copies=10, part=1 / 3)),
    "memory-10x": Case("memory", "Memory, new words, ten times the data", partial(running.memory, copies=10)),
    "trm-open": Case("trm", "Opening tool-calling conversations", tool_calls.opening),
    "trm-encode": Case("trm", "Encoding them, one core", tool_calls.encoding),
    "s3-jsonl": Case("s3", "streamdata, S3, JSONL", partial(ours.from_s3, layout="jsonl")),
    "s3-zstd": Case("s3", "streamdata, S3, zstd", partial(ours.from_s3, layout="zst")),
    "s3-parquet": Case("s3", "streamdata, S3, Parquet", partial(ours.from_s3, layout="parquet")),
    "s3-0ms": Case("s3", "streamdata, S3 by proxy, no delay", partial(ours.through_proxy, delay_ms=0)),
    "s3-50ms": Case("s3", "streamdata, S3 by proxy, 50 ms a request", partial(ours.through_proxy, delay_ms=50)),
    "s3-waiting": Case("s3", "Waiting for S3 at 2 M tokens/s", running.waiting),
}


def chosen(names: list[str] | None) -> dict[str, Case]:
    known = {*CASES, *(case.group for case in CASES.values())}
    if unknown := sorted(set(names or ()) - known):
        raise BenchmarkError(f"No case or group is called {', '.join(unknown)}. --list shows them.")
    return {name: case for name, case in CASES.items() if not names or name in names or case.group in names}
