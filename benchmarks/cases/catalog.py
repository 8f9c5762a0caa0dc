"""Every case by name, in the order in which they run: those that the README shows come first."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.cases import counting, memory, options, shuffling, throughput
from benchmarks.settings import TURNS, BenchmarkError, Contenders


class Case(NamedTuple):
    contenders: Callable[[Bench], Contenders]  # makes the inputs that are missing, and measures nothing
    turns: int
    expected_s: float


CASES = {
    "long": Case(throughput.long, TURNS, 69),
    "nested": Case(throughput.nested, TURNS, 69),
    "short": Case(throughput.short, TURNS, 69),
    "chats": Case(throughput.chats, TURNS, 57),
    "tokens": Case(throughput.tokens, TURNS, 54),
    "parquet": Case(throughput.parquet, TURNS, 54),
    "s3": Case(throughput.from_s3, TURNS, 60),
    "sentencepiece": Case(options.sentencepiece, TURNS, 25),
    "columns": Case(options.columns, TURNS, 50),
    "budgets": Case(options.budgets, TURNS, 33),
    "epochs": Case(counting.epochs, 1, 8),
    "capped-sources": Case(memory.capped_sources, 1, 20),
    "shuffling": Case(shuffling.sites_in_a_step, 1, 17),
    "memory": Case(memory.headline, 1, 82),
}


def chosen(names: list[str] | None) -> dict[str, Case]:
    if unknown := sorted(set(names or ()) - set(CASES)):
        raise BenchmarkError(f"No case is called {', '.join(unknown)}. The cases are: {', '.join(CASES)}.")
    return {name: case for name, case in CASES.items() if not names or name in names}
