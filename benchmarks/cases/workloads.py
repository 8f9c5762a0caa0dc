"""What is read, and by which tokenizer. Every contender gets the same."""

from dataclasses import dataclass, replace

from benchmarks.bench import Bench
from benchmarks.inputs import derived, s3
from benchmarks.inputs.corpus import SUFFIXES, Corpus
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.settings import GPT2, LLAMA3, SMOLLM2


@dataclass(frozen=True)
class Workload:
    corpus: Corpus
    tokenizer: TokenizerFiles
    layout: str = "jsonl"
    port: int | None = None  # of the S3 server, if the files come from there

    @property
    def storage_options(self) -> dict[str, str]:
        return {} if self.port is None else {"endpoint_url": s3.endpoint(self.port)}

    def folder(self, source: str) -> str:
        root = self.corpus.root if self.port is None else f"s3://{s3.BUCKET}"
        return f"{root}/{self.layout}/{source}"

    def pattern(self, source: str) -> str:
        return f"{self.folder(source)}/*{SUFFIXES[self.layout]}"

    def files(self, source: str) -> list[str]:
        return [f"{self.folder(source)}/{file.name}" for file in self.corpus.files(source, self.layout)]


def jsonl(bench: Bench) -> Workload:
    return Workload(bench.repeated(), bench.tokenizer(GPT2))


def zstd(bench: Bench) -> Workload:
    return replace(jsonl(bench), layout="zst")


def parquet(bench: Bench) -> Workload:
    return replace(jsonl(bench), layout="parquet")


def from_s3(bench: Bench) -> Workload:
    return replace(jsonl(bench), port=bench.s3_port())


def llama3(bench: Bench) -> Workload:
    return Workload(bench.repeated(), bench.tokenizer(LLAMA3))


def smollm2(bench: Bench) -> Workload:
    return Workload(bench.repeated(), bench.tokenizer(SMOLLM2))


def short(bench: Bench) -> Workload:
    return Workload(bench.repeated(bench.derived("short-records", derived.short_records)), bench.tokenizer(GPT2))


def chat(bench: Bench) -> Workload:
    return Workload(bench.repeated(bench.derived("chats", derived.conversations)), bench.tokenizer(SMOLLM2))
