"""One JSON file with the figures of every run, all of one corpus."""

import json
from pathlib import Path
from statistics import median

from benchmarks.settings import BenchmarkError, Figures


class NotMeasuredError(BenchmarkError):
    pass


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        stored = json.loads(path.read_text()) if path.exists() else {}
        self.corpus: Figures = stored.get("corpus", {})
        self.machine: Figures = stored.get("machine", {})
        self.cases: dict[str, Figures] = stored.get("cases", {})

    def begin(self, corpus: Figures, machine: Figures, *, keep: bool) -> None:
        """With `keep`, the cases that are not run again stay. Otherwise no earlier figure does."""
        if not keep:
            self.cases = {}
        elif self.cases and self.corpus["identity"] != corpus["identity"]:
            raise BenchmarkError(f"{self.path} holds figures of another corpus. Run all cases, or pass --results FILE.")
        self.corpus, self.machine = corpus, machine

    def record(self, case: str, outcome: Figures) -> None:
        self.cases[case] = outcome
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        whole = {"corpus": self.corpus, "machine": self.machine, "cases": self.cases}
        partial.write_text(json.dumps(whole, indent=1) + "\n")
        partial.replace(self.path)

    def runs(self, case: str, contender: str) -> list[Figures]:
        return list(self.cases.get(case, {}).get("runs", {}).get(contender, ()))

    def median(self, case: str, contender: str, key: str = "rate") -> float:
        if not (runs := self.runs(case, contender)):
            raise NotMeasuredError(f"{case} {contender} {'failed' if case in self.cases else 'was not run'}")
        return float(median(run[key] for run in runs))

    def ratio(self, case: str, contender: str, other: str, key: str = "rate") -> float:
        return self.median(case, contender, key) / self.median(case, other, key)


def summary(figures: Figures) -> str:
    if "error" in figures:
        return f"FAILED: {figures['error']}"
    return ", ".join(f"{key} {_plain(value)}" for key, value in figures.items())


def _plain(value: object) -> str:
    if isinstance(value, int | float) and value >= 1e5:
        return f"{value / 1e6:.4g} M"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
