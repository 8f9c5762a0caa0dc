"""The figures in the README and the manual are the benchmark's own, and its peer does the same work."""

import re
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import runner
from benchmarks.cases.catalog import CASES, Case
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import tokenizer_files
from benchmarks.inputs.corpus import Corpus, write_jsonl
from benchmarks.measuring.isolation import isolated
from benchmarks.peers import hf_datasets
from benchmarks.reporting import documents, tables
from benchmarks.reporting.results import Results
from benchmarks.settings import GPT2, BenchmarkError

ROOT = Path(__file__).parents[1]
MACHINE = {"cores": 2, "cpu": "some", "memory_gb": 8, "versions": {}}
CORPUS = {"identity": "a", "files": 1, "mb": 1}
BENCH = SimpleNamespace(scale=1, scaled=int, servers=ExitStack())


@pytest.mark.parametrize("page", documents.PAGES)
def test_a_page_holds_the_kept_figures(page):
    text = (ROOT / page).read_text()
    assert "<!-- bench: " in text
    assert documents.filled(text, Results(ROOT / "benchmarks/results.json")) == text, "make bench ARGS=--report"


def test_the_pages_show_every_case_and_every_block_once(tmp_path):
    asked = set()

    class Watched(Results):
        def runs(self, case, contender):
            asked.add(case)
            return []

    blocks = tables.blocks(Watched(tmp_path / "results.json"))
    assert asked == set(CASES)
    pages = "".join((ROOT / page).read_text() for page in documents.PAGES)
    assert sorted(re.findall(r"<!-- bench: (\S+) -->", pages)) == sorted(blocks)


def test_contenders_take_turns_and_a_failure_loses_only_its_own_figure(tmp_path):
    order = []

    def case(**rates):
        def run(name):
            order.append(name)
            if not rates[name]:
                raise BenchmarkError("the process died")
            return {"rate": rates[name].pop(0) * 1e6, "setup_s": 1, "first_batch_s": 2}

        return Case(lambda _: {name: lambda name=name: run(name) for name in rates}, 3, 1)

    def without_inputs(_):
        raise BenchmarkError("no inputs")

    cases = {
        "long": case(streamdata=[10, 60, 20], datasets=[7, 5, 6]),
        "nested": Case(without_inputs, 3, 1),
        "tokens": case(streamdata=[3, 2, 1], litdata=[90]),
    }
    results = Results(tmp_path / "results.json")
    results.begin(CORPUS, MACHINE, keep=False)
    assert runner.run(cases, BENCH, results, minutes=float("inf")) == ["nested", "tokens"]
    assert order[:6] == ["streamdata", "datasets", "datasets", "streamdata", "streamdata", "datasets"]

    blocks = tables.blocks(Results(results.path))
    assert "| Long records | 20.0 | 6.0 |" in blocks["headline"]
    assert "| Long records | 20.0 (10.0-60.0) | 6.0 (5.0-7.0) | 3.33 | not measured |" in blocks["throughput"]
    assert "| Long records, for 8 s | 3.0 s | not measured |" in blocks["starting"]
    assert "metadata | not measured | not measured |" in blocks["headline"]
    assert "| Token shards | 2.0 |  | not measured |" in blocks["headline"]


def test_figures_of_two_corpora_are_never_combined(tmp_path):
    def corpus(text):
        write_jsonl(tmp_path / text / "jsonl/web/part.jsonl", [{"text": text}])
        return Corpus(tmp_path / text).description()

    results = Results(tmp_path / "results.json")
    results.begin(corpus("old"), MACHINE, keep=False)
    results.record("long", {"runs": {"streamdata": [{"rate": 1}]}})
    results.begin(corpus("old"), MACHINE, keep=True)
    assert results.median("long", "streamdata") == 1
    with pytest.raises(BenchmarkError, match="another corpus"):
        results.begin(corpus("new"), MACHINE, keep=True)
    results.begin(corpus("new"), MACHINE, keep=False)
    assert not results.runs("long", "streamdata")


def test_datasets_packs_every_kept_record_of_every_file(tmp_path):
    """Or the peer's rate would be of other work than ours."""
    tokenizer_files.download(tmp_path, GPT2)
    work = Workload(Corpus(tmp_path), tokenizer_files.TokenizerFiles(tmp_path))
    kept = set()
    for file in range(4):
        texts = [f"Record {number} of file {file} says:" + " more" * 200 for number in range(100)]
        write_jsonl(tmp_path / f"jsonl/web/{file}.jsonl", [{"text": text} for text in [*texts, "Too short."]])
        kept.update(texts)
    tokenizer = work.tokenizer.load()

    def of_each_worker():
        """The texts of several epochs, less those that a batch cuts."""
        workers, batches = ([], []), hf_datasets.documents(work)
        while min(map(len, workers)) < 800:
            _, *texts, _ = tokenizer.decode(next(batches)["input_ids"].flatten()).split(tokenizer.eos_token)
            workers[int(texts[0].split()[4]) % 2].extend(texts)
        return workers

    assert set(chain.from_iterable(isolated(of_each_worker))) == kept
