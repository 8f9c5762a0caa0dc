"""Tokens a second of streamdata and its peers, on each kind of data."""

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import batches, documents, source
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import token_shards
from benchmarks.measuring.timing import ours, peer
from benchmarks.peers import floor, hf_datasets, litdata_shards
from benchmarks.settings import FLOOR_RUN_S, RUN_S, Contenders


def _against_datasets(bench: Bench, work: Workload, at_once: int = hf_datasets.RECORDS_AT_ONCE) -> Contenders:
    return {
        "streamdata": ours(lambda: batches(documents(work)), RUN_S * bench.scale),
        "datasets": peer(lambda: hf_datasets.documents(work, at_once), RUN_S * bench.scale),
    }


def _against_both(bench: Bench, work: Workload, at_once: int = hf_datasets.RECORDS_AT_ONCE) -> Contenders:
    bare = peer(lambda: floor.token_counts(work), FLOOR_RUN_S * bench.scale, size=int)
    return _against_datasets(bench, work, at_once) | {"floor": bare}


def long(bench: Bench) -> Contenders:
    return _against_both(bench, workloads.long(bench))


def nested(bench: Bench) -> Contenders:
    return _against_both(bench, workloads.nested(bench))


def short(bench: Bench) -> Contenders:
    return _against_both(bench, workloads.short(bench), hf_datasets.SHORT_RECORDS_AT_ONCE)


def from_s3(bench: Bench) -> Contenders:
    return _against_datasets(bench, workloads.from_s3(bench))


def parquet(bench: Bench) -> Contenders:
    return _against_datasets(bench, workloads.parquet(bench))


def chats(bench: Bench) -> Contenders:
    """Both cut rows from the joined chats. Keeping chats whole would add padding, which would count as tokens."""
    work = workloads.chats(bench)

    def build() -> sd.Loader:
        mix = sd.interleave({name: source(work, name) for name in work.corpus.sources})
        return batches(mix.shuffle().chat(work.tokenizer.folder), strategy="concat", isolate=False)

    seconds = RUN_S * bench.scale
    return {"streamdata": ours(build, seconds), "datasets": peer(lambda: hf_datasets.chats(work), seconds)}


def tokens(bench: Bench) -> Contenders:
    work = workloads.long(bench)
    plain = warmed(bench.made("numpy-shards", token_shards.for_numpy, work.corpus, work.tokenizer))
    converted = warmed(bench.made("litdata", token_shards.for_litdata, work.corpus, work.tokenizer) / "shards")

    def build() -> sd.Loader:
        return batches(sd.source(plain / "*.npy", format="tokens", tokenizer=work.tokenizer.folder).shuffle())

    seconds = RUN_S * bench.scale
    return {"streamdata": ours(build, seconds), "litdata": peer(lambda: litdata_shards.batches(converted), seconds)}
