"""What is read, and by which tokenizer. Every contender gets the same."""

from dataclasses import dataclass, replace

from benchmarks.bench import Bench
from benchmarks.inputs import derived, s3
from benchmarks.inputs.corpus import Corpus
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.settings import GPT2, SMOLLM2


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

    def files(self) -> list[str]:
        """Of all sources, which take turns."""
        files = sorted(self.corpus.files(layout=self.layout), key=lambda file: file.name)
        return [f"{self.folder(file.parent.name)}/{file.name}" for file in files]


def long(bench: Bench) -> Workload:
    return Workload(bench.repeated(), bench.tokenizer(GPT2))


def nested(bench: Bench) -> Workload:
    return Workload(bench.repeated(derived.nested_records), bench.tokenizer(GPT2))


def short(bench: Bench) -> Workload:
    return Workload(bench.repeated(derived.short_records), bench.tokenizer(GPT2))


def parquet(bench: Bench) -> Workload:
    return replace(long(bench), layout="parquet")


def from_s3(bench: Bench) -> Workload:
    return replace(long(bench), port=bench.start_s3())


def chats(bench: Bench) -> Workload:
    return Workload(bench.repeated(derived.conversations), bench.tokenizer(SMOLLM2))
